"""Back-substitution steps whose open units have phases and parameters of their own in each column of a batch."""

from __future__ import annotations

import numpy as np

from relucid.basics.arrays import Floats, Mask
from relucid.domains.backsub import ActivationStep, Bounds, MaximumStep, enclosing_lines, open_units
from relucid.model.graph import Node
from relucid.ops import Activation, Maximum, PiecewiseLinear
from relucid.ops.activation import Line

_LOWER_SIDE = 0.1  # a unit on its lower line gains less from a split, because its slope is tuned already


class TunedActivation:
    """Each open unit has a place in its fan of lines, and a multiplier that holds its argument inside its phase."""

    def __init__(self, bounds: Bounds, node: Node) -> None:
        assert isinstance(node.op, Activation)
        self._op, phases, (source,) = node.op, bounds.phases[node.id], node.sources
        self.units = open_units(phases)
        self.root_phases, self.parameter_count = phases[self.units], 2 * len(self.units)
        lines = enclosing_lines(node.op, bounds.low[source], bounds.high[source], phases)
        for array in (*lines[0], *lines[1]):
            array[self.units] = 0
        self._stable = ActivationStep(*lines, bounds.noise[node.id])
        self._root_low, self._root_high = bounds.low[source][self.units, None], bounds.high[source][self.units, None]
        self._root_table, self._root_starts = self._tabulate(self._root_low[:, 0], self._root_high[:, 0])
        self._multiplier_noise = 4 * bounds.graph.gamma * bounds.magnitude(source)[self.units]

    def _tabulate(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """[slope, offset and their steps to the next line; interval; side; line], and where in each fan to start."""
        fans = [self._op.fan(side, low, high) for side in (0, 1)]
        self._last = max(1, *(len(fan.lines.slope) - 1 for fan in fans))
        lines = np.array([np.take(fan.lines, np.arange(self._last + 1), axis=1, mode="clip") for fan in fans])
        lines = lines.transpose(1, 3, 0, 2)
        return np.concatenate([lines[..., :-1], np.diff(lines)]), np.array([fan.best for fan in fans], dtype=float)

    def prepare(self, phases: Mask, parameters: Floats) -> None:
        """`phases` is [unit, phase, column]. `parameters` is kept, and read afresh in each pass."""
        self._shift, self._multiplier = np.split(parameters, 2)
        self._is_open = phases.sum(axis=1) > 1
        self._low, self._high = self._op.narrow(self._root_low, self._root_high, phases)
        self._least_multiplier = np.where(self._low > self._root_low, -np.inf, 0)
        self._most_multiplier = np.where(self._high < self._root_high, np.inf, 0)
        is_split = self._least_multiplier != self._most_multiplier
        table, starts = self._tabulate(self._low[is_split], self._high[is_split])
        fan_of = np.repeat(np.arange(len(self.units))[:, None], phases.shape[2], axis=1)
        fan_of[is_split] = len(self.units) + np.arange(is_split.sum())
        self._table = np.concatenate([self._root_table, table], axis=1).reshape(4, -1)
        self._starts, self._first = np.hstack([self._root_starts, starts])[:, fan_of], 2 * self._last * fan_of

    def _line_at(self, is_lower: Mask, shift: Floats | float) -> tuple[Line, Line]:
        """The mix of two neighbours in each fan, and the step from the one to the other."""
        self._start = np.where(is_lower, self._starts[0], self._starts[1])
        place = np.clip(self._start + shift * self._last, 0, self._last)
        number = np.minimum(place.astype(np.intp), self._last - 1) if self._last > 1 else 0
        slope, offset, *steps = self._table.take(self._first + ~is_lower * self._last + number, axis=1)
        return Line(slope + (place - number) * steps[0], offset + (place - number) * steps[1]), Line(*steps)

    def pull(self, coefficients: Floats) -> tuple[list[Floats], Floats]:
        (pulled,), constant = self._stable.pull(coefficients)
        self._coefficients = own = coefficients[self.units]
        self._line, self._turn = self._line_at(own > 0, self._shift)
        self._edge = np.where(self._multiplier > 0, self._high, self._low)
        pulled[self.units] = own * self._line.slope + self._multiplier
        constant += (own * self._line.offset - self._multiplier * self._edge).sum(axis=0)
        return [pulled], constant - self._multiplier_noise @ np.abs(self._multiplier)

    def push(self, arguments: Floats) -> Floats:
        outputs = arguments * self._stable.middle.slope + self._stable.middle.offset[:, None]
        self._arguments = arguments[self.units]
        outputs[self.units] = self._line.at(self._arguments)
        return outputs

    def write_gradient(self, gradient: Floats, scale: Floats) -> None:
        count, arguments = len(self.units), self._arguments
        gradient[:count] = self._coefficients * self._turn.at(arguments)
        nearest = np.minimum(np.maximum(arguments, self._low), self._high)
        gradient[count:] = arguments - np.where(self._multiplier == 0, nearest, self._edge)
        sizes = np.abs(self._coefficients)
        scale[:count], scale[count:] = 1.0, sizes + sizes.sum(axis=0) / max(count, 1)

    def project(self) -> None:
        np.clip(self._shift, -self._start / self._last, 1 - self._start / self._last, out=self._shift)
        np.clip(self._multiplier, self._least_multiplier, self._most_multiplier, out=self._multiplier)

    def split_scores(self) -> Floats:
        """What each unit's relaxation costs the bound, roughly; -1 where it cannot be split."""
        lower, upper = (self._line_at(np.full(self._low.shape, side), 0.0)[0] for side in (True, False))
        if isinstance(self._op, PiecewiseLinear):
            kink = np.clip(self._op.breakpoints[0], self._low, self._high)
            return _scores(self._coefficients, upper.at(kink) - lower.at(kink), self._is_open)
        middle = self._low / 2 + self._high / 2
        return _scores(-np.abs(self._coefficients), upper.at(middle) - lower.at(middle), self._is_open)


class TunedMaximum:
    """Each candidate of an open unit has a multiplier for the fact that it is at most the maximum."""

    def __init__(self, bounds: Bounds, node: Node) -> None:
        assert isinstance(node.op, Maximum)
        phases, (source,) = bounds.phases[node.id], node.sources
        self.units = open_units(phases)
        self.root_phases = phases[self.units]
        self.parameter_count = self.root_phases.size
        self._stable = MaximumStep(node.op, bounds.low[source], bounds.high[source], phases, bounds.noise[node.id])
        self._open = Maximum(node.op.groups[self.units], node.op.source_size)
        self._low, self._high = (end[source][self._open.groups][..., None] for end in (bounds.low, bounds.high))
        self._noise = bounds.noise[node.id][self.units]

    def prepare(self, phases: Mask, parameters: Floats) -> None:
        self._multipliers = parameters.reshape(phases.shape)
        self._is_open = phases.sum(axis=1) > 1
        self._slopes, self._offset = Maximum.upper_plane(self._low, self._high, phases)
        favourites = np.where(phases, self._low + self._high, -np.inf).argmax(axis=1, keepdims=True)
        self._is_favourite = np.arange(phases.shape[1])[:, None] == favourites

    def pull(self, coefficients: Floats) -> tuple[list[Floats], Floats]:
        stable = coefficients.copy()
        self._coefficients, stable[self.units] = coefficients[self.units], 0
        (pulled,), constant = self._stable.pull(stable)
        if not len(self.units):
            return [pulled], constant
        total = self._multipliers.sum(axis=1)
        self._rest = self._coefficients - total
        self._plane = np.where(self._rest[:, None] > 0, self._is_favourite, self._slopes)
        pulled += self._open.scatter(self._multipliers + self._rest[:, None] * self._plane)
        constant += (np.minimum(self._rest, 0) * self._offset).sum(axis=0)
        return [pulled], constant - self._noise @ (np.abs(self._coefficients) + 2 * total)

    def push(self, arguments: Floats) -> Floats:
        outputs = arguments[self._stable.favourites]
        if len(self.units):
            candidates = arguments[self._open.groups]
            outputs[self.units] = (self._plane * candidates).sum(axis=1) + np.where(self._rest > 0, 0, self._offset)
            self._excess = candidates - outputs[self.units, None]
        return outputs

    def write_gradient(self, gradient: Floats, scale: Floats) -> None:
        if len(self.units):
            sizes = np.abs(self._coefficients)
            gradient[:] = self._excess.reshape(gradient.shape)
            scale[:] = np.repeat(sizes + sizes.mean(axis=0), self._excess.shape[1], axis=0) / self._excess.shape[1]

    def project(self) -> None:
        np.maximum(self._multipliers, 0, out=self._multipliers)

    def split_scores(self) -> Floats:
        middle = self._low / 2 + self._high / 2
        gap = ((self._slopes - self._is_favourite) * middle).sum(axis=1) + self._offset
        return _scores(self._coefficients, gap, self._is_open)


def _scores(coefficients: Floats, gaps: Floats, is_open: Mask) -> Floats:
    weights = np.where(coefficients > 0, _LOWER_SIDE * coefficients, -coefficients) + 1e-9
    return np.where(is_open, np.nan_to_num(np.abs(gaps * weights)), -1.0)
