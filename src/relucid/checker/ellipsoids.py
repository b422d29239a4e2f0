"""A bound on a matrix product's remainder `dx.dy`, from ellipsoids around the rows and columns of its factors.

Let a row's deviation dx be a sum of generators g, each times a number in [-1, 1], and give each a weight w > 0. With
W the sum of the weights and E the sum of `g g' / (w W)`, Cauchy and Schwarz give `|c.dx| <= W sqrt(c' E c)` for any c.
Let V and F be the same for a column. Then `|dx.dy|` is at most W V times the root of the largest eigenvalue of E F,
and the fourth power of that eigenvalue is at most the Frobenius norm of `(E F)^4`.

Generators G whose factors lie in a ball move c.dx by at most the length of G' c, so they count as one, with G G'.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.core.budget import Budget
from relucid.core.rounding import EPSILON

_LEAST_WEIGHT = 1e-100  # so that what underflows is far below the allowance for rounding
_COPIES = 6  # of an array of matrices


class Spread(NamedTuple):
    """A zonotope around a node's elements. Each is within its `rest` of the centre plus a sum of the generators."""

    centre: Floats  # [case, element]
    bundles: Iterable[Floats]  # some generators at a time, as [case, element, generator]
    rest: Floats
    in_ball: Iterable[Floats] = ()  # more of them, whose factors together have a length of at most 1
    other_balls: Iterable[Floats] = ()  # the same for each of these bundles by itself


class Ellipsoid:
    """One for each case and each row of `groups`, which is [stack, group, term] and holds elements of a node.

    `matrix` is [case, stack, group, term, term], and `weight` [case, stack, group]. A weight is a generator's length,
    so the trace of E is at most 1, and `gamma` on its diagonal covers its rounding.
    """

    def __init__(self, groups: Indices, spread: Spread, gamma: float, budget: Budget) -> None:
        _, bundles, rest, in_ball, other_balls = spread
        budget.require(8 * _COPIES * len(rest) * groups.size * groups.shape[2])
        identity = np.eye(groups.shape[2])
        squares = np.zeros((len(rest), *groups.shape, len(identity)))
        for generators in (each[:, groups] for each in in_ball):
            budget.check()
            squares += generators @ generators.mT
        weight = np.sqrt(np.trace(squares, axis1=-2, axis2=-1)) + _LEAST_WEIGHT
        squares /= weight[..., None, None]
        for generators in chain([rest[:, groups, None] * identity], (each[:, groups] for each in bundles)):
            budget.check()
            lengths = np.sqrt(np.einsum("...tg,...tg->...g", generators, generators)) + _LEAST_WEIGHT
            squares += generators / lengths[..., None, :] @ generators.mT
            weight += lengths.sum(axis=-1)
        for generators in (each[:, groups] for each in other_balls):
            budget.check()
            length = _norm(generators) + _LEAST_WEIGHT
            squares += generators / length[..., None, None] @ generators.mT
            weight += length
        self.matrix = (squares + squares.mT) / (2 * weight[..., None, None]) + gamma * identity
        self.weight = weight * (1 + gamma)


def largest_products(rows: Ellipsoid, columns: Ellipsoid, budget: Budget) -> Floats:
    """[case, stack, row, column]: a bound on `|dx.dy|`. It is NaN or infinite where a generator overflows."""
    rounding, norms = 16 * (rows.matrix.shape[-1] ** 2 + 8) * EPSILON, []
    for row in range(rows.weight.shape[2]):
        budget.check()
        own = rows.matrix[:, :, row, None]
        error = rounding * (_norm(own) * _norm(columns.matrix)) ** 4
        norms.append(_norm(np.linalg.matrix_power(own @ columns.matrix, 4)) + error)
    return np.stack(norms, axis=2) ** (1 / 8) * rows.weight[..., None] * columns.weight[:, :, None] * (1 + rounding)


def _norm(matrices: Floats) -> Floats:
    return np.linalg.norm(matrices, axis=(-2, -1))
