"""Bounding a whole graph once more, layer by layer, with a branch and bound of its own for each open unit."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Generator

import numpy as np

from relucid.bounding.backsub import Bounds, unsettled_arguments
from relucid.bounding.dual import Dual
from relucid.bounding.folding import FoldedNetwork
from relucid.bounding.tightening import Tightening
from relucid.core.arrays import Floats, Indices
from relucid.graph.graph import INPUT
from relucid.ops import Nonlinear
from relucid.parallel.helpers import DelegatedWork
from relucid.search import heuristics
from relucid.search.context import Context


def _evenly(count: int, size: int, processes: int) -> int:
    """A batch size of at most `size` that gives each process as many batches, where there are only a few for each."""
    rounds = math.ceil(count / (size * processes))
    return math.ceil(count / (rounds * processes)) if count < 4 * size * processes else size


def _tighten(
    context: Context, folded: FoldedNetwork, node: int, op: Nonlinear, splits: int
) -> Generator[None, None, None]:
    """Narrow, in place, the bounds on those elements of `node` that leave a phase of its reader `op` open."""
    low, high, helpers = folded.bounds.low[node], folded.bounds.high[node], context.query.helpers
    elements = unsettled_arguments(op, low, high)
    if not len(elements):
        return

    def task(some: Indices) -> Tightening:
        dual = (context.notes.dual if context.notes else Dual)(folded, folded.reading(node, some), context.query.device)
        return Tightening(dual, op, some, np.append(low[some], -high[some]), splits)

    def keep(some: Indices, ends: Floats) -> None:
        low[some], high[some] = ends[: len(some)], -ends[len(some) :]

    budget = context.budget.part(sharers=helpers.sharers)
    size = max(task(elements[:1]).dual.batch_size(budget.memory) // (4 if splits else 2), 1)
    if splits and helpers.has_room:
        size = _evenly(len(elements), size, 1 + helpers.size)
    waiting = deque(elements[start : start + size] for start in range(0, len(elements), size))
    delegated = DelegatedWork[Indices](helpers)

    def has_work_to_spare() -> bool:
        """The last few batches are not queued behind others, or this process would sit idle until they are done."""
        are_all_busy = len(delegated) >= helpers.size
        return len(waiting) > (helpers.size if are_all_busy else 0)

    def exchange(is_idle: bool) -> None:
        for some, ends in delegated.returned(is_idle):
            if ends is None:
                waiting.append(some)
            else:
                keep(some, ends)
        while splits and has_work_to_spare() and helpers.has_room:
            some = waiting.pop()
            delegated.send(some, task(some).finished, budget.part(heuristics.LONGEST_TIGHTENING))

    while waiting or delegated:
        own = task(waiting.popleft()) if waiting else None
        exchange(is_idle=own is None)
        if own:
            for _ in own.steps(budget):
                exchange(is_idle=False)
                yield None
            keep(own.elements, own.ends)
            if context.notes:
                context.notes.tightened(node, own)
        yield None


def tightened(context: Context, splits: int) -> Generator[None, None, FoldedNetwork]:
    """The network folded on the new bounds. Each bound gets so many splits."""
    known = context.bounds
    bounds = Bounds.of_inputs(known.graph, (known.low[INPUT], known.high[INPUT]), known.ball)
    folded = FoldedNetwork(bounds, context.budget)
    for node in known.graph.nodes:
        op = node.op.as_activation or node.op.as_maximum
        if op and any(layer.units for layer in folded.layers):
            yield from _tighten(context, folded, node.sources[0], op, splits)
        bounds.advance(node, context.budget, inner=False, known=known)
        folded.add(node)
    return folded
