"""Tighten bounds by minimising and maximising each node in one LP that includes the property."""

from __future__ import annotations

import time
from collections.abc import Generator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from relucid.bounding.backsub import Bounds, unsettled_arguments
from relucid.bounding.ladder import back_substitute
from relucid.core.arrays import Indices
from relucid.encoding.relaxation import Relaxation
from relucid.graph.graph import INPUT
from relucid.graph.intervals import Intervals
from relucid.ops import Nonlinear
from relucid.ops.operator import open_units
from relucid.search import heuristics
from relucid.search.branch.lp_tree import patiently
from relucid.search.context import Context

if TYPE_CHECKING:
    from relucid.search.proofs.journal import Notes


def _open_phases(bounds: Bounds) -> int:
    return sum(int(phases[open_units(phases)].sum()) for phases in bounds.phases.values())


def refined(context: Context, required: Indices, notes: Notes | None = None) -> Generator[None, None, Bounds | None]:
    """Bounds that hold wherever the required margins are at most the level, or None if they never are."""
    problem, bounds = context.problem, context.bounds
    # Each node to tighten, with the operator that reads it. The inputs have none.
    targets: list[tuple[int, Nonlinear | None]] = [(node.sources[0], op) for node, op in problem.graph.nonlinear()]
    if len(problem.free_inputs) <= heuristics.REFINE_MOST_INPUTS and not problem.ball:
        targets.insert(0, (INPUT, None))
    for _ in range(heuristics.REFINE_MOST_ROUNDS):
        before = _open_phases(bounds)
        for source, op in targets:
            elements = unsettled_arguments(op, *bounds.of(source)) if op else problem.free_inputs
            if not len(elements):
                continue
            known = yield from _tightened(context, bounds, required, source, elements, notes)
            if known is None:
                return None
            box = known.low[INPUT], known.high[INPUT]
            bounds = back_substitute(problem.graph, box, problem.ball, context.budget, known=known)
            if bounds.is_empty or (bounds.low[problem.graph.last][required] > context.level).any():
                return None
        if _open_phases(bounds) >= (1 - heuristics.REFINE_PAYS) * before:
            break
    return bounds


def _tightened(
    context: Context, bounds: Bounds, required: Indices, node: int, elements: Indices, notes: Notes | None
) -> Generator[None, None, Intervals | None]:
    """`bounds` with an LP's ends for these elements of a node, or None if the LP is infeasible."""
    relaxation = Relaxation(bounds, context.problem.on_inputs, context.bounds)
    relaxation.restrict(bounds.phases, required, context.level)
    columns = relaxation.encoding.columns[node][elements]
    elements, columns = elements[columns >= 0], columns[columns >= 0]
    ends = np.array([bounds.low[node][elements], -bounds.high[node][elements]])  # both as lower bounds
    widths, is_attained = -ends.sum(axis=0), np.zeros(ends.shape, bool)
    started, shrinks, proofs = time.perf_counter(), [heuristics.REFINE_WORTHWHILE_SHRINK], []
    for index, side in np.ndindex(len(columns), 2):
        is_trial_over = time.perf_counter() - started > heuristics.REFINE_TRIAL_SECONDS
        if is_trial_over and 2 * np.mean(shrinks) < heuristics.REFINE_WORTHWHILE_SHRINK:
            break
        if is_attained[side, index]:
            continue
        sign, cost = -1.0 if side else 1.0, np.zeros(relaxation.encoding.rows.width)
        cost[columns[index]] = sign
        solution = yield from patiently(context, partial(relaxation.minimise, cost=cost))
        if solution.bound == np.inf:
            if notes:
                notes.closed(relaxation, bounds.phases, solution.duals)
            return None
        if notes and solution.duals is not None and solution.bound > ends[side, index]:
            proofs.append((int(elements[index]), sign, notes.multipliers(relaxation, solution.duals, cost)))
        shrinks.append(max(solution.bound - ends[side, index], 0) / widths[index])
        ends[side, index] = np.maximum(ends[side, index], solution.bound)
        if solution.point is not None:  # a bound that one solution reaches needs no LP of its own
            is_attained |= np.array([solution.point[columns], -solution.point[columns]]) <= ends + 1e-6 * widths
        yield None
    if notes:
        notes.bounded(node, proofs)
    low, high = bounds.low[node].copy(), bounds.high[node].copy()
    low[elements], high[elements] = ends[0], -ends[1]
    return Intervals(bounds.graph, bounds.low | {node: low}, bounds.high | {node: high})
