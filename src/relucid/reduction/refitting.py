"""Fitting the weights that pruning left to the values that the layers had before it."""

from __future__ import annotations

from functools import partial

import numpy as np

from relucid.core.arrays import Array, Floats, Mask
from relucid.graph.graph import INPUT, Graph
from relucid.reduction.data import ReductionInputs
from relucid.reduction.layers import affine_operators, shared_terms, with_operators, with_term
from relucid.reduction.map_rules import rules_of

_RIDGE = 1e-3  # relative to the inputs' mean variance; it pulls towards the weights as they are
_RIDGE_IF_SQUARE = 0.1  # more of it, times the inputs for each sample, since few samples are fitted too closely
_ITERATIONS = 30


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
    """Ridge regression in which each row of weights has its own set of inputs. It gives the weights and the shifts.

    `inputs` is [input, sample], `outputs` is [output, sample], and `allowed` is [output, input].
    """
    used = allowed.max(axis=0)
    centred, allowed = inputs[used], allowed[:, used]
    mean, output_mean = centred.mean(axis=1, keepdims=True), outputs.mean(axis=1, keepdims=True)
    centred -= mean
    outputs, (count, samples) = outputs - output_mean, centred.shape
    ridge = (_RIDGE + _RIDGE_IF_SQUARE * count / samples) * float(np.square(centred).sum()) / max(count, 1)
    change = np.zeros((len(allowed), len(used)))
    if 0 < ridge < np.inf:
        solve = _solved if allowed.all() else partial(_by_conjugate_gradients, allowed=allowed)
        change[:, used] = solve(centred, outputs, ridge)
    return change, (output_mean - change[:, used] @ mean)[:, 0]


def _solved(inputs: Array, outputs: Array, ridge: float) -> Floats:
    """Ridge regression, by the normal equations of the inputs or of the samples, whichever are fewer."""
    if len(inputs) <= inputs.shape[1]:
        return np.linalg.solve(inputs @ inputs.T + ridge * np.eye(len(inputs)), inputs @ outputs.T).T
    return (
        np.linalg.solve(inputs.T @ inputs + ridge * np.eye(inputs.shape[1]), outputs.T).T.astype(inputs.dtype)
        @ inputs.T
    )


def _by_conjugate_gradients(inputs: Array, outputs: Array, ridge: float, allowed: Mask) -> Floats:
    """Ridge regression on just the `allowed` weights, by conjugate gradients on all rows at once."""
    residual = (outputs @ inputs.T) * allowed.astype(float)
    gram = inputs @ inputs.T if len(inputs) <= inputs.shape[1] else None
    solution, direction, size = np.zeros(allowed.shape), residual, np.square(residual).sum(axis=1, keepdims=True)
    for _ in range(_ITERATIONS):
        narrow = direction.astype(inputs.dtype)
        image = (narrow @ inputs @ inputs.T if gram is None else narrow @ gram) * allowed + ridge * direction
        step = _ratio(size, (direction * image).sum(axis=1, keepdims=True))
        solution, residual = solution + step * direction, residual - step * image
        size, previous = np.square(residual).sum(axis=1, keepdims=True), size
        direction = residual + _ratio(size, previous) * direction
    return solution


def _ratio(above: Floats, below: Floats) -> Floats:
    return np.divide(above, below, out=np.zeros_like(above), where=below > 0)
