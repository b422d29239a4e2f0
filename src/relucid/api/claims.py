"""From a statement to the checker's claim. The writer and `check` both build theirs here, and `check` trusts this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from relucid.api.loading import origin
from relucid.api.options import Options
from relucid.api.query_regions import offsets_for
from relucid.checker.claim import Claim
from relucid.checker.witness import pins
from relucid.formats.certificate import CertificatePart, Proof
from relucid.graph.execution import Default
from relucid.graph.network import Network
from relucid.spec.formula import Property, without_integers
from relucid.spec.problem import check_variables
from relucid.spec.statement import Statement


@np.errstate(all="ignore")
def query_statement(
    network: Network, formula: Property, source: object, options: Options, default: Default
) -> Statement:
    """What `verify` is asked. `source` is where the formula came from."""
    with origin(source):
        check_variables(network, formula)
    is_executed = (
        network.replay and (options.arithmetic or default) not in ("real", "vnnlib 1.0") and not network.is_quantized
    )
    values = [value for _, value in pins(formula)] if is_executed else []
    rounds_inputs = bool(values) and values != np.array(values, float).astype(network.element_type).tolist()
    return statement_of(options.in_arithmetic(network, default, rounds_inputs), formula, source)


def statement_of(network: Network, formula: Property, source: object = None) -> Statement:
    """If it is about nearby inputs, it has the way "offsets", to the same statement in one input and an offset."""
    whole, offsets = Statement(network, formula, source=source), offsets_for(network, formula)
    if offsets is None or network.whole_inputs or without_integers(formula)[1]:
        return whole

    def restated() -> list[Statement]:
        return [Statement(offsets.in_network(network), offsets.in_formula(formula), source=source)]

    return replace(whole, own_ways={"offsets": restated})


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
