"""Replaying the witness of a `sat` certificate."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from relucid.checker.arithmetic import Enclosure, gamma_of
from relucid.checker.claim import Claim
from relucid.checker.node_rule import Rejected
from relucid.checker.rules import whole_query
from relucid.core.arrays import Array
from relucid.core.rounding import round_down, round_up
from relucid.graph.graph import INPUT
from relucid.spec.formula import Property


def pins(formula: Property) -> set[tuple[int, Fraction]]:
    """Each input and value at which the formula bounds it both from above and from below."""
    bounds = (each for each in formula.comparisons() if len(each.terms) == 1 and each.on_inputs)
    ends = {(index, each.limit / weight, weight > 0) for each in bounds for (_, index), weight in each.terms}
    return {(index, value) for index, value, is_upper in ends if is_upper and (index, value, False) in ends}


def check_witness(claim: Claim, point: Sequence[Fraction], element_type: str) -> None:
    network = claim.network
    if len(point) != network.graph.input_size or any(abs(value) >= 2**1023 for value in point):
        raise Rejected("the witness is no input of this network")
    if network.whole_inputs and not network.whole_inputs.admit(point):
        raise Rejected("the witness gives an integer input a value that its type does not have")
    if element_type != "real" and not claim.goal.holds(_met_in_runtime(claim, point, element_type)):
        raise Rejected("onnxruntime does not show the behaviour on the witness")
    if "real" in (element_type, network.arithmetic) and not _holds_over_reals(claim, point):
        raise Rejected("the witness does not have the behaviour over the real numbers")


def _met(claim: Claim, margin: int, values: dict[str, Sequence[Fraction]]) -> bool:
    comparison = claim.comparisons[margin]
    return comparison.accepts(sum((weight * values[name][i] for (name, i), weight in comparison.terms), Fraction(0)))


def _met_in_runtime(claim: Claim, point: Sequence[Fraction], element_type: str) -> Array:
    """Which margins onnxruntime meets at the point. Only a pinned input may be rounded on its way there."""
    network = claim.network
    if not network.replay or element_type != network.element_type:
        raise Rejected("the witness is not of the network's type")
    inputs = np.array(point, float).astype(element_type)
    outputs = network.replay(inputs).ravel()
    if not (np.isfinite(inputs).all() and np.isfinite(outputs).all()):
        raise Rejected("the network overflows on the witness")
    given, shown = (list(map(Fraction, each.tolist())) for each in (inputs, outputs))
    moved = {(index, value) for index, value in enumerate(point) if value != given[index]}
    if moved and not moved <= pins(claim.formula):
        raise Rejected(f"the witness is not of type {element_type}")
    margins = range(len(claim.comparisons))
    return np.array([_met(claim, m, {"X": point if m in claim.limits else given, "Y": shown}) for m in margins], bool)


def _holds_over_reals(claim: Claim, point: Sequence[Fraction]) -> bool:
    """Whether the goal holds at the point. Intervals are tried first, since rationals are slow."""
    case = whole_query(claim)
    case.low[:], case.high[:] = -np.inf, np.inf
    case.low[0, claim.inputs], case.high[0, claim.inputs] = list(map(round_down, point)), list(map(round_up, point))
    Enclosure.of_all_nodes(claim, case, gamma_of(claim))
    met = case.high[0, claim.margins] < 0
    for margin, comparison in enumerate(claim.comparisons):
        if comparison.on_inputs:
            met[margin] = _met(claim, margin, {"X": point})
    if claim.goal.holds(met):
        return True
    is_strict, margins = np.array([each.strict for each in claim.comparisons], bool), _exact_margins(claim, point)
    return claim.goal.holds(np.where(is_strict, margins < 0, margins <= 0))


def _exact_margins(claim: Claim, point: Sequence[Fraction]) -> Array:
    values = {INPUT: np.array(point, object)}
    for node in claim.graph.nodes:
        values[node.id] = claim.rules[node.id].exactly([values[source] for source in node.sources])
    return values[claim.graph.last]
