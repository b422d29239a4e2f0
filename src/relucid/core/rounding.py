"""Every tolerance, and constants that know their own rounding error. docs/soundness.md gives the argument."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.core.errors import Undecided

# Twice the unit round-off: the spare half pays for rounding in the error terms themselves.
EPSILON = 2.0**-52
# Far above what any number of underflows can lose, and still a normal float.
TINY = 2.0**-960
# The same for one sum in float32.
UNDERFLOW_IN_FLOAT32 = 2.0**-100
TIED_SCORES = 2.0**-16  # in float32, a score this close to the highest may get the same probability

# These only steer the search. No checked verdict rests on them.
LP_ZERO = 1e-7  # a relative margin that HiGHS cannot tell from zero
MILP_SLACK = 1e-5  # relative to the margins' range: a near miss that the MILP leaves to exact methods
INPUT_CLEARANCE = 1e-6  # relative room left inside an input constraint, for rounding a witness to float32

_MOST_FRACTIONS = 2**20  # in a constant whose exact value is worth working out


def gamma(terms: int) -> float:
    """Relative error bound for a float64 sum of this many products, in any order."""
    return (terms + 8) * EPSILON


class Rounding(NamedTuple):
    """How a runtime errs on one sum: by `relative` times the size of its terms, plus `absolute`, plus
    `underflow` times its largest operand.

    That holds while the size of the terms is below `largest`. Beyond it, anything can happen.
    """

    relative: float = 0.0
    absolute: float = 0.0
    underflow: float = 0.0
    largest: float = math.inf

    def and_then(self, other: Rounding) -> Rounding:
        """Both errors, one made on top of the other."""
        growth = (1 + self.relative) * (1 + other.relative) * (1 + gamma(0))
        relative, absolute, underflow = (growth * (own + more) for own, more in zip(self[:3], other[:3], strict=True))
        return Rounding(relative, absolute, underflow, min(self.largest, other.largest))


def over_one_denominator(numbers: Iterable[Fraction]) -> tuple[list[int], int]:
    """Numerators, and their least common denominator."""
    ratios = [number.as_integer_ratio() for number in numbers]
    common = math.lcm(*{denominator for _, denominator in ratios})
    return [numerator * (common // denominator) for numerator, denominator in ratios], common


def round_down(number: Fraction) -> float:
    """The greatest float64 that is not above `number`."""
    nearest = float(number)
    (above, below), (numerator, denominator) = nearest.as_integer_ratio(), number.as_integer_ratio()
    return nearest if above * denominator <= numerator * below else math.nextafter(nearest, -math.inf)


def round_up(number: Fraction) -> float:
    return 0.0 - round_down(-number)


def as_fractions(values: Array) -> Array:
    return np.array([Fraction(value) for value in values.ravel().tolist()], dtype=object).reshape(values.shape)


def lower_or_unknown(bound: Floats) -> Floats:
    """A lower bound that overflowed proves nothing."""
    return np.where(np.isfinite(bound), bound, -np.inf)


@dataclass(frozen=True, eq=False)
class Reals:
    """An array of real constants: float64 values, a bound on their error, and the exact rationals on demand."""

    value: Floats
    error: Floats | None = None  # None: `value` is exact
    recipe: Callable[[], Array] | None = None
    own_error: Floats | None = None  # if `error` was widened to reach a runtime's other constants, what it was before

    @staticmethod
    def of(values: Array | float) -> Reals:
        return Reals(np.asarray(values, dtype=np.float64))

    @staticmethod
    def within(values: Array | float, allowance: Array | float) -> Reals:
        """`values`, with bounds made to hold for any numbers that are at most `allowance` away from them."""
        value, error = np.broadcast_arrays(np.asarray(values, np.float64), np.asarray(allowance, np.float64))
        return Reals(value, error)

    @staticmethod
    def rounded(numbers: Sequence[Fraction] | Sequence[str]) -> Reals:
        """Fractions or decimal strings."""
        value = np.array([float(number) for number in numbers], dtype=np.float64)
        return Reals._inexact(value, 0.0, lambda: np.array([Fraction(number) for number in numbers], dtype=object))

    @staticmethod
    def concatenate(parts: Sequence[Reals]) -> Reals:
        """All the values of `parts` in one flat array."""
        value = np.concatenate([part.value.ravel() for part in parts])
        if all(part.error is None for part in parts):
            return Reals(value)
        error = np.concatenate([part.radius.ravel() for part in parts])
        return Reals(value, error, lambda: np.concatenate([part.exact.ravel() for part in parts]))

    @staticmethod
    def _inexact(value: Floats, inherited: Floats | float, recipe: Callable[[], Array]) -> Reals:
        error = inherited * (1 + gamma(0)) + EPSILON * np.abs(value) + TINY
        return Reals(np.asarray(value), np.asarray(error), lambda: np.asarray(recipe(), dtype=object))

    @cached_property
    def exact(self) -> Array:
        return as_fractions(self.value) if self.recipe is None else self.recipe()

    @property
    def radius(self) -> Floats:
        return np.zeros(self.value.shape) if self.error is None else self.error

    def over_the_reals(self) -> Reals:
        return self if self.own_error is None else Reals(self.value, self.own_error, lambda: self.exact)

    @property
    def exact_if_quick(self) -> Array | None:
        """The rationals, if they differ from the floats and are few enough to be worth working out."""
        if self.recipe and self.value.size <= _MOST_FRACTIONS and self.radius.any():
            with suppress(Undecided):  # a constant is irrational
                return self.exact
        return None

    def rearranged(self, move: Callable[[Array], Array]) -> Reals:
        """Apply a function that only moves, copies or drops elements."""
        if self.error is None:
            return Reals(move(self.value))
        return Reals(move(self.value), move(self.error), lambda: move(self.exact))

    def __neg__(self) -> Reals:
        return Reals(np.asarray(-self.value), self.error, lambda: np.asarray(-self.exact, dtype=object))

    def __add__(self, other: Reals) -> Reals:
        return Reals._inexact(self.value + other.value, self.radius + other.radius, lambda: self.exact + other.exact)

    def __mul__(self, other: Reals) -> Reals:
        inherited = self.radius * (np.abs(other.value) + other.radius) + other.radius * np.abs(self.value)
        return Reals._inexact(self.value * other.value, inherited, lambda: self.exact * other.exact)

    def reciprocal(self) -> Reals:
        size = np.abs(self.value)
        inherited = self.radius / np.maximum(size - self.radius, 0) / size
        return Reals._inexact(1 / self.value, inherited, lambda: 1 / self.exact)

    def sqrt(self) -> Reals:
        root = np.sqrt(self.value)
        inherited = np.where(root > 0, self.radius / root, np.sqrt(self.radius))
        return Reals._inexact(root, inherited, lambda: np.vectorize(_rational_root, [object])(self.exact))


def _rational_root(square: Fraction) -> Fraction:
    root = Fraction(math.isqrt(abs(square.numerator)), math.isqrt(square.denominator))
    if root * root != square:
        raise Undecided("the margin is within rounding of zero, and an irrational weight rules out exact arithmetic")
    return root
