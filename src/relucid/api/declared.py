"""Answers to a VNN-LIB 2.0 query in its own terms: its names, and its element types."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from relucid.api.options import Runnable
from relucid.core.arrays import Array
from relucid.core.errors import InputError
from relucid.core.result import Assignment, Result, Witness
from relucid.spec.ends import Ends
from relucid.spec.formula import ONE, ZERO, InputLimits, Property, all_of
from relucid.spec.specification import Specification

_ONLY_REAL = (
    "It is not known: an input has the behaviour over the real numbers, but none was found that has it in {}, which"
    " the query declares."
)


@dataclass(frozen=True)
class InDeclaredTerms:
    job: Runnable[Result]
    specification: Specification
    refusal: InputError | None = None  # the job has only a part of the region, so this stands for all but `sat`
    names_witness: bool = True

    def run(self) -> Result:
        return self._restated(self.job.run())

    def stopped(self) -> Result:
        return self._restated(self.job.stopped())

    def _restated(self, result: Result) -> Result:
        specification, witness = self.specification, result.witness
        if witness and witness.exact_inputs and not specification.is_real and result.arithmetic != "real":
            result = replace(
                result, verdict="unknown", witness=None, reason=_ONLY_REAL.format(specification.input_type)
            )
        elif witness and self.names_witness:
            result = replace(result, witness=_named(witness, specification))
        if self.refusal and result.verdict != "sat":
            raise self.refusal
        return result


def _named(witness: Witness, specification: Specification) -> Witness:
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


def fenced(formula: Property, input_size: int) -> Property:
    """The formula on a part of its unbounded region that reaches well beyond all its constants."""
    constants = (abs(each.limit) / max(abs(weight) for _, weight in each.terms) for each in formula.comparisons())
    reach = min(max(2 * max(constants, default=ZERO), ONE), ONE * 2**100)
    return all_of([formula, InputLimits(Ends.full(input_size, -reach), Ends.full(input_size, reach))])
