"""Gradients through a graph."""

import numpy as np

from relucid.basics.arrays import Array
from relucid.model.graph import INPUT, Graph
from relucid.ops import Activation, Affine

FLOOR = 1e-30


def softmax(values: Array, temperature: Array, axis: int) -> Array:
    weights = values - values.max(axis=axis, keepdims=True)
    weights /= temperature + FLOOR
    np.exp(np.maximum(weights, -30, out=weights), out=weights)
    weights /= weights.sum(axis=axis, keepdims=True)
    return weights


def input_gradient(graph: Graph, values: dict[int, Array], weights: Array, warmth: float) -> Array:
    """The gradient of `weights` times the last node. A maximum passes it by a softmax, so that losers learn too."""
    pending = {graph.last: weights}
    for node in reversed(graph.nodes):
        gradient, argument = pending.pop(node.id), values[node.sources[0]]
        if isinstance(node.op, Affine):
            parts = node.op.transpose(gradient)
        elif isinstance(node.op, Activation):
            parts = [gradient * node.op.derivative(argument)]
        else:
            shares = softmax(argument[node.op.groups], warmth * argument.std(axis=0), axis=1)
            parts = [node.op.scatter(shares * gradient[:, None])]
        for source, part in zip(node.sources, parts, strict=True):
            pending[source] = pending[source] + part if source in pending else part
    return np.nan_to_num(pending[INPUT], copy=False)
