"""A box of inputs with exact ends."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.spec.ends import Ends

USUAL_HALVINGS = 40  # of an input's range; float64 can still tell such a step from none


class Box:
    """Exact bounds on every input. The inputs in `open_lower` and `open_upper` cannot take that end itself.

    `lower` and `upper` make a Fraction for each input, which is slow for many. The rest use arrays.
    """

    def __init__(
        self,
        lower: Ends | Sequence[Fraction],
        upper: Ends | Sequence[Fraction],
        open_lower: frozenset[int] = frozenset(),
        open_upper: frozenset[int] = frozenset(),
    ) -> None:
        self.low = lower if isinstance(lower, Ends) else Ends.of_fractions(lower)
        self.high = upper if isinstance(upper, Ends) else Ends.of_fractions(upper)
        self.open_lower, self.open_upper = open_lower, open_upper

    @staticmethod
    def cube(size: int, low: Fraction, high: Fraction) -> Box:
        return Box(Ends.full(size, low), Ends.full(size, high))

    @property
    def lower(self) -> tuple[Fraction, ...]:
        return self.low.exact

    @property
    def upper(self) -> tuple[Fraction, ...]:
        return self.high.exact

    @cached_property
    def outer(self) -> tuple[Floats, Floats]:
        """The smallest float64 box around this one."""
        return self.low.down.copy(), self.high.up.copy()

    @cached_property
    def inner(self) -> tuple[Floats, Floats]:
        """The least and the greatest float64 that each input can take. They are crossed if it can take none."""
        low, high = self.low.up.copy(), self.high.down.copy()
        open_lower, open_upper = list(self.open_lower), list(self.open_upper)
        low[open_lower] = np.nextafter(self.low.down[open_lower], np.inf)
        high[open_upper] = np.nextafter(self.high.up[open_upper], -np.inf)
        return low, high

    @cached_property
    def is_free(self) -> Mask:
        """For each input, whether it has more than one value. The others are *pinned*."""
        return self.high.exceeds(self.low)

    @cached_property
    def free_inputs(self) -> Indices:
        return np.flatnonzero(self.is_free)

    @property
    def is_empty(self) -> bool:
        with_open_end = list(self.open_lower | self.open_upper)
        if with_open_end and not self.is_free[with_open_end].all():
            return True
        return not (self.low.up <= self.high.down).all() and bool(self.low.exceeds(self.high).any())

    def contains(self, index: int, value: Fraction) -> bool:
        low, high = self.low[index], self.high[index]
        is_above = value > low if index in self.open_lower else value >= low
        return is_above and (value < high if index in self.open_upper else value <= high)

    def nearest(self, index: int, value: Fraction, halvings: int = USUAL_HALVINGS) -> Fraction:
        """`value` if this input can take it, or else the nearer end, moved in by so many halvings if it is open."""
        low, high = self.low[index], self.high[index]
        value = min(max(value, low), high)
        if (self.open_lower or self.open_upper) and not self.contains(index, value):
            return value + (low + high - 2 * value) / 2**halvings
        return value

    def contains_floats(self, point: Array) -> Mask:
        """For each input of a point in any float type, whether it is inside. The answer is exact."""
        low, high = self.inner
        return (low <= point) & (point <= high)

    @np.errstate(over="ignore")
    def in_type(self, dtype: DTypeLike) -> tuple[Array, Array] | None:
        """The least and the greatest value of each input in a runtime's float type, or None if some input has none.

        A pinned input gets the nearest value of the type, even if that is not the stated one.
        """
        low, high = (end.astype(dtype) for end in self.inner)
        infinity = np.array(np.inf, dtype)
        low = np.where(low < self.inner[0], np.nextafter(low, infinity), low)
        high = np.where(high > self.inner[1], np.nextafter(high, -infinity), high)
        pinned = np.flatnonzero(~self.is_free)
        low[pinned] = high[pinned] = self.low.take(pinned).nearest_floats()
        has_values = np.isfinite(low) & np.isfinite(high) & (low <= high)
        return (low, high) if has_values.all() else None

    @np.errstate(over="ignore")
    def has_inexact_pin(self, dtype: DTypeLike) -> bool:
        """Whether some input is pinned to a number that this type does not have."""
        down, up = self.low.down[~self.is_free], self.low.up[~self.is_free]
        return bool(((down != up) | (down.astype(dtype) != down)).any())

    def within(self, low: Floats, high: Floats) -> Box:
        """The part of this box that lies between `low` and `high`."""
        keeps_lower, keeps_upper = ~(low > self.low.down), ~(high < self.high.up)
        return Box(
            self.low.where(keeps_lower, Ends.of_floats(low)),
            self.high.where(keeps_upper, Ends.of_floats(high)),
            frozenset(i for i in self.open_lower if keeps_lower[i]),
            frozenset(i for i in self.open_upper if keeps_upper[i]),
        )
