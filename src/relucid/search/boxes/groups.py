"""Regions as arrays: those with like goals, in batches that free much the same inputs."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.rounding import round_up
from relucid.graph.graph import Graph
from relucid.graph.network import Network
from relucid.graph.products import with_whole_products
from relucid.search import heuristics
from relucid.spec.formula import ZERO, Comparison, Junction, Property, any_of
from relucid.spec.problem import Gate, with_margins
from relucid.spec.regions import Region


@dataclass(frozen=True, eq=False)
class BoxGroup:
    """Boxes whose goals differ only in their limits. `graph` ends in the left side of each comparison."""

    graph: Graph
    goal: Gate
    on_inputs: Mask  # [margin]
    regions: list[list[Region]]  # [box]: all that have this box; the box's goal is that any one's holds
    limits: Floats  # [margin, box], rounded up
    low: Floats  # [input, box]
    high: Floats

    def batches(self) -> Iterator[tuple[Indices, Mask]]:
        """The boxes in batches, each with its free inputs as [input, box]."""
        is_free = self.high > np.nextafter(self.low, np.inf)
        counts, patterns = is_free.sum(axis=0).tolist(), list(map(bytes, np.packbits(is_free.T, axis=1)))
        batch: list[int] = []
        for box in sorted(range(len(counts)), key=lambda box: (counts[box], patterns[box])):
            if batch and patterns[box] != patterns[batch[-1]]:
                passes_a_limit = counts[batch[-1]] <= heuristics.MOST_SYMBOLS < counts[box]
                is_complete = passes_a_limit or len(batch) >= heuristics.LEAST_ALIKE_BOXES
            else:
                is_complete = False
            if is_complete or len(batch) == heuristics.BOX_BATCH_RANGE[1]:
                yield np.array(batch), is_free[:, batch]
                batch = []
            batch.append(box)
        yield np.array(batch), is_free[:, batch]


def batch_size(graph: Graph, cells: int) -> int:
    """How many boxes have about so many cells in all the nodes of a graph, or more if its weights are many."""
    weights = sum(term.map.weights.size for _, op in graph.affine() for term in op.terms)
    cells = max(cells, min(weights // heuristics.WEIGHTS_PER_BATCH_CELL, heuristics.MOST_BATCH_CELLS))
    return int(np.clip(cells // sum(graph.sizes.values()), *heuristics.BOX_BATCH_RANGE))


def _outline(formula: Property) -> Hashable:
    """A formula without its limits."""
    if isinstance(formula, Junction):
        return formula.needs_all, *map(_outline, formula.parts)
    assert isinstance(formula, Comparison)
    return formula.terms


def _gate(formula: Property, numbers: Iterator[int]) -> Gate:
    """A gate with a margin for each of the formula's comparisons, in their order."""
    if not isinstance(formula, Junction):
        return Gate(True, np.array([next(numbers)]), ())
    margins, gates = [], []
    for part in formula.parts:
        if isinstance(part, Junction):
            gates.append(_gate(part, numbers))
        else:
            margins.append(next(numbers))
    return Gate(formula.needs_all, np.array(margins, np.intp), tuple(gates))


def box_groups(network: Network, regions: list[Region], budget: Budget) -> Iterator[BoxGroup]:
    """Each region, which must have a comparison left to check and no ball, is in just one group."""
    by_box: dict[bytes, list[Region]] = defaultdict(list)
    for region in regions:
        by_box[region.box.low.down.tobytes() + region.box.high.up.tobytes()].append(region)
    by_outline: dict[Hashable, list[tuple[list[Region], Property]]] = defaultdict(list)
    for alike in by_box.values():
        budget.check()
        rest = alike[0].rest if len(alike) == 1 else any_of(region.rest for region in alike)
        by_outline[_outline(rest)].append((alike, rest))
    by_box.clear()
    for members in by_outline.values():
        first, boxes = members[0][1], [alike[0].box for alike, _ in members]
        left_sides = [replace(each, limit=ZERO) for each in first.comparisons()]
        yield BoxGroup(
            with_whole_products(with_margins(network, left_sides)),
            _gate(first, itertools.count()),
            np.array([each.on_inputs for each in left_sides]),
            [alike for alike, _ in members],
            np.array([[round_up(each.limit) for each in rest.comparisons()] for _, rest in members]).T,
            np.array([box.low.down for box in boxes]).T,
            np.array([box.high.up for box in boxes]).T,
        )
