"""A model in the plain form that the importer walks: sorted nodes, dense weights and no local functions.

The runtime always gets the user's own file. Each function returns the model itself if there is nothing to do.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from copy import deepcopy

import onnx

from relucid.core.errors import InputError, located, quoted
from relucid.formats.onnx.weights import names_read, read_sparse, subgraphs_of


def needed_nodes(nodes: Iterable[onnx.NodeProto], outputs: Iterable[onnx.ValueInfoProto]) -> list[onnx.NodeProto]:
    """Those of the sorted nodes on which the outputs depend."""
    names = {port.name for port in outputs}
    kept = []
    for node in reversed(list(nodes)):
        if not names.isdisjoint(node.output):
            kept.append(node)
            names.update(names_read(node))
    return kept[::-1]


def model_between(
    model: onnx.ModelProto, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
) -> onnx.ModelProto:
    """The part of a sorted model that computes some of its tensors from others."""
    given = {port.name for port in inputs}
    nodes = needed_nodes((node for node in model.graph.node if given.isdisjoint(node.output)), outputs)
    read = {name for node in nodes for name in names_read(node)} | {port.name for port in outputs}
    weights = [tensor for tensor in model.graph.initializer if tensor.name in read]
    graph = onnx.helper.make_graph(nodes, "part", inputs, outputs, weights)
    ir_version = max(model.ir_version, 4)  # before that, every weight had to be an input too
    return onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=ir_version)


def without_unused(model: onnx.ModelProto) -> onnx.ModelProto:
    """Only the nodes and the weights on which some output depends. The nodes must be sorted."""
    graph = model.graph
    nodes = needed_nodes(graph.node, graph.output)
    names = {name for node in nodes for name in names_read(node)} | {port.name for port in graph.output}
    unused = {tensor.name for tensor in graph.initializer} - names
    if len(nodes) == len(graph.node) and not unused:
        return model
    copy = deepcopy(model)
    del copy.graph.node[:], copy.graph.initializer[:], copy.graph.input[:]
    copy.graph.node.extend(nodes)
    copy.graph.initializer.extend(tensor for tensor in graph.initializer if tensor.name not in unused)
    copy.graph.input.extend(port for port in graph.input if port.name not in unused)
    return copy


def _order(nodes: Sequence[onnx.NodeProto]) -> list[int]:
    """The nodes' positions, with each after those that it reads. Nodes that are sorted already keep their order."""
    makers = {name: position for position, node in enumerate(nodes) for name in node.output if name}
    awaited = [{makers[name] for name in names_read(node) if name in makers} for node in nodes]
    readers = defaultdict(list)
    for position, sources in enumerate(awaited):
        for source in sources:
            readers[source].append(position)
    ready = [position for position, sources in enumerate(awaited) if not sources]
    order = []
    while ready:
        order.append(position := heapq.heappop(ready))
        for reader in readers[position]:
            awaited[reader].remove(position)
            if not awaited[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        raise InputError("its nodes form a cycle")
    return order


def _sparse_constants(graph: onnx.GraphProto) -> list[tuple[onnx.NodeProto, onnx.SparseTensorProto]]:
    constants = (node for node in graph.node if node.op_type == "Constant")
    return [(node, each.sparse_tensor) for node in constants for each in node.attribute if each.name == "sparse_value"]


def _is_plain(graph: onnx.GraphProto) -> bool:
    if graph.sparse_initializer or _sparse_constants(graph) or _order(graph.node) != list(range(len(graph.node))):
        return False
    return all(_is_plain(inner) for node in graph.node for inner in subgraphs_of(node))


def _make_plain(graph: onnx.GraphProto) -> None:
    for node in graph.node:
        for inner in subgraphs_of(node):
            _make_plain(inner)
    for sparse in graph.sparse_initializer:
        with located(f"weight {quoted(sparse.values.name)}"):
            graph.initializer.append(onnx.numpy_helper.from_array(read_sparse(sparse), sparse.values.name))
    for node, sparse in _sparse_constants(graph):
        with located(f"constant {quoted(''.join(node.output))}"):
            dense = onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(read_sparse(sparse)))
        del node.attribute[:]
        node.attribute.append(dense)
    nodes = [deepcopy(graph.node[position]) for position in _order(graph.node)]
    del graph.node[:], graph.sparse_initializer[:]
    graph.node.extend(nodes)


def tidied(model: onnx.ModelProto) -> onnx.ModelProto:
    if model.functions:
        from relucid.formats.onnx.functions import with_functions_inlined

        model = with_functions_inlined(model)
    if not _is_plain(model.graph):
        model = deepcopy(model)
        _make_plain(model.graph)
    return model
