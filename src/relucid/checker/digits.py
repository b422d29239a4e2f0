"""Fixed-point numbers with 112 bits after the point, and affine maps of them that float64 computes without rounding.

A number is a column of 8 *digits* in base 2^16, of which the first counts ones. Digits are integers of either sign,
held in float64. Their products add up exactly, in any order, so long as the sum of their sizes is below 2^53.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from relucid.checker.matrices import as_matrix
from relucid.checker.node_rule import COUNTABLE
from relucid.core.arrays import Floats
from relucid.core.budget import Budget
from relucid.core.rounding import Reals
from relucid.ops import Affine

_BITS, _DIGITS = 16, 8
_BASE = 2.0**_BITS


def _digits(constant: Reals) -> Iterator[Floats]:
    """The digits of its exact values if those are to be had, or else of its floats. Zeros at the end are left out."""
    if (exact := constant.exact_if_quick) is None:
        rest = constant.value
        for _ in range(_DIGITS):
            yield (digit := np.rint(rest))
            if not (rest := (rest - digit) * _BASE).any():
                return
    else:
        shifts = range(_BITS * (_DIGITS - 1), -1, -_BITS)
        whole = np.array([(each.numerator << shifts[0]) // each.denominator for each in exact.flat], object)
        for shift in shifts:
            yield (whole >> shift).astype(float).reshape(exact.shape)
            whole &= (1 << shift) - 1


def _doubt(constant: Reals) -> Floats | None:
    """How far it may be from the values whose digits are taken."""
    return constant.error if constant.exact_if_quick is None else None


def image_in_digits(op: Affine, sources: Sequence[Floats], budget: Budget) -> tuple[Floats, Floats]:
    """The operator's outputs as [digit, output] for sources as [digit, element], and how far each may be off."""
    sums, error = np.zeros((_DIGITS, op.size)), np.zeros(op.size)
    for place, digit in enumerate(_digits(op.bias)):
        sums[place] = digit
    if (doubt := _doubt(op.bias)) is not None:
        error += doubt
    total = _BASE + np.abs(sums).max(initial=0)  # at least the sizes of all that any sum adds up
    for term, source in zip(op.terms, sources, strict=True):
        largest = _DIGITS * term.map.fan_in * (_BASE + np.abs(source).max(initial=0))
        total += largest * (_BASE + np.abs(term.weights.value).max(initial=0))
        for place, digit in enumerate(_digits(term.weights)):
            budget.check()
            if digit.any():
                sums[place:] += source[: _DIGITS - place] @ as_matrix(term.map.with_weights(digit))[0].T
        if (doubt := _doubt(term.weights)) is not None:
            error += (np.abs(nearest(source))[None] @ as_matrix(term.map.with_weights(doubt))[0].T)[0]
    for place in range(_DIGITS - 1, 0, -1):
        carry = np.rint(sums[place] / _BASE)
        sums[place] -= carry * _BASE
        sums[place - 1] += carry
    # What was left out, of the constants and of the products, would begin one place after the last.
    return sums, 2 * (error + total * _BASE**-_DIGITS) if total < COUNTABLE else error + np.inf


def nearest(digits: Floats) -> Floats:
    """Floats within 2^-51 of these numbers, relatively. After the carries, no digit cancels over half of another."""
    total = np.zeros(digits.shape[1:])
    for digit in digits[::-1]:
        total = digit + total / _BASE
    return total
