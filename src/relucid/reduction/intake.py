"""A loaded network, as a graph to reduce and the interface that its reductions keep."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from relucid.formats.onnx.runtime import Session
from relucid.formats.writers.layout import laid_out
from relucid.formats.writers.onnx_model import Interface, Port
from relucid.graph.graph import Graph
from relucid.graph.network import Network
from relucid.reduction.layers import with_operators
from relucid.reduction.tidying import with_matrices, without_moves


def graph_of(network: Network) -> Graph:
    """It ends in an affine node that holds the outputs, or the scores before a final Softmax."""
    outputs = network.variables.get("scores", network.variables["Y"])
    count = len(outputs)
    graph = laid_out(network.measuring(outputs, np.arange(count), np.ones(count)))
    *others, copy = graph.nodes
    op = copy.op.as_affine
    assert op is not None
    copies_last_layer = others and others[-1].op.as_affine and copy.sources == (others[-1].id,)
    if copies_last_layer and op.terms[0].map.is_diagonal:
        graph = graph.with_nodes(others)
    else:
        graph = with_operators(graph, {copy.id: replace(op, only_moves=True)})
    return without_moves(with_matrices(graph, all_are_layers=network.element_type == "real"))


def interface_of(network: Network) -> Interface:
    session = network.replay
    if not isinstance(session, Session):
        return replace(
            Interface.flat(network.graph.input_size, len(network.variables["Y"])), softmax=network.after_scores
        )
    declared, (_, results) = session.declared_shapes, session.sample()

    def port(name: str, shape: tuple[int, ...]) -> Port:
        batch = declared[name][0] if shape[:1] == (1,) and declared[name] else 1
        return Port(name, shape, None if isinstance(batch, int) else batch or "")

    inputs = tuple(port(name, shape) for name, shape in session.input_shapes.items())
    outputs = tuple(port(name, result.shape) for name, result in zip(session.outputs, results, strict=True))
    return Interface(inputs, outputs, softmax=network.after_scores)
