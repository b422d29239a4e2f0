"""The `branch` engine: split the phases of activations and maxima.

It is sound. Over the reals it is complete on continuous piecewise-linear networks, except on the surface of a ball. In
a runtime's arithmetic, a margin within rounding of zero may give `unknown`.

Large problems are bounded in batches, by ascent on the relaxations' slopes and on multipliers for the splits (the alpha
and beta of beta-CROWN). Small ones, and the leaves of large ones, go to the LP. A search that makes too little headway
starts again from tighter bounds on the units. A single layer of ReLUs has a kernel of its own, in `shallow.py`.
"""

from __future__ import annotations

import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from relucid.bounding.conflicts import Conflicts
from relucid.bounding.dual import POLISH, THOROUGH, Dual
from relucid.bounding.folding import FoldedNetwork
from relucid.bounding.open_products import costly_products
from relucid.bounding.open_units import OpenActivations, OpenRoundings
from relucid.core.arrays import Array, Mask
from relucid.encoding.network import estimated_entries
from relucid.graph.graph import INPUT
from relucid.ops.operator import open_units
from relucid.search import heuristics
from relucid.search.branch.frontier import Frontier
from relucid.search.branch.open_subproblems import OpenSubproblems, Pace
from relucid.search.branch.tighter_bounds import has_narrow_cones, tightened, tuned_margins, with_finite_bounds
from relucid.search.conjunctions import Conjunction, by_conjunctions
from relucid.search.context import Context, Search, unless_bounds_refute
from relucid.search.schedule import Runner, first_of
from relucid.search.tree import drive

if TYPE_CHECKING:
    from relucid.search.branch.lp_tree import LpTree


class _Round(NamedTuple):
    """A round of tightening, with so many splits for each bound from `first_node` on."""

    splits: int
    first_node: int = INPUT


class _Brancher:
    """A search on one set of bounds. `refuted` has the conjunctions that need none, and gains those that it settles."""

    def __init__(self, context: Context, folded: FoldedNetwork, refuted: set[bytes], pace: Pace) -> None:
        self._context, self._folded, self._refuted = context.with_bounds(folded.bounds), folded, refuted
        bounds, self.pace = folded.bounds, pace
        kinds = [op for node, op in bounds.graph.nonlinear() if len(open_units(bounds.phases[node.id]))]
        self.unit_counts = {layer.units.node: len(layer.units.positions) for layer in folded.layers if layer.units}
        # The LP bounds maxima and quantizers better than the ascent does.
        has_only_activations = not any(op.as_maximum or op.as_quantizer for op in kinds)
        # It also finds the best weights for a conjunction of several margins, which the ascent only approaches.
        conjunctions = [gate for gate in context.problem.goal.post_order() if gate.needs_all]
        has_single_margins = all(len(gate.margins) + len(gate.gates) <= 1 for gate in conjunctions)
        suits_batches = (
            has_only_activations and has_single_margins and sum(self.unit_counts.values()) > heuristics.FEW_UNITS
        )
        self.suits_lp = not suits_batches and estimated_entries(bounds) <= heuristics.SMALL_LP_ENTRIES
        if bounds.open_products:  # the LP cannot split their factors
            self.suits_lp = False
        self._tuned: dict[int, Array] = {}  # the parameters that were found for some open margins

    @cached_property
    def _lp_tree(self) -> LpTree:
        # HiGHS takes a while to load, and most queries end before this.
        from relucid.search.branch.lp_tree import LpTree

        return LpTree(self._context, self._context.bounds)

    def _by_lps(self, conjunction: Conjunction, phases: dict[int, Mask], bound: float) -> Search:
        return self._lp_tree.decide(conjunction, phases, bound)

    def by_lps_alone(self) -> _Brancher:
        """A search of the same problem with an LP of its own, so that the two can take turns."""
        other = _Brancher(self._context, self._folded, self._refuted, self.pace)
        other.suits_lp = True
        return other

    def on_tighter_bounds(self, tightening: _Round) -> Generator[None, None, _Brancher]:
        """A search of the same problem after a round of tightening."""
        folded = yield from tightened(self._context, *tightening)
        self._context.count("rounds of tightening")
        self._context.in_step(folded.bounds)
        return _Brancher(self._context, folded, self._refuted, self.pace)

    def search(self) -> Search:
        yield from self._tune_margins()
        yield from by_conjunctions(self._context, self._decide)

    def _tune_margins(self) -> Search:
        """Raise the open margins' bounds by tuned slopes, all at once, so that fewer need a search of their own."""
        context, lower = self._context, self._folded.bounds.low[self._context.problem.graph.last]
        margins = np.flatnonzero(~(lower > context.level))
        if not 1 < len(margins) <= heuristics.MOST_MARGINS_TO_TUNE:
            return
        for start in range(0, len(margins), heuristics.MARGINS_PER_TURN):
            rows = margins[start : start + heuristics.MARGINS_PER_TURN]
            tuned = tuned_margins(context, self._folded, rows)
            if not start:  # those of all turns could take much memory
                self._tuned = dict(zip(rows.tolist(), tuned.parameters, strict=True))
            yield None

    @cached_property
    def _to_tighten(self) -> dict[int, int]:
        """The count of units in each layer that a round tightens: not the first, nor a dynamic quantizer's."""
        later = [layer.units for layer in self._folded.layers if layer.units][1:]
        return {units.node: len(units.positions) for units in later if not isinstance(units, OpenRoundings)}

    def _subproblems_of(self, tightening: _Round) -> float:
        units = sum(count for node, count in self._to_tighten.items() if node >= tightening.first_node)
        return heuristics.SUBPROBLEMS_PER_TIGHTENED_UNIT * units * (1 + tightening.splits)

    def tightening_seconds(self, tightening: _Round) -> float:
        """About what a round of tightening would take."""
        processes = min(1 + self._context.query.helpers.size, heuristics.MOST_TIGHTENING_PROCESSES)
        return self.pace.seconds_per_subproblem * self._subproblems_of(tightening) / processes

    @cached_property
    def has_narrow_tail(self) -> bool:
        """Whether each of the last open units depends on a small part of the network, as an image's pixels do."""
        return has_narrow_cones(self._folded, [layer for layer in self._folded.layers if layer.units][-1])

    @property
    def rounds(self) -> list[_Round]:
        """Ever dearer ones. Where the last layers have a tiny share of the units, the first rounds take only those."""
        whole = [_Round(splits) for splits in heuristics.TIGHTENING_SPLITS]
        if not self._to_tighten:
            return []
        cheapest = self._subproblems_of(whole[0])
        for node in self._to_tighten:
            if self._subproblems_of(_Round(0, node)) <= heuristics.TAIL_SHARE * cheapest:
                on_tail = (_Round(splits, node) for splits in heuristics.TIGHTENING_SPLITS)
                return [each for each in on_tail if self._subproblems_of(each) < cheapest] + whole
        return whole

    @property
    def gap(self) -> float:
        """How far the bound at the root is from a proof."""
        return self._context.level - self._context.least_value(self._folded.bounds)

    def _frontier(self, conjunction: Conjunction) -> Frontier:
        context, required = self._context, np.unique(conjunction.required)
        bounds, last = context.bounds, context.problem.graph.last
        dual = Dual(self._folded, self._folded.reading(last, required), context.query.device, optimises_weights=True)
        frontier = Frontier(
            dual,
            heuristics.WITHIN_ROUNDING * bounds.noise[last][required],
            context.query.is_minimising,
            Conflicts(dual),
            keeps_evidence=bool(conjunction.notes),
        )
        lower = bounds.low[last][required]
        root = dual.roots(np.eye(1, len(lower), int(lower.argmax())), lower.max(keepdims=True))
        effort = THOROUGH
        if len(required) == 1 and int(required[0]) in self._tuned:
            root.parameters[0], effort = self._tuned[int(required[0])], POLISH
        started = time.perf_counter()
        improved = dual.improve(root, effort, context.level, context.budget)
        is_for_lp = self.suits_lp
        if self._needs_twins(float(improved.proved[0]), float(lower.max())):
            seconds = (time.perf_counter() - started) / heuristics.SUBPROBLEMS_PER_ROOT  # no batch will be timed
            is_for_lp, self.pace.seconds_per_subproblem = True, min(self.pace.seconds_per_subproblem, seconds)
        if len(required) == 1:
            bounds.low[last][required] = improved.subproblems.bound
        frontier.file(improved, context.level)
        if is_for_lp:
            frontier.found.for_lp, frontier.found.stack = frontier.found.for_lp + frontier.found.stack, []
        return frontier

    def _needs_twins(self, by_ascent: float, in_step: float) -> bool:
        """Whether a pair's root bound rests on the planes between twins, which the LP has and the ascent has not."""
        bounds, level = self._folded.bounds, self._context.level
        falls_short = level - by_ascent > heuristics.ASCENT_SHORTFALL * (level - in_step)
        return (
            bool(bounds.relations) and falls_short and estimated_entries(bounds) <= heuristics.MOST_LP_ENTRIES_IN_STEP
        )

    def _decide(self, conjunction: Conjunction) -> Search:
        if conjunction.required.tobytes() in self._refuted:
            return
        parts = OpenSubproblems(self._context, conjunction, self._frontier(conjunction), self._by_lps, self.pace)
        if self._is_shallow(conjunction) and not parts.is_empty:
            delay = 0.0 if self._context.query.is_kernel_ready else heuristics.SHALLOW_DELAY
            batches = Runner(drive(parts), heuristics.BATCHES_BESIDE_SHALLOW_WEIGHT)
            yield from first_of([batches, Runner(self._by_shallow_kernel(conjunction), delay=delay)])
        else:
            yield from drive(parts)
        self._refuted.add(conjunction.required.tobytes())

    def _is_shallow(self, conjunction: Conjunction) -> bool:
        """Whether the kernel for one layer of ReLUs can take it."""
        context, layers = self._context, [layer.units for layer in self._folded.layers if layer.units]
        is_plain_decision = not (context.query.is_minimising or context.problem.ball)
        if context.query.is_counted:  # the kernel and the batches share the time by the clock
            return False
        if context.query.journal and context.query.journal.is_for_a_leaf:  # a CLIP below another has that one's planes
            return False
        if not is_plain_decision or self.suits_lp or len(conjunction.required) != 1 or len(layers) != 1:
            return False
        weights = len(self._folded.inputs.free) * max(len(layer.bias) for layer in self._folded.layers)
        is_relu = isinstance(layers[0], OpenActivations) and layers[0].op.is_relu
        return is_relu and not context.problem.decoding and 0 < weights <= heuristics.MOST_SHALLOW_WEIGHTS

    def _by_shallow_kernel(self, conjunction: Conjunction) -> Search:
        from relucid.search.branch.shallow import shallow_search

        yield from shallow_search(self._folded, conjunction, self.by_lps_alone()._by_lps)


def _first_brancher(context: Context) -> _Brancher:
    """A search on the context's own bounds."""
    if context.problem.graph.has_coupled:
        context = context.with_bounds(replace(context.bounds, open_products=costly_products(context.bounds)))
    return _Brancher(context, FoldedNetwork.of(context.bounds, context.budget), set(), Pace())


def in_rounds(context: Context) -> Search:
    """On a tiny network a tree of LPs joins in, since the ascent can stall far below the bounds that an LP gives."""
    if context.lacks_bounds:
        context = yield from with_finite_bounds(context)
    brancher = _first_brancher(context)
    search = _with_an_eye_on_ties(context, _on_ever_tighter_bounds(brancher))
    # Otherwise the search is by LPs already, or has a kernel of its own.
    is_by_batches = not brancher.suits_lp and len(brancher.unit_counts) > 1
    if is_by_batches and context.is_tiny and context.bounds.has_finite_noise:
        by_lps = Runner(brancher.by_lps_alone().search(), heuristics.TINY_LP_WEIGHT, heuristics.TINY_LP_DELAY)
        search = first_of([Runner(search), by_lps])
    del brancher  # so that its folded network is freed after the first round of tightening
    yield from search


def _with_an_eye_on_ties(context: Context, search: Search) -> Search:
    """Once some point has a margin of about zero, a search that suits such margins gets half of the time."""
    is_exact = context.judge.network.arithmetic == "real" and context.problem.graph.is_piecewise_linear
    awaits_a_tie = is_exact and not context.query.is_minimising
    with closing(search):
        for step in search:
            yield step
            if awaits_a_tie and context.near_misses:
                awaits_a_tie = False
                if rival := _search_for_ties(context):
                    yield from first_of([Runner(rival), Runner(search)])
                    return


def _search_for_ties(context: Context) -> Search | None:
    """A tree of LPs, since an ascent only approaches zero, with proportional units merged. None if that is no gain."""
    from relucid.graph.proportional_units import with_proportional_units_merged

    problem = context.problem
    if estimated_entries(context.bounds) > heuristics.MOST_LP_ENTRIES_FOR_TIES or problem.decoding:
        return None
    graph = problem.graph
    # A certificate is about the graph as it is.
    if graph.products <= heuristics.MOST_PRODUCTS_TO_MERGE and not context.notes:
        graph = with_proportional_units_merged(graph, *problem.box.outer, context.budget)
    if graph is not problem.graph:
        # What was known by the ids of nodes no longer holds.
        judge = replace(context.judge, network=replace(context.judge.network, second_from=None))
        context = replace(context, problem=replace(problem, graph=graph), judge=judge, known=None)
    brancher = _first_brancher(context)
    return None if brancher.suits_lp and graph is problem.graph else brancher.by_lps_alone().search()


def _on_ever_tighter_bounds(brancher: _Brancher) -> Search:
    """Search, and start again on tighter bounds whenever the search is on course to take longer than those would."""
    runner, reluctance = Runner(brancher.search()), 1.0
    try:
        for tightening in (*brancher.rounds, None):  # at None, the search runs to its end
            while tightening is None or not _is_worth_tightening(brancher, runner, tightening, reluctance):
                if runner.step():
                    return
                yield runner.progress
            fresh = yield from brancher.on_tighter_bounds(tightening)
            runner.search.close()
            old_gap, brancher, runner = brancher.gap, fresh, Runner(fresh.search())
            if runner.step():  # it tunes the new bounds, so it comes before the gaps are compared
                return
            gained_little = tightening.splits and brancher.gap > (1 - heuristics.LITTLE_GAIN) * old_gap
            reluctance = heuristics.RELUCTANCE if gained_little else 1.0
    finally:
        runner.search.close()


def without_tightening(context: Context) -> Search:
    """The first round alone, whose steps do not depend on the clock if the query `is_counted`."""
    return _first_brancher(context).search()


def _is_worth_tightening(brancher: _Brancher, runner: Runner, tightening: _Round, reluctance: float) -> bool:
    """Whether the seconds spent searching, `runner.delay`, exceed a multiple of what tightening would take.

    The multiple grows with the share that is settled already.
    """
    if brancher.suits_lp or not runner.progress:
        return False
    if tightening.first_node != INPUT and reluctance == 1 and brancher.has_narrow_tail:
        return True  # such units are nearly independent, so one tree for all would be the product of their own trees
    odds = runner.progress.settled / max(1 - runner.progress.settled, 1e-9)
    patience = min(heuristics.LEAST_PATIENCE + odds, heuristics.MOST_PATIENCE)
    return runner.delay > reluctance * patience * brancher.tightening_seconds(tightening)


def around_poles(context: Context) -> Search:
    """For a region in which the ladder gives no finite bounds, so that none of its own can count."""
    yield from branch((yield from with_finite_bounds(context)))


def unless_marginal(context: Context, search: Search) -> Search:
    """Run `branch` in place of another engine's `search` if the bound is within rounding of the level.

    Only `branch` turns to exact arithmetic early.
    """
    bounds, last = context.bounds, context.problem.graph.last
    hopeful = bounds.low[last] + heuristics.WITHIN_ROUNDING * bounds.noise[last]
    if context.problem.goal.value(hopeful) > context.level:
        yield from branch(context)
    else:
        yield from search


def branch(context: Context) -> Search:
    return unless_bounds_refute(context, in_rounds(context))
