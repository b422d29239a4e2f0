"""An `unsat` for a VNN-LIB 2.0 query about floats must cover the rounding within its assertions too."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from relucid.api.options import Runnable
from relucid.bounding.ladder import back_substitute
from relucid.core.budget import Budget
from relucid.core.errors import Unbounded
from relucid.core.result import Result
from relucid.graph.network import Network
from relucid.ops.operator import magnitude
from relucid.spec.assertion_rounding import outputs_in
from relucid.spec.formula import Property
from relucid.spec.regions import joined, regions, stated_limits
from relucid.spec.specification import Specification

_MOST_ROUNDS = 16  # each takes the inputs' sizes down by about the type's precision
_NOT_COVERED = (
    "It is not known whether the property holds: it does if the numbers in its assertions are exact, but"
    " their rounding in the declared type could not be covered. To leave rounding out, use --arithmetic real."
)


@np.errstate(all="ignore")
def with_room_for_rounding(network: Network, specification: Specification, budget: Budget) -> Property:
    """A formula that holds wherever the query's assertions do, whether they are rounded or not."""
    size, reach = network.graph.input_size, specification.largest_input
    output_sizes = np.full(len(network.variables["Y"]), np.inf)
    if not specification.operations:
        return specification.loose_formula(np.full(size, reach), output_sizes)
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
    return specification.loose_formula(magnitude(ends), output_sizes)


@dataclass(frozen=True)
class CoveringRounding:
    """The `exact` job decides the query. Its `unsat` stands only if the `loose` one, if there is any, agrees."""

    exact: Runnable[Result]
    loose: Runnable[Result] | None
    needs_exact: bool  # since it writes a certificate

    def run(self) -> Result:
        if self.loose is None or (proof := self.loose.run()).verdict != "unsat":
            return _without_proof(self.exact.run())
        return self.exact.run() if self.needs_exact else proof

    def stopped(self) -> Result:
        return _without_proof(self.exact.stopped())


def _without_proof(result: Result) -> Result:
    return replace(result, verdict="unknown", reason=_NOT_COVERED) if result.verdict == "unsat" else result
