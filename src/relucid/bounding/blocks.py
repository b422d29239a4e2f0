"""The two forms of a block: the linear map from one layer's variables to a later layer's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from relucid.bounding.device import Batch, Device, Matrix
from relucid.core.arrays import Floats, Indices, Shape
from relucid.ops.maps import LinearMap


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

    def on(self, device: Device, dtype: str) -> list[Matrix]:
        """The block and its transpose."""
        return device.matrices(*self, dtype)


class MappedBlock(NamedTuple):
    """A linear map as it is. It is matrix-free: a convolution takes no memory for its taps."""

    map: LinearMap

    @property
    def column_cost(self) -> int:
        return self.map.column_cost

    def on(self, device: Device, dtype: str) -> list[Matrix]:
        typed = self.map.with_weights(self.map.weights.astype(dtype, copy=False))
        return [_MapOnDevice(typed, is_transposed, device, dtype) for is_transposed in (False, True)]


LayerBlock: TypeAlias = ListedBlock | MappedBlock


@dataclass(frozen=True, eq=False)
class _MapOnDevice:
    """A map or its transpose, behind the `@` of a matrix. Maps compute in NumPy, whichever device holds the batch."""

    map: LinearMap
    is_transposed: bool
    device: Device
    dtype: str

    def __matmul__(self, batch: Batch) -> Batch:
        vectors = self.device.get(batch)
        product = self.map.apply_transpose(vectors) if self.is_transposed else self.map.apply(vectors)
        return self.device.put(product, self.dtype)
