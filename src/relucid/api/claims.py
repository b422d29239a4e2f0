"""From a statement to the checker's claim. The writer and `check` both build theirs here, and `check` trusts this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial

import numpy as np

from relucid.api.loading import origin
from relucid.api.options import Options
from relucid.api.query_regions import offsets_for
from relucid.checker.claim import Claim
from relucid.checker.endless import endless_intervals
from relucid.checker.node_rule import Ends, Rejected
from relucid.checker.node_rules import rules_for
from relucid.checker.plain_intervals import last_intervals
from relucid.core.arrays import Floats
from relucid.formats.certificate import CertificatePart, Proof
from relucid.graph.execution import Default, pins_need_rounding
from relucid.graph.graph import Graph
from relucid.graph.intervals import Intervals
from relucid.graph.network import Network
from relucid.graph.rewriting import over_the_reals
from relucid.spec.bounded_tail import bounded_tail, largest_input, without_refuted
from relucid.spec.formula import FALSE, Property, pins, without_integers
from relucid.spec.problem import check_variables
from relucid.spec.regions import Region, cases, fenced, stated_limits
from relucid.spec.statement import BOUNDED, Statement, Way


@np.errstate(all="ignore")
def query_statement(
    network: Network, formula: Property, source: object, options: Options, default: Default
) -> Statement:
    """What `verify` is asked. `source` is where the formula came from."""
    with origin(source):
        check_variables(network, formula)
    values = [value for _, value in pins(formula)] if pins_need_rounding(network, options.arithmetic, default) else []
    rounds_inputs = bool(values) and values != np.array(values, float).astype(network.element_type).tolist()
    return statement_of(options.in_arithmetic(network, default, rounds_inputs), formula, source)


def statement_of(network: Network, formula: Property, source: object = None) -> Statement:
    """If it is about nearby inputs, it has the way "offsets", to the same statement in one input and an offset."""
    ways: dict[str, Way] = {BOUNDED: partial(_bounded, network, formula)}
    if (offsets := offsets_for(network, formula)) and not (network.whole_inputs or without_integers(formula)[1]):
        ways["offsets"] = lambda: [Statement(offsets.in_network(network), offsets.in_formula(formula), source=source)]
    return Statement(network, formula, own_ways=ways, unlikely_ways=[BOUNDED], source=source)


def _as_intervals(graph: Graph, ends: Mapping[int, Ends]) -> Intervals:
    return Intervals(graph, *({node: own[side] for node, own in ends.items()} for side in (0, 1)))


@np.errstate(all="ignore")
def checked_intervals(graph: Graph, low: Floats, high: Floats) -> Intervals:
    """The checker's own, on a box whose ends may be infinite. Raises Rejected if some node may have no value."""
    return _as_intervals(graph, endless_intervals(graph, (low, high)))


class IntervalJudge:
    """It tells which regions of one network the checker's plain intervals refute."""

    def __init__(self, network: Network) -> None:
        self._network, self._named = network, {n for each in network.variables.values() for n in each.nodes.tolist()}
        self._graph = network.graph.part_for(self._named)
        self._rules = rules_for(self._graph)

    @np.errstate(all="ignore")
    def refuted(self, regions: Sequence[Region]) -> list[bool]:
        low, high = np.stack([region.box.outer for region in regions], axis=1)
        ends, is_finite = last_intervals(self._graph, self._rules, (low, high), self._named)

        def is_refuted(number: int) -> bool:
            own = _as_intervals(self._graph, {node: (low[number], high[number]) for node, (low, high) in ends.items()})
            return bool(is_finite[number]) and without_refuted(regions[number].rest, self._network, own) is FALSE

        return list(map(is_refuted, range(len(regions))))


@np.errstate(all="ignore")
def _bounded(network: Network, formula: Property) -> list[Statement]:
    """The formula's cases, if it has several. Or else what is left behind the nodes that have bounds over the reals.

    A runtime takes only the finite numbers of its type, so the statement about those comes last.
    """
    if len(own := list(cases(formula))) != 1:
        return [statement_of(network, case) for case in own]
    graph, relaxed, statements = over_the_reals(network.graph), without_integers(formula)[0], []
    intervals = checked_intervals(graph, *stated_limits(relaxed, graph.input_size))
    if (rest := without_refuted(relaxed, network, intervals)) is not FALSE:
        if (tail := bounded_tail(rest, network, intervals)) is None:
            raise Rejected("the checker's bounds leave the outputs unbounded")
        statements.append(Statement.of_region(*tail))
    if network.arithmetic != "real":
        statements.append(Statement(network, fenced(formula, graph.input_size, largest_input(network))))
    return statements


@np.errstate(all="ignore")
def claim_to_refute(statement: Statement, choices: Mapping[str, Sequence[float]]) -> Claim:
    """Whatever the `choices` are, it has a witness if the statement has one.

    They choose among forms of the graph's products and quotients, which `graph/region_forms.py` explains,
    and those of a quantized graph, which `Claim` does. The choice "twins" pairs the units of two networks.
    """
    restated = as_read = statement.network
    if not as_read.graph.is_piecewise_linear:
        from relucid.graph.region_forms import network_in_form

        restated = network_in_form(as_read, choices)
    region = statement.box, statement.ball, statement.asks_for_the_winner
    return Claim(
        replace(restated, keeps_its_form=True), statement.formula, *region, as_read, choices, choices.get("twins", ())
    )


@np.errstate(all="ignore")
def claim_to_witness(statement: Statement) -> Claim:
    """It leaves no room for a tie between a Softmax's scores, which would make a witness of a near miss."""
    return Claim(statement.network, statement.formula, statement.box, statement.ball)


def proof_part(claim: Claim, proof: Proof, choices: Mapping[str, tuple[float, ...]]) -> CertificatePart:
    return CertificatePart("", claim.network_hash(), claim.query_hash(), "", proof, choices)


def witness_part(claim: Claim, point: tuple[Fraction, ...], element_type: str) -> CertificatePart:
    return CertificatePart("", claim.network_hash(), claim.query_hash(), element_type, Proof(rationals=point))
