"""Putting QuantizeLinear and DequantizeLinear around a model's layers."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import TensorProto, helper

from relucid.core.arrays import Array, Shape
from relucid.core.errors import InputError
from relucid.formats.onnx.preparation import between, in_float32
from relucid.formats.onnx.runtime import Session
from relucid.formats.writers.editing import ModelEditor, in_opset
from relucid.formats.writers.layout import compact
from relucid.graph.graph import Graph
from relucid.reduction.binarizing import for_signs
from relucid.reduction.data import ReductionInputs
from relucid.reduction.draft import Draft
from relucid.reduction.layers import learnt_terms
from relucid.reduction.levels import LEAST_SCALE, Grid, Grids, Integers, Threshold, calibrated, codebook
from relucid.reduction.methods import Settings
from relucid.reduction.model_layers import ModelLayer

_CALIBRATION_VALUES = 2**18


class QuantizedDraft(NamedTuple):
    model: onnx.ModelProto
    draft: Draft  # before the rounding, and after any training
    rounded: dict[str, Array]  # the weights as the model decodes them, by their layers' `weights_name`


def quantize(draft: Draft, job: ReductionInputs) -> QuantizedDraft:
    settings = job.settings
    if any(layer.position is not None for layer in draft.layers):
        model = in_opset(draft.model, _least_opset(settings))
        if settings.activations != "float" and settings.bits > 1 and _has_other_floats(draft):
            model = in_float32(model, (TensorProto.FLOAT16, TensorProto.DOUBLE))  # no other can be verified
        draft = draft if model is draft.model else Draft(model, draft.input_shapes)
    graph, grids, thresholds = draft.graph, Grids({}, {}), dict[int, Threshold]()
    sources = {(node.id, number): node.sources[number] for node, number, _ in learnt_terms(graph)}
    if settings.bits > 1:
        grids = _calibrated_grids(draft, sources.values(), job)
    elif settings.activations == "static":
        graph, thresholds = for_signs(draft, job)
    graph, grids = _trained(graph, grids, thresholds, job)
    if graph is not draft.graph:  # that can renumber the nodes, but the layers keep their order
        draft = draft.with_weights(graph)
    writer, places = _Writer(draft, settings), dict(zip(draft.places(draft.graph).values(), sources, strict=True))
    for layer in draft.layers:
        place = places.get(layer)
        writer.write_weights(layer, grids.weights.get(place) if place else None)
        if place is None or layer.position is None or settings.activations == "float":
            continue
        if settings.bits > 1:
            writer.write_operand(layer, grids.operands.get(sources[place]))
        elif sources[place] in thresholds:
            writer.write_sign(layer, thresholds[sources[place]], draft.values[layer.node.input[layer.operand]].shape)
    return QuantizedDraft(writer.checked_model(), draft, writer.rounded)


def _has_other_floats(draft: Draft) -> bool:
    """Whether it takes or computes in any but float32."""
    network = draft.network
    return {network.element_type, network.precision, *(each.weights.dtype.name for each in draft.layers)} != {"float32"}


def _calibrated_grids(draft: Draft, sources: Iterable[int], job: ReductionInputs) -> Grids:
    """`sources` are the nodes that layers read."""
    settings, grids = job.settings, Grids({}, {})
    if settings.scheme != "codebook":
        grids.weights.update({place: _weight_grid(each, settings) for place, each in draft.places(draft.graph).items()})
    if settings.activations == "static":
        seen: dict[int, list[Array]] = {source: [] for source in sources}
        for values in job.batches(draft.graph):
            for source, parts in seen.items():
                parts.append(_some(values[source].ravel(), job))
        for source, parts in seen.items():
            grids.operands[source] = calibrated(_some(np.concatenate(parts), job)[None], settings)
    return grids


def _trained(graph: Graph, grids: Grids, thresholds: dict[int, Threshold], job: ReductionInputs) -> tuple[Graph, Grids]:
    """Whatever training the settings call for. PyTorch is imported only if there is some."""
    is_binarized = job.settings.bits == 1 and job.training is not None
    if not (is_binarized or job.settings.calibration == "learnt" or job.stability.weight):
        return graph, grids
    from relucid.reduction.rounded_training import learnt_grids, stabilized_on, trained_on_signs

    if is_binarized:
        return trained_on_signs(graph, thresholds, job), grids
    if job.settings.calibration == "learnt":
        grids = learnt_grids(graph, grids, job)
    return stabilized_on(graph, grids, job) if job.stability.weight else (graph, grids)


def _least_opset(settings: Settings) -> int:
    if settings.activations == "float" and not settings.qdq:
        return 0
    if settings.per_channel or settings.activations == "dynamic":
        return 13
    return 10 if settings.activations == "float" else 11


def _some(values: Array, job: ReductionInputs) -> Array:
    """Enough of the values to calibrate on, with the least and the greatest."""
    if len(values) <= _CALIBRATION_VALUES:
        return values
    return np.r_[job.generator.choice(values, _CALIBRATION_VALUES), values.min(), values.max()]


def _weight_grid(layer: ModelLayer, settings: Settings) -> Grid:
    return calibrated(_rows(layer.weights.astype(float), layer.channel_axis, settings), settings)


def _rows(array: Array, axis: int, settings: Settings) -> Array:
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis] if settings.per_channel else 1, -1)


def _from_rows(rows: Array, like: Array, axis: int) -> Array:
    return np.moveaxis(rows.reshape(np.moveaxis(like, axis, 0).shape), 0, axis)


class _Writer(ModelEditor):
    """Writes quantizers into a model. They compute in float32, and decoded weights are cast to a layer's own type."""

    def __init__(self, draft: Draft, settings: Settings) -> None:
        super().__init__(draft.model, np.float32)
        self._settings = settings
        self._written: dict[tuple[str, int], str] = {}  # by a tensor's name, and for weights their `stored_axis`
        self._meant: dict[tuple[int, int], Array] = {}  # the rounded weights, by their node and their position there
        self.rounded: dict[str, Array] = {}  # the same, by `weights_name`
        self._codebooks = cache(self._new_codebooks)

    def write_weights(self, layer: ModelLayer, grid: Grid | None) -> None:
        """Store a layer's weights as codes. With no grid, one is calibrated here."""
        self.before(layer.index)
        if grid is None and self._settings.scheme != "codebook":
            grid = _weight_grid(layer, self._settings)
        if layer.position is None:  # an attribute holds only floats
            self.rounded[layer.weights_name] = self._rounded(layer, grid)
            layer.set_weights(self, self.rounded[layer.weights_name])
            return
        key = layer.weights_name, layer.stored_axis
        if key not in self._written:
            name = self._from_codebook(layer) if grid is None else self._from_grid(layer, grid)
            meant = layer.stored(self._rounded(layer, grid)).astype(np.float32)
            self._meant[layer.index, layer.position] = self.rounded[layer.weights_name] = meant
            self._written[key] = self.stands_for(key[0], self._cast(name, layer.weights.dtype))
        self.set_input(layer.index, layer.position, self._written[key])

    def write_operand(self, layer: ModelLayer, grid: Grid | None) -> None:
        """Quantize what a layer reads. With no grid, its range is found at run time."""
        self.before(layer.index)
        if (key := (layer.node.input[layer.operand], 0)) not in self._written:
            codes = self._dynamic(key[0]) if grid is None else self._static(key[0], grid)
            self._written[key] = self.emit("DequantizeLinear", *codes)
        self.set_input(layer.index, layer.operand, self._written[key])

    def write_sign(self, layer: ModelLayer, threshold: Threshold, shape: Shape) -> None:
        """`shape` is the operand's."""
        assert layer.axes is not None
        self.before(layer.index)
        if (key := (layer.node.input[layer.operand], 0)) not in self._written:
            name, axis = key[0], layer.axes[0]
            values = threshold.values.reshape(shape[axis], -1)[:, 0]
            if (maker := self._makers.get(name)) and maker.op_type == "Relu" and (values > 0).all():
                name = maker.input[0]  # it changes no sign
            values = compact(values, (len(values), *[1] * (len(shape) - axis - 1)))
            self._written[key] = self.emit(
                "Sign", self.emit("Sub", name, self.constant(values.astype(layer.weights.dtype)))
            )
        self.set_input(layer.index, layer.operand, self._written[key])

    def checked_model(self) -> onnx.ModelProto:
        """The result, once onnxruntime has decoded its weights to the levels that were meant."""
        model = self.model()
        for (index, position), meant in self._meant.items():
            name = self.nodes[index].input[position]
            (found,) = Session(between(model, {}, name).SerializeToString(), {}, [name], as_written=True).run({})
            if not np.allclose(found, meant, rtol=2 * np.finfo(np.float16).eps, atol=np.finfo(np.float16).tiny):
                raise InputError("onnxruntime does not decode the weights that were meant, so the model is not written")
        return model

    def _cast(self, name: str, dtype: np.dtype) -> str:
        return name if dtype == self.dtype else self.emit("Cast", name, to=helper.np_dtype_to_tensor_dtype(dtype))

    def _rows(self, layer: ModelLayer) -> Array:
        return _rows(layer.weights.astype(float), layer.channel_axis, self._settings)

    def _new_codebooks(self, layer: ModelLayer) -> tuple[Array, Array]:
        """The levels of each row of weights, and the number of each weight's level."""
        levels, codes = zip(*(codebook(row, self._settings.bits) for row in self._rows(layer)), strict=True)
        return np.array(levels), np.array(codes)

    def _rounded(self, layer: ModelLayer, grid: Grid | None) -> Array:
        if grid is None:
            rows = np.take_along_axis(*self._codebooks(layer), axis=1)
        else:
            rows = grid.level(grid.codes(self._rows(layer)))
        return _from_rows(rows, layer.weights, layer.channel_axis)

    def _codes(self, layer: ModelLayer, rows: Array, dtype: DTypeLike) -> str:
        return self.constant(layer.stored(_from_rows(rows, layer.weights, layer.channel_axis)).astype(dtype))

    def _from_codebook(self, layer: ModelLayer) -> str:
        levels, codes = self._codebooks(layer)
        index = self.emit("Cast", self._codes(layer, codes, np.uint8), to=TensorProto.INT64)
        if len(levels) > 1:
            starts = np.arange(len(levels)) * levels.shape[1]
            trailing = [1] * (layer.weights.ndim - layer.stored_axis - 1)
            index = self.emit("Add", index, self.integers(starts.reshape(-1, *trailing)))
        return self.emit("Gather", self.numbers(levels.ravel()), index)

    def _from_grid(self, layer: ModelLayer, grid: Grid) -> str:
        settings = self._settings
        # Two products of an unsigned code and a signed weight of 8 bits can overflow a kernel's 16-bit sum.
        if settings.bits == 8 and settings.activations != "float" and not settings.signed_weights:
            grid = grid.unsigned()
        codes = self._codes(layer, grid.codes(self._rows(layer)), grid.integers.dtype)
        # onnxruntime's integer products fail on a left factor with a scale for each row.
        if (settings.activations != "float" or settings.qdq) and not (settings.per_channel and layer.operand):
            axis = layer.stored_axis if settings.per_channel else None
            return self.emit("DequantizeLinear", codes, *self._parameters(grid), axis=axis)
        # onnxruntime works these out once. It runs a DequantizeLinear on every input, and slower layers after it.
        shape = (-1, *[1] * (layer.weights.ndim - layer.stored_axis - 1)) if settings.per_channel else ()
        name = self.emit("Cast", codes, to=TensorProto.FLOAT)
        if grid.zero.any():
            name = self.emit("Sub", name, self.numbers(grid.zero.reshape(shape)))
        return self.emit("Mul", name, self.numbers(grid.scale.reshape(shape)))

    def _parameters(self, grid: Grid) -> list[str]:
        return [self.numbers(grid.scale.squeeze()), self.constant(grid.zero.squeeze().astype(grid.integers.dtype))]

    def _static(self, name: str, grid: Grid) -> list[str]:
        if not grid.integers.fill_their_type:
            ends = (self.numbers(grid.level(end).squeeze()) for end in (grid.integers.least, grid.integers.most))
            name = self.emit("Clip", name, *ends)
        parameters = self._parameters(grid)
        return [self.emit("QuantizeLinear", name, *parameters), *parameters]

    def _dynamic(self, name: str) -> list[str]:
        """`Integers.covering`, in ONNX operators."""
        integers = Integers.of(self._settings.scheme, self._settings.bits)
        if integers.fill_their_type and not integers.is_symmetric:
            return self.emit_several("DynamicQuantizeLinear", [name], 3)
        nought, zero = self.numbers(0), self.constant(np.zeros((), integers.dtype))
        above, below = (self.emit("Max", self.largest(each), nought) for each in (name, self.emit("Neg", name)))
        width = self.emit("Max" if integers.is_symmetric else "Add", above, below)
        steps = self.numbers((integers.most - integers.least) / (2 if integers.is_symmetric else 1))
        scale = self.emit("Max", self.emit("Div", width, steps), self.numbers(LEAST_SCALE))
        if not integers.is_symmetric:
            zero = self.emit("QuantizeLinear", below, scale, zero)
        ends = (self.constant(np.array(end, integers.dtype)) for end in (integers.least, integers.most))
        return [self.emit("Clip", self.emit("QuantizeLinear", name, scale, zero), *ends), scale, zero]
