"""Exact linear forms through a graph whose units are in known phases."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import TypeAlias

import numpy as np

from relucid.core.arrays import Mask
from relucid.graph.graph import Graph

Element: TypeAlias = tuple[int, int]  # a node and a position in it


def substituted(
    graph: Graph, phases: Mapping[int, Mask], terms: Iterable[tuple[Element, Fraction]]
) -> tuple[dict[Element, Fraction], Fraction]:
    """A sum of elements, as a sum of inputs and of units that are open or smooth, plus a constant."""
    constant = Fraction(0)
    pending = {node: np.zeros(size, dtype=object) for node, size in graph.sizes.items()}
    for (owner, index), weight in terms:
        pending[owner][index] += weight
    for node in reversed(graph.nodes):
        weights, source = pending[node.id], pending[node.sources[0]]
        if not weights.any():
            continue
        if affine := node.op.as_affine:
            constant += affine.bias.exact @ weights
            for owner, part in zip(node.sources, affine.transpose(weights[:, None]), strict=True):
                pending[owner] += part[:, 0]
            weights[:] = 0
        elif node.op.is_piecewise_linear:
            fixed = np.flatnonzero((weights != 0) & (phases[node.id].sum(axis=1) == 1))
            phase = phases[node.id][fixed].argmax(axis=1)
            if pieces := node.op.as_pieces:
                slopes, intercepts = pieces.piece(phase, weights)
                source[fixed] += weights[fixed] * slopes
                constant += (weights[fixed] * intercepts).sum()
            elif maximum := node.op.as_maximum:
                np.add.at(source, maximum.groups[fixed, phase], weights[fixed])
            weights[fixed] = 0
    return {(node, int(i)): Fraction(row[i]) for node, row in pending.items() for i in np.flatnonzero(row)}, constant
