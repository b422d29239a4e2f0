"""The steps of a proof about a quantized network: the tree of a search over codes, and the mending of its leaves."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from relucid.checker.arithmetic import Cases, Enclosure, gamma_of
from relucid.checker.claim import Claim
from relucid.core.arrays import Floats
from relucid.core.errors import Undecided
from relucid.formats.certificate import Kind
from relucid.ops.operator import Interval
from relucid.search import heuristics
from relucid.search.enumeration import affordable_codes
from relucid.search.proofs.steps import ProofStep, bounded
from relucid.spec.box import Box
from relucid.spec.ends import Ends
from relucid.spec.lattice import in_tighter_form, with_integers
from relucid.spec.problem import Problem
from relucid.spec.whole_steps import in_whole_steps


def _first_code(claim: Claim) -> int:
    return claim.spans[claim.path_to_codes[-1].id].start


def _bounding() -> ProofStep:
    return bounded(ProofStep(bisections=1), 0)


class CodeTree:
    """The boxes of a search over codes, as steps. A box that is neither halved nor run is left to bounds."""

    def __init__(self, claim: Claim, root: Interval) -> None:
        self._root, self._first = _bounding(), _first_code(claim)
        self._open = {self._name(root): self._root}

    @property
    def proof(self) -> ProofStep:
        """Only a code that has bounds can be split."""
        return bounded(self._root, 0) if self._root.kind == Kind.WHOLE else self._root

    @staticmethod
    def _name(box: Interval) -> bytes:
        return np.array(box).tobytes()

    def settled(self, box: Interval, halves: list[Interval] | None, was_run: bool) -> None:
        step = self._open.pop(self._name(box))
        if was_run:
            step.become(ProofStep(Kind.CODES))
        elif halves:
            children, axis = (_bounding(), _bounding()), int((halves[0][1] != box[1]).argmax())
            step.become(ProofStep(Kind.WHOLE, self._first + axis, children, halves[0][1][axis]))
            self._open |= dict(zip(map(self._name, halves), children, strict=True))


def with_ties_settled(claim: Claim, case: Cases, step: ProofStep) -> ProofStep:
    """`step`, after one that settles the ends of the case's box that are within rounding of a tie, if it has any."""
    low, high = case.low[0, claim.inputs], case.high[0, claim.inputs]
    if not (claim.divides_inputs and np.isfinite(high - low).all()):
        return step
    ends = Cases.join([case, case])
    ends.high[0, claim.inputs], ends.low[1, claim.inputs] = low, high
    enclosure = Enclosure(claim, ends, gamma_of(claim))
    for node in claim.path_to_codes:
        enclosure.add(node)
    inputs = np.flatnonzero(np.not_equal(*enclosure.ends(claim.path_to_codes[-1].id)).any(axis=0))
    return ProofStep(Kind.TIES, 0, (step,), slots=inputs, values=np.zeros(len(inputs))) if len(inputs) else step


def _codes_in(claim: Claim, case: Cases) -> tuple[Floats, Floats]:
    span = claim.spans[claim.path_to_codes[-1].id]
    return np.ceil(case.low[0, span]), np.floor(case.high[0, span])


def by_codes(claim: Claim, leaf: ProofStep, case: Cases) -> ProofStep | None:
    """Mend a leaf by running its box of codes, or by halving that. None leaves it to a tree of LPs."""
    if leaf.kind == Kind.CODES:
        raise Undecided("at some input the margin is within rounding of zero, and the checker cannot tell")
    if not claim.path_to_codes or leaf.kind == Kind.UNSATURATED:
        return None
    first, last = _codes_in(claim, case)
    if np.prod(last - first + 1) <= heuristics.MORE_CODES_IN_A_PROOF * affordable_codes(claim.graph):
        return ProofStep(Kind.CODES)
    if leaf.bisections is None and not leaf.needs_rationals:
        return None
    axis = int((last - first).argmax())
    return ProofStep(Kind.WHOLE, _first_code(claim) + axis, (_bounding(), _bounding()), (first + last)[axis] // 2)


def in_form_of(claim: Claim, problem: Problem, case: Cases) -> Problem:
    """A problem of the claim's network, restated as the claim's graph is, and on the case's codes if it has such."""
    restated = with_integers(problem, keep_values=False)
    if restated.decoding and claim.path_to_codes:
        first, last = map(Ends.of_floats, _codes_in(claim, case))
        restated = replace(restated, box=Box(first, last))
    elif restated.decoding:
        restated = replace(problem, graph=in_whole_steps(problem.graph, problem.strict))
    return replace(restated, graph=in_tighter_form(restated.graph, claim.has_tables))
