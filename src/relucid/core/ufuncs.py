"""Elementwise code that is written for NumPy, run on a PyTorch tensor where that lies. See `tensors.elementwise`."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

_OTHER_NAMES = {"power": "pow", "rint": "round", "equal": "eq"}  # PyTorch's, where they are not NumPy's


class TensorAsArray(np.lib.mixins.NDArrayOperatorsMixin):
    """A tensor that takes Python's operators, the ufuncs of NumPy and SciPy, `np.where` and `np.clip`."""

    def __init__(self, tensor: Any, dtype: Any) -> None:
        """`dtype` is the type that the numbers beside it get. A mask keeps that of the tensor it came from."""
        self.tensor, self.dtype = tensor, dtype

    def astype(self, dtype: Any) -> TensorAsArray:
        return TensorAsArray(self.tensor.to(dtype), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any) -> Any:
        return self._call(ufunc.__name__, arguments) if method == "__call__" else NotImplemented

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        is_known = function in (np.where, np.clip) and not options
        return self._call(function.__name__, arguments) if is_known else NotImplemented

    def _call(self, name: str, arguments: tuple[Any, ...]) -> TensorAsArray:
        name = _OTHER_NAMES.get(name, name)
        function = getattr(torch, name, None) or getattr(torch.special, name)
        return TensorAsArray(function(*map(self._as_tensor, arguments)), self.dtype)

    def _as_tensor(self, argument: Any) -> Any:
        if isinstance(argument, TensorAsArray):
            return argument.tensor
        return torch.full((), argument, dtype=self.dtype, device=self.tensor.device)
