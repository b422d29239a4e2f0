"""A graph as PyTorch tensors that can be trained. Here a batch has one vector a *row*."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.nn import functional

from relucid.core.arrays import Array
from relucid.core.rounding import Reals
from relucid.formats.writers.layout import convolution_shapes, overhang, row_table, stored_weights
from relucid.formats.writers.onnx_model import Place
from relucid.graph.graph import INPUT, Graph, Node
from relucid.ops import Activation, Affine, Maximum
from relucid.ops.activation import RELU
from relucid.ops.maps import Convolution, Dense, LinearMap, Sparse
from relucid.reduction.layers import channel_count, is_learnt, term_of, with_operators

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
    return torch.relu(x) if op == RELU else _ThroughNumPy.apply(x, op)


def gathered(x: Tensor, table: Tensor) -> Tensor:
    return x.index_select(1, table.ravel()).view(len(x), *table.shape)


class Linear:
    """One term of an affine node."""

    def __init__(self, linear: LinearMap) -> None:
        self.map, self.is_learnt = linear, is_learnt(linear)
        stored, self.axis = stored_weights(linear)
        self.weights = tensor(stored).requires_grad_(self.is_learnt)
        self._mask = None if stored.all() else tensor(stored != 0)
        self._columns = torch.tensor(row_table(linear)[0]) if isinstance(linear, Sparse) else None

    def keep_zeros(self) -> None:
        if self._mask is not None:
            self.weights.data *= self._mask

    def apply(self, x: Tensor, weights: Tensor) -> Tensor:
        linear = self.map
        if isinstance(linear, Dense):
            return functional.linear(x, weights)
        if not isinstance(linear, Convolution):
            return (gathered(x, self._columns) * weights).sum(2)
        windows = linear.windows
        pads = np.column_stack([windows.leading_pads, overhang(windows)])[::-1].ravel()
        images = x.view(len(x), *convolution_shapes(linear)[1])
        options = {"stride": windows.strides, "dilation": windows.dilations, "groups": len(linear.weights)}
        convolve = getattr(functional, f"conv{'_transpose' * linear.transposed}{len(windows.image)}d")
        if linear.transposed:
            return functional.pad(convolve(images, weights, **options), (-pads).tolist()).flatten(1)
        return convolve(functional.pad(images, pads.tolist()) if pads.any() else images, weights, **options).flatten(1)

    def trained(self) -> LinearMap:
        weights, linear = self.weights.detach().numpy(), self.map
        if not isinstance(linear, Sparse):
            return linear.with_weights(weights.reshape(linear.weights.shape))
        rows, places = np.nonzero(weights)
        return replace(linear, weights=weights[rows, places], rows=rows, columns=row_table(linear)[0][rows, places])


class TorchGraph:
    """Subclasses can change the `weights` that a layer uses and the `operand` that it reads."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.terms: dict[Place, Linear] = {}
        self.groups = {node.id: torch.tensor(op.groups) for node, op in graph.nonlinear() if isinstance(op, Maximum)}
        self._biases: dict[int, Tensor] = {}
        self._shifts: dict[int, Tensor] = {}  # what training adds to the bias of each channel
        for node in graph.nodes:
            if isinstance(node.op, Affine):
                terms = [Linear(term.map) for term in node.op.terms]
                self.terms |= {(node.id, number): term for number, term in enumerate(terms)}
                self._biases[node.id] = tensor(node.op.bias.value)
                if counts := [channel_count(term.map) for term in terms if term.is_learnt]:
                    self._shifts[node.id] = torch.zeros(math.gcd(*counts), 1, requires_grad=True)

    @property
    def layers(self) -> list[Linear]:
        return [term for term in self.terms.values() if term.is_learnt]

    def rates(self, relative: float) -> list[tuple[Tensor, float]]:
        """Each tensor to train, with a step that suits the size of its layer's weights."""
        sizes = {place: float(term.weights.detach().square().mean().sqrt()) for place, term in self.terms.items()}
        weights = [(term.weights, relative * sizes[place]) for place, term in self.terms.items() if term.is_learnt]
        return weights + [(shift, relative * sizes[node, 0]) for node, shift in self._shifts.items()]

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
        if isinstance(node.op, Activation):
            return activate(node.op, x)
        return gathered(x, self.groups[node.id]).max(2).values

    def __call__(self, inputs: Tensor) -> Tensor:
        values = {INPUT: inputs}
        for node in self.graph.nodes:
            is_affine = isinstance(node.op, Affine)
            values[node.id] = self.affine(node, values) if is_affine else self.nonlinear(node, values[node.sources[0]])
        return values[self.graph.last]

    def trained(self) -> Graph:
        operators = {}
        for node in (node for node in self.graph.nodes if node.id in self._shifts):
            terms = (term_of(self.terms[node.id, number].trained()) for number in range(len(node.sources)))
            operators[node.id] = Affine(tuple(terms), Reals.of(self.bias(node.id).detach().numpy()))
        return with_operators(self.graph, operators)
