"""Import rules for operators that compute. At least one operand of each depends on the network's input."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from relucid.core.arrays import FLOAT_TYPES, Array, Shape
from relucid.core.errors import InputError
from relucid.core.limits import MAX_EXPONENT_OF_POWER
from relucid.core.rounding import Reals
from relucid.formats.onnx.softmax import log_softmax, softmax
from relucid.formats.onnx.values import (
    Call,
    Constant,
    Tensor,
    TensorBuilder,
    Value,
    approximate,
    checked_size,
    elements_of,
)
from relucid.graph.network import Elements
from relucid.ops import PiecewiseLinear, Power
from relucid.ops.maps import Dense
from relucid.ops.piecewise import RELU
from relucid.ops.power import SQUARE
from relucid.ops.smooth import Exp
from relucid.ops.views import MatrixProduct

_MOST_LISTED_ENTRIES = 2**14  # of a product or a reduction; up to here, one plain matrix is the quickest
_ONE = Reals.of(1.0)
_MINUS_ONE = Reals.of(-1.0)


def _times(reals: Reals, factor: float) -> Reals:
    if factor == 1:
        return reals
    return -reals if factor == -1 else reals * Reals.of(factor)


def signed_sum(builder: TensorBuilder, values: Sequence[Value], signs: Sequence[float]) -> Tensor:
    terms = [(value, Reals.of(sign)) for value, sign in zip(values, signs, strict=True) if isinstance(value, Tensor)]
    total = terms[0][0] if len(terms) == 1 and terms[0][1].value == 1 else builder.scaled_sum(terms)
    for value, sign in zip(values, signs, strict=True):
        if isinstance(value, Constant):
            total = builder.shifted(total, _times(value.reals, sign))
    return total


def _add(call: Call) -> Value:
    return signed_sum(call.builder, call.operands, [1] * len(call.operands))


def _mean(call: Call) -> Value:
    total = signed_sum(call.builder, call.operands, [1] * len(call.operands))
    return call.builder.scaled_sum([(total, Reals.of(len(call.operands)).reciprocal())])


def multiplied(builder: TensorBuilder, first: Value, second: Value) -> Tensor:
    tensor, factor = _tensor_first(first, second)
    if isinstance(factor, Tensor):
        return builder.products(tensor, factor)
    return builder.scaled_sum([(tensor, factor.reals)])


def _tensor_first(first: Value, second: Value) -> tuple[Tensor, Value]:
    tensor, factor = (first, second) if isinstance(first, Tensor) else (second, first)
    if not isinstance(tensor, Tensor):
        raise InputError("one of its two factors must depend on the network's input")
    return tensor, factor


def _divide(call: Call) -> Value:
    if isinstance(divisor := call.value(1), Tensor):
        return multiplied(call.builder, call.value(0), call.builder.activate(divisor, Power(-1.0)))
    if not divisor.reals.value.all():
        raise InputError("it divides by zero")
    return call.builder.scaled_sum([(call.tensor(0), divisor.reals.reciprocal())])


def exponential(builder: TensorBuilder, base: Constant, x: Tensor) -> Tensor:
    if base.computed is not None or (base.reals.value <= 0).any():
        raise InputError("a constant base must be positive, and not the result of rounding")
    return builder.activate(builder.scaled_sum([(x, approximate(np.log(base.reals.value)))]), Exp())


def _power(call: Call) -> Value:
    if isinstance(base := call.value(0), Constant):
        if base.stored.dtype.name not in FLOAT_TYPES:
            raise InputError(f"a constant base must be a float, and not {base.stored.dtype}")
        call.builder.dtype = base.stored.dtype  # the result has the base's type, and the exponent may have another
        return exponential(call.builder, base, call.tensor(1))
    return powers(call.builder, call.tensor(0), call.constant(1))


def powers(builder: TensorBuilder, x: Tensor, exponents: Constant) -> Tensor:
    if exponents.computed is not None:
        raise InputError("its exponent is the result of rounding; fold it when exporting")
    values = np.unique(exponents.reals.value).tolist()
    if max(map(abs, values)) > MAX_EXPONENT_OF_POWER:
        raise InputError(f"an exponent is beyond the limit of {MAX_EXPONENT_OF_POWER} in size")
    shape = np.broadcast_shapes(x.shape, exponents.shape)
    checked_size(shape)
    index, each = (np.broadcast_to(array, shape).ravel() for array in (x.index, exponents.stored))
    parts = [raised(builder, Tensor(x.node, index[each == value]), value) for value in values]
    places = each.argsort(kind="stable").argsort().reshape(shape)
    return builder.as_tensor(builder.move(parts, lambda *arrays: np.concatenate(arrays)[places]))


def raised(builder: TensorBuilder, x: Tensor, exponent: float) -> Tensor:
    if exponent == 0:
        return builder.shifted(builder.scaled_sum([(x, Reals.of(0.0))]), _ONE)
    if exponent % 1 and x.node in builder.never_negative():
        x = builder.activate(x, RELU)  # it changes nothing, but tells the bounds that the root is defined
    return x if exponent == 1 else builder.activate(x, Power(exponent))


def matrix_product(builder: TensorBuilder, left: Value, right: Value) -> Tensor:
    def as_left(a: Array) -> Array:
        """[..., row, column, term], like `as_right`."""
        return np.atleast_2d(a)[..., :, None, :]

    def as_right(b: Array) -> Array:
        return np.swapaxes(b[:, None] if b.ndim == 1 else b, -1, -2)[..., None, :, :]

    tensor, other = _tensor_first(left, right)
    own_side, other_side = (as_left, as_right) if tensor is left else (as_right, as_left)
    own, theirs = own_side(tensor.index), other_side(other.index if isinstance(other, Tensor) else other.stored)
    if own.shape[-1] != theirs.shape[-1]:
        raise InputError(f"the shapes {list(left.shape)} and {list(right.shape)} do not fit")
    *batch, rows, columns, depth = full = np.broadcast_shapes(own.shape, theirs.shape)
    shape = tuple(batch)
    if len(left.shape) > 1:  # a vector gives the result no axis
        shape += (rows,)
    if len(right.shape) > 1:
        shape += (columns,)
    checked_size(shape)

    def stacked(factor: Array, is_left: bool) -> Array:
        """From [..., row, column, term] to [stack, row, term] or [stack, term, column]."""
        matrices = factor[..., 0, :] if is_left else factor[..., 0, :, :].swapaxes(-1, -2)
        checked_size([*batch, *matrices.shape[-2:]])
        return np.broadcast_to(matrices, (*batch, *matrices.shape[-2:])).reshape(-1, *matrices.shape[-2:])

    variable = Tensor(tensor.node, stacked(own, tensor is left))
    if isinstance(other, Tensor):
        return builder.matrix_products(variable, Tensor(other.node, stacked(theirs, False)), shape)
    if tensor.index.size == depth:
        matrix = other.reals.rearranged(lambda array: np.ascontiguousarray(other_side(array).reshape(-1, depth)))
        return builder.linear(tensor, Dense, matrix, shape)
    if math.prod(full) > _MOST_LISTED_ENTRIES:
        weights_first = tensor is right
        if len(other.shape) == 2:  # one matrix serves the whole stack
            weights = other.reals.rearranged(lambda array: array[None])
        else:
            weights = other.reals.rearranged(lambda array: stacked(other_side(array), weights_first))
        return builder.through_view(variable, partial(MatrixProduct, weights_first=weights_first), weights, shape)
    targets = np.arange(math.prod(full)) // depth
    sources = elements_of(Tensor(tensor.node, np.broadcast_to(own, full)))
    entries = other.reals.rearranged(lambda array: np.broadcast_to(other_side(array), full).ravel())
    return builder.weighted_sum(sources, targets, entries, shape)


def _matmul(call: Call) -> Value:
    call.builder.has_vector_factor |= len(call.value(1).shape) == 1
    return matrix_product(call.builder, call.value(0), call.value(1))


def _gemm(call: Call) -> Value:
    builder, alpha, beta = call.builder, call.number("alpha", 1.0), call.number("beta", 1.0)
    left, right = (
        builder.move([call.value(position)], np.transpose) if call.attributes.get(flag) else call.value(position)
        for position, flag in enumerate(("transA", "transB"))
    )
    product = matrix_product(builder, left, right)
    if alpha != 1:
        product = builder.scaled_sum([(product, Reals.of(alpha))])
    return signed_sum(builder, [product, call.value(2)], [1, beta]) if call.has(2) else product


def per_channel(reals: Reals, shape: Shape) -> Reals:
    return reals.rearranged(lambda array: array.reshape(-1, *[1] * (len(shape) - 2)))


def _batch_normalization(call: Call) -> Value:
    if call.attributes.get("training_mode") or call.output_count > 1:
        raise InputError("it is in training mode; export the model for inference")
    x = call.tensor(0)
    scale, bias, mean, variance = (per_channel(call.constant(position).reals, x.shape) for position in range(1, 5))
    variance += Reals.of(call.number("epsilon", 1e-5))
    if (variance.value <= 0).any():
        raise InputError("a variance is not positive")
    centred = call.builder.shifted(x, -mean)
    return call.builder.shifted(call.builder.scaled_sum([(centred, scale * variance.sqrt().reciprocal())]), bias)


def plain_scalar(value: Value) -> float | None:
    """The value, if it is a single number that no folding has rounded."""
    if isinstance(value, Constant) and value.stored.size == 1 and value.computed is None:
        return float(value.stored.item())
    return None


def extreme(builder: TensorBuilder, values: Sequence[Value], largest: bool) -> Tensor:
    shape = np.broadcast_shapes(*(value.shape for value in values))
    checked_size([*shape, len(values)])
    if len(values) == 2:
        x, other = _tensor_first(*values)
        if (limit := plain_scalar(other)) is not None:
            return clipped(builder, Tensor(x.node, x.index.reshape(shape)), *_one_side(limit, largest))
    stacked = builder.move(values, lambda *parts: np.stack(np.broadcast_arrays(*parts), axis=-1))
    assert isinstance(stacked, Tensor)
    return _extreme_of_last_axis(builder, stacked, largest)


def _one_side(limit: float, is_floor: bool) -> tuple[float, float]:
    return (limit, math.inf) if is_floor else (-math.inf, limit)


def _extreme_of_last_axis(builder: TensorBuilder, candidates: Tensor, largest: bool) -> Tensor:
    if largest:
        return builder.largest(candidates)
    return builder.scaled_sum([(builder.largest(builder.scaled_sum([(candidates, _MINUS_ONE)])), _MINUS_ONE)])


def clipped(builder: TensorBuilder, x: Tensor, low: float, high: float) -> Tensor:
    if math.isnan(low) or math.isnan(high) or low == math.inf or high == -math.inf:
        raise InputError("a limit is NaN or infinite")
    if low >= high:
        return builder.shifted(builder.scaled_sum([(x, Reals.of(0.0))]), Reals.of(high))
    return x if (low, high) == (-math.inf, math.inf) else builder.activate(x, PiecewiseLinear.clip(low, high))


def _clip(call: Call) -> Value:
    low, high = (
        call.value(position) if call.has(position) else Constant(np.array(call.attributes.get(name, default)))
        for position, name, default in ((1, "min", -math.inf), (2, "max", math.inf))
    )
    floor, ceiling = plain_scalar(low), plain_scalar(high)
    if floor is not None and ceiling is not None:
        return clipped(call.builder, call.tensor(0), floor, ceiling)
    return extreme(call.builder, [extreme(call.builder, [call.tensor(0), low], largest=True), high], largest=False)


def reduce_last_axis(builder: TensorBuilder, terms: Tensor, kind: str) -> Tensor:
    if kind in ("max", "min"):
        return _extreme_of_last_axis(builder, terms, largest=kind == "max")
    *shape, count = terms.shape
    weight = Reals.of(count).reciprocal() if kind == "mean" else _ONE
    centre = _centre_of(builder, terms) if kind == "mean" else None
    if centre is None and terms.index.size > _MOST_LISTED_ENTRIES:
        column = weight.rearranged(lambda array: np.full((1, count, 1), array))
        runs = Tensor(terms.node, terms.index.reshape(1, -1, count))
        result = builder.through_view(runs, MatrixProduct, column, tuple(shape))
    else:
        result = _listed_sums(builder, terms, weight, centre)
    if kind == "mean":
        builder.means.add(result.node)
    return result


def _listed_sums(builder: TensorBuilder, terms: Tensor, weight: Reals, centre: Tensor | None) -> Tensor:
    """`weight` times the sum over the last axis. If that is a variance, `centre` has the means that it is around."""
    *shape, count = terms.shape
    weights = weight.rearranged(lambda array: np.broadcast_to(array, terms.index.size))
    elements, rows = elements_of(terms), np.arange(terms.index.size) // count
    if centre:
        # A runtime may take a variance as the mean of squares minus the square of the mean, and that errs by this much.
        is_in_float64 = {builder.dtype.name, *builder.float_types} == {"float64"}  # its `stash_type` counts too
        zero, eps = np.zeros(centre.shape), np.finfo(np.float64 if is_in_float64 else np.float32).eps
        allowance = Reals.within(zero, 2 * (count + 2) * float(eps))
        elements = Elements.concatenate([elements, elements_of(builder.activate(centre, SQUARE))])
        rows, weights = np.append(rows, np.arange(len(zero))), Reals.concatenate([weights, allowance])
    return builder.weighted_sum(elements, rows, weights, tuple(shape))


def _centre_of(builder: TensorBuilder, terms: Tensor) -> Tensor | None:
    """If each run of terms holds squared distances from a mean, those means."""
    if not terms.node or (squares := builder.nodes[terms.node - 1]).op != SQUARE or not squares.sources[0]:
        return None
    runs = math.prod(terms.shape[:-1])
    sources = builder.means.intersection(builder.nodes[squares.sources[0] - 1].sources)
    return next((builder.whole(node, (runs,)) for node in sources if builder.sizes[node] == runs), None)


def over_axes(
    reduce: Callable[[TensorBuilder, Tensor], Tensor], call: Call, x: Tensor, axes: Sequence[int] | None = None
) -> Tensor:
    """Apply a reduction of the last axis to the axes that a Reduce node names."""
    axes = axes or call.setting("axes", 1)
    if not axes and call.attributes.get("noop_with_empty_axes"):
        return x
    gone = sorted({range(len(x.shape))[axis] for axis in axes or range(len(x.shape))})
    moved = np.moveaxis(x.index, gone, range(-len(gone), 0))
    result = reduce(call.builder, Tensor(x.node, moved.reshape(*moved.shape[: -len(gone)], -1)))
    return Tensor(result.node, np.expand_dims(result.index, gone)) if call.attributes.get("keepdims", 1) else result


def reduced(kind: str, call: Call, x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    return over_axes(partial(reduce_last_axis, kind=kind), call, x, axes)


def _reduce(kind: str, call: Call) -> Value:
    return reduced(kind, call, call.tensor(0))


def _global_pool(kind: str, call: Call) -> Value:
    return reduced(kind, call, call.tensor(0), range(2, len(call.tensor(0).shape)))


def _cumulative_sum(call: Call) -> Value:
    x, axis = call.tensor(0), call.constant(1).stored.item()
    checked_size([x.index.size, x.shape[axis]])
    later, earlier = np.tril_indices(x.shape[axis], -call.attributes.get("exclusive", 0))
    totals, terms = (earlier, later) if call.attributes.get("reverse") else (later, earlier)
    rows = np.arange(x.index.size).reshape(x.shape).take(totals, axis).ravel()
    sources = elements_of(Tensor(x.node, x.index.take(terms, axis)))
    return call.builder.weighted_sum(sources, rows, Reals.of(np.ones(len(rows))), x.shape)


def _triangle(call: Call) -> Value:
    x, diagonal = call.tensor(0), int(np.asarray(call.setting("k", 1, 0)).item())
    rows, columns = np.indices(x.shape[-2:], sparse=True)
    is_kept = columns - rows >= diagonal if call.attributes.get("upper", 1) else columns - rows <= diagonal
    return call.builder.chosen(is_kept, x, Constant(np.zeros(())))


def _scaler(call: Call) -> Value:
    offset, scale = (Constant(np.array(call.attributes[name])).reals for name in ("offset", "scale"))
    call.builder.dtype = np.dtype(np.float32)  # whatever it is given
    return call.builder.scaled_sum([(call.builder.shifted(call.tensor(0), -offset), scale)])


RULES: dict[str, Callable[[Call], Value | list[Value]]] = {
    "Add": _add,
    "BatchNormalization": _batch_normalization,
    "Clip": _clip,
    "CumSum": _cumulative_sum,
    "Div": _divide,
    "Gemm": _gemm,
    "GlobalAveragePool": partial(_global_pool, "mean"),
    "GlobalMaxPool": partial(_global_pool, "max"),
    "LogSoftmax": log_softmax,
    "MatMul": _matmul,
    "Max": lambda call: extreme(call.builder, call.operands, largest=True),
    "Mean": _mean,
    "Min": lambda call: extreme(call.builder, call.operands, largest=False),
    "Mul": lambda call: multiplied(call.builder, call.value(0), call.value(1)),
    "Neg": lambda call: signed_sum(call.builder, call.operands, [-1]),
    "Pow": _power,
    "ReduceMax": partial(_reduce, "max"),
    "ReduceMean": partial(_reduce, "mean"),
    "ReduceMin": partial(_reduce, "min"),
    "ReduceSum": partial(_reduce, "sum"),
    "Softmax": softmax,
    "Sqrt": lambda call: raised(call.builder, call.tensor(0), 0.5),
    "Sub": lambda call: signed_sum(call.builder, call.operands, [1, -1]),
    "Sum": _add,
    "Trilu": _triangle,
}
MACHINE_LEARNING: dict[str, Callable[[Call], Value | list[Value]]] = {"Scaler": _scaler}
