"""A classifier's inputs, the noise around one, and the class that it should keep."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from relucid.api.numbers import LARGEST_END, as_decimal, checked_range
from relucid.api.options import Options, SearchOptions, split_off
from relucid.basics.arrays import Floats, Indices, Mask
from relucid.basics.budget import Budget
from relucid.basics.errors import InputError
from relucid.basics.options import NORMS, Norm
from relucid.basics.result import Witness
from relucid.formats.files import PathLike
from relucid.formats.samples import Samples, fit_samples, read_samples
from relucid.model.classifier import Neighbourhood, misclassified, neighbours
from relucid.model.formula import Number, Property
from relucid.model.images import pixel_layout
from relucid.model.network import Network
from relucid.search.solve import Decision, Wording

InputLike: TypeAlias = PathLike | ArrayLike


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
        own, search = split_off(Noise.__dataclass_fields__, options)
        return Noise(**own), search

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
        region = self.neighbourhood.region(min(size, Fraction(LARGEST_END) ** 2), self.unwanted)
        change = f"within {float(epsilon):g} {self.change}"
        wording = Wording(
            f"Not robust: an input {change}", f"Robust: no input {change}", "It is not known whether it is robust"
        )
        return Decision(*options.basis(network, budget), [region], wording)
