"""Weighted sums of quotients that share a denominator, each restated as one quotient that is nearly zero.

`sum(w[i] * x[i] / s)` is `m + (sum(w[i] * x[i]) - m * s) / s` for any m. The slack in a product's bounds grows with
how much both factors vary. With m near the quotient's value, the new numerator hardly varies even where x and s do, as
in a weighted mean. The two forms round differently, so this is only for proofs over the reals.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.core.rounding import Reals
from relucid.graph.graph import Graph, GraphBuilder, Node
from relucid.graph.network import Elements
from relucid.graph.products import with_whole_products
from relucid.graph.rewriting import rewrite_into
from relucid.graph.spelling import spelt_if_small
from relucid.ops.affine import Affine, Term
from relucid.ops.power import Power
from relucid.ops.product import Product
from relucid.ops.views import View

_RECIPROCAL = Power(-1.0)


class _SharedDenominator(NamedTuple):
    """Of an affine node whose only source is an elementwise product."""

    side: int  # which of the product's sources is the reciprocal
    numerators: Indices  # [product]: its position in the other source
    denominators: Indices  # [sum]: its position in the reciprocal


def _shared_denominator(node: Node, nodes: dict[int, Node]) -> _SharedDenominator | None:
    affine, source = node.op.as_affine, nodes.get(node.sources[0])
    if not (affine and source and len(affine.terms) == 1 and node.size < source.size) or affine.may_wrap:
        return None
    if not (product := source.op.as_product) or product.terms != 1:
        return None
    sides = [side for side, each in enumerate(source.sources) if each in nodes and nodes[each].op == _RECIPROCAL]
    if not sides:
        return None
    positions = [each.ravel() for each in np.broadcast_arrays(product.left.index, product.right.index)]
    (term,), side = affine.terms, sides[-1]
    rows, columns, _ = term.map.with_weights(np.abs(term.weights.value) + term.weights.radius).entries()
    denominators = np.zeros(node.size, np.intp)
    denominators[rows] = positions[side][columns]
    is_shared = np.array_equal(denominators[rows], positions[side][columns])
    return _SharedDenominator(side, positions[1 - side], denominators) if is_shared else None


def _as_one_quotient(builder: GraphBuilder, node: Node, shared: _SharedDenominator, near: Floats) -> int:
    """`near` has an m for each of the node's sums."""
    affine, factors = node.op.as_affine, builder.nodes[node.sources[0] - 1].sources
    assert affine
    reciprocal, rows, count = factors[shared.side], np.arange(node.size), len(shared.numerators)
    numerators = Elements(np.full(count, factors[1 - shared.side]), shared.numerators)
    gathered = numerators.gather(builder, np.arange(count), Reals.of(np.zeros(count)))
    denominators = Elements(np.full(node.size, builder.nodes[reciprocal - 1].sources[0]), shared.denominators)
    less, sources = denominators.combine(rows, Reals.of(-near), Reals.of(np.zeros(node.size)), builder.sizes)
    numerator = builder.add(Affine((*affine.terms, *less.terms), less.bias), gathered, *sources)
    left, right = View(rows.reshape(-1, 1, 1), node.size), shared.denominators.reshape(-1, 1, 1)
    quotient = builder.add(Product(left, View(right, builder.sizes[reciprocal])), numerator, reciprocal)
    total = Affine((Term.diagonal(Reals.of(np.ones(node.size))),), affine.bias + Reals.of(near))
    return builder.add(total, quotient, shape=node.shape)


class Quotients:
    """The sums in a graph whose quotients share a denominator. There are `count` of them, in the order of the nodes."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._found = graph, dict[int, _SharedDenominator]()
        if any(node.op == _RECIPROCAL for node in graph.nodes):
            self._whole = with_whole_products(graph)
            nodes = {node.id: node for node in self._whole.nodes}
            self._found = {node.id: shared for node in nodes.values() if (shared := _shared_denominator(node, nodes))}
        self.count = sum(graph.sizes[node] for node in self._found)

    @np.errstate(all="ignore")
    def values_at(self, point: Floats) -> Floats:
        """For each sum, the m that bounds like best around an input."""
        if not self.count:
            return np.zeros(0)
        values = self._whole.evaluate(point[:, None])
        sums = [values[node.id][:, 0] - op.bias.value for node, op in self._whole.affine() if node.id in self._found]
        return np.nan_to_num(np.concatenate(sums), nan=0, posinf=0, neginf=0)

    def restated(self, near: Floats) -> Graph:
        """The same function over the reals, with new ids. Unless `near` has an m for each sum, it is the same graph."""
        if not 0 < self.count == len(near):
            return self._graph
        ends = np.cumsum([self._graph.sizes[node] for node in self._found])
        own = dict(zip(self._found, np.split(near, ends[:-1]), strict=True))

        def rule(builder: GraphBuilder, node: Node) -> int | None:
            return _as_one_quotient(builder, node, self._found[node.id], own[node.id]) if node.id in own else None

        restated, spelt = GraphBuilder(self._graph.input_shape), GraphBuilder(self._graph.input_shape)
        rewrite_into(restated, self._whole, rule)
        rewrite_into(spelt, restated.build().part_for([restated.nodes[-1].id]), spelt_if_small)
        return spelt.build()
