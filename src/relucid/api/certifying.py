"""Jobs that give a verdict, or the end of a bracket, only along with its certificate."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path

from relucid.api.certificate_parts import PartFinder, part_that_shows
from relucid.api.options import Options, Runnable
from relucid.checker.node_rule import Rejected
from relucid.core.budget import Budget
from relucid.core.errors import InputError, OutOfTime, Undecided
from relucid.core.limits import MAX_CERTIFICATE_BYTES
from relucid.core.result import Bracket, Result, Verdict, Witness
from relucid.core.text import text_down, text_up
from relucid.formats.certificate import Certificate, CertificatePart, as_bytes, is_certificate, parse_certificate
from relucid.formats.files import PathLike
from relucid.formats.outputs import write_whole
from relucid.search import heuristics
from relucid.search.brackets.job import Bracketing
from relucid.search.proofs.certifying import ENGINES
from relucid.search.solve import Job, Wording
from relucid.spec.statement import MEMBERS, BracketStatement, Statement

_FAILURES = OutOfTime, Undecided, Rejected, MemoryError
_STAGE = "certificate: "  # before each stage that the progress names


def _cause(error: BaseException) -> str:
    return "time ran out" if isinstance(error, OutOfTime) else str(error) or "memory ran out"


def _key(answer: Result | Bracket) -> object:
    return (answer.lower, answer.upper) if isinstance(answer, Bracket) else answer.verdict


class CertificateWriter:
    """The `Certifier` that writes a file. It removes an old one at once, so that none is left for another question."""

    is_checking = False

    def __init__(self, path: PathLike, options: Options) -> None:
        self._path, self._options = path, options
        self._contents: dict[object, bytes] = {}  # by the answer, since a job that is cut off may go on for a moment
        if Path(path).is_file() and Path(path).stat().st_size and not is_certificate(path):
            raise InputError(f"{path}: this is not a certificate, so it is not overwritten")
        if not Path(path).is_fifo():  # its reader would take this for the end
            write_whole(path, b"")
        if Path(path).is_file():
            os.unlink(os.path.realpath(path))
        if options.engine not in ENGINES:
            raise InputError(f"a certificate needs one of the engines {', '.join(ENGINES)}")

    def decision(
        self,
        statement: Statement,
        wording: Wording,
        ordinary: Callable[[], Runnable[Result]],
        budget: Budget,
        executed: Callable[[], Statement] | None = None,
    ) -> Runnable[Result]:
        budget.reporting(self._options.on_progress, _STAGE)
        finder = PartFinder(Job(*self._options.basis(statement.network, budget)), wording)
        return _CertifiedDecision(self, statement, ordinary, executed, finder, budget)

    def bracket(self, statement: BracketStatement, ordinary: Bracketing) -> Runnable[Bracket]:
        budget = ordinary.query.budget.reporting(self._options.on_progress, _STAGE)
        return _CertifiedBracket(self, statement, ordinary, budget, ordinary.tolerance)

    def keep(
        self, answer: Result | Bracket, parts: list[CertificatePart], ends: Mapping[str, float] | None = None
    ) -> None:
        """Have the certificate for an answer ready. Raises Undecided if it could not be read back."""
        verdict = "bracket" if isinstance(answer, Bracket) else answer.verdict
        data = as_bytes(Certificate(verdict, answer.arithmetic, tuple(parts), ends or {}))
        if len(data) > MAX_CERTIFICATE_BYTES:
            raise Undecided(f"it would be larger than {MAX_CERTIFICATE_BYTES >> 20} MiB")
        try:
            parse_certificate(data)
        except InputError as error:
            raise Undecided(str(error)) from None
        self._contents[_key(answer)] = data

    def finish(self, answer: object) -> None:
        if isinstance(answer, Result | Bracket) and _key(answer) in self._contents:
            write_whole(self._path, self._contents[_key(answer)])


@dataclass(eq=False)
class _CertifiedDecision:
    """The search that keeps notes gives the verdict where it can. The `ordinary` job finds the other witnesses."""

    writer: CertificateWriter
    statement: Statement
    ordinary: Callable[[], Runnable[Result]]
    executed: Callable[[], Statement] | None
    finder: PartFinder
    budget: Budget
    _started: float = field(default_factory=time.perf_counter, init=False)
    _running: Runnable[Result] | None = field(default=None, init=False)  # the ordinary job, once it has begun
    _result: Result | None = field(default=None, init=False)  # of the question, before it is certified

    def run(self) -> Result:
        # Among many members, the ordinary job comes upon a witness far sooner.
        if MEMBERS in self.statement.ways and not self._is_unsat():
            return self._without_proof(self._ordinary_result(), OutOfTime())
        try:
            parts, latest = self.finder.parts(self.statement, self.budget, self._is_unsat), self.finder.latest
            if self._result is None and latest and latest.regions:  # the ordinary job can say why there are none
                self._result = self.finder.result
            self.writer.keep(result := self._timed(self._ordinary_result()), parts)
            return result
        except OutOfTime:
            return self.stopped()
        except _FAILURES as failure:
            self._take_noted_result()
            return self._without_proof(self._ordinary_result(), failure)

    def stopped(self) -> Result:
        self._take_noted_result()
        result, job = self._result, self._running or self._noted_job()
        if result is None:
            result = job.stopped() if job else self._unfinished()
        return self._without_proof(result, OutOfTime())

    def _noted_job(self) -> Runnable[Result] | None:
        """The latest search with notes, if it is about the whole question, or has failed on one of its executions."""
        searched, whole, result = self.finder.searched, self.statement, self.finder.result
        if searched is None:
            return None
        is_execution = (
            searched.network.is_one_of_two and searched.formula is whole.formula and searched.box is whole.box
        )
        has_failed = is_execution and (result is None or result.verdict != "unsat")
        return self.finder.latest if searched is whole or has_failed else None

    def _take_noted_result(self) -> None:
        if self._result is None and self._noted_job():
            self._result = self.finder.result

    def _unfinished(self) -> Result:
        reason = f"{self.finder.wording.unknown}: time ran out."
        return Result("timed-out", reason, 0.0, arithmetic=self.statement.network.arithmetic)

    def _ordinary_result(self) -> Result:
        """The ordinary job runs only if there is no verdict yet."""
        if self._result is None:
            self._running = self.ordinary()
            self._result = self._running.run()
        return self._result

    def _is_unsat(self) -> bool:
        return self._ordinary_result().verdict == "unsat"

    def _timed(self, result: Result) -> Result:
        statistics = result.statistics | dict(self.finder.job.query.statistics)
        return replace(result, seconds=time.perf_counter() - self._started, statistics=statistics)

    def _without_proof(self, result: Result, failure: BaseException) -> Result:
        """The answer where `failure` has kept a proof from being written. A witness needs none."""
        if result.witness:
            is_executed = self.executed and result.arithmetic != self.statement.network.arithmetic
            try:
                statement = self.executed() if self.executed and is_executed else self.statement
                self.writer.keep(result, [part_that_shows(statement, result.witness, Budget())])
                return self._timed(result)
            except _FAILURES as error:
                failure = error
        if result.verdict not in ("sat", "unsat"):
            return self._timed(result)
        reason = f"The search ended in {result.verdict}, but there is no certificate: {_cause(failure)}."
        verdict: Verdict = "timed-out" if isinstance(failure, OutOfTime) else "unknown"
        return self._timed(
            replace(result, verdict=verdict, reason=self.statement.network.labelled(reason), witness=None)
        )


@dataclass(eq=False)
class _CertifiedBracket:
    """The `ordinary` job finds the ends. The one that rests on a proof is then proved once more, with notes."""

    writer: CertificateWriter
    statement: BracketStatement
    ordinary: Bracketing
    budget: Budget
    tolerance: float
    _found: Bracket | None = field(default=None, init=False)

    def run(self) -> Bracket:
        job = self.ordinary
        failure: BaseException | None = None
        job.tolerance -= 3 * heuristics.END_ROOM_SHARE * self.tolerance  # for both ends, and to spare
        job.query.budget = self.budget.part(heuristics.BRACKET_SEARCH_SHARE * self.budget.remaining)
        self._found = found = job.run()
        for end in self._ends_to_prove(found):
            budget = self.budget.part(heuristics.END_PROOF_SHARE * self.budget.remaining)
            try:
                parts = PartFinder(job, Wording()).parts(self.statement.passed(Fraction(end)), budget)
                return self._certified(found, (end, parts), failure)
            except _FAILURES as error:
                failure = error
        return self._certified(found, None, failure)

    def stopped(self) -> Bracket:
        return self._certified(self.ordinary.stopped() if self._found is None else self._found, None, OutOfTime())

    def _proved_by_search(self, found: Bracket) -> float | None:
        end: float = getattr(found, self.statement.proved_end)
        return end if math.isfinite(end) and self.ordinary.has_proof else None

    def _ends_to_prove(self, found: Bracket) -> Iterator[float]:
        """The end that the search has proved, and then easier ones."""
        if (end := self._proved_by_search(found)) is None:
            return
        width, outwards = found.upper - found.lower, 1 if self.statement.proves_upper else -1
        is_radius = not self.statement.proves_upper and self.statement.least == 0  # it was decided at this very size
        yield end if is_radius or width == 0 else end + outwards * heuristics.END_ROOM_SHARE * self.tolerance
        step = max(width, self.tolerance) if math.isfinite(width) else max(abs(end), self.tolerance)
        for _ in range(heuristics.END_PROOF_ATTEMPTS - 1):
            end, step = max(end - step, end / 2) if is_radius else end + outwards * step, 4 * step
            if math.isfinite(end):
                yield end

    def _witnessed(self, witness: Witness, end: float) -> tuple[float, CertificatePart]:
        """The end that a witness shows. Over the reals, the checker's intervals may need a little room for that."""
        statement = self.statement
        try:
            return end, part_that_shows(statement.reached(Fraction(end)), witness, Budget())
        except Rejected:
            room = heuristics.END_ROOM_SHARE * self.tolerance
            end = max(end - room, statement.least) if statement.proves_upper else end + room
            return end, part_that_shows(statement.reached(Fraction(end)), witness, Budget())

    def _certified(
        self, found: Bracket, proved: tuple[float, list[CertificatePart]] | None, failure: BaseException | None
    ) -> Bracket:
        """The bracket of the ends that have their parts. `failure` is why the search's own end has none."""
        statement, job, ends, parts = self.statement, self.ordinary, dict[str, float](), list[CertificatePart]()
        witness = found.witness
        if self._proved_by_search(found) is None:
            failure = None
        if witness and math.isfinite(reached := getattr(found, statement.witnessed_end)):
            try:
                ends[statement.witnessed_end], part = self._witnessed(witness, reached)
                parts.append(part)
            except _FAILURES as error:
                witness, failure = None, error
        if proved:
            ends[statement.proved_end] = proved[0]
            parts += proved[1]
        lower, upper = statement.filled(ends)
        verdict, reason = found.verdict, job.describe(lower, upper) + job.remark
        if failure:
            verdict = "timed-out" if isinstance(failure, OutOfTime) else "unknown"
            searched, shown = (
                f"{text_down(a)} to {text_up(b)}" for a, b in ((found.lower, found.upper), (lower, upper))
            )
            reason = f"The search ended at {searched}, but only {shown} has a certificate: {_cause(failure)}."
        details = (
            job.network.labelled(reason),
            job.elapsed,
            witness,
            found.arithmetic,
            False,
            dict(job.query.statistics),
        )
        bracket = Bracket(verdict, *details, lower=lower, upper=upper)
        if ends:
            self.writer.keep(bracket, parts, ends)
        return bracket
