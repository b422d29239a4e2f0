"""The search of one batch of boxes: bounds, halving where the free inputs are few, and an attack on what is left."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from relucid.bounding.box_batch import BoxBatch, bounded_batch, feeds_of
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.rounding import TINY
from relucid.graph.graph import INPUT
from relucid.graph.varying_part import VaryingPart
from relucid.search import heuristics
from relucid.search.attack.gradients import input_gradient
from relucid.search.attack.objective import Objective
from relucid.search.boxes.groups import BoxGroup, batch_size
from relucid.search.context import Query


class _Pieces(NamedTuple):
    """Parts of boxes. `low` and `high` are [varying input, piece]."""

    boxes: Indices  # [piece]: the box in the batch that it is a part of
    low: Floats
    high: Floats

    def take(self, chosen: Indices | Mask | slice) -> _Pieces:
        return _Pieces(self.boxes[chosen], self.low[:, chosen], self.high[:, chosen])

    @staticmethod
    def joined(parts: list[_Pieces]) -> _Pieces:
        return _Pieces(*(np.concatenate(each, axis=-1) for each in zip(*parts, strict=True)))


class BatchSearch:
    """It settles a box when the goal's value is above `level` all over it. It is sound, and not complete.

    `offer` is given the group's number for a box, and an input in it that seems to be a witness.

    Attributes:
        is_open: [box]: the box needs a search of its own. It is final once `bounding` has ended.
        was_crowded: The pieces have outnumbered the spare ones.
        room: [box]: the least bound on the goal's value among the parts that are settled.
    """

    def __init__(
        self,
        group: BoxGroup,
        boxes: Indices,
        is_free: Mask,
        part: VaryingPart,
        query: Query,
        level: float,
        offer: Callable[[int, Floats], None],
        kind: type[BoxBatch] = BoxBatch,
    ) -> None:
        self._group, self._boxes, self._part = group, boxes, part
        self._query, self._level, self._offer, self._kind = query, level, offer, kind
        self._inputs, self._limits = np.flatnonzero(part.varies[INPUT]), group.limits[:, boxes]
        low, high = group.low[:, boxes], group.high[:, boxes]
        size = batch_size(part.whole, heuristics.BOX_BATCH_CELLS)
        self._feeds, self.is_open = feeds_of(part, (low, high), size, query.budget)
        self.room, self.was_crowded = np.full(len(boxes), np.inf), False
        self._whole = _Pieces(np.arange(len(boxes)), low[self._inputs], high[self._inputs])
        count = is_free.sum(axis=0).max()
        count = count if count <= heuristics.MOST_SYMBOLS else 0
        self._symbols = np.argsort(~is_free[self._inputs], axis=0, kind="stable")[:count]  # [symbol, box]
        self._may_halve = (is_free.sum(axis=0) <= heuristics.MOST_INPUTS_TO_HALVE_IN_BATCHES) & (count > 0)
        self._settled = [self._whole.take(slice(0))]  # if a certificate is asked for
        self._size = batch_size(part.graph, heuristics.PIECE_BATCH_CELLS)

    def bounding(self, spare_pieces: int) -> Iterator[None]:
        """Bound all the pieces of one depth, halve the open ones, and go on.

        A box with too many is left open, unless all the boxes together have no more than `spare_pieces`.
        """
        pieces = self._whole
        for _ in range(heuristics.MOST_HALVINGS_IN_BATCHES):
            counts = np.bincount(pieces.boxes, minlength=len(self._boxes))
            if counts.sum() > spare_pieces:
                self.was_crowded = True
                self.is_open |= counts > heuristics.MOST_PIECES_OF_A_BOX
            pieces, halves = pieces.take(~self.is_open[pieces.boxes]), []
            if not len(pieces.boxes):
                return
            for start in range(0, len(pieces.boxes), self._size):
                halves.append(self._open_halves(pieces.take(slice(start, start + self._size))))
                yield None
            pieces = _Pieces.joined(halves)
        self.is_open[pieces.boxes] = True

    def settled_pieces(self) -> Iterator[tuple[Floats, Floats]]:
        """For a certificate: the ends of the pieces, [input, piece], of each box that is not open."""
        pieces = _Pieces.joined(self._settled)
        pieces = pieces.take(np.argsort(pieces.boxes, kind="stable"))
        low, high = (end[:, self._boxes[pieces.boxes]] for end in (self._group.low, self._group.high))
        low[self._inputs], high[self._inputs] = pieces.low, pieces.high
        starts = np.searchsorted(pieces.boxes, np.arange(len(self._boxes) + 1))
        for box in np.flatnonzero(~self.is_open).tolist():
            yield low[:, starts[box] : starts[box + 1]], high[:, starts[box] : starts[box + 1]]

    def _open_halves(self, pieces: _Pieces) -> _Pieces:
        self._query.statistics["boxes in batches"] += len(pieces.boxes)
        feeds = {number: forms.columns(pieces.boxes) for number, forms in self._feeds.items()}
        symbols = self._symbols[:, pieces.boxes]
        batch = bounded_batch(self._part, (pieces.low, pieces.high), symbols, feeds, self._query.budget, self._kind)
        values = self._least_values(batch, pieces.boxes)
        is_settled = values > self._level
        if self._query.journal:
            self._settled.append(pieces.take(is_settled))
        np.minimum.at(self.room, pieces.boxes[is_settled], values[is_settled])
        self.is_open[pieces.boxes[~is_settled & ~self._may_halve[pieces.boxes]]] = True
        chosen = np.flatnonzero(~is_settled & ~self.is_open[pieces.boxes])
        if not len(chosen):
            return pieces.take(chosen)
        slopes = batch.forms[self._part.graph.last].slopes or np.zeros((len(symbols), 1, len(values)))
        effects = np.nan_to_num(np.abs(slopes).sum(axis=1))
        return self._halved(pieces.take(chosen), symbols[:, chosen], effects[:, chosen])

    def _least_values(self, batch: BoxBatch, boxes: Indices) -> Floats:
        """[piece]: a lower bound on the goal's value. Only margins that the forward pass leaves open go backwards."""
        graph, goal, limits = self._part.graph, self._group.goal, self._limits[:, boxes]
        margins = batch.lower_bounds(graph.last) - limits
        is_wanted = ~(margins > self._level) & ~(goal.value(margins) > self._level) & ~batch.is_lost
        # Going backwards takes off little but the radius. Where that would not do, halving comes sooner.
        forms = batch.forms[graph.last]
        hope = np.where(self._may_halve[boxes], forms.radius - forms.width, forms.width)
        is_wanted &= forms.centre + hope - limits > self._level
        if self._query.journal and self._kind is BoxBatch:  # the checker is quick only on its way forwards
            is_wanted &= ~self._may_halve[boxes]
        rows, columns = np.nonzero(is_wanted)
        for start in range(0, len(rows), self._size):
            some = rows[start : start + self._size], columns[start : start + self._size]
            margins[some] = np.maximum(
                margins[some], batch.substituted(graph, *some, self._query.budget) - limits[some]
            )
        return goal.value(margins)

    def _halved(self, pieces: _Pieces, symbols: Indices, effects: Floats) -> _Pieces:
        """`effects` is [symbol, piece]: how far each symbol moves the margins. One with none may still bend them."""
        boxes, low, high = pieces
        middle, each = low / 2 + high / 2, np.arange(len(boxes))
        values = self._tried(boxes, middle, self._values_at(boxes, middle))
        shares = (high / 2 - low / 2) / np.maximum(self._whole.high / 2 - self._whole.low / 2, TINY)[:, boxes]
        shares = np.where((low < middle) & (middle < high), shares, 0)[symbols, each]
        scores = shares * heuristics.WIDTH_WEIGHT_IN_BATCHES / np.maximum(shares.max(axis=0), TINY)
        scores += np.where(shares > 0, effects / np.maximum(effects.max(axis=0), TINY), 0)
        self.is_open[boxes[~(values > self._level) | ~shares.any(axis=0)]] = True  # no halving can settle these
        is_axis = np.arange(len(low))[:, None] == symbols[scores.argmax(axis=0), each]
        lower, upper = (low, np.where(is_axis, middle, high)), (np.where(is_axis, middle, low), high)
        return _Pieces.joined([_Pieces(boxes, *lower), _Pieces(boxes, *upper)])

    def attacking(self) -> Iterator[None]:
        """Projected gradient descent in all the open boxes at once: from their centres, and then from random points."""
        boxes, low, high = self._whole.take(self.is_open)
        if not len(boxes):
            return
        graph, random = self._part.graph, np.random.default_rng(0)
        objective = Objective(self._group.goal, len(self._limits))
        for start in range(heuristics.BOX_ATTACK_STARTS):
            shares = random.random(low.shape) if start else 0.5
            points, best = low * (1 - shares) + high * shares, np.full(len(boxes), np.inf)
            for stride in np.geomspace(*heuristics.BOX_ATTACK_STRIDES, heuristics.BOX_ATTACK_STEPS):
                values = self._values_at(boxes, points)
                best = np.fmin(best, self._tried(boxes, points, values, best > 0))
                weights = objective.weights(
                    values[graph.last] - self._limits[:, boxes], heuristics.GOAL_WARMTH * stride
                )
                gradient = input_gradient(graph, values, weights, warmth=0.0)
                points = np.clip(points - stride * (high - low) * np.sign(gradient), low, high)
                yield None

    def _values_at(self, boxes: Indices, points: Floats) -> dict[int, Floats]:
        values = {INPUT: points} | {number: forms.centre[:, boxes] for number, forms in self._feeds.items()}
        for _ in self._part.graph.evaluating(values):
            self._query.budget.check()
        return values

    def _tried(self, boxes: Indices, points: Floats, values: dict[int, Floats], is_new: Mask | bool = True) -> Floats:
        """The goal's value at each point. The best of those that are new is offered, if it seems to be a witness."""
        goal = self._group.goal.value(values[self._part.graph.last] - self._limits[:, boxes])
        if (is_candidate := (goal <= 0) & is_new).any():
            best = np.where(is_candidate, goal, np.inf).argmin()
            box = self._boxes[boxes[best]]
            point = self._group.low[:, box] / 2 + self._group.high[:, box] / 2
            point[self._inputs] = points[:, best]
            self._offer(box, point)
        return goal
