"""Plain intervals, in which each node pays for the rounding of its own sums alone, and an end may be infinite.

Each infinite end is first moved in to a finite one, for which the node's own rule gives an interval. Then those ends
of the result are made infinite to which the rest of the way leads.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from relucid.checker.activations import PiecesRule
from relucid.checker.curves import CurveRule
from relucid.checker.matrices import entries
from relucid.checker.node_rule import Ends, NodeRule, Rejected, require
from relucid.checker.sums import AffineRule
from relucid.core.arrays import Floats, Mask
from relucid.core.rounding import EPSILON
from relucid.graph.graph import INPUT
from relucid.graph.integer_nodes import keeps_integers

_LARGEST_EXACT_SUM = 2.0**11  # every float type holds the whole numbers up to here


def endless_intervals(rules: Iterable[NodeRule], inputs: Ends) -> dict[int, Ends]:
    """The ends of each node in turn, as [element]. Raises Rejected unless every node has a value at all inputs."""
    ends = {INPUT: inputs}
    for rule in rules:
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
    gamma = 4 * (rule.longest_sum + rule.argument_count // rule.node.size + len(sources) + 16) * EPSILON
    (low,), (high,) = rule.ends_for([(low[None], high[None]) for low, high in sources], gamma)
    require(np.isfinite([low, high]).all(), "some node may have no value")
    if isinstance(rule, AffineRule) and keeps_integers(rule.op):
        is_exact, sums = _whole_sums(rule, sources)
        return np.where(is_exact, sums, low), np.where(is_exact, sums, high)
    return low, high


def _whole_sums(rule: AffineRule, sources: list[Ends]) -> tuple[Mask, Floats]:
    """With whole weights, a small sum of known whole numbers does not round. So two classes can compare as equal."""
    sums, sizes = rule.op.bias.value, np.abs(rule.op.bias.value)
    for block, (low, high) in zip(rule.blocks, sources, strict=True):
        known = np.where((low == high) & (low == np.rint(low)), low, 2 * _LARGEST_EXACT_SUM)[None]
        sums, sizes = sums + (known @ block.weights.T)[0], sizes + (np.abs(known) @ block.sizes.T)[0]
    return sizes <= _LARGEST_EXACT_SUM, sums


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
