"""The ladder's passes over a large graph. They yield every moment, use every core, and keep within the memory."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.bounding.columns import ColumnForm, DenseColumns
from relucid.bounding.costs import Costs
from relucid.bounding.deviations import Deviations
from relucid.bounding.ellipsoids import Ellipsoids
from relucid.bounding.means import Means
from relucid.bounding.relevance import elements_read, influences, neighbours_together
from relucid.core.arrays import Floats, Indices
from relucid.core.tensors import is_out_of_memory
from relucid.graph.graph import INPUT, Graph, Node
from relucid.graph.intervals import Intervals
from relucid.parallel.threads import on_spare_threads, thread_pools

if TYPE_CHECKING:
    from relucid.bounding.forward_forms import ForwardForms
    from relucid.bounding.patches import PatchColumns

Item = TypeVar("Item")
Wanted: TypeAlias = Callable[[], list[tuple[int, Indices]]]  # nodes, each with the elements that are still to tighten
Goal: TypeAlias = Callable[[Floats], Floats]  # from margins to the value that is to be proved positive

_CALL_SECONDS = 0.003  # from here on, Python's share of a call on patches is small, and threads seldom wait for it
_MEMORY_PER_CALL_SECOND = 10**11  # a longer call holds more, so a tight limit on memory makes for shorter ones
_WORTH_THREADS_IN_BLAS = 3 * 10**8  # multiplications in a column; for fewer, they gain less than their spinning costs
_COPIES_OF_A_COLUMN = 6  # that are alive at once at the widest node
_FEW_UNITS = 64  # so few are not worth choosing among
_SAMPLED_UNITS = 24  # of a source, that show whether the others are worth tightening
_LEAST_SHRINKING = 0.03  # of their widths
_FEW_VAGUE_UNITS = 16  # that rounding keeps open; the next layer will have ten times as many
_COST_OF_DOUBLING = 8  # a generator in double-doubles, against one in float64
_SPARED_SHARE = 3e-4  # of the goal's room, for all units that are spared; small, since they widen later units too


def _count(wanted: list[tuple[int, Indices]]) -> int:
    return sum(len(elements) for _, elements in wanted)


class Equipment:
    """What all passes over one graph share."""

    def __init__(self, graph: Graph, costs: Costs, means: Means) -> None:
        self.costs, self.means, self.is_read = costs, means, elements_read(graph)
        self.layers = [node.id for node in graph.nodes if not node.op.as_affine]
        self.has_patches = means.device.is_host and costs.suits_patches
        self.backwards: ColumnForm = DenseColumns(means.device)
        self.column_bytes = _COPIES_OF_A_COLUMN * 8 * graph.column_cost
        if self.has_patches:
            self.backwards = self.patches("float32")
            self.column_bytes = _COPIES_OF_A_COLUMN * 4 * max(graph.sizes.values())

    def patches(self, dtype: str) -> PatchColumns:
        from relucid.bounding.patches import PatchColumns, load_kernels

        load_kernels(self.means.on_compile, [dtype])
        return PatchColumns(dtype)

    def with_cores_for_patches(self) -> AbstractContextManager[object]:
        """After each product, BLAS's threads spin for a while on the cores that our own threads need."""
        if self.has_patches and self.costs.column < _WORTH_THREADS_IN_BLAS:
            return thread_pools().limit(limits=1, user_api="blas")
        return nullcontext()

    def spread(self, work: Callable[[Item], None], items: Iterable[Item]) -> Iterator[None]:
        """Do some work on patches, on as many threads as there is memory for."""
        most_threads = self.means.budget.memory // 2 // (self.backwards.least_columns * self.column_bytes)
        for _ in on_spare_threads(work, items, self.means.spare_cores, most_threads if self.has_patches else 1):
            self.means.budget.check()
            yield


class CrownPass:
    """It takes new `bounds` through the graph, with a column back to the inputs for each end of each open unit."""

    name, is_parallel = "back-substitution", False

    def __init__(self, equipment: Equipment, bounds: Bounds, known: Intervals | None) -> None:
        self._equipment, self._bounds, self._known, self._budget = equipment, bounds, known, equipment.means.budget
        self._deviations = Deviations(bounds, equipment.backwards, self.is_parallel)
        bounds.is_read = equipment.is_read

    def run(self, margins: Callable[[Bounds], Indices]) -> Iterator[str]:
        """`margins` gives those that are still to be tightened. Each yield says what is being done."""
        stages = self._stages(margins)
        while True:
            with self._equipment.with_cores_for_patches():
                stage = next(stages, None)
            if stage is None:
                return
            yield stage

    def _stages(self, margins: Callable[[Bounds], Indices]) -> Iterator[str]:
        bounds, layers = self._bounds, self._equipment.layers
        for node in bounds.graph.nodes:
            number = min(np.searchsorted(layers, node.id) + 1, len(layers))
            stage = f"{self.name}, layer {number} of {len(layers)}"
            for _ in self._bound(node):
                yield stage
        for _ in self._tighten(lambda: [(bounds.graph.last, margins(bounds))], None):
            yield f"{self.name}, margins"

    def _bound(self, node: Node) -> Iterator[None]:
        yield from self._tighten(partial(self._bounds.worth_tightening, node), node)
        self._bounds.advance(node, self._budget, inner=False, known=self._known)
        yield

    def _tighten(self, wanted: Wanted, reader: Node | None) -> Iterator[None]:
        for source, elements in wanted():
            if reader and reader.op.as_coupled and len(elements) > _FEW_UNITS:
                # Its planes gain only as much as the widths shrink, which a sample shows.
                sample = elements[:: len(elements) // _SAMPLED_UNITS]
                before = self._width(source, sample)
                yield from self._substitute(source, sample)
                if self._width(source, sample) > (1 - _LEAST_SHRINKING) * before:
                    continue
            yield from self._substitute(source, elements)

    def _width(self, source: int, elements: Indices) -> float:
        low, high = self._bounds.of(source)
        return float((high - low)[elements].sum())

    def _substitute(self, source: int, elements: Indices) -> Iterator[None]:
        if not len(elements):
            return
        yield from self._deviations.reaching(source, self._budget)
        elements = neighbours_together(elements, self._bounds.graph.shapes[source])
        form, column_bytes = self._deviations.form, self._equipment.column_bytes
        self._budget.require(form.least_columns * column_bytes)
        if self._equipment.has_patches:
            size, done = form.least_columns // len(self._deviations.signs), 0
            seconds = min(_CALL_SECONDS, self._budget.memory / _MEMORY_PER_CALL_SECOND)
            while done < len(elements):  # the size of a patch shows only in the time that it takes
                started = time.perf_counter()
                self._narrow(source, elements[done : done + size])
                done += size
                if time.perf_counter() - started > seconds:
                    break
                size *= 2
        else:
            columns = min(form.device.batch_size(column_bytes), self._budget.memory // 2 // column_bytes)
            size, done = max(columns // len(self._deviations.signs), 1), 0
        chunks = (elements[start : start + size] for start in range(done, len(elements), size))
        yield from self._equipment.spread(partial(self._narrow, source), chunks)

    def _narrow(self, source: int, elements: Indices) -> None:
        try:
            self._bounds.narrow(source, elements, self._deviations.ends(source, elements))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if len(elements) == 1:
                raise MemoryError from None
        else:
            return
        for half in np.array_split(elements, 2):  # only here, once the failed attempt's arrays are free
            self._narrow(source, half)


class ParallelPass(CrownPass):
    """A zonotope's bounds: by forward forms while those pay, and from there on by one column for each open unit.

    With a `goal`, units that hardly matter to it keep their intervals.
    """

    name, is_parallel = "parallel planes", True

    def __init__(self, equipment: Equipment, bounds: Bounds, rough: Bounds, goal: Goal | None) -> None:
        super().__init__(equipment, bounds, rough)
        self._rough, self._goal = rough, goal
        self._forms: ForwardForms | None = None
        self._ellipsoids = Ellipsoids(bounds, equipment.means)
        low, high = bounds.of(INPUT)
        free_inputs = int(np.count_nonzero(high > np.nextafter(low, np.inf)))
        if equipment.has_patches and not bounds.ball and equipment.costs.favour_forwards_from(free_inputs):
            self._forms = self._new_forms("float64")

    def _new_forms(self, dtype: str) -> ForwardForms:
        from relucid.bounding.forward_forms import ForwardForms

        return ForwardForms(self._bounds, self._equipment.patches(dtype), self._equipment.spread)

    def _bound(self, node: Node) -> Iterator[None]:
        product = None if self._equipment.has_patches else self._bounds.product_worth_ellipsoids(node)
        if product:  # that takes the same columns as tightening its factors would
            yield from self._ellipsoids.offer_planes(node, product)
            self._bounds.advance(node, self._budget, inner=False, known=self._known)
            return
        yield from super()._bound(node)
        yield from self._extend_forms(node)

    def _extend_forms(self, node: Node) -> Iterator[None]:
        if forms := self._forms:
            is_cheaper = self._forms_are_cheaper(forms.generator_count, node.id, forms.is_doubled)
            if is_cheaper and self._budget.fits(2 * forms.bytes_to_add(node)):
                yield from forms.add(node)
            else:
                self._forms = None

    def _forms_are_cheaper(self, generators: int, after: int, is_doubled: bool) -> bool:
        return self._equipment.costs.favour_forwards(
            generators * _COST_OF_DOUBLING if is_doubled else generators, after
        )

    def _tighten(self, wanted: Wanted, reader: Node | None) -> Iterator[None]:
        before = left = wanted()
        if before and self._forms:
            left = self._left_by_forms(self._forms, wanted)
            if _count(left) > _FEW_VAGUE_UNITS and self._is_worth_doubling(self._forms):
                yield from self._double_forms()
                left = self._left_by_forms(self._forms, wanted) if self._forms else left
            if _count(left) > max(_count(before) / 2, _FEW_UNITS):
                self._forms = None
        for source, elements in left:
            yield from self._substitute(source, self._that_matter(source, elements, reader))

    def _left_by_forms(self, forms: ForwardForms, wanted: Wanted) -> list[tuple[int, Indices]]:
        """Take in the forms' bounds, and give the elements that rounding keeps open."""
        is_vague = {}
        for source, _ in wanted():
            ends, is_vague[source] = forms.ends(source)
            self._bounds.narrow(source, slice(None), ends)
        return [(source, elements[is_vague[source][elements]]) for source, elements in wanted()]

    def _is_worth_doubling(self, forms: ForwardForms) -> bool:
        """More bits help only where the rounding is our own, and not a runtime's."""
        graph = self._bounds.graph
        is_over_the_reals = graph.is_piecewise_linear and all(node.op.has_one_result for node in graph.nodes)
        return (
            is_over_the_reals and not forms.is_doubled and self._forms_are_cheaper(forms.generator_count, INPUT, True)
        )

    def _double_forms(self) -> Iterator[None]:
        """Start the forms again in double-doubles, and bring them as far as the bounds have come."""
        from relucid.kernels.lanes import DOUBLE_DOUBLE

        self._forms = self._new_forms(DOUBLE_DOUBLE)
        for node in self._bounds.graph.nodes:
            if node.id in self._bounds.low:
                yield from self._extend_forms(node)

    @cached_property
    def _influences(self) -> dict[int, Floats]:
        (low, high), ball = self._rough.of(INPUT), self._rough.ball
        return influences(self._rough, ball.centre if ball else low / 2 + high / 2, self._goal) if self._goal else {}

    def _that_matter(self, source: int, elements: Indices, reader: Node | None) -> Indices:
        if reader is None or len(elements) <= _FEW_UNITS or reader.id not in self._influences:
            return elements
        low, high = self._bounds.of(source)
        costs = (self._influences[reader.id] * (high - low))[elements] / 4  # a ReLU's planes are at most so far apart
        order = np.argsort(costs)
        is_spared = np.cumsum(costs[order]) < _SPARED_SHARE / len(self._equipment.layers)
        return np.sort(elements[order[~is_spared]])
