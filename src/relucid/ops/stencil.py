"""The linear maps that are stencils, which is the form that compiled loops apply."""

from __future__ import annotations

import numpy as np

from relucid.core.arrays import Indices
from relucid.core.stencil import Stencil
from relucid.ops.maps import Convolution, Dense, LinearMap
from relucid.ops.views import AveragePool
from relucid.ops.windows import Windows


def has_stencil(linear: LinearMap) -> bool:
    if isinstance(linear, AveragePool):
        return linear.view.is_whole and bool(np.ptp(linear.weights) == 0)
    return isinstance(linear, Dense | Convolution)


def stencil_of(linear: LinearMap, transposed: bool, dtype: str) -> Stencil | None:
    """A map or its transpose as a stencil in this number type, or None if it has no such form."""
    if isinstance(linear, Dense):
        weights, tables = linear.weights[None, :, :, None], [np.zeros((1, 1), np.intp)] * 2
    elif isinstance(linear, Convolution):
        weights, tables = linear.weights, _tables(linear.windows)
        transposed = transposed != linear.transposed
    elif isinstance(linear, AveragePool) and has_stencil(linear):
        tables = _tables(linear.windows)
        weights = np.full((len(linear.view.index), 1, 1, tables[0].shape[1]), linear.weights.flat[0])
    else:
        return None
    reads, feeds = (np.ascontiguousarray(table, np.int32) for table in (tables[::-1] if transposed else tables))
    axes = (0, 2, 3, 1) if transposed else (0, 1, 3, 2)
    weights = np.ascontiguousarray(weights.transpose(axes), dtype)
    weights.flags.writeable = False  # a model's own may be so, and Numba would compile anew for the other kind
    return Stencil(weights, reads, feeds)


def _tables(windows: Windows) -> list[Indices]:
    return [windows.pixels_under.T, windows.positions_over.T]
