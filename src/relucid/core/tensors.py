"""What lets one piece of code compute on NumPy arrays and on PyTorch tensors, which may be on a GPU.

Such code calls functions through `xp = namespace(batch)`, and holds each array of its own as a `DeviceConstant`.
PyTorch is imported only once a tensor has been seen.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

Method = TypeVar("Method", bound=Callable[..., Any])


def is_tensor(batch: Any) -> bool:
    return hasattr(batch, "__torch_function__")


def namespace(batch: Any) -> Any:
    """NumPy, or the array API on PyTorch."""
    if not is_tensor(batch):
        return np
    import array_api_compat.torch

    return array_api_compat.torch


def elementwise(method: Method) -> Method:
    """Let a method that applies NumPy's elementwise functions to its first argument take a tensor for that too."""

    @wraps(method)
    def on_either(self: Any, x: Any, *numbers: float) -> Any:
        if not is_tensor(x):
            return method(self, x, *numbers)
        from relucid.core.ufuncs import TensorAsArray

        return method(self, TensorAsArray(x, x.dtype), *numbers).tensor

    return cast("Method", on_either)


def is_out_of_memory(error: Exception) -> bool:
    """Whether NumPy, PyTorch or one of its devices could not allocate an array."""
    is_on_the_host = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError" or is_on_the_host


class DeviceConstant:
    """A NumPy array or a SciPy sparse one, which is copied to a device only the first time that it is needed there."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self._copies: dict[tuple[Any, Any], Any] = {}

    def __reduce__(self) -> tuple[type[DeviceConstant], tuple[Any]]:
        """The copies stay in this process."""
        return DeviceConstant, (self._array,)

    def like(self, batch: Any) -> Any:
        """For a tensor, the numbers on its device and rounded to its type. For a NumPy array, as they are."""
        return self._copy(batch.device, batch.dtype) if is_tensor(batch) else self._array

    def beside(self, batch: Any) -> Any:
        """The same for indices and masks, which keep their own type."""
        return self._copy(batch.device, None) if is_tensor(batch) else self._array

    def _copy(self, device: Any, dtype: Any) -> Any:
        if (device, dtype) not in self._copies:
            self._copies[device, dtype] = _as_tensor(self._array, device, dtype)
        return self._copies[device, dtype]


def _as_tensor(array: Any, device: Any, dtype: Any) -> Any:
    import torch

    if isinstance(array, np.ndarray):
        return torch.asarray(array.copy(order="C"), dtype=dtype, device=device)
    rows = array.tocsr().sorted_indices()
    starts, columns = (_as_tensor(part, device, torch.int64) for part in (rows.indptr, rows.indices))
    with warnings.catch_warnings(action="ignore"):  # it calls compressed rows a beta
        return torch.sparse_csr_tensor(starts, columns, _as_tensor(rows.data, device, dtype), rows.shape)
