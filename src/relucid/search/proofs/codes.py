"""The steps of a proof about a quantized network: the tree of a search over codes, and the mending of its leaves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from relucid.checker.arithmetic import Cases, Enclosure, gamma_of
from relucid.checker.claim import Claim
from relucid.checker.codes import MOST_CODES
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


def _closing(claim: Claim, first_code: int, is_small: bool, last: ProofStep | None = None) -> ProofStep:
    """The steps for a box of codes, which are bounded or run. A leaf among them names the quantizer's first element."""
    last = last or ProofStep(subject=first_code)
    if claim.path_to_codes:
        return ProofStep(Kind.CODES) if is_small else bounded(last, 0)
    if is_small:
        last = ProofStep(Kind.CELLS, first_code, (last,), MOST_CODES)
    return ProofStep(Kind.CELLS, first_code, (bounded(last, 0),))


class CodeTree:
    """The boxes of a search over a quantizer's codes, as steps."""

    def __init__(self, claim: Claim, quantizer: int, root: Interval) -> None:
        self._claim, self._first, self._root = claim, claim.spans[quantizer].start, ProofStep()
        self._open = {self._name(root): self._root}

    @property
    def proof(self) -> ProofStep:
        """Only a code that has bounds can be split."""
        return bounded(self._root, 0) if self._root.kind == Kind.WHOLE else self._root

    @staticmethod
    def _name(box: Interval) -> bytes:
        return np.array(box).tobytes()

    def settled(self, box: Interval, parts: Sequence[Interval], is_small: bool) -> None:
        """The search has left none, one or two `parts` of a box. It has run the box if that `is_small`."""
        step, children = self._open.pop(self._name(box)), [ProofStep() for _ in parts]
        self._open |= dict(zip(map(self._name, parts), children, strict=True))
        rest = children[0] if parts else None
        if len(parts) == 2:
            axis = int((parts[0][0] != parts[1][0]).argmax())
            rest = ProofStep(Kind.WHOLE, self._first + axis, children, parts[0][1][axis])
        step.become(rest if rest and not is_small else _closing(self._claim, self._first, is_small, rest))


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


def _codes_in(case: Cases, span: slice) -> tuple[Floats, Floats]:
    return np.ceil(case.low[0, span]), np.floor(case.high[0, span])


def by_codes(claim: Claim, leaf: ProofStep, case: Cases) -> ProofStep | None:
    """Mend a leaf by running its box of codes, or by halving that. None leaves it to other means."""
    if leaf.kind == Kind.CODES:
        raise Undecided("at some input the margin is within rounding of zero, and the checker cannot tell")
    if claim.path_to_codes:
        span = claim.spans[claim.path_to_codes[-1].id]
    elif leaf.subject:
        span = next(span for span in claim.spans.values() if span.start == leaf.subject)
    else:
        return None
    first, last = _codes_in(case, span)
    is_small = bool(np.prod(last - first + 1) <= heuristics.MORE_CODES_IN_A_PROOF * affordable_codes(claim.graph))
    if claim.path_to_codes and is_small:
        return ProofStep(Kind.CODES)
    if not (leaf.subject or leaf.bisections is not None or leaf.needs_rationals):
        return None
    if np.array_equal(first, last):  # a single cell, which is bounded afresh and then left to LPs
        return _closing(claim, span.start, True, ProofStep())
    axis, halves = int((last - first).argmax()), [_closing(claim, span.start, is_small) for _ in range(2)]
    return ProofStep(Kind.WHOLE, span.start + axis, halves, (first + last)[axis] // 2)


def in_form_of(claim: Claim, problem: Problem, case: Cases) -> Problem:
    """A problem of the claim's network, restated as the claim's graph is, and on the case's codes if it has such."""
    restated = with_integers(problem, keep_values=False)
    if restated.decoding and claim.path_to_codes:
        first, last = map(Ends.of_floats, _codes_in(case, claim.spans[claim.path_to_codes[-1].id]))
        restated = replace(restated, box=Box(first, last))
    elif restated.decoding:
        restated = replace(problem, graph=in_whole_steps(problem.graph, problem.strict))
    return replace(restated, graph=in_tighter_form(restated.graph, claim.has_tables))
