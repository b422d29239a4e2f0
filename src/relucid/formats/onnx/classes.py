"""What a classifier's file says of its classes: their names, and which score wins."""

import json

import onnx

from relucid.core.errors import InputError
from relucid.formats.onnx.weights import read_array
from relucid.spec.classes import Label

_METADATA_KEY = "relucid.classes"
_KEEPING_VALUES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_NAME_TYPES = (onnx.TensorProto.STRING, onnx.TensorProto.INT32, onnx.TensorProto.INT64)


def class_names(model: onnx.ModelProto) -> tuple[Label, ...] | None:
    """The classes' names in the order of the model's scores, or None if the file has none."""
    return _in_metadata(model) or _looked_up(model.graph) or _in_attributes(model.graph)


def lowest_wins(model: onnx.ModelProto) -> bool:
    """Whether it takes the ArgMin of an output, or of that output's square, as k-means does with its distances."""
    picked = {name for node in model.graph.node if node.op_type == "ArgMin" for name in node.input}
    for node in model.graph.node:
        if node.op_type in (*_KEEPING_VALUES, "Sqrt") and picked.intersection(node.input[:1]):
            picked.update(node.output)
    return any(port.name in picked for port in model.graph.output)


def class_metadata(names: tuple[Label, ...]) -> dict[str, str]:
    """What gives a model's classes these names."""
    return {_METADATA_KEY: json.dumps(names)}


def _in_metadata(model: onnx.ModelProto) -> tuple[Label, ...] | None:
    text = {each.key: each.value for each in model.metadata_props}.get(_METADATA_KEY)
    if text is None:
        return None
    try:
        names = json.loads(text)
    except (ValueError, RecursionError):
        names = None
    if not isinstance(names, list) or not all(isinstance(name, int | str) for name in names):
        raise InputError(f"its metadata {_METADATA_KEY} is not a JSON list of whole numbers or words")
    return tuple(names)


def _in_attributes(graph: onnx.GraphProto) -> tuple[Label, ...] | None:
    """The class names of a ZipMap or a LinearClassifier. In a pipeline of several, the last one decides."""
    for node in reversed(graph.node):
        for attribute in node.attribute:
            if attribute.name.startswith("classlabels_") and (attribute.ints or attribute.strings):
                return tuple(attribute.ints) or tuple(name.decode(errors="replace") for name in attribute.strings)
    return None


def _looked_up(graph: onnx.GraphProto) -> tuple[Label, ...] | None:
    """The constant list in which an output looks up the ArgMax of the scores."""
    makers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {
        name: node.attribute[0].t for name, node in makers.items() if node.op_type == "Constant" and node.attribute
    }

    def maker(name: str) -> onnx.NodeProto:
        for _ in makers:  # a damaged graph may have a cycle
            if name not in makers or makers[name].op_type not in _KEEPING_VALUES or not makers[name].input:
                break
            name = makers[name].input[0]
        return makers.get(name, onnx.NodeProto())

    for port in graph.output:
        node = maker(port.name)
        if node.op_type in ("ArrayFeatureExtractor", "Gather") and len(node.input) == 2:
            names = constants.get(node.input[0], onnx.TensorProto())
            if maker(node.input[1]).op_type == "ArgMax" and names.data_type in _NAME_TYPES and len(names.dims) == 1:
                words = tuple(name.decode(errors="replace") for name in names.string_data)
                return words or tuple(read_array(names).tolist())
    return None
