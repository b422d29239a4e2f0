"""Back-substitution: replace each node by linear bounds in its sources, all the way back to the input box."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from relucid.basics.arrays import Floats, Indices, Mask
from relucid.basics.budget import Budget
from relucid.basics.rounding import TINY, lower_or_unknown
from relucid.model.ball import Ball
from relucid.model.graph import INPUT, Graph, Node
from relucid.model.intervals import Intervals
from relucid.ops import Activation, Affine, Maximum, Nonlinear, Piecewise
from relucid.ops.activation import Line
from relucid.ops.maps import Sparse

_CHUNK_CELLS = 2**19  # of one batch at the widest node: large enough for BLAS, small enough for the cache
_LEAST_CHUNK = 8
_SPARSE_FROM_CELLS = 2**26  # of all batches together; below that, loading SciPy takes longer than it saves
_SPARSE_SHARE = 0.03  # of the inputs that an element depends on


class Step(Protocol):
    def pull(self, coefficients: Floats) -> tuple[list[Floats], Floats]:
        """Coefficients on the sources and a constant, whose sum is a lower bound on `coefficients` times the node."""


def _rows_scaled(coefficients: Any, factors: Floats) -> Any:
    """Coefficients may be a SciPy array of compressed columns, which broadcasting would first convert."""
    if isinstance(coefficients, np.ndarray):
        return coefficients * factors
    scaled = coefficients.copy()
    scaled.data *= factors[scaled.indices, 0]
    return scaled


@dataclass(eq=False)
class AffineStep:
    op: Affine
    noise: Floats

    def pull(self, coefficients: Floats) -> tuple[list[Floats], Floats]:
        return self.op.transpose(coefficients), self.op.bias.value @ coefficients - self.noise @ abs(coefficients)


class ActivationStep:
    """`a * lower` for a > 0 and `a * upper` otherwise is `a * middle - abs(a) * half_gap`, which needs no branch."""

    def __init__(self, lower: Line, upper: Line, noise: Floats) -> None:
        self.middle = Line((upper.slope + lower.slope)[:, None] / 2, (upper.offset + lower.offset) / 2)
        self._half_gap = Line((upper.slope - lower.slope)[:, None] / 2, (upper.offset - lower.offset) / 2 + noise)

    def pull(self, coefficients: Floats) -> tuple[list[Floats], Floats]:
        sizes = abs(coefficients)
        constant = self.middle.offset @ coefficients - self._half_gap.offset @ sizes
        pulled = _rows_scaled(coefficients, self.middle.slope)
        pulled -= _rows_scaled(sizes, self._half_gap.slope)
        return [pulled], constant


class MaximumStep:
    """Below a maximum lies its most promising candidate, and above it a plane."""

    def __init__(self, op: Maximum, low: Floats, high: Floats, phases: Mask, noise: Floats) -> None:
        self.favourites, units = op.favourites(low, high, phases), np.arange(len(op.groups))
        slopes, self._offset = op.upper_plane(low[op.groups], high[op.groups], phases)
        rows, candidates = np.nonzero(slopes)
        self._lower = Sparse(np.ones(len(units)), units, self.favourites, len(units), op.source_size)
        self._upper = Sparse(slopes[rows, candidates], rows, op.groups[rows, candidates], len(units), op.source_size)
        self._noise = noise

    def pull(self, coefficients: Floats) -> tuple[list[Floats], Floats]:
        negative = coefficients * (coefficients < 0)
        pulled = self._lower.pull(coefficients - negative) + self._upper.pull(negative)
        return [pulled], self._offset @ negative - self._noise @ abs(coefficients)


@dataclass(eq=False)
class Bounds(Intervals):
    """Intervals, the phases that each nonlinear unit can have, and the linear bounds that follow from them."""

    phases: dict[int, Mask] = field(default_factory=dict)
    steps: dict[int, Step] = field(default_factory=dict)
    underflow: float = TINY  # a coefficient that underflows is off by less than TINY, times a node's magnitude
    ball: Ball | None = None
    least_on_inputs: Callable[[Floats], Floats] | None = None  # for each row of slopes, if the inputs are no box
    exact_by_intervals: set[int] = field(default_factory=lambda: {INPUT})
    boxes: set[int] = field(default_factory=lambda: {INPUT})  # nodes whose elements vary independently

    @staticmethod
    def of_inputs(graph: Graph, box: tuple[Floats, Floats], ball: Ball | None) -> Bounds:
        bounds = Bounds(graph, {INPUT: box[0]}, {INPUT: box[1]}, ball=ball)
        bounds.underflow += TINY * float(bounds.magnitude(INPUT).sum())
        return bounds

    def continued_on(self, graph: Graph) -> Bounds:
        """A copy that can advance through another ending of the same graph."""
        tables = {name: dict(getattr(self, name)) for name in ("low", "high", "noise", "phases", "steps")}
        sets = {name: set(getattr(self, name)) for name in ("exact_by_intervals", "boxes")}
        return replace(self, graph=graph, **tables, **sets)  # type: ignore[arg-type]

    @property
    def is_empty(self) -> bool:
        """That happens only within bounds that were known to hold under some condition, if it never does."""
        return any((self.low[node] > self.high[node]).any() for node in self.low)

    def advance(self, node: Node, budget: Budget, inner: bool = True, known: Intervals | None = None) -> None:
        """Bound the next node, within what is `known`. With `inner`, first tighten what decides its phases."""
        budget.check()
        source = node.sources[0]
        is_exact = source in self.exact_by_intervals
        if inner and not isinstance(node.op, Affine) and not is_exact:
            self.tighten(source, unsettled_arguments(node.op, self.low[source], self.high[source]), budget)
        self.extend(node)
        if known:
            self.low[node.id] = np.maximum(self.low[node.id], known.low[node.id])
            self.high[node.id] = np.minimum(self.high[node.id], known.high[node.id])
        self._add_step(node)
        is_box = not self.ball and not self.least_on_inputs
        is_on_box = len(node.sources) == 1 and source in self.boxes
        if is_box and (is_on_box or (is_exact and isinstance(node.op, Activation))):
            self.exact_by_intervals.add(node.id)
            if is_on_box and (isinstance(node.op, Activation) or (isinstance(node.op, Affine) and node.op.fan_in == 1)):
                self.boxes.add(node.id)

    def linear_bound(
        self, node: int, coefficients: Floats, steps: Mapping[int, Step] | None = None
    ) -> tuple[Floats, Floats]:
        """Slopes on the inputs and a constant, whose sum is below each column of `coefficients` times `node`."""
        steps = steps or self.steps
        pending, total = {node: coefficients}, np.full(coefficients.shape[1], -self.underflow)
        for current in reversed(self.graph.nodes):
            if current.id in pending:
                pulled, constant = steps[current.id].pull(pending.pop(current.id))
                total += constant
                for source, part in zip(current.sources, pulled, strict=True):
                    pending[source] = pending[source] + part if source in pending else part
        return pending[INPUT], total

    def least(self, node: int, coefficients: Floats, steps: Mapping[int, Step] | None = None) -> tuple[Floats, Floats]:
        """A lower bound on each column of `coefficients` times `node`, and its slopes on the inputs."""
        slopes, total = self.linear_bound(node, coefficients, steps)
        low, high = self.low[INPUT], self.high[INPUT]
        noise = 4 * self.graph.gamma * self.magnitude(INPUT) + TINY
        if self.least_on_inputs:
            total += self.least_on_inputs(slopes.T) - noise @ np.abs(slopes)
        elif self.ball:
            total += self.ball.centre @ slopes - noise @ np.abs(slopes) - self.ball.descent(slopes, low, high)[0]
        else:
            total += (low / 2 + high / 2) @ slopes - (high / 2 - low / 2 + noise) @ abs(slopes)
        return lower_or_unknown(total), slopes

    def minimisers(self, slopes: Floats) -> Floats:
        """For each column, an input at which `slopes` times the input is about least."""
        low, high = self.low[INPUT], self.high[INPUT]
        if self.ball:
            return self.ball.centre[:, None] + self.ball.descent(slopes, low, high)[1]
        return np.where(slopes > 0, low[:, None], high[:, None])

    def chunks(self, node: int, elements: Indices, density: float = 1.0) -> list[Indices]:
        """Elements of a node in batches, with neighbours together."""
        if isinstance(step := self.steps.get(node), AffineStep):
            elements = elements[np.argsort(step.op.terms[0].map.places(elements), kind="stable")]
        size = max(_LEAST_CHUNK, int(_CHUNK_CELLS / density) // self.graph.column_cost // 2)
        return [elements[start : start + size] for start in range(0, len(elements), size)]

    def tighten(self, node: int, elements: Indices, budget: Budget) -> None:
        density = self._density(node, elements, budget)
        for some in self.chunks(node, elements, density):
            budget.check()
            signs = _both_signs(self.graph.sizes[node], some, is_sparse=density < 1)
            lower, negated_upper = self.least(node, signs)[0].reshape(2, -1)
            self.low[node][some] = np.maximum(self.low[node][some], lower)
            self.high[node][some] = np.minimum(self.high[node][some], -negated_upper)

    def _density(self, node: int, elements: Indices, budget: Budget) -> float:
        """The share of the inputs that these elements see, if it pays to keep their coefficients sparse; else 1.

        On a large image each sees a small patch, so full columns would make the time grow with the area squared.
        """
        if self.ball or self.least_on_inputs or 2 * len(elements) * self.graph.column_cost < _SPARSE_FROM_CELLS:
            return 1.0
        trial = _both_signs(self.graph.sizes[node], elements[:: len(elements) // 4 + 1], is_sparse=False)
        share = max(np.mean(self.linear_bound(node, trial)[0] != 0), 1e-3)
        earlier = (each for each in self.graph.nodes if each.id <= node)
        entries = sum(each.size * each.op.fan_in for each in earlier if isinstance(each.op, Affine))
        return float(share) if share < _SPARSE_SHARE and budget.fits(64 * entries) else 1.0

    def _add_step(self, node: Node) -> None:
        self.underflow += TINY * float(self.magnitude(node.id).sum())
        if isinstance(node.op, Affine):
            self.steps[node.id] = AffineStep(node.op, self.noise[node.id])
            return
        (source,) = node.sources
        low, high, size = self.low[source], self.high[source], self.magnitude(source)
        self.phases[node.id] = phases = node.op.phases(low, high)
        if isinstance(node.op, Maximum):
            self.noise[node.id] = 4 * self.graph.gamma * size[node.op.groups].sum(axis=1) + TINY
            self.steps[node.id] = MaximumStep(node.op, low, high, phases, self.noise[node.id])
            return
        steepest = node.op.steepest(low, high)
        self.noise[node.id] = 2 * self.graph.gamma * (2 * steepest * size + self.magnitude(node.id)) + TINY
        self.steps[node.id] = ActivationStep(*enclosing_lines(node.op, low, high, phases), self.noise[node.id])


def _both_signs(size: int, elements: Indices, is_sparse: bool) -> Any:
    """A column for each element, and then one for each one's negation."""
    values, rows, columns = np.repeat([1.0, -1.0], len(elements)), np.tile(elements, 2), np.arange(2 * len(elements))
    if is_sparse:
        from scipy.sparse import csc_array

        return csc_array((values, (rows, columns)), shape=(size, len(columns)))
    signs = np.zeros((size, len(columns)))
    signs[rows, columns] = values
    return signs


def open_units(phases: Mask) -> Indices:
    """The units that have more than one phase left."""
    return np.flatnonzero(phases.sum(axis=1) > 1)


def enclosing_lines(op: Activation, low: Floats, high: Floats, phases: Mask) -> tuple[Line, Line]:
    if not isinstance(op, Piecewise):
        return op.relax(low, high)
    lower, upper = (Line(*op.piece(phases.argmax(axis=1), low)) for _ in range(2))
    unstable = open_units(phases)
    if len(unstable):
        for line, own in zip((lower, upper), op.relax(low[unstable], high[unstable]), strict=True):
            line.slope[unstable], line.offset[unstable] = own
    return lower, upper


def unsettled_arguments(op: Nonlinear, low: Floats, high: Floats, allowed: Mask | None = None) -> Indices:
    """The elements of a nonlinear node's source whose bounds decide the phases that are still open."""
    phases = op.phases(low, high) & (True if allowed is None else allowed)
    units = open_units(phases)
    return np.unique(op.groups[units][phases[units]]) if isinstance(op, Maximum) else units


def back_substitute(
    graph: Graph,
    box: tuple[Floats, Floats],
    ball: Ball | None,
    budget: Budget,
    *,
    inner: bool = True,
    known: Intervals | None = None,
) -> Bounds:
    """Bounds on every node of a graph that ends in margins, within those that are `known` already.

    Without `inner`, only the margins get more than interval arithmetic.
    """
    bounds = Bounds.of_inputs(graph, box, ball)
    for node in graph.nodes:
        bounds.advance(node, budget, inner, known)
    # A margin that intervals settle needs no more, and there may be thousands.
    undecided = (bounds.low[graph.last] <= 0) & (bounds.high[graph.last] >= 0)
    bounds.tighten(graph.last, np.flatnonzero(undecided | (len(undecided) <= _LEAST_CHUNK * 4)), budget)
    return bounds
