"""Import rules for Gather and GatherElements whose indices depend on the input: a sum over the cases."""

from collections.abc import Callable

import numpy as np

from relucid.core.errors import InputError
from relucid.core.limits import MAX_INDEX_CASES
from relucid.core.rounding import Reals
from relucid.formats.onnx import layers
from relucid.formats.onnx.values import Call, Constant, Tensor, TensorBuilder, Value, checked_size
from relucid.ops import PiecewiseLinear


def _cases(builder: TensorBuilder, indices: Tensor, count: int) -> Tensor:
    """[index, position]: 1 where each index points, and 0 elsewhere. A negative index counts from the end.

    Ramp k rises from 0 to 1 between the whole numbers k - 1 and k, so the index is k where ramps k and k + 1 differ.
    """
    if count > MAX_INDEX_CASES:
        raise InputError(f"an index that depends on the input has {count} cases, over the limit of {MAX_INDEX_CASES}")
    checked_size([indices.index.size, 2 * count])
    column = Tensor(indices.node, indices.index.reshape(-1, 1))
    arguments = builder.shifted(column, Reals.of(1.0 - np.arange(-count, count + 1)))
    ramps = builder.activate(arguments, PiecewiseLinear.clip(0.0, 1.0))
    starts = {0: 1.0, 1: -1.0, count: 1.0, count + 1: -1.0} if count > 1 else {0: 1.0, 2: -1.0}
    views = [(Tensor(ramps.node, ramps.index[:, k : k + count]), Reals.of(sign)) for k, sign in starts.items()]
    return builder.scaled_sum(views)


def _data(call: Call) -> Value:
    if isinstance(data := call.value(0), Constant):
        call.builder.dtype = data.stored.dtype
    return data


def _gather(call: Call) -> Value:
    builder, data, indices = call.builder, _data(call), call.tensor(1)
    axis = range(len(data.shape))[call.attributes.get("axis", 0)]
    before, count, after = data.shape[:axis], data.shape[axis], data.shape[axis + 1 :]
    table = builder.move([data], lambda array: np.moveaxis(array, axis, 0).reshape(count, -1))
    rows = layers.matrix_product(builder, _cases(builder, indices, count), table)
    index = np.moveaxis(rows.index.reshape(-1, *before, *after), 0, axis)
    return Tensor(rows.node, index.reshape((*before, *indices.shape, *after)))


def _gather_elements(call: Call) -> Value:
    builder, data, indices = call.builder, _data(call), call.tensor(1)
    axis = range(len(data.shape))[call.attributes.get("axis", 0)]
    count = data.shape[axis]
    checked_size([indices.index.size, count])
    places = [each.reshape(-1, 1) for each in np.indices(indices.shape)]
    places[axis] = np.arange(count)
    candidates = builder.move([data], lambda array: array[tuple(places)])
    chosen = layers.multiplied(builder, _cases(builder, indices, count), candidates)
    total = layers.reduce_last_axis(builder, chosen, "sum")
    return Tensor(total.node, total.index.reshape(indices.shape))


RULES: dict[str, Callable[[Call], Value]] = {"Gather": _gather, "GatherElements": _gather_elements}
