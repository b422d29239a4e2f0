"""Walk an ONNX graph, apply each node's import rule, and so build the network."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx

from relucid.core.arrays import FLOAT_TYPES, Array, Shape
from relucid.core.budget import Budget
from relucid.core.errors import InputError, located, quoted
from relucid.core.rounding import Reals
from relucid.formats.onnx import (
    attention,
    control,
    indexing,
    integer_operators,
    layers,
    logic,
    masks,
    movement,
    quantized,
    recurrent,
    scatter,
    tabular,
)
from relucid.formats.onnx.alone import check_alone
from relucid.formats.onnx.constants import LAYERS, fold
from relucid.formats.onnx.integers import IntegerUse, zero_point_of
from relucid.formats.onnx.ports import input_ports, joint_type, shape_of, type_of
from relucid.formats.onnx.runtime import kernel_of
from relucid.formats.onnx.values import (
    Call,
    Constant,
    Tensor,
    TensorBuilder,
    Value,
    checked_size,
    elements_of,
)
from relucid.formats.onnx.weights import all_nodes, names_read, read_array, subgraphs_of
from relucid.graph.graph import INPUT
from relucid.graph.network import SCORES_OF_CODES, Elements, Network
from relucid.graph.whole_inputs import WholeInputs

_RULES = LAYERS | movement.RULES | logic.RULES | quantized.RULES | integer_operators.RULES
_RULES |= attention.RULES | recurrent.RULES | scatter.RULES
_ONLY_CONSTANTS = "Constant", "ConstantOfShape", "Range"  # these need no rule, since they are always folded
OPERATORS = frozenset({*_RULES, *control.RULES, *_ONLY_CONSTANTS})
_STANDARD_DOMAINS = ("", "ai.onnx")
_RULES_BY_DOMAIN = dict.fromkeys(_STANDARD_DOMAINS, _RULES) | {
    "com.microsoft": integer_operators.CONTRIBUTED,
    "ai.onnx.ml": layers.MACHINE_LEARNING | movement.MACHINE_LEARNING | tabular.RULES,
}
_GELU_CONSTANTS = 0.5, 1.0, math.sqrt(2), math.sqrt(2 / math.pi), 0.044715, 0.044715 * math.sqrt(2 / math.pi)
_GELU_TOLERANCE = 3e-5  # relative; onnxruntime's is 1e-5, and around a root of 2 that has only six digits


class Translation(NamedTuple):
    network: Network  # with no runtime yet
    input_shapes: dict[str, Shape]
    outputs: list[str]
    excess: Elements | None  # one of these is positive wherever a pair of products saturates
    code_types: dict[str, dict[int, np.dtype[Any]]]  # by a node's first output, and the position of its input
    samples: dict[str, Array]  # zeros of the shape and type of each tensor that varies, which take no memory
    values: dict[str, Value]  # what each name stands for
    has_vector_factor: bool  # some MatMul has a vector for its second factor


def translate(model: onnx.ModelProto, budget: Budget, follows_kernels: bool = True) -> Translation:
    """The network of a model, with no runtime yet.

    With `follows_kernels`, integer operators compute what they do on this processor, and not exact sums.
    """
    if not model.graph.output:
        raise InputError("not an ONNX model with an output")
    walk = _Walk(model, follows_kernels, budget)
    with np.errstate(all="ignore"):
        walk.add_all(model.graph.node)
    return walk.finish()


class _Walk:
    """What is known of the names in an ONNX graph, up to some node."""

    def __init__(self, model: onnx.ModelProto, follows_kernels: bool, budget: Budget) -> None:
        self.model, self.follows_kernels, self.budget = model, follows_kernels, budget
        self.opset = max((each.version for each in model.opset_import if each.domain in _STANDARD_DOMAINS), default=0)
        ports = input_ports(model)
        self.varying = {port.name for port in ports}  # the names that depend on the input
        _refuse_unsupported(model.graph.node, self.varying)
        self.may_have_gelu = any(node.op_type in ("Erf", "Tanh") for node in all_nodes(model.graph.node))
        self.values: dict[str, Value] = {}
        for tensor in model.graph.initializer:
            with located(f"weight {quoted(tensor.name)}"):
                self.values[tensor.name] = self._literal(Constant(read_array(tensor)))
        # Scores that a mask makes very low, each with a way to mask them with minus infinity if a Softmax follows.
        self.low_masks: dict[str, Callable[[], list[Value]]] = {}
        self.has_indices = False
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
            self.values[name] = Tensor(INPUT, start + self.builder.whole(INPUT, shape).index)
            self._read_as_codes(name)
            start += math.prod(shape)

    def _read_as_codes(self, name: str) -> None:
        """Bytes that no quantizer made, as in an input or an embedding, are codes if an integer operator reads them."""
        x, dtype = self.values[name], self.types[name]
        if dtype.name in ("int8", "uint8") and (zero := zero_point_of(name, self.model.graph.node)) is not None:
            assert isinstance(x, Tensor)
            self.values[name] = quantized.as_codes(self.builder, x, dtype, self.values.get(zero))
            self.types[name] = self.input_type  # as for all codes, whose own types `integers` keeps
            self.integers.note_codes(name, dtype)

    def _literal(self, value: Value) -> Value:
        return _reaching_gelu_constant(value) if self.may_have_gelu else value

    def add_all(self, nodes: Iterable[onnx.NodeProto], is_in_subgraph: bool = False) -> None:
        for position, node in enumerate(nodes):
            self.budget.check()
            if is_in_subgraph:
                _refuse_unsupported([node], self.varying.intersection(node.input))
            with located(_describe(node, position)):
                if is_in_subgraph and node.op_type in quantized.ON_CONSTANTS_TOO | integer_operators.RULES:
                    raise InputError("quantization is not supported within a subgraph")
                if node.op_type in control.RULES and node.domain in _STANDARD_DOMAINS:
                    self._unroll(node)
                else:
                    self._add(node)

    def _unroll(self, node: onnx.NodeProto) -> None:
        with _invalid_as_input_error():
            attributes = {each.name: _attribute(each) for each in node.attribute}
            unrolling = control.Unrolling(node, attributes, partial(_lookup, self.values), self.builder, self.opset)
            self.add_all(control.RULES[node.op_type](unrolling), is_in_subgraph=True)

    def _add(self, node: onnx.NodeProto) -> None:
        builder, nodes_before = self.builder, len(self.builder.nodes)
        if _varies(node, self.varying):
            self.integers.check(node)
            self.varying.update(filter(None, node.output))
        operands = node.input[::-1] if node.op_type == "Where" else node.input  # its condition comes first
        builder.dtype = next((self.types[name] for name in operands if name in self.types), self.input_type)
        for name, result in zip(node.output, self._convert(node), strict=False):
            if not name:
                continue
            self.values[name] = self._literal(result) if node.op_type == "Constant" else result
            if isinstance(result, Tensor):
                self.types[name] = np.dtype(np.int64) if logic.is_position(node, name) else builder.dtype
                self._read_as_codes(name)
        if len(builder.nodes) > nodes_before and builder.dtype.kind == "f":
            builder.float_types.add(builder.dtype.name)

    def _convert(self, node: onnx.NodeProto) -> list[Value]:
        model, types = self.model, self.types
        code_types = self.integers.code_types(node)
        self.code_types |= dict.fromkeys(node.output[:1], code_types)
        kernel = partial(kernel_of, node, model) if self.follows_kernels else None
        inputs = [_lookup(self.values, name) if name else None for name in node.input]
        with _invalid_as_input_error():
            attributes = {each.name: _attribute(each) for each in node.attribute}
            call = Call(self.builder, inputs, attributes, len(node.output), self.opset, code_types, kernel)
            if node.op_type == "CastLike" and node.input[1] in types:
                call.attributes["to"] = onnx.helper.np_dtype_to_tensor_dtype(types[node.input[1]])
            takes_constants = node.op_type in movement.RULES or node.op_type in quantized.ON_CONSTANTS_TOO
            if not takes_constants and not any(isinstance(value, Tensor) for value in inputs):
                return list(fold(node, call, model))
            rule = _RULES_BY_DOMAIN[node.domain][node.op_type]
            if masks.are_involved(node, call):
                return masks.through(node, call, rule, model)
            if infinite := masks.as_infinite_mask(node, call):
                self.low_masks[node.output[0]] = partial(masks.through, node, infinite, rule, model)
            masking = self.low_masks.get(node.input[0]) if node.op_type == "Softmax" else None
            if masking and (shares := masks.very_low_softmax(replace(call, inputs=masking()))):
                return [shares]
            if node.op_type in indexing.RULES and isinstance(inputs[1], Tensor):
                self.has_indices = True
                return [indexing.RULES[node.op_type](call)]
            is_whole = any(types[name].kind != "f" for name in node.input if name in types)
            results = logic.on_whole_numbers(node.op_type, rule, call) if is_whole else rule(call)
            check_alone(node, call, rule, model)
        return results if isinstance(results, list) else [results]

    def finish(self) -> Translation:
        graph, builder = self.model.graph, self.builder
        unusable = {name for node in graph.node if node.op_type == "Dropout" for name in node.output[1:]}
        names = [port.name for port in graph.output if port.name not in unusable]
        for name in names:
            self.integers.check_output(name)
        network = self._network([_output(builder, self.values, name) for name in names])
        declared = next(port.type.tensor_type.elem_type for port in graph.output if port.name == names[0])
        if declared in (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT):
            network = replace(network, output_type=onnx.helper.tensor_dtype_to_np_dtype(declared).name)
        excess = None
        if builder.excess_arguments:
            excess = Elements.concatenate([elements_of(each) for each in builder.excess_arguments])
        samples = {
            name: np.broadcast_to(np.zeros((), dtype), self.values[name].shape) for name, dtype in self.types.items()
        }
        return Translation(
            network, self.input_shapes, names, excess, self.code_types, samples, self.values, builder.has_vector_factor
        )

    def _network(self, outputs: list[Tensor]) -> Network:
        builder = self.builder
        graph = builder.build()
        inputs = Tensor(INPUT, np.arange(builder.sizes[INPUT]))
        variables = {"X": elements_of(inputs), "Y": Elements.concatenate([elements_of(each) for each in outputs])}
        after_scores, score_tie = "", 0.0
        if len(outputs) == 1 and builder.is_whole(outputs[0]):
            grid = builder.grids.get(outputs[0].node)
            if outputs[0].node in builder.scores_behind:
                scores, after_scores = builder.scores_behind[outputs[0].node]
                variables["scores"] = elements_of(scores)
            elif grid and grid.codes in builder.scores_behind_codes:
                scores, score_tie = builder.scores_behind_codes[grid.codes]
                variables[SCORES_OF_CODES] = elements_of(scores)
        network = Network(
            graph,
            variables,
            graph.input_shape,
            _joint_shape([output.shape for output in outputs]),
            self.input_type.name,
            computes_in=min(builder.float_types, key=FLOAT_TYPES.index, default=None),
            after_scores=after_scores,
            score_tie=score_tie,
            uncovered=builder.uncovered,
            stands_for_reals=not (builder.excess_arguments or graph.has_dynamic_steps),
            whole_inputs=self.whole_inputs,
            has_indices=self.has_indices,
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


@contextmanager
def _invalid_as_input_error() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:  # NumPy checks shapes
        raise InputError(f"its inputs or attributes are invalid: {error}") from None


def _varies(node: onnx.NodeProto, varying: set[str]) -> bool:
    return node.op_type not in ("Shape", "Size") and not varying.isdisjoint(names_read(node))


def _refuse_unsupported(nodes: Iterable[onnx.NodeProto], inputs: set[str]) -> None:
    """Name every operator that is missing at once. `inputs` are the names so far that depend on the model's input."""
    missing, varying = dict[str, str](), set(inputs)
    for position, node in enumerate(nodes):
        if subgraphs_of(node) or node.domain not in _RULES_BY_DOMAIN or _varies(node, varying):
            if _varies(node, varying):
                varying.update(node.output)
            is_control = node.op_type in control.RULES and node.domain in _STANDARD_DOMAINS
            if not is_control and node.op_type not in _RULES_BY_DOMAIN.get(node.domain, ()):
                missing.setdefault(node.op_type, _describe(node, position))
    if missing:
        noun = "operators" if len(missing) > 1 else "operator"
        raise InputError(f"unsupported {noun}: {', '.join(missing.values())}")


def _lookup(values: dict[str, Value], name: str) -> Value:
    if name not in values:
        raise InputError(f"{quoted(name)} is used, but no earlier node gives it a value that relucid supports")
    return values[name]


def _output(builder: TensorBuilder, values: dict[str, Value], name: str) -> Tensor:
    value = _lookup(values, name)
    if not math.prod(value.shape) or (isinstance(value, Constant) and value.stored.dtype.kind not in "biuf"):
        raise InputError(f"output {quoted(name)} is empty or holds no numbers")
    if isinstance(value, masks.Masked):
        raise InputError(f"output {quoted(name)}: {masks.MISPLACED}")
    return builder.as_tensor(value)


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return read_array(value)
    return value.decode() if isinstance(value, bytes) else value
