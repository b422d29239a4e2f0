"""The attack on output ranges: descent on every element of a graph's last node at once."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.core.budget import Budget
from relucid.core.errors import OutOfTime
from relucid.domains.inputs import sample
from relucid.domains.predicate import Predicate
from relucid.graph.graph import Graph
from relucid.search import heuristics
from relucid.search.attack.descent import FrankWolfeSteps, descend


def attained_least(graph: Graph, predicate: Predicate, seconds: float) -> Floats:
    """The least value of each element of the last node that the attack reaches in so many seconds."""
    least, budget = np.full(graph.sizes[graph.last], np.inf), Budget(seconds)
    with suppress(OutOfTime):
        for values in _values_seen(graph, predicate.under(budget)):
            least = np.fmin(least, np.fmin.reduce(values, axis=1))
            budget.check()
    return least


def _values_seen(graph: Graph, predicate: Predicate) -> Iterator[Floats]:
    """Batches of the last node's values, [element, point], at points of the set."""
    size = graph.sizes[graph.last]
    batch = max(heuristics.RANGE_LEAST_BATCH, heuristics.RANGE_BATCH_CELLS // graph.column_cost)
    samples = sample(predicate, min(batch, heuristics.RANGE_SAMPLES), np.random.default_rng(0))
    if not samples.size:
        return
    seen = np.nan_to_num(graph.evaluate(samples)[graph.last], nan=np.inf)
    yield seen
    tries = int(np.clip(batch // size, 1, heuristics.RANGE_STARTS))
    if len(predicate.rows):  # each step of each start takes an LP
        tries, batch = 1, heuristics.RANGE_MOST_LPS
    targets, best_samples = np.repeat(np.arange(size), tries), seen.argsort(axis=1)[:, :tries].ravel()
    for some in np.array_split(np.arange(len(targets)), math.ceil(len(targets) / batch)):
        yield from _lowering(graph, predicate, targets[some], samples[:, best_samples[some]])


def _lowering(graph: Graph, predicate: Predicate, targets: Indices, starts: Floats) -> Iterator[Floats]:
    """Start k descends on element `targets[k]`. Every value counts as attained, so no step may leave the set."""
    weights = np.equal.outer(np.arange(graph.sizes[graph.last]), targets).astype(float)
    descent = descend(graph, starts, heuristics.FIRST_STEPS, lambda *_: weights, FrankWolfeSteps(predicate))
    for _, values in filter(None, descent):
        yield values
