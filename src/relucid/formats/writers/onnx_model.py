"""A graph as an ONNX model, with the operators that an exporter would have used."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from relucid.core.arrays import Array, Indices, Shape
from relucid.core.errors import InputError, Undecided
from relucid.core.rounding import Reals, as_fractions
from relucid.formats.writers import layout
from relucid.graph.graph import INPUT, Graph, Node
from relucid.ops import Activation, Affine, Coupled, Maximum
from relucid.ops.affine import Term
from relucid.ops.maps import Convolution, Dense, LinearMap, Sparse
from relucid.ops.windows import Windows

Place: TypeAlias = tuple[int, int]  # of a term: its node, and its number there

_OLDEST_OPSET = 14  # which a model gets unless one of its activations needs a later one
_AXES_AS_INPUT_SINCE = 18


class Port(NamedTuple):
    name: str
    shape: Shape  # for one sample
    batch: str | None = None  # the name of the leading dimension, if that is open


@dataclass(frozen=True)
class Interface:
    """A model as its callers see it. The graph's input and last node hold the ports one after another."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    softmax: str = ""  # Softmax or LogSoftmax, if the last node holds the scores before one

    @staticmethod
    def flat(inputs: int, outputs: int) -> Interface:
        return Interface((Port("X", (1, inputs)),), (Port("Y", (1, outputs)),))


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


class OnnxWriter:
    """It takes a graph that is `laid_out`. Subclasses can change how a layer gets its `weights` and its `operand`."""

    def __init__(self, graph: Graph, interface: Interface, dtype: type[np.floating[Any]] = np.float32) -> None:
        self.graph, self.interface, self.dtype = graph, interface, dtype
        self.values: dict[int, Written] = {}
        activations = filter(None, (node.op.as_activation for node in graph.nodes))
        self._opset = max([_OLDEST_OPSET, *(op.onnx_opset for op in activations)])
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._taken = {port.name for port in (*interface.inputs, *interface.outputs)}

    def weights(self, array: Array, axis: int, place: Place) -> str:
        """`axis` counts the layer's output channels."""
        return self.numbers(array)

    def operand(self, source: int, shape: Shape, place: Place) -> str:
        return self.shaped(self.values[source], shape)

    def model(self) -> onnx.ModelProto:
        self.values[INPUT] = self._inputs()
        for node in self.graph.nodes:
            self.values[node.id] = node.by_kind(self)
        self._outputs(self.values[self.graph.last])
        inputs, outputs = (list(map(self._port, ports)) for ports in (self.interface.inputs, self.interface.outputs))
        body = helper.make_graph(self._nodes, "network", inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", self._opset)]
        ir_version = helper.find_min_ir_version_for(opsets)
        return helper.make_model(body, opset_imports=opsets, ir_version=ir_version, producer_name="relucid")

    def _name(self, kind: str) -> str:
        name = f"{kind.lower()}_{len(self._taken)}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def emit_several(self, kind: str, inputs: list[str], count: int, **attributes: Any) -> list[str]:
        outputs = [self._name(kind) for _ in range(count)]
        self._nodes.append(helper.make_node(kind, inputs, outputs, outputs[0], **attributes))
        return outputs

    def emit(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.emit_several(kind, list(inputs), 1, **attributes)[0]

    def constant(self, array: Array) -> str:
        self._constants.append(numpy_helper.from_array(array, self._name("constant")))
        return self._constants[-1].name

    def numbers(self, values: Array | float) -> str:
        with np.errstate(over="ignore"):
            array = np.asarray(values).astype(self.dtype)
        if not np.isfinite(array).all():
            raise InputError(f"a weight is beyond the range of {array.dtype}")
        return self.constant(array)

    def _integers(self, values: Indices | Shape) -> str:
        return self.constant(np.array(values, np.int64))

    def shaped(self, value: Written, shape: Shape) -> str:
        if value.shape == shape:
            return value.name
        if len(shape) == 1:
            return self.emit("Flatten", value.name)
        return self.emit("Reshape", value.name, self._integers((-1, *shape)))

    def _flat(self, value: Written) -> str:
        return self.shaped(value, (math.prod(value.shape),))

    def _port(self, port: Port) -> onnx.ValueInfoProto:
        shape = port.shape if port.batch is None else (port.batch or None, *port.shape[1:])
        return helper.make_tensor_value_info(port.name, helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype)), shape)

    def _inputs(self) -> Written:
        first, *others = ports = self.interface.inputs
        if not others and len(first.shape) > 1 and first.shape[0] == 1:
            return Written(first.name, first.shape[1:])
        rows = [self.emit("Reshape", port.name, self._integers((-1, math.prod(port.shape)))) for port in ports]
        return Written(self.emit("Concat", *rows, axis=1) if others else rows[0], (self.graph.input_size,))

    def _outputs(self, last: Written) -> None:
        if self.interface.softmax:
            last = Written(self.emit(self.interface.softmax, self._flat(last), axis=1), (math.prod(last.shape),))
        start = 0
        for port in self.interface.outputs:
            value, size = last, math.prod(port.shape)
            if len(self.interface.outputs) > 1:
                value, start = Written(self._gather(last, start + np.arange(size)), (size,)), start + size
            if port.shape != (1, *value.shape):
                shape = port.shape if port.batch is None else (-1, *port.shape[1:])
                self.emit("Reshape", value.name, self._integers(shape))
            elif not self._nodes or self._nodes[-1].output[0] != value.name:
                self.emit("Identity", value.name)
            self._nodes[-1].output[0] = port.name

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

    def largest(self, name: str, axis: int | None = None) -> str:
        """The maximum along an axis, or of all elements."""
        if axis is None:
            return self.emit("ReduceMax", name, keepdims=0)
        if self._opset < _AXES_AS_INPUT_SINCE:
            return self.emit("ReduceMax", name, axes=[axis], keepdims=0)
        return self.emit("ReduceMax", name, self._integers((axis,)), keepdims=0)

    def _gather(self, source: Written, table: Indices) -> str:
        if table.ndim == 2 and min(table.shape) > 2 and (table - table[:, :1] == table[:1] - table[0, 0]).all():
            # Windows of one shape need only their corners.
            index = self.emit("Add", self._integers(table[:, :1]), self._integers(table[0] - table[0, 0]))
        else:
            index = self._integers(table)
        return self.emit("Gather", self._flat(source), index, axis=1)

    def affine(self, node: Node, op: Affine) -> Written:
        """The first layer whose channels the bias is constant on takes it. If none does, it is added last."""
        bias, total = op.bias.value, ""
        for number, (term, source) in enumerate(zip(op.terms, node.sources, strict=True)):
            own_bias = _channel_bias(term.map, bias)
            if own_bias is not None:
                bias = np.zeros_like(bias)
            name = self.shaped(self._term(term, source, (node.id, number), own_bias), node.shape)
            total = self.emit("Add", total, name) if total else name
        if bias.any():
            total = self.emit("Add", total, self.numbers(layout.compact(bias, node.shape)))
        return Written(total, node.shape)

    def _term(self, term: Term, source: int, place: Place, bias: Array | None) -> Written:
        def layer_inputs(source_shape: Shape) -> list[str]:
            shift = [] if bias is None else [self.numbers(bias)]
            weights = self.weights(*layout.stored_weights(term.map), place)
            return [self.operand(source, source_shape, place), weights, *shift]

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
                return self._weighted_sum(linear, source, place)
            sums = self._weighted_sum(linear.with_weights((linear.weights != 0).astype(float)), source, place)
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

    def _weighted_sum(self, linear: Sparse, source: int, place: Place) -> Written:
        value = self.values[source]
        if linear.is_diagonal:
            return Written(self._scaled(value.name, linear.weights, value.shape), value.shape)
        columns, weights = layout.row_table(linear)
        if linear.fan_in <= 1:
            return Written(
                self._scaled(self._gather(value, columns[:, 0]), weights, linear.shape[:1]), linear.shape[:1]
            )
        products = self._gather(Written(self.operand(source, linear.shape[1:], place), linear.shape[1:]), columns)
        if (weights != 1).any():
            products = self.emit("Mul", products, self.weights(*layout.stored_weights(linear), place))
        return Written(self.emit("ReduceSum", products, self._integers((2,)), keepdims=0), linear.shape[:1])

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


def as_onnx(graph: Graph) -> onnx.ModelProto:
    """A float64 model from X to Y, which is the graph's last node."""
    graph = layout.laid_out(replace(graph, input_shape=(graph.input_size,)))
    return OnnxWriter(graph, Interface.flat(graph.input_size, graph.sizes[graph.last]), np.float64).model()
