"""Quantization ranges that are learnt: by gradient descent, with rounding passed straight through."""

from __future__ import annotations

from dataclasses import replace

import torch

from relucid.graph.graph import Graph
from relucid.reduction.data import ReductionInputs
from relucid.reduction.layers import Place
from relucid.reduction.levels import Grid
from relucid.reduction.torch_graph import Tensor, TorchGraph, tensor
from relucid.reduction.training import Teacher, optimise, step_count

_RATE = 0.01  # of a scale's logarithm
_MOST_STEPS = 500


class _Rounder:
    def __init__(self, grid: Grid) -> None:
        self._grid, self._zero = grid, tensor(grid.zero)
        self.log_scale = tensor(grid.scale).log().requires_grad_()

    def __call__(self, x: Tensor, axis: int = 0) -> Tensor:
        shape = [-1 if each == axis else 1 for each in range(x.ndim)]
        scale, zero, integers = self.log_scale.exp().view(shape), self._zero.view(shape), self._grid.integers
        steps = torch.clamp(x / scale, integers.least - zero, integers.most - zero)
        return (steps + (steps.round() - steps).detach()) * scale

    def learnt(self) -> Grid:
        return replace(self._grid, scale=self.log_scale.detach().exp().numpy())


class _Rounded(TorchGraph):
    def __init__(self, graph: Graph, weights: dict[Place, _Rounder], operands: dict[int, _Rounder]) -> None:
        super().__init__(graph)
        self._weights, self._operands = weights, operands

    def weights(self, place: Place) -> Tensor:
        term = self.terms[place]
        return self._weights[place](term.weights.detach(), term.axis) if place in self._weights else term.weights

    def operand(self, x: Tensor, source: int) -> Tensor:
        return self._operands[source](x) if source in self._operands else x


def learnt_grids(
    graph: Graph, weights: dict[Place, Grid], operands: dict[int, Grid], job: ReductionInputs
) -> tuple[dict[Place, Grid], dict[int, Grid]]:
    on_weights = {place: _Rounder(grid) for place, grid in weights.items()}
    on_operands = {node: _Rounder(grid) for node, grid in operands.items()}
    network, teacher = _Rounded(graph, on_weights, on_operands), Teacher(job)
    scales = [(each.log_scale, _RATE) for each in (*on_weights.values(), *on_operands.values())]
    steps = step_count(graph, job, _MOST_STEPS)
    optimise(network, scales, steps, lambda done: teacher.loss(network, teacher.batch()), job)
    return (
        {place: each.learnt() for place, each in on_weights.items()},
        {node: each.learnt() for node, each in on_operands.items()},
    )
