"""What each operator is, with its own rules. `operator.py` says what all of them can do."""

from typing import TypeAlias

from relucid.ops.activation import Activation
from relucid.ops.affine import Affine
from relucid.ops.cells import Smooth
from relucid.ops.coupled import Coupled
from relucid.ops.maximum import Maximum
from relucid.ops.operator import Operator
from relucid.ops.piecewise import Piecewise, PiecewiseLinear
from relucid.ops.power import Power
from relucid.ops.staircase import Staircase

Nonlinear: TypeAlias = Activation | Maximum  # the kinds whose units have phases

__all__ = [
    "Activation",
    "Affine",
    "Coupled",
    "Maximum",
    "Nonlinear",
    "Operator",
    "Piecewise",
    "PiecewiseLinear",
    "Power",
    "Smooth",
    "Staircase",
]
