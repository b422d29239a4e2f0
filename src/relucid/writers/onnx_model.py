"""A graph as a float64 ONNX model, for a network that came from a .rlv file."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from relucid.basics.arrays import Array
from relucid.formats.onnx.values import checked_size
from relucid.model.graph import INPUT, Graph
from relucid.ops import Affine, Maximum
from relucid.ops.activation import RELU


def as_onnx(graph: Graph) -> onnx.ModelProto:
    """The output is the graph's last node."""
    nodes, weights = [], list[TensorProto]()
    names = {node: f"n{node}" for node in graph.sizes} | {INPUT: "X", graph.last: "Y"}

    def constant(array: Array) -> str:
        weights.append(numpy_helper.from_array(array, f"w{len(weights)}"))
        return weights[-1].name

    for node in graph.nodes:
        own, source = names[node.id], names[node.sources[0]]
        if isinstance(node.op, Affine):
            total = constant(node.op.bias.value)
            for k, (term, operand) in enumerate(zip(node.op.terms, node.sources, strict=True), start=1):
                checked_size(term.map.shape)
                matrix, (rows, columns, values) = np.zeros(term.map.shape), term.map.entries()
                np.add.at(matrix, (rows, columns), values)
                operands, total = (
                    [names[operand], constant(matrix), total],
                    own if k == len(node.sources) else f"{own}_{k}",
                )
                nodes.append(helper.make_node("Gemm", operands, [total], transB=1))
        elif isinstance(node.op, Maximum):
            nodes.append(helper.make_node("Gather", [source, constant(node.op.groups)], [f"{own}_groups"], axis=1))
            nodes.append(helper.make_node("ReduceMax", [f"{own}_groups"], [own], axes=[2], keepdims=0))
        else:
            assert node.op == RELU
            nodes.append(helper.make_node("Relu", [source], [own]))
    ports = (
        [helper.make_tensor_value_info(names[end], TensorProto.DOUBLE, [1, graph.sizes[end]])]
        for end in (INPUT, graph.last)
    )
    body = helper.make_graph(nodes, "network", next(ports), next(ports), weights)
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", 14)], ir_version=7, producer_name="relucid")
