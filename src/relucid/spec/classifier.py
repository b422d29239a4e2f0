"""The questions that people ask of a classifier, as regions and properties."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Self

import numpy as np

from relucid.core.arrays import Array, Indices, Mask
from relucid.core.errors import InputError
from relucid.core.options import Norm
from relucid.core.rounding import round_up
from relucid.spec.ball import Ball
from relucid.spec.box import Box
from relucid.spec.ends import Ends
from relucid.spec.formula import ONE, ZERO, Comparison, Property, Y, all_of, any_of
from relucid.spec.regions import Region, narrowed
from relucid.spec.surroundings import Surroundings, check_in_range


def leads(label: int, classes: int, margin: Fraction = Fraction(0)) -> Property:
    """The score of `label` is at least `margin` above every other."""
    return all_of(Y[label] >= Y[other] + margin for other in range(classes) if other != label)


def leads_by_more(label: int, classes: int, margin: Fraction) -> Property:
    return all_of(Y[label] > Y[other] + margin for other in range(classes) if other != label)


def misclassified(label: int, classes: int, target: int | None) -> Property:
    """Another class wins, or `target` if there is one. A tie counts against the classifier."""
    if target is not None:
        return leads(target, classes)
    return any_of(Y[other] >= Y[label] for other in range(classes) if other != label)


def moved(outputs: Array, limit: Fraction) -> Property:
    """Some output is more than `limit` away from what it is in `outputs`."""
    changes = (Y[index] - Fraction(output) for index, output in enumerate(outputs.ravel().tolist()))
    return any_of(sign * change > limit for change in changes for sign in (1, -1))


def neighbours(layout: Indices) -> Indices:
    """[pair, 2]: the pixels that are side by side or one above the other, in the same channel."""
    pairs = (layout[:, :-1], layout[:, 1:]), (layout[:-1], layout[1:])
    return np.concatenate([np.column_stack([first.ravel(), second.ravel()]) for first, second in pairs])


@dataclass(frozen=True, eq=False)
class Neighbourhood(Surroundings):
    """The inputs near `centre` in some norm. The size is the radius."""

    norm: Norm
    value_range: tuple[Fraction, Fraction]
    may_change: Mask
    smooth_pairs: Indices  # the noise on the two of a pair differs by at most `smoothness`
    smoothness: Fraction
    narrows_its_box: bool = field(default=True, kw_only=True)  # to what the smoothness allows

    def as_stated(self) -> Self:
        return replace(self, narrows_its_box=False)

    def check(self, centre: Array) -> None:
        check_in_range(centre, self.value_range)

    def size_for(self, epsilon: Fraction | None) -> Fraction:
        if epsilon is None:
            raise InputError("say what may change, with --epsilon, --brightness, --contrast, --patch or --features")
        return epsilon

    @property
    def free_count(self) -> int:
        return int(self.may_change.sum())

    def extent(self, size: str) -> str:
        return f"within {size}"

    def place(self, distance: str) -> str:
        return f"at distance {distance}"

    @cached_property
    def _exact_centre(self) -> Ends:
        return Ends.of_floats(self.centre)

    def _smooth(self, may_change: Mask) -> list[Comparison]:
        centre, pairs = self._exact_centre, self.smooth_pairs[may_change[self.smooth_pairs].any(axis=1)]
        return [
            Comparison(((("X", i), ONE), (("X", j), -ONE)), self.smoothness + centre[i] - centre[j], strict=False)
            for pair in pairs.tolist()
            for i, j in (pair, pair[::-1])
        ]

    def box(self, radius: Fraction) -> Box:
        """With every input free. The centre is always in it, even where rounding has put it outside the range."""
        centre, whole = self._exact_centre, Box.cube(len(self.centre), *self.value_range)
        low = Ends.of_sums(self.centre, -radius).maximum(whole.low).minimum(centre)
        return Box(low, Ends.of_sums(self.centre, radius).minimum(whole.high).maximum(centre))

    def region(self, radius: Fraction, unwanted: Property) -> Region:
        return self.region_of(self.may_change, self.box(radius), radius, unwanted)

    def region_of(self, may_change: Mask, box: Box, radius: Fraction, unwanted: Property) -> Region:
        """The region in which only these inputs move. `box` is that of the radius."""
        ball = None
        if radius and self.norm != "inf":
            ball = Ball(self.centre, radius, 1 if self.norm == "1" else 2)
        centre, smooth = self._exact_centre, self._smooth(may_change)
        box = Box(box.low.where(may_change, centre), box.high.where(may_change, centre))
        if self.narrows_its_box:
            box = narrowed(box, smooth)
        return Region(box, all_of([*smooth, unwanted]), ball, asks_for_the_winner=True)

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
