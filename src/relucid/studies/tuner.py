"""The search of `tune`: which candidates to make, in which order, and with how much of the work.

Every decision here rests on accuracies and on counted work, so the clock can only end the search early.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from relucid.core.errors import OutOfTime
from relucid.core.extras import is_installed
from relucid.reduction.methods import MethodStep, Settings
from relucid.studies.candidates import Allowance, Candidate, Workshop
from relucid.studies.measurements import TuningLimits
from relucid.studies.referee import Referee, first_that

# Shares of the work: for each training, and what has been spent when a stage begins no new candidate.
_PILOT, _LONG_TRAINING, _SHORT_TRAINING = 0.04, 0.3, 0.02
_UNTRAINED_END, _SEARCH_END = 0.15, 0.75
# Shares of the clock's time, by which the search and the confirmation must have ended.
_SEARCH_DEADLINE, _CONFIRMATION_DEADLINE = 0.7, 0.85

_CAUTION = 0.85  # of the allowed loss is used in choosing, so that the choice is likely to be confirmed
# The shares of it that training aims to use: at first, and if the result fails on the unseen data.
_FIRST_AIM, _CAUTIOUS_AIM = 0.5, 0.0
_MOST_FINALISTS, _MOST_PILOTS = 3, 3
_LEAST_STEPS = 50
_MOST_STEPS_PER_SAMPLE = 0.5  # about 60 passes over the data

_UNTRAINED = "prune-units", "prune-correlation", "low-rank", "prune-weights", "dropout"
_AMOUNTS = 0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05
_STABILIZE = MethodStep("stabilize", 0.5)
_CUTS = 0.94, 0.875, 0.75, 0.5
_SIZES = (  # at which a network is stabilized, from the smallest up; None is its own
    *(MethodStep("prune-units", cut) for cut in _CUTS),
    None,
    *(MethodStep("widen", share) for share in (0.5, 0.75, 0.875)),
)
_LEAST_SPARE = 0.2  # of the units; a network that cannot lose so many is first tried with more
_ROOMY = 0.97  # a network that leaves so few queries to search does not need more units


def can_train() -> bool:
    return is_installed("torch")


@dataclass(eq=False)
class Tuner:
    """`settings` has the seed, and the radius to train at."""

    workshop: Workshop
    referee: Referee
    limits: TuningLimits
    allowance: Allowance
    settings: Settings
    finalists: int = field(default=0, init=False)  # that were tried on the unseen data
    was_cut_short: bool = field(default=False, init=False)
    _base: Candidate | None = field(default=None, init=False)  # of the long training

    def run(self) -> Candidate:
        """The choice, which is the original if nothing beats it."""
        clock, seconds = self.allowance.clock, self.allowance.clock.remaining
        self.allowance.clock = clock.part(_SEARCH_DEADLINE * seconds)
        confirmation = clock.part(_CONFIRMATION_DEADLINE * seconds)
        try:
            self._search()
        except OutOfTime:
            self.was_cut_short = True
        self.allowance.clock = confirmation
        try:
            return self._confirmed()
        except OutOfTime:
            self.was_cut_short = True
            return self.workshop.original
        finally:
            self.allowance.clock = clock

    def _confirmed(self) -> Candidate:
        while self.finalists < _MOST_FINALISTS and (best := self._best()):
            self.finalists += 1
            if self.referee.confirms(best):
                return best
            if best.is_too_strong and self._base and not self.was_cut_short:
                base, self._base = self._base, None
                self._stabilized(base, _LONG_TRAINING / 2, _CAUTIOUS_AIM)
        return self.workshop.original

    def _best(self) -> Candidate | None:
        best, its_trial = None, None
        for each in self.workshop.made.values():
            if each.trial and not each.objection and (its_trial is None or each.trial.beats(its_trial)):
                best, its_trial = each, each.trial
        return best

    def _search(self) -> None:
        """Training gains most, so it comes before the other candidates' trials, which can then end early."""
        original = self.workshop.original
        amounts, smaller = dict[str, float](), dict[str, Candidate]()
        for method in _UNTRAINED:
            if not (amounts and self.allowance.has_spent(_UNTRAINED_END)):
                smaller[method], amounts[method] = self._strongest(original, method)
        spare = amounts["prune-units"]  # the share of the units that can go with no training
        if can_train():
            self._train(spare)
        methods = sorted((method for method in amounts if amounts[method]), key=lambda method: _size(smaller[method]))
        waiting = [smaller[method] for method in methods]
        for first, second in itertools.permutations(methods[:2], 2):
            if self._has_work_left():
                half = self._untrained(original, MethodStep(first, amounts[first] / 2))
                waiting.append(self._strongest(half, second)[0] if half.model else half)
        if can_train():
            waiting += self._retrained(spare)
        if original.misfit(self.limits):  # quantizing it may be enough
            waiting.append(original)
        for candidate in sorted((each for each in waiting if not each.objection), key=_size):
            may_overspend = original.misfit(self.limits) or not self.allowance.has_spent(1)
            if self._has_work_left() or (may_overspend and not self._best()):
                self._judge(self._finished(candidate))

    def _has_work_left(self) -> bool:
        return not self.allowance.has_spent(_SEARCH_END)

    def _made(self, parent: Candidate, steps: Sequence[MethodStep], settings: Settings) -> Candidate:
        """A candidate, dropped if it is not accurate enough."""
        candidate = self.workshop.make(parent, steps, settings)
        is_accurate = self.limits.keeps_accuracy(self.workshop.original.accuracy, candidate.accuracy, _CAUTION)
        if not (is_accurate or candidate.objection):
            candidate.objection, candidate.is_too_strong = "it loses too much accuracy", True
        return candidate

    def _untrained(self, parent: Candidate, step: MethodStep) -> Candidate:
        return self._made(parent, [step], Settings(self.settings.seed, refit=step.method not in ("low-rank", "widen")))

    def _strongest(self, parent: Candidate, method: str) -> tuple[Candidate, float]:
        """The largest amount of a method that keeps enough accuracy, and its result. It is 0 for the parent itself."""
        tried: dict[int, Candidate] = {}

        def passes(rung: int) -> bool:
            tried[rung] = self._untrained(parent, MethodStep(method, _AMOUNTS[rung]))
            return not tried[rung].is_too_strong

        rung = first_that(passes, len(_AMOUNTS))
        for other in (tried[each] for each in tried.keys() - {rung}):
            other.objection = other.objection or "a stronger one is accurate enough"
        if rung in tried and _size(tried[rung]) == _size(parent):
            tried[rung].objection = "it removes nothing"
        return (tried[rung], _AMOUNTS[rung]) if rung in tried and not tried[rung].objection else (parent, 0.0)

    def _train(self, spare: float) -> None:
        """Short trainings find the size that suits `stabilize`, and then that one gets a long training."""
        rung = sum(cut > spare for cut in _CUTS) if spare >= _LEAST_SPARE else _SIZES.index(None) + 1
        while rung > 0 and not self._fits(rung):
            rung -= 1
        pilots: dict[Candidate, int] = {}  # with their rungs
        while len(pilots) < _MOST_PILOTS and (pilot := self._stabilized(self._at_size(rung), _PILOT, _FIRST_AIM)):
            pilots[pilot] = rung
            beside = rung + (-1 if _has_room_to_spare(pilot) else 1)
            if beside not in range(len(_SIZES)) or beside in pilots.values() or not self._fits(beside):
                break
            rung = beside
        best = self._best()
        self._base = self._at_size(pilots.get(best, rung) if best else rung)
        trained = self._stabilized(self._base, _LONG_TRAINING, _FIRST_AIM)
        if trained and not (trained.objection or self.limits.bits) and self._has_work_left():
            self._judge(self._finished(self._strongest(trained, "prune-units")[0]))  # some units may now have no use

    def _at_size(self, rung: int) -> Candidate:
        step = _SIZES[rung]
        return self._untrained(self.workshop.original, step) if step else self.workshop.original

    def _fits(self, rung: int) -> bool:
        """Whether a network of this size can be made, and can meet the limits on its file."""
        base = self._at_size(rung)
        if not self._can_build_on(base):
            return False
        is_limited = min(self.limits.size, self.limits.latency) < math.inf
        return not (is_limited and self._finished(base).misfit(self.limits))

    def _can_build_on(self, parent: Candidate) -> bool:
        return parent.model is not None or parent is self.workshop.original

    def _training(self, parent: Candidate, share: float) -> Settings | None:
        """The settings for a training that takes this share of the work, or None if that is too little for any."""
        if not self._can_build_on(parent):
            return None
        steps = int(share * self.allowance.work / self.workshop.work_of_step(parent))
        most = int(share / _LONG_TRAINING * _MOST_STEPS_PER_SAMPLE * self.workshop.training_samples)
        return replace(self.settings, steps=min(steps, max(most, 4 * _LEAST_STEPS))) if steps >= _LEAST_STEPS else None

    def _stabilized(self, base: Candidate, share: float, aim: float) -> Candidate | None:
        """A judged candidate, trained on boxes as large as this share of the allowed loss permits."""
        if self.limits.bits:  # `quantize` trains on for a third as long, or with one bit for twice as long
            share /= 3 if self.limits.bits == 1 else 4 / 3
        if (settings := self._training(base, share)) is None:
            return None
        least = (self.workshop.original.accuracy - aim * self.limits.accuracy_loss) / 100
        settings = replace(settings, least_accuracy=least)
        if self.limits.bits:
            return self._judge(self._made(base, [_STABILIZE, MethodStep("quantize")], self._quantizing(settings)))
        return self._judge(self._finished(self._made(base, [_STABILIZE], settings)))

    def _retrained(self, spare: float) -> list[Candidate]:
        """Smaller networks than pruning alone gives: a distilled one, and one that dropout has prepared for pruning."""
        original, found = self.workshop.original, list[Candidate]()
        if (settings := self._training(original, _SHORT_TRAINING)) is None:
            return []
        settings = replace(settings, epsilon=None)
        for amount in ((1 + spare) / 2, (1 + 3 * spare) / 4):
            if self._has_work_left() and all(each.objection for each in found):
                found.append(self._made(original, [MethodStep("distill", amount)], settings))
        if self._has_work_left():
            prepared = self._made(original, [MethodStep("dropout-train", 0.1)], settings)
            found.append(prepared if prepared.objection else self._strongest(prepared, "prune-units")[0])
        return found

    def _quantizing(self, settings: Settings) -> Settings:
        return replace(settings, bits=self.limits.bits or 8, activations="static", per_channel=True)

    def _finished(self, candidate: Candidate) -> Candidate:
        """Quantized as was asked, or else with 8-bit weights if its file is too large."""
        plain, quantize = Settings(self.settings.seed), [MethodStep("quantize")]
        if not self._can_build_on(candidate):
            return candidate
        if self.limits.bits == 1:  # which takes training
            training = self._training(candidate, _SHORT_TRAINING)
            plain = replace(plain, steps=training.steps if training else _LEAST_STEPS)
        if self.limits.bits:
            return self._made(candidate, quantize, self._quantizing(plain))
        return self._made(candidate, quantize, plain) if candidate.size > self.limits.size else candidate

    def _judge(self, candidate: Candidate) -> Candidate:
        if not (candidate.objection or candidate.trial or candidate is self.workshop.original):
            candidate.objection = candidate.misfit(self.limits)
            if not candidate.objection:
                self.referee.race(candidate, self._best())
        return candidate


def _size(candidate: Candidate) -> tuple[int, int]:
    return candidate.units, candidate.parameters


def _has_room_to_spare(pilot: Candidate) -> bool:
    """Whether nearly every query takes about as little as the typical one, so that only a smaller size could gain."""
    if pilot.trial is None or pilot.objection:
        return False
    quick = sum(cost <= 3 * pilot.trial.median_seconds for cost in pilot.trial.costs)
    return quick >= _ROOMY * len(pilot.trial.costs) and not pilot.trial.counts["undecided"]
