"""The NumPy functions that take expressions. Python's operators reach this table too, as NumPy's ufuncs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from relucid.expressions import arithmetic, logic
from relucid.expressions.arithmetic import activated, as_operand, joined, power, reduced, signed_sum
from relucid.expressions.quantity import Recorded
from relucid.formats.onnx.values import Constant, approximate
from relucid.graph.network import Network
from relucid.ops import smooth
from relucid.ops.jumps import Ceil, Floor, Round


def _moving(function: Callable[..., Any]) -> Callable[..., Any]:
    """The rule for a function that only moves the elements of one array."""
    return lambda x, *settings, **options: x.picked(np.asarray(function(x.positions, *settings, **options)))


def _times_irrational(factor: float, x: Any) -> Any:
    return arithmetic.multiply(x, Constant(np.array(factor), approximate(factor)))


def _cumulative_sum(x: Any, axis: int | None = None) -> Any:
    runs = x.ravel() if axis is None else np.moveaxis(x, axis, -1)
    sums = runs @ np.triu(np.ones((runs.shape[-1],) * 2))
    return sums if axis is None else np.moveaxis(sums, -1, axis)


def _differences(x: Any, n: int = 1, axis: int = -1) -> Any:
    runs = np.moveaxis(x, axis, -1)
    for _ in range(n):
        runs = runs[..., 1:] - runs[..., :-1]
    return np.moveaxis(runs, -1, axis)


def _product(x: Any, axis: arithmetic.Axes = None, *, keepdims: bool = False) -> Any:
    runs = x.picked(arithmetic.runs_of(x, axis, keepdims))
    while (half := runs.shape[-1] // 2) > 0:
        runs = np.concatenate([runs[..., :half] * runs[..., half : 2 * half], runs[..., 2 * half :]], axis=-1)
    return runs[..., 0]


def _outer(left: Any, right: Any) -> Any:
    return arithmetic.multiply(joined(lambda one: one[0].reshape(-1, 1), [left]), joined(np.concatenate, [right], None))


def _hypotenuse(left: Any, right: Any) -> Any:
    """A constant side is squared in the graph too, since NumPy would round its square."""
    sides = joined(lambda both: np.stack(np.broadcast_arrays(*both), axis=-1), [left, right])
    return arithmetic.norm(sides, axis=-1)


_CURVES = {
    np.arctan: smooth.Atan(),
    np.cos: smooth.Cos(),
    np.exp: smooth.Exp(),
    np.log: smooth.Log(),
    np.sin: smooth.Sin(),
    np.tan: smooth.Tan(),
    np.tanh: smooth.Tanh(),
}
_MOVES = np.broadcast_to, np.diagonal, np.expand_dims, np.flip, np.moveaxis, np.ravel, np.repeat, np.reshape, np.roll
_MORE_MOVES = np.delete, np.squeeze, np.swapaxes, np.take, np.tile, np.transpose, np.copy, np.atleast_1d, np.atleast_2d
_JOINS = np.column_stack, np.concatenate, np.hstack, np.stack, np.vstack

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    Network: arithmetic.called,
    **{function: partial(activated, curve) for function, curve in _CURVES.items()},
    **{function: _moving(function) for function in (*_MOVES, *_MORE_MOVES)},
    **{function: partial(joined, function) for function in _JOINS},
    np.append: lambda x, more, axis=None: joined(np.concatenate, [x, more], axis=axis),
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
    np.size: lambda x: x.size,
    np.zeros_like: lambda x: np.zeros(x.shape),
    np.ones_like: lambda x: np.ones(x.shape),
    # Arithmetic
    np.add: partial(signed_sum, [1, 1]),
    np.subtract: partial(signed_sum, [1, -1]),
    np.negative: partial(signed_sum, [-1]),
    np.positive: as_operand,
    np.multiply: arithmetic.multiply,
    np.divide: arithmetic.divide,
    np.reciprocal: partial(arithmetic.divide, 1),
    np.power: power,
    np.square: lambda x: power(x, 2),
    np.sqrt: lambda x: power(x, 0.5),
    np.hypot: _hypotenuse,
    np.matmul: arithmetic.matmul,
    np.dot: arithmetic.dot,
    np.outer: _outer,
    # Functions that are spelt with the curves
    np.sinh: lambda x: (np.exp(x) - np.exp(-x)) / 2,
    np.cosh: lambda x: (np.exp(x) + np.exp(-x)) / 2,
    np.expm1: lambda x: np.exp(x) - 1,
    np.log1p: lambda x: np.log(x + 1),
    np.log2: lambda x: _times_irrational(1 / np.log(2), np.log(x)),
    np.log10: lambda x: _times_irrational(1 / np.log(10), np.log(x)),
    np.logaddexp: lambda x, y: x + activated(smooth.Softplus(), y - x),
    np.deg2rad: partial(_times_irrational, np.pi / 180),
    np.radians: partial(_times_irrational, np.pi / 180),
    np.rad2deg: partial(_times_irrational, 180 / np.pi),
    np.degrees: partial(_times_irrational, 180 / np.pi),
    # Corners and jumps
    np.absolute: arithmetic.absolute,
    np.fabs: arithmetic.absolute,
    np.maximum: partial(arithmetic.extreme, largest=True),
    np.minimum: partial(arithmetic.extreme, largest=False),
    np.clip: arithmetic.clip,
    np.where: arithmetic.where,
    np.sign: partial(arithmetic.by_sign, (-1, 0, 1)),
    np.floor: partial(arithmetic.rounded, Floor()),
    np.ceil: partial(arithmetic.rounded, Ceil()),
    np.rint: partial(arithmetic.rounded, Round()),
    # Reductions
    np.sum: partial(reduced, "sum"),
    np.max: partial(reduced, "max"),
    np.amax: partial(reduced, "max"),
    np.min: partial(reduced, "min"),
    np.amin: partial(reduced, "min"),
    np.mean: arithmetic.mean,
    np.prod: _product,
    np.cumsum: _cumulative_sum,
    np.diff: _differences,
    np.linalg.norm: arithmetic.norm,
    # Conditions
    np.less: partial(logic.below, strict=True),
    np.less_equal: partial(logic.below, strict=False),
    np.greater: lambda x, y: logic.below(y, x, strict=True),
    np.greater_equal: lambda x, y: logic.below(y, x, strict=False),
    np.equal: lambda x, y: logic.below(x, y, strict=False) & logic.below(y, x, strict=False),
    np.not_equal: lambda x, y: logic.below(x, y, strict=True) | logic.below(y, x, strict=True),
    np.bitwise_and: partial(logic.combined, True),
    np.logical_and: partial(logic.combined, True),
    np.bitwise_or: partial(logic.combined, False),
    np.logical_or: partial(logic.combined, False),
    np.invert: logic.negated,
    np.logical_not: logic.negated,
    np.all: partial(logic.reduced, True),
    np.any: partial(logic.reduced, False),
}
Recorded.functions.update(FUNCTIONS)
