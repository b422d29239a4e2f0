"""The centre and the constants of forward forms in double-doubles, for networks whose depth swamps float64.

Intervals widen a rounding error about tenfold at each layer. These numbers put off its day by some fifteen layers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from relucid.bounding.patches import Patches
from relucid.core.arrays import Floats
from relucid.core.rounding import EPSILON, TINY, Reals
from relucid.kernels import lanes
from relucid.ops import Affine

_PARTS = slice(None, None, lanes.WIDTH // 2)  # where a row of lanes has the large and the small part of its first


def _in_two(constant: Reals) -> tuple[Reals, Reals | None]:
    """Constants that add up to this one: its float64, and what that lacks if the exact value is to be had."""
    if (exact := constant.exact_if_quick) is not None:
        pairs = zip(exact.ravel().tolist(), constant.value.ravel().tolist(), strict=True)
        rest = np.reshape([_difference(*pair) for pair in pairs], constant.value.shape)
        return Reals.of(constant.value), Reals.within(rest, EPSILON * np.abs(rest) + TINY)
    return constant, None


def _difference(exact: Fraction, nearest: float) -> float:
    """In integers, since a Fraction would spend most of its time on a common divisor."""
    numerator, denominator = nearest.as_integer_ratio()
    return (exact.numerator * denominator - numerator * exact.denominator) / (exact.denominator * denominator)


def with_exact_constants(op: Affine, sources: Sequence[int]) -> tuple[Affine, list[int], Floats]:
    """The same operator with a second term for what rounded weights lack, its sources, and what its bias lacks."""
    terms, readings = [], []
    for term, source in zip(op.terms, sources, strict=True):
        large, small = _in_two(term.weights)
        own = [term] if small is None else [term.with_weights(large), term.with_weights(small)]
        terms += own
        readings += [source] * len(own)
    large, small = _in_two(op.bias)
    if small is None:
        return replace(op, terms=tuple(terms)), readings, np.zeros(op.size)
    return replace(op, terms=tuple(terms), bias=Reals.within(large.value, small.radius)), readings, small.value


def as_column(numbers: Floats) -> Patches:
    """Numbers, [element, 2] with the large part and the small one, as the first column of one tile."""
    elements = np.flatnonzero(numbers.any(axis=1))
    values = np.zeros((len(elements), lanes.WIDTH))
    values[:, _PARTS] = numbers[elements]
    starts = np.array([0, len(elements)])
    return Patches(starts, elements.astype(np.int32), values.view(lanes.DOUBLE_DOUBLE), len(numbers))


def numbers_in(column: Patches) -> Floats:
    """[row, 2]: the numbers in the first column."""
    return column.values.view(np.float64)[:, _PARTS]
