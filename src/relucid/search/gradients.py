"""Gradients through a graph."""

from collections.abc import Iterator, Mapping

import numpy as np

from relucid.basics.arrays import Array
from relucid.model.graph import INPUT, Graph, Node
from relucid.ops import Activation, Affine, Staircase

FLOOR = 1e-30
_FIRST_JUMP_WIDTH, _LATER_JUMP_WIDTH = 0.07, 0.15  # in steps; past the first layer, moves are larger
_REACH = 8  # of an element over the region, in standard deviations over a batch


def softmax(values: Array, temperature: Array, axis: int) -> Array:
    weights = values - values.max(axis=axis, keepdims=True)
    weights /= temperature + FLOOR
    np.exp(np.maximum(weights, -30, out=weights), out=weights)
    weights /= weights.sum(axis=axis, keepdims=True)
    return weights


def roundings(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if isinstance(node.op, Staircase) and node.op.reach]


def input_gradient(
    graph: Graph, values: dict[int, Array], weights: Array, warmth: float, emphasis: Mapping[int, Array] | None = None
) -> Array:
    """The gradient of `weights` times the last node, on the inputs."""
    pending = {graph.last: weights}
    for _ in _backwards(graph, values, pending, warmth, emphasis):
        pass
    return np.nan_to_num(pending[INPUT], copy=False)


def gradients(graph: Graph, values: dict[int, Array], weights: Array, warmth: float) -> Iterator[tuple[Node, Array]]:
    """The gradient of `weights` times the last node, on each node from the last to the first."""
    return _backwards(graph, values, {graph.last: weights}, warmth, None)


def _backwards(
    graph: Graph,
    values: dict[int, Array],
    pending: dict[int, Array],
    warmth: float,
    emphasis: Mapping[int, Array] | None,
) -> Iterator[tuple[Node, Array]]:
    """A maximum passes its gradient by a softmax, so that losers learn too.

    `emphasis` has factors for the units of some quantizers.
    """
    first_rounding = roundings(graph)[:1]
    for node in reversed(graph.nodes):
        gradient, argument = pending.pop(node.id), values[node.sources[0]]
        yield node, gradient
        if isinstance(node.op, Affine):
            parts = node.op.transpose(gradient)
        elif isinstance(node.op, Activation):
            parts = [gradient * node.op.derivative(argument)]
            # Only a unit near a jump gains from a small move.
            if isinstance(node.op, Staircase) and node in first_rounding:
                parts[0] *= node.op.nearness_to_a_jump(argument, _FIRST_JUMP_WIDTH + warmth)
            elif isinstance(node.op, Staircase) and emphasis and node.id in emphasis:
                parts[0] *= node.op.nearness_to_a_jump(argument, _LATER_JUMP_WIDTH + warmth) * emphasis[node.id]
        else:
            # In a small region, only candidates that are close to the winner can overtake it.
            spread = np.minimum(argument.std(axis=0), _REACH * argument.std(axis=1).mean())
            shares = softmax(argument[node.op.groups], warmth * spread, axis=1)
            parts = [node.op.scatter(shares * gradient[:, None])]
        for source, part in zip(node.sources, parts, strict=True):
            pending[source] = pending[source] + part if source in pending else part
