"""Where a graph applies a Softmax or a normalisation to the rows of a tensor, however many nodes that takes.

Taken as a whole, each has far tighter bounds than its nodes have one by one. The certificate checker trusts how they
are recognised, and works out their bounds by its own means.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.core.rounding import Rounding
from relucid.graph.graph import INPUT, Graph, Node, product_of
from relucid.ops.power import SQUARE, Power
from relucid.ops.smooth import Sigmoid
from relucid.ops.softmax import Softmax, SpeltShares
from relucid.ops.views import View

_LONGEST_ROW = 1024  # of a normalisation; the bounds take a square matrix for each row


class SoftmaxRows(NamedTuple):
    """A node that is the Softmax of the `scores`, [row, class], in its `source`.

    If it is spelt, the `inner` nodes lead there, and it is within `error` of the true shares.
    """

    source: int
    scores: View
    inner: tuple[Node, ...] = ()
    error: Rounding = Rounding()


class NormalisedRows(NamedTuple):
    """A node that is x t. For each row x of its `source`, `t = v^(-1/2)` and `v = weight * |x|^2 + other terms`.

    Attributes:
        elements, outputs: [row, place]: the positions of x in the source, and of x t in the node.
        squares: The node that squares the source, and then any copies of it. The variance reads the last.
        variance: The affine node that is v, for each row.
        weights: [row].
        roots: The powers, copies and ReLUs from v to t. No exponent is larger than 1 in size.
    """

    source: int
    elements: Indices
    outputs: Indices
    squares: tuple[Node, ...]
    variance: Node
    weights: Floats
    roots: tuple[Node, ...]

    @property
    def scale(self) -> int:
        """The node that is t."""
        return self.roots[-1].id

    @property
    def inner(self) -> tuple[Node, ...]:
        return (*self.squares, self.variance, *self.roots)


class RowOperators(NamedTuple):
    """Each is listed under the node that holds its result."""

    softmaxes: dict[int, SoftmaxRows]
    normalisations: dict[int, NormalisedRows]

    @staticmethod
    def of(graph: Graph) -> RowOperators:
        nodes, found = {node.id: node for node in graph.nodes}, RowOperators({}, {})
        for node in graph.nodes:
            if softmax := _softmax_ending_in(node, nodes, graph):
                found.softmaxes[node.id] = softmax
            elif normalisation := _normalisation_ending_in(node, nodes):
                found.normalisations[node.id] = normalisation
        return found

    @property
    def all(self) -> dict[int, SoftmaxRows | NormalisedRows]:
        return {**self.softmaxes, **self.normalisations}

    def last_uses(self, graph: Graph) -> dict[int, int]:
        """For each node, the last one that reads it, either itself or as the end of one of these operators."""
        uses = dict(graph.last_readers)
        for end, each in self.all.items():
            uses[each.source] = max(uses[each.source], end)
        return uses

    @property
    def inner(self) -> set[int]:
        """The nodes on the way from some operator's source to its result."""
        return {node.id for each in self.all.values() for node in each.inner}


def _softmax_ending_in(node: Node, nodes: Mapping[int, Node], graph: Graph) -> SoftmaxRows | None:
    if isinstance(node.op, Softmax):
        return SoftmaxRows(node.sources[0], node.op.scores)
    if not isinstance(node.op, SpeltShares):
        return None
    sigmoid = node
    while sigmoid.sources[0] != INPUT and _copies_in_place(sigmoid):
        sigmoid = nodes[sigmoid.sources[0]]
    odds, softmax = nodes.get(sigmoid.sources[0]), node.op.softmax
    if not (isinstance(sigmoid.op, Sigmoid) and odds):
        return None
    source = odds.sources[0]
    spelling = tuple(each for each in graph.part_for([node.id]).nodes if each.id > source)
    if graph.sizes[source] != softmax.scores.source_size or not _computes(softmax, spelling, source):
        return None
    return SoftmaxRows(source, softmax.scores, spelling[:-1], node.op.whole_error)


def _computes(softmax: Softmax, spelling: tuple[Node, ...], source: int) -> bool:
    """Whether these nodes still lead from the source alone to the shares. The graph may have been cut among them."""
    values = {source: np.random.default_rng(0).normal(size=(softmax.scores.source_size, 2))}
    for node in spelling:
        if not values.keys() >= set(node.sources):
            return False
        values[node.id] = node.op.evaluate(*(values[each] for each in node.sources))
    shares, truth = values[spelling[-1].id], softmax.evaluate(values[source])
    return shares.shape == truth.shape and np.allclose(shares, truth, rtol=1e-9, atol=0)


def _copies_in_place(node: Node) -> bool:
    return bool((op := node.op.as_affine) and op.copies_in_place)


def _inverse_root_before(last: int, nodes: Mapping[int, Node]) -> list[Node]:
    """The nodes up to this one that together take a positive number to the power -1/2, if there are such."""
    chain, exponent = list[Node](), 1.0
    while exponent != -0.5:
        if last == INPUT:
            return []
        node = nodes[last]
        if isinstance(node.op, Power) and node.op.exponent in (0.5, -0.5, -1):
            exponent *= node.op.exponent
        elif not (_copies_in_place(node) or ((activation := node.op.as_activation) and activation.is_relu)):
            return []
        chain.insert(0, node)
        last = node.sources[0]
    while last != INPUT and (activation := nodes[last].op.as_activation) and activation.is_relu:
        chain.insert(0, nodes[last])
        last = nodes[last].sources[0]
    return chain


def _squares_before(last: int, source: int, nodes: Mapping[int, Node]) -> list[Node]:
    """The nodes up to this one that square the source, if there are such."""
    chain = list[Node]()
    while last != INPUT and _copies_in_place(nodes[last]):
        chain.insert(0, nodes[last])
        last = nodes[last].sources[0]
    is_square = last != INPUT and nodes[last].op == SQUARE and nodes[last].sources == (source,)
    return [nodes[last], *chain] if is_square else []


def _normalisation_ending_in(node: Node, nodes: Mapping[int, Node]) -> NormalisedRows | None:
    product = product_of(node)
    if product is None or product.terms != 1:
        return None
    left, right = (each.ravel() for each in np.broadcast_arrays(product.left.index, product.right.index))
    first, second = node.sources[-2:]
    return _scaled_rows(first, left, second, right, nodes) or _scaled_rows(second, right, first, left, nodes)


def _scaled_rows(
    source: int, in_source: Indices, scale: int, in_scale: Indices, nodes: Mapping[int, Node]
) -> NormalisedRows | None:
    """For a node whose element k is `source[in_source[k]] * scale[in_scale[k]]`."""
    roots = _inverse_root_before(scale, nodes)
    variance = nodes.get(roots[0].sources[0]) if roots else None
    if variance is None or (op := variance.op.as_affine) is None or len(set(variance.sources)) < len(variance.sources):
        return None
    lengths = np.bincount(in_scale, minlength=variance.size)
    if np.ptp(lengths) or not 1 < lengths[0] <= _LONGEST_ROW:
        return None
    outputs = np.lexsort((in_source, in_scale)).reshape(variance.size, -1)
    elements = in_source[outputs]
    for term, summed in zip(op.terms, variance.sources, strict=True):
        if squares := _squares_before(summed, source, nodes):
            rows, columns, weights = term.map.entries()
            order = np.lexsort((columns, rows))
            if not np.array_equal([rows[order], columns[order]], [np.sort(in_scale), elements.ravel()]):
                return None
            weights = weights[order].reshape(elements.shape)
            if np.ptp(weights, axis=1).any() or not (weights > 0).all():
                return None
            return NormalisedRows(source, elements, outputs, tuple(squares), variance, weights[:, 0], tuple(roots))
    return None
