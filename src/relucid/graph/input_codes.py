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
