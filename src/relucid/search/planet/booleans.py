"""Clauses that are learnt before the search, where a property forces inputs towards one end or the other.

A *switch* is a unit on a single input. Probing each of its two phases with the LP may show that the input is then far
from the kink, on that side. Such inputs are Booleans, and each row of the LP over them gives a clause (a knapsack
cover). CaDiCaL then works on those clauses alone, with no LP. It is sound, and not complete.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial

import numpy as np
from pysat.solvers import Cadical195

from relucid.bounding.backsub import Bounds
from relucid.core.arrays import Floats, Mask
from relucid.core.rounding import TINY, gamma
from relucid.encoding.relaxation import Relaxation
from relucid.graph.graph import INPUT
from relucid.graph.switches import Switch
from relucid.search import heuristics
from relucid.search.branch.lp_tree import patiently
from relucid.search.conjunctions import Conjunction
from relucid.search.context import Context, Search


def _bends_well_inside(switch: Switch, bounds: Bounds) -> bool:
    """A ReLU that passes on an input from 0 has two phases as well, if only by rounding."""
    (node,) = (each for each in bounds.graph.nodes if each.id == switch.node)
    pieces, (low, high) = node.op.as_pieces, (end[switch.unit] for end in bounds.of(node.sources[0]))
    assert pieces
    room = heuristics.LEAST_BOOLEAN_GAP / 4 * (high - low)
    return any(low + room < point < high - room for point in pieces.breakpoints)


def _phases_with(bounds: Bounds, sides: list[tuple[Switch, bool]]) -> dict[int, Mask]:
    """The phases that are left where the input of each of these switches is above its kink, or is below."""
    phases = bounds.phases | {switch.node: bounds.phases[switch.node].copy() for switch, _ in sides}
    for switch, is_above in sides:
        lower, upper = np.flatnonzero(bounds.phases[switch.node][switch.unit])
        phases[switch.node][switch.unit, lower if is_above == switch.rises else upper] = False
    return phases


def _probe(
    conjunction: Conjunction, relaxation: Relaxation, switches: list[Switch]
) -> Generator[None, None, tuple[Floats, Floats, dict[int, Switch]]]:
    """For each variable of the LP, a ceiling and a floor: where the conjunction holds, it is beyond one of them.

    Last come the switches of those variables that are Booleans.
    """
    context, bounds, width = conjunction.context, conjunction.context.bounds, relaxation.encoding.rows.width
    ceilings, floors, misses = np.full(width, np.inf), np.full(width, -np.inf), 0
    booleans = {}
    for switch in switches:
        phases, column = bounds.phases[switch.node], relaxation.encoding.columns[INPUT][switch.input]
        possible = np.flatnonzero(phases[switch.unit])
        if len(possible) != 2 or floors[column] > -np.inf or not _bends_well_inside(switch, bounds):
            continue
        ends = []
        for is_above, sign in ((False, -1.0), (True, 1.0)):
            cost = np.zeros(width)
            cost[column] = sign
            relaxation.restrict(_phases_with(bounds, [(switch, is_above)]), conjunction.required, context.level)
            solution = yield from patiently(context, partial(relaxation.minimise, cost=cost))
            ends.append(sign * solution.bound)
        yield None
        if ends[1] - ends[0] > heuristics.LEAST_BOOLEAN_GAP * (bounds.high[INPUT] - bounds.low[INPUT])[switch.input]:
            (ceilings[column], floors[column]), misses, booleans[int(column)] = ends, 0, switch
        elif (misses := misses + 1) >= heuristics.MOST_PROBES_IN_VAIN:
            break
    return ceilings, floors, booleans


def _clauses(conjunction: Conjunction, relaxation: Relaxation, ceilings: Floats, floors: Floats) -> Iterator[list[int]]:
    """Variable k + 1 says that the LP's variable k is at or above its floor; its negation, at or below its ceiling."""
    context, propagation = conjunction.context, relaxation.propagation
    limits = relaxation.limits(context.bounds.phases, conjunction.required, context.level)
    propagation.run(limits, heuristics.PROPAGATION_ROUNDS)
    yield from ([-column - 1] for column in np.flatnonzero(floors > limits.high).tolist())
    yield from ([column + 1] for column in np.flatnonzero(ceilings < limits.low).tolist())
    rows, columns, height = propagation.rows, propagation.columns, len(limits.row_low)
    low, high = limits.low[columns], limits.high[columns]
    for values, most in ((propagation.values, limits.row_high), (-propagation.values, -limits.row_low)):
        least = values * np.where(values > 0, low, high)
        # How far each term rises when its Boolean takes the side that is worse for the row.
        gains = values * np.clip(np.where(values > 0, floors[columns], ceilings[columns]), low, high) - least
        slack = gamma(len(rows)) * np.bincount(rows, np.abs(least) + np.abs(gains), height) + TINY
        room = most - np.bincount(rows, least, height) + slack + gamma(0) * np.abs(most)
        order = np.lexsort((-gains, rows))
        starts = np.searchsorted(rows[order], np.arange(height + 1))
        for row in np.flatnonzero(np.bincount(rows, gains, height) > room).tolist():
            own = order[starts[row] : starts[row + 1]]
            if len(enough := np.flatnonzero(np.cumsum(gains[own]) > room[row])):
                cover = own[: enough[0] + 1][gains[own[: enough[0] + 1]] > 0]
                yield np.where(values[cover] > 0, -columns[cover] - 1, columns[cover] + 1).tolist()


def _model_of(clauses: list[list[int]]) -> Generator[None, None, list[int] | None]:
    if not all(clauses):
        return None
    with Cadical195(bootstrap_with=clauses) as solver:
        has_model = None
        while has_model is None:
            yield None
            solver.conf_budget(heuristics.SAT_TURN_CONFLICTS)
            has_model = solver.solve_limited()
        return list(solver.get_model()) if has_model else None


def _note(
    conjunction: Conjunction, relaxation: Relaxation, booleans: dict[int, Switch], clauses: list[list[int]]
) -> Generator[None, None, None]:
    """A clause comes with no multipliers for a certificate. But it follows from the LP's rows, so the LP has some."""
    context, notes = conjunction.context, conjunction.notes
    assert notes
    for clause in clauses:
        phases = _phases_with(context.bounds, [(booleans[abs(literal) - 1], literal < 0) for literal in clause])
        relaxation.restrict(phases, conjunction.required, context.level)
        solution = yield from patiently(context, relaxation.minimise)
        notes.closed(relaxation, phases, solution.duals if solution.bound > context.level else None)
        context.budget.check()  # with no turn for the others, since the verdict is known
    notes.are_clauses = True
    notes.finish()


def _refute(conjunction: Conjunction, switches: list[Switch]) -> Generator[None, None, bool]:
    """Whether the clauses refute a conjunction. If they have a model, its corner of the box is tried as a witness."""
    context = conjunction.context
    relaxation = Relaxation(context.bounds, context.problem.on_inputs)
    ceilings, floors, booleans = yield from _probe(conjunction, relaxation, switches)
    if not booleans:
        return False
    clauses = list(_clauses(conjunction, relaxation, ceilings, floors))
    context.count("clauses", len(clauses))
    if (model := (yield from _model_of(clauses))) is None:
        if conjunction.notes:
            yield from _note(conjunction, relaxation, booleans, clauses)
        return True
    columns = relaxation.encoding.columns[INPUT]
    corner = np.where(np.isin(columns + 1, model), *context.problem.box.outer[::-1])
    conjunction.offer(np.where(floors[columns] > -np.inf, corner, context.centre)[:, None])
    return False


def unless_clauses_refute(context: Context, switches: list[Switch], search: Search) -> Search:
    """Go on to `search` unless clauses refute the margins that the goal always needs."""
    required = context.problem.goal.margins
    notes = context.notes.conjunction(required) if context.notes else None
    with closing(search):
        if not (yield from _refute(Conjunction(context, required, False, notes), switches)):
            yield from search
