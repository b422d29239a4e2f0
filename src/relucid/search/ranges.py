"""What one domain can say on its own, refined by iterative bisection of the input set."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from relucid.core.arrays import Floats, Mask
from relucid.core.budget import Budget
from relucid.core.errors import OutOfTime, Undecided
from relucid.domains.choice import DomainChoice
from relucid.domains.inputs import sample
from relucid.domains.predicate import Predicate
from relucid.domains.walk import merged_phases
from relucid.graph.graph import Graph
from relucid.search import heuristics
from relucid.search.attack.gradients import input_gradient
from relucid.search.context import Search
from relucid.search.tree import Division, Expansion, OpenPart, PartQueue, branch_and_bound
from relucid.spec.problem import Gate
from relucid.spec.regions import box_halves


def attained_least(graph: Graph, predicate: Predicate, seconds: float) -> Floats:
    """The least value of each element of the last node that an attack reaches in so many seconds."""
    least, budget = np.full(graph.sizes[graph.last], np.inf), Budget(seconds)
    with suppress(OutOfTime):
        for values in _attack(graph, predicate.under(budget)):
            least = np.fmin(least, np.fmin.reduce(values, axis=1))
            budget.check()
    return least


def _attack(graph: Graph, predicate: Predicate) -> Iterator[Floats]:
    """Frank-Wolfe: each step goes towards a point of the set, so the set may have any convex shape."""
    random, size = np.random.default_rng(0), graph.sizes[graph.last]
    most = max(16, heuristics.RANGE_BATCH_CELLS // graph.column_cost)
    starts = sample(predicate, min(most, 2048), random)
    if not starts.size:
        return
    seen = np.nan_to_num(graph.evaluate(starts)[graph.last], nan=np.inf)
    yield seen
    tries = 1 if len(predicate.rows) else int(np.clip(most // size, 1, 8))
    jobs = np.column_stack([np.repeat(np.arange(size), tries), seen.argsort(axis=1)[:, :tries].ravel()])
    for chunk in np.array_split(jobs, -(-len(jobs) // (heuristics.RANGE_MOST_LPS if len(predicate.rows) else most))):
        weights, points = np.equal.outer(np.arange(size), chunk[:, 0]).astype(float), starts[:, chunk[:, 1]]
        values = graph.evaluate(points)
        for step in range(heuristics.FIRST_STEPS):
            corners = predicate.minimisers(
                input_gradient(graph, values, weights, 0.2 * (1 - step / heuristics.FIRST_STEPS)).T
            )
            if predicate.ball:
                corners = predicate.ball.pulled_in(corners, "float64")
            corners = np.where(np.isfinite(corners), corners, points)
            points = points + (corners - points) * 2 / (2 + step**1.5)
            values = graph.evaluate(points)
            yield values[graph.last]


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

    def __init__(self, graph: Graph, choice: DomainChoice, budget: Budget, goal: Gate | None = None) -> None:
        self._graph, self._choice, self._budget, self._goal = graph, choice, budget, goal

    def cell(self, predicate: Predicate, parent: Cell | None = None) -> Cell:
        """What the domain says of a set.

        With a goal, the walk stops at the first part that is not refuted, and `least` then only guides the splitting.
        """
        domain, least = self._choice.on(self._graph, self._budget), np.full(self._graph.sizes[self._graph.last], np.inf)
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
        points = cell.predicate.random_points(8, np.random.default_rng(0))
        weights = np.repeat(rows[:, None], points.shape[1], axis=1).astype(float)
        slopes = np.abs(input_gradient(graph, graph.evaluate(points), weights, 0.1)).max(axis=1)
        middle = low / 2 + high / 2
        scores = np.where((low < middle) & (middle < high), (high - low) * (slopes + 0.1 * slopes.mean() + 1e-30), 0)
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
        for row in itertools.islice(itertools.cycle(rows), self._choice.splits):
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
            has_splits_left = next(splits_done) < choice.splits
            halves = self.halves(cell, cell.least == goal.value(cell.least)) if has_splits_left else []
            if not halves:
                after = f" after {choice.splits} splits" if choice.splits else ""
                raise Undecided(f"the {choice.name} domain{after} does not rule out the unwanted behaviour")
            del cells[cell]
            cells.update(dict.fromkeys(halves))
            return Division(halves)

        queue = PartQueue[OpenPart[Cell]](self._budget, [lambda part: -part.share], oldest_wins_ties=True)
        try:
            yield from branch_and_bound(OpenPart(root), expand, queue, lambda: 0.0)
        finally:
            finished += cells
