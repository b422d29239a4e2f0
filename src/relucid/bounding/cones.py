"""The *cone* of a last layer: the variables of a folded network on which it depends.

In a convolutional network, a few neighbouring units depend on a small part of each earlier layer. An ascent on their
cone gives the same bounds as one on the whole network, in a fraction of the time.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from relucid.bounding.blocks import numbered
from relucid.bounding.folding import FoldedNetwork, InputLayer, Layer
from relucid.core.arrays import Indices, Mask


class Cone(NamedTuple):
    """What `Dual` reads of a `FoldedNetwork`. It keeps all the inputs."""

    layers: list[Layer]
    starts: list[int]
    inputs: InputLayer
    underflow: float


def cone_share(folded: FoldedNetwork, layer: Layer, count: int) -> float:
    """The share of the hidden variables on which so many neighbouring sums of a layer depend."""
    sums = np.arange(len(layer.bias))[len(layer.bias) // 2 :][:count]
    cone, _ = cone_of(folded, layer, sums)
    return (cone.starts[-1] - cone.starts[1]) / (folded.starts[-1] - folded.starts[1])


def cone_of(folded: FoldedNetwork, last: Layer, sums: Indices | None = None) -> tuple[Cone, Layer]:
    """The cone of some sums of a last layer, or of all; and a layer of those, in terms of the cone's variables."""
    is_needed = [np.zeros(width, bool) for width in np.diff(folded.starts)]
    is_needed[0][:] = True
    cut = [_with_sums(last, np.arange(len(last.bias)) if sums is None else sums, is_needed)]
    for layer, own in zip(folded.layers[::-1], is_needed[:0:-1], strict=True):
        if layer.units is None:
            cut.append(_with_sums(layer, np.flatnonzero(own), is_needed))
        elif part := layer.units.part(np.flatnonzero(own[: len(layer.units.positions)])):
            cut.append(_with_sums(layer, np.flatnonzero(own), is_needed))
            cut[-1].units = part if len(part.positions) else None
        else:
            own[:] = True
            cut.append(_with_sums(layer, np.arange(len(layer.bias)), is_needed))
    kept = [np.flatnonzero(own) for own in is_needed]
    places = [numbered(own, len(mask)) for own, mask in zip(kept, is_needed, strict=True)]
    for layer in cut:
        layer.blocks = [(source, block.on_columns(places[source], len(kept[source]))) for source, block in layer.blocks]
    starts = np.cumsum([0, *map(len, kept)]).tolist()
    return Cone(cut[:0:-1], starts, folded.inputs, folded.underflow), cut[0]


def _with_sums(layer: Layer, sums: Indices, is_needed: list[Mask]) -> Layer:
    """A layer of only these sums. The variables that they read are marked in `is_needed`, which is by layer."""
    places, blocks = numbered(sums, len(layer.bias)), []
    for source, block in layer.blocks:
        rows = block.on_rows(places, len(sums))
        if len(columns := rows.read_columns):
            is_needed[source][columns] = True
            blocks.append((source, rows))
    return Layer(blocks, layer.bias[sums], layer.error[sums], layer.units)
