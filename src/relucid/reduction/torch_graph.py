"""A graph as PyTorch tensors that can be trained. A node's values are [batch, *shape], without a leading axis of 1."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from relucid.core.arrays import Array, Indices, Shape
from relucid.core.rounding import Reals
from relucid.formats.writers.layout import compact, stored_weights
from relucid.graph.graph import INPUT, Graph, Node
from relucid.ops.maps import LinearMap
from relucid.reduction.layers import (
    Place,
    affine_operators,
    learnt_terms,
    shared_terms,
    trained_terms,
    with_operators,
    with_term,
)
from relucid.reduction.map_rules import NO_ORIGIN, rules_of
from relucid.reduction.torch_operators import FixedMap, Tensor, TrainedEntries, convolved, evaluated, shaped, tensor


def axes_of(shape: Shape) -> Shape:
    return (shape[1:] if len(shape) > 1 and shape[0] == 1 else shape) or (1,)


class TorchLayer:
    """A dense or convolutional term of an affine node, with its weights as a model holds them."""

    def __init__(self, linear: LinearMap) -> None:
        stored, self.axis = stored_weights(linear)
        self.map, self.weights = linear, tensor(stored).requires_grad_()
        self._mask = None if stored.all() else tensor(stored != 0)

    def keep_zeros(self) -> None:
        if self._mask is not None:
            self.weights.data *= self._mask

    def apply(self, x: Tensor, weights: Tensor) -> Tensor:
        """The layer's map on `x`, with these weights in place of its own."""
        if convolution := self.map.as_convolution:
            return convolved(x, weights, convolution)
        return functional.linear(x.flatten(1), weights)

    def trained(self) -> Array:
        """The weights in the map's own shape."""
        return np.array(self.weights.detach().numpy()).reshape(self.map.weights.shape)


class ScatteredWeights:
    """The weights that a graph's `Scattered` maps copy. All copies of one weight change alike, and zeros stay."""

    def __init__(self, graph: Graph) -> None:
        self.maps: dict[Place, TrainedEntries] = {}
        found = [
            (node, number, term.map, origins)
            for node, number, term in trained_terms(graph)
            if (origins := rules_of(term.map).origins) is not None
        ]
        # One more than there are weights: the last, which `NO_ORIGIN` picks, has the size 0.
        sizes = np.zeros(max((origins.max() for *_, origins in found), default=0) + 2)
        for node, number, linear, origins in found:
            is_trained = (origins != NO_ORIGIN) & (linear.weights != 0)
            if is_trained.any():
                sizes[origins[is_trained]] = np.sqrt(np.square(linear.weights[is_trained]).mean())
            self.maps[node.id, number] = self._map(linear, origins % len(sizes), axes_of(node.shape))
        self._sizes = tensor(sizes)
        self.changes = torch.zeros(len(sizes), requires_grad=True)  # relative to the size of each layer's weights

    def _map(self, linear: LinearMap, origins: Indices, shape: Shape) -> TrainedEntries:
        start, picks = tensor(linear.weights), torch.tensor(origins)
        return TrainedEntries(
            linear.as_sparse(), shape, lambda: start + (self._sizes * self.changes).index_select(0, picks)
        )


class TorchGraph:
    """Subclasses can change the `weights` that a layer uses and the `operand` that it reads."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.layers = {(node.id, number): TorchLayer(term.map) for node, number, term in learnt_terms(graph)}
        self._scattered = ScatteredWeights(graph)
        # Those of all the terms that are not among `layers`.
        self.other_maps: dict[Place, FixedMap | TrainedEntries] = dict(self._scattered.maps)
        self._biases: dict[int, Tensor] = {}  # those that are not zero, in shapes that broadcast
        self._shifts: dict[int, Tensor] = {}  # what training adds to the bias of each channel
        for node, affine in graph.affine():
            channels = []
            for number, term in enumerate(affine.terms):
                if (node.id, number) in self.layers:
                    channels.append(rules_of(term.map).output_channels)
                elif (node.id, number) not in self.other_maps:
                    self.other_maps[node.id, number] = FixedMap(term.map, axes_of(node.shape))
            if affine.bias.value.any():
                self._biases[node.id] = tensor(compact(affine.bias.value, axes_of(node.shape)))
            if channels:
                self._shifts[node.id] = torch.zeros(math.gcd(*channels), requires_grad=True)
        for (first, number, _), *others in shared_terms(graph):
            for node, place, _ in others:
                self.layers[node.id, place].weights = self.layers[first.id, number].weights
                self._shifts[node.id] = self._shifts[first.id]

    def rates(self, relative: float) -> list[tuple[Tensor, float]]:
        """Each tensor to train, once, with a step that suits the size of its layer's weights."""
        rates = {self._scattered.changes: relative} if self._scattered.maps else {}
        for (node, _), layer in self.layers.items():
            size = float(layer.weights.detach().square().mean().sqrt())
            rates[layer.weights] = rates[self._shifts[node]] = relative * size
        return list(rates.items())

    def weights(self, place: Place) -> Tensor:
        return self.layers[place].weights

    def rounds(self, source: int) -> bool:
        """Whether `operand` changes this node's values."""
        return False

    def operand(self, x: Tensor, source: int) -> Tensor:
        """What layers read of a node. It must not fall anywhere as `x` rises."""
        return x

    def operand_ends(self, low: Tensor, high: Tensor, source: int) -> tuple[Tensor, Tensor]:
        """`operand` on intervals, for a node that it `rounds`."""
        return self.operand(low, source), self.operand(high, source)

    def bias(self, node: Node) -> Tensor | None:
        bias, shift, axes = self._biases.get(node.id), self._shifts.get(node.id), axes_of(node.shape)
        if shift is None:
            return bias
        if len(shift) == axes[0]:
            shift = shift.view(-1, *[1] * (len(axes) - 1))
        else:
            shift = shift.repeat_interleave(node.size // len(shift)).view(axes)
        return shift if bias is None else bias + shift

    def _affine(self, node: Node, values: dict[int, Tensor]) -> Tensor:
        total = self.bias(node)
        for number, source in enumerate(node.sources):
            if layer := self.layers.get(place := (node.id, number)):
                part = layer.apply(self.operand(values[source], source), self.weights(place))
                part = shaped(part, axes_of(node.shape))
            else:
                part = self.other_maps[place](values[source])
            total = part if total is None else part + total
        return total

    def nonlinear(self, node: Node, *sources: Tensor) -> Tensor:
        return shaped(evaluated(node.op, *sources), axes_of(node.shape))

    def __call__(self, inputs: Tensor) -> Tensor:
        """From [batch, input] to [batch, output]."""
        values = {INPUT: shaped(inputs, axes_of(self.graph.input_shape))}
        for node in self.graph.nodes:
            if node.op.as_affine:
                values[node.id] = self._affine(node, values)
            else:
                values[node.id] = self.nonlinear(node, *(values[source] for source in node.sources))
        return values[self.graph.last].flatten(1)

    def trained(self) -> Graph:
        operators = affine_operators(self.graph)
        for node, number, _ in trained_terms(self.graph):
            if layer := self.layers.get(place := (node.id, number)):
                weights = layer.trained()
            else:
                weights = self._scattered.maps[place].entries().detach().numpy()
            operators[node.id] = with_term(operators[node.id], number, weights, np.zeros(1))
        for node, _ in self.graph.affine():
            if node.id in self._shifts:
                bias = (self.bias(node) + torch.zeros(axes_of(node.shape))).detach().ravel().numpy()
                operators[node.id] = replace(operators[node.id], bias=Reals.of(bias))
        return with_operators(self.graph, operators)
