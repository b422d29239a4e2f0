"""One side of a box: an exact number for each input, held as arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cached_property

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.rounding import Reals, as_fractions

_ZERO = Fraction(0)


@dataclass(frozen=True, eq=False)
class Ends:
    """Number i is exactly `bases[i] + offsets[i]`, and `down[i]` and `up[i]` are the float64 numbers next to it.

    Those two are equal where the number is a float64, and they answer nearly every question. Inputs share their
    offsets, so no Fraction is made for an input until its exact value is asked for. All arrays are [input].
    """

    down: Floats
    up: Floats
    bases: Floats
    offsets: Array  # of Fractions, or of Decimals, which are quicker to read from a file

    @staticmethod
    def of_floats(values: Array) -> Ends:
        floats = np.asarray(values, np.float64) + 0.0  # a copy, without negative zeros
        return Ends(floats, floats, floats, np.full(len(floats), _ZERO))

    @staticmethod
    def of_fractions(numbers: Sequence[Fraction]) -> Ends:
        down, up = np.array([_floats_around(number) for number in numbers]).reshape(-1, 2).T.copy() + 0.0
        return Ends(down, up, np.zeros(len(numbers)), np.fromiter(numbers, object, len(numbers)))

    @staticmethod
    def of_decimals(texts: Sequence[str]) -> Ends:
        """Decimal numbers within the range of float64."""
        floats = list(map(float, texts))
        decimals = np.fromiter(map(Decimal, texts), object, len(texts))
        rounded, nearest = np.fromiter(map(Decimal.from_float, floats), object, len(texts)), np.array(floats)
        down = np.where(rounded > decimals, np.nextafter(nearest, -np.inf), nearest)
        up = np.where(rounded < decimals, np.nextafter(nearest, np.inf), nearest)
        return Ends(down + 0.0, up + 0.0, np.zeros(len(texts)), decimals)

    @staticmethod
    def full(count: int, number: Fraction) -> Ends:
        return Ends.of_fractions([number]).take(np.zeros(count, np.intp))

    @staticmethod
    def of_sums(bases: Floats, offset: Fraction) -> Ends:
        """Each of some floats plus one exact number."""
        head, tail, _ = _as_two_floats(offset)
        down = bases + head + tail  # a few floats from the right one at most
        while (is_too_high := _sign_of_excess(down, bases, offset) > 0).any():
            down[is_too_high] = np.nextafter(down[is_too_high], -np.inf)
        while (is_too_low := _sign_of_excess(np.nextafter(down, np.inf), bases, offset) <= 0).any():
            down[is_too_low] = np.nextafter(down[is_too_low], np.inf)
        up = np.where(_sign_of_excess(down, bases, offset) == 0, down, np.nextafter(down, np.inf))
        return Ends(down + 0.0, up + 0.0, bases, np.full(len(bases), offset))

    def __len__(self) -> int:
        return len(self.down)

    def __getitem__(self, index: int) -> Fraction:
        base, offset = float(self.bases[index]), _as_fraction(self.offsets[index])
        return Fraction(base) + offset if base else offset

    @cached_property
    def exact(self) -> tuple[Fraction, ...]:
        """All the numbers. It is slow for many inputs."""
        offsets = tuple(map(_as_fraction, self.offsets))
        return tuple(as_fractions(self.bases) + np.array(offsets, object)) if self.bases.any() else offsets

    def nearest_floats(self) -> Floats:
        nearest, is_between = self.down.copy(), self.down != self.up
        is_offset = is_between & (self.bases == 0)
        nearest[is_offset] = self.offsets[is_offset]
        for index in np.flatnonzero(is_between & ~is_offset).tolist():
            nearest[index] = float(self[index])
        return nearest

    def as_reals(self) -> Reals:
        return Reals(self.down, self.up - self.down, lambda: np.array(self.exact, dtype=object))

    @property
    def _arrays(self) -> tuple[Floats, Floats, Floats, Array]:
        return self.down, self.up, self.bases, self.offsets

    def take(self, indices: Indices) -> Ends:
        return Ends(*(array[indices] for array in self._arrays))

    def followed_by(self, other: Ends) -> Ends:
        return Ends(*map(np.concatenate, zip(self._arrays, other._arrays, strict=True)))

    def where(self, is_kept: Mask, other: Ends) -> Ends:
        """These numbers where `is_kept`, and elsewhere the other's."""
        return Ends(*(np.where(is_kept, own, theirs) for own, theirs in zip(self._arrays, other._arrays, strict=True)))

    def replacing(self, numbers: dict[int, Fraction]) -> Ends:
        """These numbers, with others for some inputs."""
        if not numbers:
            return self
        arrays = [array.copy() for array in self._arrays]
        for array, new in zip(arrays, Ends.of_fractions(list(numbers.values()))._arrays, strict=True):
            array[list(numbers)] = new
        return Ends(*arrays)

    def exceeds(self, other: Ends) -> Mask:
        """Where this number is the greater. Only two that lie between the same two floats are compared exactly."""
        is_greater = (self.down > other.down) | (self.up > other.up)
        is_close = (self.down == other.down) & (self.up == other.up) & (self.down != self.up)
        if is_close.any():
            is_greater[is_close] = self.offsets[is_close] > other.offsets[is_close]
            for index in np.flatnonzero(is_close & (self.bases != other.bases)).tolist():
                is_greater[index] = self[index] > other[index]
        return is_greater

    def maximum(self, other: Ends) -> Ends:
        return self.where(self.exceeds(other), other)

    def minimum(self, other: Ends) -> Ends:
        return self.where(other.exceeds(self), other)


def _as_fraction(number: Fraction | Decimal) -> Fraction:
    return Fraction(number) if isinstance(number, Decimal) else number


def _floats_around(number: Fraction) -> tuple[float, float]:
    """The number rounded down and rounded up."""
    nearest = float(number)
    numerator, denominator = nearest.as_integer_ratio()
    excess = numerator * number.denominator - number.numerator * denominator
    if excess > 0:
        return math.nextafter(nearest, -math.inf), nearest
    if excess < 0:
        return nearest, math.nextafter(nearest, math.inf)
    return nearest, nearest


def _as_two_floats(number: Fraction) -> tuple[float, float, Fraction]:
    """The nearest float, the nearest float to what is left, and what is left after both."""
    head = float(number)
    tail = float(number - Fraction(head))
    return head, tail, number - Fraction(head) - Fraction(tail)


def _sign_of_excess(values: Floats, bases: Floats, offset: Fraction) -> Floats:
    """The exact sign of `values - bases - offset`.

    Knuth's two-sum splits `values - bases` into its nearest float and an exact remainder. Rounding keeps order, so the
    first part that differs from the same part of `offset` decides.
    """
    head, tail, rest = _as_two_floats(offset)
    difference = values - bases
    subtracted = values - difference
    remainder = (values - (difference + subtracted)) + (subtracted - bases)
    by_remainder = np.where(remainder != tail, np.sign(remainder - tail), (rest < 0) - (rest > 0))
    return np.where(difference != head, np.sign(difference - head), by_remainder)
