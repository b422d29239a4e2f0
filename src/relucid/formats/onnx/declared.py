"""A model as a VNN-LIB 2.0 query declares it: open dimensions fixed, and hidden tensors among its outputs."""

from collections.abc import Sequence

import onnx

from relucid.core.errors import InputError, quoted
from relucid.formats.onnx.tidying import tidied
from relucid.spec.specification import DeclaredNetwork


def as_declared(model: onnx.ModelProto, declared: DeclaredNetwork, hidden: Sequence[str]) -> onnx.ModelProto:
    """The outputs are the model's own, then the `hidden` tensors, then the inputs that keep their defaults."""
    model = tidied(model) if model.graph.sparse_initializer else model
    inputs = declared.of_kind("input", "initialized")
    defaults = {tensor.name for tensor in model.graph.initializer}
    changed = onnx.ModelProto()
    changed.CopyFrom(model)
    graph = changed.graph
    # Old exporters list every weight as an input, and a query for such a model rarely does.
    ports = [port for port in graph.input if len(graph.input) == len(inputs) or port.name not in defaults]
    if len(ports) != len(inputs):
        raise InputError(f"the number of inputs is {len(ports)}, but {len(inputs)} in the declaration")
    known = {name for node in graph.node for name in node.output} | defaults | {port.name for port in ports}
    if missing := [name for name in hidden if name not in known]:
        raise InputError(f"no node has an output named {quoted(missing[0])}")
    exposed = list(hidden)
    for port, tensor in zip(ports, inputs, strict=True):
        if tensor.kind == "initialized":
            if port.name not in defaults:
                raise InputError(f"{tensor.name} is declared initialized, but the model has no default for it")
            exposed.append(port.name)
            continue
        if port.name in defaults:
            del graph.initializer[[each.name for each in graph.initializer].index(port.name)]
        dimensions = port.type.tensor_type.shape.dim
        if not port.type.tensor_type.HasField("shape"):
            port.type.tensor_type.shape.SetInParent()
            dimensions.extend(onnx.TensorShapeProto.Dimension() for _ in tensor.shape)
        if len(dimensions) == len(tensor.shape):
            for dimension, length in zip(dimensions, tensor.shape, strict=True):
                dimension.dim_value = dimension.dim_value if dimension.dim_value > 0 else length
    prefix = "_" * (1 + max((len(name) - len(name.lstrip("_")) for name in known), default=0))
    for number, name in enumerate(exposed):
        graph.node.append(onnx.helper.make_node("Identity", [name], [f"{prefix}{number}"]))
        graph.output.append(onnx.helper.make_empty_tensor_value_info(f"{prefix}{number}"))
    return changed
