"""Back-substitution (CROWN) for many elements of a large network, in float32 or on a GPU.

It works on each node's *deviation* from a centre. So rounding is relative to how far the values move, and not to their
size; and an element that cannot move needs no coefficient. It is sound, rounding included.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.bounding.columns import ColumnForm, ColumnMap, Columns, Loss
from relucid.bounding.device import Batch
from relucid.bounding.parallel_planes import ParallelPlanes
from relucid.core.arrays import Floats, Indices
from relucid.core.budget import Budget
from relucid.core.rounding import UNDERFLOW_IN_FLOAT32, gamma, lower_or_unknown, round_up
from relucid.graph.graph import INPUT, Node
from relucid.ops import Activation, Affine, Coupled, Maximum
from relucid.ops.maps import Sparse
from relucid.ops.operator import Interval


class DeviationPlanes(NamedTuple):
    """A node's deviation, between two planes in its sources' deviations.

    The `maps` have the planes' slopes, and choose between them by a coefficient's sign. The lower plane's offset is
    minus `below`, and the upper one's is `above`. Both cover the rounding of the maps.
    """

    centre: Floats
    maps: list[ColumnMap]
    below: Floats
    above: Floats


class Deviations:
    """The planes of some `bounds`. Where they are `parallel`, the bounds are a zonotope's, at half of the cost."""

    def __init__(self, bounds: Bounds, form: ColumnForm, parallel: bool) -> None:
        self._bounds, self.form, self.signs = bounds, form, [1.0] if parallel else [1.0, -1.0]
        self._parallel = ParallelPlanes(bounds) if parallel else None
        self._most_readers = int(np.bincount([source for node in bounds.graph.nodes for source in node.sources]).max())
        low, high = bounds.of(INPUT)
        centre = bounds.ball.centre if bounds.ball else np.nan_to_num(low / 2 + high / 2)
        self._centres, self._steps = {INPUT: centre}, dict[int, tuple[list[ColumnMap], Loss]]()
        radius = self._radius(INPUT)
        self._on_box = self._loss(radius, radius) if parallel else self._loss(centre - low, high - centre)
        self._underflow = UNDERFLOW_IN_FLOAT32 * len(low)

    def reaching(self, last: int, budget: Budget) -> Iterator[None]:
        """Take in the nodes up to this one, which the bounds must have reached."""
        for node in self._bounds.graph.nodes:
            if node.id <= last and node.id not in self._steps:
                budget.check()
                self._add(node)
                yield

    def _add(self, node: Node) -> None:
        if self._parallel and not (node.op.as_affine or node.op.as_coupled):
            planes = node.by_kind(self._parallel)
            enclosure = self._between(node, planes, planes.bias.radius)
        else:
            enclosure = node.by_kind(self)
        self._centres[node.id] = enclosure.centre
        self._steps[node.id] = enclosure.maps, self._loss(enclosure.below, enclosure.above)
        reach = sum(np.nansum(self._radius(source)) for source in node.sources)
        self._underflow += UNDERFLOW_IN_FLOAT32 * (node.size + reach)

    def _loss(self, below: Floats, above: Floats) -> Loss:
        """No term of a loss is negative, so nothing cancels in its sum; and none is zero, so an overflow shows."""
        gap = np.maximum(below, 0) + UNDERFLOW_IN_FLOAT32
        return self.form.loss(gap, gap if above is below else np.maximum(above, 0) + UNDERFLOW_IN_FLOAT32)

    def _radius(self, node: int) -> Floats:
        low, high = self._bounds.of(node)
        return np.maximum(high - self._centres[node], self._centres[node] - low)

    def _rounding(self, roundings: int) -> float:
        """The relative error of a coefficient from a map, once those of a node's other readers are added to it."""
        error = (roundings + self._most_readers) * float(np.finfo(self.form.dtype).eps) / 2
        return 1.01 * error / (1 - error) if error < 0.5 else np.inf

    def _between(self, node: Node, op: Affine, noise: Floats) -> DeviationPlanes:
        """For a node that is within `noise` of an affine operator."""
        centres = [self._centres[source][:, None] for source in node.sources]
        radii = [self._radius(source) for source in node.sources]
        maps = [self.form.transpose(term.map, radius != 0) for term, radius in zip(op.terms, radii, strict=True)]
        errors = [
            self._rounding(own.roundings) * radius[:, None] + gamma(op.fan_in) * np.abs(centre)
            for own, radius, centre in zip(maps, radii, centres, strict=True)
        ]
        gap = op.spread(errors)[:, 0] + gamma(op.fan_in) * np.abs(op.bias.value) + noise
        gap += UNDERFLOW_IN_FLOAT32 * max(radius.max() for radius in radii)  # for weights that float32 cannot hold
        return DeviationPlanes(op.evaluate(*centres)[:, 0], maps, gap, gap)

    def affine(self, node: Node, op: Affine | Coupled) -> DeviationPlanes:
        step = self._bounds.plain_step(node.id)
        return self._between(node, step.op, step.noise)

    coupled = affine

    def activation(self, node: Node, op: Activation) -> DeviationPlanes:
        (source,) = node.sources
        x, radius = self._centres[source], self._radius(source)
        lower, upper = op.enclosing_lines(*self._bounds.of(source), self._bounds.phases[node.id])
        centre = np.clip(np.nan_to_num(op.evaluate(x)), *self._bounds.of(node.id))
        scaling, steepest = self.form.scaling(lower.slope, upper.slope), np.maximum(abs(lower.slope), abs(upper.slope))
        error = gamma(0) * (steepest * np.abs(x) + np.abs(lower.offset) + np.abs(upper.offset) + np.abs(centre))
        error += (self._rounding(scaling.roundings) * steepest + UNDERFLOW_IN_FLOAT32) * radius
        return DeviationPlanes(centre, [scaling], centre - lower.at(x) + error, upper.at(x) - centre + error)

    def maximum(self, node: Node, op: Maximum) -> DeviationPlanes:
        """Below a maximum lies its likeliest winner, and above it a plane."""
        (source,), phases = node.sources, self._bounds.phases[node.id]
        (low, high), x, radius = self._bounds.of(source), self._centres[source], self._radius(source)
        favourites, units = op.favourites(low, high, phases), np.arange(node.size)
        slopes, offset = op.upper_plane(low[op.groups], high[op.groups], phases)
        rows, columns = np.nonzero(slopes)
        candidates, slopes = op.groups[rows, columns], slopes[rows, columns]
        choosing = self.form.choosing(
            Sparse(np.ones(node.size), units, favourites, node.size, len(x)),
            Sparse(slopes, rows, candidates, node.size, len(x)),
        )
        centre, own_rounding = op.evaluate(x), gamma(phases.shape[1])
        errors = (self._rounding(choosing.roundings) + UNDERFLOW_IN_FLOAT32) * radius + own_rounding * np.abs(x)
        error = errors[favourites] + np.bincount(rows, errors[candidates], node.size)
        error += own_rounding * (np.abs(centre) + np.abs(offset))
        above = np.bincount(rows, slopes * x[candidates], node.size) + offset - centre
        return DeviationPlanes(centre, [choosing], centre - x[favourites] + error, above + error)

    def ends(self, node: int, elements: Indices) -> Interval:
        """Bounds on some elements of a node. Several threads may ask at once."""
        graph, shape = self._bounds.graph, (len(elements), len(self.signs))
        columns = self.form.of_elements(elements, np.broadcast_to(self.signs, shape), graph.sizes[node])
        losses = self.form.device.get(sum(loss for _, _, loss in self._walk(node, columns)))
        return self._ends_within(node, elements, self._with_rounding(losses[: shape[0] * shape[1]].reshape(shape)))

    def _with_rounding(self, losses: Floats) -> Floats:
        """Sums of losses, made large enough to cover their own rounding."""
        growth = (1 + self._rounding(self.form.longest_short_sum + 8)) * (1 + self._bounds.graph.gamma)
        return losses * growth + self._underflow

    def _ends_within(self, node: int, elements: Indices, reach: Floats) -> Interval:
        """`reach` is [element, sign]: how far each can deviate."""
        centres = self._centres[node][elements]
        reach = reach + gamma(0) * np.abs(centres[:, None])
        return lower_or_unknown(centres - reach[:, 0]), -lower_or_unknown(-centres - reach[:, -1])

    def _walk(self, node: int, columns: Columns) -> Iterator[tuple[int, Columns, Batch]]:
        """Each node on the way to the inputs, with the columns there and their loss.

        The sum of a column's losses is how far that column times the first node's deviation can fall below zero.
        """
        pending = {node: columns}
        for current in reversed(self._bounds.graph.nodes):
            if current.id in pending:
                columns, (maps, loss) = pending.pop(current.id), self._steps[current.id]
                yield current.id, columns, loss(columns)
                for source, own in zip(current.sources, maps, strict=True):
                    pulled = own.apply(columns)
                    pending[source] = pending[source] + pulled if source in pending else pulled
        yield INPUT, pending[INPUT], self._on_inputs(pending[INPUT])

    def _on_inputs(self, columns: Columns) -> Batch:
        loss, ball = self._on_box(columns), self._bounds.ball
        if ball is None:
            return loss
        dual_norms = self.form.largest(columns) if ball.order == 1 else self.form.lengths(columns)
        return self.form.device.xp.minimum(loss, round_up(ball.radius) * (dual_norms + UNDERFLOW_IN_FLOAT32))
