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
    """A search that gets time in proportion to `weight`, once the leader has had `delay` seconds."""

    search: Search
    weight: float = 1.0
    delay: float = 0.0
    can_prove: bool = True
    progress: Progress | None = None
    half_life: float = math.inf  # seconds of the leader's after which its weight is halved, down to a limit
    _review: tuple[float, float] = (
        heuristics.FIRST_STALL_REVIEW,
        1.0,
    )  # when it is next due, and what was open at the last
    _slowdown: float = 1.0

    def review(self) -> None:
        """Each time its turns have doubled, see whether it has stalled. If so, its rivals get more of the time."""
        (due, was_open), is_open = self._review, 1 - (self.progress or _NOTHING_YET).settled
        if self.delay > due:
            self._review, self._slowdown = (
                (2 * self.delay, is_open),
                heuristics.STALLED_SLOWDOWN if is_open > 0.7 * was_open else 1.0,
            )

    def step(self) -> bool:
        """Give it one turn, and say whether it has finished."""
        started = time.perf_counter()
        try:
            self.progress = next(self.search) or self.progress
        except StopIteration:
            return True
        fading = min(1 + self.delay / self.half_life, heuristics.MOST_FADING)
        self.delay += (time.perf_counter() - started) / self.weight * fading * self._slowdown
        return False


def first_of(runners: list[Runner]) -> Search:
    """Searches of the same region: one that finishes is enough."""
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
                    raise
            if runner.can_prove and sum(each.can_prove for each in runners) > 1:
                runner.review()
            reports = [each.progress for each in runners if each.progress] or [_NOTHING_YET]
            yield Progress(max(report.settled for report in reports), max(report.bound for report in reports))


def each_of(searches: Iterable[Search], count: int) -> Search:
    """Searches of `count` equal parts: all must finish. They take turns, so a hard part hides no easy witness."""
    waiting, finished, doubt = iter(searches), 0, None
    active: list[Runner] = []
    try:
        while True:
            now = min((runner.delay for runner in active), default=0.0)
            active += (
                Runner(search, delay=now)
                for search in itertools.islice(waiting, heuristics.MOST_REGIONS_AT_ONCE - len(active))
            )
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
            has_all = finished + len(active) == count
            yield Progress(
                settled, min((report.bound for report in reports), default=math.inf) if has_all else -math.inf
            )
    finally:
        for runner in active:
            runner.search.close()
    if doubt:
        raise doubt
