"""The geometry that convolutions and pools share."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from relucid.core.arrays import Array, Indices, Shape
from relucid.core.tensors import namespace


@dataclass(frozen=True)
class Windows:
    """A kernel that slides over an image with any number of axes. Taps outside the image read padding."""

    image: Shape
    kernel: Shape
    strides: Shape
    dilations: Shape
    leading_pads: Shape
    positions: Shape

    @property
    def covers_once(self) -> bool:
        """There is one window, and it is the whole image."""
        return self.kernel == self.image == self._padded and math.prod(self.positions) == 1

    @cached_property
    def overhang(self) -> Shape:
        """How far the last window reaches past the image's end, on each axis. It is negative where it stops short."""
        axes = zip(
            self.image, self.kernel, self.strides, self.dilations, self.leading_pads, self.positions, strict=True
        )
        return tuple(
            (count - 1) * stride + (taps - 1) * dilation + 1 - pad - size
            for size, taps, stride, dilation, pad, count in axes
        )

    @property
    def onnx_pads(self) -> list[int]:
        """Before each axis, and then after each."""
        return [*self.leading_pads, *(max(overhang, 0) for overhang in self.overhang)]

    @cached_property
    def _padded(self) -> Shape:
        axes = zip(self.leading_pads, self.image, self.overhang, strict=True)
        return tuple(pad + size + max(overhang, 0) for pad, size, overhang in axes)

    @cached_property
    def _interior(self) -> tuple[slice, ...]:
        return slice(None), *(slice(pad, pad + size) for pad, size in zip(self.leading_pads, self.image, strict=True))

    @cached_property
    def _taps(self) -> list[tuple[slice, ...]]:
        def visited(tap: int, stride: int, dilation: int, count: int) -> slice:
            return slice(tap * dilation, tap * dilation + (count - 1) * stride + 1, stride)

        return [
            (slice(None), *map(visited, tap, self.strides, self.dilations, self.positions))
            for tap in np.ndindex(self.kernel)
        ]

    def unfold(self, images: Array, padding: float = 0) -> Array:
        """[channel, *image, batch] to [channel, tap, *position, batch]."""
        xp, channels, batch = namespace(images), images.shape[0], images.shape[-1]
        if self._padded != self.image:
            padded = xp.full((channels, *self._padded, batch), padding, dtype=images.dtype, device=images.device)
            padded[self._interior] = images
            images = padded
        patches = xp.empty(
            (channels, len(self._taps), *self.positions, batch), dtype=images.dtype, device=images.device
        )
        for tap, visited in enumerate(self._taps):
            patches[:, tap] = images[visited]
        return patches

    def fold(self, patches: Array, first: Shape) -> Array:
        """The transpose of `unfold`, for patches at a block of positions that begins at `first`."""
        shape = patches.shape[0], *self._padded, patches.shape[-1]
        padded = namespace(patches).zeros(shape, dtype=patches.dtype, device=patches.device)
        block = (
            slice(None),
            *(slice(start, start + count) for start, count in zip(first, patches.shape[2:-1], strict=True)),
        )
        for tap, visited in enumerate(self._taps):
            padded[visited][block] += patches[:, tap]
        return padded[self._interior]

    def table(self, channels: int) -> Indices:
        """[channel, tap, position]: the flat index of the element under each tap, or -1 on padding."""
        elements = np.arange(channels * math.prod(self.image)).reshape(channels, *self.image, 1)
        return self.unfold(elements, padding=-1).reshape(channels, len(self._taps), -1)

    @cached_property
    def pixels_under(self) -> Indices:
        """[tap, position]: the `table` of a single channel."""
        return self.table(1)[0]

    @cached_property
    def positions_over(self) -> Indices:
        """[tap, pixel]: the position at which this tap lies on this pixel, or -1 if there is none."""
        taps, positions = np.nonzero(self.pixels_under >= 0)
        over = np.full((len(self._taps), math.prod(self.image)), -1)
        over[taps, self.pixels_under[taps, positions]] = positions
        return over
