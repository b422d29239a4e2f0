"""Fine-tuning that makes units stable, and the class certain, on small boxes of inputs.

It trains on interval bounds. They are looser than a verifier's, so a network that they suit is easy for any engine.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from relucid.model.graph import INPUT, Graph, Node
from relucid.ops import Activation, Affine, PiecewiseLinear
from relucid.ops.maps import Dense
from relucid.reduction.data import Job
from relucid.reduction.torch_graph import Tensor, TorchGraph, activate, gathered, tensor
from relucid.reduction.training import Batch, Teacher, train

_RAMP = 0.3  # the share of the steps over which the boxes grow to their full size
_STABILITY = 0.3
_DECAY = 0.02
_BOXES = 64  # in a step
_SMALLEST_PART = 2**-6  # of a query's box, along each side


class Boxes(NamedTuple):
    centre: Tensor
    radius: Tensor

    @staticmethod
    def between(low: Tensor, high: Tensor) -> Boxes:
        return Boxes((low + high) / 2, (high - low) / 2)


class _Intervals:
    """Interval arithmetic on a batch of boxes."""

    def __init__(self, network: TorchGraph, inputs: Boxes) -> None:
        self._network, self._centres, self._radii = network, {INPUT: inputs.centre}, {INPUT: inputs.radius}
        doubts = []
        for node in network.graph.nodes:
            if isinstance(node.op, Affine):
                self._centres[node.id], self._radii[node.id] = network.affine(node, self._centres), self._spread(node)
                continue
            centre, radius = self._centres[node.sources[0]], self._radii[node.sources[0]]
            step = self._activation if isinstance(node.op, Activation) else self._pool
            (self._centres[node.id], self._radii[node.id]), gap = step(node, centre - radius, centre + radius)
            doubts.append(gap.mean() / (centre.std() + radius.mean() + 1e-12))
        # The mean slack of a unit's relaxation, relative to its layer's values. It is zero for a stable unit.
        self.instability = sum(doubts) / max(len(doubts), 1)

    def _spread(self, node: Node) -> Tensor:
        terms = ((self._network.terms[node.id, number], source) for number, source in enumerate(node.sources))
        return sum(term.apply(self._radii[source], term.weights.abs()) for term, source in terms)

    def _activation(self, node: Node, low: Tensor, high: Tensor) -> tuple[Boxes, Tensor]:
        op = node.op
        assert isinstance(op, Activation)
        at_low, at_high = activate(op, low), activate(op, high)
        if not isinstance(op, PiecewiseLinear):
            return Boxes.between(at_low, at_high), (at_low + at_high - 2 * activate(op, (low + high) / 2)).abs()
        gap = sum(torch.minimum(point - low, high - point).relu() for point in op.breakpoints)
        if op.slope_range[0] < 0:
            return Boxes.between(activate(op, low.relu() - (-high).relu()), torch.maximum(at_low, at_high)), gap
        return Boxes.between(at_low, at_high), gap

    def _pool(self, node: Node, low: Tensor, high: Tensor) -> tuple[Boxes, Tensor]:
        groups = self._network.groups[node.id]
        floor, leader = gathered(low, groups).max(2)
        ceilings = gathered(high, groups)
        is_leader = groups == groups[torch.arange(len(groups)), leader][..., None]
        rival = ceilings.masked_fill(is_leader, -torch.inf).max(2).values
        ceiling = torch.maximum(rival, ceilings.gather(2, leader[..., None])[..., 0])
        return Boxes.between(floor, ceiling), (rival - floor).relu()

    @property
    def output_radius(self) -> Tensor:
        return self._radii[self._network.graph.last]

    def worst_scores(self, classes: Tensor, sign: float) -> Tensor:
        """Upper bounds on how far each class can lead the given one."""
        network, last = self._network, self._network.graph.nodes[-1]
        scores, term = sign * self._centres[last.id], network.terms[last.id, 0]
        if len(last.sources) == 1 and isinstance(term.map, Dense):  # subtracting the rows first is tighter
            differences = (term.weights - term.weights.index_select(0, classes)[:, None]).abs()
            slack = (differences @ self._radii[last.sources[0]][..., None])[..., 0]
        else:
            radius = self.output_radius
            slack = (radius + radius.gather(1, classes[:, None])).scatter(1, classes[:, None], 0)
        return scores - scores.gather(1, classes[:, None]) + slack


def stabilize(graph: Graph, amount: float, job: Job) -> Graph:
    """`amount` is the weight of the worst case on a box against the plain loss."""
    network, teacher, epsilon = TorchGraph(graph), Teacher(job), job.settings.epsilon
    assert job.training is not None
    lows, highs = (tensor(np.array(each)) for each in zip(*job.boxes, strict=True)) if job.boxes else (None, None)
    limits = job.input_range
    sizes = [float(layer.weights.detach().abs().sum()) or 1.0 for layer in network.layers]

    def around_data(batch: Batch, growth: float) -> tuple[Boxes, Tensor | None]:
        assert epsilon is not None
        inputs, radius = batch.inputs[:_BOXES], growth * epsilon
        boxes = Boxes.between((inputs - radius).clamp(*limits), (inputs + radius).clamp(*limits))
        return boxes, None if batch.labels is None else batch.labels[:_BOXES]

    def within_query(growth: float) -> Boxes:
        """Parts of all sizes, as a search that splits the region meets them."""
        assert lows is not None and highs is not None
        chosen = job.generator.integers(len(lows), size=_BOXES)
        part, place = (
            growth * _SMALLEST_PART ** job.generator.random((_BOXES, 1)),
            job.generator.random((_BOXES, graph.input_size)),
        )
        low, width = lows[chosen], highs[chosen] - lows[chosen]
        return Boxes(low + width * tensor(part / 2 + place * (1 - part)), width * tensor(part / 2))

    def on_boxes(boxes: Boxes, labels: Tensor | None) -> Tensor:
        bounds = _Intervals(network, boxes)
        if labels is None:
            worst = 0.1 * (bounds.output_radius.mean(1) / teacher.spread).log1p().mean()
        else:
            # Bounds start out huge, and the logarithm keeps those from drowning the plain loss.
            worst = functional.cross_entropy(bounds.worst_scores(labels, teacher.sign), labels, reduction="none")
            worst = worst.log1p().mean()
        return worst + _STABILITY * bounds.instability

    def loss(done: float) -> Tensor:
        batch, growth = teacher.batch(), min(done / _RAMP, 1)
        plain = teacher.loss(network(batch.inputs), batch)
        robust = _DECAY * sum(
            layer.weights.abs().sum() / size for layer, size in zip(network.layers, sizes, strict=True)
        )
        if epsilon is not None:
            robust = robust + on_boxes(*around_data(batch, growth))
        if job.boxes:
            boxes = within_query(growth)
            inside = Batch(boxes.centre, teacher.outputs(boxes.centre), None)
            robust, plain = robust + on_boxes(boxes, None), plain + teacher.loss(network(inside.inputs), inside)
        return (1 - amount) * plain + amount * robust

    return train(network, loss, job, teacher.pace)
