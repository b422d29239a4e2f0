"""The Lipschitz constant over a region: the largest norm of the Jacobian, as an operator."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field, replace

import numpy as np

from relucid.bounding.jacobian import JUMPS, Adjoints, Differentiated, JacobianBounds
from relucid.core.arrays import Floats, Indices
from relucid.core.errors import Undecided
from relucid.core.result import Bracket, BracketVerdict, Progress, Witness
from relucid.core.rounding import EPSILON, gamma
from relucid.core.text import text_down, text_up
from relucid.graph.graph import INPUT
from relucid.graph.intervals import Boxes
from relucid.graph.network import Network
from relucid.ops.coupled import centre_and_radius
from relucid.ops.jacobians import least_sum, lower_line, times, total
from relucid.ops.operator import Interval, magnitude
from relucid.search import heuristics
from relucid.search.attack.gradients import input_gradient
from relucid.search.brackets.job import Bracketing
from relucid.search.context import Search
from relucid.search.slopes.engine import SlopeBounds, SlopeGoal, evolve, search_slopes
from relucid.search.slopes.pairs import InputSpace
from relucid.search.slopes.parts import Partition
from relucid.search.slopes.slack import output_graph, rounding_slack

NORM_NAMES = {math.inf: "L-infinity", 2.0: "L2", 1.0: "L1"}

_SQUARINGS = 20  # leave a spectral norm too large by a factor of at most the matrix's size to the power 2^-22
_LEAST_WIDTH = 1e-100  # so that the bracket of a constant function closes
_STEEPEST = 1e100  # a slope at a pole is cut to this, so that LAPACK does not overflow
_UNDERFLOW_IN_SQUARES = 2.0**-480  # the root of TINY


def spectral_norms(matrices: Floats) -> Floats:
    """Upper bounds for a stack of matrices. That of `M M^T` is the square of M's, and at most its Frobenius norm."""
    _, rows, columns = matrices.shape
    if rows > columns:
        return spectral_norms(matrices.swapaxes(1, 2))
    scales, rounding = [], gamma(rows * columns)
    for _ in range(_SQUARINGS):
        scales.append(np.linalg.norm(matrices, axis=(1, 2)) * (1 + rounding) + _UNDERFLOW_IN_SQUARES)
        matrices = matrices / scales[-1][:, None, None]
        matrices = matrices @ matrices.swapaxes(1, 2)
    norms = np.linalg.norm(matrices, axis=(1, 2))
    for scale in reversed(scales):  # a scaled matrix has a Frobenius norm of at most 1, so its errors are absolute
        norms = scale * (np.sqrt(norms + 2 * rounding) + rounding)
    return np.where(np.isnan(norms), np.inf, norms)


@dataclass(eq=False)
class _NormGoal(SlopeGoal):
    """The norm of some rows of the Jacobian, negated."""

    rows: Indices
    job: Lipschitz
    _known: dict[int, Boxes] = field(default_factory=dict)  # for each row, its adjoints in the whole space
    _steepest_seen: float = 0.0  # at a point, by the gradient

    @property
    def is_hopeless(self) -> bool:
        """The upper end has come down to a slope that some point has, so only a better pair can close the bracket."""
        share = 1 + heuristics.LIPSCHITZ_SHARE / 2
        enough = self._steepest_seen + self.job.tolerance / 2 if self.job.tolerance else self._steepest_seen * share
        return -enough <= self.proved < self.level

    @property
    def level(self) -> float:
        return -self.job.enough

    def _weights(self, row: int, count: int) -> Floats:
        graph = self.function.graph
        return np.repeat(np.eye(graph.sizes[graph.last], 1, -row), count, axis=1)

    def tighten_root(self, jacobian: JacobianBounds) -> None:
        for row in self.rows.tolist():
            adjoints = jacobian.adjoints(self._weights(row, 1), self._known.get(row), heuristics.SLOPES_TIGHTENING)
            low, high = (end[:, 0] for end in adjoints[INPUT])
            # The chord of a size is exact once its sign is known.
            matters = (
                (low < 0) & (high > 0)
                if self.job.norm == math.inf
                else high - low > heuristics.SLOPE_ZERO * np.abs(high)
            )
            jacobian.tighten(INPUT, matters & self.function.move, adjoints, heuristics.SLOPES_TIGHTENING)
            self._known[row] = adjoints

    def bound(self, jacobian: JacobianBounds, values: Boxes) -> SlopeBounds:
        count, norm, move = values[INPUT][0].shape[1], self.job.norm, self.function.move[:, None]
        adjoints = [jacobian.adjoints(self._weights(row, count), self._known.get(row)) for row in self.rows.tolist()]
        low, high = np.where(move, np.array([each[INPUT] for each in adjoints]), 0).swapaxes(0, 1)  # [row, input, part]
        sizes, reach = magnitude((low, high)), np.repeat(1.0 * move, count, axis=1)
        if norm == 1:
            sums = -least_sum(-sizes)
            most, reach = sums.max(axis=0), 1.0 * (np.arange(len(move))[:, None] == sums.argmax(axis=0))
        else:
            by_row = [self._most_powers(jacobian, *each) for each in zip(adjoints, low, high, strict=True)]
            most = -least_sum(-np.array(by_row))
        if norm == 2:
            most, reach = np.sqrt(most) * (1 + EPSILON), sizes.max(axis=0)
        if norm == 2 and len(self.rows) > 1:
            centre, radius, whole = (
                spectral_norms(each.transpose(2, 0, 1)) for each in (*centre_and_radius((low, high)), sizes)
            )
            most = np.fmin(most, np.fmin(centre + radius, whole) * (1 + EPSILON))
        least = np.where(np.isnan(most), -np.inf, -most)
        return SlopeBounds(least, lambda: jacobian.doubts(jacobian.tangents((-reach, reach)), adjoints))

    def _most_powers(self, jacobian: JacobianBounds, adjoints: Adjoints, low: Floats, high: Floats) -> Floats:
        """An upper bound on the sum of a gradient's sizes, or for L2 of its squares. Each lies below its chord."""
        sizes = magnitude((low, high))
        if self.job.norm == 2:  # what is left of -g^2 beside its chord is concave, so it is least at an end
            chords, plain = -(low + high), times((sizes, sizes), (sizes, sizes))[1]
            at_low, at_high = (times((end, end), total([(-end, -end), (-chords, -chords)]))[0] for end in (low, high))
            offsets = np.minimum(at_low, at_high)
        else:
            ones, plain = np.ones_like(low), sizes
            chords, offsets = lower_line((-ones, ones), (low, high))
        chords = np.where(self.function.move[:, None], chords, 0)
        by_chords = least_sum(np.vstack([offsets, jacobian.least(INPUT, chords, adjoints)]))
        return -np.fmax(by_chords, least_sum(-plain))

    def try_points(self, points: Floats) -> Floats:
        graph, norm, count = self.function.graph, self.job.norm, points.shape[1]
        values = graph.evaluate(points)
        gradients = [input_gradient(graph, values, self._weights(row, count), warmth=0.0) for row in self.rows.tolist()]
        matrices = np.array(gradients).transpose(2, 0, 1) * self.function.move  # [point, row, input]
        matrices = matrices.clip(-_STEEPEST, _STEEPEST)
        norms = np.linalg.norm(matrices, norm, axis=(1, 2))
        norms *= self.partition.space.meets_constraints(points)
        self._steepest_seen = max(self._steepest_seen, float(norms.max()))
        for column in np.argsort(-norms)[: heuristics.PAIR_PLACES]:
            if norms[column] > self.job.attained + self.job.width / 4:
                self.job.try_pairs(
                    *self.partition.space.pairs_along(points[:, column], _steepest(matrices[column], norm))
                )
        return -norms


def _steepest(matrix: Floats, norm: float) -> Floats:
    """The direction that a matrix stretches most. For L-infinity, it has one row."""
    if norm == 2:
        return np.linalg.svd(matrix, full_matrices=False)[2][0] * matrix.any(axis=0)
    if norm == 1:
        return np.eye(1, matrix.shape[1], np.abs(matrix).sum(axis=0).argmax())[0]
    return np.sign(matrix[0])


@dataclass(eq=False)
class Lipschitz(Bracketing):
    """Its `network` is over the reals. A `tolerance` of 0 stands for a share of the constant."""

    space: InputSpace
    executed: Network | None  # if a runtime's rounding counts
    outputs: Indices
    norm: float
    limit: float | None = None  # if there is one, the search ends once it knows on which side the constant is
    attained: float = field(default=0.0, init=False)
    _goals: list[_NormGoal] | None = field(default=None, init=False)
    _slack: float | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._graph = output_graph(self.network, self.outputs)

    @property
    def width(self) -> float:
        return self.tolerance or heuristics.LIPSCHITZ_SHARE * self.attained + _LEAST_WIDTH

    @property
    def enough(self) -> float:
        """An upper end that closes the bracket."""
        if self.limit is not None:
            return self.limit if self.attained <= self.limit else math.inf
        return self.attained + self.width * (1 - gamma(0)) - EPSILON * self.attained

    def search(self) -> Search:
        budget, free, rows = self.query.budget, self.space.box.is_free, np.arange(len(self.outputs))
        if not free.any():
            self._goals, self._slack = [], 0.0
            return
        graph = self._graph
        if self.executed and graph.has_steps:  # a runtime may round an input that does not move to another step
            graph = output_graph(self.executed, self.outputs)
        function, partition = Differentiated(graph, free), Partition(graph, self.space, budget)
        groups = rows[:, None] if self.norm == math.inf else [rows]  # in that norm, each output has its own constant
        goals = [_NormGoal(function, partition, each, self) for each in groups]
        if self.executed and self.executed.runs_quantized:
            if self.strategy.attack:
                yield from itertools.islice(evolve(goals[0]), heuristics.SLOPES_ATTACK_ROUNDS)
            raise Undecided(JUMPS)
        rounding_doubt = None
        if self.executed:
            try:
                self._slack = self._size(rounding_slack(self.executed, self.outputs, self.space, free, budget), 1)
            except Undecided as doubt:
                rounding_doubt = doubt
        self._goals = goals
        yield from self._steepest_first(goals)
        if rounding_doubt:
            raise Undecided(f"only the bracket over the reals (--arithmetic real) is proved, as {rounding_doubt}")

    def _steepest_first(self, goals: list[_NormGoal]) -> Search:
        """Each turn goes to the goal that decides the upper end."""
        attack, delay = self.strategy.attack, heuristics.LIPSCHITZ_ATTACK_DELAY
        searches = {goal: search_slopes(goal, self.query, attack, delay) for goal in goals}
        while searches and self.enough < math.inf:
            goal = min(searches, key=lambda each: each.proved)
            try:
                progress = next(searches[goal])
            except StopIteration:
                del searches[goal]
            except Undecided:
                if not goal.proved >= goal.level:
                    raise
                del searches[goal]  # a later pair has settled the part that was given up
            else:
                settled = (len(goals) - len(searches) + (progress.settled if progress else 0)) / len(goals)
                yield Progress(settled, goal.proved, self.ends()[:2])

    def _size(self, vector: Floats, side: int) -> float:
        """The norm, rounded up (`side` 1) or down (-1)."""
        size = float(np.linalg.norm(vector, self.norm)) * (1 + side * gamma(len(vector)))
        return max(size + side * _UNDERFLOW_IN_SQUARES, 0.0)

    def try_pairs(self, first: Floats, second: Floats) -> None:
        """Judge the steepest of the pairs in [input, pair]. Of those that are about as steep, the longer go first."""
        if not first.size:
            return
        before, after = np.hsplit(self._graph.evaluate(np.hstack([first, second]))[self._graph.last], 2)
        slopes = np.linalg.norm(after - before, self.norm, axis=0) / np.linalg.norm(second - first, self.norm, axis=0)
        slopes = np.nan_to_num(slopes, posinf=0) * (1 - heuristics.FAVOUR_FOR_LONG_PAIRS * np.arange(len(slopes)))
        for column in np.argsort(-slopes)[: heuristics.PAIRS_JUDGED]:
            is_promising = slopes[column] > self.attained + self.width / 4
            pair = self.space.pair(first[:, column], second[:, column]) if is_promising else None
            if pair and (slope := self._slope_of(pair)) > self.attained:
                self.attained, self.query.witness = slope, pair

    def _slope_of(self, pair: Witness) -> float:
        """A lower bound on the pair's quotient, both over the reals and in onnxruntime."""

        def gaps(first: Interval, second: Interval) -> Interval:
            """The least and the greatest distance in each element."""
            ends = second[0] - first[1], second[1] - first[0]
            return np.maximum(np.maximum(ends[0], -ends[1]), 0), magnitude(ends)

        run = self._size(gaps(*self.space.real_inputs(pair))[1] * self.space.box.is_free, 1)
        rise = self._size(gaps(*self.space.real_values(self._graph, pair))[0], -1)
        if self.network.replay:
            before, after = pair.outputs.reshape(2, -1)[:, self.outputs].astype(float)
            rise = min(rise, self._size(after - before, -1))
        return rise / run * (1 - EPSILON)

    def ends(self) -> tuple[float, float, Witness | None]:
        # A region that turns out to be empty has no pair, and so the constant 0.
        upper = math.inf if self._goals is None else max([0.0, *(-goal.proved for goal in self._goals)])
        return self.attained, upper, self.query.witness

    def describe(self, lower: float, upper: float) -> str:
        found = (
            f"A pair of inputs has the slope {text_down(lower)}; none" if self.query.witness else "No pair of inputs"
        )
        reason = (
            f"{found} has a slope above {text_up(upper)} in the {NORM_NAMES[self.norm]} norm, over the real numbers."
        )
        if upper == math.inf:
            return f"No bound on the slope is known, and the steepest pair that was found has {text_down(lower)}."
        if self.executed and self._slack is not None:
            rounding = f"rounding can add at most {text_up(self._slack)} to the distance between two outputs"
            return f"{reason} In {self.executed.arithmetic}, {rounding}."
        return reason

    def _bracket(self, verdict: BracketVerdict, remark: str) -> Bracket:
        bracket = super()._bracket(verdict, remark)
        if self.executed is None or self._slack is None:
            return replace(bracket, slack=0.0)
        return replace(bracket, arithmetic=self.executed.arithmetic, slack=self._slack)
