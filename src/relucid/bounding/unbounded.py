"""What a network's own bounds give over the reals, where some inputs have none: behind a Sigmoid or a Clip, say."""

from __future__ import annotations

import numpy as np

from relucid.core.rounding import lower_or_unknown
from relucid.graph.graph import INPUT
from relucid.graph.intervals import Intervals
from relucid.graph.network import Network
from relucid.graph.rewriting import over_the_reals
from relucid.ops import Affine
from relucid.ops.operator import Interval, magnitude


@np.errstate(all="ignore")
def extended_intervals(network: Network, inputs: Interval) -> Intervals:
    """Interval arithmetic in which an end may be infinite, and spoils only the ends that depend on it."""
    graph = over_the_reals(network.graph)
    intervals = Intervals(graph, {INPUT: inputs[0]}, {INPUT: inputs[1]})
    for node in graph.nodes:
        if affine := node.op.as_affine:
            low, high = _through_affine(affine, intervals.of_sources(node), graph.gamma)
        else:
            intervals.extend(node)
            low, high = intervals.of(node.id)
        intervals.low[node.id], intervals.high[node.id] = lower_or_unknown(low), -lower_or_unknown(-high)
    return intervals


def _through_affine(op: Affine, sources: list[Interval], own_rounding: float) -> Interval:
    """An end of a sum is finite if each term is at its extreme at a finite end. Then the other ends do not count."""
    finite, falls, rises = [], np.zeros(op.size, bool), np.zeros(op.size, bool)
    for term, (low, high) in zip(op.terms, sources, strict=True):
        any_end = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high, 0))
        finite.append((any_end, np.where(np.isfinite(high), high, any_end)))
        is_infinite = np.isinf(np.column_stack([low, high])) * 1.0
        along, against = (
            term.map.with_weights((sign * term.weights.value > -term.weights.radius).astype(float)).apply(is_infinite)
            > 0
            for sign in (1, -1)
        )
        falls |= along[:, 0] | against[:, 1]
        rises |= along[:, 1] | against[:, 0]
    low, high = op.interval(finite, op.noise(list(map(magnitude, finite)), own_rounding))
    return np.where(falls, -np.inf, low), np.where(rises, np.inf, high)
