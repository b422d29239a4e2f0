"""Powers with a constant exponent. The square also spells products: see `graph/products.py`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.core.rounding import Rounding
from relucid.ops.activation import Emit
from relucid.ops.curve import LIBRARY_ERROR, Curve
from relucid.ops.curve_pieces import CONCAVE, CONVEX, Piece

_FRACTIONAL_ERROR = 2.0**-40  # relative; the derivative's exponent is rounded, and a logarithm magnifies that
_STEEPEST_ROOT = 2.0**20  # a root is vertical at 0, and no line needs to be


@dataclass(frozen=True)
class Power(Curve):
    """`x ** exponent`, for any exponent but 0 and 1. A fractional power of a negative number is undefined."""

    exponent: float

    is_neuron = False
    error_floor = 0.0
    row_tangents = 16  # it bends all along, and in a product the errors of two large squares add up

    @property
    def is_whole(self) -> bool:
        return self.exponent % 1 == 0

    @property
    def scaling_degree(self) -> int:
        """A square may spell a product of two tensors, which is linear in each."""
        return 2 if self.exponent == 2 else 0

    @property
    def _is_odd(self) -> bool:
        return self.exponent % 2 == 1

    @cached_property
    def pieces(self) -> tuple[Piece, ...]:  # type: ignore[override]
        right = Piece(0.0, math.inf, CONCAVE if 0 < self.exponent < 1 else CONVEX)
        if not self.is_whole:
            return (right,)
        if self.exponent > 0 and not self._is_odd:
            return (Piece(-math.inf, math.inf, CONVEX),)
        return Piece(-math.inf, 0.0, CONCAVE if self._is_odd else CONVEX), right

    @property
    def poles(self) -> tuple[float, ...]:  # type: ignore[override]
        return (0.0,) if self.exponent < 0 else ()

    @property
    def limits(self) -> tuple[float, float]:  # type: ignore[override]
        return (-math.inf if self._is_odd else 0.0), math.inf

    @property
    def library_error(self) -> float:  # type: ignore[override]
        return LIBRARY_ERROR if self.is_whole else _FRACTIONAL_ERROR

    @property
    def slope_cap(self) -> float:  # type: ignore[override]
        return _STEEPEST_ROOT if 0 < self.exponent < 1 else math.inf

    @property
    def monomial(self) -> float:
        return self.exponent

    def function(self, x: Array) -> Array:
        return x**self.exponent

    @np.errstate(all="ignore")
    def derivative(self, x: Array) -> Array:
        return self.exponent * x ** (self.exponent - 1)

    def where_slope_is(self, slope: Floats, piece: Piece) -> Floats:
        share, root = slope / self.exponent, 1 / (self.exponent - 1)  # share = x ** (exponent - 1)
        if piece.start == 0:
            return np.maximum(share, 0.0) ** root
        if piece.end == 0:
            return -(np.maximum(share if self._is_odd else -share, 0.0) ** root)
        return np.copysign(np.abs(share) ** root, share)

    def evaluate(self, x: Array) -> Array:
        if x.dtype == object and self.is_whole and (self.exponent > 0 or x.all()):
            return (x * Fraction(1)) ** int(self.exponent)
        return super().evaluate(x)

    def interval(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """An odd power keeps the sign of its argument, even where it underflows."""
        least, most = super().interval(low, high)
        if self._is_odd:
            least = np.where((low >= 0) & self.is_defined(low, high), np.maximum(least, 0), least)
        return least, most

    def is_never_negative(self, has_no_negative_source: bool) -> bool:
        return has_no_negative_source or self.exponent % 2 == 0

    def runtime_error(self, rounding: Callable[[int], Rounding]) -> Rounding:
        return rounding(6 + math.ceil(abs(self.exponent)))  # it may be so many products

    def write_onnx(self, emit: Emit, x: str) -> str:
        return emit("Pow", x, self.exponent)


class InverseNorm(Power):
    """A negative power by which a normalisation scales. It is 1 at zero, since a vector of norm zero is left as it is.

    Zero is still a pole, so no interval that holds it gets bounds.
    """

    def evaluate(self, x: Array) -> Array:
        return super().evaluate(x + (x == 0))

    def write_onnx(self, emit: Emit, x: str) -> str:
        return super().write_onnx(emit, emit("Add", x, emit("Sub", 1.0, emit("Abs", emit("Sign", x)))))


SQUARE = Power(2.0)
