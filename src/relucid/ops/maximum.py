"""The maximum over groups of elements: MaxPool and its kin. A phase is the candidate that wins."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Mask, Shape
from relucid.core.rounding import TINY, gamma
from relucid.core.tensors import DeviceConstant, is_tensor, namespace
from relucid.ops.maps import Sparse
from relucid.ops.operator import Interval, LinearBounds, Operator, Outcome, Place, RulesByKind, magnitude, open_units
from relucid.ops.windows import Windows

_REACH = 8  # of an element over the region, in standard deviations over a batch
_LEAST_TEMPERATURE = 1e-30


def soft_shares(values: Array, temperature: Array, axis: int) -> Array:
    """Shares that add up to 1 along an axis, and go to the largest value alone as the temperature falls to 0."""
    xp = namespace(values)
    weights = values - xp.max(values, axis=axis, keepdims=True)
    weights /= temperature + _LEAST_TEMPERATURE
    xp.exp(weights.clip(-30), out=weights)
    weights /= weights.sum(axis=axis, keepdims=True)
    return weights


def _temperature(x: Array, warmth: float) -> Array:
    """[batch]. In a small region, only candidates that are close to the winner can overtake it."""
    xp = namespace(x)
    return warmth * xp.minimum(xp.std(x, axis=0), _REACH * xp.std(x, axis=1).mean())


@dataclass(frozen=True, eq=False)
class Maximum(Operator):
    """Output i is the largest of `source[groups[i]]`. A short group repeats a member."""

    groups: Indices
    source_size: int
    windows: Windows | None = None  # if it is a pool over the whole source, as [channel, *image]

    @property
    def as_maximum(self) -> Maximum:
        return self

    def by_kind(self, rules: RulesByKind[Place, Outcome], place: Place) -> Outcome:
        return rules.maximum(place, self)

    def output_shape(self, *sources: Shape) -> Shape:
        return (len(self.groups),)

    @property
    def longest_sum(self) -> int:
        return self.groups.size

    @property
    def column_cost(self) -> int:
        return self.groups.size

    def gradient(self, sources: Sequence[Array], on_output: Array, warmth: float) -> list[Array]:
        """It is shared among the candidates by a softmax, so that the losers learn too."""
        (x,) = sources
        shares = soft_shares(x[self._groups.beside(x)], _temperature(x, warmth), axis=1)
        return [self.scatter(shares * on_output[:, None])]

    @cached_property
    def _groups(self) -> DeviceConstant:
        return DeviceConstant(self.groups)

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
        return namespace(x).max(x[self._groups.beside(x)], axis=1)

    def is_never_negative(self, has_no_negative_source: bool) -> bool:
        return has_no_negative_source

    def phase_at(self, x: Array) -> Indices:
        return x[self.groups].argmax(axis=1)

    def phase_within(self, x: Floats, low: Floats, high: Floats) -> Indices:
        return self.phase_at(x)

    def interval(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        return self.evaluate(low), self.evaluate(high)

    def enclose(self, sources: Sequence[Interval], noise: Floats | None) -> Interval:
        return self.interval(*sources[0])

    def linear_bounds(
        self, sources: Sequence[Interval], output: Interval, noise: Floats | None, own_rounding: float
    ) -> LinearBounds:
        phases = self.phases(*sources[0])
        noise = 4 * own_rounding * magnitude(sources[0])[self.groups].sum(axis=1) + TINY
        return LinearBounds(MaximumStep(self, *sources[0], phases, noise), noise, phases)

    def worth_tightening(self, sources: Sequence[Interval]) -> list[Indices]:
        return [self.contenders(self.phases(*sources[0]))]

    def contenders(self, phases: Mask) -> Indices:
        """The elements of the source that may win a unit which is still open."""
        units = open_units(phases)
        return np.unique(self.groups[units][phases[units]])

    def phases(self, low: Floats, high: Floats) -> Mask:
        """[unit, candidate]: a set of candidates among which one always attains the maximum."""
        possible = (high[self.groups] > self.evaluate(low)[:, None]) & self.distinct
        possible[np.arange(len(self.groups)), self.phase_at(low)] = True
        return possible

    def may_win(self, low: Floats, high: Floats) -> Mask:
        """[unit, candidate, box]: unlike `phases`, every candidate that may attain the maximum, ties included."""
        return ~(high[self.groups] < self.evaluate(low)[:, None]) & self.distinct[:, :, None]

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


class MaxPool(Maximum):
    """A maximum over sliding windows. It lists its candidates only when bounds ask which of them can win."""

    windows: Windows

    def __init__(self, windows: Windows, source_size: int) -> None:
        vars(self).update(windows=windows, source_size=source_size)

    @property
    def _channels(self) -> int:
        return self.source_size // math.prod(self.windows.image)

    @cached_property
    def groups(self) -> Indices:
        return candidates_in(self.windows, self._channels)

    def output_shape(self, *sources: Shape) -> Shape:
        return (self._channels, *self.windows.positions)

    @property
    def longest_sum(self) -> int:
        return math.prod(self.output_shape()) * math.prod(self.windows.kernel)

    @property
    def column_cost(self) -> int:
        return self.longest_sum

    def evaluate(self, x: Array) -> Array:
        images = x.reshape(self._channels, math.prod(self.windows.image), *x.shape[1:])
        largest = reduce(namespace(x).maximum, (images[:, pixels] for pixels in self._pixels.beside(x)))
        return largest.reshape(-1, *x.shape[1:])

    def gradient(self, sources: Sequence[Array], on_output: Array, warmth: float) -> list[Array]:
        (x,), windows, batch = sources, self.windows, on_output.shape[1]
        images, temperature = x.reshape(self._channels, *windows.image, batch), _temperature(x, warmth)
        on_output = on_output.reshape(self._channels, 1, *windows.positions, batch)
        is_by_column = not is_tensor(x) and x.flags.f_contiguous
        if is_by_column:  # NumPy is slow along a short last axis, so each column's channels follow the last one's
            images, on_output = (
                np.moveaxis(each, -1, 0).reshape(-1, *each.shape[1:-1], 1) for each in (images, on_output)
            )
            temperature = temperature.repeat(self._channels).reshape(-1, *[1] * images.ndim)
        shares = soft_shares(windows.unfold(images, padding=-math.inf), temperature, axis=1)
        shares *= on_output
        spread = windows.fold(shares, (0,) * len(windows.image))
        return [spread.reshape(batch, -1).T if is_by_column else spread.reshape(-1, batch)]

    @cached_property
    def _pixels(self) -> DeviceConstant:
        """[tap, position], within one channel."""
        return DeviceConstant(candidates_in(self.windows, 1).T)


def candidates_in(windows: Windows, channels: int) -> Indices:
    """[channel and position, tap]: the elements of each window. Padding never wins, so a tap on it repeats another."""
    table = windows.table(channels).swapaxes(1, 2).reshape(-1, math.prod(windows.kernel))
    return np.where(table < 0, table.max(axis=1, keepdims=True), table)


class MaximumStep:
    """Below a maximum lies its most promising candidate, and above it a plane."""

    def __init__(self, op: Maximum, low: Floats, high: Floats, phases: Mask, noise: Floats) -> None:
        self.favourites, units = op.favourites(low, high, phases), np.arange(len(op.groups))
        slopes, self._offset = op.upper_plane(low[op.groups], high[op.groups], phases)
        rows, candidates = np.nonzero(slopes)
        self._lower = Sparse(np.ones(len(units)), units, self.favourites, len(units), op.source_size)
        self._upper = Sparse(slopes[rows, candidates], rows, op.groups[rows, candidates], len(units), op.source_size)
        self._noise = noise

    def pull(self, coefficients: Floats) -> tuple[list[Floats], Floats]:
        negative = coefficients * (coefficients < 0)
        pulled = self._lower.apply_transpose(coefficients - negative) + self._upper.apply_transpose(negative)
        return [pulled], self._offset @ negative - self._noise @ abs(coefficients)
