"""Import rules for Resize and Upsample."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx

from relucid.core.errors import InputError
from relucid.core.rounding import Reals
from relucid.formats.onnx.runtime import run_node
from relucid.formats.onnx.values import Call, Constant, Tensor, TensorBuilder, Value, checked_size, elements_of

_MODES_SINCE = 11  # before this opset, coordinates are asymmetric and the scales are the second input
_HALF = Fraction(1, 2)
_COORDINATE_ERROR = 2.0**-21  # of a runtime's float32 arithmetic, relative to the length of the axis
_BY_SCALE_ALONE = ("asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")


class _Axis(NamedTuple):
    old: int
    new: int
    scale: Fraction
    crop: tuple[Fraction, Fraction]

    def coordinates(self, mode: str) -> list[Fraction]:
        """Where each new pixel lies among the old ones."""
        old, new, scale, (start, end) = self
        step, centred = 1 / scale, (1 / scale - 1) / 2
        stretch = Fraction(old - 1, max(new - 1, 1))
        lines: dict[str, tuple[Fraction, Fraction | int]] = {
            "align_corners": (stretch, 0),
            "asymmetric": (step, 0),
            "half_pixel": (step, centred),
            "half_pixel_symmetric": (step, centred + (old - new / scale) / 2),
            "pytorch_half_pixel": (step, centred if new > 1 else 0),
            "tf_crop_and_resize": ((end - start) * stretch, (start if new > 1 else (start + end) / 2) * (old - 1)),
            "tf_half_pixel_for_nn": (step, step / 2),
        }
        step, first = lines[mode]
        return [first + step * k for k in range(new)]

    def error(self, mode: str) -> float:
        """How far off a runtime's coordinates can be. Dividing by a power of two rounds nothing."""
        if mode in _BY_SCALE_ALONE and (self.scale.numerator * self.scale.denominator).bit_count() == 1:
            return 0.0
        return _COORDINATE_ERROR * (self.old + 1) * max(1, float(abs(self.crop[0]) + abs(self.crop[1])))


def _axes(call: Call) -> list[_Axis]:
    shape, is_modern = call.tensor(0).shape, call.opset >= _MODES_SINCE
    chosen = [range(len(shape))[axis] for axis in call.attributes.get("axes", range(len(shape)))]
    olds = [shape[axis] for axis in chosen]
    policy = call.attributes.get("keep_aspect_ratio_policy", "stretch")
    if news := call.setting("sizes", 3):
        scales = [Fraction(new, old) for new, old in zip(news, olds, strict=True)]
        if policy != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * len(scales)
            news = [math.floor(scales[0] * old + _HALF) for old in olds]
    else:
        scales = [Fraction(scale) for scale in call.setting("scales", 2 if is_modern else 1)]
        news = [int(np.float32(float(scale * old))) for scale, old in zip(scales, olds, strict=True)]
    if min(news) < 1:
        raise InputError("its result is empty")
    is_cropped = call.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    ends = [Fraction(end) for end in call.setting("roi", 1)] if is_cropped else []
    axes = [_Axis(length, length, Fraction(1), (Fraction(0), Fraction(1))) for length in shape]
    for k, axis in enumerate(chosen):
        axes[axis] = _Axis(olds[k], news[k], scales[k], (ends[k], ends[len(chosen) + k]) if ends else axes[axis].crop)
    checked_size([max(axis.old, axis.new) for axis in axes])
    return axes


def _filler(call: Call) -> Constant:
    return Constant(np.array(call.number("extrapolation_value", 0.0)))


def _nearest(op_type: str, call: Call) -> Value:
    """The nearest pixel can turn on how a coordinate rounds, so onnxruntime resizes the pixels' numbers."""
    x, attributes = call.tensor(0), dict(call.attributes)
    if call.opset >= _MODES_SINCE:
        attributes["extrapolation_value"] = -1.0
    feeds = {str(k): call.constant(k).stored for k in range(1, len(call.inputs)) if call.has(k)}
    feeds["0"] = np.arange(x.index.size, dtype=np.int32).reshape(x.shape)
    names = [str(k) if call.has(k) else "" for k in range(len(call.inputs))]
    node = onnx.helper.make_node(op_type, names, ["picks"], **attributes)
    host = onnx.ModelProto(ir_version=7, opset_import=[onnx.helper.make_opsetid("", call.opset)])
    (picks,) = run_node(node, feeds, host)
    if (picks >= 0).all():
        return Tensor(x.node, x.index.ravel()[picks])
    return call.builder.move([x, _filler(call)], lambda pixels, fill: np.append(pixels, fill)[picks])


def _interpolated(builder: TensorBuilder, x: Tensor, axis: int, places: list[Fraction], error: float) -> Tensor:
    """Each weight's error reaches what a runtime's coordinate gives, on a pixel just out of reach too."""
    last, slack = x.shape[axis] - 1, Fraction(error)
    taps = [
        (row, pixel, max(1 - abs(place - pixel), Fraction(0)))
        for row, place in enumerate(min(max(place, Fraction(0)), Fraction(last)) for place in places)
        for pixel in range(max(math.floor(place - slack), 0), min(math.ceil(place + slack), last) + 1)
    ]
    rows, pixels, shares = zip(*taps, strict=True)
    exact = Reals.rounded(shares)
    weights = Reals(exact.value, exact.radius + error, lambda: exact.exact)
    shape = (*x.shape[:axis], len(places), *x.shape[axis + 1 :])
    targets = np.arange(checked_size(shape)).reshape(shape).take(rows, axis)
    numbers = np.broadcast_to(np.arange(len(taps)).reshape(-1, *[1] * (len(shape) - axis - 1)), targets.shape).ravel()
    sources = elements_of(Tensor(x.node, x.index.take(pixels, axis)))
    return builder.weighted_sum(sources, targets.ravel(), weights.rearranged(lambda array: array[numbers]), shape)


def _linear(call: Call, axes: list[_Axis]) -> Value:
    if call.attributes.get("antialias") and any(axis.scale < 1 for axis in axes):
        raise InputError("shrinking with antialiasing is not supported")
    default = "half_pixel" if call.opset >= _MODES_SINCE else "asymmetric"
    x, mode = call.tensor(0), call.attributes.get("coordinate_transformation_mode", default)
    is_outside = np.zeros([axis.new for axis in axes], bool)
    for number, axis in enumerate(axes):
        places = axis.coordinates(mode)
        if places == list(range(axis.old)) or (axis.scale == 1 and mode == "tf_half_pixel_for_nn"):
            continue
        if axis.scale == 1 or is_outside.shape == call.tensor(0).shape:
            raise InputError(
                "it moves pixels without changing their number, where onnxruntime departs from the standard"
            )
        x = _interpolated(call.builder, x, number, places, axis.error(mode))
        if mode == "tf_crop_and_resize":
            np.moveaxis(is_outside, number, 0)[[not 0 <= place <= axis.old - 1 for place in places]] = True
    return call.builder.chosen(is_outside, _filler(call), x) if is_outside.any() else x


def _resize(op_type: str, call: Call) -> Value:
    axes, mode = _axes(call), call.attributes.get("mode", "nearest")
    if mode not in ("nearest", "linear"):
        raise InputError("only the nearest and linear modes are supported")
    return _nearest(op_type, call) if mode == "nearest" else _linear(call, axes)


RULES: dict[str, Callable[[Call], Value | list[Value]]] = {
    name: partial(_resize, name) for name in ("Resize", "Upsample")
}
