"""What an ONNX name stands for while a model is imported, and how new nodes are made from such values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from relucid.core.arrays import Array, Indices, Shape
from relucid.core.errors import InputError, Undecided
from relucid.core.limits import MAX_TENSOR_SIZE, MAX_UNROLLED_STEPS
from relucid.core.rounding import Reals, gamma
from relucid.graph.graph import INPUT, GraphBuilder
from relucid.graph.network import Elements
from relucid.ops import Activation, Affine, Maximum, Operator
from relucid.ops.affine import Term
from relucid.ops.maps import LinearMap
from relucid.ops.power import SQUARE
from relucid.ops.views import View

_CONSTANT = -1  # the node of an element that is a constant


class Uncovered(Exception):
    """onnxruntime computes something that the graph cannot follow; the message says what."""


def checked_size(shape: Sequence[int]) -> int:
    size = math.prod(int(length) for length in shape)
    if size > MAX_TENSOR_SIZE:
        raise InputError(f"a tensor of {size} elements is over the limit of {MAX_TENSOR_SIZE}")
    return size


def approximate(values: Array | float, error: float = 0.0) -> Reals:
    """Irrational numbers, from a library function or known only to within `error`."""

    def refuse() -> Array:
        raise Undecided("the margin is within rounding of zero, and an irrational weight rules out exact arithmetic")

    return Reals(np.asarray(values), np.asarray(gamma(0) * np.abs(values) + error + np.finfo(float).tiny), refuse)


@dataclass(frozen=True, eq=False)
class Constant:
    """`stored` is what a runtime holds. `computed` is the real value, where folding made the two differ."""

    stored: Array
    computed: Reals | None = None
    step: float = 0.0  # its largest scale, if it was dequantized

    def __post_init__(self) -> None:
        if self.stored.dtype.kind == "c":
            raise InputError("complex numbers are not supported")

    @staticmethod
    def rounding_of(real: Reals, stored: Array) -> Constant:
        """The error reaches the runtime's value too, so that bounds hold for either reading of the constant."""
        error = np.asarray(np.maximum(real.radius, np.abs(real.value - stored) * (1 + gamma(0))))
        return Constant(stored, Reals(real.value, error, lambda: real.exact))

    @property
    def shape(self) -> Shape:
        return self.stored.shape

    @cached_property
    def reals(self) -> Reals:
        if not np.isfinite(self.stored).all():
            raise InputError("a weight is NaN or infinite")
        return self.computed or Reals.of(self.stored)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A view of a node: `index` has the tensor's shape, and holds each element's position in the node."""

    node: int
    index: Indices

    @property
    def shape(self) -> Shape:
        return self.index.shape


Value: TypeAlias = Constant | Tensor


def spread_over(reals: Reals, shape: Shape) -> Reals:
    return reals.rearranged(lambda array: np.broadcast_to(array, shape).ravel())


class ScaledCodes(NamedTuple):
    """A node that is `step * (codes + shift)`, where the node `codes` holds integers."""

    codes: int
    step: float
    shift: int


class TensorBuilder(GraphBuilder):
    """Adds nodes for operations on tensors, and keeps what later import rules need to know about those nodes."""

    def __init__(self, input_shape: Shape, dtype: np.dtype[Any]) -> None:
        super().__init__(input_shape)
        self.dtype = dtype  # of the tensors that the ONNX node at hand works on
        self.scores_behind: dict[int, tuple[Tensor, str]] = {}  # for a Softmax or LogSoftmax over one row, and which
        self.scores_behind_codes: dict[int, tuple[Tensor, float]] = {}  # for a quantized Softmax, with its `score_tie`
        self.masks_behind: dict[int, Tensor] = {}  # for a node of positions, their one-hot masks: [element, position]
        self.float_types: set[str] = set()  # that the model computes in
        self._never_negative: set[int] = set()
        self._signs_known = 0  # of so many nodes
        self.means: set[int] = set()  # the nodes that are averages
        self.grids: dict[int, ScaledCodes] = {}  # the nodes that are multiples of integers
        self.code_ranges: dict[int, tuple[int, int]] = {}  # of the nodes that hold small integers
        self.excess_arguments: list[Tensor] = []  # positive where a pair of products saturates
        self.has_vector_factor = False  # some MatMul has a vector for its second factor
        self.uncovered = ""  # the first way in which the runtime departs from the graph
        self._steps = 0  # of the loops and recurrent layers so far

    def count_steps(self, steps: int) -> None:
        """Count steps that are about to be unrolled, and refuse a model that has too many."""
        self._steps += steps
        if self._steps > MAX_UNROLLED_STEPS:
            raise InputError(f"the model's loops and recurrent layers have over {MAX_UNROLLED_STEPS} steps, the limit")

    @contextmanager
    def noting_uncovered(self) -> Iterator[None]:
        """The import goes on, since the graph as written can still be verified, and witnesses replayed."""
        try:
            yield
        except Uncovered as departure:
            self.uncovered = self.uncovered or str(departure)

    def never_negative(self) -> set[int]:
        """The nodes so far that have no negative element on any input, in any arithmetic."""
        for node in self.nodes[self._signs_known :]:
            product = node.op.as_product
            is_of_squares = product and product.pairs_equal_places and len(set(node.sources)) == 1
            if is_of_squares or node.op.is_never_negative(self._never_negative.issuperset(node.sources)):
                self._never_negative.add(node.id)
        self._signs_known = len(self.nodes)
        return self._never_negative

    def note_codes(self, node: int, least: int, greatest: int) -> None:
        self.grids[node], self.code_ranges[node] = ScaledCodes(node, 1.0, 0), (least, greatest)

    def multiple(self, codes: Tensor, step: float, shift: int) -> Tensor:
        """`step * (codes + shift)`."""
        if (step, shift) == (1, 0):
            return codes
        scaled = self.scaled_sum([(self.whole(codes.node, self.shapes[codes.node]), Reals.of(step))])
        node = self.shifted(scaled, Reals.of(step * shift)).node  # 24 bits times 10, so the product is exact
        self.grids[node] = ScaledCodes(codes.node, step, shift)
        return Tensor(node, codes.index)

    def _unscaled(self, node: int) -> tuple[int, float]:
        """A node and a factor whose product this node is."""
        grid = self.grids.get(node)
        return (grid.codes, grid.step) if grid and not grid.shift else (node, 1.0)

    def whole(self, node: int, shape: Shape) -> Tensor:
        return Tensor(node, np.arange(checked_size(shape)).reshape(shape))

    def new(self, shape: Shape, op: Operator, *sources: int) -> Tensor:
        return self.whole(self.add(op, *sources, shape=shape), shape)

    def as_tensor(self, value: Value) -> Tensor:
        """A constant gets a node of its own."""
        if isinstance(value, Tensor):
            return value
        zeros = self.scaled_sum([(Tensor(INPUT, np.zeros(value.shape, np.intp)), Reals.of(0.0))])
        return self.shifted(zeros, value.reals)

    def is_whole(self, tensor: Tensor) -> bool:
        return np.array_equal(tensor.index.ravel(), np.arange(self.sizes[tensor.node]))

    def node_of(self, tensor: Tensor) -> int:
        """A node that holds just this tensor, in row-major order."""
        if self.is_whole(tensor):
            return tensor.node
        size = tensor.index.size
        return elements_of(tensor).gather(self, np.arange(size), Reals.of(np.zeros(size)), tensor.shape)

    def move(self, values: Sequence[Value], rearrange: Callable[..., Array]) -> Value:
        """Apply an operator that only moves elements. `rearrange` does it on arrays of any type."""
        first = values[0]
        constants = [value for value in values if isinstance(value, Constant)]
        if len(constants) == len(values) and all(constant.computed is None for constant in constants):
            return Constant(np.asarray(rearrange(*(constant.stored for constant in constants))))
        if isinstance(first, Tensor) and all(isinstance(v, Tensor) and v.node == first.node for v in values):
            return Tensor(first.node, np.asarray(rearrange(*(v.index for v in values if isinstance(v, Tensor)))))
        sizes = [math.prod(value.shape) for value in values]
        numbered = np.split(np.arange(checked_size([sum(sizes)])), np.cumsum(sizes)[:-1])
        picks = np.asarray(rearrange(*(ids.reshape(value.shape) for ids, value in zip(numbered, values, strict=True))))
        checked_size(picks.shape)
        numbers = Reals.concatenate(
            [v.reals if isinstance(v, Constant) else Reals.of(np.zeros(v.shape)) for v in values]
        )
        if len(constants) == len(values):
            stored = np.concatenate([constant.stored.ravel() for constant in constants])
            return Constant(np.asarray(stored[picks]), numbers.rearranged(lambda array: np.asarray(array[picks])))
        chosen = Elements.concatenate([elements_of(value) for value in values]).take(picks.ravel())
        rows = np.flatnonzero(chosen.nodes != _CONSTANT)
        node = chosen.take(rows).gather(self, rows, numbers.rearranged(lambda array: array[picks.ravel()]), picks.shape)
        return self.whole(node, picks.shape)

    def chosen(self, condition: Array, if_true: Value, if_false: Value) -> Value:
        checked_size(np.broadcast_shapes(condition.shape, if_true.shape, if_false.shape))
        return self.move([if_true, if_false], lambda yes, no: np.asarray(np.where(condition, yes, no)))

    def linear(self, tensor: Tensor, make_map: Callable[[Array], LinearMap], weights: Reals, shape: Shape) -> Tensor:
        """The map that `make_map` makes of these weights, applied to the tensor."""
        node, step = self._unscaled(tensor.node)
        tensor = Tensor(node, tensor.index)
        if step != 1:
            weights *= Reals.of(step)
        term = Term(make_map(weights.value), weights)
        affine = Affine((term,), Reals.of(np.zeros(checked_size(shape))))
        return self.new(shape, affine, self.node_of(tensor))

    def view_of(self, tensor: Tensor) -> View:
        return View(tensor.index, self.sizes[tensor.node])

    def through_view(
        self, tensor: Tensor, make_map: Callable[[Array, View], LinearMap], weights: Reals, shape: Shape
    ) -> Tensor:
        """Like `linear`, for a map that needs no copy of the tensor."""
        node, step = self._unscaled(tensor.node)
        if step != 1:
            weights *= Reals.of(step)
        term = Term(make_map(weights.value, self.view_of(tensor)), weights)
        return self.new(shape, Affine((term,), Reals.of(np.zeros(checked_size(shape)))), node)

    def weighted_sum(self, elements: Elements, rows: Indices, weights: Reals, shape: Shape) -> Tensor:
        """A tensor whose element `rows[k]` sums `weights[k]` times scalar k."""
        on_grids = self.grids.keys() & set(np.unique(elements.nodes).tolist()) if self.grids else set()
        for scaled in on_grids:  # the sum reads the codes themselves
            node, step = self._unscaled(scaled)
            is_own = elements.nodes == scaled
            elements = Elements(np.where(is_own, node, elements.nodes), elements.positions)
            if step != 1:
                weights *= Reals.of(np.where(is_own, step, 1))
        affine, sources = elements.combine(rows, weights, Reals.of(np.zeros(checked_size(shape))), self.sizes)
        return self.new(shape, affine, *sources)

    def scaled_sum(self, terms: Sequence[tuple[Tensor, Reals]]) -> Tensor:
        """The elementwise sum of tensors times constants, with broadcasting."""
        shape = np.broadcast_shapes(
            *(shape for tensor, factor in terms for shape in (tensor.shape, factor.value.shape))
        )
        rows = np.tile(np.arange(checked_size(shape)), len(terms))
        views = [elements_of(Tensor(tensor.node, np.broadcast_to(tensor.index, shape))) for tensor, _ in terms]
        weights = Reals.concatenate([spread_over(factor, shape) for _, factor in terms])
        return self.weighted_sum(Elements.concatenate(views), rows, weights, shape)

    def products(self, left: Tensor, right: Tensor) -> Tensor:
        """The elementwise product of two tensors, with broadcasting."""
        shape = np.broadcast_shapes(left.shape, right.shape)
        checked_size(shape)
        left, right = (Tensor(each.node, np.broadcast_to(each.index, shape)) for each in (left, right))
        if left.node == right.node and np.array_equal(left.index, right.index):
            return self.activate(left, SQUARE)
        left, right = (Tensor(each.node, each.index.reshape(-1, 1, 1)) for each in (left, right))
        return self.matrix_products(left, right, shape)

    def matrix_products(self, left: Tensor, right: Tensor, shape: Shape) -> Tensor:
        """The products of matrices [stack, row, term] and [stack, term, column]."""
        from relucid.ops.product import Product

        return self.new(shape, Product(self.view_of(left), self.view_of(right)), left.node, right.node)

    def shifted(self, tensor: Tensor, offset: Reals) -> Tensor:
        """The tensor plus a constant, which becomes the bias of the node before it where that has none."""
        shape = np.broadcast_shapes(tensor.shape, offset.value.shape)
        checked_size(shape)
        if offset.error is None and not offset.value.any():
            return Tensor(tensor.node, np.broadcast_to(tensor.index, shape))
        op = self.affine_at(tensor.node)
        takes_bias = op and op.bias.error is None and not op.bias.value.any() and not op.may_wrap
        if not (takes_bias and shape == tensor.shape and self.is_whole(tensor)):
            tensor = self.scaled_sum([(tensor, Reals.of(np.ones(shape)))])
        return self.changed(tensor, bias=spread_over(offset, shape), only_moves=False)

    def affine_at(self, node: int) -> Affine | None:
        return self.nodes[node - 1].op.as_affine if node else None

    def changed(self, tensor: Tensor, *more_sources: int, **fields: Any) -> Tensor:
        """The same view of a copy of its node, which is affine, with other values for some fields of the operator."""
        node, op = self.nodes[tensor.node - 1], self.affine_at(tensor.node)
        assert op
        shape = tensor.shape if self.is_whole(tensor) else node.shape
        return Tensor(self.add(replace(op, **fields), *node.sources, *more_sources, shape=shape), tensor.index)

    def plus(self, tensor: Tensor, elements: Elements, rows: Indices, weights: Reals) -> Tensor:
        """A tensor that is a whole affine node, with `weights[k]` times scalar k added to its element `rows[k]`."""
        op = self.affine_at(tensor.node)
        assert op and self.is_whole(tensor)
        more, sources = elements.combine(rows, weights, op.bias, self.sizes)
        return self.changed(tensor, *sources, terms=op.terms + more.terms, only_moves=False)

    def activate(self, tensor: Tensor, activation: Activation) -> Tensor:
        if tensor.index.size == self.sizes[tensor.node]:
            return Tensor(self.add(activation, tensor.node), tensor.index)
        return self.new(tensor.shape, activation, self.node_of(tensor))

    def largest(self, candidates: Tensor) -> Tensor:
        """The maximum over the last axis."""
        groups = candidates.index.reshape(-1, candidates.shape[-1])
        return self.maximum(Maximum(groups, self.sizes[candidates.node]), candidates.node, candidates.shape[:-1])

    def maximum(self, op: Maximum, node: int, shape: Shape) -> Tensor:
        """A pool on a node. If that node is a multiple of codes, the pool is taken on the codes."""
        grid = self.grids.get(node)
        source = grid.codes if grid else node
        result = self.new(shape, op, source)
        if not grid:
            return result
        self.note_codes(result.node, *self.code_ranges[source])
        return self.multiple(result, grid.step, grid.shift)


def elements_of(value: Value) -> Elements:
    size = math.prod(value.shape)
    if isinstance(value, Tensor):
        return Elements(np.full(size, value.node), value.index.ravel())
    return Elements(np.full(size, _CONSTANT), np.zeros(size, np.intp))


# A node's kernel in onnxruntime. Given a value for each input, and the positions of those that are no constants, it
# returns a function of the first of those.
Kernel: TypeAlias = Callable[[Sequence[Array | None], Sequence[int]], Callable[[Array], Array]]


@dataclass(frozen=True)
class Call:
    """One ONNX node, as an operator's import rule sees it."""

    builder: TensorBuilder
    inputs: Sequence[Value | None]
    attributes: dict[str, Any]
    output_count: int
    opset: int
    code_types: Mapping[int, np.dtype[Any]] = field(default_factory=dict)  # of the inputs that are quantized
    kernel: Kernel | None = None  # if the graph is to follow this processor's integer kernels

    @property
    def operands(self) -> list[Value]:
        return [value for value in self.inputs if value is not None]

    def value(self, position: int) -> Value:
        value = self.inputs[position]
        if value is None:
            raise InputError(f"input {position} is missing")
        return value

    def tensor(self, position: int) -> Tensor:
        value = self.value(position)
        if not isinstance(value, Tensor):
            raise InputError(f"input {position} must depend on the network's input")
        return value

    def constant(self, position: int) -> Constant:
        value = self.value(position)
        if not isinstance(value, Constant):
            raise InputError(f"input {position} depends on the network's input, but must be a constant")
        return value

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def number(self, name: str, default: float) -> float:
        """A float attribute. Those are float32, and so are their defaults."""
        if not math.isfinite(value := float(np.float32(self.attributes.get(name, default)))):
            raise InputError(f"its {name} is NaN or infinite")
        return value

    def setting(self, name: str, position: int, default: Any = None) -> Any:
        """A parameter that is an attribute in older opsets and an input in newer ones, as plain Python."""
        return self.constant(position).stored.tolist() if self.has(position) else self.attributes.get(name, default)
