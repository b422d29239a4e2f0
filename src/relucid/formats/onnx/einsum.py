"""Einsum, of one or two operands."""

from collections import Counter

import numpy as np

from relucid.core.arrays import Array
from relucid.core.errors import InputError
from relucid.formats.onnx.layers import matrix_product, reduce_last_axis
from relucid.formats.onnx.values import Call, Tensor, Value, checked_size


def _labels(term: str, rank: int) -> list[str]:
    """A label for each axis. Those under an ellipsis are numbered from the right, as broadcasting aligns them."""
    before, dots, after = term.partition("...")
    hidden = rank - len(before + after) if dots else 0
    return [*before, *map(str, range(-hidden, 0)), *after]


def einsum(call: Call) -> Value:
    if len(call.operands) > 2:
        raise InputError("it has more than two operands")
    builder, (given, arrow, wanted) = call.builder, call.attributes["equation"].replace(" ", "").partition("->")
    terms = [_labels(term, len(each.shape)) for term, each in zip(given.split(","), call.operands, strict=True)]
    lengths = dict[str, int]()
    for term, operand in zip(terms, call.operands, strict=True):
        for label, length in zip(term, operand.shape, strict=True):
            lengths[label] = max(lengths.get(label, 1), length)
    if not arrow:
        wanted = "..." + "".join(
            sorted(label for label, uses in Counter(given).items() if uses == 1 and label.isalpha())
        )
    kept = _labels(wanted, len(wanted.replace("...", "")) + sum(not label.isalpha() for label in lengths))
    summed = [label for label in lengths if label not in kept]

    def aligned(term: list[str], operand: Value) -> Value:
        """The operand as [kept axes ..., term], where a kept axis that it lacks has length 1."""
        shape = [lengths[label] if label in term + summed else 1 for label in kept + summed]
        checked_size(shape)
        grids = dict(zip(kept + summed, np.indices(shape, sparse=True), strict=True))

        def arrange(array: Array) -> Array:
            picked = array[tuple(grids[label] % length for label, length in zip(term, array.shape, strict=True))]
            return np.broadcast_to(picked, shape).reshape(*shape[: len(kept)], -1)

        return builder.move([operand], arrange)

    first, *others = (aligned(term, operand) for term, operand in zip(terms, call.operands, strict=True))
    if not others:
        assert isinstance(first, Tensor)
        return reduce_last_axis(builder, first, "sum") if summed else Tensor(first.node, first.index[..., 0])
    row, column = builder.move([first], lambda x: x[..., None, :]), builder.move(others, lambda x: x[..., None])
    product = matrix_product(builder, row, column)
    return Tensor(product.node, product.index[..., 0, 0])


RULES = {"Einsum": einsum}
