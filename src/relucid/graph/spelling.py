"""Small coupled operators, spelt with activations, so that engines can branch on them and bound them more tightly.

A large one stays as it is: its spelling has a unit for every product of two scalars, or for every two classes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from relucid.core.arrays import Indices
from relucid.core.errors import InputError
from relucid.core.limits import MAX_SPELT_UNITS
from relucid.core.rounding import Reals
from relucid.graph.graph import Graph, GraphBuilder, Node
from relucid.graph.network import Elements, Network
from relucid.graph.products import add_products, with_factors
from relucid.graph.rewriting import rewrite_into, rewritten
from relucid.ops.affine import Affine, Term
from relucid.ops.product import Product
from relucid.ops.smooth import Sigmoid, Softplus
from relucid.ops.softmax import LogSumExp, Softmax, SpeltShares

# Beyond these, planes give nearly as tight bounds in far less time. Stored certificates depend on them.
_MOST_ELEMENTWISE_PRODUCTS, _MOST_MATRIX_PRODUCTS, _MOST_SOFTMAX_UNITS = 2**15, 2**9, 2**12


def with_small_operators_spelt(network: Network) -> Network:
    return network.changed(partial(rewritten, rule=spelt_if_small))


def spelt_if_small(builder: GraphBuilder, node: Node) -> int | None:
    """A rule for `rewriting.py`."""
    return _spelt(builder, node, is_forced=False)


def written_out(graph: Graph) -> Graph:
    """The graph with no coupled operator and no map that reads through a view, for code that writes single weights."""

    def listed(term: Term) -> Term:
        if not term.map.reads_a_view:
            return term
        weights = term.weights.rearranged(lambda array: term.map.with_weights(array).entries()[2])
        return Term(term.map.as_sparse(), weights)

    def rule(builder: GraphBuilder, node: Node) -> int | None:
        if op := node.op.as_affine:
            return builder.add(replace(op, terms=tuple(map(listed, op.terms))), *node.sources, shape=node.shape)
        return _spelt(builder, node, is_forced=True)

    builder = GraphBuilder(graph.input_shape)
    rewrite_into(builder, graph, rule)
    return builder.build()


def _spelt(builder: GraphBuilder, node: Node, is_forced: bool) -> int | None:
    if (spelling := _SPELLINGS.get(type(node.op))) is None:
        return None
    units, most = spelling.size(node.op)
    if units > most and not is_forced:
        return None
    if units > MAX_SPELT_UNITS:
        name = type(node.op).__name__
        raise InputError(f"a {name} would take {units} units to write out, and the limit is {MAX_SPELT_UNITS}")
    last = builder.nodes[spelling.add(builder, node.op, *node.sources) - 1]
    if not is_forced and spelling.finish:
        last = spelling.finish(builder, last, node)
    builder.nodes[-1], builder.shapes[-1] = replace(last, shape=node.shape), node.shape
    return last.id


def _product(builder: GraphBuilder, op: Product, left: int, right: int) -> int:
    x, y = np.broadcast_arrays(op.left.index[:, :, None], op.right.index.swapaxes(1, 2)[:, None])
    first, second = (Elements(np.full(op.count, node), index.ravel()) for node, index in ((left, x), (right, y)))
    return add_products(builder, first, second, np.arange(op.count) // op.terms, op.count // op.terms)


def _scalars(node: int, index: Indices) -> Elements:
    """Here `Elements` hold arrays of any shape."""
    return Elements(np.full(index.shape, node), index)


def _sum(builder: GraphBuilder, *terms: tuple[float, Elements], hidden_roundings: int = 0) -> Elements:
    shape, size = terms[0][1].positions.shape, terms[0][1].positions.size
    flat = Elements.concatenate([Elements(each.nodes.ravel(), each.positions.ravel()) for _, each in terms])
    weights = Reals.of(np.repeat([factor for factor, _ in terms], size))
    op, sources = flat.combine(np.tile(np.arange(size), len(terms)), weights, Reals.of(np.zeros(size)), builder.sizes)
    node = builder.add(replace(op, hidden_roundings=hidden_roundings), *sources, shape=shape)
    return _scalars(node, np.arange(size).reshape(shape))


def _activated(builder: GraphBuilder, op: Softplus | Sigmoid, whole: Elements) -> Elements:
    return _scalars(builder.add(op, int(whole.nodes.flat[0])), whole.positions)


def _tournament(builder: GraphBuilder, terms: Elements) -> Elements:
    """The LogSumExp over the last axis, two at a time: log(e^a + e^b) = a + softplus(b - a)."""
    while (count := terms.positions.shape[-1]) > 1:
        halves = slice(count // 2), slice(count // 2, count // 2 * 2), slice(count // 2 * 2, None)
        first, second, rest = (Elements(terms.nodes[..., part], terms.positions[..., part]) for part in halves)
        excess = _activated(builder, Softplus(), _sum(builder, (1, second), (-1, first)))
        winners = _sum(builder, (1, first), (1, excess))
        terms = Elements(np.append(winners.nodes, rest.nodes, -1), np.append(winners.positions, rest.positions, -1))
    return Elements(terms.nodes[..., 0], terms.positions[..., 0])


def _softmax(builder: GraphBuilder, op: Softmax, source: int) -> int:
    """softmax(z)_i = sigmoid(z_i - logsumexp of the others)."""
    index, classes = op.scores.index, op.classes
    others = _scalars(source, index[:, (np.arange(classes)[:, None] + np.arange(1, classes)) % classes])
    odds = _sum(builder, (1, _scalars(source, index)), (-1, _tournament(builder, others)))
    # A runtime divides by its own sum of all the exponentials.
    return int(_sum(builder, (1, _activated(builder, Sigmoid(), odds)), hidden_roundings=classes).nodes.flat[0])


def _with_softmax(builder: GraphBuilder, shares: Node, original: Node) -> Node:
    op, softmax = cast(Affine, shares.op), cast(Softmax, original.op)
    return replace(shares, op=SpeltShares(op.terms, op.bias, hidden_roundings=op.hidden_roundings, softmax=softmax))


def _log_sum_exp(builder: GraphBuilder, op: LogSumExp, source: int) -> int:
    total = _tournament(builder, _scalars(source, op.scores.index))
    return int(_sum(builder, (1, total), hidden_roundings=op.classes).nodes.flat[0])


class _Spelling(NamedTuple):
    add: Callable[..., int]  # given a builder, the operator and its sources; its result is the newest node
    size: Callable[[Any], tuple[int, int]]  # the units that it takes, and the most that are worth it
    finish: Callable[[GraphBuilder, Node, Node], Node] | None = None  # tightens the result, given the original


_SPELLINGS: dict[type, _Spelling] = {
    Product: _Spelling(
        _product,
        lambda op: (op.count, _MOST_ELEMENTWISE_PRODUCTS if op.terms == 1 else _MOST_MATRIX_PRODUCTS),
        with_factors,
    ),
    Softmax: _Spelling(_softmax, lambda op: (op.scores.index.size * op.classes, _MOST_SOFTMAX_UNITS), _with_softmax),
    LogSumExp: _Spelling(_log_sum_exp, lambda op: (op.scores.index.size, _MOST_SOFTMAX_UNITS)),
}
