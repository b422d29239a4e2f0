"""A witness in the terms of a VNN-LIB 2.0 query: its tensors' names, shapes and element types."""

from dataclasses import replace
from fractions import Fraction

import numpy as np

from relucid.core.arrays import Array
from relucid.core.result import Assignment, Witness
from relucid.spec.specification import Specification


def in_declared_names(witness: Witness, specification: Specification) -> Witness:
    outputs, exact = witness.outputs.ravel()[: specification.count("Y")], witness.exact_inputs
    sources = np.concatenate([witness.inputs.ravel(), outputs]) if specification.wires else witness.inputs.ravel()
    flat = {"X": sources[specification.feeds], "Y": outputs}
    if exact:  # an input that an output feeds is shown as that is
        shown = zip(specification.feeds.tolist(), flat["X"].tolist(), strict=True)
        exact = tuple(exact[place] if place < len(exact) else Fraction(repr(value)) for place, value in shown)
    declared = {}
    for tensor in specification.tensors:
        element_type = "real" if exact else tensor.element_type
        values = flat[tensor.side][tensor.span].reshape(tensor.shape)
        values = values if element_type == "real" else values.astype(element_type)
        declared[tensor.name] = Assignment(
            element_type, values, exact[tensor.span] if exact and tensor.side == "X" else None
        )

    def shaped(side: str) -> Array:
        shapes = [tensor.shape for tensor in specification.tensors if tensor.side == side]
        return np.reshape(flat[side], shapes[0] if len(shapes) == 1 else -1)

    return replace(witness, inputs=shaped("X"), outputs=shaped("Y"), exact_inputs=exact, declared=declared)
