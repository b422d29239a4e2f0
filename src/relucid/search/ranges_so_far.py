"""Lower bounds over one input set that only improve: cheap ones first, and then those of the chosen domain."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.budget import Budget
from relucid.core.errors import OutOfTime, Undecided
from relucid.domains.choice import DomainChoice
from relucid.domains.intervals import BacksubDomain, IntervalDomain
from relucid.domains.predicate import Predicate
from relucid.domains.walk import Domain
from relucid.graph.graph import Graph
from relucid.search.ranges import Bisector, Cell


class RangesSoFar:
    """What is known of a graph's last node, which is the outputs and then their negations.

    `cells` and `best` are sound at any moment, also for a thread other than the one that does the work.
    """

    def __init__(self, graph: Graph, predicate: Predicate, choice: DomainChoice, budget: Budget) -> None:
        self._graph, self._predicate, self._budget = graph, predicate, budget
        self._bisector = Bisector(graph, choice, budget, is_mirrored=True)
        self._kept = np.full(graph.sizes[graph.last], -np.inf)  # the best bounds of the walks that have ended
        self._walking: Domain[Any] | None = None
        self._cells: set[Cell] = set()

    @property
    def cells(self) -> set[Cell]:
        """The chosen domain's partition of the set. It is empty until that domain has bounded the whole set."""
        return self._cells.copy()

    @property
    def own(self) -> Floats:
        """The bounds of the chosen domain alone."""
        cells = self.cells
        return np.min([cell.least for cell in cells], axis=0) if cells else np.full(len(self._kept), -np.inf)

    @property
    def best(self) -> Floats:
        walking, best = self._walking, np.fmax(self._kept, self.own)
        return np.fmax(best, walking.least_so_far()) if walking else best

    def by_intervals(self) -> None:
        with suppress(MemoryError):
            self._walk(IntervalDomain(self._graph, self._budget), self._predicate)

    def by_outputs_alone(self, budget: Budget) -> None:
        """Substitute back the outputs, for as long as `budget` allows. Constraints would take LPs, and are left out."""
        box = Predicate.box(self._predicate.low, self._predicate.high, self._predicate.ball)
        with suppress(OutOfTime, Undecided, MemoryError):
            self._walk(BacksubDomain(self._graph, budget, inner=False, is_mirrored=True), box)

    def by_chosen_domain(self) -> None:
        self._cells = {self._walk(self._bisector.domain(), self._predicate)}

    def by_splitting(self) -> None:
        self._bisector.narrow(self._cells)

    def _walk(self, domain: Domain[Any], predicate: Predicate) -> Cell:
        """Keep what the domain reaches, however its walk ends, and then let go of its arrays."""
        self._walking = domain
        try:
            cell = self._bisector.cell(predicate, domain=domain)
            self._kept = np.fmax(self._kept, cell.least)
            return cell
        finally:
            self._kept = np.fmax(self._kept, domain.least_so_far())
            self._walking = None
