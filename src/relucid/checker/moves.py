"""Upper planes for the first ReLUs and pools, which make them share the radius of an L1 or L2 ball.

An input's two *moves* are how far it is above the centre and how far below. One of them is 0, so the moves lie in a
ball of the same radius around 0. A unit is at most the largest of its linear *pieces*. Let the first be highest at the
centre. Another that is g lower there, and gains e <= T on it, exceeds it by at most `(1 - g / T) max(e, 0)`. And
max(e, 0) is at most the sum of e's positive terms, which is linear in the moves.
"""

from __future__ import annotations

from collections import ChainMap
from dataclasses import replace

import numpy as np

from relucid.checker.activations import PiecesRule
from relucid.checker.arithmetic import Enclosure
from relucid.checker.balls import least_in_ball
from relucid.checker.node_rule import Enclosed
from relucid.core.arrays import Floats, Indices
from relucid.core.rounding import TINY
from relucid.graph.graph import INPUT, Node
from relucid.spec.ball import Ball

_MOVES = -1  # in the place of a node
_MOST_CELLS = 2**23  # of a node's open pieces, times the moves or the elements of a node


class InMoves(Enclosure):
    """An enclosure of a single case that follows a plain one, with other upper planes for some units."""

    def __init__(self, plain: Enclosure, ball: Ball) -> None:
        super().__init__(plain.claim, plain.cases, plain.gamma, plain.variants)
        self._plain, self._centre, self._is_linear = plain, ball.centre, {INPUT}
        self.nodes, self.underflow = ChainMap({}, plain.nodes), plain.underflow
        (low,), (high,) = self.ends(INPUT)
        self._room = np.maximum(np.append(high - ball.centre, ball.centre - low), 0) * (1 + self.gamma)
        self._ball = replace(ball, centre=np.zeros(len(self._room)))
        self._sizes = np.abs(ball.centre) + self._room.reshape(2, -1).sum(axis=0)

    @property
    def has_planes(self) -> bool:
        return bool(self.sources)

    def add(self, node: Node) -> None:
        """Take in the node that the plain enclosure has just added."""
        rule, pool = self.claim.rules[node.id], node.op.as_maximum
        if not self._is_linear.issuperset(node.sources):
            return
        if node.op.as_affine:
            self._is_linear.add(node.id)
        elif pool:
            self._add_planes(node, pool.groups, np.ones(pool.groups.shape), np.zeros(pool.groups.shape))
        elif isinstance(rule, PiecesRule) and list(rule.op.slopes) == sorted(rule.op.slopes):
            self._add_planes(
                node, *np.broadcast_arrays(np.arange(node.size)[:, None], rule.op.slopes, rule.op.intercepts)
            )

    def _add_planes(self, node: Node, elements: Indices, factors: Floats, intercepts: Floats) -> None:
        """Each [unit, piece] is a factor times an element of the source, plus an intercept."""
        (source,), sizes = node.sources, self.claim.graph.sizes
        ends = np.array([factors * end[0, elements] + intercepts for end in self.ends(source)])
        units = np.flatnonzero((ends.max(axis=0) >= ends.min(axis=0).max(axis=1, keepdims=True)).sum(axis=1) > 1)
        elements, factors, intercepts = elements[units], factors[units], intercepts[units]
        if not 0 < elements.size * max(len(self._room), *(sizes[each] for each in self._is_linear)) <= _MOST_CELLS:
            return
        negated = np.zeros((elements.size, sizes[source]))
        negated[np.arange(elements.size), elements.ravel()] = -factors.ravel()
        slopes, constants = (-each for each in self._plain.pull({source: negated}, np.zeros(elements.size, np.intp)))
        slopes, constants = slopes.reshape(*elements.shape, -1), constants.reshape(elements.shape)
        heights = slopes @ self._centre + constants + intercepts
        size = np.abs(slopes).max(axis=1) @ self._sizes + (np.abs(constants) + np.abs(intercepts)).max(axis=1)
        first, slopes = (np.arange(len(units)), heights.argmax(axis=1)), np.concatenate([slopes, -slopes], axis=2)
        gains, gaps = slopes - slopes[first][:, None], heights[first][:, None] - heights
        shares = np.maximum(1 - gaps / np.maximum(-self._least_in_moves(-gains), TINY), 0)
        rises = slopes[first] + (shares[..., None] * gains).max(axis=1)
        tops = heights[first] + 16 * self.gamma * size + TINY * (1 + self._sizes.sum())
        self.nodes[node.id], self.sources[node.id] = (
            _UnderMoves(self.nodes[node.id], units, rises, tops),
            (source, _MOVES),
        )

    def _least_in_moves(self, a: Floats) -> Floats:
        return least_in_ball(a, self._ball.centre, self._room, self._ball, self.gamma)

    def least(self, pending: dict[int, Floats], owners: Indices, stated: Floats | None = None) -> Floats:
        a, total = self.pull(pending, owners)
        on_moves = np.hstack([a, -a]) + pending.get(_MOVES, 0)
        return total + a @ self._centre - 4 * self.gamma * (np.abs(a) @ self._sizes) + self._least_in_moves(on_moves)


class _UnderMoves(Enclosed):
    """Each of the `units` is at most its top plus its rises, which are [unit, move], times the moves."""

    def __init__(self, plain: Enclosed, units: Indices, rises: Floats, tops: Floats) -> None:
        self._plain, self._units, self._rises, self._tops, self.ends = plain, units, rises, tops, plain.ends

    def pull(self, a: Floats, rows: Indices, stated: Floats | None) -> tuple[list[Floats], Floats]:
        negative, rest = np.minimum(a[:, self._units], 0), a.copy()
        rest[:, self._units] -= negative
        parts, constant = self._plain.pull(rest, rows, None)
        return [*parts, negative @ self._rises], constant + negative @ self._tops
