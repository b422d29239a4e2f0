"""Getting a model ready for layers that read only signs."""

from __future__ import annotations

import math

import numpy as np

from relucid.graph.graph import Graph
from relucid.reduction.data import ReductionInputs
from relucid.reduction.draft import Draft
from relucid.reduction.layers import affine_operators, after_layers, learnt_terms, with_operators, with_term
from relucid.reduction.levels import Threshold
from relucid.reduction.map_rules import rules_of


def for_signs(draft: Draft, job: ReductionInputs) -> tuple[Graph, dict[int, Threshold]]:
    """A threshold for each hidden node that layers read, and the graph whose layers are to read the signs around it.

    A value is about `middle + reach * sign`. `reach` goes into the weights, and `middle` into the biases.
    """
    graph, hidden, layers = draft.graph, after_layers(draft.graph), draft.places(draft.graph)
    readers = [
        (node, number, term)
        for node, number, term in learnt_terms(graph)
        if node.sources[number] in hidden and layers[node.id, number].position is not None
    ]
    channels: dict[int, int] = {}
    for node, number, _ in readers:
        layer, source = layers[node.id, number], node.sources[number]
        assert layer.axes is not None
        own = draft.values[layer.node.input[layer.operand]].shape[layer.axes[0]]
        channels[source] = math.gcd(channels.get(source, 0), own)
    values, thresholds, middles = next(job.batches(graph)), {}, {}
    for source, count in channels.items():
        rows = values[source].reshape(count, -1)
        means = rows.mean(axis=1, keepdims=True)
        signs = np.where(rows > means, 1, -1)
        centred = signs - signs.mean(axis=1, keepdims=True)
        reach = float((centred * rows).sum() / max(np.square(centred).sum(), 1)) or 1.0  # by least squares
        # A constant channel must be clear of its threshold, at which Sign is 0.
        means = np.where(np.ptp(rows, axis=1, keepdims=True) > 0, means, means + reach)
        positions = graph.sizes[source] // count
        thresholds[source] = Threshold(means.repeat(positions), reach)
        middles[source] = (rows - reach * signs).mean(axis=1).repeat(positions)
    operators = affine_operators(graph)
    for node, number, term in readers:
        source = node.sources[number]
        shifts = term.map.apply(middles[source][:, None]).reshape(rules_of(term.map).output_channels, -1).mean(axis=1)
        operators[node.id] = with_term(operators[node.id], number, thresholds[source].reach * term.map.weights, shifts)
    return with_operators(graph, operators), thresholds
