"""Sharing one thread among several searches."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass

from relucid.core.errors import Undecided
from relucid.core.result import Progress
from relucid.search import heuristics
from relucid.search.context import Search

_NOTHING_YET = Progress(0.0, -math.inf)


@dataclass(eq=False)
class Runner:
    """A search that takes turns with others. The one with the least `delay` is next.

    `delay` begins as the head start of the others, and each turn adds its seconds divided by `weight`.
    """

    search: Search
    weight: float = 1.0
    delay: float = 0.0
    can_prove: bool = True
    progress: Progress | None = None
    least_turns: int = 0
    half_life: float = math.inf  # the `delay` at which its weight has faded to half
    turns: int = 0  # so far
    _reviewed_at: float = 0.0  # its `delay` at the last review
    _open_at_review: float = 1.0
    _slowdown: float = 1.0

    def review(self) -> None:
        """Each time its `delay` has doubled, see whether it has stalled. If so, its rivals get more of the time."""
        if self.delay <= max(2 * self._reviewed_at, heuristics.FIRST_STALL_REVIEW):
            return
        if self.progress and self.progress.stage:  # it is still waiting for the bounds
            return
        open_share = 1 - (self.progress or _NOTHING_YET).settled
        has_stalled = open_share > heuristics.STALLED_SHARE * self._open_at_review
        self._slowdown = heuristics.STALLED_SLOWDOWN if has_stalled else 1.0
        self._reviewed_at, self._open_at_review = self.delay, open_share

    def step(self) -> bool:
        """Give it one turn, and say whether it has finished."""
        started, self.turns = time.perf_counter(), self.turns + 1
        try:
            self.progress = next(self.search) or self.progress
        except StopIteration:
            return True
        fading = min(1 + self.delay / self.half_life, heuristics.MOST_FADING)
        self.delay += (time.perf_counter() - started) / self.weight * fading * self._slowdown
        return False


def _stage_of(reports: list[Progress]) -> str:
    return next((report.stage for report in reports if report.stage), "")


def first_of(runners: list[Runner]) -> Search:
    """Searches of the same region: one that finishes is enough.

    Once all that can prove have given up, the others still get their `least_turns`.
    """
    with ExitStack() as cleanup:
        for runner in runners:
            cleanup.enter_context(closing(runner.search))
        while True:
            runner = min(runners, key=lambda each: each.delay)
            try:
                if runner.step():
                    return
            except Undecided:
                runners = [other for other in runners if other is not runner]
                if not any(other.can_prove for other in runners):
                    for other in runners:
                        yield from itertools.islice(other.search, max(other.least_turns - other.turns, 0))
                    raise
            if runner.can_prove and sum(each.can_prove for each in runners) > 1:
                runner.review()
            reports = [each.progress for each in runners if each.progress] or [_NOTHING_YET]
            settled, bound = max(report.settled for report in reports), max(report.bound for report in reports)
            yield Progress(settled, bound, stage="" if settled else _stage_of(reports))


def each_of(searches: Iterable[Search], count: int) -> Search:
    """Searches of `count` equal parts: all must finish. They take turns, so a hard part hides no easy witness."""
    waiting, finished, doubt = iter(searches), 0, None
    active: list[Runner] = []
    try:
        while True:
            now = min((runner.delay for runner in active), default=0.0)
            newcomers = itertools.islice(waiting, heuristics.MOST_REGIONS_AT_ONCE - len(active))
            active += (Runner(search, delay=now) for search in newcomers)
            if not active:
                break
            runner = min(active, key=lambda each: each.delay)
            try:
                if runner.step():
                    active.remove(runner)
                    finished += 1
            except Undecided as error:
                active.remove(runner)
                doubt = error
            reports = [each.progress or _NOTHING_YET for each in active]
            settled = (finished + sum(report.settled for report in reports)) / count
            least_bound = min((report.bound for report in reports), default=math.inf)
            covers_all = finished + len(active) == count
            yield Progress(
                settled, least_bound if covers_all else -math.inf, stage=_stage_of(reports) if count == 1 else ""
            )
    finally:
        for runner in active:
            runner.search.close()
    if doubt:
        raise doubt


def for_at_most(seconds: float, search: Search) -> Search:
    until = time.monotonic() + seconds
    with closing(search):
        for step in search:
            if time.monotonic() > until:
                return
            yield step
