"""What relucid supports, in the terms of the VNN-LIB standard."""

from collections.abc import Callable

from relucid.core.arrays import FLOAT_TYPES, WHOLE_TYPES
from relucid.core.errors import InputError, quoted


def _operators() -> list[str]:
    from relucid.formats.onnx.translation import OPERATORS

    return sorted(OPERATORS)


def _opsets() -> list[str]:
    from relucid.formats.onnx.runtime import opset_range

    return list(map(str, opset_range()))


CAPABILITIES: dict[str, Callable[[], list[str]]] = {
    "onnx-opset-versions": _opsets,
    "onnx-element-types": lambda: ["real", *FLOAT_TYPES, *WHOLE_TYPES],
    "onnx-operators": _operators,
    "vnnlib-versions": lambda: ["1.0", "2.0"],
    "hidden-node-theories": lambda: ["NH", "H"],
    "multiple-input-output-theories": lambda: ["SIO", "MIO"],
    "multiple-network-theories": lambda: ["SNET", "MENET", "MINET", "MNET"],
    "multiple-node-comparison-theories": lambda: ["SNC", "MNC"],
    "arithmetic-complexity-theories": lambda: ["BND", "OUTC", "LIN", "POLY"],
    "optimised-disjunctive-reasoning": lambda: ["true"],
    "serialise-assignments": lambda: ["true"],
}


def supports(capability: str) -> list[str]:
    """The lines that `relucid supports` prints for a capability of the standard, such as "onnx-operators"."""
    if (name := capability.removeprefix("--")) not in CAPABILITIES:
        raise InputError(f"a capability is one of {', '.join(CAPABILITIES)}, not {quoted(capability)}")
    return CAPABILITIES[name]()
