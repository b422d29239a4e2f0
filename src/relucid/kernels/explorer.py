"""The memory that the bisection kernel works in, and the call into it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.rounding import gamma
from relucid.kernels.bisection import (
    BOUND,
    CANDIDATE,
    NUMBER,
    SCORE,
    SHARE,
    SHRINK,
    STUCK,
    Margins,
    Stack,
    Systems,
    explore,
)
from relucid.kernels.cache import announcing
from relucid.kernels.curves import Curves
from relucid.kernels.goal import Goal
from relucid.kernels.lanes import WIDTH
from relucid.kernels.triangular import BLOCK, Scratch

_STACK_DEPTH = 96
_MOST_SPLITS = 4096  # in one call
_CACHE_LINE = 64


class Task(NamedTuple):
    """What to search. A row of `matrix` is a ReLU's argument or, at the end, a margin.

    Its columns are the inputs, the constant 1 and the ReLUs. `error` bounds each entry's error.
    """

    matrix: Floats
    error: Floats
    levels: Indices
    curve_of: Indices  # for each ReLU: -1, or the number of the curve that stands in its place
    twin_of: Indices  # for each ReLU: -1, or its counterpart in the network that this one is compared with
    curves: Curves
    links: tuple[Indices, Indices]  # these two are the property's tree, as in `Goal`
    needs_all: Mask
    known: Floats  # [ReLU, least or greatest]: limits on its argument that hold in every box


class OpenBox(NamedTuple):
    score: float  # the least value of the goal that was seen in it
    share: float
    bound: float
    low: tuple[float, ...]
    high: tuple[float, ...]


class Outcome(NamedTuple):
    boxes: list[OpenBox]
    visited: int
    settled: float
    candidate: Floats | None
    stuck: OpenBox | None
    splits: Floats  # as in `Stack`, where the box that was given is number 0
    numbers: list[int]  # of `boxes`, and then of `stuck`


def _padded(count: int) -> int:
    return -(-count // BLOCK) * BLOCK


def _lanes(rows: int) -> Floats:
    """[row, lane] zeros that start on a cache line."""
    memory = np.zeros((rows + 1) * WIDTH)
    skip = -memory.ctypes.data % _CACHE_LINE // memory.itemsize
    return memory[skip : skip + rows * WIDTH].reshape(rows, WIDTH)


def _systems(task: Task, inputs: int) -> Systems:
    """The task as system 0, with room for each smaller system that it can shrink to."""
    first, relus, margins = _padded(inputs + 1), len(task.levels), len(task.matrix) - len(task.levels)
    counts = [relus]
    while counts[-1]:
        counts.append(math.ceil(SHRINK * counts[-1]) - 1)
    rows, stride = first + relus + margins, _padded(first + relus)
    arena, slack = np.zeros(sum((first + n + margins) * _padded(first + n) for n in counts)), np.zeros((rows, stride))
    error = task.error + _gamma(rows) * np.abs(task.matrix)
    for target, source in ((arena[: rows * stride].reshape(rows, stride), task.matrix), (slack, error)):
        target[first:, : inputs + 1], target[first:, first : first + relus] = np.split(source, [inputs + 1], axis=1)
    start, count = np.zeros((2, len(counts)), np.intp)
    level, reach, curve, twin = np.zeros((4, len(counts), rows), np.intp)
    count[0], level[0, first : first + relus] = first + relus, task.levels
    curve[0, first : first + relus] = task.curve_of
    twin[0, first : first + relus] = np.where(task.twin_of < 0, -1, first + task.twin_of)
    uses = np.column_stack([task.matrix[:, inputs + 1 :] != 0, np.ones(len(task.matrix), bool)])
    reach[0, first:] = first + uses.argmax(axis=1)
    return Systems(arena, slack.ravel(), start, count, np.zeros(level.shape), level, reach, curve, twin, inputs, first)


def _gamma(rows: int) -> float:
    return gamma(4 * rows)


class Explorer:
    """One thread's share of a search."""

    def __init__(self, task: Task) -> None:
        self._inputs = inputs = task.matrix.shape[1] - len(task.levels) - 1
        self._systems, self._known = _systems(task, inputs), task.known
        rows, margins, gates = self._systems.level.shape[1], len(task.matrix) - len(task.levels), len(task.needs_all)
        room, variables = rows + WIDTH + BLOCK, int(self._systems.size[0])
        self._stack = Stack(
            low=np.zeros((_STACK_DEPTH, variables)),
            high=np.zeros((_STACK_DEPTH, variables)),
            facts=np.zeros((_STACK_DEPTH, 3)),
            state=np.zeros((_STACK_DEPTH, 4), np.intp),
            splits=np.empty((_MOST_SPLITS, 3)),
        )
        self._goal = Goal(
            *task.links, task.needs_all, np.zeros(gates), np.zeros(gates, np.intp), *np.zeros((2, gates + 1, inputs))
        )
        self._scratch = Scratch(
            live=np.zeros(room, np.intp),
            through=_lanes(room),
            coefficients=_lanes(room),
            offset=_lanes(3),
            lower_slope=_lanes(room),
            lower_offset=np.zeros(room),
            upper_slope=np.zeros(room),
            upper_offset=np.zeros(room),
            magnitude=np.zeros(room),
            sensitivity=np.zeros((variables, inputs)),
            values=_lanes(room),
            kept=np.zeros(room, np.intp),
            is_in_step=np.zeros(room, bool),
            lines=np.zeros((room, 2, 2)),
            shared=_lanes(room),
            carried=_lanes(2 * room),
            gamma=_gamma(rows),
            curves=task.curves,
        )
        self._margins = Margins(
            planes=np.zeros((margins, inputs + 2)),
            bound=np.zeros(margins),
            error=np.zeros(margins),
            gain=np.zeros((margins, inputs)),
            seen=np.zeros(margins),
            probes=np.zeros(WIDTH),
            candidate=np.zeros(inputs),
        )

    def search(self, box: OpenBox, effort: float, level: float, aim: float) -> Outcome:
        """Work on `box` for about `effort` nanoseconds, or until the goal is seen below `aim`."""
        stack, inputs, first = self._stack, self._inputs, self._systems.first
        for bounds, ends, known in zip((stack.low, stack.high), (box.low, box.high), self._known.T, strict=True):
            bounds[0, :inputs], bounds[0, inputs], bounds[0, first:] = ends, 1.0, known
        stack.facts[0, [SHARE, BOUND, SCORE]], stack.state[0] = (box.share, box.bound, box.score), 0
        status, size, visited, made, settled = explore(
            self._systems, stack, self._goal, self._scratch, self._margins, float(effort), float(level), float(aim)
        )
        rows = zip(
            *(table.tolist() for table in (stack.facts[:size], stack.low[:size, :inputs], stack.high[:size, :inputs])),
            strict=True,
        )
        boxes = [
            OpenBox(facts[SCORE], facts[SHARE], facts[BOUND], tuple(low), tuple(high)) for facts, low, high in rows
        ]
        candidate = self._margins.candidate.copy() if status == CANDIDATE else None
        stuck = boxes.pop() if status == STUCK else None
        numbers = stack.state[:size, NUMBER].tolist()
        return Outcome(boxes, visited, settled, candidate, stuck, stack.splits[:made].copy(), numbers)


def load_kernel(on_compile: Callable[[], None]) -> None:
    """Make the kernel ready to run. `on_compile` is called first if it is not in the cache."""
    if not explore.signatures:  # type: ignore[attr-defined]
        link = np.zeros(1, np.intp)
        task = Task(
            np.ones((1, 2)),
            np.zeros((1, 2)),
            link[:0],
            link[:0],
            link[:0],
            Curves.none(),
            (link, link),
            np.ones(1, bool),
            np.zeros((0, 2)),
        )
        with announcing(on_compile):
            Explorer(task).search(OpenBox(0.0, 1.0, 0.0, (0.0,), (1.0,)), 1.0, 0.0, 0.0)
