"""The `milp` engine: HiGHS on the mixed-integer form, with bounds tightened by LP. Complete; sound up to tolerances."""

from __future__ import annotations

import numpy as np

from relucid.core.result import Progress
from relucid.core.rounding import MILP_SLACK
from relucid.encoding.mixed import MixedEncoding
from relucid.encoding.network import Encoding
from relucid.graph.graph import INPUT
from relucid.search import heuristics
from relucid.search.attack.polish import Polisher
from relucid.search.branch.engine import branch, unless_marginal
from relucid.search.context import Context, Search, unless_bounds_refute
from relucid.search.refine import refined


def milp(context: Context) -> Search:
    return unless_bounds_refute(context, unless_marginal(context, _solve(context)))


def _solve(context: Context) -> Search:
    query, last = context.query, context.problem.graph.last
    bounds = yield from refined(context, context.problem.goal.margins)
    if bounds is None:
        return
    if not all(np.isfinite(bounds.magnitude(node)).all() for node in bounds.low):
        yield from branch(context)
        return
    # HiGHS is asked for a little more than the property does, so that a near miss is not taken for a proof.
    slack = MILP_SLACK * (bounds.high[last] - bounds.low[last]).max()
    encoding = Encoding(bounds, context.bounds)
    mixed = MixedEncoding(encoding, context.problem.goal, context.level + slack)
    program, polisher = mixed.program, Polisher(context)
    query.rests_on_tolerances |= query.is_minimising  # its bound counts from the start
    cost, gap = np.arange(encoding.rows.width) == mixed.excess, (query.tolerance or 0) / 4
    program.start(cost, gap, context.budget.remaining)
    try:
        is_running = True
        while is_running and not program.bound - slack > context.level:
            if not (is_running := program.is_running(heuristics.MILP_TURN_SECONDS)):
                context.count("MILP nodes", program.conclude())
            while program.points:
                point = program.points.pop()[encoding.columns[INPUT]]
                context.offer(point)
                yield from polisher.improve(point)
            yield Progress(0.0, program.bound - slack)
    finally:
        program.stop()
    if program.bound - slack > context.level:
        query.rests_on_tolerances = True
    else:  # too close for HiGHS to call
        yield from branch(context)
