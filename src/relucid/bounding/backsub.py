"""Back-substitution: replace each node by linear bounds in its sources, all the way back to the input box."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.rounding import TINY, lower_or_unknown
from relucid.graph.graph import INPUT, Graph, Node
from relucid.graph.intervals import Intervals
from relucid.ops import Affine, Nonlinear
from relucid.ops.affine import AffineStep
from relucid.ops.operator import BackwardStep, open_units
from relucid.spec.ball import Ball

_CHUNK_CELLS = 2**19  # of one batch at the widest node: large enough for BLAS, small enough for the cache
_LEAST_CHUNK = 8
_SPARSE_FROM_CELLS = 2**26  # of all batches together; below that, loading SciPy takes longer than it saves
_SPARSE_SHARE = 0.03  # of the inputs that an element depends on


@dataclass(eq=False)
class Bounds(Intervals):
    """Intervals, the phases that each nonlinear unit can have, and the linear bounds that follow from them."""

    phases: dict[int, Mask] = field(default_factory=dict)
    steps: dict[int, BackwardStep] = field(default_factory=dict)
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
        if inner and not self.exact_by_intervals.issuperset(node.sources):
            for source, elements in zip(node.sources, node.op.worth_tightening(self.of_sources(node)), strict=True):
                if len(elements) and source not in self.exact_by_intervals:
                    self.tighten(source, elements, budget)
        self.extend(node)
        if known:
            self.low[node.id] = np.maximum(self.low[node.id], known.low[node.id])
            self.high[node.id] = np.minimum(self.high[node.id], known.high[node.id])
        self._add_step(node)
        self._note_exactness(node)

    def _note_exactness(self, node: Node) -> None:
        """Intervals are exact for one operator on a box, and for an activation of anything that they are exact for."""
        if self.ball or self.least_on_inputs or len(node.sources) > 1 or node.op.as_coupled:
            return
        (source,), affine, activation = node.sources, node.op.as_affine, node.op.as_activation
        if source in self.boxes or (activation and source in self.exact_by_intervals):
            self.exact_by_intervals.add(node.id)
        if source in self.boxes and (activation or (affine and affine.fan_in == 1)):
            self.boxes.add(node.id)

    def as_affine(self, node: int) -> Affine | None:
        """The affine operator that a node is within these bounds, give or take its `noise`, if it has no phases."""
        step = self.steps.get(node)
        return step.op if isinstance(step, AffineStep) else None

    def linear_bound(
        self, node: int, coefficients: Floats, steps: Mapping[int, BackwardStep] | None = None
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

    def least(
        self, node: int, coefficients: Floats, steps: Mapping[int, BackwardStep] | None = None
    ) -> tuple[Floats, Floats]:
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
        if affine := self.as_affine(node):
            elements = elements[np.argsort(affine.terms[0].map.places(elements), kind="stable")]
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
        entries = sum(op.size * op.fan_in for each, op in self.graph.affine() if each.id <= node)
        return float(share) if share < _SPARSE_SHARE and budget.fits(64 * entries) else 1.0

    def _add_step(self, node: Node) -> None:
        self.underflow += TINY * float(self.magnitude(node.id).sum())
        relaxed = node.op.linear_bounds(
            self.of_sources(node), self.of(node.id), self.noise.get(node.id), self.graph.gamma
        )
        self.steps[node.id], self.noise[node.id] = relaxed.step, relaxed.noise
        if relaxed.phases is not None:
            self.phases[node.id] = relaxed.phases


def _both_signs(size: int, elements: Indices, is_sparse: bool) -> Any:
    """A column for each element, and then one for each one's negation."""
    values, rows, columns = np.repeat([1.0, -1.0], len(elements)), np.tile(elements, 2), np.arange(2 * len(elements))
    if is_sparse:
        from scipy.sparse import csc_array

        return csc_array((values, (rows, columns)), shape=(size, len(columns)))
    signs = np.zeros((size, len(columns)))
    signs[rows, columns] = values
    return signs


def unsettled_arguments(op: Nonlinear, low: Floats, high: Floats, allowed: Mask | None = None) -> Indices:
    """The elements of a nonlinear node's source whose bounds decide the phases that are still open."""
    phases = op.phases(low, high) & (True if allowed is None else allowed)
    return maximum.contenders(phases) if (maximum := op.as_maximum) else open_units(phases)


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
