"""Robustness, reachability and safe radius, without writing a property."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Unpack

from relucid.api.changes import Changes, RobustOptions
from relucid.api.inputs import InputLike, ModelOptions, Reading
from relucid.api.inquiry import Inquiry
from relucid.api.loading import NetworkLike, network_for_data, origin
from relucid.api.noise import Defence, Noise, Robustness
from relucid.api.numbers import DEFAULT_TOLERANCE, as_decimal, checked_range, checked_tolerance
from relucid.api.options import Options, Runnable, SearchOptions
from relucid.api.verification import UNSTARTED, with_certificate
from relucid.core.budget import Budget
from relucid.core.errors import InputError
from relucid.core.result import Answer, Bracket, Result, Witness
from relucid.core.text import in_full
from relucid.formats.files import PathLike
from relucid.formats.outputs import picture_type, write_whole
from relucid.formats.samples import files_of_data
from relucid.graph.network import Network
from relucid.search.brackets import LargestLead
from relucid.search.solve import Decision, Wording
from relucid.spec.box import Box
from relucid.spec.classes import Classes, Label, check_is_classifier, spoken
from relucid.spec.classifier import leads, leads_by_more
from relucid.spec.formula import Number, Property
from relucid.spec.images import pixel_layout
from relucid.spec.regions import Region
from relucid.spec.statement import BracketStatement, Statement

UNSTARTED_BRACKET = Bracket("timed-out", UNSTARTED.reason, 0.0, lower=-math.inf, upper=math.inf)


class ReachOptions(SearchOptions, ModelOptions, total=False):
    """Keyword arguments of `reach` and `fair`: `SearchOptions` and `ModelOptions`."""


def as_classifier(
    source: NetworkLike, data: object, reading: Reading, options: Options, budget: Budget, rounds_inputs: bool = False
) -> Network:
    """The network on inputs in the user's units, and in the arithmetic that a proof is to cover."""
    network = reading.as_asked(network_for_data(source, data, budget))
    return options.in_arithmetic(network, rounds_inputs=rounds_inputs)


def with_normalised_witness(answer: Answer, reading: Reading, network: Network) -> Answer:
    """Add what the model itself was given, where that is not the witness's own input."""
    witness = answer.witness
    if witness is None or (normalisation := reading.normalisation(network)).changes_nothing:
        return answer
    normalised = normalisation(witness.inputs.reshape(-1, network.graph.input_size)).reshape(witness.inputs.shape)
    reason = f"{answer.reason} The witness is in the units before normalisation."
    return replace(answer, witness=replace(witness, normalised=normalised), reason=reason)


class _ClassifierSetting:
    """What `robust`, `radius` and `reach` share: loading, and drawing the witness afterwards."""

    def __init__(
        self, source: NetworkLike, reading: Reading, options: Options, picture: PathLike | None, *inputs: object
    ) -> None:
        self._source, self._reading, self._options, self._picture = source, reading, options, picture
        self._original: Witness | None = None
        self._file_type, self._is_about_classes = "", True
        if picture is not None:
            self._file_type = picture_type(
                picture, (source, *(file for each in inputs for file in files_of_data(each)))
            )

    def load(self, budget: Budget, data: object = None, rounds_inputs: bool = False) -> Network:
        self.network = as_classifier(self._source, data, self._reading, self._options, budget, rounds_inputs)
        return self.network

    def question(
        self, inquiry: Inquiry, noise: Noise, source: InputLike, index: int | None, label: Label | None
    ) -> Robustness:
        if inquiry.limit is not None and label is not None:
            raise InputError("--max-change is about the outputs, so it goes with no --label")
        position = None if label is None else Classes.of(self.network).position(label, "label")
        samples = inquiry.reading.inputs(source, self.network, noise.value_range)
        count = len(samples.values)
        with origin(source):
            if index is None and count > 1:
                raise InputError(f"it holds {count} inputs; choose one with --index, or check them all with --data")
            if not 0 <= (index or 0) < count:
                raise InputError(f"it has no input {index}; they count from 0 to {count - 1}")
            question = inquiry.about(samples, index or 0, position)
        if isinstance(question, Defence) and question.label == inquiry.target:
            raise InputError(f"the target, {noise.target}, is the class that is being defended")
        self._original, self._is_about_classes = question.original, inquiry.limit is None
        return question

    def finished(self, answer: Answer, value_range: tuple[Number, Number]) -> Answer:
        if answer.witness is None:
            return answer
        if self._picture is not None:
            from relucid.plots.pictures import draw_witness  # Matplotlib is slow to import

            layout = pixel_layout(self.network.input_shape, self._reading.channels)
            limits = float(value_range[0]), float(value_range[1])
            names = Classes.of(self.network).names if self._is_about_classes else None
            picture = draw_witness(answer.witness, self._original, layout, limits, names, self._file_type)
            write_whole(self._picture, picture)
        return with_normalised_witness(answer, self._reading, self.network)


def _about_one_input(
    network: NetworkLike,
    input: InputLike,
    epsilon: Number | None,
    label: Label | None,
    index: int | None,
    picture: PathLike | None,
    certificate: PathLike | None,
    options: RobustOptions,
    job_of: Callable[[Inquiry, Robustness, Options, Budget], Runnable[Answer]],
    unstarted: Answer,
) -> Answer:
    changes, others = Changes.split(options)
    noise, reading, settings = Noise.split(others)
    settings = with_certificate(settings, certificate)
    if picture is not None and changes.features is not None:
        raise InputError("with --features, the witness is a table, so there is no --picture")
    setting = _ClassifierSetting(network, reading, settings, picture, input, noise.mask)

    def prepare(budget: Budget) -> Runnable[Answer]:
        inquiry = Inquiry.of(setting.load(budget, input, changes.is_lit), changes, noise, reading, epsilon)
        return job_of(inquiry, setting.question(inquiry, noise, input, index, label), settings, budget)

    return setting.finished(settings.run_alone(prepare, unstarted), noise.value_range)


def robust(
    network: NetworkLike,
    input: InputLike,
    epsilon: Number | None = None,
    *,
    label: Label | None = None,
    index: int | None = None,
    picture: PathLike | None = None,
    certificate: PathLike | None = None,
    **options: Unpack[RobustOptions],
) -> Result:
    """Decide whether any input within `epsilon` of `input` is misclassified. `unsat` means robust.

    Args:
        input: An array, or an image, .npy or CSV file. Pixels are scaled as `value_range` says. With `features`, it may
            be a mapping from names to values.
        epsilon: It may be left out if `features`, `brightness`, `contrast` or `patch` says what can change.
        label: The class to defend, by the model's own name for it; by default, the one that the network gives `input`.
        index: Which input to take from a file that holds several.
        picture: Where to draw the witness, if there is one.
        certificate: A file for the proof or the witness, as for `verify`.
        options: See `RobustOptions`, `NoiseOptions`, `DataOptions` and `SearchOptions`.
    """
    return _about_one_input(
        network, input, epsilon, label, index, picture, certificate, options, Inquiry.decision, UNSTARTED
    )


def radius(
    network: NetworkLike,
    input: InputLike,
    *,
    epsilon: Number | None = None,
    label: Label | None = None,
    index: int | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    picture: PathLike | None = None,
    certificate: PathLike | None = None,
    **options: Unpack[RobustOptions],
) -> Bracket:
    """Bracket the largest safe epsilon to within `tolerance`: `lower` is proved safe, and the witness is at `upper`.

    With `features`, `brightness` or `contrast`, the number is a multiple of all the amounts that are given, of which
    `epsilon` may be one. The other arguments are those of `robust`.
    """
    epsilon, unstarted = Changes.split(options)[0].unit_of_radius(epsilon), replace(UNSTARTED_BRACKET, lower=0.0)
    job_of = partial(Inquiry.bracket, tolerance=checked_tolerance(tolerance))
    return _about_one_input(network, input, epsilon, label, index, picture, certificate, options, job_of, unstarted)


def reach(
    network: NetworkLike,
    label: Label,
    margin: Number | None = None,
    *,
    value_range: tuple[Number, Number] = (0, 1),
    tolerance: float = DEFAULT_TOLERANCE,
    picture: PathLike | None = None,
    certificate: PathLike | None = None,
    **options: Unpack[ReachOptions],
) -> Result | Bracket:
    """Decide whether any input makes class `label` lead all others by `margin`.

    Without a margin, bracket the largest lead to within `tolerance`: the witness attains `lower`, and `upper` is
    proved. `value_range` limits every input, `picture` is where to draw the witness, and `certificate` is as
    for `verify`.
    """
    reading, others = Reading.split(options)
    settings = with_certificate(Options(**others), certificate)
    question = _ClassifierSetting(network, reading, settings, picture)

    def prepare(budget: Budget) -> Runnable[Result | Bracket]:
        loaded = question.load(budget)
        check_is_classifier(loaded)
        box = Box.cube(loaded.graph.input_size, *checked_range(value_range))
        classes, least = Classes.of(loaded), as_decimal(0 if margin is None else margin, "the margin")
        position = classes.position(label, "class")
        region, name = Region(box, leads(position, len(classes.names), least)), spoken(classes.names[position])

        def stated(how: Callable[[int, int, Fraction], Property], lead: Fraction) -> Statement:
            return Statement(loaded, how(position, len(classes.names), lead), box)

        if margin is None:
            job = LargestLead(*settings.basis(loaded, budget), checked_tolerance(tolerance), region, name)
            ends = partial(stated, leads), partial(stated, leads_by_more)
            return settings.certified_bracket(job, lambda: BracketStatement(*ends, proves_upper=True))
        lead = f"makes class {name} lead by {in_full(least)}"
        wording = Wording(
            f"Reachable: an input {lead}", f"Unreachable: no input {lead}", f"It is not known whether any input {lead}"
        )
        decision = Decision(*settings.basis(loaded, budget), [region], wording)
        return settings.certified(decision, lambda: stated(leads, least))

    unstarted: Result | Bracket = UNSTARTED_BRACKET if margin is None else UNSTARTED
    return question.finished(settings.run_alone(prepare, unstarted), value_range)
