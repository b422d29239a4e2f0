"""Two forms of a quantized graph that have tighter bounds, but are not piecewise linear. Every node keeps its id.

The certificate checker trusts how they are recognised, and works out their tables and bounds by its own means.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.rounding import Reals
from relucid.graph.graph import INPUT, Graph, Node
from relucid.ops.affine import Term
from relucid.ops.dynamic_quantizer import DynamicQuantizer
from relucid.ops.lookup import Lookup

# The least and the greatest result of a chain of nodes on each code, or None if some error has no bound.
Tabulator: TypeAlias = Callable[[Graph, Floats], tuple[Floats, Floats] | None]


def with_dynamic_quantizers(graph: Graph) -> Graph:
    """Each DynamicQuantizeLinear as the rounding that it is, in place of a copy with an error of half a step."""

    def restated(node: Node) -> Node:
        op = node.op.as_affine
        if not (op and op.half_step and op.is_plain_copy):
            return node
        rest = op.execution._replace(underflow=max(op.execution.underflow - op.half_step, 0.0))
        copy = replace(op, execution=rest, half_step=0.0, is_dynamic_quantizer=False)
        return replace(node, op=DynamicQuantizer(copy))

    return graph.with_nodes(map(restated, graph.nodes)) if graph.has_dynamic_steps else graph


def _treats_all_alike(node: Node) -> bool:
    """Whether it applies one function of one number to each element of its only source."""
    if not (op := node.op.as_affine):
        return node.op.as_activation is not None
    if len(op.terms) > 1 or not op.terms[0].map.is_diagonal or op.is_dynamic_quantizer:
        return False
    return not any(np.ptp(each.value) or np.ptp(each.radius) for each in (op.terms[0].weights, op.bias))


def _on_elements(node: Node, count: int) -> Node:
    """Such a node, for another number of elements."""

    def repeated(constants: Reals) -> Reals:
        return constants.rearranged(lambda array: np.repeat(array.ravel()[:1], count))

    if op := node.op.as_affine:
        node = replace(
            node, op=replace(op, terms=(Term.diagonal(repeated(op.terms[0].weights)),), bias=repeated(op.bias))
        )
    return replace(node, shape=(count,))


def _lookup(chain: list[Node], table_of: Tabulator) -> Lookup | None:
    """What a chain of nodes from one quantizer to another makes of each code, unless some error has no bound."""
    quantizer = chain[0].op.as_quantizer
    assert quantizer
    codes = np.array(quantizer.intercepts)
    nodes = [_on_elements(node, len(codes)) for node in chain[1:]]
    nodes[0] = replace(nodes[0], sources=(INPUT,))
    table = table_of(Graph(codes.shape, tuple(nodes)), codes)
    return table and Lookup(quantizer.least, *table)


def with_lookups(graph: Graph, table_of: Tabulator) -> Graph:
    """An activation between two quantizers as one table, from the codes of the first to those of the second."""
    chains: dict[int, list[Node]] = {}  # from a quantizer to this node
    nodes = list(graph.nodes)
    for place, node in enumerate(graph.nodes):
        before = chains.get(node.sources[0], [])
        if node.op.as_quantizer:
            chains[node.id] = [node]
            if any(each.op.as_activation for each in before[1:]) and (lookup := _lookup([*before, node], table_of)):
                nodes[place] = replace(node, op=lookup, sources=(before[0].id,))
        elif before and _treats_all_alike(node):
            chains[node.id] = [*before, node]
    return graph if tuple(nodes) == graph.nodes else graph.with_nodes(nodes).part_for([graph.last])
