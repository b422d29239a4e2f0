"""Layers as products of two thinner ones."""

from __future__ import annotations

import numpy as np

from relucid.core.arrays import Floats
from relucid.formats.writers.editing import ModelEditor, set_attributes
from relucid.formats.writers.nodes import as_type
from relucid.graph.graph import Graph
from relucid.reduction.data import ReductionInputs
from relucid.reduction.draft import Draft
from relucid.reduction.layers import affine_operators, shared_terms, with_operators, with_term
from relucid.reduction.map_rules import rules_of
from relucid.reduction.model_layers import ModelLayer

_WINDOW_ATTRIBUTES = "auto_pad", "dilations", "kernel_shape", "pads", "strides"


def low_rank(draft: Draft, amount: float, job: ReductionInputs) -> Draft:
    """Each layer keeps the directions in which its outputs vary most, as many as leave `1 - amount` of its weights.

    The output layer is left whole if there is another, since it needs a direction for every output.
    """
    graph, editor = draft.graph, draft.editor()
    layers, operators = draft.places(graph), affine_operators(graph)
    shared = [uses for uses in shared_terms(graph) if rules_of(uses[0][2].map).as_matrix]
    moments = _output_moments(graph, job) if job.training is not None else {}
    for uses in shared[:-1] or shared:
        node, number, term = uses[0]
        matrix = term.map.weights.reshape(rules_of(term.map).output_channels, -1)
        rank = max(int((1 - amount) * matrix.size / sum(matrix.shape)), 1)
        if not amount or rank * sum(matrix.shape) >= matrix.size or layers[node.id, number].position is None:
            continue
        mean, covariance = np.zeros(len(matrix)), matrix @ matrix.T
        if moments and (sums := np.sum([moments[user.id] for user, _, _ in uses], axis=0))[-1, -1] > len(matrix):
            mean = sums[-1, :-1] / sums[-1, -1]
            covariance = sums[:-1, :-1] / sums[-1, -1] - np.outer(mean, mean)
        basis = np.linalg.eigh(covariance)[1][:, ::-1][:, :rank]
        first, shifts = basis.T @ matrix, mean - basis @ (basis.T @ mean)
        for node, number, _ in uses:
            product = (basis @ first).reshape(term.map.weights.shape)
            operators[node.id] = with_term(operators[node.id], number, product, shifts)
        for layer in dict.fromkeys(layers[node.id, number] for node, number, _ in uses):
            _write_factors(editor, layer, first, basis)
            layer.shift(editor, shifts, len(draft.values[layer.result].shape))
    return draft.edited(editor, with_operators(graph, operators))


def _output_moments(graph: Graph, job: ReductionInputs) -> dict[int, Floats]:
    """For each layer, the sum over samples and positions of y y^T, where y is its outputs before the bias, then 1."""
    moments: dict[int, Floats] = {}
    for values in job.batches(graph):
        for node, number, term in (use for uses in shared_terms(graph) for use in uses):
            source = values[node.sources[number]]
            outputs = term.suited_to(source).apply(source).reshape(rules_of(term.map).output_channels, -1)
            outputs = np.vstack([outputs, np.ones(outputs.shape[1])])
            moments[node.id] = moments.get(node.id, 0) + outputs @ outputs.T
    return moments


def _write_factors(editor: ModelEditor, layer: ModelLayer, first: Floats, second: Floats) -> None:
    """A new node applies the first matrix. The layer's own node applies the second, and keeps its bias."""
    assert layer.position is not None
    node, (_, *rest) = layer.node, layer.weights.shape
    first, second = first.reshape(-1, *rest), second.reshape(*second.shape, *[1] * (len(rest) - 1))
    editor.before(layer.index)
    layer.set_weights(editor, second)
    inputs = list(node.input[:2])
    inputs[layer.position] = editor.copy_of(inputs[layer.position], layer.stored(as_type(first, layer.weights.dtype)))
    if node.op_type == "Gemm" and editor.opset < 11:  # where it must have a bias
        inputs.append(editor.constant(np.zeros(1, layer.weights.dtype)))
    editor.set_input(layer.index, layer.operand, editor.emit_like(node, *inputs))
    applied = (*_WINDOW_ATTRIBUTES, "alpha", "transB" if layer.operand else "transA")
    set_attributes(editor.nodes[layer.index], **dict.fromkeys(applied))
