"""Robustness over a data set."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Unpack

from numpy.typing import ArrayLike

from relucid.api.loading import NetworkLike, as_network, origin
from relucid.api.noise import Defence, InputLike, Noise, NoiseOptions, as_samples
from relucid.api.options import Options
from relucid.api.verification import UNSTARTED
from relucid.api.workers import side_by_side, why_lost
from relucid.basics.budget import Budget
from relucid.basics.errors import InputError, located
from relucid.basics.processes import CAN_FORK
from relucid.basics.result import Result
from relucid.formats.samples import Samples
from relucid.model.classifier import Neighbourhood
from relucid.model.formula import Number
from relucid.model.network import Network
from relucid.search.engines import SOME_INPUTS

DEFAULT_SECONDS_PER_SAMPLE = 60.0


@dataclass(frozen=True)
class SampleResult:
    index: int  # in the data set
    label: int  # the class that was defended
    predicted: int  # with no noise
    result: Result


@dataclass(frozen=True)
class RobustnessReport:
    """The three shares add up to 1. `misclassified` is the share that is wrong with no noise at all."""

    samples: tuple[SampleResult, ...]
    seconds: float
    remark: str = ""  # a sentence that says so, if the network is a reduced one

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
    label: int
    predicted: int
    alone: Samples  # a view of its one row

    def answered(self, result: Result) -> SampleResult:
        return SampleResult(self.index, self.label, self.predicted, result)

    def lost(self, error: BaseException) -> SampleResult:
        return self.answered(Result("unknown", why_lost(error), 0.0))


def _check(
    network: Network, around: Neighbourhood, epsilon: Number, target: int | None, sample: _Sample, options: Options
) -> SampleResult:
    defence = Defence.of(network, around, sample.alone, 0, sample.label, target)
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
        labels: The classes of an array's inputs.
        limit: Take only the first so many samples.
        on_sample: Called with each finished sample and the number of samples in all.
    """
    noise, settings = Noise.split(options)
    if limit is not None and limit < 1:
        raise InputError("the limit must be at least 1")
    if labels is not None and isinstance(data, str | os.PathLike):
        raise InputError("labels go with an array; a file brings its own")
    loaded = as_network(network, Budget())
    loaded = settings.in_arithmetic(loaded, loaded.element_type)
    around, samples = noise.around(loaded), as_samples(data, loaded, labels)

    def sample(index: int) -> _Sample:
        label = None if samples.labels is None else int(samples.labels[index])
        with origin(data), located(f"sample {index}"):
            own = Defence.of(loaded, around, samples, index, label, noise.target)
        alone = replace(samples, values=samples.values[index : index + 1], labels=None)
        return _Sample(index, own.label, int(own.original.outputs.argmax()), alone)

    # Looking at every sample first means that a bad one is refused at once.
    chosen = [each for each in map(sample, range(len(samples.values))[:limit]) if each.label != noise.target]
    if not chosen:
        raise InputError(f"every sample is of the target class, {noise.target}")
    # Plain pickling, which is all that a spawned process has, cannot take a loaded network.
    threads = settings.threads if CAN_FORK else 1
    settings = replace(settings, timeout=settings.timeout_or(DEFAULT_SECONDS_PER_SAMPLE), threads=threads)
    check = partial(_check, loaded, around, epsilon, noise.target)
    started, results = time.perf_counter(), []
    needs_bisection = around.may_change.sum() <= SOME_INPUTS
    with side_by_side(check, chosen, settings, _Sample.lost, needs_bisection) as finished:
        for result in finished:
            results.append(result)
            if on_sample:
                on_sample(result, len(chosen))
    return RobustnessReport(tuple(results), time.perf_counter() - started, loaded.labelled(""))
