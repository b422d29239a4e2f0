"""The questions that people ask of a classifier, as regions and properties."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.options import Norm
from relucid.core.rounding import round_up
from relucid.spec.ball import Ball
from relucid.spec.formula import ONE, Comparison, Property, Y, all_of, any_of
from relucid.spec.regions import Box, Region


def leads(label: int, classes: int, margin: Fraction = Fraction(0)) -> Property:
    return all_of(Y[label] >= Y[other] + margin for other in range(classes) if other != label)


def misclassified(label: int, classes: int, target: int | None) -> Property:
    """A tie counts against the classifier."""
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
    def _exact_centre(self) -> list[Fraction]:
        return [Fraction(value) for value in self.centre.tolist()]

    @cached_property
    def _smooth(self) -> list[Comparison]:
        centre, pairs = self._exact_centre, self.smooth_pairs[self.may_change[self.smooth_pairs].any(axis=1)]
        return [
            Comparison(((("X", i), ONE), (("X", j), -ONE)), self.smoothness + centre[i] - centre[j], strict=False)
            for pair in pairs.tolist()
            for i, j in (pair, pair[::-1])
        ]

    def _box(self, radius: Fraction | None) -> Box:
        """The centre is always in it, even where rounding it has put it a hair outside the range."""
        least, most = self.value_range
        ends = {
            value: (
                min(value, least if radius is None else max(least, value - radius)),
                max(value, most if radius is None else min(most, value + radius)),
            )
            for value in set(self._exact_centre)
        }
        limits = [
            ends[value] if free else (value, value)
            for value, free in zip(self._exact_centre, self.may_change, strict=True)
        ]
        return Box(tuple(low for low, _ in limits), tuple(high for _, high in limits))

    def region(self, radius: Fraction, unwanted: Property) -> Region:
        ball = None if self.norm == "inf" or not radius else Ball(self.centre, radius, 1 if self.norm == "1" else 2)
        return Region(
            self._box(radius).narrowed(self._smooth), all_of([*self._smooth, unwanted]), ball, asks_for_the_winner=True
        )

    @cached_property
    def reach(self) -> float:
        """A radius that takes in the whole range."""
        box = self._box(None)
        ends = zip(box.lower, self._exact_centre, box.upper, strict=True)
        return self.distance([low if value - low > high - value else high for low, value, high in ends])

    def distance(self, point: Sequence[Fraction | float]) -> float:
        """Rounded up."""
        offsets = [abs(Fraction(value) - middle) for value, middle in zip(point, self._exact_centre, strict=True)]
        if self.norm != "2":
            return round_up(max(offsets) if self.norm == "inf" else sum(offsets, Fraction(0)))
        square = sum((offset * offset for offset in offsets), Fraction(0))
        root = math.sqrt(round_up(square))
        return root if Fraction(root) ** 2 >= square else math.nextafter(root, math.inf)
