"""Bounds on many boxes at once, with the boxes along the last axis of every array.

A forward pass gives each element an affine form in a box's few free inputs, or else a plain interval. A backward pass
(CROWN) can follow it. Both are sound, rounding included, and not complete. Error terms are shared by the whole batch.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Floats, Indices, Mask, distinct_rows
from relucid.core.budget import Budget
from relucid.core.rounding import TINY, gamma, lower_or_unknown
from relucid.graph.graph import INPUT, Graph, Node
from relucid.graph.varying_part import VaryingPart
from relucid.ops import Activation, Affine
from relucid.ops.activation import Line
from relucid.ops.affine import AffineStep
from relucid.ops.coupled import centre_and_radius
from relucid.ops.operator import Interval
from relucid.ops.product import Product

_LEAST_RADIUS = 2.0**-200  # it covers underflow; a smaller one would underflow itself in products, which is slow


@dataclass(eq=False)
class AffineForms:
    """Each element is within `radius` of `centre + sum(slopes[j] * e[j])`, where the symbols e[j] lie in [-1, 1].

    Every array is [element, box]. A node that depends on no symbol has no slopes.
    """

    centre: Floats
    radius: Floats
    slopes: tuple[Floats, ...] = ()

    @staticmethod
    def of_interval(interval: Interval) -> AffineForms:
        return AffineForms(*centre_and_radius(interval))

    @cached_property
    def width(self) -> Floats:
        """How far an element can be from its centre."""
        return sum(map(np.abs, self.slopes), self.radius)

    def columns(self, boxes: Indices) -> AffineForms:
        """Of forms that have no slopes."""
        return AffineForms(self.centre.take(boxes, axis=1), self.radius.take(boxes, axis=1))


class UnitLines(NamedTuple):
    """Each unit of an activation is `slope * x`, except at the flat positions `bent`, which need a relaxation."""

    slope: Floats
    bent: Indices | slice
    low: Floats  # the ends of the arguments at `bent`
    high: Floats


class BoxBatch:
    """The forms of a graph's nodes, on a batch of boxes.

    Attributes:
        is_lost: [box]: some node has no finite bounds, so that nothing is proved of this box.
    """

    def __init__(self, own_rounding: float, boxes: int) -> None:
        self.forms: dict[int, AffineForms] = {}
        self.is_lost = np.zeros(boxes, bool)
        self._gamma = own_rounding
        self._reach: dict[int, Floats] = {}  # [element]: it bounds the sum of the sizes of a form's parts, in any box
        self._noise: dict[int, Floats] = {}
        self._enclosed: dict[int, Interval] = {}  # by a curve's own rule, which its forms may exceed

    def add(self, node: int, forms: AffineForms) -> None:
        """Take in a node's forms, widened for the rounding of their last sums and of the ends that come from them."""
        sizes = np.abs(forms.centre)
        sizes += forms.width
        reach = sizes.max(axis=1)
        if not np.isfinite(reach).all():
            self.is_lost |= ~np.isfinite(sizes).all(axis=0)
            reach = sizes.max(axis=1, initial=0, where=~self.is_lost)
        padding = (self._gamma * reach + _LEAST_RADIUS)[:, None]
        padded = self.forms[node] = AffineForms(forms.centre, forms.radius + padding, forms.slopes)
        if forms.slopes:
            padded.width = forms.width + padding
        self._reach[node] = reach * (1 + 3 * self._gamma) + 2 * _LEAST_RADIUS

    def interval(self, node: int, boxes: Indices | slice = slice(None)) -> Interval:
        centre, width = self.forms[node].centre[:, boxes], self.forms[node].width[:, boxes]
        if node not in self._enclosed:
            return centre - width, centre + width
        low, high = self._enclosed[node]
        return np.maximum(centre - width, low[:, boxes]), np.minimum(centre + width, high[:, boxes])

    def narrow(self, node: int, ends: Interval) -> None:
        """Confine each box to the inputs at which a node that has been added lies within these ends."""
        low, high = self.interval(node)
        self._enclosed[node] = np.fmax(low, ends[0]), np.fmin(high, ends[1])

    def advance(self, node: Node, budget: Budget) -> AffineForms:
        """The forms of a node whose sources have been added."""
        budget.check()
        op, sources = node.op, [self.forms[source] for source in node.sources]
        noise = op.noise([self._reach[source] for source in node.sources], self._gamma)
        if noise is not None:
            self._noise[node.id] = noise
        if affine := op.as_affine:
            return _through_affine(affine, sources, self._noise[node.id])
        if product := op.as_product:
            return _through_product(product, sources[0], sources[1], self._noise[node.id])
        ends = [self.interval(source) for source in node.sources]
        if not (activation := op.as_activation):
            return AffineForms.of_interval(op.enclose(ends, noise))
        if not activation.is_relu:
            enclosed = _enclosed(activation, *ends[0])
            if not sources[0].slopes:
                return AffineForms.of_interval(enclosed)
            self._enclosed[node.id] = enclosed
        elif not sources[0].slopes:
            low, high = activation.interval(*ends[0])
            return AffineForms((high + low) / 2, (high - low) / 2)
        return self._through_activation(activation, node.sources[0], _lines(activation, *ends[0]))

    def _through_activation(self, op: Activation, source: int, lines: UnitLines) -> AffineForms:
        forms, (slope, bent, low, high) = self.forms[source], lines
        own = slope.ravel()[bent] = op.chord(low, high) if op.as_curve else op.parallel_slope(low, high)
        least, most = op.offset_range(own, low, high)
        centre = np.multiply(slope, forms.centre, order="C")
        radius = np.multiply(np.abs(slope), forms.radius + self._gamma * self._reach[source][:, None], order="C")
        centre.ravel()[bent] += least / 2 + most / 2
        radius.ravel()[bent] += most / 2 - least / 2
        return AffineForms(centre, radius, tuple(slope * each for each in forms.slopes))

    def lower_bounds(self, node: int) -> Floats:
        """[element, box], by the forward pass."""
        return np.where(self.is_lost, -np.inf, lower_or_unknown(self.interval(node)[0]))

    def substituted(self, graph: Graph, elements: Indices, boxes: Indices, budget: Budget) -> Floats:
        """By back-substitution, a lower bound on element `elements[k]` of the last node in box `boxes[k]`."""
        pending = {graph.last: (np.arange(graph.sizes[graph.last])[:, None] == elements).astype(float)}
        total = np.full(len(boxes), -TINY * (1 + sum(reach.sum() for reach in self._reach.values())))
        for node in reversed(graph.nodes):
            budget.check()
            if node.id in pending and (step := self._pulled(node, pending[node.id], boxes)):
                del pending[node.id]
                total += step[1]
                for source, part in zip(node.sources, step[0], strict=True):
                    pending[source] = pending[source] + part if source in pending else part
        for number, coefficients in pending.items():  # the inputs, and the nodes that have only intervals
            total += (coefficients * np.where(coefficients > 0, *self.interval(number, boxes))).sum(axis=0)
            total -= self._gamma * self._reach[number] @ np.abs(coefficients)
        return np.where(self.is_lost[boxes], -np.inf, lower_or_unknown(total))

    def _pulled(self, node: Node, coefficients: Floats, boxes: Indices) -> tuple[list[Floats], Floats] | None:
        """`BackwardStep.pull`, where each column has the relaxation of its own box. None if the node has none."""
        if affine := node.op.as_affine:
            return AffineStep(affine, self._noise[node.id]).pull(coefficients)
        reaches = [self._reach[source] for source in node.sources]
        if product := node.op.as_product:
            x, y = (self.forms[source] for source in node.sources)
            centres, widths = (x.centre[:, boxes], y.centre[:, boxes]), (x.width[:, boxes], y.width[:, boxes])
            room = product.evaluate(*widths) + product.noise(reaches, 4 * self._gamma)[:, None]
            constant = -(coefficients * product.evaluate(*centres) + np.abs(coefficients) * room).sum(axis=0)
            return product.gradient(centres, coefficients, warmth=0.0), constant
        if not (activation := node.op.as_activation):
            return None
        slope, bent, low, high = _lines(activation, *self.interval(node.sources[0], boxes))
        if activation.as_curve:  # on a small piece, the best tangents gain little, and they are slow to find
            below, above = activation.enclosing(activation.chord(low, high), low, high)
        elif activation.is_relu:  # the same lines as `relax` gives, far sooner
            below = Line((high > -low).astype(float), np.zeros(len(low)))
            above = activation.enclosing(activation.chord(low, high), low, high)[1]
        else:
            below, above = activation.relax(low, high)
        line, offset = below.where(coefficients.ravel()[bent] > 0, above), np.zeros(slope.shape)
        slope.ravel()[bent], offset.ravel()[bent] = line
        pulled, shifts = coefficients * slope, coefficients * offset
        rounding = self._gamma * (reaches[0] @ np.abs(pulled) + np.abs(shifts).sum(axis=0))
        return [pulled], shifts.sum(axis=0) - rounding


def _lines(op: Activation, low: Floats, high: Floats) -> UnitLines:
    """The slopes of the units that are plainly linear, and the arguments of the others."""
    if not op.is_relu:
        return UnitLines(np.zeros(low.shape), slice(None), low.ravel(), high.ravel())
    is_active = low >= 0
    bent = np.flatnonzero(~(is_active | (high <= 0)))
    return UnitLines(is_active.astype(float, order="C"), bent, low.ravel()[bent], high.ravel()[bent])


def _enclosed(op: Activation, low: Floats, high: Floats) -> Interval:
    least, most = op.interval(low.ravel(), high.ravel())
    return least.reshape(low.shape), most.reshape(low.shape)


def _through_affine(op: Affine, sources: list[AffineForms], noise: Floats) -> AffineForms:
    varying = [(term.map, forms.slopes) for term, forms in zip(op.terms, sources, strict=True) if forms.slopes]
    by_term = [[linear.apply(each) for each in slopes] for linear, slopes in varying]
    slopes = tuple(sum(others, first) for first, *others in zip(*by_term, strict=True))
    radius = op.spread([forms.radius for forms in sources]) + noise[:, None]
    return AffineForms(op.evaluate(*(forms.centre for forms in sources)), radius, slopes)


def _through_product(op: Product, x: AffineForms, y: AffineForms, noise: Floats) -> AffineForms:
    """With centres a and b, x y is a b + (x - a) b + a (y - b) + (x - a) (y - b)."""
    by_factor = [op.evaluate(each, y.centre) for each in x.slopes], [op.evaluate(x.centre, each) for each in y.slopes]
    slopes = tuple(sum(others, first) for first, *others in zip(*filter(None, by_factor), strict=True))
    radius = op.evaluate(x.radius, np.abs(y.centre)) + op.evaluate(np.abs(x.centre), y.radius)
    radius += op.evaluate(x.width, y.width) + noise[:, None]
    return AffineForms(op.evaluate(x.centre, y.centre), radius, slopes)


def feeds_of(part: VaryingPart, boxes: Interval, size: int, budget: Budget) -> tuple[dict[int, AffineForms], Mask]:
    """The feeds of a varying part on boxes of all the inputs, [input, box], and the boxes for which they are lost.

    The whole graph is bounded on `size` boxes at a time. Boxes that differ only in the varying inputs count as one.
    """
    low, high = (np.where(part.varies[INPUT][:, None], 0, end) for end in boxes)
    firsts, alike = distinct_rows(np.vstack([low, high]).T)
    batches = (firsts[start : start + size] for start in range(0, len(firsts), size))
    feeds, losses = zip(*(_feeds_at_once(part, (low[:, own], high[:, own]), budget) for own in batches), strict=True)
    joined = {}
    for number in feeds[0]:
        centres, radii = zip(*(each[number] for each in feeds), strict=True)
        joined[number] = AffineForms(np.hstack(centres), np.hstack(radii)).columns(alike)
    return joined, np.concatenate(losses)[alike]


def _feeds_at_once(part: VaryingPart, boxes: Interval, budget: Budget) -> tuple[dict[int, tuple[Floats, Floats]], Mask]:
    """Each feed is its centres and its radii."""
    count = boxes[0].shape[1]
    batch, feeds = BoxBatch(part.whole.gamma, count), dict[int, tuple[Floats, Floats]]()

    def take_feeds(node: int, is_of_sums: bool) -> None:
        forms = batch.forms[node]
        for feed in part.feeds:
            if (feed.node, feed.is_of_sums) == (node, is_of_sums):
                feeds[feed.id] = forms.centre[feed.positions], forms.radius[feed.positions]

    def add(node: int, forms: AffineForms, is_affine: bool = False) -> None:
        if is_affine:
            batch.add(node, forms)
            take_feeds(node, is_of_sums=True)
        if not is_affine or part.varies[node].any():
            forms.centre[part.varies[node]] = forms.radius[part.varies[node]] = 0
            batch.add(node, AffineForms(forms.centre, forms.radius))
        take_feeds(node, is_of_sums=False)

    add(INPUT, AffineForms.of_interval(boxes))
    needed = {feed.node for feed in part.feeds}.union(*(node.sources for node in part.shares))
    for number in needed - {INPUT, *(node.id for node in part.shares)}:
        add(number, AffineForms(*np.zeros((2, part.whole.sizes[number], count))))
    for node in part.shares:
        add(node.id, batch.advance(node, budget), bool(node.op.as_affine))
    return feeds, batch.is_lost


def bounded_batch(
    part: VaryingPart,
    boxes: Interval,
    symbols: Indices,
    feeds: dict[int, AffineForms],
    budget: Budget,
    kind: type[BoxBatch] = BoxBatch,
) -> BoxBatch:
    """The forward pass on boxes of the varying inputs. `symbols` is [symbol, box]: the input that each stands for."""
    batch = kind(part.whole.gamma + part.graph.gamma + gamma(2 * len(symbols)), boxes[0].shape[1])
    centre, radius = centre_and_radius(boxes)
    is_symbol = symbols[:, None] == np.arange(len(centre))[:, None]
    slopes = tuple(np.where(is_own, radius, 0) for is_own in is_symbol)
    batch.add(INPUT, AffineForms(centre, np.where(is_symbol.any(axis=0), 0, radius), slopes))
    for number, forms in feeds.items():
        batch.add(number, forms)
    for node in part.graph.nodes:
        batch.add(node.id, batch.advance(node, budget))
    return batch
