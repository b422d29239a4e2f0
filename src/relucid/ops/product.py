"""The product of two tensors, elementwise or as matrices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from relucid.core.arrays import Array, Floats, Shape
from relucid.core.rounding import TINY, Reals, Rounding, gamma, lower_or_unknown
from relucid.core.tensors import is_tensor, namespace
from relucid.ops.affine import Affine, Term
from relucid.ops.coupled import Coupled, centre_and_radius
from relucid.ops.operator import Interval, magnitude
from relucid.ops.views import MatrixProduct, View

if TYPE_CHECKING:
    from relucid.ops.jacobians import LocalJacobian


@dataclass(frozen=True, eq=False)
class Product(Coupled):
    """A stack of matrix products. `left` is [stack, row, term] of one source, and `right` [stack, term, column].

    An elementwise product is a stack of 1 by 1 matrices.
    """

    left: View
    right: View
    execution: Rounding = field(default_factory=Rounding)  # none, over the reals

    @property
    def as_product(self) -> Product:
        return self

    @property
    def scaling_degree(self) -> int:
        return 2

    @property
    def terms(self) -> int:
        """In each output's sum."""
        return self.left.index.shape[2]

    def output_shape(self, *sources: Shape) -> Shape:
        return (*self.left.index.shape[:2], self.right.index.shape[2])

    @property
    def count(self) -> int:
        """Of the products of two scalars."""
        return math.prod(self.output_shape()) * self.terms

    @property
    def longest_sum(self) -> int:
        return max(self.output_shape()[1:]) * max(self.left.most_reads, self.right.most_reads) + 2 * self.terms

    @property
    def column_cost(self) -> int:
        return max(self.left.index.size, self.right.index.size)

    def executed(self, rounding: Callable[[int], Rounding]) -> Product:
        return replace(self, execution=rounding(self.terms))

    @property
    def has_one_result(self) -> bool:
        return self.execution == Rounding()

    def over_the_reals(self) -> Product:
        return replace(self, execution=Rounding())

    def is_never_negative(self, has_no_negative_source: bool) -> bool:
        return has_no_negative_source

    @property
    def pairs_equal_places(self) -> bool:
        """Whether each term reads the same place in both sources. If they are one node, it is a sum of squares."""
        return self.output_shape()[1:] == (1, 1) and np.array_equal(self.left.index.ravel(), self.right.index.ravel())

    def evaluate(self, x: Array, y: Array) -> Array:
        """It also takes single vectors."""
        product = stacked_product(self.left.read(x), self.right.read(y))
        return product.reshape(-1, *x.shape[1:])

    def gradient(self, sources: Sequence[Array], on_output: Array, warmth: float) -> list[Array]:
        x, y = self.left.read(sources[0]), self.right.read(sources[1])
        on_output = on_output.reshape(*self.output_shape(), -1)
        on_left, on_right = stacked_product(on_output, y.swapaxes(1, 2)), stacked_product(x.swapaxes(1, 2), on_output)
        return [self.left.add_up(on_left), self.right.add_up(on_right)]

    def jacobian(self, sources: Sequence[Interval]) -> LocalJacobian:
        from relucid.ops.jacobians import ProductJacobian

        return ProductJacobian(self.over_the_reals(), sources)

    def noise(self, magnitudes: Sequence[Floats], own_rounding: float) -> Floats:
        summed, runtime = self.evaluate(*magnitudes), self.execution
        relative, largest = own_rounding + runtime.relative * (1 + own_rounding), max(map(np.max, magnitudes))
        noise = relative * summed + runtime.absolute + (runtime.underflow + TINY) * (1 + largest)
        return np.where(summed + noise < runtime.largest, noise, np.inf)

    def enclose(self, sources: Sequence[Interval], noise: Floats | None) -> Interval:
        """The narrower of two enclosures. One is exact unless both factors of a term can have either sign."""
        assert noise is not None
        (x, x_radius), (y, y_radius) = map(centre_and_radius, sources)
        centre = self.evaluate(x, y)
        radius = self.evaluate(np.abs(x), y_radius) + self.evaluate(x_radius, np.abs(y) + y_radius)
        (x_low, x_high), (y_low, y_high) = sources
        least = self._least_by_signs(x_low, x_high, y_low, y_high)
        most = -self._least_by_signs(-x_high, -x_low, y_low, y_high)
        # Each of the two sums up to four terms of the size that the noise is relative to.
        room = 4 * noise.reshape(-1, *[1] * (x.ndim - 1))
        least, most = np.fmax(least, centre - radius), np.fmin(most, centre + radius)
        return lower_or_unknown(least - room), -lower_or_unknown(-most - room)

    def _least_by_signs(self, x_low: Floats, x_high: Floats, y_low: Floats, y_high: Floats) -> Floats:
        def part(x: Floats, y: Floats) -> Floats:
            return self.evaluate(np.maximum(x, 0), np.maximum(y, 0))

        return part(x_low, y_low) + part(-x_high, -y_high) - part(x_high, -y_low) - part(-x_low, y_high)

    def linearised(self, sources: Sequence[Interval]) -> Affine:
        """Around centres a and b, x y is `x b + a y - a b`, give or take the product of the radii.

        On each side, that is the mean of the two McCormick planes, and it needs only two matrix products.
        """
        (x, x_radius), (y, y_radius) = map(centre_and_radius, sources)
        return self.planes_around((x, y), self.evaluate(x_radius, y_radius) * (1 + gamma(self.terms)), sources)

    def planes_around(self, centres: tuple[Floats, Floats], remainder: Floats, sources: Sequence[Interval]) -> Affine:
        """The tangent at the centres a and b, give or take a bound on each output's sum of `(x - a) (y - b)`."""
        x, y = centres
        sizes = [np.maximum(magnitude(source), np.abs(own)) for source, own in zip(sources, centres, strict=True)]
        room = remainder + self.noise(sizes, gamma(self.terms))
        on_left, on_right = Reals.of(self.right.read(y)), Reals.of(self.left.read(x))
        terms = (
            Term(MatrixProduct(on_left.value, self.left), on_left),
            Term(MatrixProduct(on_right.value, self.right, weights_first=True), on_right),
        )
        return Affine(terms, Reals.within(-self.evaluate(x, y), np.nan_to_num(room, nan=np.inf, posinf=np.inf)))


def stacked_product(x: Array, y: Array) -> Array:
    """[stack, row, term, *batch] times [stack, term, column, *batch], with at most one batch axis."""
    if x.shape[2] == 1:
        return x * y
    if x.ndim == 3:
        return x @ y
    if is_tensor(x):
        return namespace(x).einsum("srtb,stcb->srcb", x, y)
    x, y = (np.ascontiguousarray(np.moveaxis(each, 3, 0)) for each in (x, y))
    return np.moveaxis(x @ y, 0, 3)
