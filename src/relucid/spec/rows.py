"""The valid rows of a table as a region: all of them, or those near one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.core.rounding import round_up
from relucid.graph.category_tables import with_category_tables
from relucid.graph.network import Network
from relucid.spec.box import Box
from relucid.spec.choices import Choice, with_choices
from relucid.spec.features import Feature, Features, Tolerance
from relucid.spec.formula import ONE, ZERO, Property
from relucid.spec.regions import Region
from relucid.spec.surroundings import Surroundings


def valid_rows(features: Features, unwanted: Property, is_wanted: Callable[[Box], bool] = lambda _: True) -> Region:
    """The rows with the `unwanted` outputs. `is_wanted` is as for `with_choices`."""
    members, box = features.members, Box(features.lower, features.upper)
    integers = tuple(features.positions(each)[0] for each in members if each.kind == "integer" and each.low < each.high)
    choices = [Choice(features.positions(each), list(each.categories.values())) for each in members if each.categories]
    return with_choices(Region(box, unwanted, asks_for_the_winner=True, integers=integers), choices, is_wanted)


def on_valid_rows(network: Network, features: Features) -> Network:
    """A network that is the same on the valid rows, and may be easier to bound."""
    categories = (each for each in features.members if each.kind == "category")
    codes = {
        features.positions(each)[0]: np.unique(np.array([*each.categories.values()], float)) for each in categories
    }
    return with_category_tables(network, codes, Box(features.lower, features.upper).outer)


class _Leeway(NamedTuple):
    """One feature around a row."""

    feature: Feature
    positions: list[int]
    values: tuple[Fraction, ...]  # of its columns in that row
    step: Fraction | None  # how far it moves for each unit of size; None if it is free at every size

    def within(self, size: Fraction) -> Feature:
        """The feature, with only the values that it has at this size."""
        feature, value = self.feature, self.values[0]
        if self.step is None:
            return replace(feature, low=min(feature.low, value), high=max(feature.high, value))
        move = size * self.step
        if feature.categories:
            near = {name: row for name, row in feature.categories.items() if self.gap(row) <= move}
            return replace(feature, categories=near)
        move = Fraction(math.floor(move)) if feature.kind == "integer" else move
        # Rounding may have put the row a hair outside the range.
        low, high = min(max(value - move, feature.low), value), max(min(value + move, feature.high), value)
        return replace(feature, low=low, high=high)

    def gap(self, values: Sequence[Fraction | float]) -> Fraction:
        return max(abs(Fraction(other) - own) for other, own in zip(values, self.values, strict=True))


@dataclass(frozen=True, eq=False)
class NearbyRows(Surroundings):
    """The valid rows in which each feature is within a size times its tolerance. One that has none stays as it is."""

    features: Features
    tolerances: Mapping[str, Tolerance]  # by the features' names

    @cached_property
    def _leeways(self) -> list[_Leeway]:
        leeways = []
        for feature in self.features.members:
            positions, tolerance = self.features.positions(feature), self.tolerances.get(feature.name, Tolerance(ZERO))
            values, step = tuple(map(Fraction, self.centre[positions].tolist())), tolerance.amount
            if step is not None and tolerance.is_relative:
                step *= abs(values[0])
            leeways.append(_Leeway(feature, positions, values, step))
        return leeways

    def _measured(self) -> Iterator[tuple[_Leeway, Fraction]]:
        """The features that move further as the size grows, each with its step."""
        return ((each, each.step) for each in self._leeways if each.step)

    def check(self, centre: Array) -> None:
        for feature in self.features.members:
            feature.check(centre[self.features.positions(feature)])

    def size_for(self, epsilon: Fraction | None) -> Fraction:
        return ONE  # epsilon is among the tolerances

    @property
    def free_count(self) -> int:
        return sum(len(self.features.named(name).columns) for name in self.tolerances)

    @property
    def reach(self) -> float:
        sizes = (
            each.gap([end]) / step for each, step in self._measured() for end in (each.feature.low, each.feature.high)
        )
        return round_up(max(sizes, default=ONE))

    def region(self, radius: Fraction, unwanted: Property) -> Region:
        return valid_rows(
            replace(self.features, members=tuple(each.within(radius) for each in self._leeways)), unwanted
        )

    def distance(self, point: Sequence[Fraction | float]) -> float:
        sizes = (each.gap([point[each.positions[0]]]) / step for each, step in self._measured())
        return round_up(max(sizes, default=ZERO))

    def extent(self, size: str) -> str:
        return "within the tolerances" if size == "1" else f"within {size} times the tolerances"

    def on_the_way(self, point: Floats, shares: Floats) -> Floats:
        """Integers stay whole, and categories are those of `point` all the way."""
        points = super().on_the_way(point, shares)
        for position, feature in enumerate(self.features.by_input):
            if feature.categories:
                points[position] = point[position]
            elif feature.kind == "integer":
                points[position] = self.centre[position] + np.trunc(points[position] - self.centre[position])
        return points
