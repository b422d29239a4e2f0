"""Values and gradients through a graph, on NumPy arrays or on PyTorch tensors."""

import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import TypeVar

from relucid.core.arrays import Array
from relucid.core.tensors import namespace
from relucid.graph.graph import INPUT, Graph, Node
from relucid.search import heuristics

Step = TypeVar("Step")

FLOOR = 1e-30  # added to a divisor that may be zero; it fits in a float32


def roundings(graph: Graph) -> list[Node]:
    """The quantizers whose argument a runtime rounds, in the graph's order."""
    return [node for node in graph.nodes if (quantizer := node.op.as_quantizer) and quantizer.reach]


def _with_pauses(work: Iterable[Step]) -> Generator[None, None, Step]:
    """Go through `work`, and yield whenever that has taken a turn's time. The result is its last step."""
    until = time.perf_counter() + heuristics.ATTACK_TURN_SECONDS
    for step in work:  # noqa: B007
        if time.perf_counter() > until:
            yield None
            until = time.perf_counter() + heuristics.ATTACK_TURN_SECONDS
    return step


def values_in_turns(graph: Graph, points: Array) -> Generator[None, None, dict[int, Array]]:
    """`Graph.evaluate`, with pauses."""
    values = {INPUT: points}
    yield from _with_pauses(graph.evaluating(values))
    return values


def gradient_in_turns(
    graph: Graph, values: dict[int, Array], weights: Array, warmth: float, emphasis: Mapping[int, Array] | None = None
) -> Generator[None, None, Array]:
    """`input_gradient`, with pauses. `emphasis` has factors for the units of some quantizers."""
    _, gradient = yield from _with_pauses(_gradients(graph, values, weights, warmth, emphasis))
    return namespace(weights).nan_to_num(gradient)


def input_gradient(graph: Graph, values: dict[int, Array], weights: Array, warmth: float) -> Array:
    """[input, point]: the gradient of `weights`, [element, point], times the last node, at the nodes' `values`."""
    ((_, gradient),) = deque(_gradients(graph, values, weights, warmth, None), maxlen=1)
    return namespace(weights).nan_to_num(gradient)


def _gradients(
    graph: Graph, values: dict[int, Array], weights: Array, warmth: float, emphasis: Mapping[int, Array] | None
) -> Iterator[tuple[int, Array]]:
    """`Graph.gradients`, in which a quantizer's unit counts by how near it is to a jump: only then can it gain."""
    first_rounding = roundings(graph)[:1]

    def near_jumps(node: Node, _: Array, part: Array) -> Array:
        if quantizer := node.op.as_quantizer:
            argument = values[node.sources[0]]
            if node in first_rounding:
                part *= quantizer.nearness_to_a_jump(argument, heuristics.FIRST_JUMP_WIDTH + warmth)
            elif emphasis and node.id in emphasis:
                part *= quantizer.nearness_to_a_jump(argument, heuristics.LATER_JUMP_WIDTH + warmth) * emphasis[node.id]
        return part

    return graph.gradients(values, weights, warmth, near_jumps)
