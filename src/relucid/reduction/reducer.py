"""Applying methods to a loaded network, and measuring what comes of it."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import onnx

from relucid.core.arrays import Array
from relucid.core.errors import InputError
from relucid.core.extras import require
from relucid.formats.onnx.agreement import agrees
from relucid.formats.onnx.classes import class_metadata, class_names
from relucid.formats.writers.editing import with_duplicates_merged
from relucid.graph.network import Network
from relucid.reduction.data import Boxes, Data, ReductionInputs, Stability, rows_of
from relucid.reduction.draft import Draft, graph_to_write
from relucid.reduction.layers import after_layers
from relucid.reduction.measuring import latencies, parameters_of, session_of
from relucid.reduction.methods import METADATA_KEY, METHODS, MethodStep, Settings

_CLOSE = 0.05  # of the range of a lone output: closer than this to the original's counts as agreeing


@dataclass(frozen=True)
class Summary:
    units: int  # nonlinear ones: activations and pooling windows
    parameters: int  # weights, biases and the like that are not zero
    accuracy: float | None  # a share of the test samples; with no labels, agreement with the original
    stored_parameters: int  # with the zeros
    size: int  # of the ONNX file in bytes, with any external weights
    latency: float | None = None  # seconds for one input in onnxruntime, on one thread, if it was `timed`


@dataclass(frozen=True)
class Reduction:
    """A reduced network, and how it compares with the original.

    Attributes:
        model: The reduced network, as an ONNX model.
        before, after: Each network's `units`, `parameters`, `stored_parameters`, `size`, `latency` and `accuracy`.
        description: How it was made. The model's metadata says so too.
        measure: What `accuracy` is: "accuracy", "agreement" with the original, or None if there was no data.
        samples: How many that was measured on.
        difference: The largest difference between the two networks' outputs on those samples.
        proved_difference: For the method "exact", a bound on that difference over the query's region, in real
            arithmetic.
    """

    model: onnx.ModelProto = field(repr=False)
    before: Summary
    after: Summary
    description: str
    measure: str | None
    samples: int
    difference: float | None
    proved_difference: float | None


class Reducer:
    """One network with its data, for any number of reductions. With no data, `boxes` are sampled."""

    def __init__(
        self, network: Network, data: Data | None = None, boxes: Boxes = (), lowest_wins: bool = False
    ) -> None:
        self.network, self.boxes, self.lowest_wins = network, boxes, lowest_wins
        self.data = Data.sampled(boxes) if data is None and boxes else data
        outputs = len(network.variables["Y"])
        if not self.data:
            return
        for part in (self.data.training, self.data.test):
            if part.labels is not None and 1 < outputs <= part.labels.max():
                raise InputError(f"a label is {part.labels.max()}, and the network has {outputs} outputs")

    @cached_property
    def original(self) -> Draft:
        return Draft.of(self.network)

    @cached_property
    def before(self) -> Summary:
        size = len(self.network.source or b"") or self.original.model.ByteSize()
        return self._summary(self.original, size, self._original_outputs, {})

    def check(self, steps: Sequence[MethodStep], settings: Settings) -> None:
        """Refuse what cannot be done, before any of the work."""
        if self.network.is_quantized:
            raise InputError("the network's activations are quantized already; reduce the one that it was made from")
        graph = self.original.graph
        hidden = after_layers(graph) or graph.sizes
        if any(node.id in hidden and not node.op.is_continuous for node in graph.nodes):
            raise InputError("a network with comparisons or other jumps after its first layer cannot be reduced")
        for step in steps:
            if settings.trains(step) or (self.data and step.method == "quantize" and settings.bits == 1):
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
        draft, generator = self.original, np.random.default_rng(settings.seed)
        training, test = (self.data.training, self.data.test) if self.data else (None, None)
        stability = Stability()
        with np.errstate(all="ignore"):
            for name, amount in steps:
                report = partial(on_progress or (lambda name, share: None), name)
                report(0.0)
                job = ReductionInputs(
                    self.original, training, self.boxes, settings, generator, report, self.lowest_wins, test, stability
                )
                if name == "quantize":
                    from relucid.reduction.quantizing import quantize

                    model, draft, rounded = quantize(draft, job)  # it is the last method
                    return self._result(
                        draft, with_duplicates_merged(model, self.original.model), rounded, steps, settings
                    )
                module, function = METHODS[name].function.split(".")
                draft = getattr(importlib.import_module(f"{__package__}.{module}"), function)(draft, amount, job)
                if (merged := with_duplicates_merged(draft.model, self.original.model)) is not draft.model:
                    draft = Draft(merged, draft.input_shapes)
            return self._result(draft, deepcopy(draft.model), None, steps, settings)

    def latencies_with(self, model: onnx.ModelProto) -> tuple[float, float]:
        """The latency of the original, and that of a model which was made from it."""
        sessions = [session_of(each, self.original, with_labels=True) for each in (self.original.model, model)]
        point = rows_of(self.data.test, np.arange(1))[0] if self.data else np.zeros(self.network.graph.input_size)
        before, after = latencies(sessions, point)
        return before, after

    def timed(self, reduction: Reduction) -> Reduction:
        """The reduction with the latencies of both models."""
        before, after = self.latencies_with(reduction.model)
        return replace(
            reduction, before=replace(reduction.before, latency=before), after=replace(reduction.after, latency=after)
        )

    def _result(
        self,
        draft: Draft,
        model: onnx.ModelProto,
        rounded: Mapping[str, Array] | None,
        steps: Sequence[MethodStep],
        settings: Settings,
    ) -> Reduction:
        """`model` is a copy of the draft's, or else a quantized one, which has these `rounded` weights."""
        description, proved = settings.describe(steps), None
        if self.network.reduction:
            description = f"{self.network.reduction}; then {description}"
        metadata = {each.key: each.value for each in model.metadata_props}
        if self.network.classes and self.network.classes != class_names(model):  # the user has named them
            metadata |= class_metadata(self.network.classes)
        onnx.helper.set_model_props(model, metadata | {METADATA_KEY: description})
        session, network = session_of(model, draft), draft.network
        if (dtype := session.sample()[0][0].dtype.name) != network.element_type:
            network = replace(network, element_type=dtype, computes_in=dtype)
        if rounded is None and not self.network.runs_quantized and not agrees(network, session):
            raise InputError("onnxruntime does not compute what the reduction meant, so the model is not written")
        outputs, original = self._run(session, dtype), self._original_outputs
        if all(step.method == "exact" for step in steps):
            proved = 0.0 if self.network.source else self._rounding_bound()
        measured: tuple[str | None, int, float | None] = None, 0, None
        if self.data and outputs is not None and original is not None:
            measured = self.measure, len(outputs), float(np.abs(outputs - original).max())
        after = self._summary(draft, model.ByteSize(), outputs, rounded or {})
        return Reduction(model, self.before, after, description, *measured, proved)

    def _rounding_bound(self) -> float:
        from relucid.reduction.rounding_bound import rounding_bound

        return rounding_bound(graph_to_write(self.network), self.boxes)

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
        return self._run(self.network.run, "float64")

    def _summary(self, draft: Draft, size: int, outputs: Array | None, rounded: Mapping[str, Array]) -> Summary:
        accuracy, original = None, self._original_outputs
        if outputs is not None and original is not None:
            winners = partial(np.argmin if self.lowest_wins else np.argmax, axis=1)
            if outputs.shape[1] == 1:
                is_right = np.isclose(outputs, original, rtol=1e-5, atol=_CLOSE * np.ptp(original))
            else:
                is_right = winners(outputs) == (winners(original) if self._labels is None else self._labels)
            accuracy = float(is_right.mean())
        arrays = parameters_of(draft, rounded)
        not_zero, stored = int(sum(map(np.count_nonzero, arrays))), sum(array.size for array in arrays)
        return Summary(draft.units, not_zero, accuracy, stored, size)
