"""A graph at one point over the reals, in more bits than a float64 has, with a bound on the error.

Intervals lose a digit at about every layer, so on a deep network those of float64 say nothing even at a point. Here
each value is a long fixed-point number and a radius. The radius grows just as fast, but begins as small as is asked.
A curve, a Softmax or an irrational weight has only float64's precision, and so has all that follows it.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Floats, Mask
from relucid.core.errors import Undecided
from relucid.core.rounding import TINY, Reals, gamma
from relucid.graph.graph import INPUT, Graph, Node
from relucid.graph.products import with_whole_products
from relucid.ops import Activation, Affine, Coupled, Maximum
from relucid.ops.affine import Term
from relucid.ops.coupled import centre_and_radius
from relucid.ops.operator import Interval, magnitude
from relucid.ops.product import Product
from relucid.search.judging.digits import Digits, FixedPoint, largest_among

_LARGEST = 2.0**400  # so that no product of two numbers overflows


class _Value(NamedTuple):
    """Each true number is within `radius` of the one that the digits spell."""

    digits: Digits
    radius: Floats


@np.errstate(all="ignore")
def enclosure_at(graph: Graph, point: Reals, precision: int) -> Interval:
    """The last node's interval at a point, from so many bits after the binary point, which may be up to 400.

    It raises Undecided if some value is undefined, or far too large.
    """
    graph = with_whole_products(graph)
    sums = [_longest_sum(term) for _, op in graph.affine() for term in op.terms]
    sums += (product.terms for node in graph.nodes if (product := node.op.as_product))
    walk = _PreciseWalk(FixedPoint.of(precision, max(sums, default=1)), point)
    for node in graph.nodes:
        walk.values[node.id] = node.by_kind(walk)
        for source in graph.last_read_by(node):
            del walk.values[source]
    return walk.interval(walk.values[graph.last])


def _longest_sum(term: Term) -> int:
    """Weights that were rounded to zero count too."""
    return term.map.with_weights(np.broadcast_to(1.0, term.map.weights.shape)).fan_in


def _reads_any(term: Term, elements: Mask) -> Mask:
    """For each output, whether it depends on some of these elements. The weights must be exact."""
    links = term.map.with_weights((term.weights.value != 0).astype(float))
    return links.apply(elements[:, None].astype(float))[:, 0] > 0


class _PreciseWalk:
    """The rule for each kind of operator."""

    def __init__(self, numbers: FixedPoint, point: Reals) -> None:
        self._numbers = numbers
        digits, radius = self._constant(point)
        self.values = {INPUT: _Value(numbers.total(digits.items()), radius)}

    def _constant(self, reals: Reals) -> _Value:
        _check_size(np.abs(reals.value) + reals.radius)
        if (exact := reals.exact_if_quick) is not None:
            return _Value(*self._numbers.of_fractions(exact))
        digits, rest = self._numbers.of_floats(reals.value)
        return _Value(digits, rest if reals.error is None else (rest + reals.error) * (1 + gamma(0)))

    def interval(self, value: _Value) -> Interval:
        nearest, error = self._numbers.as_floats(value.digits, len(value.radius))
        radius = (value.radius + error) * (1 + gamma(0))
        _check_size(np.abs(nearest) + radius)
        low, high = np.nextafter(nearest - radius, -np.inf), np.nextafter(nearest + radius, np.inf)
        is_zero = (value.radius == 0) & ~np.any([np.zeros(len(low)), *value.digits.values()], axis=0)
        return np.where(is_zero, 0, low), np.where(is_zero, 0, high)  # so that a comparison can be a tie

    def _applied(self, op: Affine, sources: list[_Value]) -> _Value:
        """With V for the weights' digits and c for a source's, `|W x - V c| <= |W| |x - c| + |W - V| |c|`."""
        digits, radius = self._constant(op.bias)
        is_exact = radius == 0
        for term, source in zip(op.terms, sources, strict=True):
            weights = self._constant(term.weights)
            parts, left_out = self._numbers.product(term.map, weights.digits, source.digits)
            digits = self._numbers.total([*digits.items(), *parts])
            for sizes in filter(None, (term.absolute, term.uncertainty)):
                radius = radius + sizes.apply(source.radius[:, None])[:, 0]
            if weights.radius.any():
                reach = magnitude(self.interval(source))[:, None]
                radius = radius + term.map.with_weights(weights.radius).apply(reach)[:, 0]
            radius = (radius + left_out) * (1 + gamma(_longest_sum(term))) + TINY
            if is_exact.any():
                is_exact &= not (left_out or term.uncertainty or weights.radius.any()) and ~_reads_any(
                    term, source.radius != 0
                )
        radius[is_exact] = 0
        _check_size(radius + self._numbers.unit(max(digits, default=0)))
        return _Value(digits, radius)

    def affine(self, node: Node, op: Affine) -> _Value:
        return self._applied(op, [self.values[source] for source in node.sources])

    def activation(self, node: Node, op: Activation) -> _Value:
        """A unit that stays on one linear piece keeps its precision. Any other is known by its interval."""
        source = self.values[node.sources[0]]
        low, high = self.interval(source)
        slopes, (offsets, room) = np.zeros(node.size), centre_and_radius(op.interval(low, high))
        if (pieces := op.as_pieces) and op.is_continuous:
            first, last = pieces.phase_range(low, high)
            is_linear, (own_slopes, intercepts) = first == last, pieces.piece(first, low)
            slopes[is_linear], offsets[is_linear], room[is_linear] = own_slopes[is_linear], intercepts[is_linear], 0
        return self._applied(Affine((Term.diagonal(Reals.of(slopes)),), Reals.within(offsets, room)), [source])

    def maximum(self, node: Node, op: Maximum) -> _Value:
        digits, radius = self.values[node.sources[0]]
        return _Value(largest_among(digits, op.groups), op.evaluate(radius))

    def _multiplied(self, op: Product, x: _Value, y: _Value) -> _Value:
        """With a and b for the factors' digits, `|x y - a b| <= |x - a| |y| + |a| |y - b|`."""
        numbers, parts = self._numbers, []
        radius = op.evaluate(x.radius, magnitude(self.interval(y))) + op.evaluate(magnitude(self.interval(x)), y.radius)
        for (own, left), (other, right) in itertools.product(x.digits.items(), y.digits.items()):
            part = op.evaluate(left.astype(np.float64), right.astype(np.float64))
            if own + other >= numbers.lowest:
                parts.append((own + other, part.astype(np.int64)))
            else:
                radius += np.abs(part) * numbers.unit(own) * numbers.unit(other)
        digits = numbers.total(parts)
        radius = radius * (1 + gamma(op.terms + len(x.digits) * len(y.digits))) + TINY
        _check_size(radius + numbers.unit(max(digits, default=0)))
        return _Value(digits, radius)

    def coupled(self, node: Node, op: Coupled) -> _Value:
        if product := op.as_product:
            return self._multiplied(product, *(self.values[source] for source in node.sources))
        sources = [self.interval(self.values[source]) for source in node.sources]
        noise = op.noise([magnitude(source) for source in sources], gamma(2 * op.longest_sum))
        digits, radius = self._constant(Reals.within(*centre_and_radius(op.enclose(sources, noise))))
        return _Value(self._numbers.total(digits.items()), radius)


def _check_size(sizes: Floats) -> None:
    if not (sizes < _LARGEST).all():
        raise Undecided("a value at this input is undefined, or too large")
