"""The computation graph: an immutable DAG of flat vectors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from relucid.basics.arrays import Array
from relucid.basics.rounding import gamma
from relucid.ops import Activation, Affine, Maximum, Nonlinear, Operator, Smooth

INPUT = 0  # the id of the input vector


@dataclass(frozen=True, eq=False)
class Node:
    id: int
    op: Operator
    sources: tuple[int, ...]
    size: int


@dataclass(frozen=True, eq=False)
class Graph:
    """`nodes` are in topological order, and their ids rise."""

    input_size: int
    nodes: tuple[Node, ...]

    @cached_property
    def sizes(self) -> dict[int, int]:
        return {INPUT: self.input_size} | {node.id: node.size for node in self.nodes}

    @property
    def last(self) -> int:
        return self.nodes[-1].id

    def nonlinear(self) -> Iterator[tuple[Node, Nonlinear]]:
        return ((node, node.op) for node in self.nodes if not isinstance(node.op, Affine))

    @property
    def is_piecewise_linear(self) -> bool:
        return not any(isinstance(node.op, Smooth) for node in self.nodes)

    @property
    def has_steps(self) -> bool:
        return any(isinstance(node.op, Activation) and not node.op.is_continuous for node in self.nodes)

    @property
    def has_dynamic_steps(self) -> bool:
        """A quantizer whose step depends on the input is known only by its error, far above any underflow's."""
        return any(isinstance(node.op, Affine) and node.op.execution.underflow > 1e-3 for node in self.nodes)

    @cached_property
    def gamma(self) -> float:
        """A relative error that covers the longest chain of sums in a pass over this graph, in either direction."""
        longest = max(self.sizes.values())
        for node in self.nodes:
            if isinstance(node.op, Affine):
                longest = max(longest, node.op.longest_sum)
            elif isinstance(node.op, Maximum):
                longest = max(longest, node.op.groups.size)
        return gamma(2 * longest + 4 * sum(len(node.sources) for node in self.nodes))

    @cached_property
    def column_cost(self) -> int:
        """The elements of working memory that each column of a batch takes at the widest node."""
        costs = list(self.sizes.values())
        for node in self.nodes:
            if isinstance(node.op, Affine):
                costs += [term.map.column_cost for term in node.op.terms]
            elif isinstance(node.op, Maximum):
                costs.append(node.op.groups.size)
        return max(costs)

    def evaluate(self, inputs: Array) -> dict[int, Array]:
        """Every node's value on a batch of inputs, in their number type."""
        values = {INPUT: inputs}
        for node in self.nodes:
            values[node.id] = node.op.evaluate(*(values[source] for source in node.sources))
        return values

    def ending_in(self, op: Affine, sources: tuple[int, ...]) -> Graph:
        """This graph with one more node, and without the nodes that the new one does not need."""
        kept = [Node(max(self.sizes) + 1, op, sources, op.size)]
        needed = set(sources)
        for node in reversed(self.nodes):
            if node.id in needed:
                kept.append(node)
                needed.update(node.sources)
        return Graph(self.input_size, tuple(reversed(kept)))


class GraphBuilder:
    def __init__(self, input_size: int) -> None:
        self.sizes = [input_size]
        self.nodes: list[Node] = []

    def add(self, op: Operator, *sources: int) -> int:
        if isinstance(op, Affine):
            size = op.size
        else:
            size = len(op.groups) if isinstance(op, Maximum) else self.sizes[sources[0]]
        self.nodes.append(Node(len(self.sizes), op, sources, size))
        self.sizes.append(size)
        return self.nodes[-1].id

    def build(self) -> Graph:
        return Graph(self.sizes[INPUT], tuple(self.nodes))
