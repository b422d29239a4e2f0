"""Gradients through a graph."""

from collections.abc import Iterator, Mapping

import numpy as np

from relucid.core.arrays import Array
from relucid.graph.graph import INPUT, Graph, Node
from relucid.search import heuristics

FLOOR = 1e-30  # added to a divisor that may be zero; it fits in a float32


def roundings(graph: Graph) -> list[Node]:
    """The quantizers whose argument a runtime rounds, in the graph's order."""
    return [node for node in graph.nodes if (quantizer := node.op.as_quantizer) and quantizer.reach]


def input_gradient(
    graph: Graph, values: dict[int, Array], weights: Array, warmth: float, emphasis: Mapping[int, Array] | None = None
) -> Array:
    """[input, point]: the gradient of `weights`, [element, point], times the last node, at the nodes' `values`."""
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
    """`emphasis` has factors for the units of some quantizers."""
    first_rounding = roundings(graph)[:1]
    for node in reversed(graph.nodes):
        gradient, argument = pending.pop(node.id), values[node.sources[0]]
        yield node, gradient
        parts = node.op.gradient([values[source] for source in node.sources], gradient, warmth)
        if quantizer := node.op.as_quantizer:  # only a unit near a jump gains from a small move
            if node in first_rounding:
                parts[0] *= quantizer.nearness_to_a_jump(argument, heuristics.FIRST_JUMP_WIDTH + warmth)
            elif emphasis and node.id in emphasis:
                parts[0] *= (
                    quantizer.nearness_to_a_jump(argument, heuristics.LATER_JUMP_WIDTH + warmth) * emphasis[node.id]
                )
        for source, part in zip(node.sources, parts, strict=True):
            pending[source] = pending[source] + part if source in pending else part
