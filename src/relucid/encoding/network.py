"""The linear relaxation of a graph. Fixing phases changes only bounds, so an LP solver keeps its basis."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from relucid.bounding.backsub import Bounds, Relations
from relucid.core.arrays import Indices, Mask
from relucid.core.rounding import EPSILON
from relucid.encoding.ball import BallRows
from relucid.encoding.rows import Rows
from relucid.encoding.units import UNUSED, ActivationRows, MaximumRows, StaircaseRows
from relucid.graph.graph import INPUT, Node
from relucid.ops import Activation, Affine, Coupled, Maximum, Piecewise
from relucid.ops.operator import open_units
from relucid.solvers.propagation import LinearLimits

_ENTRIES_PER_ROUND_INPUT = 100  # an L2 ball takes many rounds of tangents


class Encoding:
    """Rows for every node, over `bounds`. Elements that the margins do not depend on are left out.

    Where `bounds` hold only if the property does, `unconditional` ones tell which elements those are. Without
    `padded`, the rows have no error term: they are for other solvers, and prove nothing here.
    """

    def __init__(self, bounds: Bounds, unconditional: Bounds | None = None, padded: bool = True) -> None:
        self.bounds, self.rows, self._is_padded = bounds, Rows(), padded
        self.columns = {INPUT: self.rows.add_columns(bounds.low[INPUT], bounds.high[INPUT])}
        self.nonlinear: dict[int, ActivationRows | MaximumRows] = {}
        self._zero = self.rows.add_columns([0.0], [0.0])
        self._needed = _needed_elements(unconditional or bounds, bounds)
        self.ball = BallRows(bounds.ball, self.columns[INPUT], self.rows) if bounds.ball else None
        *inner, last = bounds.graph.nodes
        for node in inner:
            self.columns[node.id] = np.full(node.size, UNUSED)
            node.by_kind(self)
        margins = last.op.as_affine
        assert margins
        self.margin_rows = self._sum_rows(last, margins, np.arange(last.size))  # each says `margin = 0` for now
        for relations in (unconditional or bounds).relations:
            self._add_relations(relations)

    def _add_relations(self, relations: Relations) -> None:
        """Those whose elements all have columns."""
        rows, columns = relations.rows, relations.elements.read(self.columns)
        is_kept = ~np.isin(np.arange(len(relations.least)), rows[columns == UNUSED])
        row_of = np.full(len(is_kept), UNUSED)
        row_of[is_kept] = self.rows.add_rows(int(is_kept.sum()), relations.least[is_kept], np.inf)
        terms = is_kept[rows]
        self.rows.add_entries(row_of[rows[terms]], columns[terms], relations.weights[terms])

    def restrict(self, phases: Mapping[int, Mask], limits: LinearLimits) -> None:
        for node, rows in self.nonlinear.items():
            rows.restrict(phases[node], limits)

    def _new_columns(self, node: Node, units: Indices) -> Indices:
        self.columns[node.id][units] = self.rows.add_columns(
            self.bounds.low[node.id][units], self.bounds.high[node.id][units]
        )
        return self.columns[node.id][units]

    def affine(self, node: Node, op: Affine) -> None:
        units = np.flatnonzero(self._needed[node.id])
        outputs = self._new_columns(node, units)
        self.rows.add_entries(self._sum_rows(node, op, units), outputs, -1.0)

    def coupled(self, node: Node, op: Coupled) -> None:
        planes = self.bounds.as_affine(node.id)
        assert planes and self._is_padded  # the error term is what holds the curve
        self.affine(node, planes)

    def _sum_rows(self, node: Node, op: Affine, units: Indices) -> Indices:
        bias, noise = op.bias.value[units], self.bounds.noise[node.id][units] if self._is_padded else 0.0
        row_of = np.full(node.size, UNUSED)
        row_of[units] = self.rows.add_rows(len(units), -bias - noise, -bias + noise)
        for term, source in zip(op.terms, node.sources, strict=True):
            outputs, inputs, values = term.map.entries_of(units)
            kept = values != 0
            self.rows.add_entries(row_of[outputs[kept]], self.columns[source][inputs[kept]], values[kept])
        return row_of[units]

    def activation(self, node: Node, op: Activation) -> None:
        (source,) = node.sources
        units, quantizer = np.flatnonzero(self._needed[node.id]), op.as_quantizer
        if pieces := op.as_pieces:
            units = self._without_trivial(node, pieces, units)
        if not len(units):
            return
        low, high = self.bounds.low[source][units], self.bounds.high[source][units]
        arguments, slopes = self.columns[source][units], np.array(op.row_slopes(low, high))
        if quantizer and not quantizer.reach:  # its argument is the code
            self.columns[node.id][units], outputs, slopes = arguments, arguments, slopes[:0]
        else:
            outputs = self._new_columns(node, units)
        rows = [
            self.rows.add_rows(len(units), *op.offset_range(slope, low, high), (outputs, 1.0), (arguments, -slope))
            for slope in slopes
        ]
        kind: type[ActivationRows] = StaircaseRows if quantizer else ActivationRows
        self.nonlinear[node.id] = kind(
            op, units, arguments, outputs, low, high, slopes, np.array(rows, np.intp).reshape(slopes.shape)
        )

    def _without_trivial(self, node: Node, op: Piecewise, units: Indices) -> Indices:
        """Give a column to each unit that is a constant or a copy of its argument, and return the others."""
        phases, columns = self.bounds.phases[node.id][units], self.columns[node.id]
        slope, intercept = op.piece(phases.argmax(axis=1), np.zeros(0))
        is_stable = phases.sum(axis=1) == 1
        is_copy, is_flat = is_stable & (slope == 1) & (intercept == 0), is_stable & (slope == 0)
        columns[units[is_copy]] = self.columns[node.sources[0]][units[is_copy]]
        columns[units[is_flat]] = self._zero
        is_constant = is_flat & (intercept != 0)
        columns[units[is_constant]] = self.rows.add_columns(*[intercept[is_constant]] * 2)
        return units[~is_copy & ~is_flat]

    def maximum(self, node: Node, op: Maximum) -> None:
        (source,), units = node.sources, np.flatnonzero(self._needed[node.id])
        phases = self.bounds.phases[node.id]
        self.columns[node.id][units] = self.columns[source][op.groups[units, phases[units].argmax(axis=1)]]
        units = units[open_units(phases[units])]
        if not len(units):
            return
        outputs, (owner, place) = self._new_columns(node, units), np.nonzero(phases[units])
        members, count = op.groups[units[owner], place], len(owner)
        candidates, low = self.columns[source][members], self.bounds.low[source][members]
        width = (self.bounds.high[source][members] - low) * (1 + 2 * EPSILON)
        # The winner has weight 1 and its excess over its lower bound; the others have neither.
        weights, excesses = self.rows.add_columns(np.zeros(count), 1.0), self.rows.add_columns(0.0, width)
        floors = self.rows.add_rows(count, 0.0, np.inf, (outputs[owner], 1.0), (candidates, -1.0))
        self.rows.add_rows(count, -np.inf, 0.0, (excesses, 1.0), (weights, -width))
        caps = self.rows.add_rows(count, -np.inf, -low, (excesses, 1.0), (candidates, -1.0))
        self.rows.add_entries(self.rows.add_rows(len(units), 1.0, 1.0)[owner], weights, 1.0)
        tops = self.rows.add_rows(len(units), -np.inf, 0.0, (outputs, 1.0))[owner]
        self.rows.add_entries(tops, weights, -low)
        self.rows.add_entries(tops, excesses, -1.0)
        tables = np.full((4, len(units), op.groups.shape[1]), UNUSED)
        tables[:, owner, place] = candidates, weights, floors, caps
        self.nonlinear[node.id] = MaximumRows(op, units, tables[0], tables[1], outputs, tables[2:])


def _needed_elements(bounds: Bounds, narrower: Bounds) -> dict[int, Mask]:
    """For each node, the elements that the margins can depend on under either of two bounds."""
    needed = {node: np.full(size, node == bounds.graph.last) for node, size in bounds.graph.sizes.items()}
    for node in reversed(bounds.graph.nodes):
        own, source = needed[node.id], node.sources[0]
        if affine := narrower.as_affine(node.id):
            # A coupled operator's planes depend on the bounds, so a weight of zero may not stay so.
            for term, source in zip(affine.terms, node.sources, strict=True):
                needed[source] |= term.map.reads(own, with_zeros=node.op.as_coupled is not None)
            continue
        phases = bounds.phases[node.id] | narrower.phases[node.id]
        if maximum := node.op.as_maximum:
            needed[source][maximum.groups[own][phases[own]]] = True
        elif pieces := node.op.as_pieces:
            is_open, may_slope = phases.sum(axis=1) > 1, phases @ (np.array(pieces.slopes) != 0)
            needed[source] |= own & (is_open | may_slope)
        else:
            needed[source] |= own
    return needed


def estimated_entries(bounds: Bounds) -> float:
    """Roughly the number of nonzeros in the encoding, without building it."""
    is_round = bounds.ball is not None and bounds.ball.order == 2
    total = float(_ENTRIES_PER_ROUND_INPUT * bounds.graph.input_size) if is_round else 0.0
    for node in bounds.graph.nodes:
        if affine := bounds.as_affine(node.id):
            alive = min(np.mean((bounds.low[source] != 0) | (bounds.high[source] != 0)) for source in node.sources)
            total += node.size * (2 + affine.fan_in * alive)
        elif node.op.as_quantizer:
            total += 6 * len(open_units(bounds.phases[node.id]))
        else:
            total += 6 * bounds.phases[node.id][open_units(bounds.phases[node.id])].sum()
    return total
