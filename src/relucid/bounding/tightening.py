"""Tighter bounds on one node's elements: tuned slopes for each, then a small branch and bound for each, all in step.

Splitting for each bound by itself costs the sum of the trees; splitting for the whole network costs their product.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from relucid.bounding.device import Device
from relucid.bounding.dual import FROM_PARENT, FROM_SCRATCH, THOROUGH, Dual, Effort
from relucid.bounding.folding import FoldedNetwork
from relucid.bounding.subproblems import Evidence, Improved, Subproblems
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.errors import OutOfTime
from relucid.ops import Nonlinear


class Tightened(NamedTuple):
    ends: Floats
    evidence: list[tuple[Indices, Evidence]]  # the subproblems that prove the ends, each with its end's number


@dataclass(eq=False)
class Tightening:
    """The search for bounds on a few arguments of `op`, which are the last layer of `dual`. It may stop at any step."""

    dual: Dual
    op: Nonlinear
    elements: Indices
    ends: Floats  # the lower bounds, then the upper ones negated
    splits: int | Indices  # for all ends, or for each
    keeps_evidence: bool = False
    _attempts: list[tuple[Indices, Floats, Evidence]] = field(default_factory=list)  # each row's end, and its bound

    def _improved(self, batch: Subproblems, trees: Indices, effort: Effort, budget: Budget) -> Subproblems:
        improved = self.dual.improve(batch, effort, np.inf, budget)
        if self.keeps_evidence:
            rows = np.flatnonzero(improved.proved > batch.bound)
            states = batch.states[rows]
            evidence = Evidence(states, states, self.dual.multipliers(improved, rows))
            self._attempts.append((trees[rows], improved.proved[rows], evidence))
        return improved.subproblems

    def steps(self, budget: Budget) -> Iterator[None]:
        """Each end has a tree of subproblems, and each step splits the worst leaf of every tree."""
        dual, count, trees = self.dual, len(self.elements), np.arange(len(self.ends))
        roots = dual.roots(np.vstack([np.eye(count), -np.eye(count)]), self.ends)
        roots = self._improved(roots, trees, FROM_SCRATCH, budget)
        self.ends = roots.bound
        splits = min(int(np.max(self.splits)), budget.memory // 4 // sum(array.nbytes for array in roots.arrays))
        leaves = [np.empty((splits + 1, *array.shape), array.dtype) for array in roots.arrays]  # [slot, tree]
        bounds = np.full((splits + 1, len(trees)), np.inf)
        for table, array in zip([*leaves, bounds], [*roots.arrays, roots.bound], strict=True):
            table[0] = array
        for free_slot in range(1, splits + 1):
            yield
            worst = bounds.argmin(axis=0)
            parents = Subproblems(*(table[worst, trees] for table in leaves))
            may_split = (parents.choices[:, 0] >= 0) & (free_slot <= self.splits)
            own = np.flatnonzero(np.tile(self._is_open(), 2) & may_split)
            if not len(own):
                return
            children = self._improved(dual.split(parents.take(own)), np.tile(own, 2), FROM_PARENT, budget)
            places = np.append(worst[own], np.full(len(own), free_slot)), np.tile(own, 2)
            for table, array in zip([*leaves, bounds], [*children.arrays, children.bound], strict=True):
                table[places] = array
            self.ends = bounds.min(axis=0)

    def _is_open(self) -> Mask:
        low, negated_high = self.ends.reshape(2, -1)
        if activation := self.op.as_activation:
            return np.less(*activation.phase_range(low, -negated_high))
        return np.ones(len(low), bool)

    @property
    def outcome(self) -> Tightened:
        evidence = []
        for trees, proved, (states, _, multipliers) in self._attempts:
            assert multipliers is not None
            if len(rows := np.flatnonzero(proved >= self.ends[trees])):
                evidence.append((trees[rows], Evidence(states[rows], states[rows], multipliers[rows])))
        return Tightened(self.ends, evidence)

    def finished(self, budget: Budget) -> Tightened:
        """The outcome after all steps, or after those for which there is time."""
        with np.errstate(all="ignore"), suppress(OutOfTime):
            deque(self.steps(budget), maxlen=0)
        return self.outcome


def tuned_roots(
    folded: FoldedNetwork, rows: Indices, level: float, device: Device, budget: Budget
) -> tuple[Dual, Improved]:
    """A few elements of the graph's last node, each bounded from below with slopes of its own (alpha-CROWN)."""
    last = folded.bounds.graph.last
    dual = Dual(folded, folded.reading(last, rows), device)
    roots = dual.roots(np.eye(len(rows)), folded.bounds.low[last][rows])
    return dual, dual.improve(roots, THOROUGH, level, budget)


def optimised_least(folded: FoldedNetwork, rows: Indices, level: float, device: Device, budget: Budget) -> Floats:
    """The bounds of `tuned_roots`."""
    return tuned_roots(folded, rows, level, device, budget)[1].subproblems.bound
