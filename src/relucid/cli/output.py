"""Results as the VNN-LIB standard's text, and as JSON."""

from __future__ import annotations

import decimal
import math
from fractions import Fraction
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relucid import BatchRow, Result, Witness

JSON_VERSION = 1
_REPEATING_DIGITS = 40


def _decimal(number: Fraction) -> str:
    """Exact if the decimal ends."""
    places = number.denominator.bit_length()
    ends = pow(10, places, number.denominator) == 0
    context = decimal.Context(prec=number.numerator.bit_length() + places if ends else _REPEATING_DIGITS)
    text = f"{context.divide(number.numerator, number.denominator):f}"
    return text if "." in text else text + ".0"


def _assignment(witness: Witness) -> list[str]:
    lines = []
    for name, tensor in (("X", witness.inputs), ("Y", witness.outputs)):
        lines.append(f"{name} {witness.element_type} [{','.join(map(str, tensor.shape))}]")
        exact = witness.exact_inputs if name == "X" else None
        lines += map(_decimal, exact) if exact else map(repr, tensor.ravel().tolist())
    return lines


def as_text(result: Result) -> str:
    return "\n".join([result.verdict, *(_assignment(result.witness) if result.witness else [])])


def _witness_as_json(witness: Witness) -> dict[str, Any]:
    fields = {
        "type": witness.element_type,
        "X": witness.inputs.ravel().tolist(),
        "Y": [value if math.isfinite(value) else None for value in witness.outputs.ravel().tolist()],
        "X_shape": witness.inputs.shape,
        "Y_shape": witness.outputs.shape,
    }
    return fields | ({"X_exact": list(map(str, witness.exact_inputs))} if witness.exact_inputs else {})


def as_json(result: Result) -> dict[str, Any]:
    return {
        "format_version": JSON_VERSION,
        "verdict": result.verdict,
        "seconds": result.seconds,
        "witness": result.witness and _witness_as_json(result.witness),
        "reason": result.reason,
        "arithmetic": result.arithmetic,
        "statistics": result.statistics,
    }


def row_as_json(row: BatchRow) -> dict[str, Any]:
    fields = as_json(row.result) if row.result else {"verdict": row.verdict, "reason": row.reason}
    return {"network": row.network, "property": row.property} | fields
