"""Improve a near-witness by LP: find the best point of its linear region, then step into the next region."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.core.arrays import Floats, Indices, Mask
from relucid.encoding.network import estimated_entries
from relucid.encoding.relaxation import Relaxation
from relucid.search import heuristics
from relucid.search.context import Context, Search
from relucid.spec.problem import Gate


def phases_at(bounds: Bounds, point: Floats) -> dict[int, Mask]:
    """The linear region of a point, among the phases that `bounds` allow."""
    values, phases = bounds.graph.evaluate(point[:, None]), {}
    for node, op in bounds.graph.nonlinear():
        allowed = bounds.phases[node.id]
        (source,) = node.sources
        phase = op.phase_within(values[source][:, 0], bounds.low[source], bounds.high[source])
        own = np.arange(allowed.shape[1]) == phase[:, None]
        phases[node.id] = np.where((own & allowed).any(axis=1, keepdims=True), own, allowed)
    return phases


def _nearest_conjunction(gate: Gate, margins: Floats) -> Indices:
    """The margins that an all-gate needs, if each disjunction takes the alternative that is nearest to being met."""
    picks = (min(child.choices(), key=lambda choice: float(choice.value(margins))) for child in gate.gates)
    return np.concatenate([gate.margins, *(_nearest_conjunction(pick, margins) for pick in picks)])


def polish_once(context: Context, relaxation: Relaxation, point: Floats, required: Indices) -> Floats | None:
    """The best point of the linear region of `point`, which is offered as a witness if it looks like one."""
    phases = phases_at(relaxation.encoding.bounds, point)
    # A point that is clear of the constraints among inputs still meets them once it is rounded.
    clearances = [True, False] if context.problem.on_inputs[required].any() else [False]
    for with_clearance in clearances:
        relaxation.restrict(phases, required)
        if with_clearance:
            relaxation.leave_clearance()
        solution = relaxation.minimise(context.query.turn(heuristics.POLISH_LP_SECONDS))
        context.count("LPs")
        if solution.point is not None:
            if relaxation.excess(solution.point) <= context.query.aim + relaxation.zero:
                context.offer(relaxation.inputs(solution.point))
            return relaxation.inputs(solution.point)
    return None


class Polisher:
    def __init__(self, context: Context) -> None:
        self._context = context

    @cached_property
    def _relaxation(self) -> Relaxation | None:
        if self._context.problem.graph.products > heuristics.POLISH_MOST_PRODUCTS:
            return None
        bounds = self._context.rough_bounds
        is_affordable = estimated_entries(bounds) <= heuristics.POLISH_MOST_ENTRIES
        return Relaxation(bounds, self._context.problem.on_inputs) if is_affordable else None

    def improve(self, point: Floats) -> Search:
        context, goal, least = self._context, self._context.problem.goal, np.inf
        if context.problem.decoding:  # with its codes fixed, a quantized input is a single point
            return
        if self._relaxation is None:
            return
        for _ in range(heuristics.POLISH_MOST_REGIONS):
            required = _nearest_conjunction(goal, context.margins_at(point[:, None])[:, 0])
            better = polish_once(context, self._relaxation, point, required)
            yield None
            if better is None or (value := context.margins_at(better[:, None])[required].max()) >= least:
                return
            point = np.clip(better + heuristics.POLISH_OVERSHOOT * (better - point), *context.problem.box.outer)
            least = value
