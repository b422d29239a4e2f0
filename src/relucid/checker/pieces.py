"""The checker's own mathematics of one activation or pool, for floats or for Fractions."""

from __future__ import annotations

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.rounding import as_fractions
from relucid.ops import Maximum, Piecewise


def _in_type_of(x: Array, numbers: tuple[float, ...]) -> Array:
    return as_fractions(np.array(numbers)) if x.dtype == object else np.array(numbers)


def piece_at(op: Piecewise, x: Array) -> Indices:
    """The number of the linear piece that holds each x. A breakpoint belongs to the piece that begins there."""
    return sum((x >= point for point in _in_type_of(x, op.breakpoints)), np.zeros(x.shape, np.intp))


def activated(op: Piecewise, x: Array) -> Array:
    piece = piece_at(op, x)
    return _in_type_of(x, op.slopes).take(piece) * x + _in_type_of(x, op.intercepts).take(piece)


def corners(op: Piecewise, low: Array, high: Array) -> Array:
    """Along a new first axis, the points of each interval between which the activation is linear."""
    inner = [np.minimum(np.maximum(low, point), high) for point in _in_type_of(low, op.breakpoints)]
    return np.array([low, *inner, high])


def least_of_activation(op: Piecewise, a: Array, p: Array, low: Array, high: Array) -> Array:
    """The least of a f(z) - p z for z in [low, high]. All arrays have one shape."""
    x = corners(op, low, high)
    return (a * activated(op, x) - p * x).min(axis=0)


def least_of_pool(a: Array, p: Array, low: Array, high: Array, may_win: Mask) -> Array:
    """The least of a max(z) - p.z for z in [low, high]. `a` is [..., unit], and the rest [..., unit, candidate].

    With a given winner at the value t, the others lie below t and are independent. The least is piecewise linear in
    t, and bends only at their upper ends.
    """
    floor = low.max(axis=-1, keepdims=True)
    t = np.maximum(np.concatenate([floor, high], axis=-1), floor)[..., None]  # [..., t, candidate]
    p, low, high = p[..., None, :], low[..., None, :], high[..., None, :]
    losing = np.minimum(-p * low, -p * np.minimum(high, t))
    values = losing.sum(axis=-1, keepdims=True) - losing + (a[..., None, None] - p) * t
    is_possible = may_win[..., None, :] & (t <= high)
    least = np.where(is_possible, values, np.inf).min(axis=(-2, -1))
    return np.where(is_possible.any(axis=(-2, -1)), least, 0)  # an impossible case allows any bound


def onto_source(op: Maximum, p: Floats) -> Array:
    """Coefficients on a pool's candidates, [row, candidate], added up for each element of its source."""
    cells = np.arange(len(p))[:, None] * op.source_size + op.groups.ravel()
    return np.bincount(cells.ravel(), p.ravel(), len(p) * op.source_size).reshape(len(p), -1)
