"""Stars and zonotopes as public types: sets of points to start from, or to compute with."""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from relucid.core.arrays import Floats
from relucid.core.errors import InputError
from relucid.core.rounding import Reals, gamma
from relucid.domains.forms import Forms
from relucid.domains.predicate import Predicate
from relucid.ops import Affine
from relucid.ops.affine import Term
from relucid.ops.maps import Dense
from relucid.spec.ball import Ball

_DIRECTIONS = 180  # of the outline of a set that has no corners
_MOST_CORNERS = 4096


def _array(values: ArrayLike, what: str, *shape: int | None) -> Floats:
    array = np.array(values, dtype=float)
    array = array.ravel() if len(shape) == 1 else array
    if array.ndim != len(shape) or any(size not in (None, own) for size, own in zip(shape, array.shape, strict=True)):
        raise InputError(
            f"{what}: expected the shape {['any' if n is None else n for n in shape]}, not {list(array.shape)}"
        )
    if not np.isfinite(array).all():
        raise InputError(f"{what}: a value is NaN or infinite")
    return array


def directions(count: int) -> Floats:
    angles = np.arange(count) * 2 * np.pi / count
    return np.column_stack([np.cos(angles), np.sin(angles)]).round(15)


def outline(normals: Floats, least: Floats) -> Floats:
    """The corners, anticlockwise, of the polygon in which `normals @ point >= least`."""
    reach = 4 * np.abs(least).max() + 1e-300
    corners = reach * np.array([[-1.0, -1], [1, -1], [1, 1], [-1, 1]])
    for normal, bound in zip(normals, least, strict=True):
        heights = corners @ normal - bound + 1e-12 * reach
        following, next_heights = np.roll(corners, -1, axis=0), np.roll(heights, -1)
        crosses = (heights >= 0) != (next_heights >= 0)
        shares = heights / np.where(crosses, heights - next_heights, 1)
        both = np.stack([corners, corners + shares[:, None] * (following - corners)], axis=1)
        corners = both[np.column_stack([heights >= 0, crosses])]
    return corners


class Star:
    """The points `centre + basis @ a`, for every `a` between `lower` and `upper` with `rows @ a <= limits`.

    Results cover their own rounding, so bounds are a few units in the last place too wide.
    """

    def __init__(
        self,
        centre: ArrayLike,
        basis: ArrayLike,
        lower: ArrayLike = -1.0,
        upper: ArrayLike = 1.0,
        rows: ArrayLike | None = None,
        limits: ArrayLike = (),
    ) -> None:
        offset = _array(centre, "centre", None)
        matrix = _array(basis, "basis", len(offset), None)
        count = matrix.shape[1]
        ends = (_array(np.full(count, end) if np.ndim(end) == 0 else end, "bounds", count) for end in (lower, upper))
        constraints = np.zeros((0, count)) if rows is None else _array(rows, "rows", None, count)
        self.forms = Forms(matrix, offset, np.zeros(len(offset)))
        self.predicate = Predicate(next(ends), next(ends), constraints, _array(limits, "limits", len(constraints)))
        if (self.predicate.low > self.predicate.high).any():
            raise InputError("a lower bound is above its upper bound")

    @classmethod
    def of_forms(cls, forms: Forms, predicate: Predicate) -> Self:
        shape = cls.__new__(cls)
        shape.forms, shape.predicate = forms, predicate
        return shape

    @classmethod
    def box(cls, lower: ArrayLike, upper: ArrayLike) -> Self:
        low, high = (end.ravel() for end in np.broadcast_arrays(np.asarray(lower), np.asarray(upper)))
        star = Star(np.zeros(len(low)), Forms.of_variables(len(low)).matrix, low, high)
        return cls.of_forms(star.forms, star.predicate)

    @staticmethod
    def ball(centre: ArrayLike, radius: float) -> Star:
        """A Euclidean ball."""
        middle, (size,) = _array(centre, "centre", None), _array(radius, "radius", 1)
        ends = np.full(len(middle), size)
        star = Star(middle, Forms.of_variables(len(middle)).matrix, -ends, ends)
        return Star.of_forms(star.forms, replace(star.predicate, ball=Ball(np.zeros(len(middle)), Fraction(size), 2)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.forms)} dimensions, {len(self.predicate)} variables)"

    def affine(self, weights: ArrayLike, bias: ArrayLike | None = None) -> Self:
        """The image under `weights @ x + bias`."""
        matrix = _array(weights, "weights", None, len(self.forms))
        offset = np.zeros(len(matrix)) if bias is None else _array(bias, "bias", len(matrix))
        op = Affine((Term(Dense(matrix), Reals.of(matrix)),), Reals.of(offset))
        return self.of_forms(Forms.through(op, [self.forms], self.predicate, gamma(len(self.forms))), self.predicate)

    def bounds(self) -> tuple[Floats, Floats]:
        """Each coordinate's least and greatest value; inf and -inf if the set is empty."""
        return self.forms.range(self.predicate, by_lp=True)

    def _below(self, normal: ArrayLike, limit: float) -> tuple[Floats, Floats]:
        return self.affine([np.ravel(normal)]).forms.at_most(_array(limit, "limit", 1), len(self.predicate))

    def meet(self, normal: ArrayLike, limit: float) -> Star | None:
        """The part where `normal @ x <= limit`, or None if there is none."""
        predicate = self.predicate.with_rows(*self._below(normal, limit))
        return None if predicate.is_empty else Star.of_forms(self.forms, predicate)

    def contains(self, point: ArrayLike, tolerance: float = 1e-9) -> bool:
        """False only if no point of the set is within `tolerance` of this one in every coordinate."""
        target, predicate = _array(point, "point", len(self.forms)), self.predicate
        for forms, limit in ((self.forms, target), (-self.forms, -target)):
            predicate = predicate.with_rows(*forms.at_most(limit + tolerance, len(predicate)))
        return not predicate.is_empty

    def project(self, first: int = 0, second: int = 1) -> Floats:
        """[corner, 2]: the set's shadow on two coordinates, as a polygon whose corners run anticlockwise."""
        if not (0 <= first < len(self.forms) and 0 <= second < len(self.forms)):
            raise InputError(f"the set has {len(self.forms)} coordinates, counted from 0")
        forms = self.forms.take(np.array([first, second]))
        if self.predicate.ball:
            normals = directions(_DIRECTIONS)
            return outline(normals, Star.of_forms(forms, self.predicate).affine(normals).bounds()[0])
        slopes = forms.slopes(len(self.predicate))

        def farthest(direction: Floats) -> Floats:
            return slopes @ self.predicate.minimisers(-direction[None] @ slopes)[:, 0] + forms.offset

        # Push each edge outwards until none moves.
        corners, position = [farthest(direction) for direction in directions(3)], 0
        if np.isnan(corners).any():
            return np.zeros((0, 2))
        close = 1e-9 * (np.ptp(corners, axis=0).max() + 1e-300)
        while position < len(corners) < _MOST_CORNERS:
            start, end = corners[position], corners[(position + 1) % len(corners)]
            normal = np.array([end[1] - start[1], start[0] - end[0]])
            if normal @ ((beyond := farthest(normal)) - start) > close * np.linalg.norm(normal) > 0:
                corners.insert(position + 1, beyond)
            else:
                position += 1
        polygon = np.array(corners)
        is_new = np.abs(polygon - np.roll(polygon, 1, axis=0)).max(axis=1) > close
        return polygon[is_new] if is_new.any() else polygon[:1]


class Zonotope(Star):
    """The points `centre + generators @ e`, for every `e` in [-1, 1]^m."""

    def __init__(self, centre: ArrayLike, generators: ArrayLike) -> None:
        super().__init__(centre, generators)

    @property
    def centre(self) -> Floats:
        return (
            self.forms.slopes(len(self.predicate)) @ (self.predicate.low / 2 + self.predicate.high / 2)
            + self.forms.offset
        )

    @property
    def generators(self) -> Floats:
        return self.forms.slopes(len(self.predicate)) * (self.predicate.high / 2 - self.predicate.low / 2)

    def meet(self, normal: ArrayLike, limit: float) -> Zonotope | None:
        """A zonotope around the part where `normal @ x <= limit`, or None if there is none."""
        rows, limits = self._below(normal, limit)
        predicate = self.predicate.shrunk_to(rows, limits) if self.predicate.quick_least(rows) <= limits else None
        return None if predicate is None else Zonotope.of_forms(self.forms, predicate)

    def join(self, other: Zonotope) -> Zonotope:
        """A zonotope around both. Generators at the same position are taken to belong together."""
        if len(self.forms) != len(other.forms):
            raise InputError("the two zonotopes have different dimensions")
        width = max(len(self.predicate), len(other.predicate))
        ours, theirs = (
            each.with_variables(*np.zeros((2, width - len(each)))) for each in (self.predicate, other.predicate)
        )
        shared, low, high = self.forms.join(ours, other.forms, theirs)
        hull = Predicate.box(np.minimum(ours.low, theirs.low), np.maximum(ours.high, theirs.high))
        return Zonotope.of_forms(*shared.with_slack(low, high, hull))
