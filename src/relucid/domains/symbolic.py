"""`symbolic` (ReluVal) and `relaxed` (Neurify): each element lies between two linear functions of the inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.rounding import Reals
from relucid.domains.forms import Forms
from relucid.domains.predicate import Predicate
from relucid.domains.walk import ForwardDomain, Part
from relucid.graph.graph import INPUT, Node
from relucid.ops import Activation, Affine, Coupled, Maximum
from relucid.ops.activation import Line
from relucid.ops.affine import Term


class Pair(NamedTuple):
    """A function below each element, and one above it."""

    lower: Forms
    upper: Forms

    def range(self, predicate: Predicate) -> tuple[Floats, Floats]:
        return self.lower.least(predicate), self.upper.most(predicate)


def _row_by_row(function: Callable[[Forms, Forms], Forms], first: Forms, second: Forms) -> Forms:
    width = max(first.matrix.shape[1], second.matrix.shape[1])
    return Forms.row_by_row(lambda rows: function(first.take(rows), second.take(rows)), len(first), width)


def _along(line: Line, own: Forms, opposite: Forms, predicate: Predicate) -> Forms:
    """One function of a pair, through a line for each element. Where the line falls, the other takes its place."""
    falls = np.flatnonzero(line.slope < 0)
    return (own.replacing(falls, opposite.take(falls)) if len(falls) else own).along(line, predicate)


class SymbolicDomain(ForwardDomain[Pair]):
    """A function that passes through a bend becomes a constant."""

    matrices_held = 8

    def slope(self, op: Activation, low: Floats, high: Floats) -> Floats:
        return np.where(op.phases(low, high).sum(axis=1) == 1, op.parallel_slope(low, high), 0)

    def above_maximum(self, op: Maximum, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """A plane above each unit: slopes as [unit, candidate], and an offset."""
        phases = op.phases(low, high)
        is_settled = phases.sum(axis=1) == 1
        return (phases & is_settled[:, None]).astype(float), np.where(is_settled, 0, op.evaluate(high))

    def start(self, inputs: Predicate) -> Part[Pair]:
        return Part(inputs, {INPUT: Pair(*[Forms.of_variables(len(inputs))] * 2)})

    def affine(self, part: Part[Pair], node: Node, op: Affine) -> Part[Pair]:
        """The middle of the pair goes through the weights, and half its gap through their absolute values."""
        predicate, pairs = part.predicate, [part.values[source] for source in node.sources]

        def image(op: Affine, combined: Callable[[Forms, Forms], Forms]) -> Forms:
            sources = [_row_by_row(combined, *pair) for pair in pairs]
            return Forms.through(op, sources, predicate, self.graph.gamma)

        if all(pair.lower is pair.upper for pair in pairs):  # no activation comes before this node
            exact = Forms.through(op, [pair.lower for pair in pairs], predicate, self.graph.gamma)
            return part.with_value(node, Pair(exact, exact))
        terms = tuple(Term(term.absolute, replace(term.weights, value=term.absolute.weights)) for term in op.terms)
        absolute = replace(op, terms=terms, bias=Reals.of(np.zeros(op.size)))
        middle = image(op, lambda lower, upper: upper.plus(lower, predicate).scaled(0.5, predicate))
        gap = image(absolute, lambda lower, upper: upper.plus(-lower, predicate).scaled(0.5, predicate))
        lower = _row_by_row(lambda middle, gap: middle.plus(-gap, predicate), middle, gap)
        return part.with_value(node, Pair(lower, middle.plus(gap, predicate)))

    def activation(self, part: Part[Pair], node: Node, op: Activation) -> list[Part[Pair]]:
        pair, predicate, sides = part.values[node.sources[0]], part.predicate, []
        joint = pair.range(predicate)
        for side, (own, opposite) in enumerate((pair, pair[::-1])):
            # A rising function keeps the order, so each of the two goes through it on its own range.
            low, high = own.range(predicate) if op.slope_range[0] >= 0 else joint
            line = op.enclosing(self.slope(op, low, high), low, high)[side]
            sides.append(_along(line, own, opposite, predicate))
        return [part.with_value(node, Pair(*sides), op.phases(*joint))]

    def maximum(self, part: Part[Pair], node: Node, op: Maximum) -> list[Part[Pair]]:
        pair, predicate = part.values[node.sources[0]], part.predicate
        low, high = pair.range(predicate)
        slopes, offset = self.above_maximum(op, low, high)
        upper = Forms(np.zeros((node.size, 0)), offset, np.zeros(node.size))
        for members, weights in zip(op.groups.T, slopes.T, strict=True):
            upper = upper.plus(pair.upper.take(members).scaled(weights, predicate), predicate)
        phases = op.phases(low, high)
        return [part.with_value(node, Pair(pair.lower.take(op.favourites(low, high, phases)), upper), phases)]

    def coupled(self, part: Part[Pair], node: Node, op: Coupled) -> list[Part[Pair]]:
        planes = op.linearised([part.values[source].range(part.predicate) for source in node.sources])
        return [self.affine(part, node, planes)]

    def least(self, part: Part[Pair]) -> Floats:
        return part.values[self.graph.last].lower.least(part.predicate, by_lp=True)


class RelaxedDomain(SymbolicDomain):
    """A function that passes through a bend keeps the slope of the chord."""

    def slope(self, op: Activation, low: Floats, high: Floats) -> Floats:
        return op.parallel_slope(low, high)

    def above_maximum(self, op: Maximum, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        return op.upper_plane(low[op.groups], high[op.groups], op.phases(low, high))
