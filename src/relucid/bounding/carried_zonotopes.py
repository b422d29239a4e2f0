"""Zonotopes for many boxes at once, carried forwards through a long and narrow graph.

Back-substitution takes every unit back to the inputs, so its cost grows with the square of a loop's length. Here the
generators are cut down to a few wherever the graph is narrow, and the cost is in proportion to the length. Those that
go are enclosed in a box along their principal axes, since an upright box would grow each time that a state turns.

It is sound, rounding included: each node's error term widens its zonotope.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.rounding import TINY, gamma, lower_or_unknown
from relucid.graph.graph import INPUT, Node
from relucid.graph.loops import WIDEST_LAYER, ForwardOrder
from relucid.ops import Activation, Affine, Coupled, Maximum
from relucid.ops.coupled import centre_and_radius
from relucid.ops.operator import Interval, magnitude

_KEPT_GENERATORS = 8  # the largest, besides those of the inputs, that a cut leaves as they are
_MOST_GENERATORS = 4096  # between two cuts; the gaps of further units stay in the remainders
_NEGLIGIBLE = 2.0**-10  # of an element's generators: a remainder that is smaller gets no generator of its own


class ZonotopeBatch(NamedTuple):
    """In each box, an element is its `centre`, plus each generator times a number in [-1, 1], give or take `remainder`.

    `generators` is [element, generator, box], and the rest are [element, box]. All nodes share the generators' numbers.
    The first are those of the free inputs, and a node that has fewer generators lacks the last.
    """

    centre: Floats
    generators: Floats
    remainder: Floats


def _padded(generators: Floats, count: int) -> Floats:
    if generators.shape[1] == count:
        return generators
    padded = np.zeros((len(generators), count, generators.shape[2]))
    padded[:, : generators.shape[1]] = generators
    return padded


def _size(generators: Floats) -> Floats:
    """At least the sum of each element's absolute values in all generators."""
    return np.abs(generators).sum(axis=1) * (1 + gamma(generators.shape[1]))


class CarriedZonotopes:
    """One pass over a batch of boxes, whose ends are [input, box]."""

    def __init__(self, order: ForwardOrder, low: Floats, high: Floats) -> None:
        self._order, (centre, radius) = order, centre_and_radius((low, high))
        self.free_inputs = free = np.flatnonzero((high > low).any(axis=1))
        generators = np.zeros((len(low), len(free), low.shape[1]))
        generators[free, np.arange(len(free))] = radius[free]
        self._count = len(free)  # of the generators so far
        self._active: set[int] = set()  # the nodes that may have other generators than the inputs'
        self.most_cells = 0  # that any node has taken, for each box
        # These three hold only the nodes that are still needed.
        self.zonotopes = {INPUT: ZonotopeBatch(centre, generators, np.full(low.shape, TINY))}
        self.intervals = {INPUT: (low, high)}
        self._reach = {INPUT: np.abs(centre) + radius + TINY}  # the sum of the sizes of each element's terms
        self.is_lost = np.zeros(low.shape[1], bool)  # some node has no finite bounds, so nothing holds in the box
        self.influence = np.zeros((len(free), low.shape[1]))  # how much each free input has widened the relaxations

    def nodes(self) -> Iterator[Node]:
        """Take the nodes in turn. Each is in `zonotopes` and `intervals` when it is yielded."""
        order = self._order
        for node in order.graph.nodes:
            with np.errstate(all="ignore"):
                self._store(node, *node.by_kind(self))
            yield node
            for number in order.graph.last_read_by(node):
                del self.zonotopes[number], self.intervals[number], self._reach[number]
            with np.errstate(all="ignore"):
                for number in order.retired[node.id]:
                    self._retire(number)
                if node.id in order.waists:
                    self._cut_down(sorted(self._active))

    def _retire(self, number: int) -> None:
        """A node that only waits for a collector keeps just the inputs' generators, so that no cut concerns it."""
        self._active.remove(number)
        if number in self.zonotopes:
            (centre, generators, remainder), inputs = self.zonotopes[number], len(self.free_inputs)
            remainder = (remainder + _size(generators[:, inputs:])) * (1 + gamma(0))
            self._replace(number, ZonotopeBatch(centre, generators[:, :inputs].copy(), remainder))

    def _replace(self, number: int, wider: ZonotopeBatch) -> None:
        self.zonotopes[number] = wider
        self._reach[number] = (np.abs(wider.centre) + _size(wider.generators) + wider.remainder) * (1 + gamma(0))

    def _store(self, node: Node, zonotope: ZonotopeBatch, interval: Interval) -> None:
        centre, generators, remainder = zonotope
        size = _size(generators)
        radius = (size + remainder + gamma(0) * np.abs(centre)) * (1 + gamma(0))
        self._reach[node.id] = reach = np.abs(centre) + radius
        self.is_lost |= ~np.isfinite(reach).all(axis=0)
        self.intervals[node.id] = np.fmax(interval[0], centre - radius), np.fmin(interval[1], centre + radius)
        is_new = (remainder > _NEGLIGIBLE * size + 4 * TINY) & ~self.is_lost
        if node.id not in self._order.linear:
            self._active.add(node.id)
        has_room = self._count < _MOST_GENERATORS and node.size <= WIDEST_LAYER
        if has_room and node.id in self._active and node.id != self._order.graph.last and is_new.any():
            slots = self._count - 1 + is_new.cumsum(axis=0)  # each box numbers its own new generators
            self._count = int(slots.max()) + 1
            generators, (elements, boxes) = _padded(generators, self._count), np.nonzero(is_new)
            generators[elements, slots[is_new], boxes] = remainder[is_new]
            remainder = np.where(is_new, 0.0, remainder)
        self.zonotopes[node.id] = ZonotopeBatch(centre, generators, remainder)
        self.most_cells = max(self.most_cells, node.size * (generators.shape[1] + 1))

    def _of_sources(self, node: Node) -> list[Interval]:
        return [self.intervals[source] for source in node.sources]

    def _over_boxes(self, values: Floats) -> Floats:
        """Each element's greatest value in the boxes that are not lost."""
        return values.max(axis=1, where=~self.is_lost, initial=0.0)

    def affine(self, node: Node, op: Affine) -> tuple[ZonotopeBatch, Interval]:
        sources, boxes = [self.zonotopes[source] for source in node.sources], len(self.is_lost)
        rounding = gamma(op.fan_in + len(sources))
        noise = op.noise_of_batch([self._reach[source] for source in node.sources], rounding)
        self.is_lost |= ~np.isfinite(noise).all(axis=0)
        count = max(each.generators.shape[1] for each in sources)
        generators = np.zeros((node.size, 0, boxes))
        if count:
            columns = (_padded(each.generators, count).reshape(len(each.centre), -1) for each in sources)
            generators = op.linear(*columns).reshape(node.size, count, boxes)
        remainder = op.spread([each.remainder for each in sources]) * (1 + rounding) + noise
        zonotope = ZonotopeBatch(op.evaluate(*(each.centre for each in sources)), generators, remainder)
        return zonotope, op.enclose(self._of_sources(node), self._over_boxes(noise))

    def activation(self, node: Node, op: Activation) -> tuple[ZonotopeBatch, Interval]:
        (source,) = node.sources
        centre, generators, remainder = self.zonotopes[source]
        low, high = (np.where(self.is_lost, 0.0, end) for end in self.intervals[source])
        flat = low.ravel(), high.ravel()
        # A sigmoid's own choice keeps within its range, at the cost of a wider gap. Here the intervals do that job.
        slopes = curve.chord(*flat) if (curve := op.as_curve) else op.parallel_slope(*flat)
        middle, gap = centre_and_radius(op.offset_range(slopes, *flat))
        slopes, middle, gap = (each.reshape(low.shape) for each in (slopes, middle, gap))
        self._note_influence(generators, gap, high - low)
        rounding = gamma(0) * (np.abs(slopes) * self._reach[source] + np.abs(middle)) + TINY
        remainder = (np.abs(slopes) * remainder + gap + rounding) * (1 + gamma(0))
        return ZonotopeBatch(slopes * centre + middle, generators * slopes[:, None], remainder), op.interval(low, high)

    def maximum(self, node: Node, op: Maximum) -> tuple[ZonotopeBatch, Interval]:
        """A maximum is the candidate with the highest centre, plus at most what any rival can exceed that by."""
        (source,) = node.sources
        centre, generators, remainder = self.zonotopes[source]
        favourites = np.take_along_axis(op.groups, centre[op.groups].argmax(axis=1), axis=1)  # [unit, box]
        own_centre, own_remainder, own_reach = (
            np.take_along_axis(each, favourites, axis=0) for each in (centre, remainder, self._reach[source])
        )
        own, excess = np.take_along_axis(generators, favourites[:, None], axis=0), np.zeros(own_centre.shape)
        for rivals in op.groups.T:
            apart = generators[rivals] - own
            lead = centre[rivals] - own_centre + _size(apart) + remainder[rivals] + own_remainder
            lead += gamma(0) * (self._reach[source][rivals] + own_reach)
            lead = np.where(rivals[:, None] == favourites, 0.0, np.maximum(lead, 0.0))
            self._note_influence(apart, lead, 2 * _size(apart))
            excess = np.maximum(excess, lead)
        remainder = (own_remainder + excess / 2 + gamma(0) * (own_reach + excess) + TINY) * (1 + gamma(0))
        return ZonotopeBatch(own_centre + excess / 2, own, remainder), op.interval(*self.intervals[source])

    def coupled(self, node: Node, op: Coupled) -> tuple[ZonotopeBatch, Interval]:
        """Small ones are spelt out by now, and a large one keeps only its intervals."""
        sources = self._of_sources(node)
        noise = op.noise([self._over_boxes(magnitude(each)) for each in sources], self._order.graph.gamma)
        centre, radius = centre_and_radius(interval := op.enclose(sources, noise))
        return ZonotopeBatch(centre, np.zeros((node.size, 0, len(self.is_lost))), radius), interval

    def _note_influence(self, generators: Floats, gaps: Floats, widths: Floats) -> None:
        """Share each relaxation's gap, relative to its argument's width, among the inputs that move that argument."""
        on_inputs = np.abs(generators[:, : len(self.free_inputs)])
        shares = np.minimum(gaps / (widths + TINY), 1.0) / (widths + TINY)
        self.influence[: on_inputs.shape[1]] += np.nan_to_num((on_inputs * shares[:, None]).sum(axis=0))

    def _cut_down(self, numbers: list[int]) -> None:
        """Give these nodes, which are all that have any but the inputs' generators, fewer of them."""
        inputs, held = len(self.free_inputs), [self.zonotopes[number] for number in numbers]
        width = sum(len(each.centre) for each in held)
        if not held or self._count - inputs <= 2 * (_KEPT_GENERATORS + width):
            return
        whole = np.concatenate([_padded(each.generators, self._count) for each in held])
        whole[..., self.is_lost] = 0.0
        remainder = np.where(self.is_lost, 0.0, np.concatenate([each.remainder for each in held]))
        others = whole[:, inputs:]
        ranked = np.take_along_axis(others, np.argsort(-np.abs(others).sum(axis=0), axis=0)[None], axis=1)
        going = np.concatenate([ranked[:, _KEPT_GENERATORS:], np.eye(width)[..., None] * remainder[:, None]], axis=1)
        boxed, remainder = _along_principal_axes(going.transpose(2, 0, 1))
        whole = np.concatenate([whole[:, :inputs], ranked[:, :_KEPT_GENERATORS], boxed.transpose(1, 2, 0)], axis=1)
        self._count, starts = whole.shape[1], np.cumsum([len(each.centre) for each in held])[:-1]
        for number, each, own, rest in zip(
            numbers, held, np.split(whole, starts), np.split(remainder.T, starts), strict=True
        ):
            self._replace(number, ZonotopeBatch(each.centre, own, rest))

    def slopes_of(self, node: int) -> Floats:
        """[element, free input, box]: a node's generators for the inputs."""
        return _padded(self.zonotopes[node].generators[:, : len(self.free_inputs)], len(self.free_inputs))

    def ends_of(self, node: int) -> Interval:
        """A node's intervals, which are infinite in the boxes that are lost so far."""
        low, high = (np.where(self.is_lost, np.nan, end) for end in self.intervals[node])
        return lower_or_unknown(low), -lower_or_unknown(-high)

    def outline(self, most_inputs: int) -> tuple[Floats, Floats, Floats]:
        """Take all the nodes, and give the last one's centres, its `slopes_of`, and a radius for all the rest.

        With more free inputs than `most_inputs`, they all count in the radius. A box that is lost has NaN for a centre.
        """
        deque(self.nodes(), maxlen=0)
        last, inputs = self._order.graph.last, len(self.free_inputs) if len(self.free_inputs) <= most_inputs else 0
        centre, generators, remainder = self.zonotopes[last]
        radius = remainder + _size(generators[:, inputs:])
        return np.where(self.is_lost, np.nan, centre), self.slopes_of(last)[:, :inputs], radius


def enclosure_of_last(order: ForwardOrder, low: Floats, high: Floats) -> Interval:
    """The last node's intervals on one box, whose ends are [input]."""
    forms = CarriedZonotopes(order, low[:, None], high[:, None])
    deque(forms.nodes(), maxlen=0)
    least, most = forms.ends_of(order.graph.last)
    return least[:, 0], most[:, 0]


def _along_principal_axes(generators: Floats) -> tuple[Floats, Floats]:
    """As many generators as there are elements, and a remainder, that enclose these: [box, element, generator].

    G is Q (Q' G) plus what is left over, for any matrix Q. So the axes need not be exact, nor even orthogonal.
    """
    scaled = generators / (np.abs(generators).max(axis=(1, 2), keepdims=True) + TINY)
    axes = np.linalg.eigh(scaled @ scaled.swapaxes(1, 2))[1]
    along, rounding = axes.swapaxes(1, 2) @ generators, gamma(sum(generators.shape[1:]))
    boxed = axes * (np.abs(along).sum(axis=2) * (1 + rounding))[:, None]
    left_over = np.abs(generators - axes @ along).sum(axis=2) + rounding * np.abs(boxed).sum(axis=2)
    return boxed, left_over * (1 + rounding) + TINY
