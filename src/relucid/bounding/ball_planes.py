"""Upper planes for the first ReLUs and pools that know that the inputs share one L1 or L2 budget.

A plane from intervals costs its gap even where no input under the unit moves, so every unit seems to get the whole
radius. These planes are exact at the ball's centre, and rise with each input's *moves*: how far it goes up, and how
far down. The moves lie in a ball of the same radius, so the units must share it.

A convex unit is the largest of some linear *pieces*. Let the first be highest at the centre. Another that is g lower
there, and gains e <= T on it, exceeds it by at most `(1 - g / T) max(e, 0)`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from relucid.bounding.backsub import Bounds, both_signs
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.rounding import TINY, lower_or_unknown
from relucid.graph.graph import INPUT, Node
from relucid.ops.operator import BackwardStep, open_units
from relucid.spec.ball import Ball
from relucid.spec.convex import ConvexSet

_MOST_CELLS = 2**22  # of a node's pieces, on the inputs or on its source


class _UpperPlanes(NamedTuple):
    """Each of a node's `units` is at most its height plus its slopes times the moves."""

    units: Indices
    slopes: Floats  # [move, unit]
    heights: Floats
    noise: Floats  # it covers the rounding of the planes, and of a pass through them


@dataclass(eq=False)
class _WithoutUpperPlanes:
    """A node's step, less the negative coefficients of some units."""

    step: BackwardStep
    is_left_out: Mask  # [element, 1]

    def pull(self, coefficients: Floats) -> tuple[list[Floats], Floats]:
        return self.step.pull(np.where(self.is_left_out, np.maximum(coefficients, 0), coefficients))


class BallPlanes:
    """It follows some `bounds` through their graph. It is sound, rounding included."""

    def __init__(self, bounds: Bounds, ball: Ball, budget: Budget) -> None:
        self._bounds, self._ball, self._budget = bounds, ball, budget
        self._planes: dict[int, _UpperPlanes] = {}
        self._is_linear = {INPUT}  # the nodes that are linear in the inputs
        (low, high), growth = bounds.of(INPUT), 1 + bounds.graph.gamma
        room = np.maximum(np.append(high - ball.centre, ball.centre - low), 0) * growth
        self._moves = ConvexSet(np.zeros(len(room)), room, ball=replace(ball, centre=np.zeros(len(room))))
        self._sizes = np.abs(ball.centre) + room.reshape(2, -1).sum(axis=0)

    def add(self, node: Node) -> None:
        """Take in the node that the bounds have just reached."""
        if not self._is_linear.issuperset(node.sources):
            return
        if node.op.as_affine:
            self._is_linear.add(node.id)
        elif (pieces := self._pieces_of(node)) is not None:
            self._planes[node.id] = self._upper_planes(node, *pieces)

    def _pieces_of(self, node: Node) -> tuple[Indices, Indices, Floats, Floats] | None:
        """The open units; and as [unit, piece], the element of the source that each reads, its slope and intercept."""
        maximum, pieces, (source, *_) = node.op.as_maximum, node.op.as_pieces, node.sources
        if not (maximum or (pieces and pieces.is_convex_in_pieces)):
            return None
        phases = self._bounds.phases[node.id]
        units, longest = open_units(phases), max(self._bounds.graph.sizes[source], len(self._moves))
        if not 0 < len(units) * phases.shape[1] * longest <= _MOST_CELLS:
            return None
        if pieces:
            elements, slopes, intercepts = np.broadcast_arrays(units[:, None], pieces.slopes, pieces.intercepts)
            return units, elements, slopes, intercepts
        assert maximum
        elements = maximum.groups[units]
        return units, elements, np.ones(elements.shape), np.zeros(elements.shape)

    def _upper_planes(
        self, node: Node, units: Indices, elements: Indices, factors: Floats, intercepts: Floats
    ) -> _UpperPlanes:
        bounds, (source,), rows = self._bounds, node.sources, np.arange(len(units))
        negated = np.zeros((bounds.graph.sizes[source], elements.size))
        negated[elements.ravel(), np.arange(elements.size)] = -factors.ravel()
        slopes, constants = (-each for each in bounds.linear_bound(source, negated))
        slopes, constants = slopes.reshape(-1, *elements.shape), constants.reshape(elements.shape)
        heights = np.tensordot(self._ball.centre, slopes, 1) + constants + intercepts
        sizes = self._sizes @ np.abs(slopes).max(axis=2) + (np.abs(constants) + np.abs(intercepts)).max(axis=1)
        first, slopes = heights.argmax(axis=1), np.concatenate([slopes, -slopes])  # now [move, unit, piece]
        gains, gaps = slopes - slopes[:, rows, first, None], heights[rows, first, None] - heights
        most = -self._moves.quick_least(-gains.reshape(len(gains), -1).T).reshape(gaps.shape)
        shares = np.maximum(1 - gaps / np.maximum(most, TINY), 0)
        rises = slopes[:, rows, first] + (shares * gains).max(axis=2)
        return _UpperPlanes(units, rises, heights[rows, first], 16 * bounds.graph.gamma * sizes + TINY)

    def tighten(self, node: int, elements: Indices) -> None:
        """Narrow the intervals of some elements of a node, in place."""
        if not self._planes or node in self._is_linear:
            return
        steps = dict(self._bounds.steps)
        for number, planes in self._planes.items():
            is_left_out = np.isin(np.arange(self._bounds.graph.sizes[number]), planes.units)
            steps[number] = _WithoutUpperPlanes(steps[number], is_left_out[:, None])
        bounds = replace(self._bounds, steps=steps)
        for some in bounds.chunks(node, elements):
            self._budget.check()
            lower, negated_upper = self._least(bounds, node, both_signs(bounds.graph.sizes[node], some)).reshape(2, -1)
            bounds.narrow(node, some, (lower, -negated_upper))

    def _least(self, bounds: Bounds, node: int, coefficients: Floats) -> Floats:
        """A lower bound on each column of coefficients times the node."""
        total = np.full(coefficients.shape[1], -bounds.underflow - TINY * self._sizes.sum())
        on_moves = np.zeros((len(self._moves), coefficients.shape[1]))
        for number, arrived, constant in bounds.substituting(node, coefficients):
            total += constant
            if planes := self._planes.get(number):
                negative = np.minimum(arrived[planes.units], 0)
                total += (planes.heights + planes.noise) @ negative
                on_moves += planes.slopes @ negative
            elif number == INPUT:
                total += self._ball.centre @ arrived - 4 * bounds.graph.gamma * self._sizes @ np.abs(arrived)
                on_moves += np.concatenate([arrived, -arrived])
        return lower_or_unknown(total + self._moves.quick_least(on_moves.T, 4 * bounds.graph.gamma))
