"""A graph as PyTorch tensors that can be trained. A node's values are [batch, *shape], without a leading axis of 1."""

from __future__ import annotations

import math

import torch
from torch.nn import functional

from relucid.core.arrays import Shape
from relucid.core.rounding import Reals
from relucid.formats.writers.layout import compact, stored_weights
from relucid.graph.graph import INPUT, Graph, Node
from relucid.ops import Affine
from relucid.ops.maps import LinearMap
from relucid.reduction.layers import Place, learnt_terms, shared_terms, term_of, with_operators
from relucid.reduction.map_rules import rules_of
from relucid.reduction.torch_operators import FixedMap, Tensor, convolved, evaluated, shaped, tensor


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
        """With these weights in place of its own."""
        if convolution := self.map.as_convolution:
            return convolved(x, weights, convolution)
        return functional.linear(x.flatten(1), weights)

    def trained(self) -> LinearMap:
        return self.map.with_weights(self.weights.detach().numpy().reshape(self.map.weights.shape).copy())


class TorchGraph:
    """Subclasses can change the `weights` that a layer uses and the `operand` that it reads."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.layers = {(node.id, number): TorchLayer(term.map) for node, number, term in learnt_terms(graph)}
        self.fixed: dict[Place, FixedMap] = {}
        self._biases: dict[int, Tensor] = {}  # those that are not zero, in shapes that broadcast
        self._shifts: dict[int, Tensor] = {}  # what training adds to the bias of each channel
        for node, affine in graph.affine():
            channels = []
            for number, term in enumerate(affine.terms):
                if (node.id, number) in self.layers:
                    channels.append(rules_of(term.map).output_channels)
                else:
                    self.fixed[node.id, number] = FixedMap(term.map, axes_of(node.shape))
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
        rates = {}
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
                part = self.fixed[place](values[source])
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
        operators = {}
        for node, affine in self.graph.affine():
            if node.id in self._shifts:
                layers = (self.layers.get((node.id, number)) for number in range(len(affine.terms)))
                terms = (term_of(new.trained()) if new else old for old, new in zip(affine.terms, layers, strict=True))
                bias = (self.bias(node) + torch.zeros(axes_of(node.shape))).detach().ravel().numpy()
                operators[node.id] = Affine(tuple(terms), Reals.of(bias))
        return with_operators(self.graph, operators)
