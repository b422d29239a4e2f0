"""Linear maps on Fractions, computed in whole numbers over one denominator. That spares a gcd for every product."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from relucid.core.arrays import Array
from relucid.core.rounding import over_one_denominator
from relucid.ops.maps import LinearMap

_MOST_BITS = 2**12  # of the weights' denominator; unrelated ones make it so long that Fractions are quicker


@dataclass(frozen=True, eq=False)
class ExactMap:
    """The map is `numerators` over `denominator`."""

    numerators: LinearMap
    denominator: int

    @staticmethod
    def of(linear: LinearMap, weights: Array) -> ExactMap | LinearMap:
        """`linear` with these Fractions for its weights."""
        numbers, common = weights.ravel().tolist(), 1
        for denominator in {number.denominator for number in numbers}:
            if (common := math.lcm(common, denominator)).bit_length() > _MOST_BITS:
                return linear.with_weights(weights)
        numerators, denominator = over_one_denominator(numbers)
        return ExactMap(linear.with_weights(np.array(numerators, object).reshape(weights.shape)), denominator)

    def apply(self, vectors: Array) -> Array:
        return self._through(self.numerators.apply, vectors)

    def apply_transpose(self, vectors: Array) -> Array:
        return self._through(self.numerators.apply_transpose, vectors)

    def _through(self, apply: Callable[[Array], Array], vectors: Array) -> Array:
        numerators, own = over_one_denominator(vectors.ravel().tolist())
        sums = apply(np.array(numerators, object).reshape(vectors.shape))
        denominator, zero = own * self.denominator, Fraction(0)
        quotients = [Fraction(each, denominator) if each else zero for each in sums.ravel().tolist()]
        return np.array(quotients, object).reshape(sums.shape)
