"""The loops on tiles of rows, other than a convolution. `convolution.py` says what tiles are; a row is one of lanes."""

from __future__ import annotations

import numpy as np

from relucid.core.arrays import Array
from relucid.kernels.cache import kernel
from relucid.kernels.lanes import absolute, add, load, multiply, multiply_add, store, total, where_positive, zeros_for

LONGEST_SUM = 256  # that `add_losses` makes in the rows' own type


@kernel
def scale(
    starts: Array, elements: Array, values: Array, factors: Array, new_starts: Array, new_elements: Array, new: Array
) -> None:
    """Multiply positive values by `factors[element, 0]` and the rest by `[element, 1]`. Two zeros drop the row."""
    count = 0
    for tile in range(len(starts) - 1):
        for row in range(starts[tile], starts[tile + 1]):
            element = elements[np.uintp(row)]
            if_positive, otherwise = factors[np.uintp(element), 0], factors[np.uintp(element), 1]
            x = load(values, row)
            store(new, count, multiply(x, where_positive(x, if_positive, otherwise)))
            new_elements[np.uintp(count)] = element
            count += (if_positive != 0) | (otherwise != 0)  # a branch here would be mispredicted half of the time
        new_starts[tile + 1] = count


@kernel
def add_losses(starts: Array, elements: Array, values: Array, gaps: Array, scratch: Array, losses: Array) -> None:
    """Add to `losses`, [tile, lane], the positive values times `gaps[element, 0]` and the rest times `[element, 1]`."""
    for tile in range(len(starts) - 1):
        for first in range(starts[tile], starts[tile + 1], LONGEST_SUM):
            loss = zeros_for(values)
            for row in range(first, min(first + LONGEST_SUM, starts[tile + 1])):
                x, element = load(values, row), np.uintp(elements[np.uintp(row)])
                loss = multiply_add(x, where_positive(x, gaps[element, 0], gaps[element, 1]), loss)
            store(scratch, 0, loss)
            for lane in range(values.shape[1]):
                losses[tile, lane] += scratch[0, lane]


@kernel
def add_sizes(elements: Array, values: Array, sizes: Array) -> None:
    """Add to `sizes[element]` the absolute values of that element's rows."""
    for row in range(len(elements)):
        sizes[np.uintp(elements[row])] += total(absolute(load(values, row)))


@kernel
def number_targets(
    starts: Array, elements: Array, entry_starts: Array, entry_targets: Array,
    slots: Array, new_starts: Array, new_elements: Array, places: Array,
) -> None:  # fmt: skip
    """Give a row to each element that a tile's entries lead to. `places` gets that row, for each entry of each row.

    `slots` has a number for each target, and starts at -1.
    """
    count = done = 0
    for tile in range(len(starts) - 1):
        for row in range(starts[tile], starts[tile + 1]):
            element = np.uintp(elements[np.uintp(row)])
            for entry in range(entry_starts[element], entry_starts[element + np.uintp(1)]):
                target = np.uintp(entry_targets[np.uintp(entry)])
                if slots[target] < new_starts[tile]:
                    slots[target], new_elements[np.uintp(count)] = count, target
                    count += 1
                places[np.uintp(done)] = slots[target]
                done += 1
        new_starts[tile + 1] = count


@kernel
def scatter(elements: Array, values: Array, entry_starts: Array, factors: Array, places: Array, new: Array) -> None:
    """Add each row to its entries' `places`, times their `factors` as in `scale`. New rows are first met in order."""
    count = done = 0
    for row in range(len(elements)):
        x, element = load(values, row), np.uintp(elements[row])
        for entry in range(entry_starts[element], entry_starts[element + np.uintp(1)]):
            place = places[np.uintp(done)]
            part = multiply(x, where_positive(x, factors[np.uintp(entry), 0], factors[np.uintp(entry), 1]))
            if place == count:
                count += 1
            else:
                part = add(part, load(new, place))
            store(new, place, part)
            done += 1


@kernel
def add_tiles(
    starts: Array, elements: Array, values: Array, other_starts: Array, other_elements: Array, others: Array,
    slots: Array, new_starts: Array, new_elements: Array, new: Array,
) -> None:  # fmt: skip
    """The sum of two lists of tiles. `slots` has a number for each element, and starts at -1."""
    count = 0
    for tile in range(len(starts) - 1):
        for row in range(starts[tile], starts[tile + 1]):
            element = elements[np.uintp(row)]
            slots[np.uintp(element)], new_elements[np.uintp(count)] = count, element
            store(new, count, load(values, row))
            count += 1
        for row in range(other_starts[tile], other_starts[tile + 1]):
            element = other_elements[np.uintp(row)]
            slot = slots[np.uintp(element)]
            if slot >= new_starts[tile]:
                store(new, slot, add(load(new, slot), load(others, row)))
            else:
                new_elements[np.uintp(count)] = element
                store(new, count, load(others, row))
                count += 1
        new_starts[tile + 1] = count
