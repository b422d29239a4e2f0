"""A graph as an ONNX model, with the operators that an exporter would have used."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from relucid.core.arrays import Array, Indices, Shape
from relucid.core.errors import InputError, Undecided
from relucid.core.rounding import Reals, as_fractions
from relucid.formats.writers import layout
from relucid.graph.graph import INPUT, Graph, Node
from relucid.graph.spelling import written_out
from relucid.ops import Affine, Maximum
from relucid.ops.affine import Term
from relucid.ops.maps import Convolution, Dense, Sparse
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

    @property
    def input_shape(self) -> Shape:
        return self.inputs[0].shape if len(self.inputs) == 1 else ()


class Value(NamedTuple):
    name: str
    shape: Shape  # without the batch axis, which every value has


def float32_divisors(term: Term) -> Array | None:
    """One for each output, if the term adds up elements and divides by it. Its reciprocal would be rounded."""
    linear = term.map
    if term.weights.error is None or not isinstance(linear, Sparse):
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
    """Subclasses can change how a layer gets its `weights` and its `operand`."""

    def __init__(self, graph: Graph, interface: Interface, dtype: type[np.floating[Any]] = np.float32) -> None:
        self.graph, self.interface, self.dtype = graph, interface, dtype
        self.shapes = layout.node_shapes(graph, interface.input_shape)
        self.values: dict[int, Value] = {}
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
            self.values[node.id] = self._node(node)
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

    def shaped(self, value: Value, shape: Shape) -> str:
        if value.shape == shape:
            return value.name
        if len(shape) == 1:
            return self.emit("Flatten", value.name)
        return self.emit("Reshape", value.name, self._integers((-1, *shape)))

    def _flat(self, value: Value) -> str:
        return self.shaped(value, (math.prod(value.shape),))

    def _port(self, port: Port) -> onnx.ValueInfoProto:
        shape = port.shape if port.batch is None else (port.batch or None, *port.shape[1:])
        return helper.make_tensor_value_info(port.name, helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype)), shape)

    def _inputs(self) -> Value:
        first, *others = ports = self.interface.inputs
        if not others and len(first.shape) > 1 and first.shape[0] == 1:
            return Value(first.name, first.shape[1:])
        rows = [self.emit("Reshape", port.name, self._integers((-1, math.prod(port.shape)))) for port in ports]
        return Value(self.emit("Concat", *rows, axis=1) if others else rows[0], (self.graph.input_size,))

    def _outputs(self, last: Value) -> None:
        if self.interface.softmax:
            last = Value(self.emit(self.interface.softmax, self._flat(last), axis=1), (math.prod(last.shape),))
        start = 0
        for port in self.interface.outputs:
            value, size = last, math.prod(port.shape)
            if len(self.interface.outputs) > 1:
                value, start = Value(self._gather(last, start + np.arange(size)), (size,)), start + size
            if port.shape != (1, *value.shape):
                shape = port.shape if port.batch is None else (-1, *port.shape[1:])
                self.emit("Reshape", value.name, self._integers(shape))
            elif not self._nodes or self._nodes[-1].output[0] != value.name:
                self.emit("Identity", value.name)
            self._nodes[-1].output[0] = port.name

    def _node(self, node: Node) -> Value:
        if isinstance(node.op, Affine):
            return self._affine(node, node.op)
        source, shape = self.values[node.sources[0]], self.shapes[node.sources[0]]
        if activation := node.op.as_activation:
            return Value(activation.write_onnx(self._emit_with_numbers, source.name), source.shape)
        assert isinstance(node.op, Maximum)
        if windows := layout.pool_windows(node.op.groups, shape):
            pool = self.emit("MaxPool", self.shaped(source, shape), **_geometry(windows))
            return Value(pool, self.shapes[node.id])
        return Value(self.largest(self._gather(source, node.op.groups), axis=2), (node.size,))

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

    def _gather(self, source: Value, table: Indices) -> str:
        if table.ndim == 2 and min(table.shape) > 2 and (table - table[:, :1] == table[:1] - table[0, 0]).all():
            # Windows of one shape need only their corners.
            index = self.emit("Add", self._integers(table[:, :1]), self._integers(table[0] - table[0, 0]))
        else:
            index = self._integers(table)
        return self.emit("Gather", self._flat(source), index, axis=1)

    def _affine(self, node: Node, op: Affine) -> Value:
        shape, bias, total = self.shapes[node.id], op.bias.value, ""
        for number, (term, source) in enumerate(zip(op.terms, node.sources, strict=True)):
            if isinstance(term.map, Sparse):
                value = self._sparse(term, term.map, source, (node.id, number))
            else:
                assert isinstance(term.map, Dense | Convolution)
                channels = bias.reshape(layout.output_shape(term.map, ())[0], -1)
                takes_bias = bool(bias.any() and (channels == channels[:, :1]).all())
                value = self._layer(term.map, source, (node.id, number), channels[:, 0] if takes_bias else None)
                bias = 0 * bias if takes_bias else bias
            total = self.emit("Add", total, self.shaped(value, shape)) if total else self.shaped(value, shape)
        return Value(self.emit("Add", total, self.numbers(layout.compact(bias, shape))) if bias.any() else total, shape)

    def _layer(self, linear: Dense | Convolution, source: int, place: Place, bias: Array | None) -> Value:
        shift = [] if bias is None else [self.numbers(bias)]
        weights = self.weights(*layout.stored_weights(linear), place)
        if isinstance(linear, Dense):
            product = self.emit("Gemm", self.operand(source, linear.shape[1:], place), weights, *shift, transB=1)
            return Value(product, linear.shape[:1])
        shape, source_shape = layout.convolution_shapes(linear)
        operands = self.operand(source, source_shape, place), weights
        kind, attributes = "Conv", _geometry(linear.windows)
        if linear.transposed:
            kind, attributes["output_padding"] = "ConvTranspose", (-layout.overhang(linear.windows)).clip(0).tolist()
        return Value(self.emit(kind, *operands, *shift, group=len(linear.weights), **attributes), shape)

    def _sparse(self, term: Term, linear: Sparse, source: int, place: Place) -> Value:
        value, shape = self.values[source], self.shapes[source]
        if windows := layout.average_windows(linear, shape):
            attributes = {name: each for name, each in _geometry(windows).items() if name != "dilations"}
            pool = self.emit("AveragePool", self.shaped(value, shape), **attributes)
            return Value(pool, (shape[0], *windows.positions))
        if (divisors := float32_divisors(term)) is None:
            return self._weighted_sum(linear, source, place)
        sums = self._weighted_sum(linear.with_weights(1.0 * (linear.weights != 0)), source, place)
        return Value(self.emit("Div", sums.name, self.numbers(layout.compact(divisors, sums.shape))), sums.shape)

    def _weighted_sum(self, linear: Sparse, source: int, place: Place) -> Value:
        value = self.values[source]
        if linear.is_diagonal:
            return Value(self._scaled(value.name, linear.weights, value.shape), value.shape)
        columns, weights = layout.row_table(linear)
        if linear.fan_in <= 1:
            return Value(self._scaled(self._gather(value, columns[:, 0]), weights, linear.shape[:1]), linear.shape[:1])
        products = self._gather(Value(self.operand(source, linear.shape[1:], place), linear.shape[1:]), columns)
        if (weights != 1).any():
            products = self.emit("Mul", products, self.weights(*layout.stored_weights(linear), place))
        return Value(self.emit("ReduceSum", products, self._integers((2,)), keepdims=0), linear.shape[:1])

    def _scaled(self, name: str, factors: Array, shape: Shape) -> str:
        return name if (factors == 1).all() else self.emit("Mul", name, self.numbers(layout.compact(factors, shape)))


def _geometry(windows: Windows) -> dict[str, Any]:
    pads = [*windows.leading_pads, *layout.overhang(windows).clip(0).tolist()]
    return {"kernel_shape": windows.kernel, "strides": windows.strides, "dilations": windows.dilations, "pads": pads}


def as_onnx(graph: Graph) -> onnx.ModelProto:
    """A float64 model from X to Y, which is the graph's last node."""
    return OnnxWriter(written_out(graph), Interface.flat(graph.input_size, graph.sizes[graph.last]), np.float64).model()
