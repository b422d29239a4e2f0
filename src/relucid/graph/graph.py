"""The computation graph: an immutable DAG of tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from relucid.core.arrays import Array, Shape
from relucid.core.rounding import gamma
from relucid.ops import Affine, Nonlinear, Operator
from relucid.ops.operator import Outcome, RulesByKind

if TYPE_CHECKING:
    from relucid.ops.product import Product

INPUT = 0  # the id of the input tensor


@dataclass(frozen=True, eq=False)
class Node:
    """A tensor of this shape. Values and bounds list its elements in row-major order."""

    id: int
    op: Operator
    sources: tuple[int, ...]
    shape: Shape

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    def by_kind(self, rules: RulesByKind[Node, Outcome]) -> Outcome:
        return self.op.by_kind(rules, self)


def product_of(node: Node) -> Product | None:
    """The product of its last two sources that a node is, spelt or not."""
    affine = node.op.as_affine
    return affine.spelt_product if affine else node.op.as_product


@dataclass(frozen=True, eq=False)
class Graph:
    """`nodes` are in topological order, and their ids rise."""

    input_shape: Shape
    nodes: tuple[Node, ...]

    @cached_property
    def input_size(self) -> int:
        return math.prod(self.input_shape)

    @cached_property
    def shapes(self) -> dict[int, Shape]:
        return {INPUT: self.input_shape} | {node.id: node.shape for node in self.nodes}

    @cached_property
    def sizes(self) -> dict[int, int]:
        return {INPUT: self.input_size} | {node.id: node.size for node in self.nodes}

    @property
    def last(self) -> int:
        return self.nodes[-1].id

    @cached_property
    def last_readers(self) -> dict[int, int]:
        return {source: node.id for node in self.nodes for source in node.sources}

    def last_read_by(self, node: Node) -> set[int]:
        """The sources of a node that no later node reads, so that a forward pass can free them."""
        return {source for source in node.sources if self.last_readers[source] == node.id}

    def with_nodes(self, nodes: Iterable[Node]) -> Graph:
        return Graph(self.input_shape, tuple(nodes))

    def affine(self) -> Iterator[tuple[Node, Affine]]:
        return ((node, op) for node in self.nodes if (op := node.op.as_affine))

    def nonlinear(self) -> Iterator[tuple[Node, Nonlinear]]:
        """The nodes whose units have phases to branch on."""
        return ((node, op) for node in self.nodes if (op := node.op.as_activation or node.op.as_maximum))

    @property
    def is_piecewise_linear(self) -> bool:
        return all(node.op.is_piecewise_linear for node in self.nodes)

    @property
    def has_coupled(self) -> bool:
        return any(node.op.as_coupled for node in self.nodes)

    @property
    def has_steps(self) -> bool:
        return not all(node.op.is_continuous for node in self.nodes)

    @property
    def has_dynamic_steps(self) -> bool:
        return any(op.is_dynamic_quantizer for _, op in self.affine())

    @cached_property
    def may_wrap(self) -> bool:
        return any(op.may_wrap for _, op in self.affine())

    @cached_property
    def gamma(self) -> float:
        """A relative error that covers the longest chain of sums in a pass over this graph, in either direction."""
        longest = max([*self.sizes.values(), *(node.op.longest_sum for node in self.nodes)])
        return gamma(2 * longest + 4 * sum(len(node.sources) for node in self.nodes))

    @cached_property
    def column_cost(self) -> int:
        """The elements of working memory that each column of a batch takes at the widest node."""
        return max([*self.sizes.values(), *(node.op.column_cost for node in self.nodes)])

    @cached_property
    def products(self) -> int:
        """About how many products the affine nodes sum, at one point."""
        return sum(node.size * op.fan_in for node, op in self.affine())

    def evaluate(self, inputs: Array) -> dict[int, Array]:
        """Every node's value, as [element, batch], on inputs of that form and in their number type."""
        values = {INPUT: inputs}
        for _ in self.evaluating(values):
            pass
        return values

    def evaluating(self, values: dict[int, Array]) -> Iterator[Node]:
        """`evaluate` a node at a time, into `values`, which begins with the inputs."""
        for node in self.nodes:
            values[node.id] = node.op.evaluate(*(values[source] for source in node.sources))
            yield node

    def gradients(
        self,
        values: Mapping[int, Array],
        weights: Array,
        warmth: float = 0.0,
        adjusted: Callable[[Node, Array, Array], Array] | None = None,
    ) -> Iterator[tuple[int, Array]]:
        """The gradient of `weights` times the last node, on each node from the last back to the inputs.

        Arrays are [element, point], and `warmth` is as for `Operator.gradient`. Given a node, the gradient on it and
        the part of that for its first source, `adjusted` gives the part to pass on.
        """
        pending = {self.last: weights}
        for node in reversed(self.nodes):
            yield node.id, (gradient := pending.pop(node.id))
            parts = node.op.gradient([values[source] for source in node.sources], gradient, warmth)
            if adjusted:
                parts[0] = adjusted(node, gradient, parts[0])
            for source, part in zip(node.sources, parts, strict=True):
                pending[source] = pending[source] + part if source in pending else part
        yield INPUT, pending[INPUT]

    def ending_in(self, op: Affine, sources: tuple[int, ...]) -> Graph:
        """This graph with one more node, and without the nodes that the new one does not need."""
        return self.with_nodes([*self.part_for(sources).nodes, Node(max(self.sizes) + 1, op, sources, (op.size,))])

    def part_for(self, ids: Iterable[int]) -> Graph:
        """These nodes, and those that they need."""
        kept, needed = [], set(ids)
        for node in reversed(self.nodes):
            if node.id in needed:
                kept.append(node)
                needed.update(node.sources)
        return self.with_nodes(reversed(kept))


class GraphBuilder:
    """Node number k is `nodes[k - 1]`."""

    def __init__(self, input_shape: Shape) -> None:
        self.shapes, self.sizes = [input_shape], [math.prod(input_shape)]
        self.nodes: list[Node] = []

    def add(self, op: Operator, *sources: int, shape: Shape | None = None) -> int:
        if shape is None:
            shape = op.output_shape(*(self.shapes[source] for source in sources))
        self.nodes.append(Node(len(self.sizes), op, sources, shape))
        self.shapes.append(shape)
        self.sizes.append(math.prod(shape))
        return self.nodes[-1].id

    def build(self) -> Graph:
        return Graph(self.shapes[INPUT], tuple(self.nodes))
