"""Reading and rebuilding the layers of a graph."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.core.rounding import Reals, gamma
from relucid.graph.graph import Graph, Node
from relucid.ops import Affine, Operator
from relucid.ops.affine import Term
from relucid.ops.maps import Dense, LinearMap
from relucid.reduction.map_rules import rules_of

Place: TypeAlias = tuple[int, int]  # of a term: its node, and its number there

_DENSE_SHARE = 0.25


def learnt_terms(graph: Graph) -> Iterator[tuple[Node, int, Term]]:
    """The terms that hold a layer's weights, each with its node and its number there."""
    for node, op in graph.affine():
        yield from ((node, number, term) for number, term in enumerate(op.terms) if rules_of(term.map).is_learnt)


def trained_terms(graph: Graph) -> Iterator[tuple[Node, int, Term]]:
    """The `learnt_terms`, and those with `Scattered` maps."""
    for node, op in graph.affine():
        for number, term in enumerate(op.terms):
            if (rules := rules_of(term.map)).is_learnt or rules.origins is not None:
                yield node, number, term


def shared_terms(graph: Graph) -> list[list[tuple[Node, int, Term]]]:
    """The learnt terms, by the array of weights that they share. They must all change alike."""
    found: dict[int, list[tuple[Node, int, Term]]] = {}
    for node, number, term in learnt_terms(graph):
        found.setdefault(id(term.map.weights), []).append((node, number, term))
    return list(found.values())


def affine_operators(graph: Graph) -> dict[int, Affine]:
    return {node.id: op for node, op in graph.affine()}


def term_of(linear: LinearMap) -> Term:
    weights = Reals.of(linear.weights)
    return Term(linear.with_weights(weights.value), weights)


def with_term(op: Affine, number: int, weights: Floats, shifts: Floats) -> Affine:
    """The operator with other weights in one term, and with a shift added to each output channel."""
    terms = (*op.terms[:number], term_of(op.terms[number].map.with_weights(weights)), *op.terms[number + 1 :])
    return Affine(terms, Reals.of(op.bias.value + np.repeat(shifts, op.size // len(shifts))))


def with_operators(graph: Graph, operators: Mapping[int, Operator]) -> Graph:
    return graph.with_nodes(replace(node, op=operators.get(node.id, node.op)) for node in graph.nodes)


def with_matrices(graph: Graph) -> Graph:
    """Listed maps that are mostly full, as dense ones."""

    def filled(term: Term) -> Term:
        if rules_of(term.map).is_learnt or len(term.map.weights) < _DENSE_SHARE * math.prod(term.map.shape):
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


def after_layers(graph: Graph) -> set[int]:
    """The nodes that are layers, or depend on one."""
    found = {node.id for node, _, _ in trained_terms(graph)}
    for node in graph.nodes:
        if found.intersection(node.sources):
            found.add(node.id)
    return found


def hidden_layer_ends(graph: Graph) -> set[int]:
    """The last node of each run of nonlinear nodes, such as a ReLU and its pool, that lies between two layers."""
    before_layers = {node.id for node, _, _ in trained_terms(graph)}
    for node in reversed(graph.nodes):
        if node.id in before_layers:
            before_layers.update(node.sources)
    hidden, ends = before_layers & after_layers(graph), set[int]()
    uses = Counter(source for node in graph.nodes for source in node.sources)
    for node, op in graph.nonlinear():
        spells_a_product = op.as_activation and not op.as_activation.is_neuron
        if node.id in hidden and not spells_a_product:
            ends -= {source for source in node.sources if uses[source] == 1}
            ends.add(node.id)
    return ends
