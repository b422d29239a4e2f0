"""Leaves with rational multipliers, for margins of zero."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fractions import Fraction

import numpy as np

from relucid.checker.arithmetic import Cases
from relucid.checker.claim import Claim, Clause
from relucid.core.arrays import Mask
from relucid.core.budget import Budget
from relucid.formats.certificate import Kind
from relucid.graph.graph import INPUT
from relucid.search.branch.exact import Cut, between
from relucid.search.proofs.steps import ProofStep
from relucid.solvers.simplex import Simplex

_ONE = Fraction(1)


def exact_leaf(claim: Claim, phases: Mapping[int, Mask], conflict: Iterable[tuple[Cut, Fraction]]) -> ProofStep:
    """From cuts whose weighted sum is a contradiction. Each bounds an element, or ties a unit to an argument."""
    multipliers, tied = np.zeros(claim.slot_count, object), np.zeros(claim.element_count, object)
    for cut, factor in conflict:
        *arguments, ((node, unit), weight) = sorted(cut.terms)
        target = tied if arguments else multipliers
        target[claim.spans[node].start + unit] += factor * weight
        for (_, index), weight in arguments:
            place = unit
            if pool := claim.nodes[node].op.as_maximum:
                place = unit * pool.groups.shape[1] + int((pool.groups[unit] == index).argmax())
            multipliers[claim.arguments[node].start + place] += factor * weight
    weights = multipliers[: claim.element_count] + tied  # on every element; they are passed back to the inputs
    for owner in reversed(claim.graph.nodes):
        own, source = weights[claim.spans[owner.id]], weights[claim.spans[owner.sources[0]]]
        if affine := owner.op.as_affine:
            if own.any():
                for each, part in zip(owner.sources, affine.transpose(own[:, None]), strict=True):
                    weights[claim.spans[each]] += part[:, 0]
            continue
        if not (owner.op.as_maximum or owner.op.as_pieces):  # no cut passes through it, so its weights have cancelled
            continue
        # The weights on an open unit have cancelled, so what is left goes through units with one phase.
        passed, fixed = multipliers[claim.arguments[owner.id]].reshape(owner.size, -1), np.flatnonzero(own)
        phase = phases[owner.id][fixed].argmax(axis=1) if len(fixed) else fixed
        if pool := owner.op.as_maximum:
            passed[fixed, phase] += own[fixed]
            np.add.at(source, pool.groups, passed)
        else:
            assert owner.op.as_pieces
            passed[fixed, 0] += own[fixed] * owner.op.as_pieces.piece(phase, own)[0]
            source += passed[:, 0]
    return ProofStep(Kind.EXACT, slots=(slots := np.flatnonzero(multipliers)), values=multipliers[slots])


def among_inputs(claim: Claim, clause: Clause, case: Cases, budget: Budget) -> ProofStep | None:
    """A leaf that needs only the comparisons among inputs, and so no finite box."""
    simplex: Simplex[int] = Simplex(budget)
    for index in range(claim.graph.input_size):
        for cut in between([((INPUT, index), _ONE)], case.low[0, index], case.high[0, index]):
            simplex.require({index: cut.terms[0][1]}, cut.limit, reason=cut)
    for margin in clause.margins.tolist():
        if (comparison := claim.comparisons[margin]).on_inputs:
            terms = {index: weight for (_, index), weight in comparison.terms}
            simplex.require(terms, comparison.limit, comparison.strict, _met(claim, margin))
    return exact_leaf(claim, {}, simplex.conflict) if simplex.solve() is None else None


def by_range(claim: Claim, clause: Clause, case: Cases) -> ProofStep | None:
    """A leaf for a strict comparison that one element's interval rules out, such as `relu(x) < 0`."""
    for margin in clause.margins.tolist():
        if (comparison := claim.comparisons[margin]).strict and len(comparison.terms) == 1:
            ((variable, weight),) = comparison.terms
            place = claim.network.elements([variable])
            element = int(place.nodes[0]), int(place.positions[0])
            if element[0] not in claim.spans:  # the margin is measured on codes instead
                continue
            end = float((case.low if weight > 0 else case.high)[0, claim.spans[element[0]].start + element[1]])
            threshold = comparison.limit / weight
            is_ruled_out = end >= threshold if weight > 0 else end <= threshold
            if is_ruled_out:
                return exact_leaf(claim, {}, [(_met(claim, margin), _ONE), (Cut([(element, -weight)], _ONE), _ONE)])
    return None


def _met(claim: Claim, margin: int) -> Cut:
    return Cut([((claim.graph.last, margin), _ONE)], Fraction(0))
