"""The networks that `tune` tries, and the work that making them takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnx

from relucid.bounding.costs import Costs
from relucid.core.budget import Budget
from relucid.core.errors import InputError
from relucid.formats.onnx import import_model
from relucid.graph.network import Network
from relucid.reduction.data import Data
from relucid.reduction.methods import MethodStep, Settings
from relucid.reduction.reducer import Reducer
from relucid.search.counted import work_of_pass
from relucid.studies.measurements import Measurement, TuningLimits
from relucid.studies.variants import percent

# Work, in the nominal seconds of `search/counted.py`
_WORK_OF_EDITING = 0.05  # reading and writing a model, whatever its size
_COLUMNS_OF_EDITING = 20_000  # for the statistics of a reduction and for its refit
_WORK_OF_A_RUN = 3e-5  # for each sample that onnxruntime is given, beyond its arithmetic
_PASSES_OF_A_STEP, _COLUMNS_OF_A_STEP = 7, 60  # a step of `stabilize` takes as long as these

_PRODUCTS_PER_NODE = 5000  # onnxruntime takes as long to start a node as for so many multiplications


@dataclass(eq=False)
class Allowance:
    """The work that `tune` may do, in nominal seconds, and the clock that may cut it short."""

    work: float
    clock: Budget
    spent: float = 0.0

    def spend(self, work: float) -> None:
        self.spent += work

    def has_spent(self, share: float) -> bool:
        return self.spent >= share * self.work


@dataclass(eq=False)
class Candidate:
    """`objection` says why it was dropped. The original has no `model`."""

    description: str
    model: onnx.ModelProto | None = field(repr=False)
    units: int
    parameters: int
    size: int  # in bytes
    accuracy: float  # on the data for choosing, in percent
    latency: float = 1.0  # by a count of its operations, as a multiple of the original's
    trial: Measurement | None = None  # in nominal seconds, on the queries for choosing
    objection: str | None = None
    is_too_strong: bool = False  # it loses too much accuracy, so a gentler one may do

    def network(self) -> Network:
        assert self.model
        return import_model(self.model, Budget())

    def misfit(self, limits: TuningLimits) -> str | None:
        """What is wrong with its file, however quickly it is verified."""
        if self.size > limits.size:
            return "its file is too large"
        if self.latency > limits.latency:
            return "it takes too long to run"
        if limits.bits and self.model is None:
            return "it is not quantized"
        return None


class Workshop:
    """Makes each candidate once. The test set of `reducer` is the data for choosing."""

    def __init__(self, reducer: Reducer, allowance: Allowance, on_status: Callable[[str], None]) -> None:
        assert reducer.data
        self._data, self.training_samples = reducer.data, len(reducer.data.training.values)
        self._allowance, self._on_status, before = allowance, on_status, reducer.before
        self.original = Candidate("original", None, before.units, before.parameters, before.size, percent(before))
        self._operations = _operations(reducer.original.model, reducer.network)
        self._reducers = {self.original: reducer}  # and that of the latest other parent; a network takes much memory
        self.made: dict[tuple[Candidate, tuple[MethodStep, ...], Settings], Candidate] = {}

    def work_of_step(self, parent: Candidate) -> float:
        """The work of one step of training this network on intervals. Other training takes about half as much."""
        return _PASSES_OF_A_STEP * work_of_pass(self._reducer_of(parent).original.graph, _COLUMNS_OF_A_STEP)

    def make(self, parent: Candidate, steps: Sequence[MethodStep], settings: Settings) -> Candidate:
        key = parent, tuple(steps), settings
        if key not in self.made:
            description = settings.describe(steps) + (f", {settings.steps} steps" if settings.steps else "")
            if parent is not self.original:
                description = f"{parent.description}; then {description}"
            try:
                self.made[key] = self._reduced(parent, steps, settings, description)
            except InputError as error:
                objection = f"it cannot be made: {error}"
                self.made[key] = Candidate(description, None, 0, 0, 0, 0.0, objection=objection, is_too_strong=True)
        return self.made[key]

    def _reducer_of(self, parent: Candidate) -> Reducer:
        if parent not in self._reducers:
            self._reducers = {
                self.original: self._reducers[self.original],
                parent: Reducer(parent.network(), self._data),
            }
        return self._reducers[parent]

    def accuracy_on(self, data: Data, candidate: Candidate) -> float:
        """A candidate's accuracy on the test set of `data`, in percent."""
        network = candidate.network() if candidate.model else self._reducers[self.original].network
        return percent(Reducer(network, data).before)

    def _reduced(self, parent: Candidate, steps: Sequence[MethodStep], settings: Settings, name: str) -> Candidate:
        def on_progress(method: str, share: float) -> None:
            self._allowance.clock.check()
            self._on_status(f"making {settings.describe(steps)}")

        reducer, samples = self._reducer_of(parent), len(self._data.test.values)
        columns = samples + min(_COLUMNS_OF_EDITING, 5 * self.training_samples)
        self._allowance.spend(
            _WORK_OF_EDITING + _WORK_OF_A_RUN * samples + work_of_pass(reducer.original.graph, columns)
        )
        self._allowance.spend((settings.steps or 0) * self.work_of_step(parent))
        reduction = reducer.reduce(steps, settings, on_progress)
        model, after = reduction.model, reduction.after
        candidate = Candidate(name, model, after.units, after.parameters, after.size, percent(after))
        candidate.latency = _operations(model, candidate.network()) / self._operations
        return candidate


def _operations(model: onnx.ModelProto, network: Network) -> int:
    """A stand-in for the time of one run, which no load on the machine changes."""
    needed = network.graph.part_for(network.variables["Y"].nodes.tolist())
    return Costs(needed).column + _PRODUCTS_PER_NODE * len(model.graph.node)
