"""Import rules for Softmax and LogSoftmax."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from relucid.core.arrays import Indices
from relucid.core.errors import InputError
from relucid.core.rounding import Reals
from relucid.formats.onnx.values import Call, Tensor, TensorBuilder, Value

_AXIS_ALONE_SINCE = 13  # before this opset, Softmax flattens all axes from its own on


def class_rows(call: Call) -> Indices:
    """[..., class]: the row-major positions of the scores."""
    shape = call.value(0).shape
    positions = np.arange(math.prod(shape)).reshape(shape)
    if call.opset >= _AXIS_ALONE_SINCE:
        return np.moveaxis(positions, call.attributes.get("axis", -1), -1)
    return positions.reshape(*shape[: call.attributes.get("axis", 1)], -1)


def _by_rows(name: str, normalise: Callable[[TensorBuilder, Tensor], Tensor], call: Call) -> Value:
    """`normalise` takes and gives [row, class]."""
    builder, x, rows = call.builder, call.tensor(0), class_rows(call)
    if (classes := rows.shape[-1]) < 2:
        raise InputError(f"it has {classes} classes, and needs at least 2")
    scores = Tensor(x.node, x.index.ravel()[rows.reshape(-1, classes)])
    result = normalise(builder, scores)
    if rows.size == classes:
        builder.scores_behind[result.node] = Tensor(x.node, scores.index.ravel()), name
    return Tensor(result.node, result.index.ravel()[rows.ravel().argsort().reshape(x.shape)])


def _probabilities(builder: TensorBuilder, scores: Tensor) -> Tensor:
    from relucid.ops.softmax import Softmax

    return builder.new(scores.shape, Softmax(builder.view_of(scores)), scores.node)


def _logarithms(builder: TensorBuilder, scores: Tensor) -> Tensor:
    from relucid.ops.softmax import LogSumExp

    total = builder.new((len(scores.index), 1), LogSumExp(builder.view_of(scores)), scores.node)
    return builder.scaled_sum([(scores, Reals.of(1.0)), (total, Reals.of(-1.0))])


softmax = partial(_by_rows, "Softmax", _probabilities)
log_softmax = partial(_by_rows, "LogSoftmax", _logarithms)
