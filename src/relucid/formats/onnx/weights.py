"""The tensors that a model stores, in its own file or beside it."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from relucid.core.arrays import Array
from relucid.core.errors import InputError, quoted
from relucid.core.limits import MAX_MODEL_BYTES, MAX_TENSOR_SIZE
from relucid.formats.files import PathLike, read_bytes, reading


def parse_model(serialised: bytes) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(serialised)
    except DecodeError:
        raise InputError("not an ONNX model") from None
    for node in (node for owner in (model.graph, *model.functions) for node in all_nodes(owner.node)):
        renamed = (*node.input, *node.output) if model.functions else ()
        words = node.op_type, node.domain, *(each.name for each in node.attribute), *renamed
        if bytes in map(type, words):  # which is how protobuf gives bad UTF-8
            raise InputError("it is damaged: a node has a name that is not UTF-8")
    return model


def subgraphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs_of(node):
            yield from all_nodes(graph.node)


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """A node's inputs, and the names from outside that its subgraphs use."""
    yield from filter(None, node.input)
    for graph in subgraphs_of(node):
        own = names_made(graph)
        used = [*(name for inner in graph.node for name in names_read(inner)), *(port.name for port in graph.output)]
        yield from (name for name in used if name not in own)


def names_made(graph: onnx.GraphProto) -> set[str]:
    given = {each.name for each in (*graph.input, *graph.initializer, *(s.values for s in graph.sparse_initializer))}
    return given | {name for node in graph.node for name in node.output if name}


def tensors_of(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    graph = model.graph
    sparse = (part for each in graph.sparse_initializer for part in (each.values, each.indices))
    nodes = [node for owner in (graph, *model.functions) for node in all_nodes(owner.node)]
    inner = (tensor for node in nodes for subgraph in subgraphs_of(node) for tensor in subgraph.initializer)
    attributes = (attribute.t for node in nodes for attribute in node.attribute if attribute.HasField("t"))
    return [*graph.initializer, *sparse, *inner, *attributes]


def read_array(tensor: onnx.TensorProto) -> Array:
    if external_data_helper.uses_external_data(tensor):
        raise InputError("its data is in an external file that is not loaded")
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"it is malformed: {error}") from None


def read_sparse(sparse: onnx.SparseTensorProto) -> Array:
    """A sparse tensor as a dense array. Its indices are flat, or else [entry, axis]."""
    values, indices, shape = read_array(sparse.values), read_array(sparse.indices), tuple(sparse.dims)
    if math.prod(shape) > MAX_TENSOR_SIZE:
        raise InputError(f"a tensor of {math.prod(shape)} elements is over the limit of {MAX_TENSOR_SIZE}")
    try:
        dense = np.zeros(shape, values.dtype)
        dense.ravel()[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)] = values
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"it is malformed: {error}") from None
    return dense


def port_for(name: str, sample: Array) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(sample.dtype), sample.shape)


def external_files(path: PathLike) -> set[Path]:
    """Where a model says that its weights are. A file that is no model says nothing."""
    with suppress(InputError), reading(path):
        tensors = tensors_of(parse_model(read_bytes(path, MAX_MODEL_BYTES)))
        return {Path(path).parent / _entries(tensor).get("location", "") for tensor in tensors if tensor.external_data}
    return set()


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: os.fsdecode(entry.value) for entry in tensor.external_data}  # protobuf gives bad UTF-8 as bytes


def load_external(model: onnx.ModelProto, folder: Path) -> bool:
    """Bring external weights into the model, and say whether it had any."""
    external = list(filter(external_data_helper.uses_external_data, tensors_of(model)))
    room = MAX_MODEL_BYTES - model.ByteSize() if external else 0
    for tensor in external:
        entries = _entries(tensor)
        location = entries.get("location", "")
        try:
            if not (file := (folder / location).resolve()).is_relative_to(folder.resolve()):
                raise InputError(f"its external weights {quoted(location)} lie outside the model's folder")
            if not file.is_file():
                raise InputError(f"its external weights {quoted(location)} are not in the model's folder")
            room -= int(entries.get("length", 0)) or file.stat().st_size - int(entries.get("offset", 0))
            if room < 0:
                raise InputError(f"with its external weights it is over the limit of {MAX_MODEL_BYTES} bytes")
            external_data_helper.load_external_data_for_tensor(tensor, str(folder))
        except InputError:
            raise
        except (onnx.checker.ValidationError, ValueError, TypeError, OSError, RuntimeError) as error:
            raise InputError(f"its external weights {quoted(location)} cannot be read: {error}") from None
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]
    return bool(external)
