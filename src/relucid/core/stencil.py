"""A linear map as one small table of weights that is used at many positions."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Array, Indices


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
