"""What one domain can say on its own, refined by iterative bisection of the input set."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from relucid.core.arrays import Floats, Mask
from relucid.core.budget import Budget
from relucid.core.errors import Undecided
from relucid.domains.choice import DomainChoice
from relucid.domains.predicate import Predicate
from relucid.domains.walk import Domain, merged_phases
from relucid.graph.graph import Graph
from relucid.search import heuristics
from relucid.search.attack.gradients import FLOOR, input_gradient
from relucid.search.context import Search
from relucid.search.tree import Division, Expansion, OpenPart, PartQueue, branch_and_bound
from relucid.spec.problem import Gate
from relucid.spec.regions import box_halves


@dataclass(eq=False)
class Cell:
    """A part of the input set, and what the domain says of it."""

    predicate: Predicate
    share: float
    least: Floats  # of the graph's last node
    phases: dict[int, Mask] = field(default_factory=dict)
    is_refuted: bool = False


def _least_of(row: int, part: OpenPart[Cell]) -> float:
    return part.item.least[row]


class Bisector:
    """Halves the input set, and asks one domain about each half. Sound, and as complete as the splits allow."""

    def __init__(
        self, graph: Graph, choice: DomainChoice, budget: Budget, goal: Gate | None = None, is_mirrored: bool = False
    ) -> None:
        """`is_mirrored` is as for `DomainChoice.on`."""
        self._graph, self._choice, self._budget, self._goal = graph, choice, budget, goal
        self._is_mirrored, self._on_stage = is_mirrored, budget.on_stage
        if choice.splits:  # their count says more than the stages of each walk
            self._budget = budget.part()
            self._budget.on_stage = lambda stage: None

    def domain(self) -> Domain[Any]:
        return self._choice.on(self._graph, self._budget, self._is_mirrored)

    def cell(self, predicate: Predicate, parent: Cell | None = None, domain: Domain[Any] | None = None) -> Cell:
        """What the chosen domain, or else the one that is given, says of a set.

        With a goal, the walk stops at the first part that is not refuted, and `least` then only guides the splitting.
        """
        domain, least = domain or self.domain(), np.full(self._graph.sizes[self._graph.last], np.inf)
        phases, is_refuted = dict[int, Mask](), self._goal is not None
        for part in domain.walk(predicate):
            least, phases = np.minimum(least, domain.least(part)), merged_phases(phases, part.phases)
            if self._goal and not (is_refuted := domain.refutes(part, self._goal)):
                break
        if parent is None:
            return Cell(predicate, 1.0, least, phases, is_refuted)
        return Cell(predicate, parent.share / 2, np.maximum(least, parent.least), phases, is_refuted)

    def halves(self, cell: Cell, rows: Mask) -> list[Cell]:
        """Split the input that moves these rows of the last node most. There are no halves if none can be split."""
        graph, (low, high) = self._graph, (cell.predicate.low, cell.predicate.high)
        points = cell.predicate.random_points(heuristics.SLOPE_SAMPLES, np.random.default_rng(0))
        weights = np.repeat(rows[:, None], points.shape[1], axis=1).astype(float)
        slopes = np.abs(input_gradient(graph, graph.evaluate(points), weights, heuristics.SLOPE_WARMTH)).max(axis=1)
        middle = low / 2 + high / 2
        slopes += heuristics.LEAST_SLOPE_SHARE * slopes.mean() + FLOOR
        scores = np.where((low < middle) & (middle < high), (high - low) * slopes, 0)
        if not scores.max() > 0:
            return []
        return [self.cell(cell.predicate.within(*box), cell) for box in box_halves(low, high, int(scores.argmax()))]

    def narrow(self, cells: set[Cell]) -> None:
        """Refine a partition in place; it covers the set at every moment. Each row in turn has its worst cell split."""
        rows = np.arange(self._graph.sizes[self._graph.last])
        orders = [partial(_least_of, row) for row in rows[: self._choice.splits].tolist()]
        queue = PartQueue[OpenPart[Cell]](self._budget, orders, oldest_wins_ties=True)
        for cell in cells:
            queue.put(OpenPart(cell))
        for done, row in enumerate(itertools.islice(itertools.cycle(rows), self._choice.splits)):
            self._on_stage(f"split {done + 1} of {self._choice.splits}")
            worst = queue.take().item
            if halves := self.halves(worst, rows == row):
                cells.update(halves)
                cells.remove(worst)
            for cell in halves or [worst]:
                queue.put(OpenPart(cell))

    def refuting(self, predicate: Predicate, finished: list[Cell]) -> Search:
        """Split the largest open cell until none is left. However it ends, `finished` gets cells that cover the set."""
        goal, choice = self._goal, self._choice
        assert goal
        root, splits_done = self.cell(predicate), itertools.count()
        cells = {root: None}  # a set that keeps its order

        def expand(part: OpenPart[Cell]) -> Expansion[Cell]:
            cell = part.item
            if cell.is_refuted:
                return None
            yield None
            has_splits_left = (done := next(splits_done)) < choice.splits
            self._on_stage(f"{done} of at most {choice.splits} splits")
            halves = self.halves(cell, cell.least == goal.value(cell.least)) if has_splits_left else []
            if not halves:
                after = f" after {choice.splits} splits" if choice.splits else ""
                raise Undecided(f"the {choice.name} domain{after} does not rule out the unwanted behaviour")
            cells.update(dict.fromkeys(halves))
            del cells[cell]
            return Division(halves)

        queue = PartQueue[OpenPart[Cell]](self._budget, [lambda part: -part.share], oldest_wins_ties=True)
        try:
            yield from branch_and_bound(OpenPart(root), expand, queue, lambda: 0.0)
        finally:
            finished += cells
