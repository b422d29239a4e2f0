"""Walk an ONNX graph, apply each node's import rule, and so build the network."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx

from relucid.core.arrays import FLOAT_TYPES, Array, Shape
from relucid.core.budget import Budget
from relucid.core.errors import InputError, located, quoted
from relucid.core.rounding import Reals
from relucid.formats.onnx import integer_operators, layers, logic, movement, quantized, resizing, sliding, tabular
from relucid.formats.onnx.agreement import MISMATCH, PLAIN_AGREEMENT
from relucid.formats.onnx.constants import LAYERS, fold
from relucid.formats.onnx.integers import IntegerUse, zero_point_of
from relucid.formats.onnx.isolated import Isolated
from relucid.formats.onnx.ports import input_ports, joint_type, shape_of, type_of
from relucid.formats.onnx.runtime import kernel_of, run_node
from relucid.formats.onnx.values import (
    Call,
    Constant,
    Tensor,
    TensorBuilder,
    Value,
    checked_size,
    elements_of,
)
from relucid.formats.onnx.weights import read_array
from relucid.graph.graph import INPUT
from relucid.graph.network import Elements, Network
from relucid.graph.whole_inputs import WholeInputs

_RULES = LAYERS | movement.RULES | logic.RULES | quantized.RULES | integer_operators.RULES
OPERATORS = frozenset({*_RULES, "Constant", "ConstantOfShape", "Range"})  # the last ones only ever make constants
_STANDARD_DOMAINS = ("", "ai.onnx")
_RULES_BY_DOMAIN = dict.fromkeys(_STANDARD_DOMAINS, _RULES) | {
    "com.microsoft": integer_operators.CONTRIBUTED,
    "ai.onnx.ml": layers.MACHINE_LEARNING | movement.MACHINE_LEARNING | tabular.RULES,
}
# onnxruntime departs from the standard on some of these operators' attributes, and a dead unit would hide that.
_CHECKED_ALONE = frozenset({*sliding.RULES, *resizing.RULES, "Pad", "Slice"})
_GELU_CONSTANTS = 0.5, 1.0, math.sqrt(2), math.sqrt(2 / math.pi), 0.044715, 0.044715 * math.sqrt(2 / math.pi)
_GELU_TOLERANCE = 3e-5  # relative; onnxruntime's is 1e-5, and around a root of 2 that has only six digits


class Translation(NamedTuple):
    network: Network  # with no runtime yet
    input_shapes: dict[str, Shape]
    outputs: list[str]
    excess: Elements | None  # one of these is positive wherever a pair of products saturates
    code_types: dict[str, dict[int, np.dtype[Any]]]  # by a node's first output, and the position of its input
    samples: dict[str, Array]  # zeros of the shape and type of each tensor that varies, which take no memory


def translate(model: onnx.ModelProto, budget: Budget, follows_kernels: bool = True) -> Translation:
    """With `follows_kernels`, integer operators compute what they do on this processor, and not exact sums."""
    if not model.graph.output:
        raise InputError("not an ONNX model with an output")
    walk = _Walk(model, follows_kernels)
    with np.errstate(all="ignore"):
        for position, node in enumerate(model.graph.node):
            budget.check()
            with located(_describe(node, position)):
                walk.add(node)
    return walk.finish()


class _Walk:
    """What is known of the names in an ONNX graph, up to some node."""

    def __init__(self, model: onnx.ModelProto, follows_kernels: bool) -> None:
        self.model, self.follows_kernels = model, follows_kernels
        ports = input_ports(model)
        self.varying = _refuse_unsupported(model, {port.name for port in ports})
        self.may_have_gelu = any(node.op_type in ("Erf", "Tanh") for node in model.graph.node)
        self.values: dict[str, Value] = {}
        for tensor in model.graph.initializer:
            with located(f"weight {quoted(tensor.name)}"):
                self.values[tensor.name] = self._literal(Constant(read_array(tensor)))
        self.integers = IntegerUse(self.values)
        self.code_types: dict[str, dict[int, np.dtype[Any]]] = {}

        self.input_type = joint_type(ports)
        self.input_shapes = {port.name: shape_of(port) for port in ports}
        joint_shape = _joint_shape(list(self.input_shapes.values()))
        checked_size(joint_shape)
        self.builder = TensorBuilder(joint_shape, self.input_type)
        self.types = {port.name: type_of(port) for port in ports}  # of the tensors that vary
        sizes = map(math.prod, self.input_shapes.values())
        self.whole_inputs = WholeInputs.of_ports(zip(self.types.values(), sizes, strict=True))
        start = 0
        for name, shape in self.input_shapes.items():
            self._add_input(name, Tensor(INPUT, start + self.builder.whole(INPUT, shape).index))
            start += math.prod(shape)

    def _add_input(self, name: str, x: Tensor) -> None:
        self.values[name], dtype = x, self.types[name]
        if dtype.name in ("int8", "uint8") and (zero := zero_point_of(name, self.model.graph.node)) is not None:
            self.values[name] = quantized.input_codes(self.builder, x, dtype, self.values.get(zero))
            self.types[name] = self.input_type  # as for all codes, whose own types `integers` keeps
            self.integers.note_input(name, dtype)

    def _literal(self, value: Value) -> Value:
        return _reaching_gelu_constant(value) if self.may_have_gelu else value

    def add(self, node: onnx.NodeProto) -> None:
        builder, nodes_before = self.builder, len(self.builder.nodes)
        if not self.varying.isdisjoint(node.input):
            self.integers.check(node)
        operands = node.input[::-1] if node.op_type == "Where" else node.input  # its condition comes first
        builder.dtype = next((self.types[name] for name in operands if name in self.types), self.input_type)
        for name, result in zip(node.output, self._convert(node), strict=False):
            self.values[name] = self._literal(result) if node.op_type == "Constant" else result
            if isinstance(result, Tensor):
                self.types[name] = np.dtype(np.int64) if logic.is_position(node, name) else builder.dtype
        if len(builder.nodes) > nodes_before and builder.dtype.kind == "f":
            builder.float_types.add(builder.dtype.name)

    def _convert(self, node: onnx.NodeProto) -> list[Value]:
        model, types = self.model, self.types
        code_types = self.integers.code_types(node)
        self.code_types |= dict.fromkeys(node.output[:1], code_types)
        kernel = partial(kernel_of, node, model) if self.follows_kernels else None
        inputs = [_lookup(self.values, name) if name else None for name in node.input]
        try:
            opset = max((each.version for each in model.opset_import if each.domain in _STANDARD_DOMAINS), default=0)
            attributes = {each.name: _attribute(each) for each in node.attribute}
            call = Call(self.builder, inputs, attributes, len(node.output), opset, code_types, kernel)
            if node.op_type == "CastLike" and node.input[1] in types:
                call.attributes["to"] = onnx.helper.np_dtype_to_tensor_dtype(types[node.input[1]])
            takes_constants = node.op_type in movement.RULES or node.op_type in quantized.ON_CONSTANTS_TOO
            if not takes_constants and not any(isinstance(value, Tensor) for value in inputs):
                return list(fold(node, call, model))
            rule = _RULES_BY_DOMAIN[node.domain][node.op_type]
            is_whole = any(types[name].kind != "f" for name in node.input if name in types)
            results = logic.on_whole_numbers(node.op_type, rule, call) if is_whole else rule(call)
            if node.op_type in _CHECKED_ALONE and isinstance(inputs[0], Tensor):
                _check_alone(node, call, model)
        except InputError:
            raise
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:  # NumPy checks shapes
            raise InputError(f"its inputs or attributes are invalid: {error}") from None
        return results if isinstance(results, list) else [results]

    def finish(self) -> Translation:
        graph, builder = self.model.graph, self.builder
        masks = {name for node in graph.node if node.op_type == "Dropout" for name in node.output[1:]}
        names = [port.name for port in graph.output if port.name not in masks]
        for name in names:
            self.integers.check_output(name)
        network = self._network([_output(builder, self.values, name) for name in names])
        excess = None
        if builder.excess_arguments:
            excess = Elements.concatenate([elements_of(each) for each in builder.excess_arguments])
        samples = {
            name: np.broadcast_to(np.zeros((), dtype), self.values[name].shape) for name, dtype in self.types.items()
        }
        return Translation(network, self.input_shapes, names, excess, self.code_types, samples)

    def _network(self, outputs: list[Tensor]) -> Network:
        builder = self.builder
        graph = builder.build()
        inputs = Tensor(INPUT, np.arange(builder.sizes[INPUT]))
        variables = {"X": elements_of(inputs), "Y": Elements.concatenate([elements_of(each) for each in outputs])}
        after_scores = ""
        if len(outputs) == 1 and outputs[0].node in builder.scores_behind and builder.is_whole(outputs[0]):
            scores, after_scores = builder.scores_behind[outputs[0].node]
            variables["scores"] = elements_of(scores)
        network = Network(
            graph,
            variables,
            graph.input_shape,
            _joint_shape([output.shape for output in outputs]),
            self.input_type.name,
            computes_in=min(builder.float_types, key=FLOAT_TYPES.index, default=None),
            after_scores=after_scores,
            uncovered=builder.uncovered,
            stands_for_reals=not (builder.excess_arguments or graph.has_dynamic_steps),
            whole_inputs=self.whole_inputs,
        )
        if network.is_quantized and {self.input_type.name, *builder.float_types} != {"float32"}:
            raise InputError("a quantized model must take float32, and compute in no other float type")
        return network


def _reaching_gelu_constant(value: Value) -> Value:
    """onnxruntime takes a pattern for GELU if its constants are nearly right, and then uses the right ones."""
    if not isinstance(value, Constant) or value.stored.size != 1 or value.stored.dtype.name not in FLOAT_TYPES[1:]:
        return value
    for ideal in _GELU_CONSTANTS:
        distance = abs(float(value.stored.item()) - ideal)
        if np.finfo(np.float32).eps / 2 * ideal < distance < _GELU_TOLERANCE * ideal:
            return Constant(value.stored, Reals.within(value.stored, 1.01 * distance))
    return value


def _joint_shape(shapes: list[Shape]) -> Shape:
    return shapes[0] if len(shapes) == 1 else (sum(map(math.prod, shapes)),)


def _describe(node: onnx.NodeProto, position: int) -> str:
    kind = node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
    return f"node {quoted(node.name) if node.name else position} ({kind})"


def _refuse_unsupported(model: onnx.ModelProto, varying: set[str]) -> set[str]:
    """Name every operator that is missing at once. Return the names that depend on the input."""
    missing: dict[str, str] = {}
    for position, node in enumerate(model.graph.node):
        has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)
        is_foreign = node.domain not in _RULES_BY_DOMAIN
        if has_subgraph or is_foreign or (node.op_type not in ("Shape", "Size") and not varying.isdisjoint(node.input)):
            varying.update(node.output)
            if node.op_type not in _RULES_BY_DOMAIN.get(node.domain, ()):
                missing.setdefault(node.op_type, _describe(node, position))
    if missing:
        noun = "operators" if len(missing) > 1 else "operator"
        raise InputError(f"unsupported {noun}: {', '.join(missing.values())}")
    return varying


def _lookup(values: dict[str, Value], name: str) -> Value:
    if name not in values:
        raise InputError(f"{quoted(name)} is used, but no earlier node gives it a value that relucid supports")
    return values[name]


def _output(builder: TensorBuilder, values: dict[str, Value], name: str) -> Tensor:
    value = _lookup(values, name)
    if not math.prod(value.shape) or (isinstance(value, Constant) and value.stored.dtype.kind not in "biuf"):
        raise InputError(f"output {quoted(name)} is empty or holds no numbers")
    if isinstance(value, Tensor):
        return value
    zeros = builder.scaled_sum([(Tensor(INPUT, np.zeros(value.shape, np.intp)), Reals.of(0.0))])
    return builder.shifted(zeros, value.reals)


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return read_array(value)
    return value.decode() if isinstance(value, bytes) else value


def _check_alone(node: onnx.NodeProto, call: Call, model: onnx.ModelProto) -> None:
    """Compare this one node with onnxruntime on a random input."""
    if any(isinstance(value, Tensor) for value in call.inputs[1:]):
        return
    # In float32, which onnxruntime has every kernel for.
    sample = np.random.default_rng(0).standard_normal(call.value(0).shape, np.float32)
    feeds = {name: call.constant(position).stored for position, name in enumerate(node.input) if name and position}
    feeds = {name: each.astype(np.float32) if each.dtype.kind == "f" else each for name, each in feeds.items()}
    if node.op_type == "Pad" and call.has(2):  # it may pad integers
        feeds[node.input[2]] = feeds[node.input[2]].astype(np.float32)
    theirs = run_node(node, feeds | {node.input[0]: sample}, model)[0]
    ours = Isolated(_RULES[node.op_type], call, sample.shape).evaluate(sample)
    tolerance = 10 * PLAIN_AGREEMENT * np.abs(ours).max(initial=0) + np.finfo(sample.dtype).tiny
    if ours.shape != theirs.shape or (np.abs(ours - theirs)[np.isfinite(theirs)] > tolerance).any():
        raise InputError(MISMATCH)
