"""Quantities as one graph, in which each call of a network is a single node."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property, reduce

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.core.budget import Budget
from relucid.core.errors import InputError, Undecided
from relucid.expressions.calls import Invocation
from relucid.expressions.quantity import Quantity, Unknowns, ancestry
from relucid.formats.onnx.values import Tensor, TensorBuilder, elements_of
from relucid.graph.graph import INPUT, Graph, Node
from relucid.graph.network import Elements, Network
from relucid.ops import Affine, Operator
from relucid.ops.equality import are_equal
from relucid.ops.maps import Sparse
from relucid.spec.box import Box
from relucid.spec.ends import Ends
from relucid.spec.formula import ONE, ZERO, InputLimits, Property, all_of

Place = tuple[int, int]  # a node, and a position in it

# An exact linear form reaches back through at most so many nodes in a row, each of at most so many weights.
# The digits of its own weights grow with each.
_LONGEST_EXACT_CHAIN, _MOST_EXACT_WEIGHTS = 8, 2**16


class _SharingBuilder(TensorBuilder):
    """What is written twice becomes one node, so that `f(x) - f(x)` is zero and costs one call."""

    def __init__(self, size: int) -> None:
        super().__init__((size,), np.dtype(float))
        self._known: dict[tuple[object, ...], list[Node]] = {}

    def add(self, op: Operator, *sources: int, shape: tuple[int, ...] | None = None) -> int:
        alike = self._known.setdefault((sources, _fingerprint(op)), [])
        for node in alike:
            if isinstance(op, Invocation) or are_equal(node.op, op):
                return node.id
        number = super().add(op, *sources, shape=shape)
        alike.append(self.nodes[-1])
        return number


def _starts(groups: Sequence[Unknowns]) -> list[int]:
    """Where each group begins among all the variables, and then their number."""
    return list(itertools.accumulate((group.size for group in groups), initial=0))


def _entry_count(op: Affine) -> int:
    return sum(len(term.map.rows) if isinstance(term.map, Sparse) else op.size * term.map.fan_in for term in op.terms)


def _fingerprint(op: Operator) -> object:
    """Equal operators have the same one, and few others do."""
    if isinstance(op, Invocation):
        return op.network
    if product := op.as_product:
        return hash((product.left.index.tobytes(), product.right.index.tobytes()))
    if not (affine := op.as_affine):
        return hash(maximum.groups.tobytes()) if (maximum := op.as_maximum) else type(op)
    if _entry_count(affine) > _MOST_EXACT_WEIGHTS:
        return affine.size
    entries = (part.tobytes() for term in affine.terms for part in term.map.entries())
    return hash((affine.bias.value.tobytes(), *entries))


@dataclass(frozen=True, eq=False)
class Program:
    """The graph's input is the variables of `groups`, one group after another."""

    graph: Graph
    groups: Sequence[Unknowns]
    tensors: Mapping[int, Tensor]  # for the serial of each quantity that was asked for
    _rows: dict[int, list[list[tuple[Place, Fraction]]]] = field(default_factory=dict)

    @staticmethod
    def of(quantities: Sequence[Quantity], budget: Budget, groups: Sequence[Unknowns] | None = None) -> Program:
        """The variables are `groups`, or else those that the quantities depend on, in the order of their making."""
        steps = ancestry(quantities)
        groups = groups or [each for each in steps if isinstance(each, Unknowns)]
        if not groups:
            raise InputError("the question must depend on some variables")
        starts = _starts(groups)
        builder = _SharingBuilder(starts[-1])
        tensors = {
            each.serial: Tensor(INPUT, start + each.positions) for each, start in zip(groups, starts, strict=False)
        }
        for step in steps:
            budget.check()
            if step.rule:
                operands = (tensors[each.serial] if isinstance(each, Quantity) else each for each in step.operands)
                made = step.rule(builder, *operands)
                tensors[step.serial] = Tensor(made.node, np.broadcast_to(made.index, step.shape))
            elif step.serial not in tensors:
                raise InputError("the expression depends on variables that were no part of the question")
        asked = {each.serial: tensors[each.serial] for each in quantities}
        return Program(builder.build().part_for(each.node for each in asked.values()), groups, asked)

    def elements(self, quantity: Quantity) -> Elements:
        return elements_of(self.tensors[quantity.serial])

    def place(self, quantity: Quantity, position: int) -> Place:
        tensor = self.tensors[quantity.serial]
        return tensor.node, int(tensor.index.flat[position])

    @cached_property
    def calls(self) -> dict[int, Network]:
        """The network of each node that is a call."""
        return {node.id: node.op.network for node in self.graph.nodes if isinstance(node.op, Invocation)}

    @cached_property
    def names(self) -> list[str]:
        """Of the variables. One with no name is x and its place, and a name that is used again gets primes."""
        given = [name for group in self.groups for name in group.names or [""] * group.size]
        names, uses = [], Counter[str]()
        for place, name in enumerate(given):
            name = name or f"x{place}"
            while uses[name]:
                name += "'"
            uses[name] += 1
            names.append(name)
        return names

    @cached_property
    def integers(self) -> tuple[int, ...]:
        starts = _starts(self.groups)
        return tuple(start + each for group, start in zip(self.groups, starts, strict=False) for each in group.integers)

    @cached_property
    def box(self) -> Box:
        low = reduce(Ends.followed_by, (group.box.low for group in self.groups))
        return Box(low, reduce(Ends.followed_by, (group.box.high for group in self.groups)))

    @property
    def limits(self) -> Property:
        """Each variable is within its range."""
        return all_of([InputLimits(self.box.low, self.box.high)])

    def linear_form(self, place: Place) -> tuple[dict[Place, Fraction], Fraction]:
        """One scalar as an exact weighted sum of earlier ones, and a constant.

        That shows a comparison among variables for what it is, and lets one of a network's outputs be judged exactly.
        """
        terms, constant, waiting, levels = {place: ONE}, ZERO, [(-place[0], place[1])], {place: 0}
        while waiting:  # latest node first, so that each scalar's weight is complete when its turn comes
            negated, position = heapq.heappop(waiting)
            latest = -negated, position
            if levels[latest] >= _LONGEST_EXACT_CHAIN or (row := self._exact_row(*latest)) is None:
                continue
            weight = terms.pop(latest)
            constant += weight * row[1]
            for source, factor in row[0]:
                if source not in terms:
                    heapq.heappush(waiting, (-source[0], source[1]))
                terms[source] = terms.get(source, ZERO) + weight * factor
                levels[source] = max(levels.get(source, 0), levels[latest] + 1)
        return {each: weight for each, weight in terms.items() if weight}, constant

    @cached_property
    def _small_sums(self) -> dict[int, Node]:
        return {node.id: node for node, op in self.graph.affine() if _entry_count(op) <= _MOST_EXACT_WEIGHTS}

    def _exact_row(self, number: int, position: int) -> tuple[list[tuple[Place, Fraction]], Fraction] | None:
        if not (node := self._small_sums.get(number)) or not (op := node.op.as_affine):
            return None
        try:
            if number not in self._rows:
                rows: list[list[tuple[Place, Fraction]]] = [[] for _ in range(op.size)]
                for term, source in zip(op.terms, node.sources, strict=True):
                    entries = term.map.with_weights(term.weights.exact).entries()
                    for row, column, weight in zip(*(each.tolist() for each in entries), strict=True):
                        rows[row].append(((source, column), weight))
                self._rows[number] = rows
            return self._rows[number][position], op.bias.exact[position]
        except Undecided:  # a weight is irrational
            return None

    def run(self, points: Array, stand_ins: Mapping[Network, Network] | None = None) -> dict[int, Floats]:
        """Every node's value in float64, [element, point], with each call made on its file or on a stand-in."""
        values = {INPUT: points.astype(float)}
        with np.errstate(all="ignore"):
            for node in self.graph.nodes:
                op = Invocation(stand_ins[self.calls[node.id]]) if stand_ins and node.id in self.calls else node.op
                values[node.id] = op.evaluate(*(values[source] for source in node.sources))
        return values
