"""A `torch.nn.Module` as an ONNX model."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from relucid.core.errors import InputError
from relucid.core.extras import require
from relucid.formats.onnx.values import checked_size

if TYPE_CHECKING:
    from torch.nn import Module

_HOW = "call load_network with its input_shape, batch included, or with an example"


def is_module(source: object) -> bool:
    """Whoever has one has imported PyTorch, so nobody else waits for that."""
    torch = sys.modules.get("torch")  # None also where its import is blocked
    return torch is not None and isinstance(source, torch.nn.Module)


def _inferred_shape(module: Module) -> Sequence[int]:
    import torch

    layers = (each for each in module.modules() if next(each.parameters(recurse=False), None) is not None)
    if not isinstance(first := next(layers, None), torch.nn.Linear):
        raise InputError(f"the module does not start with a Linear layer, so {_HOW}")
    return 1, first.in_features


def _inputs(module: Module, input_shape: Sequence[int] | None, example: Any) -> tuple[Any, ...]:
    """The example inputs for the export, on the device of the module's weights.

    They get the weights' type too, unless they are tensors of integers or truths.
    """
    import torch

    if example is None:
        shape = _inferred_shape(module) if input_shape is None else input_shape
        if not all(isinstance(length, int | np.integer) and length > 0 for length in shape):
            raise InputError("the input_shape must hold positive whole numbers")
        example = torch.zeros(checked_size(shape)).reshape(tuple(shape))
    elif input_shape is not None:
        raise InputError("give the module's input_shape or an example, not both")
    like = next(
        (each for each in (*module.parameters(), *module.buffers()) if each.is_floating_point()), torch.zeros(())
    )

    def fitted(given: Any) -> Any:
        if isinstance(given, torch.Tensor) and not given.is_floating_point():
            return given.to(like.device)
        return torch.as_tensor(given).to(like)

    return tuple(map(fitted, example if isinstance(example, tuple) else (example,)))


@contextmanager
def _quietly_in_inference(module: Module) -> Iterator[None]:
    import logging

    modes = {each: each.training for each in module.modules()}
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    try:
        module.eval()
        logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
        for each, mode in modes.items():
            each.training = mode


def exported(module: Module, input_shape: Sequence[int] | None = None, example: Any = None) -> onnx.ModelProto:
    """The module through `torch.export`, which refuses a branch on the input's values.

    Tracing would follow one side.
    """
    import torch

    require("a PyTorch module", "onnxscript")
    inputs = _inputs(module, input_shape, example)
    try:
        with _quietly_in_inference(module):
            return torch.onnx.export(module, inputs, dynamo=True, verbose=False).model_proto
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        shapes = ", ".join(str(list(each.shape)) for each in inputs)
        advice = f"; {_HOW}" if input_shape is None and example is None else ""
        raise InputError(f"PyTorch cannot export the module on an input of shape {shapes}: {cause}{advice}") from error
