"""PyTorch's CPU, made as strict as a GPU."""

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_UPLOADS = {"asarray", "as_tensor", "tensor"}
_DOWNLOADS = {"cpu", "item", "tolist", "__bool__", "__float__", "__int__", "__index__"}


def _arrays_in(arguments):
    for argument in arguments:
        if isinstance(argument, list | tuple):
            yield from _arrays_in(argument)
        elif isinstance(argument, np.ndarray):
            yield argument


class LikeAGpu(TorchFunctionMode):
    """Within it, tensors and NumPy arrays do not mix. It lists the size of each explicit copy, in either direction."""

    def __init__(self):
        super().__init__()
        self.uploads, self.downloads, self._on_host = [], [], None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        arrays = list(_arrays_in([*args, *kwargs.values()]))
        if name in _UPLOADS:
            self.uploads += [array.size for array in arrays]
        elif arrays:
            raise AssertionError(f"{name} mixes a tensor with a NumPy array")
        if name in ("__array__", "numpy") and args[0] is not self._on_host:
            raise AssertionError("a tensor is turned into a NumPy array without a copy to the host")
        result = function(*args, **kwargs)
        if name in _DOWNLOADS:
            self.downloads.append(args[0].numel())
        if name == "cpu":
            self._on_host = result = torch.clone(result)
        return result
