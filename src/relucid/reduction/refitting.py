"""Fitting the weights that pruning left to the values that the layers had before it."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from relucid.core.arrays import Array, Floats, Mask
from relucid.graph.graph import INPUT, Graph
from relucid.ops import Affine
from relucid.ops.maps import Convolution, Dense, LinearMap
from relucid.reduction.layers import with_operators, with_term

_RIDGE = 1e-3  # relative to the inputs' mean variance; it pulls towards the weights as they are
_ITERATIONS = 60


def is_matrix(linear: LinearMap) -> bool:
    """It applies one matrix, to its input or to each patch of it."""
    is_plain = isinstance(linear, Convolution) and len(linear.weights) == 1 and not linear.transposed
    return is_plain or isinstance(linear, Dense)


def as_matrix(linear: LinearMap) -> Floats:
    return linear.weights.reshape(linear.weights.shape[isinstance(linear, Convolution)], -1)


def patches(linear: LinearMap, inputs: Array) -> Array:
    """The columns that `as_matrix(linear)` is applied to."""
    if isinstance(linear, Convolution):
        inputs = linear.windows.unfold(inputs.reshape(-1, *linear.windows.image, inputs.shape[1]))
    return inputs.reshape(as_matrix(linear).shape[1], -1)


def refitted(graph: Graph, targets: Mapping[int, Array]) -> Graph:
    """Layer by layer, so that each makes up for what is left of the error. Weights that are zero stay so."""
    values, changed = {INPUT: targets[INPUT]}, {}
    for node in graph.nodes:
        op, inputs = node.op, [values[source] for source in node.sources]
        for number, term in enumerate(op.terms if isinstance(op, Affine) else ()):
            assert isinstance(op, Affine)
            if is_matrix(term.map) and (error := targets[node.id] - op.evaluate(*inputs)).any():
                matrix = as_matrix(term.map)
                change, shift = _regress(patches(term.map, inputs[number]), error.reshape(len(matrix), -1), matrix != 0)
                linear = term.map.with_weights((matrix + change).reshape(term.map.weights.shape))
                op = changed[node.id] = with_term(op, number, linear, np.repeat(shift, node.size // len(shift)))
        values[node.id] = op.evaluate(*inputs)
    return with_operators(graph, changed)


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
