"""The input regions of a query or of a features file, split into boxes for the search."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, TypeAlias, cast

import numpy as np

from relucid.api.loading import PropertyLike, as_property, origin
from relucid.core.arrays import Shape
from relucid.core.budget import Budget
from relucid.core.errors import InputError, Unbounded, quoted
from relucid.formats.files import suffix
from relucid.graph.network import Network
from relucid.spec.formula import TRUE, Junction, Property, X, all_of, without_integers
from relucid.spec.problem import check_variables
from relucid.spec.regions import (
    Region,
    UnboundedCase,
    cases,
    fenced,
    joined,
    on_integers,
    reach_of_constants,
    regions,
    without_outputs,
)
from relucid.spec.specification import Specification, specification_of

if TYPE_CHECKING:
    from relucid.api.features import FeaturesLike
    from relucid.spec.features import Features
    from relucid.spec.offsets import Offsets

RegionLike: TypeAlias = "PropertyLike | FeaturesLike"  # a file of features ends in .toml


def input_region(formula: Property, specification: Specification | None) -> Property:
    """The conditions on inputs alone."""
    if specification and specification.has_curved_region:
        raise InputError("an input region that needs products of variables can only be verified")
    return without_outputs(formula)


def features_in(source: RegionLike, network: Network) -> Features | None:
    """The network's features, if a region is given by them."""
    is_file = isinstance(source, str | os.PathLike) and suffix(source) == ".toml"
    if not is_file and isinstance(source, Property | Specification | str | os.PathLike):
        return None
    from relucid.api.features import features_for

    return features_for(cast("FeaturesLike", source), network)


def with_whole_inputs(integers: Sequence[int], network: Network) -> tuple[int, ...]:
    """These inputs, and those of an integer type. A quantized network's bytes are left to the search on its codes."""
    if (whole := network.whole_inputs) is None:
        return tuple(sorted(set(integers)))
    is_byte = whole.greatest - whole.least == 255
    typed = whole.positions[~is_byte] if network.runs_quantized else whole.positions
    return tuple(sorted({*integers, *typed.tolist()}))


def region_and_integers(source: RegionLike, network: Network, budget: Budget) -> tuple[Property, tuple[int, ...]]:
    """The valid rows of some features, or a query's input region: over the reals, and the inputs that are integers."""
    features = features_in(source, network)
    return without_integers(features.region if features else as_region(cast(PropertyLike, source), network, budget)[0])


def as_region(source: PropertyLike, network: Network, budget: Budget) -> tuple[Property, Specification | None]:
    """The input region of a query, for a network that need not be one of those that it declares."""
    parsed = as_property(source, budget)
    if isinstance(parsed, Property):
        return input_region(parsed, None), None
    with origin(source):
        if parsed.input_size != network.graph.input_size:
            raise InputError(f"it declares {parsed.input_size} inputs, but the network has {network.graph.input_size}")
        return input_region(parsed.formula, parsed), parsed


def regions_of(network: Network, formula: Property, source: object, budget: Budget) -> list[Region]:
    """A formula's regions. Errors name `source`, and an unbounded input as the user knows it."""
    with origin(source):
        check_variables(network, formula)
        try:
            return _on_whole_inputs(network, regions(formula, network.graph.input_size, budget))
        except Unbounded as error:
            if specification := specification_of(network):
                raise Unbounded(error.index, error.side, specification.input_name(error.index)) from None
            shapes = getattr(network.replay, "input_shapes", {})
            if len(shapes) > 1:
                raise Unbounded(error.index, error.side, remark=_place_among_inputs(error.index, shapes)) from None
            declared = formula.declared_inputs if isinstance(formula, Junction) else None
            if declared is not None and declared <= error.index:
                remark = f"; the query declares {declared} inputs, and the network has {network.graph.input_size}"
                raise Unbounded(error.index, error.side, remark=remark) from None
            raise


def _on_whole_inputs(network: Network, found: list[Region]) -> list[Region]:
    """The regions, with the ends of each integer input at values that its type has."""
    if (whole := network.whole_inputs) is None:
        return found
    kept = []
    for region in found:
        ends = whole.narrowed(*region.box.inner)
        low, high = (outer.copy() for outer in region.box.outer)
        low[whole.positions], high[whole.positions] = (end[whole.positions] for end in ends)
        if (low <= high).all():
            kept.append(replace(region, box=region.box.within(low, high)))
    return kept


def _place_among_inputs(index: int, shapes: Mapping[str, Shape]) -> str:
    """The end of a sentence on which of a model's inputs holds this element of X."""
    spans, start, element = [], 0, ""
    for name, shape in shapes.items():
        last = start + math.prod(shape) - 1
        spans.append(f"{quoted(name)} is X_{start}" + (f" to X_{last}" if last > start else ""))
        if start <= index <= last:
            position = ",".join(map(str, np.unravel_index(index - start, shape)))
            element = f"element [{position}] of {quoted(name)}" if last > start else quoted(name)
        start = last + 1
    return (
        f"; it is {element}. The model has {len(shapes)} inputs, and each needs bounds, which may be equal:"
        f" {', '.join(spans)}"
    )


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
