"""A zonotope that is carried forwards through a transformer, and takes each Softmax and normalisation as a whole.

Behind attention, each relaxation's gap widens the arguments of the next, so small losses multiply. This pass keeps
them small, and a search can run it again from the first node that it has split. It is sound, rounding included.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from relucid.bounding.blame import Blame
from relucid.bounding.dense_zonotope import DenseZonotope
from relucid.bounding.ellipsoids import largest_products
from relucid.bounding.normalised_rows import DecomposedRows
from relucid.bounding.parallel_planes import planes_of_maximum
from relucid.bounding.softmax_rows import BoundedSoftmax
from relucid.core.arrays import Floats, Indices
from relucid.core.rounding import Reals, gamma
from relucid.graph.graph import INPUT, Graph, Node
from relucid.graph.input_codes import codes_before, last_box
from relucid.graph.intervals import Intervals
from relucid.graph.row_operators import RowOperators
from relucid.ops import Activation, Affine, Coupled, Maximum
from relucid.ops.affine import Term
from relucid.ops.coupled import centre_and_radius
from relucid.ops.operator import Interval, magnitude
from relucid.ops.product import Product

_NEGLIGIBLE = 2.0**-10  # of an element's radius: a smaller remainder gets no generator of its own
_MERE_ROUNDING = 2.0**-30  # the same, of the largest value in its node
_OPEN_SHARE = 0.01  # a share of a Softmax whose gap is smaller is not worth splitting
_MOST_SUSPECTS = 32  # in one node


def _axes_of_balls(rows: RowOperators) -> int:
    return max((each.elements.shape[1] for each in rows.normalisations.values()), default=1)


def estimated_cells(graph: Graph, rows: RowOperators, box: Interval) -> list[int]:
    """For each node, about how many numbers its generators take while they are worked out."""
    generators, cells, first = int(np.count_nonzero(box[0] < box[1])), [], last_box(graph.nodes)
    for node in graph.nodes:
        if node.id > first and not node.op.as_affine:
            generators += node.size
        if own := rows.normalisations.get(node.id):  # a short row's ball is padded to the longest
            generators += len(own.elements) * _axes_of_balls(rows) - node.size
        cells.append(generators * max(node.size, node.op.column_cost))
        if (product := node.op.as_product) and product.terms > 1:  # each row's form times each column's
            cells[-1] = max(cells[-1], product.count * product.terms)
    return cells


class TransformerPass:
    """`advance` takes the nodes in turn. The graph's products must be whole, and not spelt."""

    def __init__(self, graph: Graph, rows: RowOperators, box: Interval) -> None:
        self._rows, self._inner, self._nodes = rows, rows.inner, {node.id: node for node in graph.nodes}
        self._axes = _axes_of_balls(rows)
        self.intervals, self.blame = Intervals(graph, {INPUT: box[0]}, {INPUT: box[1]}), Blame.none()
        self._decomposed: dict[int, DecomposedRows] = {}  # under the node that ends each normalisation
        self._done = 0  # nodes
        self._last_box = last_box(graph.nodes)
        self._zonotopes = {INPUT: self._as_box(INPUT)}
        self._last_uses = rows.last_uses(graph)
        self.is_empty = False  # some interval is crossed, so no input meets what is known
        self.lost_behind: DenseZonotope | None = None  # if a node has no finite bounds, the largest that it may read

    def copy(self) -> TransformerPass:
        """One that can go on by itself. It shares the arrays, which nothing changes in place."""
        other, own = copy.copy(self), self.intervals
        other.intervals = Intervals(own.graph, dict(own.low), dict(own.high), dict(own.noise))
        other._zonotopes, other._decomposed = dict(self._zonotopes), dict(self._decomposed)
        return other

    @property
    def margins(self) -> DenseZonotope:
        return self._zonotopes[self.intervals.graph.last]

    def advance(self, known: Intervals, before: float = np.inf) -> Iterator[None]:
        """Go on to the last node, or up to the one with the id `before`, within the intervals that are `known`."""
        for node in self.intervals.graph.nodes[self._done :]:
            if node.id >= before or self.is_empty or self.lost_behind:
                return
            self._add(node, known)
            self._done += 1
            yield

    def _add(self, node: Node, known: Intervals) -> None:
        if not node.op.as_affine:
            self._tighten_sources(node)
        self.intervals.extend(node)
        if node.id in known.low:
            self._narrow(node.id, known.of(node.id))
        for end, rows in self._rows.normalisations.items():
            if rows.variance.id == node.id:
                self._decomposed[end] = DecomposedRows(rows, self._zonotopes[rows.source])
                self._narrow(node.id, self._decomposed[end].variances(self.intervals))
        if not self._goes_on(node):
            return
        if node.id in self._inner or node.id <= self._last_box:
            zonotope = self._as_box(node.id)
        elif node.id in self._rows.softmaxes:
            zonotope = self._softmax(node)
        elif node.id in self._rows.normalisations:
            zonotope = self._normalisation(node)
        else:
            zonotope = node.by_kind(self)
        if not np.isfinite(zonotope.magnitude).all():
            self._give_up()
            return
        self._zonotopes[node.id] = zonotope
        if node.id == self.intervals.graph.last:
            self._narrow(node.id, zonotope.ends)
        for number in [each for each in self._zonotopes if self._last_uses.get(each, np.inf) <= node.id]:
            del self._zonotopes[number]

    def _as_box(self, node: int) -> DenseZonotope:
        """A node's intervals. Generators begin at the `last_box`, since intervals lose nothing until there."""
        box = DenseZonotope.of_box(*centre_and_radius(self.intervals.of(node)), self._axes)
        return self._with_gaps(box, np.zeros((len(box.centre), 0))) if node == self._last_box else box

    def _tighten_sources(self, node: Node) -> None:
        """Summing a zonotope's generators takes time, so only a relaxation asks for that."""
        for source in node.sources:
            self._narrow(source, self._zonotopes[source].ends)

    def _narrow(self, node: int, ends: Interval) -> None:
        low, high = self.intervals.of(node)
        self.intervals.low[node], self.intervals.high[node] = np.fmax(low, ends[0]), np.fmin(high, ends[1])

    def _goes_on(self, node: Node) -> bool:
        low, high = self.intervals.of(node.id)
        noise = self.intervals.noise.get(node.id, 0.0)
        if not np.isfinite(high - low + noise).all():
            self._give_up()
        elif (low > high).any():
            self.is_empty = True
        return not (self.is_empty or self.lost_behind)

    def _give_up(self) -> None:
        self.lost_behind = max(self._zonotopes.values(), key=lambda each: each.generators.size)

    def _sources(self, node: Node) -> list[DenseZonotope]:
        return [self._zonotopes[source] for source in node.sources]

    def _with_gaps(self, zonotope: DenseZonotope, blame: Floats) -> DenseZonotope:
        """Its larger remainders as generators. `blame` is [element, suspect]."""
        least = np.maximum(_NEGLIGIBLE * zonotope.radius, _MERE_ROUNDING * np.abs(zonotope.centre).max())
        elements, first = np.flatnonzero(zonotope.remainder > least), len(self.blame.generators)
        self.blame = self.blame.with_generators(blame[elements])
        return zonotope.with_remainders_as_generators(first, elements) if len(elements) else zonotope

    def _between(self, node: Node, planes: Affine, blame: Floats | None = None) -> DenseZonotope:
        """For a nonlinear node. Unless `blame` says otherwise, a gap has that of the element's other generators."""
        noise = planes.noise(list(map(magnitude, self.intervals.of_sources(node))), gamma(planes.fan_in))
        image = DenseZonotope.image(planes, self._sources(node), noise)
        return self._with_gaps(image, self.blame.shares(image) if blame is None else blame)

    def _without_blame(self, node: Node) -> Floats:
        return np.zeros((node.size, len(self.blame.suspects)))

    def affine(self, node: Node, op: Affine) -> DenseZonotope:
        sources, noise = self._sources(node), self.intervals.noise[node.id]
        if op.copies_in_place:  # as a runtime's error on a curve does
            return replace(sources[0], remainder=(sources[0].remainder + noise) * (1 + gamma(0)))
        return DenseZonotope.image(op, sources, noise)

    def activation(self, node: Node, op: Activation) -> DenseZonotope:
        if codes := codes_before(node, self._nodes):
            slopes, offsets = self._line_through_codes(node, op, codes)
        else:
            low, high = self.intervals.of(node.sources[0])
            slopes = curve.chord(low, high) if (curve := op.as_curve) else op.parallel_slope(low, high)
            offsets = op.offset_range(slopes, low, high)
        middle, gap = centre_and_radius(offsets)
        blame = self.blame.shares(self._sources(node)[0])
        if not op.is_continuous:  # a step is as high on any interval
            blame *= np.maximum(1 - 0.5 / (gap[:, None] + gamma(0)), 0)
        return self._between(node, Affine((Term.diagonal(Reals.of(slopes)),), Reals.within(middle, gap)), blame)

    def _line_through_codes(self, node: Node, op: Activation, codes: Node) -> tuple[Floats, Interval]:
        """An argument that is a scaled code takes only a few values. Quantizing them again often loses nothing."""
        scaling, (low, high) = self._nodes[node.sources[0]], self.intervals.of(codes.id)
        assert scaling.op.as_affine
        first, last = np.ceil(low)[:, None], np.floor(high)[:, None]
        each = np.minimum(first + np.arange(max((last - first).max(), 0) + 1), last)
        low, high = (end.T for end in scaling.op.as_affine.interval([(each, each)], self.intervals.noise[scaling.id]))
        least, most = op.interval(low, high)
        run = (low + high)[-1] - (low + high)[0]
        slopes = np.clip(np.nan_to_num(((least + most)[-1] - (least + most)[0]) / run), *op.slope_range)
        below, above = op.offset_range(np.broadcast_to(slopes, low.shape), low, high)
        self._narrow(node.id, (least.min(axis=0), most.max(axis=0)))
        return slopes, (below.min(axis=0), above.max(axis=0))

    def maximum(self, node: Node, op: Maximum) -> DenseZonotope:
        low, high = self.intervals.of(node.sources[0])
        return self._between(node, planes_of_maximum(op, low, high, op.phases(low, high)))

    def coupled(self, node: Node, op: Coupled) -> DenseZonotope:
        if product := op.as_product:
            return self._between(node, self._planes_of_product(node, product))
        planes = op.linearised(self.intervals.of_sources(node))
        return self._between(node, planes, None if op.is_continuous else self._without_blame(node))

    def _planes_of_product(self, node: Node, op: Product) -> Affine:
        (left, right), ends = self._sources(node), self.intervals.of_sources(node)
        centres = left.centre, right.centre
        radii = [np.maximum(high - own, own - low) for own, (low, high) in zip(centres, ends, strict=True)]
        remainder = op.evaluate(*radii) * (1 + gamma(op.terms))
        if op.terms > 1:
            stacks, groups = len(op.left.index), (op.left.index, op.right.index.swapaxes(1, 2))
            rows, columns = (
                np.split(each.forms(own.reshape(-1, op.terms)), stacks)
                for each, own in zip((left, right), groups, strict=True)
            )
            remainder = np.fmin(remainder, np.ravel(list(map(largest_products, rows, columns))))
        return op.planes_around(centres, remainder, ends)

    def _suspecting(self, node: int, elements: Indices, weights: Floats, blame: Floats) -> Floats:
        """Add the weightiest of these elements, one for each row. Their rows' `blame`, [row, suspect], gains a 1."""
        chosen = np.argsort(-weights, kind="stable")[: min(np.count_nonzero(weights), _MOST_SUSPECTS)]
        self.blame = self.blame.with_suspects(node, elements[chosen])
        return np.hstack([blame, np.arange(len(blame))[:, None] == chosen])

    def _softmax(self, node: Node) -> DenseZonotope:
        rows = self._rows.softmaxes[node.id]
        scores, (count, classes) = self._zonotopes[rows.source], rows.scores.index.shape
        softmax = BoundedSoftmax(rows, scores, self.intervals.of(node.id))
        self._narrow(node.id, softmax.ends)
        gaps = softmax.terms.remainder.reshape(count, classes)
        widest, weights = classes * np.arange(count) + gaps.argmax(axis=1), gaps.max(axis=1)
        blame = self.blame.shares(scores)[rows.scores.index].mean(axis=1)
        blame = self._suspecting(node.id, widest, np.where(weights > _OPEN_SHARE, weights, 0), blame)
        return softmax.shares(self._with_gaps(softmax.terms, blame.repeat(classes, axis=0)))

    def _normalisation(self, node: Node) -> DenseZonotope:
        rows = self._rows.normalisations[node.id]
        decomposed = self._decomposed.pop(node.id)
        linear, generators, balls = decomposed.normalised(self.intervals, self.intervals.noise[node.id])
        inherited = 2 * self.blame.shares(self._zonotopes[rows.source])[rows.elements].mean(axis=1)  # of second order
        low, high = self.intervals.of(rows.scale)
        blame = self._suspecting(rows.scale, np.arange(len(low)), (high - low) / high, inherited)
        zonotope = linear.with_generators(len(self.blame.generators), generators)
        zonotope = zonotope.with_balls(len(self.blame.balls), balls)
        # Splitting a scale shrinks its ball, but not the generator along its row.
        along_rows = np.pad(inherited, ((0, 0), (0, blame.shape[1] - inherited.shape[1])))
        self.blame = self.blame.with_generators(along_rows).with_balls(blame)
        return self._with_gaps(zonotope, self._without_blame(node))
