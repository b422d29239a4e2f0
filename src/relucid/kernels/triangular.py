"""Back-substitution (CROWN) on a network in triangular form, 16 rows at a time.

The *variables* are the inputs, the constant 1, and then the ReLUs' outputs in order. Row j of the matrix is the
argument of ReLU j as a linear function of the variables before it, and the last rows are the margins. Removing a
ReLU that has become stable gives a smaller system of the same form, so small boxes are cheap whatever the network.

`noise[j]` bounds how far row j is from the true value, plus the rounding of any one pass through the row.

When two networks are compared, a ReLU of the second may have a *twin* in the first. A substitution *in step* writes
it as its twin plus a line in the difference of their arguments, so that the twin's coefficient all but cancels.
"""

from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Floats, Indices, Mask
from relucid.kernels.cache import routine
from relucid.kernels.curves import Curves, apply_curve, inlined, line_below, slopes_between
from relucid.kernels.lanes import (
    WIDTH,
    absolute,
    add,
    any_nonzero,
    load,
    multiply,
    multiply_add,
    splat,
    splat_at,
    store,
    where_positive,
)

BLOCK = 4  # columns that are accumulated together; the first ReLU and the row length are multiples of it
HALF = WIDTH // 2
LARGEST = 1e140  # magnitudes stay below this, so that UNDERFLOW covers all that underflow can lose
UNDERFLOW = 1e-160
SLOPE, OFFSET = range(2)  # the last axis of `Scratch.lines`


class System(NamedTuple):
    matrix: Floats  # flat, `stride` to a row
    stride: int
    first: int  # the first ReLU
    size: int  # the number of variables; the margins' rows follow
    noise: Floats
    level: Indices  # rows of one level do not depend on each other
    reach: Indices  # the first ReLU that a row depends on
    curve: Indices  # -1 for a true ReLU; a curve's unit has its number in `Curves` here, and is never stable
    twin: Indices  # -1, or a unit of the same kind on an earlier level


class Scratch(NamedTuple):
    live: Indices  # the rows that a substitution has passed through
    through: Floats  # lanes: the multiple of each live row
    coefficients: Floats  # lanes: of each variable
    offset: Floats  # lanes: row 0 is the constant term with the error taken off, row 1 the error, row 2 a bound
    lower_slope: Floats  # lanes
    lower_offset: Floats
    upper_slope: Floats
    upper_offset: Floats
    magnitude: Floats
    sensitivity: Floats  # [ReLU, input]: the share of the ReLU's range that is due to each input
    values: Floats  # lanes: of each variable and margin, in a forward pass
    kept: Indices
    is_in_step: Mask
    lines: Floats  # [ReLU, below or above, slope or offset]: a line that bounds the ReLU minus its twin
    shared: Floats  # lanes: the coefficient that each ReLU passed to its twin
    carried: Floats  # lanes: row 2j is owed to variable j and row 2j + 1 to its argument; zero between substitutions
    gamma: float
    curves: Curves


@routine
def substitute(system: System, top: int, targets: int, work: Scratch, in_step: bool) -> None:
    """A linear lower bound on the combination of rows that the first `targets` entries of `live` and `through` give.

    They depend on no variable from `top` on. Each variable's coefficient is left as it was when its turn came.
    """
    matrix, stride, live, through, coefficients = (
        system.matrix,
        system.stride,
        work.live,
        work.through,
        work.coefficients,
    )
    carried, lines = work.carried, work.lines
    constant = error = splat(0.0)
    for entry in range(targets):
        error = multiply_add(absolute(load(through, entry)), system.noise[live[entry]], error)
    begin, usable, end = 0, targets, targets  # the live rows from `begin` to `usable` can have entries in a block
    for block in range((top - 1) // BLOCK * BLOCK, -1, -BLOCK):
        if block < system.first:
            begin, usable = 0, end
        else:
            while usable < end and system.level[live[usable]] > system.level[block]:
                usable += 1
            while begin < usable and system.reach[live[begin]] >= block + BLOCK:
                begin += 1
        a0 = a1 = a2 = a3 = splat(0.0)
        for entry in range(np.uintp(begin), np.uintp(usable)):
            multiple, at = load(through, entry), live[entry] * stride + block
            a0 = multiply_add(splat_at(matrix, at), multiple, a0)
            a1 = multiply_add(splat_at(matrix, at + 1), multiple, a1)
            a2 = multiply_add(splat_at(matrix, at + 2), multiple, a2)
            a3 = multiply_add(splat_at(matrix, at + 3), multiple, a3)
        store(coefficients, block, a0)
        store(coefficients, block + 1, a1)
        store(coefficients, block + 2, a2)
        store(coefficients, block + 3, a3)
        for j in range(min(block + BLOCK, top) - 1, max(block, system.first) - 1, -1):
            a, multiple = load(coefficients, j), splat(0.0)
            if in_step:
                a, multiple = add(a, load(carried, 2 * j)), load(carried, 2 * j + 1)
                store(carried, 2 * j, 0.0)
                store(carried, 2 * j + 1, 0.0)
                if work.is_in_step[j]:
                    along = multiply(a, where_positive(a, lines[j, 0, SLOPE], lines[j, 1, SLOPE]))
                    offset, at = where_positive(a, lines[j, 0, OFFSET], lines[j, 1, OFFSET]), 2 * system.twin[j]
                    constant = multiply_add(a, offset, constant)
                    store(carried, at, add(load(carried, at), a))
                    store(carried, at + 1, multiply_add(along, -1.0, load(carried, at + 1)))
                    store(work.shared, j, a)
                    a, multiple = splat(0.0), add(multiple, along)
                store(coefficients, j, a)
            slope = where_positive(a, load(work.lower_slope, j), splat_at(work.upper_slope, j))
            multiple = multiply_add(a, slope, multiple)
            constant = multiply_add(
                a, where_positive(a, splat_at(work.lower_offset, j), splat_at(work.upper_offset, j)), constant
            )
            if any_nonzero(multiple):
                error = multiply_add(absolute(multiple), splat_at(system.noise, j), error)
                live[end] = j
                store(through, end, multiple)
                end += 1
                for k in range(block, j):
                    store(
                        coefficients, k, multiply_add(splat_at(matrix, j * stride + k), multiple, load(coefficients, k))
                    )
    error = multiply_add(error, 1 + work.gamma, UNDERFLOW)
    store(work.offset, 0, multiply_add(error, -1.0, constant))
    store(work.offset, 1, error)


@routine
def concretise(first: int, low: Floats, high: Floats, work: Scratch) -> None:
    """The least value over the box of the last substitution's linear bounds."""
    total = load(work.offset, 0)
    for k in range(first):
        a = load(work.coefficients, k)
        total = multiply_add(a, where_positive(a, splat_at(low, k), splat_at(high, k)), total)
    store(work.offset, 2, total)


@routine
def trusted(bound: float) -> float:
    """A lower bound that overflowed proves nothing."""
    return bound if abs(bound) < LARGEST else -np.inf


@routine
def target_rows(targets: int, work: Scratch) -> None:
    """Give each of the first rows in `live` a lane of its own."""
    for entry in range(targets):
        store(work.through, entry, 0.0)
        work.through[entry, entry] = 1.0


@routine
def is_unstable(system: System, j: int, low: Floats, high: Floats) -> bool:
    return low[j] < 0 < high[j] or system.curve[j] >= 0


@inlined
def _relax_curve(j: int, curve: int, low: float, high: float, work: Scratch) -> None:
    lower = upper = (0.0, -np.inf)  # `upper` is below the negated curve
    if high - low < np.inf:
        for side in range(2):  # one call, so that it is compiled once
            lower, upper = upper, line_below(work.curves, curve + side, low, high, work.gamma)
    store(work.lower_slope, j, lower[0])
    work.lower_offset[j], work.upper_slope[j], work.upper_offset[j] = lower[1], -upper[0], -upper[1]
    depth, height = -min(lower[0] * low, lower[0] * high) - lower[1], -min(upper[0] * low, upper[0] * high) - upper[1]
    work.magnitude[j] = max(depth, height) if high - low < np.inf else np.inf


@routine
def relax(j: int, low: float, high: float, work: Scratch) -> None:
    work.lower_offset[j] = 0.0
    slope, offset = (1.0 if high > 0 else 0.0), 0.0
    store(work.lower_slope, j, 1.0 if high > 0 and high > -low else 0.0)
    if low < 0 < high:
        slope = high / (high - low)
        offset = max(-slope * low, (1 - slope) * high) * (1 + work.gamma) + UNDERFLOW
        if not high - low < np.inf:
            slope, offset = 0.0, np.inf
    work.upper_slope[j], work.upper_offset[j], work.magnitude[j] = slope, offset, max(high, 0.0)


@routine
def weigh_row(matrix: Floats, start: int, length: int, work: Scratch) -> float:
    total = 0.0
    for k in range(length):
        if matrix[start + k] != 0:
            total += abs(matrix[start + k]) * work.magnitude[k]
    return total * (1 + work.gamma) + UNDERFLOW if total < LARGEST else np.inf


@routine
def bound_relus(system: System, slack: Floats, low: Floats, high: Floats, inputs: int, work: Scratch) -> int:
    """Tighten `low` and `high` for each ReLU that is still unstable, and return how many remain so.

    A `slack` that is not empty has the matrix's layout and holds the error of each entry; it sets the rows' noise.
    """
    for k in range(system.first):
        work.magnitude[k] = max(abs(low[k]), abs(high[k]))
    unstable, top, targets = 0, system.first, 0
    for j in range(system.first, system.size):
        if system.level[j] != system.level[top]:
            top = j
        if len(slack):
            system.noise[j] = weigh_row(slack, j * system.stride, top, work)
        if is_unstable(system, j, low, high):
            work.live[targets] = j
            targets += 1
        else:
            relax(j, low[j], high[j], work)
        ends_level = j + 1 == system.size or system.level[j + 1] != system.level[j]
        if targets == HALF or (targets and ends_level):
            unstable += _bound_targets(system, top, targets, low, high, inputs, work)
            targets = 0
        if ends_level:
            _bound_differences(system, top, j + 1, low, high, work)
    if len(slack):
        for j in range(system.size, len(slack) // system.stride):
            system.noise[j] = weigh_row(slack, j * system.stride, system.size, work)
    return unstable


@routine
def _bound_both_ways(
    system: System, top: int, targets: int, low: Floats, high: Floats, work: Scratch, in_step: bool
) -> None:
    """Bound each target row, or with `in_step` that row minus its twin's, and HALF lanes later its negation."""
    target_rows(targets, work)
    for lane in range(targets):
        work.through[lane, lane + HALF] = -1.0
        if in_step:
            at = 2 * system.twin[work.live[lane]] + 1
            work.carried[at, lane], work.carried[at, lane + HALF] = -1.0, 1.0
    substitute(system, top, targets, work, in_step)
    concretise(system.first, low, high, work)


@routine
def _bound_differences(system: System, top: int, stop: int, low: Floats, high: Floats, work: Scratch) -> None:
    """Fill `lines` for one level. Beside a stable twin, a ReLU's own slack is within their difference already."""
    targets = 0
    for j in range(top, stop):
        work.is_in_step[j] = False
        if system.twin[j] >= 0 and is_unstable(system, j, low, high) and is_unstable(system, system.twin[j], low, high):
            work.live[targets] = j
            targets += 1
        if targets == HALF or (targets and j + 1 == stop):
            _bound_both_ways(system, top, targets, low, high, work, True)
            for lane in range(targets):
                least, most = trusted(work.offset[2, lane]), -trusted(work.offset[2, lane + HALF])
                _relax_difference(system, work.live[lane], least, most, low, high, work)
            targets = 0


@routine
def _relax_difference(
    system: System, j: int, least: float, most: float, low: Floats, high: Floats, work: Scratch
) -> None:
    """f(z + d) - f(z) is d times a slope of f. That has a concave bound below and a convex one above: take chords."""
    twin, flattest, steepest = system.twin[j], 0.0, 1.0
    start, end = min(low[j], low[twin]), max(high[j], high[twin])
    if system.curve[j] >= 0:
        flattest, steepest = slopes_between(work.curves, system.curve[j], start, end)
    # This pays for rounding in what is carried to the twin, in the ends of d and in the lines.
    sizes = max(1.0, steepest, -flattest) * (abs(start) + abs(end) + abs(least) + abs(most)) + work.magnitude[twin]
    error = 4 * work.gamma * sizes + UNDERFLOW
    work.is_in_step[j] = error < LARGEST
    for side in range(2):
        left, right = least, most
        if system.curve[j] < 0:  # no more of d counts than takes one ReLU's argument from its kink to an end
            left, right = (-high[twin], -low[twin]) if side == 0 else (low[j], high[j])
            left, right = max(left, least), min(right, most)
        left, right = min(left, 0.0), max(right, 0.0)
        rise = (steepest - flattest) * (right / (right - left) if right > left else 0.0)
        sign, slope = (-1.0, steepest - rise) if side == 0 else (1.0, flattest + rise)
        gap = 0.0
        for d in (left, right):
            gap = max(gap, sign * (flattest - slope) * d, sign * (steepest - slope) * d)
        work.lines[j, side, SLOPE], work.lines[j, side, OFFSET] = slope, sign * (gap + error)


@routine
def _bound_targets(
    system: System, top: int, targets: int, low: Floats, high: Floats, inputs: int, work: Scratch
) -> int:
    _bound_both_ways(system, top, targets, low, high, work, False)
    unstable = 0
    for lane in range(targets):
        j = work.live[lane]
        low[j] = max(low[j], trusted(work.offset[2, lane]))
        high[j] = min(high[j], -trusted(work.offset[2, lane + HALF]))
        if system.curve[j] >= 0:
            _relax_curve(j, system.curve[j], low[j], high[j], work)
        else:
            relax(j, low[j], high[j], work)
        if is_unstable(system, j, low, high):
            unstable += 1
            total = UNDERFLOW
            for k in range(inputs):
                share = (abs(work.coefficients[k, lane]) + abs(work.coefficients[k, lane + HALF])) * (high[k] - low[k])
                work.sensitivity[j, k] = share
                total += share
            for k in range(inputs):
                work.sensitivity[j, k] *= 1 / total
    return unstable


@routine
def remove_stable(old: System, new: System, margins: int, low: Floats, high: Floats, work: Scratch) -> None:
    """Fill `new` with the ReLUs of `old` that are unstable, and move their bounds to match."""
    kept, rows = work.kept, 0
    for j in range(old.size + margins):
        is_relu = old.first <= j < old.size
        if not is_relu or is_unstable(old, j, low, high):
            kept[rows] = j
            rows += 1
            if is_relu:  # with both slopes zero, substitution leaves it standing as a variable
                store(work.lower_slope, j, 0.0)
                work.lower_offset[j] = work.upper_slope[j] = work.upper_offset[j] = 0.0
    for j in range(new.first, new.size):
        low[j], high[j], work.magnitude[j] = low[kept[j]], high[kept[j]], work.magnitude[kept[j]]
        new.level[j], new.curve[j] = old.level[kept[j]], old.curve[kept[j]]
        new.twin[j] = -1
        if old.twin[kept[j]] >= 0:
            for k in range(new.first, j):
                if kept[k] == old.twin[kept[j]]:
                    new.twin[j] = k
    for start in range(new.first, rows, WIDTH):
        targets = min(WIDTH, rows - start)
        for lane in range(targets):
            work.live[lane] = kept[start + lane]
        target_rows(targets, work)
        substitute(old, min(kept[start + targets - 1], old.size), targets, work, False)
        for lane in range(targets):
            j = start + lane
            length = min(j, new.size)
            new.reach[j] = length
            for k in range(new.stride):
                new.matrix[j * new.stride + k] = work.coefficients[kept[k], lane] if k < length else 0.0
            for k in range(new.first, length):
                if new.matrix[j * new.stride + k] != 0:
                    new.reach[j] = k
                    break
            new.noise[j] = work.offset[1, lane] + work.gamma * weigh_row(new.matrix, j * new.stride, length, work)


@routine
def evaluate(system: System, margins: int, work: Scratch) -> None:
    """Complete `values` from its input rows."""
    stop = system.first
    for j in range(system.first, system.size + margins):
        if j >= system.size or system.level[j] != system.level[stop]:
            stop = min(j, system.size)
        at = j * system.stride
        a0 = a1 = a2 = a3 = splat(0.0)
        block = 0
        while block < stop:
            a0 = multiply_add(splat_at(system.matrix, at + block), load(work.values, block), a0)
            a1 = multiply_add(splat_at(system.matrix, at + block + 1), load(work.values, block + 1), a1)
            a2 = multiply_add(splat_at(system.matrix, at + block + 2), load(work.values, block + 2), a2)
            a3 = multiply_add(splat_at(system.matrix, at + block + 3), load(work.values, block + 3), a3)
            block += BLOCK
            if block == system.first:
                block = max(block, system.reach[j] // BLOCK * BLOCK)
        total = add(add(a0, a1), add(a2, a3))
        is_relu = j < system.size and system.curve[j] < 0
        store(work.values, j, where_positive(total, total, 0.0) if is_relu else total)
        if j < system.size and not is_relu:
            apply_curve(work.curves, system.curve[j], work.values, j)
