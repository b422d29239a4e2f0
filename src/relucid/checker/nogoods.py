"""The step `COVER`: a list of nogoods, of which the last is empty, as in a SAT solver's proof.

The step lists *splits*. Each has two sides, 0 and 1, and a *literal* is twice a split's number plus a side. Every point
of a case can be given one side of each split, so that all of those hold at once. A *nogood* is a set of literals. One
that has a child is *assumed*: that child deals with the part of the case where they all hold. Any other is resolved
from earlier ones. So if the last is empty, every choice of sides includes an assumed nogood, and those cover the case.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from relucid.checker.arithmetic import Cases
from relucid.checker.claim import Claim
from relucid.checker.node_rule import COUNTABLE, require
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.formats.certificate import Kind, Proof


class Assumed(NamedTuple):
    """Some assumed nogoods, each with its `COVER`."""

    steps: Indices
    covers: Indices
    aims: Indices  # as in `Cases`

    def take(self, rows: slice) -> Assumed:
        return Assumed(*(each[rows] for each in self))


def assumed_by(proof: Proof, covers: Indices, aims: Indices, budget: Budget) -> Assumed:
    """The assumed nogoods of these steps. Raises Rejected unless those of each step cover its case."""
    steps = [_assumed_by_one(proof, cover, budget) for cover in covers.tolist()]
    counts = list(map(len, steps))
    return Assumed(np.concatenate(steps), np.repeat(covers, counts), np.repeat(aims, counts))


def _assumed_by_one(proof: Proof, cover: int, budget: Budget) -> list[int]:
    """A nogood is two sets of splits, as bits: those of which it has side 0, and those of which it has side 1."""
    _, _, children, splits, *_ = proof.steps[cover].tolist()
    first, nogoods, assumed = int(proof.first_child[cover]), list[list[int]](), []
    budget.require(children * splits // 2)
    for step, (kind, _, has_child, count, start, *_) in enumerate(
        proof.steps[first : first + children].tolist(), first
    ):
        budget.check()
        entries = proof.slots[start : start + count].tolist()
        require(kind == Kind.NOGOOD, "a cover has a child that is no nogood")
        if has_child:
            require(max(entries, default=-1) < 2 * splits, "a nogood names a split that its cover lacks")
            nogood = [0, 0]
            for literal in entries:
                nogood[literal % 2] |= 1 << literal // 2
            assumed.append(step)
        else:
            require(count == 2 and max(entries) < len(nogoods), "a nogood is not resolved from two earlier ones")
            nogood = _resolvent(nogoods[entries[0]], nogoods[entries[1]])
        nogoods.append(nogood)
    require(nogoods[-1:] == [[0, 0]], "its nogoods do not cover their case")
    return assumed


def _resolvent(first: list[int], second: list[int]) -> list[int]:
    """On the first split of which `first` has side 0 and `second` side 1. Whichever side holds, one of them applies."""
    opposed = first[0] & second[1]
    pivot = opposed & -opposed
    return [first[0] & ~pivot | second[0], first[1] | second[1] & ~pivot]


def cases_of(claim: Claim, proof: Proof, whole: Cases, assumed: Assumed) -> Cases:
    """For each nogood, the part of a single case in which its literals hold, at the nogood's child."""
    cases = whole.take(np.zeros(len(assumed.steps), np.intp))
    cases.step[:], cases.aim[:] = proof.first_child[assumed.steps], assumed.aims
    rows, literals, _ = proof.entries(assumed.steps)
    covers, is_above = proof.steps[assumed.covers], literals % 2 == 1
    slots = proof.slots[covers["slots"][rows] + literals // 2].astype(np.intp)
    cuts = proof.values[covers["values"][rows] + literals // 2]
    own = slots < claim.element_count
    _split_elements(claim, cases, rows[own], slots[own], cuts[own], is_above[own])
    _split_pools(claim, cases, rows[~own], slots[~own], cuts[~own], is_above[~own])
    return cases


def _split_elements(claim: Claim, cases: Cases, rows: Indices, elements: Indices, cuts: Floats, is_above: Mask) -> None:
    """An element is at most the cut, or at least the cut. An integer is at most its floor, or at least the next."""
    require(cases.are_numbers(claim, rows, elements).all(), "a step splits an element that may be undefined")
    is_whole = claim.is_whole[elements] & (np.abs(cuts) < COUNTABLE)
    cuts = np.where(is_whole, np.floor(cuts) + is_above, cuts)
    np.maximum.at(cases.low, (rows, elements), np.where(is_above, cuts, -np.inf))
    np.minimum.at(cases.high, (rows, elements), np.where(is_above, np.inf, cuts))


def _split_pools(claim: Claim, cases: Cases, rows: Indices, slots: Indices, cuts: Floats, wins: Mask) -> None:
    """A pool's winner is not among some candidates, or it is. They are the cut's bits, counted from the slot on."""
    is_known = np.zeros(len(slots), bool)
    for node, op in claim.pools:
        span, size = claim.arguments[node.id], op.groups.shape[1]
        own = (span.start <= slots) & (slots < span.stop)
        units, places = np.divmod(slots[own] - span.start, size)
        bits, shifts = cuts[own, None].clip(0, COUNTABLE).astype(np.int64), np.arange(size) - places[:, None]
        is_left = ((shifts >= 0) & (bits >> shifts.clip(0, 63) & 1 == 1)) == wins[own, None]
        np.logical_and.at(cases.winners(claim, node), (rows[own], units), is_left)
        is_known |= own
    require(is_known.all(), "a split is on neither an element nor a pool's candidate")
