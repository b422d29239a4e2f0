"""Rewrite a graph, on one box, as ReLUs in triangular form: each argument is linear in the inputs and earlier ReLUs.

Affine nodes are multiplied out, pinned inputs become constants, every piecewise-linear operator is spelt with ReLUs,
and a ReLU that is stable, unused or the twin of another takes no variable. A curve's unit stands where a ReLU would.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.core.budget import Budget
from relucid.core.errors import Undecided
from relucid.core.rounding import TINY, gamma
from relucid.graph.graph import INPUT, Graph, Node
from relucid.graph.intervals import Intervals, propagate
from relucid.ops import Activation, Affine, Coupled, Maximum, Piecewise
from relucid.ops.curve import Curve

MOST_CELLS = 2**23  # in any one matrix


class TooLarge(Exception):
    """The triangular form would not fit in MOST_CELLS."""


class NoFiniteForm(Exception):
    """A curve, such as a root or a quotient, may be undefined or overflow in the box."""


@dataclass(frozen=True, eq=False)
class UnitForms:
    """Linear functions of the variables, one a row. Each is within `error @ abs(variables)` of the true value."""

    matrix: Floats
    error: Floats

    @staticmethod
    def stack(parts: list[UnitForms], width: int) -> UnitForms:
        _check_size(sum(len(part.matrix) for part in parts), width)
        parts = [part.widened(width) for part in parts]
        return UnitForms(
            np.concatenate([part.matrix for part in parts]), np.concatenate([part.error for part in parts])
        )

    def widened(self, width: int) -> UnitForms:
        rows, old = self.matrix.shape
        if old == width:
            return self
        _check_size(rows, width)
        wider = UnitForms(np.zeros((rows, width)), np.zeros((rows, width)))
        wider.matrix[:, :old], wider.error[:, :old] = self.matrix, self.error
        return wider

    def take(self, rows: Indices) -> UnitForms:
        _check_size(len(rows), self.matrix.shape[1])
        return UnitForms(self.matrix[rows], self.error[rows])

    def plus(self, factor: float, other: UnitForms) -> UnitForms:
        width = max(self.matrix.shape[1], other.matrix.shape[1])
        a, b = self.widened(width), other.widened(width)
        underflow = TINY / gamma(0) * ((b.matrix != 0) | (b.error != 0))
        size = np.abs(a.matrix) + abs(factor) * np.abs(b.matrix) + underflow
        return UnitForms(
            a.matrix + factor * b.matrix, (a.error + abs(factor) * b.error) * (1 + gamma(0)) + gamma(0) * size
        )


@dataclass(frozen=True, eq=False)
class TriangularForm:
    """The variables are the free inputs, the constant 1, and the ReLUs. The rows are the ReLUs, then the margins."""

    free_inputs: Indices
    rows: UnitForms
    levels: Indices  # ReLUs of one level do not depend on each other
    curves: list[Curve | None]  # what each "ReLU" is instead, if it is smooth
    origins: Indices  # the node that each comes from
    known: Floats  # [ReLU, least or greatest]: limits on its argument that hold on the whole box


def _check_size(rows: int, columns: int) -> None:
    if rows * columns > MOST_CELLS:
        raise TooLarge


class _Triangulation:
    """A rule for each kind of operator, from the forms of a node's sources to its own."""

    def __init__(self, graph: Graph, low: Floats, high: Floats, free: Indices) -> None:
        self.graph, self.box, self.gamma = graph, (low, high), graph.gamma
        self.one = len(free)  # the constant's column
        self.low, self.high = np.append(low[free], 1.0), np.append(high[free], 1.0)  # of each variable
        self.levels: list[UnitForms] = []
        self.curves: list[Curve | None] = []
        self.origins: list[int] = []
        self.known = [np.zeros((0, 2))]
        self.cells = 0  # in all the levels
        _check_size(len(low), self.one + 1)
        self.inputs = UnitForms(np.zeros((len(low), self.one + 1)), np.zeros((len(low), self.one + 1)))
        self.inputs.matrix[:, self.one], self.inputs.error[:, self.one] = low, high - low
        self.inputs.matrix[free], self.inputs.error[free] = np.eye(self.one, self.one + 1), 0
        self.forms = {INPUT: self.inputs}  # of the nodes that are still to be read

    @cached_property
    def intervals(self) -> Intervals:
        """Unlike `ranges`, these know that an absolute value or a maximum keeps its sign."""
        return propagate(self.graph, *self.box)

    @property
    def width(self) -> int:
        return len(self.low)

    def magnitudes(self) -> Floats:
        return np.maximum(np.abs(self.low), np.abs(self.high))

    def ranges(self, forms: UnitForms) -> tuple[Floats, Floats]:
        """NaN where the numbers overflow, which no comparison then accepts."""
        forms = forms.widened(self.width)
        centre = forms.matrix @ (self.low / 2 + self.high / 2)
        radius = np.abs(forms.matrix) @ (self.high / 2 - self.low / 2 + gamma(self.width) * self.magnitudes())
        radius = (radius + forms.error @ self.magnitudes() + TINY) * (1 + gamma(self.width))
        radius[~np.isfinite(centre + radius)] = np.nan
        return centre - radius, centre + radius

    def constant(self, value: float, rows: int) -> UnitForms:
        forms = UnitForms(np.zeros((rows, self.one + 1)), np.zeros((rows, self.one + 1)))
        forms.matrix[:, self.one] = value
        return forms

    def affine(self, node: Node, op: Affine) -> UnitForms:
        sources = [self.forms[source] for source in node.sources]
        width = max(source.matrix.shape[1] for source in sources)
        _check_size(max(term.map.column_cost for term in op.terms) // 4, width)
        _check_size(op.size, width)
        sources = [source.widened(width) for source in sources]
        sizes = [np.abs(source.matrix) for source in sources]
        matrix = op.linear(*(source.matrix for source in sources))
        relative = self.gamma + op.execution.relative
        true_sizes = [source.error + size for source, size in zip(sources, sizes, strict=True)]
        error = op.spread([source.error + relative * size for source, size in zip(sources, true_sizes, strict=True)])
        error += (1 + relative) * op.weight_error(true_sizes)
        matrix[:, self.one] += op.bias.value
        underflow = TINY * (1 + np.nan_to_num(self.magnitudes(), nan=np.inf).sum()) + op.execution.absolute
        if op.execution.underflow:
            underflow += op.execution.underflow * max((size @ self.magnitudes()[:width]).max() for size in true_sizes)
        error[:, self.one] += (1 + relative) * op.bias.radius + relative * np.abs(op.bias.value) + underflow
        return UnitForms(matrix, error * (1 + self.gamma))

    def add_level(self, arguments: UnitForms, low: Floats, high: Floats, curve: Curve | None = None) -> None:
        self.levels.append(arguments)
        self.curves += [curve] * len(low)
        self.known.append(np.full((len(low), 2), (-np.inf, np.inf)))
        self.low, self.high = np.append(self.low, low), np.append(self.high, high)
        self.cells += arguments.matrix.size
        _check_size(self.cells, 1)

    def rectify(self, arguments: UnitForms) -> UnitForms:
        """relu of each row."""
        arguments = arguments.widened(self.width)
        low, high = self.ranges(arguments)
        unstable = np.flatnonzero(~(low >= 0) & ~(high <= 0))
        # Rows that are equal up to sign share a variable, as relu(-z) = relu(z) - z.
        rows = arguments.matrix[unstable]
        signs = np.where(rows[np.arange(len(rows)), (rows != 0).argmax(axis=1)] < 0, -1.0, 1.0)
        seen: dict[bytes, int] = {}
        twins = np.array(
            [seen.setdefault(row.tobytes(), i) for i, row in enumerate(rows * signs[:, None] + 0.0)], np.intp
        )
        is_new = twins == np.arange(len(twins))
        columns = self.width + (np.cumsum(is_new) - 1)[twins]
        self.add_level(arguments.take(unstable[is_new]), np.zeros(is_new.sum()), high[unstable[is_new]])

        passes = low >= 0
        passes[unstable] = signs != signs[twins]
        result = UnitForms(
            np.where(passes[:, None], arguments.matrix, 0), np.where((low >= 0)[:, None], arguments.error, 0)
        )
        copies, originals = unstable[~is_new], unstable[twins[~is_new]]
        result.error[copies] = (arguments.error[copies] + 2 * arguments.error[originals]) * (1 + gamma(0))
        result = result.widened(self.width)
        result.matrix[unstable, columns] = 1.0
        return result

    def curve(self, op: Curve, arguments: UnitForms, source: int) -> UnitForms:
        arguments, count = arguments.widened(self.width), len(arguments.matrix)
        low, high = self.ranges(arguments)
        low, high = np.nan_to_num(low, nan=-np.inf), np.nan_to_num(high, nan=np.inf)
        if not op.has_bounded_slope:  # linear bounds alone may leave its domain, or make it overflow
            low, high = np.maximum(low, self.intervals.low[source]), np.minimum(high, self.intervals.high[source])
        least, most = op.interval(low, high)
        if not op.has_bounded_slope and not np.isfinite(most - least).all():
            raise NoFiniteForm
        self.add_level(arguments, least, most, op)
        if not op.has_bounded_slope:
            self.known[-1] = np.column_stack([low, high])
        result = self.constant(0.0, count).widened(self.width)
        result.matrix[:, -count:] = np.eye(count)
        return result

    def hinges(self, op: Piecewise, x: UnitForms) -> UnitForms:
        """The first piece, plus a ReLU for each change of slope."""
        rows = len(x.matrix)
        if op.is_relu:
            return self.rectify(x)
        hinges = self.rectify(
            UnitForms.stack([x.plus(1, self.constant(-at, rows)) for at in op.breakpoints], self.width)
        )
        result = self.constant(op.intercepts[0], rows).plus(op.slopes[0], x)
        for k, change in enumerate(np.diff(op.slopes)):
            result = result.plus(change, hinges.take(np.arange(k * rows, (k + 1) * rows)))
        return result

    def activation(self, node: Node, op: Activation) -> UnitForms:
        (source,) = node.sources
        if curve := op.as_curve:
            return self.curve(curve, self.forms[source], source)
        if op.is_continuous and (pieces := op.as_pieces):
            return self.hinges(pieces, self.forms[source])
        raise Undecided("input bisection cannot pass through an activation that jumps")

    def coupled(self, node: Node, op: Coupled) -> UnitForms:
        raise TooLarge  # its planes would not tighten as the kernel splits the box

    def maximum(self, node: Node, op: Maximum) -> UnitForms:
        """A tournament among the candidates that can win, with max(a, b) = a + relu(b - a)."""
        x = self.forms[node.sources[0]]
        low, high = self.ranges(x)
        possible = op.phases(np.nan_to_num(low, nan=-np.inf), np.nan_to_num(high, nan=np.inf))
        units, candidates = np.nonzero(possible)
        players = x.take(op.groups[units, candidates])
        while len(units) > len(op.groups):
            is_second = (np.arange(len(units)) - np.searchsorted(units, units)) % 2 == 1
            seconds, staying = np.flatnonzero(is_second), np.flatnonzero(~is_second)
            firsts = players.take(seconds - 1)
            winners = firsts.plus(1, self.rectify(players.take(seconds).plus(-1, firsts)))
            players, units = players.take(staying).widened(self.width), units[staying]
            places = np.searchsorted(staying, seconds - 1)
            players.matrix[places], players.error[places] = winners.matrix, winners.error
        return players

    def without_unused(self, margins: UnitForms) -> tuple[UnitForms, Indices, list[Curve | None], Indices, Floats]:
        first = self.one + 1
        used = (margins.widened(self.width).matrix != 0).any(axis=0)
        used[:first] = True
        kept = [margins]
        for level in reversed(self.levels):
            rows, start = level.matrix.shape
            kept.append(level.take(np.flatnonzero(used[start : start + rows])))
            used[:start] |= (kept[-1].matrix != 0).any(axis=0)
        parts = []
        for part in reversed(kept):
            own = used[: part.matrix.shape[1]]
            parts.append(UnitForms(part.matrix[:, own], part.error[:, own]))
            # An unused variable's coefficient is zero only up to rounding.
            lost = part.error[:, ~own] @ np.nan_to_num(self.magnitudes(), nan=np.inf)[: len(own)][~own]
            parts[-1].error[:, self.one] = (parts[-1].error[:, self.one] + lost) * (1 + gamma(self.width))
        levels = np.repeat(np.arange(len(parts) - 1), [len(part.matrix) for part in parts[:-1]])
        curves = list(itertools.compress(self.curves, used[first:]))
        origins, known = np.array(self.origins, np.intp)[used[first:]], np.concatenate(self.known)[used[first:]]
        return UnitForms.stack(parts, int(used.sum())), levels, curves, origins, known


def triangular_form_of(graph: Graph, low: Floats, high: Floats, free_inputs: Indices, budget: Budget) -> TriangularForm:
    triangulation = _Triangulation(graph, low, high, free_inputs)
    forms = triangulation.forms
    for node in graph.nodes:
        budget.check()
        forms[node.id] = node.by_kind(triangulation)
        triangulation.origins += [node.id] * (len(triangulation.curves) - len(triangulation.origins))
        for source in graph.last_read_by(node):
            del forms[source]
    return TriangularForm(free_inputs, *triangulation.without_unused(forms[graph.last]))
