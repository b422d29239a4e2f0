"""The and/or tree of a property inside a kernel: its value, and the part of a box where it can hold."""

from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.rounding import EPSILON
from relucid.kernels.cache import routine
from relucid.kernels.triangular import UNDERFLOW, trusted


class Goal(NamedTuple):
    """Each link joins a margin (numbered from 0) or a gate (from -1 down) to its parent gate, children first."""

    child: Indices
    parent: Indices
    needs_all: Mask  # of each gate; the last is the root
    value: Floats  # of each gate
    decider: Indices  # the margin that gives each gate its value
    low: Floats  # [gate, input]; the last row is spare
    high: Floats


@routine
def goal_value(goal: Goal, margins: Floats) -> float:
    """An `and` has the greatest value of its children, and an `or` the least."""
    for gate in range(len(goal.needs_all)):
        goal.value[gate], goal.decider[gate] = (-np.inf if goal.needs_all[gate] else np.inf), 0
    for link in range(len(goal.child)):
        child, gate = goal.child[link], goal.parent[link]
        value = margins[child] if child >= 0 else goal.value[-1 - child]
        decides = value >= goal.value[gate] if goal.needs_all[gate] else value <= goal.value[gate]
        if decides:
            goal.value[gate] = value
            goal.decider[gate] = child if child >= 0 else goal.decider[-1 - child]
    return goal.value[-1]


@routine
def _clip_by(plane: Floats, low: Floats, high: Floats, inputs: int) -> None:
    """Shrink a box to where a margin's lower bound is at most zero. An empty box has low[0] > high[0]."""
    least = plane[inputs] + plane[inputs + 1]
    for k in range(inputs):
        least += plane[k] * (low[k] if plane[k] > 0 else high[k])
    least = trusted(least)
    if least > 0 or low[0] > high[0]:
        low[0], high[0] = np.inf, -np.inf
        return
    for k in range(inputs):
        if plane[k] != 0:
            end = low[k] if plane[k] > 0 else high[k]
            room = -least / abs(plane[k])
            room += 4 * EPSILON * (room + abs(end)) + UNDERFLOW
            if plane[k] > 0:
                high[k] = min(high[k], end + room)
            else:
                low[k] = max(low[k], end - room)


@routine
def clip_box(goal: Goal, planes: Floats, low: Floats, high: Floats, inputs: int) -> bool:
    """Shrink the box around the points where the goal can hold, and say whether any is left.

    A row of `planes` is a margin's lower bound: a slope for each input, then two constants.
    """
    spare = len(goal.needs_all)
    for gate in range(spare):
        for k in range(inputs):
            goal.low[gate, k], goal.high[gate, k] = (low[k], high[k]) if goal.needs_all[gate] else (np.inf, -np.inf)
    for link in range(len(goal.child)):
        child, gate = goal.child[link], goal.parent[link]
        source = spare if child >= 0 else -1 - child
        if child >= 0 and goal.needs_all[gate]:
            _clip_by(planes[child], goal.low[gate], goal.high[gate], inputs)
            continue
        if child >= 0:
            for k in range(inputs):
                goal.low[spare, k], goal.high[spare, k] = low[k], high[k]
            _clip_by(planes[child], goal.low[spare], goal.high[spare], inputs)
        if goal.needs_all[gate]:
            for k in range(inputs):
                goal.low[gate, k] = max(goal.low[gate, k], goal.low[source, k])
                goal.high[gate, k] = min(goal.high[gate, k], goal.high[source, k])
                if goal.low[gate, k] > goal.high[gate, k]:
                    goal.low[gate, 0], goal.high[gate, 0] = np.inf, -np.inf
        elif goal.low[source, 0] <= goal.high[source, 0]:
            for k in range(inputs):
                goal.low[gate, k] = min(goal.low[gate, k], goal.low[source, k])
                goal.high[gate, k] = max(goal.high[gate, k], goal.high[source, k])
    for k in range(inputs):
        low[k], high[k] = goal.low[spare - 1, k], goal.high[spare - 1, k]
    return low[0] <= high[0]
