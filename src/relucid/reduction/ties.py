"""The ties between the positions along the axes of a model's tensors.

Every position along every axis gets a number. Tied positions can only be removed together, and those that are tied to
`PINNED` must stay. An operator that has no rule pins all that it touches. This is the dependency graph of
Fang et al., "DepGraph" (2023), with a vertex for each position.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import onnx

from relucid.core.arrays import Array, Indices, Shape
from relucid.formats.onnx.ports import input_ports
from relucid.formats.onnx.values import Constant, Tensor
from relucid.formats.onnx.weights import names_read
from relucid.formats.writers.editing import attribute_of, opset_of
from relucid.reduction.draft import Draft
from relucid.reduction.model_layers import readers_of

PINNED = 0
Axes: TypeAlias = list[Indices]  # the numbers of a tensor's positions
# The positions among a node's inputs of those that removal writes anew, however the model computed them.
REWRITTEN = {"Reshape": (1,), "Slice": (1, 2), "Split": (1,)}


class Ties:
    def __init__(self, draft: Draft, rules: Mapping[str, Rule]) -> None:
        self.draft, self._rules, self.opset = draft, rules, opset_of(draft.model)
        self.axes: dict[str | tuple[int, int], Axes] = {}  # by name; a constant has its own for each node and position
        self.nonlinear: list[Indices] = []  # the axes of nonlinear operators' results
        self.filtered: list[Indices] = []  # the channels of convolutions
        self.count = 1
        self._pairs = [np.zeros((2, 1), np.intp)]
        self._undecided: list[tuple[Axes, Axes]] = []
        self.layers = {layer.index: layer for layer in draft.places(draft.graph).values() if layer.position is not None}
        self.lengths_behind: dict[str, list[Indices]] = {}  # the axes from whose lengths a constant is computed
        self.nonlinear_nodes = {node.id for node, _ in draft.graph.nonlinear()}
        self._shapes: set[str] = set()  # the results of Shape nodes
        self._weights: dict[str, Axes] = {}
        graph, self._readers = draft.model.graph, readers_of(draft.model)
        self.sites = [Site(self, index, node) for index, node in enumerate(graph.node)]
        for site in self.sites:
            self._add(site)
        for port in (*input_ports(draft.model), *graph.output):
            self.pin(*self.of(port.name))
        self._decide_reshapes()

    def new_axes(self, shape: Shape) -> Axes:
        ends = self.count + np.cumsum([0, *shape], dtype=np.intp)
        self.count = int(ends[-1])
        return [np.arange(start, stop) for start, stop in pairwise(ends)]

    def of(self, name: str, place: tuple[int, int] | None = None) -> Axes:
        """`place` is the node that reads it, and its position there."""
        value = self.draft.values.get(name)
        key = place if place and isinstance(value, Constant) else name
        if key not in self.axes:
            self.axes[key] = self.new_axes(value.shape if value else ())
            if name in self.lengths_behind:
                self.pin(*self.axes[key])
        return self.axes[key]

    def tie(self, first: Indices | int, second: Indices | int) -> None:
        self._pairs.append(np.reshape(np.broadcast_arrays(first, second), (2, -1)))

    def tie_all(self, first: Sequence[Indices], second: Sequence[Indices]) -> None:
        for own, other in zip(first, second, strict=True):
            self.tie(own, other)

    def pin(self, *axes: Indices) -> None:
        for axis in axes:
            self.tie(axis, PINNED)

    def broadcast(self, operand: Axes, result: Axes) -> None:
        for own, other in zip(reversed(operand), reversed(result), strict=False):
            if len(own) == len(other):
                self.tie(own, other)
            else:
                self.pin(own)

    def share(self, name: str, weights: Axes) -> None:
        """Layers with the same weights lose the same ones, so that the model still holds one copy."""
        self.tie_all(self._weights.setdefault(name, weights), weights)

    def reshape(self, source: Axes, result: Axes) -> None:
        self.pin(*(axis for axis in (*source, *result) if len(axis) == 1))
        for own, other in _runs_of_one_size(source, result):
            if len(own) == len(other) == 1:
                self.tie(own[0], other[0])
            else:
                self._undecided.append((own, other))

    def _decide_reshapes(self) -> None:
        """Where axes are split or joined, one on each side can shrink: the outermost that nothing else pins."""
        is_free = self.units() != PINNED

        def carried(axes: Axes) -> Indices:
            chosen = next((number for number, axis in enumerate(axes) if is_free[axis].any()), 0)
            self.pin(*axes[:chosen], *axes[chosen + 1 :])
            return np.meshgrid(*axes, indexing="ij", copy=False)[chosen].ravel()

        for own, other in self._undecided:
            if any(is_free[axis].any() for axis in own) and any(is_free[axis].any() for axis in other):
                self.tie(carried(own), carried(other))
            else:
                self.pin(*own, *other)

    def units(self) -> Indices:
        """For each position, a number that it shares with just those that it is tied to."""
        from scipy.sparse import coo_array, csgraph

        first, second = np.hstack(self._pairs)
        links = coo_array((np.ones(len(first), bool), (first, second)), shape=(self.count, self.count))
        return np.asarray(csgraph.connected_components(links, directed=False)[1], np.intp)

    def _add(self, site: Site) -> None:
        node, values = site.node, self.draft.values
        if node.output[0] in values and not any(isinstance(values.get(name), Tensor) for name in node.output):
            self._follow_lengths(site)
            return
        rule = self._rules.get(node.op_type) if node.domain in ("", "ai.onnx") else None
        used = *filter(None, node.input), *filter(self._readers.get, node.output)  # nothing reads a Dropout's mask
        if rule is None or not all(name in values for name in used) or rule(site) is False:
            site.is_followed = False
            for axes in (*site.inputs, *map(self.of, (*names_read(node), *node.output))):
                self.pin(*axes)
        rewritten = REWRITTEN.get(node.op_type, ()) if site.is_followed else ()
        for position, name in enumerate(names_read(node)):
            if position not in rewritten:
                self.pin(*self.lengths_behind.get(name, ()))

    def _follow_lengths(self, site: Site) -> None:
        """Note which axes' lengths a node's results come from, if they do not depend on the input's values."""
        node = site.node
        behind = [axis for name in names_read(node) for axis in self.lengths_behind.get(name, ())]
        if isinstance(self.draft.values.get(node.input[0] if node.input else ""), Tensor):  # Shape or Size
            behind = site.input(0)[attribute_of(node, "start") : attribute_of(node, "end")]
            self._shapes.update(node.output if node.op_type == "Shape" else ())
        elif node.op_type == "Gather" and node.input[0] in self._shapes:
            behind = [behind[number] for number in site.constant(1).ravel()]
        elif node.op_type == "Slice" and node.input[0] in self._shapes:
            behind = behind[slice(*site.cuts()[0][1:])]
        if behind:
            self.lengths_behind |= dict.fromkeys(node.output, behind)


@dataclass
class Site:
    """One node, as its rule sees it."""

    ties: Ties
    index: int
    node: onnx.NodeProto
    is_followed: bool = True  # a rule has tied its axes

    def input(self, position: int) -> Axes:
        return self.ties.of(self.node.input[position], (self.index, position))

    @property
    def inputs(self) -> list[Axes]:
        return [self.input(position) for position, name in enumerate(self.node.input) if name]

    @property
    def result(self) -> Axes:
        return self.ties.of(self.node.output[0])

    def has(self, position: int) -> bool:
        return any(self.node.input[position : position + 1])

    def is_constant(self, position: int) -> bool:
        return isinstance(self.ties.draft.values[self.node.input[position]], Constant)

    def is_computed(self, position: int) -> bool:
        """Whether an input follows from the shape of a tensor."""
        return self.has(position) and self.node.input[position] in self.ties.lengths_behind

    def constant(self, position: int) -> Array:
        value = self.ties.draft.values[self.node.input[position]]
        assert isinstance(value, Constant)
        return value.stored

    def setting(self, name: str, position: int, default: Any = None) -> Any:
        """A parameter that is an attribute in older opsets and an input in newer ones."""
        return self.constant(position).tolist() if self.has(position) else attribute_of(self.node, name, default)

    def axis(self, default: int) -> int:
        return int(attribute_of(self.node, "axis", default)) % len(self.input(0))

    def cuts(self) -> list[tuple[int, int, int, int]]:
        """The axis, start, end and step of each cut that a Slice makes."""
        starts, ends = self.setting("starts", 1), self.setting("ends", 2)
        axes, steps = self.setting("axes", 3, range(len(starts))), self.setting("steps", 4, [1] * len(starts))
        return list(zip(axes, starts, ends, steps, strict=True))

    def along(self, changed: Iterable[int]) -> None:
        """The first input and the result have the same axes, and these of them must stay as they are."""
        source, result = self.input(0), self.result
        changed = {axis % len(source) for axis in changed}
        self.ties.pin(*(side[axis] for side in (source, result) for axis in changed))
        self.ties.tie_all(without(source, changed), without(result, changed))


# It ties the axes of one node. If it returns False, all of them are pinned.
Rule: TypeAlias = Callable[[Site], bool | None]


def without(axes: Axes, numbers: Iterable[int]) -> Axes:
    gone = set(numbers)
    return [axis for number, axis in enumerate(axes) if number not in gone]


def _runs_of_one_size(source: Axes, result: Axes) -> Iterator[tuple[Axes, Axes]]:
    """The shortest runs of axes that hold the same elements on the two sides of a reshape."""
    left = [[axis for axis in side if len(axis) != 1] for side in (source, result)]
    while all(left):
        runs = [left[0].pop(0)], [left[1].pop(0)]
        while len(set(sizes := [math.prod(map(len, run)) for run in runs])) > 1:
            smaller = int(sizes[1] < sizes[0])
            runs[smaller].append(left[smaller].pop(0))
        yield runs
