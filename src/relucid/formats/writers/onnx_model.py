"""A graph as an ONNX model, with the operators that an exporter would have used."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper

from relucid.core.arrays import Array, Indices, Shape
from relucid.core.errors import Undecided
from relucid.core.rounding import Reals, as_fractions
from relucid.formats.writers import layout
from relucid.formats.writers.nodes import NodeWriter
from relucid.graph.graph import INPUT, Graph, Node
from relucid.ops import Activation, Affine, Coupled, Maximum
from relucid.ops.affine import Term
from relucid.ops.maps import Convolution, Dense, LinearMap, Sparse
from relucid.ops.windows import Windows

_OLDEST_OPSET = 14  # which a model gets unless one of its activations needs a later one


class Written(NamedTuple):
    name: str
    shape: Shape  # without the batch axis, which every value has


def float32_divisors(term: Term) -> Array | None:
    """One for each output, if the term adds up elements and divides by it. Its reciprocal would be rounded."""
    linear = layout.by_map(term.map, lambda _: None, lambda _: None, Sparse.as_sparse)
    if linear is None or term.weights.error is None:
        return None
    sums = np.bincount(linear.rows, linear.weights, linear.outputs)
    counts = np.bincount(linear.rows, linear.weights != 0, linear.outputs)
    with np.errstate(all="ignore"):
        divisors = np.where(counts, counts / sums, 1).astype(np.float32)
        if not np.allclose(linear.weights * divisors[linear.rows], linear.weights != 0, rtol=1e-12, atol=0):
            return None
    reciprocals = np.where(linear.weights != 0, (1 / as_fractions(divisors))[linear.rows], 0)
    return divisors if are_exactly(term.weights, reciprocals) else None


def are_exactly(reals: Reals, fractions: Array) -> bool:
    try:
        return np.array_equal(reals.exact, fractions)
    except Undecided:  # they are irrational
        return False


class _GraphWriter(NodeWriter):
    """A model from X to Y, which is the last node of a graph that is `laid_out`."""

    def __init__(self, graph: Graph, dtype: DTypeLike) -> None:
        activations = filter(None, (node.op.as_activation for node in graph.nodes))
        super().__init__("XY", max([_OLDEST_OPSET, *(op.onnx_opset for op in activations)]), dtype)
        self.graph, self.values = graph, {INPUT: Written("X", (graph.input_size,))}

    def model(self) -> onnx.ModelProto:
        for node in self.graph.nodes:
            self.values[node.id] = node.by_kind(self)
        last = self._flat(self.values[self.graph.last])
        if not self._nodes or self._nodes[-1].output[0] != last:
            self.emit("Identity", last)
        self._nodes[-1].output[0] = "Y"
        kind, sizes = helper.np_dtype_to_tensor_dtype(self.dtype), self.graph.sizes
        inputs = [helper.make_tensor_value_info("X", kind, (1, sizes[INPUT]))]
        outputs = [helper.make_tensor_value_info("Y", kind, (1, sizes[self.graph.last]))]
        body = helper.make_graph(self._nodes, "network", inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", self.opset)]
        ir_version = helper.find_min_ir_version_for(opsets)
        return helper.make_model(body, opset_imports=opsets, ir_version=ir_version, producer_name="relucid")

    def shaped(self, value: Written, shape: Shape) -> str:
        if value.shape == shape:
            return value.name
        if len(shape) == 1:
            return self.emit("Flatten", value.name)
        return self.emit("Reshape", value.name, self.integers((-1, *shape)))

    def _flat(self, value: Written) -> str:
        return self.shaped(value, (math.prod(value.shape),))

    def activation(self, node: Node, op: Activation) -> Written:
        source = self.values[node.sources[0]]
        return Written(op.write_onnx(self._emit_with_numbers, source.name), source.shape)

    def maximum(self, node: Node, op: Maximum) -> Written:
        source = self.values[node.sources[0]]
        if op.windows and _fits_a_pool(op.windows):
            shape, source_shape = layout.pool_shapes(op.windows, op.source_size)
            return Written(self.emit("MaxPool", self.shaped(source, source_shape), **_geometry(op.windows)), shape)
        return Written(self.largest(self._gather(source, op.groups), axis=2), (node.size,))

    def coupled(self, node: Node, op: Coupled) -> Written:
        raise AssertionError("a graph that is laid out has none")

    def _emit_with_numbers(self, kind: str, /, *inputs: str | float, **attributes: float | str) -> str:
        names = (each if isinstance(each, str) else self.numbers(each) for each in inputs)
        return self.emit(kind, *names, **attributes)

    def _gather(self, source: Written, table: Indices) -> str:
        return self.emit("Gather", self._flat(source), self.indices(table), axis=1)

    def affine(self, node: Node, op: Affine) -> Written:
        """The first layer whose channels the bias is constant on takes it. If none does, it is added last."""
        bias, total = op.bias.value, ""
        for term, source in zip(op.terms, node.sources, strict=True):
            own_bias = _channel_bias(term.map, bias)
            if own_bias is not None:
                bias = np.zeros_like(bias)
            name = self.shaped(self._term(term, source, own_bias), node.shape)
            total = self.emit("Add", total, name) if total else name
        if bias.any():
            total = self.emit("Add", total, self.numbers(layout.compact(bias, node.shape)))
        return Written(total, node.shape)

    def _term(self, term: Term, source: int, bias: Array | None) -> Written:
        def layer_inputs(source_shape: Shape) -> list[str]:
            shift = [] if bias is None else [self.numbers(bias)]
            weights = self.numbers(layout.stored_weights(term.map)[0])
            return [self.shaped(self.values[source], source_shape), weights, *shift]

        def dense(linear: Dense) -> Written:
            return Written(self.emit("Gemm", *layer_inputs(linear.shape[1:]), transB=1), linear.shape[:1])

        def convolution(linear: Convolution) -> Written:
            (shape, source_shape), kind = layout.convolution_shapes(linear), "Conv"
            attributes = _geometry(linear.windows)
            if linear.transposed:
                kind = "ConvTranspose"
                attributes["output_padding"] = [max(-overhang, 0) for overhang in linear.windows.overhang]
            return Written(self.emit(kind, *layer_inputs(source_shape), group=len(linear.weights), **attributes), shape)

        def sparse(linear: Sparse) -> Written:
            if (divisors := float32_divisors(term)) is None:
                return self._weighted_sum(linear, source)
            sums = self._weighted_sum(linear.with_weights((linear.weights != 0).astype(float)), source)
            return Written(self.emit("Div", sums.name, self.numbers(layout.compact(divisors, sums.shape))), sums.shape)

        def pool(linear: layout.ListedPool) -> Written:
            is_plain_average = np.array_equal(linear.weights, 1 / np.bincount(linear.rows)[linear.rows])
            if not (is_plain_average and _fits_a_pool(linear.windows) and set(linear.windows.dilations) == {1}):
                return sparse(linear)
            shape, source_shape = layout.pool_shapes(linear.windows, linear.inputs)
            attributes = {name: each for name, each in _geometry(linear.windows).items() if name != "dilations"}
            return Written(
                self.emit("AveragePool", self.shaped(self.values[source], source_shape), **attributes), shape
            )

        return layout.by_map(term.map, dense, convolution, sparse, pool)

    def _weighted_sum(self, linear: Sparse, source: int) -> Written:
        value = self.values[source]
        if linear.is_diagonal:
            return Written(self._scaled(value.name, linear.weights, value.shape), value.shape)
        columns, weights = layout.row_table(linear)
        if linear.fan_in <= 1:
            return Written(
                self._scaled(self._gather(value, columns[:, 0]), weights, linear.shape[:1]), linear.shape[:1]
            )
        products = self._gather(value, columns)
        if (weights != 1).any():
            products = self.emit("Mul", products, self.numbers(weights))
        return Written(self.emit("ReduceSum", products, self.integers((2,)), keepdims=0), linear.shape[:1])

    def _scaled(self, name: str, factors: Array, shape: Shape) -> str:
        return name if (factors == 1).all() else self.emit("Mul", name, self.numbers(layout.compact(factors, shape)))


def _channel_bias(linear: LinearMap, bias: Array) -> Array | None:
    """A bias as one number for each channel, if a dense layer or a convolution can hold it so."""
    count = layout.by_map(
        linear, lambda matrix: matrix.shape[0], lambda filters: layout.convolution_shapes(filters)[0][0], lambda _: 0
    )
    if not count or not bias.any():
        return None
    channels = bias.reshape(count, -1)
    return channels[:, 0] if (channels == channels[:, :1]).all() else None


def _fits_a_pool(windows: Windows) -> bool:
    """Whether padding that is shorter than the kernel gives just these positions."""
    beyond = np.array(windows.overhang)
    return bool(
        np.all([beyond < windows.kernel, -beyond < windows.strides, np.less(windows.leading_pads, windows.kernel)])
    )


def _geometry(windows: Windows) -> dict[str, Any]:
    pads = windows.onnx_pads
    return {"kernel_shape": windows.kernel, "strides": windows.strides, "dilations": windows.dilations, "pads": pads}


def as_onnx(graph: Graph, dtype: DTypeLike = np.float64) -> onnx.ModelProto:
    """A model from X to Y, which is the graph's last node."""
    return _GraphWriter(layout.laid_out(replace(graph, input_shape=(graph.input_size,))), dtype).model()
