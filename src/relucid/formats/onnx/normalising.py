"""Import rules for operators that divide by a measure of their input's size, and for those measures."""

from collections.abc import Callable
from functools import partial

import onnx

from relucid.core.arrays import FLOAT_TYPES, Shape
from relucid.core.errors import InputError
from relucid.core.rounding import Reals
from relucid.formats.onnx.layers import multiplied, per_channel, raised, reduce_last_axis, reduced
from relucid.formats.onnx.values import Call, Tensor, Value
from relucid.ops import PiecewiseLinear, Power
from relucid.ops.power import SQUARE

_ONE = Reals.of(1.0)


def _standardised(call: Call, rows: Shape, centres: bool = True) -> Tensor:
    """The input, with each run of elements that shares an index in `rows` brought to mean 0 and variance 1."""
    builder, x = call.builder, call.tensor(0)

    def mean(terms: Tensor) -> Tensor:
        result = reduce_last_axis(builder, terms, "mean")
        return Tensor(result.node, result.index[..., None])

    runs = Tensor(x.node, x.index.reshape(*rows, -1))
    if centres:
        runs = builder.scaled_sum([(runs, _ONE), (mean(runs), -_ONE)])
    variance = builder.shifted(mean(builder.activate(runs, SQUARE)), Reals.of(call.number("epsilon", 1e-5)))
    result = builder.products(runs, builder.activate(variance, Power(-0.5)))
    return Tensor(result.node, result.index.reshape(x.shape))


def _note_stash_type(call: Call) -> None:
    """The mean and the variance are computed in this type, whatever the tensor's own."""
    stash = onnx.helper.tensor_dtype_to_np_dtype(call.attributes.get("stash_type", onnx.TensorProto.FLOAT)).name
    if stash not in FLOAT_TYPES:
        raise InputError(f"its stash_type is {stash}, and relucid takes {', '.join(FLOAT_TYPES)}")
    call.builder.float_types.add(stash)


def _layer(centres: bool, call: Call) -> Value:
    _note_stash_type(call)
    rows = call.tensor(0).shape[: call.attributes.get("axis", -1)]
    scaled = multiplied(call.builder, _standardised(call, rows, centres), call.value(1))
    return call.builder.shifted(scaled, call.constant(2).reals) if call.has(2) else scaled


def _by_groups(call: Call) -> Value:
    """InstanceNormalization has a group for each channel."""
    _note_stash_type(call)
    samples, channels, *_ = shape = call.tensor(0).shape
    standard = _standardised(call, (samples, call.attributes.get("num_groups", channels)))
    scale, bias = (
        per_channel(call.constant(position).reals.rearranged(lambda each: each.repeat(channels // each.size)), shape)
        for position in (1, 2)
    )
    return call.builder.shifted(call.builder.scaled_sum([(standard, scale)]), bias)


def _sum_of(activation: PiecewiseLinear | Power, call: Call) -> Tensor:
    return reduced("sum", call, call.builder.activate(call.tensor(0), activation))


def _length(call: Call) -> Value:
    return raised(call.builder, _sum_of(SQUARE, call), 0.5)


RULES: dict[str, Callable[[Call], Value | list[Value]]] = {
    "GroupNormalization": _by_groups,
    "InstanceNormalization": _by_groups,
    "LayerNormalization": partial(_layer, True),
    "ReduceL1": partial(_sum_of, PiecewiseLinear.hinge(-1.0)),
    "ReduceL2": _length,
    "ReduceSumSquare": partial(_sum_of, SQUARE),
    "RMSNormalization": partial(_layer, False),
}
