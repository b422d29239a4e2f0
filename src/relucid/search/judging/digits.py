"""Arrays of fixed-point numbers of any precision, as digits that a float64 matrix product multiplies exactly."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from relucid.core.arrays import Array, Floats, Indices
from relucid.core.rounding import TINY, gamma
from relucid.ops.maps import LinearMap

# An int64 array for each place p; the numbers are the sum of `digits[p] * base ** p`. Missing places are zero.
Digits: TypeAlias = dict[int, Array]


@dataclass(frozen=True)
class FixedPoint:
    """The base is `2 ** bits`, and no digit is kept below the place `lowest`, which is negative.

    Every method gives digits that are at most half the base in size. Those of `total` are also less than half the base,
    so that each number has just one spelling, and numbers compare as their digits do from the highest place down.
    """

    bits: int
    lowest: int

    @staticmethod
    def of(precision: int, longest_sum: int) -> FixedPoint:
        """With so many bits after the point, and digits so short that float64 adds this many products exactly."""
        bits = (53 - longest_sum.bit_length()) // 2 + 1
        return FixedPoint(bits, precision // -bits)

    def unit(self, place: int) -> float:
        return 2.0 ** (self.bits * place)

    def of_floats(self, values: Floats) -> tuple[Digits, Floats]:
        """The digits of finite floats, and the size of what is left below the lowest place."""
        digits, rest = {}, values.copy()
        highest = int(np.frexp(np.abs(values).max(initial=0))[1]) // self.bits
        for place in range(highest, self.lowest - 1, -1):
            if not rest.any():
                break
            digit = np.rint(rest * self.unit(-place))
            rest -= digit * self.unit(place)  # exactly, since it only removes leading bits
            digits[place] = digit.astype(np.int64)
        return digits, np.abs(rest)

    def of_fractions(self, values: Array) -> tuple[Digits, Floats]:
        """The same for an array of Fractions."""
        shift, half = -self.bits * self.lowest, 1 << self.bits - 1
        ratios = (each.as_integer_ratio() for each in values.ravel().tolist())
        parts = [divmod(numerator << shift, denominator) for numerator, denominator in ratios]
        whole = np.array([quotient for quotient, _ in parts], dtype=object).reshape(values.shape)
        digits: Digits = {}
        while whole.any():
            digit = (whole + half) % (2 * half) - half
            digits[self.lowest + len(digits)], whole = digit.astype(np.int64), (whole - digit) >> self.bits
        return digits, self.unit(self.lowest) * np.array([rest > 0 for _, rest in parts]).reshape(values.shape)

    def total(self, parts: Iterable[tuple[int, Array]]) -> Digits:
        """The sum of arrays of integers, each at its place. Those of one place must add up to less than 2^62."""
        pending: Digits = {}
        for place, part in parts:
            pending[place] = pending[place] + part if place in pending else part
        digits = {}
        while pending:
            place = min(pending)
            digit = pending.pop(place)
            carry = (digit + (1 << self.bits - 1)) >> self.bits
            if carry.any():
                digit = digit - (carry << self.bits)
                pending[place + 1] = pending.get(place + 1, 0) + carry
            if digit.any():
                digits[place] = digit
        return digits

    def product(self, linear: LinearMap, weights: Digits, x: Digits) -> tuple[list[tuple[int, Array]], float]:
        """Parts for `total` that make a map with these weights times a vector, and a bound on the parts left out.

        Those are the products of two digits that fall below the lowest place.
        """
        parts: list[tuple[int, Array]] = []
        error = 0.0
        places = sorted(x, reverse=True)
        columns = np.array([x[place] for place in places], np.float64)
        sizes = [float(np.abs(column).max()) for column in columns]
        for own, digit in weights.items():
            part = linear.with_weights(digit.astype(np.float64))
            kept = [own + place for place in places if own + place >= self.lowest]
            if kept:
                parts += zip(kept, part.apply(columns[: len(kept)].T).T.astype(np.int64, order="C"), strict=True)
            if len(kept) < len(places):
                rest = sum(
                    size * self.unit(place) for place, size in zip(places[len(kept) :], sizes[len(kept) :], strict=True)
                )
                error += part.fan_in * float(np.abs(digit).max()) * self.unit(own) * rest
        return parts, error * (1 + gamma(len(weights) + len(places)))

    def as_floats(self, digits: Digits, size: int) -> tuple[Floats, Floats]:
        """Floats near the numbers, and a bound on how far they are from them."""
        nearest, magnitude = np.zeros(size), np.zeros(size)
        for place, digit in digits.items():
            term = digit * self.unit(place)
            nearest += term
            magnitude += np.abs(term)
        return nearest, gamma(len(digits)) * magnitude + TINY


def largest_among(digits: Digits, groups: Indices) -> Digits:
    """The largest number of each group, [group, member], for digits that come from `FixedPoint.total`."""
    largest, is_leading = {}, np.ones(groups.shape, bool)
    for place in sorted(digits, reverse=True):
        members = np.where(is_leading, digits[place][groups], np.iinfo(np.int64).min)
        largest[place] = members.max(axis=1)
        is_leading = members == largest[place][:, None]
    return largest
