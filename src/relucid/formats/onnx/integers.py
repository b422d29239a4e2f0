"""Which uses of integer tensors the importer's real-valued reading is right for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx

from relucid.core.errors import InputError
from relucid.formats.onnx import movement
from relucid.formats.onnx.values import Constant, Value

_READ_CODES = {"ConvInteger", "DequantizeLinear", "MatMulInteger", "MatMulIntegerToFloat"}
_END_IN_FLOATS = {"Cast", "CastLike", "DequantizeLinear", "MatMulIntegerToFloat"}
# None of these can wrap around or truncate.
_KEEP_INTEGERS = {*movement.RULES, "Clip", "GlobalMaxPool", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin", "Relu"}
_KEEP_DYNAMIC = {"Flatten", "Identity", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_UNCANCELLED = "a dynamic quantizer's codes may only go into a product whose result is then multiplied by their scale"


class _Dynamic(NamedTuple):
    """A value that still depends on the scale which a DynamicQuantizeLinear chose."""

    quantizer: str
    role: Literal["codes", "scale", "zero", "sum"]


def _is_integer_operator(node: onnx.NodeProto) -> bool:
    return node.op_type.startswith("QLinear") or node.op_type in {"QGemm", *_READ_CODES}


def _keeps_integers(node: onnx.NodeProto) -> bool:
    if node.op_type in ("Resize", "Upsample"):
        return all(each.s == b"nearest" for each in node.attribute if each.name == "mode")
    return node.op_type in _KEEP_INTEGERS


def zero_point_of(name: str, nodes: Iterable[onnx.NodeProto]) -> str | None:
    """If a tensor goes to an integer operator, the name of its zero point there, which may be empty."""
    names = {name}
    for node in nodes:
        for position in (position for position, each in enumerate(node.input) if each in names):
            if _is_integer_operator(node):
                return "".join(node.input[position + 2 : position + 3])
            if _keeps_integers(node) and node.op_type not in ("Cast", "CastLike", "Shape", "Size") and not position:
                names.update(filter(None, node.output))
    return None


class IntegerUse:
    """Show it each node that depends on the input, in order."""

    def __init__(self, values: Mapping[str, Value]) -> None:
        self._values = values
        self._integers: dict[str, np.dtype[Any]] = {}  # with the type of their codes
        self._dynamic: dict[str, _Dynamic] = {}

    def note_codes(self, name: str, dtype: np.dtype[Any]) -> None:
        """A tensor holds codes, though no quantizer made it."""
        self._integers[name] = dtype

    def code_types(self, node: onnx.NodeProto) -> dict[int, np.dtype[Any]]:
        """By position, the types of the node's inputs that are integers of at most a byte."""
        types = {}
        for position, name in enumerate(node.input):
            value = self._values.get(name)
            dtype = value.stored.dtype if isinstance(value, Constant) else self._integers.get(name)
            if dtype is not None and "int" in dtype.name and dtype.itemsize == 1:
                types[position] = dtype
        return types

    def check(self, node: onnx.NodeProto) -> None:
        if node.op_type in ("Shape", "Size"):
            return
        self._follow_dynamic(node)
        takes_integers = not self._integers.keys().isdisjoint(node.input)
        makes_integers = node.op_type == "CastLike" and not self._integers.keys().isdisjoint(node.input[1:])
        if makes_integers or (takes_integers and not (_is_integer_operator(node) or _keeps_integers(node))):
            raise InputError("it is not supported on integer tensors; dequantize them first")
        ends_in_floats = node.op_type in _END_IN_FLOATS or (node.op_type == "QGemm" and not any(node.input[7:]))
        if node.op_type.endswith("QuantizeLinear") or (takes_integers and not ends_in_floats):
            stated = next((each.i for each in node.attribute if each.name == "output_dtype"), 0)
            default = onnx.helper.tensor_dtype_to_np_dtype(stated or onnx.TensorProto.UINT8)
            # An output has the type of its zero point, which is the last such input, or else of its operands.
            types = list(self.code_types(node).values())
            outputs = node.output if node.op_type == "Split" else node.output[:1]
            self._integers |= dict.fromkeys(outputs, types[-1] if types else default)

    def check_output(self, name: str) -> None:
        if name in self._dynamic:
            raise InputError(_UNCANCELLED)

    def _follow_dynamic(self, node: onnx.NodeProto) -> None:
        uses = [self._dynamic.get(name) for name in node.input]
        if not any(uses):
            if node.op_type == "DynamicQuantizeLinear":
                roles: tuple[Literal["codes", "scale", "zero"], ...] = "codes", "scale", "zero"
                self._dynamic |= {
                    name: _Dynamic(node.output[0], role) for name, role in zip(node.output, roles, strict=False)
                }
            return
        quantizer = next(use.quantizer for use in uses if use)
        places = {k: use.role for k, use in enumerate(uses) if use}
        if any(use and use.quantizer != quantizer for use in uses):
            raise InputError(_UNCANCELLED)
        kind, found = node.op_type, sorted(places.values())
        is_factor = places in ({0: "codes", 2: "zero"}, {1: "codes", 3: "zero"})
        is_moved = kind in _KEEP_DYNAMIC and list(places) == [0]
        is_converted = kind in ("Cast", "Mul") and found in (["scale"], ["sum"])
        is_scaled_back = kind == "Mul" and found == ["scale", "sum"]
        is_dequantized = kind == "DequantizeLinear" and places == {0: "codes", 1: "scale", 2: "zero"}
        if kind in ("ConvInteger", "MatMulInteger") and is_factor:
            self._dynamic[node.output[0]] = _Dynamic(quantizer, "sum")
        elif is_moved or is_converted:
            self._dynamic[node.output[0]] = _Dynamic(quantizer, found[0])
        elif not (is_scaled_back or is_dequantized):
            raise InputError(_UNCANCELLED)
