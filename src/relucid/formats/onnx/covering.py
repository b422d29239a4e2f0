"""Making one graph's bounds hold for the graph that onnxruntime's optimiser turns it into, too.

The optimiser fuses quantizers into integer kernels, which changes nothing but rounding, and it rounds float biases to
integers. Where it does no more than that, one proof serves both graphs.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from relucid.core.rounding import Reals, gamma
from relucid.graph.graph import INPUT, Graph
from relucid.graph.network import Network
from relucid.ops import Operator
from relucid.ops.equality import are_equal
from relucid.ops.maps import LinearMap

_SAME_WEIGHT = 2.0**-16  # relative; with weights further apart, two exact proofs are quicker than one loose one


def _reaching(own: Reals, other: Reals) -> Reals:
    distance = (np.abs(own.value - other.value) + other.radius) * (1 + gamma(0))
    if (distance <= own.radius).all():
        return own
    return Reals(own.value, np.maximum(own.radius, distance), lambda: own.exact, own.over_the_reals().radius)


def _nearly_equal(own: LinearMap, other: LinearMap) -> bool:
    if type(own) is not type(other) or own.weights.shape != other.weights.shape:
        return False
    is_laid_out_alike = are_equal(own, other.with_weights(own.weights))
    return is_laid_out_alike and np.allclose(own.weights, other.weights, rtol=_SAME_WEIGHT, atol=0)


def _covering_op(first: Operator, second: Operator) -> Operator | None:
    own, other = first.as_affine, second.as_affine
    if own is None or other is None:
        return first if are_equal(first, second) else None
    pairs = list(zip(own.terms, other.terms, strict=True))
    if not all(_nearly_equal(ours.map, theirs.map) for ours, theirs in pairs):
        return None
    terms = tuple(ours.with_weights(_reaching(ours.weights, theirs.weights)) for ours, theirs in pairs)
    execution = own.execution._replace(
        absolute=max(own.execution.absolute, other.execution.absolute),
        underflow=max(own.execution.underflow, other.execution.underflow),
    )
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
    return own.graph.with_nodes(nodes.values())
