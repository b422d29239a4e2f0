"""Branch and bound on one layer of ReLUs, depth first, with every node's own intervals for the units.

The margin is at least `constant + linear . x + outer . relu(z)`, for x in [-1, 1]^n and z near `weights x + bias`. Any
multipliers on z give a plane below it. Only where that plane is at most the level can a witness be, so each unit's
interval is narrowed to that corner of the box (as in Clip-and-Verify). That tightens the relaxations, and so the next
plane. Only units with a negative outer weight are narrowed and split, since the margin is convex in the others.

Every inner loop adds to a whole row, because the compiler may not reorder a sum to make it quick.
"""

from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.kernels.cache import kernel, routine

# Rows of `ShallowStack.units`, and of `ShallowScratch.units`.
LOW, HIGH, MULTIPLIER = 0, 1, 2
_LEAST, _MOST, _ARGUMENT, _END, _RISE, _PRICE, _BEST_PRICE = range(7)  # the last has a row for each end
GOES_ON, ENDED = -1, -2  # events; any other is twice the unit that is split, plus 1 if its active half comes next


class ShallowMargin(NamedTuple):
    """The first `concave` units are those whose outer weight is negative."""

    weights: Floats  # [unit, input]
    transposed: Floats
    bias: Floats
    error: Floats  # [unit]: how far z is from `weights x + bias`, plus the rounding of any sum with that
    outer: Floats
    linear: Floats
    constant: float  # less the rounding of any sum with it, `linear` or `outer`
    concave: int
    gamma: float


class Pacing(NamedTuple):
    """How hard each node is worked. None of it bears on soundness."""

    rounds: int  # of an ascent and a narrowing
    leaf_rounds: int  # the same, once nothing is left to split
    steps: int  # in an ascent
    prices: int  # that are tried for each end of an interval
    input_step: float
    unit_steps: Floats
    first_prices: Floats  # [unit]: to be divided by the size of the plane's slopes


class ShallowStack(NamedTuple):
    """The open nodes, with the newest last."""

    units: Floats  # [node, row, unit]
    points: Floats  # [node, input]: where its relaxation is about least
    shares: Floats
    bounds: Floats


class ShallowScratch(NamedTuple):
    units: Floats  # [row, unit]
    slopes: Floats  # [input]
    best_point: Floats  # [input]: the one with the least margin in a turn

    # For a certificate, or else with no rows. A round has a column to spare, each unit's multiplier, and the prices
    # that narrowed the lower ends, and negated those for the upper ends.
    rounds: Floats
    events: Indices  # what followed each round
    logged: Indices  # one number: the rounds of this turn

    @staticmethod
    def of(margin: ShallowMargin, rounds: int = 0) -> "ShallowScratch":
        units, inputs = margin.weights.shape
        log = np.ones((rounds, 1 + units + 2 * margin.concave)), np.zeros(rounds, np.intp), np.zeros(1, np.intp)
        return ShallowScratch(np.zeros((_BEST_PRICE + 2, units)), np.zeros(inputs), np.zeros(inputs), *log)


@routine
def _add_rows(start: Floats, matrix: Floats, factors: Floats, total: Floats) -> None:
    """`total = start + factors @ matrix`."""
    for column in range(len(total)):
        total[column] = start[column]
    whole = len(factors) - len(factors) % 4
    for row in range(0, whole, 4):
        a, b, c, d = factors[row], factors[row + 1], factors[row + 2], factors[row + 3]
        for k in range(len(total)):
            total[k] += (a * matrix[row, k] + b * matrix[row + 1, k]) + (
                c * matrix[row + 2, k] + d * matrix[row + 3, k]
            )
    for row in range(whole, len(factors)):
        for k in range(len(total)):
            total[k] += factors[row] * matrix[row, k]


@routine
def _ascend(margin: ShallowMargin, pacing: Pacing, units: Floats, point: Floats, scratch: ShallowScratch) -> None:
    """Steps of Chambolle and Pock's method on the node's LP. They leave the plane's slopes in `scratch`."""
    low, high, multipliers, slopes = units[LOW], units[HIGH], units[MULTIPLIER], scratch.slopes
    least, most, arguments = scratch.units[_LEAST], scratch.units[_MOST], scratch.units[_ARGUMENT]
    for unit in range(len(low)):  # the multipliers that do not rest on an end of the interval
        top, bottom, outer = max(high[unit], 0.0), min(low[unit], 0.0), margin.outer[unit]
        chord = outer * top / (top - bottom + 1e-300)
        is_free = outer > 0 and bottom < 0 < top
        least[unit], most[unit] = (0.0, outer) if is_free else (chord, chord)
    for step in range(pacing.steps + 1):
        if step:
            for i in range(len(point)):
                moved = min(max(point[i] - pacing.input_step * slopes[i], -1.0), 1.0)
                slopes[i], point[i] = 2 * moved - point[i], moved
        _add_rows(margin.bias, margin.transposed, slopes if step else point, arguments)
        for unit in range(len(low)):
            rate = pacing.unit_steps[unit]
            raised = multipliers[unit] + rate * arguments[unit]
            clipped = min(max(raised, least[unit]), most[unit])
            multipliers[unit] = min(max(clipped, raised - rate * high[unit]), raised - rate * low[unit])
        _add_rows(margin.linear, margin.weights, multipliers, slopes)


@routine
def _plane_offset(margin: ShallowMargin, units: Floats) -> float:
    """With the slopes that the multipliers give, it makes a plane that is below the margin in all of the node."""
    total = margin.constant
    for unit in range(units.shape[1]):
        low, high, multiplier, outer = units[LOW, unit], units[HIGH, unit], units[MULTIPLIER, unit], margin.outer[unit]
        least = min(outer * max(low, 0.0) - multiplier * low, outer * max(high, 0.0) - multiplier * high)
        if low < 0 < high:
            least = min(least, 0.0)
        total += least + multiplier * margin.bias[unit] - abs(multiplier) * margin.error[unit]
    return total


@routine
def _narrow(
    margin: ShallowMargin, pacing: Pacing, units: Floats, excess: float, size: float, scratch: ShallowScratch
) -> bool:
    """Narrow the intervals to where `excess + slopes . x <= 0`, and say whether one has become empty.

    There, z is at least z plus any price times that sum. The price is found by bisection. `size` is the slopes' 1-norm.
    """
    count, slopes = margin.concave, scratch.slopes
    ends, rises, prices = scratch.units[_END], scratch.units[_RISE], scratch.units[_PRICE]
    rounding = margin.gamma * (abs(excess) + size)
    for side, sign in ((LOW, 1.0), (HIGH, -1.0)):
        own, best, factor = units[side], scratch.units[_BEST_PRICE + side], 4.0
        for unit in range(count):
            prices[unit], best[unit] = pacing.first_prices[unit] / size, 0.0
        for _ in range(pacing.prices):
            for unit in range(count):
                ends[unit] = sign * margin.bias[unit] - margin.error[unit] + prices[unit] * (excess - rounding)
                rises[unit] = excess
            for i in range(len(slopes)):
                slope, weights = slopes[i], margin.transposed[i]
                for unit in range(count):
                    joint = sign * weights[unit] + prices[unit] * slope
                    ends[unit] -= abs(joint)
                    rises[unit] -= slope if joint > 0 else -slope
            for unit in range(count):
                best[unit] = sign * prices[unit] if ends[unit] > sign * own[unit] else best[unit]
                own[unit] = sign * ends[unit] if ends[unit] > sign * own[unit] else own[unit]
                prices[unit] *= factor if rises[unit] > 0 else 1 / factor
            factor = np.sqrt(factor)
    is_empty = False
    for unit in range(count):
        is_empty |= units[LOW, unit] > units[HIGH, unit]
    return is_empty


@routine
def _costliest(margin: ShallowMargin, units: Floats) -> int:
    """The open unit whose chord can be furthest from it, or -1 if none is open."""
    chosen, most = -1, -1.0
    for unit in range(margin.concave):
        low, high = units[LOW, unit], units[HIGH, unit]
        cost = margin.outer[unit] * low * high / (high - low)
        if low < 0 < high and cost > most:
            chosen, most = unit, cost
    return chosen


@routine
def _log_round(margin: ShallowMargin, units: Floats, scratch: ShallowScratch) -> None:
    row, count = scratch.rounds[scratch.logged[0]], units.shape[1]
    for unit in range(count):
        row[1 + unit] = units[MULTIPLIER, unit]
    for side in (LOW, HIGH):
        for unit in range(margin.concave):
            row[1 + count + side * margin.concave + unit] = scratch.units[_BEST_PRICE + side, unit]
    scratch.events[scratch.logged[0]] = GOES_ON
    scratch.logged[0] += 1


@routine
def _log_event(event: int, scratch: ShallowScratch) -> None:
    if len(scratch.events):
        scratch.events[scratch.logged[0] - 1] = event


@routine
def _bound(
    margin: ShallowMargin, pacing: Pacing, stack: ShallowStack, top: int, level: float, scratch: ShallowScratch
) -> float:
    """A lower bound on the margin wherever in the node that is not above the level."""
    units, bound = stack.units[top], stack.bounds[top]
    for done in range(pacing.leaf_rounds):
        if done >= pacing.rounds and _costliest(margin, units) >= 0:
            break
        _ascend(margin, pacing, units, stack.points[top], scratch)
        offset, size = _plane_offset(margin, units), 1e-100
        for slope in scratch.slopes:
            size += abs(slope)
        least = offset - size * (1 + margin.gamma) - margin.gamma * abs(offset)
        if least > bound:
            bound = least
        is_closed = bound > level or _narrow(margin, pacing, units, offset - level, size, scratch)
        if len(scratch.events):
            _log_round(margin, units, scratch)
        if is_closed:
            return np.inf
    return bound


@routine
def _value_at(margin: ShallowMargin, point: Floats, scratch: ShallowScratch) -> float:
    arguments, value = scratch.units[_ARGUMENT], margin.constant
    _add_rows(margin.bias, margin.transposed, point, arguments)
    for unit in range(len(arguments)):
        value += margin.outer[unit] * max(arguments[unit], 0.0)
    for i in range(len(point)):
        value += margin.linear[i] * point[i]
    return value


@kernel
def explore_shallow(
    margin: ShallowMargin,
    pacing: Pacing,
    stack: ShallowStack,
    count: int,
    level: float,
    turn: int,
    scratch: ShallowScratch,
) -> tuple[int, int, float, bool]:
    """Work on up to `turn` nodes of a stack of `count`. It needs room for one more than there are concave units.

    This gives the new count, the nodes visited, the share settled, and whether the newest node is an open leaf.
    """
    visited, settled, least_value = 0, 0.0, np.inf
    scratch.logged[0] = 0
    while count and visited < turn:
        if 0 < len(scratch.events) < scratch.logged[0] + pacing.leaf_rounds:
            break
        top, visited = count - 1, visited + 1
        stack.bounds[top] = _bound(margin, pacing, stack, top, level, scratch)
        _log_event(ENDED, scratch)
        if stack.bounds[top] > level:
            count, settled = top, settled + stack.shares[top]
            continue
        value = _value_at(margin, stack.points[top], scratch)
        if value < least_value:
            least_value = value
            for i in range(len(scratch.best_point)):
                scratch.best_point[i] = stack.points[top, i]
        split = _costliest(margin, stack.units[top])
        if split < 0:
            return count, visited, settled, True
        stack.shares[top] /= 2
        stack.shares[count], stack.bounds[count] = stack.shares[top], stack.bounds[top]
        for row in range(stack.units.shape[1]):
            for unit in range(stack.units.shape[2]):
                stack.units[count, row, unit] = stack.units[top, row, unit]
        for i in range(stack.points.shape[1]):
            stack.points[count, i] = stack.points[top, i]
        # The half that has the relaxation's point goes first, since a witness is likelier there.
        is_active = scratch.units[_ARGUMENT, split] > 0
        stack.units[count if is_active else top, LOW, split] = 0
        stack.units[top if is_active else count, HIGH, split] = 0
        _log_event(2 * split + is_active, scratch)
        count += 1
    return count, visited, settled, False


def load_kernel() -> None:
    """Compile it, or load it from the cache."""
    row, table = np.zeros(1), np.zeros((1, 1))
    margin = ShallowMargin(table, table, row, row, row, row, 0.0, 0, 0.0)
    stack = ShallowStack(np.zeros((1, 3, 1)), table, row, row)
    explore_shallow(margin, Pacing(0, 0, 0, 0, 0.0, row, row), stack, 0, 0.0, 0, ShallowScratch.of(margin))
