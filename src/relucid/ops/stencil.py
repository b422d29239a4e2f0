"""A linear map as one small table of weights that is used at many positions. Compiled loops apply it in this form."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Array, Indices
from relucid.ops.maps import Convolution, Dense, LinearMap
from relucid.ops.views import AveragePool
from relucid.ops.windows import Windows


class Stencil(NamedTuple):
    """A map from a source to a target, both of which are [group, channel, position].

    Each element of the target sums, over the taps and over its group's channels of the source, a weight times the
    source at the position that the tap reads. A plain matrix has one group, one position and one tap.
    """

    weights: Array  # [group, target channel, tap, source channel]
    reads: Array  # [target position, tap]: a position of the source, or -1 for none
    feeds: Array  # [source position, tap]: the position of the target that reads it with this tap, or -1

    @property
    def source_sites(self) -> int:
        """A *site* is a position in one group: the elements that differ only in their channel."""
        return len(self.weights) * len(self.feeds)

    @property
    def target_sites(self) -> int:
        return len(self.weights) * len(self.reads)

    def sites_of_targets(self, elements: Indices) -> Indices:
        channels, positions = np.divmod(elements, len(self.reads))
        return positions * len(self.weights) + channels // self.weights.shape[1]


def stencil_of(linear: LinearMap, transposed: bool, dtype: str) -> Stencil | None:
    """A map or its transpose as a stencil in this number type, or None if it has no such form."""
    if isinstance(linear, Dense):
        weights, tables = linear.weights[None, :, :, None], [np.zeros((1, 1), np.intp)] * 2
    elif isinstance(linear, Convolution):
        weights, tables = linear.weights, _tables(linear.windows)
        transposed = transposed != linear.transposed
    elif isinstance(linear, AveragePool) and linear.view.is_whole and np.ptp(linear.weights) == 0:
        tables = _tables(linear.windows)
        weights = np.full((len(linear.view.index), 1, 1, tables[0].shape[1]), linear.weights.flat[0])
    else:
        return None
    reads, feeds = (np.ascontiguousarray(table, np.int32) for table in (tables[::-1] if transposed else tables))
    axes = (0, 2, 3, 1) if transposed else (0, 1, 3, 2)
    return Stencil(np.ascontiguousarray(weights.transpose(axes), dtype), reads, feeds)


def _tables(windows: Windows) -> list[Indices]:
    return [windows.pixels_under.T, windows.positions_over.T]
