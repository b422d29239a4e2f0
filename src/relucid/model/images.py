"""How a network's flat input is laid out as a picture."""

import math

import numpy as np

from relucid.basics.arrays import Indices, Shape

_MOST_CHANNELS = 4


def pixel_layout(shape: Shape) -> Indices | None:
    """[row, column, channel]: the position of each value in the flat input, or None if it is no image.

    A flat input counts as an image if it is one or three squares.
    """
    sizes = [size for size in shape if size != 1]
    positions = np.arange(math.prod(shape)).reshape(sizes)
    if len(sizes) == 1:
        for channels in (1, 3):
            side = math.isqrt(sizes[0] // channels)
            if channels * side * side == sizes[0] and side > 1:
                return positions.reshape(channels, side, side).transpose(1, 2, 0)
    if len(sizes) == 2:
        return positions[..., None]
    if len(sizes) == 3:
        return (
            positions
            if sizes[2] == 3 != sizes[0] or sizes[2] <= _MOST_CHANNELS < min(sizes[:2])
            else positions.transpose(1, 2, 0)
        )
    return None
