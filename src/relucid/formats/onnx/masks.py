"""Scores that a constant mask sets to minus infinity, on their way to a Softmax. No node ever holds an infinity."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx

from relucid.core.arrays import Array, Mask
from relucid.core.errors import InputError
from relucid.core.rounding import Reals
from relucid.formats.onnx import movement
from relucid.formats.onnx.runtime import run_node
from relucid.formats.onnx.softmax import class_rows, softmax
from relucid.formats.onnx.values import Call, Constant, Tensor, Value

MISPLACED = "minus infinity is supported only as a mask on the way to a Softmax"
_MAKERS = {"Add", "Sum", "Where"}
_PASSERS = {*_MAKERS, *movement.RULES, "Div", "Mul"} - {"Dropout", "Shape", "Size"}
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
    """With finite numbers where it is hidden."""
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


def masked_softmax(call: Call) -> Value:
    """Rows with equally many scores in view share a Softmax over just those."""
    builder, x, rows = call.builder, call.tensor(0), class_rows(call)
    rows = rows.reshape(-1, rows.shape[-1])
    is_shown = ~hidden_in(x).ravel()[rows]
    counts = is_shown.sum(axis=1)
    if not counts.all():
        raise InputError("its mask hides a whole row of scores")
    parts: list[Value] = [Constant(np.zeros(1), Reals.within(np.zeros(1), _HIDDEN_SHARE))]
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


def is_mask_arithmetic(operands: Mapping[str, Constant], result: Array) -> bool:
    """Whether constants that are all 0, 1, -1 or infinite made a mask. Nothing is rounded then."""
    arrays = [each.stored for each in operands.values() if each.stored.dtype.kind == "f"]
    if not (result.size and result.flat[0] in (0, -np.inf) and np.isin(result, (0, -np.inf)).all()):
        return False
    is_plain = all(np.isin(np.abs(each), (0, 1, np.inf)).all() for each in arrays)
    return is_plain and any(np.isinf(each).any() for each in (*arrays, result))
