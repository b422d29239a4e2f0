"""Changes to a whole model before it is read. Each returns a copy, or the model itself if there is nothing to do."""

from collections.abc import Iterable, Mapping
from copy import deepcopy

import numpy as np
import onnx

from relucid.core.arrays import Array
from relucid.formats.onnx.tidying import needed_nodes
from relucid.formats.onnx.weights import port_for, read_array, tensors_of

_DECIDING = {"ArgMax", "ArgMin", "Binarizer", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_FLOAT, _DOUBLE = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE
_NUMBERS = (onnx.TensorProto.UNDEFINED, onnx.TensorProto.FLOAT16, _FLOAT, _DOUBLE)


def _rebuilt(
    model: onnx.ModelProto, nodes: Iterable[onnx.NodeProto], outputs: list[onnx.ValueInfoProto]
) -> onnx.ModelProto:
    copy = deepcopy(model)
    del copy.graph.node[:], copy.graph.output[:]
    copy.graph.node.extend(needed_nodes(nodes, outputs))
    copy.graph.output.extend(outputs)
    return copy


def between(model: onnx.ModelProto, inputs: Mapping[str, Array], output: str) -> onnx.ModelProto:
    """The part of a model that computes one tensor from others, of which `inputs` has samples."""
    nodes = [node for node in model.graph.node if inputs.keys().isdisjoint(node.output)]
    nodes = needed_nodes(nodes, results := [onnx.helper.make_empty_tensor_value_info(output)])
    read = {name for node in nodes for name in node.input}
    ports = [port_for(name, sample) for name, sample in inputs.items()]
    weights = [tensor for tensor in model.graph.initializer if tensor.name in read]
    graph = onnx.helper.make_graph(nodes, "part", ports, results, weights)
    return onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def without_labels(model: onnx.ModelProto) -> onnx.ModelProto:
    """A classifier's numbers alone: no label that is picked from them, and no ZipMap around them."""
    decided, zipped = set[str](), dict[str, str]()
    for node in model.graph.node:
        if node.op_type in _DECIDING or not decided.isdisjoint(node.input):
            decided.update(filter(None, node.output))
        if node.op_type == "LinearClassifier":
            decided.update(node.output[:1])
        if node.op_type == "ZipMap":
            zipped.update(zip(node.output, node.input, strict=False))
    outputs = [
        onnx.helper.make_empty_tensor_value_info(zipped[port.name]) if port.name in zipped else port
        for port in model.graph.output
        if port.name in zipped or port.name not in decided or port.type.tensor_type.elem_type in _NUMBERS
    ]
    return _rebuilt(model, model.graph.node, outputs) if outputs and outputs != list(model.graph.output) else model


def with_softplus_thresholds(model: onnx.ModelProto) -> onnx.ModelProto:
    """PyTorch writes Where(b x > t, x, Softplus(b x) / b). Here t becomes an attribute that only relucid knows."""
    makers = {name: node for node in model.graph.node for name in node.output}
    scalars = {
        tensor.name: tensor for tensor in model.graph.initializer if not tensor.dims and tensor.data_type in _NUMBERS
    }

    def operands(name: str, op_type: str) -> list[str]:
        return list(makers[name].input) if name in makers and makers[name].op_type == op_type else []

    def rewritten(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if node.op_type != "Where" or len(node.input) != 3 or len(test := operands(node.input[0], "Greater")) != 2:
            return [node]
        (_, x, otherwise), (argument, threshold) = node.input, test
        curve, *beta = operands(otherwise, "Div") or [otherwise]
        is_scaled_back = operands(argument, "Mul") == [x, *beta] if beta else argument == x
        if not is_scaled_back or operands(curve, "Softplus") != [argument] or threshold not in scalars:
            return [node]
        limit, inner = float(read_array(scalars[threshold])), f"{node.output[0]} before its division"
        return [
            onnx.helper.make_node("Softplus", [argument], [inner], threshold=limit),
            onnx.helper.make_node("Div" if beta else "Identity", [inner, *beta], node.output),
        ]

    nodes = [new for node in model.graph.node for new in rewritten(node)]
    return model if len(nodes) == len(model.graph.node) else _rebuilt(model, nodes, list(model.graph.output))


def without_nan_guards(model: onnx.ModelProto) -> onnx.ModelProto:
    """PyTorch's attention has Where(IsNaN(p), 0, p) after its Softmax. Wherever p has bounds, that is p."""
    tested = {name: node.input[:1] for node in model.graph.node if node.op_type == "IsNaN" for name in node.output}

    def unguarded(node: onnx.NodeProto) -> onnx.NodeProto:
        is_guard = node.op_type == "Where" and len(node.input) == 3 and tested.get(node.input[0]) == node.input[2:]
        is_after_softmax = is_guard and node.input[2] in shares
        return onnx.helper.make_node("Identity", node.input[2:], node.output) if is_after_softmax else node

    shares = {name for node in model.graph.node if node.op_type == "Softmax" for name in node.output}
    return _rebuilt(model, map(unguarded, model.graph.node), list(model.graph.output)) if tested else model


def as_read(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with the patterns of exporters in the form that the importer reads."""
    return without_nan_guards(with_softplus_thresholds(model))


def in_float32(model: onnx.ModelProto, types: tuple[int, ...] = (_DOUBLE,)) -> onnx.ModelProto:
    """A copy with float32 in place of these other types."""
    copy = deepcopy(model)
    graph = copy.graph
    for tensor in tensors_of(copy):
        if tensor.data_type in types:
            tensor.CopyFrom(onnx.numpy_helper.from_array(read_array(tensor).astype(np.float32), tensor.name))
    for port in (*graph.input, *graph.output, *graph.value_info):
        if port.type.tensor_type.elem_type in types:
            port.type.tensor_type.elem_type = _FLOAT
    for attribute in (each for node in graph.node if node.op_type == "Cast" for each in node.attribute):
        if attribute.name == "to" and attribute.i in types:
            attribute.i = _FLOAT
    return copy
