"""The named curves. Each is a subclass of `NamedCurve`; `Curve` says what a description must hold.

To add one, write its class here, its rule in `formats/onnx/activations.py`, and its row in `tests/ops/test_curves.py`.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.core.rounding import EPSILON, TINY, Rounding
from relucid.ops.activation import Emit
from relucid.ops.curve import LIBRARY_ERROR, RUNTIME_ERROR, Curve
from relucid.ops.curve_pieces import Piece, concave, convex

FLAT_BEYOND = 40.0  # from here on, every gate is within 1e-17 of 0 or 1


def _logistic(x: Array) -> Array:
    """Quick, but with an absolute error."""
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _precise_logistic(x: Array) -> Array:
    """With a relative error, down to results of 1e-34."""
    return 1 / (1 + np.exp(np.minimum(-x, 2 * FLAT_BEYOND)))


def _where_tanh_slope_is(slope: Floats, piece: Piece) -> Floats:
    return -piece.bend * np.arccosh(np.minimum(np.maximum(slope, TINY), 1) ** -0.5)


@dataclass(frozen=True)
class NamedCurve(Curve):
    """A curve with no parameters, so that all instances of one class are equal."""


class Sigmoid(NamedCurve):
    pieces = (convex(end=0.0), concave(start=0.0))
    limits = (0.0, 1.0)

    def function(self, x: Array) -> Array:
        return _logistic(x)

    def derivative(self, x: Array) -> Array:
        return 0.25 - 0.25 * np.tanh(0.5 * x) ** 2

    def where_slope_is(self, slope: Floats, piece: Piece) -> Floats:
        return 2 * _where_tanh_slope_is(4 * slope, piece)


class Tanh(NamedCurve):
    pieces = (convex(end=0.0), concave(start=0.0))
    limits = (-1.0, 1.0)

    def function(self, x: Array) -> Array:
        return np.tanh(x)

    def derivative(self, x: Array) -> Array:
        return 1 - np.tanh(x) ** 2

    def where_slope_is(self, slope: Floats, piece: Piece) -> Floats:
        return _where_tanh_slope_is(slope, piece)


class Softplus(NamedCurve):
    pieces = (convex(),)
    limits = (0.0, math.inf)

    def function(self, x: Array) -> Array:
        return np.logaddexp(0, x)

    def derivative(self, x: Array) -> Array:
        return _logistic(x)

    def where_slope_is(self, slope: Floats, piece: Piece) -> Floats:
        return np.log(np.maximum(slope, TINY) / np.maximum(1 - slope, EPSILON))


class Elu(NamedCurve):
    pieces = (convex(),)
    limits = (-1.0, math.inf)

    def function(self, x: Array) -> Array:
        return np.maximum(x, 0) + np.expm1(np.minimum(x, 0))

    def derivative(self, x: Array) -> Array:
        return np.exp(np.minimum(x, 0))

    def where_slope_is(self, slope: Floats, piece: Piece) -> Floats:
        return np.log(np.minimum(np.maximum(slope, TINY), 1))


class NormalCdf(NamedCurve):
    """The share of a standard normal distribution below x, which spells Erf."""

    pieces = (convex(end=0.0), concave(start=0.0))
    limits = (0.0, 1.0)

    def function(self, x: Array) -> Array:
        from scipy.special import ndtr

        return ndtr(x)

    def derivative(self, x: Array) -> Array:
        return np.exp(-(np.minimum(np.abs(x), FLAT_BEYOND) ** 2) / 2) / math.sqrt(math.tau)

    def where_slope_is(self, slope: Floats, piece: Piece) -> Floats:
        return -piece.bend * np.sqrt(-2 * np.log(np.clip(slope * math.sqrt(math.tau), TINY, 1)))

    def write_onnx(self, emit: Emit, x: str) -> str:
        return emit("Mul", emit("Add", emit("Erf", emit("Mul", x, math.sqrt(0.5))), 1.0), 0.5)


class Exp(NamedCurve):
    pieces = (convex(),)
    limits = (0.0, math.inf)
    error_floor = 0.0

    def function(self, x: Array) -> Array:
        return np.exp(x)

    def derivative(self, x: Array) -> Array:
        return np.exp(x)

    def where_slope_is(self, slope: Floats, piece: Piece) -> Floats:
        return np.log(np.maximum(slope, TINY))

    def is_never_negative(self, has_no_negative_source: bool) -> bool:
        return True

    def runtime_error(self, rounding: Callable[[int], Rounding]) -> Rounding:
        """Relative, down to underflow. Some kernels stop rising a little before the type overflows."""
        return rounding(2)._replace(relative=super().runtime_error(rounding).relative, underflow=0.0)


class Log(NamedCurve):
    pieces = (concave(start=0.0),)
    poles = (0.0,)
    error_floor = 0.0
    slope_cap = 2.0**30

    def function(self, x: Array) -> Array:
        return np.log(x)

    def derivative(self, x: Array) -> Array:
        return 1 / x

    def where_slope_is(self, slope: Floats, piece: Piece) -> Floats:
        return 1 / np.maximum(slope, 0.0)


class Sin(NamedCurve):
    pieces = (concave(0.0, math.pi), convex(math.pi, math.tau))
    is_periodic = True
    limits = (-1.0, 1.0)

    def function(self, x: Array) -> Array:
        return np.sin(x)

    def derivative(self, x: Array) -> Array:
        return np.cos(x)


class Cos(NamedCurve):
    pieces = (concave(-math.pi / 2, math.pi / 2), convex(math.pi / 2, 3 * math.pi / 2))
    is_periodic = True
    limits = (-1.0, 1.0)

    def function(self, x: Array) -> Array:
        return np.cos(x)

    def derivative(self, x: Array) -> Array:
        return -np.sin(x)


class Tan(NamedCurve):
    pieces = (concave(-math.pi / 2, 0.0), convex(0.0, math.pi / 2))
    is_periodic = True
    poles = (-math.pi / 2,)

    def function(self, x: Array) -> Array:
        return np.tan(x)

    def derivative(self, x: Array) -> Array:
        return 1 + np.tan(x) ** 2


class Atan(NamedCurve):
    pieces = (convex(end=0.0), concave(start=0.0))
    limits = (-math.nextafter(math.pi / 2, 2), math.nextafter(math.pi / 2, 2))

    def function(self, x: Array) -> Array:
        return np.arctan(x)

    def derivative(self, x: Array) -> Array:
        return 1 / (1 + x * x)

    def where_slope_is(self, slope: Floats, piece: Piece) -> Floats:
        return -piece.bend * np.sqrt(1 / np.clip(slope, TINY, 1) - 1)


def _dip_between(left: float, right: float) -> tuple[Piece, ...]:
    return concave(end=left), convex(left, right), concave(start=right)


class Gated(NamedCurve):
    """`x * gate(x)`, for a gate that rises from 0 to 1."""

    limits = (-0.5, math.inf)
    library_error = 2 * LIBRARY_ERROR
    runtime_leak = RUNTIME_ERROR  # the gate's absolute error is multiplied by x

    @abstractmethod
    def gate(self, x: Array) -> Array: ...

    @abstractmethod
    def gate_slope(self, x: Array) -> Array: ...

    def function(self, x: Array) -> Array:
        x = np.maximum(x, -FLAT_BEYOND)
        return x * self.gate(np.minimum(x, FLAT_BEYOND))

    def derivative(self, x: Array) -> Array:
        x = np.minimum(np.maximum(x, -FLAT_BEYOND), FLAT_BEYOND)
        return self.gate(x) + x * self.gate_slope(x)

    def runtime_error(self, rounding: Callable[[int], Rounding]) -> Rounding:
        """It covers the product as several operators too, and the kernels that onnxruntime fuses those into."""
        steps = rounding(8)
        return steps._replace(
            relative=max(RUNTIME_ERROR, steps.relative), absolute=max(8 * RUNTIME_ERROR, steps.relative), underflow=0.0
        )


class Gelu(Gated):
    pieces = _dip_between(-math.sqrt(2), math.sqrt(2))
    onnx_opset = 20

    def gate(self, x: Array) -> Array:
        return NormalCdf().function(x)

    def gate_slope(self, x: Array) -> Array:
        return NormalCdf().derivative(x)


class TanhGelu(Gated):
    """GELU's approximation by tanh. Its gate (1 + tanh(z)) / 2 is sigmoid(2 z)."""

    pieces = _dip_between(-1.4185040087908283, 1.4185040087908283)
    onnx_opset = 20

    _SCALE, _CUBIC = math.sqrt(8 / math.pi), 0.044715

    def gate(self, x: Array) -> Array:
        return _precise_logistic(self._SCALE * x * (1 + self._CUBIC * x * x))

    def gate_slope(self, x: Array) -> Array:
        return self.gate(x) * self.gate(-x) * self._SCALE * (1 + 3 * self._CUBIC * x * x)

    def write_onnx(self, emit: Emit, x: str) -> str:
        return emit("Gelu", x, approximate="tanh")


class Swish(Gated):
    """Also known as SiLU."""

    pieces = _dip_between(-2.3993572805154675, 2.3993572805154675)

    def gate(self, x: Array) -> Array:
        return _precise_logistic(x)

    def gate_slope(self, x: Array) -> Array:
        return self.gate(x) * self.gate(-x)

    def write_onnx(self, emit: Emit, x: str) -> str:
        return emit("Mul", x, emit("Sigmoid", x))


class Mish(Gated):
    pieces = _dip_between(-2.256376396360793, 1.4905711794854284)
    onnx_opset = 18

    def gate(self, x: Array) -> Array:
        return np.tanh(np.logaddexp(0, x))

    def gate_slope(self, x: Array) -> Array:
        return _precise_logistic(x) / np.cosh(np.logaddexp(0, x)) ** 2


class HardSwish(Gated):
    """A parabola between two straight pieces. Its values are rational."""

    pieces = _dip_between(-3.0, 3.0)
    runtime_leak = 0.0  # a clip makes its gate exactly 0

    def gate(self, x: Array) -> Array:
        return (np.minimum(np.maximum(x, -3), 3) + 3) / 6

    def gate_slope(self, x: Array) -> Array:
        return np.where(np.abs(x) < 3, 1 / 6, 0).astype(x.dtype)

    def evaluate(self, x: Array) -> Array:
        if x.dtype == object:
            return x * (np.minimum(np.maximum(x, -3), 3) + 3) * Fraction(1, 6)
        return super().evaluate(x)
