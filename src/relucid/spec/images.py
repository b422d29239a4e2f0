"""How a network's flat input is laid out as a picture."""

import math
from typing import Literal, TypeAlias

import numpy as np

from relucid.core.arrays import Indices, Shape
from relucid.core.errors import InputError

Channels: TypeAlias = Literal["first", "last"]

_MOST_CHANNELS = 4
SET_CHANNELS = "set --channels (channels in Python) to first or last, as the network has them"


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def channels_of(sizes: Shape) -> Channels | None:
    """Which of an image's three axes has the channels, or None if its shape does not tell."""
    first, middle, last = sizes
    if first == last <= _MOST_CHANNELS:
        return None
    return "last" if last == 3 or last <= _MOST_CHANNELS < min(first, middle) else "first"


def pixel_layout(shape: Shape, channels: Channels | None = None) -> Indices | None:
    """[row, column, channel]: the position of each value in the flat input.

    A flat input counts as an image if it is one or three squares. The result is None for what is no image, and for a
    colour image whose order neither `shape` nor `channels` tells.
    """
    sizes, count = squeezed(shape), math.prod(shape)
    grey_side, colour_side = math.isqrt(count), math.isqrt(count // 3)
    if len(sizes) == 1 and grey_side**2 == count:
        sizes = grey_side, grey_side
    elif len(sizes) == 1 and 3 * colour_side**2 == count > 3 and channels:
        sizes = (3, colour_side, colour_side) if channels == "first" else (colour_side, colour_side, 3)
    positions = np.arange(count).reshape(sizes)
    if len(sizes) == 2:
        return positions[..., None]
    if len(sizes) == 3 and (order := channels or channels_of(sizes)):
        return positions if order == "last" else positions.transpose(1, 2, 0)
    return None


def needed_layout(shape: Shape, channels: Channels | None, purpose: str) -> Indices:
    """`pixel_layout`, or an error that names the `purpose` for which it is needed."""
    layout = pixel_layout(shape, channels)
    if layout is not None:
        return layout
    if pixel_layout(shape, "first") is not None:
        raise InputError(f"the network's input {list(shape)} does not tell the order of its colours; {SET_CHANNELS}")
    raise InputError(f"{purpose} needs a network that takes an image, and its input is {list(shape)}")
