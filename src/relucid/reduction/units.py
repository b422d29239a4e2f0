"""Which units a network can lose, and cutting them out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from relucid.core.arrays import Array, Mask
from relucid.core.rounding import Reals
from relucid.graph.graph import INPUT, Graph, Node
from relucid.ops import Maximum, Operator
from relucid.reduction.layers import channel_means, learnt_terms, uses, with_operators, without_inputs
from relucid.reduction.map_rules import rules_of
from relucid.reduction.methods import Units


@dataclass(frozen=True)
class Site:
    """A hidden nonlinear node, as `count` equal runs of elements that stay or go together."""

    node: int
    size: int
    count: int

    def spread(self, per_unit: Array) -> Array:
        return np.repeat(per_unit, self.size // self.count)

    def means(self, per_element: Array) -> Array:
        return per_element.reshape(self.count, -1, *per_element.shape[1:]).mean(axis=1)

    def keeps(self, amount: float) -> int:
        return max(self.count - round(amount * self.count), 1)


def hidden_nodes(graph: Graph) -> list[Node]:
    """The nonlinear nodes that have a layer before them and one after them. Powers spell products, and stay."""
    layers = {node.id for node, _, _ in learnt_terms(graph)}
    follows, precedes = set(layers), set(layers)
    for node in graph.nodes:
        if follows.intersection(node.sources):
            follows.add(node.id)
    for node in reversed(graph.nodes):
        if node.id in precedes:
            precedes.update(node.sources)
    arithmetic = {node.id for node in graph.nodes if (op := node.op.as_activation) and not op.is_neuron}
    hidden = (follows & precedes) - arithmetic
    return [node for node, _ in graph.nonlinear() if node.id in hidden]


def sites(graph: Graph, units: Units) -> list[Site]:
    """One for each run of nonlinear nodes, such as a ReLU and its pool, so that no layer is thinned twice."""
    runs: dict[int, list[Node]] = {}
    readings = uses(graph)
    for node in hidden_nodes(graph):
        source = node.sources[0]
        runs[node.id] = [*runs.pop(source, []), node] if readings[source] == 1 else [node]
    found = []
    for last, run in runs.items():
        readers = (term for node, number, term in learnt_terms(graph) if node.sources[number] == last)
        filtered = [channels for term in readers if (channels := rules_of(term.map).filtered_channels)]
        is_pooled = any(node.op.as_maximum for node in run)
        is_bare = not any(node.op.as_activation for node in run)
        by_window = is_pooled and (units == "windows" or (units == "auto" and is_bare))
        count = graph.sizes[last] if by_window else graph.shapes[last][0]
        if filtered:  # a convolution can lose only whole channels
            count = filtered[0]
        found.append(Site(last, graph.sizes[last], count))
    return sorted(found, key=lambda site: site.node)


def cut(graph: Graph, chosen: Mapping[int, Mask], values: Mapping[int, Array]) -> Graph:
    """Layers stop reading the chosen elements, and any that are then constant. Their means go into the biases."""
    gone = {INPUT: np.zeros(graph.input_size, bool)}
    changed: dict[int, Operator] = {}
    for node in graph.nodes:
        first = gone[node.sources[0]]
        if op := node.op.as_affine:
            terms = (without_inputs(term, gone[source]) for term, source in zip(op.terms, node.sources, strict=True))
            new = replace(op, terms=tuple(terms), only_moves=False)
            if any(gone[source].any() for source in node.sources):
                means = [values[source].mean(axis=1, keepdims=True, dtype=float) for source in node.sources]
                shift = channel_means((op.linear(*means) - new.linear(*means))[:, 0], node.shape[0])
                changed[node.id] = replace(new, bias=Reals.of(op.bias.value + shift))
            gone[node.id] = new.spread([1.0 - gone[source][:, None] for source in node.sources])[:, 0] == 0
        elif maximum := node.op.as_maximum:
            groups = maximum.groups
            gone[node.id] = first[groups].min(axis=1)
            is_replaced = first[groups] & ~gone[node.id][:, None]
            if node.sources[0] in chosen and is_replaced.any():  # by a repeat of a candidate that stays
                stays = np.take_along_axis(groups, first[groups].argmin(axis=1, keepdims=True), axis=1)
                changed[node.id] = Maximum(np.where(is_replaced, stays, groups), maximum.source_size)
        else:
            gone[node.id] = first
        gone[node.id] = gone[node.id] | chosen.get(node.id, False)
    return with_operators(graph, changed)
