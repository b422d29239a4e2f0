"""Making one graph's bounds hold for the graph that onnxruntime's optimiser turns it into, too.

The optimiser fuses quantizers into integer kernels, which changes nothing but rounding. It also rounds float biases and
weights to integers, and merges quantizers. So its result is imported as well, and compared.
"""

from __future__ import annotations

from dataclasses import fields, replace

import numpy as np
import onnx

from relucid.basics.rounding import Reals, gamma
from relucid.model.graph import INPUT, Graph
from relucid.model.network import Network
from relucid.ops import Affine, Maximum, Operator
from relucid.ops.maps import LinearMap

_LARGEST_PAIR = 128  # two signed weights whose sum is above this, times codes of 255, overflow 16 bits


def _reaching(own: Reals, other: Reals) -> Reals:
    distance = (np.abs(own.value - other.value) + other.radius) * (1 + gamma(0))
    return (
        own if (distance <= own.radius).all() else Reals(own.value, np.maximum(own.radius, distance), lambda: own.exact)
    )


def _same_structure(own: LinearMap, other: LinearMap) -> bool:
    names = [each.name for each in fields(own) if each.name != "weights"]
    is_alike = type(own) is type(other) and own.weights.shape == other.weights.shape
    return is_alike and all(np.array_equal(getattr(own, name), getattr(other, name)) for name in names)


def _covering_op(own: Operator, other: Operator) -> Operator | None:
    if isinstance(own, Maximum):
        return own if isinstance(other, Maximum) and np.array_equal(own.groups, other.groups) else None
    if not isinstance(own, Affine) or not isinstance(other, Affine):
        return own if own == other else None
    pairs = list(zip(own.terms, other.terms, strict=True))
    if not all(_same_structure(ours.map, theirs.map) for ours, theirs in pairs):
        return None
    terms = tuple(ours.with_weights(_reaching(ours.weights, theirs.weights)) for ours, theirs in pairs)
    execution = own.execution._replace(absolute=max(own.execution.absolute, other.execution.absolute))
    return replace(own, terms=terms, bias=_reaching(own.bias, other.bias), execution=execution)


def covering(own: Network, other: Network) -> Graph | None:
    """`own`'s graph with errors on its constants that reach `other`'s, or None if the two differ in more than those."""
    ours, theirs = (network.variables["Y"] for network in (own, other))
    if not np.array_equal(ours.positions, theirs.positions):
        return None
    nodes, other_nodes = ({node.id: node for node in network.graph.nodes} for network in (own, other))
    pending, seen = set(zip(ours.nodes.tolist(), theirs.nodes.tolist(), strict=True)), {(INPUT, INPUT)}
    while pending := pending - seen:
        seen.add(pair := pending.pop())
        if INPUT in pair or len(nodes[pair[0]].sources) != len(other_nodes[pair[1]].sources):
            return None
        node, counterpart = nodes[pair[0]], other_nodes[pair[1]]
        if (op := _covering_op(node.op, counterpart.op)) is None:
            return None
        nodes[node.id] = replace(node, op=op)
        pending.update(zip(node.sources, counterpart.sources, strict=True))
    return Graph(own.graph.input_size, tuple(nodes.values()))


def may_saturate(model: onnx.ModelProto) -> bool:
    """Without VNNI, x86 kernels add two products of a code and a signed 8-bit weight in 16 bits."""
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) > 1:
            ranked = np.sort(onnx.numpy_helper.to_array(tensor), axis=None, kind="stable").astype(int)
            if max(ranked[-2:].sum(), -ranked[:2].sum()) > _LARGEST_PAIR:
                return True
    return False
