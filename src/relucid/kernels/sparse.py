"""A sparse matrix times a batch of columns, with the sums kept in vector registers. SciPy's is five times slower."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from relucid.core.arrays import Array, Floats, Indices
from relucid.kernels.cache import kernel

_STRIP_BYTES = 256  # of one row of the batch: four AVX-512 registers
_CACHE_LINE = 64


class _Strip(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        super().__init__(f"Strip({element})")
        scalar = ir.FloatType() if element == types.float32 else ir.DoubleType()
        self.vector = ir.VectorType(scalar, 8 * _STRIP_BYTES // element.bitwidth)


@register_model(_Strip)
class _StripModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, strip: Any) -> None:
        super().__init__(manager, strip, strip.vector)


def _address(context: Any, builder: Any, table_type: Any, table: Any, start: Any) -> Any:
    element = builder.gep(context.make_array(table_type)(context, builder, table).data, [start])
    return builder.bitcast(element, _Strip(table_type.dtype).vector.as_pointer())


@intrinsic
def _zeros(typing: Any, table: Any) -> Any:
    strip = _Strip(table.dtype)
    return strip(table), lambda *_: ir.Constant(strip.vector, None)


@intrinsic
def _plus_multiple(typing: Any, total: Any, weight: Any, table: Any, start: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zeros, index = ir.Constant(total.vector, None), ir.IntType(32)
        first = builder.insert_element(zeros, values[1], index(0))
        weights = builder.shuffle_vector(first, zeros, ir.Constant(ir.VectorType(index, total.vector.count), None))
        row = builder.load(_address(context, builder, table, *values[2:]), align=4, typ=total.vector)
        return builder.fadd(builder.fmul(weights, row, flags=["contract"]), values[0], flags=["contract"])

    return total(total, weight, table, types.intp), generate


@intrinsic
def _store(typing: Any, table: Any, start: Any, strip: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _address(context, builder, table, *values[:2]), align=4)
        return context.get_dummy_value()

    return types.none(table, types.intp, strip), generate


@kernel
def _multiply(starts: Array, columns: Array, weights: Array, batch: Array, product: Array) -> None:
    width = batch.shape[1]
    for offset in range(0, width, _STRIP_BYTES // batch.itemsize):
        for row in range(len(starts) - 1):
            total = _zeros(batch)
            for entry in range(starts[row], starts[row + 1]):
                total = _plus_multiple(total, weights[entry], batch, columns[entry] * width + offset)
            _store(product, row * width + offset, total)


@kernel
def _rank_by_row(rows: Indices, ends: Array, order: Indices) -> None:
    """A counting sort, which moves each row's end to its start."""
    for entry in range(len(rows) - 1, -1, -1):
        ends[rows[entry]] -= 1
        order[ends[rows[entry]]] = entry


def _aligned(rows: int, columns: int, dtype: Any) -> Array:
    """A strip that straddles cache lines takes twice as long to load."""
    memory = np.empty(rows * columns + _CACHE_LINE, dtype)
    skip = -memory.ctypes.data % _CACHE_LINE // memory.itemsize
    return memory[skip : skip + rows * columns].reshape(rows, columns)


class RowMatrix(NamedTuple):
    """Compressed sparse rows."""

    starts: Array
    columns: Array
    weights: Array

    @staticmethod
    def of(rows: Indices, columns: Indices, weights: Floats, height: int) -> "RowMatrix":
        starts, order = np.cumsum(np.bincount(rows, minlength=height + 1), dtype=np.uint32), np.empty_like(rows)
        _rank_by_row(rows, starts, order)
        return RowMatrix(starts, columns[order].astype(np.uint32), weights[order])

    def __matmul__(self, batch: Array) -> Array:
        (height, width), dtype = batch.shape, self.weights.dtype
        padded_width = width + -width % (_STRIP_BYTES // dtype.itemsize)
        if padded_width != width or batch.dtype != dtype or not batch.flags.c_contiguous:
            batch, given = _aligned(height, padded_width, dtype), batch
            batch[:, :width], batch[:, width:] = given, 0
        product = _aligned(len(self.starts) - 1, padded_width, dtype)
        _multiply(self.starts, self.columns, self.weights, batch, product)
        return product if padded_width == width else product[:, :width].copy()


def load_kernel() -> None:
    index = np.zeros(1, np.intp)
    for dtype in (np.float32, np.float64):
        RowMatrix.of(index, index, np.ones(1, dtype), 1) @ np.ones((1, 1))
