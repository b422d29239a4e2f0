"""Comparing one node with onnxruntime, on random inputs.

onnxruntime departs from the standard on some operators' attributes, and a dead unit would hide that from a whole model.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

import numpy as np
import onnx

from relucid.core.arrays import Array
from relucid.core.errors import InputError
from relucid.formats.onnx import attention, recurrent, resizing, sliding
from relucid.formats.onnx.agreement import MISMATCH, PLAIN_AGREEMENT
from relucid.formats.onnx.isolated import Isolated
from relucid.formats.onnx.runtime import run_node
from relucid.formats.onnx.values import Call, Constant, Tensor, Value

_CHECKED = frozenset({*attention.RULES, *recurrent.RULES, *resizing.RULES, *sliding.RULES, "Pad", "Slice"})


def check_alone(
    node: onnx.NodeProto, call: Call, rule: Callable[[Call], Value | list[Value]], model: onnx.ModelProto
) -> None:
    """Refuse a node of those operators that the rule reads differently."""
    varying = [position for position, value in enumerate(call.inputs) if isinstance(value, Tensor)]
    if node.op_type not in _CHECKED or not varying:
        return
    if node.op_type == "MaxPool" and any(node.output[1:]):
        raise InputError("its second output, the indices, is not supported")
    random, arrays = np.random.default_rng(0), dict[int, Array]()
    for position, value in enumerate(call.inputs):  # in float32, which onnxruntime has every kernel for
        if isinstance(value, Constant) and position:
            is_float = value.stored.dtype.kind == "f" or (node.op_type, position) == ("Pad", 2)  # it may pad integers
            arrays[position] = value.stored.astype(np.float32) if is_float else value.stored
        elif value is not None:
            arrays[position] = random.standard_normal(value.shape, np.float32)
    alone = deepcopy(node)  # one tensor may be several of its inputs
    alone.input[:] = [name and f"input {position}" for position, name in enumerate(node.input)]
    results = run_node(alone, {alone.input[position]: array for position, array in arrays.items()}, model)
    inputs = [Constant(arrays[k]) if k in varying else value for k, value in enumerate(call.inputs)]
    outputs = [position for position, name in enumerate(node.output) if name]
    for output, theirs in zip(outputs, results, strict=True):
        ours = Isolated(rule, replace(call, inputs=inputs), arrays[0].shape, output).evaluate(arrays[0])
        tolerance = 10 * PLAIN_AGREEMENT * np.abs(ours).max(initial=0) + np.finfo(np.float32).tiny
        if ours.shape != theirs.shape or (np.abs(ours - theirs)[np.isfinite(theirs)] > tolerance).any():
            raise InputError(MISMATCH)
