"""Making a certificate along with a verdict."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from relucid.checker.claim import Claim
from relucid.checker.node_rule import Rejected
from relucid.checker.witness import check_witness
from relucid.core.errors import InputError, OutOfTime, Undecided
from relucid.core.limits import MAX_CERTIFICATE_BYTES
from relucid.core.result import Result, Verdict, Witness
from relucid.formats.certificate import Certificate, Proof, as_bytes, is_certificate, parse_certificate
from relucid.formats.files import PathLike
from relucid.formats.outputs import write_whole
from relucid.parallel.helpers import HelperPool
from relucid.search.proofs.journal import ProofJournal
from relucid.search.proofs.prover import Prover
from relucid.search.solve import Decision

ENGINES = ("auto", "bisect", "branch", "planet")


def make_room(path: PathLike) -> None:
    """Remove an old certificate, so that none is left that is not this query's, and try whether one can be written."""
    if Path(path).is_file() and Path(path).stat().st_size and not is_certificate(path):
        raise InputError(f"{path}: this is not a certificate, so it is not overwritten")
    if not Path(path).is_fifo():  # its reader would take this for the end
        write_whole(path, b"")
    if Path(path).is_file():
        os.unlink(os.path.realpath(path))


@dataclass(eq=False)
class Certifying(Decision):
    """A decision that answers `sat` or `unsat` only with the `files` to show for it."""

    claim: Claim
    claim_in: Callable[[Any], Claim]  # the same in another arithmetic
    guide: tuple[float, ...]  # as the certificate stores it
    files: dict[str, bytes] = field(default_factory=dict)  # by the verdict

    @staticmethod
    def of(
        job: Decision, claim: Claim, claim_in: Callable[[Any], Claim], guide: tuple[float, ...], files: dict[str, bytes]
    ) -> Certifying:
        job.query.journal = ProofJournal(claim, job.query.budget)
        job.query.helpers = HelperPool()  # other processes keep no notes
        basis = job.network, job.query, job.strategy, job.on_progress, job.regions, job.wording
        return Certifying(*basis, claim, claim_in, guide, files)

    @np.errstate(all="ignore")
    def _result(self, verdict: Verdict, reason: str, witness: Witness | None = None) -> Result:
        failure = f"The search ended in {verdict}, but there is no certificate: "
        try:
            if verdict in ("sat", "unsat"):
                self.files[verdict] = self._file(verdict, witness)
        except OutOfTime:
            return super()._result("timed-out", f"{failure}time ran out.")
        except (Undecided, Rejected, MemoryError) as error:
            return super()._result("unknown", f"{failure}{str(error) or 'memory ran out'}.")
        return super()._result(verdict, reason, witness)

    def _file(self, verdict: str, witness: Witness | None) -> bytes:
        assert self.query.journal
        if (arithmetic := self.arithmetic_of(witness)) != self.network.arithmetic:
            self.claim = self.claim_in(arithmetic)
        proof = self._replayed(witness) if witness else Prover(self.query.journal, self.query, self.regions).prove()
        hashes = self.claim.network_hash(), self.claim.query_hash()
        witness_type = witness.element_type if witness else ""
        data = as_bytes(Certificate(verdict, arithmetic, *hashes, witness_type, proof, self.guide))
        if len(data) > MAX_CERTIFICATE_BYTES:
            raise Undecided(f"it would be larger than {MAX_CERTIFICATE_BYTES >> 20} MiB")
        try:
            parse_certificate(data)
        except InputError as error:
            raise Undecided(str(error)) from None
        return data

    def _replayed(self, witness: Witness) -> Proof:
        """An input that is pinned in the witness's region is stored at its stated value."""
        point = witness.exact_inputs or tuple(map(Fraction, witness.inputs.ravel().tolist()))
        inside = (tuple(map(region.box.nearest, range(len(point)), point)) for region in self.regions)
        distances = {each: np.abs(np.array(each, float) - witness.inputs.ravel()).max() for each in (point, *inside)}
        for candidate in sorted(distances, key=distances.__getitem__):
            try:
                check_witness(self.claim, candidate, witness.element_type)
            except Rejected as error:
                rejection = error
            else:
                return Proof(rationals=candidate)
        raise rejection
