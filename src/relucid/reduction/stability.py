"""Fine-tuning that makes units stable, and the class certain, on small boxes of inputs.

It trains on interval bounds. They are looser than a verifier's, so a network that they suit is easy for any engine.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional

from relucid.reduction.data import ReductionInputs, rows_of
from relucid.reduction.draft import Draft
from relucid.reduction.intervals import IntervalPass, TrainingBoxes
from relucid.reduction.layers import learnt_terms
from relucid.reduction.pruning import without_reading
from relucid.reduction.torch_graph import TorchGraph
from relucid.reduction.torch_operators import Tensor, tensor
from relucid.reduction.training import RATE, Batch, Teacher, optimise, rate_share, step_count
from relucid.reduction.units import ModelUnits, without_idle_units

_RAMP = 0.3  # the share of the steps over which the boxes grow to their full size
_STABILITY, _WIDTH, _DECAY = 0.5, 0.1, 0.2  # weights in the loss, beside 1 for the worst case's class
_BOXES = 32  # in a step
_SMALLEST_PART = 2**-6  # of a query's box, along each side
_LAST_LOOKS = 128  # batches of boxes on which a unit must be silent to be removed
_PACE = 2.0  # relative to other training; weights that suit intervals are far from those that only fit the data
_CAUTION = 0.25  # of that pace for a network that normalises its layers, as a transformer does; larger steps wreck it

# Where accuracy is to be kept. The boxes' size is then a share of their full size.
_FIRST_SIZE, _LARGEST_SIZE = 0.1, 1.25  # boxes somewhat larger than the queries' leave fewer close calls
_REVIEWS, _STEPS_PER_REVIEW = (10, 40), 80
_GAIN = 2.0  # the logarithm of the size moves by so many times the relative room in the error rate
_MOST_CHANGE = 0.5  # in that logarithm
_NOISE = 0.3  # at the peak rate, the error rate is higher by about this share than it will be at the end
_HOPELESS = 2.0  # a loss on boxes above this means that the bounds have exploded, as they can through a normalisation
_RETREAT = 0.8  # the size then shrinks by this at once, since such bounds teach nothing and cost accuracy
_TEST_BATCH = 256


class _Regions:
    """Where the network is to be stable: around the data, within a query, or both."""

    def __init__(self, job: ReductionInputs) -> None:
        self._epsilon, self._limits, self._generator = job.settings.epsilon, job.input_range, job.generator
        self._boxes = tensor(np.array(job.boxes))

    def around(self, batch: Batch, size: float) -> TrainingBoxes | None:
        if self._epsilon is None:
            return None
        inputs, radius = batch.inputs[:_BOXES], size * self._epsilon
        return TrainingBoxes(low=(inputs - radius).clamp(*self._limits), high=(inputs + radius).clamp(*self._limits))

    def within_query(self, size: float) -> TrainingBoxes | None:
        """Parts of all sizes, as a search that splits the region meets them."""
        if not len(self._boxes):
            return None
        low, high = self._boxes[self._generator.integers(len(self._boxes), size=_BOXES)].unbind(1)
        part = size * _SMALLEST_PART ** self._generator.random((_BOXES, 1))
        middle = part / 2 + (1 - part) * self._generator.random(low.shape)
        return TrainingBoxes(centre=low + (high - low) * tensor(middle), radius=(high - low) * tensor(part / 2))


class _AccuracyKeeper:
    """Now and then it tests the network, and makes the boxes as large as the least accuracy allows."""

    def __init__(self, network: TorchGraph, steps: int, size: float, job: ReductionInputs) -> None:
        assert job.test is not None and job.test.labels is not None and job.settings.least_accuracy is not None
        self._network, self.size = network, size
        self._inputs = torch.from_numpy(rows_of(job.test, np.arange(len(job.test.labels))))
        self._labels, self._most_error = torch.tensor(job.test.labels), 1 - job.settings.least_accuracy
        self._reviews, self._reviewed = int(np.clip(steps // _STEPS_PER_REVIEW, *_REVIEWS)), 0
        self._last_accurate: list[Tensor] | None = None

    def size_at(self, done: float) -> float:
        if int(done * self._reviews) > self._reviewed:
            self._reviewed += 1
            aim = self._most_error * (1 + _NOISE * rate_share(done)) + 1 / len(self._labels)
            change = np.clip(_GAIN * (1 - self._review() / aim), -_MOST_CHANGE, _MOST_CHANGE)
            self.size = min(self.size * math.exp(change), _LARGEST_SIZE)
        return self.size

    def finish(self) -> None:
        """Go back to the last weights that were accurate enough, if the final ones are not."""
        self._review()
        for (own, _), kept in zip(self._network.rates(1), self._last_accurate or (), strict=False):
            own.data.copy_(kept)

    def _review(self) -> float:
        """The error rate."""
        with torch.no_grad():
            classes = torch.cat([self._network(part).argmax(1) for part in self._inputs.split(_TEST_BATCH)])
        error = int((classes != self._labels).sum()) / len(classes)
        if error <= self._most_error and self._reviewed > self._reviews * _RAMP:
            self._last_accurate = [each.detach().clone() for each, _ in self._network.rates(1)]
        return error


def train_on_boxes(network: TorchGraph, steps: int, pace: float, job: ReductionInputs) -> None:
    """Train as `job.stability` says, and note there the size that the boxes have reached."""
    teacher, regions, stability = Teacher(job), _Regions(job), job.stability
    sizes = {layer: float(layer.weights.detach().abs().sum()) or 1.0 for layer in network.layers.values()}
    keeper, first_size = None, stability.size
    if job.settings.least_accuracy is not None:
        keeper = _AccuracyKeeper(network, steps, first_size or _FIRST_SIZE, job)

    def on_boxes(boxes: TrainingBoxes, labels: Tensor | None) -> Tensor:
        bounds = IntervalPass(network, boxes)
        # Bounds start out huge, and the logarithm keeps those from drowning the plain loss.
        if labels is None:
            return (
                _WIDTH * (bounds.outputs.radius.mean(1) / teacher.spread).log1p().mean()
                + _STABILITY * bounds.instability()
            )
        own = labels[:_BOXES]
        return functional.cross_entropy(teacher.worst_scores(bounds, own), own, reduction="none").log1p().mean()

    def loss(done: float) -> Tensor:
        stability.size = keeper.size_at(done) if keeper else max(min(done / _RAMP, 1), first_size)
        batch = teacher.batch()
        plain = teacher.loss(network, batch)
        robust = _DECAY * sum(layer.weights.abs().sum() / size for layer, size in sizes.items()) / max(len(sizes), 1)
        if boxes := regions.around(batch, stability.size):
            worst = on_boxes(boxes, batch.labels)
            robust = robust + worst
            if keeper and not worst.item() < _HOPELESS:
                keeper.size *= _RETREAT
        if boxes := regions.within_query(stability.size):
            robust = robust + on_boxes(boxes, None)
            plain = plain + teacher.loss(network, teacher.unlabelled(boxes.centre))
        return (1 - stability.weight) * plain + stability.weight * robust

    if any((op := node.op.as_activation) and not op.is_neuron for node in network.graph.nodes):
        pace *= _CAUTION
    optimise(network, network.rates(RATE * pace * teacher.pace), steps, loss, job)
    if keeper:
        keeper.finish()


def stabilize(draft: Draft, amount: float, job: ReductionInputs) -> Draft:
    """`amount` is the weight of the worst case on a box against the plain loss."""
    network = TorchGraph(draft.trainable)
    job.stability.weight, job.stability.size = amount, 0.0
    train_on_boxes(network, step_count(network.graph, job), _PACE, job)
    return _without_silent_units(draft.with_weights(network.trained()), job)


def _last_looks(job: ReductionInputs) -> Iterator[TrainingBoxes]:
    teacher, regions = Teacher(job), _Regions(job)
    for _ in range(_LAST_LOOKS):
        batch = teacher.batch()
        yield TrainingBoxes(low=batch.inputs, high=batch.inputs)
        yield from filter(None, (regions.around(batch, 1), regions.within_query(1)))


def _without_silent_units(draft: Draft, job: ReductionInputs) -> Draft:
    """Training makes many units stable by switching them off."""
    network, units = TorchGraph(draft.graph), ModelUnits(draft)
    sources = {(node.id, number): node.sources[number] for node, number, _ in learnt_terms(draft.graph)}
    silent = {place: np.ones(draft.graph.sizes[source], bool) for place, source in sources.items()}
    with torch.no_grad():
        for boxes in _last_looks(job):
            bounds = IntervalPass(network, boxes)
            for place, mask in silent.items():
                mask &= bounds.is_silent(sources[place])
            if not units.read_only_as(silent).any():
                return draft
    return without_idle_units(without_reading(units, units.removable(units.read_only_as(silent)), job))
