"""Measuring what reductions do to verification time, and to accuracy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Unpack

import numpy as np
from numpy.typing import ArrayLike

from relucid.api.demonstration import BUNDLE
from relucid.api.inputs import DataOptions, InputLike, Reading
from relucid.api.loading import NetworkLike, load_network, refuse_whole_inputs
from relucid.api.noise import Noise
from relucid.api.numbers import one_number
from relucid.api.options import Options, SearchOptions, split_off
from relucid.api.reduction import as_data
from relucid.api.sweeps import DeltaSweep, EpsilonSweep, Listed, Question, Sweep, rows_for
from relucid.api.trials import Trial, contents_of, limited_training, model_name, portable, timing_workers
from relucid.api.workers import Workers
from relucid.core.errors import InputError, located
from relucid.core.options import Norm
from relucid.formats.files import PathLike, digest
from relucid.formats.outputs import check_not_an_input, make_folder, write_whole
from relucid.formats.samples import files_of_data
from relucid.graph.network import Network
from relucid.reduction.data import Data, rows_of
from relucid.reduction.methods import ReduceOptions, Settings
from relucid.reduction.reducer import Reducer
from relucid.search.heuristics import SOME_INPUTS
from relucid.spec.classes import Label
from relucid.studies.findings import Score, boundary, reasons, scores
from relucid.studies.model_store import ModelStore
from relucid.studies.pages import Setup, study_page
from relucid.studies.rows import ResultsFile, Row, Timing
from relucid.studies.variants import Recipe, Variant, plan

DEFAULT_SECONDS_PER_QUERY = 3.0
_IMAGES = 5
_MOST_RUNS = 5
_BOUNDARY_PATIENCE = 4  # times the limit, for the original's boundary: the whole sweep is laid around it


class StudyOptions(SearchOptions, ReduceOptions, DataOptions, total=False):
    """Further keyword arguments of `study`: those of `reduce`, and `SearchOptions` with a timeout for each query."""


@dataclass(frozen=True)
class Study:
    """What `study` measured.

    Attributes:
        rows: The rows of results.csv.
        scores: For each network, the original first: its `seconds`, `speed_up`, `interval`, `median_speed_up`, `rne`,
            `boundary` and `differences`.
        sweep: The family of queries: "delta", "epsilon" or "instances".
        measure: "accuracy", or with no labels "agreement" with the original.
        samples: How many that was measured on.
        resumed: How many rows were taken from an earlier run.
        results, report: The paths of results.csv and report.html.
    """

    rows: tuple[Row, ...]
    scores: tuple[Score, ...]
    sweep: str
    measure: str
    samples: int
    resumed: int
    results: Path
    report: Path

    @property
    def reasons(self) -> tuple[str, ...]:
        """Each different `reason` of the rows, after their number and their verdict."""
        return reasons(self.rows)


def _data_digest(data: Data, value_range: tuple[float, float]) -> str:
    """Pixels count as they are stored in the default range, and as the network takes them in any other."""
    arrays = []
    for part in (data.training, data.test):
        arrays += [part.values if value_range == (0, 1) else rows_of(part, np.arange(len(part.values))), part.labels]
    return digest(*(np.ascontiguousarray(array).tobytes() for array in arrays if array is not None))


def _reading_settings(reading: Reading, network: Network) -> dict[str, str]:
    """The options for reading data that change a study's queries and are not at their defaults."""
    normalisation, settings = reading.normalisation(network), {}
    if not normalisation.changes_nothing:
        settings["normalisation"] = digest(normalisation.mean.tobytes(), normalisation.std.tobytes())
    if reading.divide_by is not None:
        settings["divide-by"] = repr(float(reading.divide_by))
    if reading.channels is not None:
        settings["channels"] = reading.channels
    if reading.class_names is not None:
        settings["class-names"] = digest(ascii(network.classes).encode())
    return settings


def _checked_values(values: Iterable[float] | None) -> tuple[float, ...]:
    if values is None:
        return ()
    numbers = tuple(sorted({float(one_number(each, "a delta or an epsilon")) for each in values}))
    if not all(map(math.isfinite, numbers)):
        raise InputError("a delta or an epsilon must be a finite number")
    return numbers


class _Bench:
    """Times what the results file does not have yet, and saves each row as it comes."""

    def __init__(
        self,
        file: ResultsFile,
        rows: Iterable[Row],
        options: Options,
        workers: Workers[Trial, Timing],
        on_status: Callable[[str, float], None],
    ) -> None:
        self._file, self._options, self._workers, self._on_status = file, options, workers, on_status
        self._rows = {(row.variant, row.topic): row for row in rows}
        self.timed = 0
        file.rewrite(self._rows.values())

    def forget_others(self, variants: Iterable[Variant]) -> None:
        """A network that was made anew and came out differently must be timed anew."""
        current = {variant.recipe: variant for variant in variants}
        for variant, topic in list(self._rows):
            if variant.recipe in current and current[variant.recipe] != variant:
                del self._rows[variant, topic]
        self._file.rewrite(self._rows.values())

    def rows(self, models: dict[Variant, Path | bytes], questions: Sequence[Question], patience: int = 1) -> list[Row]:
        def limit(question: Question) -> float:
            return patience * self._options.timeout_or(question.timeout or DEFAULT_SECONDS_PER_QUERY)

        pairs = [(variant, question) for variant in models for question in questions]
        missing = [(variant, question) for variant, question in pairs if (variant, question.topic) not in self._rows]
        trials = [Trial(models[variant], question.ask, limit(question), _MOST_RUNS) for variant, question in missing]
        done = len(pairs) - len(missing)
        with self._workers.outputs(trials) as timings:
            for (variant, question), timing in zip(missing, timings, strict=True):
                if timing.verdict == "error" and variant.is_original:
                    raise InputError(f"{question.topic.query}: {timing.reason}")
                self._rows[variant, question.topic] = row = Row(variant, question.topic, timing)
                self._file.append(row)
                self.timed += 1
                done += 1
                place = f"{variant.recipe.name}, {question.topic.query}"
                self._on_status(f"{place}: {done} of {len(pairs)}", done / len(pairs))
        return [self._rows[variant, question.topic] for variant, question in pairs]


def _kind_of_sweep(named: str | None, **given: dict[str, object]) -> str:
    """Each sweep has options of its own, and giving one chooses that sweep."""
    if named not in (None, "delta", "epsilon"):
        raise InputError(f"the sweep is delta or epsilon, not {named!r}")
    causes = {} if named is None else {named: f"the {named} sweep"}
    for kind, own_options in given.items():
        for name, value in own_options.items():
            if value is not None:
                causes[kind] = name
    if len(causes) > 1:
        first, second, *_ = causes.values()
        raise InputError(f"{first} does not go with {second}: a study has one family of queries")
    return next(iter(causes), "delta")


def study(
    network: NetworkLike | None = None,
    *,
    data: InputLike | None = None,
    labels: ArrayLike | None = None,
    out: PathLike = "relucid-study",
    methods: Sequence[str] | None = None,
    amounts: Sequence[float] | None = None,
    bits: Sequence[int] | None = None,
    seeds: Sequence[int] = (0,),
    sweep: Literal["delta", "epsilon"] | None = None,
    label: Label | None = None,
    deltas: Iterable[float] | None = None,
    epsilons: Iterable[float] | None = None,
    images: int | None = None,
    norm: Norm | None = None,
    target: Label | None = None,
    keep_border: int | None = None,
    instances: PathLike | None = None,
    value_range: tuple[float, float] = (0, 1),
    lowest_wins: bool = False,
    restart: bool = False,
    on_status: Callable[[str, float], None] | None = None,
    **options: Unpack[StudyOptions],
) -> Study:
    """Time a family of queries on a network and on its reductions. Rows that `out` already holds are not run again.

    Args:
        network: A path or an `onnx.ModelProto`. By default, the one that `instances` names, or the bundled LeNet.
        data: As for `reduce`. Without it, agreement with the original on random inputs stands in for accuracy.
        out: The folder for results.csv, report.html and the reduced networks.
        methods: Those of `reduce`; "a+b" applies two in turn. By default, prune-weights and dropout, or
            none if the network's activations are quantized, as it cannot be reduced further.
        amounts: Each method is tried at each of these, and at each of `seeds`; "quantize" at each of `bits`.
        sweep: "delta" (the default) asks whether class `label` can lead by each of `deltas`. "epsilon" asks whether
            so many `images` are robust at each of `epsilons`, with `norm`, `target` and `keep_border` as for `robust`.
            By default the values span the original's boundary.
        instances: An instances.csv whose rows are the queries, in place of a sweep.
        restart: Discard the rows that `out` holds.
        on_status: Called with a few words on the present stage, and the share of it that is done.
        options: See `ReduceOptions`, `DataOptions` and `SearchOptions`. The `timeout` is for each query: 3 seconds, or
            that of its row in `instances`.

    Raises:
        InputError: The input is bad, or `out` holds a study of another model, other data or other settings.
    """
    reading, others = Reading.split(options)
    for_reduce, search = split_off(ReduceOptions.__annotations__, others)
    if not 0 < search.timeout_or(1) < math.inf:
        raise InputError("the timeout must be above 0 and finite, since a time-out counts as the limit")
    settings = Settings(**for_reduce)
    status = on_status or (lambda text, share: None)
    recipes = plan([methods] if isinstance(methods, str) else methods, amounts, bits, seeds)
    value_range = float(value_range[0]), float(value_range[1])
    noise = {"norm": norm, "target": target, "keep_border": keep_border}
    kind = _kind_of_sweep(
        sweep,
        delta={"a class": label, "deltas": deltas},
        epsilon={"epsilons": epsilons, "images": images, **noise},
        instances={"instances": instances},
    )
    if instances is not None:
        named, listed = rows_for(network, instances)
        network = named if network is None else network
    elif network is None:
        network = BUNDLE / "lenet.onnx"
        data = BUNDLE / "digits.npz" if data is None else data
    model, loaded = portable(network), reading.to_be_reduced(load_network(network))
    refuse_whole_inputs(loaded, "reduced")
    steps = [step for recipe in recipes for step in recipe.steps]
    hold_out = any(map(settings.learns_from_data, steps))
    samples = None if data is None else as_data(data, loaded, reading, value_range, labels, hold_out)

    family: Sweep
    if kind == "instances":
        family = Listed(loaded, listed)
    elif kind == "delta":
        family = DeltaSweep(loaded, reading, label, _checked_values(deltas), value_range)
    elif samples is None:
        raise InputError("an epsilon sweep needs images (--data)")
    else:
        around = Noise(norm or "inf", target, value_range, keep_border or 0)
        count = _IMAGES if images is None else images
        family = EpsilonSweep(loaded, reading, samples.test, count, _checked_values(epsilons), around)
    reducer = Reducer(loaded, samples and samples.normalised(reading.normalisation(loaded)), family.boxes, lowest_wins)
    if methods is None and loaded.is_quantized:
        recipes = []
    for recipe in recipes:
        reducer.check(recipe.steps, recipe.applied_to(settings))
    assert reducer.data
    original = Variant.of(Recipe(), reducer.before, digest(contents_of(model)))

    store, results, report = ModelStore(Path(out, "models")), Path(out, "results.csv"), Path(out, "report.html")
    queries = [each.folder / each.property for each in listed] if kind == "instances" else []
    for path in (results, report, *map(store.path, recipes)):
        check_not_an_input(path, (network, *files_of_data(data), instances, *queries))
    file = ResultsFile(
        results,
        {
            "model": original.digest,
            "data": _data_digest(reducer.data, (0, 1) if samples is None else value_range),
            "queries": f"{family.name}:{digest(family.identity.encode())}",
            "reduction": digest(repr((settings, lowest_wins)).encode()),
            "engine": search.engine,
            "attack": search.attack,
            "arithmetic": search.arithmetic,
            "timeout": search.timeout and float(search.timeout),
            **({"signed_weights": True} if settings.signed_weights else {}),
            **_reading_settings(reading, loaded),
        },
    )
    earlier = [] if restart else file.read()
    make_folder(store.folder)
    needs_bisection = kind == "instances" or loaded.graph.input_size <= SOME_INPUTS
    with timing_workers(search, needs_bisection) as workers:
        bench = _Bench(file, earlier, search, workers, status)
        bench.forget_others([original])

        status("finding the original's boundary", 0.0)
        turn = boundary(bench.rows({original: model}, family.boundaries(), _BOUNDARY_PATIENCE))
        questions = [*family.boundaries(), *family.questions(turn)]
        reducer.boxes, epsilon = family.focus(turn)
        variants, settings = [], replace(settings, epsilon=epsilon)
        with limited_training(search.cores, any(map(settings.trains, steps))):
            for recipe in recipes:
                with located(recipe.name):
                    variants.append(store.find(recipe, earlier) or store.make(recipe, reducer, settings, status))
        models = {original: model} | {variant: store.path(variant.recipe) for variant in store.distinct(variants)}
        bench.forget_others(models)
        rows = bench.rows(models, questions)

    count, measure = len(reducer.data.test.values), reducer.measure
    scored = scores(rows, count)
    setup = Setup(model_name(model), family.name, family.description, search.engine, measure, count)
    write_whole(report, study_page(setup, scored, reasons(rows)))
    return Study(tuple(rows), tuple(scored), family.name, measure, count, len(rows) - bench.timed, results, report)
