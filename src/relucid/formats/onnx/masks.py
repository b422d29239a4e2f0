"""Scores that a constant mask sets to minus infinity, on their way to a Softmax. No node ever holds an infinity."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from relucid.core.arrays import Array, Mask
from relucid.core.errors import InputError, Undecided
from relucid.core.rounding import Reals
from relucid.formats.onnx import movement
from relucid.formats.onnx.runtime import run_node
from relucid.formats.onnx.softmax import class_rows, softmax
from relucid.formats.onnx.values import Call, Constant, Tensor, Value, elements_of

MISPLACED = "minus infinity is supported only as a mask on the way to a Softmax, and only if that mask is a constant"
_MAKERS = {"Add", "Sum", "Where"}
_PASSERS = {*_MAKERS, *movement.RULES, "Div", "Mul"} - {"Dropout", "Shape", "Size"}
_NEUTRAL = 0, -np.inf  # what a pure mask holds
_VERY_LOW = -(2.0**100)  # exporters write the lowest float for minus infinity
_HIDDEN_SHARE = 2.0**-100  # a runtime's exponential may stop short of zero


@dataclass(frozen=True, eq=False)
class Masked(Tensor):
    """A tensor that is minus infinity where it is `hidden`, whatever its node has there."""

    hidden: Mask


def hidden_in(value: Value) -> Mask:
    if isinstance(value, Constant):
        return np.asarray(value.stored == -np.inf)
    return value.hidden if isinstance(value, Masked) else np.zeros(value.shape, bool)


def masked(tensor: Tensor, hidden: Mask) -> Tensor:
    return Masked(tensor.node, tensor.index, np.broadcast_to(hidden, tensor.shape)) if hidden.any() else tensor


def unmasked(value: Value) -> Value:
    """The value with finite numbers where it is hidden."""
    if isinstance(value, Tensor):
        return Tensor(value.node, value.index)
    hidden = hidden_in(value)
    if hidden.any() and value.computed:
        raise InputError(MISPLACED)
    return Constant(np.where(hidden, np.zeros_like(value.stored), value.stored)) if hidden.any() else value


def are_involved(node: onnx.NodeProto, call: Call) -> bool:
    """Whether this node masks a tensor that varies, or reads one that is masked."""
    if any(isinstance(value, Masked) for value in call.inputs):
        return node.op_type not in ("Shape", "Size")
    constants = [value for value in call.inputs if isinstance(value, Constant)]
    is_varying = len(constants) < len(call.operands)
    return is_varying and node.op_type in _MAKERS and any(hidden_in(each).any() for each in constants)


def through(
    node: onnx.NodeProto, call: Call, rule: Callable[[Call], Value | list[Value]], model: onnx.ModelProto
) -> list[Value]:
    """Apply a rule to the finite parts. onnxruntime shows where the infinities go."""
    if node.op_type == "Softmax":
        return [masked_softmax(call)]
    varying = [position for position, value in enumerate(call.inputs) if isinstance(value, Tensor)]
    is_product = node.op_type in ("Div", "Mul") and (len(varying) > 1 or (node.op_type, varying) == ("Div", [1]))
    is_steered = varying[:1] == [0] if node.op_type == "Where" else node.op_type in movement.RULES and varying != [0]
    if node.op_type not in _PASSERS or is_product or (is_steered and node.op_type != "Concat"):
        raise InputError(MISPLACED)

    def marks(value: Value) -> Array:
        if isinstance(value, Constant):
            return value.stored
        return np.where(hidden_in(value), -np.inf, 0).astype(call.builder.dtype)

    feeds = {name: marks(call.value(position)) for position, name in enumerate(node.input) if name}
    marked = run_node(node, feeds, model)
    if not all(each.dtype.kind == "f" and (each < np.inf).all() for each in marked):
        raise InputError(MISPLACED)
    finite = rule(replace(call, inputs=[value and unmasked(value) for value in call.inputs]))
    results = zip(finite if isinstance(finite, list) else [finite], marked, strict=True)
    return [masked(call.builder.as_tensor(result), each == -np.inf) for result, each in results]


def _unknown(values: Array | float, allowance: float) -> Reals:
    """Numbers that are known only within an allowance, so that rationals never take `values` for them."""

    def refuse() -> Array:
        raise Undecided("the margin is within rounding of zero, and a mask rules out exact arithmetic")

    return replace(Reals.within(values, allowance), recipe=refuse)


def masked_softmax(call: Call) -> Value:
    """Rows with equally many scores in view share a Softmax over just those."""
    builder, x, rows = call.builder, call.tensor(0), class_rows(call)
    rows = rows.reshape(-1, rows.shape[-1])
    is_shown = ~hidden_in(x).ravel()[rows]
    counts = is_shown.sum(axis=1)
    if not counts.all():
        raise InputError("its mask hides a whole row of scores")
    parts: list[Value] = [Constant(np.zeros(1), _unknown(np.zeros(1), _HIDDEN_SHARE))]
    places, start = np.zeros(x.index.size, np.intp), 1
    for count in np.unique(counts).tolist():
        shown = rows[counts == count][is_shown[counts == count]].reshape(-1, count)
        scores = Tensor(x.node, x.index.ravel()[shown])
        if count == 1:  # the result is 1, but has no bounds unless the score has some
            parts.append(builder.shifted(builder.scaled_sum([(scores, Reals.of(0.0))]), Reals.of(1.0)))
        else:
            parts.append(softmax(replace(call, inputs=[scores], attributes={"axis": 1})))
        places[shown.ravel()], start = start + np.arange(shown.size), start + shown.size
    return builder.move(parts, lambda *arrays: np.concatenate(arrays, axis=None)[places].reshape(x.shape))


def with_infinities(value: Value | None) -> Value | None:
    """A constant with minus infinity in place of very low numbers. Anything else stays as it is."""
    if not isinstance(value, Constant) or value.stored.dtype.name not in ("float32", "float64"):
        return value
    is_low = (value.stored <= _VERY_LOW) & np.isfinite(value.stored)
    if not is_low.any():
        return value
    if real := value.computed:  # any error in the others must vanish in the allowance for hidden shares
        is_exact = (real.value == value.stored) & (real.radius < _HIDDEN_SHARE**2)
        if not np.where(is_low, real.value + real.radius <= _VERY_LOW, is_exact).all():
            return value
    return Constant(np.where(is_low, -np.inf, value.stored).astype(value.stored.dtype))


def as_infinite_mask(node: onnx.NodeProto, call: Call) -> Call | None:
    """If this Add or Where masks one tensor with very low numbers, the same call with minus infinity."""
    varying = [position for position, value in enumerate(call.inputs) if isinstance(value, Tensor)]
    if node.op_type not in ("Add", "Where") or len(varying) != 1 or (node.op_type, varying) == ("Where", [0]):
        return None
    inputs = [with_infinities(value) for value in call.inputs]
    return None if inputs == list(call.inputs) else replace(call, inputs=inputs)


def very_low_softmax(call: Call) -> Value | None:
    """`masked_softmax`, where the mask really has very low numbers. None if it hides a whole row.

    While the sizes of a row's scores add up to less than a quarter of those numbers, the hidden shares are as good as
    zero. Each share gets that sum, over that quarter, as an error, which covers any result beyond that.
    """
    builder, x, rows = call.builder, call.tensor(0), class_rows(call)
    rows = rows.reshape(-1, rows.shape[-1])
    if hidden_in(x).ravel()[rows].all(axis=1).any():
        return None
    shares, numbers = builder.as_tensor(masked_softmax(call)), np.arange(rows.size) // rows.shape[1]
    scores = elements_of(Tensor(x.node, x.index.ravel()[rows]))
    doubt = builder.weighted_sum(scores, numbers, _unknown(np.zeros(rows.size), -4 / _VERY_LOW), (len(rows),))
    spread = Tensor(doubt.node, numbers[rows.ravel().argsort()].reshape(x.shape))
    return builder.scaled_sum([(shares, Reals.of(1.0)), (spread, _unknown(0.0, 1.0))])


def is_mask_arithmetic(op_type: str, operands: Sequence[Array], result: Array) -> bool:
    """Whether an operator made a mask out of constants, and rounded nothing."""
    if not (np.isneginf(result).any() or any(np.isinf(each).any() for each in operands if each.dtype.kind == "f")):
        return False
    if op_type == "Add":
        first, second = operands
        return bool(((result < np.inf) & (np.isin(first, _NEUTRAL) | np.isin(second, _NEUTRAL))).all())
    is_plain = all(np.isin(np.abs(each), (0, 1, np.inf)).all() for each in operands if each.dtype.kind == "f")
    return is_plain and bool(np.isin(result, _NEUTRAL).all())
