"""A verdict for each sample of a data set: the reports, running the samples side by side, and robustness."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NoReturn, Protocol, TypeAlias, TypeVar, Unpack

from numpy.typing import ArrayLike

from relucid.api.changes import Changes, RobustOptions
from relucid.api.classifier import as_classifier, with_normalised_witness
from relucid.api.inputs import InputLike
from relucid.api.inquiry import Inquiry
from relucid.api.loading import NetworkLike, origin
from relucid.api.noise import Defence, Noise, Robustness
from relucid.api.options import Options, Runnable
from relucid.api.verification import UNSTARTED
from relucid.api.workers import Workers, why_lost
from relucid.core.budget import Budget
from relucid.core.errors import InputError, located
from relucid.core.result import Result, no_truth_value
from relucid.core.summaries import generalised, tally
from relucid.formats.samples import Samples
from relucid.search.heuristics import SOME_INPUTS
from relucid.spec.classes import Label
from relucid.spec.formula import Number
from relucid.spec.surroundings import Surroundings

DEFAULT_SECONDS_PER_SAMPLE = 60.0


class SampleVerdict:
    """What the results of all kinds of sample have."""

    index: int  # in the data set
    result: Result

    @property
    def holds(self) -> bool | None:
        return self.result.holds

    def __bool__(self) -> NoReturn:
        raise no_truth_value(self, ".holds")


class _HasAnswer(Protocol):
    @property
    def result(self) -> Any: ...


Answered = TypeVar("Answered", bound=_HasAnswer, covariant=True)
Judged = TypeVar("Judged", bound=SampleVerdict, covariant=True)
JobOf: TypeAlias = Callable[[Inquiry, Robustness, Options, Budget], Runnable[Any]]


@dataclass(frozen=True)
class SampleResult(SampleVerdict):
    """One sample of a `RobustnessReport`.

    Attributes:
        index: Its position in the data set.
        label: The class that was defended, by the model's own name for it; None with `max_change`.
        predicted: The class that the model gives it with no noise.
        result: The `Result` of its query.
    """

    index: int
    label: Label | None
    predicted: Label | None
    result: Result


@dataclass(frozen=True)
class DatasetReport(Generic[Judged]):
    """The shares `certified`, `attacked` and `undecided` add up to 1."""

    samples: tuple[Judged, ...]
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
        """Each different `reason` of the samples, after their number and their verdict."""
        return tally((sample.result.verdict, generalised(sample.result.reason)) for sample in self.samples)

    def _share(self, *verdicts: str) -> float:
        return sum(sample.result.verdict in verdicts for sample in self.samples) / len(self.samples)

    @property
    def certified(self) -> float:
        """The share of the samples whose verdict is `unsat`."""
        return self._share("unsat")

    @property
    def attacked(self) -> float:
        """The share whose verdict is `sat`."""
        return self._share("sat")

    @property
    def undecided(self) -> float:
        """The share whose verdict is `unknown` or `timed-out`."""
        return self._share("unknown", "timed-out")


class RobustnessReport(DatasetReport[SampleResult]):
    """What `robust_dataset` found. The shares `certified`, `attacked` and `undecided` add up to 1.

    Attributes:
        samples: A `SampleResult` for each sample.
        seconds, arithmetic: As in a `Result`.
    """

    @property
    def misclassified(self) -> float:
        """The share that is wrong with no noise at all."""
        return sum(sample.label != sample.predicted for sample in self.samples) / len(self.samples)


@dataclass(frozen=True)
class PosedSample(Generic[Answered]):
    """The query of one sample, as a worker is sent it."""

    alone: Samples  # a view of its one row
    answered: Callable[[Result], Answered]
    defended: int | None = None  # the position of a class's score

    def lost(self, error: BaseException) -> Answered:
        return self.answered(Result("unknown", why_lost(error), 0.0))


def first_indices(samples: Samples, limit: int | None) -> range:
    if limit is not None and limit < 1:
        raise InputError("the limit must be at least 1")
    return range(len(samples.values))[:limit]


def _answer(
    pose: Callable[[PosedSample[Answered], Options, Budget], Runnable[Any]],
    sample: PosedSample[Answered],
    options: Options,
) -> Answered:
    return sample.answered(options.run(partial(pose, sample, options), UNSTARTED))


def decide_samples(
    pose: Callable[[PosedSample[Answered], Options, Budget], Runnable[Any]],
    samples: list[PosedSample[Answered]],
    around: Surroundings,
    restated: Callable[[Result], Result],
    on_sample: Callable[[Answered, int], None] | None,
    options: Options,
) -> tuple[tuple[Answered, ...], float]:
    """The samples' verdicts, in order, and the seconds that all took. Each result is `restated` in this process."""
    options = replace(options, timeout=options.timeout_or(DEFAULT_SECONDS_PER_SAMPLE))
    started, verdicts = time.perf_counter(), list[Answered]()
    workers = Workers(partial(_answer, pose), PosedSample.lost, options, around.free_count <= SOME_INPUTS)
    with workers, workers.outputs(samples) as finished:
        for sample, verdict in zip(samples, finished, strict=True):
            verdicts.append(sample.answered(restated(verdict.result)))
            if on_sample:
                on_sample(verdicts[-1], len(samples))
    return tuple(verdicts), time.perf_counter() - started


def _job(
    inquiry: Inquiry, job_of: JobOf, sample: PosedSample[Answered], options: Options, budget: Budget
) -> Runnable[Any]:
    return job_of(inquiry, inquiry.about(sample.alone, 0, sample.defended), options, budget)


def over_samples(
    network: NetworkLike,
    data: InputLike,
    epsilon: Number | None,
    labels: ArrayLike | None,
    limit: int | None,
    on_sample: Callable[[Answered, int], None] | None,
    options: RobustOptions,
    job_of: JobOf,
    record: Callable[[int, Label | None, Label | None, Any], Answered],
) -> tuple[tuple[Answered, ...], float, str]:
    """A job of an `Inquiry` on each sample: a `record` of each answer, the seconds in all, and the arithmetic."""
    changes, others = Changes.split(options)
    noise, reading, settings = Noise.split(others)
    loaded = as_classifier(network, data, reading, settings, Budget(), changes.is_lit)
    inquiry = Inquiry.of(loaded, changes, noise, reading, epsilon)
    if inquiry.limit is None:
        samples = inquiry.reading.samples(data, loaded, noise.value_range, labels)
    else:
        samples = inquiry.reading.inputs(data, loaded, noise.value_range)

    def sample(index: int) -> PosedSample[Answered]:
        label = None if samples.labels is None else int(samples.labels[index])
        alone = slice(index, index + 1)
        with origin(data), located(f"sample {index}"):
            own = inquiry.about(samples, index, label)
        if not isinstance(own, Defence):
            return PosedSample(samples.take(alone), partial(record, index, None, None))
        classes = own.names[own.label], own.names[own.original.outputs.argmax()]
        return PosedSample(samples.take(alone), partial(record, index, *classes), own.label)

    # Looking at every sample first means that a bad one is refused at once.
    posed = map(sample, first_indices(samples, limit))
    chosen = [each for each in posed if inquiry.target is None or each.defended != inquiry.target]
    if not chosen:
        raise InputError(f"every sample is of the target class, {noise.target}")
    pose, restated = partial(_job, inquiry, job_of), partial(with_normalised_witness, reading=reading, network=loaded)
    return *decide_samples(pose, chosen, inquiry.around, restated, on_sample, settings), loaded.arithmetic


def robust_dataset(
    network: NetworkLike,
    data: InputLike,
    epsilon: Number | None = None,
    *,
    labels: ArrayLike | None = None,
    limit: int | None = None,
    on_sample: Callable[[SampleResult, int], None] | None = None,
    **options: Unpack[RobustOptions],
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
    answers = over_samples(network, data, epsilon, labels, limit, on_sample, options, Inquiry.decision, SampleResult)
    return RobustnessReport(*answers)
