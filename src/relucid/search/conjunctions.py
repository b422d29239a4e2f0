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
from relucid.search.context import Context, Doubt, Search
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
        """Look at the best of a batch of points. Raises if that settles this conjunction."""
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


class _Case(NamedTuple):
    required: Indices
    pending: tuple[Gate, ...]
    share: float
    opened: Gate | None  # the disjunction that was split last


def by_conjunctions(context: Context, decide: Callable[[Conjunction], Search]) -> Search:
    lower, floor = context.bounds.low[context.problem.graph.last], context.least_value(context.bounds)
    at_centre = context.margins_at(context.centre[:, None])[:, 0]
    stack = [_Case(context.problem.goal.margins, context.problem.goal.gates, 1.0, None)]
    settled, doubt, refutations = 0.0, Doubt(), Counter[Gate | None]()

    def possible(gate: Gate) -> list[Gate]:
        return [choice for choice in gate.choices() if not choice.value(lower) > context.level]

    while stack:
        (required, pending, share, opened), margins = stack.pop(), at_centre
        if not pending or (len(required) and len(pending) > 1):
            try:
                if not (lower[required] > context.level).any():
                    notes = context.notes.conjunction(required) if context.notes else None
                    for step in decide(Conjunction(context, required, bool(pending), notes)):
                        yield step and doubt.report(settled + share * step.settled, floor if stack else step.bound)
                    if notes:
                        notes.finish()
                settled += share
                refutations[opened] += 1
                continue
            except _Met as met:
                margins = met.margins
            except Undecided as error:
                if not pending:
                    doubt.note(error)
                    doubt.report(settled, floor)
                    continue
        yield doubt.report(settled, floor)
        # A disjunction whose branches keep failing goes first, or every other choice would be tried around it.
        gate = max(pending, key=lambda each: (not possible(each), refutations[each], float(each.value(margins))))
        if context.notes:
            context.notes.opening(required, gate)
        choices = sorted(possible(gate), key=lambda choice: -float(choice.value(margins)))
        others = tuple(other for other in pending if other is not gate)
        stack += [_Case(np.append(required, c.margins), others + c.gates, share / len(choices), gate) for c in choices]
        settled += 0 if choices else share
    doubt.conclude()
