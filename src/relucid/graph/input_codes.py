"""Recognising a graph that sees its inputs only through a quantizer."""

from __future__ import annotations

from collections.abc import Sequence

from relucid.graph.graph import INPUT, Node


def path_to_quantizer(nodes: Sequence[Node]) -> list[Node] | None:
    """The nodes from the inputs to a quantizer, if those are the only way and merely move and scale each input."""
    path: list[Node] = []
    while not (path and path[-1].op.as_quantizer):
        readers = [node for node in nodes if (path[-1].id if path else INPUT) in node.sources]
        if len(readers) != 1 or len(readers[0].sources) != 1:
            return None
        affine = readers[0].op.as_affine
        if not (readers[0].op.as_quantizer or (affine and affine.fan_in == 1)):
            return None
        path.append(readers[0])
    return path if len(path) > 1 else None
