"""Deciding one query."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Unpack, cast

from relucid.api.declared import InDeclaredTerms
from relucid.api.loading import NetworkLike, NetworksLike, PropertyLike, as_network, origin
from relucid.api.options import Options, Runnable, SearchOptions
from relucid.api.queries import as_query, in_declared_arithmetic
from relucid.api.query_regions import offsets_for, regions_of, regions_to_decide
from relucid.core.budget import Budget
from relucid.core.errors import InputError
from relucid.core.options import Arithmetic, DomainName
from relucid.core.result import Result
from relucid.formats.assignments import serialise
from relucid.formats.files import PathLike
from relucid.formats.outputs import make_folder
from relucid.graph.execution import Default, pins_need_rounding
from relucid.graph.network import Network
from relucid.search.engines import Strategy
from relucid.search.solve import Decision, Wording
from relucid.spec.formula import Junction, Property
from relucid.spec.regions import Region
from relucid.spec.screening import screened
from relucid.spec.specification import Specification, specification_of

if TYPE_CHECKING:
    from relucid.search.by_cases import ByCases
    from relucid.spec.statement import Statement

UNSTARTED = Result("timed-out", "Time ran out while the input was being read.", 0.0)


def default_arithmetic(network: Network, source: object) -> Default:
    """The arithmetic of a query for which the caller names none. `source` is where its property came from."""
    if specification_of(network):
        return "real"  # one of another type has had its effect already
    if isinstance(source, Property) and not (isinstance(source, Junction) and source.is_whole_file):
        return "own"
    return "vnnlib 1.0"


def in_query_arithmetic(
    network: Network,
    regions: list[Region],
    options: Options,
    default: Default,
    specification: Specification | None = None,
) -> Network:
    """The network with the error terms that a proof on these regions must cover."""
    if specification:
        network = in_declared_arithmetic(network, specification, options.arithmetic)
    # The runtime is given the nearest float32 for a pinned input that is none.
    rounds_inputs = pins_need_rounding(network, options.arithmetic, default) and any(
        region.box.has_inexact_pin(network.element_type) for region in regions
    )
    return options.in_arithmetic(network, default, rounds_inputs)


def with_certificate(options: Options, path: PathLike | None) -> Options:
    """The options of a question that is to write its certificate there, if there is a path."""
    if path is None:
        return options
    from relucid.api.certifying import CertificateWriter

    return replace(options, certifier=CertificateWriter(path, options))


def decision(
    network: Network,
    formula: Property,
    source: object,
    options: Options,
    budget: Budget,
    adjusted: Callable[[Decision], Decision] = lambda job: job,
) -> Runnable[Result]:
    """The job that decides a query. `source` is where the property came from, and `adjusted` may change a search."""
    job = _certified(network, formula, source, options, budget, adjusted)
    if (specification := _with_rounded_assertions(network, options)) is None:
        return job
    from relucid.api.rounded_assertions import CoveringRounding, greatest_sizes

    sizes = greatest_sizes(network, specification, budget)

    def search_of(restated: Callable[..., Property]) -> Runnable[Result]:
        return _search(network, restated(*sizes), source, replace(options, certifier=None), budget.part(), adjusted)

    loose, tight = search_of(specification.loose_formula), partial(search_of, specification.tight_formula)
    return CoveringRounding(job, specification, budget, loose, tight, needs_exact=options.certifier is not None)


def _certified(
    network: Network,
    formula: Property,
    source: object,
    options: Options,
    budget: Budget,
    adjusted: Callable[[Decision], Decision],
) -> Runnable[Result]:
    """The job that decides the formula as it stands, and writes or checks its certificate if there is one."""
    ordinary = partial(_search, network, formula, source, options, budget, adjusted)
    if options.certifier is None:
        return ordinary()
    from relucid.api.claims import query_statement

    def stated(options: Options) -> Statement:
        return query_statement(network, formula, source, options, _default_under(options, network, source))

    executed = partial(stated, _as_executed(options, network))
    job = options.certifier.decision(stated(options), Wording(), ordinary, budget, executed)
    return InDeclaredTerms(job, specification) if (specification := specification_of(network)) else job


def _search(
    network: Network,
    formula: Property,
    source: object,
    options: Options,
    budget: Budget,
    adjusted: Callable[[Decision], Decision],
) -> Runnable[Result]:
    specification = specification_of(network)

    def deciding(network: Network, regions: list[Region]) -> Decision:
        network = in_query_arithmetic(network, regions, options, default_arithmetic(network, source))
        regions = [screened(network, region) for region in regions]
        return adjusted(Decision(*options.basis(network, budget), regions, Wording()))

    regions = regions_to_decide(network, formula, source, budget)
    job = deciding(network, regions)
    whole: Runnable[Result] = job
    is_plain = not any(region.unbounded or region.integers for region in regions)
    if regions and is_plain and (offsets := offsets_for(network, formula)):
        from relucid.search.nearby_inputs import ByOffsets

        restated = offsets.in_network(job.network)
        first = deciding(restated, regions_of(restated, offsets.in_formula(formula), source, budget))
        whole = ByOffsets(first, job, offsets)
    return InDeclaredTerms(whole, specification) if specification else whole


def decision_by_cases(
    networks: NetworksLike | None, source: PropertyLike | None, options: Options, budget: Budget, refusal: InputError
) -> Runnable[Result]:
    """For a query that `as_query` refused: its job if a few whole values steer the model, or else that refusal."""
    from relucid.api.steered import steered_decision

    def loaded(options: Options) -> tuple[ByCases, Property]:
        def in_arithmetic(some: Network, network: Network, regions: list[Region]) -> Network:
            return in_query_arithmetic(network, regions, options, _default_under(options, some, source))

        return steered_decision(networks, source, options, budget, refusal, in_arithmetic)

    job, formula = loaded(options)
    whole: Runnable[Result] = job
    if options.certifier:
        from relucid.api.case_statements import CaseStatements

        executed = _as_executed(options, job.network)
        statement = CaseStatements(job, formula).whole()
        whole = options.certifier.decision(
            statement, job.wording, lambda: job, budget, lambda: CaseStatements(*loaded(executed)).whole()
        )
    if specification := specification_of(job.network):
        whole = InDeclaredTerms(whole, specification)
    if specification := _with_rounded_assertions(job.network, options):
        from relucid.api.rounded_assertions import CoveringRounding

        whole = CoveringRounding(whole, specification, budget)
    return whole


def _with_rounded_assertions(network: Network, options: Options) -> Specification | None:
    """The network's query, if rounding can change its assertions and a search is to cover that."""
    if options.certifier and options.certifier.is_checking:
        return None
    specification = specification_of(network)
    is_rounded = specification and network.arithmetic != "real" and specification.needs_room
    return specification if is_rounded else None


def _default_under(options: Options, network: Network, source: object) -> Default:
    """`check` asks for no more than the reals, unless a query's types do, or the model runs quantized."""
    is_checking = options.certifier and options.certifier.is_checking
    return "real" if is_checking and not network.runs_quantized else default_arithmetic(network, source)


def _as_executed(options: Options, network: Network) -> Options:
    return replace(options, arithmetic=cast(Arithmetic, network.precision)) if network.replay else options


def _by_way_of(source: NetworkLike, job: Decision, options: Options, budget: Budget) -> Decision:
    from relucid.search.via_reduced import ViaReduced
    from relucid.spec.pair import paired, without_scores

    reduced = as_network(source, budget)
    with origin(source):
        default: Default = "real" if job.network.arithmetic == "real" else "own"
        reduced = in_query_arithmetic(reduced, job.regions, options, default, specification_of(job.network))
        pair = without_scores(paired(job.network, reduced))
    return ViaReduced(*options.basis(job.network, budget), job.regions, job.wording, reduced, pair)


def verify(
    network: NetworksLike | None,
    property: PropertyLike | None = None,
    *,
    via: NetworkLike | None = None,
    domain: DomainName | None = None,
    splits: int = 0,
    keep: int = 1,
    optimise: bool = False,
    certificate: PathLike | None = None,
    serialise_assignments: PathLike | None = None,
    **options: Unpack[SearchOptions],
) -> Result:
    """Decide whether any input has the unwanted behaviour that `property` describes.

    Args:
        network: An .onnx, .nnet or .rlv file, an `onnx.ModelProto`, or the result of `load_network`. For a VNN-LIB 2.0
            query with several networks, a mapping from their names to such models.
        property: A .vnnlib file or a `Property`. Leave it out to use a .rlv file's own assertions.
        via: A reduced copy of the network to try first. The verdict is still about `network`.
        domain: Answer with this abstract domain alone, so `unsat` or `unknown`. `splits`, `keep` and `optimise`
            go with it; see `DomainOptions`.
        certificate: A file for the proof or the witness, which `check` takes. It is there afterwards only if the
            verdict is `sat` or `unsat`, and then it has been checked.
        serialise_assignments: A folder, in which each variable of a witness becomes an ONNX tensor `NAME.pb`.
        options: See `SearchOptions`.

    Raises:
        InputError: The input is bad or unsupported.
    """
    settings = Options(**options)
    source = network if property is None else property
    lacks_a_domain = domain is None and (splits or keep != 1 or optimise)
    has_domain_and_engine = domain is not None and settings.engine != "auto"
    if lacks_a_domain or has_domain_and_engine:
        raise InputError("splits, keep and optimise go with a domain, and a domain goes with no engine")
    if via is not None and domain is not None:
        raise InputError("a domain answers alone, so it does not go with a reduced network (--via)")

    def adjusted(job: Decision) -> Decision:
        if domain is not None:
            from relucid.domains.choice import DomainChoice

            job.strategy = Strategy(domain=DomainChoice(domain, splits, keep, optimise))
        return job if via is None else _by_way_of(via, job, settings, job.query.budget)

    def prepare(budget: Budget) -> Runnable[Result]:
        try:
            loaded, formula = as_query(network, property, budget, settings.arithmetic)
        except InputError as refusal:
            if via is not None or domain is not None:
                raise
            return decision_by_cases(network, property, settings, budget, refusal)
        return decision(loaded, formula, source, settings, budget, adjusted)

    settings = with_certificate(settings, certificate)
    if certificate is not None and (via is not None or domain is not None):
        raise InputError("a certificate goes with no domain and no --via")
    if serialise_assignments is not None:
        make_folder(serialise_assignments)
    result = settings.run_alone(prepare, UNSTARTED)
    if serialise_assignments is not None and result.witness:
        serialise(result.witness, serialise_assignments, (network, property, via))
    return result


def warmup(on_compile: Callable[[], None] | None = None) -> None:
    """Compile the kernels now, unless they are in the cache, so that no query has to."""
    from relucid.bounding import dual, patches
    from relucid.checker import compiled
    from relucid.kernels import annealing, explorer, shallow

    announce = cache(on_compile or (lambda: None))  # once is enough
    announced = partial(explorer.load_kernel, announce), partial(patches.load_kernels, announce)
    for load in (*announced, dual.load_kernels, shallow.load_kernel, annealing.load_kernel, compiled.load_loops):
        Budget().enforce(load)
