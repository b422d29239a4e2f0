"""Import rules for the linear models and the preprocessing of `ai.onnx.ml`, as scikit-learn's exporter writes them."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from relucid.core.errors import InputError, quoted
from relucid.core.rounding import Reals, Rounding
from relucid.formats.onnx.layers import matrix_product, reduce_last_axis, signed_sum
from relucid.formats.onnx.normalising import to_unit_length
from relucid.formats.onnx.ranking import scores_behind, winners
from relucid.formats.onnx.softmax import softmax
from relucid.formats.onnx.steps import by_sign, copied, equals, holds_integers, truncated
from relucid.formats.onnx.values import Call, Constant, Tensor, TensorBuilder, Value
from relucid.ops import PiecewiseLinear, Power
from relucid.ops.power import InverseNorm
from relucid.ops.smooth import Sigmoid

_FLOAT32, _ONE = np.dtype(np.float32), Reals.of(1.0)
_ROOT_OF_UNDERFLOW = Rounding(absolute=2.0**-62)  # what a root gives in place of a float32 that is lost


def _in_float32(call: Call) -> Tensor:
    """The first input. These operators compute in float32, whatever they are given."""
    builder, x = call.builder, call.tensor(0)
    if builder.dtype == _FLOAT32:
        return x
    builder.dtype = _FLOAT32
    return copied(builder, x)


def _scores(call: Call, count: int) -> Tensor:
    """[row, count]"""
    x = _in_float32(call)
    weights = Constant(np.array(call.attributes["coefficients"], np.float32).reshape(count, -1).T)
    products = matrix_product(call.builder, Tensor(x.node, np.atleast_2d(x.index)), weights)
    intercepts = np.array(call.attributes.get("intercepts") or [0] * count, np.float32).reshape(count)
    return call.builder.shifted(products, Constant(intercepts).reals)


def _transformed(call: Call, scores: Tensor) -> Value:
    kind = call.attributes.get("post_transform", "NONE")
    if kind == "NONE":
        return scores
    if kind not in ("LOGISTIC", "SOFTMAX") or scores.shape[1] == 1:
        raise InputError(f"its post_transform {quoted(kind)} is not supported on {scores.shape[1]} scores")
    if kind == "LOGISTIC":
        return call.builder.activate(scores, Sigmoid())
    return softmax(replace(call, inputs=[scores], attributes={}))


def _linear_regressor(call: Call) -> Value:
    return _transformed(call, _scores(call, call.attributes.get("targets", 1)))


def _linear_classifier(call: Call) -> list[Value]:
    builder, labels = call.builder, call.attributes.get("classlabels_ints")
    count = len(labels or call.attributes["classlabels_strings"])
    if len(call.attributes["intercepts"]) != count:
        raise InputError("it needs a row of coefficients and an intercept for each of its classes")
    scores = _scores(call, count)
    label: Value = Constant(np.zeros(0, str))  # words are no numbers, so nothing can use them
    if labels:
        masks = builder.masks_behind[winners(builder, scores).node]
        label = matrix_product(builder, masks, Constant(np.array(labels)))
    return [label, _transformed(call, scores)]


def _normalizer(call: Call) -> Value:
    builder, x, norm = call.builder, _in_float32(call), call.attributes.get("norm", "MAX")
    if norm == "MAX":  # of the values themselves, and not of their sizes
        largest = builder.activate(reduce_last_axis(builder, x, "max"), InverseNorm(-1.0))
        return builder.products(x, Tensor(largest.node, largest.index[..., None]))
    if norm == "L2":  # onnxruntime takes the root of x^2 / sum, in which the square and the quotient can underflow
        scaled = to_unit_length(builder, x, 2, copied(builder, x, execution=_ROOT_OF_UNDERFLOW))
        return copied(builder, scaled, execution=_ROOT_OF_UNDERFLOW)
    if not scores_behind(builder, x):
        return to_unit_length(builder, x, 1)
    # Probabilities add up to 1 but for the rounding of their own sum, and of this one.
    result = copied(builder, x, hidden_roundings=2 * x.shape[-1])
    if x.node in builder.scores_behind and builder.is_whole(x):
        builder.scores_behind[result.node] = builder.scores_behind[x.node]
    return result


def _binarizer(call: Call) -> Value:
    excess = call.builder.shifted(call.tensor(0), Reals.of(-call.number("threshold", 0.0)))
    return by_sign(call.builder, excess, (0, 0, 1))


def _imputer(call: Call) -> Value:
    builder, x, attributes = call.builder, call.tensor(0), call.attributes
    kind = "float" if builder.dtype.kind == "f" else "int64"
    missing, fillers = attributes.get(f"replaced_value_{kind}", 0), np.array(attributes[f"imputed_value_{kind}s"])
    if not math.isfinite(missing):  # no region holds such an input, and no bounds pass through such a value
        return x
    if len(x.shape) > 2 and len(fillers) > 1:
        raise InputError("onnxruntime has a value for each feature only if the input has at most two axes")
    if len(fillers) not in (1, *x.shape[-1:]):
        raise InputError("it needs one imputed value, or one for each feature")
    changes = Constant(fillers).reals + Reals.of(-missing)
    return builder.scaled_sum([(x, _ONE), (equals(builder, x, np.array(missing)), changes)])


def _undefined_outside(builder: TensorBuilder, x: Tensor, categories: list[int]) -> Tensor:
    """For a column of integers, 0 at these categories, and no value anywhere else."""
    ordered = np.unique(categories)
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
    firsts, lasts = (np.array([run[end] for run in runs]) for end in (0, -1))
    doubled = builder.shifted(builder.scaled_sum([(x, Reals.of(2.0))]), Reals.of(-(firsts + lasts)))
    excess = builder.shifted(builder.activate(doubled, PiecewiseLinear.hinge(-1.0)), Reals.of(firsts - lasts))
    least = reduce_last_axis(builder, excess, "min")
    root = builder.activate(by_sign(builder, Tensor(least.node, least.index[..., None]), (1, 1, -1)), Power(0.5))
    return builder.shifted(root, -_ONE)


def _one_hot_encoder(call: Call) -> Value:
    builder, x, categories = call.builder, call.tensor(0), call.attributes.get("cats_int64s")
    if not categories or len(set(categories)) < len(categories):
        raise InputError("its categories must be distinct integers")
    if builder.dtype.kind == "f" and not holds_integers(builder, x.node):
        x = truncated(builder, x, np.dtype(np.int64))
    column = Tensor(x.node, x.index[..., None])
    masks = equals(builder, column, np.array(categories))
    if not call.attributes.get("zeros", 1):  # the runtime stops at an unknown category
        masks = signed_sum(builder, [masks, _undefined_outside(builder, column, categories)], [1, 1])
    builder.dtype = _FLOAT32
    return masks


RULES: dict[str, Callable[[Call], Value | list[Value]]] = {
    "Binarizer": _binarizer,
    "Imputer": _imputer,
    "LinearClassifier": _linear_classifier,
    "LinearRegressor": _linear_regressor,
    "Normalizer": _normalizer,
    "OneHotEncoder": _one_hot_encoder,
}
