"""Searches that close in on a number from both sides. Both ends are valid whenever they are stopped."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from relucid.bounding.backsub import back_substitute
from relucid.core.errors import OutOfTime, Undecided
from relucid.core.result import Bracket, BracketVerdict, Progress, Witness
from relucid.core.text import text_down, text_up
from relucid.graph.execution import Contradiction, rounds_by_default
from relucid.search import heuristics
from relucid.search.context import Context, Query, Search
from relucid.search.schedule import Runner, each_of
from relucid.search.solve import ON_TOLERANCES, ONLY_OVER_THE_REALS, Job, semantics
from relucid.search.witness import Found, Judge
from relucid.spec.classifier import Neighbourhood
from relucid.spec.formula import ZERO, Property, all_of
from relucid.spec.lattice import value_spacing
from relucid.spec.pair import apart, is_one_network
from relucid.spec.problem import Problem
from relucid.spec.regions import Box, Region


def _narrowest(context: Context, witness: Witness, value: float) -> float:
    """About how narrow a bracket the runtime's rounding allows, at a witness where the goal has this value."""
    if not context.judge.network.arithmetic.startswith("float"):
        return 0.0
    point = witness.inputs.ravel().astype(float)
    slack = value - context.least_value(back_substitute(context.problem.graph, (point, point), None, context.budget))
    return heuristics.SLACKS_OF_ROOM * slack if math.isfinite(slack) else 0.0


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
        if lower > upper:
            raise Contradiction("the proved end of a bracket")
        if verdict == "unknown" and rounds_by_default(self.network):
            remark += ONLY_OVER_THE_REALS
        reason = self.network.labelled(self.describe(lower, upper) + remark) + ON_TOLERANCES * query.rests_on_tolerances
        details = witness, self.network.arithmetic, query.rests_on_tolerances, dict(query.statistics)
        return Bracket(
            verdict, reason, time.perf_counter() - self.started, *details, lower=float(lower), upper=float(upper)
        )


@dataclass(eq=False)
class _Largest(_Bracketing):
    """One branch-and-bound search that minimises the goal's value, which is the number sought negated."""

    _proved: float = field(default=-math.inf, init=False)
    _spacing: tuple[float, float] = field(default=(0.0, 0.0), init=False)

    def minimise(self, regions: list[Region]) -> Search:
        """They must be plain boxes, because a comparison among inputs would count as part of the value."""
        query = self.query
        contexts = [each for region in regions for each in Context.of_each_execution(self.network, region, query, True)]
        spacings = {value_spacing(context.problem.graph) for context in contexts}
        self._spacing = spacings.pop() if len(spacings) == 1 else (0.0, 0.0)
        query.tolerance, query.level = max(self.tolerance, heuristics.SHARE_OF_A_STEP * self._spacing[0]), math.inf
        for context in contexts:
            query.budget.check()
            context.offer(context.centre)
        if not math.isfinite(query.witnessed):
            raise Undecided("the network's output is not finite in the middle of the range")
        if self.network.uncovered:  # only the witnessed end can move
            for _ in each_of(map(self.strategy.search, contexts), len(contexts)):
                yield None
        self._proved = min(context.least_value(context.rough_bounds) for context in contexts)
        review_after = heuristics.FIRST_WIDTH_REVIEW
        for progress in each_of(map(self.strategy.search, contexts), len(contexts)):
            if (elapsed := time.perf_counter() - self.started) > review_after:
                assert query.witness
                query.tolerance = max(query.tolerance, _narrowest(contexts[0], query.witness, query.witnessed))
                query.level = min(query.level, query.witnessed - query.tolerance)
                review_after = 2 * elapsed
            self._proved = max(self._proved, min(progress.bound, query.level)) if progress else self._proved
            yield progress and Progress(progress.settled, self._proved, self.ends()[:2])
        self._proved = max(self._proved, query.level)

    def ends(self) -> tuple[float, float, Witness | None]:
        (step, error), proved = self._spacing, self._proved
        if step and math.isfinite(proved):  # the value is a whole number of steps
            proved = max(proved, math.ceil((proved - 2 * error) / step) * step - 2 * error)
        return 0.0 - self.query.witnessed, 0.0 - proved, self.query.witness


@dataclass(eq=False)
class LargestLead(_Largest):
    region: Region
    label: str  # the class, as its user names it

    def search(self) -> Search:
        return self.minimise([self.region])

    def describe(self, lower: float, upper: float) -> str:
        found = (
            f"An input makes class {self.label} lead by {text_down(lower)}"
            if lower > -math.inf
            else "No input was tried"
        )
        return f"{found}; none makes it lead by more than {text_up(upper)}, {semantics(self.network)}."


@dataclass(eq=False)
class _Probe(Runner):
    query: Query | None = None
    is_blocked: bool = False  # it cannot be decided, and only marks its place


@dataclass(eq=False)
class _Probing(_Bracketing):
    """Find the largest size at which a growing set of unwanted inputs is still empty, by deciding it at several.

    A few sizes are open at once and take turns. None is started over: a proof at one settles all below it, and a
    witness settles all from its own size up.
    """

    _doubt: Undecided | None = field(default=None, init=False)
    _lower: float = field(default=0.0, init=False)
    _nearest: tuple[float, Witness | None] = field(default=(math.inf, None), init=False)
    _is_start_safe: bool = field(default=False, init=False)

    def regions_at(self, size: float) -> list[Region]:
        raise NotImplementedError

    def size_of(self, witness: Witness, size: float) -> tuple[float, Witness]:
        """A witness that is as good as one that was found at this size, and the size from which it counts."""
        raise NotImplementedError

    def between(self, start: float, reach: float) -> Search:
        self._lower, probes = start, {size: self._probe(size) for size in (start, reach)}
        try:
            while True:
                for size in [each for each in probes if not self._is_open(each)]:
                    probes.pop(size).search.close()
                width = self._nearest[0] - self._lower
                if (width <= self.tolerance and start not in probes) or self._lower >= reach > start:
                    return
                self._open_more(probes, reach)
                running = [size for size, probe in probes.items() if not probe.is_blocked]
                if not running:
                    is_vague = (
                        not self._is_start_safe
                        or width > heuristics.CLOSE_ENOUGH * abs(self._lower) + 2 * self.tolerance
                    )
                    if self._doubt and is_vague:
                        raise self._doubt
                    return
                size = min(running, key=lambda each: probes[each].delay)
                self._step(size, probes[size])
                near, far = sorted([abs(self._lower), abs(min(self._nearest[0], reach))])
                yield Progress(near / far if near else 0.0, -math.inf, self.ends()[:2])
        finally:
            for probe in probes.values():
                probe.search.close()

    def _is_open(self, size: float) -> bool:
        return (size > self._lower or not self._is_start_safe) and size < self._nearest[0]

    def _probe(self, size: float) -> _Probe:
        query = self.query.apart()
        return _Probe(self.search_of_all(self.regions_at(size), query), query=query)

    def _open_more(self, probes: dict[float, _Probe], reach: float) -> None:
        """When every open size is proving hard, try an easier one at each end."""
        patience = max(heuristics.PROBE_PATIENCE, (time.perf_counter() - self.started) / 8)
        if any(probe.delay < patience and not probe.is_blocked for probe in probes.values()):
            return
        marks = [self._lower, *sorted(probes), min(self._nearest[0], reach)]
        for low, high in {(marks[0], marks[1]), (marks[-2], marks[-1])}:
            middle = high / 4 if low == 0 else low / 2 + high / 2
            if high - low > self.tolerance / 2 and low < middle < high:
                probes[middle] = self._probe(middle)
        inner = [size for size in sorted(probes)[1:-1] if not probes[size].is_blocked]
        for size in sorted(inner, key=lambda each: -probes[each].delay)[heuristics.MOST_PROBES - 2 :]:
            probes.pop(size).search.close()

    def _step(self, size: float, probe: _Probe) -> None:
        assert probe.query
        try:
            probe.query.budget.check()
            if probe.step() and not probe.query.witness:
                self._lower, self._is_start_safe = max(self._lower, size), True
                self.query.rests_on_tolerances |= probe.query.rests_on_tolerances
        except Found as found:
            probe.query.witness = found.witness
        except Undecided as doubt:
            self._doubt, probe.is_blocked = doubt, True
        except OutOfTime:
            self.query.budget.check()
            probe.is_blocked = True
        if probe.query.witness:
            self._nearest = min(self._nearest, self.size_of(probe.query.witness, size), key=lambda each: each[0])
            probe.is_blocked = True


@dataclass(eq=False)
class SafeRadius(_Probing):
    """Every relaxation depends on the radius, so the radius is what this search branches on first."""

    neighbourhood: Neighbourhood
    unwanted: Property
    change: str  # what the unwanted input does, in words

    def ends(self) -> tuple[float, float, Witness | None]:
        return self._lower, *self._nearest

    def describe(self, lower: float, upper: float) -> str:
        if upper == 0:
            return f"No radius is safe: the input itself {self.change}."
        within = "that the noise allows" if lower >= self.neighbourhood.reach else f"within {text_down(lower)}"
        safe = f"No input {within} {self.change}, {semantics(self.network)}"
        found = f"; one at distance {text_up(upper)} {self.change}." if upper < math.inf else "."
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
        centre, judge = self.neighbourhood.centre[:, None], Judge(self.network, problem)
        points = centre + (witness.inputs.reshape(-1, 1) - centre) * np.linspace(
            0, 1, heuristics.POINTS_ON_A_RAY, endpoint=False
        )
        values = problem.goal.value(problem.graph.evaluate(points)[problem.graph.last])
        nearer = (judge.confirm(point) for point in points.T[values <= 0][:3])
        return next(filter(None, nearer), witness)


@dataclass(eq=False)
class _Difference(_Bracketing):
    """The largest difference between the outputs of a pair of networks."""

    regions: list[Region]

    def measuring(self, box: Box) -> Region:
        """Its goal's value is the largest difference negated."""
        return Region(box, apart(self.network, ZERO))

    def describe(self, lower: float, upper: float) -> str:
        if is_one_network(self.network):
            return "The networks compute the same, so they never differ."
        found = f"An input makes the networks differ by {text_down(lower)}; none" if lower else "No input"
        return f"{found} makes them differ by more than {text_up(upper)}, {semantics(self.network)}."


@dataclass(eq=False)
class LargestDifference(_Difference, _Largest):
    """Over plain boxes."""

    def search(self) -> Search:
        if is_one_network(self.network):
            self._proved = 0.0
        else:
            yield from self.minimise([self.measuring(region.box) for region in self.regions])

    def ends(self) -> tuple[float, float, Witness | None]:
        lower, upper, witness = super().ends()
        return max(0.0, lower), upper, witness


@dataclass(eq=False)
class LargestDifferenceByProbes(_Difference, _Probing):
    """Over regions with comparisons among their inputs. A size is a tolerance negated."""

    def search(self) -> Search:
        contexts = (
            Context.of(network, self.measuring(region.box), self.query)
            for region in self.regions
            for network in self.network.executions
        )
        start = min(0.0, *(context.least_value(context.bounds) for context in contexts))
        if not math.isfinite(start):
            raise Undecided("the bounds on the networks' outputs overflow")
        self._lower, self._is_start_safe = start, not self.network.uncovered
        yield from self.between(start, 0.0) if start else ()

    def ends(self) -> tuple[float, float, Witness | None]:
        size, witness = self._nearest
        return max(0.0, -size), 0.0 - self._lower if self._is_start_safe else math.inf, witness

    def regions_at(self, size: float) -> list[Region]:
        unwanted = apart(self.network, -Fraction(size))
        return [replace(region, rest=all_of([region.rest, unwanted])) for region in self.regions]

    def size_of(self, witness: Witness, size: float) -> tuple[float, Witness]:
        point = witness.inputs.ravel().astype(float)
        for region in self.regions:
            context = Context.of(self.network, self.measuring(region.box), self.query)
            measured = context.judge.measure(point)
            # Measuring rounds the point into the box, and only the witness itself is known to be in the region.
            if (
                measured
                and measured[0].exact_inputs == witness.exact_inputs
                and (measured[0].inputs == witness.inputs).all()
            ):
                self.tolerance = max(self.tolerance, _narrowest(context, witness, measured[1]))
                return min(size, measured[1]), witness
        return size, witness
