"""The zonotope of the step `TRANSFORMER`, for a single case.

An element is within its remainder of its centre plus the generators times their factors, which all nodes share. Most
factors lie in [-1, 1]. Those of a *ball* of generators together have a length of at most 1.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from relucid.checker.bands import Band, image
from relucid.checker.ellipsoids import Spread
from relucid.checker.node_rule import BetweenPlanes, Ends, Known, NodeRule, centre_and_radius, paid
from relucid.checker.slabs import Links, Slab, Tiles, product
from relucid.core.arrays import Floats, Indices
from relucid.core.budget import Budget
from relucid.core.rounding import TINY, lower_or_unknown

_BYTES_PER_CELL = 64
_NEGLIGIBLE = 2.0**-11  # of an element's radius: a smaller remainder gets no generator
_MERE_ROUNDING = 2.0**-30  # the same, of the largest centre in its node


class DenseForm(NamedTuple):
    """`generators` is [element, generator], and lacks those that came after it."""

    centre: Floats
    generators: Floats
    remainder: Floats

    @staticmethod
    def of_box(ends: Ends) -> DenseForm:
        centre, radius = centre_and_radius(ends)
        return DenseForm(centre, np.zeros((len(centre), 0)), radius)

    @property
    def size(self) -> Floats:
        """About the sum of the sizes of each element's terms."""
        return np.abs(self.centre) + np.abs(self.generators).sum(axis=1) + self.remainder


class Generators:
    """The generators of one pass, and the arithmetic on its forms. `gamma` covers a sum over all of them."""

    def __init__(self, gamma: float, budget: Budget) -> None:
        self.gamma, self.budget = gamma, budget
        self._count, self._balls = 0, list[slice]()

    def _kinds(self, form: DenseForm) -> tuple[Floats, list[Floats]]:
        """A form's plain generators, and those of each ball."""
        is_plain = np.ones(form.generators.shape[1], bool)
        for ball in self._balls:
            is_plain[ball] = False
        return form.generators[:, is_plain], [form.generators[:, ball] for ball in self._balls]

    def radius(self, form: DenseForm) -> Floats:
        plain, balls = self._kinds(form)
        in_balls = sum(np.sqrt(np.vecdot(ball, ball) + TINY) for ball in balls)
        return (np.abs(plain).sum(axis=1) + in_balls + form.remainder) * (1 + self.gamma)

    def ends(self, form: DenseForm) -> Ends:
        radius = self.radius(form) + self.gamma * np.abs(form.centre) + TINY
        return lower_or_unknown(form.centre - radius), -lower_or_unknown(-form.centre - radius)

    def spread(self, form: DenseForm) -> Spread:
        plain, balls = self._kinds(form)
        return Spread(form.centre[None], [plain[None]], form.remainder[None], (), [ball[None] for ball in balls])

    def mapped(self, band: Band, sources: list[DenseForm]) -> DenseForm:
        """For a parallel band."""
        centre, size = band.middle[0], band.middle.shape[1]
        remainder = band.radius[0] + self.gamma * np.abs(centre) + TINY
        count = max(each.generators.shape[1] for each in sources)
        self.budget.require(_BYTES_PER_CELL * count * max(size, *(len(each.centre) for each in sources)))
        generators = np.zeros((size, count))
        for matrix, sizes, source in zip(band.maps, band.sizes, sources, strict=True):
            self.budget.check()
            centre = centre + image(matrix, source.centre[None])[0]
            remainder = remainder + image(sizes, (source.remainder + self.gamma * source.size)[None])[0]
            if own := source.generators.shape[1]:
                part = product(Slab(np.arange(len(source.centre)), source.generators[..., None]), matrix.T)
                generators[part.elements, :own] += part.values[..., 0]
        return DenseForm(centre, generators, remainder * (1 + self.gamma))

    def scaled(self, form: DenseForm, slopes: Floats, offsets: Ends) -> DenseForm:
        """Each element times its slope, plus some number in an interval."""
        units, (middle, radius) = np.arange(len(slopes)), centre_and_radius(offsets)
        links = Links(units, units, (len(units), len(units)), slopes[:, None])
        return self.mapped(
            Band([links], [links._replace(slopes=np.abs(links.slopes))], middle[None], radius[None]), [form]
        )

    def by_rows(self, form: DenseForm, rows: Indices, matrices: Floats, bias: Floats | float = 0.0) -> DenseForm:
        """Each of the `rows`, [row, place], times its matrix, [row, output, place], plus a bias, [row, output].

        Each entry may be off by a few roundings of the larger of 1 and the matrix's largest.
        """
        outputs = np.arange(matrices[..., 0].size).reshape(matrices.shape[:2])
        tiles = Tiles(outputs, rows, (outputs.size, len(form.centre)), matrices[None])
        slack = self.gamma * (1 + np.abs(matrices).max(axis=(1, 2))) * form.size[rows].sum(axis=1)
        middle, radius = (np.broadcast_to(each, outputs.shape).reshape(1, -1) for each in (bias, slack[:, None]))
        return self.mapped(Band([tiles], [tiles.sizes], middle, radius), [form])

    def with_more(self, form: DenseForm, columns: Floats, ball_width: int = 0) -> DenseForm:
        """With new generators, [element, generator]. With a `ball_width`, each run of so many is a ball."""
        first, self._count = self._count, self._count + columns.shape[1]
        self.budget.require(_BYTES_PER_CELL * len(columns) * self._count)
        if ball_width:
            self._balls += (slice(start, start + ball_width) for start in range(first, self._count, ball_width))
        unused = np.zeros((len(columns), first - form.generators.shape[1]))
        return form._replace(generators=np.hstack([form.generators, unused, columns]))

    def with_gaps(self, form: DenseForm) -> DenseForm:
        """With its larger remainders as generators."""
        is_new = form.remainder > np.maximum(
            _NEGLIGIBLE * self.radius(form), _MERE_ROUNDING * np.abs(form.centre).max()
        )
        self.budget.require(_BYTES_PER_CELL * len(is_new) * int(is_new.sum()))
        columns = np.zeros((len(is_new), is_new.sum()))
        columns[is_new, np.arange(is_new.sum())] = form.remainder[is_new]
        return self.with_more(form._replace(remainder=np.where(is_new, 0.0, form.remainder)), columns)


def offsets_of(rule: NodeRule, arguments: Ends, slopes: Floats, gamma: float) -> Ends:
    """The range of an activation minus `slopes` times its argument. `arguments` and the result are [case, unit]."""
    endless, ones = np.full(arguments[0].shape, np.inf), np.ones(arguments[0].shape)
    known = Known([(arguments[0].copy(), arguments[1].copy())], (-endless, endless), ones > 0, gamma, 1)
    enclosed = rule.enclosed(known)
    assert isinstance(enclosed, BetweenPlanes)
    below, above = (lower_or_unknown(paid(*enclosed.remainder(sign * ones, sign * slopes * ones))) for sign in (1, -1))
    return below, -above
