"""A decision that keeps the notes from which its proof is written."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from relucid.checker.claim import Claim
from relucid.formats.certificate import Proof
from relucid.search.proofs.journal import ProofJournal
from relucid.search.proofs.prover import Prover
from relucid.search.solve import Decision

ENGINES = ("auto", "bisect", "branch", "planet")


@dataclass(eq=False)
class NotedDecision(Decision):
    """Its network and its regions are those of `claim`."""

    claim: Claim

    def __post_init__(self) -> None:
        self.query.journal = ProofJournal(self.claim, self.query.budget)

    @np.errstate(all="ignore")
    def proof(self) -> Proof:
        """After the verdict `unsat`: a proof that checks. Raises Undecided if there is none."""
        assert self.query.journal
        return Prover(self.query.journal, self.query, self.regions).prove()
