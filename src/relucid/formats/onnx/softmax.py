"""Softmax, spelt with activations of bounded slope: softmax(z)_i = sigmoid(z_i - logsumexp of the others)."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from relucid.core.errors import InputError
from relucid.core.limits import MAX_SOFTMAX_CLASSES
from relucid.core.rounding import Reals
from relucid.formats.onnx.values import Call, Tensor, TensorBuilder, Value, checked_size
from relucid.ops import Affine
from relucid.ops.smooth import Sigmoid, Softplus

_PLUS, _MINUS = Reals.of(1.0), Reals.of(-1.0)
_AXIS_ALONE_SINCE = 13  # before this opset, Softmax flattens all axes from its own on


def _log_sum_exp(builder: TensorBuilder, terms: Tensor) -> Tensor:
    """Over the last axis, by a tournament: log(e^a + e^b) = a + softplus(b - a)."""
    while (count := terms.shape[-1]) > 1:
        first, second, rest = (
            Tensor(terms.node, part) for part in np.split(terms.index, [count // 2, count // 2 * 2], -1)
        )
        excess = builder.activate(builder.scaled_sum([(second, _PLUS), (first, _MINUS)]), Softplus())
        terms = builder.scaled_sum([(first, _PLUS), (excess, _PLUS)])
        if count % 2:
            joined = builder.move([terms, rest], lambda *parts: np.concatenate(parts, axis=-1))
            assert isinstance(joined, Tensor)
            terms = joined
    return Tensor(terms.node, terms.index[..., 0])


def _by_rows(name: str, normalise: Callable[[TensorBuilder, Tensor], Tensor], call: Call) -> Value:
    """`normalise` takes [row, class], and ends in an affine node."""
    builder, x = call.builder, call.tensor(0)
    axis = call.attributes.get("axis", -1 if call.opset >= _AXIS_ALONE_SINCE else 1)
    positions = np.arange(x.index.size).reshape(x.shape)
    rows = (
        np.moveaxis(positions, axis, -1) if call.opset >= _AXIS_ALONE_SINCE else positions.reshape(*x.shape[:axis], -1)
    )
    classes = rows.shape[-1]
    if not 2 <= classes <= MAX_SOFTMAX_CLASSES:
        raise InputError(f"it has {classes} classes, and relucid takes from 2 to {MAX_SOFTMAX_CLASSES}")
    scores = Tensor(x.node, x.index.ravel()[rows.reshape(-1, classes)])
    result, last = normalise(builder, scores), builder.nodes[-1]
    assert isinstance(last.op, Affine)
    builder.nodes[-1] = replace(last, op=replace(last.op, hidden_roundings=classes))  # the runtime's own sum
    order = rows.ravel().argsort().reshape(x.shape)
    output = Tensor(result.node, result.index.ravel()[order])
    if rows.size == classes:
        builder.scores_behind[output.node] = Tensor(x.node, scores.index.ravel()), name
    return output


def _probabilities(builder: TensorBuilder, scores: Tensor) -> Tensor:
    classes = scores.shape[-1]
    checked_size([scores.index.size, classes])
    others = Tensor(scores.node, scores.index[:, (np.arange(classes)[:, None] + np.arange(1, classes)) % classes])
    odds = builder.scaled_sum([(scores, _PLUS), (_log_sum_exp(builder, others), _MINUS)])
    return builder.scaled_sum([(builder.activate(odds, Sigmoid()), _PLUS)])


def _logarithms(builder: TensorBuilder, scores: Tensor) -> Tensor:
    total = _log_sum_exp(builder, scores)
    return builder.scaled_sum([(scores, _PLUS), (Tensor(total.node, total.index[:, None]), _MINUS)])


softmax = partial(_by_rows, "Softmax", _probabilities)
log_softmax = partial(_by_rows, "LogSoftmax", _logarithms)
