"""Removing the units that are provably constant or linear on a region.

No two constants are ever added or multiplied here, because float32 could not hold the result. So a unit that is
always active loses its activation, and its layer is not multiplied into the next.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from relucid.bounding.ladder import back_substitute
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.errors import Undecided
from relucid.core.rounding import TINY, Reals, as_fractions
from relucid.formats.writers.layout import add_layer
from relucid.formats.writers.onnx_model import float32_divisors
from relucid.graph.graph import INPUT, Graph, GraphBuilder, Node
from relucid.ops import Activation, Affine, Maximum, Piecewise
from relucid.ops.affine import Term
from relucid.ops.maps import Sparse
from relucid.reduction.data import Boxes, ReductionInputs
from relucid.reduction.layers import count_parameters, count_units, rewritten_layers, selection, term_of, without_inputs
from relucid.reduction.tidying import swept, without_moves
from relucid.spec.regions import box_halves

_FEW_INPUTS = 12  # with no more free inputs than this, halving a box pays
_MOST_PIECES = 256
_WORK = 2**31  # pieces times units times parameters


def remove_stable_units(graph: Graph, amount: None, job: ReductionInputs) -> Graph:
    pieces = _pieces(graph, job.boxes)
    phases: dict[int, Mask] = {}
    is_zero = {node: np.ones(size, bool) for node, size in graph.sizes.items()}
    for number, box in enumerate(pieces):
        job.on_progress(number / len(pieces))
        bounds = back_substitute(graph, box, None, Budget())
        for node, op in graph.nonlinear():
            source = node.sources[0]
            phases[node.id] = phases.get(node.id, False) | op.phases(bounds.low[source], bounds.high[source])
        for each, mask in is_zero.items():
            mask &= (bounds.low[each] == 0) & (bounds.high[each] == 0)
    sources = {node.id: node.sources for node in graph.nodes}

    def add(builder: GraphBuilder, node: Node) -> int | None:
        if (op := node.op.as_affine) and not op.only_moves:
            terms = (without_inputs(term, is_zero[old]) for term, old in zip(op.terms, sources[node.id], strict=True))
            return add_layer(builder, replace(op, terms=tuple(terms)), *node.sources)
        if maximum := node.op.as_maximum:
            return _narrow_pool(builder, maximum, node.sources[0], phases[node.id])
        if activation := node.op.as_pieces:
            return _split(builder, activation, node.sources[0], phases[node.id])
        return None

    return swept(without_moves(rewritten_layers(graph, add)))


def _pieces(graph: Graph, boxes: Boxes) -> Boxes:
    most = min(_WORK // (count_units(graph) * count_parameters(graph) + 1), _MOST_PIECES)
    while 2 * len(boxes) <= most and all(0 < (low < high).sum() <= _FEW_INPUTS for low, high in boxes):
        boxes = [half for low, high in boxes for half in box_halves(low, high, int((high - low).argmax()))]
    return boxes


def _split(builder: GraphBuilder, op: Piecewise, source: int, phases: Mask) -> int | None:
    is_open = phases.sum(axis=1) > 1
    if is_open.all():
        return None
    slopes, intercepts = (np.where(is_open, 0, each) for each in op.piece(phases.argmax(axis=1), np.zeros(0)))
    rest = None
    if is_open.any():
        rest = builder.add(op, builder.add(selection(np.flatnonzero(is_open), len(is_open)), source))
    return _joined(builder, rest, is_open, source, np.arange(len(is_open)), slopes, intercepts)


def _narrow_pool(builder: GraphBuilder, op: Maximum, source: int, phases: Mask) -> int | None:
    counts = phases.sum(axis=1, keepdims=True)
    is_open = counts[:, 0] > 1
    if is_open.all() and counts.max() == phases.shape[1]:
        return None
    ordered = np.take_along_axis(op.groups, (~phases).argsort(axis=1, kind="stable"), axis=1)[:, : counts.max()]
    groups = np.where(np.arange(counts.max()) < counts, ordered, ordered[:, :1])
    rest = builder.add(Maximum(groups[is_open], op.source_size), source) if is_open.any() else None
    return _joined(builder, rest, is_open, source, groups[:, 0], 1.0 - is_open, np.zeros(len(groups)))


def _joined(
    builder: GraphBuilder, rest: int | None, is_open: Mask, source: int, picks: Indices, slopes: Floats, shift: Floats
) -> int:
    """A node with the elements of `rest` where `is_open`, and elsewhere `slopes * source[picks] + shift`."""
    size, linear, nonlinear = len(is_open), np.flatnonzero(slopes), np.flatnonzero(is_open)
    maps = {source: Sparse(slopes[linear], linear, picks[linear], size, builder.sizes[source])}
    if rest is not None:
        maps[rest] = Sparse(np.ones(len(nonlinear)), nonlinear, np.arange(len(nonlinear)), size, len(nonlinear))
    only_moves = bool((slopes[linear] == 1).all())
    return add_layer(builder, Affine(tuple(map(term_of, maps.values())), Reals.of(shift), only_moves), *maps)


def rounding_bound(graph: Graph, boxes: Boxes) -> float:
    """How far any output can move on the boxes, over the reals, because the graph's constants become float32."""
    hull = np.min(boxes, axis=0)[0], np.max(boxes, axis=0)[1]
    bounds, moved = back_substitute(graph, hull, None, Budget()), {INPUT: np.zeros((graph.input_size, 1))}
    is_exact = True
    for node in graph.nodes:
        shifts = [moved[source] for source in node.sources]
        sizes = [bounds.magnitude(source)[:, None] + moved[source] for source in node.sources]
        if op := node.op.as_affine:
            errors = list(map(_written_error, op.terms))
            own = sum(t.map.with_weights(e).apply(size) for t, e, size in zip(op.terms, errors, sizes, strict=True))
            errors.append(_float32_error(op.bias))
            total = op.spread(shifts) + op.weight_error(shifts) + own + errors[-1][:, None]
        elif activation := node.op.as_activation:
            low, high = (end[:, None] for end in bounds.of(node.sources[0]))
            errors = [_float32_error(Reals.of(np.array([0.0, *_written_constants(activation)])))]
            total = activation.lipschitz(low - shifts[0], high + shifts[0]) * shifts[0]
            if errors[0].any():  # an error in a slope or a limit has a bounded effect, and one in an exponent has none
                total += errors[0].max() * (sizes[0] + 1) if np.isfinite(activation.slope_range).all() else np.inf
        else:  # a maximum moves by no more than its candidates
            errors, total = [], node.op.evaluate(shifts[0])
        is_exact = is_exact and not any(each.any() for each in errors)
        moved[node.id] = np.zeros((node.size, 1)) if is_exact else total * (1 + graph.gamma) + TINY
    largest = float(moved[graph.last].max())
    return largest if largest >= 0 else np.inf


def _written_constants(op: Activation) -> list[float]:
    """The numbers in an activation's ONNX form."""
    numbers: list[float] = []

    def note(kind: str, /, *inputs: str | float, **attributes: float | str) -> str:
        numbers.extend(each for each in (*inputs, *attributes.values()) if not isinstance(each, str))
        return kind

    op.write_onnx(note, "x")
    return numbers


def _float32_error(reals: Reals) -> Floats:
    error = np.abs(reals.value - reals.value.astype(np.float32))
    with suppress(Undecided):  # an irrational number
        if reals.error is not None and not error.any() and np.array_equal(reals.exact, as_fractions(reals.value)):
            return error
    return error + reals.radius


def _written_error(term: Term) -> Floats:
    """A division and an average are written as such, and so lose nothing."""
    return _float32_error(term.weights) if float32_divisors(term) is None else np.zeros(term.map.weights.shape)
