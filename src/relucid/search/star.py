"""The `star` engine: enumerate linear regions as stars, and drop each that an over-approximation refutes.

Sound and complete. The walk of the `exact` domain does the splitting, depth first.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from relucid.core.arrays import Mask
from relucid.domains.forms import Forms
from relucid.domains.intervals import bounds_over
from relucid.domains.predicate import Predicate
from relucid.domains.stars import ExactDomain, refuted_by_lp
from relucid.domains.walk import Part
from relucid.graph.graph import INPUT, Node
from relucid.graph.intervals import Intervals
from relucid.search import heuristics
from relucid.search.branch.engine import unless_marginal
from relucid.search.branch.lp_tree import LpTree
from relucid.search.conjunctions import by_conjunctions
from relucid.search.context import Context, Search, unless_bounds_refute
from relucid.search.tree import Tally, drive


class _PrunedStars(ExactDomain):
    def __init__(self, context: Context) -> None:
        super().__init__(context.problem.graph, context.budget)
        self._context = context

    def after_split(self, part: Part[Forms], node: Node, phases: Mask) -> Part[Forms]:
        context, predicate = self._context, self._contracted(part.predicate)
        context.count("stars")
        if predicate is None:
            return replace(part, is_settled=True)
        part = replace(part, predicate=predicate)
        margins = self._over_approximation(part, node, phases)
        if margins is None or refuted_by_lp(margins, predicate, context.problem.goal, context.level):
            return replace(part, is_settled=True)
        least = margins.least(predicate)
        decider = margins.take(least == context.problem.goal.value(least))
        if len(decider):
            point = predicate.minimisers(decider.matrix[:1])
            if context.problem.goal.value(context.margins_at(point))[0] <= context.query.aim:
                context.offer(point[:, 0])
        return part

    def _contracted(self, predicate: Predicate) -> Predicate | None:
        """The star's bounding box, which is what the over-approximation works on."""
        free = self._context.problem.free_inputs
        if len(free) > heuristics.MOST_INPUTS_TO_CONTRACT:
            return predicate
        low, high = predicate.low.copy(), predicate.high.copy()
        least, most = Forms.of_variables(len(low)).take(free).range(predicate, by_lp=not predicate.corners)
        low[free], high[free] = np.maximum(low[free], least), np.minimum(high[free], most)
        return None if (low > high).any() else predicate.within(low, high)

    def _over_approximation(self, part: Part[Forms], node: Node, phases: Mask) -> Forms | None:
        """Linear lower bounds on the margins over the star, or None if it is empty."""
        root, graph, predicate = self._context.bounds, self.graph, part.predicate
        known = Intervals(graph, dict(root.low), dict(root.high))
        for each, op in graph.nonlinear():
            allowed, (source,) = (part.phases | {node.id: phases}).get(each.id), each.sources
            if allowed is not None and source != INPUT and (activation := op.as_activation):
                known.low[source], known.high[source] = activation.narrow(*known.of(source), allowed)
        bounds = bounds_over(graph, predicate)
        for each in graph.nodes:
            bounds.advance(each, self.budget, known=known)
        if bounds.is_empty:
            return None
        slopes, constant = bounds.linear_bound(graph.last, np.eye(graph.sizes[graph.last]))
        return Forms(slopes.T, constant, np.zeros(len(constant)))


class _LinearRegions:
    """The open parts of the search, which are those that the walk has yet to reach."""

    def __init__(self, context: Context) -> None:
        self._context, self._tree = context, LpTree(context, context.bounds)
        ball = context.problem.ball
        inputs = Predicate.box(*context.problem.box.outer, ball if ball and ball.order == 2 else None)
        self._walk = _PrunedStars(context).walk(inputs)
        self.tally, self.is_empty = Tally(), False
        self.least_bound = context.least_value(context.bounds)

    def advance(self) -> Search:
        part = next(self._walk, None)
        if part is None:
            self.is_empty = True
        else:
            yield from self.tally.follow(self._settle(part), part.share, self.least_bound, self.least_bound)

    def _settle(self, part: Part[Forms]) -> Search:
        """A region that is left is linear, so the LP, or else exact arithmetic, settles it."""
        context, problem, phases = self._context, self._context.problem, {}
        if part.is_settled:
            return
        if refuted_by_lp(part.values[problem.graph.last], part.predicate, problem.goal, context.level):
            return
        for node, root in context.bounds.phases.items():
            shared = part.phases[node] & root
            phases[node] = np.where(shared.any(axis=1, keepdims=True), shared, root)
        yield from by_conjunctions(context, partial(self._tree.decide, phases=phases))


def _search(context: Context) -> Search:
    yield from drive(_LinearRegions(context))  # a generator, so that no LP is built before the search starts


def star(context: Context) -> Search:
    return unless_bounds_refute(context, unless_marginal(context, _search(context)))
