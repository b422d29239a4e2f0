"""A zonotope as dense matrices, in which some groups of generators span a ball in place of a box.

Every operation is sound, rounding included.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from relucid.bounding.device import Device
from relucid.bounding.ellipsoids import FormSum
from relucid.core.arrays import Floats, Indices, padded_sum
from relucid.core.rounding import TINY, Reals, gamma, lower_or_unknown
from relucid.ops.affine import Affine, Term
from relucid.ops.operator import Interval
from relucid.ops.views import DiagonalPlusRankOne, View


@dataclass(frozen=True, eq=False)
class DenseZonotope:
    """Each element is its `centre`, plus all generators times their factors, give or take its `remainder`.

    The nodes of a graph share the factors. A node that has fewer generators or balls than another lacks the last.

    Attributes:
        generators: [element, generator]. Each factor lies in [-1, 1].
        balls: [element, ball, axis]. The factors of one ball's axes form a vector whose length is at most 1.
        size: [element]: at least the sum of the absolute values in both.
    """

    centre: Floats
    generators: Floats
    balls: Floats
    remainder: Floats
    size: Floats

    @staticmethod
    def of_box(centre: Floats, radius: Floats, axes: int) -> DenseZonotope:
        """One with no generators yet, whose balls will have so many axes."""
        count = len(centre)
        return DenseZonotope(centre, np.zeros((count, 0)), np.zeros((count, 0, axes)), radius, np.zeros(count))

    @staticmethod
    def image(op: Affine, sources: Sequence[DenseZonotope], noise: Floats | float) -> DenseZonotope:
        """For a node that is within `noise` of an affine operator."""
        rounding = gamma(op.fan_in + len(sources))
        generators = _mapped(op, [each.generators for each in sources])
        balls = _mapped(op, [each.balls.reshape(len(each.centre), -1) for each in sources])
        radii = [np.column_stack([each.remainder + rounding * each.magnitude, each.size]) for each in sources]
        remainder, size = op.spread(radii).T * (1 + rounding)
        remainder = (remainder + noise + rounding * np.abs(op.bias.value) + TINY) * (1 + rounding)
        centre, axes = op.evaluate(*(each.centre[:, None] for each in sources))[:, 0], sources[0].balls.shape[2]
        return DenseZonotope(centre, generators, balls.reshape(op.size, balls.shape[1] // axes, axes), remainder, size)

    @property
    def magnitude(self) -> Floats:
        """At least the sum of the sizes of each element's terms."""
        return np.abs(self.centre) + self.size + self.remainder

    @cached_property
    def reaches(self) -> tuple[Floats, Floats]:
        """How far each generator and each ball moves each element: [element, generator] and [element, ball]."""
        return np.abs(self.generators), np.sqrt(np.vecdot(self.balls, self.balls) + TINY)

    @cached_property
    def radius(self) -> Floats:
        terms = self.generators.shape[1] + sum(self.balls.shape[1:])
        return sum((each.sum(axis=1) for each in self.reaches), self.remainder) * (1 + gamma(terms))

    @property
    def ends(self) -> Interval:
        radius = (self.radius + gamma(0) * np.abs(self.centre)) * (1 + gamma(0))
        return lower_or_unknown(self.centre - radius), -lower_or_unknown(-self.centre - radius)

    def minus_rank_one(
        self, view: View, outer: Floats, inner: Floats, bias: Floats, noise: Floats | float
    ) -> DenseZonotope:
        """On each row x of the view, `x - outer * (inner @ x) + bias`, within `noise`. The tables are [row, place]."""
        weights = Reals.of(np.array([np.ones(outer.shape), -outer, inner]))
        op = Affine((Term(DiagonalPlusRankOne(weights.value, view), weights),), Reals.of(bias.ravel()))
        return DenseZonotope.image(op, [self], noise)

    def around(self, centre: Floats) -> DenseZonotope:
        """One that holds this one, and has another centre."""
        return replace(self, centre=centre, remainder=(self.remainder + np.abs(centre - self.centre)) * (1 + gamma(0)))

    def forms(self, groups: Indices) -> Floats:
        """For each row of `groups`, which holds elements, the form of an ellipsoid around their deviations."""
        total = FormSum(Device())
        total.add(self.remainder[groups][..., None] * np.eye(groups.shape[1]))
        total.add(self.generators[groups])
        total.add_balls(self.balls[groups])
        return total.forms()

    def with_generators(self, first: int, columns: Floats) -> DenseZonotope:
        """With further generators, [element, generator], whose numbers begin at one that no node has used."""
        generators = np.zeros((len(columns), first + columns.shape[1]))
        generators[:, : self.generators.shape[1]], generators[:, first:] = self.generators, columns
        return replace(self, generators=generators, size=self._size_with(columns))

    def with_balls(self, first: int, columns: Floats) -> DenseZonotope:
        """The same for balls, [element, ball, axis]."""
        balls = np.zeros((len(columns), first + columns.shape[1], self.balls.shape[2]))
        balls[:, : self.balls.shape[1]], balls[:, first:, : columns.shape[2]] = self.balls, columns
        return replace(self, balls=balls, size=self._size_with(columns.reshape(len(columns), -1)))

    def with_remainders_as_generators(self, first: int, elements: Indices) -> DenseZonotope:
        """A remainder grows in every sum, but a generator can cancel."""
        columns, remainder = np.zeros((len(self.centre), len(elements))), self.remainder.copy()
        columns[elements, np.arange(len(elements))], remainder[elements] = self.remainder[elements], 0.0
        return replace(self.with_generators(first, columns), remainder=remainder)

    def _size_with(self, columns: Floats) -> Floats:
        return (self.size + np.abs(columns).sum(axis=1)) * (1 + gamma(columns.shape[1]))


def _mapped(op: Affine, sources: list[Floats]) -> Floats:
    """The operator without its bias, on arrays of [element, column] of which the narrower lack the last columns."""
    parts = [term.map.apply(columns) for term, columns in zip(op.terms, sources, strict=True) if columns.size]
    return padded_sum(parts) if parts else np.zeros((op.size, 0))
