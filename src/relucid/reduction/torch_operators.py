"""A graph's operators on PyTorch tensors, by the quickest kernels that have a gradient.

The batch comes first. The other axes of an argument may be in any shape that has its elements in order.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.nn import functional

from relucid.core.arrays import Array, Indices, Shape
from relucid.formats.writers.layout import compact, convolution_shapes, pool_shapes
from relucid.ops import Activation, Maximum, Operator
from relucid.ops.maps import Convolution, LinearMap, Sparse
from relucid.ops.product import Product
from relucid.ops.torch_convolution import correlate, spread

Tensor: TypeAlias = Any
Function: TypeAlias = Callable[[Tensor], Tensor]

_SMALL_MATRIX = 2**16  # cells; multiplying by all of them is quicker than picking out the entries
_CELLS_PER_ENTRY = 32  # likewise, for a matrix of any size


def tensor(array: Array) -> Tensor:
    return torch.tensor(np.ascontiguousarray(array), dtype=torch.float32)


def shaped(x: Tensor, shape: Shape) -> Tensor:
    """A tensor that has the shape already is left alone, and so keeps its order in memory."""
    return x if x.shape[1:] == shape else x.reshape(len(x), *shape)


def gathered(x: Tensor, table: Indices) -> Tensor:
    """[batch, *table.shape]: the elements at these positions."""
    return x.flatten(1).index_select(1, torch.from_numpy(table.ravel().copy())).view(len(x), *table.shape)


def _channels_last(images: Tensor) -> Tensor:
    """Convolutions and pools on few channels are about twice as quick in this order."""
    return images.contiguous(memory_format=torch.channels_last) if images.ndim == 4 else images


def convolved(x: Tensor, filters: Tensor, convolution: Convolution) -> Tensor:
    kernel = spread if convolution.transposed else correlate
    images = shaped(x, convolution_shapes(convolution)[1])
    if filters.ndim == 4:  # unlike `contiguous`, this marks the order even where there is one channel
        filters = filters.to(memory_format=torch.channels_last)
    return kernel(_channels_last(images), filters, convolution.windows, len(convolution.weights))


def _pooled(x: Tensor, op: Maximum) -> Tensor:
    windows = op.windows
    if windows and len(windows.image) == 2 and not any(windows.onnx_pads):
        shape, source_shape = pool_shapes(windows, op.source_size)
        images = _channels_last(shaped(x, source_shape))
        largest = functional.max_pool2d(images, windows.kernel, windows.strides, dilation=windows.dilations)
        if largest.shape[1:] == shape:
            return largest
    return gathered(x, op.groups).max(2).values


def factors(x: Tensor, y: Tensor, op: Product) -> tuple[Tensor, Tensor]:
    """The two stacks of matrices that a product multiplies."""
    left, right = (
        shaped(each, view.index.shape) if view.is_whole else gathered(each, view.index)
        for each, view in ((x, op.left), (y, op.right))
    )
    return left, right


def multiplied(left: Tensor, right: Tensor) -> Tensor:
    return left * right if left.shape[-1] == 1 else left @ right


class FixedMap:
    """A linear map that is not trained. Its results have the `shape`."""

    def __init__(self, linear: LinearMap, shape: Shape) -> None:
        self._linear, self._shape = linear, shape
        self._scale = self._matrix = None
        if linear.is_diagonal:
            self._scale, self._is_identity = tensor(compact(linear.weights, shape)), (linear.weights == 1).all()
        elif math.prod(linear.shape) <= _SMALL_MATRIX:
            self._matrix = tensor(linear.apply(np.eye(linear.shape[1])).T)

    @cached_property
    def absolute(self) -> FixedMap:
        return FixedMap(self._linear.with_weights(np.abs(self._linear.weights)), self._shape)

    def __call__(self, x: Tensor) -> Tensor:
        if self._scale is not None:
            return shaped(x, self._shape) if self._is_identity else shaped(x, self._shape) * self._scale
        rows = x.flatten(1)
        return shaped(_ByMap.apply(rows, self._linear) if self._matrix is None else rows @ self._matrix, self._shape)


class TrainedEntries:
    """Like a `FixedMap`, for a sparse map whose entries a function gives anew each time."""

    def __init__(self, linear: Sparse, shape: Shape, entries: Callable[[], Tensor]) -> None:
        self._linear, self._shape, self.entries = linear, shape, entries

    @property
    def absolute(self) -> TrainedEntries:
        return TrainedEntries(self._linear, self._shape, lambda: self.entries().abs())

    def __call__(self, x: Tensor) -> Tensor:
        linear = self._linear
        rows, columns = torch.tensor(linear.rows), torch.tensor(linear.columns)
        if math.prod(linear.shape) <= _CELLS_PER_ENTRY * len(rows):
            matrix = torch.zeros(linear.shape).index_put((rows, columns), self.entries(), accumulate=True)
            return shaped(functional.linear(x.flatten(1), matrix), self._shape)
        products = gathered(x, linear.columns) * self.entries()
        return shaped(torch.zeros(len(x), linear.outputs).index_add(1, rows, products), self._shape)


def _in_numpy(function: Callable[..., Array], *batches: Tensor) -> Tensor:
    """Apply a function that takes and gives [element, batch]."""
    return tensor(function(*(np.ascontiguousarray(each.detach().flatten(1).numpy().T) for each in batches)).T)


class _ByMap(torch.autograd.Function):  # type: ignore[misc]
    """Any linear map, by its own `apply` and `apply_transpose`."""

    @staticmethod
    def forward(context: Any, rows: Tensor, linear: LinearMap) -> Tensor:
        context.linear = linear
        return _in_numpy(linear.apply, rows)

    @staticmethod
    def backward(context: Any, on_output: Tensor) -> tuple[Tensor, None]:
        return _in_numpy(context.linear.apply_transpose, on_output), None


class _ThroughNumPy(torch.autograd.Function):  # type: ignore[misc]
    """Any operator of one argument, by its own `evaluate` and `gradient`."""

    @staticmethod
    def forward(context: Any, x: Tensor, op: Operator) -> Tensor:
        context.op = op
        context.save_for_backward(x)
        return _in_numpy(op.evaluate, x)

    @staticmethod
    def backward(context: Any, on_output: Tensor) -> tuple[Tensor, None]:
        (x,) = context.saved_tensors
        on_x = _in_numpy(lambda source, weights: context.op.gradient([source], weights, 0.0)[0], x, on_output)
        return on_x.view(x.shape), None


def _clip(x: Tensor, least: Any, most: Any) -> Tensor:
    """A limit of "" is left out."""
    return functional.hardtanh(x, -math.inf if least == "" else least, math.inf if most == "" else most)


# By the ONNX operator that an activation is written as. They take its inputs and its attributes.
_KERNELS: dict[str, Callable[..., Tensor]] = {
    "Clip": _clip,
    "Gelu": functional.gelu,
    "HardSwish": functional.hardswish,
    "LeakyRelu": lambda x, alpha: functional.leaky_relu(x, alpha),
    "Pow": torch.pow,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
}


@lru_cache(256)
def _kernel_of(op: Activation) -> Function | None:
    """PyTorch's own, if the activation is one ONNX operator that has one. That is several times as quick."""
    nodes: list[tuple[str, tuple[str | float, ...], dict[str, float | str]]] = []

    def emit(kind: str, /, *inputs: str | float, **attributes: float | str) -> str:
        nodes.append((kind, inputs[1:], attributes))
        return kind

    if op.is_continuous:
        op.write_onnx(emit, "x")
    if len(nodes) != 1 or nodes[0][0] not in _KERNELS:
        return None
    kind, numbers, attributes = nodes[0]
    return lambda x: _KERNELS[kind](x, *numbers, **attributes)


def evaluated(op: Operator, *sources: Tensor) -> Tensor:
    """The result of any operator that is not affine. An activation keeps its argument's shape."""
    x = sources[0]
    if activation := op.as_activation:
        kernel = _kernel_of(activation)
        return kernel(x) if kernel else _ThroughNumPy.apply(x, op).view(x.shape)
    if maximum := op.as_maximum:
        return _pooled(x, maximum)
    if product := op.as_product:
        return multiplied(*factors(x, sources[1], product))
    return _ThroughNumPy.apply(x, op)
