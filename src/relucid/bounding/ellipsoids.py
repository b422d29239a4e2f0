"""Thinner planes around a matrix product, from ellipsoids around its factors' rows and columns.

Around centres a and b, a sum of products is its tangent plus the *remainder* `(x - a).(y - b)`. Intervals bound that
as if every term could be largest at once. But the elements of a row all move with the same inputs, so the row lies in
an ellipsoid that is far smaller than its box. In attention, the remainder is then four or five times smaller.

An ellipsoid is given by its *form*, a matrix E such that `(c.d)^2 <= c E c` for every c and every deviation d in it.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.bounding.columns import DenseColumns
from relucid.bounding.deviations import DeviationPlanes, Deviations
from relucid.bounding.device import Batch, Device
from relucid.bounding.means import Means
from relucid.core.arrays import Floats, Indices
from relucid.core.rounding import TINY, gamma, round_up
from relucid.graph.graph import INPUT, Node
from relucid.ops import Affine
from relucid.ops.product import Product

_CELLS = 2**20  # of a batch at the widest node, or of the matrices that are multiplied at once
_LEAST_WEIGHT = 1e-100  # of a generator, so that dividing by its root cannot overflow


class FormSum:
    """The forms of some groups of elements, whose deviations are sums of *generators*, each times a number in [-1, 1].

    By Cauchy and Schwarz, `(sum |c.g|)^2 <= sum(w) sum((c.g)^2 / w)` for any positive w. The length of g is a good w.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._count = device, 0
        self._squares: Batch = 0.0
        self._weights: Batch = 0.0

    def add(self, generators: Batch) -> None:
        """`generators` is [group, element, generator]."""
        self.add_balls(generators[..., None])

    def add_balls(self, balls: Batch) -> None:
        """`balls` is [group, element, ball, generator]. The squares of one ball's numbers add up to at most 1."""
        xp, (groups, elements, count, axes) = self._device.xp, balls.shape
        weights = xp.sqrt(xp.sum(balls * balls, axis=(1, 3), keepdims=True)) + _LEAST_WEIGHT
        scaled = xp.reshape(balls / xp.sqrt(weights), (groups, elements, count * axes))
        self._squares = self._squares + scaled @ scaled.mT
        self._weights = self._weights + xp.sum(weights[..., 0], axis=2, keepdims=True)
        self._count += count * axes

    def forms(self) -> Floats:
        """[group, element, element]. A share of the trace on the diagonal covers all the rounding."""
        squares, weights = self._device.get(self._squares), self._device.get(self._weights)
        rounding = 4 * gamma(self._count) * np.trace(squares, axis1=1, axis2=2) + TINY
        squares = (squares + squares.swapaxes(1, 2)) / 2 + np.multiply.outer(rounding, np.eye(squares.shape[1]))
        return squares * weights * (1 + gamma(self._count)) + TINY * np.eye(squares.shape[1])


class Ellipsoids(Deviations):
    """A zonotope's bounds, in which the inputs and the gaps between each node's planes are the generators."""

    def __init__(self, bounds: Bounds, means: Means) -> None:
        super().__init__(bounds, DenseColumns(means.device), parallel=True)
        self._means = means
        self._gaps: dict[int, Floats] = {}  # of the nodes that lie between planes

    def _between(self, node: Node, op: Affine, noise: Floats) -> DeviationPlanes:
        if op is not node.op:
            self._gaps[node.id] = noise
        return super()._between(node, op, noise)

    def offer_planes(self, node: Node, op: Product) -> Iterator[None]:
        """Give the bounds thinner planes for their next node, and narrow its factors on the way."""
        (left, right), (stacks, _, terms) = node.sources, op.left.index.shape
        yield from self.reaching(max(left, right), self._means.budget)
        rows = yield from self._forms(left, op.left.index.reshape(-1, terms))
        columns = yield from self._forms(right, op.right.index.swapaxes(1, 2).reshape(-1, terms))
        remainders = []
        for own_rows, own_columns in zip(np.split(rows, stacks), np.split(columns, stacks), strict=True):
            size = max(_CELLS // own_columns.size, 1)
            for start in range(0, len(own_rows), size):
                remainders.append(largest_products(own_rows[start : start + size], own_columns).ravel())
                yield
        by_intervals = op.evaluate(self._radius(left), self._radius(right)) * (1 + gamma(terms))
        remainder = np.fmin(np.concatenate(remainders), by_intervals)
        centres = self._centres[left], self._centres[right]
        self._bounds.planes[node.id] = op.planes_around(centres, remainder, self._bounds.of_sources(node))

    def _forms(self, node: int, groups: Indices) -> Generator[None, None, Floats]:
        """The form of each row of `groups`, which holds elements of the node."""
        size, forms = max(_CELLS // (self._bounds.graph.column_cost * groups.shape[1]), 1), []
        for start in range(0, len(groups), size):
            self._means.budget.check()
            forms.append(self._forms_at_once(node, groups[start : start + size]))
            yield
        return np.concatenate(forms)

    def _forms_at_once(self, node: int, groups: Indices) -> Floats:
        device, xp, ball, elements = self.form.device, self.form.device.xp, self._bounds.ball, groups.ravel()
        total, losses, explained = FormSum(device), 0.0, 0.0
        start = self.form.of_elements(elements, np.ones((len(elements), 1)), self._bounds.graph.sizes[node])
        for number, columns, loss in self._walk(node, start):
            losses = losses + loss
            if number == INPUT:
                explained = explained + loss
                radii = np.full(len(columns), round_up(ball.radius)) if ball else self._radius(INPUT)
            elif number in self._gaps:
                radii = self._gaps[number]
                explained = explained + device.put(radii, "float64") @ abs(columns)
            else:
                continue
            rows = np.flatnonzero(radii)
            generators = columns[device.put(rows, "int64")].T * device.put(radii[rows], "float64")
            generators = xp.reshape(generators, (*groups.shape, len(rows)))
            if number == INPUT and ball is not None:
                total.add_balls(generators[:, :, None])
            else:
                total.add(generators)
        reach = self._with_rounding(device.get(losses))
        self._bounds.narrow(node, elements, self._ends_within(node, elements, reach[:, None]))
        # Rounding differs from one element to the next, so each gets a generator of its own for all that is left.
        rest = reach - device.get(explained) * (1 - self._bounds.graph.gamma)
        total.add(device.put(rest.reshape(*groups.shape, 1) * np.eye(groups.shape[1]), "float64"))
        return total.forms()


@np.errstate(all="ignore")
def largest_products(first: Floats, second: Floats) -> Floats:
    """[first, second]: a bound on `x.y` for x and y in the ellipsoids of these forms, or else NaN or infinity.

    That is the root of the largest eigenvalue of the forms' product, which is below any norm of its powers.
    """
    scales = [np.abs(each).max(axis=(1, 2)) for each in (first, second)]
    first, second = first / scales[0][:, None, None], second / scales[1][:, None, None]
    product = first[:, None] @ second
    square = product @ product
    sizes = np.multiply.outer(*(np.linalg.norm(each, axis=(1, 2)) for each in (first, second)))
    error = 16 * gamma(first.shape[1] ** 2)
    fourth_power = np.linalg.norm(square @ square, axis=(2, 3)) + error * sizes**4
    return fourth_power ** (1 / 8) * np.multiply.outer(*map(np.sqrt, scales)) * (1 + error) + TINY
