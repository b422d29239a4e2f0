"""Sets that hold all the values of a graph's last node, for a picture of a loop's states."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from relucid.bounding.carried_zonotopes import CarriedZonotopes
from relucid.core.arrays import Floats
from relucid.core.budget import Budget
from relucid.graph.loops import ForwardOrder
from relucid.search.unrolled import Cells, first_batch
from relucid.spec.box import Box

_MOST_SLOPES = 8  # with more free inputs, their generators count in the radius


class Outlines(NamedTuple):
    """In each box, an element is its centre, plus each slope times a number in [-1, 1], give or take its radius."""

    centres: Floats  # [element, box]; NaN in a box that has no bounds
    slopes: Floats  # [element, free input, box]
    radii: Floats  # [element, box]

    @staticmethod
    def joined(parts: list[Outlines]) -> Outlines:
        return Outlines(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))


def _outlined(order: ForwardOrder, cells: Cells, whole: Cells) -> tuple[Cells, Outlines]:
    """The boxes with their urges, and their outlines."""
    numbers, guided, parts = np.arange(len(cells.bound)), [], []
    for batch in np.array_split(numbers, math.ceil(len(numbers) / first_batch(order))):
        own = cells.take(batch)
        forms = CarriedZonotopes(order, own.low, own.high)
        parts.append(Outlines(*forms.outline(_MOST_SLOPES)))
        guided.append(own.guided_by(forms, whole.radius).urges)
    return cells._replace(urges=np.hstack(guided)), Outlines.joined(parts)


def reachable(order: ForwardOrder, box: Box, count: int, budget: Budget) -> Outlines:
    """Outlines on at most `count` boxes that cover this one.

    Those with the largest radii are halved first, in rounds. No round begins once the budget's time is up.
    """
    whole = Cells.whole(box)
    cells, outlines = _outlined(order, whole.cut_into(min(count, first_batch(order))), whole)
    while True:
        slack = np.where(np.isnan(outlines.centres[0]), np.inf, outlines.radii.sum(axis=0))
        ranked, can_split = np.argsort(-slack), np.asarray(cells.can_split().any(axis=0))
        chosen = ranked[can_split[ranked]][: min(count - len(ranked), math.ceil(len(ranked) / 2))]
        if not len(chosen) or budget.remaining <= 0:
            return outlines
        kept, (halves, finer) = np.setdiff1d(ranked, chosen), _outlined(order, cells.take(chosen).halves(), whole)
        cells = cells.take(kept).followed_by(halves)
        outlines = Outlines.joined([Outlines(*(array[..., kept] for array in outlines)), finer])
