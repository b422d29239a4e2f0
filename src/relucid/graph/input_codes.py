"""Recognising a graph that sees its inputs only through a quantizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from relucid.graph.graph import INPUT, Node


def is_one_to_one(node: Node) -> bool:
    """Whether each of its elements scales and shifts an element of its only source, which no other reads."""
    op = node.op.as_affine
    if op is None or op.fan_in != 1 or len(node.sources) != 1:
        return False
    rows, columns, weights = op.terms[0].map.entries()
    return len(np.unique(rows)) == len(np.unique(columns)) == len(rows) == node.size and bool(weights.all())


def scalings_before(node: Node, nodes: Mapping[int, Node]) -> list[Node]:
    """The nodes from the inputs to this one's source, if they are all `is_one_to_one`, and otherwise none."""
    scalings = [node]
    while (source := scalings[0].sources[0]) != INPUT:
        if not is_one_to_one(nodes[source]):
            return []
        scalings.insert(0, nodes[source])
    return scalings[:-1]


def path_to_quantizer(nodes: Sequence[Node]) -> list[Node] | None:
    """The nodes from the inputs to a quantizer, if those are the only way and merely move and scale each input."""
    path: list[Node] = []
    while not (path and path[-1].op.as_quantizer):
        readers = [node for node in nodes if (path[-1].id if path else INPUT) in node.sources]
        if len(readers) != 1 or len(readers[0].sources) != 1:
            return None
        if not (readers[0].op.as_quantizer or is_one_to_one(readers[0])):
            return None
        path.append(readers[0])
    return path if len(path) > 1 else None


def codes_before(node: Node, nodes: Mapping[int, Node]) -> Node | None:
    """The quantizer of which each argument of a node is a single code, scaled and shifted, if there is one."""
    scaling = nodes.get(node.sources[0])
    if scaling is None or (op := scaling.op.as_affine) is None or len(op.terms) > 1 or op.fan_in != 1:
        return None
    codes = nodes.get(scaling.sources[0])
    return codes if codes and codes.op.as_quantizer else None


def last_box(nodes: Sequence[Node]) -> int:
    """The last node that all later ones see the inputs through, and whose elements each follow an input of their own.

    A dynamic quantizer counts as such, since bounds take its step for any number in an interval. The margins, which
    are the last of the nodes, do not count as later ones: most that read the inputs only limit them.
    """
    last = INPUT
    for place, node in enumerate(nodes[:-1]):
        is_elementwise = is_one_to_one(node) or node.op.as_activation or node.op.as_dynamic_quantizer
        if not is_elementwise or any(last in later.sources for later in nodes[place + 1 : -1]):
            break
        last = node.id
    return last
