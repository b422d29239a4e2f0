"""Back-substitution through two networks in step.

A unit of the second network is written as its twin in the first, plus a line in the difference of their arguments.
The twin's coefficient then all but cancels, so what its relaxation costs shrinks with that difference.
Nodes without phases, such as products, have no twins and keep their own planes.
The planes between twins also become rows of the LP, where they hold through all its splits.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from relucid.bounding.backsub import Bounds, Relations
from relucid.bounding.twins import Twin, node_twins
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.rounding import TINY, Reals, gamma
from relucid.graph.graph import INPUT, Node
from relucid.graph.network import Elements
from relucid.ops import Activation, Maximum
from relucid.ops.maps import Sparse
from relucid.ops.operator import BackwardStep, open_units
from relucid.ops.piecewise import RELU

# Of the ordinary relaxations' gap. Their slopes do not cancel, which costs more than the centre of the box shows.
_PREFERENCE = 0.25


class _TwinPlane(NamedTuple):
    """A bound on units minus their twins. `slopes` is [unit, argument], and applies to the arguments' differences."""

    slopes: Floats
    offset: Floats
    tilt: Floats  # on the unit's own argument


@dataclass(frozen=True, eq=False)
class _Link:
    """The units of a node that follow their twins, and a new node with the differences of their arguments."""

    node: Node
    twin: Twin
    units: Indices
    difference: Node

    @property
    def partners(self) -> Indices:
        return self.twin.units[self.units]


@dataclass(eq=False)
class _InStep:
    """The backward step of a node with twins. Its sources are the node's own, the differences, and the twins' node."""

    link: _Link
    apart: BackwardStep  # the ordinary step, for all that the planes do not take
    planes: list[_TwinPlane]  # below and above
    is_used: list[Mask]  # for each side, the units that take its plane
    to_twin: Sparse

    def pull(self, coefficients: Floats) -> tuple[list[Floats], Floats]:
        units, (lower, upper), rest = self.link.units, self.planes, coefficients.copy()
        positive = np.maximum(rest[units], 0) * self.is_used[0][:, None]
        negative = np.minimum(rest[units], 0) * self.is_used[1][:, None]
        rest[units] -= positive + negative
        (pulled,), constant = self.apart.pull(rest)
        if self.link.node.op.as_activation:
            pulled[units] += lower.tilt[:, None] * positive + upper.tilt[:, None] * negative
        along = lower.slopes[..., None] * positive[:, None] + upper.slopes[..., None] * negative[:, None]
        parts = [pulled, along.reshape(-1, rest.shape[1]), self.to_twin.apply_transpose(positive + negative)]
        return parts, constant + lower.offset @ positive + upper.offset @ negative


def _arguments(node: Node, units: Indices) -> Indices:
    """[unit, argument]: positions in the node's source."""
    maximum = node.op.as_maximum
    return maximum.groups[units] if maximum else units[:, None]


def _link(bounds: Bounds, node: Node, twin: Twin, number: int) -> _Link | None:
    """None if no unit is open in either network. `number` is the id for the node of differences."""
    is_open = np.isin(twin.units, open_units(bounds.phases[twin.node.id]))
    units = np.union1d(open_units(bounds.phases[node.id]), np.flatnonzero(is_open))
    if not len(units):
        return None
    own, theirs = _arguments(node, units).ravel(), _arguments(twin.node, twin.units[units]).ravel()
    elements = Elements(np.repeat([node.sources[0], twin.node.sources[0]], len(own)), np.append(own, theirs))
    weights, zero = Reals.of(np.repeat([1.0, -twin.scale], len(own))), Reals.of(np.zeros(len(own)))
    op, sources = elements.combine(np.tile(np.arange(len(own)), 2), weights, zero, bounds.graph.sizes)
    return _Link(node, twin, units, Node(number, op, sources, (len(own),)))


def _departure(op: Activation, twin: Twin, tilt: Floats, low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """The range of `op(x) - tilt * x` minus the twin's activation, stretched by its scale along both axes."""
    model = twin.node.op.as_pieces
    assert model
    edges = twin.scale * np.array([-np.inf, *model.breakpoints, np.inf])
    least, most = np.full(len(low), np.inf), np.full(len(low), -np.inf)
    for piece, (slope, intercept) in enumerate(zip(model.slopes, model.intercepts, strict=True)):
        start = np.maximum(low, np.nextafter(edges[piece], -np.inf))
        end = np.minimum(high, np.nextafter(edges[piece + 1], np.inf))
        below, above = op.offset_range(slope + tilt, np.minimum(start, end), end)
        least = np.where(start > end, least, np.minimum(least, below - twin.scale * intercept))
        most = np.where(start > end, most, np.maximum(most, above - twin.scale * intercept))
    return least, most


def _is_convex_hinge(op: Activation) -> bool:
    """Whether it is a line plus a positive multiple of ReLU."""
    pieces = op.as_pieces
    return pieces is not None and pieces.breakpoints == (0.0,) and op.is_convex_in_pieces


def _activation_planes(bounds: Bounds, link: _Link, least: Floats, most: Floats) -> list[_TwinPlane]:
    """Planes below and above, for arguments whose difference d lies between `least` and `most`.

    f(z + d) - f(z) is d times a slope of f, so it is a multiple of d plus one of relu(d) at most.
    """
    op, model, (source,) = link.node.op.as_activation, link.twin.node.op.as_activation, link.node.sources
    assert op and model
    (flattest, steepest), zero, planes = model.slope_range, np.zeros(len(least)), []
    low, high = bounds.low[source][link.units], bounds.high[source][link.units]
    its_low, its_high = (end[link.twin.node.sources[0]][link.partners] for end in (bounds.low, bounds.high))
    stretch = link.twin.scale * (1 + gamma(0))
    for side, (start, end) in enumerate([(-stretch * its_high, -stretch * its_low), (low, high)]):
        left, right = least, most
        if _is_convex_hinge(model):  # no more of d counts than takes one argument from the kink to an end
            left, right = np.maximum(least, start), np.minimum(most, end)
        left, right = np.minimum(left, 0), np.maximum(right, 0)
        chord = RELU.parallel_slope(left, right)
        rise, gap = (steepest - flattest) * chord, (steepest - flattest) * RELU.offset_range(chord, left, right)[1]
        if side:
            planes.append(_TwinPlane((flattest + rise)[:, None], gap, zero))
        else:
            planes.append(_TwinPlane((steepest - rise)[:, None], -gap, zero))
    if op == model and link.twin.scale == 1:
        return planes
    # Where a quantizer saturates and the twin does not, a tilted line is nearer than a level one.
    at_low, at_high = (op.evaluate(x) - link.twin.scale * model.evaluate(x / link.twin.scale) for x in (low, high))
    tilts = np.array([zero, np.clip(np.nan_to_num((at_high - at_low) / (high - low)), -1, 1)])
    ranges, units = np.array([_departure(op, link.twin, tilt, low, high) for tilt in tilts]), np.arange(len(low))
    for side, (plane, sign) in enumerate(zip(planes, (1, -1), strict=True)):
        best = (sign * (ranges[:, side] + tilts * (low / 2 + high / 2))).argmax(axis=0)
        planes[side] = _TwinPlane(plane.slopes, plane.offset + ranges[best, side, units], tilts[best, units])
    return planes


def _maximum_planes(bounds: Bounds, link: _Link, least: Floats, most: Floats) -> list[_TwinPlane]:
    """One maximum exceeds the other by no more than its winner does."""
    slopes, offset = Maximum.upper_plane(-most, -least, bounds.phases[link.twin.node.id][link.partners])
    upper, zero = Maximum.upper_plane(least, most, bounds.phases[link.node.id][link.units]), np.zeros(len(least))
    return [_TwinPlane(slopes, -offset, zero), _TwinPlane(*upper, zero)]


def _at_centre(bounds: Bounds, node: Node, units: Indices) -> list[Floats]:
    """The ordinary relaxation of these units, below and above, in the middle of their arguments' intervals."""
    low, high = (end[node.sources[0]][_arguments(node, units)] for end in (bounds.low, bounds.high))
    middle = low / 2 + high / 2
    if activation := node.op.as_activation:
        return [line.at(middle[:, 0]) for line in activation.relax(low[:, 0], high[:, 0])]
    slopes, offset = Maximum.upper_plane(low, high, bounds.phases[node.id][units])
    return [middle.max(axis=1), (slopes * middle).sum(axis=1) + offset]


def _differences(bounds: Bounds, link: _Link) -> list[Floats]:
    """The least and the greatest difference of the arguments, as [unit, argument]."""
    return [end.reshape(len(link.units), -1) for end in bounds.of(link.difference.id)]


def _planes(bounds: Bounds, link: _Link) -> list[_TwinPlane]:
    """Below and above, with room for the rounding of a pass through them."""
    node, twin, units, (source,) = link.node, link.twin, link.units, link.node.sources
    least, most = _differences(bounds, link)
    if model := twin.node.op.as_activation:
        planes = _activation_planes(bounds, link, least[:, 0], most[:, 0])
        steepest = 1 + max(map(abs, model.slope_range))
    else:
        planes, steepest = _maximum_planes(bounds, link, least, most), 1.0
    arguments = _arguments(node, units)
    sizes = 4 * steepest * (np.abs(least) + np.abs(most) + bounds.magnitude(source)[arguments]).sum(axis=1)
    sizes += bounds.magnitude(node.id)[units] + twin.scale * bounds.magnitude(twin.node.id)[link.partners]
    return [
        plane._replace(offset=plane.offset + sign * (2 * bounds.graph.gamma * (sizes + np.abs(plane.offset)) + TINY))
        for plane, sign in zip(planes, (-1, 1), strict=True)
    ]


def _relations(link: _Link, plane: _TwinPlane, sign: int) -> Relations:
    """The plane below, with `sign` 1, or the one above, with -1, in the units and their arguments."""
    node, twin, ones = link.node, link.twin, np.ones((len(link.units), 1))
    own, theirs = _arguments(node, link.units), _arguments(twin.node, link.partners)
    terms = [  # each has a node, and positions and weights as [unit, term]
        (node.id, link.units[:, None], ones),
        (twin.node.id, link.partners[:, None], -twin.scale * ones),
        (node.sources[0], own, -plane.slopes),
        (twin.node.sources[0], theirs, twin.scale * plane.slopes),
        (node.sources[0], own[:, :1], -plane.tilt[:, None]),
    ]
    nodes = np.hstack([np.full(places.shape, owner) for owner, places, _ in terms])
    positions, weights = np.hstack([places for _, places, _ in terms]), np.hstack([each for _, _, each in terms])
    is_finite = np.isfinite(plane.offset) & np.isfinite(weights).all(axis=1)
    nodes, positions, weights = nodes[is_finite], positions[is_finite], weights[is_finite]
    rows, slots = np.nonzero(weights)
    elements = Elements(nodes[rows, slots], positions[rows, slots])
    return Relations(rows, elements, sign * weights[rows, slots], sign * plane.offset[is_finite])


def _step(bounds: Bounds, link: _Link, offered: list[_TwinPlane]) -> _InStep:
    """Each unit takes a plane in the differences only where that is tighter than the two ordinary relaxations."""
    node, twin, units, (source,) = link.node, link.twin, link.units, link.node.sources
    (least, most), planes, is_used = _differences(bounds, link), [], []
    own, theirs = _at_centre(bounds, node, units), _at_centre(bounds, twin.node, link.partners)
    apart = [own[side] - twin.scale * theirs[1 - side] for side in (0, 1)]
    middle = (bounds.low[source] / 2 + bounds.high[source] / 2)[_arguments(node, units)[:, 0]]
    for side, sign in enumerate((-1, 1)):
        slopes, offset, tilt = offered[side]
        value = (slopes * (least / 2 + most / 2)).sum(axis=1) + tilt * middle + offset
        is_used.append(np.isfinite(value) & (sign * (value - apart[side]) < _PREFERENCE * (apart[1] - apart[0])))
        planes.append(_TwinPlane(*(np.where(is_used[side], part.T, 0).T for part in (slopes, offset, tilt))))
    rows = np.arange(len(units))
    to_twin = Sparse(np.full(len(units), twin.scale), rows, link.partners, len(units), twin.node.size)
    return _InStep(link, bounds.steps[node.id], planes, is_used, to_twin)


def tighten_in_step(bounds: Bounds, second_from: int, margins: Indices, budget: Budget) -> tuple[Relations, ...]:
    """Tighten the bounds on some margins of a pair of networks, in place. Return the planes between twins."""
    graph, links, nodes, relations = bounds.graph, list[_Link](), list[Node](), list[Relations]()
    twins = node_twins(graph, (bounds.low[INPUT], bounds.high[INPUT]), second_from, budget)
    for node in graph.nodes:
        if node.id in twins and (link := _link(bounds, node, twins[node.id], graph.last + 1 + len(links))):
            links.append(link)
            nodes += [link.difference, replace(node, sources=(*node.sources, link.difference.id, link.twin.node.id))]
        else:
            nodes.append(node)
    in_step = bounds.continued_on(graph.with_nodes(nodes))  # it shares the margins' arrays
    for link in links:
        in_step.advance(link.difference, budget)
        in_step.tighten(link.difference.id, np.arange(link.difference.size), budget)
        below, above = planes = _planes(in_step, link)
        in_step.steps[link.node.id] = _step(in_step, link, planes)
        relations += _relations(link, below, 1), _relations(link, above, -1)
    if links:
        in_step.tighten(graph.last, margins, budget)
    return tuple(relations)
