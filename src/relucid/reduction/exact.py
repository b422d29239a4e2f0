"""Removing the units that are provably constant or linear on a region.

No constant is changed, and no two are added or multiplied, because the model's type could not hold the result. So a
unit that is always active loses its activation, and its layer is not multiplied into the next.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from relucid.bounding.ladder import back_substitute
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.formats.onnx.values import Constant, Tensor
from relucid.formats.writers.editing import ModelEditor
from relucid.formats.writers.layout import compact
from relucid.graph.graph import Node
from relucid.ops import Maximum, Piecewise
from relucid.reduction.data import Boxes, ReductionInputs
from relucid.reduction.draft import Draft
from relucid.reduction.units import ModelUnits, without_idle_units
from relucid.spec.regions import box_halves

_FEW_INPUTS = 12  # with no more free inputs than this, halving a box pays
_MOST_PIECES = 256
_WORK = 2**31  # pieces times units times products


@dataclass(frozen=True)
class _Nonlinear:
    """An ONNX node that is one piecewise-linear node of the graph."""

    index: int
    source: Tensor
    result: Tensor
    node: Node


def remove_stable_units(draft: Draft, amount: None, job: ReductionInputs) -> Draft:
    if not any(op.is_piecewise_linear for _, op in draft.graph.nonlinear()):
        return draft
    phases, is_zero = _possible_phases(draft, job)
    tables = {
        draft.model.graph.node[each.index].output[0]: phases[each.node.id][each.result.index]
        for each in _nonlinear(draft)
    }
    units, smaller = ModelUnits(draft), draft
    gone = units.removable(units.read_only_as({place: is_zero[each.source] for place, each in units.readers.items()}))
    # Cutting a constant that the model computes from others would store it rounded.
    may_cut = not any(isinstance(value, Constant) and value.computed for value in draft.values.values())
    if gone.any() and may_cut:
        smaller = units.without(gone, is_checked=False)
        tables = {name: table[np.ix_(*units.kept(name, gone))] for name, table in tables.items()}
    editor = smaller.editor()
    for each in _nonlinear(smaller):
        table = tables.get(smaller.model.graph.node[each.index].output[0])
        if table is not None:
            _bypass(editor, smaller, each, table.reshape(-1, table.shape[-1]))
    smaller = smaller.edited(editor)
    if may_cut:
        smaller = without_idle_units(smaller)
    smaller.check(draft.graph, np.mean(job.boxes[:2], axis=1).T)
    return smaller


def _pieces(draft: Draft, boxes: Boxes) -> Boxes:
    graph = draft.graph
    most = min(_WORK // (draft.units * graph.products + 1), _MOST_PIECES)
    while 2 * len(boxes) <= most and all(0 < (low < high).sum() <= _FEW_INPUTS for low, high in boxes):
        boxes = [half for low, high in boxes for half in box_halves(low, high, int((high - low).argmax()))]
    return boxes


def _possible_phases(draft: Draft, job: ReductionInputs) -> tuple[dict[int, Mask], dict[int, Mask]]:
    """A [unit, phase] table for each nonlinear node of the graph, and the elements of every node that are always 0."""
    graph, pieces, phases = draft.graph, _pieces(draft, job.boxes), dict[int, Mask]()
    is_zero = {node: np.ones(size, bool) for node, size in graph.sizes.items()}
    for number, box in enumerate(pieces):
        job.on_progress(number / len(pieces))
        bounds = back_substitute(graph, box, None, Budget())
        for node, op in graph.nonlinear():
            source = node.sources[0]
            phases[node.id] = phases.get(node.id, False) | op.phases(bounds.low[source], bounds.high[source])
        for each, mask in is_zero.items():
            mask &= (bounds.low[each] == 0) & (bounds.high[each] == 0)
    return phases, is_zero


def _nonlinear(draft: Draft) -> Iterator[_Nonlinear]:
    nodes = {node.id: node for node, op in draft.graph.nonlinear() if op.as_pieces or op.as_maximum}
    for index, own in enumerate(draft.model.graph.node):
        sources = [value for name in own.input if isinstance(value := draft.values.get(name), Tensor)]
        result = draft.values.get(own.output[0])
        if len(sources) != 1 or not isinstance(result, Tensor) or result.node not in nodes or any(own.output[1:]):
            continue
        if sources[0] is draft.values[own.input[0]] and nodes[result.node].sources == (sources[0].node,):
            yield _Nonlinear(index, sources[0], result, nodes[result.node])


class _Bypass(NamedTuple):
    """Each element of a node's result is open, or else `slopes * source[picks] + intercepts`. All four are flat."""

    is_open: Mask
    picks: Indices
    slopes: Floats
    intercepts: Floats
    read: Indices  # for the open elements: [element] or [element, candidate] positions in the source


def _pool_bypass(site: _Nonlinear, op: Maximum, phases: Mask) -> _Bypass | None:
    counts = phases.sum(axis=1, keepdims=True)
    is_open, most = counts[:, 0] > 1, counts.max()
    if is_open.all() and most == phases.shape[1]:
        return None
    position_of = np.zeros(op.source_size, np.intp)
    position_of[site.source.index.ravel()] = np.arange(site.source.index.size)
    candidates = position_of[op.groups[site.result.index.ravel()]]
    ordered = np.take_along_axis(candidates, (~phases).argsort(axis=1, kind="stable"), axis=1)[:, :most]
    read = np.where(np.arange(most) < counts, ordered, ordered[:, :1])
    return _Bypass(is_open, read[:, 0], np.ones(len(read)), np.zeros(len(read)), read[is_open])


def _activation_bypass(draft: Draft, site: _Nonlinear, op: Piecewise, phases: Mask) -> _Bypass | None:
    """How an activation's stable units can go around it. None if the model's type cannot hold a piece exactly."""
    is_open, dtype = phases.sum(axis=1) > 1, draft.network.element_type
    slopes, intercepts = op.piece(phases.argmax(axis=1), np.zeros(0))
    slopes, intercepts = np.where(is_open, 1, slopes), np.where(is_open, 0, intercepts)
    are_exact = all(np.array_equal(each, each.astype(dtype)) for each in (slopes, intercepts))
    settings = filter(None, draft.model.graph.node[site.index].input[1:])
    has_array = any(math.prod(draft.values[name].shape) > 1 for name in settings)
    if is_open.all() or has_array or not are_exact:
        return None
    return _Bypass(is_open, np.arange(len(phases)), slopes, intercepts, np.flatnonzero(is_open))


def _bypass(editor: ModelEditor, draft: Draft, site: _Nonlinear, phases: Mask) -> None:
    """Edit a node so that only its open units go through it. `phases` has a row for each element of its result."""
    own, op, size = draft.model.graph.node[site.index], site.node.op, site.source.index.size
    open_axes = [draft.open_axes(name) for name in (own.input[0], own.output[0])]
    has_batch = open_axes == [[0], [0]] and site.source.shape[0] == site.result.shape[0] == 1
    if not (has_batch or open_axes == [[], []]) or draft.network.precision != draft.network.element_type:
        return
    if maximum := op.as_maximum:
        bypass = _pool_bypass(site, maximum, phases)
    else:
        assert op.as_pieces is not None
        bypass = _activation_bypass(draft, site, op.as_pieces, phases)
    if bypass is None:
        return

    def gathered(rows: str, table: Indices) -> str:
        return editor.emit("Gather", rows, editor.indices(table), axis=1)

    def write(_: str) -> str:
        rows = own.input[0]
        if site.source.shape != (1, size):
            rows = editor.emit("Reshape", rows, editor.integers((-1, size)))
        if bypass.is_open.any():
            rest = gathered(rows, bypass.read)
            rest = editor.largest(rest, axis=2) if maximum else editor.emit_like(own, rest, *own.input[1:])
            rows = rest if bypass.is_open.all() else editor.emit("Concat", rows, rest, axis=1)
        picks = np.where(bypass.is_open, size + np.cumsum(bypass.is_open) - 1, bypass.picks)
        if not bypass.is_open.all() and not np.array_equal(picks, np.arange(size)):
            rows = gathered(rows, picks)
        for kind, numbers, neutral in (("Mul", bypass.slopes, 1), ("Add", bypass.intercepts, 0)):
            if (numbers != neutral).any():
                rows = editor.emit(kind, rows, editor.numbers(compact(numbers, numbers.shape)))
        shape = (-1, *site.result.shape[1:]) if has_batch else site.result.shape
        return rows if site.result.shape == (1, len(picks)) else editor.emit("Reshape", rows, editor.integers(shape))

    editor.replace_output(site.index, write)
