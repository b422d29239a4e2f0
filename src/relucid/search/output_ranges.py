"""The range of each output under one abstract domain, beside the range that an attack attains."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from relucid.core.arrays import Floats, Mask
from relucid.core.budget import Budget
from relucid.core.errors import OutOfTime, Undecided
from relucid.core.rounding import TINY, Reals
from relucid.domains.choice import DomainChoice
from relucid.domains.inputs import InputSet
from relucid.domains.predicate import Predicate
from relucid.domains.walk import merged_phases, unstable_counts
from relucid.graph.execution import check_ranges, rounds_by_default
from relucid.graph.graph import Graph, Node
from relucid.graph.intervals import propagate
from relucid.graph.network import Elements, Network
from relucid.search import heuristics
from relucid.search.attack.outputs import attained_least
from relucid.search.ranges_so_far import RangesSoFar
from relucid.search.solve import ONLY_OVER_THE_REALS, semantics
from relucid.spec.formula import Property
from relucid.spec.specification import specification_of

_ATTACK_SECONDS = 2.0
_ATTACK_BYTES_PER_ELEMENT = 256  # of the graph: its least batch of points, with their values and their gradients


@dataclass(frozen=True, eq=False)
class OutputBounds:
    """The range of each output over a region, as `bounds` finds it.

    Attributes:
        domain: The abstract domain's name.
        verdict: "bounded", or else "timed-out" or "unknown" with the best ranges that were reached by then.
        reason, seconds, arithmetic: As in a `Result`.
        lower, upper: Every output is proved to lie between these.
        attained_lower, attained_upper: What an attack reached, so the true ends lie between these and the proved ones.
        unstable: For each nonlinear layer, the number of units with more than one phase.
        names: Those of the outputs and hidden nodes, if a VNN-LIB 2.0 query declares them.
    """

    domain: str
    verdict: str
    reason: str
    seconds: float
    lower: Floats
    upper: Floats
    attained_lower: Floats
    attained_upper: Floats
    unstable: list[int]
    arithmetic: str
    names: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Setting:
    """A network, and the sets whose union is the input region."""

    network: Network
    sets: list[InputSet]
    formula: Property | None
    boxes: Sequence[tuple[Floats, Floats]] = ()  # those of the sets that are plain boxes

    def attack(self, most_seconds: float, budget: Budget) -> Floats:
        """The least value of each element of `both_signs` that an attack reaches. Without the memory, it is inf."""
        budget.on_stage("attacking")
        graph, seconds = self.both_signs(), min(_ATTACK_SECONDS, most_seconds) / len(self.sets)
        least = np.full(graph.sizes[graph.last], np.inf)
        if budget.fits(_ATTACK_BYTES_PER_ELEMENT * sum(graph.sizes.values())):
            with np.errstate(all="ignore"), suppress(MemoryError):
                for each in self.sets:
                    least = np.minimum(least, attained_least(each.feeding(graph), each.predicate, seconds))
        return least

    def hull(self) -> Predicate | None:
        """One box around all the sets, if there are several and each lies in a box of inputs."""
        if len(self.sets) == 1 or len(self.boxes) < len(self.sets):
            return None
        lows, highs = zip(*self.boxes, strict=True)
        return Predicate.box(np.min(lows, axis=0), np.max(highs, axis=0))

    def both_signs(self) -> Graph:
        """A graph that ends in the outputs and then their negations, so that lower bounds say everything."""
        outputs = self.network.variables["Y"]
        count = len(outputs)
        twice, signs = outputs.take(np.tile(np.arange(count), 2)), np.repeat([1.0, -1.0], count)
        return self.network.measuring(twice, np.arange(2 * count), signs)


def _unbounded_if_any_node_is(graph: Graph, inputs: Predicate) -> Graph:
    """A Sigmoid or a Sign has bounds on any argument, but a runtime's NaN passes through it, or is hidden by a mask.

    So the outputs get zero times each element that intervals cannot bound.
    """
    intervals = propagate(graph, inputs.low, inputs.high)
    suspects = [
        Elements.of_node(node, len(noise)).take(np.flatnonzero(~np.isfinite(noise)))
        for node, noise in intervals.noise.items()
        if not np.isfinite(noise).all()
    ]
    if not suspects or not np.isfinite(intervals.magnitude(graph.last)).any():
        return graph
    elements, count = Elements.concatenate(suspects), graph.sizes[graph.last]
    rows, zero = np.zeros(len(elements), np.intp), Reals.of(np.zeros(1))
    op, sources = elements.combine(rows, Reals.within(np.zeros(len(rows)), TINY), zero, graph.sizes)
    guard = Node(max(graph.sizes) + 1, op, sources, (1,))
    terms = Elements(np.repeat([graph.last, guard.id], count), np.append(np.arange(count), np.zeros(count, np.intp)))
    graph = graph.with_nodes([*graph.nodes, guard])
    ones = Reals.of(np.ones(2 * count))
    return graph.ending_in(*terms.combine(np.tile(np.arange(count), 2), ones, Reals.of(np.zeros(count)), graph.sizes))


@dataclass(eq=False)
class RangeJob:
    """Bounds the outputs. `stopped` gives sound ranges at any moment.

    A finished job reports the chosen domain's own ranges. One that is cut short reports the best that it has, so under
    a time limit cheap bounds go first.
    """

    setting: Setting
    choice: DomainChoice
    budget: Budget
    attained: Floats | None = None
    ranges: list[RangesSoFar] = field(default_factory=list, init=False)  # for each execution and each set
    hulls: list[RangesSoFar] = field(default_factory=list, init=False)  # for each execution, of all the sets at once
    started: float = field(default_factory=time.perf_counter, init=False)
    seconds: float | None = None  # that the domain took, once it is done

    def run(self) -> OutputBounds:
        try:
            with np.errstate(all="ignore"):
                self._pose()
                self.seconds = self._bound()
        except (Undecided, MemoryError) as doubt:
            return self._given_up(str(doubt) or "memory ran out")
        except OutOfTime:
            return self.stopped()
        if self.attained is None:
            self.attained = self.setting.attack(self.budget.remaining / 2, self.budget)
        return self.stopped()

    def _pose(self) -> None:
        setting, choice, network = self.setting, self.choice, self.setting.network
        if network.uncovered:
            raise Undecided(f"{network.uncovered}; for those of the graph alone, use --arithmetic as-written")
        graphs = [replace(setting, network=each).both_signs() for each in network.executions]
        if hull := setting.hull():
            self.hulls = [self._ranges_of(graph, hull) for graph in graphs]
        for each in self.hulls:  # before all else, since there may be thousands of sets
            each.by_intervals()
        posed = [each.posed(graph, choice.keeps_forms) for graph in graphs for each in setting.sets]
        self.ranges = [self._ranges_of(graph, predicate) for graph, predicate in posed]

    def _ranges_of(self, graph: Graph, predicate: Predicate) -> RangesSoFar:
        if self.setting.network.arithmetic != "real":
            self.budget.check()
            graph = _unbounded_if_any_node_is(graph, predicate)
        return RangesSoFar(graph, predicate, self.choice, self.budget)

    def _bound(self) -> float:
        """Run the chosen domain on every set. The result is the seconds that this took, without the cheap bounds."""
        is_cheapest = self.choice.name == "interval" and not self.choice.splits
        cheap_go_first = math.isfinite(self.budget.remaining) and not is_cheapest
        if cheap_go_first:
            self._bound_cheaply()
        started = time.perf_counter()
        try:
            for each in self.ranges:
                each.by_chosen_domain()
            for each in self.ranges:
                each.by_splitting()
        except (Undecided, MemoryError):
            if not cheap_go_first:
                self._bound_cheaply()
            raise
        return time.perf_counter() - started

    def _bound_cheaply(self) -> None:
        for each in self.ranges:
            each.by_intervals()
        seconds = heuristics.OUTPUTS_ALONE_SHARE * self.budget.remaining
        budget = self.budget.part(min(seconds, heuristics.OUTPUTS_ALONE_MOST_SECONDS))
        for each in self.ranges:
            if budget.remaining > 0:
                each.by_outputs_alone(budget)

    def stopped(self) -> OutputBounds:
        if self.seconds is not None:
            network, reason = self.setting.network, f"Every output stays within its {self.choice.name} range"
            own = np.min([each.own for each in self.ranges], axis=0)
            if (own == np.inf).all():
                return self._result("bounded", "The input region is empty, and so is every range.", own)
            result = self._result("bounded", f"{reason}, {semantics(network)}.", own)
            if np.isfinite([result.lower, result.upper]).all():
                return result
            advice = ONLY_OVER_THE_REALS if rounds_by_default(network) else ""
            return replace(result, reason=f"{result.reason} Some ends of those ranges are infinite.{advice}")
        best = self._best()
        reason = "Time ran out; the ranges so far hold." if np.isfinite(best).any() else "Time ran out."
        return self._result("timed-out", reason, best)

    def _given_up(self, why: str) -> OutputBounds:
        best = self._best()
        if not np.isfinite(best).any():
            return self._result("unknown", f"No ranges: {why}.", best)
        return self._result("unknown", f"The {self.choice.name} domain gave up: {why}. The ranges so far hold.", best)

    def _best(self) -> Floats:
        """The best lower bounds that any domain has reached, on the outputs and then their negations."""
        best = np.full(2 * len(self.setting.network.variables["Y"]), -np.inf)
        for covering in (self.ranges, self.hulls):
            if covering:
                best = np.fmax(best, np.min([each.best for each in covering], axis=0))
        return best

    def _result(self, verdict: str, reason: str, least: Floats) -> OutputBounds:
        network = self.setting.network
        count = len(network.variables["Y"])
        for box in self.setting.boxes:
            check_ranges(network, least[:count], -least[count:], box)
        phases: dict[int, Mask] = {}
        if all(each.cells for each in self.ranges):
            for each in self.ranges[: len(self.setting.sets)]:  # those of the first execution
                for cell in each.cells:
                    phases = merged_phases(phases, cell.phases)
        attained = np.full(2 * count, np.inf) if self.attained is None else self.attained
        specification = specification_of(network)
        names = tuple(specification.output_names()) if specification else ()
        shown = len(names) or count  # without the products that assertions add
        return OutputBounds(
            domain=self.choice.name,
            verdict=verdict,
            reason=network.labelled(reason),
            seconds=self.seconds or time.perf_counter() - self.started,
            lower=least[:shown],
            upper=0.0 - least[count : count + shown],
            attained_lower=attained[:shown],
            attained_upper=0.0 - attained[count : count + shown],
            unstable=unstable_counts(phases),
            arithmetic=network.arithmetic,
            names=names,
        )
