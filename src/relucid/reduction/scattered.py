"""Layers whose weights the graph holds in pieces, or several times: recurrent ones, Einsums and sparse ones.

To train those, each entry in the graph must know which of the model's weights it is. So the model is imported once
more with those weights replaced by their own numbers, and the two graphs are compared.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.formats.writers.editing import ModelEditor
from relucid.formats.writers.layout import listed
from relucid.graph.graph import Graph
from relucid.ops.affine import Term
from relucid.reduction.layers import affine_operators, with_operators
from relucid.reduction.map_rules import NO_ORIGIN, Scattered, rules_of
from relucid.reduction.model_layers import ModelLayer


class ScatteredLayers:
    """Layers whose weights are spread over many nodes. The weights are numbered in one row, and a shared one once."""

    def __init__(self, layers: Sequence[ModelLayer]) -> None:
        self._numbers: dict[ModelLayer, Indices] = {}  # in the shape in which the model stores the layer's weights
        self._weights: Floats = np.zeros(0)
        starts: dict[str, int] = {}
        for layer in layers:
            stored = layer.stored(layer.weights)
            if layer.weights_name not in starts:
                starts[layer.weights_name] = len(self._weights)
                self._weights = np.append(self._weights, stored)
            self._numbers[layer] = starts[layer.weights_name] + np.arange(stored.size).reshape(stored.shape)

    def write_numbers(self, editor: ModelEditor) -> None:
        """Put each weight's number, counted from 1, in its place. Such a model is never written to a file."""
        for layer, numbers in self._numbers.items():
            assert layer.position is not None
            marks = np.where(self._weights[numbers] == 0, 0, numbers + 1.0)  # zeros have no entries in a sparse map
            editor.set_input(layer.index, layer.position, editor.constant(marks))

    def traced(self, graph: Graph, numbered: Graph) -> Graph:
        """The graph with `Scattered` maps. It stays as it is if the import did more than copy the weights."""
        if [(node.sources, node.size) for node in graph.nodes] != [
            (node.sources, node.size) for node in numbered.nodes
        ]:
            return graph
        operators, others = affine_operators(graph), affine_operators(numbered)
        for node, op in operators.items():
            terms = [self._traced_term(*pair) for pair in zip(op.terms, others[node].terms, strict=True)]
            if None in terms:
                return graph
            operators[node] = replace(op, terms=tuple(filter(None, terms)))
        return with_operators(graph, operators)

    def _traced_term(self, term: Term, numbered: Term) -> Term | None:
        if np.array_equal(term.map.weights, numbered.map.weights):
            return term
        term, numbers = listed(term), numbered.map.as_sparse().weights
        linear = term.map.as_sparse()
        if linear.weights.shape != numbers.shape:
            return None
        is_copy, origins = linear.weights != numbers, numbers.astype(np.intp) - 1
        if not np.allclose(linear.weights[is_copy], self._weights.take(origins[is_copy], mode="clip"), rtol=1e-3):
            return None
        origins[~is_copy] = NO_ORIGIN
        return Term(Scattered(linear.weights, linear.rows, linear.columns, *linear.shape, origins), term.weights)

    def write_weights(self, editor: ModelEditor, graph: Graph) -> None:
        """Give the layers the weights that the `Scattered` maps of a graph have."""
        weights = self._weights.copy()
        for term in (term for _, op in graph.affine() for term in op.terms):
            if (origins := rules_of(term.map).origins) is not None:
                weights[origins[origins != NO_ORIGIN]] = term.map.weights[origins != NO_ORIGIN]
        for layer, numbers in self._numbers.items():
            layer.set_weights(editor, layer.stored(weights[numbers]))
