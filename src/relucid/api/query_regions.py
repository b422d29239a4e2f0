"""The regions of a query that is to be decided."""

from __future__ import annotations

from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING

from relucid.api.loading import regions_of, with_whole_inputs
from relucid.core.budget import Budget
from relucid.core.errors import Unbounded
from relucid.graph.network import Network
from relucid.spec.formula import TRUE, Junction, Property, X, all_of, without_integers
from relucid.spec.regions import Region, UnboundedCase, cases, fenced, joined, on_integers, reach_of_constants
from relucid.spec.specification import specification_of

if TYPE_CHECKING:
    from relucid.spec.offsets import Offsets


def regions_to_decide(network: Network, formula: Property, source: object, budget: Budget) -> list[Region]:
    """Unlike other questions, a decision may have integer inputs and unbounded ones."""
    size = network.graph.input_size
    declared = formula.declared_inputs if isinstance(formula, Junction) else None
    formula, integers = without_integers(formula)
    integers = with_whole_inputs([index for index in integers if index < size], network)

    def bounded(case: Property) -> list[Region]:
        return on_integers(regions_of(network, case, source, budget), integers)

    def within(case: Property, reach: Fraction) -> list[Region]:
        return bounded(fenced(case, size, reach))

    try:
        return bounded(formula)
    except Unbounded:
        if declared is not None and declared < size:  # the file is for another network
            raise
    if whole := network.whole_inputs:  # their types bound them
        limits = zip(whole.positions.tolist(), whole.least.tolist(), whole.greatest.tolist(), strict=True)
        formula = all_of([formula, *((X[i] >= least) & (X[i] <= greatest) for i, least, greatest in limits)])
    found = []
    for case in cases(formula):
        try:
            found += bounded(case)
        except Unbounded as error:
            near = within(case, reach_of_constants(case))
            box = joined(near or within(case, Fraction(2**128)), size).box  # an empty fence would show no pins
            found.append(Region(box, TRUE, unbounded=UnboundedCase(case, error.cause, partial(within, case))))
    return found


def offsets_for(network: Network, formula: Property) -> Offsets | None:
    """How to restate a query about copies of a network on nearby inputs, if it is one."""
    specification = specification_of(network)
    has_copies = specification.networks[1:] if specification else network.second_from is not None
    if not has_copies or network.runs_quantized:
        return None
    from relucid.spec.offsets import Offsets

    return Offsets.of(formula)
