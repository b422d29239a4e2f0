"""The one place where a candidate becomes a witness."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.errors import Undecided
from relucid.core.result import Witness
from relucid.core.rounding import round_down, round_up
from relucid.graph.network import Network
from relucid.search.judging.reals import OverTheReals
from relucid.search.judging.runtime import AS_WRITTEN, BY_ROUNDING, FUSED, InTheRuntime
from relucid.spec.ends import Ends
from relucid.spec.problem import Problem
from relucid.spec.projection import BallProjection


class Found(Exception):
    """Ends every search of a query."""

    def __init__(self, witness: Witness) -> None:
        self.witness = witness


def is_second_best(witness: Witness) -> bool:
    return witness.replays in ((AS_WRITTEN,), (BY_ROUNDING,))


def _down(number: Fraction | float) -> float:
    return round_down(number) if isinstance(number, Fraction) else number


def _decimals(point: Floats) -> Ends:
    """The shortest decimals that name these floats, so that the witness which is printed is the one checked."""
    return Ends.of_fractions([Fraction(repr(value)) for value in point.tolist()])


@dataclass(frozen=True, eq=False)
class Judge:
    """It rounds a candidate into the region, and asks the runtime or the reals, as the network's arithmetic demands."""

    network: Network
    problem: Problem

    @cached_property
    def runtime(self) -> InTheRuntime:
        return InTheRuntime(self.network, self.problem)

    @cached_property
    def _reals(self) -> OverTheReals:
        return OverTheReals(self.network, self.problem)

    def is_refuted_over_reals(self, point: Ends) -> bool:
        return self._reals.goal_holds(point) is False

    def confirm(self, point: Floats) -> Witness | None:
        """A witness at or next to `point`, in the network's own number type."""
        network, second_best = self.network, None
        for witness in self._rounded(point):
            is_shown = network.replay is None or self.runtime.shows(witness)
            if network.arithmetic == "quantized":
                as_written = self.runtime.as_written(witness)
                if is_shown:
                    return replace(witness, replays=(FUSED, AS_WRITTEN) if self.runtime.shows(as_written) else (FUSED,))
                if self.runtime.shows(as_written):
                    second_best = as_written
            elif is_shown and (network.arithmetic != "real" or self._reals.goal_holds(self._exact(witness))):
                return witness
            elif is_shown and not network.is_declared:
                second_best = replace(witness, replays=(BY_ROUNDING,))
        return second_best

    def confirm_codes(self, point: Floats) -> Witness | None:
        """A witness for a quantized graph over the reals, at a point that `confirm` has turned down.

        None means that the point is no witness in any arithmetic. If that cannot be told, this raises Undecided.
        """
        witness = self._over_reals_at_codes(point)
        if witness is None and self.network.replay_error and any(map(self.runtime.may_show, self._runs(point))):
            raise Undecided("at some input the margin is within rounding of zero in what is computed from the outputs")
        if witness is None and self.runtime.may_show_outside(point):
            raise Undecided("an input has the behaviour only if a bound on it is rounded to the declared type")
        return witness

    def _over_reals_at_codes(self, point: Floats) -> Witness | None:
        if not self.network.stands_for_reals:
            return None
        exact = self._reals.in_step(self._whole(point))
        if not exact or not self._is_admitted(exact):
            return None
        if (holds := self._reals.goal_holds(exact)) is None:
            raise Undecided("at some input the margin is within rounding of zero, and exact arithmetic cannot tell")
        return self._reals.witness(exact) if holds else None

    def least_value(self, point: Floats) -> float:
        """`least_values` at one point. It is slower, and exact at a quantizer's tie."""
        margins = [self.runtime.margins(run, side=-1) for run in self._runs(point)]
        if self.network.stands_for_reals:
            exact = self._reals.in_step(self._whole(point))
            assert exact
            margins.append(self._reals.least_margins(exact))
        values = (self.problem.goal.value(np.array([_down(margin) for margin in own])) for own in margins)
        return float(min(values, default=np.inf))

    def least_values(self, points: Floats) -> Floats:
        """For a quantized network, a lower bound on the goal in every arithmetic at each point, [input, point]."""
        points = np.clip(self._whole(points), *(end[:, None] for end in self.problem.box.outer))
        values = np.full(points.shape[1], np.inf)
        if self.network.stands_for_reals:
            values = self._reals.least_values(points)
        if (box := self.runtime.covered_box) is None:
            return values
        return np.minimum(values, self.runtime.least_values(np.clip(points.T, *box).T))

    def measure(self, point: Floats) -> tuple[Witness, float] | None:
        """An input at or next to `point`, and a number that the goal's value there does not exceed."""
        for witness in self._rounded(point):
            margins = np.full(len(self.problem.comparisons), -np.inf)
            if self.network.replay:
                margins = np.array([round_up(margin) for margin in self.runtime.margins(witness)])
            if self.network.arithmetic == "real":
                margins = np.maximum(margins, self._reals.most_margins(self._exact(witness)))
            value = float(self.problem.goal.value(margins))
            if self.network.optimised:  # with two graphs, the file's own may be the one that goes further
                as_written = self.runtime.as_written(witness)
                margins = np.array([round_up(margin) for margin in self.runtime.margins(as_written)])
                if (own := float(self.problem.goal.value(margins))) < value:
                    return as_written, own
            return witness, value
        return None

    def value_at(self, witness: Witness) -> float | None:
        """A number that the goal's value at a witness does not exceed, or None if the witness is not in the box."""
        if exact := witness.exact_inputs:
            point = self._reals.in_region(Ends.of_fractions(exact))
            if point is None or point.exact != exact:
                return None
            return float(self.problem.goal.value(self._reals.most_margins(point)))
        # Measuring rounds the point into the box, and only the witness itself is known to be in the region.
        measured = self.measure(witness.inputs.ravel().astype(float))
        return measured[1] if measured and np.array_equal(measured[0].inputs, witness.inputs) else None

    def confirm_real(self, point: Sequence[Fraction]) -> Witness | None:
        """A witness over the real numbers at the point of the box that is nearest to `point`."""
        exact = self._reals.in_region(Ends.of_fractions(point))
        is_witness = exact and self._is_admitted(exact) and self._reals.goal_holds(exact)
        return self._reals.witness(exact) if exact and is_witness else None

    def _whole(self, points: Floats) -> Floats:
        """Points, as [input] or [input, point], with each integer input at its nearest whole value in the box."""
        if (whole := self.network.whole_inputs) is None:
            return points
        return np.clip(whole.rounded(points).T, *whole.narrowed(*self.problem.box.inner)).T

    def _is_admitted(self, point: Ends) -> bool:
        """Whether the integer inputs have values of their types, and any index is in range."""
        network, whole = self.network, self.network.whole_inputs
        if whole and not whole.admit(point.exact):
            return False
        return not network.stops_at(point.nearest_floats())

    def _rounded(self, point: Floats) -> Iterator[Witness]:
        """Inputs of the region near `point`, as the network takes them, with their outputs."""
        network, ball = self.network, self.problem.ball
        if not np.isfinite(point).all():
            return
        dtype = network.element_type if network.replay else "float64"
        point = np.clip(point, *self.problem.box.outer)
        candidates = [point, BallProjection(ball, dtype)(point[:, None])[:, 0]] if ball else [point]
        for candidate in candidates:
            if network.replay is None:
                exact = self._reals.in_region(_decimals(self._whole(candidate)))
                if exact and self._is_admitted(exact):
                    yield self._reals.witness(exact)
            elif self.runtime.box:
                inputs = self.runtime.taken(candidate)
                if ball and not self._reals.near(inputs):
                    continue
                if np.isfinite(outputs := network.replay(inputs)).all():
                    yield Witness(inputs.reshape(network.input_shape), outputs.reshape(network.output_shape), dtype)

    def _runs(self, point: Floats) -> Iterator[Witness]:
        """Those inputs with their outputs from the fused kernels, and again with those of the graph as written."""
        for witness in self._rounded(point):
            yield witness
            yield self.runtime.as_written(witness)

    def _exact(self, witness: Witness) -> Ends:
        """The real input that one of those stands for. It has a pinned input back at its stated value."""
        exact = (
            Ends.of_fractions(witness.exact_inputs)
            if witness.exact_inputs
            else self._reals.near(witness.inputs.ravel())
        )
        assert exact
        return exact
