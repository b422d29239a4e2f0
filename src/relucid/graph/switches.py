"""Units that depend on a single input. A network that encodes Booleans in its inputs has one for each."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from relucid.graph.graph import INPUT, Graph


class Switch(NamedTuple):
    """A piecewise-linear unit whose argument is a multiple of one input, plus a constant."""

    node: int
    unit: int
    input: int
    rises: bool  # its argument rises with the input


def switches_of(graph: Graph) -> list[Switch]:
    on_inputs = {node.id: op for node, op in graph.affine() if node.sources == (INPUT,)}
    switches = []
    for node in graph.nodes:
        if node.op.as_pieces and node.op.is_continuous and (affine := on_inputs.get(node.sources[0])):
            linear = affine.terms[0].map
            counts = linear.with_weights((linear.weights != 0).astype(float)).apply(np.ones((graph.input_size, 1)))
            if len(units := np.flatnonzero(counts == 1)):
                entries = zip(*(each.tolist() for each in linear.entries_of(units)), strict=True)
                switches += [Switch(node.id, unit, column, weight > 0) for unit, column, weight in entries if weight]
    return switches
