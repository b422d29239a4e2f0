"""What can be said of a speed-up from the times of the same queries on two networks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from relucid.core.text import short

_LEAST_FOR_AN_INTERVAL = 10  # queries; resampling fewer says little about others like them
_RESAMPLES = 4000


def confidence_interval(before: Sequence[float], after: Sequence[float]) -> tuple[float, float] | None:
    """A 95% interval for the ratio of the total times, by the paired bootstrap. None if the queries are too few."""
    if len(before) < _LEAST_FOR_AN_INTERVAL:
        return None
    times, generator = np.array([before, after]), np.random.default_rng(0)
    totals = np.array([times[:, generator.integers(len(before), size=len(before))].sum(1) for _ in range(_RESAMPLES)])
    low, high = np.percentile(totals[:, 0] / totals[:, 1], [2.5, 97.5])
    return float(low), float(high)


def interval_in_words(interval: tuple[float, float] | None) -> str:
    if interval is None:
        return "too few queries for an interval"
    return f"95% interval {short(interval[0])} to {short(interval[1])}"


def median_speed_up(before: Sequence[float], after: Sequence[float]) -> float:
    """The speed-up of the typical query, on which the few hard ones that decide the total have no bearing."""
    return float(np.median(np.divide(before, after)))
