"""Checking a certificate."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from relucid.api.loading import NetworksLike, PropertyLike, as_query, origin
from relucid.api.options import Options
from relucid.checker.claim import Claim
from relucid.checker.node_rule import Rejected
from relucid.checker.rules import Checker
from relucid.checker.witness import check_witness, pins
from relucid.core.budget import Budget
from relucid.core.errors import InputError, OutOfTime, Undecided
from relucid.core.options import ARITHMETICS, Arithmetic
from relucid.formats.certificate import Certificate, read_certificate
from relucid.formats.files import PathLike
from relucid.graph.execution import Default
from relucid.graph.network import Network
from relucid.search.solve import semantics
from relucid.spec.formula import Property
from relucid.spec.problem import check_variables
from relucid.spec.scores import tie_of
from relucid.spec.specification import specification_of


@np.errstate(all="ignore")
def claim_of(
    network: Network, formula: Property, source: object, options: Options, default: Default, guide: Sequence[float] = ()
) -> Claim:
    """What a certificate for this query is about. `source` is where the formula came from.

    With a `guide`, which is the lower and then the upper ends of a box, the graph takes the form that suits that box.
    """
    with origin(source):
        check_variables(network, formula)
    is_executed = network.replay and (options.arithmetic or default) not in ("real", "vnnlib 1.0")
    values = [value for _, value in pins(formula)] if is_executed else []
    rounds_inputs = bool(values) and values != np.array(values, float).astype(network.element_type).tolist()
    restated = as_read = options.in_arithmetic(network, default, rounds_inputs)
    if as_read.runs_quantized:
        raise InputError("a certificate needs a network that is not quantized")
    if len(guide) == 2 * network.graph.input_size:
        from relucid.graph.region_forms import network_for_box

        restated = network_for_box(as_read, *np.reshape(guide, (2, -1)))
    return Claim(replace(restated, keeps_its_form=True), formula, tie_of(as_read, False), as_read)


@dataclass(frozen=True)
class Check:
    """What `check` found. It is true only if the certificate proves its verdict.

    Attributes:
        holds: Whether it does.
        verdict: The one that the certificate claims: "sat" or "unsat".
        arithmetic: The one in which the claim was checked: "real", or a float type that it covers as well.
        reason: A sentence that says what was confirmed, or what is wrong.
        seconds: The time of checking alone, without reading files.
    """

    holds: bool
    verdict: str
    arithmetic: str
    reason: str
    seconds: float

    def __bool__(self) -> bool:
        return self.holds


def _confirmed(certificate: Certificate, claim: Claim, budget: Budget) -> str:
    """The closing sentence. Raises Rejected instead if the certificate does not hold."""
    network, proof = claim.network, certificate.proof
    if certificate.arithmetic != network.arithmetic:
        raise Rejected(f"it was made for {certificate.arithmetic} arithmetic, and {network.arithmetic} is asked for")
    for name, own in (("network", claim.network_hash()), ("query", claim.query_hash())):
        if getattr(certificate, name) != own:
            raise Rejected(f"it was made for another {name}")
    if certificate.verdict == "unsat":
        Checker(claim, proof, budget).check()
        return f"The proof holds: no input has the unwanted behaviour, {semantics(network)}."
    specification = specification_of(network)
    is_typed = specification and not specification.is_real and network.arithmetic != "real"
    if is_typed and certificate.witness_type == "real":
        raise Rejected("the witness is not of the type that the query declares")
    check_witness(claim, proof.rationals, certificate.witness_type)
    ways = []
    if certificate.witness_type != "real":
        ways.append(f"in onnxruntime, in {network.element_type}")
    if "real" in (certificate.witness_type, network.arithmetic):
        ways.append("over the real numbers")
    return f"The witness holds: it has the unwanted behaviour {', and '.join(ways)}."


def check(
    certificate: PathLike,
    network: NetworksLike | None,
    property: PropertyLike | None = None,
    *,
    arithmetic: Arithmetic | None = None,
    timeout: float | None = None,
) -> Check:
    """Check a certificate that `verify` wrote, with no search and none of the solver's bounds.

    Args:
        certificate: Its file.
        network: As for `verify`.
        property: As for `verify`.
        arithmetic: The one that it must hold in. By default, the query's, or the certificate's if that covers more.
        timeout: Seconds after which to give up, with a result that does not hold.

    Raises:
        InputError: A file is bad.
    """
    budget, stored = Budget(timeout), read_certificate(certificate)
    claimed = next((each for each in ARITHMETICS if each == stored.arithmetic and each != "real"), None)
    options, started = Options(arithmetic=arithmetic or claimed), time.perf_counter()

    @np.errstate(all="ignore")
    def work() -> str:
        nonlocal started
        query, started = as_query(network, property, budget, options.arithmetic), time.perf_counter()
        claim = claim_of(*query, network if property is None else property, options, "real", stored.guide)
        return claim.network.labelled(_confirmed(stored, claim, budget))

    try:
        holds, reason = True, budget.enforce(work)
    except OutOfTime:
        holds, reason = False, "The certificate was not checked: time ran out."
    except (Rejected, Undecided) as error:
        holds, reason = False, f"The certificate does not hold: {error}."
    return Check(holds, stored.verdict, stored.arithmetic, reason, time.perf_counter() - started)
