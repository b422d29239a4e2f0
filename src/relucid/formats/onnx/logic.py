"""Import rules for comparisons, for choices that depend on the input, and for casts to and from whole numbers.

True and false are 1 and 0.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx

from relucid.core.errors import InputError
from relucid.core.rounding import Reals, Rounding
from relucid.formats.onnx import layers, movement, ranking, steps, tabular
from relucid.formats.onnx.steps import LARGEST_WHOLE, by_sign, copied
from relucid.formats.onnx.values import Call, Constant, Tensor, TensorBuilder, Value

_BOOL, _ONE = np.dtype(bool), Reals.of(1.0)
_CAN_WRAP = {"Abs", "Add", "Mul", "Neg", "ReduceSum", "Sub"}
_CANNOT_WRAP = {*movement.RULES, "Clip", "Max", "Min", "ReduceMax", "ReduceMin", "Relu", "Trilu"}
_CANNOT_WRAP |= {*movement.MACHINE_LEARNING, *tabular.RULES}


def _compare(values: tuple[int, int, int], call: Call) -> Value:
    result = by_sign(call.builder, layers.signed_sum(call.builder, call.operands, [1, -1]), values)
    call.builder.dtype = _BOOL
    return result


def _negated(builder: TensorBuilder, truth: Tensor) -> Tensor:
    return builder.shifted(builder.scaled_sum([(truth, -_ONE)]), _ONE)


def _where(call: Call) -> Value:
    builder, truth, branches = call.builder, call.value(0), [call.value(1), call.value(2)]
    if isinstance(truth, Constant):
        return builder.chosen(truth.stored, *branches)
    if all(isinstance(branch, Tensor) for branch in branches):
        parts = [layers.multiplied(builder, truth, layers.signed_sum(builder, branches, [1, -1])), branches[1]]
    else:
        builder.dtype = next(branch.stored.dtype for branch in branches if isinstance(branch, Constant))
        parts = [
            layers.multiplied(builder, *pair) for pair in zip((truth, _negated(builder, truth)), branches, strict=True)
        ]
    return layers.signed_sum(builder, parts, [1, 1])


def _unless_it_wraps(builder: TensorBuilder, x: Tensor, signed: np.dtype[Any]) -> Tensor:
    """A copy that has bounds only where it fits in this type."""
    return copied(builder, x, only_moves=True, execution=Rounding(largest=min(np.iinfo(signed).max, LARGEST_WHOLE)))


def _cast(call: Call) -> Value | list[Value]:
    builder, x, source, target = call.builder, call.value(0), call.builder.dtype, movement.cast_target(call)
    if isinstance(x, Constant) or target.kind not in "biuf" or source.kind == target.kind == "f":
        return movement.RULES["Cast"](call)
    if source in (_BOOL, target) or (target.kind != "f" and np.can_cast(source, target)):
        result = x
    elif target == _BOOL:
        result = by_sign(builder, x, (1, 0, 1))
    elif target.kind == "f":
        result = copied(builder, x)  # which rounds when it is executed
    elif source.kind == "f":
        result = steps.truncated(builder, x, target)
    elif target.kind == "i":
        result = _unless_it_wraps(builder, x, target)
    else:
        raise InputError(f"a cast from {source} to {target} is not supported")
    builder.dtype = target
    return result


def is_position(node: onnx.NodeProto, output: str) -> bool:
    """Whether an output holds int64 positions or labels, beside another of the type that the node computes in."""
    place = {"LinearClassifier": 0, "TopK": 1}.get(node.op_type)
    return place is not None and output in node.output[place : place + 1]


def on_whole_numbers(op_type: str, rule: Callable[[Call], Value | list[Value]], call: Call) -> Value | list[Value]:
    """Apply a rule to integers or truths, if its reading over the reals is right. What may wrap gets no bounds."""
    dtype = call.builder.dtype
    if op_type in _CANNOT_WRAP or op_type in RULES:
        return rule(call)
    if op_type not in _CAN_WRAP or dtype.kind != "i":
        raise InputError(f"it is not supported on {dtype} tensors; cast them to floats first")
    result = rule(call)
    assert isinstance(result, Tensor)
    return _unless_it_wraps(call.builder, result, dtype)


RULES: dict[str, Callable[[Call], Value | list[Value]]] = {
    **ranking.RULES,
    **steps.RULES,
    "And": layers.RULES["Min"],
    "Cast": _cast,
    "CastLike": _cast,
    "Equal": partial(_compare, (0, 1, 0)),
    "Greater": partial(_compare, (0, 0, 1)),
    "GreaterOrEqual": partial(_compare, (0, 1, 1)),
    "Less": partial(_compare, (1, 0, 0)),
    "LessOrEqual": partial(_compare, (1, 1, 0)),
    "Not": lambda call: _negated(call.builder, call.tensor(0)),
    "Or": layers.RULES["Max"],
    "Where": _where,
    "Xor": partial(_compare, (1, 0, 1)),
}
