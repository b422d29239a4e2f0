"""Import rules for quantizers, static and dynamic.

An integer tensor is a node like any other. The builder remembers which nodes are multiples of a quantizer's codes, so
scales end up in the weights, and quantizing what is on the grid already costs nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx

from relucid.core.arrays import Array, Floats, Shape
from relucid.core.errors import InputError
from relucid.core.rounding import Reals, Rounding
from relucid.formats.onnx import layers, movement
from relucid.formats.onnx.values import Call, Constant, Tensor, TensorBuilder, Value, elements_of
from relucid.ops import PiecewiseLinear, Staircase
from relucid.ops.dynamic_quantizer import REACH, STEPS
from relucid.ops.piecewise import RELU

_CODES = {"int8": (-128, 127), "uint8": (0, 255), "int4": (-8, 7), "uint4": (0, 15), "int2": (-2, 1), "uint2": (0, 3)}
_SCALES = 2.0**-40, 2.0**40  # of activations: within these, moving a scale across a sum cannot overflow it
# A kernel may work on codes with their zero points still in them, so its rounding is relative to 256 steps.
_RAW_ROUNDING = 256 * 2.0**-21
_QUANTIZER = Rounding(absolute=_RAW_ROUNDING, largest=2.0**80)
_FOLDED_ROUNDINGS = 4  # in the scales that a sum absorbs
_FAR_FROM_A_TIE = 0.499
_TIED_STEPS = 1.25  # shares with one code are a step apart at most; a runtime's error is far below the other quarter
_MOST_TIED_SHARE = 0.5  # of the top probability; a wider tie would give away more than bounds on the Softmax lose


class Scaling(NamedTuple):
    """A scale and a zero point that broadcast against their tensor."""

    scale: Array
    zero: Array
    codes: str  # the integer type

    @property
    def is_uniform(self) -> bool:
        return bool((self.scale == self.scale.flat[0]).all() and (self.zero == self.zero.flat[0]).all())


def _along(values: Array, shape: Shape, axis: int, block: int) -> Array:
    if values.size == 1:
        return values.reshape(())
    if block:
        return np.repeat(values, block, axis).take(np.arange(shape[axis]), axis)
    if values.ndim > 1:
        return values
    return values.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))


def scaling_of(call: Call, scale_at: int | None, zero_at: int, shape: Shape, axis: int = 0) -> Scaling:
    scale = np.ones((), np.float32) if scale_at is None else call.constant(scale_at).stored
    stated = onnx.helper.tensor_dtype_to_np_dtype(call.attributes.get("output_dtype") or onnx.TensorProto.UINT8)
    zero = call.constant(zero_at).stored if call.has(zero_at) else np.zeros((), stated)
    if scale.dtype != np.float32 or call.attributes.get("precision", 0) > onnx.TensorProto.FLOAT:
        raise InputError("its scale must be float32")
    if not np.isfinite(scale).all():
        raise InputError("its scale is NaN or infinite")
    block = call.attributes.get("block_size", 0)
    return Scaling(
        _along(scale, shape, axis, block), _along(zero.astype(np.int64), shape, axis, block), zero.dtype.name
    )


def _checked_step(scale: Array) -> Floats:
    if not ((_SCALES[0] <= scale) & (scale <= _SCALES[1])).all():
        raise InputError(f"the scale of an activation must lie between {_SCALES[0]:.0e} and {_SCALES[1]:.0e}")
    return scale.astype(float)


def dequantize(builder: TensorBuilder, x: Value, scaling: Scaling) -> Value:
    if isinstance(x, Constant):
        if "int" not in x.stored.dtype.name:
            raise InputError(f"only integers can be dequantized, not {x.stored.dtype.name}")
        centred = x.stored.astype(np.int64) - scaling.zero
        stored = np.asarray(centred.astype(np.float32) * scaling.scale)
        if (scaling.scale == 1).all() and np.array_equal(centred, stored):
            return Constant(stored)
        real = Constant.rounding_of(Reals.of(centred) * Reals.of(scaling.scale), stored)
        return replace(real, step=float(np.abs(scaling.scale).max()))
    step, grid = _checked_step(scaling.scale), builder.grids.get(x.node)
    if grid and grid.step == 1 and scaling.is_uniform:
        shift = grid.shift - int(scaling.zero.flat[0])
        return builder.multiple(Tensor(grid.codes, x.index), float(step.flat[0]), shift)
    return builder.scaled_sum([(builder.shifted(x, Reals.of(-scaling.zero)), Reals.of(step))])


def _with_error(builder: TensorBuilder, x: Tensor, error: Rounding, roundings: int = 0) -> Tensor:
    """`x` is a view of an affine node."""
    op = builder.affine_at(x.node)
    assert op
    hidden_roundings, execution = op.hidden_roundings + roundings, op.execution.and_then(error)
    return builder.changed(x, hidden_roundings=hidden_roundings, execution=execution, only_moves=False)


def _in_steps(builder: TensorBuilder, x: Tensor, step: Floats) -> Tensor:
    """x / step, as the whole of an affine node."""
    factor, op = Reals.of(step).reciprocal(), builder.affine_at(x.node)
    is_foldable = step.ndim == 0 and x.index.size == builder.sizes[x.node]
    if is_foldable and op and set(builder.nodes[x.node - 1].sources) <= builder.code_ranges.keys():
        terms = tuple(term.with_weights(term.weights * factor) for term in op.terms)
        execution = op.execution._replace(absolute=op.execution.absolute / float(step))
        scaled = builder.changed(x, terms=terms, bias=op.bias * factor, execution=execution)
    else:
        scaled = builder.scaled_sum([(x, factor)])
    return _with_error(builder, scaled, _QUANTIZER, _FOLDED_ROUNDINGS)


def rounded(builder: TensorBuilder, argument: Tensor, least: int, greatest: int) -> Tensor:
    codes = builder.activate(argument, Staircase(least, greatest))
    builder.note_codes(codes.node, least, greatest)
    return codes


def _clamped(builder: TensorBuilder, codes: Tensor, least: int, greatest: int) -> Tensor:
    """Codes within narrower limits."""
    (low, high), node = builder.code_ranges[codes.node], builder.nodes[codes.node - 1]
    if least <= low and high <= greatest:
        return codes
    low, high = min(max(low, least), greatest), max(min(high, greatest), least)
    if node.op.as_quantizer:
        return rounded(builder, Tensor(node.sources[0], codes.index), low, high)
    clipped = layers.clipped(builder, codes, least, greatest)
    builder.note_codes(clipped.node, low, high)
    return clipped


def _clip_limits(builder: TensorBuilder, x: Tensor) -> tuple[float, float] | None:
    """If `x` is the result of a ReLU or of a clip with two ends, its limits."""
    op = builder.nodes[x.node - 1].op.as_pieces if x.node else None
    if op is None or op.as_quantizer:
        return None
    low = op.breakpoints[0]
    high = op.breakpoints[1] if len(op.breakpoints) > 1 else np.inf
    is_clip = (len(op.breakpoints) == 2 or low == 0) and op == PiecewiseLinear.clip(low, high)
    return (low, high) if is_clip else None


def _centred_codes(builder: TensorBuilder, x: Tensor, step: float, least: int, greatest: int) -> Tensor:
    if limits := _clip_limits(builder, x):  # a clip before a quantizer only narrows its range
        ends = np.clip(np.array(limits) / step, least, greatest)
        if (np.abs(ends - np.rint(ends)) < _FAR_FROM_A_TIE).all():
            unclipped = Tensor(builder.nodes[x.node - 1].sources[0], x.index)
            return _centred_codes(builder, unclipped, step, round(ends[0]), round(ends[1]))
    grid = builder.grids.get(x.node)
    if grid and grid.step == step and not grid.shift:
        return _clamped(builder, Tensor(grid.codes, x.index), least, greatest)
    return rounded(builder, _in_steps(builder, x, np.array(step)), least, greatest)


def note_scores(builder: TensorBuilder, shares: Tensor, result: Tensor, steps: float) -> None:
    """`result` holds `steps` times `shares`, rounded. If those are a Softmax's, note which scores can tie at the top.

    The top share is at least 1/n. So one with the same code falls short of it by at most a fraction of about n / steps,
    and the logarithm of that ratio is the difference of their scores. Only a share above a half may saturate.
    """
    scores, kind = builder.scores_behind.get(shares.node, (None, ""))
    if scores is None or kind != "Softmax" or not builder.is_whole(shares) or "float16" in builder.float_types:
        return
    codes = builder.grids[result.node].codes
    (least, greatest), shortfall = builder.code_ranges[codes], _TIED_STEPS * shares.index.size / steps
    if least <= 0 and greatest >= steps / 2 + 2 and shortfall <= _MOST_TIED_SHARE:
        builder.scores_behind_codes[codes] = scores, -math.log1p(-shortfall)


def quantize(builder: TensorBuilder, x: Value, scaling: Scaling) -> Value:
    if isinstance(x, Constant):
        limits = _CODES.get(scaling.codes) or (np.iinfo(scaling.codes).min, np.iinfo(scaling.codes).max)
        codes = np.rint(x.reals.value.astype(np.float32) / scaling.scale).astype(float) + scaling.zero
        return Constant(np.clip(codes, *limits).astype(np.int64).astype(scaling.codes))
    if scaling.codes not in _CODES:
        raise InputError(f"activations are quantized to integers of at most 8 bits, not to {scaling.codes}")
    (least, greatest), step = _CODES[scaling.codes], _checked_step(scaling.scale)
    if scaling.is_uniform:
        zero = int(scaling.zero.flat[0])
        codes = _centred_codes(builder, x, float(step.flat[0]), least - zero, greatest - zero)
        note_scores(builder, x, codes, 1 / float(step.flat[0]))
        return builder.multiple(codes, 1, zero)
    argument, zeros = _in_steps(builder, x, step), np.broadcast_to(scaling.zero, x.shape)
    parts = [
        rounded(builder, Tensor(argument.node, argument.index[zeros == zero]), least - zero, greatest - zero)
        for zero in np.unique(zeros).tolist()
    ]
    order = zeros.ravel().argsort(kind="stable").argsort().reshape(x.shape)
    joined = builder.move(parts, lambda *pieces: np.concatenate(pieces)[order])
    assert isinstance(joined, Tensor)
    return builder.shifted(joined, Reals.of(zeros))


def as_codes(builder: TensorBuilder, x: Tensor, dtype: np.dtype[Any], zero_point: Value | None) -> Value:
    """Whole numbers behind a quantizer that changes none of them. For an input, the search then runs on its codes.

    Any zero point would do, and the one that its reader subtracts leaves no offsets in the graph.
    """
    is_known = isinstance(zero_point, Constant) and zero_point.stored.dtype == dtype and zero_point.stored.size == 1
    zero = int(zero_point.stored.item()) if isinstance(zero_point, Constant) and is_known else 0
    scaling = Scaling(np.ones((), np.float32), np.array(zero), dtype.name)
    return quantize(builder, builder.shifted(x, Reals.of(-zero)), scaling)


def _convert(function: Callable[[TensorBuilder, Value, Scaling], Value], call: Call) -> Value:
    x = call.value(0)
    return function(call.builder, x, scaling_of(call, 1, 2, x.shape, call.attributes.get("axis", 1)))


def _dequantize(call: Call) -> Value | list[Value]:
    result = _convert(dequantize, call)
    if not (target := call.attributes.get("output_dtype")):
        return result
    return movement.RULES["Cast"](replace(call, inputs=[result], attributes={"to": target}))


def _add(call: Call) -> Value:
    total, builder = layers.RULES["Add"](call), call.builder
    assert isinstance(total, Tensor)
    steps = sum(
        value.step if isinstance(value, Constant) else builder.grids[value.node].step
        for value in call.operands
        if isinstance(value, Constant) or value.node in builder.grids
    )
    is_sum = builder.affine_at(total.node) is not None
    return _with_error(builder, total, Rounding(absolute=2 * _RAW_ROUNDING * steps)) if steps and is_sum else total


def _clip(call: Call) -> Value:
    """A Clip of codes makes a quantizer of fewer bits. Any other is an ordinary activation."""
    x, builder = call.value(0), call.builder
    grid = isinstance(x, Tensor) and builder.grids.get(x.node)
    limits = call.inputs[1:]
    ends = [each.stored for each in limits if isinstance(each, Constant) and each.stored.dtype.kind in "iu"]
    if not (isinstance(x, Tensor) and grid and grid.step == 1 and len(ends) == 2 and ends[0] < ends[1]):
        return layers.RULES["Clip"](call)  # type: ignore[return-value]
    least, greatest = (end.item() - grid.shift for end in ends)
    return builder.multiple(_clamped(builder, Tensor(grid.codes, x.index), least, greatest), 1, grid.shift)


def within_half_a_step(builder: TensorBuilder, x: Tensor, steps: float, is_one_grid: bool = False) -> Tensor:
    """`x`, with the error of rounding it to a grid that has so many steps between zero and its largest element.

    `is_one_grid` says that all of `x` has the grid of DynamicQuantizeLinear.
    """
    # The error is relative to the copy's source, which must be x itself and not codes that x is a multiple of.
    rows = np.arange(x.index.size)
    copy = builder.whole(elements_of(x).gather(builder, rows, Reals.of(np.zeros(len(rows))), x.shape), x.shape)
    error = Rounding(absolute=2.0**-100, underflow=REACH / steps)
    half_step = error.underflow if is_one_grid else 0.0
    return builder.changed(copy, execution=error, only_moves=False, is_dynamic_quantizer=True, half_step=half_step)


@dataclass(frozen=True, eq=False, kw_only=True)
class DynamicZero(Constant):
    """The zero point of a dynamic quantizer of `source`. It counts as 0, since the codes are kept centred."""

    source: Tensor

    def step_and_depth(self, builder: TensorBuilder) -> tuple[Tensor, Tensor]:
        """The quantizer's scale, and how far the least element of its source is below zero."""
        row = Tensor(self.source.node, self.source.index.reshape(1, -1))
        if row.node in builder.never_negative():
            height = builder.largest(row)
            depth = builder.scaled_sum([(height, Reals.of(0.0))])
        else:
            negated = builder.scaled_sum([(row, Reals.of(-1.0))])
            height, depth = (builder.activate(builder.largest(each), RELU) for each in (row, negated))
        share = Reals.of(255.0).reciprocal()
        return builder.scaled_sum([(height, share), (depth, share)]), depth


def _dynamic(call: Call) -> list[Value]:
    """The input itself, within half a step, as if the scale were 1. `integers.py` checks that the scale cancels."""
    x, builder = call.tensor(0), call.builder
    codes = within_half_a_step(builder, x, STEPS if x.node in builder.never_negative() else STEPS / 2, is_one_grid=True)
    return [codes, Constant(np.ones((), np.float32)), DynamicZero(np.zeros((), np.uint8), source=x)]


ON_CONSTANTS_TOO: dict[str, Callable[[Call], Value | list[Value]]] = {
    "DequantizeLinear": _dequantize,
    "QuantizeLinear": partial(_convert, quantize),
}
RULES: dict[str, Callable[[Call], Value | list[Value]]] = ON_CONSTANTS_TOO | {
    "Add": _add,
    "Clip": _clip,
    "DynamicQuantizeLinear": _dynamic,
}
