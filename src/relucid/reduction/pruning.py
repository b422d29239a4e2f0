"""Methods that choose weights or units to remove."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from relucid.core.arrays import Array, Floats, Indices
from relucid.core.errors import InputError
from relucid.core.limits import MAX_CORRELATED_UNITS
from relucid.graph.graph import INPUT, Graph
from relucid.ops import Affine
from relucid.reduction.data import ReductionInputs
from relucid.reduction.layers import learnt_terms, with_operators, with_term
from relucid.reduction.refitting import refitted
from relucid.reduction.tidying import swept
from relucid.reduction.units import Site, cut, sites

_NOISE = 1e-2  # relative to a layer's mean variance; without noise, mutual information can be infinite


def prune_weights(graph: Graph, amount: float, job: ReductionInputs) -> Graph:
    operators, changed = {node.id: op for node, op in graph.affine()}, dict[int, Affine]()
    for node, number, term in learnt_terms(graph):
        weights = term.map.weights.copy()
        weights.flat[np.abs(weights).argsort(axis=None, kind="stable")[: round(amount * weights.size)]] = 0
        changed[node.id] = with_term(changed.get(node.id, operators[node.id]), number, term.map.with_weights(weights))
    pruned = with_operators(graph, changed)
    if job.settings.refit:
        pruned = refitted(pruned, job.observe(graph))
    constants = replace(job, training=None).observe(pruned)  # any input shows the units that have no weight left
    return swept(cut(pruned, {}, constants))


def prune_units(graph: Graph, amount: float, job: ReductionInputs) -> Graph:
    """A unit's size is how much it varies, times the weights that lead from it to the outputs."""
    values, reach = job.observe(graph), _reach(graph)
    variance = _variance_of_noise(graph) if values[INPUT].shape[1] == 1 else {}
    kept = {}
    for site in _sites(graph, job):
        sizes = site.means(reach[site.node] * (variance[site.node] if variance else values[site.node].var(axis=1)))
        kept[site] = (-sizes).argsort(kind="stable")[: site.keeps(amount)]
    return _keep(graph, kept, values, job)


def drop_out(graph: Graph, amount: float, job: ReductionInputs) -> Graph:
    kept = {site: job.generator.permutation(site.count)[: site.keeps(amount)] for site in _sites(graph, job)}
    return _keep(graph, kept, job.observe(graph), job)


def prune_by_correlation(graph: Graph, amount: float, job: ReductionInputs) -> Graph:
    """From the output down, each layer keeps the units that say most about those kept in the layer above."""
    layers = _sites(graph, job)
    if (widest := max([graph.sizes[graph.last], *(site.count for site in layers)])) > MAX_CORRELATED_UNITS:
        raise InputError(f"prune-correlation takes layers of up to {MAX_CORRELATED_UNITS} units, and one has {widest}")
    values, kept = job.observe(graph), {}
    above = values[graph.last]
    for site in reversed(layers):
        own = site.means(values[site.node])
        kept[site] = most_informative(own, above, site.keeps(amount))
        above = own[kept[site]]
    return _keep(graph, kept, values, job)


def most_informative(candidates: Array, targets: Array, count: int) -> Indices:
    """Greedy, under a Gaussian model: the gain of x is log var(x | chosen) - log var(x | chosen, targets)."""
    own, other = _standardised(candidates), _standardised(targets)
    cross = other @ own.T
    explained = np.linalg.solve(np.linalg.cholesky(other @ other.T + _NOISE * np.eye(len(other))), cross)
    alone = own @ own.T + _NOISE * np.eye(len(own))
    covariances = np.array([alone, alone - explained.T @ explained])
    variances, factors = covariances.diagonal(axis1=1, axis2=2).copy(), np.zeros((2, count, len(own)))
    chosen: list[int] = []
    for step in range(count):  # two pivoted Cholesky factorisations with the same pivots
        variances[:, chosen] = [[0.0], [1.0]]
        chosen.append(best := int((variances[0] / variances[1]).argmax()))
        column = covariances[:, best] - (factors[:, None, :step, best] @ factors[:, :step])[:, 0]
        factors[:, step] = column / np.sqrt(variances[:, best, None])
        variances -= factors[:, step] ** 2
    return np.array(chosen)


def _standardised(values: Array) -> Floats:
    centred = values - values.mean(axis=1, keepdims=True, dtype=float)
    return centred / (np.sqrt(np.square(centred).sum() / len(centred)) or 1)


def _sites(graph: Graph, job: ReductionInputs) -> list[Site]:
    return sites(graph, job.settings.units)


def _keep(graph: Graph, kept: Mapping[Site, Indices], values: Mapping[int, Array], job: ReductionInputs) -> Graph:
    gone = {site.node: site.spread(~np.isin(np.arange(site.count), units)) for site, units in kept.items()}
    pruned = cut(graph, gone, values)
    return swept(refitted(pruned, values) if job.settings.refit else pruned)


def _variance_of_noise(graph: Graph) -> dict[int, Floats]:
    """Roughly, each element's variance when the inputs are independent noise. It needs only the weights."""
    variance = {INPUT: np.ones((graph.input_size, 1))}
    for node in graph.nodes:
        inputs = [variance[source] for source in node.sources]
        if affine := node.op.as_affine:
            parts = (t.map.with_weights(t.map.weights**2).apply(x) for t, x in zip(affine.terms, inputs, strict=True))
            variance[node.id] = sum(parts, np.zeros((node.size, 1)))
        else:
            variance[node.id] = node.op.evaluate(inputs[0]) if node.op.as_maximum else inputs[0]
    return {node: each[:, 0] for node, each in variance.items()}


def _reach(graph: Graph) -> dict[int, Floats]:
    """For each element, the sum of the squared weights of all paths from it to an output."""
    reach = {node: np.full((size, 1), float(node == graph.last)) for node, size in graph.sizes.items()}
    for node in reversed(graph.nodes):
        own = reach[node.id]
        if affine := node.op.as_affine:
            parts = [term.map.with_weights(term.map.weights**2).apply_transpose(own) for term in affine.terms]
        elif maximum := node.op.as_maximum:
            shares = maximum.distinct / maximum.distinct.sum(axis=1, keepdims=True)
            parts = [maximum.scatter((shares * own)[..., None])]
        else:
            parts = [own]
        for source, part in zip(node.sources, parts, strict=True):
            reach[source] += part
    return {node: each[:, 0] for node, each in reach.items()}
