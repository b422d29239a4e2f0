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
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from relucid.bounding.backsub import Bounds, back_substitute
from relucid.bounding.device import Device
from relucid.core.arrays import Floats
from relucid.core.budget import Budget
from relucid.core.errors import Undecided
from relucid.core.result import Progress, Witness
from relucid.graph.intervals import Intervals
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
        return all((self.rough_bounds.high[node] <= 0).all() for node in nodes)

    @property
    def budget(self) -> Budget:
        return self.query.budget

    @property
    def level(self) -> float:
        return self.query.level

    @property
    def notes(self) -> RegionNotes | None:
        return self.query.journal.on(self.problem) if self.query.journal else None

    @cached_property
    def has_coupled(self) -> bool:
        """Whether some node has no phases and is not affine, so that only a smaller box tightens its bounds."""
        return self.problem.graph.has_coupled

    def count(self, what: str, amount: int = 1) -> None:
        self.query.statistics[what] += amount

    def within(self, low: Floats, high: Floats) -> Context:
        return replace(self, problem=self.problem.within(low, high))

    def with_bounds(self, bounds: Bounds) -> Context:
        """A copy that has these bounds in place of those that it would compute."""
        better = replace(self)
        vars(better).update(bounds=bounds, rough_bounds=bounds)
        return better

    @cached_property
    def rough_bounds(self) -> Bounds:
        """Intervals on the inner nodes, and back-substitution for the margins alone."""
        return back_substitute(self.problem.graph, self.problem.box.outer, self.problem.ball, self.budget, inner=False)

    @cached_property
    def bounds(self) -> Bounds:
        """Back-substitution (CROWN) for every unit whose phase is open."""
        return self.bounds_within(None)

    def bounds_within(self, known: Intervals | None) -> Bounds:
        problem = self.problem
        bounds = back_substitute(problem.graph, problem.box.outer, problem.ball, self.budget, known=known)
        if (second_from := self.judge.network.second_from) is not None and not self.refutes(bounds):
            from relucid.bounding.difference import tighten_in_step

            is_open = ~(bounds.low[problem.graph.last] > self.level)
            tighten_in_step(bounds, second_from, np.flatnonzero(is_open), self.budget)
        return bounds

    @cached_property
    def centre(self) -> Floats:
        low, high = self.problem.box.outer
        return self.problem.ball.centre if self.problem.ball else low / 2 + high / 2

    def least_value(self, bounds: Bounds) -> float:
        return float(self.problem.goal.value(bounds.low[self.problem.graph.last]))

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
        return self.refutes(back_substitute(self.problem.graph, (point, point), None, self.budget))

    def has_refuted(self, gate: Gate) -> bool:
        """Whether the bounds rule out a gate. It is False until some search has computed them."""
        return "bounds" in vars(self) and bool(gate.value(self.bounds.low[self.problem.graph.last]) > self.level)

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
                query.level = min(query.level, self.judge.least_unfused(points[:, column]) - query.tolerance)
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
    """Try intervals, then back-substitution, and only then `search`."""
    if context.refutes(context.rough_bounds):
        return
    yield Progress(0.0, context.least_value(context.rough_bounds))
    if not context.refutes(context.bounds):
        yield Progress(0.0, context.least_value(context.bounds))
        yield from search
