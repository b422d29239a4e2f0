"""Writing a graph with QuantizeLinear and DequantizeLinear around its layers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from relucid.core.arrays import Array, Shape
from relucid.formats.writers.layout import stored_weights
from relucid.formats.writers.onnx_model import Interface, OnnxWriter, Place
from relucid.graph.graph import Graph
from relucid.reduction.data import ReductionInputs
from relucid.reduction.layers import learnt_terms
from relucid.reduction.levels import LEAST_SCALE, Grid, Integers, calibrated, codebook
from relucid.reduction.methods import Settings

_CALIBRATION_VALUES = 2**18


@dataclass(frozen=True)
class Grids:
    weights: dict[Place, Grid]
    operands: dict[int, Grid]  # by the node that a layer reads


def quantizing_writer(graph: Graph, interface: Interface, job: ReductionInputs) -> OnnxWriter:
    settings, grids = job.settings, Grids({}, {})
    values = job.observe(graph) if settings.activations == "static" else {}
    for node, number, term in learnt_terms(graph):
        if settings.scheme != "codebook":
            grids.weights[node.id, number] = calibrated(_rows(*stored_weights(term.map), settings), settings)
        if values:
            seen = values[node.sources[number]].ravel()
            some = seen if len(seen) <= _CALIBRATION_VALUES else job.generator.choice(seen, _CALIBRATION_VALUES)
            grids.operands[node.sources[number]] = calibrated(np.r_[some, seen.min(), seen.max()][None], settings)
    if settings.calibration == "learnt":
        from relucid.reduction.learnt_ranges import learnt_grids

        grids = Grids(*learnt_grids(graph, grids.weights, grids.operands, job))
    return _Writer(graph, interface, grids, settings)


def _rows(array: Array, axis: int, settings: Settings) -> Array:
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis] if settings.per_channel else 1, -1)


def _from_rows(rows: Array, like: Array, axis: int) -> Array:
    return np.moveaxis(rows.reshape(np.moveaxis(like, axis, 0).shape), 0, axis)


class _Writer(OnnxWriter):
    def __init__(self, graph: Graph, interface: Interface, grids: Grids, settings: Settings) -> None:
        super().__init__(graph, interface)
        self._grids, self._settings = grids, settings
        self._layers = {(node.id, number) for node, number, _ in learnt_terms(graph)}
        self._operands: dict[tuple[int, Shape], str] = {}

    def weights(self, array: Array, axis: int, place: Place) -> str:
        if place not in self._layers:
            return super().weights(array, axis, place)
        rows = _rows(array, axis, self._settings)
        if self._settings.scheme == "codebook":
            levels, codes = map(np.array, zip(*(codebook(row, self._settings.bits) for row in rows), strict=True))
            stored = self.constant(_from_rows(codes, array, axis).astype(np.uint8))
            index = self.emit("Cast", stored, to=TensorProto.INT64)
            if len(rows) > 1:
                starts = np.arange(len(rows), dtype=np.int64) * levels.shape[1]
                index = self.emit("Add", index, self.constant(starts.reshape(-1, *[1] * (array.ndim - axis - 1))))
            return self.emit("Gather", self.numbers(levels.ravel()), index)
        grid, settings = self._grids.weights[place], self._settings
        # Two products of an unsigned code and a signed weight of 8 bits can overflow a kernel's 16-bit sum.
        if settings.bits == 8 and settings.activations != "float" and not settings.signed_weights:
            grid = grid.unsigned()
        stored = self.constant(_from_rows(grid.codes(rows), array, axis).astype(grid.integers.dtype))
        return self.emit("DequantizeLinear", stored, *self._parameters(grid), axis=axis)

    def operand(self, source: int, shape: Shape, place: Place) -> str:
        if place not in self._layers or self._settings.activations == "float":
            return super().operand(source, shape, place)
        if (source, shape) not in self._operands:
            name, grid = super().operand(source, shape, place), self._grids.operands.get(source)
            coded = self._dynamic(name) if grid is None else self._static(name, grid)
            self._operands[source, shape] = self.emit("DequantizeLinear", *coded)
        return self._operands[source, shape]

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
