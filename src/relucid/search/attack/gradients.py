"""Values and gradients through a graph, on NumPy arrays or on PyTorch tensors."""

import time
from collections.abc import Generator, Iterable, Iterator, Mapping

from relucid.core.arrays import Array
from relucid.core.tensors import namespace
from relucid.graph.graph import INPUT, Graph, Node
from relucid.search import heuristics

FLOOR = 1e-30  # added to a divisor that may be zero; it fits in a float32


def roundings(graph: Graph) -> list[Node]:
    """The quantizers whose argument a runtime rounds, in the graph's order."""
    return [node for node in graph.nodes if (quantizer := node.op.as_quantizer) and quantizer.reach]


def _with_pauses(work: Iterable[object]) -> Iterator[None]:
    """Go through `work`, and yield whenever that has taken a turn's time."""
    until = time.perf_counter() + heuristics.ATTACK_TURN_SECONDS
    for _ in work:
        if time.perf_counter() > until:
            yield None
            until = time.perf_counter() + heuristics.ATTACK_TURN_SECONDS


def values_in_turns(graph: Graph, points: Array) -> Generator[None, None, dict[int, Array]]:
    """`Graph.evaluate`, with pauses."""
    values = {INPUT: points}
    yield from _with_pauses(graph.evaluating(values))
    return values


def gradient_in_turns(
    graph: Graph, values: dict[int, Array], weights: Array, warmth: float, emphasis: Mapping[int, Array] | None = None
) -> Generator[None, None, Array]:
    """`input_gradient`, with pauses. `emphasis` has factors for the units of some quantizers."""
    pending = {graph.last: weights}
    yield from _with_pauses(_backwards(graph, values, pending, warmth, emphasis))
    return namespace(weights).nan_to_num(pending[INPUT])


def input_gradient(graph: Graph, values: dict[int, Array], weights: Array, warmth: float) -> Array:
    """[input, point]: the gradient of `weights`, [element, point], times the last node, at the nodes' `values`."""
    pending = {graph.last: weights}
    for _ in _backwards(graph, values, pending, warmth, None):
        pass
    return namespace(weights).nan_to_num(pending[INPUT])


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
