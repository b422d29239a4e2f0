"""Training through quantizers. The gradient passes each rounding as if it were not there (straight through)."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch.nn import functional

from relucid.formats.writers.layout import compact
from relucid.graph.graph import Graph, Node
from relucid.reduction.data import ReductionInputs
from relucid.reduction.layers import Place
from relucid.reduction.levels import Grid, Grids, Threshold
from relucid.reduction.map_rules import rules_of
from relucid.reduction.stability import train_on_boxes
from relucid.reduction.torch_graph import TorchGraph, axes_of
from relucid.reduction.torch_operators import Tensor, tensor
from relucid.reduction.training import Teacher, imitate, optimise, step_count

_RATE, _RATE_ON_BOXES = 0.01, 0.02  # of a scale's logarithm
_MOST_STEPS = 500  # for the scales
_STEPS_ON_BOXES, _PACE_ON_BOXES = 1 / 3, 0.5  # relative to `stabilize`, which has done most of the work
_MOST_SLACK = 1 / 64  # of a quantizer's range; a box grows by a step on each side, unless that is more
_SIGN_REACH = 2  # a sign passes gradients up to so many times its argument's typical size


def _straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    return x + (rounded - x).detach()


def _along(values: Tensor, axis: int, like: Tensor) -> Tensor:
    return values.view([-1 if each == axis else 1 for each in range(like.ndim)])


class _Rounder:
    """Rounds a tensor to the levels of a grid whose scale can be trained. The grid's rows lie along `axis`."""

    def __init__(self, grid: Grid) -> None:
        self._grid, self._zero, self.log_scale = grid, tensor(grid.zero), tensor(grid.scale).log()

    def __call__(self, x: Tensor, axis: int = 0) -> Tensor:
        scale, zero, integers = _along(self.log_scale.exp(), axis, x), _along(self._zero, axis, x), self._grid.integers
        codes = functional.hardtanh(x / scale + zero, integers.least, integers.most)
        return (_straight_through(codes, codes.detach().round()) - zero) * scale

    def slack(self) -> Tensor:
        integers = self._grid.integers
        return min(1, _MOST_SLACK * (integers.most - integers.least)) * self.log_scale.exp()

    def learnt(self) -> Grid:
        return replace(self._grid, scale=self.log_scale.detach().exp().numpy())


def _sign(x: Tensor, typical: Tensor | float) -> Tensor:
    return _straight_through(_SIGN_REACH * functional.hardtanh(x / (_SIGN_REACH * typical)), x.detach().sign())


class _Rounded(TorchGraph):
    def __init__(self, graph: Graph, grids: Grids) -> None:
        super().__init__(graph)
        self.on_weights = {place: _Rounder(grid) for place, grid in grids.weights.items()}
        self.on_operands = {node: _Rounder(grid) for node, grid in grids.operands.items()}

    def weights(self, place: Place) -> Tensor:
        layer = self.layers[place]
        return self.on_weights[place](layer.weights, layer.axis) if place in self.on_weights else layer.weights

    def rounds(self, source: int) -> bool:
        return source in self.on_operands

    def operand(self, x: Tensor, source: int) -> Tensor:
        return self.on_operands[source](x) if self.rounds(source) else x

    def grids(self) -> Grids:
        return Grids(
            {place: each.learnt() for place, each in self.on_weights.items()},
            {node: each.learnt() for node, each in self.on_operands.items()},
        )


class _RoundedOnBoxes(_Rounded):
    """For training on boxes. A proof takes each rounding at its worst, so here the boxes grow at each one.

    That makes a fine step pay, and training finds the ranges that can be clipped for it.
    """

    def rates(self, relative: float) -> list[tuple[Tensor, float]]:
        scales = [(each.log_scale.requires_grad_(), _RATE_ON_BOXES) for each in self.on_operands.values()]
        return super().rates(relative) + scales

    def operand_ends(self, low: Tensor, high: Tensor, source: int) -> tuple[Tensor, Tensor]:
        slack = torch.where(low < high, self.on_operands[source].slack(), 0)
        below = torch.where(low == 0, 0, slack)  # a ReLU's zero is a code, and is not rounded
        return super().operand_ends(low - below, high + slack, source)

    def bias(self, node: Node) -> Tensor | None:
        """Integer kernels round a bias to whole steps of the layer's sums, so training does so first."""
        bias, place = super().bias(node), (node.id, 0)
        if bias is None or len(node.sources) > 1 or place not in self.on_weights or not self.rounds(node.sources[0]):
            return bias
        step = (self.on_weights[place].log_scale + self.on_operands[node.sources[0]].log_scale).detach().exp().ravel()
        channels = rules_of(self.layers[place].map).output_channels
        if bias.numel() != channels or len(step) not in (1, channels):
            return bias
        return _straight_through(bias, ((bias.ravel() / step).round() * step).view(bias.shape))


class _Binarized(TorchGraph):
    """Each weight is its sign times the mean size of those that share its scale, as in XNOR-Net."""

    def __init__(self, graph: Graph, thresholds: dict[int, Threshold], per_channel: bool) -> None:
        super().__init__(graph)
        self._per_channel = per_channel
        self._thresholds = {
            node: (tensor(compact(each.values, axes_of(graph.shapes[node]))), each.reach)
            for node, each in thresholds.items()
        }

    def weights(self, place: Place) -> Tensor:
        layer = self.layers[place]
        shared = [axis for axis in range(layer.weights.ndim) if axis != layer.axis or not self._per_channel]
        count = (layer.weights != 0).sum(shared, keepdim=True).clamp(min=1)
        size = layer.weights.abs().sum(shared, keepdim=True) / count + torch.finfo().tiny
        return size * _sign(layer.weights, size.detach())

    def rounds(self, source: int) -> bool:
        return source in self._thresholds

    def operand(self, x: Tensor, source: int) -> Tensor:
        if not self.rounds(source):
            return x
        threshold, reach = self._thresholds[source]
        return _sign(x - threshold, reach)


def learnt_grids(graph: Graph, grids: Grids, job: ReductionInputs) -> Grids:
    """The scales are trained, and the weights are not."""
    network, teacher = _Rounded(graph, grids), Teacher(job)
    for each, _ in network.rates(0):
        each.requires_grad_(False)
    rounders = *network.on_weights.values(), *network.on_operands.values()
    scales = [(each.log_scale.requires_grad_(), _RATE) for each in rounders]
    steps = step_count(graph, job, _MOST_STEPS)
    optimise(network, scales, steps, lambda done: teacher.loss(network, teacher.batch()), job)
    return network.grids()


def stabilized_on(graph: Graph, grids: Grids, job: ReductionInputs) -> tuple[Graph, Grids]:
    """Go on with the training of `stabilize`, on the network as it will be rounded. The activations' steps move too."""
    network = _RoundedOnBoxes(graph, grids)
    train_on_boxes(network, max(int(_STEPS_ON_BOXES * step_count(graph, job)), 1), _PACE_ON_BOXES, job)
    return network.trained(), network.grids()


def trained_on_signs(graph: Graph, thresholds: dict[int, Threshold], job: ReductionInputs) -> Graph:
    """The graph with weights whose signs suit it. After `stabilize`, they are trained on its boxes too."""
    network = _Binarized(graph, thresholds, job.settings.per_channel)
    imitate(network, job)
    if job.stability.weight:
        train_on_boxes(network, step_count(graph, job), _PACE_ON_BOXES, job)
    return network.trained()
