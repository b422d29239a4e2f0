"""Bounding a whole graph once more, layer by layer, with a branch and bound of its own for each open unit."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Generator
from contextlib import suppress

import numpy as np

from relucid.bounding.backsub import Bounds, unsettled_arguments
from relucid.bounding.cones import cone_of, cone_share
from relucid.bounding.dual import Dual
from relucid.bounding.folding import FoldedNetwork, Layer
from relucid.bounding.relevance import elements_read, neighbours_together
from relucid.bounding.subproblems import Subproblems
from relucid.bounding.tightening import Tightened, Tightening, tuned_roots
from relucid.core.arrays import Floats, Indices
from relucid.core.errors import Undecided
from relucid.graph.graph import INPUT
from relucid.ops import Nonlinear
from relucid.parallel.helpers import DelegatedWork
from relucid.search import heuristics
from relucid.search.context import Context


def _evenly(count: int, size: int, processes: int) -> int:
    """A batch size of at most `size` that gives each process as many batches, where there are only a few for each."""
    rounds = math.ceil(count / (size * processes))
    return math.ceil(count / (rounds * processes)) if count < 4 * size * processes else size


def _splits_of_ends(op: Nonlinear, low: Floats, high: Floats, splits: int) -> Indices:
    """[end, element]: up to `splits` for each end, by how much thinner a unit's relaxation gets as that end moves in.

    Of a ReLU on [-1, 10], the lower end is worth about a hundred times the upper one.
    """
    activation = op.as_activation
    if activation is None or not splits:
        return np.full((2, len(low)), splits)
    move = heuristics.LIKELY_TIGHTENING * (high - low)
    thinner = activation.thickness(low + move, high), activation.thickness(low, high - move)
    gains = np.maximum(activation.thickness(low, high) - thinner, 0)
    shares = np.fmin(gains / gains.mean(), 1)  # which is 1 where a gain is not known
    return np.round(splits * shares).astype(np.intp)


def has_narrow_cones(folded: FoldedNetwork, layer: Layer) -> bool:
    """Whether a batch of a layer's sums depends on only a small share of a large network."""
    if folded.starts[-1] - folded.starts[1] < heuristics.LEAST_VARIABLES_FOR_CONES:
        return False
    return cone_share(folded, layer, heuristics.ELEMENTS_IN_A_CONE) < heuristics.NARROW_CONE_SHARE


def _tighten(
    context: Context, folded: FoldedNetwork, node: int, op: Nonlinear, splits: int
) -> Generator[None, None, None]:
    """Narrow, in place, the bounds on those elements of `node` that leave a phase of its reader `op` open."""
    low, high, helpers = folded.bounds.low[node], folded.bounds.high[node], context.query.helpers
    elements = unsettled_arguments(op, low, high)
    elements = elements[(folded.is_read(node) & ~folded.follows_one_unit(node))[elements]]
    if not len(elements):
        return

    quotas = np.zeros((2, len(low)), np.intp)
    quotas[:, elements] = _splits_of_ends(op, low[elements], high[elements], splits)
    neighbours = neighbours_together(folded.in_order(node, elements), folded.bounds.graph.shapes[node])
    if in_cones := has_narrow_cones(folded, folded.reading(node, neighbours)):
        elements = neighbours
    else:
        elements = elements[np.argsort(-quotas[:, elements].max(axis=0), kind="stable")]  # so that batches stay full

    def task(some: Indices) -> Tightening:
        last, device = folded.reading(node, some), context.query.device
        dual = Dual(*cone_of(folded, last), device) if in_cones else Dual(folded, last, device)
        return Tightening(
            dual, op, some, np.append(low[some], -high[some]), quotas[:, some].ravel(), bool(context.notes)
        )

    def keep(done: Tightening, outcome: Tightened) -> None:
        least, negated_most = outcome.ends.reshape(2, -1)
        low[done.elements], high[done.elements] = least, -negated_most
        if context.notes:
            context.notes.tightened(node, done, folded.bounds, outcome)

    budget = context.budget.part(sharers=helpers.sharers)
    # An element has two ends, of which about one is split in two.
    size = task(elements[:1]).dual.batch_size(budget.memory) // 2
    if in_cones:
        size = min(size, heuristics.ELEMENTS_IN_A_CONE)
    if splits and helpers.has_room:
        size = _evenly(len(elements), size, 1 + helpers.size)
    waiting = deque(elements[start : start + size] for start in range(0, len(elements), size))
    delegated = DelegatedWork[Tightening](helpers)

    def has_work_to_spare() -> bool:
        """The last few batches are not queued behind others, or this process would sit idle until they are done."""
        are_all_busy = len(delegated) >= helpers.size
        return len(waiting) > (helpers.size if are_all_busy else 0)

    def exchange(is_idle: bool) -> None:
        for given, outcome in delegated.returned(is_idle):
            if outcome is None:
                waiting.append(given.elements)
            else:
                keep(given, outcome)
        while splits and has_work_to_spare() and helpers.has_room:
            given = task(waiting.pop())
            delegated.send(given, given.finished, budget.part(heuristics.LONGEST_TIGHTENING))

    while waiting or delegated:
        own = task(waiting.popleft()) if waiting else None
        exchange(is_idle=own is None)
        if own:
            for _ in own.steps(budget):
                exchange(is_idle=False)
                yield None
            keep(own, own.outcome)
        yield None


def tuned_margins(context: Context, folded: FoldedNetwork, rows: Indices) -> Subproblems:
    """Raise the folded network's bounds on these margins, in place, by slopes that are tuned for each."""
    dual, tuned = tuned_roots(folded, rows, context.level, context.query.device, context.budget)
    folded.bounds.low[folded.bounds.graph.last][rows] = tuned.subproblems.bound
    if context.notes:
        closed = np.flatnonzero(tuned.proved > context.level)
        context.notes.tuned(rows[closed], dual, folded.bounds, tuned, closed)
    return tuned.subproblems


def _note_margins(context: Context, bounds: Bounds) -> None:
    """Tell a certificate which margins back-substitution refutes on the new bounds, and did not on the old."""
    if context.notes:
        old, new = (each.low[bounds.graph.last] > context.level for each in (context.bounds, bounds))
        context.notes.substituted(np.flatnonzero(new & ~old))


def _refuting(context: Context, bounds: Bounds) -> FoldedNetwork | None:
    """The network folded on the new bounds so far and the old ones beyond, if tuned slopes on those refute the goal."""
    graph, whole = bounds.graph, bounds.continued_on(bounds.graph)
    for node in graph.nodes:
        if node.id not in bounds.low:
            whole.advance(node, context.budget, inner=False, known=context.bounds)
    folded, lower = FoldedNetwork.of(whole, context.budget), whole.low[graph.last]
    _note_margins(context, whole)
    rows = np.flatnonzero(~(lower > context.level))
    if 0 < len(rows) <= heuristics.MARGINS_PER_TURN:
        tuned_margins(context, folded, rows)
    return folded if context.refutes(whole) else None


def tightened(context: Context, splits: int, first_node: int = INPUT) -> Generator[None, None, FoldedNetwork]:
    """The network folded on the new bounds. Each bound from `first_node` on gets up to so many splits.

    Now and then the margins are tried, and if they are proved already, the remaining layers keep their old bounds.
    """
    known = context.bounds
    bounds = Bounds.of_inputs(known.graph, (known.low[INPUT], known.high[INPUT]), known.ball)
    bounds.open_products = known.open_products
    if context.ladder.is_large:
        bounds.is_read = elements_read(known.graph, known)
    folded = FoldedNetwork(bounds, context.budget)
    lacks_bounds = context.lacks_bounds
    next_trial = math.inf if lacks_bounds else time.perf_counter() + heuristics.FIRST_TRIAL_SECONDS
    for node in known.graph.nodes:
        op = node.op.as_activation or node.op.as_maximum
        if op and node.id >= first_node and any(layer.units for layer in folded.layers):
            if (started := time.perf_counter()) >= next_trial and node.id > first_node:
                if refuting := _refuting(context, bounds):
                    return refuting
                next_trial = started + heuristics.TRIAL_PAUSE * (time.perf_counter() - started)
            yield from _tighten(context, folded, node.sources[0], op, splits)
        bounds.advance(node, context.budget, inner=lacks_bounds, known=known)
        if lacks_bounds and not np.isfinite(bounds.magnitude(node.id)).all():
            raise Undecided(context.why_unbounded(bounds))
        folded.add(node)
    if lacks_bounds:
        bounds.tighten(bounds.graph.last, np.arange(bounds.graph.sizes[bounds.graph.last]), context.budget)
    _note_margins(context, bounds)
    return folded


def with_finite_bounds(context: Context) -> Generator[None, None, Context]:
    """Tighten until no curve's argument may reach a pole, as a sum of squares seems to until its tangents are tuned."""
    cause = context.why_unbounded(context.bounds)
    if (yield from context.until_bounds_at(context.centre)).has_finite_noise:
        for splits in heuristics.SPLITS_AROUND_POLES:
            context.count("rounds of tightening")
            with suppress(Undecided):
                bounds = (yield from tightened(context, splits)).bounds
                if bounds.has_finite_noise:
                    return context.with_bounds(bounds)
    raise Undecided(cause)
