"""Checking a certificate."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NoReturn

import numpy as np

from relucid.api.claims import claim_to_refute, claim_to_witness
from relucid.api.loading import NetworksLike
from relucid.api.options import Runnable
from relucid.api.verification import verify
from relucid.checker.claim import Claim
from relucid.checker.node_rule import Rejected
from relucid.checker.rules import Checker
from relucid.checker.witness import check_witness
from relucid.core.arrays import FLOAT_TYPES
from relucid.core.budget import Budget
from relucid.core.errors import InputError, Undecided
from relucid.core.options import ARITHMETICS, Arithmetic
from relucid.core.result import Progress, Result, Witness
from relucid.core.text import text_down, text_up
from relucid.formats.certificate import Certificate, CertificatePart, read_certificate
from relucid.formats.files import PathLike
from relucid.formats.rounded_assertions import survives_rounding
from relucid.graph.network import Network
from relucid.search.brackets.job import Bracketing
from relucid.search.solve import Wording, semantics
from relucid.spec.declared_witness import in_declared_names
from relucid.spec.specification import specification_of
from relucid.spec.statement import BracketStatement, Statement


@dataclass(frozen=True)
class Check:
    """What `check` found. It is true only if the certificate proves its verdict.

    Attributes:
        holds: Whether it does.
        verdict: The one that the certificate claims: "sat", "unsat" or "bracket".
        arithmetic: The one in which the claim was checked: "real", or a float type that it covers as well.
        reason: A sentence that says what was confirmed, or what is wrong.
        seconds: The time of checking alone, without reading files.
        lower, upper: For a bracket that holds, the number lies between these. Otherwise they are None.
    """

    holds: bool
    verdict: str
    arithmetic: str
    reason: str
    seconds: float
    lower: float | None = None
    upper: float | None = None

    def __bool__(self) -> bool:
        return self.holds


def _next_part(parts: Iterator[CertificatePart]) -> CertificatePart:
    if (part := next(parts, None)) is None:
        raise Rejected("it has no part for some of the question")
    return part


def _compare_hashes(part: CertificatePart, claim: Claim) -> None:
    for name, own in (("network", claim.network_hash()), ("query", claim.query_hash())):
        if getattr(part, name) != own:
            raise Rejected(f"it was made for another {name}")


def _check_refuted(statement: Statement, parts: Iterator[CertificatePart], budget: Budget) -> None:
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


def _check_shown(statement: Statement, part: CertificatePart, budget: Budget) -> str:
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
    if specification and specification.text and network.arithmetic != "real":
        inputs = claim.network.as_given(np.array(point, float))
        witness = in_declared_names(Witness(inputs, claim.network.run(inputs), part.witness_type), specification)
        if not survives_rounding(witness, specification.text, budget):
            raise Rejected("the witness fails an assertion once its sums and products are rounded")
    ways = []
    if part.witness_type != "real":
        ways.append(f"in onnxruntime, in {network.element_type}")
    if "real" in (part.witness_type, network.arithmetic):
        ways.append("over the real numbers")
    return ", and ".join(ways)


def _confirmed_verdict(certificate: Certificate, statement: Statement, budget: Budget) -> str:
    """The closing sentence. Raises Rejected instead if the certificate does not hold."""
    parts = iter(certificate.parts)
    if certificate.verdict == "bracket":
        raise Rejected("it is of a bracket, and the question is one of yes or no")
    if certificate.verdict == "sat":
        shown = _check_shown(statement, _next_part(parts), budget)
        return f"The witness holds: it has the unwanted behaviour {shown}."
    _check_refuted(statement, parts, budget)
    sentence = f"The proof holds: no input has the unwanted behaviour, {semantics(statement.network)}."
    specification = specification_of(statement.network)
    if specification and statement.network.arithmetic != "real" and specification.needs_room:
        return f"{sentence} It takes the assertions' sums, products and bounds on inputs as exact."
    return sentence


def _confirmed_bracket(certificate: Certificate, statement: BracketStatement, network: Network, budget: Budget) -> str:
    """The same for a bracket. Its ends are the only part of the question that the file states."""
    parts, ends = iter(certificate.parts), certificate.ends
    if certificate.verdict != "bracket":
        raise Rejected("it is of a verdict, and the question asks for a bracket")
    if min(ends.values()) < statement.least:
        raise Rejected(f"an end is below {statement.least:g}")
    try:
        if statement.witnessed_end in ends:
            _check_shown(statement.reached(Fraction(ends[statement.witnessed_end])), _next_part(parts), budget)
        if statement.proved_end in ends:
            _check_refuted(statement.passed(Fraction(ends[statement.proved_end])), parts, budget)
    except OverflowError:
        raise Rejected("an end is too large to ask about") from None
    lower, upper = statement.filled(ends)
    return f"The bracket holds: the number is between {text_down(lower)} and {text_up(upper)}, {semantics(network)}."


class _Checked(Exception):
    """It ends a question before any search."""

    def __init__(self, result: Check) -> None:
        self.result = result


@dataclass(eq=False)
class _CertificateChecker:
    """The `Certifier` that holds a certificate against a question's statement, and raises `_Checked`."""

    certificate: Certificate
    on_progress: Callable[[Progress], None] | None
    is_checking: bool = True

    def decision(
        self,
        statement: Statement,
        wording: Wording,
        ordinary: Callable[[], Runnable[Result]],
        budget: Budget,
        executed: Callable[[], Statement] | None = None,
    ) -> NoReturn:
        budget.reporting(self.on_progress)
        self._conclude(statement.network, lambda: _confirmed_verdict(self.certificate, statement, budget))

    def bracket(self, statement: BracketStatement, ordinary: Bracketing) -> NoReturn:
        network, budget, ends = ordinary.network, ordinary.query.budget, statement.filled(self.certificate.ends)
        budget.reporting(self.on_progress)
        self._conclude(network, lambda: _confirmed_bracket(self.certificate, statement, network, budget), *ends)

    def finish(self, answer: object) -> None:
        """A question has an answer only if time ran out."""

    def rejection(self, reason: str, started: float) -> Check:
        return Check(
            False, self.certificate.verdict, self.certificate.arithmetic, reason, time.perf_counter() - started
        )

    @np.errstate(all="ignore")
    def _conclude(self, network: Network, confirmed: Callable[[], str], *ends: float) -> NoReturn:
        verdict, arithmetic, started = self.certificate.verdict, self.certificate.arithmetic, time.perf_counter()
        try:
            if arithmetic != network.arithmetic:
                raise Rejected(f"it was made for {arithmetic} arithmetic, and {network.arithmetic} is asked for")
            reason = network.labelled(confirmed())
        except (Rejected, Undecided) as error:
            raise _Checked(self.rejection(f"The certificate does not hold: {error}.", started)) from None
        raise _Checked(Check(True, verdict, arithmetic, reason, time.perf_counter() - started, *ends))


def check(
    certificate: PathLike,
    network: NetworksLike | Callable[..., object] | None,
    *arguments: Any,
    arithmetic: Arithmetic | None = None,
    timeout: float | None = None,
    threads: int | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Check:
    """Check a certificate against the question that you state, with no search and none of the solver's bounds.

    `check(file, network, property)` is for a certificate of `verify`. For another question, give its function and then
    that function's own arguments, as in `check(file, relucid.robust, network, input, 0.01, norm=2)`.

    Args:
        certificate: Its file.
        network: As for `verify`; or one of the functions that can write a certificate.
        arguments, options: The property, as for `verify`; or the arguments of that function.
        arithmetic: The one that it must hold in. The default is the question's own. For `verify`, that is the query's,
            or the certificate's if that is a float type.
        timeout: Seconds after which to give up, with a result that does not hold.
        threads: The most cores to use; by default, all. The result is the same for any number.
        on_progress: Called often, on another thread, with a `Progress` whose `stage` says which step is being checked.

    Raises:
        InputError: A file is bad, or the question has no certificates.
    """
    started, budget = time.perf_counter(), Budget(timeout)
    checker = _CertificateChecker(read_certificate(certificate), on_progress)
    question: Callable[..., object] = verify
    if not inspect.isfunction(network):
        arguments = network, *arguments
    elif "certificate" in inspect.signature(network).parameters:
        question = network
    else:
        raise InputError(f"{network.__name__} has no certificates")
    if question is verify and arithmetic is None:
        # A float type covers more than the default. "as-written" covers less, so no file may choose it.
        own = checker.certificate.arithmetic
        arithmetic = next((each for each in ARITHMETICS if each == own and own in FLOAT_TYPES), None)
    try:
        question(
            *arguments, **options, arithmetic=arithmetic, timeout=budget.remaining, threads=threads, certifier=checker
        )
    except _Checked as end:
        return end.result
    return checker.rejection("The certificate was not checked: time ran out.", started)
