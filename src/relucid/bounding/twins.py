"""Which unit of one network does the job of which unit of another.

Units are matched by what they compute on samples of the region, so it does not matter whether they were removed,
reordered or refitted. Bounds hold for any matching: a poor one costs only tightness.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from relucid.bounding.triangular_form import TriangularForm
from relucid.core.arrays import Floats, Indices
from relucid.core.budget import Budget
from relucid.core.rounding import TINY
from relucid.graph.graph import INPUT, Graph, Node
from relucid.ops import Operator

_SAMPLES, _LEAST_SAMPLES = 64, 8
_BATCH_CELLS = 2**22
_MOST_PAIRS = 2**30  # of units, for which a search is worth its time
_LAYERS_AHEAD = 2  # that are searched, where no layer agrees unit for unit
_ALIKE = 0.9  # the correlation at which two layers agree unit for unit
_SAME_SCALE = 0.25  # a ratio this close to 1 comes from noise, unless values are counted in a quantizer's steps
_NEAR = 0.7  # the distance between twins, relative to their size


class Twin(NamedTuple):
    """Unit k of some node is about `scale` times unit `units[k]` of `node`, and so is its argument."""

    node: Node
    units: Indices
    scale: float


def samples(low: Floats, high: Floats, column_cost: int) -> Floats:
    """[input, point], for an even number of points. Many lie on faces, as a large box's inner points all look alike."""
    count = int(np.clip(_BATCH_CELLS // column_cost, _LEAST_SAMPLES, _SAMPLES)) // 2 * 2
    places = np.clip(np.random.default_rng(0).normal(0.5, 0.6, (len(low), count)), 0, 1)
    return low[:, None] * (1 - places) + high[:, None] * places


def _nearest(own: Floats, others: Floats, budget: Budget) -> tuple[Indices, Floats]:
    """For each row of `own`, the nearest row of `others` and the distance to it."""
    lengths, found = (others**2).sum(axis=1) / 2, []
    for some in np.array_split(own, 1 + len(own) * len(others) // _BATCH_CELLS):
        budget.check()
        found.append((lengths - some @ others.T).argmin(axis=1))
    nearest = np.concatenate(found)
    return nearest, np.linalg.norm(own - others[nearest], axis=1)


def triangular_twins(form: TriangularForm, box: tuple[Floats, Floats], second_from: int) -> Indices:
    """For each ReLU of the second network, the one of the first that is like it. All others get -1."""
    inputs = samples(box[0][form.free_inputs], box[1][form.free_inputs], len(form.rows.matrix))
    values, arguments = np.vstack([inputs, np.ones(len(inputs.T))]), np.zeros((len(form.levels), len(inputs.T)))
    for level in np.unique(form.levels):
        rows = np.flatnonzero(form.levels == level)
        arguments[rows] = own = form.rows.matrix[rows, : len(values)] @ values
        curve = form.curves[rows[0]]
        values = np.vstack([values, curve.evaluate(own) if curve else np.maximum(own, 0)])
    twins, is_second = np.full(len(arguments), -1, np.intp), form.origins >= second_from
    for kind in set(form.curves):
        is_kind = np.array([curve == kind for curve in form.curves])
        firsts, seconds = np.flatnonzero(is_kind & ~is_second), np.flatnonzero(is_kind & is_second)
        if len(firsts) and len(seconds):
            nearest, distances = _nearest(arguments[seconds], arguments[firsts], Budget())
            is_near = distances < _NEAR * np.linalg.norm(arguments[seconds], axis=1)
            twins[seconds[is_near]] = firsts[nearest[is_near]]
    return twins


def _can_follow(op: Operator, other: Operator) -> bool:
    """Whether `bounding/difference.py` can bound a unit of `op` by way of a twin of `other`."""
    maximum, its_maximum = op.as_maximum, other.as_maximum
    if maximum and its_maximum:
        return maximum.groups.shape[1] == its_maximum.groups.shape[1]
    if op.as_activation and other.as_activation:
        return other.is_continuous and (other.as_pieces is not None or op == other)
    return False


def _behaviour(node: Node, values: dict[int, Floats]) -> Floats:
    """[unit, sample]. A dead unit's output says nothing, and an argument alone does not say what is done to it."""
    output = values[node.id]
    return output if node.op.as_maximum else np.hstack([values[node.sources[0]], output])


def _in_order(node: Node, others: list[Node], behaviours: dict[int, Floats], has_codes: bool) -> Twin | None:
    """The layer that agrees best unit for unit, in whatever units of measurement."""
    own, best, twin = behaviours[node.id].ravel(), _ALIKE, None
    for other in others:
        theirs = behaviours[other.id].ravel()
        if other.size != node.size:
            continue
        (own_variance, covariance), (_, their_variance) = np.cov(own, theirs)
        if covariance > 0 and (correlation := covariance / np.sqrt(own_variance * their_variance)) > best:
            scale = float(covariance / their_variance)
            is_curve = other.op.as_activation and not other.op.as_pieces  # which is no multiple of itself
            if is_curve or (abs(scale - 1) < _SAME_SCALE and not has_codes):
                scale = 1.0
            best, twin = correlation, Twin(other, np.arange(node.size), scale)
    return twin


def _searched(node: Node, others: list[Node], behaviours: dict[int, Floats], budget: Budget) -> Twin | None:
    """The layer with the nearest twin for each unit, in any order.

    In a small region a unit hardly varies, so its variation is weighed up to count as much as its mean.
    """
    best, twin = _NEAR, None
    for other in others:
        if node.size * other.size <= _MOST_PAIRS:
            both = np.vstack([behaviours[node.id], behaviours[other.id]])
            halves = both.reshape(len(both), 2, -1)
            means = halves.mean(axis=2, keepdims=True)
            parts = (part.reshape(len(both), -1) for part in (means, halves - means))
            own, theirs = np.split(np.hstack([part / (np.linalg.norm(part) + TINY) for part in parts]), [node.size])
            units, distances = _nearest(own, theirs, budget)
            if (misfit := float(np.linalg.norm(distances) / np.linalg.norm(own))) < best:
                best, twin = misfit, Twin(other, units, 1.0)
    return twin


def node_twins(graph: Graph, box: tuple[Floats, Floats], second_from: int, budget: Budget) -> dict[int, Twin]:
    """Twins for the nonlinear nodes of the second network that have one in the first."""
    values = graph.evaluate(samples(*box, graph.column_cost))
    behaviours = {node.id: _behaviour(node, values) for node, _ in graph.nonlinear()}
    twins = dict[int, Twin]()
    sources = (source for node in graph.nodes[:-1] if node.id >= second_from for source in node.sources)
    reached = max((source for source in sources if source < second_from), default=INPUT)  # the end of what both share
    for node, op in graph.nonlinear():
        budget.check()
        others = [each for each, its in graph.nonlinear() if each.id < second_from <= node.id and _can_follow(op, its)]
        ahead = [each for each in others if each.id > reached][:_LAYERS_AHEAD]
        if twin := _in_order(node, others, behaviours, graph.has_steps) or _searched(node, ahead, behaviours, budget):
            twins[node.id], reached = twin, twin.node.id
    return twins
