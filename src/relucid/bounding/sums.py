"""A node's elements as sums of the variables of a folded network."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from relucid.bounding.blocks import numbered
from relucid.core.arrays import Floats, Indices
from relucid.core.rounding import gamma


@dataclass(frozen=True, eq=False)
class Sums:
    """A node's elements in terms of the layers' variables.

    Entry k adds `values[k]` times the variable `variables[k]` to the element `rows[k]`. Each element is within `error`
    of its `bias` plus its entries, and `size` bounds the sum of the absolute values of those terms.
    """

    rows: Indices
    variables: Indices
    values: Floats
    bias: Floats
    error: Floats
    size: Floats

    @staticmethod
    def within(low: Floats, high: Floats) -> Sums:
        """Elements of which only these intervals are known."""
        none, size = np.zeros(0, np.intp), np.maximum(np.abs(low), np.abs(high))
        return Sums(none, none, np.zeros(0), low / 2 + high / 2, high / 2 - low / 2 + gamma(0) * size, size)

    @cached_property
    def is_view(self) -> bool:
        """Whether no element has more than one entry."""
        return len(self.rows) <= len(self.bias) and np.bincount(self.rows).max(initial=0) <= 1

    @property
    def is_view_of_layers(self) -> bool:
        """Whether it is a view, and has no pending variable."""
        return self.is_view and self.variables.min(initial=0) >= 0

    def take(self, chosen: Indices) -> Sums:
        """The sums of some elements. Only a view may have an element chosen twice."""
        dense = self.bias[chosen], self.error[chosen], self.size[chosen]
        if self.is_view:
            entries = numbered(self.rows, len(self.bias))[chosen]
            rows = np.flatnonzero(entries >= 0)
            return Sums(rows, self.variables[entries[rows]], self.values[entries[rows]], *dense)
        rows = numbered(chosen, len(self.bias))[self.rows]
        kept = np.flatnonzero(rows >= 0)
        return Sums(rows[kept], self.variables[kept], self.values[kept], *dense)

    def followed_by(self, other: Sums) -> Sums:
        """These elements, and then the other's."""
        shifted = replace(other, rows=other.rows + len(self.bias))
        return Sums(*(np.append(getattr(self, each.name), getattr(shifted, each.name)) for each in fields(self)))

    def along(self, slopes: Floats, offsets: Floats, error: Floats | float) -> Sums:
        """Each element times its slope, plus its offset, give or take a further `error`."""
        kept, gain = np.flatnonzero(slopes[self.rows]), np.abs(slopes)
        size = np.where(gain > 0, gain * self.size, 0) + np.abs(offsets)
        error = (np.where(gain > 0, gain * self.error, 0) + error + gamma(0) * size) * (1 + gamma(0))
        values = self.values[kept] * slopes[self.rows[kept]]
        return Sums(self.rows[kept], self.variables[kept], values, slopes * self.bias + offsets, error, size)

    def replacing(self, chosen: Indices, other: Sums) -> Sums:
        """A copy in which the chosen elements have the other's sums."""
        kept = numbered(chosen, len(self.bias))[self.rows] < 0
        bias, error, size = dense = self.bias.copy(), self.error.copy(), self.size.copy()
        bias[chosen], error[chosen], size[chosen] = other.bias, other.error, other.size
        return Sums(
            np.append(self.rows[kept], chosen[other.rows]),
            np.append(self.variables[kept], other.variables),
            np.append(self.values[kept], other.values),
            *dense,
        )
