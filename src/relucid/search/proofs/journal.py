"""What the engines note while they search, so that the proof need not be found twice.

The checker's multipliers are those of a Lagrangian: a coefficient on each open unit's argument, and one on each element
whose interval the bound rests on. Dual ascent gives them as they are, and an LP's duals add up to them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from relucid.bounding.device import Device
from relucid.bounding.dual import Dual, Effort
from relucid.bounding.folding import FoldedNetwork, Layer
from relucid.bounding.open_products import OpenProducts
from relucid.bounding.open_units import OpenMaxima, OpenRuns
from relucid.bounding.subproblems import Improved, Subproblems
from relucid.checker.claim import Claim
from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.errors import Undecided
from relucid.core.limits import MAX_CERTIFICATE_BYTES
from relucid.encoding.units import ActivationRows
from relucid.formats.certificate import Kind
from relucid.graph.graph import INPUT
from relucid.search.proofs.products import slots_of_spelt_products
from relucid.search.proofs.steps import Nogood, ProofStep, Unit, as_bits, of_nogoods
from relucid.spec.problem import Gate, Problem
from relucid.spec.regions import Box

if TYPE_CHECKING:
    from relucid.bounding.tightening import Tightening
    from relucid.encoding.relaxation import Relaxation
    from relucid.kernels.explorer import OpenBox, Outcome

_COPIES = 3  # of the multipliers, while the file is put together


@dataclass(eq=False)
class ProofJournal:
    claim: Claim
    budget: Budget
    regions: dict[Box, RegionNotes] = field(default_factory=dict)
    size: int = 0

    def on(self, problem: Problem) -> RegionNotes:
        if problem.box not in self.regions:
            margins = np.array([self.claim.margin_of.get(each, 0) for each in problem.comparisons])
            self.regions[problem.box] = RegionNotes(self, problem, margins)
        return self.regions[problem.box]

    def charge(self, values: Array) -> None:
        self.size += values.nbytes
        self.budget.require(_COPIES * self.size)
        if self.size > MAX_CERTIFICATE_BYTES:
            raise Undecided(f"the certificate would be larger than {MAX_CERTIFICATE_BYTES >> 20} MiB")


def _without_gaps(bits: int) -> int:
    """All bits from the lowest that is set to the highest, since the checker keeps an activation to one interval."""
    return (1 << bits.bit_length()) - (bits & -bits)


def _lemmas(claim: Claim, node: int, proofs: list[tuple[int, float, ProofStep]]) -> list[ProofStep]:
    """A step of lemmas that awaits its last child, or no step. Each lemma is an element, a sign and its proof."""
    if not proofs:
        return []
    elements, signs, steps = zip(*proofs, strict=True)
    return [
        ProofStep(Kind.LEMMAS, 0, steps, slots=claim.spans[node].start + np.array(elements), values=np.array(signs))
    ]


@dataclass(eq=False)
class RegionNotes:
    """The notes on one region. A conjunction is named by the set of its margins, in the claim's numbering."""

    journal: ProofJournal
    problem: Problem
    margins: Indices  # the claim's number for each of the problem's
    turns: list[tuple[OpenBox, Outcome]] = field(default_factory=list)  # of the bisection kernel
    lemmas: list[ProofStep] = field(default_factory=list)
    refuted: dict[frozenset[int], Notes] = field(default_factory=dict)
    opened: dict[frozenset[int], set[int]] = field(default_factory=dict)  # the margins in the disjunction split there

    def name(self, required: Indices) -> frozenset[int]:
        return frozenset(self.margins[required].tolist())

    def conjunction(self, required: Indices) -> Notes:
        return Notes(self, required)

    def opening(self, required: Indices, gate: Gate) -> None:
        inner = np.concatenate([each.margins for each in gate.post_order()])
        self.opened[self.name(required)] = set(self.name(inner))

    def dual(self, folded: FoldedNetwork, last: Layer, device: Device) -> Dual:
        """For a `Tightening`, which is then passed to `tightened`."""
        return _NotedDual(self.journal.claim, None, folded, last, device)

    def tightened(self, node: int, task: Tightening) -> None:
        assert isinstance(task.dual, _NotedDual)
        claim, count, trees = self.journal.claim, len(task.elements), defaultdict(list)
        for tree, proved, nogood in task.dual.attempts:
            if proved >= task.ends[tree] > task.dual.known[tree]:
                trees[tree].append(nogood._replace(values=nogood.values.copy()))  # a view would keep its whole batch
                self.journal.charge(nogood.values)
        proofs = [
            (
                int(task.elements[tree % count]),
                1.0 if tree < count else -1.0,
                of_nogoods(claim, own, self.journal.budget),
            )
            for tree, own in trees.items()
        ]
        self.lemmas += _lemmas(claim, node, proofs)


@dataclass(eq=False)
class Notes:
    """The notes on one attempt to refute a conjunction."""

    region: RegionNotes
    required: Indices
    lemmas: list[ProofStep] = field(default_factory=list)
    nogoods: list[Nogood] = field(default_factory=list)

    def finish(self) -> None:
        self.region.refuted.setdefault(self.region.name(self.required), self)

    def dual(self, folded: FoldedNetwork, last: Layer, device: Device, optimises_weights: bool) -> Dual:
        """`last` reads the required margins, in the order of their numbers."""
        return _NotedDual(self.region.journal.claim, self, folded, last, device, optimises_weights)

    def closed(self, relaxation: Relaxation, phases: Mapping[int, Mask], duals: Floats | None) -> None:
        """The LP, as it is restricted now, is refuted by `duals`; or else by exact arithmetic."""
        kept, bounds = {}, relaxation.encoding.bounds
        for node, op in bounds.graph.nonlinear():
            root, own = bounds.phases[node.id], phases[node.id]
            for unit in np.flatnonzero((own != root).any(axis=1)).tolist():
                bits = as_bits(own[unit])
                run = bits if op.as_maximum else _without_gaps(bits)
                ends = () if op.as_maximum else (float(end[unit]) for end in bounds.of(node.sources[0]))
                kept[Unit(node.id, unit, as_bits(root[unit]), *ends)] = run
        kept = {unit: bits for unit, bits in kept.items() if unit.phases & ~bits}
        if all(kept.values()):
            self.nogoods.append(Nogood(kept) if duals is None else Nogood(kept, *self.multipliers(relaxation, duals)))

    def bounded(self, node: int, proofs: list[tuple[int, float, tuple[Indices, Floats]]]) -> None:
        """LPs have bounded some elements of a node, each times a sign, with these multipliers."""
        leaves = [(element, sign, ProofStep(slots=own[0], values=own[1])) for element, sign, own in proofs]
        self.lemmas += _lemmas(self.region.journal.claim, node, leaves)

    def multipliers(self, relaxation: Relaxation, duals: Floats, cost: Floats | None = None) -> tuple[Indices, Floats]:
        """An LP's duals as the checker's slots and their values. `cost` is needed only if it is on an element."""
        claim, encoding, lp = self.region.journal.claim, relaxation.encoding, relaxation.lp
        cost = np.zeros(encoding.rows.width) if cost is None else cost
        duals, owners = lp.bound_terms(cost, duals)[0], np.full(encoding.rows.width, -1)
        # Copies of an element share its column. The last that is an argument has any bound that a split adds.
        for node in [node for node in encoding.columns if node != INPUT and claim.nodes[node].op.as_affine][::-1]:
            units = np.flatnonzero(encoding.columns[node] >= 0)
            owners[encoding.columns[node][units]] = claim.spans[node].start + units
        parts = [(claim.margins.start + self.region.margins, -duals[encoding.margin_rows])]
        for node, rows in encoding.nonlinear.items():
            first = claim.arguments[node].start
            if isinstance(rows, ActivationRows):
                parts.append((first + rows.units, (rows.slopes * duals[rows.rows]).sum(axis=0)))
                owners[rows.arguments] = claim.spans[claim.nodes[node].sources[0]].start + rows.units
            else:
                slots = first + rows.units[:, None] * rows.rows.shape[2] + np.arange(rows.rows.shape[2])
                parts.append((slots.ravel(), np.where(rows.rows >= 0, duals[rows.rows], 0).sum(axis=0).ravel()))
        prices = lp.reduced_costs(cost, duals)
        priced = np.flatnonzero((owners >= 0) & (prices != 0))
        slots, values = map(np.concatenate, zip(*parts, (owners[priced], -prices[priced]), strict=True))
        kept = (values != 0) | (slots >= claim.element_count)
        self.region.journal.charge(values := np.nan_to_num(values[kept]))
        return slots[kept].astype(np.int32), values


class _NotedDual(Dual):
    """Keeps the multipliers of each subproblem that it closes; with no `notes`, those of all, as `attempts`."""

    def __init__(self, claim: Claim, notes: Notes | None, folded: FoldedNetwork, *arguments: Any) -> None:
        super().__init__(folded, *arguments)
        self._notes, self.known = notes, np.zeros(0)
        self.attempts: list[tuple[int, float, Any]] = []  # the tree, the bound and the nogood
        slots = [claim.margins.start + notes.region.margins[np.unique(notes.required)] if notes else np.zeros(0, int)]
        for units, *_ in self._parts.values():
            if isinstance(units, OpenProducts):
                slots.append(claim.arguments[units.node].start + np.arange(2 * units.choice_count))
                continue
            size = units.possible.shape[1] if isinstance(units, OpenMaxima) else 1
            slots.append(
                claim.arguments[units.node].start + (units.positions[:, None] * size + np.arange(size)).ravel()
            )
        self._spelt = slots_of_spelt_products(claim, folded.bounds)
        self._slots = np.concatenate([*slots, self._spelt]).astype(np.int32)

    def roots(self, weights: Floats, bound: Floats) -> Subproblems:
        self.known = bound
        return super().roots(weights, bound)

    def release_costs(self, improved: Improved, rows: Indices, entries: Indices) -> Floats:
        """Infinite, so that no conflict is learnt: a subproblem that one cut off would have no multipliers."""
        return np.full(len(rows), np.inf)

    def improve(self, batch: Subproblems, effort: Effort, level: float, budget: Budget) -> Improved:
        improved = super().improve(batch, effort, level, budget)
        rows = np.flatnonzero(improved.proved > (level if self._notes else -np.inf))
        weights = improved.subproblems.weights[rows].astype(float)
        stated = [weights if self._notes else weights[:, :0]]
        for number, (units, _, _, parameters) in self._parts.items():
            stated.append(self._device.get(improved.pulls[number].on_arguments)[:, rows].T)
            if isinstance(units, OpenProducts):  # its tilts
                stated.append(improved.subproblems.parameters[rows, parameters][:, units.choice_count :])
        values = np.concatenate([*stated, np.ones((len(rows), len(self._spelt)))], axis=1)
        nogoods = [Nogood({}, self._slots, own) for own in values]
        for row, unit, phases in self._restrictions(batch.states[rows]):
            nogoods[row].phases[unit] = phases
        if self._notes:
            self._notes.region.journal.charge(values)
            self._notes.nogoods += nogoods
        else:
            trees = np.concatenate([weights, -weights], axis=1).argmax(axis=1)
            self.attempts += zip(trees.tolist(), improved.proved[rows].tolist(), nogoods, strict=True)
        return improved

    def _restrictions(self, states: Array) -> Iterator[tuple[int, Unit, int]]:
        for units, _, entries, _ in self._parts.values():
            own, root, count = states[:, entries], self.root_state[entries], units.choice_count
            if isinstance(units, OpenMaxima):
                tables = own.reshape(-1, *units.possible.shape)
                for row, unit in np.argwhere((tables != units.possible).any(axis=2)).tolist():
                    name = Unit(units.node, int(units.positions[unit]), as_bits(units.possible[unit]))
                    yield row, name, as_bits(tables[row, unit])
                continue
            rows, changed = np.nonzero((own != root).reshape(-1, 2, count).any(axis=1))
            assert isinstance(units, OpenRuns)
            wholes, lefts = (
                [(2 << last) - (1 << first) for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True)]
                for firsts, lasts in (
                    (root[changed], root[changed + count]),
                    (own[rows, changed], own[rows, changed + count]),
                )
            )
            places = np.arange(count) if isinstance(units, OpenProducts) else units.positions
            positions, lows, highs = (each[changed].tolist() for each in (places, units.low, units.high))
            names = map(partial(Unit, units.node), positions, wholes, lows, highs)
            yield from zip(rows.tolist(), names, lefts, strict=True)
