"""Import rules for operators that divide by a measure of their input's size, and for those measures."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx

from relucid.core.arrays import FLOAT_TYPES, Shape
from relucid.core.errors import InputError
from relucid.core.rounding import Reals
from relucid.formats.onnx.layers import multiplied, per_channel, raised, reduce_last_axis, reduced
from relucid.formats.onnx.values import Call, Tensor, TensorBuilder, Value, checked_size, elements_of
from relucid.ops import PiecewiseLinear, Power
from relucid.ops.power import SQUARE, InverseNorm

_ONE = Reals.of(1.0)


class _Standardised(NamedTuple):
    """Runs of elements, brought to mean 0 and variance 1. The other two are [*rows, 1]."""

    result: Tensor
    mean: Tensor | None
    inverse_deviation: Tensor


def _standardised(call: Call, rows: Shape, centres: bool = True) -> _Standardised:
    """A run is the input's elements that share an index in `rows`."""
    builder, x = call.builder, call.tensor(0)

    def mean_of(terms: Tensor) -> Tensor:
        result = reduce_last_axis(builder, terms, "mean")
        return Tensor(result.node, result.index[..., None])

    runs, mean = Tensor(x.node, x.index.reshape(*rows, -1)), None
    if centres:
        mean = mean_of(runs)
        runs = builder.scaled_sum([(runs, _ONE), (mean, -_ONE)])
    variance = builder.shifted(mean_of(builder.activate(runs, SQUARE)), Reals.of(call.number("epsilon", 1e-5)))
    inverse_deviation = builder.activate(variance, Power(-0.5))
    result = builder.products(runs, inverse_deviation)
    return _Standardised(Tensor(result.node, result.index.reshape(x.shape)), mean, inverse_deviation)


def _note_stash_type(call: Call) -> None:
    """The mean and the variance are computed in this type, whatever the tensor's own."""
    stash = onnx.helper.tensor_dtype_to_np_dtype(call.attributes.get("stash_type", onnx.TensorProto.FLOAT)).name
    if stash not in FLOAT_TYPES:
        raise InputError(f"its stash_type is {stash}, and relucid takes {', '.join(FLOAT_TYPES)}")
    call.builder.float_types.add(stash)


def _layer(centres: bool, call: Call) -> list[Value]:
    """The result, and then LayerNormalization's Mean and InvStdDev."""
    _note_stash_type(call)
    shape = call.tensor(0).shape
    rows = shape[: call.attributes.get("axis", -1)]
    standard, mean, inverse_deviation = _standardised(call, rows, centres)
    scaled = multiplied(call.builder, standard, call.value(1))
    result = call.builder.shifted(scaled, call.constant(2).reals) if call.has(2) else scaled
    if mean is None:
        return [result]
    kept = rows + (1,) * (len(shape) - len(rows))
    return [result, *(Tensor(each.node, each.index.reshape(kept)) for each in (mean, inverse_deviation))]


def _by_groups(call: Call) -> Value:
    """InstanceNormalization has a group for each channel."""
    _note_stash_type(call)
    samples, channels, *_ = shape = call.tensor(0).shape
    standard = _standardised(call, (samples, call.attributes.get("num_groups", channels))).result
    scale, bias = (
        per_channel(call.constant(position).reals.rearranged(lambda each: each.repeat(channels // each.size)), shape)
        for position in (1, 2)
    )
    return call.builder.shifted(call.builder.scaled_sum([(standard, scale)]), bias)


def _sum_of(activation: PiecewiseLinear | Power, call: Call) -> Tensor:
    return reduced("sum", call, call.builder.activate(call.tensor(0), activation))


def _length(call: Call) -> Value:
    return raised(call.builder, _sum_of(SQUARE, call), 0.5)


def to_unit_length(builder: TensorBuilder, x: Tensor, p: int, numerator: Tensor | None = None) -> Tensor:
    """x, or else `numerator`, over the p-norm of x along its last axis. Where that may be zero, there are no bounds."""
    total = reduce_last_axis(builder, builder.activate(x, SQUARE if p == 2 else PiecewiseLinear.hinge(-1.0)), "sum")
    scale = builder.activate(total, InverseNorm(-1 / p))
    return builder.products(numerator or x, Tensor(scale.node, scale.index[..., None]))


def _lp_normalization(call: Call) -> Value:
    x, axis, p = call.tensor(0), call.attributes.get("axis", -1), call.attributes.get("p", 2)
    if p not in (1, 2):
        raise InputError(f"its p is {p}, and must be 1 or 2")
    result = to_unit_length(call.builder, Tensor(x.node, np.moveaxis(x.index, axis, -1)), p)
    return Tensor(result.node, np.moveaxis(result.index, -1, axis))


def _local_response(call: Call) -> Value:
    """x / (bias + alpha times the mean square of `size` neighbouring channels) ^ beta."""
    builder, x, size = call.builder, call.tensor(0), call.attributes["size"]
    channels, alpha = x.shape[1], call.number("alpha", 1e-4)
    checked_size([x.index.size, min(size, channels)])
    squares = builder.activate(Tensor(x.node, np.moveaxis(x.index, 1, -1)), SQUARE)
    distances = np.arange(channels) - np.arange(channels)[:, None]
    own, neighbours = np.nonzero((distances >= -((size - 1) // 2)) & (distances <= size // 2))
    rows = np.arange(x.index.size).reshape(squares.shape)[..., own].ravel()
    terms = elements_of(Tensor(squares.node, squares.index[..., neighbours]))
    sums = builder.weighted_sum(terms, rows, Reals.of(np.ones(len(rows))), squares.shape)
    # onnxruntime slides one sum along the channels, so it carries the rounding errors of all that it has passed.
    roundings, total = 2 * channels + size + 4, reduce_last_axis(builder, squares, "sum")
    allowance = Reals.within(0.0, roundings * float(np.finfo(np.float32).eps) * abs(alpha) / size)
    share = Reals.of(alpha) * Reals.of(size).reciprocal()
    base = builder.scaled_sum([(sums, share), (Tensor(total.node, total.index[..., None]), allowance)])
    base = builder.shifted(builder.changed(base, hidden_roundings=roundings), Reals.of(call.number("bias", 1.0)))
    scale = raised(builder, base, -call.number("beta", 0.75))
    return builder.products(x, Tensor(scale.node, np.moveaxis(scale.index, -1, 1)))


RULES: dict[str, Callable[[Call], Value | list[Value]]] = {
    "GroupNormalization": _by_groups,
    "InstanceNormalization": _by_groups,
    "LayerNormalization": partial(_layer, True),
    "LpNormalization": _lp_normalization,
    "LRN": _local_response,
    "ReduceL1": partial(_sum_of, PiecewiseLinear.hinge(-1.0)),
    "ReduceL2": _length,
    "ReduceSumSquare": partial(_sum_of, SQUARE),
    "RMSNormalization": partial(_layer, False),
}
