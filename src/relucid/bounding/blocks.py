"""The two forms of a block: the linear map from one layer's variables to a later layer's sums."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from relucid.bounding.device import Batch, Device, Matrix
from relucid.core.arrays import Array, Floats, Indices, Shape
from relucid.ops.maps import Dense, LinearMap

if TYPE_CHECKING:
    from relucid.core.stencil import Stencil

# Costs are in the time that the compiled convolution takes for one product in one column.
_SECONDS_PER_COST = 25e-12
_LANE_BYTES = 128  # it pads the rows of a batch to a multiple of this
_COMPILED_ROW_COST = 600  # of finding a live element's site
_PLAIN_CELL_COST = 30  # in NumPy, of a cell of the map's working memory
_PLAIN_SETUP_COLUMNS = 3  # NumPy's product begins with as much work as so many columns take


class ListedBlock(NamedTuple):
    """A matrix by its entries. Entries in the same cell add up."""

    rows: Indices
    columns: Indices
    values: Floats
    shape: Shape

    @property
    def column_cost(self) -> int:
        """The elements of working memory that each column of a batch takes, beyond the two layers."""
        return 0

    @property
    def transposed(self) -> ListedBlock:
        return ListedBlock(self.columns, self.rows, self.values, self.shape[::-1])

    @property
    def is_permutation(self) -> bool:
        """Whether each row is a copy of a column of its own."""
        has_one_per_row = np.array_equal(np.sort(self.rows), np.arange(self.shape[0]))
        return has_one_per_row and bool((self.values == 1).all()) and np.bincount(self.columns).max() == 1

    @property
    def read_columns(self) -> Indices:
        return self.columns

    def on_rows(self, places: Indices, count: int) -> ListedBlock:
        """A block of `count` rows, in which row k of this one is at `places[k]`, or left out if that is -1."""
        kept = np.flatnonzero(places[self.rows] >= 0)
        return ListedBlock(places[self.rows[kept]], self.columns[kept], self.values[kept], (count, self.shape[1]))

    def on_columns(self, places: Indices, count: int) -> ListedBlock:
        return self.transposed.on_rows(places, count).transposed

    def on(self, device: Device, dtype: str) -> Matrix:
        return device.matrix(*self, dtype)

    def compiled(self, dtype: str) -> Matrix:
        from relucid.kernels.sparse import RowMatrix

        return RowMatrix.of(self.rows, self.columns, self.values.astype(dtype), self.shape[0])


@dataclass(frozen=True, eq=False)
class SharedMap:
    """A linear map, and the forms of it that its blocks have needed so far. Those stay in this process."""

    map: LinearMap
    _typed: dict[str, LinearMap] = field(default_factory=dict)
    _stencils: dict[tuple[bool, str], Stencil | None] = field(default_factory=dict)

    def __reduce__(self) -> tuple[type[SharedMap], tuple[LinearMap]]:
        return SharedMap, (self.map,)

    def typed(self, dtype: str) -> LinearMap:
        if dtype not in self._typed:
            self._typed[dtype] = self.map.with_weights(self.map.weights.astype(dtype, copy=False))
        return self._typed[dtype]

    def stencil(self, is_transposed: bool, dtype: str) -> Stencil | None:
        from relucid.ops.stencil import stencil_of

        if (is_transposed, dtype) not in self._stencils:
            self._stencils[is_transposed, dtype] = stencil_of(self.map, is_transposed, dtype)
        return self._stencils[is_transposed, dtype]

    @cached_property
    def products(self) -> int:
        """About how many multiplications one column takes."""
        return self.map.shape[0] * self.map.fan_in


class MappedBlock(NamedTuple):
    """The product `after @ map @ before`, never multiplied out: a convolution takes no memory for its taps.

    `before` and `after` have about one entry for each live element. They pick those, and scale them.
    """

    after: ListedBlock
    shared: SharedMap
    before: ListedBlock
    is_transposed: bool = False  # whether the map's transpose stands in the middle

    @property
    def column_cost(self) -> int:
        return self.shared.map.column_cost

    @property
    def transposed(self) -> MappedBlock:
        return MappedBlock(self.before.transposed, self.shared, self.after.transposed, not self.is_transposed)

    @property
    def read_columns(self) -> Indices:
        return self.before.columns

    def on_rows(self, places: Indices, count: int) -> MappedBlock:
        """As for a `ListedBlock`. It keeps only the elements of the map's source that those rows read."""
        assert not self.is_transposed
        after = self.after.on_rows(places, count)
        is_read = self.shared.map.reads(np.bincount(after.columns, minlength=after.shape[1]) > 0, with_zeros=True)
        before = self.before.on_rows(np.where(is_read, np.arange(len(is_read)), -1), len(is_read))
        return MappedBlock(after, self.shared, before)

    def on_columns(self, places: Indices, count: int) -> MappedBlock:
        return self._replace(before=self.before.on_columns(places, count))

    def on(self, device: Device, dtype: str) -> Matrix:
        return _MappedMatrix(self, device, dtype)


LayerBlock: TypeAlias = ListedBlock | MappedBlock


@dataclass(frozen=True, eq=False)
class _MappedMatrix:
    """A `MappedBlock` behind the `@` of a matrix.

    A compiled loop does only the products of live elements, but in whole lanes. The map's own product does them all,
    and serves a few columns, an easy query, a map with no stencil, and PyTorch.
    """

    block: MappedBlock
    device: Device
    dtype: str

    def __matmul__(self, batch: Batch) -> Batch:
        stencil = None
        if self.device.is_host and self._is_worth_compiled_code(batch):
            stencil = self.block.shared.stencil(self.block.is_transposed, self.dtype)
        return self.by_stencil(stencil, batch) if stencil else self._by_map(batch)

    def _is_worth_compiled_code(self, batch: Array) -> bool:
        (after, shared, before, _), columns = self.block, batch.shape[1]
        live_share = min(len(after.rows) / after.shape[1], 1) * min(len(before.rows) / before.shape[0], 1)
        padded = columns + -columns % (_LANE_BYTES // batch.itemsize)
        compiled = live_share * shared.products * padded + _COMPILED_ROW_COST * (len(after.rows) + len(before.rows))
        plain = (shared.products + _PLAIN_CELL_COST * shared.map.column_cost) * (columns + _PLAIN_SETUP_COLUMNS)
        return compiled < plain and self.device.savings.justify_loading((plain - compiled) * _SECONDS_PER_COST)

    @cached_property
    def _ends(self) -> tuple[Matrix, Matrix]:
        return self.block.after.on(self.device, self.dtype), self.block.before.on(self.device, self.dtype)

    def _by_map(self, batch: Batch) -> Batch:
        (after, before), linear = self._ends, self.block.shared.typed(self.dtype)
        return after @ (linear.apply_transpose if self.block.is_transposed else linear.apply)(before @ batch)

    @cached_property
    def _sources(self) -> tuple[Array, Matrix | None]:
        """The live elements that the map reads, and the matrix that gives their rows unless the batch is just those."""
        elements, chosen = _live_columns(self.block.before.transposed, None)
        return elements, chosen and chosen.transposed.compiled(self.dtype)

    @cached_property
    def _targets(self) -> tuple[Array, Matrix | None]:
        stencil = self.block.shared.stencil(self.block.is_transposed, self.dtype)
        elements, chosen = _live_columns(self.block.after, stencil)
        return elements, chosen and chosen.compiled(self.dtype)

    def by_stencil(self, stencil: Stencil, batch: Array) -> Array:
        from relucid.kernels.convolution import convolve
        from relucid.kernels.sparse import in_lanes

        (sources, before), (targets, after) = self._sources, self._targets
        values = in_lanes(batch, stencil.weights.dtype)
        values = values if before is None else before @ values
        sums = convolve(stencil, np.array([0, len(sources)]), sources, values, np.array([0, len(targets)]), targets)
        return np.ascontiguousarray((sums if after is None else after @ sums)[:, : batch.shape[1]])


def _live_columns(block: ListedBlock, stencil: Stencil | None) -> tuple[Array, ListedBlock | None]:
    """The columns that have entries, as int32, and the block on those alone, or None if that is the identity.

    With a `stencil`, the columns are elements of its target, and those of one site follow each other.
    """
    if block.is_permutation:
        columns = block.columns[np.argsort(block.rows)]
        # A layer lists its open units and then its other sums, so it visits each site twice.
        if stencil is None or np.count_nonzero(np.diff(stencil.sites_of_targets(columns))) < 2 * stencil.target_sites:
            return columns.astype(np.int32), None
    columns = np.flatnonzero(np.bincount(block.columns))
    if stencil:
        columns = columns[np.argsort(stencil.sites_of_targets(columns), kind="stable")]
    places = numbered(columns, block.shape[1])[block.columns]
    return columns.astype(np.int32), ListedBlock(block.rows, places, block.values, (block.shape[0], len(columns)))


def load_products() -> None:
    """Compile the code that blocks multiply with, or load it from the cache."""
    one = ListedBlock(np.zeros(1, np.intp), np.zeros(1, np.intp), np.full(1, 2.0), (1, 1))
    block = MappedBlock(one, SharedMap(Dense(np.ones((1, 1)))), one)
    for dtype in ("float32", "float64"):
        stencil = block.shared.stencil(False, dtype)
        assert stencil
        _MappedMatrix(block, Device(), dtype).by_stencil(stencil, np.ones((1, 1)))


def numbered(chosen: Indices, count: int) -> Indices:
    """For each of `count` things, its place among the chosen, or -1."""
    places = np.full(count, -1)
    places[chosen] = np.arange(len(chosen))
    return places
