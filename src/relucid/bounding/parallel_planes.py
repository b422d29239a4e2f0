"""Each node between two parallel planes, as in a zonotope: an affine operator whose bias is known only within an error.

One column of coefficients then gives both ends of an element's range, and it can go forwards as well as backwards.
"""

from __future__ import annotations

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.core.arrays import Floats, Mask
from relucid.core.rounding import Reals, gamma
from relucid.graph.graph import Node
from relucid.ops import Activation, Affine, Coupled, Maximum
from relucid.ops.affine import Term
from relucid.ops.coupled import centre_and_radius
from relucid.ops.maps import Sparse


class ParallelPlanes:
    """A rule for each kind of operator. The planes hold within `bounds`, which must have reached the node."""

    def __init__(self, bounds: Bounds) -> None:
        self._bounds = bounds

    def affine(self, node: Node, op: Affine) -> Affine:
        return op

    def coupled(self, node: Node, op: Coupled) -> Affine:
        planes = self._bounds.as_affine(node.id)
        assert planes
        return planes

    def activation(self, node: Node, op: Activation) -> Affine:
        (low, high), phases = self._bounds.of(node.sources[0]), self._bounds.phases[node.id]
        slopes, middle, half_gap = np.zeros((3, node.size))
        bent: slice | np.ndarray = slice(None)
        if pieces := op.as_pieces:
            slopes, middle = pieces.piece(phases.argmax(axis=1), low)
            bent = np.flatnonzero(phases.sum(axis=1) > 1)
        if len(low[bent]):
            slopes[bent] = op.parallel_slope(low[bent], high[bent])
            middle[bent], half_gap[bent] = centre_and_radius(op.offset_range(slopes[bent], low[bent], high[bent]))
        return Affine((Term.diagonal(Reals.of(slopes)),), Reals.within(middle, half_gap))

    def maximum(self, node: Node, op: Maximum) -> Affine:
        return planes_of_maximum(op, *self._bounds.of(node.sources[0]), self._bounds.phases[node.id])


def planes_of_maximum(op: Maximum, low: Floats, high: Floats, phases: Mask) -> Affine:
    """A maximum is its likeliest winner, plus at most what any rival can exceed that by."""
    size = len(op.groups)
    favourites, ones = op.favourites(low, high, phases), Reals.of(np.ones(size))
    rivals = np.where(phases & (op.groups != favourites[:, None]), high[op.groups], -np.inf).max(axis=1)
    excess = np.where(rivals <= low[favourites], 0, (rivals - low[favourites]) * (1 + gamma(0)))
    picking = Sparse(ones.value, np.arange(size), favourites, size, op.source_size)
    return Affine((Term(picking, ones),), Reals.within(*centre_and_radius((np.zeros(size), excess))))
