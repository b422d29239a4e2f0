"""What the searches of one region share, and the contract that they keep."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.bounding.device import Device
from relucid.bounding.ladder import Climb, Ladder, finished
from relucid.bounding.means import Means
from relucid.core.arrays import Floats
from relucid.core.budget import Budget
from relucid.core.errors import Undecided
from relucid.core.result import Progress, Witness
from relucid.graph.graph import Graph
from relucid.graph.intervals import Intervals, propagate, why_unbounded
from relucid.graph.network import Network
from relucid.parallel.helpers import HelperPool
from relucid.search import heuristics
from relucid.search.witness import Found, Judge, is_second_best
from relucid.spec.problem import Gate, Problem
from relucid.spec.regions import Region

if TYPE_CHECKING:
    from relucid.search.proofs.journal import ProofJournal, RegionNotes

# A search yields every few milliseconds so that others get a turn. It *returns* only when it has dealt with its
# whole region, raises Found with a witness, and raises Undecided when it gives up. A Progress that it yields is
# proved: in the whole region, the goal's value is at least that bound or else above the query's level.
Search: TypeAlias = Generator[Progress | None, None, None]
Report = TypeVar("Report")


@dataclass(eq=False)
class Query:
    """What all regions of one query share.

    A part is settled when the goal's value is above `level` all over it. To decide a property, that is 0. With a
    `tolerance`, the search minimises instead: each better witness lowers the level, and the search goes on. A decision
    may begin at a higher level, to leave room for a runtime's rounding; a point that comes that close lowers it to 0.
    """

    budget: Budget
    spare_threads: threading.Semaphore  # beyond the one that drives the searches
    on_compile: Callable[[], None]
    tolerance: float | None = None
    statistics: Counter[str] = field(default_factory=Counter)
    witness: Witness | None = None  # the best so far; in a decision, a second-best one that is kept in reserve
    witnessed: float = math.inf  # the goal's value at it
    level: float = 0.0
    rests_on_tolerances: bool = False
    device: Device = field(default_factory=Device)
    helpers: HelperPool = field(default_factory=HelperPool)
    journal: ProofJournal | None = None  # if a certificate is asked for
    is_kernel_ready: bool = False  # the caller has loaded `bisect`'s kernel on purpose, so it may go first
    is_counted: bool = False  # its work is being counted, so no step may depend on the clock

    def turn(self, seconds: float) -> float:
        """The time that a solver gets for a call which is meant to last at most so long."""
        return min(math.inf if self.is_counted else seconds, self.budget.remaining)

    def apart(self) -> Query:
        """A decision on the way to this query's answer. It has the same deadline, but may cut its own short."""
        return Query(
            self.budget.part(),
            self.spare_threads,
            self.on_compile,
            statistics=self.statistics,
            device=self.device,
            helpers=self.helpers,
            is_kernel_ready=self.is_kernel_ready,
        )

    @property
    def is_minimising(self) -> bool:
        return self.tolerance is not None

    @property
    def aim(self) -> float:
        """A point is worth offering if the goal's value there is at most this."""
        return 2 * self.level if self.tolerance is None else self.witnessed - self.tolerance / 2


class Doubt:
    """A search that cannot settle one part can prove nothing, but looks on a little for a witness."""

    def __init__(self) -> None:
        self.error: Undecided | None = None
        self._until = math.inf

    def note(self, error: Undecided) -> None:
        self.error, self._until = error, min(self._until, time.monotonic() + heuristics.GRACE_SECONDS)

    def check(self) -> None:
        if self.error and time.monotonic() > self._until:
            raise self.error

    def conclude(self) -> None:
        if self.error:
            raise self.error


class _SharedClimb:
    """Bounds that several searches may wait for. Whichever has the turn takes the next step."""

    def __init__(self, steps: Generator[Progress, None, Bounds]) -> None:
        self._steps = steps
        self._outcome: Bounds | Exception | None = None

    def steps(self) -> Generator[Progress, None, Bounds]:
        while self._outcome is None:
            try:
                step = next(self._steps)
            except StopIteration as end:
                self._outcome = end.value
            except Exception as error:
                self._outcome = error
            else:
                yield step
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome


def _each_step(climb: Climb, report: Callable[[str], Report]) -> Generator[Report, None, Bounds]:
    while True:
        try:
            stage = next(climb)
        except StopIteration as end:
            bounds: Bounds = end.value
            return bounds
        yield report(stage)


def _reported(climb: Climb, bound: float) -> Generator[Progress, None, Bounds]:
    """A rung's steps as progress, with the `bound` that an earlier rung has proved."""
    return _each_step(climb, lambda stage: Progress(0.0, bound, stage=stage))


@dataclass(frozen=True, eq=False)
class Context:
    """One region of a query: its problem, the judge of its witnesses, and its bounds, which are computed on demand."""

    problem: Problem
    judge: Judge
    query: Query
    # Where proofs are failing, as starts for the attack.
    seeds: deque[Floats] = field(default_factory=lambda: deque(maxlen=heuristics.SEEDS_KEPT))
    # The best points of the attack's last rounds, and the points that were offered but are no witnesses.
    best_points: deque[Floats] = field(default_factory=lambda: deque(maxlen=heuristics.BEST_POINTS_KEPT))
    near_misses: deque[Floats] = field(default_factory=lambda: deque(maxlen=heuristics.NEAR_MISSES_KEPT))
    known: Intervals | None = None  # bounds on some nodes, from a larger box
    ladders: dict[Graph, Ladder] = field(default_factory=dict)  # a context's copies share them

    @staticmethod
    def of(network: Network, region: Region, query: Query, keep_values: bool = False) -> Context:
        problem = Problem.of(network, region, keep_values)
        return Context(problem, Judge(network, problem), query)

    @staticmethod
    def of_each_execution(network: Network, region: Region, query: Query, keep_values: bool = False) -> list[Context]:
        """A context for each graph that a proof must cover in this region."""
        contexts = [Context.of(each, region, query, keep_values) for each in network.executions]
        return contexts[:1] if contexts[-1].cannot_saturate() else contexts

    def cannot_saturate(self) -> bool:
        """Whether this is an optimised graph that, in this region, computes just what the file's own does."""
        if (excess := self.judge.network.variables.get("excess")) is None:
            return False
        nodes = set(excess.nodes.tolist()) & self.problem.graph.sizes.keys()
        intervals = propagate(self.problem.graph.part_for(nodes), *self.problem.box.outer)
        return all((intervals.high[node] <= 0).all() for node in nodes)

    @property
    def budget(self) -> Budget:
        return self.query.budget

    @property
    def level(self) -> float:
        return self.query.level

    @property
    def notes(self) -> RegionNotes | None:
        problem = self.judge.problem if self.problem.decoding else self.problem  # a certificate has the plain inputs
        return self.query.journal.on(problem) if self.query.journal else None

    def count(self, what: str, amount: int = 1) -> None:
        self.query.statistics[what] += amount

    def within(self, low: Floats, high: Floats, known: Intervals | None = None) -> Context:
        return replace(self, problem=self.problem.within(low, high), known=known or self.known)

    def with_bounds(self, bounds: Bounds) -> Context:
        """A copy that has these bounds in place of those that it would compute."""
        better = replace(self)
        vars(better).update(bounds=bounds, rough_bounds=bounds)
        return better

    @property
    def ladder(self) -> Ladder:
        graph, query = self.problem.graph, self.query
        if graph not in self.ladders:
            means = Means(query.budget, query.spare_threads, query.device, query.on_compile)
            self.ladders[graph] = Ladder(graph, means)
        return self.ladders[graph]

    @cached_property
    def rough_bounds(self) -> Bounds:
        """The ladder's first rung: intervals on the inner nodes, and back-substitution for the margins alone."""
        return finished(self._first_rung.steps())

    @cached_property
    def bounds(self) -> Bounds:
        """The ladder's top rung, which is CROWN for every open unit; or a lower rung that refutes the goal."""
        return finished(self._other_rungs.steps())

    def until_rough_bounds(self) -> Generator[Progress, None, Bounds]:
        """`rough_bounds`, with a yield every moment on the way."""
        if "rough_bounds" not in vars(self):
            yield from self._first_rung.steps()
        return self.rough_bounds

    def until_bounds(self) -> Generator[Progress, None, Bounds]:
        """`bounds`, with a yield every moment on the way."""
        if not self.has_bounds:
            yield from self._other_rungs.steps()
        return self.bounds

    @cached_property
    def _first_rung(self) -> _SharedClimb:
        return _SharedClimb(_reported(self.ladder.intervals(self.problem.box.outer, self.problem.ball), -math.inf))

    @cached_property
    def _other_rungs(self) -> _SharedClimb:
        return _SharedClimb(self._climb())

    def _climb(self) -> Generator[Progress, None, Bounds]:
        problem, known, bound = self.problem, self.known, -math.inf
        if self.ladder.is_large and known is None:
            rough = yield from self.until_rough_bounds()
            self._note_rung(2)
            goal = None if self.query.is_minimising else problem.goal.value
            known = bounds = yield from _reported(self.ladder.parallel_planes(rough, goal), self.least_value(rough))
            if self.refutes(bounds) and not self.query.is_minimising:
                return bounds
            bound = self.least_value(bounds)
            self._note_rung(3)
        return self.in_step((yield from _reported(self.ladder.crown(problem.box.outer, problem.ball, known), bound)))

    def _note_rung(self, rung: int) -> None:
        if notes := self.notes:
            notes.rung = rung

    def bounds_within(self, known: Intervals | None) -> Bounds:
        return self.in_step(finished(self.ladder.crown(self.problem.box.outer, self.problem.ball, known)))

    def in_step(self, bounds: Bounds) -> Bounds:
        """Tighten the margins of a pair of networks by following their difference."""
        if (second_from := self.judge.network.second_from) is not None and not self.refutes(bounds):
            from relucid.bounding.difference import tighten_in_step

            is_open = ~(bounds.low[self.problem.graph.last] > self.level)
            relations = tighten_in_step(bounds, second_from, np.flatnonzero(is_open), self.budget)
            bounds.relations = () if self.notes else relations  # a certificate has no such rows
        return bounds

    @property
    def needs_finite_noise(self) -> bool:
        network = self.judge.network
        return network.arithmetic != "real" or network.graph.may_wrap

    def covers_execution(self, bounds: Bounds) -> bool:
        """Whether the error terms hold, which they do only while a runtime's sums stay finite."""
        return not self.needs_finite_noise or bounds.has_finite_noise

    @property
    def is_tiny(self) -> bool:
        """Whether the problem is piecewise linear, and so small that an LP of it takes about a millisecond."""
        graph = self.problem.graph
        return graph.is_piecewise_linear and not graph.has_steps and graph.products <= heuristics.TINY_PRODUCTS

    @property
    def lacks_bounds(self) -> bool:
        """Whether `bounds` may have met a pole, or left a curve's domain."""
        return not (self.problem.graph.is_piecewise_linear or self.bounds.has_finite_noise)

    def why_unbounded(self, bounds: Bounds) -> str:
        precision = self.judge.network.precision if self.judge.network.arithmetic != "real" else "float64"
        return why_unbounded(bounds, precision) or f"{precision} may overflow in this region"

    @cached_property
    def centre(self) -> Floats:
        low, high = self.problem.box.outer
        return self.problem.ball.centre if self.problem.ball else low / 2 + high / 2

    def least_value(self, bounds: Bounds) -> float:
        return float(self.problem.goal.value(bounds.low[self.problem.graph.last]))

    def proved_value(self, bounds: Bounds) -> float:
        """`least_value`, or minus infinity if the bounds do not cover the runtime."""
        return self.least_value(bounds) if self.covers_execution(bounds) else -math.inf

    def refutes(self, bounds: Bounds) -> bool:
        return self.least_value(bounds) > self.level

    def deciding_slopes(self, bounds: Bounds) -> Floats:
        """[input]: the slopes of the linear lower bound on the margin that decides the goal's bound."""
        last = self.problem.graph.last
        distances = np.abs(bounds.low[last] - self.least_value(bounds))
        deciding = np.eye(len(distances), 1, -int(distances.argmin()))
        return np.nan_to_num(bounds.linear_bound(last, deciding)[0][:, 0])

    def refutes_at(self, point: Floats) -> bool:
        """Whether bounds refute a single point. If not, no splitting can settle the parts around it."""
        return self.refutes(finished(self.until_bounds_at(point)))

    def until_bounds_at(self, point: Floats) -> Generator[None, None, Bounds]:
        """Bounds at a single point, with a yield every moment on the way."""
        return _each_step(self.ladder.whole((point, point), None), lambda _: None)

    @property
    def has_bounds(self) -> bool:
        """Whether some search has computed `bounds`."""
        return "bounds" in vars(self)

    def has_refuted(self, gate: Gate) -> bool:
        """Whether the bounds rule out a gate. It is False until some search has computed them."""
        return self.has_bounds and bool(gate.value(self.bounds.low[self.problem.graph.last]) > self.level)

    def margins_at(self, points: Floats) -> Floats:
        """[margin, point], for points as [input, point]."""
        return self.problem.graph.evaluate(points)[self.problem.graph.last]

    def as_input(self, point: Floats) -> Floats:
        """The network's input for a point of the problem, which may be a quantizer's codes."""
        decoding = self.problem.decoding
        return np.clip(decoding(point) if decoding else point, *self.judge.problem.box.outer)

    def offer(self, point: Floats) -> None:
        """Raise Found if `point`, rounded for the runtime, is a witness. When minimising, keep it if it is the best."""
        query, point = self.query, self.as_input(point)
        if query.tolerance is None:
            witness = self.judge.confirm(point)
            if witness and not is_second_best(witness):
                raise Found(witness)
            self._reserve(witness)
            self.near_misses.append(np.nan_to_num(point))
            query.level = 0.0
        elif (measured := self.judge.measure(point)) and measured[1] < query.witnessed:
            query.witness, query.witnessed = measured
            query.level = min(query.level, query.witnessed - query.tolerance)

    def offer_real(self, point: Sequence[Fraction]) -> bool:
        """Like `offer`, but a point that is a witness only over the reals is kept in reserve, and gives True."""
        self.offer(np.array(point, dtype=np.float64))
        witness = self.judge.confirm_real(point)
        if witness and self.judge.network.replay is None:
            raise Found(witness)
        self._reserve(witness)
        return witness is not None

    def settle(self, codes: Floats) -> None:
        """Run a batch of a quantized input's codes in every arithmetic, which leaves nothing to prove of them."""
        assert self.problem.decoding
        query, points = self.query, self.problem.decoding(codes)
        values, doubt = self.judge.least_values(points), Doubt()
        for column in np.argsort(values).tolist():
            self.budget.check()
            if values[column] > query.level:
                continue
            self.offer(codes[:, column])
            if query.tolerance is not None:
                query.level = min(query.level, self.judge.least_value(points[:, column]) - query.tolerance)
            elif not query.witness:
                try:
                    self._reserve(self.judge.confirm_codes(points[:, column]))
                except Undecided as error:
                    doubt.note(error)
        doubt.conclude()

    def _reserve(self, witness: Witness | None) -> None:
        """Keep a second-best witness. One that onnxruntime shows replaces one that holds over the reals alone."""
        kept = self.query.witness
        if witness and (not kept or (kept.exact_inputs and not witness.exact_inputs)):
            self.query.witness = witness
            self.budget.shorten(heuristics.GRACE_SECONDS)


def unless_bounds_refute(context: Context, search: Search) -> Search:
    """Climb the ladder of bounds, and go on to `search` only if no rung refutes the goal."""
    for rung in (context.until_rough_bounds, context.until_bounds):
        bounds = yield from rung()
        if context.refutes(bounds):
            return
        yield Progress(0.0, context.least_value(bounds))
    yield from search
