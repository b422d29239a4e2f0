"""Robustness, reachability and safe radius, without writing a property."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Unpack

from relucid.api.loading import NetworkLike, as_network, origin
from relucid.api.noise import Defence, InputLike, Noise, NoiseOptions, as_samples, check_class
from relucid.api.numbers import DEFAULT_TOLERANCE, as_decimal, checked_range, checked_tolerance
from relucid.api.options import Options, SearchOptions
from relucid.api.verification import UNSTARTED
from relucid.basics.budget import Budget
from relucid.basics.errors import InputError
from relucid.basics.result import Bracket, Result, Witness
from relucid.formats.files import PathLike, picture_type, write_whole
from relucid.model.classifier import leads
from relucid.model.formula import Number
from relucid.model.images import pixel_layout
from relucid.model.network import Network
from relucid.model.regions import Box, Region
from relucid.search.brackets import LargestLead, SafeRadius
from relucid.search.solve import Decision, Wording

UNSTARTED_BRACKET = Bracket("timed-out", UNSTARTED.reason, 0.0, lower=-math.inf, upper=math.inf)


class _Question:
    """What `robust`, `radius` and `reach` share: loading, and drawing the witness afterwards."""

    def __init__(self, source: NetworkLike, options: Options, picture: PathLike | None, *inputs: object) -> None:
        self._source, self._options, self._picture = source, options, picture
        self._original: Witness | None = None
        self._file_type = "" if picture is None else picture_type(picture, (source, *inputs))

    def load(self, budget: Budget) -> Network:
        network = as_network(self._source, budget)
        self.network = self._options.in_arithmetic(network, network.element_type)
        return self.network

    def defence(self, noise: Noise, source: InputLike, index: int | None, label: int | None, budget: Budget) -> Defence:
        around, samples = noise.around(self.load(budget)), as_samples(source, self.network)
        count = len(samples.values)
        with origin(source):
            if index is None and count > 1:
                raise InputError(f"it holds {count} inputs; choose one with --index, or check them all with --data")
            if not 0 <= (index or 0) < count:
                raise InputError(f"it has no input {index}; they count from 0 to {count - 1}")
            defence = Defence.of(self.network, around, samples, index or 0, label, noise.target)
        if defence.label == noise.target:
            raise InputError(f"the target, {noise.target}, is the class that is being defended")
        self._original = defence.original
        return defence

    def draw(self, witness: Witness | None, value_range: tuple[Number, Number]) -> None:
        if self._picture is not None and witness:
            from relucid.report.pictures import draw_witness  # Matplotlib is slow to import

            layout, limits = pixel_layout(self.network.input_shape), (float(value_range[0]), float(value_range[1]))
            write_whole(self._picture, draw_witness(witness, self._original, layout, limits, self._file_type))


def robust(
    network: NetworkLike,
    input: InputLike,
    epsilon: Number,
    *,
    label: int | None = None,
    index: int | None = None,
    picture: PathLike | None = None,
    **options: Unpack[NoiseOptions],
) -> Result:
    """Decide whether any input within `epsilon` of `input` is misclassified. `unsat` means robust.

    Args:
        input: An array, or an image, .npy or CSV file. 8-bit pixels are scaled to [0, 1].
        label: The class to defend; by default, the one that the network gives `input`.
        index: Which input to take from a file that holds several.
        picture: Where to draw the witness, if there is one.
        options: See `NoiseOptions` and `SearchOptions`.
    """
    noise, settings = Noise.split(options)
    question = _Question(network, settings, picture, input, noise.mask)

    def prepare(budget: Budget) -> Decision:
        return question.defence(noise, input, index, label, budget).decision(
            question.network, epsilon, settings, budget
        )

    result = settings.run_alone(prepare, UNSTARTED)
    question.draw(result.witness, noise.value_range)
    return result


def radius(
    network: NetworkLike,
    input: InputLike,
    *,
    label: int | None = None,
    index: int | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    picture: PathLike | None = None,
    **options: Unpack[NoiseOptions],
) -> Bracket:
    """Bracket the largest safe epsilon to within `tolerance`: `lower` is proved safe, and the witness is at `upper`.

    The other arguments are those of `robust`.
    """
    noise, settings = Noise.split(options)
    question = _Question(network, settings, picture, input, noise.mask)

    def prepare(budget: Budget) -> SafeRadius:
        defence = question.defence(noise, input, index, label, budget)
        basis = settings.basis(question.network, budget)
        return SafeRadius(*basis, checked_tolerance(tolerance), defence.neighbourhood, defence.unwanted, defence.change)

    result = settings.run_alone(prepare, replace(UNSTARTED_BRACKET, lower=0.0))
    question.draw(result.witness, noise.value_range)
    return result


def reach(
    network: NetworkLike,
    label: int,
    margin: Number | None = None,
    *,
    value_range: tuple[Number, Number] = (0, 1),
    tolerance: float = DEFAULT_TOLERANCE,
    picture: PathLike | None = None,
    **options: Unpack[SearchOptions],
) -> Result | Bracket:
    """Decide whether any input makes class `label` lead all others by `margin`.

    Without a margin, bracket the largest lead to within `tolerance`: the witness attains `lower`, and `upper` is
    proved. `value_range` limits every input, and `picture` is where to draw the witness.
    """
    settings = Options(**options)
    question = _Question(network, settings, picture)

    def prepare(budget: Budget) -> Decision | LargestLead:
        loaded = question.load(budget)
        low, high = checked_range(value_range)
        box = Box((low,) * loaded.graph.input_size, (high,) * loaded.graph.input_size)
        region = Region(box, leads(label, check_class(loaded, label, "class"), as_decimal(margin or 0, "the margin")))
        if margin is None:
            return LargestLead(*settings.basis(loaded, budget), checked_tolerance(tolerance), region, label)
        lead = f"makes class {label} lead by {float(margin):g}"
        wording = Wording(
            f"Reachable: an input {lead}", f"Unreachable: no input {lead}", f"It is not known whether any input {lead}"
        )
        return Decision(*settings.basis(loaded, budget), [region], wording)

    unstarted: Result | Bracket = UNSTARTED_BRACKET if margin is None else UNSTARTED
    result = settings.run_alone(prepare, unstarted)
    question.draw(result.witness, value_range)
    return result
