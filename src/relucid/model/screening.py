"""Strict comparisons that an output's range rules out, such as `relu(x) < 0`.

Their margin is zero. Over the reals exact arithmetic settles that, but no search does under a runtime's rounding.
"""

from dataclasses import replace

import numpy as np

from relucid.model.formula import FALSE, Comparison, Property, mapped
from relucid.model.intervals import propagate
from relucid.model.network import Network
from relucid.model.regions import Region


def _is_strict_on_one_output(comparison: Comparison) -> bool:
    return comparison.strict and len(comparison.terms) == 1 and not comparison.on_inputs


def screened(network: Network, region: Region) -> Region:
    if network.arithmetic == "real" or not any(map(_is_strict_on_one_output, region.rest.comparisons())):
        return region
    with np.errstate(all="ignore"):
        ranges = propagate(network.graph, *region.box.outer)

    def decided(comparison: Comparison) -> Property:
        if not _is_strict_on_one_output(comparison):
            return comparison
        ((variable, weight),) = comparison.terms
        nearest = float(network.elements([variable]).read(ranges.low if weight > 0 else ranges.high)[0])
        level = comparison.limit / weight
        return FALSE if (nearest >= level if weight > 0 else nearest <= level) else comparison

    return replace(region, rest=mapped(region.rest, decided))
