"""Which elements of a graph its last node reads, how much they matter to it, and which of them are neighbours."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from relucid.core.arrays import Floats, Indices, Mask, Shape
from relucid.graph.graph import Graph, Node
from relucid.graph.intervals import Intervals

_DECIDING_MARGINS = 4
_LEAK = 0.2  # the share of a chord's slope in a unit's: one that is off at the centre may be on elsewhere


def elements_read(graph: Graph, within: Intervals | None = None) -> dict[int, Mask]:
    """The elements on which the last node depends, for each node where those are not all.

    A unit that is constant `within` some bounds depends on nothing.
    """
    is_read = {node: np.zeros(size, bool) for node, size in graph.sizes.items()}
    is_read[graph.last][:] = True
    for node in reversed(graph.nodes):
        own, affine, maximum = is_read[node.id], node.op.as_affine, node.op.as_maximum
        for number, source in enumerate(node.sources):
            if node.op.as_activation:
                is_read[source] |= own & np.not_equal(*within.of(node.id)) if within else own
            elif affine and (affine.fan_in <= len(affine.terms) or node.id == graph.last or not own.all()):
                is_read[source] |= affine.terms[number].map.reads(own, with_zeros=True)
            elif maximum and not own.all():
                is_read[source][maximum.groups[own]] = True
            else:
                is_read[source][:] = True
    return {node: mask for node, mask in is_read.items() if not mask.all()}


def influences(intervals: Intervals, centre: Floats, goal: Callable[[Floats], Floats]) -> dict[int, Floats]:
    """For each activation's units, about the share of the goal's room that a change of 1 in the output uses up.

    The room is the goal's value at the centre. If that is not positive, nothing can be proved, and none is given.
    """
    graph, values = intervals.graph, intervals.graph.evaluate(centre[:, None])
    margins = values[graph.last][:, 0]
    if not (room := goal(margins)) > 0:
        return {}
    deciding = np.argsort(np.where(margins >= room, margins, np.inf))[:_DECIDING_MARGINS]
    weights = np.where(margins[deciding] >= room, 1 / margins[deciding], 0)
    on_margins = np.equal.outer(np.arange(len(margins)), deciding) * weights
    repeated = {node: np.broadcast_to(own, (len(own), len(deciding))) for node, own in values.items()}

    def with_leak(node: Node, gradient: Floats, part: Floats) -> Floats:
        if not (activation := node.op.as_activation):
            return part
        return (1 - _LEAK) * part + _LEAK * gradient * activation.chord(*intervals.of(node.sources[0]))[:, None]

    activations = {node.id for node in graph.nodes if node.op.as_activation}
    gradients = graph.gradients(repeated, on_margins, adjusted=with_leak)
    return {node: np.abs(gradient).max(axis=1) for node, gradient in gradients if node in activations}


def neighbours_together(elements: Indices, shape: Shape) -> Indices:
    """Elements along a Z-order curve, so that any run of them is compact.

    A tensor whose first axis has size 1 is taken for [batch, channel, *image], and any other for just an image.
    """
    if len(shape) < 3:
        return elements
    image = slice(2 if shape[0] == 1 else 0, None)
    coordinates, keys = np.unravel_index(elements, shape)[image], np.zeros(len(elements), np.intp)
    for bit in reversed(range(min(max(shape[image]).bit_length(), 60 // len(coordinates)))):
        for coordinate in coordinates:
            keys = 2 * keys + (coordinate >> bit & 1)
    return elements[np.argsort(keys, kind="stable")]
