"""A proof as a tree that can be edited, and the trees that nogoods and bisections give."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from relucid.checker.claim import Claim
from relucid.core.arrays import Array, Mask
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
    ends, starts = [0, 0, 0], dict[int, int]()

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
        table.append((step.kind.value, step.subject, len(step.children), *entries, step.cut))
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


def phase_split(claim: Claim, unit: Unit, first: int, halves: Sequence[ProofStep]) -> ProofStep:
    """The first half has the phases in `first`. For an activation, those are the lowest of the phases that are left."""
    (node, position, *_), owner = unit, claim.nodes[unit.node]
    if pool := owner.op.as_maximum:
        size = pool.groups.shape[1]
        slots = claim.arguments[node].start + position * size + np.flatnonzero([first >> k & 1 for k in range(size)])
        return ProofStep(
            Kind.POOL, claim.spans[node].start + position, halves, slots=slots, values=np.zeros(len(slots))
        )
    op, argument = owner.op.as_activation, claim.spans[owner.sources[0]].start + position
    if owner.op.as_product:
        op, argument = SQUARE, factor_element(claim, owner, position)
    assert op
    last_below, first_above = np.array([first.bit_length() - 1]), np.array([first.bit_length()])
    ends = np.array([unit.low]), np.array([unit.high])
    if op.is_continuous:
        return ProofStep(Kind.SPLIT, argument, halves, float(op.edge(first_above, *ends)[0]))
    # Intervals are closed, so only a split of the values can keep the two sides of a jump apart.
    sides = [op.between(*ends, phase, phase) for phase in (last_below, first_above)]
    below, above = (float(op.interval(*side)[0][0]) for side in sides)
    indicator = op.as_indicator
    if indicator and unit.phases == 0b111 and sorted(indicator.values)[1] != indicator.values[1]:  # as for Equal
        return ProofStep(Kind.SPLIT, argument, halves, float(sides[0][1][0] + sides[1][0][0]) / 2)
    output = claim.spans[node].start + position
    if below > above:
        return ProofStep(Kind.WHOLE, output, halves[::-1], above)
    return ProofStep(Kind.WHOLE, output, halves, above - 1)


class Nogood(NamedTuple):
    """Multipliers that close every case in which these units are kept to these phases. None: it takes rationals."""

    phases: dict[Unit, int]
    slots: Array | None = None
    values: Array | None = None


def of_nogoods(claim: Claim, nogoods: list[Nogood], budget: Budget) -> ProofStep:
    """Split on the unit that most nogoods name until one applies. For the leaves of a tree, that gives the tree."""
    root = ProofStep()
    stack = [(root, nogoods, dict[Unit, int]())]
    while stack:
        budget.check()
        step, nogoods, left = stack.pop()
        if not nogoods:
            continue
        if applying := next((each for each in nogoods if not each.phases), None):
            step.slots, step.values, step.needs_rationals = applying.slots, applying.values, applying.slots is None
            continue
        ((unit, _),) = Counter(unit for each in nogoods for unit in each.phases).most_common(1)
        whole = left.get(unit, unit.phases)
        first = _first_half(claim, unit, whole, [each.phases[unit] & whole for each in nogoods if unit in each.phases])
        children = ProofStep(), ProofStep()
        step.become(phase_split(claim, unit._replace(phases=whole), first, children))
        for child, half in zip(children, (first, whole & ~first), strict=True):
            own = [_within(each, unit, half) for each in nogoods if each.phases.get(unit, half) & half]
            stack.append((child, own, left | {unit: half}))
    return root


def _within(nogood: Nogood, unit: Unit, half: int) -> Nogood:
    if unit not in nogood.phases or half & ~nogood.phases[unit]:
        return nogood
    phases = nogood.phases.copy()
    del phases[unit]
    return Nogood(phases, nogood.slots, nogood.values)


def _first_half(claim: Claim, unit: Unit, whole: int, wanted: list[int]) -> int:
    """A split that cuts through as few of the `wanted` sets as it can."""
    counts = Counter(wanted)
    if claim.nodes[unit.node].op.as_maximum:
        halves, joined = list(counts), wanted[0]
        while (more := next((each for each in counts if each & joined and each & ~joined), 0)) != 0:
            joined |= more
        if joined != whole:
            halves.append(joined)
    else:
        halves = [whole & ((1 << k) - 1) for k in range(1, whole.bit_length()) if whole >> (k - 1) & 1]
    return min(halves, key=lambda half: sum(count for each, count in counts.items() if each & half and each & ~half))
