"""What each operator is: its evaluation, its relaxation and its phases.

There are three kinds, and everything above this layer dispatches on the kind alone. Each evaluates in the
number type of its arguments: float32, float64 or Fractions.
"""

from typing import TypeAlias

from relucid.ops.activation import Activation, Piecewise, PiecewiseLinear
from relucid.ops.affine import Affine
from relucid.ops.maximum import Maximum
from relucid.ops.power import Power
from relucid.ops.smooth import Smooth
from relucid.ops.staircase import Staircase

Nonlinear: TypeAlias = Activation | Maximum
Operator: TypeAlias = Affine | Nonlinear

__all__ = [
    "Activation",
    "Affine",
    "Maximum",
    "Nonlinear",
    "Operator",
    "Piecewise",
    "PiecewiseLinear",
    "Power",
    "Smooth",
    "Staircase",
]
