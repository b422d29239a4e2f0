"""Choosing the twins of a claim about a pair of networks."""

from __future__ import annotations

import numpy as np

from relucid.bounding.twins import node_twins
from relucid.checker.claim import Claim
from relucid.checker.twins import can_pair
from relucid.core.budget import Budget
from relucid.spec.regions import Region, joined


@np.errstate(all="ignore")
def twins_in(claim: Claim, regions: list[Region], budget: Budget) -> tuple[float, ...]:
    """Those that the engines would use and the checker can, as `checker/twins.py` lists them."""
    if (second_from := claim.network.second_from) is None:
        return ()
    listed, box = list[float](), joined(regions, claim.graph.input_size).box
    for node, twin in node_twins(claim.graph, box.outer, second_from, budget).items():
        if twin.scale == 1 and can_pair(claim.rules[node], claim.rules[twin.node.id]):
            listed += node, twin.node.id, *twin.units.tolist()
    return tuple(listed)
