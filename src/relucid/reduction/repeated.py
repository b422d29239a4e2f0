"""Matrices that a model applies to several vectors. The importer would list their weights once for each."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx

from relucid.formats.onnx.values import Value
from relucid.formats.writers.editing import ModelEditor, attribute_of
from relucid.reduction.model_layers import ModelLayer


def is_repeated(layer: ModelLayer, values: Mapping[str, Value]) -> bool:
    """Whether it is a matrix that is applied to several vectors, such as the tokens of a transformer."""
    if layer.axes is None or layer.is_convolution or layer.position is None:
        return False
    return math.prod(values[layer.node.input[layer.operand]].shape) > layer.weights.shape[1]


def as_convolution(editor: ModelEditor, layer: ModelLayer, values: Mapping[str, Value], _: str) -> str:
    """A repeated matrix as filters of width 1, of which the graph keeps one copy. This is never written to a file."""
    assert layer.axes is not None and layer.position is not None
    x, node, (read_axis, result_axis) = layer.node.input[layer.operand], layer.node, layer.axes
    shape, (outputs, inputs) = values[x].shape, layer.weights.shape
    others = [axis for axis in range(len(shape)) if axis != read_axis]
    x = editor.emit("Transpose", x, perm=[read_axis, *others])
    x = editor.emit("Reshape", x, editor.integers((1, inputs, -1)))
    matrix = node.input[layer.position]
    matrix = editor.emit("Transpose", matrix) if layer.is_transposed else matrix
    x = editor.emit("Conv", x, editor.emit("Reshape", matrix, editor.integers((outputs, inputs, 1))))
    x = editor.emit("Reshape", x, editor.integers((outputs, *(shape[axis] for axis in others))))
    x = editor.emit("Transpose", x, perm=np.insert(np.arange(1, len(shape)), result_axis, 0).tolist())
    alpha, beta = (editor.numbers(attribute_of(node, name, 1.0)) for name in ("alpha", "beta"))
    if attribute_of(node, "alpha", 1.0) != 1:
        x = editor.emit("Mul", x, alpha)
    kind = onnx.helper.np_dtype_to_tensor_dtype(editor.dtype)
    for bias in filter(None, node.input[2:]):
        x = editor.emit("Add", x, editor.emit("Mul", editor.emit("Cast", bias, to=kind), beta))
    return x
