"""The range of each output under one abstract domain, beside the range that an attack attains."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from relucid.core.arrays import Floats, Mask
from relucid.core.budget import Budget
from relucid.core.errors import OutOfTime, Undecided
from relucid.domains.choice import DomainChoice
from relucid.domains.inputs import InputSet
from relucid.domains.walk import merged_phases, unstable_counts
from relucid.graph.execution import check_ranges, rounds_by_default
from relucid.graph.graph import Graph
from relucid.graph.network import Network
from relucid.search.attack.outputs import attained_least
from relucid.search.ranges import Bisector, Cell
from relucid.search.solve import ONLY_OVER_THE_REALS, semantics
from relucid.spec.formula import Property
from relucid.spec.specification import specification_of

_ATTACK_SECONDS = 2.0


@dataclass(frozen=True, eq=False)
class OutputBounds:
    """Every output lies between `lower` and `upper`. An attack reached the attained ends, so the rest is slack.

    `verdict` is "bounded", or else "timed-out" or "unknown" with the best ranges that were had by then.
    """

    domain: str
    verdict: str
    reason: str
    seconds: float
    lower: Floats
    upper: Floats
    attained_lower: Floats
    attained_upper: Floats
    unstable: list[int]  # units with more than one phase, for each nonlinear layer
    arithmetic: str
    names: tuple[str, ...] = ()  # of the outputs and hidden nodes, if a VNN-LIB 2.0 query declares them


@dataclass(frozen=True, eq=False)
class Setting:
    """A network, and the sets whose union is the input region."""

    network: Network
    sets: list[InputSet]
    formula: Property | None
    boxes: Sequence[tuple[Floats, Floats]] = ()  # those of the sets that are plain boxes

    def attack(self, most_seconds: float) -> Floats:
        """The least value of each element of `both_signs` that an attack reaches."""
        graph, seconds = self.both_signs(), min(_ATTACK_SECONDS, most_seconds) / len(self.sets)
        with np.errstate(all="ignore"):
            return np.min([attained_least(each.feeding(graph), each.predicate, seconds) for each in self.sets], axis=0)

    def both_signs(self) -> Graph:
        """A graph that ends in the outputs and then their negations, so that lower bounds say everything."""
        outputs = self.network.variables["Y"]
        count = len(outputs)
        twice, signs = outputs.take(np.tile(np.arange(count), 2)), np.repeat([1.0, -1.0], count)
        return self.network.measuring(twice, np.arange(2 * count), signs)


@dataclass(eq=False)
class RangeJob:
    """Bounds the outputs. `stopped` gives sound ranges at any moment."""

    setting: Setting
    choice: DomainChoice
    budget: Budget
    attained: Floats | None = None
    partitions: list[set[Cell]] = field(default_factory=list, init=False)  # for each execution and each set
    started: float = field(default_factory=time.perf_counter, init=False)
    seconds: float | None = None  # that the domain took, once it is done

    def run(self) -> OutputBounds:
        network = self.setting.network
        try:
            with np.errstate(all="ignore"):
                if network.uncovered:
                    raise Undecided(f"{network.uncovered}; for those of the graph alone, use --arithmetic as-written")
                graphs = [replace(self.setting, network=each).both_signs() for each in network.executions]
                posed = [each.posed(graph) for graph in graphs for each in self.setting.sets]
                bisectors = [Bisector(own, self.choice, self.budget) for own, _ in posed]
                self.partitions = [{own.cell(inputs)} for own, (_, inputs) in zip(bisectors, posed, strict=True)]
                for bisector, cells in zip(bisectors, self.partitions, strict=True):
                    bisector.narrow(cells)
        except (Undecided, MemoryError) as doubt:
            return self._result("unknown", f"No ranges: {str(doubt) or 'memory ran out'}.")
        except OutOfTime:
            return self.stopped()
        self.seconds = time.perf_counter() - self.started
        if self.attained is None:
            self.attained = self.setting.attack(self.budget.remaining / 2)
        return self.stopped()

    def stopped(self) -> OutputBounds:
        if self.seconds is not None:
            network, reason = self.setting.network, f"Every output stays within its {self.choice.name} range"
            result = self._result("bounded", f"{reason}, {semantics(network)}.")
            if rounds_by_default(network) and not np.isfinite([result.lower, result.upper]).all():
                return replace(result, reason=result.reason + ONLY_OVER_THE_REALS)
            return result
        reason = "Time ran out; the ranges so far hold." if self.partitions else "Time ran out."
        return self._result("timed-out", reason)

    def _result(self, verdict: str, reason: str) -> OutputBounds:
        network = self.setting.network
        count = len(network.variables["Y"])
        partitions = [each.copy() for each in self.partitions]  # another thread may still be refining them
        cells = [cell for each in partitions for cell in each]
        least = np.min([cell.least for cell in cells], axis=0) if cells else np.full(2 * count, -np.inf)
        for box in self.setting.boxes:
            check_ranges(network, least[:count], -least[count:], box)
        phases: dict[int, Mask] = {}
        for partition in partitions[: len(self.setting.sets)]:  # those of the first execution
            for cell in partition:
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
