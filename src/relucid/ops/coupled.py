"""Smooth operators in which each output depends on several arguments at once, such as products and Softmax."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.core.errors import Undecided
from relucid.core.rounding import EPSILON
from relucid.ops.affine import Affine, AffineStep
from relucid.ops.operator import Interval, LinearBounds, Operator, Outcome, Place, RulesByKind, magnitude

if TYPE_CHECKING:
    from relucid.ops.jacobians import LocalJacobian

_NEGLIGIBLE = 1e-9  # a relative width that is mere rounding


def centre_and_radius(interval: Interval) -> tuple[Floats, Floats]:
    """The centre is finite, and the radius reaches both ends from it."""
    low, high = interval
    centre = np.nan_to_num(low / 2 + high / 2, nan=0, posinf=0, neginf=0)
    return centre, np.maximum(high - centre, centre - low) * (1 + EPSILON)


def between_planes(planes: Affine, sources: Sequence[Interval], own_rounding: float) -> LinearBounds:
    """The linear bounds of a node that is an affine operator, give or take the error of its bias."""
    noise = planes.noise([magnitude(source) for source in sources], own_rounding)
    return LinearBounds(AffineStep(planes, noise), noise)


class Coupled(Operator):
    """It has no phases to branch on. On any box, it is an affine operator whose bias is known only within an error."""

    is_piecewise_linear = False

    @property
    def as_coupled(self) -> Coupled:
        return self

    @property
    def terms(self) -> int:
        """About how many multiplications each output takes."""
        return 4

    @property
    def scores_in_order(self) -> Indices | None:
        """[row, class]: if each row of its results has the order of some elements of its source, their positions."""
        return None

    def by_kind(self, rules: RulesByKind[Place, Outcome], place: Place) -> Outcome:
        return rules.coupled(place, self)

    def linear_bounds(
        self, sources: Sequence[Interval], output: Interval, noise: Floats | None, own_rounding: float
    ) -> LinearBounds:
        return between_planes(self.linearised(sources), sources, own_rounding)

    def worth_tightening(self, sources: Sequence[Interval]) -> list[Indices]:
        return [np.flatnonzero(~(high - low <= _NEGLIGIBLE * magnitude((low, high)))) for low, high in sources]

    def jacobian(self, sources: Sequence[Interval]) -> LocalJacobian:
        """Bounds on its derivative, for sources as [element, box]."""
        raise Undecided("the model has an operator with no derivative")

    @abstractmethod
    def linearised(self, sources: Sequence[Interval]) -> Affine:
        """Two parallel planes around the operator on this box: they are this, give or take its bias's error."""
