"""Lower bounds on batches of subproblems, improved by ascent on slopes and multipliers (alpha,beta-CROWN).

Any slopes and multipliers give a sound bound, so the ascent runs in float32, and one float64 pass then proves the bound
of the best that it found. The gradient needs no autodiff: it is read off a forward pass through the very planes that
the backward pass chose.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from relucid.bounding.blocks import load_products
from relucid.bounding.cones import Cone
from relucid.bounding.device import Batch, Device
from relucid.bounding.folding import FoldedNetwork, Layer
from relucid.bounding.open_products import OpenProducts
from relucid.bounding.open_units import OpenUnits, Relaxed
from relucid.bounding.stepper import Stepper
from relucid.bounding.subproblems import Improved, Pull, Subproblems
from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.errors import Undecided
from relucid.core.rounding import gamma, lower_or_unknown
from relucid.core.tensors import is_out_of_memory

_QUICK, _PRECISE = "float32", "float64"
_CHOICES = 4
_BYTES_PER_VARIABLE, _BYTES_PER_PARAMETER = 32, 160  # of working memory, in each column
_QUICK_ERROR = 1e-5  # about how far a float32 bound is off
_COMPILED_COLUMNS = 32  # compiled loops pad a batch to a multiple of this,
_LEAST_COMPILED_COLUMNS = 4  # so NumPy is as quick on fewer than these
_SAVED_PER_LAYER, _SAVED_PER_PARAMETER = 1e-4, 4e-9  # about the seconds that they save in a step; the latter per column


class Effort(NamedTuple):
    """The steps of an ascent. Its rate is multiplied by `decay` after each."""

    steps: int
    rate: float
    decay: float


FROM_SCRATCH, THOROUGH, FROM_PARENT = Effort(10, 0.5, 0.85), Effort(30, 0.4, 0.92), Effort(4, 0.33, 0.97)
IN_A_STALL = Effort(8, 0.3, 0.92), Effort(16, 0.3, 0.9), Effort(32, 0.4, 0.92)  # ever longer ones
POLISH = Effort(4, 0.05, 1.0)  # from parameters that are tuned already


class _Best(NamedTuple):
    """What an ascent has found, on the device."""

    parameters: Batch
    weights: Batch
    inputs: Batch  # the variables at which each column's last relaxation was least


class _LayerUnits(NamedTuple):
    """A layer's open units, and where they are among those of all layers."""

    units: OpenUnits
    numbers: slice
    state: slice
    parameters: slice


class Dual:
    """The Lagrangian dual of a folded network that ends in the layer `last`.

    With `optimises_weights`, the bound is on the largest element of `last`, and the weights are optimised too.
    """

    def __init__(
        self, folded: FoldedNetwork | Cone, last: Layer, device: Device, optimises_weights: bool = False
    ) -> None:
        self._layers, self._device = [*folded.layers, last], device
        self._optimises_weights = optimises_weights and len(last.bias) > 1
        self._inputs, self._underflow = folded.inputs, folded.underflow
        self._widths = np.diff(folded.starts).tolist()
        self._parts: dict[int, _LayerUnits] = {}  # by the layer's number
        ends = [0, 0, 0]  # of the units, the state and the parameters so far
        states, parameters = [np.zeros(0, np.uint8)], [np.zeros(0)]
        for number, layer in enumerate(folded.layers, 1):
            if layer.units:
                starts, counts = ends, (layer.units.choice_count, *map(len, layer.units.root))
                ends = [start + count for start, count in zip(starts, counts, strict=True)]
                self._parts[number] = _LayerUnits(layer.units, *map(slice, starts, ends))
                states.append(layer.units.root[0])
                parameters.append(layer.units.root[1])
        self.unit_count, self.root_state = ends[0], np.concatenate(states)
        self._root_parameters = np.concatenate(parameters, dtype=np.float32)
        scratch = max((block.column_cost for layer in self._layers for _, block in layer.blocks), default=0)
        self._column_bytes = _BYTES_PER_VARIABLE * sum(self._widths) + _BYTES_PER_PARAMETER * ends[2] + 8 * scratch + 1
        self._most_columns = sys.maxsize  # until a batch runs out of memory

    def batch_size(self, memory: int) -> int:
        """A power of two, and at least 2, of subproblems that suit the device and so many bytes."""
        size = min(self._device.batch_size(self._column_bytes), memory // 4 // self._column_bytes)
        return 1 << max(min(size, self._most_columns).bit_length() - 1, 1)

    def roots(self, weights: Floats, bound: Floats) -> Subproblems:
        """A subproblem with no splits for each row of `weights`, whose `bound` is known already."""
        count = len(bound)
        states, parameters = (np.tile(row, (count, 1)) for row in (self.root_state, self._root_parameters))
        advice = np.full((count, _CHOICES), -1), np.zeros((count, _CHOICES), np.float32)
        return Subproblems(states, parameters, weights.astype(np.float32), np.ones(count), bound, *advice)

    def phases(self, state: Array, root: dict[int, Mask]) -> dict[int, Mask]:
        """Each nonlinear node's phases in one subproblem."""
        phases = dict(root)
        for units, _, entries, _ in self._parts.values():
            if (left := units.phases(state[entries])) is not None:
                phases[units.node] = root[units.node].copy()
                phases[units.node][units.positions] = left
        return phases

    @property
    def open_units(self) -> list[tuple[OpenUnits, slice]]:
        """Those of each layer, with their entries in a state."""
        return [(part.units, part.state) for part in self._parts.values()]

    def multipliers(self, improved: Improved, rows: Indices) -> Floats:
        """[row, ...]: in the proofs of these rows, what each layer's units passed to their arguments, and any tilts."""
        parts = [np.zeros((len(rows), 0))]
        for number, (units, _, _, parameters) in self._parts.items():
            parts.append(self._device.get(improved.pulls[number].on_arguments)[:, rows].T)
            if isinstance(units, OpenProducts):
                parts.append(improved.subproblems.parameters[rows, parameters][:, units.choice_count :])
        return np.hstack(parts)

    def opposites(self) -> Indices:
        own = ((part.units.opposites(), part.state.start) for part in self._parts.values())
        return np.concatenate([np.zeros(0, np.intp), *(np.where(each < 0, -1, each + start) for each, start in own)])

    def release_costs(self, improved: Improved, rows: Indices, entries: Indices) -> Floats:
        """At most how much each row's `proved` falls if one entry of its state goes back to the root's."""
        costs = np.empty(len(rows))
        for number, (units, _, state, _) in self._parts.items():
            if len(own := np.flatnonzero((state.start <= entries) & (entries < state.stop))):
                pull = Pull(*map(self._device.get, improved.pulls[number]))
                costs[own] = units.release_costs(entries[own] - state.start, rows[own], pull)
        return costs

    def split(self, parents: Subproblems, choice: Indices | int = 0) -> Subproblems:
        """Split each parent on one of its `choices`. The result has all first halves, then all second halves."""
        rows = np.arange(len(parents))
        children = parents.take(np.tile(rows, 2))
        units, hints = parents.choices[rows, choice], parents.hints[rows, choice]
        states = children.states.reshape(2, len(parents), -1)
        for part in self._parts.values():
            if len(own := np.flatnonzero((part.numbers.start <= units) & (units < part.numbers.stop))):
                halves = states[:, own, part.state]
                part.units.split(halves, units[own] - part.numbers.start, hints[own])
                states[:, own, part.state] = halves
        return replace(children, share=children.share / 2)

    def improve(self, batch: Subproblems, effort: Effort, level: float, budget: Budget) -> Improved:
        """Raise the bounds until all are above `level`, or the effort is spent.

        A batch that runs out of memory is done in halves, and no later one is larger than those.
        """
        parts, done = list[Improved](), 0
        while done < len(batch):
            some = batch.take(slice(done, done + min(self._most_columns, len(batch))))
            try:
                improved = self._improve_at_once(some, effort, level, budget)
                parts.append(improved if len(some) == len(batch) else self._on_host(improved))
                done += len(some)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if len(some) == 1:
                    raise Undecided("there is not enough memory to bound even one subproblem") from None
                self._most_columns = (len(some) + 1) // 2
        return parts[0] if len(parts) == 1 else Improved.concatenate(parts)

    def _on_host(self, improved: Improved) -> Improved:
        """A copy that holds no memory on the device, and no columns beyond its subproblems."""
        count = len(improved.proved)
        pulls = {
            number: Pull(*(self._device.get(each)[:, :count] for each in pull))
            for number, pull in improved.pulls.items()
        }
        return improved._replace(pulls=pulls)

    def _improve_at_once(self, batch: Subproblems, effort: Effort, level: float, budget: Budget) -> Improved:
        device, xp, count = self._device, self._device.xp, len(batch)
        stepper = self._stepper(count, effort, budget)
        width = stepper.width_for(count)
        padded = batch if width == count else batch.take(np.arange(width) % count)
        quick, precise = dict[int, Relaxed](), dict[int, Relaxed]()
        for number, (units, _, state, _) in self._parts.items():
            quick[number], precise[number] = stepper.relaxed(units, padded.states[:, state], (_QUICK, _PRECISE))
        best = self._ascend(padded, quick, stepper, effort, level, budget)
        pulls: dict[int, Pull] = {}
        weights, parameters = (xp.astype(each, xp.float64) for each in (best.weights, best.parameters))
        total, slopes = self._pull(weights, parameters, precise, stepper, _PRECISE, pulls)
        proved = device.get(total - self._inputs.descent(slopes, stepper)[0])[:count] - self._underflow
        weights, parameters = (device.get(each).T[:count] for each in (best.weights, best.parameters))
        if self._optimises_weights:  # rounding keeps the total weight from being 1
            proved = (proved - gamma(weights.shape[1]) * np.abs(proved)) / weights.sum(axis=1, dtype=float)
        proved = lower_or_unknown(proved)
        bound = np.maximum(proved, batch.bound)
        subproblems = Subproblems(batch.states, parameters, weights, batch.share, bound, *self._advice(quick, count))
        return Improved(subproblems, self._inputs.point(device.get(best.inputs[:, int(bound.argmin())])), proved, pulls)

    def _stepper(self, count: int, effort: Effort, budget: Budget) -> Stepper:
        device, has_room = self._device, budget.fits(_COMPILED_COLUMNS * self._column_bytes)
        saved = _SAVED_PER_LAYER * len(self._parts) + _SAVED_PER_PARAMETER * len(self._root_parameters) * count
        may_compile = device.is_host and count >= _LEAST_COMPILED_COLUMNS and has_room
        if may_compile and device.savings.justify_loading(saved * effort.steps):
            from relucid.bounding.compiled import CompiledStepper

            return CompiledStepper(device)
        return Stepper(device)

    def _ascend(
        self,
        batch: Subproblems,
        relaxed: dict[int, Relaxed],
        stepper: Stepper,
        effort: Effort,
        level: float,
        budget: Budget,
    ) -> _Best:
        """The steps in float32. A GPU takes them all, since asking whether it may stop would make it stand still."""
        device, xp = self._device, self._device.xp
        parameters, weights = device.put(batch.parameters.T, _QUICK), device.put(batch.weights.T, _QUICK)
        best, best_weights = 0 * parameters, weights
        highest = device.put(np.full(len(batch), -np.inf), _QUICK)
        for step in range(effort.steps):
            budget.check()
            total, slopes = self._pull(weights, parameters, relaxed, stepper, _QUICK)
            fall, inputs = self._inputs.descent(slopes, stepper)
            is_better = (total - fall > highest) | (step == 0)
            highest = xp.where(is_better, total - fall, highest)
            best_weights = xp.where(is_better, weights, best_weights)
            stepper.copy_columns(is_better, parameters, best)
            if step and (step == effort.steps - 1 or (device.is_host and (highest > level + _QUICK_ERROR).all())):
                break
            last, rate = self._push(inputs, relaxed, stepper), effort.rate * effort.decay**step
            for number, own in relaxed.items():
                own.climb(parameters[self._parts[number].parameters], rate)
            if self._optimises_weights:
                last = last - xp.sum(last * weights, axis=0)
                weights = xp.clip(weights + 0.5 * rate * last / (xp.max(xp.abs(last), axis=0) + 1e-30), 0.0, 1.0)
                weights = weights / xp.sum(weights, axis=0)
        is_finite = xp.isfinite(highest) & xp.isfinite(xp.ones_like(best[:, :1]).T @ best)[0]
        if not bool(xp.all(is_finite)):  # float32 overflowed
            best, best_weights = device.put(batch.parameters.T, _QUICK), device.put(batch.weights.T, _QUICK)
        return _Best(best, best_weights, inputs)

    def _advice(self, relaxed: dict[int, Relaxed], count: int) -> tuple[Indices, Array]:
        """Each subproblem's `choices` and `hints`: its units, ranked by what their relaxations cost.

        A unit that cannot be split, or is chosen already, costs -1. Column 0 is a dummy that costs -0.5, so it wins
        once no unit is left, and is returned as -1.
        """
        rows, choices = np.arange(count), np.empty((count, _CHOICES), np.intp)
        costs, hints = np.full((2, count, 1 + self.unit_count), -0.5, np.float32)
        for number, own in relaxed.items():
            numbers = self._parts[number].numbers
            costs[:, 1:][:, numbers], hints[:, 1:][:, numbers] = (
                self._device.get(each).T[:count] for each in own.advice()
            )
        for rank in range(_CHOICES):
            choices[:, rank] = costs.argmax(axis=1)
            costs[rows, choices[:, rank]], costs[:, 0] = -1, -0.5
        choices[np.isnan(costs).any(axis=1) | np.isnan(hints).any(axis=1)] = 0
        return choices - 1, np.take_along_axis(hints, choices, axis=1)

    def _pull(
        self,
        weights: Batch,
        parameters: Batch,
        relaxed: dict[int, Relaxed],
        stepper: Stepper,
        dtype: str,
        record: dict[int, Pull] | None = None,
    ) -> tuple[Batch, Batch]:
        """The backward pass: the constant of a lower bound, and its slopes on the inputs."""
        device, xp, pending, total = self._device, self._device.xp, {len(self._layers): weights}, 0 * weights[0]

        def arrived(number: int) -> Batch:
            return pending.pop(number) if number in pending else self._zeros(self._widths[number], weights)

        for number in range(len(self._layers), 0, -1):
            coefficients = arrived(number)
            if part := self._parts.get(number):
                own = coefficients[: len(part.units.positions)]
                given = None if record is None else own + 0.0
                pulled, terms = relaxed[number].pull(own, parameters[part.parameters])
                total += terms[0] if len(terms) == 1 else xp.ones_like(terms[:, 0]) @ terms
                if record is not None:
                    record[number] = Pull(given, pulled, terms)
                if len(pulled) == len(own):
                    own[:] = pulled
                else:
                    coefficients = pulled
            blocks, bias, error = self._layers[number - 1].on(device, dtype)
            stepper.add_constants(bias, error, coefficients, total)
            for source, _, transpose in blocks:
                if source in pending:
                    pending[source] += transpose @ coefficients
                else:
                    pending[source] = transpose @ coefficients
        return total, arrived(0)

    def _push(self, inputs: Batch, relaxed: dict[int, Relaxed], stepper: Stepper) -> Batch:
        """The forward pass, on the planes that `_pull` chose. The last layer needs `optimises_weights`."""
        values = [inputs]
        for number, layer in enumerate(self._layers if self._optimises_weights else self._layers[:-1], 1):
            blocks, bias, _ = layer.on(self._device, _QUICK)
            products = [matrix @ values[source] for source, matrix, _ in blocks]
            sums = products.pop() if products else self._zeros(len(bias), inputs)
            for other in products:
                sums += other
            stepper.add_bias(bias, sums)
            if part := self._parts.get(number):
                if len(sums) == self._widths[number]:
                    sums[: len(part.units.positions)] = relaxed[number].push(sums[: len(part.units.positions)])
                else:
                    sums = relaxed[number].push(sums)
            values.append(sums)
        return values[-1]

    def _zeros(self, rows: int, like: Batch) -> Batch:
        return self._device.xp.zeros((rows, like.shape[1]), dtype=like.dtype, device=like.device)


def load_kernels() -> None:
    """Compile all the loops that an ascent may use, or load them from the cache."""
    from relucid.bounding.compiled import load_loops

    load_products()
    load_loops()
