"""Deciding a query on nearby inputs by way of their offsets."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from relucid.core.result import Result, Witness
from relucid.search.solve import Decision
from relucid.search.witness import Judge
from relucid.spec.offsets import Offsets
from relucid.spec.problem import Problem

_PULLS = (0, 1e-5, 1e-3, 1e-1)  # rounding can take a sum out of its band, unless its offset keeps off the edge


@dataclass(frozen=True)
class ByOffsets:
    """A proof of `restated` is one of `original`. A witness counts only once the original confirms it."""

    restated: Decision
    original: Decision
    offsets: Offsets

    def run(self) -> Result:
        result = self.restated.run()
        witness = result.witness and self._confirmed(result.witness)
        if result.verdict == "unknown" or (result.witness and not witness):
            return self.original.run()
        return replace(result, witness=witness)

    def stopped(self) -> Result:
        return self.original.stopped()

    @np.errstate(all="ignore")
    def _confirmed(self, witness: Witness) -> Witness | None:
        network = self.original.network
        for region in self.original.regions:
            judge = Judge(network, Problem.of(network, region))
            if witness.exact_inputs:
                found = [judge.confirm_real(list(self.offsets.original(np.array(witness.exact_inputs, dtype=object))))]
            else:
                points = (self.offsets.original(witness.inputs.ravel().astype(float), pull) for pull in _PULLS)
                found = list(map(judge.confirm, points))
            for confirmed in found:
                if confirmed:
                    return confirmed
        return None
