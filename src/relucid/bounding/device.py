"""Where batches are bounded. The bounding code is written once, on the array API; only matrices are made here."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Shape
from relucid.core.errors import InputError
from relucid.core.extras import require
from relucid.core.tensors import is_tensor

Batch: TypeAlias = Any  # an array on the device, with a column for each subproblem
Matrix: TypeAlias = Any  # `matrix @ batch` is a batch

_LOADING_SECONDS = 0.1  # a part of what Numba takes to load
_TINY_CELLS = 2**10  # up to here one call of BLAS is the quickest, whatever the entries are
_SMALL_CELLS = 2**17  # up to here a plain matrix is as quick, and spares loading Numba
_DENSE_SHARE = 0.3  # of cells that have an entry, from which a plain matrix is as quick
_THIN_FROM_SIZE, _THIN_ENTRIES = 2**15, 3  # a matrix this large is thin if it has so few entries for each row


@dataclass(frozen=True, eq=False)
class _Picking:
    """A matrix with at most one entry in each row. A row with none has the factor 0."""

    picks: Batch
    factors: Batch | None  # [row, 1], unless all are 1

    def __matmul__(self, batch: Batch) -> Batch:
        product = batch.index_select(0, self.picks) if is_tensor(batch) else batch.take(self.picks, axis=0)
        if self.factors is not None:
            product *= self.factors
        return product


@dataclass(eq=False)
class ForgoneSavings:
    """The seconds that compiled code would have saved so far, by estimate. An easy query ends before they add up."""

    seconds: float = 0.0

    def __reduce__(self) -> tuple[type[ForgoneSavings], tuple[float]]:
        """A process that is sent work has loaded that code already."""
        return ForgoneSavings, (math.inf,)

    def justify_loading(self, further_seconds: float) -> bool:
        self.seconds += further_seconds
        return self.seconds >= _LOADING_SECONDS


@dataclass(frozen=True)
class Device:
    """NumPy on the CPU."""

    savings: ForgoneSavings = field(default_factory=ForgoneSavings, compare=False, kw_only=True)

    is_host: ClassVar[bool] = True  # so compiled loops can work on a batch, and looking at one stalls nothing

    def batch_size(self, column_bytes: int) -> int:
        """Enough subproblems to fill the vector registers, and more while they are small and calls cost most."""
        return min(max(2**26 // column_bytes, 64), 256)

    @property
    def xp(self) -> Any:
        return np

    def put(self, array: Array, dtype: str) -> Batch:
        """A copy of an array, on the device."""
        return np.array(array, dtype, order="C")

    def get(self, batch: Batch) -> Array:
        return batch

    def matrix(self, rows: Indices, columns: Indices, values: Floats, shape: Shape, dtype: str) -> Matrix:
        """A matrix by its entries. Those in the same cell add up."""
        cells = shape[0] * shape[1]
        if cells > _TINY_CELLS and np.bincount(rows).max() == 1:
            picks, factors = np.zeros(shape[0], np.intp), np.zeros((shape[0], 1))
            picks[rows], factors[rows, 0] = columns, values
            return _Picking(self.put(picks, "int64"), None if (factors == 1).all() else self.put(factors, dtype))
        if cells <= max(_SMALL_CELLS, len(values) / _DENSE_SHARE):
            return self.put(np.bincount(rows * shape[1] + columns, values, cells).reshape(shape), dtype)
        return self._sparse(rows, columns, values, shape, dtype)

    def _sparse(self, rows: Indices, columns: Indices, values: Floats, shape: Shape, dtype: str) -> Matrix:
        if max(shape) >= _THIN_FROM_SIZE and len(values) <= _THIN_ENTRIES * max(shape):
            # Our kernel pads a batch to the width of its registers, which costs more here than it saves.
            from scipy.sparse import csr_array

            return csr_array((values.astype(dtype), (rows, columns)), shape=shape)
        from relucid.kernels.sparse import RowMatrix

        return RowMatrix.of(rows, columns, values.astype(dtype), shape[0])


@dataclass(frozen=True)
class TorchDevice(Device):
    """PyTorch. Every bound that closes a subproblem is computed in float64, which TF32 does not touch."""

    name: str

    is_host = False

    def batch_size(self, column_bytes: int) -> int:
        if self.name.startswith("cuda"):
            return min(2**32 // column_bytes, 4096)
        return super().batch_size(column_bytes)

    def __post_init__(self) -> None:
        require(f"the device {self.name}", "torch", "array-api-compat")
        import array_api_compat.torch  # noqa: F401
        import torch

        if self.name.startswith("cuda") and int(self.name[5:] or 0) >= torch.cuda.device_count():
            raise InputError(f"PyTorch finds no device {self.name}")

    @property
    def xp(self) -> Any:
        import array_api_compat.torch

        return array_api_compat.torch

    def put(self, array: Array, dtype: str) -> Batch:
        return self.xp.asarray(super().put(array, dtype), device=self.name)

    def get(self, batch: Batch) -> Array:
        return batch.cpu().numpy() if is_tensor(batch) else batch

    def _sparse(self, rows: Indices, columns: Indices, values: Floats, shape: Shape, dtype: str) -> Matrix:
        import torch

        cells = self.put(np.array([rows, columns]), "int64")
        with warnings.catch_warnings(action="ignore"):  # it calls compressed rows a beta
            return torch.sparse_coo_tensor(cells, self.put(values, dtype), shape).coalesce().to_sparse_csr()
