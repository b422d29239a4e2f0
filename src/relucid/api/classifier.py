"""Robustness, reachability and safe radius, without writing a property."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TypeAlias, Unpack

import numpy as np
from numpy.typing import ArrayLike

from relucid.api.loading import NetworkLike, as_network, origin
from relucid.api.options import Options, SearchOptions
from relucid.api.verification import UNSTARTED
from relucid.basics.arrays import Floats, Indices, Mask
from relucid.basics.budget import Budget
from relucid.basics.errors import InputError
from relucid.basics.options import NORMS, Norm
from relucid.basics.result import Bracket, Result, Witness
from relucid.formats.files import PathLike, picture_type, write_whole
from relucid.formats.samples import Samples, fit_samples, read_samples
from relucid.model.classifier import Neighbourhood, leads, misclassified, neighbours
from relucid.model.formula import Number, Property, checked, exact_number
from relucid.model.images import pixel_layout
from relucid.model.network import Network
from relucid.model.regions import Box, Region
from relucid.search.brackets import LargestLead, SafeRadius
from relucid.search.solve import Decision, Wording

InputLike: TypeAlias = PathLike | ArrayLike

DEFAULT_TOLERANCE = 1e-4
_LARGEST_END = 1e60  # of the range, so that squared distances stay finite
UNSTARTED_BRACKET = Bracket("timed-out", UNSTARTED.reason, 0.0, lower=-math.inf, upper=math.inf)


class NoiseOptions(SearchOptions, total=False):
    """Keyword arguments of `robust`, `robust_dataset` and `radius`, beyond those of `SearchOptions`.

    norm: How distance is measured: "inf" (the default), 2 or 1.
    target: Only this class winning counts as misclassified.
    value_range: The least and greatest value of any input; (0, 1) by default.
    keep_border: This many pixels along each edge do not change.
    mask: An image or array that is nonzero where the input may change.
    smooth: The noise on neighbouring pixels differs by at most this.
    """

    norm: Norm | float
    target: int | None
    value_range: tuple[Number, Number]
    keep_border: int
    mask: InputLike | None
    smooth: Number | None


def as_decimal(number: Number, what: str, least: float = -math.inf) -> Fraction:
    """A float stands for the decimal that was typed: 0.1 is a tenth."""
    if not least <= number < math.inf or number == -math.inf:
        raise InputError(f"{what} must be a finite number{' and not negative' * (least == 0)}, not {number}")
    return checked(Fraction(str(number)) if isinstance(number, float | np.floating) else exact_number(number))


def checked_range(ends: tuple[Number, Number]) -> tuple[Fraction, Fraction]:
    low, high = (as_decimal(end, "an end of the range") for end in ends)
    if max(-low, high) > _LARGEST_END:
        raise InputError(f"the range (--range) must lie within {_LARGEST_END:g} of zero")
    if low >= high:
        raise InputError("the range (--range) must go from a lower value to a higher one")
    return low, high


def check_class(network: Network, label: int | None, what: str) -> int:
    """Return the number of classes."""
    classes = len(network.variables["Y"])
    if classes < 2:
        raise InputError("the network has one output, so it is not a classifier with a score for each class")
    if label is not None and not (isinstance(label, int | np.integer) and 0 <= label < classes):
        raise InputError(f"{what} {label} is not one of the network's classes, 0 to {classes - 1}")
    return classes


def as_samples(source: InputLike, network: Network, labels: ArrayLike | None = None) -> Samples:
    if isinstance(source, str | os.PathLike):
        return read_samples(source, network.input_shape, len(network.variables["Y"]))
    return fit_samples(np.asarray(source), None if labels is None else np.asarray(labels), network.input_shape)


def _evaluated(network: Network, point: Floats) -> Witness:
    return Witness(point, network.run(point), network.element_type)


@dataclass(frozen=True)
class Noise:
    norm: Norm | float = "inf"
    target: int | None = None
    value_range: tuple[Number, Number] = (0, 1)
    keep_border: int = 0
    mask: InputLike | None = None
    smooth: Number | None = None

    @staticmethod
    def split(options: NoiseOptions) -> tuple[Noise, Options]:
        given = dict(options)
        noise = {name: given.pop(name) for name in Noise.__dataclass_fields__ if name in given}
        return Noise(**noise), Options(**given)  # type: ignore[arg-type]

    def around(self, network: Network) -> Neighbourhood:
        """The neighbourhood of an input that is still to be filled in."""
        norm = self.norm if isinstance(self.norm, str) else f"{self.norm:g}"
        if norm not in NORMS:
            raise InputError(f"the norm is one of {', '.join(NORMS)}, not {self.norm!r}")
        check_class(network, self.target, "target")
        pairs = np.zeros((0, 2), np.intp) if self.smooth is None else neighbours(_layout(network, "--smooth"))
        smoothness, centre = as_decimal(self.smooth or 0, "smooth", least=0), np.zeros(network.graph.input_size)
        return Neighbourhood(
            centre, norm, checked_range(self.value_range), self._may_change(network), pairs, smoothness
        )

    def _may_change(self, network: Network) -> Mask:
        free = np.ones(network.graph.input_size, bool)
        if self.mask is not None:
            layout = pixel_layout(network.input_shape)
            if (
                not isinstance(self.mask, str | os.PathLike)
                and layout is not None
                and np.shape(self.mask) == layout.shape[:2]
            ):
                free[layout] = np.asarray(self.mask)[..., None] != 0
            else:
                masks = as_samples(self.mask, network).values
                if len(masks) != 1:
                    raise InputError("the mask must be a single image or array")
                free = masks[0] != 0
        if self.keep_border < 0:
            raise InputError("the border (--keep-border) must not be negative")
        if self.keep_border:
            layout, width = _layout(network, "--keep-border"), self.keep_border
            free &= np.isin(np.arange(len(free)), layout[width:-width, width:-width])
        return free


def _layout(network: Network, option: str) -> Indices:
    layout = pixel_layout(network.input_shape)
    if layout is None:
        raise InputError(f"{option} needs an image, and the network's input is {list(network.input_shape)}")
    return layout


@dataclass(frozen=True, eq=False)
class Defence:
    """One input, its neighbourhood, and the class that it should keep there."""

    neighbourhood: Neighbourhood
    original: Witness
    label: int
    target: int | None

    @staticmethod
    def of(
        network: Network, around: Neighbourhood, samples: Samples, index: int, label: int | None, target: int | None
    ) -> Defence:
        low, high = around.value_range
        dtype = network.element_type if network.replay else "float64"
        with np.errstate(over="ignore"):
            centre = samples.input(index, float(low), float(high)).astype(dtype)
            least, most = np.array([low, high], dtype=float).astype(dtype)
        if not np.isfinite(centre).all():
            raise InputError("the input has a value that is NaN or infinite")
        if not ((least <= centre) & (centre <= most)).all():
            spans = f"from {centre.min():g} to {centre.max():g}, outside the range {float(low):g} to {float(high):g}"
            raise InputError(f"the input runs {spans}; set --range (value_range in Python)")
        check_class(network, label, "label")
        original = _evaluated(network, centre.astype(float))
        label = int(original.outputs.argmax()) if label is None else label
        return Defence(replace(around, centre=original.inputs), original, label, target)

    @property
    def unwanted(self) -> Property:
        return misclassified(self.label, len(self.original.outputs), self.target)

    @property
    def change(self) -> str:
        return f"takes the lead from class {self.label}" if self.target is None else f"makes class {self.target} win"

    def decision(self, network: Network, epsilon: Number, options: Options, budget: Budget) -> Decision:
        size = as_decimal(epsilon, "epsilon", least=0)
        region = self.neighbourhood.region(min(size, Fraction(_LARGEST_END) ** 2), self.unwanted)
        change = f"within {float(epsilon):g} {self.change}"
        wording = Wording(
            f"Not robust: an input {change}", f"Robust: no input {change}", "It is not known whether it is robust"
        )
        return Decision(*options.basis(network, budget), [region], wording)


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


def checked_tolerance(tolerance: float, what: str = "tolerance") -> float:
    if not 0 < tolerance < math.inf:
        raise InputError(f"the {what} must be above 0, not {tolerance}")
    return tolerance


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
