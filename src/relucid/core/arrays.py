"""Names for the arrays that we pass around. A batch of vectors has one vector a *column*."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]  # floats of any width, or Fractions
Floats: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.intp]
Mask: TypeAlias = NDArray[np.bool_]
Shape: TypeAlias = tuple[int, ...]

WHOLE_TYPES = "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
FLOAT_TYPES = ("float16", "float32", "float64")  # from the coarsest


def distinct_rows(table: Array) -> tuple[Indices, Indices]:
    """The first row of each kind, bit for bit, and each row's place among those. It is quicker than sorting."""
    numbers: dict[bytes, int] = {}
    alike = np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in table], np.intp)
    return np.unique(alike, return_index=True)[1], alike


def padded_sum(parts: list[Floats]) -> Floats:
    """The sum of arrays whose second axes may differ in length. The shorter ones count as ending in zeros."""
    longest, *others = sorted(parts, key=lambda part: -part.shape[1])
    total = longest.copy() if others else longest
    for part in others:
        total[:, : part.shape[1]] += part
    return total
