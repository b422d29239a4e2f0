"""Which witnesses count in VNN-COMP.

Its validator feeds a witness's inputs to onnxruntime with the default options, and evaluates the query on the outputs
in floating point. A `sat` that fails there is penalised, however true it is.
"""

from __future__ import annotations

from dataclasses import replace

from relucid.api.loading import NetworksLike, is_text_network
from relucid.core.budget import Budget
from relucid.core.errors import OutOfTime
from relucid.core.result import Result, Witness
from relucid.formats.files import PathLike, read_text, reading
from relucid.formats.rounded_assertions import survives_rounding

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
    with reading(query):
        if witness.declared and not survives_rounding(witness, read_text(query), budget, _INPUT_TOLERANCE):
            return "an assertion fails once its constants, sums and products are rounded"
    return None
