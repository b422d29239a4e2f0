"""Choosing a reduction automatically."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import onnx
from numpy.typing import ArrayLike

from relucid.api.classifier import robust
from relucid.api.inputs import DataOptions, InputLike, Reading
from relucid.api.loading import NetworkLike, is_rlv, load_network, origin, refuse_whole_inputs
from relucid.api.noise import Defence, Noise
from relucid.api.numbers import one_number
from relucid.api.options import Options, SearchOptions
from relucid.api.reduction import as_data
from relucid.api.trials import (
    Trial,
    contents_of,
    counted_robustness,
    limited_training,
    model_name,
    portable,
    timing_workers,
)
from relucid.api.workers import Workers
from relucid.core.budget import Budget
from relucid.core.errors import InputError, OutOfTime
from relucid.core.summaries import generalised, tally
from relucid.core.text import short
from relucid.formats.files import PathLike
from relucid.formats.outputs import check_not_an_input, make_folder, write_together
from relucid.formats.samples import Samples, files_of_data
from relucid.graph.network import Network
from relucid.reduction.data import Data, rows_of
from relucid.reduction.methods import Settings
from relucid.reduction.reducer import Reducer
from relucid.search.heuristics import SOME_INPUTS
from relucid.spec.classes import Classes, Label
from relucid.studies import charts
from relucid.studies.candidates import Allowance, Candidate, Workshop
from relucid.studies.measurements import HeadToHead, TuningLimits
from relucid.studies.pages import page
from relucid.studies.referee import MOST_QUERIES, Answers, Images, Referee, telling_epsilon
from relucid.studies.rows import Timing
from relucid.studies.speed_ups import interval_in_words
from relucid.studies.tuner import Tuner, can_train

DEFAULT_SECONDS = 540.0
WORK_PER_SECOND = 0.5  # of the time limit, by default, so that a machine may be half as fast before it is cut short
_QUERIES_IN_THE_LIMIT = 100  # by default, a query may take this small a part of the whole time
_HELD_OUT = 0.4  # of a set that has no test part
_LEAST_TEST_SAMPLES = 20
_BATCH = 256


class TuneOptions(SearchOptions, DataOptions, total=False):
    """Further keyword arguments of `tune`: `DataOptions`, and `SearchOptions` with a timeout for the whole."""


@dataclass(frozen=True)
class Tuning:
    """The network that `tune` chose, and how it compares with the original.

    Attributes:
        model: The chosen network, as an ONNX model.
        original, chosen: Two of the `candidates`. The original is chosen if nothing beat it within the limits.
        confirmation: Their accuracies, times and verdicts on data and queries that played no part in the search.
        epsilon, query_timeout: The radius and the time limit of each query.
        measure: "accuracy", or with no labels "agreement" with the original.
        samples: How many that was confirmed on.
        work: The nominal seconds of the search and the confirmation.
        was_cut_short: Whether the `timeout` ended the work, so that another run may choose otherwise.
        latencies: The seconds for one input in onnxruntime, before and after.
        network, report: The paths of tuned.onnx and report.html.
    """

    model: onnx.ModelProto = field(repr=False)
    original: Candidate
    chosen: Candidate
    confirmation: HeadToHead
    candidates: tuple[Candidate, ...] = field(repr=False)
    epsilon: float
    query_timeout: float
    measure: str
    samples: int
    remarks: tuple[str, ...]
    seconds: float
    work: float
    was_cut_short: bool
    latencies: tuple[float, float]
    network: Path
    report: Path

    @property
    def is_reduced(self) -> bool:
        """Whether the choice is another network than the original."""
        return self.chosen is not self.original

    @property
    def reasons(self) -> tuple[str, ...]:
        """Each different `reason` of the unseen queries, after their number and their verdict."""
        timings = self.confirmation.original.timings
        if self.is_reduced:
            timings += self.confirmation.reduced.timings
        return tally((timing.verdict, generalised(timing.reason)) for timing in timings)

    @property
    def summary(self) -> str:
        """The choice and its figures, in a few sentences."""
        if not self.is_reduced:
            return "No candidate met the limits and proved better, so the original is kept."
        comparison, before, after = self.confirmation, self.confirmation.original, self.confirmation.reduced
        return (
            f"The choice is {self.chosen.description}. On {comparison.queries} unseen queries at epsilon "
            f"{self.epsilon:g} it is verified {short(comparison.speed_up)} times as fast in total "
            f"({interval_in_words(comparison.interval)}), and {short(comparison.median_speed_up)} times on the median "
            f"query. Its {self.measure} goes from {before.accuracy:.2f}% to {after.accuracy:.2f}%, and what is "
            f"certified from {before.in_words('certified')} to {after.in_words('certified')}."
        )


def _labelled(samples: Samples, network: Network) -> Samples:
    """The samples, with the classes that the network gives them if they have no labels."""
    if samples.labels is not None:
        return samples
    batches = np.array_split(np.arange(len(samples.values)), math.ceil(len(samples.values) / _BATCH))
    scores = (network.variables["Y"].read(network.graph.evaluate(rows_of(samples, each).T)) for each in batches)
    return replace(samples, labels=np.concatenate([each.argmax(axis=0) for each in scores]))


def _split(data: Data, seed: int) -> tuple[Samples, Samples, Samples]:
    """The samples for training, for choosing and for confirming.

    The last two are shuffled, since only their first samples are queried.
    """
    order, training = np.random.default_rng(seed).permutation(len(data.test.values)), data.training
    if data.training is data.test:
        order, rest = np.split(order, [int(_HELD_OUT * len(order))])
        training = data.training.take(rest)
    if len(order) < _LEAST_TEST_SAMPLES:
        least = f"{_LEAST_TEST_SAMPLES / _HELD_OUT:g} samples, or a test set of {_LEAST_TEST_SAMPLES}"
        raise InputError(f"choosing and confirming need at least {least}")
    return training, data.test.take(order[::2]), data.test.take(order[1::2])


def _images(network: Network, reading: Reading, samples: Samples, noise: Noise) -> Images:
    assert samples.labels is not None
    asked, around, labels = reading.as_asked(network), noise.around(network, reading), samples.labels[:MOST_QUERIES]
    defences = [Defence.of(asked, around, samples, index, int(label), None) for index, label in enumerate(labels)]
    return Images(np.array([each.original.inputs for each in defences]), labels)


@dataclass(frozen=True, eq=False)
class _Solver:
    """The `Solver` of a `Referee`. `options` are those of `robust` that say how to read the model and its inputs."""

    original: Path | bytes
    workers: Workers[Trial, Timing]
    names: Sequence[Label]
    options: dict[str, Any]
    query_timeout: float
    allowance: Allowance

    def _model(self, model: onnx.ModelProto | None) -> Path | bytes:
        return self.original if model is None else portable(model)

    @contextmanager
    def count(
        self, model: onnx.ModelProto | None, images: Images, epsilon: float, depth: float
    ) -> Iterator[Iterator[Timing]]:
        ask = partial(counted_robustness, epsilon=epsilon, limit=depth * self.query_timeout, **self.options)
        own, clock, pairs = self._model(model), self.allowance.clock, zip(images.inputs, images.labels, strict=True)

        def within_the_time(timing: Timing) -> Timing:
            clock.check()
            return replace(timing, timeout=self.query_timeout)

        trials = [Trial(own, partial(ask, input=x, position=int(label)), clock.remaining) for x, label in pairs]
        with self.workers.outputs(trials) as timings:
            yield map(within_the_time, timings)

    def time(self, models: Sequence[onnx.ModelProto | None], images: Images, epsilon: float) -> Answers:
        ask, own = partial(robust, epsilon=epsilon, **self.options), list(map(self._model, models))
        asks = [partial(ask, input=x, label=self.names[at]) for x, at in zip(images.inputs, images.labels, strict=True)]
        return self.workers.outputs([Trial(model, each, self.query_timeout) for each in asks for model in own])


def _unchanged(model: Path | bytes, reducer: Reducer) -> onnx.ModelProto:
    if is_rlv(model):
        return reducer.original.model
    return onnx.load_from_string(contents_of(model))


def _remarks(
    tuner: Tuner, chosen: Candidate, confirmation: HeadToHead, latencies: tuple[float, float]
) -> Iterator[str]:
    limits = tuner.limits
    if not can_train():
        yield "Fine-tuning gains far more than the other methods, and needs PyTorch (pip install torch)."
    if tuner.was_cut_short:
        yield "The clock cut the search short, so another run may choose otherwise; give a longer --timeout."
    if tuner.referee.has_untimed_queries:
        yield f"The clock left time for only {confirmation.queries} of the timed queries; give a longer --timeout."
    if tuner.finalists > 1:
        yield f"{tuner.finalists} finalists were tried on the unseen data, so it had a small part in the choice."
    if misfit := chosen.misfit(limits):
        yield f"The file that was written does not meet the limits: {misfit}."
    elif latencies[1] > limits.latency * latencies[0] and chosen.model:
        yield "It meets the limit on latency by a count of its operations, but not as measured on this machine."
    if not limits.keeps_certified(confirmation):
        yield "It kept enough of the certified share by counted work, but not in the timed queries."


def _time_and_work(
    timeout: float | None, work: float | None, query_timeout: float | None
) -> tuple[float, float, float]:
    """The seconds for the whole, the work, and the seconds for each query. Each gives the next its default."""
    if work is None:
        timeout = DEFAULT_SECONDS if timeout is None else timeout
        work = WORK_PER_SECOND * timeout
    if not 0 < work < math.inf or (timeout is not None and not 0 < timeout < math.inf):
        raise InputError("the timeout and the work must be above 0 and finite")
    planned = work / WORK_PER_SECOND
    each = float(f"{planned / _QUERIES_IN_THE_LIMIT:.2g}") if query_timeout is None else query_timeout
    if not 0 < each <= planned / 5:
        raise InputError("the timeout for a query must be above 0, and at most a fifth of the whole (twice the work)")
    return math.inf if timeout is None else timeout, work, each


def tune(
    network: NetworkLike,
    data: InputLike,
    *,
    max_accuracy_loss: float,
    out: PathLike = "relucid-tune",
    epsilon: float | None = None,
    labels: ArrayLike | None = None,
    max_certified_loss: float = 0.0,
    max_size: int | None = None,
    max_latency: float | None = None,
    bits: int | None = None,
    work: float | None = None,
    query_timeout: float | None = None,
    value_range: tuple[float, float] = (0, 1),
    seed: int = 0,
    on_status: Callable[[str, float], None] | None = None,
    **options: Unpack[TuneOptions],
) -> Tuning:
    """Find the reduction of a classifier whose robustness is quickest to verify, and write it with a report.

    Args:
        network: A path, an `onnx.ModelProto` or a `torch.nn.Module`.
        data: As for `reduce`. Half of its test set is for choosing, and the other half for confirming.
        max_accuracy_loss: In percentage points, as is `max_certified_loss`.
        out: The folder for tuned.onnx and report.html.
        epsilon: The queries' radius. By default, the least at which bounds alone settle at most a third of them.
        max_size: Of the file, in bytes.
        max_latency: Of one run, as a multiple of the original's.
        bits: Quantize the weights and activations to so many.
        work: How much to do, in seconds of a typical core. It is counted, so the machine's load changes no choice.
            By default it is half of `timeout`.
        query_timeout: Seconds for each query; by default, a fiftieth of `work`.
        on_status: Called with a few words on the present stage, and the share of the work that is done.
        options: See `DataOptions` and `SearchOptions`. The `timeout` is for the whole, and only cuts the work short.
            It is 540 seconds, unless `work` is given.
    """
    reading, others = Reading.split(options)
    search = Options(**others)
    epsilon = None if epsilon is None else float(one_number(epsilon, "epsilon"))
    started, (total, work, each) = time.monotonic(), _time_and_work(search.timeout, work, query_timeout)
    allowance, settings = Allowance(work, Budget(total)), Settings(seed, epsilon, 8 if bits is None else bits)
    size, latency = (math.inf if limit is None else limit for limit in (max_size, max_latency))
    limits = TuningLimits(max_accuracy_loss, max_certified_loss, size, latency, bits)
    model, loaded = portable(network), reading.to_be_reduced(load_network(network))
    refuse_whole_inputs(loaded, "reduced")
    tuned, report = Path(out, "tuned.onnx"), Path(out, "report.html")
    for path in (tuned, report):
        check_not_an_input(path, (network, *files_of_data(data)))
    given, noise = as_data(data, loaded, reading, value_range, labels, hold_out=False), Noise(value_range=value_range)
    names, normalisation, asked = Classes.of(loaded).names, reading.normalisation(loaded), reading.as_asked(loaded)
    with origin(data):
        training, for_choosing, unseen = (_labelled(part, asked) for part in _split(given, seed))
        choosing, confirming = (_images(loaded, reading, part, noise) for part in (for_choosing, unseen))
    reducer = Reducer(loaded, Data(training, for_choosing).normalised(normalisation))
    held_back = Data(unseen, unseen).normalised(normalisation)
    reducer.check([], settings)
    make_folder(out)
    workers = timing_workers(search, needs_bisection=loaded.graph.input_size <= SOME_INPUTS)

    solver = _Solver(model, workers, names, {"value_range": value_range, **reading.of_model}, each, allowance)

    def status(text: str) -> None:
        if on_status:
            on_status(text, min(allowance.spent / work, 1.0))

    with workers, limited_training(search.cores, can_train()):
        status("choosing epsilon")
        try:
            radius = epsilon or telling_epsilon(solver, choosing, value_range[1] - value_range[0], allowance)
        except OutOfTime:
            raise InputError("the time ran out before the original was measured; raise --timeout") from None
        workshop = Workshop(reducer, allowance, status)
        accuracy = cache(partial(workshop.accuracy_on, held_back))
        referee = Referee(solver, workshop.original, choosing, confirming, accuracy, radius, limits, allowance, status)
        training_radius = float(f"{normalisation.widest(radius):.3g}")
        tuner = Tuner(workshop, referee, limits, allowance, Settings(seed, training_radius))
        chosen = tuner.run()
        confirmation = referee.timed(chosen)
    written = chosen.model or _unchanged(model, reducer)
    latencies = reducer.latencies_with(written)

    result = Tuning(
        model=written,
        original=workshop.original,
        chosen=chosen,
        confirmation=confirmation,
        candidates=tuple(workshop.made.values()),
        epsilon=radius,
        query_timeout=each,
        measure="agreement" if given.test.labels is None else "accuracy",
        samples=len(unseen.values),
        remarks=tuple(_remarks(tuner, chosen, confirmation, latencies)),
        seconds=time.monotonic() - started,
        work=allowance.spent,
        was_cut_short=tuner.was_cut_short,
        latencies=latencies,
        network=tuned,
        report=report,
    )
    pictures = {"times": charts.before_and_after(confirmation.original.timings, confirmation.reduced.timings)}
    text = page(
        "tuning.html",
        pictures,
        tuning=result,
        limits=limits,
        work=work,
        infinity=math.inf,
        model=model_name(model),
        engine=search.engine,
    )
    write_together({tuned: result.model.SerializeToString(), report: text})
    return result
