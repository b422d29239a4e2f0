"""The maximum over groups of elements: MaxPool and its kin. A phase is the candidate that wins."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from relucid.basics.arrays import Array, Floats, Indices, Mask
from relucid.basics.rounding import TINY, gamma
from relucid.ops.maps import Sparse


@dataclass(frozen=True, eq=False)
class Maximum:
    """Output i is the largest of `source[groups[i]]`. A short group repeats a member."""

    groups: Indices
    source_size: int

    @cached_property
    def distinct(self) -> Mask:
        """False for the repeats."""
        order = self.groups.argsort(axis=1, kind="stable")
        is_new = np.diff(np.take_along_axis(self.groups, order, axis=1), axis=1, prepend=-1) != 0
        return np.take_along_axis(is_new, order.argsort(axis=1), axis=1)

    @cached_property
    def _selection(self) -> Sparse:
        count = self.groups.size
        return Sparse(np.ones(count, np.float32), np.arange(count), self.groups.ravel(), count, self.source_size)

    def scatter(self, shares: Array) -> Array:
        """[unit, candidate, batch] coefficients, summed onto the source."""
        return self._selection.apply_transpose(shares.reshape(self.groups.size, -1))

    def evaluate(self, x: Array) -> Array:
        return x[self.groups].max(axis=1)

    def is_never_negative(self, has_no_negative_source: bool) -> bool:
        return has_no_negative_source

    def phase_at(self, x: Array) -> Indices:
        return x[self.groups].argmax(axis=1)

    def phase_within(self, x: Floats, low: Floats, high: Floats) -> Indices:
        return self.phase_at(x)

    def interval(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        return self.evaluate(low), self.evaluate(high)

    def phases(self, low: Floats, high: Floats) -> Mask:
        """[unit, candidate]: a set of candidates among which one always attains the maximum."""
        possible = (high[self.groups] > self.evaluate(low)[:, None]) & self.distinct
        possible[np.arange(len(self.groups)), self.phase_at(low)] = True
        return possible

    def favourites(self, low: Floats, high: Floats, phases: Mask) -> Indices:
        """For each unit, the element of the source that is the likeliest winner.

        A tie goes to the narrowest and then the first, as in the certificate checker, which must find these bounds too.
        """
        promise = low[self.groups] + (0.4999999 - 1e-9 * np.arange(phases.shape[1])) * (high - low)[self.groups]
        places = np.where(phases, np.nan_to_num(promise), -np.inf).argmax(axis=1)
        return self.groups[np.arange(len(places)), places]

    @staticmethod
    def upper_plane(low: Floats, high: Floats, phases: Mask) -> tuple[Floats, Floats]:
        """Slopes and an offset that bound the largest possible candidate from above. Candidates are axis 1.

        For any threshold t, max(z) <= t + sum relu(z - t), and each ReLU lies below its chord. The second highest
        upper bound is the t that is tightest at the centre of the box.
        """
        threshold = np.where(phases, low, -np.inf).max(axis=1, keepdims=True)
        if phases.shape[1] > 1:
            threshold = np.maximum(threshold, np.sort(np.where(phases, high, -np.inf), axis=1)[:, -2:-1])
        slopes = np.where(phases, np.clip((high - threshold) / np.maximum(high - low, TINY), 0, 1), 0)
        at_low, at_high = (np.maximum(end - threshold, 0) - slopes * end for end in (low, high))
        offsets = np.where(phases, np.maximum(at_low, at_high), 0)
        sizes = np.where(phases, np.abs(low) + np.abs(high) + np.abs(threshold), 0)
        return slopes, threshold[:, 0] + offsets.sum(axis=1) + gamma(phases.shape[1]) * sizes.sum(axis=1) + TINY
