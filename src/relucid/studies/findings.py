"""What a study's rows add up to."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

from relucid.core.errors import InputError
from relucid.core.summaries import generalised, tally, without_reduction
from relucid.studies.rne import rne
from relucid.studies.rows import Row, Timing, Topic
from relucid.studies.speed_ups import confidence_interval, median_speed_up
from relucid.studies.variants import Variant

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)

_LOOSE = 1.5  # the ratio of a bracket's ends


@dataclass(frozen=True)
class Difference:
    """A query on which a reduced network's verdict is not the original's."""

    topic: Topic
    original: Timing
    reduced: Timing

    @property
    def is_flip(self) -> bool:
        """Whether one verdict is sat and the other unsat. Otherwise, one of them is not decided."""
        return self.original.is_decided and self.reduced.is_decided


@dataclass(frozen=True)
class Score:
    """One network over all the queries. What is not decided counts as the time limit."""

    variant: Variant
    rows: tuple[Row, ...]  # without the boundaries
    seconds: float
    speed_up: float  # of all the queries together
    rne: float | None  # None for the original
    is_floored: bool  # accuracy did not fall, so RNE takes the loss as one test sample
    boundary: tuple[float, float] | None  # a bracket; of the median, if there are several images
    differences: tuple[Difference, ...]
    interval: tuple[float, float] | None  # 95%, for the speed-up; None for the original, or with too few queries
    median_speed_up: float

    @property
    def decided(self) -> int:
        return sum(row.timing.is_decided for row in self.rows)

    @property
    def flips(self) -> int:
        return sum(difference.is_flip for difference in self.differences)


def grouped(items: Iterable[T], key: Callable[[T], Key]) -> dict[Key, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def boundary(rows: Iterable[Row]) -> tuple[float, float] | None:
    """The medians of the brackets' ends, which bracket the median."""
    brackets = [row.timing.bracket for row in rows if row.timing.bracket]
    return (median(low for low, _ in brackets), median(high for _, high in brackets)) if brackets else None


def reasons(rows: Iterable[Row]) -> tuple[str, ...]:
    """Each different closing sentence, after the number of its rows and their verdict.

    A boundary's sentence counts only where its search gave up, since the others just spell out the bracket.
    """
    answers = []
    for row in rows:
        if not row.topic.is_boundary or row.timing.verdict not in ("converged", "timed-out"):
            reason = generalised(row.timing.reason)
            answers.append((row.timing.verdict, reason if row.variant.is_original else without_reduction(reason)))
    return tally(answers)


def spanning(bracket: tuple[float, float] | None, offsets: Sequence[float]) -> list[float]:
    """Round values below, inside and above a bracket, each offset being a share of the end that it starts from."""
    ends = [end for end in bracket or () if math.isfinite(end)]
    if not ends:
        raise InputError("the original's boundary was not found in time; raise --timeout, or give the sweep's values")
    low, high = ends[0], ends[-1]
    scale_at_zero = high - low if high > low else 1.0
    below, above = (abs(end) if end != 0 else scale_at_zero for end in (low, high))
    # A loose bracket says little of where the hard queries are, so it gets more values.
    is_loose = 0 < _LOOSE * low < high
    inside = [low * (high / low) ** share for share in (0.25, 0.5, 0.75)] if is_loose else [(low + high) / 2]
    values = [
        *inside,
        *(low - share * below for share in offsets),
        *(high + share * above for share in offsets),
    ]
    return sorted({float(f"{value:.3g}") for value in values})


def scores(rows: Sequence[Row], samples: int) -> list[Score]:
    """The original's rows come first, and every network has the same topics. `samples` is the test set's size."""
    networks = grouped(rows, lambda row: row.variant)
    original = rows[0].variant
    before = {row.topic: row.timing for row in networks[original] if not row.topic.is_boundary}
    old_costs = [timing.cost for timing in before.values()]

    def score(variant: Variant, own: list[Row]) -> Score:
        queries = tuple(row for row in own if not row.topic.is_boundary)
        costs = [row.timing.cost for row in queries]
        is_reduced = not variant.is_original
        differences = [Difference(row.topic, before[row.topic], row.timing) for row in queries]
        return Score(
            variant,
            queries,
            sum(costs),
            sum(old_costs) / sum(costs),
            rne(old_costs, costs, original.accuracy, variant.accuracy, samples=samples) if is_reduced else None,
            is_reduced and variant.accuracy >= original.accuracy,
            boundary(own),
            tuple(each for each in differences if each.original.verdict != each.reduced.verdict),
            confidence_interval(old_costs, costs) if is_reduced else None,
            median_speed_up(old_costs, costs),
        )

    return [score(variant, own) for variant, own in networks.items()]


def front(all_scores: Iterable[Score]) -> list[Score]:
    """The networks that no other beats in both time and accuracy, the quickest first."""
    kept: list[Score] = []
    for score in sorted(all_scores, key=lambda each: (each.seconds, -each.variant.accuracy)):
        if not kept or score.variant.accuracy > kept[-1].variant.accuracy:
            kept.append(score)
    return kept
