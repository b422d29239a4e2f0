"""The checker's rules for a product of two tensors, and for the node that ends its spelling with squares.

A product is a stack of matrix products. Its left factor is [case, stack, row, term], and its right one is
[case, stack, term, column].
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from relucid.checker.ellipsoids import Ellipsoid, Spread, largest_products
from relucid.checker.node_rule import (
    Enclosed,
    Ends,
    Known,
    NearlyAffine,
    NodeRule,
    added_up,
    centre_and_radius,
    of_rows,
    short,
    size_of,
    varies,
)
from relucid.checker.slabs import Tiles
from relucid.checker.sums import AffineRule, EnclosedAffine
from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.rounding import TINY
from relucid.graph.graph import Node
from relucid.ops import Affine
from relucid.ops.product import Product

_CELLS = 2**16  # products of two scalars that are held at a time
_FAVOUR_FOR_SQUARES = (
    8  # the product's planes are twice its noise apart, and a square's gap may be a quarter of its guess
)


def _times(x: Array, y: Array) -> Array:
    return x * y if x.shape[-1] == 1 else x @ y


def _flat(table: Floats) -> Floats:
    return table.reshape(len(table), -1)


def _joined(factors: Sequence[Floats]) -> Floats:
    return np.hstack(list(map(_flat, factors)))


def _gradient(a: Floats, x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Of `a`, [case, output], times the product, at these factors."""
    a = a.reshape(len(a), *x.shape[1:3], -1)
    return _times(a, y.mT), _times(x.mT, a)


def _range_of_sums(x: Ends, y: Ends) -> Ends:
    """A product of two scalars is least and greatest at corners of their box."""
    least = most = np.zeros((*x[0].shape[:3], y[0].shape[3]))
    step = max(_CELLS // least.size, 1)
    for at in range(0, x[0].shape[3], step):
        corners = [left[..., at : at + step, None] * right[:, :, None, at : at + step] for left in x for right in y]
        least, most = least + np.min(corners, axis=0).sum(axis=3), most + np.max(corners, axis=0).sum(axis=3)
    return _flat(least), _flat(most)


class ProductRule(NodeRule):
    """A leaf may state a coefficient for each element of the left factor and of the right, and then their tilts.

    For a matrix product, a case may keep centres for those elements, and then a bound on each output's remainder.
    """

    def __init__(self, node: Node, op: Product) -> None:
        super().__init__(node)
        self.op, self.argument_count = op, 2 * (op.left.index.size + op.right.index.size)
        (_, rows, terms), columns = op.left.index.shape, op.right.index.shape[2]
        self.kept_count = self.argument_count // 2 + node.size if terms > 1 else 0
        self.longest_sum = terms + columns * op.left.most_reads + rows * op.right.most_reads

    def enclosed(self, known: Known) -> EnclosedProduct:
        return EnclosedProduct(self.op, known)

    def keep_thinner_planes(self, known: Known, left: Spread, right: Spread, budget: Budget) -> None:
        """Keep the centres of a zonotope around the factors, and the remainders that it gives."""
        places = self.op.left.index, self.op.right.index
        rows, columns = (
            Ellipsoid(places[0], left, known.gamma, budget),
            Ellipsoid(places[1].mT, right, known.gamma, budget),
        )
        centres = left.centre[:, places[0]], right.centre[:, places[1]]
        reaches = (
            size_of((low[:, own] - centre, high[:, own] - centre))
            for (low, high), own, centre in zip(known.sources[-2:], places, centres, strict=True)
        )
        remainder = np.fmin(largest_products(rows, columns, budget), _times(*reaches))
        known.kept[:] = _joined([*centres, remainder])

    def worth_tightening(self, known: Known) -> dict[int, Mask]:
        return dict(zip(self.node.sources[-2:], map(varies, known.sources[-2:]), strict=True))

    def exactly(self, sources: list[Array]) -> Array:
        return _times(short(sources[0])[self.op.left.index], short(sources[1])[self.op.right.index]).ravel()


class EnclosedProduct(NearlyAffine):
    """Around centres b and c with radii r and s, `x y = b c + c dx + b dy + dx dy`, and `|dx dy| <= r s`.

    Each mix of McCormick's planes holds too: `a dx dy >= t (|a| s dx + a r dy) - |a| r s` for any t in [-1, 1]. Here t
    is x's *tilt* plus y's times the sign of a. `error` is a runtime's, and ours on terms that together are at most 16
    times the size of x y. Without tilts, the planes that a case keeps are taken if they are thinner.
    """

    def __init__(self, op: Product, known: Known) -> None:
        self._views, self._gamma, run, factors = (op.left, op.right), known.gamma, op.execution, known.sources[-2:]
        x, y = ((low[:, own.index], high[:, own.index]) for (low, high), own in zip(factors, self._views, strict=True))
        self._middles, self._radii = zip(*map(centre_and_radius, (x, y)), strict=True)
        self._centres, remainder = list(self._middles), _flat(_times(*self._radii))
        if known.kept.size:
            centres, kept = np.hsplit(known.kept, [-remainder.shape[1]])
            is_thinner = kept.sum(axis=1, keepdims=True) < remainder.sum(axis=1, keepdims=True)
            self._centres = self._as_factors(np.where(is_thinner, centres, _joined(self._middles)))
            remainder = np.where(is_thinner, kept, remainder)
        sizes = [np.maximum(size_of(ends), np.abs(own)) for ends, own in zip((x, y), self._centres, strict=True)]
        summed, largest = _flat(_times(*sizes)), _joined(sizes).max(axis=1, keepdims=True)
        runtime = run.relative * summed + run.absolute + run.underflow * largest
        error = runtime * (1 + known.gamma) + 4 * known.gamma * summed + TINY
        self.error = np.where(summed + error < run.largest, error, np.inf)
        least, most = _range_of_sums(x, y)
        self.ends = least - self.error, most + self.error
        self.offset, self.noise = -_flat(_times(*self._centres)), remainder + self.error

    def transposed(self, a: Floats, cases: Indices) -> list[Floats]:
        return self._onto_sources(_gradient(a, *(of_rows(each, cases) for each in self._centres)))

    def tiles(self, budget: Budget) -> list[Tiles]:
        (left, right), (b, c), size = self._views, self._centres, self.offset.shape[1]
        outputs = np.arange(size).reshape(*left.index.shape[:2], -1)
        return [
            Tiles(outputs, left.index, (size, left.source_size), c.mT[:, :, None]),
            Tiles(outputs.mT, right.index.mT, (size, right.source_size), b[:, :, None]),
        ]

    def _onto_sources(self, parts: Sequence[Floats]) -> list[Floats]:
        return [added_up(part, view.index, view.source_size) for part, view in zip(parts, self._views, strict=True)]

    def pull(self, a: Floats, rows: Indices, stated: Floats | None) -> tuple[list[Floats], Floats]:
        """Where a stated coefficient is not that of the tilted plane, the factor's interval bounds the difference."""
        if stated is None or np.isnan(stated).all():
            return super().pull(a, rows, None)
        p, tilts = np.hsplit(stated, 2)
        centres, radii, tilts = _joined(self._middles), _joined(self._radii), np.nan_to_num(tilts).clip(-0.5, 0.5)
        plane = _joined(_gradient(a, *self._as_factors(centres + tilts * radii)))
        plane += tilts * _joined(_gradient(np.abs(a), *self._radii))
        p = np.where(np.isnan(p), plane, p)
        charge = self._gamma * np.abs(p) * (np.abs(centres) + radii) + TINY
        constant = -(p * centres + np.abs(plane - p) * radii + charge).sum(axis=1)
        at_centres, remainder = _flat(_times(*self._middles)), _flat(_times(*self._radii))
        constant += np.vecdot(a, at_centres) - np.vecdot(np.abs(a), remainder + self.error)
        return self._onto_sources(self._as_factors(p)), constant

    def _as_factors(self, table: Floats) -> list[Floats]:
        parts = np.hsplit(table, [self._views[0].index.size])
        return [part.reshape(len(table), *view.index.shape) for part, view in zip(parts, self._views, strict=True)]


class SpeltProductRule(AffineRule):
    """A difference of squares that is also the product of its last two sources, on which it has no weights.

    A runtime computes only the product. With exact values for the squares, its result is within both error terms.
    Each element has a slot, and a leaf passes its coefficient through the product if it lists that slot.
    """

    def __init__(self, node: Node, op: Affine, product: Product) -> None:
        super().__init__(node, op)
        self.product, self.argument_count = ProductRule(node, product), node.size
        self.longest_sum += self.product.longest_sum

    def enclosed(self, known: Known) -> Enclosed:
        return EnclosedSpeltProduct(self, EnclosedAffine(self, known), known)

    def worth_tightening(self, known: Known) -> dict[int, Mask]:
        return self.product.worth_tightening(known)


class EnclosedSpeltProduct(Enclosed):
    """Back-substitution takes each element through the squares, or through the product if that is surely tighter."""

    def __init__(self, rule: SpeltProductRule, squares: EnclosedAffine, known: Known) -> None:
        self.squares, self.product = squares, rule.product.enclosed(known)
        (low, high), (least, most) = squares.ends, self.product.ends
        self.ends = np.maximum(low, least), np.minimum(high, most)
        gaps = sum(
            _gap_of_square(*own) @ block.sizes.T for block, own in zip(rule.blocks, known.sources[:-2], strict=False)
        )
        self.takes_product = _FAVOUR_FOR_SQUARES * self.product.noise < gaps

    def pull(self, a: Floats, rows: Indices, stated: Floats | None) -> tuple[list[Floats], Floats]:
        takes_product = of_rows(self.takes_product, rows) if stated is None else ~np.isnan(stated)
        if not takes_product.any():
            return self.squares.pull(a, rows, None)
        parts, constant = self.squares.pull(np.where(takes_product, 0, a), rows, None)
        on_factors, more = self.product.pull(np.where(takes_product, a, 0), rows, None)
        return [*parts[:-2], *on_factors], constant + more

    def exact_pull(self, a: Array, stated: Array, on_sources: list[Array]) -> Fraction:
        return self.squares.exact_pull(a, stated, on_sources)


def _gap_of_square(low: Floats, high: Floats) -> Floats:
    """A generous guess at the distance between a square's chord and its tangent, given the range of its values."""
    return np.where(low > 0, (np.sqrt(np.abs(high)) - np.sqrt(np.abs(low))) ** 2 / 4, np.abs(high))
