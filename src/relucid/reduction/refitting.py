"""Fitting the weights that pruning left to the values that the layers had before it."""

from __future__ import annotations

import numpy as np

from relucid.core.arrays import Array, Floats, Mask
from relucid.graph.graph import INPUT, Graph
from relucid.reduction.data import ReductionInputs
from relucid.reduction.layers import affine_operators, shared_terms, with_operators, with_term
from relucid.reduction.map_rules import rules_of

_RIDGE = 1e-3  # relative to the inputs' mean variance; it pulls towards the weights as they are
_RIDGE_IF_SQUARE = 0.1  # more of it, times the inputs for each sample, since few samples are fitted too closely
_ITERATIONS = 60


def refitted(graph: Graph, original: Graph, job: ReductionInputs) -> Graph:
    """Layer by layer, so that each makes up for what is left of the error. Weights that are zero stay so.

    The two graphs differ only in their layers' weights. Shared weights are fitted where they are first used.
    """
    inputs = job.sample(graph)
    values, targets, operators = {INPUT: inputs}, {INPUT: inputs}, affine_operators(graph)
    uses_from = {uses[0][0].id: uses for uses in shared_terms(graph)}
    for node, _ in zip(graph.nodes, original.evaluating(targets), strict=True):
        sources = [values[source] for source in node.sources]
        for _, number, term in (uses := uses_from.get(node.id, []))[:1]:
            form = rules_of(term.map).as_matrix
            if form and (error := targets[node.id] - node.op.evaluate(*sources)).any():
                patches, errors = form.patches(sources[number]), error.reshape(len(form.matrix), -1)
                change, shifts = _regress(patches, errors, form.matrix != 0)
                weights = (form.matrix + change).reshape(term.map.weights.shape)
                for user, place, _ in uses:
                    operators[user.id] = with_term(operators[user.id], place, weights, shifts)
        values[node.id] = operators.get(node.id, node.op).evaluate(*sources)
        for source in graph.last_read_by(node):
            del values[source], targets[source]
    return with_operators(graph, operators)


def _regress(inputs: Array, outputs: Array, allowed: Mask) -> tuple[Floats, Floats]:
    """Ridge regression in which each row has its own set of inputs, by conjugate gradients on all rows at once."""
    used = allowed.max(axis=0)
    inputs, allowed = inputs[used], allowed[:, used]
    mean = inputs.mean(axis=1, keepdims=True)
    centred = inputs - mean
    residual = ((outputs - outputs.mean(axis=1, keepdims=True)) @ centred.T) * allowed.astype(float)
    gram = centred @ centred.T if len(centred) <= centred.shape[1] else None
    ridge = (
        (_RIDGE + _RIDGE_IF_SQUARE * len(centred) / centred.shape[1])
        * float(np.square(centred).sum())
        / max(len(centred), 1)
    )
    solution, direction, size = np.zeros(allowed.shape), residual, np.square(residual).sum(axis=1, keepdims=True)
    for _ in range(_ITERATIONS):
        image = (direction @ centred @ centred.T if gram is None else direction @ gram) * allowed + ridge * direction
        step = _ratio(size, (direction * image).sum(axis=1, keepdims=True))
        solution, residual = solution + step * direction, residual - step * image
        size, previous = np.square(residual).sum(axis=1, keepdims=True), size
        direction = residual + _ratio(size, previous) * direction
    change = np.zeros((len(allowed), len(used)))
    change[:, used] = solution
    return change, outputs.mean(axis=1) - (solution @ mean)[:, 0]


def _ratio(above: Floats, below: Floats) -> Floats:
    return np.divide(above, below, out=np.zeros_like(above), where=below > 0)
