"""Rewrites that leave a graph's function as it is."""

from __future__ import annotations

import math
from dataclasses import replace
from operator import itemgetter

import numpy as np

from relucid.core.arrays import Array, Mask
from relucid.core.rounding import Reals, gamma
from relucid.formats.writers.layout import add_layer, compact
from relucid.graph.graph import INPUT, Graph, GraphBuilder, Node
from relucid.graph.rewriting import rewrite_into
from relucid.ops import Affine, Maximum
from relucid.ops.affine import Term
from relucid.ops.maps import Dense, Sparse
from relucid.ops.maximum import MaxPool
from relucid.reduction.layers import rewritten_layers, selection, term_of, uses, with_operators
from relucid.reduction.map_rules import OUTPUT, channels_under, places_among, rearranged, rules_of, whole_channels

_DENSE_SHARE = 0.25


def with_matrices(graph: Graph, all_are_layers: bool) -> Graph:
    """Sparse layers that are mostly full, as dense ones."""

    def filled(term: Term) -> Term:
        rules = rules_of(term.map)
        is_mostly_full = rules.is_listed and len(term.map.weights) >= _DENSE_SHARE * math.prod(term.map.shape)
        if not is_mostly_full or not (all_are_layers or rules.is_learnt):
            return term
        linear = term.map.as_sparse()

        def summed(entries: Array) -> Array:
            matrix = np.zeros(linear.shape, entries.dtype)
            np.add.at(matrix, (linear.rows, linear.columns), entries)
            return matrix

        value, radius, total, count = map(
            summed, (linear.weights, term.weights.radius, np.abs(linear.weights), np.ones(len(linear.rows)))
        )
        error = np.where(count > 1, radius + gamma(linear.fan_in) * (total + radius), radius)
        return Term(
            Dense(value), Reals(value, error, lambda: summed(term.weights.exact)) if error.any() else Reals(value)
        )

    affine = {node.id: op for node, op in graph.affine() if not op.only_moves}
    return with_operators(graph, {node: replace(op, terms=tuple(map(filled, op.terms))) for node, op in affine.items()})


def without_moves(graph: Graph) -> Graph:
    """Dense layers read past the nodes that only reorder or join their inputs. No weight changes its value."""

    def add(builder: GraphBuilder, node: Node) -> int | None:
        if (op := node.op.as_affine) is None:
            return None
        parts = []
        for term, source in zip(op.terms, node.sources, strict=True):
            before = builder.nodes[source - 1] if source else None
            if before and rules_of(term.map).is_dense and (moves := _distinct_moves(before)):
                parts += [(_moved(term, move), own) for move, own in zip(moves, before.sources, strict=True)]
            else:
                parts.append((term, source))
        terms, sources = zip(*parts, strict=True)
        return add_layer(builder, replace(op, terms=terms), *sources)

    return rewritten_layers(graph, add)


def _distinct_moves(node: Node) -> list[Sparse]:
    """The maps of a node that only moves elements, if it reads none twice."""
    op = node.op.as_affine
    if op is None or not op.only_moves or op.bias.value.any():
        return []
    moves = [term.map.as_sparse() for term in op.terms]
    return moves if all(len(np.unique(move.columns)) == len(move.columns) for move in moves) else []


def _moved(term: Term, move: Sparse) -> Term:
    def rearrange(weights: Array) -> Array:
        result = np.zeros((len(weights), move.inputs), weights.dtype)
        result[:, move.columns] = weights[:, move.rows]
        return result

    return rearranged(term, rearrange)


def with_scalings_folded(graph: Graph) -> Graph:
    """A scaling and shift right after a layer, such as batch normalisation, becomes part of it. That rounds."""
    count, sources = uses(graph), {node.id: node.sources for node in graph.nodes}

    def add(builder: GraphBuilder, node: Node) -> int | None:
        op, source = node.op.as_affine, node.sources[0]
        is_scaling = op is not None and len(op.terms) == 1 and op.terms[0].map.is_diagonal
        if op is None or not is_scaling or source == INPUT or count[sources[node.id][0]] > 1:
            return None
        before = builder.nodes[source - 1]
        layer = before.op.as_affine
        if layer is None or len(layer.terms) > 1 or (rules := rules_of(layer.terms[0].map)).is_listed:
            return None
        factors, channels = op.terms[0].map.weights, rules.output_channels
        shared = compact(factors, (channels, node.size // channels))
        if shared.shape[1] > 1:  # they differ within a channel
            return None
        scaled = rules.linear.weights * rules.spread_over_weights(np.broadcast_to(shared, (channels, 1)), OUTPUT)
        bias = Reals.of(factors * layer.bias.value + op.bias.value)
        return add_layer(builder, Affine((term_of(rules.linear.with_weights(scaled)),), bias), *before.sources)

    return rewritten_layers(graph, add)


def swept(graph: Graph) -> Graph:
    """The graph without the elements on which no output depends. Convolutions lose only whole channels."""
    builder = GraphBuilder(graph.input_shape)
    rewrite_into(builder, graph, _DeadUnitRemoval(graph).rule)
    return builder.build()


class _DeadUnitRemoval:
    """Masks are over the elements of the old graph's nodes, by their old ids."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._sources = graph, {node.id: node.sources for node in graph.nodes}
        self._kept = {node: np.zeros(size, bool) for node, size in graph.sizes.items()}
        self._kept[INPUT][:] = self._kept[graph.last][:] = True
        self._reads: dict[int, list[Mask]] = {}  # of each node that stays, from each of its sources
        for node in reversed(graph.nodes):
            if self._kept[node.id].any():
                self._kept[node.id], self._reads[node.id] = self._demands(node, self._kept[node.id])
                for source, mask in zip(node.sources, self._reads[node.id], strict=True):
                    self._kept[source] = self._kept[source] | mask

    def _demands(self, node: Node, needed: Mask) -> tuple[Mask, list[Mask]]:
        """The elements that a node must compute for those that are needed, and what it then reads from each source."""
        reads = [needed]
        if op := node.op.as_affine:
            rules = [rules_of(term.map) for term in op.terms]
            for each in rules * len(rules):  # again, since one may widen what another has rounded up
                needed = whole_channels(needed, each.removable_parts(OUTPUT))
            reads = [each.reads(term, needed) for each, term in zip(rules, op.terms, strict=True)]
        elif maximum := node.op.as_maximum:
            reads = [np.bincount(maximum.groups[needed].ravel(), minlength=maximum.source_size) > 0]
            if (channels := _pooled_channels(maximum, needed)) is not None:
                reads = [channels]
        is_image = len(node.shape) > 1
        if is_image and np.array_equal(needed, whole_channels(needed, node.shape[0])):  # so that it stays one
            shapes = (self._graph.shapes[source] for source in node.sources)
            reads = [whole_channels(mask, shape[0]) for mask, shape in zip(reads, shapes, strict=True)]
        return needed, reads

    def _just(self, builder: GraphBuilder, node: Node, number: int, wanted: Mask) -> int:
        """A new node with just the wanted elements of one source."""
        among = wanted[self._kept[self._sources[node.id][number]]]
        if among.all():
            return node.sources[number]
        return builder.add(selection(np.flatnonzero(among), len(among)), node.sources[number])

    def rule(self, builder: GraphBuilder, node: Node) -> int:
        if node.id not in self._reads:
            return INPUT  # nothing will read it
        if op := node.op.as_affine:
            return self._affine(builder, node, op)
        rows = self._kept[node.id]
        if (maximum := node.op.as_maximum) is None:
            return add_layer(builder, node.op, self._just(builder, node, 0, rows))
        if maximum.windows and (channels := _pooled_channels(maximum, rows)) is not None:
            pool = MaxPool(maximum.windows, int(channels.sum()))
            return add_layer(builder, pool, self._just(builder, node, 0, channels))
        places = places_among(self._kept[self._sources[node.id][0]])
        return add_layer(builder, Maximum(places[maximum.groups[rows]], places[-1] + 1), *node.sources)

    def _affine(self, builder: GraphBuilder, node: Node, op: Affine) -> int:
        rows, terms, sources = self._kept[node.id], [], []
        for number, (term, old) in enumerate(zip(op.terms, self._sources[node.id], strict=True)):
            rules, columns = rules_of(term.map), self._reads[node.id][number]
            if not columns.any():
                continue
            if rules.is_listed or (rules.is_dense and old == INPUT):  # these need no node to select for them
                columns = self._kept[old]
            terms.append(rules.restricted(term, rows, columns))
            sources.append(self._just(builder, node, number, columns))
        if not terms:
            terms, sources = [_nothing(int(rows.sum()), self._graph.input_size)], [INPUT]
        return add_layer(builder, Affine(tuple(terms), op.bias.rearranged(itemgetter(rows)), op.only_moves), *sources)


def _pooled_channels(op: Maximum, rows: Mask) -> Mask | None:
    return channels_under(rows, op.windows, op.source_size) if op.windows else None


def _nothing(outputs: int, inputs: int) -> Term:
    return term_of(Sparse(np.zeros(outputs), np.arange(outputs), np.zeros(outputs, np.intp), outputs, inputs))
