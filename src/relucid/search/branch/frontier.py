"""The open subproblems of one conjunction, and a turn of splitting them that any process can take."""

from __future__ import annotations

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from relucid.bounding.conflicts import Conflicts
from relucid.bounding.dual import FROM_PARENT, IN_A_STALL, Dual, Effort
from relucid.bounding.subproblems import Evidence, Improved, Subproblems
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.errors import OutOfTime
from relucid.search import heuristics


@dataclass(eq=False)
class Findings:
    """Everything that a frontier was given is in `stack`, in `for_lp`, or settled."""

    stack: list[Subproblems] = field(default_factory=list)
    for_lp: list[Subproblems] = field(default_factory=list)  # these go to `LpTree`, which may split them further
    points: list[Floats] = field(default_factory=list)  # that may be witnesses
    settled: float = 0.0
    counts: Counter[str] = field(default_factory=Counter)
    evidence: list[Evidence] = field(default_factory=list)  # of the settled ones, if a certificate needs it

    def add(self, other: Findings) -> None:
        self.stack[:0] = other.stack
        self.for_lp += other.for_lp
        self.points += other.points
        self.settled += other.settled
        self.counts += other.counts
        self.evidence += other.evidence

    @property
    def stack_bytes(self) -> int:
        return sum(array.nbytes for batch in self.stack for array in batch.arrays)

    @property
    def least_bound(self) -> float:
        return min((float(part.bound.min()) for part in (*self.stack, *self.for_lp)), default=math.inf)


@dataclass(eq=False)
class Frontier:
    """Subproblems stay in arrays, a batch at a time, so they have a stack of their own in place of a `PartQueue`."""

    dual: Dual
    rounding: Floats  # a bound this close to the level may never pass it; for each of the last layer's rows
    is_best_first: bool
    conflicts: Conflicts
    found: Findings = field(default_factory=Findings)
    stalls: int = 0  # how many steps up from the usual effort the next ascent is
    keeps_evidence: bool = False

    @property
    def _effort(self) -> Effort:
        return (FROM_PARENT, *IN_A_STALL)[self.stalls]

    def _note(self, improved: Improved, is_closed: Mask, released: tuple[Indices, Indices] | None = None) -> None:
        if not (self.keeps_evidence and is_closed.any()):
            return
        batch, rows = improved.subproblems, np.flatnonzero(is_closed)
        needed = batch.states.copy()
        if released:
            needed[released] = self.dual.root_state[released[1]]
        multipliers = np.hstack([batch.weights[rows], self.dual.multipliers(improved, rows)])
        self.found.evidence.append(Evidence(batch.states[rows], needed[rows], multipliers))

    def file(self, improved: Improved, level: float, released: tuple[Indices, Indices] | None = None) -> None:
        """Sort a bounded batch into the settled, those for the LP, and the stack. `released` is from `Conflicts.learn`.

        The comparisons are negated so that a bound of NaN counts as open, and goes to the LP.
        """
        batch, found = improved.subproblems, self.found
        self._note(improved, improved.proved > level, released)
        is_open = ~(batch.bound > level)
        is_marginal = ~(batch.bound < level - np.abs(batch.weights) @ self.rounding) | (improved.proved == -np.inf)
        is_for_lp = is_open & (is_marginal | (batch.choices[:, 0] < 0))
        found.settled += float(batch.share[~is_open].sum())
        if is_open.any():
            found.points.append(improved.point)
        for pile, is_own in ((found.for_lp, is_for_lp), (found.stack, is_open & ~is_for_lp)):
            if is_own.any():
                pile.append(batch.take(is_own))

    def step(self, level: float, budget: Budget) -> None:
        """Split one batch. It leaves the stack only at the end, so that running out of time loses nothing."""
        size, found = self.dual.batch_size(budget.memory), self.found
        if self.is_best_first and found.stack_bytes < min(budget.memory // 8, heuristics.MOST_BEST_FIRST_BYTES):
            found.stack = [Subproblems.concatenate(found.stack)]  # of one large batch, the least bounds are taken
        parents, rest = _newest(found.stack, size // 2)
        tries = min(size // 2 // len(parents), int((parents.choices >= 0).sum(axis=1).min()))
        children = self._best_of(parents, tries, level, budget) if tries > 1 else self.dual.split(parents)
        is_cut, implied = self.conflicts.cut(children.states, found.evidence if self.keeps_evidence else None)
        is_cut |= children.bound > level
        settled, improved = float(children.share[is_cut].sum()), None
        if not is_cut.all():
            improved = self.dual.improve(children.take(~is_cut), self._effort, level, budget)
        found.stack, found.settled = rest, found.settled + settled
        found.counts += {"subproblems": len(children), "implied phases": implied}
        if tries <= 1:  # after strong branching, `is_cut` also has children that their bounds closed
            found.counts += {"cut by conflicts": int(is_cut.sum())}
        if improved:
            self._adapt_effort(np.tile(parents.bound, 2)[~is_cut], improved.subproblems.bound, level)
            self.file(improved, level, self.conflicts.learn(improved, level))

    def _adapt_effort(self, before: Floats, after: Floats, level: float) -> None:
        """A short ascent may never get back to the parent's bound, and then no number of splits settles anything."""
        has_gained = after > before + heuristics.STALLED_GAIN * np.nan_to_num(level - before, posinf=0)
        is_stalling = np.mean(~has_gained) > heuristics.STALLED_CHILDREN
        self.stalls = min(self.stalls + 1, len(IN_A_STALL)) if is_stalling else max(self.stalls - 1, 0)

    def _best_of(self, parents: Subproblems, tries: int, level: float, budget: Budget) -> Subproblems:
        """Strong branching: bound the halves of so many splits of each parent, and keep those of the best.

        It is used while the batch has room, which is near the root, where choices count most.
        """
        count, rows = len(parents), np.arange(len(parents))
        halves = self.dual.split(parents.take(np.tile(rows, tries)), np.repeat(np.arange(tries), count))
        improved = self.dual.improve(halves, self._effort, level, budget)
        halves = improved.subproblems
        cap = level + heuristics.STRONG_BRANCHING_CAP * (level - parents.bound)
        reached = np.minimum(halves.bound.reshape(2, tries, count), cap)  # [half, try, parent]
        scores = np.nan_to_num(heuristics.WORSE_HALF_WEIGHT * reached.min(axis=0) + reached.max(axis=0))
        best = scores.argmax(axis=0) * count + rows
        kept = np.append(best, best + tries * count)
        self._note(improved, np.isin(np.arange(len(halves)), kept) & (improved.proved > level))
        return halves.take(kept)

    def spare(self, memory: int) -> Frontier | None:
        """Give away a batch of the oldest subproblems, whose trees are the largest, if a whole batch is left."""
        stack, size = self.found.stack, self.dual.batch_size(memory) // 2
        if sum(map(len, stack)) < 2 * size:
            return None
        given, kept = _newest(stack[::-1], size)
        self.found.stack = kept[::-1]
        return replace(self, conflicts=self.conflicts.snapshot(), found=Findings([given]))

    def turn(self, level: float, budget: Budget) -> Findings:
        """What another process runs: split until the stack is empty or the time is up."""
        with np.errstate(all="ignore"), suppress(OutOfTime):
            while self.found.stack:
                self.step(level, budget)
        return self.found


def _newest(stack: list[Subproblems], size: int) -> tuple[Subproblems, list[Subproblems]]:
    """A batch, and the stack without it. Depth first keeps the stack small, and a proof must visit all anyway."""
    parts, rest = list[Subproblems](), stack.copy()
    while rest and size:
        parts.append(rest.pop())
        if len(parts[-1]) > size:
            order = np.argsort(parts[-1].bound)
            rest.append(parts[-1].take(order[size:]))
            parts[-1] = parts[-1].take(order[:size])
        size -= len(parts[-1])
    return Subproblems.concatenate(parts), rest
