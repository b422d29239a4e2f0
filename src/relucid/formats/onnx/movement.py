"""Import rules for operators that only move elements. They serve constants and tensors alike."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from relucid.core.arrays import FLOAT_TYPES, Array
from relucid.core.errors import InputError
from relucid.core.rounding import Reals
from relucid.formats.onnx.values import Call, Constant, Value, checked_size

_OPEN_ENDS = 2**31 - 1, 2**63 - 1  # onnxruntime takes these for the end in either direction


def _moved(call: Call, rearrange: Callable[[Array], Array]) -> Value:
    return call.builder.move([call.value(0)], rearrange)


def _identity(call: Call) -> Value:
    return call.value(0)


def _dropout(call: Call) -> Value:
    if call.setting("training_mode", 2, False):
        raise InputError("it is in training mode; export the model for inference")
    return call.value(0)  # runtimes differ on the mask, so nothing may use it


def _reshape(call: Call) -> Value:
    old, keeps_zero = call.value(0).shape, call.attributes.get("allowzero", 0)
    shape = [old[axis] if size == 0 and not keeps_zero else size for axis, size in enumerate(call.setting("shape", 1))]
    return _moved(call, lambda x: x.reshape(shape))


def _flatten(call: Call) -> Value:
    shape, axis = call.value(0).shape, call.attributes.get("axis", 1)
    return _moved(call, lambda x: x.reshape(math.prod(shape[:axis]), math.prod(shape[axis:])))


def _squeeze(call: Call) -> Value:
    axes = call.setting("axes", 1)
    return _moved(call, lambda x: x.squeeze(tuple(axes) if axes else None))


def _unsqueeze(call: Call) -> Value:
    return _moved(call, lambda x: np.expand_dims(x, call.setting("axes", 1)))


def _transpose(call: Call) -> Value:
    return _moved(call, lambda x: x.transpose(call.attributes.get("perm")))


def _expand(call: Call) -> Value:
    shape = np.broadcast_shapes(call.value(0).shape, tuple(call.setting("shape", 1)))
    checked_size(shape)
    return _moved(call, lambda x: np.broadcast_to(x, shape))


def _tile(call: Call) -> Value:
    repeats = call.setting("repeats", 1)
    checked_size([*call.value(0).shape, *repeats])
    return _moved(call, lambda x: np.tile(x, repeats))


def _concat(call: Call) -> Value:
    checked_size([sum(math.prod(value.shape) for value in call.operands)])
    return call.builder.move(call.operands, lambda *parts: np.concatenate(parts, call.attributes["axis"]))


def _gather(call: Call) -> Value:
    shape, axis, indices = call.value(0).shape, call.attributes.get("axis", 0), call.constant(1).stored
    checked_size([math.prod(shape) // max(shape[axis], 1), indices.size])
    return _moved(call, lambda x: x.take(indices, axis))


def _split(call: Call) -> list[Value]:
    axis = call.attributes.get("axis", 0)
    length = call.value(0).shape[axis]
    sizes = call.setting("split", 1) or [-(-length // call.output_count)] * call.output_count
    parts = np.split(np.arange(length), np.cumsum(sizes)[:-1])
    return [_moved(call, partial(np.take, indices=part, axis=axis)) for part in parts]


def _slice(call: Call) -> Value:
    shape, starts = call.value(0).shape, call.setting("starts", 1)
    axes, steps = call.setting("axes", 3, range(len(starts))), call.setting("steps", 4, [1] * len(starts))
    cuts = [slice(None)] * len(shape)
    for axis, start, end, step in zip(axes, starts, call.setting("ends", 2), steps, strict=True):
        if step < 0 and end in _OPEN_ENDS:
            raise InputError("runtimes differ on a backward slice that ends at the largest integer")
        cuts[axis] = slice(max(start, -shape[axis]), end, step)  # ONNX clamps a backward start to 0, Python to nothing
    return _moved(call, lambda x: x[tuple(cuts)])


def _pad(call: Call) -> Value:
    shape, pads, mode = call.value(0).shape, call.setting("pads", 1), call.attributes.get("mode", "constant")
    widths = np.zeros((len(shape), 2), int)
    widths[list(call.setting("axes", 3, range(len(shape))))] = np.reshape(pads, (2, -1)).T
    if not widths.any():
        return call.value(0)
    grown, cropped = np.maximum(widths, 0), np.maximum(-widths, 0)
    checked_size(list(shape + grown.sum(axis=1)))
    kept = tuple(slice(before, size - after) for size, (before, after) in zip(shape, cropped, strict=True))
    if mode != "constant":
        return _moved(call, lambda x: np.pad(x[kept], grown, mode))
    filler = call.value(2) if call.has(2) else Constant(np.array(call.attributes.get("value", 0)))
    return call.builder.move(
        [call.value(0), filler], lambda x, fill: np.pad(x[kept], grown, constant_values=fill.item())
    )


def _shape(call: Call) -> Value:
    shape = call.value(0).shape[call.attributes.get("start", 0) : call.attributes.get("end")]
    return Constant(np.array(shape, np.int64))


def _size(call: Call) -> Value:
    return Constant(np.array(math.prod(call.value(0).shape), np.int64))


def cast_target(call: Call) -> np.dtype[Any]:
    to = call.attributes.get("to")
    return call.constant(1).stored.dtype if to is None else onnx.helper.tensor_dtype_to_np_dtype(to)


def _cast(call: Call) -> Value:
    """Between float types it changes nothing over the reals, and a narrower one rounds when executed."""
    builder, value, target = call.builder, call.value(0), cast_target(call)
    if isinstance(value, Constant):
        if target == value.stored.dtype:
            return value
        if "int" in target.name and target.kind not in "iu" and "float" in value.stored.dtype.name:
            raise InputError(f"runtimes differ on how a cast from {value.stored.dtype} to {target} rounds")
        stored = value.stored.astype(target)
        return (
            Constant.rounding_of(value.computed, stored)
            if value.computed and stored.dtype.kind == "f"
            else Constant(stored)
        )
    if target.name not in FLOAT_TYPES:
        raise InputError(f"a cast from {builder.dtype} to {target} is not supported")
    is_narrower, builder.dtype = target.itemsize < builder.dtype.itemsize, target
    if not is_narrower:
        return value
    rounded = builder.scaled_sum([(value, Reals.of(1.0))])
    if value.node in builder.scores_behind and builder.is_whole(value):
        builder.scores_behind[rounded.node] = builder.scores_behind[value.node]
    return rounded


def _depth_to_space(call: Call) -> Value:
    (samples, _, height, width), block = call.value(0).shape, call.attributes["blocksize"]
    is_crd = call.attributes.get("mode") == "CRD"
    depth, order = ((-1, block, block), (0, 1, 4, 2, 5, 3)) if is_crd else ((block, block, -1), (0, 3, 4, 1, 5, 2))
    shape = samples, -1, height * block, width * block
    return _moved(call, lambda x: x.reshape(samples, *depth, height, width).transpose(order).reshape(shape))


def _space_to_depth(call: Call) -> Value:
    (samples, channels, height, width), block = call.value(0).shape, call.attributes["blocksize"]
    order = (0, 1, 3, 5, 2, 4) if call.attributes.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
    blocks, shape = (height // block, block, width // block, block), (samples, -1, height // block, width // block)
    return _moved(call, lambda x: x.reshape(samples, channels, *blocks).transpose(order).reshape(shape))


def _gather_elements(call: Call) -> Value:
    indices = call.constant(1).stored
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[call.attributes.get("axis", 0)] = indices
    return _moved(call, lambda x: x[tuple(places)])


def _gather_nd(call: Call) -> Value:
    indices, batch = call.constant(1).stored, call.attributes.get("batch_dims", 0)
    if batch < 0:  # onnxruntime would crash
        raise InputError("its batch_dims is negative")
    checked_size([*indices.shape[:-1], *call.value(0).shape[batch + indices.shape[-1] :]])
    places = *np.indices(indices.shape[:-1], sparse=True)[:batch], *np.moveaxis(indices, -1, 0)
    return _moved(call, lambda x: x[places])


def _compress(call: Call) -> Value:
    return _moved(call, lambda x: x.take(np.flatnonzero(call.constant(1).stored), call.attributes.get("axis")))


def _reverse_sequence(call: Call) -> Value:
    lengths, time_axis = call.constant(1).stored, call.attributes.get("time_axis", 0)
    steps, samples = np.arange(call.value(0).shape[time_axis])[:, None], np.arange(len(lengths))
    sources = np.where(steps < lengths, lengths - 1 - steps, steps)  # [step, sample]
    return _moved(call, lambda x: x.swapaxes(0, time_axis)[sources, samples].swapaxes(0, time_axis))


def _center_crop_pad(call: Call) -> Value:
    shape = call.value(0).shape
    growth, axes = np.zeros(len(shape), int), list(call.attributes.get("axes", range(len(shape))))
    growth[axes] = call.constant(1).stored - np.take(shape, axes)
    before = np.sign(growth) * (abs(growth) // 2)
    return _pad(replace(call, inputs=call.inputs[:1], attributes={"pads": [*before, *(growth - before)]}))


def _features(call: Call) -> Value:
    return _moved(call, lambda x: np.atleast_2d(x).take(call.constant(1).stored.ravel(), -1))


RULES: dict[str, Callable[[Call], Value | list[Value]]] = {
    "Cast": _cast,
    "CastLike": _cast,
    "CenterCropPad": _center_crop_pad,
    "Compress": _compress,
    "Concat": _concat,
    "DepthToSpace": _depth_to_space,
    "Dropout": _dropout,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Identity": _identity,
    "Pad": _pad,
    "Reshape": _reshape,
    "ReverseSequence": _reverse_sequence,
    "Shape": _shape,
    "Size": _size,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
    "Where": lambda call: call.builder.chosen(call.constant(0).stored, call.value(1), call.value(2)),
}
MACHINE_LEARNING: dict[str, Callable[[Call], Value | list[Value]]] = {"ArrayFeatureExtractor": _features}
