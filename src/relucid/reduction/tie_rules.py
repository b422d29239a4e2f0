"""How each ONNX operator ties the axes of its tensors together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from relucid.formats.onnx.values import Tensor
from relucid.formats.writers.editing import attribute_of
from relucid.reduction.model_layers import ModelLayer
from relucid.reduction.ties import Axes, Rule, Site, Ties, without


def reshape_target(site: Site, lengths: Sequence[int]) -> list[int] | None:
    """A constant shape that gives a Reshape's result these lengths, whatever the open dimensions, if there is one."""
    if not site.is_computed(1):
        return [new if old > 0 else old for old, new in zip(site.constant(1).tolist(), lengths, strict=True)]
    draft, node = site.ties.draft, site.node
    source_open, result_open = draft.open_axes(node.input[0]), draft.open_axes(node.output[0])
    if source_open is None or result_open is None:
        return None
    target = [-1 if axis in result_open else length for axis, length in enumerate(lengths)]
    if len(result_open) > 1 and (wider := draft.wider_shapes):
        for axis in set(source_open) & set(result_open):
            if wider[node.input[0]][axis] == wider[node.output[0]][axis]:
                target[axis] = 0  # which copies the length
    return target if target.count(-1) <= 1 else None


def _elementwise(site: Site) -> None:
    for operand in site.inputs:
        site.ties.broadcast(operand, site.result)


def _like_first(site: Site) -> None:
    site.along(())


def _nonlinear(rule: Rule) -> Rule:
    def marking(site: Site) -> bool | None:
        site.ties.nonlinear += site.result
        return rule(site)

    return marking


def _pool(site: Site) -> bool:
    site.along(range(2, len(site.result)))
    return not any(site.node.output[1:])


def _per_channel(site: Site) -> None:
    """A normalisation with one set of parameters for each channel."""
    site.along(range(2, len(site.result)))
    for parameter in site.inputs[1:]:
        site.ties.tie(parameter[0], site.result[1])


def _layer_normalisation(site: Site) -> bool:
    site.along(range(site.axis(-1), len(site.result)))
    _elementwise(site)
    return not any(site.node.output[1:])


def _softmax(site: Site) -> None:
    """A head of attention is a position along an axis that this leaves alone."""
    site.along([site.axis(-1)] if site.ties.opset >= 13 else range(site.axis(1), len(site.result)))


def _reduce(site: Site) -> bool:
    source, axes = site.input(0), site.setting("axes", 1)
    if not axes:
        return False
    if attribute_of(site.node, "keepdims", 1):
        site.along(axes)
    else:
        gone = {axis % len(source) for axis in axes}
        site.ties.pin(*(source[axis] for axis in gone))
        site.ties.tie_all(without(source, gone), site.result)
    return True


def _convolution(site: Site) -> bool:
    if (layer := site.ties.layers.get(site.index)) is None:
        return False
    ties, source, filters, result = site.ties, site.input(0), site.input(1), site.result
    ties.share(site.node.input[1], filters)
    ties.tie(source[0], result[0])
    ties.pin(*source[2:], *filters[2:], *result[2:])
    outer, inner = (source[1], result[1]) if layer.channel_axis else (result[1], source[1])
    ties.tie(filters[0], outer)
    ties.filtered += [source[1], result[1]]
    if site.has(2):
        ties.tie(site.input(2)[0], result[1])
    if layer.groups == 1:
        ties.tie(filters[1], inner)
    else:  # a group goes whole, with all that it reads; a depthwise convolution has one for each channel
        ties.pin(filters[1])
        for channels in (outer, inner):
            ties.tie(channels.reshape(layer.groups, -1), outer.reshape(layer.groups, -1)[:, :1])
    return True


def _dense(site: Site, layer: ModelLayer) -> None:
    assert layer.axes is not None and layer.position is not None
    ties, source, result, stored = site.ties, site.input(layer.operand), site.result, site.input(layer.position)
    ties.share(site.node.input[layer.position], stored)
    ties.tie_all(stored[::-1] if layer.is_transposed else stored, [result[layer.axes[1]], source[layer.axes[0]]])
    ties.tie_all(without(source, layer.axes[:1]), without(result, layer.axes[1:]))
    if site.has(2):
        ties.broadcast(site.input(2), result)


def _matrix_product(site: Site) -> bool:
    if layer := site.ties.layers.get(site.index):
        _dense(site, layer)
        return True
    if site.node.op_type == "Gemm" or min(map(len, site.inputs)) < 2:
        return False
    for side in (*site.inputs, site.result):  # only whole matrices go, such as heads of attention
        site.ties.pin(*side[-2:])
        site.ties.broadcast(side[:-2], site.result[:-2])
    return True


def _reshape(site: Site) -> bool:
    if site.node.op_type == "Reshape" and reshape_target(site, list(map(len, site.result))) is None:
        return False
    if site.node.op_type == "Squeeze" and not site.setting("axes", 1):  # it would take any axis that shrank to 1
        return False
    site.ties.reshape(site.input(0), site.result)
    return True


def _transpose(site: Site) -> None:
    source = site.input(0)
    site.ties.tie_all([source[axis] for axis in attribute_of(site.node, "perm", range(len(source))[::-1])], site.result)


def _joined(ties: Ties, parts: list[Axes], whole: Axes, axis: int) -> None:
    ties.tie(np.concatenate([part[axis] for part in parts]), whole[axis])
    for part in parts:
        ties.tie_all(without(part, [axis]), without(whole, [axis]))


def _concat(site: Site) -> None:
    _joined(site.ties, site.inputs, site.result, site.axis(0))


def _has_fixed_cuts(site: Site, axes: Iterable[int]) -> bool:
    """Whether a Slice's or a Split's bounds can be written as constants."""
    open_axes = site.ties.draft.open_axes(site.node.input[0])
    return open_axes is not None and not any(axis % len(site.result) in open_axes for axis in axes)


def _split(site: Site) -> bool:
    if not all(site.node.output) or (site.is_computed(1) and not _has_fixed_cuts(site, [site.axis(0)])):
        return False
    _joined(site.ties, [site.ties.of(name) for name in site.node.output], site.input(0), site.axis(0))
    return True


def _slice(site: Site) -> bool:
    source, result, cuts = site.input(0), site.result, site.cuts()
    axes = [axis % len(source) for axis, *_ in cuts]
    is_computed = site.is_computed(1) or site.is_computed(2)
    if any(step != 1 for *_, step in cuts) or (is_computed and not _has_fixed_cuts(site, axes)):
        return False
    site.ties.tie_all(without(source, axes), without(result, axes))
    site.ties.tie_all([source[axis][start:end] for axis, start, end, _ in cuts], [result[axis] for axis in axes])
    return True


def _gather(site: Site) -> bool:
    """What is picked stays. What is not picked may go, and so may any of the picks."""
    if not site.is_constant(1) or site.is_constant(0):
        return False
    ties, source, picks, axis = site.ties, site.input(0), site.input(1), site.axis(0)
    ties.pin(source[axis] if site.is_computed(1) else source[axis][site.constant(1)])
    ties.tie_all([*source[:axis], *picks, *source[axis + 1 :]], site.result)
    picked = ties.draft.values[site.node.input[0]]
    if len(picks) == 1 and isinstance(picked, Tensor) and picked.node in ties.nonlinear_nodes:
        ties.nonlinear += picks
    return True


def _pad(site: Site) -> bool:
    rank = len(site.result)
    axes, pads = site.setting("axes", 3, range(rank)), np.reshape(site.setting("pads", 1), (2, -1))
    site.along(axis for axis, own in zip(axes, pads.T, strict=True) if own.any())
    return True


def _resize(site: Site) -> bool:
    if attribute_of(site.node, "axes") or site.is_computed(3) or len(site.input(0)[1]) != len(site.result[1]):
        return False
    site.along(axis for axis in range(len(site.result)) if axis != 1)
    return True


def _rows(kinds: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(kinds.split(), rule)


RULES = {
    **_rows("Add Sub Mul Div Sum Mean Neg Where IsNaN Greater Less Equal", _elementwise),
    **_rows("Identity Cast CastLike Dropout", _like_first),
    **_rows("Relu LeakyRelu PRelu ThresholdedRelu Clip Abs Max Min Shrink HardSigmoid", _nonlinear(_elementwise)),
    **_rows("Elu Selu Celu Gelu HardSwish Swish Mish Sigmoid Tanh Softplus Softsign Erf", _nonlinear(_elementwise)),
    **_rows(
        "Exp Log Sqrt Pow Reciprocal Sin Cos Tan Atan Asin Acos Sinh Cosh Asinh Acosh Atanh", _nonlinear(_elementwise)
    ),
    **_rows("MaxPool GlobalMaxPool LpPool GlobalLpPool", _nonlinear(_pool)),
    **_rows("AveragePool GlobalAveragePool", _pool),
    **_rows("BatchNormalization InstanceNormalization", _per_channel),
    **_rows("LayerNormalization RMSNormalization", _layer_normalisation),
    **_rows("Softmax LogSoftmax", _nonlinear(_softmax)),
    **_rows("ReduceMean ReduceSum", _reduce),
    **_rows("ReduceMax ReduceMin ReduceL1 ReduceL2", _nonlinear(_reduce)),
    **_rows("Conv ConvTranspose", _convolution),
    **_rows("Gemm MatMul", _matrix_product),
    **_rows("Reshape Flatten Squeeze Unsqueeze", _reshape),
    **_rows("Resize Upsample", _resize),
    "Concat": _concat,
    "Gather": _gather,
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
