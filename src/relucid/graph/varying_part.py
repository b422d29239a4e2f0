"""The part of a graph that depends on some of its inputs. All the rest is constant in a box that frees only those."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Array, Indices, Mask
from relucid.core.rounding import Reals
from relucid.graph.graph import INPUT, Graph, Node
from relucid.ops import Affine, Operator
from relucid.ops.affine import Term
from relucid.ops.maps import LinearMap, Sparse
from relucid.ops.views import View

_MOST_ENTRIES = 2**20  # that are listed for one term; a node with more is kept whole


class Feed(NamedTuple):
    """A further input of the varying part: the constant shares of some elements of a node of the whole graph.

    A constant element is its own share. A varying element has the share 0, unless `is_of_sums`: then the node is
    affine, and the share is what its sum comes to when each source is replaced by its share.
    """

    id: int
    node: int
    positions: Indices
    is_of_sums: bool = False


def _links(term: Term, past_zeros: bool) -> LinearMap:
    is_linked = past_zeros | (term.weights.value != 0) | (term.weights.radius != 0)
    return term.map.with_weights(is_linked.astype(float))


def _varying_in(node: Node, varies: dict[int, Mask], past_zeros: bool = True) -> Mask:
    sources = [varies[source] for source in node.sources]
    if not any(map(np.any, sources)):
        return np.zeros(node.size, bool)
    if affine := node.op.as_affine:
        links = (_links(term, past_zeros) for term in affine.terms)
        return np.any([each.apply(x[:, None] * 1.0)[:, 0] > 0 for each, x in zip(links, sources, strict=True)], 0)
    if node.op.as_activation:
        return sources[0].copy()
    if (product := node.op.as_product) and product.terms == 1:
        return (sources[0][product.left.index] | sources[1][product.right.index]).ravel()
    return np.ones(node.size, bool)


def varying_elements(graph: Graph, inputs: Mask, past_zeros: bool = True) -> dict[int, Mask]:
    """For each node, the elements that may depend on these inputs. Unless `past_zeros`, a weight of 0 is no link."""
    varies = {INPUT: inputs}
    for node in graph.nodes:
        varies[node.id] = _varying_in(node, varies, past_zeros)
    return varies


class VaryingPart:
    """`graph` reads the varying inputs and the `feeds`, and ends in the whole of the original's last node.

    Attributes:
        varies: For each node of the original, the elements that depend on the varying inputs.
        shares: The nodes that give the constant shares, in order. Those that are left out have only zeros.
    """

    def __init__(self, whole: Graph, inputs: Mask) -> None:
        self.whole, self.varies = whole, {INPUT: inputs}
        self.feeds: list[Feed] = []
        self.shares: list[Node] = []
        self._nodes: list[Node] = []
        self._holders = {INPUT: INPUT}  # the new node that holds the varying elements of each old one
        for node in whole.nodes:
            self._add(node)
        if not self.varies[whole.last].all():
            self._selected(whole.last, np.arange(whole.sizes[whole.last]), needs_node=True)
        self.graph = Graph((int(inputs.sum()),), tuple(self._nodes))

    def _add(self, node: Node) -> None:
        varies = self.varies[node.id] = _varying_in(node, self.varies)
        rows, affine = np.flatnonzero(varies), node.op.as_affine
        if not len(rows):
            self.shares.append(node)
            return
        terms = affine and self._varying_terms(node, affine, rows)
        if affine and terms:
            # Neither share of a sum may reach half of what overflows, or the two together could.
            execution = affine.execution._replace(largest=affine.execution.largest / 2)
            halved = Affine(affine.terms, affine.bias, execution=execution)
            self.shares.append(replace(node, op=halved))
            sources, feed = (
                [self._holders[node.sources[place]] for place in terms],
                Feed(0, node.id, rows, is_of_sums=True),
            )
            self._holders[node.id] = self._with_feed(list(terms.values()), sources, feed, halved)
        elif varies.all() or affine:
            varies[:] = True
            sources = [self._selected(each, np.arange(self.whole.sizes[each])) for each in node.sources]
            self._holders[node.id] = self._new_node(node.op, sources, node.size)
        else:
            self.shares.append(node)
            self._holders[node.id] = self._rows_of_elementwise(node, rows)

    def _varying_terms(self, node: Node, affine: Affine, rows: Indices) -> dict[int, Term] | None:
        """By its place, each term that has varying inputs, cut down to those. None if the node is better kept whole."""
        if all(self.varies[source].all() for source in node.sources) and len(rows) == node.size:
            return None
        terms = {}
        for place, (term, source) in enumerate(zip(affine.terms, node.sources, strict=True)):
            if self.varies[source].any():
                if (own := _restricted(term, rows, np.flatnonzero(self.varies[source]))) is None:
                    return None
                terms[place] = own
        return terms

    def _rows_of_elementwise(self, node: Node, rows: Indices) -> int:
        if not (product := node.op.as_product):
            return self._new_node(node.op, [self._holders[node.sources[0]]], len(rows))
        indices = np.broadcast_arrays(product.left.index, product.right.index)
        factors = [self._selected(each, index.ravel()[rows]) for each, index in zip(node.sources, indices, strict=True)]
        view = View(np.arange(len(rows)).reshape(-1, 1, 1), len(rows))
        return self._new_node(replace(product, left=view, right=view), factors, len(rows))

    def _selected(self, source: int, positions: Indices, needs_node: bool = False) -> int:
        """A node or a feed that holds these elements of an old node."""
        varying, feed = np.flatnonzero(self.varies[source]), Feed(0, source, positions)
        rows = np.flatnonzero(self.varies[source][positions])
        if np.array_equal(varying, positions):
            return self._holders[source]
        if not len(rows) and not needs_node:
            return self._new_feed(feed)
        source = source if len(rows) else INPUT
        ones, columns = Reals.of(np.ones(len(rows))), np.searchsorted(varying, positions[rows])
        copy = Term(Sparse(ones.value, rows, columns, len(positions), int(self.varies[source].sum())), ones)
        return self._with_feed([copy], [self._holders[source]], feed)

    def _with_feed(self, terms: list[Term], sources: list[int], feed: Feed, like: Affine | None = None) -> int:
        """A node that adds a feed to these terms, with the runtime's error that `like` has."""
        size = len(feed.positions)
        op = Affine((*terms, Term.diagonal(Reals.of(np.ones(size)))), Reals.of(np.zeros(size)))
        return self._new_node(
            replace(op, execution=like.execution) if like else op, [*sources, self._new_feed(feed)], size
        )

    def _new_feed(self, feed: Feed) -> int:
        self.feeds.append(feed._replace(id=-1 - len(self.feeds)))
        return self.feeds[-1].id

    def _new_node(self, op: Operator, sources: list[int], size: int) -> int:
        self._nodes.append(Node(len(self._nodes) + 1, op, tuple(sources), (size,)))
        return self._nodes[-1].id


def _restricted(term: Term, rows: Indices, columns: Indices) -> Term | None:
    """The term on some of its outputs and some of its inputs, both in rising order. None if that is too long a list."""

    def weights_of_block(weights: Array) -> Array:
        own = term.map.with_weights(weights).block(rows, columns)
        assert own
        return own.weights

    if block := term.map.block(rows, columns):
        return Term(block, term.weights.rearranged(weights_of_block))
    if max(len(rows) * term.map.fan_in, term.map.weights.size) > _MOST_ENTRIES:
        return None
    shape = term.map.weights.shape
    numbered = term.map.with_weights(np.arange(1.0, term.map.weights.size + 1).reshape(shape))  # a 0 is not listed
    own_rows, own_columns, numbers = numbered.entries_of(rows)
    kept = np.isin(own_columns, columns)
    weights = term.weights.rearranged(lambda array: array.ravel()[numbers[kept].astype(np.intp) - 1])
    cells = np.searchsorted(rows, own_rows[kept]), np.searchsorted(columns, own_columns[kept])
    return Term(Sparse(weights.value, *cells, len(rows), len(columns)), weights)
