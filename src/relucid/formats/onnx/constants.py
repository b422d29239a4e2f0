"""Folding the nodes whose inputs are all constants."""

import operator
from collections.abc import Callable
from functools import reduce

import numpy as np
import onnx

from relucid.basics.errors import InputError
from relucid.basics.rounding import Reals, gamma
from relucid.formats.onnx.runtime import run_node
from relucid.formats.onnx.values import Call, Constant, checked_size

# Arithmetic whose real value we follow beside the runtime's rounded one.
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
_RANDOM = ("Random", "Bernoulli", "Multinomial")


def fold(node: onnx.NodeProto, call: Call, model: onnx.ModelProto) -> list[Constant]:
    if node.op_type.startswith(_RANDOM):
        raise InputError("its result is random")
    if node.op_type == "Constant" and "value" in call.attributes:
        return [Constant(call.attributes["value"])]
    operands = {name: call.constant(position) for position, name in enumerate(node.input) if name}
    _check_result_size(node.op_type, call)
    results = run_node(node, {name: constant.stored for name, constant in operands.items()}, model)
    if node.op_type not in _ARITHMETIC or results[0].dtype.kind != "f" or not np.isfinite(results[0]).all():
        return [Constant(result) for result in results]
    real = _ARITHMETIC[node.op_type](*(operands[name].reals for name in node.input))
    # The error reaches the runtime's value too, so bounds hold for either reading of the constant.
    error = np.asarray(np.maximum(real.radius, np.abs(real.value - results[0]) * (1 + gamma(0))))
    return [Constant(results[0], Reals(real.value, error, lambda: real.exact))]


def _check_result_size(op_type: str, call: Call) -> None:
    if op_type == "ConstantOfShape":
        checked_size(call.setting("shape", 0))
    elif op_type == "Range":
        start, limit, step = (call.constant(position).stored.item() for position in range(3))
        checked_size([abs((limit - start) / step)])
    elif op_type in _ARITHMETIC:
        checked_size(np.broadcast_shapes(*(value.shape for value in call.operands)))
