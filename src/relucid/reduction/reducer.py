"""Applying methods to a loaded network, and measuring what comes of it."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import onnx

from relucid.core.arrays import Array
from relucid.core.errors import InputError
from relucid.core.extras import require
from relucid.formats.onnx.classes import name_classes
from relucid.formats.onnx.runtime import Session
from relucid.formats.writers.onnx_model import OnnxWriter
from relucid.graph.graph import Graph
from relucid.graph.network import Network
from relucid.reduction.data import Boxes, Data, ReductionInputs, rows_of
from relucid.reduction.intake import graph_of, interface_of
from relucid.reduction.layers import count_parameters, count_units
from relucid.reduction.methods import METADATA_KEY, METHODS, MethodStep, Settings
from relucid.reduction.tidying import with_scalings_folded

_CLOSE = 0.05  # of the range of a lone output: closer than this to the original's counts as agreeing


@dataclass(frozen=True)
class Summary:
    units: int  # nonlinear ones: activations and pooling windows
    parameters: int  # weights and biases that are not zero
    accuracy: float | None  # a share of the test samples; with no labels, agreement with the original


@dataclass(frozen=True)
class Reduction:
    model: onnx.ModelProto = field(repr=False)
    before: Summary
    after: Summary
    description: str  # also in the model's metadata
    measure: str | None  # what `accuracy` is: "accuracy", "agreement", or None with no data
    samples: int  # that it was measured on
    difference: float | None  # the largest between the two networks' outputs on those samples
    proved_difference: float | None  # for `exact` alone: a bound on it over the query's region, in real arithmetic


class Reducer:
    """One network with its data, for any number of reductions. With no data, `boxes` are sampled."""

    def __init__(
        self, network: Network, data: Data | None = None, boxes: Boxes = (), lowest_wins: bool = False
    ) -> None:
        self.network, self.boxes, self.lowest_wins = network, boxes, lowest_wins
        self.data = Data.sampled(boxes) if data is None and boxes else data
        self.graph, self.interface = graph_of(network), interface_of(network)
        outputs = len(network.variables["Y"])
        if not self.data:
            return
        for part in (self.data.training, self.data.test):
            if part.labels is not None and 1 < outputs <= part.labels.max():
                raise InputError(f"a label is {part.labels.max()}, and the network has {outputs} outputs")

    @cached_property
    def before(self) -> Summary:
        return self._summary(self.graph, self._original_outputs)

    def check(self, steps: Sequence[MethodStep], settings: Settings) -> None:
        """Refuse what cannot be done, before any of the work."""
        if self.network.is_quantized:
            raise InputError("the network's activations are quantized already; reduce the one that it was made from")
        if self.graph.has_steps:
            raise InputError("a network with comparisons or other jumps, such as Sign or ArgMax, cannot be reduced")
        for step in steps:
            if settings.trains(step):
                require(step.method, "torch")
            if step.method == "exact" and not self.boxes:
                raise InputError("exact needs the region of a query (--query)")
            if settings.needs_data(step) and not self.data:
                raise InputError(f"{step.method} needs inputs here: give data (--data) or a region (--query)")
            if step.method == "stabilize" and not self.boxes and settings.epsilon is None:
                raise InputError("stabilize needs a radius around the data (--epsilon) or a region (--query)")

    def reduce(
        self, steps: Sequence[MethodStep], settings: Settings, on_progress: Callable[[str, float], None] | None = None
    ) -> Reduction:
        """`on_progress` gets a method's name and the share of it that is done. It may raise to stop the work."""
        self.check(steps, settings)
        graph, generator = self.graph, np.random.default_rng(settings.seed)
        training = self.data.training if self.data else None
        writer = None
        with np.errstate(all="ignore"):
            for name, amount in steps:
                report = partial(on_progress or (lambda name, share: None), name)
                report(0.0)
                job = ReductionInputs(self.graph, training, self.boxes, settings, generator, report, self.lowest_wins)
                if name != "exact":
                    graph = with_scalings_folded(graph)
                if name == "quantize":
                    from relucid.reduction.quantizing import quantizing_writer

                    writer = quantizing_writer(graph, self.interface, job)
                else:
                    module, function = METHODS[name].function.split(".")
                    graph = getattr(importlib.import_module(f"{__package__}.{module}"), function)(graph, amount, job)
            return self._result(graph, (writer or OnnxWriter(graph, self.interface)).model(), steps, settings)

    def _result(
        self, graph: Graph, model: onnx.ModelProto, steps: Sequence[MethodStep], settings: Settings
    ) -> Reduction:
        description, proved = settings.describe(steps), None
        if self.network.reduction:
            description = f"{self.network.reduction}; then {description}"
        onnx.helper.set_model_props(model, {METADATA_KEY: description})
        if self.network.classes is not None:  # so that a label means the same for both
            name_classes(model, self.network.classes)
        shapes = {port.name: port.shape for port in self.interface.inputs}
        session = Session(model.SerializeToString(), shapes, [port.name for port in self.interface.outputs])
        outputs, original = self._run(session, "float32"), self._original_outputs
        if all(step.method == "exact" for step in steps):
            from relucid.reduction.exact import rounding_bound

            # A final Softmax only brings outputs closer, and a LogSoftmax at most doubles their distance.
            proved = rounding_bound(graph, self.boxes) * (2 if self.network.after_scores == "LogSoftmax" else 1)
        measured: tuple[str | None, int, float | None] = None, 0, None
        if self.data and outputs is not None and original is not None:
            measured = self.measure, len(outputs), float(np.abs(outputs - original).max())
        return Reduction(model, self.before, self._summary(graph, outputs), description, *measured, proved)

    @property
    def measure(self) -> str:
        return "agreement" if self._labels is None else "accuracy"

    @property
    def _labels(self) -> Array | None:
        return self.data.test.labels if self.data and len(self.network.variables["Y"]) > 1 else None

    def _run(self, function: Callable[[Array], Array], element_type: str) -> Array | None:
        if self.data is None:
            return None
        rows = rows_of(self.data.test, np.arange(len(self.data.test.values)))
        return np.array([function(row) for row in rows.astype(element_type, copy=False)])

    @cached_property
    def _original_outputs(self) -> Array | None:
        if self.network.replay:
            return self._run(self.network.replay, self.network.element_type)
        return self._run(lambda row: self.graph.evaluate(row[:, None])[self.graph.last][:, 0], "float64")

    def _summary(self, graph: Graph, outputs: Array | None) -> Summary:
        accuracy, original = None, self._original_outputs
        if outputs is not None and original is not None:
            winners = partial(np.argmin if self.lowest_wins else np.argmax, axis=1)
            if outputs.shape[1] == 1:
                is_right = np.isclose(outputs, original, rtol=1e-5, atol=_CLOSE * np.ptp(original))
            else:
                is_right = winners(outputs) == (winners(original) if self._labels is None else self._labels)
            accuracy = float(is_right.mean())
        return Summary(count_units(graph), count_parameters(graph), accuracy)
