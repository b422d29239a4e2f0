"""A convolution in float32 by onnxruntime's kernels, which are quicker than patches and a matrix product.

Nothing is known of their rounding, so only the attack uses them. They take each column's elements side by side, and
give them so. NumPy's elementwise operators keep that order, so a batch is seldom copied between two convolutions.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from relucid.core.arrays import Array, Shape
from relucid.formats.onnx.runtime import quick_session
from relucid.ops.maps import Convolution


def in_the_runtime(convolution: Convolution, threads: int) -> Convolution:
    """The same map, on onnxruntime's kernels if ONNX's attributes can describe its windows."""
    windows = convolution.windows
    if any(-overhang >= stride for overhang, stride in zip(windows.overhang, windows.strides, strict=True)):
        return convolution
    return _RuntimeConvolution(convolution.weights, windows, convolution.transposed, threads)


class _Kernel:
    """One ONNX node with constant filters, from [element, batch] to the same. `shape` is [channel, *image]."""

    def __init__(self, kind: str, filters: Array, shape: Shape, threads: int, **attributes: Any) -> None:
        node = helper.make_node(kind, ["x", "filters"], ["y"], **attributes)
        images = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", *shape])
        result, weights = helper.make_empty_tensor_value_info("y"), numpy_helper.from_array(filters, "filters")
        graph = helper.make_graph([node], kind, [images], [result], [weights])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        self._session, self._shape = quick_session(model.SerializeToString(), threads), shape

    def __call__(self, vectors: Array) -> Array:
        images = np.ascontiguousarray(vectors.T).reshape(-1, *self._shape)
        try:
            (result,) = self._session.run(None, {"x": images})
        except Exception as error:  # onnxruntime's errors share no narrower base class
            if "alloc" in str(error).lower():
                raise MemoryError from None
            raise
        return result.reshape(len(images), -1).T


@dataclass(frozen=True, eq=False)
class _RuntimeConvolution(Convolution):
    threads: int = 1

    def _correlate(self, vectors: Array) -> Array:
        return self._correlation(vectors)

    def _spread(self, vectors: Array) -> Array:
        return self._spreading(vectors)

    def _kernel(self, kind: str, weights: Array, shape: Shape, pads: list[int], **attributes: Any) -> _Kernel:
        """`weights` has the axes of this map's own."""
        filters, windows = weights.reshape(-1, weights.shape[2], *self.windows.kernel), self.windows
        attributes |= {"group": len(weights), "strides": windows.strides, "dilations": windows.dilations, "pads": pads}
        return _Kernel(kind, filters, shape, self.threads, **attributes)

    @cached_property
    def _correlation(self) -> _Kernel:
        groups, _, inputs, _ = self.weights.shape
        return self._kernel("Conv", self.weights, (groups * inputs, *self.windows.image), self.windows.onnx_pads)

    @cached_property
    def _spreading(self) -> _Kernel:
        windows, (groups, outputs, _, _) = self.windows, self.weights.shape
        shape = groups * outputs, *windows.positions
        reaches = [(taps - 1) * dilation for taps, dilation in zip(windows.kernel, windows.dilations, strict=True)]
        other_pads = [reach - pad for reach, pad in zip(2 * reaches, windows.onnx_pads, strict=True)]
        if max(windows.strides) == 1 and min(other_pads) >= 0:  # then it is a Conv too, which has better kernels
            return self._kernel("Conv", self.weights.swapaxes(1, 2)[..., ::-1], shape, other_pads)
        unread = [max(-overhang, 0) for overhang in windows.overhang]
        return self._kernel("ConvTranspose", self.weights, shape, windows.onnx_pads, output_padding=unread)
