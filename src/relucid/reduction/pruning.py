"""Methods that choose weights or units to remove.

A unit goes in two steps: the layers that read it take its mean in its place, and then it is cut out of the model.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.errors import InputError
from relucid.core.limits import MAX_CORRELATED_UNITS
from relucid.graph.graph import INPUT, Graph
from relucid.reduction.data import ReductionInputs
from relucid.reduction.draft import Draft
from relucid.reduction.layers import affine_operators, learnt_terms, shared_terms, with_operators, with_term
from relucid.reduction.map_rules import rules_of
from relucid.reduction.refitting import refitted
from relucid.reduction.ties import PINNED
from relucid.reduction.units import ModelUnits, counts_kept, with_windows_picked, without_idle_units

_NOISE = 1e-2  # relative to a layer's mean variance; without noise, mutual information can be infinite
_PIVOTS_IN_A_BLOCK = 384  # each pivot reads the block's earlier rows, and each block rewrites the covariances

Quotas: TypeAlias = list[tuple[Indices, int]]  # the units of each group, and how many of them stay
Choice: TypeAlias = Callable[[ModelUnits, Quotas], list[Indices]]  # of the members of each group that stay


def prune_weights(draft: Draft, amount: float, job: ReductionInputs) -> Draft:
    editor = draft.editor()
    for layer in draft.layers:
        weights = layer.weights.copy()
        weights.flat[np.abs(weights).argsort(axis=None, kind="stable")[: round(amount * weights.size)]] = 0
        layer.set_weights(editor, weights)
    pruned = draft.edited(editor)
    if job.settings.refit:
        pruned = pruned.with_weights(refitted(pruned.graph, draft.graph, job))
    units = ModelUnits(pruned)
    is_constant = _constant_elements(pruned.graph)
    constant = units.read_only_as({place: is_constant[reader.source] for place, reader in units.readers.items()})
    return without_idle_units(without_reading(units, units.removable(constant | units.idle()), job))


def prune_units(draft: Draft, amount: float, job: ReductionInputs) -> Draft:
    def largest(units: ModelUnits, quotas: Quotas) -> list[Indices]:
        sizes = _effects(units, job)
        return [(-sizes[group]).argsort(kind="stable")[:count] for group, count in quotas]

    return _keep(draft, amount, largest, job)


def drop_out(draft: Draft, amount: float, job: ReductionInputs) -> Draft:
    def at_random(units: ModelUnits, quotas: Quotas) -> list[Indices]:
        return [job.generator.permutation(len(group))[:count] for group, count in quotas]

    return _keep(draft, amount, at_random, job)


def prune_by_correlation(draft: Draft, amount: float, job: ReductionInputs) -> Draft:
    """From the output down, each layer keeps the units that say most about those kept in the layer above."""

    def informative(units: ModelUnits, quotas: Quotas) -> list[Indices]:
        graph = units.draft.graph
        if (widest := max([graph.sizes[graph.last], *(len(group) for group, _ in quotas)])) > MAX_CORRELATED_UNITS:
            limit = MAX_CORRELATED_UNITS
            raise InputError(f"prune-correlation takes layers of up to {limit} units, and one has {widest}")
        parts = [(_unit_means(units, values), values[graph.last]) for values in job.batches(graph)]
        means, above = (np.hstack(part) for part in zip(*parts, strict=True))
        kept: list[Indices] = []
        for group, count in reversed(quotas):
            job.on_progress(len(kept) / len(quotas))
            kept.append(most_informative(means[group], above, count))
            above = means[group[kept[-1]]]
        return kept[::-1]

    return _keep(draft, amount, informative, job)


def most_informative(candidates: Array, targets: Array, count: int) -> Indices:
    """Greedy, under a Gaussian model: the gain of x is log var(x | chosen) - log var(x | chosen, targets).

    Both variances come from Cholesky factorisations with the same pivots, which run in blocks.
    """
    covariances = _covariances(_standardised(candidates), _standardised(targets))
    left, chosen = np.arange(len(candidates)), list[int]()
    while True:
        pivots, factors = _next_pivots(covariances, min(_PIVOTS_IN_A_BLOCK, count - len(chosen)))
        chosen += left[pivots].tolist()
        if len(chosen) == count:
            return np.array(chosen)
        rest = np.delete(np.arange(len(left)), pivots)
        left = left[rest]
        for which, factor in enumerate(factors.take(rest, axis=2)):
            covariances[which] = covariances[which][np.ix_(rest, rest)]
            covariances[which] -= factor.T @ factor


def _covariances(own: Floats, other: Floats) -> list[Floats]:
    """The covariances of `own`, which is [unit, sample]: alone, and given `other`."""
    from scipy.linalg import solve_triangular

    def with_noise(values: Floats) -> Floats:
        covariance = values @ values.T
        covariance[np.diag_indices(len(values))] += _NOISE
        return covariance

    lower = np.linalg.cholesky(with_noise(other))
    explained, alone = solve_triangular(lower, other @ own.T, lower=True, check_finite=False), with_noise(own)
    return [alone, alone - explained.T @ explained]


def _next_pivots(covariances: list[Floats], count: int) -> tuple[list[int], Floats]:
    """The next units to choose, and their rows of both factors as [covariance, pivot, unit]."""
    variances = np.array([each.diagonal() for each in covariances])
    pivots, factors = list[int](), np.zeros((2, count, variances.shape[1]))
    for step in range(count):
        variances[:, pivots] = [[0.0], [1.0]]
        pivots.append(best := int((variances[0] / variances[1]).argmax()))
        column = [each[best] for each in covariances] - (factors[:, None, :step, best] @ factors[:, :step])[:, 0]
        factors[:, step] = column / np.sqrt(variances[:, best, None])
        variances -= factors[:, step] ** 2
    return pivots, factors


def _standardised(values: Array) -> Floats:
    centred = values - values.mean(axis=1, keepdims=True, dtype=float)
    return centred / (np.sqrt(np.square(centred).sum() / len(centred)) or 1)


def _keep(draft: Draft, amount: float, choose: Choice, job: ReductionInputs) -> Draft:
    units = ModelUnits(with_windows_picked(draft, job.settings.units))
    is_read, gone = np.zeros(units.count, bool), np.zeros(units.count, bool)
    for reader in units.readers.values():
        is_read[reader.units] = True
    groups = [group for group in units.groups if group.is_nonlinear and is_read[group.units[0]]]
    quotas = list(zip((group.units for group in groups), counts_kept(groups, amount), strict=True))
    for group, kept in zip(groups, choose(units, quotas), strict=True):
        gone[np.delete(group.units, kept)] = True
    if not gone.any():
        return draft
    return without_idle_units(without_reading(units, gone, job, job.settings.refit))


def without_reading(units: ModelUnits, gone: Mask, job: ReductionInputs, refit: bool = False) -> Draft:
    """The model with no weights on these units. Their means go into the biases."""
    draft, graph = units.draft, units.draft.graph
    if not gone.any():
        return draft
    operators, means = affine_operators(graph), job.means(graph)
    for uses in shared_terms(graph):
        node, number, term = uses[0]
        reader, rules = units.readers.get((node.id, number)), rules_of(term.map)
        if reader is None or not gone[reader.units].any():
            continue
        elements = np.repeat(gone[reader.units], term.map.shape[1] // len(reader.units))
        weights = np.where(rules.weights_on(elements), 0, term.map.weights)
        lost = [term.map.apply((means[node.sources[number]] * elements)[:, None]) for node, number, term in uses]
        shifts = np.mean([each.reshape(rules.output_channels, -1).mean(axis=1) for each in lost], axis=0)
        for node, number, _ in uses:
            operators[node.id] = with_term(operators[node.id], number, weights, shifts)
    pruned = with_operators(graph, operators)
    return draft.with_weights(refitted(pruned, graph, job) if refit else pruned)


def _by_channel(elements: Array, channels: int) -> Array:
    """From [element, sample] to [channel, position, sample]."""
    return elements.reshape(channels, -1, elements.shape[1])


def _unit_means(units: ModelUnits, values: Mapping[int, Array]) -> Floats:
    """[unit, sample]: the mean of what the layers read of each unit."""
    sums, counts = np.zeros((units.count, values[INPUT].shape[1])), np.zeros((units.count, 1))
    for reader in units.readers.values():
        np.add.at(sums, reader.units, _by_channel(values[reader.source], len(reader.units)).mean(axis=1))
        np.add.at(counts, reader.units, 1)
    return sums / counts.clip(1)


def _effects(units: ModelUnits, job: ReductionInputs) -> Floats:
    """For each unit, the mean square of the change in the outputs if it stood at its mean, to first order."""
    graph = units.draft.graph
    terms = {node.id: term for node, _, term in learnt_terms(graph)}
    # For each batch, as [channel, sample]: the sums of gradient times value and of the gradient, and the mean value.
    sums: dict[int, list[Array]] = defaultdict(list)
    for values in job.batches(graph):
        signs = job.generator.choice(np.array([-1, 1], np.float32), values[graph.last].shape)  # on the outputs
        for node, on_node in graph.gradients(values, signs):
            if (reader := units.readers.get((node, 0))) and (reader.units != PINNED).any():
                on_source = terms[node].suited_to(on_node).apply_transpose(on_node)
                slopes, seen = (_by_channel(each, len(reader.units)) for each in (on_source, values[reader.source]))
                sums[node].append(np.array([(slopes * seen).sum(axis=1), slopes.sum(axis=1), seen.mean(axis=1)]))
    changes = np.zeros((units.count, 1))
    for node, parts in sums.items():
        products, slopes, means = np.concatenate(parts, axis=2)
        own = np.zeros((units.count, means.shape[1]))
        np.add.at(own, units.readers[node, 0].units, products - slopes * means.mean(axis=1, keepdims=True))
        changes = changes + own
    return np.square(np.nan_to_num(changes)).mean(axis=1)


def _constant_elements(graph: Graph) -> dict[int, Mask]:
    """For each node, the elements to which no weights lead from the input."""
    is_constant = {INPUT: np.zeros(graph.input_size, bool)}
    for node in graph.nodes:
        first = is_constant[node.sources[0]]
        if affine := node.op.as_affine:
            is_constant[node.id] = affine.spread([1.0 - is_constant[each][:, None] for each in node.sources])[:, 0] == 0
        elif maximum := node.op.as_maximum:
            is_constant[node.id] = first[maximum.groups].min(axis=1)
        else:
            is_constant[node.id] = first if node.op.as_activation else np.zeros(node.size, bool)
    return is_constant
