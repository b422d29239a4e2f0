"""Conflicts: the splits that a subproblem's proof really needed. Each cuts off every other subproblem that has them."""

from __future__ import annotations

import copy

import numpy as np

from relucid.bounding.dual import Dual
from relucid.bounding.subproblems import Evidence, Improved
from relucid.core.arrays import Array, Indices, Mask

_KEPT = 256
_SAFE_SHARE = 0.99  # of a bound's lead that undoing splits may use up


class Conflicts:
    """The newest conflicts. Each is a set of *literals*: entries of the state that differ from the root's."""

    def __init__(self, dual: Dual) -> None:
        self._dual, self._opposites = dual, dual.opposites()
        self._literals = np.zeros((_KEPT, len(dual.root_state)), np.float32)
        self._lengths, self._count = np.full(_KEPT, np.inf, np.float32), 0

    def snapshot(self) -> Conflicts:
        """A copy for another process. A pool pickles on a thread of its own, which could catch `learn` halfway."""
        other = copy.copy(self)
        other._literals, other._lengths = self._literals.copy(), self._lengths.copy()
        return other

    def learn(self, improved: Improved, level: float) -> tuple[Indices, Indices]:
        """Learn from each subproblem whose bound is above `level`.

        With its multipliers held, a bound is a sum over units, so the splits that add least to it can be undone. This
        gives their rows and their entries.
        """
        closed = np.flatnonzero(improved.proved > level)
        rows, entries = np.nonzero(improved.subproblems.states[closed] != self._dual.root_state)
        if not len(rows):
            return rows, entries
        costs = np.maximum(np.nan_to_num(self._dual.release_costs(improved, closed[rows], entries), nan=np.inf), 0)
        order = np.lexsort((costs, rows))
        rows, entries, places = rows[order], entries[order], np.arange(len(rows)) - np.searchsorted(rows, rows)
        table = np.zeros((len(closed), places.max() + 1))
        table[rows, places] = costs[order]
        is_needed = ~(table.cumsum(axis=1)[rows, places] < _SAFE_SHARE * (improved.proved[closed] - level)[rows])
        needed = np.bincount(rows, is_needed, len(closed))
        undone = np.bincount(rows, ~is_needed, len(closed))
        # A literal with no opposite does not say which phases are left, so a conflict cannot hold it.
        vague = np.bincount(rows, is_needed & (self._opposites[entries] < 0), len(closed))
        is_new = (undone > 0) & (vague == 0)
        is_new &= np.cumsum(is_new) <= _KEPT
        slots, own = (self._count + np.cumsum(is_new) - 1) % _KEPT, is_needed & is_new[rows]
        self._literals[slots[is_new]], self._lengths[slots[is_new]] = 0, needed[is_new]
        self._literals[slots[rows[own]], entries[own]] = 1
        self._count += int(is_new.sum())
        return closed[rows[~is_needed]], entries[~is_needed]

    def cut(self, states: Array, evidence: list[Evidence] | None = None) -> tuple[Mask, int]:
        """Which states hold a whole conflict, and how many literals were implied.

        A state that lacks a single literal of a conflict gets the opposite one, in place (unit propagation). Each
        use of a conflict is added to `evidence`.
        """
        if not self._count:
            return np.zeros(len(states), bool), 0
        root = self._dual.root_state
        is_changed = states != root
        used = np.flatnonzero(is_changed.any(axis=0))
        missing = self._lengths - is_changed[:, used].astype(np.float32) @ self._literals[:, used].T
        rows, conflicts = np.nonzero(missing == 1)
        entries: Indices = (self._literals[conflicts] > is_changed[rows]).argmax(axis=1)
        is_free = ~is_changed[rows, self._opposites[entries]]
        rows, conflicts, entries = rows[is_free], conflicts[is_free], entries[is_free]
        is_cut = (missing == 0).any(axis=1)
        if evidence is not None:
            _, firsts = np.unique(rows * len(root) + entries, return_index=True)
            firsts = firsts[~is_cut[rows[firsts]]]
            evidence.append(self._uses(states[rows[firsts]], conflicts[firsts]))
            evidence.append(self._uses(states[is_cut], missing[is_cut].argmin(axis=1)))
        states[rows, self._opposites[entries]] = root[entries]
        # Two conflicts may each have ruled out one half of the same unit.
        is_cut[rows[states[rows, entries] != root[entries]]] = True
        return is_cut, len(rows)

    def _uses(self, states: Array, conflicts: Indices) -> Evidence:
        """Each state, with any literal added that its conflict has and it lacks."""
        root, has_literal = self._dual.root_state, self._literals[conflicts] > 0
        changed = root[self._opposites]
        return Evidence(np.where(has_literal, changed, states), np.where(has_literal, changed, root), None)
