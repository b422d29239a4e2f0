"""Interval arithmetic on a batch of boxes, in PyTorch, so that training can narrow the bounds."""

from __future__ import annotations

from typing import NamedTuple

import torch

from relucid.core.arrays import Mask
from relucid.graph.graph import INPUT, Node
from relucid.ops import Activation
from relucid.reduction.map_rules import rules_of
from relucid.reduction.torch_graph import Tensor, TorchGraph, activate, gathered

_NOT_ZERO = 1e-12


class TrainingBoxes(NamedTuple):
    centre: Tensor
    radius: Tensor

    @staticmethod
    def between(low: Tensor, high: Tensor) -> TrainingBoxes:
        return TrainingBoxes((low + high) / 2, (high - low) / 2)


class IntervalPass:
    def __init__(self, network: TorchGraph, inputs: TrainingBoxes) -> None:
        self._network, self._centres, self._radii = network, {INPUT: inputs.centre}, {INPUT: inputs.radius}
        doubts = []
        for node in network.graph.nodes:
            if node.op.as_affine:
                self._centres[node.id], self._radii[node.id] = network.affine(node, self._centres), self._spread(node)
                continue
            centre, radius = self._centres[node.sources[0]], self._radii[node.sources[0]]
            if activation := node.op.as_activation:
                boxes, gap = self._activation(activation, centre - radius, centre + radius)
            else:
                boxes, gap = self._pool(node, centre - radius, centre + radius)
            self._centres[node.id], self._radii[node.id] = boxes
            doubts.append(gap.mean() / (centre.std(correction=0) + radius.mean() + _NOT_ZERO))
        # The mean slack of a unit's relaxation, relative to its layer's values. It is zero for a stable unit.
        self.instability = sum(doubts) / max(len(doubts), 1)

    def _spread(self, node: Node) -> Tensor:
        terms = ((self._network.terms[node.id, number], source) for number, source in enumerate(node.sources))
        return sum(term.apply(self._radii[source], term.weights.abs()) for term, source in terms)

    def _activation(self, op: Activation, low: Tensor, high: Tensor) -> tuple[TrainingBoxes, Tensor]:
        at_low, at_high = activate(op, low), activate(op, high)
        if pieces := op.as_pieces:
            gap = sum(torch.minimum(point - low, high - point).relu() for point in pieces.breakpoints)
        else:
            gap = (at_low + at_high - 2 * activate(op, (low + high) / 2)).abs()
        if turns := op.turning_points(low.detach().numpy()):
            inner = (torch.clamp(torch.as_tensor(turn, dtype=low.dtype), low, high) for turn in turns)
            values = torch.stack([at_low, at_high, *(activate(op, x) for x in inner)])
            at_low, at_high = values.amin(0), values.amax(0)
        elif op.slope_range[0] < 0:  # it may fall throughout
            at_low, at_high = torch.minimum(at_low, at_high), torch.maximum(at_low, at_high)
        return TrainingBoxes.between(at_low, at_high), gap

    def _pool(self, node: Node, low: Tensor, high: Tensor) -> tuple[TrainingBoxes, Tensor]:
        groups = self._network.groups[node.id]
        floor, leader = gathered(low, groups).max(2)
        ceilings = gathered(high, groups)
        is_leader = groups == groups[torch.arange(len(groups)), leader][..., None]
        rival = ceilings.masked_fill(is_leader, -torch.inf).max(2).values
        ceiling = torch.maximum(rival, ceilings.gather(2, leader[..., None])[..., 0])
        return TrainingBoxes.between(floor, ceiling), (rival - floor).relu()

    def is_silent(self, node: int) -> Mask:
        """The elements that are zero throughout every box."""
        return ((self._centres[node] == 0) & (self._radii[node] == 0)).all(0).numpy()

    @property
    def output_radius(self) -> Tensor:
        return self._radii[self._network.graph.last]

    def worst_scores(self, classes: Tensor, sign: float) -> Tensor:
        """Upper bounds on how far each class can lead the given one."""
        network, last = self._network, self._network.graph.nodes[-1]
        scores, term = sign * self._centres[last.id], network.terms[last.id, 0]
        if len(last.sources) == 1 and rules_of(term.map).is_dense:  # subtracting the rows first is tighter
            differences = (term.weights - term.weights.index_select(0, classes)[:, None]).abs()
            slack = (differences @ self._radii[last.sources[0]][..., None])[..., 0]
        else:
            radius = self.output_radius
            slack = (radius + radius.gather(1, classes[:, None])).scatter(1, classes[:, None], 0)
        return scores - scores.gather(1, classes[:, None]) + slack
