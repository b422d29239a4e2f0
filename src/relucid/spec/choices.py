"""Regions in which some inputs take one of a few listed values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Floats
from relucid.spec.box import Box
from relucid.spec.formula import Expression, Property, X, all_of
from relucid.spec.regions import Cover, Region

_ROOM = Fraction(1, 16)  # around a sum's limits, because an attack cannot stay on a plane


class Choice(NamedTuple):
    """The inputs at `positions` together take the values of one of the `rows`."""

    positions: Sequence[int]
    rows: Sequence[tuple[Fraction, ...]]

    def ends(self, pick: Callable[[Sequence[Fraction]], Fraction]) -> dict[int, Fraction]:
        return dict(zip(self.positions, map(pick, zip(*self.rows, strict=True)), strict=True))

    def limits_on_sum(self) -> Iterator[Property]:
        """They say much more than the box of a one-hot group does."""
        if len(self.positions) > 1 and len(self.rows) > 1:
            total, totals = Expression.total(X[position] for position in self.positions), list(map(sum, self.rows))
            yield total >= min(totals) - _ROOM
            yield total <= max(totals) + _ROOM


def with_choices(region: Region, choices: list[Choice], is_wanted: Callable[[Box], bool] = lambda _: True) -> Region:
    """`region`, with the chosen inputs taken from `choices` in place of its box. The first choices are made first.

    A part whose box is not wanted is left out.
    """
    lower = {position: end for choice in choices for position, end in choice.ends(min).items()}
    upper = {position: end for choice in choices for position, end in choice.ends(max).items()}
    region = replace(region, box=Box(region.box.low.replacing(lower), region.box.high.replacing(upper)))
    if not (undecided := [choice for choice in choices if len(choice.rows) > 1]):
        return region

    def halves() -> list[Region]:
        (positions, rows), *others = undecided
        middle = len(rows) // 2
        parts = (
            with_choices(region, [Choice(positions, half), *others], is_wanted)
            for half in (rows[:middle], rows[middle:])
        )
        return [part for part in parts if is_wanted(part.box)]

    def redraw(points: Floats, base: Floats, chance: float, random: np.random.Generator) -> None:
        for positions, rows in undecided:
            drawn = random.choice(np.array(rows, dtype=float), points.shape[1]).T
            points[list(positions)] = np.where(random.random(points.shape[1]) < chance, drawn, base[list(positions)])

    count = math.prod(len(choice.rows) for choice in undecided)
    rest = all_of([region.rest, *(limit for choice in undecided for limit in choice.limits_on_sum())])
    return replace(region, rest=rest, cover=Cover(halves, count, redraw=redraw))
