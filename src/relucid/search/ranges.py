"""What one domain can say on its own, refined by iterative bisection of the input set."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from relucid.core.arrays import Floats, Mask
from relucid.core.budget import Budget
from relucid.core.errors import OutOfTime, Undecided
from relucid.core.result import Progress
from relucid.domains.choice import DomainChoice
from relucid.domains.inputs import sample
from relucid.domains.predicate import Predicate
from relucid.domains.walk import merged_phases
from relucid.graph.graph import Graph
from relucid.search import heuristics
from relucid.search.attack.gradients import input_gradient
from relucid.search.context import Search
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


class Bisector:
    def __init__(self, graph: Graph, choice: DomainChoice, budget: Budget, goal: Gate | None = None) -> None:
        self._graph, self._choice, self._budget, self._goal = graph, choice, budget, goal

    def cell(self, predicate: Predicate, parent: Cell | None = None) -> Cell:
        """With a goal, it stops at the first part that is not refuted, and `least` then only guides the splitting."""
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
        fresh, numbers = list(cells), itertools.count()
        rows = np.arange(self._graph.sizes[self._graph.last])
        queues: list[list[tuple[float, int, Cell]]] = [[] for _ in rows[: self._choice.splits]]
        for row in itertools.islice(itertools.cycle(rows), self._choice.splits):
            for cell, (own_row, queue) in itertools.product(fresh, enumerate(queues)):
                heapq.heappush(queue, (cell.least[own_row], next(numbers), cell))
            while (worst := queues[row][0][2]) not in cells:
                heapq.heappop(queues[row])
            if fresh := self.halves(worst, rows == row):
                cells.update(fresh)
                cells.remove(worst)

    def refuting(self, predicate: Predicate, finished: list[Cell]) -> Search:
        """Split the largest open cell until none is left. All cells end up in `finished`."""
        assert self._goal
        goal, numbers, settled = self._goal, itertools.count(), 0.0
        queue: list[tuple[float, int, Cell]] = []
        fresh, splits_left = [self.cell(predicate)], self._choice.splits
        try:
            while fresh:
                for cell in fresh:
                    if cell.is_refuted:
                        finished.append(cell)
                        settled += cell.share
                    else:
                        heapq.heappush(queue, (-cell.share, next(numbers), cell))
                if not queue:
                    return
                yield Progress(settled, -np.inf)
                worst, splits_left = queue[0][2], splits_left - 1
                if fresh := self.halves(worst, worst.least == goal.value(worst.least)) if splits_left >= 0 else []:
                    heapq.heappop(queue)
        finally:
            finished += (cell for _, _, cell in queue)
        after = f" after {self._choice.splits} splits" * bool(self._choice.splits)
        raise Undecided(f"the {self._choice.name} domain{after} does not rule out the unwanted behaviour")
