"""Robustness over a data set."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn, Unpack

from numpy.typing import ArrayLike

from relucid.api.classifier import as_classifier, with_normalised_witness
from relucid.api.inputs import InputLike
from relucid.api.loading import NetworkLike, origin
from relucid.api.noise import Defence, Noise, NoiseOptions
from relucid.api.numbers import as_decimal
from relucid.api.options import Options
from relucid.api.verification import UNSTARTED
from relucid.api.workers import Workers, why_lost
from relucid.core.budget import Budget
from relucid.core.errors import InputError, located
from relucid.core.result import Result, no_truth_value
from relucid.core.summaries import generalised, tally
from relucid.formats.samples import Samples
from relucid.graph.network import Network
from relucid.search.heuristics import SOME_INPUTS
from relucid.spec.classes import Classes, Label
from relucid.spec.classifier import Neighbourhood
from relucid.spec.formula import Number

DEFAULT_SECONDS_PER_SAMPLE = 60.0


@dataclass(frozen=True)
class SampleResult:
    index: int  # in the data set
    label: Label  # the class that was defended, by the model's own name for it
    predicted: Label  # with no noise
    result: Result

    @property
    def holds(self) -> bool | None:
        return self.result.holds

    def __bool__(self) -> NoReturn:
        raise no_truth_value(self, ".holds")


@dataclass(frozen=True)
class RobustnessReport:
    """The three shares add up to 1. `misclassified` is the share that is wrong with no noise at all."""

    samples: tuple[SampleResult, ...]
    seconds: float
    arithmetic: str  # what the proofs cover, as in a Result

    @property
    def holds(self) -> bool | None:
        """True if every sample is certified, False if any is attacked, and otherwise None."""
        if self.attacked:
            return False
        return None if self.undecided else True

    def __bool__(self) -> NoReturn:
        raise no_truth_value(self, ".holds or .certified")

    @property
    def rests_on_tolerances(self) -> bool:
        return any(sample.result.rests_on_tolerances for sample in self.samples)

    @property
    def reasons(self) -> tuple[str, ...]:
        """Each different closing sentence of the samples, after their number and their verdict."""
        return tally((sample.result.verdict, generalised(sample.result.reason)) for sample in self.samples)

    def _share(self, *verdicts: str) -> float:
        return sum(sample.result.verdict in verdicts for sample in self.samples) / len(self.samples)

    @property
    def certified(self) -> float:
        return self._share("unsat")

    @property
    def attacked(self) -> float:
        return self._share("sat")

    @property
    def undecided(self) -> float:
        return self._share("unknown", "timed-out")

    @property
    def misclassified(self) -> float:
        return sum(sample.label != sample.predicted for sample in self.samples) / len(self.samples)


@dataclass(frozen=True)
class _Sample:
    index: int
    position: int  # of the score of the class to defend
    label: Label
    predicted: Label
    alone: Samples  # a view of its one row

    def answered(self, result: Result) -> SampleResult:
        return SampleResult(self.index, self.label, self.predicted, result)

    def lost(self, error: BaseException) -> SampleResult:
        return self.answered(Result("unknown", why_lost(error), 0.0))


def _check(
    network: Network, around: Neighbourhood, epsilon: Number, target: int | None, sample: _Sample, options: Options
) -> SampleResult:
    defence = Defence.of(network, around, sample.alone, 0, sample.position, target)
    return sample.answered(options.run(partial(defence.decision, network, epsilon, options), UNSTARTED))


def robust_dataset(
    network: NetworkLike,
    data: InputLike,
    epsilon: Number,
    *,
    labels: ArrayLike | None = None,
    limit: int | None = None,
    on_sample: Callable[[SampleResult, int], None] | None = None,
    **options: Unpack[NoiseOptions],
) -> RobustnessReport:
    """Run `robust` on every sample, for 60 seconds each unless `timeout` says otherwise.

    Each sample defends its label, or with no labels the class that the network gives it. Samples whose label is the
    `target` are left out.

    Args:
        data: An array of inputs; an IDX, .npz, .npy or CSV file; or a folder of IDX files or of images by class.
        labels: The classes of an array's inputs, by the model's own names for them.
        limit: Take only the first so many samples.
        on_sample: Called with each finished sample and the number of samples in all.
    """
    noise, reading, settings = Noise.split(options)
    if limit is not None and limit < 1:
        raise InputError("the limit must be at least 1")
    as_decimal(epsilon, "epsilon", least=0)
    loaded = as_classifier(network, data, reading, settings, Budget())
    around, target, names = noise.around(loaded, reading), noise.target_in(loaded), Classes.of(loaded).names
    samples = reading.samples(data, loaded, noise.value_range, labels)

    def sample(index: int) -> _Sample:
        label = None if samples.labels is None else int(samples.labels[index])
        with origin(data), located(f"sample {index}"):
            own = Defence.of(loaded, around, samples, index, label, target)
        predicted = names[own.original.outputs.argmax()]
        return _Sample(index, own.label, names[own.label], predicted, samples.take(slice(index, index + 1)))

    # Looking at every sample first means that a bad one is refused at once.
    first_samples = [sample(index) for index in range(len(samples.values))[:limit]]
    chosen = [each for each in first_samples if each.position != target]
    if not chosen:
        raise InputError(f"every sample is of the target class, {noise.target}")
    settings = replace(settings, timeout=settings.timeout_or(DEFAULT_SECONDS_PER_SAMPLE))
    check = partial(_check, loaded, around, epsilon, target)
    started, results = time.perf_counter(), []
    needs_bisection = around.may_change.sum() <= SOME_INPUTS
    with Workers(check, _Sample.lost, settings, needs_bisection) as workers, workers.outputs(chosen) as finished:
        for each in finished:
            results.append(replace(each, result=with_normalised_witness(each.result, reading, loaded)))
            if on_sample:
                on_sample(results[-1], len(chosen))
    return RobustnessReport(tuple(results), time.perf_counter() - started, loaded.arithmetic)
