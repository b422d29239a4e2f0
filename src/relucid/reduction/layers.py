"""Reading and rebuilding the layers of a graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.rounding import Reals
from relucid.formats.writers.layout import compact, convolution_shapes, output_shape, row_table
from relucid.graph.graph import INPUT, Graph, GraphBuilder, Node
from relucid.ops import Affine, Operator
from relucid.ops.affine import Term
from relucid.ops.maps import Convolution, Dense, LinearMap, Sparse


def is_learnt(linear: LinearMap) -> bool:
    """It holds a layer's weights, and does more than move, scale, add up or average elements."""
    if not isinstance(linear, Sparse):
        return True
    sizes = np.abs(row_table(linear)[1])
    return bool(((sizes != 0) & (sizes != sizes.max(axis=1, keepdims=True))).any())


def learnt_terms(graph: Graph) -> Iterator[tuple[Node, int, Term]]:
    """Each with its node and its number there."""
    for node in graph.nodes:
        if isinstance(node.op, Affine):
            yield from ((node, number, term) for number, term in enumerate(node.op.terms) if is_learnt(term.map))


def channel_count(linear: LinearMap) -> int:
    return output_shape(linear, linear.shape[1:])[0]


def count_units(graph: Graph) -> int:
    return sum(node.size for node, _ in graph.nonlinear())


def count_parameters(graph: Graph) -> int:
    """The weights and biases that are not zero."""
    terms = list(learnt_terms(graph))
    biases = {
        node.id: compact(node.op.bias.value, (channel_count(term.map), node.size // channel_count(term.map)))
        for node, _, term in terms
        if isinstance(node.op, Affine)
    }
    return int(sum(map(np.count_nonzero, [*biases.values(), *(term.map.weights for _, _, term in terms)])))


def term_of(linear: LinearMap) -> Term:
    weights = Reals.of(linear.weights)
    return Term(linear.with_weights(weights.value), weights)


def rearranged(term: Term, rearrange: Callable[[Array], Array], like: LinearMap | None = None) -> Term:
    """A term whose weights are picked from this one's, and so stay exact."""
    weights = term.weights.rearranged(rearrange)
    return Term((like or term.map).with_weights(weights.value), weights)


def selection(positions: Indices, size: int) -> Affine:
    count = len(positions)
    picks = Sparse(np.ones(count), np.arange(count), positions, count, size)
    return Affine((term_of(picks),), Reals.of(np.zeros(count)), only_moves=True)


def with_term(op: Affine, number: int, linear: LinearMap, shift: Floats | float = 0.0) -> Affine:
    terms = (*op.terms[:number], term_of(linear), *op.terms[number + 1 :])
    return Affine(terms, Reals.of(op.bias.value + shift))


def with_operators(graph: Graph, operators: Mapping[int, Operator]) -> Graph:
    return graph.with_nodes(replace(node, op=operators.get(node.id, node.op)) for node in graph.nodes)


def rebuilt(graph: Graph, add: Callable[[GraphBuilder, Node], int | None]) -> Graph:
    """`add` gets each node with its sources renamed, and returns the node that replaces it, or None to keep it."""
    builder, renamed = GraphBuilder(graph.input_shape), {INPUT: INPUT}
    for node in graph.nodes:
        own = replace(node, sources=tuple(renamed[source] for source in node.sources))
        new = add(builder, own)
        renamed[node.id] = builder.add(own.op, *own.sources) if new is None else new
    last = builder.nodes[renamed[graph.last] - 1]
    assert isinstance(last.op, Affine)
    return builder.build().ending_in(last.op, last.sources)


def uses(graph: Graph) -> Counter[int]:
    return Counter(source for node in graph.nodes for source in node.sources)


def whole_channels(mask: Mask, channels: int) -> Mask:
    """Every element of each channel that has one in `mask`."""
    return np.repeat(mask.reshape(channels, -1).any(axis=1), len(mask) // channels)


def channel_means(values: Floats, channels: int) -> Floats:
    return np.repeat(values.reshape(channels, -1).mean(axis=1), len(values) // channels)


def per_filter(convolution: Convolution, values: Array, side: int) -> Array:
    """A value for each output (`side` 0) or input (1) channel, in a shape that broadcasts against the weights."""
    groups = len(convolution.weights)
    return values.reshape(groups, -1, 1, 1) if side == convolution.transposed else values.reshape(groups, 1, -1, 1)


def without_inputs(term: Term, gone: Mask) -> Term:
    """The term with no weight on these inputs. A convolution loses only the channels that are gone altogether."""
    linear = term.map
    if isinstance(linear, Convolution):
        gone = per_filter(linear, gone.reshape(convolution_shapes(linear)[1][0], -1).min(axis=1), side=1)
    elif isinstance(linear, Sparse):
        gone = gone[linear.columns]
    else:
        assert isinstance(linear, Dense)
    return rearranged(term, lambda array: np.where(gone, 0, array)) if gone.any() else term
