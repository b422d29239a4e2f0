"""The levels that a tensor is rounded to. `values` always has a row for each set of levels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.reduction.layers import Place
from relucid.reduction.methods import Scheme, Settings

LEAST_SCALE = 2.0**-100

_SHRINKINGS = np.geomspace(1, 1 / 16, 49)  # of the full range, tried in turn
_BINS = 2048
_LEAST_PER_LEVEL = 8  # with fewer values a histogram is noise, and the range stays whole
_LLOYD_ROUNDS = 50


@dataclass(frozen=True)
class Integers:
    least: int
    most: int

    @staticmethod
    def of(scheme: Scheme, bits: int) -> Integers:
        half = 2 ** (bits - 1)
        if scheme == "symmetric":
            return Integers(-half, half - 1)
        if scheme == "restricted":
            return Integers(1 - half, half - 1)
        return Integers(0, 2 * half - 1)

    @property
    def is_symmetric(self) -> bool:
        return self.least < 0

    @property
    def dtype(self) -> type[np.integer[Any]]:
        return np.int8 if self.is_symmetric else np.uint8

    @property
    def fill_their_type(self) -> bool:
        return self.most - self.least == 255

    def covering(self, low: Floats, high: Floats) -> Grid:
        """Zero is always a level, so that padding and pruned weights stay zero."""
        low, high = np.minimum(low, 0), np.maximum(high, 0)
        width = 2 * np.maximum(-low, high) if self.is_symmetric else high - low
        scale = np.where(width > 0, np.maximum(width / (self.most - self.least), LEAST_SCALE), 1).astype(np.float32)
        return Grid(self, scale, np.zeros(scale.shape) if self.is_symmetric else np.rint(-low / scale))


@dataclass(frozen=True, eq=False)
class Grid:
    """The levels are `scale * (q - zero)`, as in ONNX. Both have a row for each channel, or just one."""

    integers: Integers
    scale: Array
    zero: Floats

    def codes(self, values: Array) -> Array:
        return (np.rint(values / self.scale) + self.zero).clip(self.integers.least, self.integers.most)

    def unsigned(self) -> Grid:
        """The same levels, with codes from 0 up."""
        least = self.integers.least
        shift = 128 if least < 0 else 0
        return Grid(Integers(least + shift, self.integers.most + shift), self.scale, self.zero + shift)

    def level(self, codes: Array | int) -> Floats:
        return (codes - self.zero) * self.scale


class Signs(Grid):
    """One bit: the levels are `scale` and its negative. A weight that is zero stays so."""

    def codes(self, values: Array) -> Array:
        return np.sign(values)


class Threshold(NamedTuple):
    """Layers read the sign of a node less these `values`, which are flat. It is typically `reach` away from them."""

    values: Floats
    reach: float


@dataclass(frozen=True)
class Grids:
    weights: dict[Place, Grid]
    operands: dict[int, Grid]  # by the node that a layer reads


def calibrated(values: Array, settings: Settings) -> Grid:
    """Learnt ranges start from those of least squared error."""
    if settings.bits == 1:
        sizes = np.abs(values).sum(axis=1, keepdims=True) / np.count_nonzero(values, axis=1, keepdims=True).clip(1)
        return Signs(Integers(-1, 1), np.where(sizes > 0, sizes, 1).astype(np.float32), np.zeros(sizes.shape))
    integers = Integers.of(settings.scheme, settings.bits)
    outside = 100 - settings.percentile if settings.calibration == "percentile" else 0
    low, high = np.percentile(values, [outside, 100 - outside], axis=1, keepdims=True)
    if settings.calibration in ("min-max", "percentile"):
        return integers.covering(low, high)
    if settings.calibration == "entropy":
        shares = _SHRINKINGS[[_divergences(row, integers).argmin() for row in values], None]
        return integers.covering(low * shares, high * shares)
    best = full = np.array([low, high])
    # Both ends shrink together. If the levels need not be symmetric, each end then moves by itself.
    both, upper, lower = (True, True), (False, True), (True, False)
    for moves in [both] if integers.is_symmetric else [both, upper, lower]:
        ranges = np.array([np.where(np.reshape(moves, (2, 1, 1)), full * share, best) for share in _SHRINKINGS])
        grids = (integers.covering(*each) for each in ranges)
        errors = np.array([np.square(grid.level(grid.codes(values)) - values).sum(axis=1) for grid in grids])
        best = np.take_along_axis(ranges, errors.argmin(axis=0)[None, None, :, None], axis=0)[0]
    return integers.covering(*best)


def _divergences(values: Array, integers: Integers) -> Floats:
    """For each shrinking, the relative entropy between the clipped histogram and that with one height a level."""
    losses, values = np.zeros(len(_SHRINKINGS)), values[values != 0].astype(float)  # zero loses nothing
    if len(np.unique(values)) < _LEAST_PER_LEVEL * (integers.most - integers.least + 1):
        return losses
    counts, edges = np.histogram(values, min(_BINS, len(values)))
    centres, counts = ((edges[:-1] + edges[1:]) / 2)[counts > 0], counts[counts > 0]
    for number, share in enumerate(_SHRINKINGS):
        grid = integers.covering(values.min(keepdims=True) * share, values.max(keepdims=True) * share)
        codes = grid.codes(centres)
        inside = np.flatnonzero(np.abs(grid.level(codes) - centres) <= grid.scale * 0.501)
        if len(inside) < len(counts) / 4:  # a few bins always match, however much is lost
            losses[number] = np.inf
            continue
        clipped = np.bincount(np.arange(len(counts)).clip(inside[0], inside[-1]), counts)[inside] / counts.sum()
        levels = (codes[inside] - integers.least).astype(np.intp)
        merged = np.bincount(levels, counts[inside])[levels] / np.bincount(levels)[levels]
        losses[number] = (clipped * np.log(clipped * merged.sum() / merged)).sum()
    return losses


def codebook(values: Floats, bits: int) -> tuple[Floats, Array]:
    """Levels for one row by Lloyd's algorithm, and the number of each value's level. Zeros stay zero."""
    count, distinct = 2**bits, np.unique(values)
    if len(distinct) <= count:
        return np.pad(distinct, (0, count - len(distinct)), "edge"), distinct.searchsorted(values)
    # Levels are best spaced between equal widths and equal shares.
    levels = (
        np.quantile(distinct, (np.arange(count) + 0.5) / count) + np.linspace(distinct[0], distinct[-1], count)
    ) / 2
    pinned = np.abs(levels).argmin(keepdims=True) if 0 in distinct else []
    for _ in range(_LLOYD_ROUNDS):
        levels[pinned] = 0
        codes = ((levels[:-1] + levels[1:]) / 2).searchsorted(values)
        members = np.bincount(codes, minlength=count)
        levels = np.where(members, np.bincount(codes, values, count) / members.clip(1), levels)
    levels[pinned] = 0
    return levels, codes
