"""Intervals alone, for a batch of boxes. They widen tenfold at each layer, so a node pays only for its own rounding."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from relucid.checker.node_rule import Ends, NodeRule
from relucid.checker.sums import AffineRule
from relucid.core.arrays import Floats, Mask
from relucid.core.rounding import EPSILON
from relucid.graph.graph import INPUT, Graph
from relucid.graph.integer_nodes import keeps_integers

_LARGEST_EXACT_SUM = 2.0**11  # every float type holds the whole numbers up to here


def last_intervals(
    graph: Graph, rules: Mapping[int, NodeRule], boxes: Ends, kept: Collection[int]
) -> tuple[dict[int, Ends], Mask]:
    """The ends of the `kept` nodes as [box, element], and for each box whether all nodes had finite ones."""
    ends, is_finite = {INPUT: boxes}, np.isfinite(boxes).all(axis=(0, 2))
    for node in graph.nodes:
        ends[node.id] = low, high = ends_of(rules[node.id], [ends[source] for source in node.sources])
        is_finite &= np.isfinite(high - low).all(axis=1)
        for source in graph.last_read_by(node).difference(kept):
            del ends[source]
    return ends, np.asarray(is_finite)


def ends_of(rule: NodeRule, sources: list[Ends]) -> Ends:
    """One node's ends, from those of its sources.

    A plain sum of n terms has a centre and a radius that together err by less than (n + 4) 2^-53 times the terms'
    sizes, with one more rounding for each source. Any other node gets the allowance that `node_rule` explains.
    """
    terms = rule.longest_sum + len(sources) + 8
    if type(rule) is AffineRule:
        low, high = rule.ends_for(sources, 0.6 * terms * EPSILON)
    else:
        low, high = rule.ends_for(sources, 4 * (terms + rule.argument_count // rule.node.size) * EPSILON)
    if not (isinstance(rule, AffineRule) and _may_be_whole(sources) and keeps_integers(rule.op)):
        return low, high
    is_exact, sums = _whole_sums(rule, sources)
    is_exact &= np.isfinite(high - low)
    return np.where(is_exact, sums, low), np.where(is_exact, sums, high)


def _may_be_whole(sources: list[Ends]) -> bool:
    return all((low == high).any() for low, high in sources)


def _whole_sums(rule: AffineRule, sources: list[Ends]) -> tuple[Mask, Floats]:
    """With whole weights, a small sum of known whole numbers does not round. So two classes can compare as equal."""
    sums, sizes = rule.op.bias.value, np.abs(rule.op.bias.value)
    for block, (low, high) in zip(rule.blocks, sources, strict=True):
        known = np.where((low == high) & (low == np.rint(low)), low, 2 * _LARGEST_EXACT_SUM)
        sums, sizes = sums + known @ block.weights.T, sizes + np.abs(known) @ block.sizes.T
    return sizes <= _LARGEST_EXACT_SUM, sums
