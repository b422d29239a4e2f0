"""The families of queries that a study runs: a delta sweep, an epsilon sweep over images, or an instances.csv."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from relucid.api.classifier import radius, reach, robust
from relucid.api.inputs import Reading
from relucid.api.loading import is_rlv, load_property, origin
from relucid.api.noise import Defence, Noise
from relucid.api.numbers import checked_range
from relucid.api.queries import as_query
from relucid.api.query_regions import as_region
from relucid.api.reduction import input_boxes
from relucid.api.verification import verify
from relucid.core.budget import Budget
from relucid.core.errors import InputError, located
from relucid.core.limits import MAX_TEXT_BYTES
from relucid.core.result import Bracket, Result
from relucid.formats.files import PathLike, digest, read_bytes
from relucid.formats.instances import Instance, read_instances
from relucid.formats.samples import Samples
from relucid.graph.network import Network
from relucid.graph.normalisation import Normalisation
from relucid.reduction.data import Boxes
from relucid.spec.classes import Classes, Label
from relucid.spec.formula import Property, Variable, all_of
from relucid.spec.problem import check_variables
from relucid.studies.findings import spanning
from relucid.studies.rows import Topic, plain

_PAPERS_CLASS = 2
_DELTA_OFFSETS = 0.01, 0.05, 0.15, 0.3
_EPSILON_OFFSETS = 0.1, 0.3, 0.5
_DELTA_TOLERANCE, _EPSILON_TOLERANCE = 0.01, 0.002  # the second is a share of the range


@dataclass(frozen=True, eq=False)
class Question:
    topic: Topic
    ask: Callable[..., Result | Bracket]  # see `Trial`
    timeout: float | None = None


class Sweep:
    """A family of queries. Its boundary is the delta or the epsilon at which the verdict turns."""

    name: str
    identity: str  # changes whenever the queries do
    boxes: Boxes  # cover the inputs of all queries, as the model itself takes them
    description: str

    def boundaries(self) -> list[Question]:
        """The queries that bracket the boundary."""
        return []

    def questions(self, boundary: tuple[float, float] | None) -> list[Question]:
        """`boundary` is the original's."""
        raise NotImplementedError

    def focus(self, boundary: tuple[float, float] | None) -> tuple[Boxes, float | None]:
        """The region and the epsilon that `exact` and `stabilize` work on."""
        return self.boxes, None


def _whole_range(normalisation: Normalisation, value_range: tuple[float, float]) -> Boxes:
    low, high = (normalisation(np.full(len(normalisation.mean), float(end))) for end in checked_range(value_range))
    return [(low, high)]


class DeltaSweep(Sweep):
    name = "delta"

    def __init__(
        self,
        network: Network,
        reading: Reading,
        label: Label | None,
        deltas: Sequence[float],
        value_range: tuple[float, float],
    ) -> None:
        classes = Classes.of(network)
        position = min(_PAPERS_CLASS, len(classes.names) - 1) if label is None else classes.position(label, "class")
        label = classes.names[position]
        self._query, self._deltas = plain(f"class {label}"), deltas
        self._ask = partial(reach, label=label, value_range=value_range, **reading.of_model)
        self.identity = repr((label, deltas, value_range))
        self.boxes = _whole_range(reading.normalisation(network), value_range)
        self.description = f"The queries ask whether any input makes class {label} lead all others by delta."

    def boundaries(self) -> list[Question]:
        return [Question(Topic(self._query, is_boundary=True), partial(self._ask, tolerance=_DELTA_TOLERANCE))]

    def questions(self, boundary: tuple[float, float] | None) -> list[Question]:
        deltas = self._deltas or spanning(boundary, _DELTA_OFFSETS)
        return [Question(Topic(self._query, delta), partial(self._ask, margin=delta)) for delta in deltas]


class EpsilonSweep(Sweep):
    """Robustness at several epsilons, of the first test samples that the original gets right."""

    name = "epsilon"

    def __init__(
        self, network: Network, reading: Reading, test: Samples, count: int, epsilons: Sequence[float], noise: Noise
    ) -> None:
        if count < 1 or min(epsilons, default=1) <= 0:
            raise InputError("an epsilon sweep needs at least 1 image, and epsilons above 0")
        self._normalisation, self._images = reading.normalisation(network), dict[str, dict[str, Any]]()
        asked, around, target = reading.as_asked(network), noise.around(network, reading), noise.target_in(network)
        for index in range(len(test.values)):
            with located(f"test sample {index}"):
                label = None if test.labels is None else int(test.labels[index])
                own = Defence.of(asked, around, test, index, label, target)
            is_right = own.label == own.original.outputs.argmax()
            if is_right and own.label != target:
                image = {"input": own.original.inputs, "label": own.names[own.label]}
                self._images[f"image {index}"] = vars(noise) | reading.of_model | image
            if len(self._images) == count:
                break
        if not self._images:
            raise InputError("the network gets no test sample right, so there is nothing to defend")
        low, high = map(float, around.value_range)
        self._epsilons, self._tolerance = epsilons, _EPSILON_TOLERANCE * (high - low)
        self.identity, self.boxes = repr((count, epsilons, noise)), _whole_range(self._normalisation, (low, high))
        goal = "changes the class" if noise.target is None else f"makes class {noise.target} win"
        self.description = f"The queries ask whether noise up to epsilon {goal}, on {len(self._images)} test images."

    def boundaries(self) -> list[Question]:
        return [
            Question(Topic(name, is_boundary=True), partial(radius, tolerance=self._tolerance, **image))
            for name, image in self._images.items()
        ]

    def _values(self, boundary: tuple[float, float] | None) -> Sequence[float]:
        return self._epsilons or [value for value in spanning(boundary, _EPSILON_OFFSETS) if value > 0]

    def questions(self, boundary: tuple[float, float] | None) -> list[Question]:
        return [
            Question(Topic(name, epsilon), partial(robust, epsilon=epsilon, **image))
            for name, image in self._images.items()
            for epsilon in self._values(boundary)
        ]

    def focus(self, boundary: tuple[float, float] | None) -> tuple[Boxes, float]:
        values, (low, high) = self._values(boundary), self.boxes[0]
        centres = [image["input"] for image in self._images.values()]
        normalised, step = self._normalisation, max(values)
        boxes = [(np.fmax(low, normalised(each - step)), np.fmin(high, normalised(each + step))) for each in centres]
        return boxes, normalised.widest(median(values))


def _network_of(instance: Instance) -> Path:
    return Path(os.path.realpath(instance.folder / (instance.network or instance.property)))


def rows_for(model: object, instances: PathLike) -> tuple[Path, list[Instance]]:
    """The rows that name this model, or all rows if they name a single network; and that network."""
    listed = read_instances(instances)
    networks = {_network_of(each) for each in listed}
    if len(networks) == 1:
        return networks.pop(), listed
    if not isinstance(model, str | os.PathLike) or (path := Path(os.path.realpath(model))) not in networks:
        raise InputError(f"{instances}: it names {len(networks)} networks; give one of them as the model")
    return path, [each for each in listed if _network_of(each) == path]


def _read_on_outputs(path: Path) -> Property:
    """A .rlv file's assertions, with its output nodes named as they are in any reduction of it."""
    network, formula = as_query(None, path, Budget())
    named = network.variables["Y"], network.variables["N"]
    outputs, nodes = (list(zip(each.nodes, each.positions, strict=True)) for each in named)

    def renamed(variable: Variable) -> Variable:
        kind, index = variable
        if kind == "N" and nodes[index] not in outputs:
            raise InputError(f"{path}: it asserts something of a hidden node, which a reduced network may not have")
        return ("Y", outputs.index(nodes[index])) if kind == "N" else variable

    return all_of(
        replace(each, terms=tuple((renamed(variable), weight) for variable, weight in each.terms))
        for each in formula.comparisons()
    )


class Listed(Sweep):
    name = "instances"

    def __init__(self, network: Network, listed: Sequence[Instance]) -> None:
        self.boxes, self._questions, contents = [], [], []
        for name, instance in {plain(each.property): each for each in listed}.items():
            path = (instance.folder / instance.property).absolute()
            formula = _read_on_outputs(path) if is_rlv(path) else load_property(path)
            with origin(path):
                if isinstance(formula, Property):
                    check_variables(network, formula)
                elif formula.extends_the_model:
                    raise InputError("a study takes linear queries about one network's own inputs and outputs")
                self.boxes += input_boxes(network, as_region(formula, network, Budget())[0])
            self._questions.append(Question(Topic(name), partial(verify, property=formula), instance.timeout))
            contents += [f"{name} {instance.timeout}".encode(), read_bytes(path, MAX_TEXT_BYTES)]
        self.identity = digest(*contents)
        self.description = f"The queries are {len(self._questions)} rows of an instances file."

    def questions(self, boundary: tuple[float, float] | None) -> list[Question]:
        return self._questions
