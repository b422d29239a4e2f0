"""Intervals where some inputs have no bounds. An infinite end spoils only the ends that depend on it.

Each infinite end is first moved in to a finite one, for which the node's own rule gives an interval. Then those ends
of the result are made infinite to which the rest of the way leads.
"""

from __future__ import annotations

import numpy as np

from relucid.checker.activations import PiecesRule
from relucid.checker.curves import CurveRule
from relucid.checker.matrices import entries
from relucid.checker.node_rule import Ends, NodeRule, Rejected, require
from relucid.checker.node_rules import rules_for
from relucid.checker.plain_intervals import ends_of
from relucid.checker.sums import AffineRule
from relucid.core.arrays import Floats, Mask
from relucid.graph.graph import INPUT, Graph


def endless_intervals(graph: Graph, inputs: Ends) -> dict[int, Ends]:
    """The ends of each node in turn, as [element]. Raises Rejected unless every node has a value at all inputs."""
    ends = {INPUT: inputs}
    for rule in rules_for(graph).values():
        node = rule.node
        sources = [ends[source] for source in node.sources]
        if all(np.isfinite(each).all() for each in sources):
            ends[node.id] = _finite(rule, sources)
        elif isinstance(rule, AffineRule):
            ends[node.id] = _of_sum(rule, sources)
        elif isinstance(rule, PiecesRule):
            ends[node.id] = _of_pieces(rule, *sources[0])
        elif isinstance(rule, CurveRule):
            ends[node.id] = _of_curve(rule, *sources[0])
        elif pool := node.op.as_maximum:
            ends[node.id] = sources[0][0][pool.groups].max(axis=1), sources[0][1][pool.groups].max(axis=1)
        else:
            raise Rejected(f"the checker cannot follow an unbounded input through {type(node.op).__name__}")
    return ends


def _finite(rule: NodeRule, sources: list[Ends]) -> Ends:
    (low,), (high,) = ends_of(rule, [(low[None], high[None]) for low, high in sources])
    require(np.isfinite([low, high]).all(), "some node may have no value")
    return low, high


def _moved_in(low: Floats, high: Floats, reach: float = 0.0) -> Ends:
    """An infinite end comes to `reach` from zero, or to the other end if that is further out."""
    return np.where(np.isinf(low), np.minimum(high, -reach), low), np.where(
        np.isinf(high), np.maximum(low, reach), high
    )


def _opened(ends: Ends, falls: Mask, rises: Mask) -> Ends:
    return np.where(falls, -np.inf, ends[0]), np.where(rises, np.inf, ends[1])


def _of_sum(rule: AffineRule, sources: list[Ends]) -> Ends:
    require(not rule.op.may_wrap, "an integer may wrap around")
    falls, rises = np.zeros((2, rule.node.size), bool)
    for term, (low, high) in zip(rule.op.terms, sources, strict=True):
        for sign, (down, up) in ((1, (low, high)), (-1, (high, low))):
            may_have_sign = sign * term.weights.value > -term.weights.radius
            rows, columns, marks = entries(term, may_have_sign.astype(float))
            falls[rows[(marks != 0) & np.isinf(down[columns])]] = True
            rises[rows[(marks != 0) & np.isinf(up[columns])]] = True
    return _opened(_finite(rule, [_moved_in(*each) for each in sources]), falls, rises)


def _of_pieces(rule: PiecesRule, low: Floats, high: Floats) -> Ends:
    """Beyond the breakpoints, the first and the last slope go on for ever."""
    ends = _finite(rule, [_moved_in(low, high, 1 + 2 * max(map(abs, rule.op.breakpoints), default=0))])
    to_the_left, to_the_right = np.isinf(low) * -rule.op.slopes[0], np.isinf(high) * rule.op.slopes[-1]
    return _opened(ends, (to_the_left < 0) | (to_the_right < 0), (to_the_left > 0) | (to_the_right > 0))


def _of_curve(rule: CurveRule, low: Floats, high: Floats) -> Ends:
    curve, is_endless = rule.curve, np.isinf(low) | np.isinf(high)
    is_in_domain = curve.is_periodic | (low >= curve.joints[0])
    require(curve.pole is None and is_in_domain.all(), "some node may have no value")
    least, most = _finite(rule, [_moved_in(low, high)])
    return np.where(is_endless, curve.limits[0], least), np.where(is_endless, curve.limits[1], most)
