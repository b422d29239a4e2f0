"""Fitting the weights that pruning left to the values that the layers had before it."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from relucid.core.arrays import Array, Floats, Mask
from relucid.graph.graph import INPUT, Graph
from relucid.ops import Affine
from relucid.reduction.layers import with_operators, with_term
from relucid.reduction.map_rules import rules_of

_RIDGE = 1e-3  # relative to the inputs' mean variance; it pulls towards the weights as they are
_ITERATIONS = 60


def refitted(graph: Graph, targets: Mapping[int, Array]) -> Graph:
    """Layer by layer, so that each makes up for what is left of the error. Weights that are zero stay so."""
    values, changed = {INPUT: targets[INPUT]}, {}
    for node in graph.nodes:
        op, inputs = node.op, [values[source] for source in node.sources]
        if affine := op.as_affine:
            op = changed[node.id] = _refitted_layer(affine, inputs, targets[node.id])
        values[node.id] = op.evaluate(*inputs)
    return with_operators(graph, changed)


def _refitted_layer(op: Affine, inputs: list[Array], target: Array) -> Affine:
    for number, term in enumerate(op.terms):
        form = rules_of(term.map).as_matrix
        if form and (error := target - op.evaluate(*inputs)).any():
            matrix = form.matrix
            change, shift = _regress(form.patches(inputs[number]), error.reshape(len(matrix), -1), matrix != 0)
            linear = term.map.with_weights((matrix + change).reshape(term.map.weights.shape))
            op = with_term(op, number, linear, np.repeat(shift, op.size // len(shift)))
    return op


def _regress(inputs: Array, outputs: Array, allowed: Mask) -> tuple[Floats, Floats]:
    """Ridge regression in which each row has its own set of inputs, by conjugate gradients on all rows at once."""
    used = allowed.max(axis=0)
    inputs, allowed = inputs[used], allowed[:, used]
    mean = inputs.mean(axis=1, keepdims=True)
    centred = inputs - mean
    residual = (outputs @ centred.T) * allowed.astype(float)
    gram = centred @ centred.T if len(centred) <= centred.shape[1] else None
    ridge = _RIDGE * float(np.square(centred).sum()) / max(len(centred), 1)
    solution, direction, size = np.zeros(allowed.shape), residual, np.square(residual).sum(axis=1, keepdims=True)
    for _ in range(_ITERATIONS):
        image = (direction @ centred @ centred.T if gram is None else direction @ gram) * allowed + ridge * direction
        step = _ratio(size, (direction * image).sum(axis=1, keepdims=True))
        solution, residual = solution + step * direction, residual - step * image
        size, previous = np.square(residual).sum(axis=1, keepdims=True), size
        direction = residual + _ratio(size, previous) * direction
    change = np.zeros((len(allowed), len(used)))
    change[:, used] = solution
    return change, outputs.mean(axis=1) - (solution @ mean)[:, 0]


def _ratio(above: Floats, below: Floats) -> Floats:
    return np.divide(above, below, out=np.zeros_like(above), where=below > 0)
