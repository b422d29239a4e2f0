"""Rewrites that leave a graph's function as it is."""

from __future__ import annotations

from dataclasses import replace
from operator import itemgetter

import numpy as np

from relucid.core.arrays import Array, Indices, Mask, Shape
from relucid.core.rounding import Reals, gamma
from relucid.formats.writers.layout import compact, convolution_shapes, is_diagonal
from relucid.graph.graph import INPUT, Graph, GraphBuilder, Node
from relucid.ops import Affine, Maximum
from relucid.ops.affine import Term
from relucid.ops.maps import Convolution, Dense, Sparse
from relucid.reduction.layers import (
    channel_count,
    is_learnt,
    per_filter,
    rearranged,
    rebuilt,
    selection,
    term_of,
    uses,
    whole_channels,
    with_operators,
)

_DENSE_SHARE = 0.25


def with_matrices(graph: Graph, all_are_layers: bool) -> Graph:
    """Sparse layers that are mostly full, as dense ones."""

    def filled(term: Term) -> Term:
        linear = term.map
        if not isinstance(linear, Sparse) or len(linear.rows) < _DENSE_SHARE * linear.outputs * linear.inputs:
            return term
        if not (all_are_layers or is_learnt(linear)):
            return term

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

    affine = {node.id: node.op for node in graph.nodes if isinstance(node.op, Affine) and not node.op.only_moves}
    return with_operators(graph, {node: replace(op, terms=tuple(map(filled, op.terms))) for node, op in affine.items()})


def without_moves(graph: Graph) -> Graph:
    """Dense layers read past the nodes that only reorder or join their inputs. No weight changes its value."""

    def add(builder: GraphBuilder, node: Node) -> int | None:
        if not isinstance(node.op, Affine):
            return None
        parts = []
        for term, source in zip(node.op.terms, node.sources, strict=True):
            before = builder.nodes[source - 1] if source else None
            if before and isinstance(term.map, Dense) and (moves := _distinct_moves(before)):
                parts += [(_moved(term, move), own) for move, own in zip(moves, before.sources, strict=True)]
            else:
                parts.append((term, source))
        terms, sources = zip(*parts, strict=True)
        return builder.add(replace(node.op, terms=terms), *sources)

    return rebuilt(graph, add)


def _distinct_moves(node: Node) -> list[Sparse]:
    if not isinstance(node.op, Affine) or not node.op.only_moves or node.op.bias.value.any():
        return []
    moves = [term.map for term in node.op.terms if isinstance(term.map, Sparse)]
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
        op, source = node.op, node.sources[0]
        if not (isinstance(op, Affine) and len(op.terms) == 1 and is_diagonal(op.terms[0].map)):
            return None
        before = builder.nodes[source - 1] if source and count[sources[node.id][0]] == 1 else None
        if before is None or not isinstance(before.op, Affine) or len(before.op.terms) > 1:
            return None
        linear, factors = before.op.terms[0].map, op.terms[0].map.weights
        channels = compact(factors, (channel_count(linear), node.size // channel_count(linear)))
        if isinstance(linear, Sparse) or channels.shape[1] > 1:
            return None
        channels = np.broadcast_to(channels, (channel_count(linear), 1))
        scaled = linear.weights * (per_filter(linear, channels, 0) if isinstance(linear, Convolution) else channels)
        bias = Reals.of(factors * before.op.bias.value + op.bias.value)
        return builder.add(Affine((term_of(linear.with_weights(scaled)),), bias), *before.sources)

    return rebuilt(graph, add)


def swept(graph: Graph, shapes: dict[int, Shape]) -> Graph:
    """The graph without the elements on which no output depends. Convolutions lose only whole channels."""
    held = {node: np.zeros(size, bool) for node, size in graph.sizes.items()}
    held[INPUT][:] = held[graph.last][:] = True
    read: dict[int, list[Mask]] = {}
    for node in reversed(graph.nodes):
        if held[node.id].any():
            held[node.id], read[node.id] = _demands(node, held[node.id], shapes)
            for source, mask in zip(node.sources, read[node.id], strict=True):
                held[source] = held[source] | mask
    builder, renamed = GraphBuilder(graph.input_shape), {INPUT: INPUT}

    def just(source: int, wanted: Mask) -> int:
        if np.array_equal(wanted, held[source]):
            return renamed[source]
        among = wanted[held[source]]
        return builder.add(selection(np.flatnonzero(among), len(among)), renamed[source])

    for node in (node for node in graph.nodes if node.id in read):
        op, rows, first = node.op, held[node.id], node.sources[0]
        if isinstance(op, Maximum):
            places = _places(held[first])
            renamed[node.id] = builder.add(Maximum(places[op.groups[rows]], places[-1] + 1), renamed[first])
        elif not isinstance(op, Affine):
            renamed[node.id] = builder.add(op, just(first, rows))
        else:
            parts = []
            for term, source, columns in zip(op.terms, node.sources, read[node.id], strict=True):
                if columns.any():
                    columns = held[source] if isinstance(term.map, Sparse) or _takes_all(term, source) else columns
                    parts.append((_restricted(term, rows, columns), just(source, columns)))
            terms, sources = zip(*parts or [(_nothing(int(rows.sum()), graph.input_size), INPUT)], strict=True)
            bias = op.bias.rearranged(itemgetter(rows))
            renamed[node.id] = builder.add(Affine(terms, bias, op.only_moves), *sources)
    return builder.build()


def _takes_all(term: Term, source: int) -> bool:
    return source == INPUT and isinstance(term.map, Dense)


def _nothing(outputs: int, inputs: int) -> Term:
    return term_of(Sparse(np.zeros(outputs), np.arange(outputs), np.zeros(outputs, np.intp), outputs, inputs))


def _places(kept: Mask) -> Indices:
    return np.cumsum(kept) - 1


def _demands(node: Node, needed: Mask, shapes: dict[int, Shape]) -> tuple[Mask, list[Mask]]:
    """The elements that a node must compute for those that are needed, and what it then reads from each source."""
    op, shape = node.op, shapes[node.id]
    if isinstance(op, Maximum):
        reads = [np.bincount(op.groups[needed].ravel(), minlength=op.source_size) > 0]
    elif not isinstance(op, Affine):
        reads = [needed]
    else:
        convolutions = [term.map for term in op.terms if isinstance(term.map, Convolution)]
        for _ in convolutions:  # again, since one may widen what another has rounded up
            for convolution in convolutions:
                needed = whole_channels(needed, _blocks(convolution, side=0))
        reads = [_reads(term, needed) for term in op.terms]
    if len(shape) > 1 and np.array_equal(needed, whole_channels(needed, shape[0])):  # so that a pool stays one
        reads = [whole_channels(mask, shapes[source][0]) for mask, source in zip(reads, node.sources, strict=True)]
    return needed, reads


def _blocks(convolution: Convolution, side: int) -> int:
    """The number of parts, of the output or of the input, that can go. Groups must all keep one size."""
    groups = len(convolution.weights)
    return groups if groups > 1 else convolution_shapes(convolution)[side][0]


def _reads(term: Term, needed: Mask) -> Mask:
    linear = term.map
    if isinstance(linear, Convolution) and len(linear.weights) > 1:
        return np.repeat(needed.reshape(len(linear.weights), -1).any(axis=1), linear.shape[1] // len(linear.weights))
    used = linear.with_weights(((linear.weights != 0) | (term.weights.radius != 0)).astype(float))
    reads = used.apply_transpose(needed[:, None].astype(float))[:, 0] > 0
    return whole_channels(reads, _blocks(linear, side=1)) if isinstance(linear, Convolution) else reads


def _restricted(term: Term, rows: Mask, columns: Mask) -> Term:
    linear = term.map
    if isinstance(linear, Sparse):
        own = rows[linear.rows] & columns[linear.columns]
        places = _places(rows)[linear.rows[own]], _places(columns)[linear.columns[own]]
        like = Sparse(linear.weights[own], *places, int(rows.sum()), int(columns.sum()))
        return rearranged(term, itemgetter(own), like)
    if not isinstance(linear, Convolution):
        return rearranged(term, itemgetter(np.ix_(rows, columns)))
    kept = [mask.reshape(_blocks(linear, side), -1)[:, 0] for side, mask in enumerate((rows, columns))]
    if len(linear.weights) > 1:
        return rearranged(term, itemgetter(kept[0]))
    outer, inner = kept[::-1] if linear.transposed else kept
    return rearranged(term, lambda array: array[:, outer][:, :, inner])
