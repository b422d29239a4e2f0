"""Putting a proof to onnxruntime before it becomes a verdict.

A proof about an execution must agree with the runtime, or relucid is at fault. A proof over the reals of a VNN-LIB 1.0
query need not, and then the runtime's violation is the answer. One is looked for if the proof had little room to spare.
"""

from __future__ import annotations

import time
from contextlib import closing

import numpy as np

from relucid.core.arrays import FLOAT_TYPES, Floats, Mask
from relucid.core.errors import Undecided
from relucid.core.result import Progress
from relucid.graph.execution import Contradiction
from relucid.graph.graph import Graph
from relucid.graph.network import Network
from relucid.search import heuristics
from relucid.search.attack.speed import is_slow_to_run
from relucid.search.context import Context, Doubt, Search
from relucid.spec.problem import Gate
from relucid.spec.projection import BallProjection


def is_only_about_reals(network: Network) -> bool:
    """Whether what a runtime computes has no bearing on the verdict."""
    return network.replay is None or (network.arithmetic == "real" and network.is_declared)


def checked(context: Context, search: Search, left_out: str | None = None) -> Search:
    """`search`, and then the runtime on the region's centre and on the best points that were seen.

    `left_out` is FUSED or AS_WRITTEN if another search answers for that execution.
    """
    network, query = context.judge.network, context.query
    if is_only_about_reals(network) or query.is_minimising:
        yield from search
    elif network.arithmetic == "real":
        yield from _with_room_for_rounding(context, search)
    else:
        if network.arithmetic in FLOAT_TYPES:
            search = _until_hopeless(context, search)
        yield from search
        for point in _suspects(context):
            witness = context.judge.confirm(point)
            was_disproved = (
                witness and witness.replays != (left_out,) and not (network.uncovered or network.is_one_of_two)
            )
            if was_disproved and not query.witness:
                raise Contradiction
            if witness:
                context.offer(point)


def _until_hopeless(context: Context, search: Search) -> Search:
    """If the error terms alone close the margin at a single point, no splitting will help, and the search may stop."""
    problem, precision, doubt = context.problem, context.judge.network.precision, Doubt()
    if precision == "float16":  # then that is common
        context.near_misses.append(context.centre)
    review_after = time.monotonic()
    if is_slow_to_run(problem.graph):
        review_after += (
            heuristics.HOPELESS_REVIEW_PAUSE * heuristics.REVIEW_SECONDS_PER_PRODUCT * problem.graph.products
        )
    with closing(search):
        for step in search:
            is_due = context.has_bounds or not context.ladder.is_large  # there a point costs as much as the region
            if is_due and context.near_misses and not doubt.error and (started := time.monotonic()) >= review_after:
                point = context.near_misses.pop()
                point = BallProjection(problem.ball, "float64")(point[:, None])[:, 0] if problem.ball else point
                bounds = yield from context.until_bounds_at(point)
                if not context.covers_execution(bounds):
                    doubt.note(Undecided(context.why_unbounded(bounds)))
                elif not context.refutes(bounds):
                    doubt.note(Undecided(f"the margin is within what {precision} rounding can change"))
                review_after = started + heuristics.HOPELESS_REVIEW_PAUSE * (time.monotonic() - started)
            doubt.check()
            yield step


def _suspects(context: Context) -> list[Floats]:
    """The centre and the best points, as far as the runtime seems to show the unwanted behaviour on them."""
    points = np.column_stack([context.centre, *context.best_points])
    return list(points.T[context.judge.runtime.least_values(points) <= 0])


def _with_room_for_rounding(context: Context, search: Search) -> Search:
    """Ask `search` for a margin that rounding cannot close. If a point has less, hunt for a violation by rounding."""
    query, random = context.query, np.random.default_rng(0)
    low, high = context.problem.box.outer
    is_high = random.random(len(low)) < 0.5
    corners = np.where(is_high, high, low), np.where(is_high, low, high)
    context.best_points.extend(corners)
    points = [context.centre] if is_slow_to_run(context.problem.graph) else [context.centre, *corners]
    problem, precision = context.problem, context.judge.network.precision
    reach = reach_of_rounding(problem.graph, problem.goal, problem.on_inputs, np.column_stack(points), precision)
    query.level = max(query.level, reach)
    yield from search
    for point in _suspects(context):
        context.offer(point)
    if context.near_misses and not query.witness:
        yield from hunt(context)


def reach_of_rounding(
    graph: Graph, goal: Gate, on_inputs: Mask, points: Floats, precision: str, limits: Floats | float = 0.0
) -> float:
    """About how far a runtime's rounding moves the goal's value, at the worst of a batch of points.

    Each element's likely error is weighed by its gradient, and the errors are taken to be independent. The margins are
    the graph's last node minus `limits`, which is [margin, point].
    """
    values = graph.evaluate(points)
    margins = values[graph.last] - limits
    distances = np.where(on_inputs[:, None], np.inf, np.abs(margins - goal.value(margins)))
    is_deciding = np.arange(len(margins))[:, None] == distances.argmin(axis=0)
    squares, sums = np.zeros(points.shape[1]), {node.id: (node, op) for node, op in graph.affine()}
    for number, gradient in graph.gradients(values, is_deciding.astype(float)):
        if number in sums:
            node, affine = sums[number]
            sizes = affine.spread([np.abs(values[source]) for source in node.sources])
            squares += np.square(gradient * (sizes + np.abs(affine.bias.value)[:, None])).sum(axis=0)
    unit = float(np.finfo(precision).eps)
    return heuristics.ROUNDINGS_PER_ELEMENT * unit * float(np.sqrt(squares.max(initial=0, where=np.isfinite(squares))))


def hunt(context: Context) -> Search:
    """Look for a witness by the runtime's own outputs, with random moves of every size from the best points so far."""
    judge, random = context.judge, np.random.default_rng(0)
    low, high = (end[:, None] for end in context.problem.box.outer)
    points = np.column_stack([*context.near_misses, *context.best_points, context.centre])
    values = judge.runtime.least_values(points)
    until = time.monotonic() + min(heuristics.HUNT_SECONDS, context.budget.remaining / 2)
    for _ in range(heuristics.HUNT_ROUNDS):
        kept = values.argsort(kind="stable")[: heuristics.HUNT_BATCH // 4]
        if values[kept[0]] <= 0:
            context.offer(points[:, kept[0]])
        if context.query.witness or time.monotonic() > until:
            return
        moves = random.standard_normal((len(low), heuristics.HUNT_BATCH))
        moves *= heuristics.HUNT_SMALLEST_MOVE ** random.random(heuristics.HUNT_BATCH)
        moved = np.clip(points[:, random.choice(kept, heuristics.HUNT_BATCH)] + (high - low) * moves, low, high)
        points, values = np.hstack([moved, points[:, kept]]), np.append(judge.runtime.least_values(moved), values[kept])
        context.count("runtime tries", heuristics.HUNT_BATCH)
        yield Progress(1.0, -np.inf)
