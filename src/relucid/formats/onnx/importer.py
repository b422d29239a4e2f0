"""Walk an ONNX graph, apply each node's import rule, and check the outcome against onnxruntime."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from relucid.basics.arrays import Array, Shape
from relucid.basics.budget import Budget
from relucid.basics.errors import InputError, located, quoted
from relucid.basics.limits import MAX_MODEL_BYTES
from relucid.formats.files import PathLike, read_bytes, reading
from relucid.formats.onnx import layers, movement, quantized, sliding
from relucid.formats.onnx.constants import fold
from relucid.formats.onnx.fusion import covering, may_saturate
from relucid.formats.onnx.integers import IntegerUse
from relucid.formats.onnx.isolated import Isolated
from relucid.formats.onnx.runtime import Session, integer_kernels_saturate, optimised, run_node
from relucid.formats.onnx.values import Call, Constant, Tensor, TensorBuilder, Value, checked_size, elements_of
from relucid.model.execution import as_executed
from relucid.model.graph import INPUT
from relucid.model.intervals import propagate
from relucid.model.network import Elements, Network

_RULES = layers.RULES | sliding.RULES | movement.RULES | quantized.RULES
OPERATORS = frozenset({*_RULES, "Constant", "ConstantOfShape", "Range"})  # the last ones only ever make constants
_FLOAT_TYPES: dict[int, str] = {onnx.TensorProto.FLOAT: "float32", onnx.TensorProto.DOUBLE: "float64"}
_STANDARD_DOMAINS = ("", "ai.onnx")
_RULES_BY_DOMAIN = dict.fromkeys(_STANDARD_DOMAINS, _RULES) | {"com.microsoft": quantized.CONTRIBUTED}
# onnxruntime departs from the standard on some of these operators' attributes, and a dead unit would hide that.
_CHECKED_ALONE = frozenset({*sliding.RULES, "Pad", "Slice"})
_MISMATCH = "relucid's reading of it differs from onnxruntime's, so it gives no verdict"
_REWRITTEN = (
    " onnxruntime's optimiser changes what this model computes by more than rounding, so a proof covers only the graph"
    " as written."
)
_MAY_SATURATE = " On x86 without VNNI, these weights can saturate onnxruntime's kernels, which no proof covers."
_SATURATES = " These weights can saturate onnxruntime's kernels on this machine, which no proof covers."
_PLAIN_AGREEMENT = 1e-4  # relative; a larger difference must be explained by rounding


def read_onnx(
    path: PathLike, budget: Budget, change: Callable[[onnx.ModelProto], onnx.ModelProto] | None = None
) -> Network:
    with reading(path):
        serialised = read_bytes(path, MAX_MODEL_BYTES)
        try:
            model = onnx.load_model_from_string(serialised)
            if any(map(onnx.external_data_helper.uses_external_data, model.graph.initializer)):
                onnx.load_external_data_for_model(model, os.path.dirname(os.path.abspath(path)))
                serialised = model.SerializeToString()
        except DecodeError:
            raise InputError("not an ONNX model") from None
        except (onnx.checker.ValidationError, ValueError) as error:
            raise InputError(f"its external weights cannot be read: {error}") from None
        return import_model(change(model), budget) if change else import_model(model, budget, serialised)


def import_model(model: onnx.ModelProto, budget: Budget, serialised: bytes | None = None) -> Network:
    network, shapes, outputs = _translate(model, budget)
    serialised = serialised or model.SerializeToString()
    reduction = {each.key: each.value for each in model.metadata_props}.get("relucid.reduced")
    network = replace(network, replay=Session(serialised, shapes, outputs), reduction=reduction)
    if any("quantizelinear" in node.op_type.lower() for node in model.graph.node):
        network = replace(network, replay_as_written=Session(serialised, shapes, outputs, as_written=True))
        return _with_fused_kernels(network, model, serialised, budget)
    if not _agrees(network, network.replay):
        raise InputError(_MISMATCH)
    return network


def _with_fused_kernels(network: Network, model: onnx.ModelProto, serialised: bytes, budget: Budget) -> Network:
    """Make bounds hold for what onnxruntime runs by default too, or else say that they do not."""
    can_saturate = network.is_quantized and may_saturate(model)
    if can_saturate and integer_kernels_saturate():
        return replace(network, caveat=_SATURATES)
    if not _agrees(network, network.replay_as_written):
        raise InputError(_MISMATCH)
    with suppress(InputError):
        if graph := covering(network, _translate(optimised(serialised), budget)[0]):
            both = replace(network, graph=graph, caveat=_MAY_SATURATE * can_saturate)
            if _agrees(both, both.replay):
                return both
    return replace(network, caveat=_REWRITTEN + _MAY_SATURATE * can_saturate)


def _translate(model: onnx.ModelProto, budget: Budget) -> tuple[Network, dict[str, Shape], list[str]]:
    """The network with no runtime yet, the shapes of its inputs, and the names of its outputs."""
    if not model.graph.output:
        raise InputError("not an ONNX model with an output")
    values: dict[str, Value] = {}
    for tensor in model.graph.initializer:
        with located(f"weight {quoted(tensor.name)}"):
            values[tensor.name] = Constant(_array(tensor))
    ports = [port for port in model.graph.input if port.name not in values]
    dtype, shapes = _element_type(ports), {port.name: _input_shape(port) for port in ports}
    builder = TensorBuilder(checked_size([sum(map(math.prod, shapes.values()))]), dtype)
    start = 0
    for name, shape in shapes.items():
        values[name] = Tensor(INPUT, start + builder.whole(INPUT, shape).index)
        start += math.prod(shape)
    varying, integers = _refuse_unsupported(model, set(shapes)), IntegerUse()
    with np.errstate(all="ignore"):
        for position, node in enumerate(model.graph.node):
            budget.check()
            with located(_describe(node, position)):
                if not varying.isdisjoint(node.input):
                    integers.check(node)
                values.update(zip(node.output, _convert(node, values, builder, model), strict=False))
    masks = {name for node in model.graph.node if node.op_type == "Dropout" for name in node.output[1:]}
    computed = [port.name for port in model.graph.output if port.name not in masks]
    for name in computed:
        integers.check_output(name)
    results = [_output(values, name) for name in computed]
    inputs = Tensor(INPUT, np.arange(builder.sizes[INPUT]))
    variables = {"X": elements_of(inputs), "Y": Elements.concatenate([elements_of(result) for result in results])}
    if len(results) == 1 and (scores := builder.scores_behind.get(results[0].node)) and builder.is_whole(results[0]):
        variables["scores"] = elements_of(scores)
    joint_shapes = _joint_shape(list(shapes.values())), _joint_shape([result.shape for result in results])
    return Network(builder.build(), variables, *joint_shapes, dtype.name), shapes, computed


def _joint_shape(shapes: list[Shape]) -> Shape:
    return shapes[0] if len(shapes) == 1 else (sum(map(math.prod, shapes)),)


def _array(tensor: onnx.TensorProto) -> np.ndarray[Any, Any]:
    if onnx.external_data_helper.uses_external_data(tensor):
        raise InputError("its data is in an external file that is not loaded")
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"it is malformed: {error}") from None


def _element_type(ports: list[onnx.ValueInfoProto]) -> np.dtype[Any]:
    types = {port.type.tensor_type.elem_type for port in ports}
    if not ports:
        raise InputError("the model has no input")
    if len(types) > 1 or not types <= _FLOAT_TYPES.keys():
        raise InputError(f"input {quoted(ports[0].name)}: the inputs must be all float32 or all float64")
    return np.dtype(_FLOAT_TYPES[types.pop()])


def _input_shape(port: onnx.ValueInfoProto) -> Shape:
    """An open leading dimension is a batch of one. No other may be open."""
    sizes = [dimension.dim_value for dimension in port.type.tensor_type.shape.dim]
    if not port.type.tensor_type.HasField("shape") or any(size <= 0 for size in sizes[1:]):
        raise InputError(f"input {quoted(port.name)} needs a fixed size in every dimension but the first")
    return tuple(max(size, 1) for size in sizes)


def _describe(node: onnx.NodeProto, position: int) -> str:
    return f"node {quoted(node.name) if node.name else position} ({node.op_type})"


def _refuse_unsupported(model: onnx.ModelProto, varying: set[str]) -> set[str]:
    """Name every operator that is missing at once. Return the names that depend on the input."""
    missing: dict[str, str] = {}
    for position, node in enumerate(model.graph.node):
        has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)
        if has_subgraph or (node.op_type not in ("Shape", "Size") and not varying.isdisjoint(node.input)):
            varying.update(node.output)
            if node.op_type not in _RULES_BY_DOMAIN.get(node.domain, ()):
                missing.setdefault(node.op_type, _describe(node, position))
    if missing:
        raise InputError(f"unsupported operator{'s' * (len(missing) > 1)}: {', '.join(missing.values())}")
    return varying


def _lookup(values: dict[str, Value], name: str) -> Value:
    if name not in values:
        raise InputError(f"{quoted(name)} is used, but no earlier node gives it a value that relucid supports")
    return values[name]


def _output(values: dict[str, Value], name: str) -> Tensor:
    value = _lookup(values, name)
    if not isinstance(value, Tensor) or not value.index.size:
        raise InputError(f"output {quoted(name)} is empty or does not depend on the input")
    return value


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _array(value)
    return value.decode() if isinstance(value, bytes) else value


def _convert(
    node: onnx.NodeProto, values: dict[str, Value], builder: TensorBuilder, model: onnx.ModelProto
) -> list[Value]:
    inputs = [_lookup(values, name) if name else None for name in node.input]
    try:
        opset = max((each.version for each in model.opset_import if each.domain in _STANDARD_DOMAINS), default=0)
        call = Call(builder, inputs, {each.name: _attribute(each) for each in node.attribute}, len(node.output), opset)
        takes_constants = node.op_type in movement.RULES or node.op_type in quantized.ON_CONSTANTS_TOO
        if not takes_constants and not any(isinstance(value, Tensor) for value in inputs):
            return list(fold(node, call, model))
        results = _RULES_BY_DOMAIN[node.domain][node.op_type](call)
        if node.op_type in _CHECKED_ALONE and isinstance(inputs[0], Tensor):
            _check_alone(node, call, model)
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:  # NumPy is what checks the shapes
        raise InputError(f"its inputs or attributes are invalid: {error}") from None
    return results if isinstance(results, list) else [results]


def _check_alone(node: onnx.NodeProto, call: Call, model: onnx.ModelProto) -> None:
    if any(isinstance(value, Tensor) for value in call.inputs[1:]):
        return
    sample = np.random.default_rng(0).standard_normal(call.value(0).shape).astype(call.builder.dtype)
    feeds = {name: call.constant(position).stored for position, name in enumerate(node.input) if name and position}
    if node.op_type == "Pad" and call.has(2):  # it may pad integers
        feeds[node.input[2]] = feeds[node.input[2]].astype(sample.dtype)
    theirs = run_node(node, feeds | {node.input[0]: sample}, model)[0]
    ours = Isolated(_RULES[node.op_type], call, sample.shape).evaluate(sample.astype(float))
    tolerance = 10 * _PLAIN_AGREEMENT * np.abs(ours).max(initial=0) + np.finfo(sample.dtype).tiny
    if ours.shape != theirs.shape or (np.abs(ours - theirs)[np.isfinite(theirs)] > tolerance).any():
        raise InputError(_MISMATCH)


@np.errstate(all="ignore")
def _agrees(network: Network, replay: Callable[[Array], Array] | None) -> bool:
    assert replay is not None
    generator = np.random.default_rng(0)
    size, outputs = network.graph.input_size, network.variables["Y"]
    points = np.column_stack([generator.random(size), generator.standard_normal((size, 2)) * (1, 100)])
    points = points.astype(network.element_type).astype(np.float64)
    for point, ours in zip(points.T, outputs.read(network.graph.evaluate(points)).T, strict=True):
        theirs = replay(point.astype(network.element_type))
        if theirs.shape != ours.shape:
            raise InputError(f"relucid reads {ours.size} outputs in it and onnxruntime gives {theirs.size}")
        if not np.isfinite(theirs).all() or np.abs(ours - theirs).max() <= _PLAIN_AGREEMENT * np.abs(ours).max():
            continue
        executed = as_executed(network)
        enclosure, named = propagate(executed.graph, point, point), executed.variables["Y"]
        if (theirs < named.read(enclosure.low)).any() or (theirs > named.read(enclosure.high)).any():
            return False
    return True
