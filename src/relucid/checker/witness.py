"""Replaying the witness of a certificate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from relucid.checker.arithmetic import Enclosure, gamma_of
from relucid.checker.claim import Claim
from relucid.checker.node_rule import Rejected
from relucid.checker.points import exactly_met, is_met
from relucid.checker.rules import whole_query
from relucid.core.arrays import Array
from relucid.core.rounding import round_down, round_up
from relucid.spec.formula import pins


def check_witness(claim: Claim, point: Sequence[Fraction], element_type: str) -> None:
    network = claim.network
    if len(point) != network.graph.input_size or any(abs(value) >= 2**1023 for value in point):
        raise Rejected("the witness is no input of this network")
    if network.whole_inputs and not network.whole_inputs.admit(point):
        raise Rejected("the witness gives an integer input a value that its type does not have")
    if not _is_in_region(claim, point):
        raise Rejected("the witness is outside the region")
    if element_type == "real" and not network.stands_for_reals:
        raise Rejected("the witness is over the real numbers, and the model is defined only in onnxruntime")
    if element_type == "real" and network.stops_at(np.array(point, float)):
        raise Rejected("the model has no outputs on the witness")
    if element_type != "real":
        inputs = _as_fed(claim, point, element_type)
        replays = filter(
            None, (network.replay, network.replay_as_written if network.arithmetic == "quantized" else None)
        )
        if not any(claim.goal.holds(_met_in_runtime(claim, point, inputs, replay)) for replay in replays):
            raise Rejected("onnxruntime does not show the behaviour on the witness")
    if "real" in (element_type, network.arithmetic) and not _holds_over_reals(claim, point):
        raise Rejected("the witness does not have the behaviour over the real numbers")


def _is_in_region(claim: Claim, point: Sequence[Fraction]) -> bool:
    if any(point[index].denominator != 1 for index in claim.declared_integers):
        return False
    if claim.box and not all(map(claim.box.contains, range(len(point)), point)):
        return False
    return claim.ball is None or claim.ball.contains(point)


def _as_fed(claim: Claim, point: Sequence[Fraction], element_type: str) -> Array:
    """The point in the runtime's type. Only a pinned input may be rounded on its way there."""
    network = claim.network
    if not network.replay or element_type != network.element_type:
        raise Rejected("the witness is not of the network's type")
    inputs = np.array(point, float).astype(element_type)
    moved = {(index, value) for index, value in enumerate(point) if value != float(inputs[index])}
    if claim.box:
        moved = {(index, value) for index, value in moved if claim.box.is_free[index]}
    if not np.isfinite(inputs).all() or (moved and not moved <= pins(claim.formula)):
        raise Rejected(f"the witness is not of type {element_type}")
    return inputs


def _met_in_runtime(claim: Claim, point: Sequence[Fraction], inputs: Array, replay: Callable[[Array], Array]) -> Array:
    """Which margins onnxruntime meets. Expressions around a network are run in float64, with a bound on their error."""
    outputs, error_of = replay(inputs).ravel(), claim.network.replay_error
    errors = error_of(inputs) if error_of else np.zeros(0)
    if not (np.isfinite(outputs).all() and np.isfinite(errors).all()):
        raise Rejected("the network overflows on the witness")
    given, shown, room = (list(map(Fraction, each.tolist())) for each in (inputs, outputs, errors))
    sides = ({"X": point if margin in claim.limits else given, "Y": shown} for margin in range(len(claim.comparisons)))
    return np.array([is_met(claim, margin, values, room) for margin, values in enumerate(sides)], bool)


def _holds_over_reals(claim: Claim, point: Sequence[Fraction]) -> bool:
    """Whether the goal holds at the point. Intervals are tried first, since rationals are slow."""
    case = whole_query(claim)
    case.low[:], case.high[:] = -np.inf, np.inf
    case.low[0, claim.inputs], case.high[0, claim.inputs] = list(map(round_down, point)), list(map(round_up, point))
    Enclosure.of_all_nodes(claim, case, gamma_of(claim))
    met = case.high[0, claim.margins] < 0
    for margin, comparison in enumerate(claim.comparisons):
        if comparison.on_inputs:
            met[margin] = is_met(claim, margin, {"X": point})
    if claim.goal.holds(met):
        return True
    return claim.goal.holds(exactly_met(claim, point))
