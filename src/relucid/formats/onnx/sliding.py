"""Import rules for operators that slide a window over an image: convolutions and pools."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from relucid.core.arrays import Array, Indices, Shape
from relucid.core.errors import InputError
from relucid.core.rounding import Reals
from relucid.formats.onnx.layers import matrix_product, signed_sum
from relucid.formats.onnx.values import Call, Constant, Tensor, Value, checked_size
from relucid.ops.maps import Convolution, Dense
from relucid.ops.maximum import MaxPool, candidates_in
from relucid.ops.views import AveragePool
from relucid.ops.windows import Windows


def _per_axis(call: Call, name: str, axes: int, default: int) -> Indices:
    return np.array(call.attributes.get(name) or [default] * axes)


def _tuple(numbers: Indices) -> Shape:
    return tuple(numbers.tolist())


def _geometry(call: Call, kernel: Shape) -> tuple[Indices, Indices, Indices, Indices]:
    """Strides, dilations, the kernel's span, and the pads as [leading or trailing, axis]."""
    strides, dilations = (_per_axis(call, name, len(kernel), 1) for name in ("strides", "dilations"))
    pads = _per_axis(call, "pads", 2 * len(kernel), 0).reshape(2, -1)
    if (pads < 0).any():
        raise InputError("a pad is negative")
    return strides, dilations, (np.array(kernel) - 1) * dilations + 1, pads


def _halved(call: Call, total: Indices) -> Indices:
    smaller, larger = total // 2, total - total // 2
    return np.array([smaller, larger] if call.attributes.get("auto_pad") == "SAME_UPPER" else [larger, smaller])


def windows_of(call: Call, image: Shape, kernel: Shape) -> tuple[Windows, Indices]:
    strides, dilations, span, pads = _geometry(call, kernel)
    size = np.array(image)
    if call.attributes.get("auto_pad", "").startswith("SAME"):
        pads = _halved(call, np.maximum((-(-size // strides) - 1) * strides + span - size, 0))
    room = size + pads.sum(axis=0) - span
    positions = room // strides + 1
    if call.attributes.get("ceil_mode"):
        positions = -(-room // strides) + 1
        positions -= (positions - 1) * strides >= size + pads[0]  # no window starts in the trailing padding
    if (positions < 1).any():
        raise InputError(f"the kernel {list(kernel)} does not fit in the image {list(image)}")
    checked_size(list(size + pads.sum(axis=0)))
    return Windows(image, kernel, _tuple(strides), _tuple(dilations), _tuple(pads[0]), _tuple(positions)), pads


def _with_bias(call: Call, result: Tensor) -> Tensor:
    if not call.has(2):
        return result
    bias = call.builder.move([call.value(2)], lambda each: each.reshape(-1, *[1] * (len(result.shape) - 2)))
    return signed_sum(call.builder, [result, bias], [1, 1])


def _convolve(call: Call, windows: Windows, transposed: bool) -> Value:
    x, weights, groups = call.tensor(0), call.constant(1).reals, call.attributes.get("group", 1)
    outer, inner, *kernel = weights.value.shape
    samples = x.shape[0]
    consumed, produced = (outer, inner * groups) if transposed else (inner * groups, outer)
    if x.shape[1] != consumed:
        raise InputError(f"the input has {x.shape[1]} channels and the weights need {consumed}")
    shape = (samples, produced, *(windows.image if transposed else windows.positions))
    if (samples, groups, transposed) == (1, 1, False) and windows.covers_once:
        result = call.builder.linear(x, Dense, weights.rearranged(lambda array: array.reshape(outer, -1)), shape)
    else:
        # Several samples in one input are so many more groups.
        filters = weights.rearranged(
            lambda array: np.tile(array.reshape(groups, -1, inner, math.prod(kernel)), (samples, 1, 1, 1))
        )
        result = call.builder.linear(x, partial(Convolution, windows=windows, transposed=transposed), filters, shape)
    return _with_bias(call, result)


def _conv_by_patches(call: Call) -> Value:
    """For a kernel that depends on the input: a product of the kernel with the image's patches."""
    builder, image, kernel, groups = call.builder, call.value(0), call.value(1), call.attributes.get("group", 1)
    (samples, channels, *size), (produced, inner, *taps) = image.shape, kernel.shape
    if channels != inner * groups:
        raise InputError(f"the input has {channels} channels and the weights need {inner * groups}")
    strides, _, span, _ = _geometry(call, tuple(taps))
    if call.attributes.get("auto_pad", "").startswith("SAME") and (strides > span).any():
        raise InputError("onnxruntime departs from the standard where a stride exceeds the kernel; give explicit pads")
    windows, _ = windows_of(call, tuple(size), tuple(taps))
    checked_size([samples, channels, *taps, *windows.positions])
    under = windows.pixels_under  # [tap, position], and negative on the padding

    def patches_of(pixels: Array, zero: Array) -> Array:
        patches = np.where(under < 0, zero, pixels.reshape(samples, channels, -1)[..., np.maximum(under, 0)])
        return patches.reshape(samples, groups, -1, under.shape[1])

    patches = builder.move([image, Constant(np.zeros(()))], patches_of)
    filters = builder.move([kernel], lambda weights: weights.reshape(groups, produced // groups, -1))
    products = matrix_product(builder, filters, patches)
    return _with_bias(call, Tensor(products.node, products.index.reshape(samples, produced, *windows.positions)))


def _conv(call: Call) -> Value:
    if isinstance(call.value(1), Tensor):
        return _conv_by_patches(call)
    windows, _ = windows_of(call, call.tensor(0).shape[2:], call.constant(1).shape[2:])
    return _convolve(call, windows, transposed=False)


def _conv_transpose(call: Call) -> Value:
    positions, kernel = call.tensor(0).shape[2:], call.constant(1).shape[2:]
    strides, dilations, span, pads = _geometry(call, kernel)
    full = (np.array(positions) - 1) * strides + span + _per_axis(call, "output_padding", len(kernel), 0)
    image = full - pads.sum(axis=0)
    if "output_shape" in call.attributes:
        image = np.array(call.attributes["output_shape"][-len(kernel) :])
        pads = _halved(call, np.maximum(full - image, 0))
    elif call.attributes.get("auto_pad", "").startswith("SAME"):
        image = np.minimum(full, positions * strides)
        pads = _halved(call, full - image)
    windows = Windows(_tuple(image), kernel, _tuple(strides), _tuple(dilations), _tuple(pads[0]), positions)
    return _convolve(call, windows, transposed=True)


def _pool_windows(call: Call) -> tuple[Windows, Indices, Shape]:
    """The geometry, the pads, and the output's shape."""
    x = call.tensor(0)
    windows, pads = windows_of(call, x.shape[2:], tuple(call.attributes["kernel_shape"]))
    shape = (*x.shape[:2], *windows.positions)
    checked_size([*shape, *windows.kernel])
    if (windows.pixels_under < 0).all(axis=0).any():
        raise InputError("a window lies wholly in the padding")
    return windows, pads, shape


def _max_pool(call: Call) -> Value:
    x, builder = call.tensor(0), call.builder
    windows, _, shape = _pool_windows(call)
    if builder.is_whole(x):
        return builder.maximum(MaxPool(windows, x.index.size), x.node, shape)
    candidates = x.index.ravel()[candidates_in(windows, shape[0] * shape[1])]
    return builder.largest(Tensor(x.node, candidates.reshape(*shape, -1)))


def average_pool(call: Call, counts_overhang: bool = False) -> Value:
    """`count_include_pad` counts the stated padding. With `counts_overhang`, it also counts what ceil_mode adds."""
    x = call.tensor(0)
    windows, pads, shape = _pool_windows(call)
    counts = (windows.pixels_under >= 0).sum(axis=0)
    if call.attributes.get("count_include_pad") and counts_overhang:
        counts[:] = math.prod(windows.kernel)
    elif call.attributes.get("count_include_pad"):
        padded = replace(windows, image=_tuple(windows.image + pads.sum(axis=0)), leading_pads=(0,) * pads.shape[1])
        counts = (padded.pixels_under >= 0).sum(axis=0)
    weights = Reals.of(counts).reciprocal()
    channels = Tensor(x.node, x.index.reshape(-1, *windows.image))
    return call.builder.through_view(channels, partial(AveragePool, windows=windows), weights, shape)


RULES: dict[str, Callable[[Call], Value | list[Value]]] = {
    "AveragePool": average_pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _max_pool,
}
