"""Searches that close in on a number from both sides. Both ends are valid whenever they are stopped."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from relucid.basics.budget import Budget
from relucid.basics.errors import OutOfTime, Undecided
from relucid.basics.result import Bracket, BracketVerdict, Progress, Witness
from relucid.basics.text import text_down, text_up
from relucid.model.classifier import Neighbourhood
from relucid.model.formula import Property
from relucid.model.problem import Problem
from relucid.model.regions import Region
from relucid.search.context import Context, Query, Search
from relucid.search.schedule import Runner
from relucid.search.solve import ON_TOLERANCES, Job, semantics
from relucid.search.witness import Found, Judge

_MOST_PROBES = 4
_LEAST_PATIENCE = 0.1  # seconds that every probe gets before more are opened
_CLOSE_ENOUGH = 1.01  # the ratio of a bracket's ends, where rounding keeps it from narrowing
_POINTS_ON_A_RAY = 64


@dataclass(eq=False)
class _Bracketing(Job):
    tolerance: float

    def ends(self) -> tuple[float, float, Witness | None]:
        raise NotImplementedError

    def describe(self, lower: float, upper: float) -> str:
        raise NotImplementedError

    def search(self) -> Search:
        raise NotImplementedError

    def run(self) -> Bracket:
        try:
            self.drive(self.search())
        except OutOfTime:
            return self.stopped()
        except Undecided as doubt:
            return self._bracket("unknown", f" The search gave up: {doubt}.")
        return self._bracket("converged", "")

    def stopped(self) -> Bracket:
        return self._bracket("timed-out", " Time ran out before the bracket closed.")

    def _bracket(self, verdict: BracketVerdict, remark: str) -> Bracket:
        (lower, upper, witness), query = self.ends(), self.query
        reason = self.describe(lower, upper) + remark + ON_TOLERANCES * query.rests_on_tolerances
        details = witness, self.network.arithmetic, query.rests_on_tolerances, dict(query.statistics)
        return Bracket(
            verdict, reason, time.perf_counter() - self.started, *details, lower=float(lower), upper=float(upper)
        )


@dataclass(eq=False)
class LargestLead(_Bracketing):
    """One branch-and-bound search that minimises the goal's value, which is the lead negated."""

    region: Region
    label: int
    _proved: float = field(default=-math.inf, init=False)

    def search(self) -> Search:
        query, problem = self.query, Problem.of(self.network, self.region, keep_values=True)
        query.tolerance, query.level = self.tolerance, math.inf
        context = Context(problem, Judge(self.network, problem), query)
        context.offer(context.centre)
        if not math.isfinite(query.witnessed):
            raise Undecided("the network's output is not finite in the middle of the range")
        self._proved = context.least_value(context.rough_bounds)
        for progress in self.strategy.search(context):
            self._proved = max(self._proved, min(progress.bound, query.level)) if progress else self._proved
            yield progress and Progress(progress.settled, self._proved, self.ends()[:2])
        self._proved = max(self._proved, query.level)

    def ends(self) -> tuple[float, float, Witness | None]:
        return 0.0 - self.query.witnessed, 0.0 - self._proved, self.query.witness

    def describe(self, lower: float, upper: float) -> str:
        found = (
            f"An input makes class {self.label} lead by {text_down(lower)}"
            if lower > -math.inf
            else "No input was tried"
        )
        return f"{found}; none makes it lead by more than {text_up(upper)}, {semantics(self.network.arithmetic)}."


@dataclass(eq=False)
class _Probe(Runner):
    query: Query | None = None
    is_blocked: bool = False  # it cannot be decided, and only marks its place


@dataclass(eq=False)
class SafeRadius(_Bracketing):
    """Every relaxation depends on the radius, so the radius is what this search branches on first.

    A few radii are open at once and take turns. None is started over: a proof at one settles all below it, and a
    witness settles all from its own distance up.
    """

    neighbourhood: Neighbourhood
    unwanted: Property
    change: str  # what the unwanted input does, in words
    _doubt: Undecided | None = field(default=None, init=False)
    _lower: float = field(default=0.0, init=False)
    _nearest: tuple[float, Witness | None] = field(default=(math.inf, None), init=False)
    _is_centre_safe: bool = field(default=False, init=False)

    def ends(self) -> tuple[float, float, Witness | None]:
        return self._lower, *self._nearest

    def describe(self, lower: float, upper: float) -> str:
        if upper == 0:
            return f"No radius is safe: the input itself {self.change}."
        within = "that the noise allows" if lower >= self.neighbourhood.reach else f"within {text_down(lower)}"
        safe = f"No input {within} {self.change}, {semantics(self.network.arithmetic)}"
        found = f"; one at distance {text_up(upper)} {self.change}." if upper < math.inf else "."
        return (safe if self._is_centre_safe else "No radius is proved safe") + found

    def search(self) -> Search:
        probes, reach = (
            {radius: self._probe(radius) for radius in (0.0, self.neighbourhood.reach)},
            self.neighbourhood.reach,
        )
        try:
            while True:
                for radius in [each for each in probes if not self._is_open(each)]:
                    probes.pop(radius).search.close()
                if (self._nearest[0] - self._lower <= self.tolerance and 0.0 not in probes) or self._lower >= reach > 0:
                    return
                self._open_more(probes)
                running = [radius for radius, probe in probes.items() if not probe.is_blocked]
                if not running:
                    is_vague = (
                        not self._is_centre_safe or self._nearest[0] > _CLOSE_ENOUGH * self._lower + 2 * self.tolerance
                    )
                    if self._doubt and is_vague:
                        raise self._doubt
                    return
                radius = min(running, key=lambda each: probes[each].delay)
                self._step(radius, probes[radius])
                settled = self._lower / min(self._nearest[0], reach) if self._lower else 0.0
                yield Progress(settled, -math.inf, self.ends()[:2])
        finally:
            for probe in probes.values():
                probe.search.close()

    def _is_open(self, radius: float) -> bool:
        return (radius > self._lower or not self._is_centre_safe) and radius < self._nearest[0]

    def _probe(self, radius: float) -> _Probe:
        query = replace(self.query, budget=Budget(self.query.budget.remaining))
        return _Probe(self.search_of(self.neighbourhood.region(Fraction(radius), self.unwanted), query), query=query)

    def _open_more(self, probes: dict[float, _Probe]) -> None:
        """When every open radius is proving hard, try an easier one at each end."""
        patience = max(_LEAST_PATIENCE, (time.perf_counter() - self.started) / 8)
        if any(probe.delay < patience and not probe.is_blocked for probe in probes.values()):
            return
        marks = [self._lower, *sorted(probes), min(self._nearest[0], self.neighbourhood.reach)]
        for low, high in {(marks[0], marks[1]), (marks[-2], marks[-1])}:
            middle = high / 4 if low == 0 else low / 2 + high / 2
            if high - low > self.tolerance / 2 and low < middle < high:
                probes[middle] = self._probe(middle)
        inner = [radius for radius in sorted(probes)[1:-1] if not probes[radius].is_blocked]
        for radius in sorted(inner, key=lambda each: -probes[each].delay)[_MOST_PROBES - 2 :]:
            probes.pop(radius).search.close()

    def _step(self, radius: float, probe: _Probe) -> None:
        assert probe.query
        try:
            probe.query.budget.check()
            if probe.step() and not probe.query.witness:
                self._lower, self._is_centre_safe = max(self._lower, radius), True
                self.query.rests_on_tolerances |= probe.query.rests_on_tolerances
        except Found as found:
            self._keep(self._pulled_back(found.witness, radius))
            probe.is_blocked = True
        except Undecided as doubt:
            self._doubt, probe.is_blocked = doubt, True
        except OutOfTime:
            self.query.budget.check()
            probe.is_blocked = True
        if probe.query.witness:
            self._keep(probe.query.witness)
            probe.is_blocked = True

    def _keep(self, witness: Witness) -> None:
        distance = self.neighbourhood.distance(witness.exact_inputs or witness.inputs.ravel().tolist())
        if distance < self._nearest[0]:
            self._nearest = distance, witness

    def _pulled_back(self, witness: Witness, radius: float) -> Witness:
        """A witness that is as near as can be found on the line from the centre to this one."""
        problem = Problem.of(self.network, self.neighbourhood.region(Fraction(radius), self.unwanted))
        centre, judge = self.neighbourhood.centre[:, None], Judge(self.network, problem)
        points = centre + (witness.inputs.reshape(-1, 1) - centre) * np.linspace(0, 1, _POINTS_ON_A_RAY, endpoint=False)
        values = problem.goal.value(problem.graph.evaluate(points)[problem.graph.last])
        nearer = (judge.confirm(point) for point in points.T[values <= 0][:3])
        return next(filter(None, nearer), witness)
