"""Products of two scalars of a graph, spelt with squares: x y = ((c x + y / c)^2 - (c x - y / c)^2) / 4, for any c.

A runtime multiplies directly. The last node's error term covers that, as its terms add up to at least |x y| in size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import numpy as np

from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.rounding import Reals, gamma
from relucid.graph.graph import Graph, GraphBuilder, Node
from relucid.graph.intervals import propagate
from relucid.graph.network import Elements
from relucid.ops import Affine
from relucid.ops.affine import AffineStep, Term
from relucid.ops.maps import Sparse
from relucid.ops.operator import BackwardStep, Interval, LinearBounds, magnitude
from relucid.ops.power import SQUARE
from relucid.ops.product import Product

_SAMPLES = 16
_WORTH_SPLITTING = 2  # squares may be so many times as loose as the planes, since they can be tuned and split
_MOST_DOUBLINGS, _MOST_DOUBLINGS_OVER_THE_REALS = 20, 40  # of c; in a runtime's type, more would seem to overflow


@dataclass(frozen=True, eq=False)
class _Arguments(Affine):
    """The squares' arguments. For each weight of each term, `sides` is 1 on an x, -1 on a y, and 0 where x is y."""

    sides: tuple[Indices, ...] = field(kw_only=True)
    products: Indices = field(kw_only=True)  # [unit]: the one that it serves; a sum and its difference share their c

    @property
    def product_count(self) -> int:
        return int(self.products.max()) + 1


@dataclass(frozen=True, eq=False)
class _SquaresOfProduct(Affine):
    """The difference of squares that is `product`. Its last two sources are the factors, which only its bounds read.

    The squares are the tighter where the factors are correlated, and they can be split. But alone, they would not even
    show that a product of positive factors is positive.
    """

    product: Product = field(kw_only=True)

    @cached_property
    def spelt_product(self) -> Product:
        return replace(self.product, execution=self.execution)

    def enclose(self, sources: Sequence[Interval], noise: Floats | None) -> Interval:
        assert noise is not None
        low, high = self.interval(sources, noise)
        # The squares' error term can be far larger than the product's own, where the factors are badly balanced.
        product, factors = self.spelt_product, sources[-2:]
        sizes = [magnitude(factor).reshape(len(factor[0]), -1).max(axis=1) for factor in factors]
        least, most = product.enclose(factors, product.noise(sizes, gamma(product.terms)))
        return np.maximum(low, least), np.minimum(high, most)

    def worth_tightening(self, sources: Sequence[Interval]) -> list[Indices]:
        return [*super().worth_tightening(sources[:-2]), *self.product.worth_tightening(sources[-2:])]

    def linear_bounds(
        self, sources: Sequence[Interval], output: Interval, noise: Floats | None, own_rounding: float
    ) -> LinearBounds:
        assert noise is not None
        planes = self.spelt_product.linearised(sources[-2:])
        room = planes.noise([magnitude(factor) for factor in sources[-2:]], own_rounding)
        gaps = self.spread([_gap_of_square(*source)[:, None] for source in sources])[:, 0]
        takes_planes = 2 * room < gaps
        on_planes = AffineStep(planes, np.where(takes_planes, room, 0))
        step = _TighterOfTwo(self, noise, on_planes, takes_planes, 2 * _WORTH_SPLITTING * room < gaps)
        return LinearBounds(step, noise)


def _gap_of_square(low: Floats, high: Floats) -> Floats:
    """About the greatest distance between a square's chord and its tangent, given the range of its values."""
    width = np.where(low > 0, np.sqrt(np.abs(high)) - np.sqrt(np.abs(low)), 2 * np.sqrt(np.abs(high)))
    return width * width / 4


def _on_rows(term: Term, is_kept: Mask) -> Term:
    """A term whose weights are exact, with zeros in the other rows."""
    rows, columns, values = term.map.entries()
    kept = is_kept[rows]
    return Term(Sparse(values[kept], rows[kept], columns[kept], *term.map.shape), Reals.of(values[kept]))


@dataclass(eq=False)
class _TighterOfTwo(AffineStep):
    """Back-substitution takes each element through the squares, or through the product's own planes."""

    planes: AffineStep
    takes_planes: Mask
    has_loose_squares: Mask  # so much looser than the planes that splitting them would not catch up

    @cached_property
    def plain(self) -> AffineStep:
        is_loose, planes = self.has_loose_squares, self.planes.op
        if not is_loose.any():
            return AffineStep(self.op, self.noise)
        terms = (
            *(_on_rows(term, ~is_loose) for term in self.op.terms[:-2]),
            *(_on_rows(term, is_loose) for term in planes.terms),
        )
        bias = Reals.of(np.where(is_loose, planes.bias.value, self.op.bias.value))
        return AffineStep(Affine(terms, bias), np.where(is_loose, self.planes.noise, self.noise))

    def pull(self, coefficients: Floats) -> tuple[list[Floats], Floats]:
        if not self.takes_planes.any():
            return super().pull(coefficients)
        parts, constant = super().pull(np.where(self.takes_planes[:, None], 0, coefficients))
        on_factors, more = self.planes.pull(np.where(self.takes_planes[:, None], coefficients, 0))
        return [*parts[:-2], *on_factors], constant + more


def taken_as_products(step: BackwardStep) -> Indices:
    """The elements that the `plain` form of a step takes through a product's planes, and not through its squares."""
    return np.flatnonzero(step.has_loose_squares if isinstance(step, _TighterOfTwo) else [])


def with_factors(builder: GraphBuilder, squares: Node, original: Node) -> Node:
    """The node that ends the spelling of a product, with that product's own bounds too."""
    op, product = squares.op.as_affine, cast(Product, original.op)
    assert op
    nothing, none = Reals.of(np.zeros(0)), np.zeros(0, np.intp)
    factors = (
        Term(Sparse(nothing.value, none, none, op.size, builder.sizes[each]), nothing) for each in original.sources
    )
    clipped = _SquaresOfProduct((*op.terms, *factors), op.bias, product=product)
    return replace(squares, op=clipped, sources=(*squares.sources, *original.sources))


def add_products(builder: GraphBuilder, left: Elements, right: Elements, rows: Indices, size: int) -> int:
    """Add a node of `size` elements, in which element `rows[k]` sums `left[k]` times `right[k]`."""
    count, is_mixed = len(left), (left.nodes != right.nodes) | (left.positions != right.positions)
    # One unit for each x + y, or just x if it is its own partner, and then one for each x - y.
    mixed = np.flatnonzero(is_mixed)
    differences, ones = count + np.arange(len(mixed)), np.ones(len(mixed), np.intp)
    terms = Elements.concatenate([left, right.take(mixed), left.take(mixed), right.take(mixed)])
    units = np.concatenate([np.arange(count), mixed, differences, differences])
    signs = np.concatenate([np.ones(count), ones, ones, -ones])
    sides = np.concatenate([is_mixed, -ones, ones, -ones])
    weights = np.ones(count + len(mixed))
    weights[mixed], weights[differences] = 0.25, -0.25
    op, sources = terms.combine(units, Reals.of(signs), Reals.of(np.zeros(len(weights))), builder.sizes)
    by_source, products = tuple(sides[terms.nodes == source] for source in sources), np.append(np.arange(count), mixed)
    arguments = _Arguments(op.terms, op.bias, sides=by_source, products=products)
    node = builder.add(SQUARE, builder.add(arguments, *sources))
    squares, zero = Elements(np.full(len(weights), node), np.arange(len(weights))), Reals.of(np.zeros(size))
    op, sources = squares.combine(np.append(rows, rows[mixed]), Reals.of(weights), zero, builder.sizes)
    return builder.add(op, *sources)


def _arguments_in(graph: Graph) -> list[tuple[Node, _Arguments]]:
    return [(node, node.op) for node in graph.nodes if isinstance(node.op, _Arguments)]


@np.errstate(all="ignore")
def balancing_exponents(graph: Graph, low: Floats, high: Floats) -> Floats:
    """For each spelt product, log2 of a c such that its factors vary about equally on the box, as bounds like best."""
    if not (found := _arguments_in(graph)):
        return np.zeros(0)
    shares = np.random.default_rng(0).random((len(low), _SAMPLES))
    values = graph.evaluate(low[:, None] * (1 - shares) + high[:, None] * shares)
    intervals = propagate(graph, low, high)

    def widths(source: int, rounding: float) -> Floats:
        """How much each element varies on the samples, as intervals are far too wide; and its rounding counts too."""
        seen = np.ptp(values[source], axis=1)
        width = np.where(seen > 0, seen, intervals.high[source] - intervals.low[source])
        return width + 4 * math.sqrt(rounding) * np.abs(values[source]).max(axis=1)

    def exponents(node: Node, op: _Arguments) -> Floats:
        total = np.zeros(op.size)
        for term, sides, source in zip(op.terms, op.sides, node.sources, strict=True):
            units, columns, _ = term.map.entries()
            sizes = np.log2(widths(source, graph.gamma + op.execution.relative))[columns]
            total -= np.bincount(units, sides * sizes / 2, op.size)
        return total[: op.product_count]

    return np.rint(np.nan_to_num(np.concatenate([exponents(*each) for each in found]), posinf=0, neginf=0))


def with_scaled_factors(graph: Graph, exponents: Floats) -> Graph:
    """The same function, with c = 2^exponent for each spelt product. Unless each has one, the graph stays as it is."""
    found, scaled = _arguments_in(graph), {}
    counts = [op.product_count for _, op in found]
    if not found or len(exponents) != sum(counts):
        return graph
    for (node, op), own in zip(found, np.split(exponents, np.cumsum(counts)[:-1]), strict=True):
        most = _MOST_DOUBLINGS_OVER_THE_REALS if op.has_one_result else _MOST_DOUBLINGS
        of_units = own.clip(-most, most).astype(np.intp)[op.products]
        terms = (
            term.with_weights(Reals.of(np.ldexp(term.weights.value, sides * of_units[term.map.entries()[0]])))
            for term, sides in zip(op.terms, op.sides, strict=True)
        )
        scaled[node.id] = replace(node, op=replace(op, terms=tuple(terms)))
    return graph.with_nodes(scaled.get(node.id, node) for node in graph.nodes)


def balanced(graph: Graph, low: Floats, high: Floats) -> Graph:
    return with_scaled_factors(graph, balancing_exponents(graph, low, high))


def with_whole_products(graph: Graph) -> Graph:
    """The graph with each spelt product of two tensors as one node again, with the runtime's error that it had."""

    def whole(node: Node) -> Node:
        if not isinstance(node.op, _SquaresOfProduct):
            return node
        return replace(node, op=node.op.spelt_product, sources=node.sources[-2:])

    return graph.with_nodes(map(whole, graph.nodes)).part_for([graph.last])
