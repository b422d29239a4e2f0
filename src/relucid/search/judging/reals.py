"""A problem at single inputs over the real numbers: by intervals, then with more bits, and then in rationals."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.core.errors import Undecided
from relucid.core.limits import MAX_DIGITS
from relucid.core.result import Witness
from relucid.core.rounding import TINY, gamma, round_down, round_up
from relucid.graph.graph import INPUT, Graph
from relucid.graph.intervals import Intervals, enclose, propagate
from relucid.graph.loops import ForwardOrder, as_loop
from relucid.graph.network import Network
from relucid.graph.rational import substituted
from relucid.graph.rewriting import over_the_reals
from relucid.ops.operator import Interval
from relucid.search import heuristics
from relucid.spec.box import USUAL_HALVINGS
from relucid.spec.ends import Ends
from relucid.spec.formula import Comparison
from relucid.spec.problem import Problem

# After the last, no tie lies between a point and its open end, since ties and ends have far shorter denominators.
_HALVINGS_TO_AN_END = USUAL_HALVINGS, 80, 320, 1280, 16 * MAX_DIGITS


def margin_of(comparison: Comparison, values: Mapping[str, Sequence[float] | Ends]) -> Fraction:
    """The exact left side minus the right side, for the values of each variable by its name."""
    return sum((weight * Fraction(values[name][i]) for (name, i), weight in comparison.terms), -comparison.limit)


def _with_more_bits(graph: Graph, point: Ends, ends: Interval, is_enough: Callable[[Interval], bool]) -> Interval:
    """Narrow the last node's intervals at a point, until they are enough or more bits no longer help."""
    from relucid.search.judging.precise import enclosure_at

    width = np.inf
    with suppress(Undecided):
        for precision in heuristics.WITNESS_PRECISIONS:
            low, high = enclosure_at(graph, point.as_reals(), precision)
            ends = np.fmax(ends[0], low), np.fmin(ends[1], high)
            if is_enough(ends) or not (high - low).max() < width / 2:
                break
            width = (high - low).max()
    return ends


def _is_narrow(ends: Interval) -> bool:
    low, high = ends
    return bool((high - low).max() <= heuristics.MEASURE_WIDTH * max(np.abs(low + high).max(), 1))


@np.errstate(all="ignore")
def errors_of_runs(networks: Sequence[Network], point: Array) -> Floats:
    """For each output of each network in turn, how far `Network.run` can be from the value that counts.

    That is 0 where a runtime gives the value. Any other network is read over the reals, and run in float64.
    """
    errors, exact = [], Ends.of_floats(point)
    for network in networks:
        if network.replay:
            errors.append(np.zeros(len(network.variables["Y"])))
            continue
        graph = network.reading(network.variables["Y"])
        ends = propagate(graph, exact.down, exact.up).of(graph.last)
        low, high = ends if _is_narrow(ends) else _with_more_bits(graph, exact, ends, _is_narrow)
        outputs = network.run(point)
        errors.append(np.maximum(high - outputs, outputs - low) * (1 + gamma(0)))
    return np.concatenate(errors)


@dataclass(frozen=True, eq=False)
class OverTheReals:
    network: Network
    problem: Problem

    def in_region(self, point: Ends, halvings: int = USUAL_HALVINGS) -> Ends | None:
        """The point of the box that is nearest to `point`, or None if that is outside the ball.

        A point is held as `Ends`, which make no Fraction for an input until its exact value is asked for.
        """
        box = self.problem.box
        outside = np.flatnonzero(~(box.contains_floats(point.down) & box.contains_floats(point.up)))
        clipped = point.maximum(box.low).minimum(box.high)
        open_ends = (box.open_lower | box.open_upper).intersection(outside.tolist())
        nearest = clipped.replacing({index: box.nearest(index, point[index], halvings) for index in open_ends})
        return nearest if self._is_in_ball(nearest) else None

    def near(self, point: Array) -> Ends | None:
        """`in_region` for a point of floats."""
        return self.in_region(Ends.of_floats(point))

    def in_step(self, middle: Array) -> Ends | None:
        """`near`, for the middle of a step of the inputs' quantizer. It is in that step if any point of the box is.

        An open end may leave only a sliver of the step, which the usual way in from that end would pass over.
        """
        point, usual = Ends.of_floats(middle), self.near(middle)
        if not (self.problem.box.open_lower or self.problem.box.open_upper):
            return usual
        hugging = self.in_region(point, _HALVINGS_TO_AN_END[-1])
        if usual is None or hugging is None or usual.exact == hugging.exact:
            return usual
        quantizer = next(node.id for node in self._graph.nodes if node.op.as_quantizer)
        front = self._graph.part_for([quantizer])

        def codes(inputs: Ends) -> list[int]:
            return front.evaluate(np.array(inputs.exact, dtype=object)[:, None])[quantizer].ravel().tolist()

        # The first point with the right codes has the shortest numbers, and intervals may tell it from a tie.
        with suppress(Undecided):
            wanted, points = codes(hugging), (self.in_region(point, each) for each in _HALVINGS_TO_AN_END)
            return next(each for each in points if each and codes(each) == wanted)
        return hugging

    def _is_in_ball(self, point: Ends) -> bool:
        """Fractions are needed only within rounding of the surface."""
        if (ball := self.problem.ball) is None:
            return True
        offsets = np.abs([point.down - ball.centre, point.up - ball.centre])
        least, most = (offsets.min(axis=0) ** ball.order).sum(), (offsets.max(axis=0) ** ball.order).sum()
        limit, rounding = ball.radius**ball.order, 1 + gamma(len(point))
        if most * rounding + TINY <= round_down(limit):
            return True
        return not least > round_up(limit) * rounding + TINY and ball.contains(point.exact)

    def least_values(self, points: Floats) -> Floats:
        """A lower bound on the goal's value at each of these points, [input, point]."""
        return self.problem.goal.value(enclose(self._graph, points, self._noise))

    def least_margins(self, point: Ends) -> Array:
        """Lower bounds on the margins of a quantized network. They are exact if some quantizer is at a tie."""
        graph = self.problem.real_graph
        low, high = self._enclosure(point).of(graph.last)
        if not np.allclose(low, high):
            with suppress(Undecided):
                return graph.evaluate(np.array(point.exact, dtype=object)[:, None])[graph.last][:, 0]
        return low

    @cached_property
    def _graph(self) -> Graph:
        return over_the_reals(self.problem.real_graph)

    @cached_property
    def _loop(self) -> ForwardOrder | None:
        return as_loop(self._graph)

    @cached_property
    def _noise(self) -> dict[int, Floats]:
        return propagate(self._graph, *self.problem.box.outer).noise

    def witness(self, point: Ends) -> Witness:
        network, inputs = self.network, point.nearest_floats()
        outputs = network.outputs_at(inputs[:, None]).reshape(network.output_shape)
        return Witness(inputs.reshape(network.input_shape), outputs, "real", point.exact)

    def _enclosure(self, point: Ends) -> Intervals:
        return propagate(self._graph, np.nextafter(point.up, -np.inf), np.nextafter(point.down, np.inf))

    def _narrowed(self, point: Ends, margins: Interval, is_enough: Callable[[Interval], bool]) -> Interval:
        """The margins' intervals from ever more bits, until they are enough or the bits no longer help."""
        if not is_enough(margins) and self._loop:  # plain intervals swell with each step
            from relucid.bounding.carried_zonotopes import enclosure_of_last

            low, high = enclosure_of_last(self._loop, point.down, point.up)
            margins = np.fmax(margins[0], low), np.fmin(margins[1], high)
        if is_enough(margins) or self._graph.products <= heuristics.QUICK_RATIONAL_PRODUCTS:
            return margins
        return _with_more_bits(self._graph, point, margins, is_enough)

    def most_margins(self, point: Ends) -> Floats:
        """Upper bounds on the margins at a point."""
        return self._narrowed(point, self._enclosure(point).of(self._graph.last), _is_narrow)[1]

    def goal_holds(self, point: Ends) -> bool | None:
        """Whether the goal holds at a point, or None if that depends on a margin whose sign cannot be told."""
        problem, enclosure = self.problem, self._enclosure(point)
        if self._graph.may_wrap and not enclosure.has_finite_noise:
            return None

        def is_decided(margins: Interval) -> bool:
            """But for the comparisons among inputs, which are quick in rationals."""
            low, high = margins
            met = np.where(problem.on_inputs, low <= 0, high < 0)
            return problem.goal.holds(met) or not problem.goal.holds(low <= 0)

        low, high = self._narrowed(point, enclosure.of(self._graph.last), is_decided)
        met, perhaps = high < 0, low <= 0
        for row in np.flatnonzero(perhaps & ~met).tolist():
            if problem.goal.holds(met) or not problem.goal.holds(perhaps):
                break
            if (margin := self._exact_margin(point, row, enclosure)) is not None:
                met[row] = perhaps[row] = margin < 0 if problem.strict[row] else margin <= 0
        return problem.goal.holds(met) or (None if problem.goal.holds(perhaps) else False)

    def _exact_margin(self, point: Ends, row: int, enclosure: Intervals) -> Fraction | None:
        """One margin in rationals, or None if it depends on an irrational number or the network is too large.

        Saturated units cut most of a network off, so the margin is first written in terms of what is left.
        """
        graph = self._graph
        if self.problem.on_inputs[row]:
            return margin_of(self.problem.comparisons[row], {"X": point})
        if graph.products > heuristics.MOST_RATIONAL_PRODUCTS:
            return None
        phases = {
            node.id: op.phases(enclosure.low[node.sources[0]], enclosure.high[node.sources[0]])
            for node, op in graph.nonlinear()
        }
        try:
            terms, constant = substituted(graph, phases, [((graph.last, row), Fraction(1))])
            values = {INPUT: np.array(point.exact, dtype=object)[:, None]}
            if any(node != INPUT for node, _ in terms):
                values = graph.evaluate(values[INPUT])
        except Undecided:
            return None
        return sum((weight * values[node][index, 0] for (node, index), weight in terms.items()), constant)
