"""Branch and bound on a graph's Jacobian, in batches of parts. It splits phases and inputs.

It is sound. On a piecewise-linear graph it ends, because a part in which every phase is fixed has one Jacobian, and an
LP says whether that part has an input. It gives up on a part that is too thin for a pair of the runtime's inputs.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from relucid.bounding.jacobian import Differentiated, JacobianBounds
from relucid.core.arrays import Floats, Mask
from relucid.core.errors import Undecided
from relucid.graph.graph import INPUT
from relucid.graph.intervals import Boxes, why_unbounded
from relucid.search import heuristics
from relucid.search.context import Query, Search
from relucid.search.schedule import Runner, first_of
from relucid.search.slopes.parts import Partition, PartValues, SlopePart
from relucid.search.tree import PartQueue, Tally, by_bound, drive
from relucid.spec.regions import box_halves

_NO_PAIR = "the slope's bound cannot be improved in a part of the region, and no pair of inputs there shows that slope"


class SlopeBounds(NamedTuple):
    least: Floats  # [part]: a lower bound on the goal's value
    doubts: Callable[[], dict[int, Floats]]  # see `JacobianBounds.doubts`; only splitting needs them
    rests_on_values: bool = False  # the goal is not a function of the Jacobian alone, so halving a box always helps


@dataclass(eq=False)
class SlopeGoal(ABC):
    """A function of the Jacobian, which is to be at least `level` everywhere."""

    function: Differentiated
    partition: Partition
    proved: float = field(default=-math.inf, init=False)  # the search's bound on the goal's value, in the whole space

    @property
    @abstractmethod
    def level(self) -> float:
        """It may fall as the search goes on."""

    @abstractmethod
    def bound(self, jacobian: JacobianBounds, values: Boxes) -> SlopeBounds: ...

    @abstractmethod
    def tighten_root(self, jacobian: JacobianBounds) -> None:
        """Take more time over the whole space, and keep what all later bounds gain from."""

    @abstractmethod
    def try_points(self, points: Floats) -> Floats:
        """Look for a witness around the best of these inputs, [input, point]. The result ranks them, the best least."""

    @property
    def is_hopeless(self) -> bool:
        """Whether the goal's value has been seen below the level, though no witness came of it. Bounds cannot help."""
        return False


def search_slopes(goal: SlopeGoal, query: Query, attack: bool, attack_delay: float = 0.0) -> Search:
    """The search, beside a random one for witnesses. That waits for so many seconds of the search."""
    runners = [Runner(drive(_SlopeParts(goal, query)))]
    if attack:
        weight, turns = heuristics.SLOPES_ATTACK_WEIGHT, heuristics.SLOPES_ATTACK_ROUNDS
        runners.insert(0, Runner(evolve(goal), weight, attack_delay, can_prove=False, least_turns=turns))
    return first_of(runners)


def evolve(goal: SlopeGoal) -> Search:
    """Change some inputs of the best points at random, for ever. A ReLU's slope has no gradient to follow."""
    space, random = goal.partition.space, np.random.default_rng(0)
    low, high = (end[:, None] for end in space.box.outer)
    count = min(max(heuristics.SLOPES_BATCH_CELLS // goal.partition.cells, 4), heuristics.SLOPES_POPULATION)
    shape = len(low), count
    for number in itertools.count():
        if number % heuristics.SLOPES_ATTACK_ROUNDS == 0:
            points = space.inside(low + (high - low) * np.clip(random.uniform(-0.25, 1.25, shape), 0, 1))
        best = points[:, np.argsort(goal.try_points(points), kind="stable")[: count // 8 + 1]]
        moves = (
            random.normal(size=shape)
            * (random.random(shape) < random.random(count))
            * 10 ** random.uniform(-2, 0.3, count)
        )
        moves[:, -best.shape[1] :] = 0  # a tie goes to the points that have moved, so they drift across a level cell
        parents = best[:, np.arange(count) % best.shape[1]]
        points = space.inside(np.clip(parents + (high - low) * moves, low, high))
        yield None


@dataclass(eq=False)
class _SlopeParts:
    """The `OpenParts` of one goal."""

    goal: SlopeGoal
    query: Query
    tally: Tally = field(default_factory=Tally)

    def __post_init__(self) -> None:
        self._partition, self._random = self.goal.partition, np.random.default_rng(0)
        graph, space = self._partition.graph, self._partition.space
        self._queue = PartQueue[SlopePart](self.query.budget, [by_bound], 16 * sum(graph.sizes.values()))
        self._queue.put(self._partition.root)
        self._has_begun, self._least_closed = False, math.inf  # of the parts that are settled or given up
        self._fruitless_lps = 0  # in a row
        # The line between two inputs stays at one value of an integer only if that does not move along it.
        self._has_gaps = space.is_whole & ~self.goal.function.move

    @property
    def is_empty(self) -> bool:
        return not self._queue

    @property
    def least_bound(self) -> float:
        return self.goal.proved

    def advance(self) -> Search:
        if self._has_begun:
            self._take_batch()
        else:
            yield from self._bound_root()
        self._has_begun = True
        self.goal.proved = min(self._queue.least_bound, self._least_closed)

    def _take_batch(self) -> None:
        size = min(max(heuristics.SLOPES_BATCH_CELLS // self._partition.cells, 1), heuristics.SLOPES_BATCH)
        taken = [self._queue.take() for _ in range(min(size, len(self._queue)))]
        if not (parts := [part for part in taken if not self._is_settled(part)]):
            return
        self.query.statistics["parts"] += len(parts)
        batch = self._partition.values_in(parts)
        bounds = self.goal.bound(self._jacobian(batch), batch.values)
        least, points = np.where(batch.is_empty, np.inf, bounds.least), list[Floats]()
        doubts = cache(bounds.doubts)
        for column, part in enumerate(parts):
            part = replace(part, bound=max(part.bound, float(least[column])))
            if not self._is_settled(part):
                for child in self._expand(part, _Column(batch, doubts(), bounds.rests_on_values, column), points):
                    self._queue.put(child)
        if points:
            self.goal.try_points(self._partition.space.inside(np.column_stack(points)))
        if self.goal.is_hopeless:
            self.tally.doubt.note(Undecided(_NO_PAIR))

    def _jacobian(self, batch: PartValues) -> JacobianBounds:
        return self.goal.function.on(batch.values, batch.phases, self.query.budget)

    def _bound_root(self) -> Search:
        """Ever tighter bounds on the whole space. Each is reported, since time may run out on a large network."""
        goal, partition = self.goal, self._partition
        goal.function.check_continuous(partition.bounds)
        for effort in ("plain", "linear passes", "tuned values"):
            if effort == "tuned values":
                yield from partition.tune(self.query)
                if not partition.is_tuned:
                    break
            jacobian = self._jacobian(partition.at_root)
            if effort != "plain":
                goal.tighten_root(jacobian)
            goal.proved = max(goal.proved, float(goal.bound(jacobian, partition.at_root.values).least[0]))
            if goal.proved >= goal.level:
                break
            yield self.tally.report(goal.proved)
        self._queue.put(replace(self._queue.take(), bound=goal.proved))

    def _is_settled(self, part: SlopePart) -> bool:
        if part.bound >= self.goal.level:
            self.tally.settled += part.share
            self._least_closed = min(self._least_closed, part.bound)
            return True
        return False

    def _expand(self, part: SlopePart, own: _Column, points: list[Floats]) -> list[SlopePart]:
        """The halves of a part, or none if it is settled or given up. It adds a promising point to `points`."""
        errors, point = dict[int, Floats](), part.low / 2 + part.high / 2
        program = self._partition.program if part.phases or self._partition.space.constraints else None
        if program and self._skips_lp() and (halves := self._halves(part, own, errors)):
            return halves
        known = replace(part, phases=own.all_phases)  # its box has fixed more of them than its splits have
        if program:
            solution = program.solve(known)
            self.query.statistics["LPs"] += 1
            self._fruitless_lps = 0 if solution.bound == math.inf else self._fruitless_lps + 1
            if solution.bound == math.inf:
                self.tally.settled += part.share
                return []
            if solution.point is not None:
                errors, point = program.errors(known, solution.point), program.inputs(solution.point)
        points.append(point)
        if halves := self._halves(part, own, errors):
            return halves
        program = self._partition.program
        inner = program.inner_points(known, self._random) if program else []
        self.goal.try_points(self._partition.space.inside(np.column_stack([*inner, point])))
        if self._is_settled(part):
            return []
        is_fractional = self._has_gaps & (np.abs(point - np.rint(point)) > heuristics.WHOLE_WITHIN)
        if is_fractional.any():
            return self._by_input(part, int(is_fractional.argmax()))
        if self._lacks_interior(part, own):
            self.tally.settled += part.share
            return []
        if (own.rests_on_values or not program) and (halves := self._by_widest_input(part, own)):
            return halves
        self._least_closed = min(self._least_closed, part.bound)
        unbounded = why_unbounded(self._partition.bounds, "float64") if part.bound == -math.inf else None
        self.tally.doubt.note(Undecided(unbounded or _NO_PAIR))
        return []

    def _skips_lp(self) -> bool:
        """Parts are seldom empty until they have many splits, so LPs get rarer while they find none."""
        pause = min(1 + self._fruitless_lps / heuristics.FRUITLESS_LPS, heuristics.LONGEST_LP_PAUSE)
        return self._random.random() * pause > 1

    def _lacks_interior(self, part: SlopePart, own: _Column) -> bool:
        from relucid.search.slopes.interior import lacks_interior

        self.query.statistics["exact LPs"] += 1
        return lacks_interior(self.goal.function, self._partition, part, own.all_phases)

    def _halves(self, part: SlopePart, own: _Column, errors: dict[int, Floats]) -> list[SlopePart]:
        """By the unit that leaves most doubt, or else by an input. None are left if the Jacobian is known."""
        is_open = {number: own.phases(number).sum(axis=1) > 1 for number in self._partition.phased}
        doubts = {number: own.doubts(number) * mask for number, mask in is_open.items()}
        in_curves = sum(own.doubts(number).sum() for number in own.nodes - is_open.keys())
        in_phases, free = sum(each.sum() for each in doubts.values()), len(self._partition.symbols)
        count, patience = sum(map(np.count_nonzero, doubts.values())), heuristics.HALVINGS_WITHOUT_GAIN * free
        # Candidates that are equal, or kinks that coincide, stay open however small the box is.
        has_stalled = len(part.open_before) > patience and part.open_before[0] <= part.open_before[-1]
        has_many_phases = free > 0 and count > heuristics.PHASES_WORTH_AN_INPUT * free**2 and not has_stalled
        favours_inputs = part.bound == -math.inf or in_curves > in_phases or has_many_phases
        halved = replace(part, open_before=(*part.open_before, count)[-patience - 1 :])
        if favours_inputs and (halves := self._by_widest_input(halved, own)):
            return halves
        if not in_phases:  # the part may yet be empty, which the relaxation of other units hides
            doubts = {number: errors[number] * mask for number, mask in is_open.items() if number in errors}
        number = max(doubts, key=lambda each: doubts[each].max(), default=INPUT)
        if number == INPUT or not doubts[number].max() > 0:
            return []
        unit, halves = int(doubts[number].argmax()), []
        for run in np.array_split(np.flatnonzero(own.phases(number)[unit]), 2):
            allowed = part.phases.get(number, self._partition.at_root.phases[number][..., 0]).copy()
            allowed[unit] = False
            allowed[unit, run] = True
            halves.append(replace(part, phases=part.phases | {number: allowed}, share=part.share / 2))
        return halves

    def _by_widest_input(self, part: SlopePart, own: _Column) -> list[SlopePart]:
        """Widths count by how much they move the units that leave doubt. None are left once all are tiny."""
        (low, high), partition = self._partition.space.outer, self._partition
        shares = np.where(partition.space.box.is_free, (part.high - part.low) / (high - low), 0)
        scores = shares.copy()
        if part.bound == -math.inf:  # a category's code has no value in between
            scores += self._has_gaps
        elif (influence := own.influence(partition)).any():
            scores *= heuristics.WIDTH_BESIDE_INFLUENCE / shares.max()
            scores[partition.symbols] += influence / influence.max()
        scores[~(shares > heuristics.NARROWEST_SHARE)] = 0
        return self._by_input(part, int(scores.argmax())) if scores.max() > 0 else []

    def _by_input(self, part: SlopePart, axis: int) -> list[SlopePart]:
        (low, below), (above, high) = box_halves(part.low, part.high, axis)
        if self._has_gaps[axis]:
            below[axis] = math.floor(below[axis])
            above[axis] = below[axis] + 1
        return [
            replace(part, low=each[0], high=each[1], share=part.share / 2) for each in ((low, below), (above, high))
        ]


class _Column(NamedTuple):
    """What is known of one part of a batch."""

    batch: PartValues
    all_doubts: dict[int, Floats]
    rests_on_values: bool
    column: int

    @property
    def nodes(self) -> set[int]:
        return set(self.all_doubts)

    def doubts(self, node: int) -> Floats:
        return self.all_doubts[node][:, self.column]

    def phases(self, node: int) -> Mask:
        return self.batch.phases[node][..., self.column]

    @property
    def all_phases(self) -> dict[int, Mask]:
        return {node: self.phases(node) for node in self.batch.phases}

    def influence(self, partition: Partition) -> Floats:
        """For each symbol, the activations' doubts, each times that input's share of the width of its argument."""
        influence = np.zeros(len(partition.symbols))
        for node in partition.graph.nodes:
            if node.op.as_activation and (forms := self.batch.forms[node.sources[0]]).slopes:
                sizes = np.abs([slopes[:, self.column] for slopes in forms.slopes])
                influence += sizes @ (self.doubts(node.id) / forms.width[:, self.column])
        return np.nan_to_num(influence)
