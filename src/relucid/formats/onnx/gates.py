"""Recognise a tensor times a gate on the same tensor, which is how exporters write Swish, GELU, Mish and HardSwish.

With t = b x, the product x gate(t) is curve(t) / b. That is exact for any b, so it does not matter how an exporter
rounded its constants. The nodes that spelt the gate stay in the graph, unread, and their rounding is left to the
curve's `runtime_error`. That covers only a few steps with moderate constants, so any others stay a product.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from relucid.core.errors import Undecided
from relucid.core.rounding import Reals, Rounding
from relucid.formats.onnx.values import Tensor, TensorBuilder
from relucid.graph.graph import INPUT
from relucid.ops import Activation, PiecewiseLinear
from relucid.ops.smooth import Gated, Gelu, HardSwish, Mish, NormalCdf, Sigmoid, Softplus, Swish, Tanh

_MOST_STEPS = 4  # of scaling and shifting, on each side of the gate
_LARGEST_SCALE = 16.0
_NEGLIGIBLE = 2.0**-40  # an error in a constant that is only our own rounding, and no runtime's
_ONE, _ZERO = Reals.of(1.0), Reals.of(0.0)

# Each gate, as its activations from the last to the first, and the curve that is x times it.
_GATES: dict[tuple[Activation, ...], Gated] = {
    (Sigmoid(),): Swish(),
    (NormalCdf(),): Gelu(),
    (Tanh(), Softplus()): Mish(),
}


class _Rescaled(NamedTuple):
    """A tensor as `scale * base + offset`, for two numbers."""

    base: Tensor
    scale: Reals = _ONE
    offset: Reals = _ZERO
    shifts: int = 0  # the steps that added to the offset; where those cancel, a runtime is left with their rounding

    def has_offset(self, number: float) -> bool:
        try:
            return bool(self.offset.radius <= _NEGLIGIBLE and self.offset.exact == number)
        except Undecided:  # it is irrational
            return False


def _shared(reals: Reals) -> Reals | None:
    """The number that all of these are, if there is one."""
    if np.ptp(reals.value) or np.ptp(reals.radius):
        return None
    return reals.rearranged(lambda array: array.ravel()[:1].reshape(()))


def _last_step(builder: TensorBuilder, tensor: Tensor) -> _Rescaled | None:
    """The tensor as a line in the source of its node, if that node scales and shifts all elements alike."""
    if tensor.node == INPUT:
        return None
    node = builder.nodes[tensor.node - 1]
    op = node.op.as_affine
    if op is None or len(op.terms) > 1 or op.fan_in > 1 or op.execution != Rounding():
        return None
    scale, offset = _shared(op.terms[0].weights), _shared(op.bias)
    rows, columns, _ = op.terms[0].map.entries()
    if scale is None or offset is None or not np.array_equal(rows, np.arange(node.size)):
        return None
    return _Rescaled(Tensor(node.sources[0], columns[tensor.index]), scale, offset)


def _lines(builder: TensorBuilder, tensor: Tensor) -> Iterator[_Rescaled]:
    """The tensor as a line in itself, and then in one earlier node after another."""
    line = _Rescaled(tensor)
    yield line
    for _ in range(_MOST_STEPS):
        step = _last_step(builder, line.base)
        if step is None:
            return
        is_of_codes = step.base.node in builder.code_ranges  # their scale is small, and they cannot overflow
        if abs(step.offset.value) > _LARGEST_SCALE * (1 if is_of_codes else abs(step.scale.value)):
            return
        if not step.has_offset(0):
            line = line._replace(offset=line.scale * step.offset + line.offset, shifts=line.shifts + 1)
        line = line._replace(base=step.base, scale=line.scale * step.scale)
        least_scale = _NEGLIGIBLE if is_of_codes else 1 / _LARGEST_SCALE
        if not least_scale <= abs(line.scale.value) <= _LARGEST_SCALE:
            return
        yield line


def _activations(builder: TensorBuilder, tensor: Tensor) -> Iterator[tuple[Activation, Tensor]]:
    """The run of activations that ends in this tensor, from the last to the first, each with its argument."""
    while tensor.node != INPUT and (op := builder.nodes[tensor.node - 1].op.as_activation):
        tensor = Tensor(builder.nodes[tensor.node - 1].sources[0], tensor.index)
        yield op, tensor


def _common_lines(builder: TensorBuilder, factor: Tensor, argument: Tensor) -> tuple[_Rescaled, _Rescaled] | None:
    """A factor as a multiple of some x, and a gate's argument as a line in the same x."""
    for own in _lines(builder, factor):
        if abs(own.scale.value) > 1 or own.shifts:  # it could overflow where the curve does not
            return None
        for other in _lines(builder, argument):
            is_same = own.base.node == other.base.node and np.array_equal(own.base.index, other.base.index)
            if is_same and other.shifts <= 1:
                return own, other
    return None


def _scaled(builder: TensorBuilder, tensor: Tensor, *factors: Reals, divisor: Reals) -> Tensor:
    if all(each is _ONE for each in (*factors, divisor)):
        return tensor
    return builder.scaled_sum([(tensor, math.prod(factors, start=divisor.reciprocal()))])


def _ramp_height(op: Activation) -> float | None:
    """The h of a clip between 0 and h."""
    pieces = op.as_pieces
    if pieces is None or not op.is_continuous or not 1 <= pieces.breakpoints[-1] <= _LARGEST_SCALE:
        return None
    return pieces.breakpoints[-1] if op == PiecewiseLinear.clip(0.0, pieces.breakpoints[-1]) else None


def _factor_times_gate(builder: TensorBuilder, factor: Tensor, gate: Tensor) -> Tensor | None:
    *_, outer = steps = list(_lines(builder, gate))
    is_moderate = all(abs(step.offset.value) <= abs(step.scale.value) for step in steps)  # so that little cancels
    if not is_moderate or not outer.has_offset(0) or outer.shifts > 2:  # GELU has two, as Erf is 2 NormalCdf - 1
        return None
    run: tuple[Activation, ...] = ()
    for op, argument in _activations(builder, outer.base):
        run = (*run, op)
        height = _ramp_height(op) if len(run) == 1 else None
        lines = _common_lines(builder, factor, argument) if height or run in _GATES else None
        if lines is None:
            continue
        own, inner = lines
        if height and inner.has_offset(height / 2) and not outer.shifts:
            # clip(b x + h / 2, 0, h) is h times HardSwish's gate at 6 b x / h.
            stretch = inner.scale * Reals.of(6.0) * Reals.of(height).reciprocal()
            curve = builder.activate(builder.scaled_sum([(inner.base, stretch)]), HardSwish())
            return _scaled(builder, curve, own.scale, outer.scale, Reals.of(height), divisor=stretch)
        if run in _GATES and inner.has_offset(0):
            curve = builder.activate(argument, _GATES[run])
            return _scaled(builder, curve, own.scale, outer.scale, divisor=inner.scale)
    return None


def as_gated_curve(builder: TensorBuilder, left: Tensor, right: Tensor) -> Tensor | None:
    """The elementwise product of two tensors as one curve, or None if neither is a gate on the other."""
    has_one_float_type = builder.dtype.kind == "f" and builder.float_types <= {builder.dtype.name}
    if left.shape != right.shape or not has_one_float_type:
        return None
    return _factor_times_gate(builder, left, right) or _factor_times_gate(builder, right, left)
