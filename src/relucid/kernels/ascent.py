"""The elementwise work of dual ascent, each step in one loop. `bounding/compiled.py` says what the results mean.

A batch is a table of lanes, [row, column]. A *hinge* is a unit with two phases, one line above it and a fan of two
below. Its `table` is [unit, 3, field]: the fields on its whole interval, on its first phase and on its second. Its
`splits` are a batch that has 0, -1 or 1 for those three.
"""

from typing import Any

from relucid.core.arrays import Array
from relucid.kernels import lanes
from relucid.kernels.cache import kernel, routine
from relucid.kernels.lanes import (
    absolute,
    add,
    any_nonzero,
    clip,
    divide,
    load,
    multiply,
    multiply_add,
    splat_at,
    store,
    subtract,
    where_positive,
    zeros_for,
)

# The fields. The lower line's slope and offset grow by the turn and the rise along the fan.
_MIDDLE, _RADIUS, _GAP_BELOW, _GAP_ABOVE, _SLOPE, _OFFSET, _TURN, _RISE, _UPPER_SLOPE, _UPPER_OFFSET = range(10)
_FIELDS = 10


@routine
def _lanes_per_row(batch: Array) -> int:
    return batch.shape[1] * batch.itemsize // lanes.BYTES


@routine
def _field(table: Array, unit: int, number: int, split: Any, has_splits: bool) -> Any:
    place = 3 * _FIELDS * unit + number
    whole = splat_at(table, place)
    if not has_splits:
        return whole
    half = where_positive(split, splat_at(table, place + 2 * _FIELDS), splat_at(table, place + _FIELDS))
    return where_positive(absolute(split), half, whole)


@routine
def _line_part(table: Array, unit: int, first: int, split: Any, has_splits: bool, coefficient: Any, place: Any) -> Any:
    """The slope or the offset, as `first` says, of the line that bounds a unit times its coefficient from below."""
    along = _field(table, unit, first + _TURN - _SLOPE, split, has_splits)
    lower = multiply_add(along, place, _field(table, unit, first, split, has_splits))
    return where_positive(coefficient, lower, _field(table, unit, first + _UPPER_SLOPE - _SLOPE, split, has_splits))


@kernel
def pull_hinges(table: Array, splits: Array, parameters: Array, given: Array, batch: Array, terms: Array) -> None:
    """Replace `batch` by the coefficients on the arguments, and keep it in `given`.

    `terms` gets a row for each unit, or if it has only one, their sum.
    """
    units, step = len(batch), _lanes_per_row(batch)
    for strip in range(step):
        total = zeros_for(batch)
        for unit in range(units):
            cell = unit * step + strip
            split, coefficient = load(splits, cell), load(batch, cell)
            has_splits, place = any_nonzero(split), load(parameters, units * step + cell)
            multiplier = load(parameters, cell)
            slope = _line_part(table, unit, _SLOPE, split, has_splits, coefficient, place)
            store(given, cell, coefficient)
            store(batch, cell, multiply_add(slope, coefficient, multiplier))
            loss = multiply(multiplier, _field(table, unit, _MIDDLE, split, has_splits))
            loss = multiply_add(absolute(multiplier), _field(table, unit, _RADIUS, split, has_splits), loss)
            offset = _line_part(table, unit, _OFFSET, split, has_splits, coefficient, place)
            term = subtract(multiply(coefficient, offset), loss)
            total = add(total, term)
            if len(terms) > 1:
                store(terms, cell, term)
        if len(terms) == 1:
            store(terms, strip, total)


@kernel
def push_hinges(
    table: Array, splits: Array, parameters: Array, given: Array, batch: Array, means: Array, spreads: Array,
    blend: float, first_spread: float,
) -> None:  # fmt: skip
    """Replace the arguments in `batch` by the outputs, and follow them. A `blend` of 1 starts the running means."""
    units, step = len(batch), _lanes_per_row(batch)
    for unit in range(units):
        for cell in range(unit * step, (unit + 1) * step):
            split, coefficient, argument = load(splits, cell), load(given, cell), load(batch, cell)
            has_splits, place = any_nonzero(split), load(parameters, units * step + cell)
            if blend == 1:
                store(means, cell, argument)
                store(spreads, cell, multiply(_field(table, unit, _RADIUS, split, has_splits), first_spread))
            else:
                change = multiply(subtract(argument, load(means, cell)), blend)
                store(means, cell, add(load(means, cell), change))
                store(spreads, cell, multiply_add(load(spreads, cell), 1 - blend, absolute(change)))
            slope = _line_part(table, unit, _SLOPE, split, has_splits, coefficient, place)
            offset = _line_part(table, unit, _OFFSET, split, has_splits, coefficient, place)
            store(batch, cell, multiply_add(slope, argument, offset))


@kernel
def climb_hinges(
    table: Array, splits: Array, parameters: Array, given: Array, means: Array, spreads: Array,
    rate: float, least_spread: float, floor: float,
) -> None:  # fmt: skip
    units, step = len(given), _lanes_per_row(given)
    for strip in range(step):
        typical = zeros_for(given)
        for unit in range(units):
            typical = add(typical, absolute(load(given, unit * step + strip)))
        typical = multiply(typical, 1 / units)
        for unit in range(units):
            cell = unit * step + strip
            split, coefficient, mean = load(splits, cell), load(given, cell), load(means, cell)
            has_splits = any_nonzero(split)
            radius = _field(table, unit, _RADIUS, split, has_splits)
            gain = divide(1.0, add(multiply_add(radius, least_spread, floor), load(spreads, cell)))
            turn = _field(table, unit, _TURN, split, has_splits)
            rise = multiply_add(turn, mean, _field(table, unit, _RISE, split, has_splits))
            move = where_positive(coefficient, clip(multiply(rise, gain), -1.0, 1.0), 0.0)
            place = multiply_add(move, rate, load(parameters, units * step + cell))
            store(parameters, units * step + cell, clip(place, 0.0, 1.0))
            offcentre = subtract(mean, _field(table, unit, _MIDDLE, split, has_splits))
            scale, multiplier = multiply(add(absolute(coefficient), typical), rate), load(parameters, cell)
            up = multiply_add(clip(multiply(subtract(offcentre, radius), gain), -1.0, 1.0), scale, multiplier)
            down = multiply_add(clip(multiply(add(offcentre, radius), gain), -1.0, 1.0), scale, multiplier)
            store(parameters, cell, where_positive(up, up, where_positive(down, 0.0, down)))


@kernel
def price_hinges(table: Array, splits: Array, given: Array, costs: Array, tie_break: float) -> None:
    step = _lanes_per_row(given)
    for unit in range(len(given)):
        below = splat_at(table, 3 * _FIELDS * unit + _GAP_BELOW)
        above = splat_at(table, 3 * _FIELDS * unit + _GAP_ABOVE)
        for cell in range(unit * step, (unit + 1) * step):
            coefficient, least = load(given, cell), multiply(add(below, above), tie_break)
            cost = multiply_add(absolute(coefficient), where_positive(coefficient, below, above), least)
            store(costs, cell, where_positive(absolute(load(splits, cell)), -1.0, cost))


@kernel
def add_constants(bias: Array, error: Array, batch: Array, total: Array) -> None:
    """`total += bias @ batch - error @ abs(batch)`"""
    step = _lanes_per_row(batch)
    for strip in range(step):
        gain = loss = zeros_for(batch)
        for row in range(len(batch)):
            x = load(batch, row * step + strip)
            gain = multiply_add(splat_at(bias, row), x, gain)
            loss = multiply_add(splat_at(error, row), absolute(x), loss)
        store(total, strip, add(load(total, strip), subtract(gain, loss)))


@kernel
def add_bias(bias: Array, batch: Array) -> None:
    step = _lanes_per_row(batch)
    for row in range(len(batch)):
        for cell in range(row * step, (row + 1) * step):
            store(batch, cell, add(load(batch, cell), splat_at(bias, row)))


@kernel
def move_to_corner(batch: Array, total: Array) -> None:
    """Add the sizes of each column to `total`, and replace each entry by the opposite of its sign."""
    step = _lanes_per_row(batch)
    for row in range(len(batch)):
        for strip in range(step):
            x = load(batch, row * step + strip)
            store(total, strip, add(load(total, strip), absolute(x)))
            store(batch, row * step + strip, clip(multiply(x, -1e30), -1.0, 1.0))


@kernel
def copy_columns(marks: Array, source: Array, target: Array) -> None:
    """Copy the columns whose mark is positive."""
    step = _lanes_per_row(source)
    for row in range(len(source)):
        for strip in range(step):
            cell = row * step + strip
            store(target, cell, where_positive(load(marks, strip), load(source, cell), load(target, cell)))
