"""CaDiCaL, with the network plugged in as its user propagator."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial

import numpy as np
from pysat.engines import Propagator
from pysat.solvers import Cadical195

from relucid.bounding.backsub import Bounds
from relucid.core.errors import Undecided
from relucid.search import heuristics
from relucid.search.branch.lp_tree import LpTree
from relucid.search.conjunctions import Conjunction, by_conjunctions
from relucid.search.context import Context, Search, unless_bounds_refute
from relucid.search.planet.theory import Parts, Theory
from relucid.search.refine import refined


class _Bridge(Propagator):  # type: ignore[misc]
    """Keeps the trail, and hands the theory's clauses to the solver.

    A callback can neither yield nor raise. So each turn runs under an assumption of its own, and ends by denying it.
    """

    def __init__(self, theory: Theory) -> None:
        super().__init__()
        self._theory = theory
        self._values = np.zeros(theory.literals.end, np.int8)
        self._trail: list[int] = []
        self._level_starts: list[int] = []
        self._fixed: set[int] = set()
        self._clauses: list[list[int]] = []
        self._checked = b""
        self.error: BaseException | None = None
        self._turn, self._turn_ends, self.has_ended_turn = 0, 0.0, False

    def begin_turn(self, assumption: int) -> None:
        self._turn, self.has_ended_turn = assumption, False
        self._turn_ends = time.perf_counter() + heuristics.SAT_TURN_SECONDS

    def on_assignment(self, literal: int, fixed: bool = False) -> None:
        variable = abs(literal)
        if variable < len(self._values):
            self._values[variable] = 1 if literal > 0 else -1
            if fixed:
                self._fixed.add(variable)
            else:
                self._trail.append(variable)

    def on_new_level(self) -> None:
        self._level_starts.append(len(self._trail))

    def on_backtrack(self, level: int) -> None:
        if level < len(self._level_starts):
            start = self._level_starts[level]
            self._values[[variable for variable in self._trail[start:] if variable not in self._fixed]] = 0
            del self._trail[start:], self._level_starts[level:]

    def _end_turn(self) -> None:
        self.has_ended_turn = True
        self._clauses.append([-self._turn])

    def propagate(self) -> list[int]:
        if self._clauses or self.has_ended_turn or self._values.tobytes() == self._checked:
            return []
        if time.perf_counter() > self._turn_ends:
            self._end_turn()
        elif all((self._values[group] >= 0).any() for group in self._theory.literals.groups):
            self._checked = self._values.tobytes()
            try:
                self._clauses += self._theory.lessons(self._values[: self._theory.literals.count] < 0)
            except BaseException as error:
                self.error = error
                self._end_turn()
        return []

    def check_model(self, model: list[int]) -> bool:
        """No model is accepted: a witness ends the search by an exception, and anything else is blocked."""
        excluded = np.zeros(self._theory.literals.count, bool)
        excluded[[-literal for literal in model if -len(excluded) < literal < 0]] = True
        try:
            self._clauses += [[-self._turn]] if self.error else [self._theory.settle(excluded)]
        except BaseException as error:
            self.error = error
            self._end_turn()
        return False

    def decide(self) -> int:
        suggestion = self._theory.suggestion
        return suggestion if suggestion and not self._values[abs(suggestion)] else 0

    def provide_reason(self, literal: int) -> list[int]:
        raise AssertionError("implied phases are given as clauses, so no reason is ever asked for")

    def has_clause(self) -> bool:
        return bool(self._clauses)

    def add_clause(self) -> list[int]:
        """Asked only after `has_clause`. Here [] is the empty clause, which ends the proof."""
        return self._clauses.pop()


def _decide(parts: Parts, conjunction: Conjunction) -> Search:
    context = conjunction.context
    bounds: Bounds | None = context.bounds
    if parts.refinement:
        bounds = yield from refined(context, conjunction.required, conjunction.notes)
    if bounds is None:
        return
    tree = LpTree(context, bounds)
    root = yield from tree.solve(bounds.phases, conjunction)
    if root.bound > context.level or not tree.examine(conjunction, bounds.phases, root, root.bound):
        return
    theory = Theory(conjunction, tree, parts)
    bridge, turn = _Bridge(theory), theory.literals.end
    with Cadical195() as solver:
        solver.connect_propagator(bridge)
        for variable in range(1, theory.literals.end):
            solver.observe(variable)
        solver.append_formula(list(theory.literals.clauses()))
        try:
            while True:
                yield theory.tally.report(root.bound)
                turn += 1
                solver.observe(turn)
                bridge.begin_turn(turn)
                found_model = solver.solve([turn])
                if bridge.error:
                    raise bridge.error
                if found_model is None:
                    raise Undecided("the SAT solver stopped without an answer")
                if found_model:
                    raise Undecided("the SAT solver kept a model that was rejected")
                if not bridge.has_ended_turn:
                    break
        finally:
            for name in ("decisions", "conflicts"):  # CaDiCaL does not count the theory's conflicts
                context.count(name, solver.accum_stats()[name])
            solver.disconnect_propagator()
    theory.tally.conclude()


def planet(context: Context, parts: Parts = Parts()) -> Search:  # noqa: B008 (it is immutable)
    if context.notes:  # these clauses come with no multipliers
        parts = replace(parts, implied_phases=False, inferred_clauses=False)
    for name in ("decisions", "conflicts", "LPs", "cache hits"):
        context.count(name, 0)
    return unless_bounds_refute(context, by_conjunctions(context, partial(_decide, parts)))
