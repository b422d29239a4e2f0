"""The largest radius around an input within which nothing unwanted happens."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from relucid.core.result import Witness
from relucid.core.text import text_down, text_up
from relucid.search import heuristics
from relucid.search.brackets.probing import Probing
from relucid.search.context import Search
from relucid.search.solve import semantics
from relucid.search.witness import Judge
from relucid.spec.formula import Property
from relucid.spec.problem import Problem
from relucid.spec.regions import Region
from relucid.spec.surroundings import Surroundings


@dataclass(eq=False)
class SafeRadius(Probing):
    """Every relaxation depends on the radius, so the radius is what this search branches on first."""

    neighbourhood: Surroundings
    unwanted: Property
    change: str  # what the unwanted input does, in words

    def ends(self) -> tuple[float, float, Witness | None]:
        return self._lower, *self._nearest

    @property
    def has_proof(self) -> bool:
        return self._is_start_safe

    def describe(self, lower: float, upper: float) -> str:
        around, witness = self.neighbourhood, self._nearest[1]
        if witness and upper == 0:
            is_centre = np.array_equal(witness.inputs.ravel(), around.origin)
            culprit = "the input itself" if is_centre else f"an input {around.extent('0')}"
            return f"No radius is safe: {culprit} {self.change}."
        within = around.everywhere if lower >= around.reach else around.extent(text_down(lower))
        safe = f"No input {within} {self.change}, {semantics(self.network)}"
        found = f"; one {around.place(text_up(upper))} {self.change}." if upper < math.inf else "."
        return (safe if self._is_start_safe else "No radius is proved safe") + found

    def search(self) -> Search:
        return self.between(0.0, self.neighbourhood.reach)

    def regions_at(self, size: float) -> list[Region]:
        return [self.neighbourhood.region(Fraction(size), self.unwanted)]

    def size_of(self, witness: Witness, size: float) -> tuple[float, Witness]:
        if witness.element_type == self.network.element_type:
            witness = self._pulled_back(witness, size)
        return self.neighbourhood.distance(witness.exact_inputs or witness.inputs.ravel().tolist()), witness

    def _pulled_back(self, witness: Witness, radius: float) -> Witness:
        """A witness that is as near as can be found on the line from the centre to this one."""
        problem = Problem.of(self.network, self.regions_at(radius)[0])
        judge = Judge(self.network, problem)
        graph, shares = problem.graph, np.linspace(0, 1, heuristics.POINTS_ON_A_RAY, endpoint=False)
        points = self.neighbourhood.on_the_way(witness.inputs.ravel().astype(float), shares)
        batches = math.ceil(len(shares) / max(heuristics.RANGE_BATCH_CELLS // graph.column_cost, 1))
        margins = [graph.evaluate(some)[graph.last] for some in np.array_split(points, batches, axis=1)]
        values = problem.goal.value(np.hstack(margins))
        nearer = (judge.confirm(point) for point in points.T[values <= 0][:3])
        return next(filter(None, nearer), witness)
