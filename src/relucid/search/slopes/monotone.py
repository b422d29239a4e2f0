"""Whether an output only rises, or only falls, with some inputs."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from relucid.bounding.jacobian import JUMPS, Differentiated, JacobianBounds
from relucid.core.arrays import Floats
from relucid.core.errors import OutOfTime, Undecided
from relucid.core.result import Result, Verdict, Witness
from relucid.core.rounding import as_fractions, round_down
from relucid.core.text import text_up
from relucid.graph.execution import Contradiction
from relucid.graph.graph import INPUT, Graph
from relucid.graph.intervals import Boxes
from relucid.graph.network import Elements, Network
from relucid.ops.jacobians import negated, weighted_mean
from relucid.ops.operator import Interval, magnitude
from relucid.ops.softmax import LogSumExp
from relucid.ops.views import View
from relucid.search import heuristics
from relucid.search.attack.gradients import input_gradient
from relucid.search.context import Query, Search
from relucid.search.schedule import each_of
from relucid.search.slopes.engine import SlopeBounds, SlopeGoal, evolve, search_slopes
from relucid.search.slopes.pairs import InputSpace
from relucid.search.slopes.parts import Partition
from relucid.search.slopes.slack import output_graph, rounding_slack
from relucid.search.solve import ON_TOLERANCES, ONLY_OVER_THE_REALS, Job
from relucid.search.witness import Found


class Trend(NamedTuple):
    """The claim that the output never falls (`sign` 1) or never rises (-1) as one input alone rises."""

    position: int
    sign: int
    name: str


def leads_behind(network: Network, output: int) -> Graph:
    """A graph of *leads*, such that the output rises strictly with `-logsumexp(-leads)`.

    Behind a Softmax, they are the class's leads over the others. Otherwise there is one, which is the output without
    the strictly monotone operators at its end. Their slopes come close to zero, where rounding would hide a sign.
    """
    if "scores" in network.variables and network.after_scores:
        scores = network.variables["scores"]
        rivals = np.delete(np.arange(len(scores)), output)
        chosen = scores.take(np.concatenate([np.full(len(rivals), output), rivals]))
        return network.measuring(chosen, np.tile(np.arange(len(rivals)), 2), np.repeat([1.0, -1.0], len(rivals)))
    nodes, outputs = {node.id: node for node in network.graph.nodes}, network.variables["Y"]
    lead = number, position, sign = int(outputs.nodes[output]), int(outputs.positions[output]), 1.0
    while number != INPUT:
        node = nodes[number]
        if (op := node.op.as_activation) and op.as_curve and op.slope_range[0] >= 0:
            lead = number, position, sign = node.sources[0], position, sign
        elif (affine := node.op.as_affine) and (copied := affine.only_term_of(position)):
            number, position, sign = node.sources[copied[0]], copied[1], sign * math.copysign(1, copied[2])
        else:
            break
    return network.measuring(
        Elements(np.array(lead[:1]), np.array(lead[1:2])), np.zeros(1, np.intp), np.array(lead[2:])
    )


@dataclass(eq=False)
class _TrendGoal(SlopeGoal):
    """The slope of the leads' soft minimum, times the trend's sign."""

    trend: Trend
    output: int
    query: Query
    _known: dict[int, Boxes] = field(default_factory=dict)  # for each lead, its adjoints in the whole space
    _has_seen_wrong_slope: bool = False

    @property
    def level(self) -> float:
        return 0.0

    @property
    def is_hopeless(self) -> bool:
        return self._has_seen_wrong_slope

    @cached_property
    def _leads(self) -> int:
        return self.function.graph.sizes[self.function.graph.last]

    @cached_property
    def _soft_maximum(self) -> LogSumExp:
        return LogSumExp(View(np.arange(self._leads)[None], self._leads))

    def _weights(self, lead: int, count: int) -> Floats:
        return np.repeat(self.trend.sign * np.eye(self._leads, 1, -lead), count, axis=1)

    def _direction(self, count: int) -> Floats:
        return np.repeat(1.0 * self.function.move[:, None], count, axis=1)

    def tighten_root(self, jacobian: JacobianBounds) -> None:
        self._known = {
            lead: jacobian.adjoints(self._weights(lead, 1), work=heuristics.SLOPES_TIGHTENING)
            for lead in range(self._leads)
        }

    def bound(self, jacobian: JacobianBounds, values: Boxes) -> SlopeBounds:
        last, count = jacobian.graph.last, values[INPUT][0].shape[1]
        direction, undecided = self._direction(count), list[Boxes]()
        tangents = jacobian.tangents((direction, direction))
        least = self._signed(tangents[last])[0].copy()  # [lead, part]
        for lead in range(self._leads):
            adjoints = jacobian.adjoints(self._weights(lead, count), self._known.get(lead))
            by_adjoints = np.fmax(adjoints[INPUT][0][self.trend.position], jacobian.least(INPUT, direction, adjoints))
            least[lead] = np.fmax(least[lead], by_adjoints)
            sizes = sum((magnitude(tangents[node]) * magnitude(adjoints[node])).sum(axis=0) for node in tangents)
            for column in np.flatnonzero((least[lead] < 0) & (least[lead] > -heuristics.SLOPE_ZERO * sizes)).tolist():
                least[lead, column] = max(least[lead, column], self._exact_bound(jacobian.of_region(column), lead))
            undecided.append(
                {node: (low * (least[lead] < 0), high * (least[lead] < 0)) for node, (low, high) in adjoints.items()}
            )
        if self._leads > 1:
            shares = self._soft_maximum.share_intervals(negated(values[last]))
            least = weighted_mean(shares, (least[None], least[None]))[0]
        bounds = np.where(np.isnan(least[0]), -np.inf, least[0])
        return SlopeBounds(bounds, lambda: jacobian.doubts(tangents, undecided), rests_on_values=self._leads > 1)

    def _signed(self, slopes: Interval) -> Interval:
        return slopes if self.trend.sign > 0 else negated(slopes)

    def _exact_bound(self, jacobian: JacobianBounds | None, lead: int) -> float:
        """Intervals of Fractions, for one part. Terms that cancel exactly leave a slope of zero."""
        if jacobian is None or jacobian.graph.products > heuristics.QUICK_RATIONAL_PRODUCTS:
            return -math.inf
        self.query.statistics["exact bounds"] += 1
        direction = as_fractions(self._direction(1))
        with suppress(Undecided):
            forwards = self._signed(jacobian.tangents((direction, direction))[jacobian.graph.last])[0][lead, 0]
            backwards = jacobian.adjoints(as_fractions(self._weights(lead, 1)))[INPUT][0][self.trend.position, 0]
            return round_down(max(forwards, backwards))
        return -math.inf

    def try_points(self, points: Floats) -> Floats:
        """Points with the wrong slope rank by the size of their leads, as a saturated output hides a change."""
        graph, space = self.function.graph, self.partition.space
        values = graph.evaluate(points)
        leads = values[graph.last]
        (shares,) = self._soft_maximum.gradient([-leads], np.ones((1, points.shape[1])), warmth=0.0)
        gradient = input_gradient(graph, values, self.trend.sign * shares, warmth=0.0)
        slopes = gradient[self.trend.position]
        slopes[~space.meets_constraints(points)] = np.inf
        is_wrong = slopes < -heuristics.SLOPE_ZERO * np.abs(gradient).max(axis=0)
        ranks = np.where(is_wrong, -1 / (1 + np.abs(self._soft_maximum.evaluate(-leads)[0])), np.maximum(slopes, 0))
        for column in np.argsort(ranks)[: heuristics.PAIR_PLACES]:
            if is_wrong[column] or graph.has_steps:  # the gradient misses a jump
                self.try_pairs(*space.pairs_along(points[:, column], self._direction(1)[:, 0]))
        self._has_seen_wrong_slope |= bool(is_wrong.any() and space.is_whole[self.trend.position])
        return ranks

    def try_pairs(self, first: Floats, second: Floats) -> None:
        """Judge the pair, of those in [input, pair], that goes furthest the wrong way."""
        if not first.size:
            return
        graph, space, sign = self.function.graph, self.partition.space, self.trend.sign
        leads = graph.evaluate(np.hstack([first, second]))[graph.last]
        before, after = -self._soft_maximum.evaluate(-leads).reshape(2, -1)
        columns = np.flatnonzero(sign * (after - before) < 0)
        if not len(columns):
            return
        outputs = space.network.outputs_at(np.hstack([first[:, columns], second[:, columns]]))[self.output]
        changes = sign * (
            np.diff(outputs.reshape(2, -1), axis=0)[0] + heuristics.SLOPE_ZERO * (after - before)[columns]
        )
        for column in columns[np.argsort(changes)[: heuristics.PAIRS_JUDGED]]:
            if pair := space.pair(first[:, column], second[:, column]):
                self._judge(pair)

    def is_along_trend(self, pair: Witness) -> bool:
        """Whether the second input is the first with the trend's own input raised."""
        (first, second), position = pair.inputs.reshape(2, -1), self.trend.position
        return np.flatnonzero(first != second).tolist() == [position] and bool(second[position] > first[position])

    def change_in(self, pair: Witness) -> float:
        """Of the output, times the trend's sign."""
        before, after = pair.outputs.reshape(2, -1)[:, self.output].tolist()
        return float(self.trend.sign * (after - before))

    def _judge(self, pair: Witness) -> None:
        """Raise Found for a witness. One that holds over the reals alone is kept in reserve."""
        if not self.is_along_trend(pair):
            return
        space, is_shown = self.partition.space, self.change_in(pair) < 0
        if not (space.network.runs_quantized and is_shown) and not self._holds_over_reals(pair):
            return
        if is_shown or space.network.replay is None:
            raise Found(pair)
        if self.query.witness is None:
            inputs = pair.inputs.astype(float)
            outputs = space.network.outputs_at(inputs.reshape(2, -1).T).T.reshape(pair.outputs.shape)
            self.query.witness = Witness(inputs, outputs, "real", tuple(as_fractions(inputs).ravel()))
            self.query.budget.shorten(heuristics.GRACE_SECONDS)

    def _holds_over_reals(self, pair: Witness) -> bool:
        leads = self.partition.space.real_values(self.function.graph, pair)
        before, after = (self._signed(negated(self._soft_maximum.enclose([negated(each)], None))) for each in leads)
        return bool(after[1][0] < before[0][0])


@dataclass(eq=False)
class Monotonicity(Job):
    """Its `network` is over the reals. `by_copies` decides a trend on two copies of a network, for an output of it."""

    space: InputSpace
    executed: Network | None  # if a runtime's rounding counts
    output: int
    trends: list[Trend]
    subject: str  # the output, as the closing sentence names it
    by_copies: Callable[[Network, int, Trend, bool], Result]
    _slack: float = field(default=0.0, init=False)
    _holds_over_reals: bool = field(default=False, init=False)

    def run(self) -> Result:
        try:
            self.drive(self._search())
        except Found as found:
            return self._refuted(found.witness)
        except OutOfTime:
            return self.stopped()
        except Undecided as doubt:
            return self._undecided("unknown", str(doubt))
        claims = [
            f"never {verb} as {' or '.join(names)} rises"
            for sign, verb in ((1, "falls"), (-1, "rises"))
            if (names := [trend.name for trend in self.trends if trend.sign == sign])
        ]
        reason = f"The network is monotone: {self.subject} {', and '.join(claims)}"
        if self.executed is None:
            return self._result("unsat", f"{reason}, over the real numbers.", slack=0.0)
        if not self._slack:
            return self._result(
                "unsat", f"{reason}, in {self.executed.arithmetic} arithmetic, with no slack.", slack=0.0
            )
        rounding = f"rounding can take it the other way by at most {text_up(self._slack)}"
        reason += f", over the real numbers. In {self.executed.arithmetic}, {rounding}."
        return self._result("unsat", reason, slack=self._slack)

    def stopped(self) -> Result:
        return self._undecided("timed-out", "time ran out")

    @cached_property
    def _has_rounded_jumps(self) -> bool:
        """Then rounding may change a value by a whole step, so bounds must cover the execution itself."""
        if self.executed is None:
            return False
        return self.executed.runs_quantized or output_graph(self.executed, np.array([self.output])).has_steps

    def _search(self) -> Search:
        budget, size = self.query.budget, self.network.graph.input_size
        graph = leads_behind(self.network, self.output)
        partition = Partition(graph, self.space, budget)
        goals = [
            _TrendGoal(
                Differentiated(graph, np.arange(size) == trend.position), partition, trend, self.output, self.query
            )
            for trend in self.trends
            if self.space.box.is_free[trend.position]
        ]
        doubts: dict[_TrendGoal, Undecided] = {}
        yield from each_of((self._by_slopes(goal, doubts) for goal in goals), len(goals))
        for goal, doubt in doubts.items():
            self._by_copies(goal, doubt)
        if self.executed and goals and not self._has_rounded_jumps:
            self._holds_over_reals = True
            self._add_slack(goals[0])
        for goal in goals if self.executed else ():
            self._check_in_runtime(goal)

    def _check_in_runtime(self, goal: _TrendGoal) -> None:
        """Raise Contradiction if onnxruntime shows more than the slack on a long pair through the region's middle."""
        (low, high), direction = self.space.box.outer, goal.function.move.astype(float)
        first, second = self.space.pairs_along(low / 2 + high / 2, direction)
        pair = self.space.pair(first[:, 0], second[:, 0]) if first.size else None
        if pair and goal.is_along_trend(pair) and goal.change_in(pair) < -self._slack:
            raise Contradiction

    def _add_slack(self, goal: _TrendGoal) -> None:
        assert self.executed
        slack = rounding_slack(
            self.executed, np.array([self.output]), self.space, goal.function.move, self.query.budget
        )
        self._slack = max(self._slack, float(slack[0]))

    def _by_slopes(self, goal: _TrendGoal, doubts: dict[_TrendGoal, Undecided]) -> Search:
        try:
            if not self._has_rounded_jumps:
                yield from search_slopes(goal, self.query, self.strategy.attack)
                return
            assert self.executed
            if self.strategy.attack:
                yield from itertools.islice(evolve(goal), heuristics.SLOPES_ATTACK_ROUNDS)
            if self.executed.runs_quantized:
                raise Undecided(JUMPS)
            graph = leads_behind(self.executed, self.output)
            function, partition = (
                Differentiated(graph, goal.function.move),
                Partition(graph, self.space, self.query.budget),
            )
            yield from search_slopes(replace(goal, function=function, partition=partition), self.query, attack=False)
            self._add_slack(goal)
        except Undecided as doubt:
            doubts[goal] = doubt

    def _by_copies(self, goal: _TrendGoal, doubt: Undecided) -> None:
        """Where slopes do not decide a trend, compare the network's values at two inputs."""
        network, output = self.network, self.output
        graph = goal.function.graph
        if not self._has_rounded_jumps and graph.sizes[graph.last] == 1:
            variables = {"X": network.variables["X"], "Y": Elements.of_node(graph.last, 1)}
            network = Network(graph, variables, network.input_shape, (1,), "real")
            output = 0
        result = self.by_copies(network, output, goal.trend, self._has_rounded_jumps)
        self.query.statistics["trends on two copies"] += 1
        self.query.rests_on_tolerances |= result.rests_on_tolerances
        if result.witness:
            points = self.space.taken(result.witness.inputs.reshape(2, -1).T)
            goal.try_pairs(points[:, :1], points[:, 1:])
            goal.try_pairs(*self.space.pairs_along(points.mean(axis=1), points[:, 1] - points[:, 0]))
        self.query.budget.check()
        if not result.holds:
            raise Undecided(f"{doubt}, and two copies of the network did not settle {goal.trend.name} either")

    def _undecided(self, verdict: Verdict, cause: str) -> Result:
        if self.query.witness:
            return self._refuted(self.query.witness)
        if self._holds_over_reals:
            reason = f"The network is monotone over the real numbers, but no slack for rounding is known: {cause}."
            return self._result(verdict, reason + ONLY_OVER_THE_REALS)
        return self._result(verdict, f"It is not known whether the network is monotone: {cause}.")

    def _refuted(self, pair: Witness) -> Result:
        first, second = pair.inputs.reshape(2, -1)
        position, change = int((first != second).argmax()), pair.outputs.reshape(2, -1)[:, self.output]
        trends = [trend for trend in self.trends if trend.position == position]
        verb = "falls" if (change[1] < change[0] if len(trends) > 1 else trends[0].sign > 0) else "rises"
        how = ", as onnxruntime confirms."
        if self.network.replay is None:
            how = ", over the real numbers."
        elif pair.exact_inputs:
            how = f" over the real numbers; no {self.network.element_type} pair was found that shows it in onnxruntime."
        steps = f"{trends[0].name} rises from {first[position]:g} to {second[position]:g}"
        return self._result("sat", f"The network is not monotone: {self.subject} {verb} as {steps}{how}", pair)

    def _result(self, verdict: Verdict, reason: str, pair: Witness | None = None, slack: float | None = None) -> Result:
        seconds, arithmetic = time.perf_counter() - self.started, (self.executed or self.network).arithmetic
        is_unchecked = verdict == "unsat" and self.query.rests_on_tolerances
        reason = self.network.labelled(reason) + (ON_TOLERANCES if is_unchecked else "")
        statistics = dict(self.query.statistics)
        return Result(verdict, reason, seconds, pair, arithmetic, is_unchecked, statistics, slack=slack)
