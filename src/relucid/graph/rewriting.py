"""The one way in which a graph becomes another: node by node, through a rule."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from relucid.core.arrays import Array, Indices, Shape
from relucid.graph.graph import INPUT, Graph, GraphBuilder, Node
from relucid.graph.network import Elements, Network

# It is given a node whose sources are already those of the new graph. It adds what stands for the node and returns
# that, or returns None to keep the node.
Rule: TypeAlias = Callable[[GraphBuilder, Node], int | None]


def keep(builder: GraphBuilder, node: Node) -> None:
    """The rule that changes nothing."""


def rewrite_into(builder: GraphBuilder, graph: Graph, rule: Rule = keep, new_input: int = INPUT) -> Indices:
    """Add a graph to a builder, with the node `new_input` for its input. Return the new id of each old one."""
    new_ids = np.full(max(graph.sizes) + 1, new_input, np.intp)
    for node in graph.nodes:
        moved = replace(node, sources=tuple(new_ids[list(node.sources)].tolist()))
        new = rule(builder, moved)
        new_ids[node.id] = builder.add(moved.op, *moved.sources, shape=node.shape) if new is None else new
    return new_ids


def renamed(elements: Elements, new_ids: Indices) -> Elements:
    return Elements(new_ids[elements.nodes], elements.positions)


def rewritten(network: Network, rule: Rule = keep, prefix: Callable[[GraphBuilder], int] | None = None) -> Network:
    """A network's own graph through a rule, behind whatever `prefix` adds and returns. X is still the input itself."""
    builder = GraphBuilder(network.graph.input_shape)
    new_ids = rewrite_into(builder, network.graph, rule, prefix(builder) if prefix else INPUT)
    variables = {name: each if name == "X" else renamed(each, new_ids) for name, each in network.variables.items()}
    second_from = network.second_from and int(new_ids[: network.second_from].max()) + 1
    return replace(network, graph=builder.build(), variables=variables, second_from=second_from)


@dataclass(frozen=True, eq=False)
class _WrappedReplay:
    """A class and no closure, so that it can be sent to another process."""

    before: Callable[[Array], Array]
    model: Callable[[Array], Array]
    after: Callable[[Array], Array]

    @property
    def input_shapes(self) -> dict[str, Shape]:
        """The model's own inputs by name, as its session has them."""
        return getattr(self.model, "input_shapes", {})

    def __call__(self, inputs: Array) -> Array:
        return self.after(self.model(self.before(inputs)))


def with_replays_between(
    network: Network, before: Callable[[Array], Array] = np.asarray, after: Callable[[Array], Array] = np.asarray
) -> Network:
    """For a graph that has gained steps before or after the user's model: its runtimes, with the same steps."""
    return replace(
        network,
        replay=network.replay and _WrappedReplay(before, network.replay, after),
        replay_as_written=network.replay_as_written and _WrappedReplay(before, network.replay_as_written, after),
    )


def over_the_reals(graph: Graph) -> Graph:
    """The same graph with no runtime's rounding."""
    return graph.with_nodes(replace(node, op=node.op.over_the_reals()) for node in graph.nodes)
