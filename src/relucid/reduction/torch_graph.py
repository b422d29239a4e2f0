"""A graph as PyTorch tensors that can be trained. Here a batch has one vector a *row*."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.nn import functional

from relucid.core.arrays import Array
from relucid.core.rounding import Reals
from relucid.formats.writers.layout import by_map, convolution_shapes, row_table, stored_weights
from relucid.graph.graph import INPUT, Graph, Node
from relucid.ops import Activation, Affine
from relucid.ops.maps import Convolution, LinearMap, Sparse
from relucid.ops.torch_convolution import correlate, spread
from relucid.reduction.layers import Place, shared_terms, term_of, with_operators
from relucid.reduction.map_rules import rules_of

Tensor: TypeAlias = Any


def tensor(array: Array) -> Tensor:
    return torch.tensor(np.ascontiguousarray(array), dtype=torch.float32)


class _ThroughNumPy(torch.autograd.Function):  # type: ignore[misc]
    """Any activation, by its own `evaluate` and `gradient`."""

    @staticmethod
    def forward(context: Any, x: Tensor, op: Activation) -> Tensor:
        context.op = op
        context.save_for_backward(x)
        return torch.from_numpy(op.evaluate(x.detach().numpy())).to(x.dtype)

    @staticmethod
    def backward(context: Any, on_output: Tensor) -> tuple[Tensor, None]:
        (x,) = context.saved_tensors
        (on_x,) = context.op.gradient([x.detach().numpy()], on_output.numpy(), 0.0)
        return torch.from_numpy(on_x).to(x.dtype), None


def activate(op: Activation, x: Tensor) -> Tensor:
    """ReLU is so common that it is worth PyTorch's own kernel."""
    return torch.relu(x) if op.is_relu else _ThroughNumPy.apply(x, op)


def gathered(x: Tensor, table: Tensor) -> Tensor:
    return x.index_select(1, table.ravel()).view(len(x), *table.shape)


class TorchTerm(ABC):
    """One term of an affine node, with its weights as a model holds them."""

    def __init__(self, linear: LinearMap) -> None:
        self.map, self.is_learnt = linear, rules_of(linear).is_learnt
        stored, self.axis = stored_weights(linear)
        self.weights = tensor(stored).requires_grad_(self.is_learnt)
        self._mask = None if stored.all() else tensor(stored != 0)

    @staticmethod
    def of(linear: LinearMap) -> TorchTerm:
        term: TorchTerm = by_map(linear, _DenseTerm, _ConvolutionTerm, _SparseTerm)
        return term

    def keep_zeros(self) -> None:
        if self._mask is not None:
            self.weights.data *= self._mask

    @abstractmethod
    def apply(self, x: Tensor, weights: Tensor) -> Tensor:
        """From [batch, element] to the same, with these weights in place of its own."""

    def trained(self) -> LinearMap:
        return self.map.with_weights(self.weights.detach().numpy().reshape(self.map.weights.shape))


class _DenseTerm(TorchTerm):
    def apply(self, x: Tensor, weights: Tensor) -> Tensor:
        return functional.linear(x, weights)


class _ConvolutionTerm(TorchTerm):
    map: Convolution

    def apply(self, x: Tensor, weights: Tensor) -> Tensor:
        kernel = spread if self.map.transposed else correlate
        images = x.reshape(len(x), *convolution_shapes(self.map)[1])
        return kernel(images, weights, self.map.windows, len(self.map.weights)).flatten(1)


class _SparseTerm(TorchTerm):
    def __init__(self, linear: Sparse) -> None:
        super().__init__(linear)
        self._columns = torch.tensor(row_table(linear)[0])

    def apply(self, x: Tensor, weights: Tensor) -> Tensor:
        return (gathered(x, self._columns) * weights).sum(2)


class TorchGraph:
    """Subclasses can change the `weights` that a layer uses and the `operand` that it reads."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.terms: dict[Place, TorchTerm] = {}
        self.groups = {node.id: torch.tensor(op.groups) for node in graph.nodes if (op := node.op.as_maximum)}
        self._biases: dict[int, Tensor] = {}
        self._shifts: dict[int, Tensor] = {}  # what training adds to the bias of each channel
        for node, affine in graph.affine():
            terms = [TorchTerm.of(term.map) for term in affine.terms]
            self.terms |= {(node.id, number): term for number, term in enumerate(terms)}
            self._biases[node.id] = tensor(affine.bias.value)
            if counts := [rules_of(term.map).output_channels for term in terms if term.is_learnt]:
                self._shifts[node.id] = torch.zeros(math.gcd(*counts), 1, requires_grad=True)
        for (first, number, _), *others in shared_terms(graph):
            for node, place, _ in others:
                self.terms[node.id, place].weights = self.terms[first.id, number].weights
                self._shifts[node.id] = self._shifts[first.id]

    @property
    def layers(self) -> list[TorchTerm]:
        return [term for term in self.terms.values() if term.is_learnt]

    def rates(self, relative: float) -> list[tuple[Tensor, float]]:
        """Each tensor to train, with a step that suits the size of its layer's weights."""
        sizes = {place: float(term.weights.detach().square().mean().sqrt()) for place, term in self.terms.items()}
        weights = [(term.weights, relative * sizes[place]) for place, term in self.terms.items() if term.is_learnt]
        shifts = [(shift, relative * sizes[node, 0]) for node, shift in self._shifts.items()]
        return list(dict(weights + shifts).items())  # shared tensors once

    def weights(self, place: Place) -> Tensor:
        return self.terms[place].weights

    def operand(self, x: Tensor, source: int) -> Tensor:
        return x

    def bias(self, node: int) -> Tensor:
        if node not in self._shifts:
            return self._biases[node]
        return (self._biases[node].view(len(self._shifts[node]), -1) + self._shifts[node]).ravel()

    def affine(self, node: Node, values: dict[int, Tensor]) -> Tensor:
        total = self.bias(node.id)
        for number, source in enumerate(node.sources):
            term = self.terms[node.id, number]
            x = self.operand(values[source], source) if term.is_learnt else values[source]
            total = total + term.apply(x, self.weights((node.id, number)))
        return total

    def nonlinear(self, node: Node, x: Tensor) -> Tensor:
        if activation := node.op.as_activation:
            return activate(activation, x)
        return gathered(x, self.groups[node.id]).max(2).values

    def __call__(self, inputs: Tensor) -> Tensor:
        values = {INPUT: inputs}
        for node in self.graph.nodes:
            if node.op.as_affine:
                values[node.id] = self.affine(node, values)
            else:
                values[node.id] = self.nonlinear(node, values[node.sources[0]])
        return values[self.graph.last]

    def trained(self) -> Graph:
        operators = {}
        for node in (node for node in self.graph.nodes if node.id in self._shifts):
            terms = (term_of(self.terms[node.id, number].trained()) for number in range(len(node.sources)))
            operators[node.id] = Affine(tuple(terms), Reals.of(self.bias(node.id).detach().numpy()))
        return with_operators(self.graph, operators)
