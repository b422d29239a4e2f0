"""The steps for a search of the kernel for one layer of ReLUs. Each of its rounds is a `CLIP`."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from relucid.checker.claim import Claim
from relucid.core.arrays import Floats, Indices
from relucid.core.budget import Budget
from relucid.formats.certificate import Kind
from relucid.search.proofs.steps import ProofStep

_BYTES_PER_ROUND = 1000


@dataclass(eq=False)
class ShallowNotes:
    """The rounds of a search, depth first. The first `concave` of a node's `units` are those that it narrows."""

    node: int
    units: Indices
    concave: int
    # [round, ...]: 1 for the margin, each unit's multiplier, and the prices for the lower and then the upper ends.
    values: list[Floats] = field(default_factory=list)
    # After each round: -1 if its node goes on, -2 if that has ended, or else twice the unit that is split, plus 1 if
    # the active half comes next.
    events: list[int] = field(default_factory=list)

    def proof(self, claim: Claim, margin: int, budget: Budget) -> ProofStep:
        """A node that went to the LP is left to the mender."""
        budget.require(_BYTES_PER_ROUND * len(self.events))
        arguments = claim.spans[claim.nodes[self.node].sources[0]].start + self.units
        narrowed = arguments[: self.concave]
        leaf = claim.margins.start + margin, *(claim.arguments[self.node].start + self.units)
        slots, waiting = np.concatenate([leaf, narrowed, narrowed]).astype(np.int32), [root := ProofStep()]
        for values, event in zip((row for table in self.values for row in table), self.events, strict=True):
            step, following = waiting.pop(), ProofStep()
            step.kind, step.subject, step.children = Kind.CLIP, len(leaf), (following,)
            step.slots, step.values = slots, values
            if event == -1:
                waiting.append(following)
            elif event >= 0:
                halves = ProofStep(), ProofStep()
                following.kind, following.subject, following.children = Kind.SPLIT, int(arguments[event // 2]), halves
                waiting += halves if event % 2 else halves[::-1]
        return root
