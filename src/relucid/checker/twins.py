"""Back-substitution through two networks in step. The certificate says which unit is the *twin* of which.

Let y = f(z) and its twin y' = f(z'), and let the slopes of f lie between s and S. Then y - y' is d = z - z' times such
a slope, so it is at most s d + (S - s) max(d, 0). On an interval of d, a chord lies above that. The bound below is the
same with the two swapped. A pass then hands y's coefficient on to y', where it all but cancels that of the other
network. This holds for any two units of the same f, so a poor choice of twins costs only tightness.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from relucid.checker.activations import PiecesRule
from relucid.checker.arithmetic import Enclosure
from relucid.checker.claim import Claim
from relucid.checker.curves import CurveRule
from relucid.checker.formulas import ERROR
from relucid.checker.node_rule import Enclosed, Ends, NodeRule, Plane, added_up, of_rows, require, size_of
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.rounding import TINY, lower_or_unknown
from relucid.graph.graph import Node
from relucid.ops.equality import are_equal

_CHUNK_CELLS, _LEAST_CHUNK = 2**14, 64


class Pairing(NamedTuple):
    """Unit k of `node` has the twin `units[k]` in `leader`."""

    node: Node
    leader: Node
    units: Indices


def can_pair(rule: NodeRule, other: NodeRule) -> bool:
    """Whether both are the same continuous function, with an interval for its domain."""
    is_plain_curve = isinstance(rule, CurveRule) and not rule.curve.is_periodic and rule.curve.pole is None
    return (isinstance(rule, PiecesRule) or is_plain_curve) and are_equal(rule.node.op, other.node.op)


def pairings(claim: Claim, listed: Sequence[float]) -> Iterator[Pairing]:
    """`listed` has, for each node in turn, its number, that of its leader, and the twin of each of its units."""
    places, at, latest = {node: place for place, node in enumerate(claim.nodes)}, 0, 0
    while at < len(listed):
        require(at + 2 < len(listed), "its twins are cut short")
        own, leader = places.get(int(listed[at]), -1), places.get(int(listed[at + 1]), -1)
        require(own > max(leader, latest) and leader >= 0, "its twins are not in the order of the network")
        node, other = claim.graph.nodes[own], claim.graph.nodes[leader]
        units = np.array(listed[at + 2 : at + 2 + node.size])
        are_units = len(units) == node.size and ((units >= 0) & (units < other.size)).all()
        require(are_units and can_pair(claim.rules[node.id], claim.rules[other.id]), "a twin is not of its unit's kind")
        yield Pairing(node, other, units.astype(np.intp))
        at, latest = at + 2 + node.size, own


def follow_twins(enclosure: Enclosure, pairing: Pairing, budget: Budget) -> None:
    """Let the units of a node follow their twins, in each case in which both have a bend."""
    (node, leader, units), rules = pairing, enclosure.claim.rules
    own, theirs = (rules[each.id].worth_tightening(enclosure.known(each))[each.sources[0]] for each in (node, leader))
    cases, chosen = np.nonzero(own & theirs[:, units] & ~enclosure.cases.is_empty[:, None])
    if not len(cases):
        return
    twins, rule = units[chosen], rules[node.id]
    least, most = _differences(enclosure, pairing, cases, chosen, budget)
    z, z_of_twins, y, y_of_twins = (
        (enclosure.ends(owner)[0][cases, places], enclosure.ends(owner)[1][cases, places])
        for owner, places in (
            (node.sources[0], chosen),
            (leader.sources[0], twins),
            (node.id, chosen),
            (leader.id, twins),
        )
    )
    flattest, steepest = _slopes(rule, np.minimum(z[0], z_of_twins[0]), np.maximum(z[1], z_of_twins[1]))
    sizes = np.maximum(-flattest, steepest) * (size_of(z) + size_of(z_of_twins)) + size_of(y) + size_of(y_of_twins)
    intercepts = max(map(abs, rule.op.intercepts)) if isinstance(rule, PiecesRule) else 0.0
    noise = 4 * enclosure.gamma * (sizes + intercepts) + TINY
    planes, is_used = list[Plane](), np.zeros(own.shape, bool)
    is_used[cases, chosen] = np.isfinite(noise + least + most)
    for sign, left, right, argument in ((-1, -most, -least, z_of_twins), (1, least, most, z)):
        if _is_hinge(rule):  # no more of d counts than takes the larger argument from the kink to an end
            left, right = np.maximum(left, argument[0]), np.minimum(right, argument[1])
        left, right = np.minimum(left, 0), np.maximum(right, 0)
        share = np.clip(right / (right - left + TINY), 0, 1)
        gap = (steepest - flattest) * np.maximum(-share * left, (1 - share) * right) * (1 + enclosure.gamma)
        slopes, offsets = np.zeros((2, *own.shape))
        slopes[cases, chosen], offsets[cases, chosen] = flattest + (steepest - flattest) * share, sign * (gap + noise)
        planes.append(Plane(np.where(is_used, slopes, 0), np.where(is_used, offsets, 0)))
    enclosure.nodes[node.id] = _WithTwins(enclosure.nodes[node.id], pairing, is_used, *planes)
    enclosure.sources[node.id] = node.sources[0], leader.sources[0], leader.id


def _differences(enclosure: Enclosure, pairing: Pairing, cases: Indices, units: Indices, budget: Budget) -> Ends:
    """The ends of d, for each of these units in its case."""
    rows, signs, least = cases.repeat(2), np.tile([1.0, -1.0], len(cases)), np.empty(2 * len(cases))
    size = max(_CHUNK_CELLS // max(enclosure.claim.graph.sizes.values()), _LEAST_CHUNK)
    sides = (pairing.node, units.repeat(2), signs), (pairing.leader, pairing.units[units].repeat(2), -signs)
    for at in range(0, len(rows), size):
        budget.check()
        some = slice(at, at + size)
        pending = {node.sources[0]: np.zeros((len(rows[some]), node.size)) for node, _, _ in sides}
        for node, places, weights in sides:
            pending[node.sources[0]][np.arange(len(rows[some])), places[some]] += weights[some]
        least[some] = lower_or_unknown(enclosure.least(pending, rows[some]))
    return least[::2], -least[1::2]


def _is_hinge(rule: NodeRule) -> bool:
    return isinstance(rule, PiecesRule) and rule.op.breakpoints == (0.0,) and rule.op.slopes[0] < rule.op.slopes[1]


def _slopes(rule: NodeRule, low: Floats, high: Floats) -> Ends:
    """The least and the greatest slope on each interval. A curve's slope is monotone from one joint to the next."""
    if isinstance(rule, PiecesRule):
        return np.full(len(low), min(rule.op.slopes)), np.full(len(low), max(rule.op.slopes))
    assert isinstance(rule, CurveRule)
    joints = np.array(rule.curve.joints)[:, None]
    slopes = rule.curve.slope(
        np.clip(np.vstack([np.nextafter(joints, -np.inf), np.nextafter(joints, np.inf)]), low, high)
    )
    error = 2 * ERROR * (np.abs(slopes) + rule.curve.floor)
    return (slopes - error).min(axis=0), (slopes + error).max(axis=0)


class _WithTwins(Enclosed):
    """Its sources are the node's own, the twins' arguments, and the twins. The planes bound y - y' in d."""

    def __init__(self, apart: Enclosed, pairing: Pairing, is_used: Mask, lower: Plane, upper: Plane) -> None:
        self._apart, self._pairing, self._is_used, self._lower, self._upper = apart, pairing, is_used, lower, upper
        self.ends = apart.ends

    def pull(self, a: Floats, rows: Indices, stated: Floats | None) -> tuple[list[Floats], Floats]:
        shared = np.where(of_rows(self._is_used, rows), a, 0)
        (own,), constant = self._apart.pull(a - shared, rows, None)
        positive, cases = np.maximum(shared, 0), rows % len(self._is_used)
        (p, below), (others, above) = self._lower.times(positive, cases), self._upper.times(shared - positive, cases)
        p += others
        on_twins = (added_up(each, self._pairing.units, self._pairing.leader.size) for each in (-p, shared))
        return [own + p, *on_twins], constant + below + above
