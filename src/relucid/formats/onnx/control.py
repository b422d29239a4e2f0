"""If, Loop and Scan whose control is constant, written out as plain nodes.

Each rule is a generator of nodes. The walk imports a node before it asks for the next, so a rule can read the values
that its earlier nodes gave, such as a loop's condition.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx

from relucid.core.arrays import Array
from relucid.core.errors import InputError
from relucid.core.limits import MAX_UNROLLED_STEPS
from relucid.formats.onnx.functions import rename
from relucid.formats.onnx.tidying import needed_nodes
from relucid.formats.onnx.values import Constant, TensorBuilder, Value
from relucid.formats.onnx.weights import names_made

Nodes: TypeAlias = Iterator[onnx.NodeProto]
_SCAN_WITHOUT_BATCH_SINCE = 9


def _constant(name: str, value: Array) -> onnx.NodeProto:
    return onnx.helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(value))


def _copies(sources: Sequence[str], targets: Sequence[str]) -> Nodes:
    pairs = zip(sources, targets, strict=False)
    return (onnx.helper.make_node("Identity", [source], [target]) for source, target in pairs if target)


@dataclass(frozen=True, eq=False)
class Unrolling:
    """One node with subgraphs."""

    node: onnx.NodeProto
    attributes: dict[str, Any]
    value_of: Callable[[str], Value]
    builder: TensorBuilder
    opset: int

    def _name(self, what: object) -> str:
        """A name that nothing else in the model has."""
        return f"{what} of {'|'.join(self.node.output)}"

    def _known(self, name: str, what: str) -> Any:
        if not isinstance(value := self.value_of(name), Constant):
            raise InputError(f"its {what} depends on the network's input, but must be a constant")
        return value.stored.item()

    def _run(self, graph: onnx.GraphProto, inputs: Sequence[str], step: int) -> tuple[list[onnx.NodeProto], list[str]]:
        """The nodes of one run of a subgraph on these inputs, and the names of its outputs."""
        names = {name: self._name(f"{name} in step {step}") for name in names_made(graph)}
        weights = {tensor.name for tensor in graph.initializer}
        names |= dict(zip((port.name for port in graph.input if port.name not in weights), inputs, strict=True))
        nodes = [onnx.helper.make_node("Constant", [], [each.name], value=each) for each in graph.initializer]
        nodes += deepcopy(needed_nodes(graph.node, graph.output))
        for node in nodes:
            rename(node, names)
        return nodes, [names.get(port.name, port.name) for port in graph.output]

    def _stacked(self, parts: Sequence[str], axis: int, target: str) -> Nodes:
        if not parts:
            raise InputError("it has no steps, so its outputs are empty")
        axes = f"{target}: axes"
        wider = [f"{target}: part {number}" for number in range(len(parts))]
        yield _constant(axes, np.array([axis], np.int64))
        for part, name in zip(parts, wider, strict=True):
            yield onnx.helper.make_node("Unsqueeze", [part, axes], [name])
        yield onnx.helper.make_node("Concat", wider, [target], axis=axis)

    def branch(self) -> Nodes:
        is_true = self._known(self.node.input[0], "condition")
        nodes, outputs = self._run(self.attributes["then_branch" if is_true else "else_branch"], [], 0)
        yield from nodes
        yield from _copies(outputs, self.node.output)

    def loop(self) -> Nodes:
        body, (count, condition, *carried) = self.attributes["body"], self.node.input
        trips = self._known(count, "count of trips") if count else MAX_UNROLLED_STEPS + 1
        if not condition:
            yield _constant(condition := self._name("condition"), np.array(True))
        passed_on = {body.input[1].name}
        passed_on |= {node.output[0] for node in body.node if node.op_type == "Identity" and node.input[0] in passed_on}
        if is_counted := body.output[0].name in passed_on and self._known(condition, "condition"):
            self.builder.count_steps(max(trips, 0))  # before any work is done
        collected = []
        for step in range(trips):
            if not self._known(condition, "condition"):
                if not self.node.input[1]:
                    raise InputError("it has no condition but its body ends it, and runtimes differ on that")
                break
            self.builder.count_steps(0 if is_counted else 1)
            yield _constant(counter := self._name(f"step {step}"), np.array(step, np.int64))
            nodes, (condition, *outputs) = self._run(body, [counter, condition, *carried], step)
            yield from nodes
            carried = outputs[: len(carried)]
            collected.append(outputs[len(carried) :])
        yield from _copies(carried, self.node.output)
        for number, target in enumerate(self.node.output[len(carried) :]):
            if target:
                yield from self._stacked([each[number] for each in collected], 0, target)

    def scan(self) -> Nodes:
        if self.opset < _SCAN_WITHOUT_BATCH_SINCE:
            raise InputError(f"it is supported from opset {_SCAN_WITHOUT_BATCH_SINCE} on")
        body, count = self.attributes["body"], self.attributes["num_scan_inputs"]
        results = {port.name for port in body.output} & {name for node in body.node for name in node.output}
        if len(results) < len(body.output):
            raise InputError(
                "onnxruntime gives arbitrary values unless each output of its body comes from a node of its own;"
                " pass them through Identity"
            )
        carried = self.node.input[:-count]
        scanned = list(zip(self.node.input[-count:], *self._layout("input"), strict=False))
        (steps,) = {self.value_of(name).shape[axis] for name, axis, _ in scanned}
        self.builder.count_steps(steps)
        collected = []
        for step in range(steps):
            slices = [self._name(f"slice {number} in step {step}") for number in range(count)]
            for own, (name, axis, is_backward) in zip(slices, scanned, strict=True):
                yield _constant(index := f"{own}: index", np.array(steps - 1 - step if is_backward else step, np.int64))
                yield onnx.helper.make_node("Gather", [name, index], [own], axis=axis)
            nodes, outputs = self._run(body, [*carried, *slices], step)
            yield from nodes
            carried = outputs[: len(carried)]
            collected.append(outputs[len(carried) :])
        yield from _copies(carried, self.node.output)
        stacked = zip(self.node.output[len(carried) :], *self._layout("output"), strict=False)
        for number, (target, axis, is_backward) in enumerate(stacked):
            parts = [each[number] for each in collected]
            if target:
                yield from self._stacked(parts[::-1] if is_backward else parts, axis, target)

    def _layout(self, side: str) -> list[Iterator[int]]:
        """The axis of each of a Scan's inputs or outputs, and whether it runs backwards."""
        names = f"scan_{side}_axes", f"scan_{side}_directions"
        return [itertools.chain(self.attributes.get(name, ()), itertools.repeat(0)) for name in names]


RULES: dict[str, Callable[[Unrolling], Nodes]] = {
    "If": Unrolling.branch,
    "Loop": Unrolling.loop,
    "Scan": Unrolling.scan,
}
