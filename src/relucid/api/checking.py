"""Checking a certificate."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from relucid.api.claims import claim_to_refute, claim_to_witness, query_statement
from relucid.api.loading import NetworksLike, PropertyLike, as_query
from relucid.api.options import Options
from relucid.checker.claim import Claim
from relucid.checker.node_rule import Rejected
from relucid.checker.rules import Checker
from relucid.checker.witness import check_witness
from relucid.core.budget import Budget
from relucid.core.errors import OutOfTime, Undecided
from relucid.core.options import ARITHMETICS, Arithmetic
from relucid.formats.certificate import Certificate, Part, read_certificate
from relucid.formats.files import PathLike
from relucid.search.solve import semantics
from relucid.spec.specification import specification_of
from relucid.spec.statement import Statement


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


def _next_part(parts: Iterator[Part]) -> Part:
    if (part := next(parts, None)) is None:
        raise Rejected("it has no part for some of the question")
    return part


def _compare_hashes(part: Part, claim: Claim) -> None:
    for name, own in (("network", claim.network_hash()), ("query", claim.query_hash())):
        if getattr(part, name) != own:
            raise Rejected(f"it was made for another {name}")


def _check_refuted(statement: Statement, parts: Iterator[Part], budget: Budget) -> None:
    """The next parts must prove that the statement has no witness."""
    budget.check()
    part = _next_part(parts)
    if part.way in statement.ways:
        for each in statement.ways[part.way]():
            _check_refuted(each, parts, budget)
        return
    if part.way or part.witness_type or not statement.can_have_a_proof:
        raise Rejected("it was made for another question")
    claim = claim_to_refute(statement, part.choices)
    _compare_hashes(part, claim)
    Checker(claim, part.proof, budget).check()


def _check_shown(statement: Statement, part: Part) -> str:
    """The part must be a witness of the statement. This says how it was confirmed."""
    network, point = statement.network, part.proof.rationals
    specification = specification_of(network)
    if specification and not specification.is_real and network.arithmetic != "real" and part.witness_type == "real":
        raise Rejected("the witness is not of the type that the query declares")
    rejection = Rejected("the witness is outside the region")
    for claim in map(claim_to_witness, statement.around(point)):
        try:
            _compare_hashes(part, claim)
            check_witness(claim, point, part.witness_type)
            break
        except Rejected as error:
            rejection = error
    else:
        raise rejection
    ways = []
    if part.witness_type != "real":
        ways.append(f"in onnxruntime, in {network.element_type}")
    if "real" in (part.witness_type, network.arithmetic):
        ways.append("over the real numbers")
    return ", and ".join(ways)


def _confirmed(certificate: Certificate, statement: Statement, budget: Budget) -> str:
    """The closing sentence. Raises Rejected instead if the certificate does not hold."""
    network, parts = statement.network, iter(certificate.parts)
    if certificate.arithmetic != network.arithmetic:
        raise Rejected(f"it was made for {certificate.arithmetic} arithmetic, and {network.arithmetic} is asked for")
    if certificate.verdict == "bracket":
        raise Rejected("it is of a bracket, and the question is one of yes or no")
    if certificate.verdict == "sat":
        return f"The witness holds: it has the unwanted behaviour {_check_shown(statement, _next_part(parts))}."
    _check_refuted(statement, parts, budget)
    return f"The proof holds: no input has the unwanted behaviour, {semantics(network)}."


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
        statement = query_statement(*query, network if property is None else property, options, "real")
        return statement.network.labelled(_confirmed(stored, statement, budget))

    try:
        holds, reason = True, budget.enforce(work)
    except OutOfTime:
        holds, reason = False, "The certificate was not checked: time ran out."
    except (Rejected, Undecided) as error:
        holds, reason = False, f"The certificate does not hold: {error}."
    return Check(holds, stored.verdict, stored.arithmetic, reason, time.perf_counter() - started)
