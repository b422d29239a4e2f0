"""What relucid supports, in the terms of the VNN-LIB standard."""

from relucid.basics.errors import InputError, quoted


def _operators() -> list[str]:
    from relucid.formats.onnx.importer import OPERATORS

    return sorted(OPERATORS)


def _opsets() -> list[str]:
    from relucid.formats.onnx.runtime import opset_range

    return list(map(str, opset_range()))


CAPABILITIES = {
    "onnx-opset-versions": _opsets,
    "onnx-element-types": "real float16 float32 float64".split,
    "onnx-operators": _operators,
    "vnnlib-versions": "1.0 2.0".split,
    "hidden-node-theories": "NH H".split,
    "multiple-input-output-theories": "SIO MIO".split,
    "multiple-network-theories": "SNET MENET MINET MNET".split,
    "multiple-node-comparison-theories": "SNC MNC".split,
    "arithmetic-complexity-theories": "BND OUTC LIN POLY".split,
    "optimised-disjunctive-reasoning": "true".split,
    "serialise-assignments": "true".split,
}


def supports(capability: str) -> list[str]:
    """The lines that `relucid supports` prints for a capability of the standard, such as "onnx-operators"."""
    if (name := capability.removeprefix("--")) not in CAPABILITIES:
        raise InputError(f"a capability is one of {', '.join(CAPABILITIES)}, not {quoted(capability)}")
    return CAPABILITIES[name]()
