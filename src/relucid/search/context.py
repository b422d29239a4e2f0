"""What the searches of one region share, and the contract that they keep."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import TypeAlias

import numpy as np

from relucid.basics.arrays import Floats
from relucid.basics.budget import Budget
from relucid.basics.result import Progress, Witness
from relucid.domains.backsub import Bounds, back_substitute
from relucid.model.problem import Problem
from relucid.search.witness import Found, Judge

# A search yields every few milliseconds so that others get a turn. It *returns* only when it has dealt with its
# whole region, raises Found with a witness, and raises Undecided when it gives up.
Search: TypeAlias = Generator[Progress | None, None, None]

_SECONDS_TO_IMPROVE_A_REAL_WITNESS = 1.0


@dataclass(eq=False)
class Query:
    """What all regions of one query share."""

    budget: Budget
    threads: int
    on_compile: Callable[[], None]
    statistics: Counter[str] = field(default_factory=Counter)
    real_witness: Witness | None = None  # the answer, unless one turns up that the runtime can show


@dataclass(frozen=True, eq=False)
class Context:
    problem: Problem
    judge: Judge
    query: Query

    @property
    def budget(self) -> Budget:
        return self.query.budget

    def count(self, what: str, amount: int = 1) -> None:
        self.query.statistics[what] += amount

    def within(self, low: Floats, high: Floats) -> Context:
        return replace(self, problem=self.problem.within(low, high))

    @cached_property
    def rough_bounds(self) -> Bounds:
        return back_substitute(self.problem.graph, *self.problem.box.outer, self.budget, inner=False)

    @cached_property
    def bounds(self) -> Bounds:
        return back_substitute(self.problem.graph, *self.problem.box.outer, self.budget)

    def refutes(self, bounds: Bounds) -> bool:
        return bool(self.problem.goal.value(bounds.low[self.problem.graph.last]) > 0)

    def margins_at(self, points: Floats) -> Floats:
        return self.problem.graph.evaluate(points)[self.problem.graph.last]

    def offer(self, point: Floats) -> None:
        """Raise Found if `point`, rounded for the runtime, is a witness."""
        if witness := self.judge.confirm(point):
            raise Found(witness)

    def offer_real(self, point: Sequence[Fraction]) -> bool:
        """Like `offer`, but a point that is a witness only over the reals is kept in reserve, and gives True."""
        self.offer(np.array(point, dtype=np.float64))
        witness = self.judge.confirm_real(point)
        if witness and self.judge.network.replay is None:
            raise Found(witness)
        if witness and not self.query.real_witness:
            self.query.real_witness = witness
            self.budget.shorten(_SECONDS_TO_IMPROVE_A_REAL_WITNESS)
        return witness is not None
