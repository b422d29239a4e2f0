"""The step `BOXES`: a disjunction of very many options, whose comparisons differ in little but their limits.

A case of the claim has an interval for every margin, so going through the options would take quadratic time. Here they
are boxes of inputs in a *light* claim, which has just one margin for each left side.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from relucid.checker.arithmetic import Cases
from relucid.checker.claim import Claim, Clause
from relucid.checker.few_symbols import FewSymbols
from relucid.checker.forwards import narrow_forwards
from relucid.checker.node_rule import require, varies
from relucid.core.arrays import Floats, Indices, distinct_rows
from relucid.core.budget import Budget
from relucid.core.rounding import EPSILON, TINY
from relucid.formats.certificate import Kind, Proof
from relucid.spec.formula import Junction

_BATCH_CELLS, _GROWTH, _PIECE_CELLS = 2**18, 16, 2**19  # a batch grows as its boxes are split
_BYTES_PER_CELL = 64


class LightClaim:
    """Each margin of `whole`, but for the limits on single inputs, is a margin of `claim` minus a constant."""

    def __init__(
        self, whole: Claim, proof: Proof, caution: float, budget: Budget, in_pieces: Callable[..., Any]
    ) -> None:
        require(not whole.is_limit.all(), "the query has no margin to bound")
        self._whole, self._proof, self._caution, self._budget = whole, proof, caution, budget
        firsts: dict[object, int] = {}
        compared = np.flatnonzero(~whole.is_limit)
        alike = np.array([firsts.setdefault(whole.measured[m].terms, m) for m in compared.tolist()], np.intp)
        formula = Junction(True, tuple(whole.comparisons[margin] for margin in firsts.values()))
        self.claim = Claim(whole.network, formula, asks_for_the_winner=whole.asks_for_the_winner)
        self._forms, self._in_pieces = FewSymbols(self.claim, caution, budget), in_pieces
        self._sides, self._shifts = np.zeros(len(whole.is_limit), np.intp), np.full(len(whole.is_limit), np.inf)
        self._sides[compared] = [self.claim.margin_of[whole.comparisons[margin]] for margin in alike]
        own, first = (np.array([float(whole.measured[m].limit) for m in each]) for each in (compared, alike))
        self._shifts[compared] = own - first + 4 * EPSILON * (np.abs(own) + np.abs(first)) + TINY

    def _may_hold(self, clause: Clause, least: Floats) -> bool:
        """Whether a clause of the whole claim may hold, given lower bounds on the light one's margins."""
        if (least[self._sides[clause.margins]] > self._shifts[clause.margins]).any():
            return False
        return all(any(self._may_hold(each, least) for each in options) for options in clause.disjunctions)

    def boxes_left(
        self, case: Cases, clauses: list[Clause], steps: Indices, split: Callable[[Cases], Cases]
    ) -> Iterator[Cases]:
        """Follow the proofs of a case's options through `FORWARDS` and through splits of inputs, which `split` makes.

        It gives, singly, the boxes that reach another step. The `aim` of each is the number of its clause.
        """
        proof, budget = self._proof, self._budget
        budget.require(_BYTES_PER_CELL * len(clauses) * self.claim.inputs.stop)
        boxes = boxes_of(self._whole, case, clauses, steps)
        size = max(_BATCH_CELLS // (self.claim.inputs.stop + len(self.claim.comparisons)), 1)
        stack = [boxes.take(slice(at, at + size)) for at in range(0, len(boxes), size)]
        while stack:
            budget.check()
            budget.require(_BYTES_PER_CELL * self.claim.slot_count + sum(8 * each.low.nbytes for each in stack))
            boxes = stack.pop()
            kinds, subjects = (proof.steps[name][boxes.step] for name in ("kind", "subject"))
            is_split, is_left = (kinds == Kind.SPLIT) & (subjects < self.claim.inputs.stop), ~boxes.is_empty
            if len(boxes) > _GROWTH * size:
                stack += boxes.take(slice(len(boxes) // 2)), boxes.take(slice(len(boxes) // 2, None))
            elif (is_left & is_split).any():  # the parts of a box stay together, since they share its pinned inputs
                stack.append(Cases.join([boxes.take(is_left & ~is_split), split(boxes.take(is_left & is_split))]))
            elif is_left.any():
                yield from boxes.take(is_left & (kinds != Kind.FORWARDS)).singly()
                boxes = boxes.take(is_left & (kinds == Kind.FORWARDS))
                boxes = self._not_refuted(clauses, boxes, self._forms.least_margins, self._forms.widest)
                boxes = self._not_refuted(clauses, boxes, self._by_zonotopes, self.claim.slot_count)
                stack.append(replace(boxes, step=proof.first_child[boxes.step]))

    def _by_zonotopes(self, boxes: Cases) -> Floats:
        cases = Cases.on_boxes(self.claim, boxes.low, boxes.high, boxes.step)
        narrow_forwards(self.claim, cases, self._proof, self._caution, self._budget)
        return cases.low[:, self.claim.margins].copy()

    def _not_refuted(self, clauses: list[Clause], boxes: Cases, bound: Callable[[Cases], Floats], cells: int) -> Cases:
        """Options often share a box, which is then bounded once. `bound` takes so many cells for each box."""
        if not len(boxes):
            return boxes
        boxes = boxes.take(np.lexsort([boxes.aim, distinct_rows(varies((boxes.low, boxes.high)))[1]]))
        firsts, copies = distinct_rows(np.c_[boxes.low, boxes.high, self._proof.steps["subject"][boxes.step]])
        pieces = self._in_pieces(lambda rows: bound(boxes.take(firsts[rows])), len(firsts), _PIECE_CELLS // cells + 1)
        least = np.concatenate(pieces)[copies]
        return boxes.take(np.array([self._may_hold(clauses[k], own) for k, own in zip(boxes.aim, least, strict=True)]))


def boxes_of(claim: Claim, case: Cases, options: list[Clause], steps: Indices) -> Cases:
    """For each option, what it and a single case say of the inputs."""
    low, high = (np.repeat(end[:, claim.inputs], len(options), axis=0) for end in (case.low, case.high))
    for option, own_low, own_high in zip(options, low, high, strict=True):
        claim.limit_inputs(option, own_low, own_high)
    return Cases(low, high, np.ones((len(options), 0), bool), steps, np.arange(len(options)), low[:, :0])
