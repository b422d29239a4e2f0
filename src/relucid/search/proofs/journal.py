"""What the engines note while they search, so that the proof need not be found twice.

The checker's multipliers are those of a Lagrangian: a coefficient on each open unit's argument, and one on each element
whose interval the bound rests on. Dual ascent gives them as they are, and an LP's duals add up to them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.bounding.dual import Dual
from relucid.bounding.subproblems import Evidence, Improved
from relucid.checker.claim import Claim
from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.errors import Undecided
from relucid.core.limits import MAX_CERTIFICATE_BYTES
from relucid.encoding.units import ActivationRows
from relucid.formats.certificate import Kind
from relucid.graph.graph import INPUT
from relucid.search.proofs.ascents import AscentReader
from relucid.search.proofs.halvings import SettledBoxes, name_of_box
from relucid.search.proofs.integer_steps import IntegerCut
from relucid.search.proofs.refutation import Nogood, Refuter, Use, as_lemma
from relucid.search.proofs.shallow_trees import ShallowNotes
from relucid.search.proofs.steps import ProofStep, Unit, as_bits
from relucid.spec.problem import Gate, Problem
from relucid.spec.regions import Box

if TYPE_CHECKING:
    from relucid.bounding.tightening import Tightened, Tightening
    from relucid.encoding.relaxation import Relaxation
    from relucid.kernels.explorer import OpenBox, Outcome

_COPIES = 3  # of the multipliers, while the file is put together


@dataclass(eq=False)
class ProofJournal:
    claim: Claim
    budget: Budget
    regions: dict[Box, RegionNotes] = field(default_factory=dict)
    batched: dict[bytes, SettledBoxes] = field(default_factory=dict)  # for regions that went in batches, by their box
    size: int = 0
    is_for_a_leaf: bool = False  # its steps go deep into another proof
    integer_parts: dict[Box, IntegerCut | dict[int, range]] = field(default_factory=dict)

    def on(self, problem: Problem) -> RegionNotes:
        if problem.box not in self.regions:
            margins = np.array([self.claim.margin_of.get(each, 0) for each in problem.comparisons])
            self.regions[problem.box] = RegionNotes(self, problem, margins)
        return self.regions[problem.box]

    def refuter(self) -> Refuter:
        """A fresh one, since its integers grow with each unit that it has met."""
        return Refuter(self.claim, self.budget)

    def settled_in_a_batch(self, low: Floats, high: Floats) -> None:
        """These parts, [input, part], make up a box in which every region is refuted."""
        self.batched[name_of_box(low.min(axis=1), high.max(axis=1))] = SettledBoxes(low, high, by_forms=True)

    def charge(self, values: Array) -> None:
        self.size += values.nbytes
        self.budget.require(_COPIES * self.size)
        if self.size > MAX_CERTIFICATE_BYTES:
            raise Undecided(f"the certificate would be larger than {MAX_CERTIFICATE_BYTES >> 20} MiB")


def _without_gaps(bits: int) -> int:
    """All bits from the lowest that is set to the highest, since the checker keeps an activation to one interval."""
    return (1 << bits.bit_length()) - (bits & -bits)


def _add_lemmas(lemmas: list[ProofStep], span: slice, proofs: list[tuple[int, float, ProofStep]]) -> None:
    """Add to a chain of steps that await their last child. A lemma is a place in a node's span, a sign and a proof.

    Lemmas on one node do not rest on each other, so they share a step, and are checked side by side.
    """
    if not proofs:
        return
    places, signs, steps = zip(*proofs, strict=True)
    slots, values = span.start + np.array(places), np.array(signs)
    last = lemmas[-1] if lemmas else ProofStep()
    if last.slots is not None and last.values is not None and span.start <= last.slots[0] < span.stop:
        slots, values = np.append(last.slots, slots), np.append(last.values, values)
        steps = *lemmas.pop().children, *steps
    lemmas.append(ProofStep(Kind.LEMMAS, 0, steps, slots=slots, values=values))


@dataclass(eq=False)
class RegionNotes:
    """The notes on one region. A conjunction is named by the set of its margins, in the claim's numbering."""

    journal: ProofJournal
    problem: Problem
    margins: Indices  # the claim's number for each of the problem's
    turns: list[tuple[OpenBox, Outcome]] = field(default_factory=list)  # of the bisection kernel
    draft: ProofStep | None = None  # of the whole proof, from a search that writes its own steps
    lemmas: list[ProofStep] = field(default_factory=list)
    refuted: dict[frozenset[int], Notes] = field(default_factory=dict)
    opened: dict[frozenset[int], set[int]] = field(default_factory=dict)  # the margins in the disjunction split there
    halves: SettledBoxes | None = None
    rung: int = 1  # the highest that the ladder has begun on a large network

    def halved(
        self, low: Floats, high: Floats, by_forms: bool, handed_over: Mapping[int, RegionNotes | None] | None = None
    ) -> None:
        """A search has refuted the whole region in these parts. `SettledBoxes` explains the arguments."""
        self.halves = SettledBoxes(low, high, by_forms, handed_over or {})

    def name(self, required: Indices) -> frozenset[int]:
        return frozenset(self.margins[required].tolist())

    def conjunction(self, required: Indices) -> Notes:
        return Notes(self, required)

    def unsaturated(self) -> None:
        self.draft = ProofStep(Kind.UNSATURATED)

    def opening(self, required: Indices, gate: Gate) -> None:
        inner = np.concatenate([each.margins for each in gate.post_order()])
        self.opened[self.name(required)] = set(self.name(inner))

    def tightened(self, node: int, task: Tightening, bounds: Bounds, outcome: Tightened) -> None:
        """`bounds`, here and below, are those on which the dual's network is folded."""
        claim, refuter, count = self.journal.claim, self.journal.refuter(), len(task.elements)
        reader, trees = AscentReader(refuter, task.dual, bounds), defaultdict[int, list[Use]](list)
        for ends, (states, _, multipliers) in outcome.evidence:
            assert multipliers is not None
            self.journal.charge(multipliers)
            for end, nogood in zip(ends.tolist(), reader.nogoods(states, multipliers), strict=True):
                trees[end].append((nogood.excluded, nogood))
        proofs = [
            (int(task.elements[end % count]), 1.0 if end < count else -1.0, refuter.proof(uses))
            for end, uses in trees.items()
        ]
        _add_lemmas(self.lemmas, claim.spans[node], proofs)

    def tuned(self, margins: Indices, dual: Dual, bounds: Bounds, roots: Improved, rows: Indices) -> None:
        """These of the problem's margins are refuted, each by one of these rows of the dual's roots."""
        reader = AscentReader(self.journal.refuter(), dual, bounds)
        nogoods = reader.nogoods(roots.subproblems.states[rows], dual.multipliers(roots, rows))
        proofs = [
            (margin, 1.0, as_lemma(each.slots, each.values))
            for margin, each in zip(self.margins[margins].tolist(), nogoods, strict=True)
        ]
        _add_lemmas(self.lemmas, self.journal.claim.margins, proofs)

    def substituted(self, margins: Indices) -> None:
        """These of the problem's margins are refuted by plain back-substitution, on the lemmas so far."""
        proofs = [(margin, 1.0, as_lemma()) for margin in self.margins[margins].tolist()]
        _add_lemmas(self.lemmas, self.journal.claim.margins, proofs)


@dataclass(eq=False)
class Notes:
    """The notes on one attempt to refute a conjunction."""

    region: RegionNotes
    required: Indices
    lemmas: list[ProofStep] = field(default_factory=list)
    nogoods: list[Nogood] = field(default_factory=list)
    shallow: ShallowNotes | None = None  # if that kernel has refuted it
    are_clauses: bool = False  # a SAT solver has found that the nogoods leave nothing
    ascents: dict[tuple[Dual, Bounds], list[Evidence]] = field(default_factory=dict)

    @cached_property
    def _refuter(self) -> Refuter:
        return self.region.journal.refuter()

    @property
    def has_nogoods(self) -> bool:
        return bool(self.nogoods or self.ascents or self.shallow)

    def proof(self) -> ProofStep:
        """What follows the lemmas."""
        journal, uses = self.region.journal, [(each.excluded, each) for each in self.nogoods]
        if self.shallow:
            return self.shallow.proof(journal.claim, int(self.region.margins[self.required[0]]), journal.budget)
        if self.are_clauses and (step := self._refuter.proof_by_learning(self.nogoods)):
            return step
        margins = journal.claim.margins.start + self.region.margins[np.unique(self.required)]
        for (dual, bounds), evidence in self.ascents.items():
            uses += AscentReader(self._refuter, dual, bounds, margins).uses(evidence)
        return self._refuter.proof(uses) if uses else ProofStep()

    def finish(self) -> None:
        self.region.refuted.setdefault(self.region.name(self.required), self)

    def ascended(self, dual: Dual, bounds: Bounds, evidence: list[Evidence]) -> None:
        """Subproblems are closed, in a dual whose last layer has the required margins in the order of their numbers."""
        self.ascents.setdefault((dual, bounds), []).extend(evidence)
        for each in evidence:
            self.region.journal.charge(each.states if each.multipliers is None else each.multipliers)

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
        if not all(bits & unit.phases for unit, bits in kept.items()):
            return
        excluded = self._refuter.excluded(kept)
        if duals is None:
            self.nogoods.append(Nogood(excluded, needs_rationals=True))
        else:
            self.nogoods.append(Nogood(excluded, *self.multipliers(relaxation, duals)))

    def bounded(self, node: int, proofs: list[tuple[int, float, tuple[Indices, Floats]]]) -> None:
        """LPs have bounded some elements of a node, each times a sign, with these multipliers."""
        leaves = [(element, sign, ProofStep(slots=own[0], values=own[1])) for element, sign, own in proofs]
        _add_lemmas(self.lemmas, self.region.journal.claim.spans[node], leaves)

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
            if claim.path_to_codes and node == claim.path_to_codes[-1].id:  # its box of codes needs no multipliers
                continue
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
