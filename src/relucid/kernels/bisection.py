"""Depth-first input bisection on a triangular system, for a bounded amount of work. It is sound, and leaves open
what it cannot settle.
"""

from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.kernels.cache import kernel, routine
from relucid.kernels.goal import Goal, clip_box, goal_value
from relucid.kernels.lanes import WIDTH, absolute, add, load, multiply, multiply_add, store, where_positive
from relucid.kernels.triangular import (
    BLOCK,
    OFFSET,
    Scratch,
    System,
    bound_relus,
    concretise,
    evaluate,
    is_unstable,
    remove_stable,
    substitute,
    trusted,
)

PAUSED, CANDIDATE, STUCK = range(3)  # why `explore` returned
SHARE, BOUND, SCORE = range(3)  # the columns of `Stack.facts`
SYSTEM, UNSTABLE, STALL, NUMBER = range(4)  # the columns of `Stack.state`

SHRINK = 0.8  # a smaller system is made when no more than this share of the ReLUs is left
_LINEAR_GAIN = 0.05  # splitting mends the slack of relaxations; an input's own slope mostly breaks ties
_FEW_RELUS = 12  # with so few, a box that splitting does not simplify is better left to the LP
_LONGEST_STALL = 60  # splits in a row that leave every ReLU unstable
_WITHIN_ROUNDING = 4  # times the error term


class Systems(NamedTuple):
    """System 0 is the whole network; each later one holds inside one box of the one before."""

    arena: Floats  # all the matrices
    slack: Floats  # of system 0
    start: Indices
    size: Indices
    noise: Floats
    level: Indices
    reach: Indices
    curve: Indices
    twin: Indices
    inputs: int
    first: int


class Stack(NamedTuple):
    """Open boxes. A row of `low` and `high` bounds the inputs and then the ReLUs' arguments."""

    low: Floats
    high: Floats
    facts: Floats  # the share of the region; a lower bound on the goal; the least value that was seen
    state: Indices
    splits: Floats  # row k is a box's number, an input and a cut; the halves below and above are 2k + 1 and 2k + 2


class Margins(NamedTuple):
    planes: Floats  # [margin, input + 2]
    bound: Floats
    error: Floats
    gain: Floats  # [margin, input]: how much of the bound's slack is due to each input
    seen: Floats  # at one probe
    probes: Floats  # the goal's value at each
    candidate: Floats


@routine
def _system(systems: Systems, index: int) -> System:
    count = systems.size[index]
    stride = (count + BLOCK - 1) // BLOCK * BLOCK
    matrix = systems.arena[systems.start[index] :]
    rows = systems.noise[index], systems.level[index], systems.reach[index], systems.curve[index]
    return System(matrix, stride, systems.first, count, *rows, systems.twin[index])


@routine
def _vary_slopes(system: System, low: Floats, high: Floats, targets: int, work: Scratch) -> None:
    """Let the spare lanes bound the same rows with other lower lines, which costs next to nothing."""
    for entry in range(targets):
        store(work.through, entry, 0.0)
    for lane in range(WIDTH):
        work.through[lane % targets, lane] = 1.0
        work.offset[0, lane] = lane // targets
    variant = load(work.offset, 0)
    for j in range(system.first, system.size):
        if low[j] < 0 < high[j] and system.curve[j] < 0:
            usual, chord = load(work.lower_slope, j), work.upper_slope[j]
            other = where_positive(add(variant, -1.0), where_positive(add(variant, -2.0), 1.0, 0.0), chord)
            store(work.lower_slope, j, where_positive(variant, other, usual))


@routine
def _bound_margins(
    system: System, low: Floats, high: Floats, level: float, work: Scratch, margins: Margins, in_step: bool
) -> None:
    """With `in_step`, improve on the bounds that are there."""
    inputs = len(margins.candidate)
    for start in range(0, len(margins.bound), WIDTH):
        targets = min(WIDTH, len(margins.bound) - start)
        for entry in range(targets):
            work.live[entry] = system.size + start + entry
        _vary_slopes(system, low, high, targets, work)
        substitute(system, system.size, targets, work, in_step)
        concretise(system.first, low, high, work)
        gain = work.through  # free again by now
        for k in range(inputs):
            store(gain, k, multiply(absolute(load(work.coefficients, k)), _LINEAR_GAIN * (high[k] - low[k])))
        for j in range(system.first, system.size):
            if is_unstable(system, j, low, high):
                gap = work.upper_offset[j] - work.lower_offset[j]
                if system.curve[j] >= 0:
                    gap += (work.upper_slope[j] - work.lower_slope[j, 0]) * (low[j] / 2 + high[j] / 2)
                slack = multiply(absolute(load(work.coefficients, j)), gap)
                if in_step and work.is_in_step[j]:
                    gap = (work.lines[j, 1, OFFSET] - work.lines[j, 0, OFFSET]) / 2
                    slack = multiply_add(absolute(load(work.shared, j)), gap, slack)
                for k in range(inputs):
                    store(gain, k, multiply_add(slack, work.sensitivity[j, k], load(gain, k)))
        for entry in range(targets):
            margin, lane = start + entry, entry
            for other in range(entry, WIDTH, targets):
                lane = other if work.offset[2, other] > work.offset[2, lane] else lane
            if in_step and not trusted(work.offset[2, lane]) > margins.bound[margin]:
                continue
            margins.bound[margin], margins.error[margin] = trusted(work.offset[2, lane]), work.offset[1, lane]
            margins.planes[margin, inputs + 1] = work.offset[0, lane] - level - work.gamma * abs(level)
            for k in range(inputs + 1):
                margins.planes[margin, k] = work.coefficients[k, lane]
            for k in range(inputs):
                margins.gain[margin, k] = gain[k, lane]


@routine
def _probe(
    system: System, low: Floats, high: Floats, axis: int, seed: int, goal: Goal, work: Scratch, margins: Margins
) -> None:
    """Evaluate the goal at scattered points: even lanes in the lower half along `axis`, odd ones in the upper."""
    inputs, plane = len(margins.candidate), margins.planes[goal.decider[-1]]
    for k in range(system.first):
        store(work.values, k, low[k])
    for k in range(inputs):
        corner = 0.0 if plane[k] > 0 else 1.0
        for lane in range(WIDTH):
            scatter = (lane // 2 - 1) * (0.618034 + 0.414214 * k * k) * (1 + seed % 1024)
            stretch = 1.0 if lane < WIDTH // 2 else 4.0  # violations like the faces of a region
            place = corner if lane < 2 else min(max(0.5 + stretch * (scatter - np.floor(scatter + 0.5)), 0.0), 1.0)
            if k == axis:
                place = (place + lane % 2) / 2
            work.values[k, lane] = low[k] + place * (high[k] - low[k])
    evaluate(system, len(margins.bound), work)
    for lane in range(WIDTH):
        for margin in range(len(margins.bound)):
            margins.seen[margin] = work.values[system.size + margin, lane]
        margins.probes[lane] = goal_value(goal, margins.seen)


@routine
def _choose_axis(gain: Floats, low: Floats, high: Floats) -> int:
    """The input to split, or -1 if the box is too small to be split."""
    axis, best = -1, -1.0
    for k in range(len(gain)):
        if low[k] < low[k] / 2 + high[k] / 2 < high[k] and gain[k] > best:
            axis, best = k, gain[k]
    return axis


@routine
def _shrink_system(
    systems: Systems, index: int, unstable: int, rows: int, low: Floats, high: Floats, work: Scratch
) -> int:
    old = _system(systems, index)
    if unstable >= SHRINK * (old.size - old.first):
        return index
    systems.start[index + 1] = systems.start[index] + (old.size + rows) * old.stride
    systems.size[index + 1] = old.first + unstable
    remove_stable(old, _system(systems, index + 1), rows, low, high, work)
    return index + 1


@routine
def _split(stack: Stack, top: int, count: int, axis: int, made: int, margins: Margins) -> None:
    """Replace the top box by its halves, with the more promising one on top."""
    for k in range(count):
        stack.low[top + 1, k], stack.high[top + 1, k] = stack.low[top, k], stack.high[top, k]
    stack.facts[top, SHARE] /= 2
    for column in range(3):
        stack.facts[top + 1, column], stack.state[top + 1, column] = stack.facts[top, column], stack.state[top, column]
    in_lower = in_upper = np.inf
    for lane in range(0, WIDTH, 2):
        in_lower, in_upper = min(in_lower, margins.probes[lane]), min(in_upper, margins.probes[lane + 1])
    lower, upper = (top + 1, top) if in_lower < in_upper else (top, top + 1)
    stack.high[lower, axis] = stack.low[upper, axis] = stack.low[top, axis] / 2 + stack.high[top, axis] / 2
    stack.facts[lower, SCORE], stack.facts[upper, SCORE] = in_lower, in_upper
    stack.splits[made, 0], stack.splits[made, 1] = stack.state[top, NUMBER], axis
    stack.splits[made, 2] = stack.high[lower, axis]
    stack.state[lower, NUMBER], stack.state[upper, NUMBER] = 2 * made + 1, 2 * made + 2


@kernel
def explore(
    systems: Systems, stack: Stack, goal: Goal, work: Scratch, margins: Margins, effort: float, level: float, aim: float
) -> tuple[int, int, int, int, float]:
    """Search the box in row 0 of `stack`. Return why it stopped, the boxes left, visited and split, and the share
    settled.

    A box is settled where the goal is above `level`.
    CANDIDATE: the goal is below `aim` at `margins.candidate`. STUCK: splitting will not settle the top box.
    """
    inputs, rows = systems.inputs, len(margins.bound)
    size, visited, made, settled = 1, 0, 0, 0.0
    while 0 < size < len(stack.low) and effort > 0 and made < len(stack.splits):
        top = size - 1
        low, high, state = stack.low[top], stack.high[top], stack.state[top]
        system = _system(systems, state[SYSTEM])
        slack = systems.slack[:0] if visited else systems.slack[:]  # only the first box sets the rows' noise
        unstable = bound_relus(system, slack, low, high, inputs, work)
        visited += 1
        effort -= 4000 + (unstable + rows + 2 * WIDTH) * system.size * system.size / 32
        has_twins = False
        for j in range(system.first, system.size):
            has_twins |= work.is_in_step[j]
        for attempt in range(2 if has_twins else 1):  # one call, so that it is compiled once
            _bound_margins(system, low, high, level, work, margins, attempt > 0)
        bound = goal_value(goal, margins.bound)
        decider = goal.decider[-1]
        is_open = bound <= level
        for _ in range(2):
            is_open = is_open and clip_box(goal, margins.planes, low, high, inputs)
        if not is_open:
            settled += stack.facts[top, SHARE]
            size -= 1
            continue
        stack.facts[top, BOUND] = max(bound, stack.facts[top, BOUND])
        state[STALL] = state[STALL] + 1 if state[UNSTABLE] <= unstable else 0
        state[UNSTABLE] = unstable
        axis = _choose_axis(margins.gain[decider], low, high)
        is_simple = unstable <= _FEW_RELUS and not len(work.curves.facts)
        longest_stall = min(2 * inputs + 8, _LONGEST_STALL) if is_simple else _LONGEST_STALL
        if axis < 0 or state[STALL] > longest_stall:
            return STUCK, size, visited, made, settled
        # A bound can be next to the level by chance, and then the values that were seen are well clear of it.
        rounding = _WITHIN_ROUNDING * margins.error[decider]
        is_clear = level - bound > rounding or stack.facts[top, SCORE] - level > rounding
        if not is_clear or bound == -np.inf:
            # The error term is as large as the first box made it, and may shrink if the search starts here.
            return STUCK if visited == 1 else PAUSED, size, visited, made, settled
        state[SYSTEM] = _shrink_system(systems, state[SYSTEM], unstable, rows, low, high, work)
        system = _system(systems, state[SYSTEM])
        _probe(system, low, high, axis, visited, goal, work, margins)
        _split(stack, top, system.size, axis, made, margins)
        size, made = size + 1, made + 1
        best = 0
        for lane in range(WIDTH):
            best = lane if margins.probes[lane] < margins.probes[best] else best
        if margins.probes[best] < aim:
            for k in range(inputs):
                margins.candidate[k] = work.values[k, best]
            return CANDIDATE, size, visited, made, settled
    return PAUSED, size, visited, made, settled
