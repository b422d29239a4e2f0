"""Operations on quantities. Each records one of the importer's rules, which adds the nodes when a question is asked."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from relucid.core.arrays import Array, Indices, Shape
from relucid.core.errors import InputError
from relucid.core.limits import MAX_EXPONENT_OF_POWER
from relucid.core.rounding import Reals
from relucid.expressions.calls import Invocation
from relucid.expressions.quantity import Condition, Quantity, Recorded, Rule
from relucid.formats.onnx import layers, steps
from relucid.formats.onnx.values import Constant, Tensor, TensorBuilder, Value
from relucid.graph.network import Network
from relucid.ops import Activation, PiecewiseLinear, Power, smooth
from relucid.ops.jumps import ToInteger
from relucid.spec.formula import checked, exact_number

Operand: TypeAlias = Quantity | Constant
Axes: TypeAlias = int | tuple[int, ...] | None


def holds_expressions(given: Any) -> bool:
    if isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.dtype == object and given.ndim):
        return any(map(holds_expressions, given))
    return isinstance(given[()] if isinstance(given, np.ndarray) else given, Recorded)


def as_operand(given: Any) -> Operand:
    """An expression, a number, or any nesting of them in lists and arrays. Numbers are copied, and taken exactly."""
    if isinstance(given, Quantity | Constant):
        return given
    if isinstance(given, Condition):
        return given.truth
    if holds_expressions(given):
        is_boxed = isinstance(given, np.ndarray) and not given.ndim
        return as_operand(given[()] if is_boxed else joined(np.stack, list(given)))
    array = np.array(given)
    if array.dtype.kind in "fb" and array.itemsize <= 8:
        if not np.isfinite(array).all():
            raise InputError("an expression needs finite numbers, and one is NaN or infinite")
        return Constant(array.astype(float))
    if array.dtype.kind in "iu" and (np.abs(array.astype(float)) < steps.LARGEST_WHOLE).all():
        return Constant(array.astype(float))
    if not all(isinstance(each, numbers.Real | Decimal) for each in array.flat):
        raise InputError(f"an expression takes real numbers and other expressions, not {type(given).__name__}")
    exact = Reals.rounded([checked(exact_number(each)) for each in array.flat])
    return Constant(exact.value.reshape(array.shape), exact.rearranged(lambda flat: flat.reshape(array.shape)))


def as_quantity(given: Any, what: str) -> Quantity:
    operand = as_operand(given)
    if not isinstance(operand, Quantity):
        raise InputError(f"{what} must depend on the variables")
    return operand


def elementwise(rule: Rule, *given: Any) -> Quantity:
    operands = [as_operand(each) for each in given]
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    if 0 in shape:
        raise InputError("an expression cannot be empty")
    return Quantity(shape, rule, operands)


def _stand_in(shape: Shape) -> Array:
    """An array of this shape, on which NumPy works out the shape of a result."""
    return np.broadcast_to(np.int8(0), shape)


def joined(function: Callable[..., Array], given: Sequence[Any], *settings: Any, **options: Any) -> Quantity:
    """The result of a function that only moves the elements of a list of arrays, as `np.concatenate` does."""
    operands = [as_operand(each) for each in given]

    def rearrange(*arrays: Array) -> Array:
        return function(arrays, *settings, **options)

    def rule(builder: TensorBuilder, *values: Value) -> Tensor:
        return builder.as_tensor(builder.move(values, rearrange))

    return Quantity(rearrange(*(_stand_in(each.shape) for each in operands)).shape, rule, operands)


def signed_sum(signs: Sequence[int], *given: Any) -> Quantity:
    return elementwise(lambda builder, *values: layers.signed_sum(builder, values, signs), *given)


def multiply(left: Any, right: Any) -> Quantity:
    return elementwise(layers.multiplied, left, right)


def divide(dividend: Any, divisor: Any) -> Quantity:
    divisor = as_operand(divisor)
    if isinstance(divisor, Quantity):
        return multiply(dividend, activated(Power(-1.0), divisor))
    if not divisor.stored.all():
        raise InputError("an expression divides by zero")
    inverse = divisor.reals.reciprocal()
    return multiply(dividend, Constant(inverse.value, inverse))


def activated(activation: Activation, x: Any) -> Quantity:
    return elementwise(lambda builder, value: builder.activate(value, activation), x)


def rounded(op: ToInteger, x: Any) -> Quantity:
    return elementwise(lambda builder, value: steps.rounded(builder, value, op), x)


def by_sign(values: steps.Signs, x: Any) -> Quantity:
    return elementwise(lambda builder, value: steps.by_sign(builder, value, values), x)


def power(base: Any, exponent: Any) -> Quantity:
    base, exponent = as_operand(base), as_operand(exponent)
    if isinstance(exponent, Constant):
        if exponent.computed and (exponent.computed.exact != Reals.of(exponent.stored).exact).any():
            raise InputError("an exponent must be a number that a float holds exactly")
        if np.abs(exponent.stored).max() > MAX_EXPONENT_OF_POWER:
            raise InputError(f"an exponent is beyond the limit of {MAX_EXPONENT_OF_POWER} in size")
        return elementwise(layers.powers, base, Constant(exponent.stored))
    if isinstance(base, Quantity):
        return activated(smooth.Exp(), multiply(exponent, activated(smooth.Log(), base)))
    if base.computed or (base.stored <= 0).any():
        raise InputError("the constant base of a power must be positive, and a number that a float holds")
    return elementwise(layers.exponential, base, exponent)


def absolute(x: Any) -> Quantity:
    size = activated(PiecewiseLinear.hinge(-1.0), x)
    size.largest_of = joined(np.stack, [x, signed_sum([-1], x)], axis=-1)
    return size


def extreme(left: Any, right: Any, largest: bool) -> Quantity:
    def rule(builder: TensorBuilder, *values: Value) -> Tensor:
        return layers.extreme(builder, values, largest)

    return elementwise(rule, left, right)


def clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """A limit that is None or infinite is no limit."""
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    low, high = (-np.inf if low is None else low), (np.inf if high is None else high)
    if all(isinstance(limit, int | float | np.floating) and float(limit) == limit for limit in (low, high)):
        return elementwise(lambda builder, value: layers.clipped(builder, value, float(low), float(high)), x)
    for limit, unlimited, tightest in ((low, -np.inf, np.maximum), (high, np.inf, np.minimum)):
        if holds_expressions(limit) or not np.all(np.equal(limit, unlimited)):
            x = tightest(x, limit)
    return x


def where(condition: Any, if_true: Any, if_false: Any) -> Quantity:
    if not holds_expressions(condition):
        chosen = np.array(condition, bool)
        return joined(lambda both: np.where(chosen, both[0], both[1]), [if_true, if_false])
    truth = as_operand(condition)
    if not isinstance(condition, Condition):  # any number but zero is true
        truth = by_sign((1, 0, 1), truth)
    if holds_expressions(if_true) and holds_expressions(if_false):  # one product in place of two
        return signed_sum([1, 1], multiply(truth, signed_sum([1, -1], if_true, if_false)), if_false)
    return signed_sum([1, 1], multiply(truth, if_true), multiply(signed_sum([1, -1], 1, truth), if_false))


def matmul(left: Any, right: Any) -> Quantity:
    operands = as_operand(left), as_operand(right)
    shape = np.matmul(*(_stand_in(each.shape) for each in operands)).shape
    return Quantity(shape, layers.matrix_product, operands)


def dot(left: Any, right: Any) -> Quantity:
    left, right = as_operand(left), as_operand(right)
    if len(right.shape) > 2:
        raise InputError("np.dot takes expressions of at most two axes; use @ for stacks of matrices")
    return matmul(left, right) if left.shape and right.shape else multiply(left, right)


def runs_of(x: Recorded, axis: Axes, keepdims: bool) -> Indices:
    """The positions in `x`, with the axes of a reduction as one last axis."""
    gone = normalize_axis_tuple(tuple(range(x.ndim)) if axis is None else axis, x.ndim)
    shape = [1 if each in gone else length for each, length in enumerate(x.shape) if keepdims or each not in gone]
    return np.moveaxis(x.positions, gone, range(-len(gone), 0)).reshape(*shape, -1)


def reduced(kind: str, x: Any, axis: Axes = None, *, keepdims: bool = False) -> Quantity:
    """`kind` is "sum", "max" or "min"."""
    x = as_quantity(x, "what is reduced")
    runs = runs_of(x, axis, keepdims)
    if runs.shape[-1] == 1:
        result: Quantity = x.picked(runs[..., 0])
    else:
        result = Quantity(runs.shape[:-1], partial(layers.reduce_last_axis, kind=kind), [x.picked(runs)])
    if kind == "max":  # the largest of several maxima is the largest of all their candidates
        candidates = x if x.largest_of is None else x.largest_of
        result.largest_of = candidates.picked(candidates.positions.reshape(x.size, -1)[runs].reshape(*result.shape, -1))
    return result


def mean(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Quantity:
    total = reduced("sum", x, axis, keepdims=keepdims)
    return divide(total, x.size // total.size)


def norm(x: Any, ord: float | None = None, axis: Axes = None, keepdims: bool = False) -> Quantity:
    is_of_matrices = ord is not None and (x.ndim > 1 if axis is None else np.size(axis) > 1)
    if is_of_matrices or ord not in (None, 1, 2, np.inf):
        raise InputError("np.linalg.norm takes the norms 1, 2 and inf of vectors of expressions")
    if ord in (1, np.inf):
        return reduced("sum" if ord == 1 else "max", absolute(x), axis, keepdims=keepdims)
    return power(reduced("sum", power(x, 2), axis, keepdims=keepdims), 0.5)


def called(network: Network, arguments: Sequence[Any]) -> Quantity:
    """A network's outputs as a vector. Its inputs are the elements of all the arguments, in row-major order."""
    parts = [part for each in arguments for part in (each if isinstance(each, list | tuple) else [each])]
    argument = joined(np.concatenate, parts, axis=None)
    network.check_input_count(argument.size)
    op = Invocation(network)

    def rule(builder: TensorBuilder, x: Tensor) -> Tensor:
        return builder.new(op.output_shape(), op, builder.node_of(x))

    return Quantity(op.output_shape(), rule, [argument])
