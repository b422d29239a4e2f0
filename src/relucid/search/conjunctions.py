"""Reduce an and/or goal to conjunctions of margins, for engines that decide one conjunction at a time.

A product of disjunctions is never expanded: one is opened only once the conjunction so far has been met at a point
that is no witness, and then the one that this point breaks most.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.core.errors import Undecided
from relucid.search.context import Context, Search
from relucid.search.tree import Division, Expansion, OpenPart, PartQueue, branch_and_bound
from relucid.spec.problem import Gate

if TYPE_CHECKING:
    from relucid.search.proofs.journal import Notes


class _Met(Exception):
    """The conjunction holds at a point that is no witness."""

    def __init__(self, margins: Floats) -> None:
        self.margins = margins


@dataclass(frozen=True, eq=False)
class Conjunction:
    """An engine refutes `required`, or passes the points at which they hold to `offer`."""

    context: Context
    required: Indices
    is_partial: bool  # the goal asks for more
    notes: Notes | None = None

    def offer(self, points: Floats) -> None:
        """Try the best of these points, [input, point]. If it meets the conjunction, an exception ends the search."""
        context = self.context
        margins = context.margins_at(points)
        worst = np.nan_to_num(margins[self.required].max(axis=0), nan=np.inf)
        best = worst.argmin()
        if worst[best] <= context.query.aim:
            if not self.is_partial or context.problem.goal.value(margins[:, best]) <= context.query.aim:
                context.offer(points[:, best])
            if self.is_partial:
                raise _Met(margins[:, best])

    def accept(self, point: Sequence[Fraction]) -> None:
        """Take a point at which `required` hold exactly. If this returns, the point is on record as a witness."""
        if self.context.offer_real(point):
            return
        if self.is_partial:
            raise _Met(self.context.margins_at(np.array(point, dtype=np.float64)[:, None])[:, 0])
        raise Undecided("a point that exact arithmetic found could not be confirmed")


class _OpenCase(NamedTuple):
    required: Indices  # margins that must all be met
    pending: tuple[Gate, ...]  # disjunctions that must be met too, and are not yet opened
    opened: Gate | None  # the disjunction that was opened last


class _CaseSplitter:
    def __init__(self, context: Context, decide: Callable[[Conjunction], Search]) -> None:
        self._context, self._decide = context, decide
        self._lower, self._floor = context.bounds.low[context.problem.graph.last], context.least_value(context.bounds)
        self._at_centre = context.margins_at(context.centre[:, None])[:, 0]
        self._refutations = Counter[Gate | None]()  # of the cases that came from opening each disjunction

    def expand(self, part: OpenPart[_OpenCase]) -> Expansion[_OpenCase]:
        case, margins = part.item, self._at_centre
        may_save_a_product = len(case.required) > 0 and len(case.pending) > 1
        if not case.pending or may_save_a_product:
            try:
                yield from self._refute(case)
                self._refutations[case.opened] += 1
                return None
            except _Met as met:
                margins = met.margins
            except Undecided:
                if not case.pending:
                    raise
        return Division(self._opened(case, margins), self._floor)

    def _refute(self, case: _OpenCase) -> Search:
        context = self._context
        if (self._lower[case.required] > context.level).any():
            return
        notes = context.notes.conjunction(case.required) if context.notes else None
        yield from self._decide(Conjunction(context, case.required, bool(case.pending), notes))
        if notes:
            notes.finish()

    def _possible(self, gate: Gate) -> list[Gate]:
        return [choice for choice in gate.choices() if not choice.value(self._lower) > self._context.level]

    def _opened(self, case: _OpenCase, margins: Floats) -> list[_OpenCase]:
        """The cases of one pending disjunction. The last is the one that a point with these margins is nearest to."""

        def urgency(gate: Gate) -> tuple[bool, int, float]:
            # A disjunction whose cases keep failing goes first, or every other choice would be tried around it.
            return not self._possible(gate), self._refutations[gate], float(gate.value(margins))

        gate = max(case.pending, key=urgency)
        if notes := self._context.notes:
            notes.opening(case.required, gate)
        choices = sorted(self._possible(gate), key=lambda choice: -float(choice.value(margins)))
        others = tuple(other for other in case.pending if other is not gate)
        return [_OpenCase(np.append(case.required, choice.margins), others + choice.gates, gate) for choice in choices]


def by_conjunctions(context: Context, decide: Callable[[Conjunction], Search]) -> Search:
    """A search of the whole goal, depth first over its cases. It is sound and complete if `decide` is."""
    goal = context.problem.goal
    root, cases = OpenPart(_OpenCase(goal.margins, goal.gates, None)), _CaseSplitter(context, decide)
    yield from branch_and_bound(root, cases.expand, PartQueue(context.budget), lambda: context.level)
