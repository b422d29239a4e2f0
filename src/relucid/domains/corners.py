"""The corners of a polytope with few dimensions, which answer many LPs at once.

They only suggest multipliers. Whoever uses those checks them, so a degenerate polytope costs only tightness.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from relucid.core.arrays import Floats, Indices, Mask

MOST_DIMENSIONS = 6
_MOST_CORNERS = 1500


@dataclass(frozen=True, eq=False)
class Corners:
    """The corners of `normals @ v <= limits`. Each lies on exactly as many faces as there are dimensions."""

    normals: Floats
    limits: Floats
    points: Floats  # [corner, dimension]
    faces: Mask  # [corner, face]

    @staticmethod
    def of_box(low: Floats, high: Floats) -> Corners:
        is_high, axes = np.array(list(itertools.product((False, True), repeat=len(low)))), np.eye(len(low))
        points, faces = np.where(is_high, high, low), np.hstack([~is_high, is_high])
        return Corners(np.vstack([-axes, axes]), np.append(-low, high), points, faces)

    def cut(self, normal: Floats, limit: float) -> Corners | None:
        """Each edge that crosses the new face gives a corner. None if no corner is left, or too many."""
        heights = self.points @ normal - limit
        kept, lost = np.flatnonzero(heights <= 0), np.flatnonzero(heights > 0)
        if not len(lost):
            return self
        shared = self.faces[kept].astype(np.float32) @ self.faces[lost].T.astype(np.float32)
        on_kept, on_lost = np.nonzero(shared == len(normal) - 1)  # two corners with an edge between them
        inner, outer = kept[on_kept], lost[on_lost]
        if not 0 < len(kept) + len(inner) <= _MOST_CORNERS:
            return None
        shares = (heights[inner] / (heights[inner] - heights[outer]))[:, None]
        points = np.vstack([self.points[kept], self.points[inner] + shares * (self.points[outer] - self.points[inner])])
        faces = np.vstack([self.faces[kept], self.faces[inner] & self.faces[outer]])
        faces = np.column_stack([faces, np.arange(len(faces)) >= len(kept)])
        used = faces.any(axis=0)
        return Corners(
            np.vstack([self.normals, normal])[used], np.append(self.limits, limit)[used], points, faces[:, used]
        )

    @cached_property
    def _bases(self) -> tuple[Indices, Floats]:
        """For each corner, the numbers of its faces and the inverse of their normals."""
        numbers = np.nonzero(self.faces)[1].reshape(self.points.shape)
        bases = self.normals[numbers]
        is_regular = np.abs(np.linalg.det(bases)) > 1e-200
        return numbers, np.linalg.inv(np.where(is_regular[:, None, None], bases, np.eye(bases.shape[1])))

    def multipliers(self, slopes: Floats) -> Floats:
        """For each row of `slopes`, weights of at least 0 on the faces, whose normals then about cancel it."""
        best, (numbers, inverses) = (slopes @ self.points.T).argmin(axis=1), self._bases
        weights = np.zeros((len(slopes), len(self.limits)))
        own = np.fmax(-(slopes[:, None] @ inverses[best])[:, 0], 0)
        np.put_along_axis(weights, numbers[best], own, axis=1)
        return weights
