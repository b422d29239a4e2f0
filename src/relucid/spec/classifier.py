"""The questions that people ask of a classifier, as regions and properties."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.options import Norm
from relucid.core.rounding import round_up
from relucid.spec.ball import Ball
from relucid.spec.box import Box
from relucid.spec.ends import Ends
from relucid.spec.formula import ONE, ZERO, Comparison, Property, Y, all_of, any_of
from relucid.spec.regions import Region, narrowed


def leads(label: int, classes: int, margin: Fraction = Fraction(0)) -> Property:
    """The score of `label` is at least `margin` above every other."""
    return all_of(Y[label] >= Y[other] + margin for other in range(classes) if other != label)


def misclassified(label: int, classes: int, target: int | None) -> Property:
    """Another class wins, or `target` if there is one. A tie counts against the classifier."""
    if target is not None:
        return leads(target, classes)
    return any_of(Y[other] >= Y[label] for other in range(classes) if other != label)


def neighbours(layout: Indices) -> Indices:
    """[pair, 2]: the pixels that are side by side or one above the other, in the same channel."""
    pairs = (layout[:, :-1], layout[:, 1:]), (layout[:-1], layout[1:])
    return np.concatenate([np.column_stack([first.ravel(), second.ravel()]) for first, second in pairs])


@dataclass(frozen=True, eq=False)
class Neighbourhood:
    """The inputs near `centre`, for any radius."""

    centre: Floats
    norm: Norm
    value_range: tuple[Fraction, Fraction]
    may_change: Mask
    smooth_pairs: Indices  # the noise on the two of a pair differs by at most `smoothness`
    smoothness: Fraction

    @cached_property
    def _exact_centre(self) -> Ends:
        return Ends.of_floats(self.centre)

    @cached_property
    def _smooth(self) -> list[Comparison]:
        centre, pairs = self._exact_centre, self.smooth_pairs[self.may_change[self.smooth_pairs].any(axis=1)]
        return [
            Comparison(((("X", i), ONE), (("X", j), -ONE)), self.smoothness + centre[i] - centre[j], strict=False)
            for pair in pairs.tolist()
            for i, j in (pair, pair[::-1])
        ]

    def _box(self, radius: Fraction) -> Box:
        """The centre is always in it, even where rounding it has put it a hair outside the range."""
        centre, whole = self._exact_centre, Box.cube(len(self.centre), *self.value_range)
        low = Ends.of_sums(self.centre, -radius).maximum(whole.low).minimum(centre)
        high = Ends.of_sums(self.centre, radius).minimum(whole.high).maximum(centre)
        return Box(low.where(self.may_change, centre), high.where(self.may_change, centre))

    def region(self, radius: Fraction, unwanted: Property) -> Region:
        ball = None
        if radius and self.norm != "inf":
            ball = Ball(self.centre, radius, 1 if self.norm == "1" else 2)
        box = narrowed(self._box(radius), self._smooth)
        return Region(box, all_of([*self._smooth, unwanted]), ball, asks_for_the_winner=True)

    @cached_property
    def reach(self) -> float:
        """A radius that takes in the whole range."""
        least, most = self.value_range
        values, counts = np.unique(self.centre[self.may_change], return_counts=True)
        farthest = (max(value - least, most - value) for value in map(Fraction, values.tolist()))
        return self._length(list(zip(farthest, counts.tolist(), strict=True)))

    def distance(self, point: Sequence[Fraction | float]) -> float:
        """From the centre, rounded up."""
        pairs = Counter(zip(point, self.centre.tolist(), strict=True))
        return self._length([(abs(Fraction(own) - Fraction(middle)), count) for (own, middle), count in pairs.items()])

    def _length(self, sizes: list[tuple[Fraction, int]]) -> float:
        """The norm, rounded up, of a vector that has each of these sizes so many times."""
        if self.norm == "inf":
            return round_up(max((size for size, _ in sizes), default=ZERO))
        if self.norm == "1":
            return round_up(sum((size * count for size, count in sizes), ZERO))
        square = sum((size * size * count for size, count in sizes), ZERO)
        root = math.sqrt(round_up(square))
        return root if Fraction(root) ** 2 >= square else math.nextafter(root, math.inf)
