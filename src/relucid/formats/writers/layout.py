"""What a graph of flat vectors has forgotten: which nodes are images, and which operators are pools."""

from __future__ import annotations

import math

import numpy as np

from relucid.core.arrays import Array, Indices, Shape
from relucid.formats.onnx.values import checked_size
from relucid.graph.graph import INPUT, Graph, Node
from relucid.ops import Affine, Maximum
from relucid.ops.maps import Convolution, LinearMap, Sparse
from relucid.ops.windows import Windows


def convolution_shapes(convolution: Convolution) -> tuple[Shape, Shape]:
    """Of its output and of its input, each as [channel, *image]."""
    groups, outputs, inputs, _ = convolution.weights.shape
    shapes = (groups * outputs, *convolution.windows.positions), (groups * inputs, *convolution.windows.image)
    return shapes[::-1] if convolution.transposed else shapes


def overhang(windows: Windows) -> Indices:
    """How far the last window reaches past the image's end, on each axis. It is negative where it stops short."""
    reach = (np.array(windows.positions) - 1) * windows.strides + (np.array(windows.kernel) - 1) * windows.dilations
    return reach + 1 - windows.leading_pads - windows.image


def is_diagonal(linear: LinearMap) -> bool:
    return isinstance(linear, Sparse) and linear.is_diagonal


def row_table(linear: Sparse) -> tuple[Indices, Array]:
    """[output, term] columns and weights. A short row is filled up with its first column and weights of zero."""
    order, counts = linear.rows.argsort(kind="stable"), np.bincount(linear.rows, minlength=linear.outputs)
    shape = linear.outputs, max(linear.fan_in, 1)
    checked_size(shape)
    is_entry = np.arange(shape[1]) < counts[:, None]
    columns, weights = np.zeros(shape, np.intp), np.zeros(shape)
    columns[is_entry], weights[is_entry] = linear.columns[order], linear.weights[order]
    return np.where(is_entry, columns, columns[:, :1]), weights


def stored_weights(linear: LinearMap) -> tuple[Array, int]:
    """The weights as a model holds them, and the axis that counts output channels."""
    if isinstance(linear, Convolution):
        return linear.weights.reshape(-1, linear.weights.shape[2], *linear.windows.kernel), int(linear.transposed)
    return row_table(linear)[1] if isinstance(linear, Sparse) else linear.weights, 0


def pool_windows(groups: Indices, source: Shape) -> Windows | None:
    """The sliding window that reads just these groups of elements from an image of shape `source`, if any does."""
    channels, *image = source
    if not image or len(groups) % channels or groups[: len(groups) // channels].max() >= math.prod(image):
        return None
    axes = [_window_axis(places) for places in np.unravel_index(groups[: len(groups) // channels], image)]
    windows = Windows(tuple(image), *zip(*axes, strict=True))
    beyond = overhang(windows)
    fits = (beyond < windows.kernel) & (-beyond < windows.strides) & (np.array(windows.leading_pads) < windows.kernel)
    if not fits.all() or channels * math.prod(windows.positions) != len(groups):
        return None
    table = windows.table(channels).transpose(0, 2, 1).reshape(len(groups), -1)
    starts = np.arange(len(groups))[:, None] * math.prod(source)
    return windows if np.array_equal(np.unique((starts + table)[table >= 0]), np.unique(starts + groups)) else None


def _window_axis(places: Indices) -> tuple[int, int, int, int, int]:
    """A guess at the kernel, stride, dilation, leading pad and number of positions."""
    ends = np.unique(np.column_stack([places.min(axis=1), places.max(axis=1)]), axis=0)
    dilation = int(np.gcd.reduce(places - places[:, :1], axis=None)) or 1
    reach = int(np.diff(ends).max())
    stride = int(np.diff(ends, axis=0).max(initial=0)) or reach + 1
    return reach // dilation + 1, stride, dilation, max(reach - int(ends[0, 1]), 0), len(ends)


def average_windows(linear: LinearMap, source: Shape) -> Windows | None:
    """The window of the average pool that this map is, if it is one."""
    if not isinstance(linear, Sparse) or linear.fan_in < 2:
        return None
    if not np.array_equal(linear.weights, 1 / np.bincount(linear.rows)[linear.rows]):
        return None
    is_plain = len(np.unique(linear.rows * linear.inputs + linear.columns)) == len(linear.rows)
    windows = pool_windows(row_table(linear)[0], source) if is_plain and np.bincount(linear.rows).all() else None
    return windows if windows and set(windows.dilations) == {1} else None


def output_shape(linear: LinearMap, source: Shape) -> Shape:
    if isinstance(linear, Convolution):
        return convolution_shapes(linear)[0]
    if is_diagonal(linear):
        return source
    windows = average_windows(linear, source)
    return (source[0], *windows.positions) if windows else linear.shape[:1]


def node_shapes(graph: Graph, input_shape: Shape) -> dict[int, Shape]:
    """[channel, *image] for each node that holds an image, and its size alone for any other."""
    shapes = {INPUT: input_shape[1:] if len(input_shape) > 2 and input_shape[0] == 1 else (graph.input_size,)}
    for node in graph.nodes:
        shapes[node.id] = _shape(node, [shapes[source] for source in node.sources])
    return shapes


def _shape(node: Node, sources: list[Shape]) -> Shape:
    if isinstance(node.op, Affine):
        return max((output_shape(term.map, each) for term, each in zip(node.op.terms, sources, strict=True)), key=len)
    if isinstance(node.op, Maximum):
        windows = pool_windows(node.op.groups, sources[0])
        return (sources[0][0], *windows.positions) if windows else (node.size,)
    return sources[0]


def compact(values: Array, shape: Shape) -> Array:
    """Flat values in the smallest array that broadcasts to them in this shape."""
    values = values.reshape(shape)
    for axis in range(len(shape)):
        first = values.take([0], axis)
        values = first if (values == first).all() else values
    return values
