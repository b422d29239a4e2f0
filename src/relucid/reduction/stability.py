"""Fine-tuning that makes units stable, and the class certain, on small boxes of inputs.

It trains on interval bounds. They are looser than a verifier's, so a network that they suit is easy for any engine.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional

from relucid.reduction.data import ReductionInputs
from relucid.reduction.draft import Draft
from relucid.reduction.intervals import IntervalPass, TrainingBoxes
from relucid.reduction.layers import learnt_terms
from relucid.reduction.pruning import without_reading
from relucid.reduction.torch_graph import Tensor, TorchGraph, tensor
from relucid.reduction.training import Batch, Teacher, train
from relucid.reduction.units import ModelUnits, without_idle_units

_RAMP = 0.3  # the share of the steps over which the boxes grow to their full size
_STABILITY, _WIDTH, _DECAY = 0.5, 0.1, 0.2  # weights in the loss, beside 1 for the worst case's class
_BOXES = 32  # in a step
_SMALLEST_PART = 2**-6  # of a query's box, along each side
_LAST_LOOKS = 128  # batches of boxes on which a unit must be silent to be removed


class _Regions:
    """Where the network is to be stable: around the data, within a query, or both."""

    def __init__(self, job: ReductionInputs) -> None:
        self._epsilon, self._limits, self._generator = job.settings.epsilon, job.input_range, job.generator
        self._boxes = tensor(np.array(job.boxes))

    def around(self, batch: Batch, growth: float) -> TrainingBoxes | None:
        if self._epsilon is None:
            return None
        inputs, radius = batch.inputs[:_BOXES], growth * self._epsilon
        return TrainingBoxes.between((inputs - radius).clamp(*self._limits), (inputs + radius).clamp(*self._limits))

    def within_query(self, growth: float) -> TrainingBoxes | None:
        """Parts of all sizes, as a search that splits the region meets them."""
        if not len(self._boxes):
            return None
        low, high = self._boxes[self._generator.integers(len(self._boxes), size=_BOXES)].unbind(1)
        part = growth * _SMALLEST_PART ** self._generator.random((_BOXES, 1))
        middle = part / 2 + (1 - part) * self._generator.random(low.shape)
        return TrainingBoxes(low + (high - low) * tensor(middle), (high - low) * tensor(part / 2))


def stabilize(draft: Draft, amount: float, job: ReductionInputs) -> Draft:
    """`amount` is the weight of the worst case on a box against the plain loss."""
    network, teacher, regions = TorchGraph(draft.for_training), Teacher(job), _Regions(job)
    sizes = {layer: float(layer.weights.detach().abs().sum()) or 1.0 for layer in network.layers}

    def on_boxes(boxes: TrainingBoxes, labels: Tensor | None) -> Tensor:
        bounds = IntervalPass(network, boxes)
        if labels is None:
            weight, worst = _WIDTH, bounds.output_radius.mean(1) / teacher.spread
        else:
            own = labels[:_BOXES]
            weight, worst = 1.0, functional.cross_entropy(bounds.worst_scores(own, teacher.sign), own, reduction="none")
        # Bounds start out huge, and the logarithm keeps those from drowning the plain loss.
        return weight * worst.log1p().mean() + _STABILITY * bounds.instability

    def loss(done: float) -> Tensor:
        batch, growth = teacher.batch(), min(done / _RAMP, 1)
        plain = teacher.loss(network, batch)
        robust = _DECAY * sum(layer.weights.abs().sum() / size for layer, size in sizes.items()) / max(len(sizes), 1)
        if boxes := regions.around(batch, growth):
            robust = robust + on_boxes(boxes, batch.labels)
        if boxes := regions.within_query(growth):
            robust = robust + on_boxes(boxes, None)
            plain = plain + teacher.loss(network, teacher.unlabelled(boxes.centre))
        return (1 - amount) * plain + amount * robust

    def last_looks() -> Iterator[TrainingBoxes]:
        for _ in range(_LAST_LOOKS):
            batch = teacher.batch()
            yield TrainingBoxes(batch.inputs, 0 * batch.inputs)
            yield from filter(None, (regions.around(batch, 1), regions.within_query(1)))

    trained = draft.with_weights(train(network, loss, job, teacher.pace), network.graph)
    return _without_silent_units(trained, last_looks(), job)


def _without_silent_units(draft: Draft, samples: Iterator[TrainingBoxes], job: ReductionInputs) -> Draft:
    """Training makes many units stable by switching them off."""
    network = TorchGraph(draft.for_training)
    sources = [node.sources[number] for node, number, _ in learnt_terms(network.graph)]
    silent = [np.ones(network.graph.sizes[source], bool) for source in sources]
    with torch.no_grad():
        for boxes in samples:
            bounds = IntervalPass(network, boxes)
            for source, mask in zip(sources, silent, strict=True):
                mask &= bounds.is_silent(source)
    units = ModelUnits(draft)
    gone = units.read_only_as(dict(zip(draft.places(draft.graph), silent, strict=True)))
    return without_idle_units(without_reading(units, units.removable(gone), job))
