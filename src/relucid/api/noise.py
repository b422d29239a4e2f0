"""The noise around an input, and what the outputs should keep there."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from relucid.api.inputs import DataOptions, InputLike, Reading
from relucid.api.numbers import LARGEST_END, as_decimal, checked_range
from relucid.api.options import Options, SearchOptions, split_off
from relucid.core.arrays import Floats, Mask
from relucid.core.budget import Budget
from relucid.core.errors import InputError
from relucid.core.options import NORMS, Norm
from relucid.core.result import Witness
from relucid.core.text import in_full
from relucid.formats.samples import Samples
from relucid.graph.network import Network
from relucid.search.solve import Decision, Wording
from relucid.spec.classes import Classes, Label, spoken
from relucid.spec.classifier import Neighbourhood, misclassified, moved, neighbours
from relucid.spec.formula import Number, Property
from relucid.spec.images import needed_layout, pixel_layout
from relucid.spec.statement import Statement
from relucid.spec.surroundings import Surroundings


class NoiseOptions(SearchOptions, DataOptions, total=False):
    """Keyword arguments of `robust`, `radius` and the data sets' functions, beyond `SearchOptions` and `DataOptions`.

    Attributes:
        norm: How distance is measured: "inf" (the default), 2 or 1.
        target: Only this class winning counts as misclassified.
        value_range: The least and greatest value of any input; (0, 1) by default.
        keep_border: This many pixels along each edge do not change.
        mask: An image or array that is nonzero where the input may change.
        smooth: The noise on neighbouring pixels differs by at most this.
    """

    norm: Norm | float
    target: Label | None
    value_range: tuple[Number, Number]
    keep_border: int
    mask: InputLike | None
    smooth: Number | None


def _evaluated(network: Network, point: Floats) -> Witness:
    return Witness(point, network.run(point), network.element_type)


def centre_of(network: Network, around: Surroundings, samples: Samples, index: int) -> Floats:
    """A sample as the network takes it. One that lies outside the range is refused."""
    with np.errstate(over="ignore"):
        centre = samples.input(index).astype(network.element_type if network.replay else "float64")
    if not np.isfinite(centre).all():
        raise InputError("the input has a value that is NaN or infinite")
    around.check(centre)
    if network.whole_inputs and not np.array_equal(*network.whole_inputs.narrowed(centre, centre)):
        raise InputError("the model takes integers, and the input has other values; set --range, as in 0 255")
    return centre.astype(float)


def radius_of(epsilon: Number) -> Fraction:
    return min(as_decimal(epsilon, "epsilon", least=0), Fraction(LARGEST_END) ** 2)


@dataclass(frozen=True)
class Noise:
    """The values of `NoiseOptions`."""

    norm: Norm | float = "inf"
    target: Label | None = None
    value_range: tuple[Number, Number] = (0, 1)
    keep_border: int = 0
    mask: InputLike | None = None
    smooth: Number | None = None

    @staticmethod
    def split(options: NoiseOptions) -> tuple[Noise, Reading, Options]:
        reading, others = Reading.split(options)
        own, search = split_off(Noise.__dataclass_fields__, others)
        return Noise(**own), reading, search

    def target_in(self, network: Network) -> int | None:
        """The position of the target's score."""
        return None if self.target is None else Classes.of(network).position(self.target, "target")

    def around(self, network: Network, reading: Reading) -> Neighbourhood:
        """The neighbourhood of an input that is still to be filled in."""
        norm = self.norm if isinstance(self.norm, str) else f"{self.norm:g}"
        if norm not in NORMS:
            raise InputError(f"the norm is one of {', '.join(NORMS)}, not {self.norm!r}")
        pairs, smoothness = np.zeros((0, 2), np.intp), Fraction(0)
        if self.smooth is not None:
            pairs = neighbours(needed_layout(network.input_shape, reading.channels, "--smooth"))
            smoothness = as_decimal(self.smooth, "smooth", least=0)
        centre, may_change = np.zeros(network.graph.input_size), self._may_change(network, reading)
        return Neighbourhood(centre, norm, checked_range(self.value_range), may_change, pairs, smoothness)

    def _may_change(self, network: Network, reading: Reading) -> Mask:
        free, shape = np.ones(network.graph.input_size, bool), network.input_shape
        if self.mask is not None:
            grid = pixel_layout(shape, reading.channels or "first")
            is_array = not isinstance(self.mask, str | os.PathLike)
            if is_array and grid is not None and np.asarray(self.mask).shape == grid.shape[:2]:
                free[needed_layout(shape, reading.channels, "--mask")] = np.asarray(self.mask)[..., None] != 0
            else:
                masks = replace(reading, label_column=None, ignore_columns=()).stored(self.mask, network).values
                if len(masks) != 1:
                    raise InputError("the mask must be a single image or array")
                free = masks[0] != 0
        if self.keep_border < 0:
            raise InputError("the border (--keep-border) must not be negative")
        if self.keep_border:
            layout, width = needed_layout(shape, reading.channels, "--keep-border"), self.keep_border
            free &= np.isin(np.arange(len(free)), layout[width:-width, width:-width])
        return free


@dataclass(frozen=True, eq=False)
class Robustness(ABC):
    """One input, its surroundings, and what must not happen there."""

    neighbourhood: Surroundings
    original: Witness

    @property
    @abstractmethod
    def unwanted(self) -> Property: ...

    @property
    @abstractmethod
    def change(self) -> str:
        """What an unwanted input does, in words."""

    def size_for(self, epsilon: Number | None) -> Fraction:
        return self.neighbourhood.size_for(None if epsilon is None else radius_of(epsilon))

    def statement(self, network: Network, size: Fraction) -> Statement:
        """The unwanted behaviour within a size."""
        around = self.neighbourhood.as_stated()
        return Statement.of_region(around.in_front_of(network), around.region(size, self.unwanted))

    def decision(self, network: Network, epsilon: Number | None, options: Options, budget: Budget) -> Decision:
        """The job that decides this question.

        Its witness is a point of the surroundings, not yet restated as an input.
        """
        around, size = self.neighbourhood, self.size_for(epsilon)
        change = f"{around.extent(f'{float(size):g}')} {self.change}"
        wording = Wording(
            f"Not robust: an input {change}", f"Robust: no input {change}", "It is not known whether it is robust"
        )
        basis = options.basis(around.in_front_of(network), budget)
        return Decision(*basis, [around.region(size, self.unwanted)], wording)


@dataclass(frozen=True, eq=False)
class Defence(Robustness):
    """The input should keep a class. Classes are positions in `names`."""

    label: int
    target: int | None
    names: tuple[Label, ...]

    @staticmethod
    def of(
        network: Network, around: Surroundings, samples: Samples, index: int, label: int | None, target: int | None
    ) -> Defence:
        original = _evaluated(network, centre_of(network, around, samples, index))
        label = int(original.outputs.argmax()) if label is None else label
        return Defence(around.at(original.inputs), original, label, target, Classes.of(network).names)

    @property
    def unwanted(self) -> Property:
        return misclassified(self.label, len(self.original.outputs), self.target)

    @property
    def change(self) -> str:
        if self.target is None:
            return f"takes the lead from class {spoken(self.names[self.label])}"
        return f"makes class {spoken(self.names[self.target])} win"


@dataclass(frozen=True, eq=False)
class SteadyOutputs(Robustness):
    """Each output should stay within `limit` of what the model gives for the input."""

    limit: Fraction

    @staticmethod
    def of(network: Network, around: Surroundings, samples: Samples, index: int, limit: Fraction) -> SteadyOutputs:
        original = _evaluated(network, centre_of(network, around, samples, index))
        if not np.isfinite(original.outputs).all():
            raise InputError("the model gives no finite output for the input")
        return SteadyOutputs(around.at(original.inputs), original, limit)

    @property
    def unwanted(self) -> Property:
        return moved(self.original.outputs, self.limit)

    @property
    def change(self) -> str:
        return f"moves {'the' if self.original.outputs.size == 1 else 'an'} output by more than {in_full(self.limit)}"
