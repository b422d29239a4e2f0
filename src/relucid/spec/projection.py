"""The projection onto a ball, for NumPy arrays and for PyTorch tensors."""

from __future__ import annotations

import math

import numpy as np

from relucid.core.arrays import Array
from relucid.core.tensors import DeviceConstant, namespace
from relucid.spec.ball import Ball


class BallProjection:
    """Onto a ball that is smaller by what rounding to `dtype` can add. Points of the box stay in the box."""

    def __init__(self, ball: Ball, dtype: str) -> None:
        self._order, self._centre = ball.order, DeviceConstant(ball.centre[:, None])
        self._resolution = float(np.finfo(dtype).eps)
        self._radius = float(ball.radius) * (1 - self._resolution * (4 + math.log2(len(ball.centre))))

    def __call__(self, points: Array) -> Array:
        """The nearest point to each of a batch, [input, point]."""
        xp = namespace(points)
        centre = xp.astype(self._centre.like(points), points.dtype, copy=False)
        offsets = points - centre
        radius = (self._radius - self._resolution * self._norm(points * (offsets != 0))).clip(0)
        if self._order == 2:
            return centre + offsets * (radius / self._norm(offsets).clip(1e-30)).clip(None, 1)
        # Every offset shrinks by the same amount: the most that the k largest need, for any k.
        ranked = xp.astype(-xp.sort(-abs(offsets), axis=0), xp.float64)
        cuts = (ranked.cumsum(0) - radius) / xp.arange(1, len(points) + 1, device=points.device)[:, None]
        shrunk = (abs(offsets) - xp.max(cuts, axis=0).clip(0)).clip(0)
        return centre + xp.astype(xp.sign(offsets) * shrunk, points.dtype)

    def _norm(self, vectors: Array) -> Array:
        return namespace(vectors).linalg.vector_norm(vectors, ord=self._order, axis=0)
