"""Settling a small box of a quantized input's codes by running every one of them."""

from __future__ import annotations

import math

import numpy as np

from relucid.core.arrays import Floats
from relucid.graph.graph import Graph
from relucid.graph.intervals import enclose
from relucid.search import heuristics
from relucid.search.context import Context


def every_code(low: Floats, high: Floats) -> Floats:
    """[input, point]: all the whole-numbered points of a box."""
    free = np.flatnonzero(high > low)
    counts = (high - low + 1)[free].astype(int)
    points = np.repeat(low[:, None], math.prod(counts.tolist()), axis=1)
    points[free] += np.indices(counts.tolist()).reshape(len(free), len(points.T))
    return points


def affordable_codes(graph: Graph) -> int:
    """How many codes can be run in about the time that bounding their box once takes."""
    return int(np.clip(heuristics.CODE_BATCH_CELLS // sum(graph.sizes.values()), *heuristics.CODE_BATCH_RANGE))


def is_small(context: Context, low: Floats, high: Floats) -> bool:
    return bool(np.log(high - low + 1).sum() <= math.log(affordable_codes(context.problem.graph)))


def run_every_code(context: Context, low: Floats, high: Floats) -> None:
    """Settle a small box. Only inputs at which some choice at the ties is unwanted go to the runtime."""
    problem, points = context.problem, every_code(low, high)
    context.count("codes run", len(points.T))
    values = problem.goal.value(enclose(problem.graph, points, context.rough_bounds.noise))
    order = np.argsort(np.nan_to_num(values, nan=-np.inf))
    for chunk in np.split(order, 4 ** np.arange(7)):  # the likeliest go first, in ever larger batches
        if len(chunk := chunk[~(values[chunk] > context.level)]):
            context.settle(points[:, chunk])
