"""The checker's own description of each curve: its value, its slope, and where it is convex or concave.

The formulas call only NumPy's elementary functions and SciPy's `ndtr`. Each result is taken to be within
`ERROR * (abs(result) + floor)` of the truth, which is thousands of times what those libraries promise. A joint that is
irrational is the nearest float, and the sliver between the two bends too little to use up that room.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from relucid.core.arrays import Floats
from relucid.ops import Operator, smooth
from relucid.ops.power import InverseNorm, Power

Function: TypeAlias = Callable[[Floats], Floats]

ERROR = 2.0**-40
CONVEX, STRAIGHT, CONCAVE = 1, 0, -1
_INF, _PI = math.inf, math.pi


@dataclass(frozen=True, eq=False)
class Formula:
    """A continuous function. It has the bend `bends[k]` between `joints[k]` and `joints[k + 1]`.

    Attributes:
        joints: From the first to the last is its domain, or one period.
        limits: No value lies outside these.
        pole: It has no value here, nor a whole number of periods away.
        where_slope_is: About where a piece that ends at the given joint has a slope. It only makes bounds tighter.
    """

    value: Function
    slope: Function
    joints: tuple[float, ...]
    bends: tuple[int, ...]
    limits: tuple[float, float] = (-_INF, _INF)
    floor: float = 1.0
    is_periodic: bool = False
    pole: float | None = None
    where_slope_is: Callable[[Floats, float], Floats] | None = None


def _sigmoid(x: Floats) -> Floats:
    return 1 / (1 + np.exp(-x))


def _sigmoid_slope(x: Floats) -> Floats:
    return 0.25 / np.cosh(x / 2) ** 2


def _softplus(x: Floats) -> Floats:
    return np.logaddexp(0, x)


def _normal(x: Floats) -> Floats:
    from scipy.special import ndtr

    return ndtr(x)


def _bell(x: Floats) -> Floats:
    return np.exp(-x * x / 2) / math.sqrt(2 * _PI)


def _cubic(x: Floats) -> Floats:
    """What the sigmoid is taken of, in GELU's approximation by tanh."""
    return math.sqrt(8 / _PI) * (x + 0.044715 * x**3)


def _cubic_slope(x: Floats) -> Floats:
    return math.sqrt(8 / _PI) * (1 + 3 * 0.044715 * x**2)


def _like_an_s(value: Function, slope: Function, least: float, most: float) -> Formula:
    return Formula(value, slope, (-_INF, 0.0, _INF), (CONVEX, CONCAVE), (least, most))


def _gated(gate: Function, gate_slope: Function, left: float, right: float) -> Formula:
    """`x * gate(x)`, which is convex between two points."""
    joints, bends = (-_INF, left, right, _INF), (CONCAVE, CONVEX, CONCAVE)
    return Formula(lambda x: x * gate(x), lambda x: gate(x) + x * gate_slope(x), joints, bends, (-0.5, _INF))


def _periodic(value: Function, slope: Function, start: float) -> Formula:
    joints = start, start + _PI, start + 2 * _PI
    return Formula(value, slope, joints, (CONCAVE, CONVEX), (-1.0, 1.0), is_periodic=True)


def _power(exponent: float) -> Formula:
    def where_slope_is(slope: Floats, end: float) -> Floats:
        side = -1.0 if end == 0 else 1.0
        share = slope / exponent * (1.0 if is_odd else side)
        return side * np.maximum(share, 0) ** (1 / (exponent - 1))

    is_odd, is_whole = exponent % 2 == 1, exponent % 1 == 0
    joints, bends = (-_INF, 0.0, _INF), (CONCAVE if is_odd else CONVEX, CONCAVE if 0 < exponent < 1 else CONVEX)
    return Formula(
        lambda x: x**exponent,
        lambda x: exponent * x ** (exponent - 1),
        joints if is_whole else joints[1:],
        bends if is_whole else bends[1:],
        (-_INF if is_odd else 0.0, _INF),
        floor=0.0,
        pole=0.0 if exponent < 0 else None,
        where_slope_is=where_slope_is,
    )


_SQUARE = Formula(
    np.square, lambda x: 2 * x, (-_INF, _INF), (CONVEX,), (0.0, _INF), 0.0, where_slope_is=lambda slope, _: slope / 2
)
_FORMULAS: dict[type, Formula] = {
    smooth.Sigmoid: _like_an_s(_sigmoid, _sigmoid_slope, 0.0, 1.0),
    smooth.Tanh: _like_an_s(np.tanh, lambda x: 1 / np.cosh(x) ** 2, -1.0, 1.0),
    smooth.NormalCdf: _like_an_s(_normal, _bell, 0.0, 1.0),
    smooth.Atan: _like_an_s(np.arctan, lambda x: 1 / (1 + x * x), -1.5707963267949, 1.5707963267949),
    smooth.Softplus: Formula(_softplus, _sigmoid, (-_INF, _INF), (CONVEX,), (0.0, _INF)),
    smooth.Elu: Formula(
        lambda x: np.where(x > 0, x, np.expm1(x)),
        lambda x: np.exp(np.minimum(x, 0)),
        (-_INF, _INF),
        (CONVEX,),
        (-1.0, _INF),
    ),
    smooth.Exp: Formula(
        np.exp,
        np.exp,
        (-_INF, _INF),
        (CONVEX,),
        (0.0, _INF),
        floor=0.0,
        where_slope_is=lambda slope, _: np.log(np.maximum(slope, 0)),
    ),
    smooth.Log: Formula(
        np.log,
        np.reciprocal,
        (0.0, _INF),
        (CONCAVE,),
        floor=0.0,
        pole=0.0,
        where_slope_is=lambda slope, _: 1 / np.maximum(slope, 0),
    ),
    smooth.Sin: _periodic(np.sin, np.cos, 0.0),
    smooth.Cos: _periodic(np.cos, lambda x: -np.sin(x), -_PI / 2),
    smooth.Tan: Formula(
        np.tan,
        lambda x: 1 / np.cos(x) ** 2,
        (-_PI / 2, 0.0, _PI / 2),
        (CONCAVE, CONVEX),
        is_periodic=True,
        pole=_PI / 2,
    ),
    smooth.Gelu: _gated(_normal, _bell, -math.sqrt(2), math.sqrt(2)),
    smooth.TanhGelu: _gated(
        lambda x: _sigmoid(_cubic(x)),
        lambda x: _sigmoid_slope(_cubic(x)) * _cubic_slope(x),
        -1.4185040087908283,
        1.4185040087908283,
    ),
    smooth.Swish: _gated(_sigmoid, _sigmoid_slope, -2.3993572805154675, 2.3993572805154675),
    smooth.Mish: _gated(
        lambda x: np.tanh(_softplus(x)),
        lambda x: _sigmoid(x) / np.cosh(_softplus(x)) ** 2,
        -2.256376396360793,
        1.4905711794854284,
    ),
    # At a kink, the slope is the parabola's. A straight piece needs none.
    smooth.HardSwish: Formula(
        lambda x: x * np.clip(x + 3, 0, 6) / 6,
        lambda x: np.where(np.abs(x) <= 3, x / 3 + 0.5, x > 0),
        (-_INF, -3.0, 3.0, _INF),
        (STRAIGHT, CONVEX, STRAIGHT),
        (-0.375, _INF),
    ),
}


def formula_of(op: Operator) -> Formula | None:
    if type(op) in (Power, InverseNorm) and isinstance(op, Power):
        return _SQUARE if op.exponent == 2 else _power(op.exponent)
    return _FORMULAS.get(type(op))
