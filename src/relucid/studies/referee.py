"""Judging `tune`'s candidates. Choices rest on counted work alone, and only the figures to report are timed."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import onnx

from relucid.core.arrays import Floats, Indices
from relucid.core.errors import InputError, OutOfTime
from relucid.studies.candidates import Allowance, Candidate
from relucid.studies.measurements import LEAST_FOR_A_SHARE, HeadToHead, Measurement, TuningLimits
from relucid.studies.rows import Timing

MOST_QUERIES = 400  # for confirming; half as many are for choosing

_TRIAL, _TIMING = 0.04, 0.3  # shares of the work: for the queries on one network, and for the timed ones on both
_DEPTH = 0.2  # of a query's limit, at which a trial gives up; most queries that take longer use all of it

_EPSILONS = (  # as shares of the range. The least are for tables, whose features can be far narrower than the widest.
    *(1e-7, 3e-7, 1e-6, 3e-6, 1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4),
    *(0.001, 0.002, 0.003, 0.005, 0.007, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.06, 0.08, 0.1, 0.15, 0.2, 0.3),
)
_EASY_SHARE = 1 / 3
_IMAGES_FOR_EPSILON = 21

Answers = AbstractContextManager[Iterator[Timing]]


@dataclass(frozen=True, eq=False)
class Images:
    """Flat inputs in rows, before any normalisation, and the class that each should keep."""

    inputs: Floats
    labels: Indices

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: slice | list[int]) -> Images:
        return Images(self.inputs[chosen], self.labels[chosen])


class Solver(Protocol):
    """Decides the robustness of images. A model of None is the original."""

    def count(self, model: onnx.ModelProto | None, images: Images, epsilon: float, depth: float) -> Answers:
        """Each image's answer, in nominal seconds. A search gives up at the share `depth` of a query's limit.

        `timed-out` means that the clock ended it.
        """

    def time(self, models: Sequence[onnx.ModelProto | None], images: Images, epsilon: float) -> Answers:
        """Each image on all the models in turn, so that a change in the machine's load favours none."""


def telling_epsilon(solver: Solver, images: Images, width: float, allowance: Allowance) -> float:
    """The least round epsilon at which bounds alone prove few images. `width` is that of the inputs' range."""
    epsilons = [float(f"{share * width:.2g}") for share in _EPSILONS]
    images = images[:_IMAGES_FOR_EPSILON]

    def is_telling(rung: int) -> bool:
        proved, most = 0, _EASY_SHARE * len(images)
        with solver.count(None, images, epsilons[rung], 0.0) as answers:
            for done, timing in enumerate(answers, 1):
                allowance.spend(timing.seconds)
                proved += timing.verdict == "unsat"
                if proved > most or proved + len(images) - done <= most:  # the rest cannot change the answer
                    break
        return proved <= most

    return epsilons[first_that(is_telling, len(epsilons) - 1)]


def first_that(passes: Callable[[int], bool], count: int) -> int:
    """By bisection, the first of `count` rungs that passes, or else `count`. All after it are taken to pass too."""
    return bisect_left(range(count), True, key=passes)


@dataclass(eq=False)
class Referee:
    """No candidate is made from, or ranked by, the unseen samples. `confirming` has the first of them."""

    solver: Solver
    original: Candidate
    choosing: Images
    confirming: Images
    unseen_accuracy: Callable[[Candidate], float]
    epsilon: float
    limits: TuningLimits
    allowance: Allowance
    on_status: Callable[[str], None]
    has_untimed_queries: bool = field(default=False, init=False)  # which the clock left no time for

    @cached_property
    def _must_be_quicker(self) -> bool:
        """If the original will not do, even a slower network is a gain."""
        return self.original.misfit(self.limits) is None

    @cached_property
    def _unseen_baseline(self) -> Measurement:
        return Measurement(self.unseen_accuracy(self.original), self._count(self.original, self.confirming))

    def race(self, candidate: Candidate, rival: Candidate | None) -> None:
        """Give a candidate its `trial` on the queries for choosing, or drop it once it cannot catch up with a rival."""
        images = self.choosing[: MOST_QUERIES // 2]
        if self.original.trial is None:
            self.original.trial = Measurement(self.original.accuracy, self._count(self.original, images))
        to_beat = rival.trial.seconds_per_proof * len(images) if rival and rival.trial else math.inf
        trial = Measurement(candidate.accuracy, self._count(candidate, images, most_cost=to_beat))
        if sum(trial.costs) > to_beat:
            candidate.objection = "it is slower than the best so far"
            return
        candidate.trial = trial
        comparison = HeadToHead.on_shared_queries(self.original.trial, trial)
        candidate.objection = self.limits.objection(comparison, self._must_be_quicker)

    def confirms(self, finalist: Candidate) -> bool:
        """Whether it meets every limit again on the unseen samples. If not, it is dropped."""
        accuracy = self.unseen_accuracy(finalist)
        if not self.limits.keeps_accuracy(self.unseen_accuracy(self.original), accuracy):
            finalist.objection, finalist.is_too_strong = "on the unseen data, it loses too much accuracy", True
            return False
        before = self._unseen_baseline
        after = Measurement(accuracy, self._count(finalist, self.confirming[: len(before.timings)], share=math.inf))
        comparison = HeadToHead(before, after)
        if not self.limits.keeps_certified(comparison, more_before=before.counts["undecided"]):
            comparison = HeadToHead(self._deepened(self.original, before), self._deepened(finalist, after))
        if objection := self.limits.objection(comparison, self._must_be_quicker):
            finalist.objection = f"on the unseen queries, {objection}"
        return objection is None

    def timed(self, chosen: Candidate) -> HeadToHead:
        """The choice against the original, on the unseen queries that a share of the work is enough for."""
        sides = [self.original] if chosen is self.original else [self.original, chosen]
        images, timings = self.confirming, list[Timing]()
        with self.solver.time([side.model for side in sides], images, self.epsilon) as answers:
            for timing in answers:
                if timing.verdict == "error":
                    raise InputError(timing.reason)
                timings.append(timing)
                done, rest = divmod(len(timings), len(sides))
                self.on_status(f"timing unseen query {done}")
                if rest:
                    continue
                if done >= LEAST_FOR_A_SHARE and sum(each.seconds for each in timings) > _TIMING * self.allowance.work:
                    break
                if done < len(images) and self.allowance.clock.remaining < len(sides) * timing.timeout:
                    self.has_untimed_queries = True
                    break
        measured = [
            Measurement(self.unseen_accuracy(side), tuple(timings[number :: len(sides)]))
            for number, side in enumerate(sides)
        ]
        return HeadToHead(measured[0], measured[-1])

    def _count(
        self,
        candidate: Candidate,
        images: Images,
        share: float = _TRIAL,
        most_cost: float = math.inf,
        depth: float = _DEPTH,
    ) -> tuple[Timing, ...]:
        """The first images, until they are enough for a share and have used up this `share` of the work."""
        timings = list[Timing]()
        with self.solver.count(candidate.model, images, self.epsilon, depth) as answers:
            for timing in answers:
                if timing.verdict == "timed-out":
                    raise OutOfTime
                if timing.verdict == "error" and candidate is self.original:
                    raise InputError(timing.reason)
                self.allowance.spend(timing.seconds)
                timings.append(timing)
                self.on_status(f"query {len(timings)} on {candidate.description}")
                is_spent = sum(each.seconds for each in timings) > share * self.allowance.work
                if (is_spent and len(timings) >= LEAST_FOR_A_SHARE) or sum(each.cost for each in timings) > most_cost:
                    break
        return tuple(timings)

    def _deepened(self, candidate: Candidate, measured: Measurement) -> Measurement:
        """The measurement, after the unseen queries that it left undecided have been searched to their whole limit."""
        timings = list(measured.timings)
        if undecided := [number for number, timing in enumerate(timings) if not timing.is_decided]:
            again = self._count(candidate, self.confirming[undecided], share=math.inf, depth=1.0)
            for number, timing in zip(undecided, again, strict=True):
                timings[number] = timing
        return replace(measured, timings=tuple(timings))
