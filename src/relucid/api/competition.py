"""Which witnesses count in VNN-COMP.

Its validator feeds a witness's inputs to onnxruntime with the default options, and evaluates the query on the outputs
in floating point. A `sat` that fails there is penalised, however true it is.
"""

from __future__ import annotations

from dataclasses import replace

from relucid.api.loading import NetworksLike, is_text_network
from relucid.core.arrays import Array
from relucid.core.budget import Budget
from relucid.core.errors import OutOfTime
from relucid.core.result import Result, Witness
from relucid.formats.files import PathLike
from relucid.formats.rounded_assertions import evaluate_assertions

_INPUT_TOLERANCE = 1e-4  # the validator's, for assertions on inputs alone


def as_submitted(result: Result, networks: NetworksLike | None, query: PathLike, timeout: float | None) -> Result:
    """The result of `verify(networks, query)`, with `unknown` in place of a `sat` that the validator would reject."""
    # A .rlv or .nnet network has no runtime, so the validator cannot judge it.
    if result.witness is None or networks is None or is_text_network(networks):
        return result
    try:
        objection = _objection(result.witness, query, Budget(timeout))
    except OutOfTime:
        reason = f"{result.reason} Time ran out before that was checked by VNN-COMP's rules."
        return replace(result, verdict="timed-out", witness=None, reason=reason)
    if objection is None:
        return result
    reason = f"{result.reason} VNN-COMP would reject this witness, since {objection}, so the result is unknown."
    return replace(result, verdict="unknown", witness=None, reason=reason)


def _objection(witness: Witness, query: PathLike, budget: Budget) -> str | None:
    if witness.element_type == "real":
        return "it holds over the real numbers alone"
    if witness.replays and "fused" not in witness.replays:
        return "onnxruntime does not show it with its default options"
    # The validator takes no sums in VNN-LIB 1.0, and rounding a constant cannot undo a comparison that is not strict.
    if witness.declared and not _survives_rounding(witness, query, budget):
        return "an assertion fails once its constants, sums and products are rounded"
    return None


def _survives_rounding(witness: Witness, query: PathLike, budget: Budget) -> bool:
    values = {name: _as_executed(each.values, each.element_type, witness) for name, each in witness.declared.items()}
    strict = evaluate_assertions(query, values, 0.0, budget)
    if all(each.holds for each in strict):
        return True
    if not all(each.holds or each.is_on_inputs for each in strict):
        return False
    return all(each.holds for each in evaluate_assertions(query, values, _INPUT_TOLERANCE, budget) if each.is_on_inputs)


def _as_executed(values: Array, declared_type: str, witness: Witness) -> Array:
    """A tensor that is declared `real` has the model's type in the validator. Truth values count as 0 and 1."""
    return values.astype({"real": witness.element_type, "bool": "int64"}.get(declared_type, declared_type))
