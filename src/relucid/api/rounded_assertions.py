"""A verdict on a VNN-LIB 2.0 query about floats must cover the rounding within its assertions too."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from relucid.api.options import Runnable
from relucid.bounding.ladder import back_substitute
from relucid.core.arrays import Floats
from relucid.core.budget import Budget
from relucid.core.errors import OutOfTime, Unbounded
from relucid.core.result import Result
from relucid.formats.rounded_assertions import survives_rounding
from relucid.graph.network import Network
from relucid.ops.operator import magnitude
from relucid.search.solve import Wording
from relucid.spec.assertion_rounding import outputs_in
from relucid.spec.regions import joined, regions, stated_limits
from relucid.spec.specification import Specification

_MOST_ROUNDS = 16  # each takes the inputs' sizes down by about the type's precision
_LAST_CHECK_SECONDS = 0.2  # for a witness that was held in reserve until the deadline
_ONLY_EXACT = (
    "It is not known whether the property holds: an input violates it if the numbers in its assertions are exact, but"
    " not once they are rounded to the declared type. To leave rounding out, use --arithmetic real."
)
_NOT_COVERED = (
    "It is not known whether the property holds: it does if the numbers in its assertions are exact, but"
    " their rounding in the declared type could not be covered. To leave rounding out, use --arithmetic real."
)


@np.errstate(all="ignore")
def greatest_sizes(network: Network, specification: Specification, budget: Budget) -> tuple[Floats, Floats]:
    """Of each element of X and of Y, wherever the query's assertions hold, whether they are rounded or not."""
    size, reach = network.graph.input_size, specification.largest_input
    output_sizes = np.full(len(network.variables["Y"]), np.inf)
    if not specification.operations:
        return np.full(size, reach), output_sizes
    low, high = stated_limits(specification.loose_formula(np.full(size, reach), output_sizes), size)
    ends = np.maximum(low, -reach), np.minimum(high, reach)

    # An input may be bounded only by a sum with another, whose error depends on how large both are.
    with suppress(Unbounded):
        for _ in range(_MOST_ROUNDS):
            found = regions(specification.loose_formula(magnitude(ends), output_sizes), size, budget)
            before, ends = magnitude(ends), joined(found, size).box.outer
            if not found or (2 * magnitude(ends) >= before).all():
                break
    if read := outputs_in(specification.operations):
        graphs = (each.reading(each.variables["Y"].take(np.array(read))) for each in network.executions)
        sizes = [magnitude(back_substitute(graph, ends, None, budget).of(graph.last)) for graph in graphs]
        output_sizes[read] = np.max(sizes, axis=0)
    return magnitude(ends), output_sizes


@dataclass(frozen=True)
class CoveringRounding:
    """The `exact` job decides the query. Its `unsat` stands only if the `loose` one, if there is any, agrees.

    Its witness must meet the rounded assertions too. If it does not, a `tight` job looks for one with room to spare.
    """

    exact: Runnable[Result]
    specification: Specification
    budget: Budget
    loose: Runnable[Result] | None = None
    tight: Callable[[], Runnable[Result]] | None = None
    needs_exact: bool = False  # since it writes a certificate

    def run(self) -> Result:
        if self.loose and (proof := self.loose.run()).verdict == "unsat":
            return self.exact.run() if self.needs_exact else proof
        result = self.exact.run()
        if self._stands(result, self.budget):
            return _without_proof(result)
        if self.tight and not self.needs_exact:
            other = self.tight().run()
            if other.witness and self._stands(other, self.budget):
                return other
        return replace(result, verdict="unknown", witness=None, reason=_ONLY_EXACT)

    def stopped(self) -> Result:
        result = self.exact.stopped()
        with suppress(OutOfTime):
            if self._stands(result, Budget(_LAST_CHECK_SECONDS)):
                return _without_proof(result)
        return replace(result, verdict="timed-out", witness=None, reason=f"{Wording().unknown}: time ran out.")

    def _stands(self, result: Result, budget: Budget) -> bool:
        text = self.specification.text
        return not (text and result.witness) or survives_rounding(result.witness, text, budget)


def _without_proof(result: Result) -> Result:
    return replace(result, verdict="unknown", reason=_NOT_COVERED) if result.verdict == "unsat" else result
