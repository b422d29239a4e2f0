"""Reading and rebuilding the layers of a graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.rounding import Reals
from relucid.formats.writers.layout import compact
from relucid.graph.graph import Graph, GraphBuilder, Node
from relucid.graph.rewriting import Rule, rewrite_into
from relucid.ops import Affine, Operator
from relucid.ops.affine import Term
from relucid.ops.maps import LinearMap, Sparse
from relucid.reduction.map_rules import rearranged, rules_of


def learnt_terms(graph: Graph) -> Iterator[tuple[Node, int, Term]]:
    """Each with its node and its number there."""
    for node, op in graph.affine():
        yield from ((node, number, term) for number, term in enumerate(op.terms) if rules_of(term.map).is_learnt)


def count_units(graph: Graph) -> int:
    return sum(node.size for node, _ in graph.nonlinear())


def count_parameters(graph: Graph) -> int:
    """The weights and biases that are not zero."""
    weights, biases, operators = [], {}, {node.id: op for node, op in graph.affine()}
    for node, _, term in learnt_terms(graph):
        channels = rules_of(term.map).output_channels
        biases[node.id] = compact(operators[node.id].bias.value, (channels, node.size // channels))
        weights.append(term.map.weights)
    return int(sum(map(np.count_nonzero, [*biases.values(), *weights])))


def term_of(linear: LinearMap) -> Term:
    weights = Reals.of(linear.weights)
    return Term(linear.with_weights(weights.value), weights)


def selection(positions: Indices, size: int) -> Affine:
    count = len(positions)
    picks = Sparse(np.ones(count), np.arange(count), positions, count, size)
    return Affine((term_of(picks),), Reals.of(np.zeros(count)), only_moves=True)


def with_term(op: Affine, number: int, linear: LinearMap, shift: Floats | float = 0.0) -> Affine:
    terms = (*op.terms[:number], term_of(linear), *op.terms[number + 1 :])
    return Affine(terms, Reals.of(op.bias.value + shift))


def with_operators(graph: Graph, operators: Mapping[int, Operator]) -> Graph:
    return graph.with_nodes(replace(node, op=operators.get(node.id, node.op)) for node in graph.nodes)


def rewritten_layers(graph: Graph, rule: Rule) -> Graph:
    """The graph through a rule, without the nodes that its last one then no longer needs."""
    builder = GraphBuilder(graph.input_shape)
    last = int(rewrite_into(builder, graph, rule)[graph.last])
    needed = {last}
    for node in reversed(builder.nodes):
        if node.id in needed:
            needed.update(node.sources)
    return graph.with_nodes(node for node in builder.nodes if node.id in needed)


def uses(graph: Graph) -> Counter[int]:
    return Counter(source for node in graph.nodes for source in node.sources)


def channel_means(values: Floats, channels: int) -> Floats:
    return np.repeat(values.reshape(channels, -1).mean(axis=1), len(values) // channels)


def without_inputs(term: Term, gone: Mask) -> Term:
    """The term with no weight on these inputs. A convolution loses only the channels that are gone altogether."""
    gone = rules_of(term.map).weights_on(gone)
    return rearranged(term, lambda array: np.where(gone, 0, array)) if gone.any() else term
