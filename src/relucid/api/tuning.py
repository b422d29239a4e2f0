"""Choosing a reduction automatically."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Unpack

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
from relucid.api.trials import Trial, contents_of, limited_training, model_name, portable, timing_workers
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
from relucid.spec.classes import Classes
from relucid.studies import charts
from relucid.studies.pages import page
from relucid.studies.predictors import Images
from relucid.studies.rows import Timing
from relucid.studies.tuner import MOST_QUERIES, AllowedLosses, Candidate, HeadToHead, Tuner, can_train

DEFAULT_SECONDS = 540.0
_QUERIES_IN_THE_LIMIT = 100  # by default, a query may take this small a part of the whole time
_HELD_OUT = 0.4  # of a set that has no test part
_LEAST_TEST_SAMPLES = 20
_BATCH = 256


class TuneOptions(SearchOptions, DataOptions, total=False):
    """Further keyword arguments of `tune`: `DataOptions`, and `SearchOptions` with a timeout for the whole."""


@dataclass(frozen=True)
class Tuning:
    """`confirmation` compares `chosen` with the original on data and queries that played no part in the search."""

    model: onnx.ModelProto = field(repr=False)
    original: Candidate
    chosen: Candidate  # the original, if nothing beat it within the limits
    confirmation: HeadToHead
    candidates: tuple[Candidate, ...] = field(repr=False)
    epsilon: float
    query_timeout: float
    measure: str  # "accuracy", or with no labels "agreement" with the original
    samples: int  # that it was confirmed on
    remarks: tuple[str, ...]
    seconds: float
    network: Path
    report: Path

    @property
    def is_reduced(self) -> bool:
        return self.chosen is not self.original

    @property
    def reasons(self) -> tuple[str, ...]:
        """Each different closing sentence of the unseen queries, after their number and their verdict."""
        timings = self.confirmation.original.timings
        if self.is_reduced:
            timings += self.confirmation.reduced.timings
        return tally((timing.verdict, generalised(timing.reason)) for timing in timings)

    @property
    def summary(self) -> str:
        if not self.is_reduced:
            return "No reduction within the limits proved quicker to verify, so the original is kept."
        before, after = self.confirmation.original, self.confirmation.reduced
        return (
            f"The choice is {self.chosen.description}. On unseen queries at epsilon {self.epsilon:g} it is verified "
            f"{short(self.confirmation.speed_up)} times as fast. Its {self.measure} goes from {before.accuracy:.2f}% "
            f"to {after.accuracy:.2f}%, and the certified share from {before.certified:.1%} to {after.certified:.1%}."
        )


def _labelled(samples: Samples, network: Network) -> Samples:
    """With no labels, the classes that the original gives are the ones to keep."""
    if samples.labels is not None:
        return samples
    batches = np.array_split(np.arange(len(samples.values)), math.ceil(len(samples.values) / _BATCH))
    scores = (network.variables["Y"].read(network.graph.evaluate(rows_of(samples, each).T)) for each in batches)
    return replace(samples, labels=np.concatenate([each.argmax(axis=0) for each in scores]))


def _split(data: Data, seed: int) -> tuple[Samples, Samples, Samples]:
    """For training, for choosing and for confirming. The last two are shuffled, as their first samples are queried."""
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
    low, high = map(float, around.value_range)
    return Images(
        np.array([each.original.inputs for each in defences]), labels, (low, high), reading.normalisation(network)
    )


def _unchanged(model: Path | bytes, reducer: Reducer) -> onnx.ModelProto:
    if is_rlv(model):
        return reducer.original.model
    return onnx.load_from_string(contents_of(model))


def _remarks(tuner: Tuner) -> Iterator[str]:
    if not can_train():
        yield "Fine-tuning gains far more than the other methods, and needs PyTorch (pip install torch)."
    if tuner.was_cut_short:
        yield "Time ran out before the search ended; a longer --timeout may find more."
    if tuner.finalists > 1:
        yield f"{tuner.finalists} finalists were tried on the unseen data, so it had a small part in the choice."


def tune(
    network: NetworkLike,
    data: InputLike,
    *,
    max_accuracy_loss: float,
    out: PathLike = "relucid-tune",
    epsilon: float | None = None,
    labels: ArrayLike | None = None,
    max_certified_loss: float = 0.0,
    query_timeout: float | None = None,
    value_range: tuple[float, float] = (0, 1),
    seed: int = 0,
    on_status: Callable[[str, float], None] | None = None,
    **options: Unpack[TuneOptions],
) -> Tuning:
    """Find the reduction of a classifier whose robustness is quickest to verify, and write it with a report.

    Args:
        network: A path or an `onnx.ModelProto`.
        data: As for `reduce`. Half of its test set is for choosing, and the other half for confirming.
        max_accuracy_loss: In percentage points, as is `max_certified_loss`.
        out: The folder for tuned.onnx and report.html.
        epsilon: The queries' radius. By default, the least at which bounds alone settle at most a third of them.
        query_timeout: Seconds for each query; by default, a hundredth of `timeout`.
        on_status: Called with a few words on the present stage, and the share of the time that is spent.
        options: See `DataOptions` and `SearchOptions`. The `timeout` is for the whole, and is 540 seconds by default.
    """
    reading, others = Reading.split(options)
    search = Options(**others)
    epsilon = None if epsilon is None else float(one_number(epsilon, "epsilon"))
    total = search.timeout_or(DEFAULT_SECONDS)
    budget = Budget(total)
    each = float(f"{total / _QUERIES_IN_THE_LIMIT:.2g}") if query_timeout is None else query_timeout
    settings = Settings(seed, epsilon)
    if not (0 <= max_accuracy_loss <= 100 and 0 <= max_certified_loss <= 100):
        raise InputError("a loss is in percentage points, from 0 to 100")
    if not 0 < each <= total / 5 < math.inf:
        raise InputError("the timeout must be above 0 and finite, and that for a query at most a fifth of it")
    model, loaded = portable(network), reading.named(load_network(network))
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

    def status(text: str) -> None:
        if on_status:
            on_status(text, 1 - budget.remaining / total)

    def solve(
        candidate: onnx.ModelProto | None, images: Images, count: int
    ) -> AbstractContextManager[Iterator[Timing]]:
        own = model if candidate is None else portable(candidate)
        ask = partial(robust, value_range=value_range, **reading.of_model)
        pairs = zip(images.inputs[:count], images.labels.tolist(), strict=False)
        trials = [Trial(own, partial(ask, input=x, label=names[label], epsilon=radius), each) for x, label in pairs]
        return workers.outputs(trials)

    try:
        status("choosing epsilon")
        radius = choosing.telling_epsilon(loaded, budget) if epsilon is None else epsilon
        limits = AllowedLosses(max_accuracy_loss, max_certified_loss, total)
        tuner = Tuner(reducer, held_back, choosing, confirming, radius, solve, limits, budget, seed, status)
        with workers, limited_training(search.cores, can_train()):
            chosen, confirmation = tuner.run()
    except OutOfTime:
        raise InputError("the time ran out before the original was measured; raise --timeout") from None

    result = Tuning(
        model=_unchanged(model, reducer) if chosen is tuner.original else chosen.model,
        original=tuner.original,
        chosen=chosen,
        confirmation=confirmation,
        candidates=tuple(tuner.candidates.values()),
        epsilon=radius,
        query_timeout=each,
        measure="agreement" if given.test.labels is None else "accuracy",
        samples=len(unseen.values),
        remarks=tuple(_remarks(tuner)),
        seconds=total - budget.remaining,
        network=tuned,
        report=report,
    )
    pictures = {"times": charts.before_and_after(confirmation.original.timings, confirmation.reduced.timings)}
    text = page("tuning.html", pictures, tuning=result, limits=limits, model=model_name(model), engine=search.engine)
    write_together({tuned: result.model.SerializeToString(), report: text})
    return result
