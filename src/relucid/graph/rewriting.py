"""The one way in which a graph becomes another: node by node, through a rule."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from relucid.core.arrays import Indices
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


def over_the_reals(graph: Graph) -> Graph:
    """The same graph with no runtime's rounding."""
    return graph.with_nodes(replace(node, op=node.op.over_the_reals()) for node in graph.nodes)
