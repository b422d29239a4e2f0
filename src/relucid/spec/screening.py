"""Strict comparisons that an output's range rules out, such as `relu(x) < 0`.

Their margin is zero. Over the reals exact arithmetic settles that, but no search does under a runtime's rounding.
"""

from dataclasses import replace

import numpy as np

from relucid.graph.execution import check_ranges
from relucid.graph.intervals import propagate
from relucid.graph.network import Network
from relucid.spec.formula import FALSE, Comparison, Property, mapped
from relucid.spec.regions import Region


def _is_strict_on_one_output(comparison: Comparison) -> bool:
    return comparison.strict and [name for (name, _), _ in comparison.terms] == ["Y"]


def screened(network: Network, region: Region) -> Region:
    """The region with each such comparison that interval arithmetic rules out replaced by false."""
    if (
        network.uncovered
        or network.arithmetic == "real"
        or not any(map(_is_strict_on_one_output, region.rest.comparisons()))
    ):
        return region
    low, high = (np.full(len(network.variables["Y"]), end) for end in (np.inf, -np.inf))
    for each in network.executions:
        with np.errstate(all="ignore"):
            ranges = propagate(each.graph, *region.box.outer)
        low = np.minimum(low, each.variables["Y"].read(ranges.low))
        high = np.maximum(high, each.variables["Y"].read(ranges.high))
    check_ranges(network, low, high, region.box.outer)

    def decided(comparison: Comparison) -> Property:
        if not _is_strict_on_one_output(comparison):
            return comparison
        (((_, index), weight),) = comparison.terms
        level = comparison.limit / weight
        is_ruled_out = float(low[index]) >= level if weight > 0 else float(high[index]) <= level
        return FALSE if is_ruled_out else comparison

    return replace(region, rest=mapped(region.rest, decided))
