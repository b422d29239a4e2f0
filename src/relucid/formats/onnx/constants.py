"""Folding the nodes whose inputs are all constants, without losing sight of their real values."""

import operator
from collections.abc import Callable
from contextlib import suppress
from functools import reduce

import numpy as np
import onnx

from relucid.core.arrays import Array
from relucid.core.errors import InputError, Undecided
from relucid.core.rounding import Reals
from relucid.formats.onnx import activations, einsum, layers, normalising, reductions, resizing, sliding
from relucid.formats.onnx.isolated import Isolated
from relucid.formats.onnx.masks import is_mask_arithmetic
from relucid.formats.onnx.runtime import run_node
from relucid.formats.onnx.values import Call, Constant, approximate, checked_size

_ARITHMETIC: dict[str, Callable[..., Reals]] = {
    "Add": operator.add,
    "Div": lambda a, b: a * b.reciprocal(),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Reciprocal": Reals.reciprocal,
    "Sqrt": Reals.sqrt,
    "Sub": lambda a, b: a + -b,
    "Sum": lambda *terms: reduce(operator.add, terms),
}
LAYERS = layers.RULES | sliding.RULES | activations.RULES | normalising.RULES | resizing.RULES | einsum.RULES
LAYERS |= reductions.RULES
# These round nothing, so on exact operands the runtime's result is the real one.
_EXACT = {"Ceil", "Floor", "Round", "Sign", "Constant", "ConstantOfShape", "EyeLike", "OneHot", "Trilu", "ScatterND"}
# These are computed directly. Any other operator in LAYERS is folded by its own rule, so a new curve needs no entry.
_SMOOTH: dict[str, Callable[..., Array]] = {
    "Cos": np.cos,
    "Exp": np.exp,
    "Log": np.log,
    "Pow": np.power,
    "Sin": np.sin,
}
RANDOM = ("Random", "Bernoulli", "Multinomial")
_FEW = 64  # elements; so few are cheap to compare exactly, and shapes are computed from such


def fold(node: onnx.NodeProto, call: Call, model: onnx.ModelProto) -> list[Constant]:
    if node.op_type.startswith(RANDOM):
        raise InputError("its result is random")
    if node.op_type == "Constant" and "value" in call.attributes:
        return [Constant(call.attributes["value"])]
    operands = {name: call.constant(position) for position, name in enumerate(node.input) if name}
    _check_result_size(node, call)
    results = run_node(node, {name: constant.stored for name, constant in operands.items()}, model)
    stored, are_exact = results[0], all(constant.computed is None for constant in operands.values())
    is_whole_range = node.op_type == "Range" and all(float(each.stored).is_integer() for each in operands.values())
    if stored.dtype.kind != "f" or not stored.size or (are_exact and (node.op_type in _EXACT or is_whole_range)):
        return [Constant(result) for result in results]
    if are_exact and is_mask_arithmetic(
        node.op_type, [each.stored for each in map(operands.get, node.input) if each], stored
    ):
        return [Constant(stored)]
    if node.op_type in _ARITHMETIC:
        real = _ARITHMETIC[node.op_type](*(operands[name].reals for name in node.input))
    elif node.op_type in _SMOOTH and are_exact:
        real = approximate(_SMOOTH[node.op_type](*(operands[name].reals.value for name in node.input)))
    elif node.op_type in LAYERS:
        real = Isolated(LAYERS[node.op_type], call, call.constant(0).shape).on(call.constant(0).reals)
    else:
        raise InputError("relucid cannot follow the real value of this operator on constants; fold it when exporting")
    return [Constant.rounding_of(real, stored) if stored.size > _FEW else _simplest(real, stored)]


def _simplest(real: Reals, stored: Array) -> Constant:
    try:
        is_exact = np.isfinite(stored).all() and np.array_equal(real.exact, stored.astype(float).astype(object))
    except (Undecided, ZeroDivisionError):
        is_exact = False
    return Constant(stored) if is_exact else Constant.rounding_of(real, stored)


def _check_result_size(node: onnx.NodeProto, call: Call) -> None:
    """Refuse a constant that is too large, before onnxruntime makes it."""
    if node.op_type == "Range":  # whose inferred length can wrap around
        start, limit, step = (call.constant(position).stored.item() for position in range(3))
        checked_size([abs((limit - start) / step)])
    arrays = {name: call.constant(position).stored for position, name in enumerate(node.input) if name}
    types = {
        name: onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in arrays.items()
    }
    small = {name: onnx.numpy_helper.from_array(array) for name, array in arrays.items() if array.size <= _FEW}
    # What ONNX finds wrong with the node, onnxruntime will explain.
    with suppress(onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        schema = onnx.defs.get_schema(node.op_type, call.opset, node.domain)
        for result in onnx.shape_inference.infer_node_outputs(schema, node, types, small).values():
            checked_size([axis.dim_value for axis in result.tensor_type.shape.dim])
