"""The steps that only a quantized network has. Each takes a single case.

`CODES` and `TIES` need inputs that go only into one quantizer, each through scalings of its own. In every arithmetic, a
code is then a monotone function of its input, and the outputs depend on nothing but the codes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from relucid.checker.arithmetic import Cases, Enclosure
from relucid.checker.claim import Claim, Clause
from relucid.checker.node_rule import Ends, NodeRule, Rejected, require
from relucid.checker.points import exactly_met, is_met
from relucid.checker.quantizers import codes_of
from relucid.checker.sums import AffineRule, EnclosedAffine
from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.rounding import TINY
from relucid.graph.graph import INPUT, Node

MOST_CODES = 2**16  # points in the box of one CODES step
_BATCH_CELLS = 2**16
_NUDGE = Fraction(1, 4)  # of a step, from a tie into the step beside it


def is_unsaturated(claim: Claim, case: Cases, gamma: float) -> bool:
    """Whether no kernel saturates in the case. The optimised graph is then the file's own, which has its own proof."""
    if (excess := claim.network.variables.get("excess")) is None or not claim.network.is_one_of_two:
        raise Rejected("a step relies on a proof about another graph, which does not cover this one")
    nodes, enclosure = set(excess.nodes.tolist()) & claim.nodes.keys(), Enclosure(claim, case, gamma)
    for node in claim.graph.part_for(nodes).nodes:
        enclosure.add(node)
    return all((enclosure.ends(node)[1] <= 0).all() for node in nodes)


def _path(claim: Claim, case: Cases) -> list[Node]:
    if not (claim.path_to_codes and np.isfinite(case.high[0, claim.inputs] - case.low[0, claim.inputs]).all()):
        raise Rejected("a step needs a box of inputs that go straight into a quantizer")
    return claim.path_to_codes


def _in_type(points: Floats, low: Floats, high: Floats, element_type: str) -> Array:
    """The nearest numbers of the type between the ends, or the nearest of all for an input that has none there."""
    nearest = points.astype(element_type)
    inwards = np.where(nearest < low, np.inf, np.where(nearest > high, -np.inf, nearest)).astype(element_type)
    inside = np.nextafter(nearest, inwards)
    return np.where((low <= inside) & (inside <= high), inside, nearest)


def _open_ends(claim: Claim, clause: Clause, case: Cases) -> Mask:
    """[lower or upper, input]: whether a strict bound leaves out that end of the case's interval."""
    ends = np.array([case.low[0, claim.inputs], case.high[0, claim.inputs]])
    is_open = np.zeros(ends.shape, bool)
    strict = [claim.limits[m] for m in clause.margins.tolist() if m in claim.limits and claim.comparisons[m].strict]
    if box := claim.box:
        strict += [(index, False, box.outer[0][index]) for index in box.open_lower]
        strict += [(index, True, box.outer[1][index]) for index in box.open_upper]
    for index, is_upper, limit in strict:
        is_open[int(is_upper), index] |= ends[int(is_upper), index] == limit
    return is_open & ~claim.is_whole[claim.inputs]  # an integer's limit has been rounded inwards


def settle_ties(claim: Claim, clause: Clause, case: Cases, inputs: Indices) -> None:
    """Narrow the codes of some inputs to those of their intervals' ends, which an error term leaves in doubt at a tie.

    A runtime divides by the scale in float32, or multiplies by its reciprocal.
    """
    if not claim.divides_inputs or (inputs >= claim.inputs.stop).any():
        raise Rejected("a step settles a tie of something other than an input's own quantizer")
    division, quantizer = _path(claim, case)
    op = quantizer.op.as_quantizer
    assert op and division.op.as_affine
    term = division.op.as_affine.terms[0]
    reciprocals = term.map.with_weights(term.weights.exact).entries()[2][inputs]
    scales, codes = (1 / reciprocals).astype(np.float32), list[Array]()
    stated, is_open = np.concatenate(case.ends(claim, INPUT)), _open_ends(claim, clause, case)
    inner = np.where(is_open, np.nextafter(stated, stated[::-1]), stated)
    least, most = (end[inputs] for end in claim.ends_as_fed(*inner))
    stated, is_open, inner = stated[:, inputs], is_open[:, inputs], inner[:, inputs]
    for side, inwards in enumerate((_NUDGE, -_NUDGE)):
        fed = _in_type(inner[side], least, most, "float32")
        exact = map(Fraction.__mul__, map(Fraction, stated[side]), reciprocals)
        # Just inside an open end, only a tie has another code than the end itself.
        nudged = (
            x + inwards if is_left_out and x.denominator == 2 else x
            for x, is_left_out in zip(exact, is_open[side], strict=True)
        )
        over_reals = [min(max(round(each), op.least), op.greatest) for each in nudged]
        codes += np.array(over_reals, float), np.rint(fed / scales), np.rint(fed * (1 / scales))
    ends = np.clip([np.min(codes, axis=0), np.max(codes, axis=0)], op.least, op.greatest)
    case.narrow((0, claim.spans[quantizer.id].start + inputs), *ends)


def has_no_code(claim: Claim, clause: Clause, case: Cases, gamma: float, budget: Budget) -> bool:
    """Whether the clause fails at every point of the case's box of codes. What intervals leave in doubt is run."""
    quantizer, enclosure = _path(claim, case)[-1], Enclosure.of_all_nodes(claim, case, gamma)
    if case.is_empty[0]:
        return True
    first, last = (end[0] for end in enclosure.ends(quantizer.id))
    first, last = np.ceil(first), np.floor(last)
    if not (np.isfinite([case.low, case.high]).all() and np.prod(last - first + 1) <= MOST_CODES):
        return False
    for codes in batches_of_codes(claim, first, last, budget):
        ends = ends_at_codes(enclosure, {INPUT: enclosure.ends(INPUT), quantizer.id: (codes, codes)})
        left = codes[clause.holds_at(~(ends[claim.graph.last][0] > 0).T)]
        if len(left) and _may_be_shown(claim, clause, case, _inputs_for(claim, case, left, gamma), gamma, budget):
            return False
    return True


def batches_of_codes(claim: Claim, first: Floats, last: Floats, budget: Budget) -> Iterator[Floats]:
    """All the integer points of a box, as [point, code]."""
    free = np.flatnonzero(first != last)
    counts = (last - first + 1)[free].astype(int).tolist()
    total, batch = math.prod(counts), max(_BATCH_CELLS // max(claim.graph.sizes.values()), 1)
    for start in range(0, total, batch):
        budget.check()
        numbers = np.arange(start, min(start + batch, total))
        codes = np.tile(first, (len(numbers), 1))
        codes[:, free] += np.transpose(np.unravel_index(numbers, [*counts, 1]))[:, :-1]
        yield codes


def _ends_of(rule: NodeRule, sources: list[Ends], gamma: float) -> Ends:
    """A quantizer's planes take far longer than its codes."""
    quantizer = rule.node.op.as_quantizer
    return codes_of(quantizer, sources[0]) if quantizer else rule.ends_for(sources, gamma)


def ends_at_codes(enclosure: Enclosure, given: dict[int, Ends]) -> dict[int, Ends]:
    """The `given` ends, [point, element], and those of the later nodes that depend on nothing else.

    Each but a margin is kept within the case's own interval, so that the case's error terms hold for it.
    """
    claim, ends = enclosure.claim, given.copy()
    for node in claim.graph.nodes:
        if node.id <= max(given) or not ends.keys() >= set(node.sources):
            continue
        rule, enclosed, sources = claim.rules[node.id], enclosure.nodes[node.id], [ends[each] for each in node.sources]
        if isinstance(rule, AffineRule) and type(enclosed) is EnclosedAffine:
            centre, radius = rule.op.bias.value, enclosed.noise
            for block, (low, high) in zip(rule.blocks, sources, strict=True):
                centre = centre + (low / 2 + high / 2) @ block.weights.T
                radius = radius + (high / 2 - low / 2) @ block.sizes.T
            own = centre - radius, centre + radius
        else:
            own = _ends_of(rule, sources, enclosure.gamma)
        least, most = enclosure.ends(node.id)
        within = np.minimum(np.fmax(own[0], least), most), np.maximum(np.fmin(own[1], most), least)
        ends[node.id] = own if node.id == claim.graph.last else within
    return ends


def _inputs_for(claim: Claim, case: Cases, codes: Floats, gamma: float) -> Floats:
    """[point, input]. In each arithmetic, a point has its codes if any point of the case's box has them.

    The middles of the steps are shown to have those codes. By monotony, so have the nearest points of the box.
    """
    middles = codes
    for node in reversed(claim.path_to_codes[:-1]):
        op = node.op.as_affine
        assert op
        rows, columns, weights = op.terms[0].map.entries()
        before = np.zeros((len(codes), claim.graph.sizes[node.sources[0]]))
        before[:, columns] = (middles - op.bias.value)[:, rows] / weights
        middles = before
    middles = middles.astype(claim.network.element_type).astype(float)
    ends = middles, middles
    for node in claim.path_to_codes:
        ends = _ends_of(claim.rules[node.id], [ends], gamma)
    require(np.array_equal(ends, (codes, codes)), "rounding blurs the steps of the input's quantizer")
    return middles.clip(case.low[:, claim.inputs], case.high[:, claim.inputs])


def _may_be_shown(claim: Claim, clause: Clause, case: Cases, points: Floats, gamma: float, budget: Budget) -> bool:
    """Whether the clause may hold at one of these points, in onnxruntime or over the reals. Limits count as met."""
    network = claim.network
    require(network.replay, "a step needs a runtime")
    box = claim.ends_as_fed(case.low[0, claim.inputs], case.high[0, claim.inputs])
    inputs = _in_type(points, *box, network.element_type)
    errors = np.array([network.replay_error(each) for each in inputs]) if network.replay_error else np.zeros(1)
    for replay in filter(None, (network.replay, network.replay_as_written)):
        outputs = []
        for each in inputs:
            budget.check()
            outputs.append(replay(each).ravel())
        if _may_hold_of(claim, clause, np.array(outputs, float), np.broadcast_to(errors, np.shape(outputs)), gamma):
            return True
    return network.stands_for_reals and _may_hold_over_reals(claim.over_the_reals, clause, points, gamma, budget)


def _may_hold_of(claim: Claim, clause: Clause, outputs: Floats, errors: Floats, gamma: float) -> bool:
    """Of some outputs, [point, output], that are within their errors. Rationals decide what floats do not."""
    if not np.isfinite([outputs, errors]).all():
        return True
    margins = clause.mentioned[~claim.is_limit[clause.mentioned]]
    met = np.ones((len(claim.comparisons), len(outputs)), bool)
    for margin, comparison in ((margin, claim.comparisons[margin]) for margin in margins):
        columns = [index for (_, index), _ in comparison.terms]
        weights, limit = np.array([weight for _, weight in comparison.terms], float), float(comparison.limit)
        sizes = (np.abs(outputs[:, columns]) + errors[:, columns]) @ np.abs(weights) + abs(limit)
        doubt = errors[:, columns] @ np.abs(weights) + gamma * sizes + TINY * (1 + np.abs(outputs).sum(axis=1))
        met[margin] = ~(outputs[:, columns] @ weights - limit > doubt)
    for point in np.flatnonzero(clause.holds_at(met)):
        shown, leeway = (list(map(Fraction, each[point].tolist())) for each in (outputs, -errors))
        met[margins, point] = [is_met(claim, margin, {"Y": shown}, leeway) for margin in margins]
    return bool(clause.holds_at(met).any())


def _may_hold_over_reals(claim: Claim, clause: Clause, points: Floats, gamma: float, budget: Budget) -> bool:
    ends = {INPUT: (points, points)}
    for node in claim.graph.nodes:
        ends[node.id] = _ends_of(claim.rules[node.id], [ends[source] for source in node.sources], gamma)
    may_be_met: Mask = ~(ends[claim.graph.last][0] > 0) | claim.is_limit
    for point in points[clause.holds_at(may_be_met.T)].tolist():
        budget.check()
        if clause.holds(exactly_met(claim, list(map(Fraction, point))) | claim.is_limit):
            return True
    return False
