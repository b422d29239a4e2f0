"""Import rules for operators that put elements in order, and for OneHot, which turns a position into a mask.

Every two elements of a row are compared, and an element's *rank* is the number of others that beat it. So bounds and
branching work on differences, in which what two elements share cancels.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from relucid.core.arrays import Indices
from relucid.core.errors import InputError
from relucid.core.rounding import TIED_SCORES, Reals, Rounding
from relucid.formats.onnx.softmax import class_rows
from relucid.formats.onnx.steps import by_sign, equals, holds_integers
from relucid.formats.onnx.values import Call, Tensor, TensorBuilder, Value, checked_size, elements_of
from relucid.graph.graph import INPUT
from relucid.graph.network import Elements

_ONE = Reals.of(1.0)


def _constant_like(builder: TensorBuilder, x: Tensor, value: float) -> Tensor:
    return builder.shifted(builder.scaled_sum([(x, Reals.of(0.0))]), Reals.of(value))


def _places(
    builder: TensorBuilder, rows: Tensor, count: int, is_largest: bool, last_wins: bool = False, tie: float = 0.0
) -> Tensor:
    """[..., place, element]: 1 where that element of the row takes that one of the first `count` places.

    A runtime may order two elements either way if they are within `tie` of each other.
    """
    *outer, length = rows.shape
    if length == 1:
        return _constant_like(builder, Tensor(rows.node, rows.index[..., None]), 1.0)
    checked_size([*outer, length, length])
    # The challenger of each pair is the one that would lose a tie.
    holders, challengers = np.triu_indices(length, 1)[:: -1 if last_wins else 1]
    sign = Reals.of(1.0 if is_largest else -1.0)
    challenger, holder = (Tensor(rows.node, rows.index[..., each]) for each in (challengers, holders))
    leads = builder.scaled_sum([(challenger, sign), (holder, Reals.of(-sign.value))])
    if tie:
        leads = builder.changed(leads, execution=Rounding(absolute=tie))
    upsets = by_sign(builder, leads, (0, 0, 1))
    starts = np.arange(0, rows.index.size, length)[:, None]
    targets = np.append(starts + holders, starts + challengers)
    signs = Reals.of(np.repeat([1.0, -1.0], upsets.index.size))
    changes = builder.weighted_sum(Elements.concatenate([elements_of(upsets)] * 2), targets, signs, rows.shape)
    ranks = builder.shifted(changes, Reals.of(np.bincount(challengers, minlength=length)))
    ranks = Tensor(ranks.node, ranks.index[..., None, :])
    if count > 1:
        return equals(builder, ranks, np.arange(count)[:, None])
    if length == 2:  # the ranks are 0 and 1
        return Tensor(ranks.node, ranks.index[..., ::-1])
    return by_sign(builder, ranks, (1, 1, 0))


def _positions(builder: TensorBuilder, masks: Tensor) -> Tensor:
    """The position of the 1 along the last axis."""
    *shape, length = masks.shape
    rows, positions = np.divmod(np.arange(masks.index.size), length)
    result = builder.weighted_sum(elements_of(masks), rows, Reals.of(positions), tuple(shape))
    builder.masks_behind[result.node] = Tensor(masks.node, masks.index.reshape(-1, length))
    return result


def scores_behind(builder: TensorBuilder, rows: Tensor) -> Tensor | None:
    """If each row is all of one Softmax, the scores, which have the same winner and far tighter bounds."""
    if rows.node == INPUT or "float16" in builder.float_types:
        return None
    node = builder.nodes[rows.node - 1]
    if not (coupled := node.op.as_coupled) or (scores := coupled.scores_in_order) is None:
        return None
    order, classes = np.sort(rows.index, axis=-1), scores.shape[1]
    if rows.shape[-1] != classes or (order != order[..., :1] // classes * classes + np.arange(classes)).any():
        return None
    return Tensor(node.sources[0], scores.ravel()[rows.index])


def winners(builder: TensorBuilder, rows: Tensor, is_largest: bool = True, last_wins: bool = False) -> Tensor:
    """[..., 1]: the position of each row's largest element, or of its smallest."""
    scores = scores_behind(builder, rows) if is_largest else None
    return _positions(builder, _places(builder, scores or rows, 1, is_largest, last_wins, TIED_SCORES if scores else 0))


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    return Tensor(x.node, np.moveaxis(x.index, source, destination))


def _arg_extreme(is_largest: bool, call: Call) -> Value:
    axis, last_wins = call.attributes.get("axis", 0), bool(call.attributes.get("select_last_index"))
    result = winners(call.builder, _moved(call.tensor(0), axis, -1), is_largest, last_wins)
    call.builder.dtype = np.dtype(np.int64)
    return _moved(result, -1, axis) if call.attributes.get("keepdims", 1) else Tensor(result.node, result.index[..., 0])


def _hardmax(call: Call) -> Value:
    builder, x, rows = call.builder, call.tensor(0), class_rows(call)
    masks = builder.masks_behind[winners(builder, Tensor(x.node, x.index.ravel()[rows])).node]
    return Tensor(masks.node, masks.index.ravel()[rows.argsort(axis=None)].reshape(x.shape))


def _bitonic_partners(length: int) -> Iterator[Indices]:
    """For each stage of Batcher's sorting network, the position that each one is compared with, or else itself."""
    positions = np.arange(length)
    for level in range((length - 1).bit_length()):
        for mask in (2 ** (level + 1) - 1, *(2**lower for lower in reversed(range(level)))):
            yield np.where(positions ^ mask < length, positions ^ mask, positions)


def _first_in_order(builder: TensorBuilder, rows: Tensor, count: int, is_largest: bool) -> Tensor:
    """The first `count` values of each sorted row. They come from maxima of pairs, and so have no jumps."""
    stages, needed = [], np.arange(count)
    for partners in reversed(list(_bitonic_partners(rows.shape[-1]))):
        stages.append((needed, partners[needed]))
        needed = np.union1d(needed, partners[needed])
    # `rows` has the positions `needed`, times `signs`. A minimum is minus the maximum of the negated pair.
    signs = np.ones(len(needed))
    direction = 1.0 if is_largest else -1.0
    rows = Tensor(rows.node, rows.index[..., needed])
    for positions, partners in reversed(stages):
        pairs = np.searchsorted(needed, np.column_stack([positions, partners]))
        wanted = np.where(positions <= partners, direction, -direction)
        candidates = Tensor(rows.node, rows.index[..., pairs]), Reals.of(signs[pairs] * wanted[:, None])
        rows, signs, needed = builder.largest(builder.scaled_sum([candidates])), wanted, positions
    return builder.scaled_sum([(rows, Reals.of(signs))])


def _top_k(call: Call) -> list[Value]:
    builder, axis, is_largest = call.builder, call.attributes.get("axis", -1), bool(call.attributes.get("largest", 1))
    rows, count = _moved(call.tensor(0), axis, -1), int(np.asarray(call.setting("k", 1)).item())
    if not 1 <= count <= rows.shape[-1]:
        raise InputError(f"its k is {count}, and must be between 1 and {rows.shape[-1]}")
    if count > 1 and not call.attributes.get("sorted", 1):
        raise InputError("with sorted=0, the order of its results is up to the runtime; export it with sorted=1")
    values = _first_in_order(builder, rows, count, is_largest)
    positions = _positions(builder, _places(builder, rows, count, is_largest))
    return [_moved(each, -1, axis) for each in (values, positions)]


def _one_hot(call: Call) -> Value:
    builder, x, levels = call.builder, call.tensor(0), call.constant(2)
    depth = int(call.constant(1).stored.item())
    checked_size([*x.shape, depth])
    if builder.dtype.kind == "f" and not holds_integers(builder, x.node):
        raise InputError("runtimes differ on indices that are fractions; cast its indices to integers first")
    if (known := builder.masks_behind.get(x.node)) and known.shape[-1] == depth:
        masks = Tensor(known.node, known.index[x.index])
    else:  # a negative index counts from the end
        column = Tensor(x.node, x.index[..., None])
        masks = builder.scaled_sum([(equals(builder, column, np.arange(depth) - lap), _ONE) for lap in (0, depth)])
    builder.dtype = levels.stored.dtype
    if levels.computed is not None or levels.stored.tolist() != [0, 1]:
        off, on = (levels.reals.rearranged(partial(np.take, indices=[each])) for each in (0, 1))
        others = builder.shifted(builder.scaled_sum([(masks, Reals.of(-1.0))]), _ONE)
        masks = builder.scaled_sum([(masks, on), (others, off)])
    return _moved(masks, -1, call.attributes.get("axis", -1))


RULES: dict[str, Callable[[Call], Value | list[Value]]] = {
    "ArgMax": partial(_arg_extreme, True),
    "ArgMin": partial(_arg_extreme, False),
    "Hardmax": _hardmax,
    "OneHot": _one_hot,
    "TopK": _top_k,
}
