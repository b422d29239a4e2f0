"""Import rules for operators on quantized tensors. Each is spelt as: dequantize, compute, quantize.

Where onnxruntime's kernel departs from that, the departure is added to the graph.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from relucid.core.arrays import Array, Indices
from relucid.core.errors import InputError
from relucid.core.rounding import Reals
from relucid.formats.onnx import activations, layers, movement, quantized, saturation, sliding
from relucid.formats.onnx.isolated import Isolated
from relucid.formats.onnx.quantized import DynamicZero, Scaling, dequantize, note_scores, quantize, scaling_of
from relucid.formats.onnx.saturation import Bytes, Run, Terms
from relucid.formats.onnx.values import Call, Constant, Tensor, Uncovered, Value, elements_of, spread_over

_WRAP = 2.0**32
_ONE = np.ones((), np.float32)
_INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy_level
_PROBES = 16  # of a kernel with one operand, on ever wider ranges of codes
_KERNEL_ROUNDING = 2.0**-20  # relative to the largest operand


class Ports(NamedTuple):
    """Where a factor's inputs are among its operator's."""

    codes: int
    scale: int | None
    zero: int


@dataclass(frozen=True)
class IntegerProduct:
    """An operator that sums products of bytes in 32 bits."""

    kind: str  # the float operator that it stands for: Conv, MatMul or Gemm
    factors: tuple[Ports, Ports]
    bias: int | None = None  # a 32-bit integer, in units of the two factors' scales
    output_scale: int | None = None  # the output's zero point follows it
    float_bias: int | None = None

    def axes(self, call: Call) -> tuple[int, int]:
        """For each factor, the axis along which its scale may vary."""
        if self.kind == "Gemm":
            return 0, 0 if call.attributes.get("transB") else 1
        return (0, 0) if self.kind == "Conv" else (-2, -1)

    def terms(self, call: Call) -> Terms:
        left, right = (call.value(ports.codes).shape for ports in self.factors)
        if self.kind == "Conv":
            windows, _ = sliding.windows_of(call, left[2:], right[2:])
            return Terms.of_convolution(windows, left, right, channels_adjoin=self.output_scale is not None)
        matrices = (np.arange(math.prod(shape)).reshape(shape) for shape in (left, right))
        flags = (call.attributes.get(name) for name in ("transA", "transB"))
        return Terms.of_matrices(*(matrix.T if flag else matrix for matrix, flag in zip(matrices, flags, strict=True)))


_SCALED, _UNSCALED = (Ports(0, 1, 2), Ports(3, 4, 5)), (Ports(0, None, 2), Ports(1, None, 3))
PRODUCTS = {
    "ConvInteger": IntegerProduct("Conv", _UNSCALED),
    "MatMulInteger": IntegerProduct("MatMul", _UNSCALED),
    "MatMulIntegerToFloat": IntegerProduct("MatMul", (Ports(0, 2, 4), Ports(1, 3, 5)), float_bias=6),
    "QGemm": IntegerProduct("Gemm", _SCALED, bias=6, output_scale=7),
    "QLinearConv": IntegerProduct("Conv", _SCALED, bias=8, output_scale=6),
    "QLinearMatMul": IntegerProduct("MatMul", _SCALED, output_scale=6),
}


class _Factor(NamedTuple):
    ports: Ports
    codes: Value
    scaling: Scaling
    storage: Bytes
    dynamic: DynamicZero | None

    @staticmethod
    def of(call: Call, ports: Ports, axis: int) -> _Factor:
        codes = call.value(ports.codes)
        zero = call.value(ports.zero) if call.has(ports.zero) else None
        scaling = scaling_of(call, ports.scale, ports.zero, codes.shape, axis)
        storage = Bytes(codes.shape, call.code_types[ports.codes], scaling.zero)
        return _Factor(ports, codes, scaling, storage, zero if isinstance(zero, DynamicZero) else None)

    def sizes(self, table: Indices) -> Array:
        """The most that each of these codes can differ from its zero point."""
        if isinstance(self.codes, Tensor):
            return np.full((1, 1, table.shape[-1]), 255)
        return np.abs(self.storage.read(self.codes.stored, table) - self.storage.zero_at(table))

    def scale_at(self, table: Indices) -> Reals:
        return Reals.of(np.broadcast_to(self.scaling.scale, self.codes.shape).ravel()[table])


def _product(product: IntegerProduct, call: Call) -> Value:
    if call.attributes.get("channels_last"):
        raise InputError("channels_last is not supported")
    builder, alpha = call.builder, call.number("alpha", 1.0)
    factors = [_Factor.of(call, ports, axis) for ports, axis in zip(product.factors, product.axes(call), strict=True)]
    bias, largest_bias = None, 0.0
    if product.bias is not None and call.has(product.bias):
        codes = call.constant(product.bias).stored
        real = Reals.of(codes) * call.constant(1).reals * call.constant(4).reals * Reals.of(alpha)
        bias, largest_bias = Constant.rounding_of(real, real.value.astype(np.float32)), np.abs(codes * 1.0).max()
    operands = [dequantize(builder, factor.codes, factor.scaling) for factor in factors]
    total = cast(Tensor, (sliding.RULES | layers.RULES)[product.kind](replace(call, inputs=[*operands, bias])))

    terms = product.terms(call)
    if isinstance(factors[0].codes, Constant):  # from here on, the first factor varies
        factors, terms = factors[::-1], terms.swapped()
    scales = factors[0].scale_at(terms.first[:, :, None, 0]) * factors[1].scale_at(terms.second[:, None, :, 0])
    order = terms.outputs.ravel().argsort()
    units = (scales * Reals.of(alpha)).rearranged(lambda array: array.ravel()[order].reshape(total.shape))
    with builder.noting_uncovered():
        if call.kernel and saturation.saturates(
            terms, factors[0].storage, factors[1].storage, partial(_started, product, call, factors)
        ):
            total = _saturated(call, total, terms, factors, units)
    reach = (factors[0].sizes(terms.first) * factors[1].sizes(terms.second))[..., : terms.length].sum(axis=-1).max()
    if reach + largest_bias >= _WRAP / 2:
        with builder.noting_uncovered():
            if any(factor.dynamic for factor in factors):
                raise Uncovered("the 32-bit sums after a dynamic quantizer may overflow")
            total = _wrapped(call, total, units, reach + largest_bias)

    if product.float_bias is not None and call.has(product.float_bias):
        total = builder.shifted(total, call.constant(product.float_bias).reals)
    return total if product.output_scale is None else _quantized_at(call, total, product.output_scale)


def _started(product: IntegerProduct, call: Call, factors: Sequence[_Factor], weights: Array, step: float) -> Run:
    """The operator's own kernel with these weights, no bias, scales of 1, and output steps of this size."""
    assert call.kernel
    (varying, fixed), alpha = factors, call.number("alpha", 1.0)
    inputs = [value.stored if isinstance(value, Constant) else None for value in call.inputs]
    for position in filter(call.has, filter(None, (varying.ports.scale, fixed.ports.scale))):
        inputs[position] = np.ones(call.value(position).shape, np.float32)
    for position in filter(call.has, filter(None, (product.bias, product.float_bias))):
        inputs[position] = np.zeros_like(call.constant(position).stored)
    middle, unit, error = 0, 1 / alpha, step * 1e-4
    if (scale_at := product.output_scale) is not None and call.has(scale_at):
        code_type = call.code_types[scale_at + 1]
        middle, unit, error = np.iinfo(code_type).min + 128, math.copysign(step, alpha), 0.51 * step
        inputs[scale_at : scale_at + 2] = np.array(step * abs(alpha), np.float32), np.array(middle, code_type)
    inputs[varying.ports.codes] = np.zeros(varying.codes.shape, varying.storage.dtype)
    inputs[fixed.ports.codes] = weights
    run = call.kernel(inputs, [factor.ports.codes for factor in factors if isinstance(factor.codes, Tensor)])
    return Run(lambda codes: (run(codes).astype(float) - middle) * unit, error)


def _saturated(call: Call, total: Tensor, terms: Terms, factors: Sequence[_Factor], units: Reals) -> Tensor:
    """`units` is what a sum of 1 is worth, in each element of `total`."""
    builder, (varying, fixed) = call.builder, factors
    if isinstance(fixed.codes, Constant):
        centred = cast(Tensor, dequantize(builder, varying.codes, varying.scaling._replace(scale=_ONE)))
        dynamic = partial(varying.dynamic.step_and_depth, builder) if varying.dynamic else None
        excess = saturation.excess(builder, terms, centred, varying.storage, fixed.codes.stored, dynamic)
    elif varying.dynamic or fixed.dynamic:
        raise Uncovered(
            "a product of dynamically quantized and of signed activations can saturate onnxruntime's kernels"
        )
    else:
        total = builder.scaled_sum([(total, Reals.of(1.0))])
        excess = saturation.excess_of_activations(builder, terms, cast(Tensor, varying.codes), fixed.codes)
    if excess is None:
        return total
    if not varying.dynamic:
        builder.code_ranges[excess.units.node] = 0, 2**15
    weights = units.rearranged(lambda array: array.ravel()[excess.outputs]) * Reals.of(excess.signs)
    return builder.plus(total, elements_of(excess.units), excess.outputs, weights)


def _wrapped(call: Call, total: Tensor, units: Reals, reach: float) -> Tensor:
    """`total` as 32-bit integers hold it, where it is at most `reach` times `units`."""
    builder, turn = call.builder, units * Reals.of(_WRAP)
    turns = builder.shifted(builder.scaled_sum([(total, turn.reciprocal())]), Reals.of(0.5 / _WRAP))
    most = math.ceil(reach / _WRAP)
    return builder.scaled_sum([(total, Reals.of(1.0)), (quantized.rounded(builder, turns, -most, most), -turn)])


def _operand(call: Call, position: int) -> Value:
    """The real value of an input that its scale and its zero point follow."""
    x = call.value(position)
    return dequantize(call.builder, x, scaling_of(call, position + 1, position + 2, x.shape))


def _quantized_at(call: Call, x: Value, scale_at: int) -> Value:
    if not call.has(scale_at):
        return x
    return quantize(call.builder, x, scaling_of(call, scale_at, scale_at + 1, x.shape))


def _then_quantize(
    call: Call, rule: Callable[[Call], Any], operands: Sequence[Value], scale_at: int, reach: float = 0.0
) -> Value:
    """`reach` bounds the result, for a kernel that converts it to 32 bits before it saturates it.

    Past 2^30 steps such a kernel may give any code, so there the result gets an error that spans all of them.
    """
    if call.attributes.get("channels_last"):
        raise InputError("channels_last is not supported")
    builder, result = call.builder, rule(replace(call, inputs=operands))
    half_range = _WRAP / 2 * float(call.constant(scale_at).stored.min())
    if 2 * reach >= half_range > 0:
        is_beyond = quantized.rounded(builder, builder.scaled_sum([(result, Reals.of(1 / half_range))]), -1, 1)
        result = builder.scaled_sum([(result, Reals.of(1.0)), (is_beyond, Reals.within(0.0, 2 * reach))])
    return _quantized_at(call, result, scale_at)


def _reach(call: Call, scale_at: int) -> float:
    return 255 * float(np.abs(call.constant(scale_at).stored).max())


def _binary(rule: Callable[[Call], Any], combine: Callable[[float, float], float], call: Call) -> Value:
    reach = combine(_reach(call, 1), _reach(call, 4))
    return _then_quantize(call, rule, [_operand(call, 0), _operand(call, 3)], 6, reach)


def _unary(rule: Callable[[Call], Any], call: Call) -> Value:
    result = _then_quantize(call, rule, [_operand(call, 0)], 3, _reach(call, 1))
    _check_kernel(call, rule, replace(call, inputs=[None]), 1 / float(call.constant(3).stored.item()))
    return result


def _check_kernel(call: Call, rule: Callable[[Call], Any], float_call: Call, steps: float) -> None:
    """Run an operator of one operand alone. Its codes should be `steps` times what `rule` gives, rounded."""
    if call.kernel is None or steps * _reach(call, 1) >= _WRAP / 4:  # there any code is allowed for
        return
    random, shape, limits = np.random.default_rng(0), call.value(0).shape, np.iinfo(call.code_types[0])
    inputs = [value.stored if isinstance(value, Constant) else None for value in call.inputs]
    run, reading = call.kernel([np.zeros(shape, limits.dtype), *inputs[1:]], [0]), Isolated(rule, float_call, shape)
    before, after = scaling_of(call, 1, 2, shape), scaling_of(call, 3, 4, shape)
    for width in np.geomspace(2, 256, _PROBES).astype(int):
        codes = random.integers(limits.min, limits.max + 2 - width) + random.integers(0, width, shape)
        expected = reading.evaluate((codes - before.zero) * before.scale.astype(float)) * steps + after.zero
        slack = 0.501 + _KERNEL_ROUNDING * steps * _reach(call, 1)
        if np.abs(run(codes.astype(limits.dtype)) - expected.clip(limits.min, limits.max)).max() > slack:
            with call.builder.noting_uncovered():
                raise Uncovered("one of onnxruntime's integer kernels departs from the operator that it stands for")


def _concat(call: Call) -> Value:
    operands = [_operand(call, position) for position in range(2, len(call.inputs), 3)]
    return _then_quantize(call, movement.RULES["Concat"], operands, 0)


def _where(call: Call) -> Value:
    return _quantized_at(call, call.builder.chosen(call.constant(0).stored, _operand(call, 1), _operand(call, 4)), 7)


def _softmax(call: Call) -> Value:
    """The kernel does not divide by the output's scale. It multiplies by the whole part of its reciprocal."""
    builder, rule = call.builder, layers.RULES["Softmax"]
    attributes, opset = {"axis": -1} | call.attributes, call.attributes["opset"]
    float_call = replace(call, inputs=[_operand(call, 0)], attributes=attributes, opset=opset)
    shares, output = cast(Tensor, rule(float_call)), scaling_of(call, 3, 4, call.value(0).shape)
    steps = float(np.floor(_ONE / output.scale))
    _check_kernel(call, rule, float_call, steps)
    result = quantize(builder, builder.scaled_sum([(shares, Reals.of(steps))]), output._replace(scale=_ONE))
    if output.is_uniform and steps > 0:
        note_scores(builder, shares, cast(Tensor, result), steps)
    return result


def _unpacked(packed: Array, bits: int, rows: int) -> Array:
    """[row, value], from bytes that each hold several values, the first in their lowest bits."""
    return ((packed.reshape(rows, -1, 1) >> np.arange(0, 8, bits)) & (2**bits - 1)).reshape(rows, -1)


def _matmul_n_bits(call: Call) -> Value:
    """Weights in blocks of a few bits. The kernel may round the other factor to 8 bits too, with a dynamic scale."""
    builder, x = call.builder, call.tensor(0)
    depth, columns, block = (call.attributes[name] for name in ("K", "N", "block_size"))
    bits, blocks = call.attributes.get("bits", 4), np.arange(depth) // block
    if call.has(4) or call.attributes.get("weight_prepacked") or bits not in (2, 4, 8):
        raise InputError("only weights of 2, 4 or 8 bits in their plain order are supported")
    zeros = call.constant(3).stored if call.has(3) else np.full((columns, blocks[-1] + 1), 2.0 ** (bits - 1))
    zeros = _unpacked(zeros, bits, columns) if zeros.dtype == np.uint8 else zeros.reshape(columns, -1)
    scales = call.constant(2).stored.reshape(columns, -1)[:, blocks].astype(float)
    codes = _unpacked(call.constant(1).stored, bits, columns)[:, :depth]
    real = (Reals.of(codes) + -Reals.of(zeros[:, blocks])) * Reals.of(scales)
    # Codes and zero points may be summed apart, so rounding is relative to them and not to their difference.
    real += Reals.within(0.0, (depth + 8) * 2.0**-23 * np.abs(scales) * (2**bits + np.abs(zeros[:, blocks])))
    weights = Constant(real.value.T.astype(np.float32), real.rearranged(np.transpose))
    if call.attributes.get("accuracy_level") == _INT8_ACTIVATIONS:
        x = quantized.within_half_a_step(builder, x, steps=127)
    product = layers.matrix_product(builder, x, weights)
    return builder.shifted(product, spread_over(call.constant(5).reals, (columns,))) if call.has(5) else product


_PRODUCT_RULES = {name: partial(_product, product) for name, product in PRODUCTS.items()}
RULES: dict[str, Callable[[Call], Value | list[Value]]] = {
    name: _PRODUCT_RULES[name] for name in ("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul")
}
# In onnxruntime's own domain.
CONTRIBUTED: dict[str, Callable[[Call], Value | list[Value]]] = quantized.ON_CONSTANTS_TOO | {
    "MatMulIntegerToFloat": _PRODUCT_RULES["MatMulIntegerToFloat"],
    "MatMulNBits": _matmul_n_bits,
    "QGemm": _PRODUCT_RULES["QGemm"],
    "QLinearAdd": partial(_binary, quantized.RULES["Add"], operator.add),
    "QLinearAveragePool": partial(_unary, partial(sliding.average_pool, counts_overhang=True)),
    "QLinearConcat": _concat,
    "QLinearGlobalAveragePool": partial(_unary, layers.RULES["GlobalAveragePool"]),
    "QLinearLeakyRelu": partial(_unary, activations.RULES["LeakyRelu"]),
    "QLinearMul": partial(_binary, layers.RULES["Mul"], operator.mul),
    "QLinearSigmoid": partial(_unary, activations.RULES["Sigmoid"]),
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
}
