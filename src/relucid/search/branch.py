"""The `branch` engine: split the phases of activations and maxima. Sound and complete.

Large problems are bounded in batches by dual ascent. Small ones, and the leaves of large ones, go to the LP.
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from relucid.basics.result import Progress
from relucid.encoding.network import estimated_entries
from relucid.search.conjunctions import Conjunction, by_conjunctions
from relucid.search.context import Context, Search
from relucid.search.dual import DualAscent, Subproblems

if TYPE_CHECKING:
    from relucid.search.lp_tree import LpTree

_SMALL_LP_ENTRIES = 40_000
_ROOT_STEPS, _CHILD_STEPS = 60, 12


class _Brancher:
    def __init__(self, context: Context) -> None:
        self._context = context

    @cached_property
    def _dual(self) -> DualAscent:
        return DualAscent(self._context.bounds)

    @cached_property
    def _lp_tree(self) -> LpTree:
        from relucid.search.lp_tree import LpTree  # HiGHS takes a while to load, and most queries end before this

        return LpTree(self._context)

    def decide(self, conjunction: Conjunction) -> Search:
        context, dual = self._context, self._dual
        is_small = estimated_entries(context.bounds) <= _SMALL_LP_ENTRIES
        stack, settled, steps = [dual.root(conjunction.required)], 0.0, _ROOT_STEPS
        while stack:
            batch = _pop_batch(stack, dual.batch_size)
            outcome = dual.improve(batch, conjunction.required, steps, context.budget)
            context.count("subproblems", len(batch))
            is_open, steps = ~(outcome.bounded.bound > 0), _CHILD_STEPS
            settled += batch.share[~is_open].sum()
            if is_open.any():
                conjunction.offer(outcome.points[:, is_open])
            is_leaf = is_open & (is_small | (outcome.split_unit < 0) | outcome.is_marginal)
            for column in np.flatnonzero(is_leaf).tolist():
                share = batch.share[column]
                for progress in self._lp_tree.decide(conjunction, dual.phases(batch, column)):
                    yield progress and Progress(settled + share * progress.settled, progress.bound)
                settled += share
            if (is_split := is_open & ~is_leaf).any():
                stack.append(dual.split(outcome.bounded.take(is_split), outcome.split_unit[is_split]))
            yield Progress(settled, min((float(part.bound.min()) for part in stack), default=0.0))


def _pop_batch(stack: list[Subproblems], size: int) -> Subproblems:
    """The newest subproblems. Depth first keeps the stack small, and a proof must visit them all anyway."""
    parts: list[Subproblems] = []
    while stack and size:
        parts.append(stack.pop())
        if len(parts[-1]) > size:
            order = np.argsort(parts[-1].bound)
            stack.append(parts[-1].take(order[size:]))
            parts[-1] = parts[-1].take(order[:size])
        size -= len(parts[-1])
    return Subproblems.concatenate(parts)


def branch(context: Context) -> Search:
    if context.refutes(context.rough_bounds):
        return
    yield None
    if not context.refutes(context.bounds):
        yield from by_conjunctions(context, _Brancher(context).decide)
