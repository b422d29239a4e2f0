"""How much work a decision takes, by a search in which no step depends on the clock.

It is `auto` in outline: the ladder of bounds, then rounds of the attack and turns of `branch`. A step is charged what
such a step takes on a typical core, judged from the graph's size. So a count is in nominal seconds, and is the same
on a busy machine. Its verdict serves only to compare networks: it is not put to onnxruntime as a proof is.
"""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np

from relucid.core.errors import Undecided
from relucid.core.result import Result, Verdict
from relucid.encoding.network import estimated_entries
from relucid.graph.graph import Graph
from relucid.ops.operator import open_units
from relucid.search import heuristics
from relucid.search.attack.rounds import one_round
from relucid.search.branch.engine import without_tightening
from relucid.search.context import Context, Search
from relucid.search.solve import Decision
from relucid.search.witness import Found


def work_of_pass(graph: Graph, columns: int) -> float:
    """Nominal seconds for so many points, or so many linear bounds, to go through a graph together."""
    column = heuristics.WORK_PER_ELEMENT * sum(graph.sizes.values()) + heuristics.WORK_PER_PRODUCT * graph.products
    return heuristics.WORK_PER_NODE * len(graph.nodes) + columns * column


@dataclass(eq=False)
class CountedDecision:
    """The result's `seconds` are nominal. It is `unknown` past the `limit`, and `timed-out` if the clock ended it."""

    decision: Decision
    limit: float  # the bounds and a short attack are run even if this is 0
    work: float = field(default=0.0, init=False)

    def run(self) -> Result:
        network, query = self.decision.network, replace(self.decision.query, is_counted=True)
        try:
            with np.errstate(all="ignore"):
                for region in self.decision.regions:
                    for context in Context.of_each_execution(network, region, query):
                        self._refute(context)
        except Found:
            return self._result("sat")
        except (Undecided, MemoryError):
            return self._result("sat" if query.witness else "unknown")
        return self._result("unknown" if network.uncovered else "unsat")

    def stopped(self) -> Result:
        return self._result("timed-out")

    def _result(self, verdict: Verdict) -> Result:
        return Result(verdict, "Its work was counted.", float(self.work))

    def _refute(self, context: Context) -> None:
        """It ends as a search does."""
        graph = context.problem.graph
        intervals = heuristics.PASSES_OF_INTERVALS * work_of_pass(graph, heuristics.COLUMNS_OF_INTERVALS)
        self.work += intervals
        if context.refutes(context.rough_bounds):
            return
        self._attack(context, heuristics.FIRST_COUNTED_STEPS)
        unstable = sum(len(open_units(phases)) for phases in context.bounds.phases.values())
        self.work += intervals + work_of_pass(graph, unstable)
        if context.refutes(context.bounds):
            return
        steps, attack_is_due = heuristics.FIRST_STEPS, self.work
        with closing(self._branch(context)) as proof:
            while self.work < self.limit and not context.query.witness:
                if self.work >= attack_is_due:
                    self._attack(context, steps)
                    steps, attack_is_due = 2 * steps, heuristics.COUNTED_ATTACK_PAUSE * self.work
                elif next(proof, StopIteration) is StopIteration:
                    return
                context.budget.check()
        raise Undecided("the work is spent")

    def _attack(self, context: Context, steps: int) -> None:
        if self.decision.strategy.attack:
            graph = context.problem.graph
            self.work += steps * 2 * work_of_pass(graph, heuristics.COLUMNS_OF_ATTACK)  # forwards and backwards
            for _ in one_round(context, steps):
                context.budget.check()

    def _branch(self, context: Context) -> Search:
        graph, counts = context.problem.graph, context.query.statistics
        lp = heuristics.WORK_PER_LP_ENTRY * estimated_entries(context.bounds)
        self.work += 2 * heuristics.PASSES_OF_ASCENT * work_of_pass(graph, len(context.problem.comparisons))
        with closing(without_tightening(context)) as search:
            before = counts.copy()
            for step in search:
                new, before = counts - before, counts.copy()
                passes = heuristics.PASSES_OF_ASCENT if new["subproblems"] else 1
                self.work += passes * work_of_pass(graph, new["subproblems"]) + lp * new["LPs"]
                yield step
