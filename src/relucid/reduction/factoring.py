"""Layers as products of two thinner ones."""

from __future__ import annotations

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.rounding import Reals
from relucid.graph.graph import Graph, GraphBuilder, Node
from relucid.ops import Affine
from relucid.ops.maps import Convolution, Dense, LinearMap
from relucid.ops.windows import Windows
from relucid.reduction.data import ReductionInputs
from relucid.reduction.layers import learnt_terms, rebuilt, term_of, with_term
from relucid.reduction.refitting import as_matrix, is_matrix, patches


def low_rank(graph: Graph, amount: float, job: ReductionInputs) -> Graph:
    """Each layer keeps the directions in which its outputs vary most, as many as leave `1 - amount` of its weights.

    The output layer is left whole if there is another, since it needs a direction for every output.
    """
    layers = [(node.id, number, node.sources[number]) for node, number, t in learnt_terms(graph) if is_matrix(t.map)]
    layers = [layer for layer in layers if layer[0] != layers[-1][0]] or layers
    values = job.observe(graph)

    def add(builder: GraphBuilder, node: Node) -> int | None:
        op, sources = node.op, list(node.sources)
        for _, number, source in (layer for layer in layers if layer[0] == node.id):
            assert isinstance(op, Affine)
            linear = op.terms[number].map
            matrix = as_matrix(linear)
            rank = max(int((1 - amount) * matrix.size / sum(matrix.shape)), 1)
            if not amount or rank * sum(matrix.shape) >= matrix.size:
                continue
            outputs = matrix @ patches(linear, values[source])
            mean = outputs.mean(axis=1)
            spread = outputs - mean[:, None] if outputs.shape[1] > len(matrix) else matrix
            basis = np.linalg.eigh(spread @ spread.T)[1][:, ::-1][:, :rank]
            first, second = _factors(linear, basis.T @ matrix, basis)
            sources[number] = builder.add(
                Affine((term_of(first),), Reals.of(np.zeros(first.shape[0]))), sources[number]
            )
            op = with_term(op, number, second, np.repeat(mean - basis @ (basis.T @ mean), node.size // len(mean)))
        return builder.add(op, *sources)

    return rebuilt(graph, add)


def _factors(linear: LinearMap, first: Floats, second: Floats) -> tuple[LinearMap, LinearMap]:
    if not isinstance(linear, Convolution):
        return Dense(first), Dense(second)
    positions = linear.windows.positions
    ones = (1,) * len(positions)
    pointwise = Windows(positions, ones, ones, ones, (0,) * len(positions), positions)
    filters = first.reshape(1, len(first), *linear.weights.shape[2:])
    return linear.with_weights(filters), Convolution(second[None, :, :, None], pointwise)
