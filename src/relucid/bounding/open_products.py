"""A product of two tensors in a batch of subproblems: McCormick's planes are tuned, and its factors can be split.

Let the factors have centres a and b and radii r and s, and let dx = x - a and dy = y - b. For a coefficient c and any
t in [-1, 1], `c dx dy >= t (|c| s dx + c r dy) - |c| r s`. Each element of a factor has a *tilt* in [-1/2, 1/2], and t
is the left one's plus the right one's times the sign of c. So every pass is a few matrix products.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.bounding.device import Batch, Device
from relucid.bounding.open_units import FLOOR, OpenRuns, Relaxed, RunningMean
from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.rounding import TINY
from relucid.graph.graph import INPUT
from relucid.ops.coupled import centre_and_radius
from relucid.ops.product import Product, stacked_product

_MOST_TILT = 0.5
_NEGLIGIBLE = 1e-9  # a relative width that is mere rounding
_COSTLY_SHARE = 1 / 3  # of what all relaxations cost a bound; opening products makes each step several times dearer
_MOST_THICKENING = 1.3  # McCormick's planes against those that a product has; tuning wins back about so much


def costly_products(bounds: Bounds) -> frozenset[int]:
    """The products that are worth opening: none, unless they cost the lowest margin a good share of its slack."""
    graph, (low, high) = bounds.graph, bounds.of(INPUT)
    candidates = []
    for node in graph.nodes:
        if op := node.op.as_product:
            mccormick = op.linearised(bounds.of_sources(node)).bias.radius
            if mccormick.sum() <= _MOST_THICKENING * bounds.noise[node.id].sum() < math.inf:
                candidates.append(node.id)
    if not candidates:
        return frozenset()
    lowest = np.eye(graph.sizes[graph.last], 1, -int(bounds.low[graph.last].argmin()))
    constant, of_products = 0.0, 0.0
    for number, slopes, own in bounds.substituting(graph.last, lowest):  # the last slopes are on the inputs
        constant += float(np.sum(own))
        if number in candidates:
            of_products += float(bounds.noise[number] @ np.abs(slopes[:, 0]))
    point = np.where(slopes > 0, low[:, None], high[:, None])
    slack = lowest.T @ graph.evaluate(point)[graph.last] - slopes.T @ point - constant
    return frozenset(candidates if of_products > _COSTLY_SHARE * slack.item() else ())


@dataclass(frozen=True, eq=False)
class OpenProducts(OpenRuns):
    """The arguments are the left factor's elements and then the right one's, and `op` only cuts those into cells.

    The parameters are a multiplier that holds each argument within its cells, and then each one's tilt.
    """

    product: Product
    noise: Floats  # of each output: a runtime's rounding, and that of a pass

    @property
    def choice_count(self) -> int:
        return len(self.low)

    @cached_property
    def root(self) -> tuple[Array, Array]:
        return self._root_state, np.zeros(2 * len(self.low))

    def relaxed(self, states: Array, device: Device, dtypes: tuple[str, ...]) -> list[Relaxed]:
        first, last = states.T.reshape(2, len(self.low), -1).astype(np.intp)
        low, high = self.op.between(self.low[:, None], self.high[:, None], first, last)
        (centre, radius), size = centre_and_radius((low, high)), np.maximum(-low, high)
        can_split = (first < last) & (radius > _NEGLIGIBLE * size)
        tables = centre, radius + self.gamma * size + TINY, can_split, self.noise[:, None]
        return [
            _RelaxedProducts(device, self.product, *(device.put(each, dtype) for each in tables)) for dtype in dtypes
        ]

    def cuts(self, units: Indices, first: Indices, last: Indices, hints: Array) -> Indices:
        """The remainder grows in proportion to the radius, so the middle is best."""
        return (first + last) // 2

    def phases(self, state: Array) -> Mask | None:
        return None


class _RelaxedProducts(Relaxed):
    """`centres`, `radii` and `can_split` are [argument, subproblem]. As a factor, each has four axes."""

    def __init__(
        self, device: Device, op: Product, centres: Batch, radii: Batch, can_split: Batch, noise: Batch
    ) -> None:
        self._xp, self._op, self._noise = device.xp, op, noise
        self._centres, self._radii, self._can_split = centres, radii, can_split
        self._at_centres = stacked_product(*self._as_factors(centres))
        self._arguments = RunningMean(device, radii)

    def _as_factors(self, arguments: Batch) -> tuple[Batch, Batch]:
        left, right = self._op.left.index, self._op.right.index
        return arguments[: left.size].reshape(*left.shape, -1), arguments[left.size :].reshape(*right.shape, -1)

    def _pulled_through(self, coefficients: Batch, arguments: Batch) -> Batch:
        """The gradient of the coefficients times the product, at these arguments."""
        x, y = self._as_factors(arguments)
        parts = stacked_product(coefficients, y.swapaxes(1, 2)), stacked_product(x.swapaxes(1, 2), coefficients)
        return self._xp.concat([part.reshape(-1, part.shape[-1]) for part in parts])

    def _pushed_through(self, first: Batch, second: Batch) -> Batch:
        """Each one's left factor times the other's right factor."""
        (x, y), (other_x, other_y) = self._as_factors(first), self._as_factors(second)
        return stacked_product(x, other_y) + stacked_product(other_x, y)

    def pull(self, coefficients: Batch, parameters: Batch) -> tuple[Batch, Batch]:
        xp, (multipliers, self._tilts) = self._xp, parameters.reshape(2, len(self._radii), -1)
        self._given = (coefficients + 0.0).reshape(self._at_centres.shape)
        self._weights = self._pulled_through(xp.abs(self._given), self._radii)  # of each radius, in the remainder
        pulled = multipliers + 0.0  # in the parameters' memory order, which compiled loops need and a product lacks
        pulled += self._pulled_through(self._given, self._centres + self._tilts * self._radii)
        pulled += self._tilts * self._weights
        on_outputs = coefficients * self._at_centres.reshape(coefficients.shape) - xp.abs(coefficients) * self._noise
        # The weights of both factors count the whole remainder, so each gets a half.
        on_arguments = -pulled * self._centres - (self._weights / 2 + xp.abs(multipliers)) * self._radii
        return pulled, xp.concat([on_outputs, on_arguments])

    def push(self, arguments: Batch) -> Batch:
        self._arguments.add(arguments)
        deviations = arguments - self._centres
        outputs = self._at_centres + self._pushed_through(deviations, self._centres + self._tilts * self._radii)
        remainder = self._pushed_through(self._tilts * deviations - self._radii / 2, self._radii)
        return (outputs + self._xp.sign(self._given) * remainder).reshape(-1, arguments.shape[1])

    def climb(self, parameters: Batch, rate: float) -> None:
        xp, (multipliers, tilts) = self._xp, parameters.reshape(2, len(self._radii), -1)
        deviations = self._arguments.mean - self._centres
        rise = self._weights * deviations + self._radii * self._pulled_through(self._given, deviations)
        step = xp.clip(rise * self._arguments.gain / (self._weights + FLOOR), -1.0, 1.0)
        tilts[:] = xp.clip(tilts + rate * _MOST_TILT * step, -_MOST_TILT, _MOST_TILT)
        self._arguments.climb_multipliers(multipliers, self._centres, self._weights, rate)

    def advice(self) -> tuple[Batch, Batch]:
        """Halving an argument wins half of its part in the remainder."""
        costs = self._xp.where(self._can_split > 0, self._weights * self._radii / 2, -1.0)
        return costs, self._centres
