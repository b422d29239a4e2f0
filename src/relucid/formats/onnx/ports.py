"""A model's inputs: their types, and their shapes where the file leaves some dimensions open."""

import bisect
import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import onnx

from relucid.core.arrays import FLOAT_TYPES, WHOLE_TYPES, Shape
from relucid.core.errors import InputError, OpenDimensions, quoted

_TYPES: dict[int, np.dtype[Any]] = {
    onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)): np.dtype(name) for name in FLOAT_TYPES + WHOLE_TYPES
}
_RECURRENT = {"GRU", "LSTM", "RNN"}


def input_ports(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The graph's inputs, without the weights that old exporters list among them."""
    graph = model.graph
    weights = {each.name for each in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    return [port for port in graph.input if port.name not in weights]


def type_of(port: onnx.ValueInfoProto) -> np.dtype[Any]:
    if (dtype := _TYPES.get(port.type.tensor_type.elem_type)) is None:
        raise InputError(f"input {quoted(port.name)} must be a tensor of float16, float32, float64, integers or bool")
    return dtype


def joint_type(ports: Sequence[onnx.ValueInfoProto]) -> np.dtype[Any]:
    """The float type that holds a point. Whole inputs are held in it too."""
    if not ports:
        raise InputError("the model has no input")
    floats = {dtype: port.name for port in reversed(ports) if (dtype := type_of(port)).kind == "f"}
    if len(floats) > 1:
        name = next(iter(floats.values()))
        raise InputError(f"input {quoted(name)}: the float inputs must be all float16, all float32 or all float64")
    return next(iter(floats), np.dtype(np.float32))


def _open_axes(port: onnx.ValueInfoProto) -> list[int]:
    return [axis for axis, each in enumerate(port.type.tensor_type.shape.dim) if each.dim_value <= 0]


def _batch_axis(port: onnx.ValueInfoProto) -> int:
    """The open axis that is named as a batch, or else the first."""
    dimensions = port.type.tensor_type.shape.dim
    return next((axis for axis, each in enumerate(dimensions) if "batch" in each.dim_param.lower()), 0)


def shape_of(port: onnx.ValueInfoProto) -> Shape:
    """An open batch is a batch of one. No other dimension may be open."""
    if not port.type.tensor_type.HasField("shape") or set(_open_axes(port)) - {_batch_axis(port)}:
        raise OpenDimensions(
            f"input {quoted(port.name)} needs a fixed size in every dimension but the first; state its shape in a"
            " VNN-LIB 2.0 query, or with load_network's input_shape"
        )
    return tuple(max(each.dim_value, 1) for each in port.type.tensor_type.shape.dim)


def _unsettled_axes(model: onnx.ModelProto, port: onnx.ValueInfoProto) -> list[int]:
    """The open axes that are no batch. A vector has none, and a recurrent layer takes its steps first."""
    axes, dimensions = _open_axes(port), port.type.tensor_type.shape.dim
    if axes == [0] and "batch" not in dimensions[0].dim_param.lower():
        readers = (node for node in model.graph.node if node.input[:1] == [port.name])
        if len(dimensions) == 1 or any(node.op_type in _RECURRENT for node in readers):
            return axes
    return [axis for axis in axes if axis != _batch_axis(port)]


def has_open_dimensions(model: onnx.ModelProto) -> bool:
    return any(
        not each.type.tensor_type.HasField("shape") or _unsettled_axes(model, each) for each in input_ports(model)
    )


def with_shapes(model: onnx.ModelProto, shapes: Sequence[Shape]) -> onnx.ModelProto:
    copy = deepcopy(model)
    for port, shape in zip(input_ports(copy), shapes, strict=True):
        port.type.CopyFrom(onnx.helper.make_tensor_type_proto(port.type.tensor_type.elem_type, shape))
    return copy


def with_input_shape(model: onnx.ModelProto, shape: Shape) -> onnx.ModelProto:
    """The model with this shape for its one input."""
    if len(ports := input_ports(model)) != 1:
        raise InputError(f"an input_shape goes with a model of one input, and this has {len(ports)}")
    stated = ports[0].type.tensor_type
    sizes = [each.dim_value for each in stated.shape.dim] if stated.HasField("shape") else [0] * len(shape)
    fits = len(sizes) == len(shape) and all(own <= 0 or own == new for own, new in zip(sizes, shape, strict=True))
    if not fits or min(shape, default=1) < 1:
        raise InputError(f"the shape {list(shape)} does not fit its input {quoted(ports[0].name)}")
    return with_shapes(model, [shape])


def with_input_size(model: onnx.ModelProto, size: int) -> onnx.ModelProto:
    """The model with `size` inputs in all, if that settles its open dimensions: they must all have one name."""
    ports = input_ports(model)
    unsettled = [_unsettled_axes(model, port) for port in ports]
    dimensions = [port.type.tensor_type.shape.dim for port in ports]
    names = {own[axis].dim_param or (k, axis) for k, own in enumerate(dimensions) for axis in unsettled[k]}
    # A name that a batch shares with another dimension could mean one size for both, or only that both are open.
    batches = {
        each.dim_param for k, own in enumerate(dimensions) for axis, each in enumerate(own) if axis not in unsettled[k]
    }
    if len(names) != 1 or names & batches or not all(port.type.tensor_type.HasField("shape") for port in ports):
        return model

    def shapes_with(length: int) -> list[Shape]:
        return [
            tuple(length if axis in axes else max(each.dim_value, 1) for axis, each in enumerate(own))
            for own, axes in zip(dimensions, unsettled, strict=True)
        ]

    def size_with(length: int) -> int:
        return sum(map(math.prod, shapes_with(length)))

    length = bisect.bisect_left(range(size + 1), size, lo=1, key=size_with)
    return with_shapes(model, shapes_with(length)) if size_with(length) == size else model


def with_sample_shape(model: onnx.ModelProto, sample: Shape) -> onnx.ModelProto:
    """The model for an array that holds one input, or several along its first axis, if only one reading fits."""
    if len(ports := input_ports(model)) != 1:
        return model
    axes, dimensions = _unsettled_axes(model, ports[0]), ports[0].type.tensor_type.shape.dim
    # Axes of length 1 may be left out of the data.
    wanted = [axis for axis, each in enumerate(dimensions) if axis in axes or each.dim_value > 1]
    own = [length for length in sample if length > 1]
    own = own[1:] if len(own) == len(wanted) + 1 and sample[0] > 1 else own
    if len(own) != len(wanted):
        return model
    lengths = dict(zip(wanted, own, strict=True))
    if any(dimensions[axis].dim_value != length for axis, length in lengths.items() if axis not in axes):
        return model
    return with_shapes(model, [tuple(lengths.get(axis, 1) for axis in range(len(dimensions)))]) if axes else model
