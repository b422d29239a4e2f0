"""Output ranges under an abstract domain."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias, TypedDict, Unpack

import numpy as np

from relucid.api.loading import NetworksLike, PropertyLike, as_network
from relucid.api.options import Options, split_off
from relucid.api.queries import as_query, only_network
from relucid.api.query_regions import input_region, regions_of
from relucid.core.budget import Budget
from relucid.core.errors import InputError
from relucid.core.options import DOMAINS, Arithmetic, DomainName
from relucid.core.result import Progress
from relucid.domains.choice import DomainChoice
from relucid.domains.inputs import InputSet
from relucid.domains.shapes import Star
from relucid.search.output_ranges import OutputBounds as OutputBounds
from relucid.search.output_ranges import RangeJob, Setting
from relucid.spec.formula import TRUE
from relucid.spec.specification import specification_of

RegionLike: TypeAlias = PropertyLike | Star

DEFAULT_SECONDS_PER_DOMAIN = 10.0


class DomainOptions(TypedDict, total=False):
    """Keyword arguments of `bounds`, `compare_domains` and the plots.

    Attributes:
        splits: How many times to bisect the input region; 0 by default.
        keep: How many zonotopes `zonotope-join` keeps apart; 1 by default.
        optimise: Whether `backsub` tunes its slopes for each output.
        timeout: Seconds from the call; where several domains run, for each of them, and 10 by default.
        threads: The most cores to use.
        memory: Megabytes of working memory for each domain; by default, 60% of what is free.
        arithmetic: What the ranges cover; see `SearchOptions`. By default, the model's own.
        on_progress: Called often, perhaps on another thread, with a `Progress` whose `stage` says what is being done.
    """

    splits: int
    keep: int
    optimise: bool
    timeout: float | None
    threads: int | None
    memory: float | None
    arithmetic: Arithmetic | None
    on_progress: Callable[[Progress], None] | None


def setting_of(network: NetworksLike | None, region: RegionLike | None, options: Options, budget: Budget) -> Setting:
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


def split_options(options: DomainOptions, name: DomainName = "backsub") -> tuple[DomainChoice, Options]:
    own, search = split_off(("splits", "keep", "optimise"), options)
    return DomainChoice(name, cores=search.cores, **own), search


def bounds(
    network: NetworksLike | None,
    region: RegionLike | None = None,
    domain: DomainName = "backsub",
    **options: Unpack[DomainOptions],
) -> OutputBounds:
    """The range of each output over an input region, as one domain sees it.

    If time runs out or the domain gives up, the result has the best ranges that were reached, by cheaper means too.

    Args:
        region: A query file or a `Property`, of which only the conditions on inputs count; a `Zonotope`; or a `Star`.
        domain: "interval", "symbolic", "relaxed", "zonotope", "zonotope-join", "backsub", "star" or "exact".
        options: See `DomainOptions`.
    """
    choice, settings = split_options(options, domain)
    nothing, reason = np.zeros(0), "Time ran out while the input was being read."
    unstarted = OutputBounds(domain, "timed-out", reason, 0.0, nothing, nothing, nothing, nothing, [], "real")

    def prepare(budget: Budget) -> RangeJob:
        budget.reporting(settings.on_progress, f"{domain}: ")
        return RangeJob(setting_of(network, region, settings, budget), choice, budget)

    return settings.run_alone(prepare, unstarted)


def compare_domains(
    network: NetworksLike | None,
    region: RegionLike | None = None,
    domains: Sequence[DomainName] = DOMAINS,
    **options: Unpack[DomainOptions],
) -> list[OutputBounds]:
    """Run `bounds` under each of the `domains`. One that fails or does not apply says so in its result."""
    choice, settings = split_options(options)
    setting = setting_of(network, region, settings, Budget())
    settings = replace(settings, timeout=settings.timeout_or(DEFAULT_SECONDS_PER_DOMAIN))
    attained = setting.attack(
        settings.timeout or 0, Budget(memory=settings.memory_bytes).reporting(settings.on_progress)
    )

    def under(name: DomainName) -> OutputBounds:
        def job(budget: Budget) -> RangeJob:
            budget.reporting(settings.on_progress, f"{name}: ")
            return RangeJob(setting, replace(choice, name=name), budget, attained)

        return settings.run_alone(job, job(Budget()).stopped())

    return [under(name) for name in domains]
