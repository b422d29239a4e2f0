"""Answers to a VNN-LIB 2.0 query in its own terms: its names, and its element types."""

from __future__ import annotations

from dataclasses import dataclass, replace

from relucid.api.options import Runnable
from relucid.core.result import Result
from relucid.spec.declared_witness import in_declared_names
from relucid.spec.specification import Specification

_ONLY_REAL = (
    "It is not known: an input has the behaviour over the real numbers, but none was found that has it in {}, which"
    " the query declares."
)


@dataclass(frozen=True)
class InDeclaredTerms:
    """A job whose results are restated for a specification."""

    job: Runnable[Result]
    specification: Specification
    names_witness: bool = True

    def run(self) -> Result:
        return self._restated(self.job.run())

    def stopped(self) -> Result:
        return self._restated(self.job.stopped())

    def _restated(self, result: Result) -> Result:
        specification, witness = self.specification, result.witness
        needs_a_typed_witness = not specification.is_real and result.arithmetic != "real"
        if witness and witness.exact_inputs and needs_a_typed_witness:
            result = replace(
                result, verdict="unknown", witness=None, reason=_ONLY_REAL.format(specification.input_type)
            )
        elif witness and self.names_witness:
            result = replace(result, witness=in_declared_names(witness, specification))
        return result
