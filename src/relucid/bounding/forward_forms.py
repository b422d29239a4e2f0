"""Forward forms (zonotopes, DeepZ) with patches. One pass bounds every element, at the cost of a column for each free
input and each open unit, so they suit few inputs and small regions.

They are sound, rounding included. Rounding is carried as an interval, which each layer widens. That takes float64, and
it still ends their use in a very deep network, or under a runtime's far larger rounding.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeAlias

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.bounding.parallel_planes import ParallelPlanes
from relucid.bounding.patches import PatchColumns, Patches
from relucid.bounding.relevance import neighbours_together
from relucid.core.arrays import Floats, Mask
from relucid.core.rounding import TINY, Reals, gamma, lower_or_unknown
from relucid.graph.graph import INPUT, Node
from relucid.ops.coupled import centre_and_radius
from relucid.ops.operator import Interval

# It does some work on each of some numbers, perhaps on several threads, and yields every moment.
Spread: TypeAlias = Callable[[Callable[[int], None], Iterable[int]], Iterator[None]]

_GROWTH = 4  # of the share of a node that a patch covers, in one step, with the dead units' rows
_BUNDLE = 64  # generators that go through a map in one call


@dataclass(frozen=True, eq=False)
class _Form:
    """Each element is its `centre`, plus each generator times some number in [-1, 1], give or take its `remainder`."""

    centre: Floats
    generators: dict[int, Patches]  # in bundles, by their numbers
    remainder: Floats
    size: Floats  # at least the sum of an element's absolute values in all generators


class ForwardForms:
    """The forms within some `bounds`. `add` takes the nodes in turn, each once the bounds have reached it."""

    def __init__(self, bounds: Bounds, columns: PatchColumns, spread: Spread) -> None:
        self._bounds, self._columns, self._spread = bounds, columns, spread
        self._last_reader = {source: node.id for node in bounds.graph.nodes for source in node.sources}
        self._bundle_count = self.generator_count = 0
        centre, radius = centre_and_radius(bounds.of(INPUT))
        point = _Form(centre, {}, np.zeros(len(centre)), np.zeros(len(centre)))
        self._forms = {INPUT: self._widened(point, radius, INPUT)}

    def bytes_to_add(self, node: Node) -> float:
        """About the memory that the forms take while the next node is added, whose patches are larger."""
        held = {
            number: sum(each.values.nbytes for each in form.generators.values()) for number, form in self._forms.items()
        }
        sizes = self._bounds.graph.sizes
        grown = sum(_GROWTH * held[source] * node.size / sizes[source] for source in node.sources)
        return sum(held.values()) + min(grown, 8 * node.size * _BUNDLE * self._bundle_count)

    def _is_read(self, node: int) -> Mask:
        return self._bounds.is_read.get(node, np.ones(self._bounds.graph.sizes[node], bool))

    def _widened(self, form: _Form, radii: Floats, node: int) -> _Form:
        """Widen each element by its radius: with a generator of its own, unless the radius is mere rounding."""
        is_new = self._is_read(node) & (radii > form.remainder + gamma(0) * np.abs(form.centre))
        elements = neighbours_together(np.flatnonzero(is_new), self._bounds.graph.shapes[node])
        generators = dict(form.generators)
        for start in range(0, len(elements), _BUNDLE):
            some = elements[start : start + _BUNDLE]
            generators[self._bundle_count] = self._columns.of_elements(some, radii[some, None], len(radii))
            self._bundle_count += 1
        self.generator_count += len(elements)
        remainder, size = form.remainder + np.where(is_new, 0, radii), form.size + np.where(is_new, radii, 0)
        return _Form(form.centre, generators, remainder, size)

    def add(self, node: Node) -> Iterator[None]:
        op, forms = node.by_kind(ParallelPlanes(self._bounds)), [self._forms[source] for source in node.sources]
        maps = [self._columns.image(term.map, self._is_read(node.id)) for term in op.terms]
        generators: dict[int, Patches] = {}

        def carry(number: int) -> None:
            own = zip(maps, (form.generators.get(number) for form in forms), strict=True)
            image = reduce(Patches.__add__, (each.apply(bundle) for each, bundle in own if bundle))
            if len(image.elements):
                generators[number] = image

        yield from self._spread(carry, sorted({number for form in forms for number in form.generators}))
        # A relaxation's gap is its bias's error. It is kept apart from rounding, to become a generator.
        gaps = np.zeros(node.size) if node.op.as_affine else op.bias.radius
        op = op if node.op.as_affine else replace(op, bias=Reals.of(op.bias.value))
        rounding = gamma(op.fan_in + len(forms))
        noise = op.noise([np.abs(form.centre) + form.size + form.remainder for form in forms], rounding)
        remainder, size = op.spread([np.column_stack([form.remainder, form.size]) for form in forms]).T * (1 + rounding)
        centre = op.evaluate(*(form.centre[:, None] for form in forms))[:, 0]
        image = _Form(centre, dict(sorted(generators.items())), remainder + noise, size + TINY)
        self._forms[node.id] = self._widened(image, gaps, node.id)
        for source in set(node.sources):
            if self._last_reader[source] == node.id:
                del self._forms[source]

    def ends(self, node: int) -> tuple[Interval, Mask]:
        """Bounds on a node's elements, and the elements whose bounds are mostly rounding."""
        form = self._forms[node]
        form.size[:] = 0
        for bundle in form.generators.values():
            bundle.add_sizes(form.size)
        form.size[:] *= 1 + gamma(self.generator_count)
        radius = (form.size + form.remainder + gamma(0) * np.abs(form.centre)) * (1 + gamma(0))
        radius = np.where(self._is_read(node), radius, np.inf)
        ends = lower_or_unknown(form.centre - radius), -lower_or_unknown(-form.centre - radius)
        return ends, ~(form.remainder < form.size)
