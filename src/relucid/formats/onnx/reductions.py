"""Import rules for the reductions that are neither sums nor maxima: products, and logarithms of sums."""

from collections.abc import Callable

import numpy as np

from relucid.core.rounding import Reals
from relucid.formats.onnx.layers import over_axes, reduced
from relucid.formats.onnx.values import Call, Tensor, TensorBuilder, Value
from relucid.ops import PiecewiseLinear
from relucid.ops.smooth import Log

_SIZE_OR_ONE = PiecewiseLinear((-1.0, 1.0), (-1.0, 0.0, 1.0), (0.0, 1.0, 0.0))


def _pairwise_product(builder: TensorBuilder, factors: Tensor) -> Tensor:
    """The product over the last axis, formed two factors at a time."""
    while (count := factors.shape[-1]) > 1:
        parts = np.split(factors.index, [count // 2, count // 2 * 2], axis=-1)
        first, second, rest = (Tensor(factors.node, part) for part in parts)
        factors = builder.products(first, second)
        if count % 2:
            joined = builder.move([factors, rest], lambda *arrays: np.concatenate(arrays, axis=-1))
            assert isinstance(joined, Tensor)
            factors = joined
    return Tensor(factors.node, factors.index[..., 0])


def _product(builder: TensorBuilder, factors: Tensor) -> Tensor:
    """A runtime may multiply in another order, and so overflow or underflow where this order does not.

    No part of the product exceeds that of the factors which are larger than 1. Bounds on that show any overflow, and
    limit how far an underflow can grow.
    """
    product, count = _pairwise_product(builder, factors), factors.shape[-1]
    if count <= 2:
        return product
    ceiling = _pairwise_product(builder, builder.activate(factors, _SIZE_OR_ONE))
    underflow = Reals.within(0.0, count * float(np.finfo(builder.dtype).tiny))
    return builder.scaled_sum([(product, Reals.of(1.0)), (ceiling, underflow)])


def _log_sum_exp(builder: TensorBuilder, terms: Tensor) -> Tensor:
    from relucid.ops.softmax import LogSumExp

    *shape, count = terms.shape
    if count == 1:
        return Tensor(terms.node, terms.index[..., 0])
    rows = Tensor(terms.node, terms.index.reshape(-1, count))
    return builder.new(tuple(shape), LogSumExp(builder.view_of(rows)), terms.node)


RULES: dict[str, Callable[[Call], Value | list[Value]]] = {
    "ReduceLogSum": lambda call: call.builder.activate(reduced("sum", call, call.tensor(0)), Log()),
    "ReduceLogSumExp": lambda call: over_axes(_log_sum_exp, call, call.tensor(0)),
    "ReduceProd": lambda call: over_axes(_product, call, call.tensor(0)),
}
