"""The proof of a search behind attention: a pass for each part, and below it a split or a leaf."""

from __future__ import annotations

from collections.abc import Sequence

from relucid.bounding.blame import Suspect
from relucid.checker.claim import Claim
from relucid.formats.certificate import Kind
from relucid.graph.intervals import Intervals
from relucid.search.proofs.steps import ProofStep


def _after_a_pass() -> ProofStep:
    return ProofStep(Kind.TRANSFORMER, children=[ProofStep(dearer=[ProofStep(Kind.TRANSFORMER)])])


class SplitTree:
    def __init__(self, claim: Claim, root: Intervals) -> None:
        self._claim, self.proof = claim, _after_a_pass()
        self._steps = {root: self.proof}  # of the open parts

    def _split(self, suspect: Suspect, cut: float) -> ProofStep:
        element = self._claim.spans[suspect.node].start + suspect.element
        return ProofStep(Kind.SPLIT, element, [_after_a_pass(), _after_a_pass()], cut)

    def split(self, part: Intervals, suspect: Suspect, cut: float, halves: Sequence[Intervals]) -> None:
        """The first of the `halves` lies below the cut."""
        step = self._split(suspect, cut)
        self._steps.pop(part).children = [step]
        self._steps.update(zip(halves, step.children, strict=True))

    def settled(self, part: Intervals, suspect: Suspect, cut: float) -> None:
        """The checker's pass differs a little from the search's. If it falls short, this split makes up for that."""
        self._steps.pop(part).children[0].spare = self._split(suspect, cut)
