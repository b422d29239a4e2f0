"""Output ranges under an abstract domain."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias, TypedDict, Unpack

import numpy as np

from relucid.api.loading import NetworksLike, PropertyLike, as_network, as_query, input_region, only_network, regions_of
from relucid.api.options import Options, split_off
from relucid.core.arrays import Floats
from relucid.core.budget import Budget
from relucid.core.errors import InputError, OutOfTime, Undecided
from relucid.core.options import DOMAINS, Arithmetic, DomainName
from relucid.domains.choice import DomainChoice
from relucid.domains.inputs import InputSet
from relucid.domains.shapes import Star
from relucid.domains.walk import merged_phases, unstable_counts
from relucid.graph.execution import check_ranges, rounds_by_default
from relucid.graph.graph import Graph
from relucid.graph.network import Network
from relucid.search.ranges import Bisector, Cell, attained_least
from relucid.search.solve import ONLY_OVER_THE_REALS, semantics
from relucid.spec.formula import TRUE, Property
from relucid.spec.specification import specification_of

RegionLike: TypeAlias = PropertyLike | Star

DEFAULT_SECONDS_PER_DOMAIN = 10.0
_ATTACK_SECONDS = 2.0


class DomainOptions(TypedDict, total=False):
    """Keyword arguments of `bounds`, `compare_domains` and the plots.

    splits: How many times to bisect the input region; 0 by default.
    keep: How many zonotopes `zonotope-join` keeps apart; 1 by default.
    optimise: Whether `backsub` tunes its slopes for each output.
    timeout: Seconds from the call; where several domains run, for each of them, and 10 by default.
    threads: The most cores to use.
    arithmetic: What the ranges cover; see `SearchOptions`. By default, the model's own.
    """

    splits: int
    keep: int
    optimise: bool
    timeout: float | None
    threads: int | None
    arithmetic: Arithmetic | None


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

    @staticmethod
    def of(network: NetworksLike | None, region: RegionLike | None, options: Options, budget: Budget) -> Setting:
        if isinstance(region, Star):
            if network is None:
                raise InputError("no network is given")
            loaded = options.in_arithmetic(as_network(only_network(network), budget), rounds_inputs=True)
            if region.predicate.under(budget).is_empty:
                raise InputError("the input region is empty")
            return Setting(loaded, [InputSet.of_star(region, loaded.graph.input_size)], None)
        loaded, formula = as_query(network, region, budget, options.arithmetic)
        inputs = input_region(formula, specification_of(loaded))
        regions = regions_of(loaded, inputs, network if region is None else region, budget)
        if not regions:
            raise InputError("the input region is empty")
        sets = [InputSet.of_region(each) for each in regions]
        boxes = [each.box.outer for each in regions if each.rest is TRUE]
        return Setting(options.in_arithmetic(loaded, rounds_inputs=True), sets, formula, boxes)

    def attack(self, most_seconds: float) -> Floats:
        """What it attains of `both_signs`."""
        graph, seconds = self.both_signs(), min(_ATTACK_SECONDS, most_seconds) / len(self.sets)
        with np.errstate(all="ignore"):
            return np.min([attained_least(each.feeding(graph), each.predicate, seconds) for each in self.sets], axis=0)

    def both_signs(self) -> Graph:
        """A graph that ends in the outputs and then their negations, so that lower bounds say everything."""
        outputs = self.network.variables["Y"]
        count = len(outputs)
        twice, signs = outputs.take(np.tile(np.arange(count), 2)), np.repeat([1.0, -1.0], count)
        return self.network.measuring(twice, np.arange(2 * count), signs)


def split_options(options: DomainOptions, name: DomainName = "backsub") -> tuple[DomainChoice, Options]:
    own, search = split_off(("splits", "keep", "optimise"), options)
    return DomainChoice(name, **own), search


@dataclass(eq=False)
class _Bounding:
    setting: Setting
    choice: DomainChoice
    budget: Budget
    attained: Floats | None = None
    partitions: list[set[Cell]] = field(default_factory=list, init=False)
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
        return self._result("timed-out", "Time ran out" + ("; the ranges so far hold." if self.partitions else "."))

    def _result(self, verdict: str, reason: str) -> OutputBounds:
        network, phases = self.setting.network, dict[int, np.ndarray]()
        cells, size = (
            [cell for each in self.partitions for cell in each.copy()],
            2 * len(network.variables["Y"]),
        )
        least = np.min([cell.least for cell in cells], axis=0) if cells else np.full(size, -np.inf)
        for box in self.setting.boxes:
            check_ranges(network, least[: size // 2], -least[size // 2 :], box)
        for cell in [cell for each in self.partitions[: len(self.setting.sets)] for cell in each.copy()]:
            phases = merged_phases(phases, cell.phases)
        attained = np.full(size, np.inf) if self.attained is None else self.attained
        (lower, negated), (reached, reached_negated) = np.split(least, 2), np.split(attained, 2)
        timing = self.choice.name, verdict, network.labelled(reason), self.seconds or time.perf_counter() - self.started
        specification = specification_of(network)
        names = tuple(specification.output_names()) if specification else ()
        own = slice(len(names) or None)  # without the products that assertions add
        ends = lower[own], 0.0 - negated[own], reached[own], 0.0 - reached_negated[own]
        return OutputBounds(*timing, *ends, unstable_counts(phases), network.arithmetic, names)


def bounds(
    network: NetworksLike | None,
    region: RegionLike | None = None,
    domain: DomainName = "backsub",
    **options: Unpack[DomainOptions],
) -> OutputBounds:
    """The range of each output over an input region, as one domain sees it.

    Args:
        region: A query file or a `Property`, of which only the conditions on inputs count; a `Zonotope`; or a `Star`.
        domain: "interval", "symbolic", "relaxed", "zonotope", "zonotope-join", "backsub", "star" or "exact".
        options: See `DomainOptions`.
    """
    choice, settings = split_options(options, domain)
    nothing = np.zeros(0)
    unstarted = OutputBounds(
        domain,
        "timed-out",
        "Time ran out while the input was being read.",
        0.0,
        nothing,
        nothing,
        nothing,
        nothing,
        [],
        "real",
    )
    return settings.run_alone(
        lambda budget: _Bounding(Setting.of(network, region, settings, budget), choice, budget), unstarted
    )


def compare_domains(
    network: NetworksLike | None,
    region: RegionLike | None = None,
    domains: Sequence[DomainName] = DOMAINS,
    **options: Unpack[DomainOptions],
) -> list[OutputBounds]:
    """`bounds` under several domains. One that fails or does not apply says so in its result."""
    choice, settings = split_options(options)
    setting = Setting.of(network, region, settings, Budget())
    settings = replace(settings, timeout=settings.timeout_or(DEFAULT_SECONDS_PER_DOMAIN))
    attained = setting.attack(settings.timeout or 0)

    def under(name: DomainName) -> OutputBounds:
        job = partial(_Bounding, setting, replace(choice, name=name), attained=attained)
        return settings.run_alone(job, job(Budget()).stopped())

    return [under(name) for name in domains]
