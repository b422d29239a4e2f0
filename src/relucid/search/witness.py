"""The one place where a candidate becomes a witness."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.core.errors import Undecided
from relucid.core.result import Witness
from relucid.core.rounding import TINY, gamma, round_down, round_up
from relucid.graph.execution import over_the_reals
from relucid.graph.graph import INPUT, Graph
from relucid.graph.intervals import Intervals, enclose, propagate
from relucid.graph.network import Network
from relucid.graph.rational import substituted
from relucid.ops.maps import Sparse
from relucid.spec.formula import Comparison
from relucid.spec.problem import Problem


class Found(Exception):
    """Ends every search of a query."""

    def __init__(self, witness: Witness) -> None:
        self.witness = witness


# Values of `Witness.replays`. A witness with one of the last two is kept in reserve while a better one is sought.
FUSED, AS_WRITTEN, BY_ROUNDING = "fused", "as written", "by rounding"


def is_second_best(witness: Witness) -> bool:
    return witness.replays in ((AS_WRITTEN,), (BY_ROUNDING,))


def _margin(comparison: Comparison, values: Mapping[str, Sequence[float] | Sequence[Fraction]]) -> Fraction:
    return sum((weight * Fraction(values[name][i]) for (name, i), weight in comparison.terms), -comparison.limit)


def _down(number: Fraction | float) -> float:
    return round_down(number) if isinstance(number, Fraction) else number


def _decimals(point: Floats) -> list[Fraction]:
    """The shortest decimals that name these floats, so that the witness which is printed is the one checked."""
    return [Fraction(repr(value)) for value in point.tolist()]


@dataclass(frozen=True, eq=False)
class Judge:
    network: Network
    problem: Problem

    def confirm(self, point: Floats) -> Witness | None:
        """A witness at or next to `point`, in the network's own number type."""
        network, second_best = self.network, None
        for witness, exact in self._rounded(point):
            is_shown = network.replay is None or self._shows(witness)
            if network.arithmetic == "quantized":
                as_written = self._as_written(witness)
                if is_shown:
                    return replace(witness, replays=(FUSED, AS_WRITTEN) if self._shows(as_written) else (FUSED,))
                if self._shows(as_written):
                    second_best = as_written
            elif is_shown and (network.arithmetic != "real" or self._holds_over_reals(exact)):
                return witness
            elif is_shown and not network.is_declared:
                second_best = replace(witness, replays=(BY_ROUNDING,))
        return second_best

    def confirm_codes(self, point: Floats) -> Witness | None:
        """A witness for a quantized graph over the reals, at a point that is none in the runtime.

        None means that the point is none there either. If that cannot be told, this raises Undecided.
        """
        if not self.network.stands_for_reals:
            return None
        exact = self._in_region([Fraction(value) for value in point.tolist()])
        if (holds := exact and self._holds_over_reals(exact)) is None and exact:
            raise Undecided("at some input the margin is within rounding of zero, and exact arithmetic cannot tell")
        return self._real_witness(exact) if exact and holds else None

    def least_unfused(self, point: Floats) -> float:
        """A number that the goal's value is not below, with the graph as written: in float32, and over the reals."""
        margins = [self._replayed_margins(self._as_written(witness)) for witness, _ in self._rounded(point)]
        if self.network.stands_for_reals:
            exact = np.array(self._in_region([Fraction(value) for value in point.tolist()]), dtype=object)
            enclosure, last = self._enclosure(tuple(exact)), self.problem.graph.last
            margins.append(enclosure.low[last])
            if not np.allclose(margins[-1], enclosure.high[last]):  # some quantizer is at a tie
                with suppress(Undecided):
                    margins[-1] = self.problem.graph.evaluate(exact[:, None])[last][:, 0]
        values = (self.problem.goal.value(np.array([_down(margin) for margin in own])) for own in margins)
        return float(min(values, default=np.inf))

    def least_values(self, points: Floats) -> Floats:
        """For a batch of inputs to a quantized network, numbers that no arithmetic takes the goal's value below."""
        points = np.clip(points, *(end[:, None] for end in self.problem.box.outer))
        values = np.full(points.shape[1], np.inf)
        if self.network.stands_for_reals:
            values = self.problem.goal.value(enclose(self._real_graph, points, self._real_noise))
        if self._runtime_box is None:
            return values
        return np.minimum(values, self.runtime_values(np.clip(points.T, *self._runtime_box).T))

    def runtime_values(self, points: Floats) -> Floats:
        """For a batch of inputs, numbers that the goal's value in onnxruntime is not below. It is a quick screen."""
        network, values = self.network, np.full(points.shape[1], np.inf)
        inputs, (weights, limits) = points.T.astype(network.element_type, order="C"), self._on_ports
        absolute = weights.with_weights(np.abs(weights.weights))
        for replay in filter(None, (network.replay, network.replay_as_written)):
            ports = np.hstack([inputs, [replay(each) for each in inputs]], dtype=float).T
            error = gamma(len(ports)) * (absolute.apply(np.abs(ports)) + np.abs(limits)) + TINY
            values = np.fmin(values, self.problem.goal.value(weights.apply(ports) - limits - error))
        return values

    @cached_property
    def _on_ports(self) -> tuple[Sparse, Floats]:
        """The comparisons' left sides, as a map of X followed by Y, and their limits."""
        comparisons, inputs = self.problem.comparisons, self.network.graph.input_size
        starts = {"X": 0, "Y": inputs}
        terms = [(row, starts[name] + i, w) for row, each in enumerate(comparisons) for (name, i), w in each.terms]
        rows, columns, weights = np.array(terms, dtype=float).reshape(-1, 3).T
        shape = len(comparisons), inputs + len(self.network.variables["Y"])
        limits = np.array([[each.limit] for each in comparisons], dtype=float)
        return Sparse(weights, rows.astype(np.intp), columns.astype(np.intp), *shape), limits

    @cached_property
    def _real_graph(self) -> Graph:
        return over_the_reals(self.problem.real_graph)

    @cached_property
    def _real_noise(self) -> dict[int, Floats]:
        return propagate(self._real_graph, *self.problem.box.outer).noise

    def _as_written(self, witness: Witness) -> Witness:
        if self.network.replay_as_written is None:
            return witness
        outputs = self.network.replay_as_written(witness.inputs.ravel()).reshape(witness.outputs.shape)
        return replace(witness, outputs=outputs, replays=(AS_WRITTEN,))

    def _shows(self, witness: Witness) -> bool:
        is_finite = bool(np.isfinite(witness.outputs).all())
        return is_finite and self.problem.goal.holds(self.problem.met(self._replayed_margins(witness)))

    def measure(self, point: Floats) -> tuple[Witness, float] | None:
        """An input at or next to `point`, and a number that the goal's value there does not exceed."""
        for witness, exact in self._rounded(point):
            margins = np.full(len(self.problem.comparisons), -np.inf)
            if self.network.replay:
                margins = np.array([round_up(margin) for margin in self._replayed_margins(witness)])
            if self.network.arithmetic == "real":
                margins = np.maximum(margins, self._enclosure(exact).high[self.problem.graph.last])
            value = float(self.problem.goal.value(margins))
            if self.network.optimised:  # with two graphs, the file's own may be the one that goes further
                as_written = self._as_written(witness)
                margins = np.array([round_up(margin) for margin in self._replayed_margins(as_written)])
                if (own := float(self.problem.goal.value(margins))) < value:
                    return as_written, own
            return witness, value
        return None

    def confirm_real(self, point: Sequence[Fraction]) -> Witness | None:
        """A witness over the real numbers at the point of the box that is nearest to `point`."""
        exact = self._in_region(point)
        return self._real_witness(exact) if exact and self._holds_over_reals(exact) else None

    def _rounded(self, point: Floats) -> Iterator[tuple[Witness, tuple[Fraction, ...]]]:
        """Inputs of the region near `point`: as the network takes them, and as real numbers."""
        network, ball = self.network, self.problem.ball
        if not np.isfinite(point).all():
            return
        dtype = network.element_type if network.replay else "float64"
        point = np.clip(point, *self.problem.box.outer)
        for candidate in (point, ball.pulled_in(point[:, None], dtype)[:, 0]) if ball else (point,):
            if network.replay is None:
                if exact := self._in_region(_decimals(candidate)):
                    yield self._real_witness(exact), exact
            elif self._runtime_box:
                inputs = np.clip(candidate.astype(dtype), *self._runtime_box)
                # The exact point has a pinned input back at its stated value.
                exact = self._in_region([Fraction(value) for value in inputs.tolist()])
                if exact and np.isfinite(outputs := network.replay(inputs)).all():
                    yield (
                        Witness(inputs.reshape(network.input_shape), outputs.reshape(network.output_shape), dtype),
                        exact,
                    )

    def _in_region(self, point: Sequence[Fraction]) -> tuple[Fraction, ...] | None:
        exact = tuple(self.problem.box.nearest(index, value) for index, value in enumerate(point))
        return exact if self.problem.ball is None or self.problem.ball.contains(exact) else None

    def _replayed_margins(self, witness: Witness) -> Array:
        values = {"X": witness.inputs.ravel().tolist(), "Y": witness.outputs.ravel().tolist()}
        return np.array([_margin(comparison, values) for comparison in self.problem.comparisons], dtype=object)

    def _real_witness(self, exact: tuple[Fraction, ...]) -> Witness:
        network, inputs = self.network, np.array(exact, dtype=np.float64)
        outputs = network.variables["Y"].read(network.graph.evaluate(inputs[:, None]))
        return Witness(inputs.reshape(network.input_shape), outputs.reshape(network.output_shape), "real", exact)

    def _enclosure(self, point: tuple[Fraction, ...]) -> Intervals:
        nearest = np.array(point, dtype=np.float64)
        return propagate(self._real_graph, np.nextafter(nearest, -np.inf), np.nextafter(nearest, np.inf))

    def _holds_over_reals(self, point: tuple[Fraction, ...]) -> bool | None:
        """None if that depends on a margin which has no exact value."""
        problem, enclosure = self.problem, self._enclosure(point)
        met, perhaps = enclosure.high[problem.graph.last] < 0, enclosure.low[problem.graph.last] <= 0
        for row in np.flatnonzero(perhaps & ~met).tolist():
            if problem.goal.holds(met) or not problem.goal.holds(perhaps):
                break
            if (margin := self._exact_margin(point, row, enclosure)) is not None:
                met[row] = perhaps[row] = margin < 0 if problem.strict[row] else margin <= 0
        return problem.goal.holds(met) or (None if problem.goal.holds(perhaps) else False)

    def _exact_margin(self, point: tuple[Fraction, ...], row: int, enclosure: Intervals) -> Fraction | None:
        """None if it depends on an irrational weight. Saturated units cut most of a network off, so they go first."""
        graph = self._real_graph
        if self.problem.on_inputs[row]:
            return _margin(self.problem.comparisons[row], {"X": point})
        phases = {
            node.id: op.phases(enclosure.low[node.sources[0]], enclosure.high[node.sources[0]])
            for node, op in graph.nonlinear()
        }
        try:
            terms, constant = substituted(graph, phases, [((graph.last, row), Fraction(1))])
            values = {INPUT: np.array(point, dtype=object)[:, None]}
            if any(node != INPUT for node, _ in terms):
                values = graph.evaluate(values[INPUT])
        except Undecided:
            return None
        return sum((weight * values[node][index, 0] for (node, index), weight in terms.items()), constant)

    @cached_property
    def _runtime_box(self) -> tuple[Array, Array] | None:
        """The least and greatest value of each input in the runtime's type, or None if some input has none."""
        box, dtype = self.problem.box, np.dtype(self.network.element_type)
        ends = []
        for outer, inwards in zip(box.outer, (np.inf, -np.inf), strict=True):
            largest = np.finfo(dtype).max
            end = np.clip(outer, -largest, largest).astype(dtype)
            for index in self.problem.free_inputs.tolist():
                if not box.contains(index, Fraction(float(end[index]))):
                    end[index] = np.nextafter(end[index], dtype.type(inwards))
                    if not (np.isfinite(end[index]) and box.contains(index, Fraction(float(end[index])))):
                        return None
            ends.append(end)
        pinned = np.setdiff1d(np.arange(len(box.lower)), self.problem.free_inputs, assume_unique=True)
        ends[0][pinned] = ends[1][pinned] = np.array([box.lower[index] for index in pinned], dtype=np.float64)
        return (ends[0], ends[1]) if np.isfinite(ends).all() else None
