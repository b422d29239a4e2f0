"""Reduce an and/or goal to conjunctions of margins, for engines that decide one conjunction at a time.

A small product of disjunctions is expanded. A large one is split lazily: a disjunction is opened only once the
conjunction so far has been met at a point that breaks it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from relucid.basics.arrays import Floats, Indices
from relucid.basics.errors import Undecided
from relucid.basics.result import Progress
from relucid.model.problem import Gate
from relucid.search.context import Context, Search

_MOST_EXPANDED = 32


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

    def offer(self, points: Floats) -> None:
        """Look at the best of a batch of points. Raises if that settles this conjunction."""
        margins = self.context.margins_at(points)
        worst = np.nan_to_num(margins[self.required].max(axis=0), nan=np.inf)
        best = worst.argmin()
        if worst[best] <= 0:
            if not self.is_partial or self.context.problem.goal.value(margins[:, best]) <= 0:
                self.context.offer(points[:, best])
            if self.is_partial:
                raise _Met(margins[:, best])

    def accept(self, point: Sequence[Fraction]) -> None:
        """Take a point at which `required` hold exactly. If this returns, the point is on record as a witness."""
        if self.context.offer_real(point):
            return
        if self.is_partial:
            raise _Met(self.context.margins_at(np.array(point, dtype=np.float64)[:, None])[:, 0])
        raise Undecided("a point that exact arithmetic found could not be confirmed")


def by_conjunctions(context: Context, decide: Callable[[Conjunction], Search]) -> Search:
    lower = context.bounds.low[context.problem.graph.last]
    centre = context.margins_at(np.mean(context.problem.box.outer, axis=0)[:, None])[:, 0]
    stack = [(context.problem.goal.margins, context.problem.goal.gates, 1.0)]
    settled, doubt = 0.0, None
    refutations: dict[Gate, int] = {}
    chosen_last: list[Gate | None] = [None]

    def possible(gate: Gate) -> list[Gate]:
        return [choice for choice in gate.choices() if not choice.value(lower) > 0]

    while stack:
        (required, pending, share), cause = stack.pop(), chosen_last.pop()
        margins = centre
        if not pending or (
            len(required) and math.prod(len(possible(gate)) for gate in pending) > _MOST_EXPANDED and len(pending) > 1
        ):
            try:
                if not (lower[required] > 0).any():
                    for progress in decide(Conjunction(context, required, bool(pending))):
                        yield progress and Progress(settled + share * progress.settled, progress.bound)
                settled += share
                if cause:
                    refutations[cause] = refutations.get(cause, 0) + 1
                continue
            except _Met as met:
                margins = met.margins
            except Undecided as error:
                if not pending:
                    doubt = error
                    continue
        yield None
        # A disjunction whose branches keep failing goes first, or every other choice would be tried around it.
        gate = max(pending, key=lambda each: (not possible(each), refutations.get(each, 0), float(each.value(margins))))
        choices = sorted(possible(gate), key=lambda choice: -float(choice.value(margins)))
        others = tuple(other for other in pending if other is not gate)
        stack += [
            (np.append(required, choice.margins), others + choice.gates, share / len(choices)) for choice in choices
        ]
        chosen_last += [gate] * len(choices)
        settled += 0 if choices else share
    if doubt:
        raise doubt
