"""Choosing a reduction: accuracy and forecasts sift the candidates, and the solver times only the promising ones."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple, Protocol

import onnx

from relucid.core.budget import Budget
from relucid.core.errors import InputError, OutOfTime
from relucid.core.extras import is_installed
from relucid.formats.onnx import import_model
from relucid.reduction.data import Data
from relucid.reduction.methods import MethodStep, Settings
from relucid.reduction.reducer import Reducer, Reduction
from relucid.studies.predictors import Forecast, Images
from relucid.studies.rows import Timing
from relucid.studies.variants import percent

# Shares of the time limit. The first two are lengths, and the others are when a stage must have ended.
_BASELINE, _TRAINING = 0.12, 0.12
_UNTRAINED_END, _TRAINED_END, _SEARCH_END, _BASELINE_END, _END = 0.25, 0.55, 0.65, 0.82, 0.97
MOST_QUERIES = 400  # for confirming; half as many are for choosing

_LEAST_GAIN = 1.1  # a smaller speed-up may be noise
_ENOUGH_GAIN = 20  # then at most a twentieth of the time is left to save
_CAUTION = 0.85  # of the allowed loss is used in choosing, so that the choice is likely to be confirmed
_MOST_FINALISTS = 3
_STEPS, _TRIAL_STEPS = 4000, 30

_UNTRAINED = "prune-units", "prune-correlation", "prune-weights", "low-rank"
_AMOUNTS = 0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05


class _Training(NamedTuple):
    cut: float  # the share of units to prune first
    weight: float  # the amount for `stabilize`
    radius: float  # that `stabilize` trains at, as a share of epsilon


_TRAINED = (  # from the strongest to the gentlest
    *(_Training(cut, 0.3, 1.0) for cut in (0.94, 0.875, 0.75, 0.5)),
    _Training(0.0, 0.6, 1.0),
    *(_Training(0.0, 0.3, radius) for radius in (1.0, 0.75, 0.6, 0.5, 0.4, 0.25)),
    _Training(0.0, 0.1, 0.2),
)


class Solver(Protocol):
    def __call__(
        self, model: onnx.ModelProto | None, images: Images, count: int, /
    ) -> AbstractContextManager[Iterator[Timing]]:
        """The robustness of the first images on a model, or with None on the original."""


@dataclass(frozen=True)
class Measurement:
    """A network on one part of the data. `accuracy` is in percent, and the shares are of the queries."""

    accuracy: float
    timings: tuple[Timing, ...] = field(default=(), repr=False)

    @property
    def seconds(self) -> float:
        """For a query, on average. One that is not decided counts as the limit."""
        return fmean(timing.cost for timing in self.timings)

    @property
    def certified(self) -> float:
        return fmean(timing.verdict == "unsat" for timing in self.timings)

    @property
    def attacked(self) -> float:
        return fmean(timing.verdict == "sat" for timing in self.timings)

    @property
    def undecided(self) -> float:
        return fmean(not timing.is_decided for timing in self.timings)


@dataclass(frozen=True)
class HeadToHead:
    """The same samples and queries on two networks."""

    original: Measurement
    reduced: Measurement

    @property
    def speed_up(self) -> float:
        return self.original.seconds / self.reduced.seconds

    @property
    def fair_speed_up(self) -> float:
        """Without the time that is saved only because more queries have a counterexample."""
        rise = self.reduced.attacked - self.original.attacked
        if rise <= 0:
            return self.speed_up
        pairs = zip(self.original.timings, self.reduced.timings, strict=True)
        saved = fmean(old.cost - new.cost for old, new in pairs if new.verdict == "sat" and old.verdict != "sat")
        return self.original.seconds / (self.reduced.seconds + rise * max(saved, 0))


@dataclass(frozen=True)
class AllowedLosses:
    """The losses are in percentage points."""

    accuracy_loss: float
    certified_loss: float
    seconds: float

    def objection(self, comparison: HeadToHead) -> str | None:
        if 100 * (comparison.original.certified - comparison.reduced.certified) > self.certified_loss + 1e-9:
            return "its certified share falls"
        if comparison.speed_up < _LEAST_GAIN:
            return "it is not clearly quicker"
        if comparison.fair_speed_up < _LEAST_GAIN:
            return "it is quick only because it is easier to attack"
        return None


@dataclass(eq=False)
class Candidate:
    """`objection` says why it was dropped. A dropped one keeps no model."""

    description: str
    reduction: Reduction | None = field(repr=False)
    units: int
    parameters: int
    accuracy: float  # on the data for choosing, in percent
    forecast: Forecast | None = None
    trial: HeadToHead | None = None  # on the queries for choosing
    objection: str | None = None
    is_too_strong: bool = False  # so a gentler one may do

    @property
    def model(self) -> onnx.ModelProto:
        assert self.reduction
        return self.reduction.model

    @property
    def expected_cost(self) -> float:
        """In no unit; it only ranks. Size counts too, as it is all that matters where bounds settle everything."""
        assert self.forecast
        return (1 + self.forecast.effort) * math.sqrt(1 + self.units)

    def drop(self, objection: str, is_too_strong: bool = False) -> None:
        self.reduction, self.objection, self.is_too_strong = None, objection, is_too_strong


def can_train() -> bool:
    return is_installed("torch")


class _TooSlow(Exception):
    def __init__(self, steps: int) -> None:
        self.steps = steps  # that there is time for


def _bisect(count: int, first: int, passes: Callable[[int], bool]) -> int:
    """The first of `count` settings that passes, or else `count`. Later ones are gentler. It starts at `first`."""
    low, high, rung = 0, count, first
    while low < high:
        if passes(rung):
            high = rung
        else:
            low = rung + 1
        rung = (low + high) // 2
    return low


@dataclass(eq=False)
class Tuner:
    """`reducer`'s test set is the data for choosing. Nothing is learnt from, or chosen by, `unseen`."""

    reducer: Reducer
    unseen: Data
    choosing: Images
    confirming: Images
    epsilon: float
    solve: Solver
    limits: AllowedLosses
    budget: Budget
    seed: int
    on_status: Callable[[str], None]
    candidates: dict[tuple[tuple[MethodStep, ...], Settings], Candidate] = field(default_factory=dict, init=False)
    finalists: int = field(default=0, init=False)  # that were tried on the unseen data
    was_cut_short: bool = field(default=False, init=False)

    @cached_property
    def original(self) -> Candidate:
        before, forecast = self.reducer.before, self.choosing.forecast(self.reducer.network, self.epsilon, self.budget)
        return Candidate("original", None, before.units, before.parameters, percent(before), forecast)

    @cached_property
    def _unseen_original(self) -> Measurement:
        end = Budget(min(self._until(_BASELINE_END).remaining, (_BASELINE_END - _SEARCH_END) * self.limits.seconds))
        timings = self._timings(None, self.confirming, MOST_QUERIES, end)
        return Measurement(self._unseen_accuracy(None), timings)

    @cached_property
    def _baseline(self) -> Measurement:
        timings = self._timings(None, self.choosing, MOST_QUERIES // 2, Budget(_BASELINE * self.limits.seconds))
        return Measurement(self.original.accuracy, timings)

    def run(self) -> tuple[Candidate, HeadToHead]:
        """The choice, which is the original if nothing beats it, and how it does on the unseen data."""
        original = self.original
        while self.finalists < _MOST_FINALISTS:
            self._search()
            if (best := self._best()) is None or self._until(_END).remaining <= 0:
                break
            self.finalists += 1
            if confirmation := self._confirm(best):
                return best, confirmation
        return original, HeadToHead(self._unseen_original, self._unseen_original)

    @contextmanager
    def _stage(self) -> Iterator[None]:
        """A stage of the search. If it runs out of time, the next one still gets its own."""
        try:
            yield
        except OutOfTime:
            self.was_cut_short = True

    def _until(self, share: float) -> Budget:
        """A budget that ends when this share of the time limit has passed."""
        return Budget(self.budget.remaining - (1 - share) * self.limits.seconds)

    def _timings(
        self, candidate: Candidate | None, images: Images, count: int, budget: Budget, most_seconds: float = math.inf
    ) -> tuple[Timing, ...]:
        """Time the first `count` images on a candidate or the original, while there is time. It times at least one."""
        timings, count = list[Timing](), min(count, len(images.labels))
        name = candidate.description if candidate else "the original"
        with self.solve(candidate.model if candidate else None, images, count) as answers:
            for timing in answers:
                if timing.verdict == "error" and candidate is None:
                    raise InputError(timing.reason)
                timings.append(timing)
                self.on_status(f"query {len(timings)} of {count} on {name}")
                if budget.remaining < timing.timeout or sum(each.cost for each in timings) > most_seconds:
                    break
        return tuple(timings)

    def _best(self) -> Candidate | None:
        timed = [each for each in self.candidates.values() if each.trial and not each.objection]
        return max(timed, key=lambda each: each.trial.fair_speed_up if each.trial else 0, default=None)

    def _gain(self) -> float:
        best = self._best()
        return best.trial.fair_speed_up if best and best.trial else 1.0

    def _search(self) -> None:
        """Candidates are remembered, so a second search goes on from where a failed finalist leaves it."""
        spare = 0.0  # the share of units that can go with no training
        with self._stage():
            spare = self._strongest_untrained(_UNTRAINED[0])
            for method in _UNTRAINED[1:]:
                self._strongest_untrained(method)
        if can_train():
            # A network with units to spare can usually lose half of the rest too, and win that back in training.
            cut = (1 + spare) / 2 if spare >= 0.2 else 0.0
            first = next(rung for rung, each in enumerate(_TRAINED) if each.cut <= cut and each.weight < 0.5)
            with self._stage():
                _bisect(len(_TRAINED), first, self._try_trained)
        waiting = [each for each in self.candidates.values() if not each.objection and not each.trial]
        with self._stage():
            for candidate in sorted(waiting, key=lambda each: each.expected_cost)[:_MOST_FINALISTS]:
                self._time(candidate, 1 / _LEAST_GAIN)

    def _strongest_untrained(self, method: str) -> float:
        """The largest amount of this method that keeps enough accuracy, or 0."""

        def passes(rung: int) -> bool:
            steps, settings = (MethodStep(method, _AMOUNTS[rung]),), Settings(self.seed, refit=method != "low-rank")
            return not self._candidate(steps, settings, self._until(_UNTRAINED_END)).is_too_strong

        rung = _bisect(len(_AMOUNTS), len(_AMOUNTS) // 2, passes)
        return _AMOUNTS[rung] if rung < len(_AMOUNTS) else 0.0

    def _try_trained(self, rung: int) -> bool:
        """Whether gentler rungs can be passed over. Once the gain is enough, no more is made."""
        if self._gain() >= _ENOUGH_GAIN:
            return True
        cut, weight, share = _TRAINED[rung]
        steps: tuple[MethodStep, ...] = (MethodStep("stabilize", weight),)
        if cut > 0:
            steps = (MethodStep("prune-units", cut), *steps)
        epsilon = self.choosing.normalisation.widest(share * self.epsilon)
        settings = Settings(self.seed, float(f"{epsilon:.3g}"), refit=cut > 0, steps=_STEPS)
        candidate = self._candidate(steps, settings, self._until(_TRAINED_END))
        if not candidate.objection and not candidate.trial:
            self._time(candidate, _LEAST_GAIN)  # timing it costs less than training it did
        return not candidate.is_too_strong

    def _candidate(self, steps: tuple[MethodStep, ...], settings: Settings, budget: Budget) -> Candidate:
        if (steps, settings) not in self.candidates:
            try:
                candidate = self._make(steps, settings, budget)
            except InputError as error:
                candidate = Candidate(settings.describe(steps), None, 0, 0, 0.0)
                candidate.drop(f"it cannot be made: {error}", is_too_strong=True)
            self.candidates[steps, settings] = candidate
        return self.candidates[steps, settings]

    def _make(self, steps: Sequence[MethodStep], settings: Settings, budget: Budget) -> Candidate:
        """Reduce the network. A training whose first steps prove too slow starts again with fewer."""
        ticks: list[float] = []

        def on_progress(method: str, share: float) -> None:
            budget.check()
            self.on_status(f"making {settings.describe(steps)}")
            if settings.steps == _STEPS and method == "stabilize" and share > 0:
                ticks.append(time.monotonic())
                if len(ticks) == _TRIAL_STEPS:
                    pace = (ticks[-1] - ticks[2]) / (_TRIAL_STEPS - 3)  # the first steps include PyTorch's start-up
                    if (affordable := _TRAINING * self.limits.seconds / pace) < _STEPS:
                        raise _TooSlow(max(1, int(affordable)))

        try:
            reduction = self.reducer.reduce(steps, settings, on_progress)
        except _TooSlow as slow:
            return self._make(steps, replace(settings, steps=slow.steps), budget)
        after, length = reduction.after, f", {settings.steps} steps" if settings.steps else ""
        candidate = Candidate(reduction.description + length, reduction, after.units, after.parameters, percent(after))
        if self.original.accuracy - candidate.accuracy > _CAUTION * self.limits.accuracy_loss + 1e-9:
            candidate.drop("it loses too much accuracy", is_too_strong=True)
        else:
            candidate.forecast = self.choosing.forecast(import_model(reduction.model, budget), self.epsilon, budget)
        return candidate

    def _time(self, candidate: Candidate, leeway: float) -> None:
        """Race a candidate against the best so far, unless its expected cost is over `leeway` times that one's."""
        rival = self._best() or self.original
        if self._gain() >= _ENOUGH_GAIN or candidate.expected_cost > leeway * rival.expected_cost:
            return
        self._until(_SEARCH_END).check()
        baseline = self._baseline
        count, to_beat = len(baseline.timings), baseline.seconds * len(baseline.timings) / self._gain()
        timings = self._timings(candidate, self.choosing, count, self._until(_SEARCH_END), to_beat)
        if len(timings) < count:
            if sum(each.cost for each in timings) <= to_beat:
                raise OutOfTime
            candidate.drop("it is slower than the best so far")
            return
        candidate.trial = HeadToHead(baseline, Measurement(candidate.accuracy, timings))
        if objection := self.limits.objection(candidate.trial):
            candidate.drop(objection)

    def _unseen_accuracy(self, candidate: Candidate | None) -> float:
        network = import_model(candidate.model, Budget()) if candidate else self.reducer.network
        return percent(Reducer(network, self.unseen).before)

    def _confirm(self, finalist: Candidate) -> HeadToHead | None:
        accuracy = self._unseen_accuracy(finalist)
        if self._unseen_accuracy(None) - accuracy > self.limits.accuracy_loss + 1e-9:
            finalist.drop("on the unseen data, it loses too much accuracy", is_too_strong=True)
            return None
        original = self._unseen_original
        timings = self._timings(finalist, self.confirming, len(original.timings), self._until(_END))
        comparison = HeadToHead(
            replace(original, timings=original.timings[: len(timings)]), Measurement(accuracy, timings)
        )
        if objection := self.limits.objection(comparison):
            finalist.drop(f"on the unseen queries, {objection}")
            return None
        return comparison
