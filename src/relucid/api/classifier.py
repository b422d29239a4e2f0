"""Robustness, reachability and safe radius, without writing a property."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TypeVar, Unpack

from relucid.api.inputs import InputLike, ModelOptions, Reading
from relucid.api.loading import NetworkLike, network_for_data, origin
from relucid.api.noise import Defence, Noise, NoiseOptions
from relucid.api.numbers import DEFAULT_TOLERANCE, as_decimal, checked_range, checked_tolerance
from relucid.api.options import Options, SearchOptions
from relucid.api.verification import UNSTARTED
from relucid.core.budget import Budget
from relucid.core.errors import InputError
from relucid.core.result import Bracket, Result, Witness
from relucid.formats.files import PathLike
from relucid.formats.outputs import picture_type, write_whole
from relucid.formats.samples import files_of_data
from relucid.graph.network import Network
from relucid.search.brackets import LargestLead, SafeRadius
from relucid.search.solve import Decision, Wording
from relucid.spec.box import Box
from relucid.spec.classes import Classes, Label, spoken
from relucid.spec.classifier import leads
from relucid.spec.formula import Number
from relucid.spec.images import pixel_layout
from relucid.spec.regions import Region

UNSTARTED_BRACKET = Bracket("timed-out", UNSTARTED.reason, 0.0, lower=-math.inf, upper=math.inf)


Answer = TypeVar("Answer", bound=Result | Bracket)


class ReachOptions(SearchOptions, ModelOptions, total=False):
    """Keyword arguments of `reach`: `SearchOptions` and `ModelOptions`."""


def as_classifier(source: NetworkLike, data: object, reading: Reading, options: Options, budget: Budget) -> Network:
    """The network on inputs in the user's units, and in the arithmetic that a proof is to cover."""
    network = reading.as_asked(network_for_data(source, data, budget))
    return options.in_arithmetic(network)


def with_normalised_witness(answer: Answer, reading: Reading, network: Network) -> Answer:
    """Add what the model itself was given, where that is not the witness's own input."""
    witness = answer.witness
    if witness is None or (normalisation := reading.normalisation(network)).changes_nothing:
        return answer
    normalised = normalisation(witness.inputs.ravel()).reshape(witness.inputs.shape)
    reason = f"{answer.reason} The witness is in the units before normalisation."
    return replace(answer, witness=replace(witness, normalised=normalised), reason=reason)


class _ClassifierSetting:
    """What `robust`, `radius` and `reach` share: loading, and drawing the witness afterwards."""

    def __init__(
        self, source: NetworkLike, reading: Reading, options: Options, picture: PathLike | None, *inputs: object
    ) -> None:
        self._source, self._reading, self._options, self._picture = source, reading, options, picture
        self._original: Witness | None = None
        self._file_type = ""
        if picture is not None:
            self._file_type = picture_type(
                picture, (source, *(file for each in inputs for file in files_of_data(each)))
            )

    def load(self, budget: Budget, data: object = None) -> Network:
        self.network = as_classifier(self._source, data, self._reading, self._options, budget)
        return self.network

    def defence(
        self, noise: Noise, source: InputLike, index: int | None, label: Label | None, budget: Budget
    ) -> Defence:
        network = self.load(budget, source)
        around, target = noise.around(network, self._reading), noise.target_in(network)
        position = None if label is None else Classes.of(network).position(label, "label")
        samples = self._reading.inputs(source, network, noise.value_range)
        count = len(samples.values)
        with origin(source):
            if index is None and count > 1:
                raise InputError(f"it holds {count} inputs; choose one with --index, or check them all with --data")
            if not 0 <= (index or 0) < count:
                raise InputError(f"it has no input {index}; they count from 0 to {count - 1}")
            defence = Defence.of(network, around, samples, index or 0, position, target)
        if defence.label == target:
            raise InputError(f"the target, {noise.target}, is the class that is being defended")
        self._original = defence.original
        return defence

    def finished(self, answer: Answer, value_range: tuple[Number, Number]) -> Answer:
        if answer.witness is None:
            return answer
        if self._picture is not None:
            from relucid.plots.pictures import draw_witness  # Matplotlib is slow to import

            layout = pixel_layout(self.network.input_shape, self._reading.channels)
            limits, names = (float(value_range[0]), float(value_range[1])), Classes.of(self.network).names
            picture = draw_witness(answer.witness, self._original, layout, limits, names, self._file_type)
            write_whole(self._picture, picture)
        return with_normalised_witness(answer, self._reading, self.network)


def robust(
    network: NetworkLike,
    input: InputLike,
    epsilon: Number,
    *,
    label: Label | None = None,
    index: int | None = None,
    picture: PathLike | None = None,
    **options: Unpack[NoiseOptions],
) -> Result:
    """Decide whether any input within `epsilon` of `input` is misclassified. `unsat` means robust.

    Args:
        input: An array, or an image, .npy or CSV file. Pixels are scaled as `value_range` says.
        label: The class to defend, by the model's own name for it; by default, the one that the network gives `input`.
        index: Which input to take from a file that holds several.
        picture: Where to draw the witness, if there is one.
        options: See `NoiseOptions`, `DataOptions` and `SearchOptions`.
    """
    noise, reading, settings = Noise.split(options)
    question = _ClassifierSetting(network, reading, settings, picture, input, noise.mask)

    def prepare(budget: Budget) -> Decision:
        defence = question.defence(noise, input, index, label, budget)
        return defence.decision(question.network, epsilon, settings, budget)

    return question.finished(settings.run_alone(prepare, UNSTARTED), noise.value_range)


def radius(
    network: NetworkLike,
    input: InputLike,
    *,
    label: Label | None = None,
    index: int | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    picture: PathLike | None = None,
    **options: Unpack[NoiseOptions],
) -> Bracket:
    """Bracket the largest safe epsilon to within `tolerance`: `lower` is proved safe, and the witness is at `upper`.

    The other arguments are those of `robust`.
    """
    noise, reading, settings = Noise.split(options)
    question = _ClassifierSetting(network, reading, settings, picture, input, noise.mask)

    def prepare(budget: Budget) -> SafeRadius:
        defence = question.defence(noise, input, index, label, budget)
        basis = settings.basis(question.network, budget)
        return SafeRadius(*basis, checked_tolerance(tolerance), defence.neighbourhood, defence.unwanted, defence.change)

    return question.finished(settings.run_alone(prepare, replace(UNSTARTED_BRACKET, lower=0.0)), noise.value_range)


def reach(
    network: NetworkLike,
    label: Label,
    margin: Number | None = None,
    *,
    value_range: tuple[Number, Number] = (0, 1),
    tolerance: float = DEFAULT_TOLERANCE,
    picture: PathLike | None = None,
    **options: Unpack[ReachOptions],
) -> Result | Bracket:
    """Decide whether any input makes class `label` lead all others by `margin`.

    Without a margin, bracket the largest lead to within `tolerance`: the witness attains `lower`, and `upper` is
    proved. `value_range` limits every input, and `picture` is where to draw the witness.
    """
    reading, others = Reading.split(options)
    settings = Options(**others)
    question = _ClassifierSetting(network, reading, settings, picture)

    def prepare(budget: Budget) -> Decision | LargestLead:
        loaded = question.load(budget)
        box = Box.cube(loaded.graph.input_size, *checked_range(value_range))
        classes, least = Classes.of(loaded), as_decimal(0 if margin is None else margin, "the margin")
        position = classes.position(label, "class")
        region, name = Region(box, leads(position, len(classes.names), least)), spoken(classes.names[position])
        if margin is None:
            basis = settings.basis(loaded, budget)
            return LargestLead(*basis, checked_tolerance(tolerance), region, name)
        lead = f"makes class {name} lead by {float(least):g}"
        wording = Wording(
            f"Reachable: an input {lead}", f"Unreachable: no input {lead}", f"It is not known whether any input {lead}"
        )
        return Decision(*settings.basis(loaded, budget), [region], wording)

    unstarted: Result | Bracket = UNSTARTED_BRACKET if margin is None else UNSTARTED
    return question.finished(settings.run_alone(prepare, unstarted), value_range)
