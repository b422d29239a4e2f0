"""A proof as a tree that can be edited, and the steps that bisections and splits of phases give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from relucid.checker.claim import Claim
from relucid.core.arrays import Array, Indices, Mask
from relucid.core.budget import Budget
from relucid.formats.certificate import STEP, Kind, Proof
from relucid.ops.power import SQUARE
from relucid.search.proofs.products import factor_element

if TYPE_CHECKING:
    from relucid.kernels.explorer import OpenBox, Outcome


CLIPS = 2  # as many as the bisection kernel makes
_BYTES_PER_SPLIT = 2000


class Unit(NamedTuple):
    """A unit as one search sees it."""

    node: int
    position: int
    phases: int  # as bits, those that it can have at the root
    low: float = 0.0  # its argument's interval at the root, which a curve's phases are parts of
    high: float = 0.0

    def is_pool(self, claim: Claim) -> bool:
        return bool(claim.nodes[self.node].op.as_maximum)

    def candidates(self, claim: Claim, phases: int) -> Indices:
        """For a pool's unit, the slots of these phases."""
        size = claim.rules[self.node].argument_count // claim.nodes[self.node].size
        first = claim.arguments[self.node].start + self.position * size
        return first + np.flatnonzero([phases >> k & 1 for k in range(size)])


@dataclass(eq=False, slots=True)
class ProofStep:
    """By default a leaf with no multipliers, which closes only a case that intervals show to be empty."""

    kind: Kind = Kind.LEAF
    subject: int = 0
    children: Sequence[ProofStep] = ()
    cut: float = 0.0
    slots: Array | None = None
    values: Array | None = None
    bisections: int | None = None  # for a leaf of a bisection: how many the prover has added above it
    refinements: int = 0  # how often the mender has halved its case, where phases alone never make a network linear
    dearer: Sequence[ProofStep] = ()  # for a leaf: steps to put above it, one more each time that it fails
    spare: ProofStep | None = None  # for a leaf: what to put in its place if it fails
    needs_lps: bool = False  # for a leaf at which the mender's ascent has done what it can
    needs_rationals: bool = False  # for a leaf at which an LP has done what it can

    def become(self, other: ProofStep) -> None:
        for name in self.__slots__:
            setattr(self, name, getattr(other, name))


def bounded(following: ProofStep, rounds: int = CLIPS) -> ProofStep:
    return ProofStep(Kind.BOUND, rounds, (following,))


def flattened(roots: list[ProofStep]) -> tuple[Proof, list[ProofStep]]:
    """The tables of a forest, and its steps in their order. An array that several steps share is stored once."""
    order, table = roots.copy(), []
    pools: list[list[Array]] = [[np.zeros(0, np.int32)], [np.zeros(0)], []]  # slots, values and rationals
    ends, starts, longest = [0, 0, 0], dict[int, int](), 0

    def start_of(array: Array, pool: int) -> int:
        if id(array) not in starts:
            starts[id(array)], ends[pool] = ends[pool], ends[pool] + len(array)
            pools[pool].append(array)
        return starts[id(array)]

    for step in order:
        order += step.children
        entries = 0, 0, 0
        if step.slots is not None and step.values is not None:
            pool = 2 if step.kind == Kind.EXACT else 1
            entries = len(step.slots), start_of(step.slots, 0), start_of(step.values, pool)
        elif step.slots is not None:  # any values will do, so long as there are enough
            entries, longest = (len(step.slots), start_of(step.slots, 0), 0), max(longest, len(step.slots))
        table.append((step.kind.value, step.subject, len(step.children), *entries, step.cut))
    pools[1].append(np.zeros(max(longest - ends[1], 0)))
    rationals = tuple(Fraction(number) for array in pools[2] for number in array)
    return Proof(np.array(table, STEP), np.concatenate(pools[0]), np.concatenate(pools[1]), rationals), order


def of_bisection(turns: list[tuple[OpenBox, Outcome]], free_inputs: list[int], budget: Budget) -> ProofStep | None:
    """The tree of the kernel's turns, if they leave no box waiting."""
    budget.require(_BYTES_PER_SPLIT * sum(len(outcome.splits) for _, outcome in turns))
    root = bounded(ProofStep(bisections=0))
    waiting = {id(turns[0][0]): root}
    for box, outcome in turns:
        budget.check()
        boxes = [waiting.pop(id(box))]
        for parent, axis, cut in outcome.splits.tolist():
            halves = bounded(ProofStep(bisections=0)), bounded(ProofStep(bisections=0))
            boxes[int(parent)].children = (ProofStep(Kind.SPLIT, free_inputs[int(axis)], halves, cut),)
            boxes += halves
        if outcome.stuck:
            boxes[outcome.numbers[-1]].children[0].bisections = None
        waiting |= {id(each): boxes[number] for each, number in zip(outcome.boxes, outcome.numbers, strict=False)}
    return None if waiting else root


def as_bits(phases: Mask) -> int:
    return int.from_bytes(np.packbits(phases, bitorder="little").tobytes(), "little")


class PhaseCut(NamedTuple):
    """A `SPLIT` or a `WHOLE` that parts a unit's lower phases from its upper ones."""

    kind: Kind
    element: int
    cut: float
    is_reversed: bool = False  # the lower phases are above the cut


def cut_between(claim: Claim, unit: Unit, first: int) -> PhaseCut:
    """The cut between an activation's phases in `first`, which are the lowest that are left, and the others."""
    owner = claim.nodes[unit.node]
    op, argument = owner.op.as_activation, claim.spans[owner.sources[0]].start + unit.position
    if owner.op.as_product:
        op, argument = SQUARE, factor_element(claim, owner, unit.position)
    assert op
    last_below, first_above = np.array([first.bit_length() - 1]), np.array([first.bit_length()])
    ends = np.array([unit.low]), np.array([unit.high])
    if op.is_continuous:
        return PhaseCut(Kind.SPLIT, argument, float(op.edge(first_above, *ends)[0]))
    if lookup := op.as_lookup:  # its phases are the codes of its argument
        return PhaseCut(Kind.WHOLE, argument, lookup.least + first.bit_length() - 1)
    # Intervals are closed, so only a split of the values can keep the two sides of a jump apart.
    sides = [op.between(*ends, phase, phase) for phase in (last_below, first_above)]
    below, above = (float(op.interval(*side)[0][0]) for side in sides)
    indicator = op.as_indicator
    if indicator and unit.phases == 0b111 and sorted(indicator.values)[1] != indicator.values[1]:  # as for Equal
        return PhaseCut(Kind.SPLIT, argument, float(sides[0][1][0] + sides[1][0][0]) / 2)
    output = claim.spans[unit.node].start + unit.position
    return PhaseCut(Kind.WHOLE, output, above if below > above else above - 1, below > above)


def phase_split(claim: Claim, unit: Unit, first: int, halves: Sequence[ProofStep]) -> ProofStep:
    """The first half has the phases in `first`. For an activation, those are the lowest of the phases that are left."""
    if unit.is_pool(claim):
        return ProofStep(
            Kind.POOL, claim.spans[unit.node].start + unit.position, halves, slots=unit.candidates(claim, first)
        )
    kind, element, cut, is_reversed = cut_between(claim, unit, first)
    return ProofStep(kind, element, halves[::-1] if is_reversed else halves, cut)
