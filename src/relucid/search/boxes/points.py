"""Regions that are single points: intervals settle most in batches, and more bits or rationals the close ones."""

from __future__ import annotations

import math
from collections.abc import Generator
from functools import partial

import numpy as np

from relucid.bounding.points import lower_bounds_at
from relucid.core.arrays import Indices, Mask
from relucid.graph.network import Network
from relucid.parallel.threads import on_spare_threads
from relucid.search import heuristics
from relucid.search.boxes.groups import BoxGroup, box_groups
from relucid.search.context import Context, Query
from relucid.spec.regions import Region


def unrefuted_points(network: Network, regions: list[Region], query: Query) -> Generator[None, None, list[Region]]:
    """Those of the regions whose goal may hold. Each must have a comparison left to check. No runtime is asked."""
    close: list[Region] = []
    for group in box_groups(network, regions, query.budget):
        is_refuted, size = np.zeros(len(group.regions), bool), heuristics.POINT_BATCH_CELLS // group.graph.column_cost
        batches = np.array_split(np.arange(len(is_refuted)), math.ceil(len(is_refuted) / max(size, 1)))
        work = partial(_bound, group, query, is_refuted)
        yield from on_spare_threads(work, batches, query.spare_threads, heuristics.MOST_BATCH_THREADS)
        close += (region for box in np.flatnonzero(~is_refuted) for region in group.regions[box])
    query.statistics["points in batches"] += len(regions)
    if network.arithmetic != "real":
        return close
    left = []
    for region in close:
        query.statistics["close points"] += 1
        if not Context.of(network, region, query).judge.is_refuted_over_reals(region.box.low):
            left.append(region)
        yield None
    return left


def _bound(group: BoxGroup, query: Query, is_refuted: Mask, boxes: Indices) -> None:
    points = np.ascontiguousarray(group.low[:, boxes]), np.ascontiguousarray(group.high[:, boxes])
    margins = lower_bounds_at(group.graph, points, query.budget) - group.limits[:, boxes]
    is_refuted[boxes] = group.goal.value(margins) > 0
