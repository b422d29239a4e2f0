"""Parts of an input space, cut by inputs and by phases, and bounds on a graph's values in a batch of them."""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.bounding.box_batch import AffineForms, BoxBatch
from relucid.bounding.ladder import back_substitute
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.rounding import gamma
from relucid.graph.graph import INPUT, Graph, Node
from relucid.graph.intervals import Boxes
from relucid.graph.network import Elements
from relucid.ops.activation import phase_run
from relucid.ops.coupled import centre_and_radius
from relucid.ops.jacobians import intersection
from relucid.ops.operator import open_units
from relucid.search import heuristics
from relucid.search.context import Context, Query
from relucid.search.slopes.pairs import InputSpace
from relucid.search.witness import Judge
from relucid.spec.box import Box
from relucid.spec.ends import Ends
from relucid.spec.formula import ONE, ZERO, Comparison
from relucid.spec.problem import Gate, Problem, with_margins

if TYPE_CHECKING:
    from relucid.encoding.relaxation import Relaxation
    from relucid.solvers.lp import Solution


@dataclass(frozen=True, eq=False, slots=True)
class SlopePart:
    """The inputs of a box at which each piecewise-linear unit is in one of its allowed phases."""

    low: Floats
    high: Floats
    phases: dict[int, Mask]  # [unit, phase], for the nodes that have been split
    share: float = 1.0
    bound: float = -math.inf
    open_before: tuple[int, ...] = ()  # how many phases left doubt at each of the last halvings of its box


@dataclass(frozen=True, eq=False)
class PartValues:
    """Bounds in a batch of parts. The last axis of each array is the part."""

    values: Boxes
    phases: dict[int, Mask]  # [unit, phase, part], for each node that can be split
    is_empty: Mask
    forms: dict[int, AffineForms]  # they have a slope for each free input, or none at all


def _with_signs(bounds: Bounds) -> Bounds:
    """A value that is never negative by its very form stays so, whatever the error terms say."""
    for node in bounds.graph.nodes:
        if node.op.is_never_negative(all((bounds.low[source] >= 0).all() for source in node.sources)):
            bounds.low[node.id] = np.maximum(bounds.low[node.id], 0)
    return bounds


@dataclass(eq=False)
class Partition:
    """What all the parts of one space share, for a graph that ends in an affine node."""

    graph: Graph
    space: InputSpace
    budget: Budget
    is_tuned: bool = field(default=False, init=False)

    @cached_property
    def bounds(self) -> Bounds:
        """Back-substitution over the whole space."""
        return _with_signs(back_substitute(self.graph, self.space.outer, self.space.ball, self.budget))

    def tune(self, query: Query) -> Generator[None, None, None]:
        """Tighten `bounds` as `branch` does, once for all goals, if enough units beyond the first layer are open."""
        count = sum(len(open_units(self.bounds.phases[number])) for number in list(self.phased)[1:])
        if self.is_tuned or len(self.symbols):  # halving a few inputs tightens them sooner
            return
        if count < heuristics.OPEN_UNITS_WORTH_TUNING or not self.bounds.has_finite_noise:
            return
        from relucid.search.branch.tighter_bounds import tightened

        self.is_tuned, never_refuted = True, Gate(True, np.zeros(0, np.intp), ())
        box = Box(Ends.of_floats(self.space.outer[0]), Ends.of_floats(self.space.outer[1]))
        problem = Problem(self.graph, box, never_refuted, (), self.space.ball, self.graph)
        context = Context(problem, Judge(self.space.network, problem), query).with_bounds(self.bounds)
        self.bounds = _with_signs((yield from tightened(context, splits=0)).bounds)
        vars(self).pop("at_root", None)

    @property
    def root(self) -> SlopePart:
        return SlopePart(*self.space.outer, {})

    @cached_property
    def phased(self) -> dict[int, Node]:
        """The nodes whose phases can be split."""
        return {node.id: node for node, op in self.graph.nonlinear() if op.is_piecewise_linear and op.is_continuous}

    @cached_property
    def symbols(self) -> Indices:
        """The inputs that affine forms follow, if they are few enough for splitting them to pay."""
        free = self.space.box.free_inputs
        most = heuristics.FEW_INPUTS if self.graph.is_piecewise_linear else heuristics.SOME_INPUTS
        return free if len(free) <= most else free[:0]

    @property
    def cells(self) -> int:
        """The elements of working memory that each part of a batch takes."""
        return sum(self.graph.sizes.values()) * (1 + len(self.symbols) // 4)

    @cached_property
    def at_root(self) -> PartValues:
        values = {node: (low[:, None], self.bounds.high[node][:, None]) for node, low in self.bounds.low.items()}
        phases = {number: self._possible(node, values) for number, node in self.phased.items()}
        return PartValues(values, phases, np.zeros(1, bool), {})

    @staticmethod
    def _possible(node: Node, values: Boxes) -> Mask:
        low, high = values[node.sources[0]]
        if maximum := node.op.as_maximum:
            return maximum.may_win(low, high)
        assert node.op.as_activation
        return node.op.as_activation.phases(low.ravel(), high.ravel()).reshape(*low.shape, -1).swapaxes(1, 2)

    def values_in(self, parts: Sequence[SlopePart]) -> PartValues:
        root, count = self.at_root, len(parts)
        allowed = {
            number: np.stack([part.phases.get(number, root.phases[number][..., 0]) for part in parts], axis=-1)
            for number in self.phased
        }
        box = np.column_stack([part.low for part in parts]), np.column_stack([part.high for part in parts])
        batch = BoxBatch(self.graph.gamma + gamma(2 * len(self.symbols)), count)
        values, is_empty = Boxes(), np.zeros(count, bool)

        def add(number: int, forms: AffineForms) -> None:
            batch.add(number, forms)
            ends = box if number == INPUT else root.values[number]
            for node in self.phased.values():
                if node.sources[0] == number and (op := node.op.as_activation):
                    ends = intersection(ends, op.between(*root.values[number], *phase_run(allowed[node.id])))
            # The forms of a part that has overflowed say nothing.
            own = batch.interval(number)
            low, high = intersection(
                ends, (np.where(batch.is_lost, np.nan, own[0]), np.where(batch.is_lost, np.nan, own[1]))
            )
            is_empty[(low > high).any(axis=0)] = True
            values[number] = low, np.maximum(low, high)
            batch.narrow(number, values[number])

        centre, radius = centre_and_radius(box)
        is_symbol = self.symbols[:, None, None] == np.arange(len(centre))[:, None]
        add(INPUT, AffineForms(centre, np.where(is_symbol.any(axis=0), 0, radius), tuple(is_symbol * radius)))
        for node in self.graph.nodes:
            add(node.id, batch.advance(node, self.budget))
        phases = {}
        for number, node in self.phased.items():
            phases[number] = self._possible(node, values)
            if node.op.as_maximum:
                phases[number] &= allowed[number]
                is_empty |= ~phases[number].any(axis=1).all(axis=0)
        return PartValues(values, phases, is_empty, batch.forms)

    @cached_property
    def program(self) -> PhaseProgram | None:
        """None if the network is too large for an LP, or has no finite bounds."""
        from relucid.encoding.network import estimated_entries

        is_small = estimated_entries(self.bounds) <= heuristics.SLOPES_LP_ENTRIES
        return PhaseProgram(self) if is_small and self.bounds.has_finite_noise else None


class PhaseProgram:
    """The LP that asks whether a part has any input.

    Of those that it has, it prefers one whose outputs are near zero. Rounding and a saturated Sigmoid hide least there.
    """

    def __init__(self, partition: Partition) -> None:
        from relucid.encoding.relaxation import Relaxation

        graph, space = partition.graph, partition.space
        outputs = Elements.of_node(graph.last, graph.sizes[graph.last])
        sizes = [Comparison(((("Y", 0), sign),), ZERO, strict=False) for sign in (ONE, -ONE)]
        margins = [*sizes, *space.constraints]
        variables = {"X": space.network.variables["X"], "Y": outputs}
        bounds = partition.bounds.continued_on(
            with_margins(replace(space.network, graph=graph, variables=variables), margins)
        )
        bounds.advance(bounds.graph.nodes[-1], partition.budget)
        self._relaxation: Relaxation = Relaxation(bounds, np.arange(len(margins)) >= len(sizes))
        self._margins, self._partition = np.arange(len(margins)), partition
        self._inputs = self._relaxation.encoding.columns[INPUT]

    def _phases(self, part: SlopePart) -> dict[int, Mask]:
        return self._relaxation.encoding.bounds.phases | part.phases

    def solve(self, part: SlopePart) -> Solution:
        """Its bound is infinite if the part is proved to be empty."""
        limits = self._relaxation.limits(self._phases(part), self._margins)
        limits.low[self._inputs] = np.maximum(limits.low[self._inputs], part.low)
        limits.high[self._inputs] = np.minimum(limits.high[self._inputs], part.high)
        self._relaxation.lp.set_limits(limits)
        return self._relaxation.minimise(self._partition.budget.remaining)

    def inputs(self, point: Floats) -> Floats:
        return point[self._inputs]

    def errors(self, part: SlopePart, point: Floats) -> dict[int, Floats]:
        """For some nodes, how far each unit's value in a solution is from the truth."""
        errors, encoded = {}, self._relaxation.encoding.nonlinear
        for number, gaps in self._relaxation.wrong_units(self._phases(part), point).items():
            errors[number] = np.zeros(self._partition.graph.sizes[number])
            errors[number][encoded[number].units] = gaps
        return errors

    def inner_points(self, part: SlopePart, random: np.random.Generator) -> list[Floats]:
        """Some inputs on the way from the preferred corner of a part to the mean of several others."""
        preferred, corners = self.solve(part).point, []
        if preferred is None:
            return []
        cost, widths = np.zeros(len(preferred)), np.where(part.high > part.low, part.high - part.low, 1)
        for _ in range(heuristics.CORNERS_OF_A_CELL // 2):
            direction = random.normal(size=len(widths)) / widths
            for sign in (1, -1):
                cost[self._inputs] = sign * direction
                corners.append(self._relaxation.minimise(self._partition.budget.remaining, cost).point)
        middle = np.mean([preferred, *(corner for corner in corners if corner is not None)], axis=0)
        return [self.inputs(preferred + share * (middle - preferred)) for share in (1, 0.3, 0.1, 0.01)]
