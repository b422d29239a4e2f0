"""Changing a few nodes and constants of an ONNX model, and leaving the rest of it as it is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

import onnx
from numpy.typing import DTypeLike
from onnx import helper

from relucid.core.arrays import Array
from relucid.core.errors import InputError
from relucid.formats.onnx.tidying import needed_nodes
from relucid.formats.onnx.weights import all_nodes, names_made, names_read, subgraphs_of
from relucid.formats.writers.nodes import NodeWriter, as_type

_WEIGHTS_ARE_INPUTS_BEFORE = 4  # the IR version
_FLOATS = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE


def opset_of(model: onnx.ModelProto) -> int:
    return max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)


def in_opset(model: onnx.ModelProto, least: int) -> onnx.ModelProto:
    """The model itself, unless its opset is older than `least`."""
    if opset_of(model) >= least:
        return model
    try:
        converted = onnx.version_converter.convert_version(model, least)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise InputError(f"this needs opset {least}, and ONNX cannot convert the model to that: {error}") from None
    converted.ir_version = max(model.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", least)]))
    return converted


def attribute_of(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def set_attributes(node: onnx.NodeProto, **values: Any) -> None:
    """None removes an attribute."""
    others = [each for each in node.attribute if each.name not in values]
    new = [helper.make_attribute(name, value) for name, value in values.items() if value is not None]
    _refill(node.attribute, [*others, *new])


def _refill(field: Any, entries: Iterable[Any]) -> None:
    entries = list(entries)
    del field[:]
    field.extend(entries)


class ModelEditor(NodeWriter):
    """A copy of a model whose nodes are sorted. A node is known by its `index` in the original.

    A constant is never changed in place, since others may read it. It is copied, equal copies are stored once, and a
    copy takes the name of an original that nothing reads any more.
    """

    def __init__(self, model: onnx.ModelProto, dtype: DTypeLike) -> None:
        self._model = deepcopy(model)
        graph = self._model.graph
        graphs = [graph, *(inner for node in all_nodes(graph.node) for inner in subgraphs_of(node))]
        super().__init__((name for each in graphs for name in names_made(each)), opset_of(model), dtype)
        self.nodes = list(graph.node)
        self._makers = {name: node for node in model.graph.node for name in node.output}
        self._stored_types = {tensor.name: tensor.data_type for tensor in graph.initializer}
        self._inserted: dict[int, list[onnx.NodeProto]] = defaultdict(list)  # by the node that they come before
        self._copies: dict[tuple[str, Any], str] = {}  # by the original's name and the copy's contents
        self._lengths: dict[str, list[int]] = {}
        self.before(0)

    def before(self, index: int) -> None:
        """New nodes go in front of this one from now on."""
        self._nodes = self._inserted[index]

    def set_input(self, index: int, position: int, name: str) -> None:
        inputs = self.nodes[index].input
        inputs.extend([""] * (position + 1 - len(inputs)))
        inputs[position] = name

    def set_constant(self, index: int, position: int, array: Array) -> None:
        """Give a node another value for a constant input. `array` has the type that the node takes."""
        self.before(index)
        self.set_input(index, position, self.copy_of(self.nodes[index].input[position], array))

    def copy_of(self, name: str, array: Array) -> str:
        """A constant in place of another, and stored like it: in a narrower type if that is behind a Cast."""
        key = name, (array.shape, array.dtype, array.tobytes())
        if key not in self._copies:
            maker = self._makers.get(name, onnx.NodeProto())
            if maker.op_type == "Identity":
                return self.copy_of(maker.input[0], array)
            if maker.op_type == "Cast" and self._stored_types.get(maker.input[0]) in _FLOATS:
                dtype = helper.tensor_dtype_to_np_dtype(self._stored_types[maker.input[0]])
                self._copies[key] = self.emit_like(maker, self.copy_of(maker.input[0], as_type(array, dtype)))
            else:
                self._copies[key] = self.constant(array)
        return self._copies[key]

    def stands_for(self, name: str, new: str) -> str:
        """Note that a new tensor replaces a constant, so that it may take its name."""
        return self._copies.setdefault((name, new), new)

    def emit_like(self, node: onnx.NodeProto, *inputs: str) -> str:
        """A node with the same operator and attributes."""
        output = self.emit(node.op_type, *inputs, domain=node.domain or None)
        self._nodes[-1].attribute.extend(node.attribute)
        return output

    def replace_output(self, index: int, write: Callable[[str], str]) -> None:
        """`write` gets a node's result, and adds the nodes whose last output takes its place and its name."""
        outputs = self.nodes[index].output
        name, outputs[0] = outputs[0], self._name(self.nodes[index].op_type)
        later = self._inserted[index + 1]
        self._nodes = []
        new = write(outputs[0])
        if not self._nodes or self._nodes[-1].output[0] != new:
            self.emit("Identity", new)
        self._nodes[-1].output[0] = name
        later[:0] = self._nodes

    def set_lengths(self, name: str, lengths: list[int]) -> None:
        """Correct what the model notes of a tensor's shape. Open dimensions stay open."""
        self._lengths[name] = lengths

    def model(self) -> onnx.ModelProto:
        """The result, without what no output needs. It ends the editing."""
        graph = self._model.graph
        nodes = [each for index, node in enumerate(self.nodes) for each in (*self._inserted[index], node)]
        nodes = needed_nodes([*nodes, *self._inserted[len(self.nodes)]], graph.output)
        read = {name for node in nodes for name in names_read(node)} | {port.name for port in graph.output}
        were_stored = {tensor.name for tensor in graph.initializer}
        weights = [tensor for tensor in (*graph.initializer, *self._constants) if tensor.name in read]
        replaced = self._give_names_back(nodes, weights, read)
        stored = {tensor.name: tensor for tensor in weights}
        listed = [port.name for port in graph.input if port.name in were_stored and port.name in stored]
        if self._model.ir_version < _WEIGHTS_ARE_INPUTS_BEFORE:
            listed = list(stored)
        ports = [helper.make_tensor_value_info(name, stored[name].data_type, stored[name].dims) for name in listed]
        _refill(graph.input, [*(port for port in graph.input if port.name not in were_stored), *ports])
        _refill(graph.value_info, (each for each in graph.value_info if each.name in read - replaced))
        for each in graph.value_info:
            for dimension, length in zip(
                each.type.tensor_type.shape.dim, self._lengths.get(each.name, ()), strict=False
            ):
                if dimension.dim_value > 0:
                    dimension.dim_value = length
        _refill(graph.node, nodes)
        _refill(graph.initializer, weights)
        return deepcopy(self._model)  # a message never gives back the memory of what is deleted from it

    def _give_names_back(
        self, nodes: list[onnx.NodeProto], weights: list[onnx.TensorProto], read: set[str]
    ) -> set[str]:
        """Rename each first copy of a constant that is gone, and return those names."""
        new_names: dict[str, str] = {}
        for (name, _), copy in self._copies.items():
            if name not in read and copy in read and copy not in new_names and name not in new_names.values():
                new_names[copy] = name
        for tensor in weights:
            tensor.name = new_names.get(tensor.name, tensor.name)
        for names in (each for node in nodes for each in (node.input, node.output)):
            names[:] = [new_names.get(name, name) for name in names]
        return set(new_names.values())
