"""Forward forms (zonotopes, DeepZ) with patches. One pass bounds every element, at the cost of a column for each free
input and each open unit, so they suit few inputs and small regions.

They are sound, rounding included. Rounding is carried as an interval, which each layer widens. That takes float64, or
double-doubles in a deep network; and it soon ends their use under a runtime's far larger rounding.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import TypeAlias

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.bounding.double_doubles import as_column, numbers_in, with_exact_constants
from relucid.bounding.parallel_planes import ParallelPlanes
from relucid.bounding.patches import PatchColumns, Patches
from relucid.bounding.relevance import neighbours_together
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.rounding import TINY, Reals, gamma, lower_or_unknown
from relucid.graph.graph import INPUT, Node
from relucid.kernels.lanes import BYTES, DOUBLE_DOUBLE
from relucid.ops import Affine
from relucid.ops.coupled import centre_and_radius
from relucid.ops.operator import Interval

Task: TypeAlias = Callable[[], None]
# It does some work on each task, perhaps on several threads, and yields every moment.
Spread: TypeAlias = Callable[[Callable[[Task], None], Iterable[Task]], Iterator[None]]

_GROWTH = 4  # of the share of a node that a patch covers, in one step, with the dead units' rows
_BUNDLE_TILES = 4  # that go through a map in one call
_CENTRE_PRODUCTS = 2**27  # in one task of a centre in double-doubles, which then takes a moment


@dataclass(frozen=True, eq=False)
class _Form:
    """Each element is its `centre`, plus each generator times some number in [-1, 1], give or take its `remainder`."""

    centre: Floats  # [element, part]: one float64, or the two of a double-double
    generators: dict[int, Patches]  # in bundles, by their numbers
    remainder: Floats
    size: Floats  # at least the sum of an element's absolute values in all generators


class ForwardForms:
    """The forms within some `bounds`. `add` takes the nodes in turn, each once the bounds have reached it."""

    def __init__(self, bounds: Bounds, columns: PatchColumns, spread: Spread) -> None:
        self._bounds, self._columns, self._spread = bounds, columns, spread
        self.generator_count, self.is_doubled = 0, columns.dtype == DOUBLE_DOUBLE
        centre, radius = centre_and_radius(bounds.of(INPUT))
        nothing = np.zeros(len(centre))
        point = _Form(np.column_stack([centre, nothing] if self.is_doubled else [centre]), {}, nothing, nothing)
        self._forms = {INPUT: self._widened(point, radius, INPUT)}

    def bytes_to_add(self, node: Node) -> float:
        """About the memory that the forms take while the next node is added, whose patches are larger."""
        held = {
            number: sum(bundle.values.nbytes for bundle in form.generators.values())
            for number, form in self._forms.items()
        }
        sizes, tiles = self._bounds.graph.sizes, math.ceil(self.generator_count / self._columns.least_columns)
        grown = sum(_GROWTH * held[source] * node.size / sizes[source] for source in node.sources)
        for_centre = 3 * BYTES * node.size if self.is_doubled else 0
        return sum(held.values()) + min(grown, BYTES * node.size * tiles) + for_centre

    def _is_read(self, node: int) -> Mask:
        return self._bounds.is_read.get(node, np.ones(self._bounds.graph.sizes[node], bool))

    def _magnitude(self, node: int) -> Floats:
        """The form of an unread element says nothing, yet a dynamic quantizer's step depends on its size too."""
        form = self._forms[node]
        own = np.abs(form.centre).sum(axis=1) + form.size + form.remainder
        return np.where(self._is_read(node), own, self._bounds.magnitude(node)) if node in self._bounds.is_read else own

    def _widened(self, form: _Form, radii: Floats, node: int) -> _Form:
        """Widen each element by its radius: with a generator of its own, unless the radius is mere rounding."""
        is_new = self._is_read(node) & (radii > form.remainder + gamma(0) * np.abs(form.centre[:, 0]))
        elements = neighbours_together(np.flatnonzero(is_new), self._bounds.graph.shapes[node])
        first, self.generator_count = self.generator_count, self.generator_count + len(elements)
        width, generators = _BUNDLE_TILES * self._columns.least_columns, dict(form.generators)
        for number in np.unique(np.arange(first, self.generator_count) // width).tolist():
            columns = np.arange(max(first, number * width), min(self.generator_count, (number + 1) * width))
            own = elements[columns - first]
            bundle = self._columns.of_generators(own, radii[own], columns % width, _BUNDLE_TILES, len(radii))
            generators[number] = generators[number] + bundle if number in generators else bundle
        remainder, size = form.remainder + np.where(is_new, 0, radii), form.size + np.where(is_new, radii, 0)
        return _Form(form.centre, generators, remainder, size)

    def add(self, node: Node) -> Iterator[None]:
        op, gaps = node.by_kind(ParallelPlanes(self._bounds)), np.zeros(node.size)
        if not node.op.as_affine:  # a relaxation's gap is its bias's error, which becomes generators
            op, gaps = replace(op, bias=Reals.of(op.bias.value)), op.bias.radius
        sources, bias = list(node.sources), op.bias.value[:, None]
        if self.is_doubled:
            op, sources, rest = with_exact_constants(op, sources)
            bias = np.column_stack([bias, rest])
        image = yield from self._image(op, bias, sources, self._is_read(node.id))
        self._forms[node.id] = self._widened(image, gaps, node.id)
        for source in self._bounds.graph.last_read_by(node):
            del self._forms[source]

    def _image(self, op: Affine, bias: Floats, sources: list[int], wanted: Mask) -> Generator[None, None, _Form]:
        forms = [self._forms[source] for source in sources]
        maps, centre = [self._columns.image(term.map, wanted) for term in op.terms], np.zeros(bias.shape)
        numbers, bundles = sorted({number for form in forms for number in form.generators}), dict[int, Patches]()

        def carry(number: int) -> None:
            own = zip(maps, (form.generators.get(number) for form in forms), strict=True)
            bundles[number] = reduce(Patches.__add__, (each.apply(bundle) for each, bundle in own if bundle))

        tasks = self._centre_tasks(op, bias, [form.centre for form in forms], wanted, centre)
        yield from self._spread(operator.call, [*tasks, *(partial(carry, number) for number in numbers)])
        rounding = gamma(op.fan_in + len(forms))
        noise = op.noise([self._magnitude(source) for source in sources], rounding**2 if self.is_doubled else rounding)
        remainder, size = op.spread([np.column_stack([form.remainder, form.size]) for form in forms]).T * (1 + rounding)
        generators = {number: bundles[number] for number in numbers if len(bundles[number].elements)}
        return _Form(centre, generators, remainder + noise, size + TINY)

    def _centre_tasks(
        self, op: Affine, bias: Floats, sources: list[Floats], wanted: Mask, centre: Floats
    ) -> list[Task]:
        """Tasks that together fill in the `centre` of an image."""
        if not self.is_doubled:
            return [lambda: np.copyto(centre, op.evaluate(*sources))]
        columns = [as_column(source) for source in sources]

        def fill_in(elements: Indices) -> None:
            is_own = np.zeros(op.size, bool)
            is_own[elements] = True
            images = (self._columns.image(term.map, is_own).apply(x) for term, x in zip(op.terms, columns, strict=True))
            total = reduce(Patches.__add__, images, as_column(np.where(is_own[:, None], bias, 0)))
            centre[total.elements] = numbers_in(total)

        parts = np.array_split(np.flatnonzero(wanted), math.ceil(op.size * max(op.fan_in, 1) / _CENTRE_PRODUCTS))
        return [partial(fill_in, elements) for elements in parts]

    def ends(self, node: int) -> tuple[Interval, Mask]:
        """Bounds on a node's elements, and the elements whose bounds are mostly rounding."""
        form = self._forms[node]
        form.size[:] = 0
        for bundle in form.generators.values():
            bundle.add_sizes(form.size)
        form.size[:] *= 1 + gamma(self.generator_count)
        centre = form.centre.sum(axis=1)
        radius = (form.size + form.remainder + gamma(0) * np.abs(centre)) * (1 + gamma(0))
        radius = np.where(self._is_read(node), radius, np.inf)
        return (lower_or_unknown(centre - radius), -lower_or_unknown(-centre - radius)), ~(form.remainder < form.size)
