"""Changing a few nodes and constants of an ONNX model, and leaving the rest of it as it is."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper

from relucid.core.arrays import Array, Indices
from relucid.core.errors import InputError
from relucid.formats.onnx.tidying import needed_nodes
from relucid.formats.onnx.weights import all_nodes, names_made, names_read, read_array, subgraphs_of
from relucid.formats.writers.nodes import NodeWriter, as_type

_WEIGHTS_ARE_INPUTS_BEFORE = 4  # the IR version
_FLOATS = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE
_CODES = onnx.TensorProto.INT8, onnx.TensorProto.UINT8
# The operators that make weights of codes, each with its inverse.
_DECODING: dict[str, Callable[..., Array]] = {
    "Cast": lambda result: result,
    "DequantizeLinear": lambda result, scale, zero=0: result / scale + zero,
    "Mul": lambda result, scale: result / scale,
    "Sub": lambda result, zero: result + zero,
}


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


def _aligned(setting: Array, node: onnx.NodeProto, rank: int) -> Array:
    """A node's scale or zero point, in a shape that broadcasts against its result, which has this rank."""
    if node.op_type != "DequantizeLinear" or setting.size == 1:
        return setting
    return setting.reshape(-1, *[1] * (rank - 1 - attribute_of(node, "axis", 1) % rank))


def _part_of(array: Array, kept: Sequence[Indices]) -> Array:
    """Of an array that broadcasts against a tensor, what goes with these positions along the tensor's axes."""
    for axis, positions in zip(reversed(range(array.ndim)), reversed(kept), strict=False):
        array = array.take(positions, axis) if array.shape[axis] > 1 else array
    return array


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
        self._stored = {tensor.name: tensor for tensor in model.graph.initializer}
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

    def set_constant(self, index: int, position: int, array: Array, kept: Sequence[Indices] = ()) -> None:
        """Give a node another value for a constant input. The other arguments are those of `copy_of`."""
        self.before(index)
        self.set_input(index, position, self.copy_of(self.nodes[index].input[position], array, kept))

    def copy_of(self, name: str, array: Array, kept: Sequence[Indices] = ()) -> str:
        """A constant in place of another of the same type, and stored like it: as float16 or int8, if that was.

        If `array` is a part of the old one, `kept` has its positions along each axis.
        """
        key = name, (array.shape, array.dtype, hashlib.blake2b(np.ascontiguousarray(array).data).digest())
        if key not in self._copies:
            maker = self._makers.get(name, onnx.NodeProto())
            source = self._stored.get(maker.input[0]) if maker.input else None
            if maker.op_type == "Identity":
                return self.copy_of(maker.input[0], array, kept)
            if maker.op_type == "Cast" and source and source.data_type in _FLOATS:
                narrow = as_type(array, helper.tensor_dtype_to_np_dtype(source.data_type))
                self._copies[key] = self.emit_like(maker, self.copy_of(source.name, narrow))
            else:
                self._copies[key] = self._as_codes(name, array, kept) or self.constant(array)
        return self._copies[key]

    def _as_codes(self, name: str, array: Array, kept: Sequence[Indices]) -> str | None:
        """If the old constant is worked out from 8-bit codes, and the new one lies on its levels, the same steps."""
        steps = []  # from the last back
        while (
            (maker := self._makers.get(name)) and maker.op_type in _DECODING and not attribute_of(maker, "block_size")
        ):
            steps.append(maker)
            name = maker.input[0]
        are_stored = all(each in self._stored for step in steps for each in step.input[1:])
        if not (steps and are_stored and name in self._stored and self._stored[name].data_type in _CODES):
            return None
        if array.dtype.kind != "f" or not (kept or tuple(self._stored[name].dims) == array.shape):
            return None
        codes, settings = array.astype(float), {}
        for step in steps:
            aligned = []
            for each in step.input[1:]:
                old = read_array(self._stored[each])
                aligned.append(_part_of(_aligned(old, step, array.ndim), kept))
                settings[each] = aligned[-1].reshape(aligned[-1].shape[: old.ndim])
            codes = _DECODING[step.op_type](codes, *aligned)
        stored = np.rint(np.nan_to_num(codes)).astype(helper.tensor_dtype_to_np_dtype(self._stored[name].data_type))
        if not np.allclose(stored, codes, rtol=0, atol=256 * np.finfo(array.dtype).eps):
            return None
        new = self.copy_of(name, stored)
        for step in reversed(steps):
            new = self.emit_like(step, new, *(self.copy_of(each, settings[each]) for each in step.input[1:]))
            self.stands_for(step.output[0], new)
        return new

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
        weights = [tensor for tensor in (*graph.initializer, *self._constants) if tensor.name in read]
        replaced = self._give_names_back(nodes, weights, read)
        stored = {tensor.name: tensor for tensor in weights}
        listed = [port.name for port in graph.input if port.name in self._stored and port.name in stored]
        if self._model.ir_version < _WEIGHTS_ARE_INPUTS_BEFORE:
            listed = list(stored)
        ports = [helper.make_tensor_value_info(name, stored[name].data_type, stored[name].dims) for name in listed]
        _refill(graph.input, [*(port for port in graph.input if port.name not in self._stored), *ports])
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


def with_duplicates_merged(model: onnx.ModelProto, original: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself, unless a matrix that the original lacks equals another, whose readers then share that one.

    Editing makes such duplicates of a matrix that is read both as it is and transposed, as in a tied autoencoder.
    """
    old_names = set(names_made(original.graph))
    matrices = [tensor for tensor in model.graph.initializer if len(tensor.dims) > 1 and tensor.HasField("raw_data")]
    first: dict[tuple[int, tuple[int, ...], bytes], str] = {}  # by its contents
    duplicates: dict[str, str] = {}
    for tensor in sorted(matrices, key=lambda each: each.name not in old_names):
        name = first.setdefault((tensor.data_type, tuple(tensor.dims), tensor.raw_data), tensor.name)
        if name != tensor.name and tensor.name not in old_names:
            duplicates[tensor.name] = name
    if not duplicates:
        return model
    editor = ModelEditor(model, np.float32)
    for node in editor.nodes:
        node.input[:] = [duplicates.get(name, name) for name in node.input]
    return editor.model()
