"""The nodes of an ONNX model that hold weights, and writing new weights to them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx

from relucid.core.arrays import Array, Floats
from relucid.formats.onnx.values import Constant, Tensor, Value
from relucid.formats.onnx.weights import names_read
from relucid.formats.writers.editing import ModelEditor, attribute_of, set_attributes
from relucid.formats.writers.nodes import as_type

_LINEAR_MODELS = "LinearClassifier", "LinearRegressor"
_RECURRENT = "GRU", "LSTM", "RNN"


@dataclass(frozen=True, eq=False)
class Bias:
    """A constant input of a node, which is added to a layer's results after multiplying by `factor`."""

    index: int
    position: int
    stored: Array
    factor: float = 1.0


@dataclass(frozen=True, eq=False)
class ModelLayer:
    """A node that multiplies its `operand` by constant weights."""

    index: int  # of the node
    node: onnx.NodeProto
    position: int | None  # of the weights among the node's inputs; None if they are its attribute `coefficients`
    weights: Array  # a matrix is [output, input], however it is stored
    operand: int = 0  # a position among the node's inputs
    is_transposed: bool = False  # the matrix is stored as [input, output]
    # The axes of the operand and of the result that count channels. None: the weights are no one matrix or filter bank.
    axes: tuple[int, int] | None = None
    channel_axis: int = 0  # of `weights`: the one that counts output channels
    bias: Bias | None = None

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type in ("Conv", "ConvTranspose")

    @property
    def groups(self) -> int:
        return int(attribute_of(self.node, "group", 1))

    @property
    def result(self) -> str:
        return str(self.node.output[-1 if self.position is None else 0])

    @property
    def weights_name(self) -> str:
        """Layers that share their weights have the same one. Weights in an attribute go by the layer's `result`."""
        return self.result if self.position is None else str(self.node.input[self.position])

    @property
    def stored_axis(self) -> int:
        """The `channel_axis`, among the axes as the model orders them."""
        return 1 if self.is_transposed else self.channel_axis

    def stored(self, weights: Array) -> Array:
        """An array like `weights`, with its axes in the model's order."""
        return weights.T if self.is_transposed else weights

    def set_weights(self, editor: ModelEditor, weights: Array) -> None:
        weights = as_type(weights, self.weights.dtype)
        if self.position is None:
            set_attributes(editor.nodes[self.index], coefficients=weights.ravel().tolist())
        elif not np.array_equal(weights, self.weights):
            editor.set_constant(self.index, self.position, self.stored(weights))

    def shift(self, editor: ModelEditor, amounts: Floats, rank: int) -> None:
        """Add a number to each channel of the product of weights and operand. `rank` is that of the result."""
        assert self.axes is not None
        amounts = amounts * attribute_of(self.node, "alpha", 1.0)
        if not amounts.any():
            return
        if self.position is None:
            intercepts = np.add(attribute_of(self.node, "intercepts", 0.0), amounts)
            set_attributes(editor.nodes[self.index], intercepts=as_type(intercepts, np.float32).tolist())
            return
        aligned = amounts.reshape(-1, *[1] * (rank - 1 - self.axes[1] % rank))
        if bias := self.bias:
            is_per_channel = editor.nodes[bias.index].op_type not in ("Add", "Gemm")
            total = bias.stored + (amounts if is_per_channel else aligned) / bias.factor
            editor.set_constant(bias.index, bias.position, as_type(total, bias.stored.dtype))
            return
        editor.before(self.index)
        new = as_type(amounts if self.is_convolution else aligned, self.weights.dtype)
        added = editor.copy_of(f"{self.weights_name}_bias", new)
        if self.node.op_type == "MatMul" or any(self.node.input[2:]):
            editor.replace_output(self.index, lambda product: editor.emit("Add", product, added))
        else:
            set_attributes(editor.nodes[self.index], beta=None)
            editor.set_input(self.index, 2, added)


def readers_of(model: onnx.ModelProto) -> dict[str, list[int]]:
    """The index of each node that reads a name. An output of the model is read by -1."""
    readers = defaultdict(list, {port.name: [-1] for port in model.graph.output})
    for index, node in enumerate(model.graph.node):
        for name in names_read(node):
            readers[name].append(index)
    return readers


def find_layers(model: onnx.ModelProto, values: Mapping[str, Value]) -> list[ModelLayer]:
    """`values` says what each name stands for."""
    nodes, readers = model.graph.node, readers_of(model)
    gathered = {node.output[0] for node in nodes if node.op_type == "Gather"}

    def next_node(node: onnx.NodeProto) -> int | None:
        """The only node that reads its result."""
        own = readers[node.output[0]]
        return own[0] if len(own) == 1 and own[0] >= 0 else None

    def bias_of(layer: ModelLayer) -> Bias | None:
        places = [(layer.index, 2, attribute_of(layer.node, "beta", 1.0))]
        if (after := next_node(layer.node)) is not None and layer.axes:
            if nodes[after].op_type == "Add":
                places += [(after, 0, 1.0), (after, 1, 1.0)]
            if nodes[after].op_type == "BatchNormalization" and layer.axes[1] == 1:
                places.append((after, 3, -1.0))  # its mean
        for index, position, factor in places:
            for name in nodes[index].input[position : position + 1]:
                if isinstance(value := values.get(name), Constant) and factor:
                    return Bias(index, position, value.stored, factor)
        return None

    layers: list[ModelLayer] = []
    for index, node in enumerate(nodes):
        after = next_node(node)
        # A sparse layer, as relucid writes one.
        is_listed = (
            node.op_type == "Mul" and node.input[0] in gathered and after and nodes[after].op_type == "ReduceSum"
        )
        for layer in _layers_at(index, node, values, bool(is_listed)):
            layers.append(replace(layer, bias=bias_of(layer)) if layer.axes else layer)
    return layers


def _layers_at(index: int, node: onnx.NodeProto, values: Mapping[str, Value], is_listed: bool) -> Iterator[ModelLayer]:
    kind = node.op_type
    inputs = [values.get(name) for name in node.input]
    varying = [position for position, value in enumerate(inputs) if isinstance(value, Tensor)]
    stored = {position: value.stored for position, value in enumerate(inputs) if isinstance(value, Constant)}
    if not varying or not isinstance(x := inputs[operand := varying[0]], Tensor):
        return
    if kind in _LINEAR_MODELS:
        matrix = np.array(attribute_of(node, "coefficients"), np.float32).reshape(-1, x.shape[-1])
        yield ModelLayer(index, node, None, matrix, axes=(len(x.shape) - 1, 1))
    elif kind in _RECURRENT:
        yield from (ModelLayer(index, node, each, stored[each], channel_axis=1) for each in (1, 2) if each in stored)
    if operand > 1 or (weights := stored.get(1 - operand)) is None or weights.dtype.kind != "f":
        return
    layer = ModelLayer(index, node, 1 - operand, weights, operand)
    if kind in ("Conv", "ConvTranspose") and operand == 0:
        yield replace(layer, axes=(1, 1), channel_axis=int(kind == "ConvTranspose"))
    elif kind in ("Gemm", "MatMul") and weights.ndim == 2:
        flips = attribute_of(node, "transA", 0), attribute_of(node, "transB", 0)
        axis = max(len(x.shape) - 1 - operand, 0)
        is_transposed = bool(flips[1 - operand]) != (operand == 0)
        axes = (1 - axis if flips[operand] else axis), axis
        yield replace(layer, weights=weights.T if is_transposed else weights, is_transposed=is_transposed, axes=axes)
    elif kind in ("Einsum", "MatMul") or (is_listed and weights.ndim == 2):
        yield layer
