"""The inputs of a model that have an integer type."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from relucid.core.arrays import Array, Floats, Indices


def _limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    """The least and the greatest value of an integer type or of bool. As floats, those of 64 bits round outwards."""
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


@dataclass(frozen=True, eq=False)
class WholeInputs:
    """`X[positions[k]]` is a whole number from `least[k]` to `greatest[k]`. A position may be listed twice.

    Points hold such inputs as floats. Bounds on a graph cover the whole numbers of a box, and perhaps more.
    """

    positions: Indices
    least: Floats
    greatest: Floats

    @staticmethod
    def of_ports(ports: Iterable[tuple[np.dtype[Any], int]]) -> WholeInputs | None:
        """From the type and the size of each tensor that X is joined from."""
        parts, start = [], 0
        for dtype, size in ports:
            if dtype.kind != "f":
                least, greatest = (np.full(size, float(limit)) for limit in _limits(dtype))
                parts.append(WholeInputs(np.arange(start, start + size), least, greatest))
            start += size
        return WholeInputs.joined(parts)

    @staticmethod
    def joined(parts: Sequence[WholeInputs]) -> WholeInputs | None:
        fields = zip(*((part.positions, part.least, part.greatest) for part in parts), strict=True)
        return WholeInputs(*map(np.concatenate, fields)) if parts else None

    def fed_from(self, feed: Indices, size: int) -> WholeInputs:
        """The same limits on `size` other inputs, of which number `feed[i]` is read as input i."""
        own = feed[self.positions] < size
        return WholeInputs(feed[self.positions][own], self.least[own], self.greatest[own])

    def narrowed(self, low: Array, high: Array) -> tuple[Array, Array]:
        """A box whose ends are values that the inputs can take. They are crossed where an input can take none."""
        low, high = low.copy(), high.copy()
        low[self.positions], high[self.positions] = np.ceil(low[self.positions]), np.floor(high[self.positions])
        np.maximum.at(low, self.positions, self.least)
        np.minimum.at(high, self.positions, self.greatest)
        return low, high

    def rounded(self, points: Array) -> Array:
        """The nearest whole values, for points as [input] or [input, point]."""
        points = points.copy()
        points[self.positions] = np.rint(points[self.positions]) + 0.0  # which is never minus zero
        return points

    def admit(self, point: Sequence[Fraction]) -> bool:
        values = (point[position] for position in self.positions.tolist())
        limits = zip(values, self.least.tolist(), self.greatest.tolist(), strict=True)
        return all(value.denominator == 1 and least <= value <= greatest for value, least, greatest in limits)
