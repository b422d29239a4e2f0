"""Making ONNX nodes and constants with names of their own, for a new model or for one that is edited."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from relucid.core.arrays import Array, Indices
from relucid.core.errors import InputError

_AXES_AS_INPUT_SINCE = 18


def as_type(values: ArrayLike, dtype: DTypeLike) -> Array:
    """The values in a model's number type, which must have room for those that are finite."""
    with np.errstate(over="ignore"):
        array = np.asarray(values).astype(dtype)
    if not np.array_equal(np.isfinite(array), np.isfinite(values)):
        raise InputError(f"a weight is beyond the range of {array.dtype}")
    return array


class NodeWriter:
    """Its methods take and give the names of tensors. `dtype` is the type of `numbers`."""

    def __init__(self, taken: Iterable[str], opset: int, dtype: DTypeLike) -> None:
        self.opset, self.dtype = opset, np.dtype(dtype)
        self._taken = set(taken)
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def _name(self, kind: str) -> str:
        name = f"{kind.lower()}_{len(self._taken)}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def emit_several(self, kind: str, inputs: list[str], count: int, **attributes: Any) -> list[str]:
        outputs = [self._name(kind) for _ in range(count)]
        self._nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs

    def emit(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.emit_several(kind, list(inputs), 1, **attributes)[0]

    def constant(self, array: Array) -> str:
        self._constants.append(numpy_helper.from_array(array, self._name("c")))
        return self._constants[-1].name

    def numbers(self, values: ArrayLike) -> str:
        return self.constant(as_type(values, self.dtype))

    def integers(self, values: ArrayLike) -> str:
        return self.constant(np.array(values, np.int64))

    def indices(self, table: Indices) -> str:
        """For a Gather. Windows of one shape, as [window, element], need only their corners."""
        table = table.astype(np.int32)
        if table.ndim == 2 and min(table.shape) > 2 and (table - table[:, :1] == table[:1] - table[0, 0]).all():
            return self.emit("Add", self.constant(table[:, :1]), self.constant(table[0] - table[0, 0]))
        return self.constant(table)

    def largest(self, name: str, axis: int | None = None) -> str:
        """The maximum along an axis, or of all elements."""
        if axis is None:
            return self.emit("ReduceMax", name, keepdims=0)
        if self.opset < _AXES_AS_INPUT_SINCE:
            return self.emit("ReduceMax", name, axes=[axis], keepdims=0)
        return self.emit("ReduceMax", name, self.integers((axis,)), keepdims=0)
