"""Layers as products of two thinner ones."""

from __future__ import annotations

import numpy as np

from relucid.core.rounding import Reals
from relucid.formats.writers.layout import add_layer
from relucid.graph.graph import Graph, GraphBuilder, Node
from relucid.ops import Affine
from relucid.reduction.data import ReductionInputs
from relucid.reduction.layers import learnt_terms, rewritten_layers, term_of, with_term
from relucid.reduction.map_rules import rules_of


def low_rank(graph: Graph, amount: float, job: ReductionInputs) -> Graph:
    """Each layer keeps the directions in which its outputs vary most, as many as leave `1 - amount` of its weights.

    The output layer is left whole if there is another, since it needs a direction for every output.
    """
    forms = ((node, number, rules_of(term.map).as_matrix) for node, number, term in learnt_terms(graph))
    layers = [(node.id, number, node.sources[number], form) for node, number, form in forms if form]
    layers = [layer for layer in layers if layer[0] != layers[-1][0]] or layers
    values = job.observe(graph)

    def add(builder: GraphBuilder, node: Node) -> int | None:
        op, sources = node.op.as_affine, list(node.sources)
        if op is None:
            return None
        for _, number, source, form in (layer for layer in layers if layer[0] == node.id):
            matrix = form.matrix
            rank = max(int((1 - amount) * matrix.size / sum(matrix.shape)), 1)
            if not amount or rank * sum(matrix.shape) >= matrix.size:
                continue
            outputs = matrix @ form.patches(values[source])
            mean = outputs.mean(axis=1)
            spread = outputs - mean[:, None] if outputs.shape[1] > len(matrix) else matrix
            basis = np.linalg.eigh(spread @ spread.T)[1][:, ::-1][:, :rank]
            first, second = form.factors(basis.T @ matrix, basis)
            inner = Affine((term_of(first),), Reals.of(np.zeros(first.shape[0])))
            sources[number] = add_layer(builder, inner, sources[number])
            op = with_term(op, number, second, np.repeat(mean - basis @ (basis.T @ mean), node.size // len(mean)))
        return builder.add(op, *sources, shape=node.shape)

    return rewritten_layers(graph, add)
