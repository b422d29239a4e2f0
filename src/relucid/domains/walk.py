"""The interface of a domain, and the one walk forwards over a graph."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar, Generic, TypeVar

import numpy as np

from relucid.core.arrays import Floats, Mask
from relucid.core.budget import Budget
from relucid.domains.predicate import Predicate
from relucid.graph.graph import INPUT, Graph, Node
from relucid.ops import Activation, Affine, Coupled, Maximum
from relucid.ops.operator import open_units
from relucid.spec.problem import Gate

Value = TypeVar("Value")

_FLOAT_BYTES = 8


@dataclass(frozen=True, eq=False)
class Part(Generic[Value]):
    """One convex part of what a domain knows. Most domains have a single one."""

    predicate: Predicate
    values: dict[int, Value]  # of the nodes that are still needed
    phases: dict[int, Mask] = field(default_factory=dict)  # that each nonlinear node's units can have
    room: int = 1  # how many parts it may yet become
    share: float = 1.0  # of all the parts, by the splits that led to it
    is_settled: bool = False  # a search has no more interest in it, so the walk takes it no further

    def with_value(self, node: Node, value: Value, phases: Mask | None = None) -> Part[Value]:
        known = self.phases if phases is None else self.phases | {node.id: phases}
        return replace(self, values=self.values | {node.id: value}, phases=known)


class Domain(ABC, Generic[Value]):
    """An abstract domain on one graph. `Value` is what it knows of one node."""

    def __init__(self, graph: Graph, budget: Budget) -> None:
        self.graph, self.budget = graph, budget

    @abstractmethod
    def walk(self, inputs: Predicate) -> Iterator[Part[Value]]:
        """Parts whose union holds the last node's values on these inputs."""

    @abstractmethod
    def least(self, part: Part[Value]) -> Floats:
        """Lower bounds on the last node."""

    def least_so_far(self) -> Floats:
        """Lower bounds on the last node that hold on all the inputs of a walk, even if it is cut short."""
        return np.full(self.graph.sizes[self.graph.last], -np.inf)

    def refutes(self, part: Part[Value], goal: Gate) -> bool:
        """Whether the goal fails all over the part, if the last node gives its margins."""
        return bool(goal.value(self.least(part)) > 0)


class ForwardDomain(Domain[Value]):
    """A domain that takes the nodes in turn, with a rule for each kind of operator."""

    # At the peak of a step, it holds so many matrices of a node's elements by the predicate's variables.
    matrices_held: ClassVar[int] = 0

    @abstractmethod
    def start(self, inputs: Predicate) -> Part[Value]: ...

    @abstractmethod
    def affine(self, part: Part[Value], node: Node, op: Affine) -> Part[Value]: ...

    @abstractmethod
    def activation(self, part: Part[Value], node: Node, op: Activation) -> Iterable[Part[Value]]: ...

    @abstractmethod
    def maximum(self, part: Part[Value], node: Node, op: Maximum) -> Iterable[Part[Value]]: ...

    @abstractmethod
    def coupled(self, part: Part[Value], node: Node, op: Coupled) -> Iterable[Part[Value]]: ...

    def step(self, part: Part[Value], node: Node) -> Iterable[Part[Value]]:
        self.budget.check()
        elements = max(self.graph.sizes[each] for each in (node.id, *node.sources))
        self.budget.require(_FLOAT_BYTES * self.matrices_held * elements * len(part.predicate))
        parts = node.by_kind(_RulesForPart(self, part))
        # A part with no room becomes one at most. A generator that waits to give more would hold its layer's matrices.
        return list(parts) if part.room == 1 else parts

    def walk(self, inputs: Predicate) -> Iterator[Part[Value]]:
        """The parts at the end of the graph, depth first, so that few are held at once."""
        nodes = self.graph.nodes
        last_use = {INPUT: 0} | {source: position for position, node in enumerate(nodes) for source in node.sources}
        stack = [_consuming([self.start(inputs.under(self.budget))])]
        share, done = 0.0, ""
        while stack:
            part, position = next(stack[-1], None), len(stack) - 1
            if part is None:
                stack.pop()
            elif position == len(nodes) or part.is_settled:
                yield part
                share += part.share
                done = f", {share:.2%} of the parts done"
            else:
                self.budget.on_stage(f"node {position + 1} of {len(nodes)}{done}")
                needed = {node: value for node, value in part.values.items() if last_use[node] >= position}
                part = replace(part, values=needed)  # so the others are freed before the step
                stack.append(_consuming(self.step(part, nodes[position])))


@dataclass(frozen=True)
class _RulesForPart(Generic[Value]):
    """A domain's rules for the next node of one part."""

    domain: ForwardDomain[Value]
    part: Part[Value]

    def affine(self, node: Node, op: Affine) -> Iterable[Part[Value]]:
        return [self.domain.affine(self.part, node, op)]

    def activation(self, node: Node, op: Activation) -> Iterable[Part[Value]]:
        return self.domain.activation(self.part, node, op)

    def maximum(self, node: Node, op: Maximum) -> Iterable[Part[Value]]:
        return self.domain.maximum(self.part, node, op)

    def coupled(self, node: Node, op: Coupled) -> Iterable[Part[Value]]:
        return self.domain.coupled(self.part, node, op)


def _consuming(parts: Iterable[Part[Value]]) -> Iterator[Part[Value]]:
    """An iterator that lets go of what it has given, so that the walk holds no finished layers."""
    if not isinstance(parts, list):
        return iter(parts)
    return (parts.pop() for _ in range(len(parts)))


def unstable_counts(phases: dict[int, Mask]) -> list[int]:
    return [len(open_units(phases[node])) for node in sorted(phases)]


def merged_phases(known: dict[int, Mask], more: dict[int, Mask]) -> dict[int, Mask]:
    return known | {node: np.logical_or(mask, known.get(node, False)) for node, mask in more.items()}
