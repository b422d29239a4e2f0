"""The elementwise work of an ascent by compiled loops. They give what `stepper.py` and `open_units.py` give.

Importing this module loads Numba.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from relucid.bounding import open_units
from relucid.bounding.device import Batch, Device
from relucid.bounding.open_units import OpenUnits, Relaxed
from relucid.bounding.stepper import Stepper
from relucid.core.arrays import Array
from relucid.kernels import ascent, lanes
from relucid.kernels.convolution import aligned

_LANES = lanes.BYTES // 4  # of float32


def _checked(batch: Array, like: Array) -> Array:
    """The loops check nothing, so this does: the batch is a table of lanes, as wide as another batch or a total."""
    assert batch.flags.c_contiguous and batch.shape[1] == like.shape[-1] and batch.shape[1] % _LANES == 0
    return batch


@dataclass(frozen=True)
class CompiledStepper(Stepper):
    def width_for(self, count: int) -> int:
        return count + -count % _LANES

    def relaxed(self, units: OpenUnits, states: Array, dtypes: tuple[str, ...]) -> list[Relaxed]:
        table = units.hinge_table
        if table is None:
            return super().relaxed(units, states, dtypes)
        is_changed, count = (states != units.root[0]).view(np.int8), len(table)
        splits = (is_changed[:, :count] - is_changed[:, count:]).T
        return [_RelaxedHinges(table.astype(dtype), splits) for dtype in dtypes]

    def add_constants(self, bias: Batch, error: Batch, coefficients: Batch, total: Batch) -> None:
        ascent.add_constants(bias, error, _checked(coefficients, total), total)

    def add_bias(self, bias: Batch, sums: Batch) -> None:
        ascent.add_bias(bias, _checked(sums, sums))

    def lowest_corner(self, slopes: Batch) -> tuple[Batch, Batch]:
        fall = np.zeros(slopes.shape[1], slopes.dtype)
        ascent.move_to_corner(_checked(slopes, fall), fall)
        return fall, slopes

    def copy_columns(self, is_copied: Batch, source: Batch, target: Batch) -> None:
        ascent.copy_columns(is_copied.astype(source.dtype), _checked(source, is_copied), _checked(target, is_copied))


class _RelaxedHinges(Relaxed):
    """It works in place. In float32 no proof needs the single terms, so `pull` gives only their sum."""

    def __init__(self, table: Array, splits: Array) -> None:
        (count, width), self._table = splits.shape, table
        memory = aligned(4 * count, width, table.dtype).reshape(4, count, width)
        self._splits, self._given, self._means, self._spreads = memory
        self._splits[:] = splits
        self._terms = np.empty((1 if table.dtype == np.float32 else count, width), table.dtype)
        self._blend = 1.0

    def pull(self, coefficients: Batch, parameters: Batch) -> tuple[Batch, Batch]:
        self._state = self._table, self._splits, _checked(parameters, self._splits), self._given
        ascent.pull_hinges(*self._state, _checked(coefficients, parameters), self._terms)
        return coefficients, self._terms

    def push(self, arguments: Batch) -> Batch:
        batches = _checked(arguments, self._splits), self._means, self._spreads
        ascent.push_hinges(*self._state, *batches, self._blend, open_units.FIRST_SPREAD)
        self._blend = open_units.BLEND
        return arguments

    def climb(self, parameters: Batch, rate: float) -> None:
        """The parameters are those that `pull` was given."""
        ascent.climb_hinges(*self._state, self._means, self._spreads, rate, open_units.LEAST_SPREAD, open_units.FLOOR)

    def advice(self) -> tuple[Batch, Batch]:
        costs = np.empty_like(self._given)
        ascent.price_hinges(self._table, self._splits, self._given, costs, open_units.TIE_BREAK)
        return costs, self._means


def load_loops() -> None:
    """Compile them, or load them from the cache."""
    stepper = CompiledStepper(Device())
    for dtype in ("float32", "float64"):
        batch, parameters, row = np.zeros((1, _LANES), dtype), np.zeros((2, _LANES), dtype), np.zeros(1, dtype)
        hinges = _RelaxedHinges(np.ones((1, 3, 10), dtype), batch)
        hinges.pull(batch, parameters)
        stepper.add_constants(row, row, batch, stepper.lowest_corner(batch)[0])
        if dtype == "float32":
            stepper.add_bias(row, hinges.push(batch))
            stepper.copy_columns(batch[0] > 0, parameters, parameters)
            hinges.climb(parameters, 0.0)
            hinges.advice()
