"""The open units of a layer, with phases and parameters of their own in each column of a batch.

A subproblem's *state* is a row of small integers that says which phases are left. Code on batches avoids `where`,
`sign` and `sum`, which NumPy does several times slower than products.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np

from relucid.bounding.device import Batch, Device
from relucid.bounding.subproblems import Pull
from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.rounding import TINY, gamma
from relucid.ops import Activation, Maximum

MaybeZero: TypeAlias = Batch | None  # None stands for zeros, which a ReLU's tables are full of

BLEND = 0.4  # the newest point's share in a running mean
FIRST_SPREAD, LEAST_SPREAD = 0.05, 0.01  # of an argument over the steps, relative to its interval
FLOOR = 1e-30
TIE_BREAK = 1e-9  # the weight of a unit's gaps alone, which rank those whose coefficient is 0

# Rows of an activation's table. Its lines' slopes and offsets follow.
_INTERVAL, _GAPS = slice(0, 2), slice(2, 4)


class Relaxed(ABC):
    """The relaxations of a layer's open units in one batch and one number type. Batches are [unit, subproblem]."""

    @abstractmethod
    def pull(self, coefficients: Batch, parameters: Batch) -> tuple[Batch, Batch]:
        """Coefficients on the arguments, and terms whose sum with those is below `coefficients` times the outputs.

        This and `push` may overwrite the batch that they are given.
        """

    @abstractmethod
    def push(self, arguments: Batch) -> Batch:
        """The outputs, on the planes that the last `pull` chose."""

    @abstractmethod
    def climb(self, parameters: Batch, rate: float) -> None:
        """Move the parameters up the gradient at the running mean of the arguments, which tends to the LP's point."""

    @abstractmethod
    def advice(self) -> tuple[Batch, Batch]:
        """What each unit's relaxation costs the bound, or -1 if it cannot be split; and a hint for `split`."""


@dataclass(frozen=True, eq=False)
class OpenUnits(ABC):
    """The units at `positions` of a node that have more than one phase at the root of the search."""

    node: int
    positions: Indices

    @property
    def choice_count(self) -> int:
        """Of the things that can be split, which `advice` and `split` call units."""
        return len(self.positions)

    @property
    @abstractmethod
    def root(self) -> tuple[Array, Array]:
        """The state and the parameters to start from."""

    @abstractmethod
    def relaxed(self, states: Array, device: Device, dtypes: tuple[str, ...]) -> list[Relaxed]:
        """The relaxations for `states`, which are [subproblem, state], in each number type."""

    @abstractmethod
    def split(self, states: Array, units: Indices, hints: Array) -> None:
        """Split one unit in each subproblem, by narrowing `states`, which are [half, subproblem, state], in place."""

    @abstractmethod
    def phases(self, state: Array) -> Mask | None:
        """[unit, phase]: those that a state leaves. None if the node has no phases of its own."""

    @abstractmethod
    def opposites(self) -> Indices:
        """For each entry of the state, the entry that changes in the other half of a two-way split, or else -1."""

    def part(self, chosen: Indices) -> OpenUnits | None:
        """Some of the units, if each has one argument of its own."""
        return None

    @property
    def hinge_table(self) -> Floats | None:
        """[unit, 3, row]: for units like ReLU, the table on the whole interval and on each of its two phases."""
        return None

    def release_costs(self, entries: Indices, columns: Indices, pull: Pull) -> Floats:
        """At most how much the bound in each column falls if the change to one entry of its state is undone."""
        return np.full(len(entries), np.inf)


@dataclass(frozen=True, eq=False)
class OpenRuns(OpenUnits):
    """Each argument is kept to a run of `op`'s phases. The state is each one's first phase, then each one's last."""

    op: Activation
    low: Floats
    high: Floats
    gamma: float

    @cached_property
    def _root_state(self) -> Array:
        return np.concatenate(self.op.phase_range(self.low, self.high)).astype(np.uint8)

    @abstractmethod
    def cuts(self, units: Indices, first: Indices, last: Indices, hints: Array) -> Indices:
        """For a split of each unit's run, the last phase of the lower half."""

    def split(self, states: Array, units: Indices, hints: Array) -> None:
        rows, ends = np.arange(len(units)), units + len(self.low)
        cuts = self.cuts(units, states[0, rows, units].astype(np.intp), states[0, rows, ends].astype(np.intp), hints)
        states[0, rows, ends], states[1, rows, units] = cuts, cuts + 1

    def opposites(self) -> Indices:
        first, last = self._root_state.reshape(2, -1)
        return np.where(np.tile(last - first == 1, 2), np.roll(np.arange(2 * len(first)), len(first)), -1)


@dataclass(frozen=True, eq=False)
class OpenActivations(OpenRuns):
    """The parameters are a multiplier that holds each argument within its phases (beta), then a place in the fan of
    lines on each side (alpha).
    """

    def part(self, chosen: Indices) -> OpenActivations:
        return replace(self, positions=self.positions[chosen], low=self.low[chosen], high=self.high[chosen])

    def _table(self, low: Floats, high: Floats) -> tuple[Floats, list[int]]:
        """A table of [row, unit] that describes the relaxations, and the number of steps in each side's fan.

        The rows are the interval's middle and radius, and the gaps below and above. Then, for each side, come the
        slope and the offset of the fan's first line, and what each step adds to those.
        """
        radius = high / 2 - low / 2 + self.gamma * np.maximum(-low, high) + TINY
        fans = [self.op.fan(side, low, high).lines for side in (0, 1)]
        lines = [np.diff(np.stack(fan, axis=1), axis=0, prepend=0).reshape(-1, len(low)) for fan in fans]
        rows = low / 2 + high / 2, radius, *self.op.gaps(low, high, *fans), *lines
        return np.vstack(rows), [len(fan.slope) - 1 for fan in fans]

    @cached_property
    def _root_table(self) -> tuple[Floats, list[int]]:
        return self._table(self.low, self.high)

    @cached_property
    def root(self) -> tuple[Array, Array]:
        places = [self.op.fan(side, self.low, self.high).best for side in (0, 1) if self._root_table[1][side]]
        return self._root_state, np.concatenate([np.zeros(len(self.low)), *places])

    @cached_property
    def hinge_table(self) -> Floats | None:
        table, steps = self._root_table
        first, last = self.root[0].reshape(2, -1).astype(np.intp)
        if steps != [1, 0] or (last - first != 1).any():
            return None
        halves = [self._table(*self.op.between(self.low, self.high, phase, phase))[0] for phase in (first, last)]
        return np.ascontiguousarray(np.transpose([table, *halves], (2, 0, 1)))

    def relaxed(self, states: Array, device: Device, dtypes: tuple[str, ...]) -> list[Relaxed]:
        table, steps = self._root_table
        count, is_changed = len(self.low), states != self.root[0]
        columns, units = np.divmod(np.flatnonzero(is_changed[:, :count] | is_changed[:, count:]), count)
        own = table[:, :0]
        if len(units):
            first, last = (states[columns, units + start].astype(np.intp) for start in (0, count))
            own = self._table(*self.op.between(self.low[units], self.high[units], first, last))[0]
            own[_GAPS, first == last] = -1  # that marks a unit with one phase left, which cannot be split
        is_used, results = np.asarray(table.any(axis=1) | own.any(axis=1)), list[Relaxed]()
        is_used[_INTERVAL] = True
        for dtype in dtypes:
            parts = device.put(table[is_used, :, None], dtype)
            if len(units):
                parts = device.xp.repeat(parts, len(states), axis=2)
                parts[:, device.put(units, "int64"), device.put(columns, "int64")] = device.put(own[is_used], dtype)
            rows = iter(parts)
            results.append(_RelaxedActivations(device, [next(rows) if used else None for used in is_used], steps[0]))
            is_used[_GAPS] = False  # only the first number type gives advice
        return results

    def cuts(self, units: Indices, first: Indices, last: Indices, hints: Array) -> Indices:
        return self.op.cut(self.low[units], self.high[units], first, last, hints)

    def phases(self, state: Array) -> Mask | None:
        (first, last), numbers = state.reshape(2, -1, 1), np.arange(self.op.phase_count)
        return (first <= numbers) & (numbers <= last)

    def release_costs(self, entries: Indices, columns: Indices, pull: Pull) -> Floats:
        pieces = self.op.as_pieces
        if pieces is None or not pieces.is_continuous:
            return super().release_costs(entries, columns, pull)
        units = entries % len(self.low)
        low, high, (own, pulled, terms) = self.low[units], self.high[units], (each[units, columns] for each in pull)
        x = np.array([low, high, *(np.clip(point, low, high) for point in pieces.breakpoints)])
        outputs, arguments = own * self.op.evaluate(x), pulled * x
        sizes = np.abs(own) * (self.op.steepest(low, high) * np.abs(x) + np.abs(pieces.intercepts).max())
        return terms - (outputs - arguments - gamma(0) * (sizes + np.abs(arguments) + np.abs(terms))).min(axis=0) + TINY


class OpenRoundings(OpenActivations):
    """A dynamic quantizer's results. Their lines are tuned like an activation's, but there is nothing to split."""

    def phases(self, state: Array) -> Mask | None:
        return None


def _plus(first: MaybeZero, second: MaybeZero) -> MaybeZero:
    if first is None:
        return second
    return first if second is None else first + second


def _times(first: MaybeZero, second: Batch) -> MaybeZero:
    return None if first is None else first * second


class RunningMean:
    """Where a layer's arguments have been over the steps, which tends to the LP's point, and how much they wander."""

    def __init__(self, device: Device, radius: Batch) -> None:
        self._xp, self._radius = device.xp, radius
        self.mean: Batch = None

    def add(self, arguments: Batch) -> None:
        if self.mean is None:
            self.mean, self._spread = arguments + 0.0, FIRST_SPREAD * self._radius
            self._least_spread = LEAST_SPREAD * self._radius + FLOOR
        else:
            change = BLEND * (arguments - self.mean)
            self.mean += change
            self._spread = (1 - BLEND) * self._spread + self._xp.abs(change)
        self.gain: Batch = 1 / (self._spread + self._least_spread)  # it turns a distance into the share of a step

    def climb_multipliers(self, multipliers: Batch, middle: Batch, sizes: Batch, rate: float) -> None:
        """A positive multiplier answers to the upper end and a negative one to the lower. Between, it stays at 0."""
        xp, offcentre = self._xp, self.mean - middle
        scale = rate * (sizes + xp.ones_like(sizes[:, 0]) @ sizes / len(sizes))
        up = xp.clip((offcentre - self._radius) * self.gain, -1.0, 1.0) * scale + multipliers
        down = xp.clip((offcentre + self._radius) * self.gain, -1.0, 1.0) * scale + multipliers
        multipliers[:] = (up + xp.abs(up) + (down - xp.abs(down))) * 0.5  # max(up, 0) + min(down, 0)


class _RelaxedActivations(Relaxed):
    def __init__(self, device: Device, table: list[MaybeZero], lower_steps: int) -> None:
        self._xp = device.xp
        self._middle: Batch = table[0]
        self._radius: Batch = table[1]
        self._gaps, lines = table[_GAPS], list(zip(table[4::2], table[5::2], strict=True))
        self._fans = lines[: lower_steps + 1], lines[lower_steps + 1 :]
        self._arguments = RunningMean(device, self._radius)

    def _places(self, parameters: Batch) -> list[Batch]:
        count = len(self._middle)
        return [parameters[count : 2 * count], parameters[-count:]]

    def _line(self, side: int, place: Batch) -> tuple[MaybeZero, MaybeZero]:
        (slope, offset), *steps = self._fans[side]
        for number, (turn, rise) in enumerate(steps):
            share = place if len(steps) == 1 else self._xp.clip(place - number, 0.0, 1.0)
            slope, offset = _plus(slope, _times(turn, share)), _plus(offset, _times(rise, share))
        return slope, offset

    def pull(self, coefficients: Batch, parameters: Batch) -> tuple[Batch, Batch]:
        xp, multipliers = self._xp, parameters[: len(self._middle)]
        lines = [self._line(side, place) for side, place in enumerate(self._places(parameters))]
        self._sizes, self._is_lower = xp.abs(coefficients), xp.astype(coefficients > 0, coefficients.dtype)
        self._is_upper = 1 - self._is_lower
        self._slope, self._offset = (
            _plus(_times(lower, self._is_lower), _times(upper, self._is_upper))
            for lower, upper in zip(*lines, strict=True)
        )
        loss = multipliers * self._middle
        loss += xp.abs(multipliers) * self._radius
        terms = -loss if self._offset is None else coefficients * self._offset - loss
        return _plus(_times(self._slope, coefficients), multipliers), terms

    def push(self, arguments: Batch) -> Batch:
        self._arguments.add(arguments)
        outputs = _plus(_times(self._slope, arguments), self._offset)
        return 0 * arguments if outputs is None else outputs

    def _rise(self, side: int, place: Batch) -> MaybeZero:
        """How fast the line rises at the mean argument as its place moves on, in units of the argument."""
        xp, steps, total = self._xp, self._fans[side][1:], None
        for number, (turn, rise) in enumerate(steps):
            own = _plus(_times(turn, self._arguments.mean), rise)
            if len(steps) > 1 and own is not None and turn is not None:
                own *= xp.astype(xp.abs(place - (number + 0.5)) <= 0.5, own.dtype) / (xp.abs(turn) + 1e-12)
            total = _plus(total, own)
        return total

    def climb(self, parameters: Batch, rate: float) -> None:
        xp, gain = self._xp, self._arguments.gain
        places = self._places(parameters)
        for side, (sign, is_used) in enumerate([(1, self._is_lower), (-1, self._is_upper)]):
            place = places[side]
            if (rise := self._rise(side, place)) is not None:
                end = float(len(self._fans[side]) - 1)
                step = xp.clip(rise * gain, -1.0, 1.0) * is_used
                place[:] = xp.clip(place + sign * rate * end * step, 0.0, end)
        self._arguments.climb_multipliers(parameters[: len(self._middle)], self._middle, self._sizes, rate)

    def advice(self) -> tuple[Batch, Batch]:
        xp, (below, above) = self._xp, (0 * self._radius if gap is None else gap for gap in self._gaps)
        costs = self._sizes * (below * self._is_lower + above * self._is_upper) + TIE_BREAK * (below + above)
        is_settled = xp.astype(below < 0, costs.dtype)
        return xp.abs(costs) * (1 - is_settled) - is_settled, self._arguments.mean


@dataclass(frozen=True, eq=False)
class OpenMaxima(OpenUnits):
    """The state marks the candidates that may win. Each has a multiplier for its being at most the maximum."""

    possible: Mask
    low: Floats
    high: Floats
    gamma: float

    @cached_property
    def root(self) -> tuple[Array, Array]:
        return self.possible.ravel().astype(np.uint8), np.zeros(self.possible.size)

    def _table(self, units: Indices | slice, phases: Mask) -> list[Floats]:
        """The planes below and above, the latter's offset, and how far apart they are; -1 for a settled unit."""
        low, high = self.low[units], self.high[units]
        slopes, offset = Maximum.upper_plane(low, high, phases)
        favourite = np.arange(phases.shape[1]) == np.where(phases, low + high, -np.inf).argmax(axis=1)[:, None]
        gap = np.abs(((slopes - favourite) * (low / 2 + high / 2)).sum(axis=1) + offset)
        return [favourite.astype(float), slopes, offset, np.where(phases.sum(axis=1) > 1, gap, -1)]

    @cached_property
    def _root_table(self) -> list[Floats]:
        return self._table(slice(None), self.possible)

    def relaxed(self, states: Array, device: Device, dtypes: tuple[str, ...]) -> list[Relaxed]:
        phases = states.reshape(len(states), *self.possible.shape).astype(bool)
        columns, units = np.nonzero((phases != self.possible).any(axis=2))
        tables = [np.repeat(part[..., None], len(states), axis=-1) for part in self._root_table]
        for table, own in zip(tables, self._table(units, phases[columns, units]), strict=True):
            table[units, ..., columns] = own
        noise = 4 * self.gamma * np.maximum(-self.low, self.high).sum(axis=1, keepdims=True) + TINY
        return [_RelaxedMaxima(device, *(device.put(each, dtype) for each in (*tables, noise))) for dtype in dtypes]

    def split(self, states: Array, units: Indices, hints: Array) -> None:
        """Candidates go to the two halves by turns, from the one that the hint names down."""
        rows, size = np.arange(len(units))[:, None], self.possible.shape[1]
        middles = np.where(np.arange(size) == hints[:, None], np.inf, self.low[units] + self.high[units])
        cells = units[:, None] * size + np.argsort(-middles, axis=1)
        is_odd = np.cumsum(states[0, rows, cells], axis=1) % 2 == 1
        states[0, rows, cells] &= ~is_odd
        states[1, rows, cells] &= is_odd

    def phases(self, state: Array) -> Mask:
        return state.reshape(self.possible.shape).astype(bool)

    def opposites(self) -> Indices:
        return np.full(self.possible.size, -1)


class _RelaxedMaxima(Relaxed):
    def __init__(self, device: Device, below: Batch, above: Batch, offset: Batch, gap: Batch, noise: Batch) -> None:
        self._xp, self._above, self._turn, self._offset = device.xp, above, below - above, offset
        self._gap, self._noise = gap, noise
        self._excess: MaybeZero = None

    def pull(self, coefficients: Batch, parameters: Batch) -> tuple[Batch, Batch]:
        xp, multipliers = self._xp, self._xp.reshape(parameters, self._above.shape)
        total, self._coefficients = xp.sum(multipliers, axis=1), coefficients + 0.0
        rest = coefficients - total
        is_lower = xp.astype(rest > 0, rest.dtype)
        self._plane, self._height = self._above + is_lower[:, None] * self._turn, (1 - is_lower) * self._offset
        terms = rest * self._height - self._noise * (xp.abs(coefficients) + 2 * total)
        return xp.reshape(multipliers + rest[:, None] * self._plane, parameters.shape), terms

    def push(self, arguments: Batch) -> Batch:
        xp, candidates = self._xp, self._xp.reshape(arguments, self._above.shape)
        outputs = xp.sum(self._plane * candidates, axis=1) + self._height
        excess = candidates - outputs[:, None]
        if self._excess is None:
            self._excess, self._spread = excess, xp.abs(excess)
        self._excess = self._excess + BLEND * (excess - self._excess)
        self._spread = self._spread + BLEND / 4 * (xp.abs(excess) - self._spread)
        return outputs

    def climb(self, parameters: Batch, rate: float) -> None:
        xp, sizes = self._xp, self._xp.abs(self._coefficients)
        scale = (sizes + xp.mean(sizes, axis=0))[:, None] * (rate / self._above.shape[1])
        moved = parameters + xp.reshape(scale * self._excess / (self._spread + FLOOR), parameters.shape)
        parameters[:] = (moved + xp.abs(moved)) * 0.5  # max(moved, 0)

    def advice(self) -> tuple[Batch, Batch]:
        xp, coefficients = self._xp, self._coefficients
        weights = xp.where(coefficients > 0, 0.1 * coefficients, -coefficients) + 1e-9
        best = xp.astype(xp.argmax(self._excess, axis=1), weights.dtype)
        return xp.where(self._gap < 0, self._gap, self._gap * weights), best
