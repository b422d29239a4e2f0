"""Simulated annealing on single inputs, with the first layers of a network updated only where a move changes them."""

from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Array
from relucid.kernels.cache import kernel, routine


class LinkedUnits(NamedTuple):
    """The inputs and then some layers of units, all in one numbering. Each layer reads only earlier ones.

    Attributes:
        firsts: [layer + 1]: the number of each layer's first unit, and then the count of all. Layer 0 is the inputs.
        layers: [unit]: the layer of each.
        link_starts, targets, weights: A matrix in compressed columns, from each unit's value to others' arguments.
    """

    firsts: Array
    layers: Array
    link_starts: Array
    targets: Array
    weights: Array


class StepTables(NamedTuple):
    """Each layer's function, as its `values`, [layer, cell], on cells of equal width from the layer's origin on."""

    origins: Array
    cells_per_unit: Array
    values: Array


class Moves(NamedTuple):
    """Move k shifts the input `inputs[k]` by `shifts[k]`, and is taken if the cost rises by at most `allowances[k]`."""

    inputs: Array
    shifts: Array
    allowances: Array


class AnnealingScratch(NamedTuple):
    """The units that a move reaches: those of a layer are in `queue` from the layer's first number up to its end."""

    queue: Array
    ends: Array
    is_queued: Array
    shifts: Array  # of each unit's argument

    @staticmethod
    def of(units: LinkedUnits) -> "AnnealingScratch":
        count = len(units.layers)
        queue, shifts = np.zeros(count, np.int32), np.zeros(count, np.float32)
        return AnnealingScratch(queue, units.firsts[:-1].copy(), np.zeros(count, np.bool_), shifts)


@routine
def _value(tables: StepTables, layer: int, argument: float) -> float:
    place = (argument - tables.origins[layer]) * tables.cells_per_unit[layer]
    if not place > 0:  # NaN must not become an index
        return tables.values[layer, 0]
    return tables.values[layer, int(min(place, tables.values.shape[1] - 1))]


@routine
def _follow(
    units: LinkedUnits, tables: StepTables, arguments: Array, costs: Array, scratch: AnnealingScratch
) -> tuple[float, int]:
    """Pass the queued shifts through all layers. The result is the rise in cost, and the number of links followed."""
    queue, ends, is_queued, shifts = scratch
    rise, work = 0.0, 0
    for layer in range(len(ends)):
        for place in range(units.firsts[layer], ends[layer]):
            unit = queue[place]
            change = shifts[unit]
            if layer:
                change = _value(tables, layer, arguments[unit] + change) - _value(tables, layer, arguments[unit])
            if change != 0:
                rise += costs[unit] * change
                work += units.link_starts[unit + 1] - units.link_starts[unit]
                for link in range(units.link_starts[unit], units.link_starts[unit + 1]):
                    target = units.targets[link]
                    shifts[target] += units.weights[link] * change
                    if not is_queued[target]:
                        is_queued[target] = True
                        queue[ends[units.layers[target]]] = target
                        ends[units.layers[target]] += 1
    return rise, work


@kernel
def anneal(
    units: LinkedUnits,
    tables: StepTables,
    arguments: Array,
    costs: Array,
    box: Array,
    moves: Moves,
    most_work: int,
    scratch: AnnealingScratch,
) -> tuple[int, float]:
    """Try moves in turn, until so many links have been followed. The cost is `costs` times the units' values.

    `arguments` is [unit], begins with the inputs, and is changed in place. `box` is [end, input]. The result is the
    number of moves that were tried, and the sum of the sizes of their effects on the cost.
    """
    queue, ends, is_queued, shifts = scratch
    tried, work, effects = 0, 0, 0.0
    while tried < len(moves.inputs) and work < most_work:
        moved, shift = moves.inputs[tried], moves.shifts[tried]
        low, high, start = box[0, moved], box[1, moved], arguments[moved]
        if (start >= high and shift > 0) or (start <= low and shift < 0):
            shift = -shift
        queue[0], ends[0], shifts[moved] = moved, 1, min(max(start + shift, low), high) - start
        rise, links = _follow(units, tables, arguments, costs, scratch)
        is_taken = rise <= moves.allowances[tried]
        for layer in range(len(ends)):
            for place in range(units.firsts[layer], ends[layer]):
                unit = queue[place]
                if is_taken:
                    arguments[unit] += shifts[unit]
                shifts[unit], is_queued[unit] = 0, False
            ends[layer] = units.firsts[layer]
        tried, work, effects = tried + 1, work + links, effects + abs(rise)
    return tried, effects


def load_kernel() -> None:
    """Compile it, or load it from the cache."""
    numbers, row, table = np.zeros(1, np.int32), np.zeros(1, np.float32), np.zeros((1, 1), np.float32)
    units = LinkedUnits(numbers, numbers, numbers, numbers, row)
    anneal(units, StepTables(row, row, table), row, row, table, Moves(numbers, row, row), 0, AnnealingScratch.of(units))
