"""How jumps are added to a graph, and the import rules for operators that are one jump: Sign, Floor and their kin."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from relucid.core.arrays import Array
from relucid.core.rounding import Reals, Rounding
from relucid.formats.onnx.values import Call, Tensor, TensorBuilder, Value, elements_of
from relucid.graph.graph import INPUT
from relucid.graph.integer_nodes import is_integer_node
from relucid.ops import Affine, PiecewiseLinear
from relucid.ops.affine import Selection
from relucid.ops.jumps import Ceil, Floor, Indicator, Round, ToInteger, Truncation
from relucid.ops.piecewise import RELU

Signs: TypeAlias = tuple[int, int, int]  # the values for below zero, zero and above
LARGEST_WHOLE = 2**53  # up to which float64 holds every integer
_CLEAR_OF_ZERO = 2.0**-10  # no float type rounds or flushes so large a number to zero


def _copying(builder: TensorBuilder, x: Tensor) -> Affine:
    size = x.index.size
    return elements_of(x).combine(np.arange(size), Reals.of(np.ones(size)), Reals.of(np.zeros(size)), builder.sizes)[0]


def copied(builder: TensorBuilder, x: Tensor, **changes: Any) -> Tensor:
    """A new affine node with the tensor's elements. `changes` are to the fields of its operator."""
    return builder.new(x.shape, replace(_copying(builder, x), **changes), x.node)


def _selected(builder: TensorBuilder, x: Tensor) -> Tensor:
    op = _copying(builder, x)
    return builder.new(x.shape, Selection(op.terms, op.bias, only_moves=True), x.node)


def holds_integers(builder: TensorBuilder, node: int) -> bool:
    return is_integer_node(node, lambda number: builder.nodes[number - 1])


def _through_a_sign(builder: TensorBuilder, x: Tensor, values: Signs) -> tuple[Tensor, Signs] | None:
    """Binarized networks have Sign(Sign(z) + 0.1), which is one jump in z. This gives z, and that jump's values."""
    shift = builder.affine_at(x.node)
    if not shift or shift.fan_in != 1 or len(shift.terms) != 1 or shift.execution != Rounding():
        return None
    (source,) = builder.nodes[x.node - 1].sources
    if source == INPUT or not (inner := builder.nodes[source - 1].op.as_indicator):
        return None
    (term,), offset = shift.terms, float(shift.bias.value[0])
    rows, columns, weights = term.map.entries()
    is_exact = term.weights.error is None and shift.bias.error is None
    is_uniform = (weights == 1).all() and (shift.bias.value == offset).all()
    if not (is_exact and is_uniform and np.array_equal(rows, np.arange(shift.size))):
        return None
    if any(abs(value + offset) < _CLEAR_OF_ZERO for value in inner.values):
        return None
    below, at, above = (values[2 if value + offset > 0 else 0] for value in inner.values)
    argument = Tensor(builder.nodes[source - 1].sources[0], columns[x.index])
    return None if below == at == above else (argument, (below, at, above))


def by_sign(builder: TensorBuilder, x: Tensor, values: Signs) -> Tensor:
    """The value that goes with the sign of each element."""
    x, values = _through_a_sign(builder, x, values) or (x, values)
    on_integers = holds_integers(builder, x.node)
    if builder.dtype.kind == "f" or on_integers:
        argument = x if x.index.size == builder.sizes[x.node] else _selected(builder, x)
        return builder.activate(argument, Indicator(values, on_integers))
    # Ramps agree with that on integers, and keep a network piecewise linear.
    below, at, above = values
    ramps = [(PiecewiseLinear.clip(-1.0, 0.0), at - below), (PiecewiseLinear.clip(0.0, 1.0), above - at)]
    total = builder.scaled_sum([(builder.activate(x, ramp), Reals.of(rise)) for ramp, rise in ramps if rise])
    return builder.shifted(total, Reals.of(at))


def equals(builder: TensorBuilder, x: Tensor, numbers: Array) -> Tensor:
    """1 where the tensor equals these constants, with broadcasting, and 0 elsewhere."""
    return by_sign(builder, builder.shifted(x, Reals.of(-np.asarray(numbers, float))), (0, 1, 0))


def rounded(builder: TensorBuilder, x: Tensor, op: ToInteger) -> Tensor:
    return builder.activate(_selected(builder, x), op)


def truncated(builder: TensorBuilder, x: Tensor, target: np.dtype[Any]) -> Tensor:
    """Floats, cast to a type of integers."""
    limits = np.iinfo(target)
    return rounded(builder, x, Truncation(max(limits.min, -LARGEST_WHOLE), min(limits.max, LARGEST_WHOLE)))


def _rounding(op: ToInteger, call: Call) -> Value:
    return rounded(call.builder, call.tensor(0), op)


def _thresholded_relu(call: Call) -> Value:
    """relu(x - alpha), plus alpha where x is above it."""
    builder, alpha = call.builder, call.number("alpha", 1.0)
    excess = builder.shifted(call.tensor(0), Reals.of(-alpha))
    ramp = builder.activate(excess, RELU)
    if alpha == 0:
        return ramp
    return builder.scaled_sum([(ramp, Reals.of(1.0)), (by_sign(builder, excess, (0, 0, 1)), Reals.of(alpha))])


RULES: dict[str, Callable[[Call], Value | list[Value]]] = {
    "Ceil": partial(_rounding, Ceil()),
    "Floor": partial(_rounding, Floor()),
    "Round": partial(_rounding, Round()),
    "Sign": lambda call: by_sign(call.builder, call.tensor(0), (-1, 0, 1)),
    "ThresholdedRelu": _thresholded_relu,
}
