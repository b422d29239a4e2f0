"""Bisection without the kernel: each box gets its own back-substitution, within the bounds of its parent.

The kernel can never take a large network, or one with products or Softmax, so those are halved to the end. A box that
has too many open ReLUs, or no finite bounds, is halved until another search can take it. It is sound, and complete
unless the least margin is within rounding of zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.core.arrays import Floats
from relucid.core.errors import Undecided
from relucid.core.result import Progress
from relucid.core.rounding import TINY
from relucid.graph.intervals import Intervals
from relucid.ops.operator import Interval
from relucid.search import heuristics
from relucid.search.context import Context, Search
from relucid.search.tree import Division, Expansion, OpenPart, PartQueue, Tally, branch_and_bound, by_bound
from relucid.spec.regions import box_halves

if TYPE_CHECKING:
    from relucid.search.proofs.journal import RegionNotes


class _Half(NamedTuple):
    box: Interval
    known: Intervals | None  # its parent's bounds; the whole region has none


def _shares(effects: Floats) -> Floats:
    effects = np.nan_to_num(effects, posinf=0)
    return effects / max(effects.sum(), TINY)


class Halving:
    def __init__(self, context: Context, hand_over: Callable[[Context], Search | None] | None = None) -> None:
        """`hand_over` gives another search of a smaller box, or None if that search cannot take it yet.

        Without it, the halving goes on to the end.
        """
        self._context, self._hand_over, self._tally = context, hand_over, Tally()
        self._whole, graph = context.problem.box.outer, context.problem.graph
        self._least_seen = math.inf  # of the goal's values at the points that were tried
        self._settled: list[Interval] = []  # if a certificate is asked for
        self._handed_over: dict[int, RegionNotes | None] = {}
        # The nodes whose bounds decide the relaxations.
        self._arguments = sorted({source for node in graph.nodes if not node.op.as_affine for source in node.sources})

    def search(self) -> Search:
        context, graph = self._context, self._context.problem.graph
        array_bytes = 16 * (graph.input_size + sum(graph.sizes[node] for node in self._arguments))
        queue = PartQueue[OpenPart[_Half]](context.budget, [by_bound], array_bytes)
        root = OpenPart(_Half(self._whole, None))
        yield from branch_and_bound(root, self._expand_and_note, queue, lambda: context.level, self._tally)
        if context.notes and self._settled:
            low, high = map(np.column_stack, zip(*self._settled, strict=True))
            context.notes.halved(low, high, by_forms=False, handed_over=self._handed_over)

    def _expand_and_note(self, half: OpenPart[_Half]) -> Expansion[_Half]:
        division = yield from self._expand(half)
        if self._context.notes and not division:
            self._settled.append(half.item.box)
        return division

    def _expand(self, half: OpenPart[_Half]) -> Expansion[_Half]:
        part, (box, known) = self._context, half.item
        if known:
            part = part.within(*box, known)
            if part.problem.box.is_empty:
                return None
            if self._hand_over and (search := self._hand_over(part)):
                yield from search
                self._handed_over[len(self._settled)] = part.notes
                return None
        yield None
        part.count("boxes")
        bounds = yield from self._bounds_of(part)
        if part.covers_execution(bounds) and part.refutes(bounds):
            return None
        if not bounds.has_finite_noise:
            yield from self._check_worth_halving(part, bounds, half.share)
        elif self._hand_over and len(part.problem.free_inputs) > heuristics.MOST_INPUTS_TO_PRESPLIT:
            raise Undecided("the problem is too large for input bisection")
        slopes = part.deciding_slopes(bounds)
        yield from self._try_points(part, np.column_stack([part.centre, np.where(slopes > 0, *box)]))
        kept = [*self._arguments, bounds.graph.last]
        known = Intervals(bounds.graph, *({node: ends[node] for node in kept} for ends in (bounds.low, bounds.high)))
        halves = [_Half(each, known) for each in box_halves(*box, self._input_to_split(box, slopes))]
        return Division(halves[::-1], part.proved_value(bounds))

    def _bounds_of(self, part: Context) -> Generator[Progress, None, Bounds]:
        """The first rung is worth a try only where the next costs little more."""
        if not part.ladder.is_large and part.covers_execution(part.rough_bounds) and part.refutes(part.rough_bounds):
            return part.rough_bounds
        return (yield from part.until_bounds())

    def _check_worth_halving(self, part: Context, bounds: Bounds, share: float) -> Search:
        """Give up on a box with no finite bounds, if it is tiny or if even its centre has none."""
        at_centre = yield from part.until_bounds_at(part.centre)
        if share < heuristics.LEAST_UNBOUNDED_SHARE or not at_centre.has_finite_noise:
            part.offer(part.centre)
            raise Undecided(part.why_unbounded(bounds))

    def _input_to_split(self, box: Interval, slopes: Floats) -> int:
        """The input that moves the bound and the units most. Either alone misleads: slopes cancel, and units die."""
        (low, high), whole_radius = box, self._whole[1] / 2 - self._whole[0] / 2
        can_split = (low < low / 2 + high / 2) & (low / 2 + high / 2 < high)
        if not can_split.any():
            raise Undecided("bounds leave open a box of inputs that is too small to halve")
        influences = _shares(np.abs(slopes) * whole_radius) + self._effects_on_units
        influences += heuristics.LEAST_INFLUENCE / can_split.sum()
        return int(np.where(can_split, influences * (high / 2 - low / 2) / np.maximum(whole_radius, TINY), -1).argmax())

    @cached_property
    def _effects_on_units(self) -> Floats:
        """Each input's share in how far the units move when it alone goes from the centre to an end."""
        problem, centre = self._context.problem, self._context.centre
        free, effects = problem.free_inputs, np.zeros(len(centre))
        if len(free) > heuristics.SOME_INPUTS:
            return effects
        at_centre = problem.graph.evaluate(centre[:, None])
        batch = heuristics.RANGE_BATCH_CELLS // problem.graph.column_cost
        moves = np.zeros((len(self._arguments), len(centre)))
        for inputs in np.array_split(free, math.ceil(len(free) / max(batch, 1))):
            self._context.budget.check()
            points = np.repeat(centre[:, None], len(inputs), axis=1)
            points[inputs, np.arange(len(inputs))] = self._whole[1][inputs]
            values = problem.graph.evaluate(points)
            for row, node in enumerate(self._arguments):
                moves[row, inputs] = np.abs(values[node] - at_centre[node]).sum(axis=0)
        return _shares(sum(map(_shares, moves), effects))

    def _try_points(self, part: Context, points: Floats) -> Search:
        """Offer the best of these points, [input, point], and note a doubt if no box around it can ever be settled."""
        values = np.nan_to_num(part.problem.goal.value(part.margins_at(points)), nan=np.inf)
        value, point = float(values.min()), points[:, values.argmin()]
        if value <= part.query.aim:
            part.offer(point)
        if part.query.is_minimising or self._hand_over or not self._is_new_low(value, part):
            return
        bounds = yield from part.until_bounds_at(point)
        if not part.refutes(bounds):
            part.offer(point)
            if not part.refutes(bounds):  # the offer may have lowered the level
                self._tally.doubt.note(Undecided("at some input the margin is within rounding of zero"))

    def _is_new_low(self, value: float, part: Context) -> bool:
        """On a large network a point's bounds cost as much as a box's, so only a value that has halved counts."""
        if not part.ladder.is_large:
            is_new = value < self._least_seen
        elif self._least_seen == math.inf and value > part.query.aim:
            is_new, self._least_seen = False, value
        else:
            is_new = value < self._least_seen / 2
        if is_new:
            self._least_seen = value
        return is_new
