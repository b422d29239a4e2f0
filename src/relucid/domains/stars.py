"""The domains whose elements are affine in shared variables: `zonotope`, `zonotope-join`, `star` and `exact`.

They differ in what they do with a unit that has several phases: relax it with a new variable, or split on it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from relucid.bounding.backsub import unsettled_arguments
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.errors import Undecided
from relucid.core.rounding import Reals
from relucid.domains.forms import Forms
from relucid.domains.predicate import Predicate
from relucid.domains.units import ActivationUnits, MaximumUnits, Units
from relucid.domains.walk import ForwardDomain, Part
from relucid.graph.graph import INPUT, Graph, Node
from relucid.ops import Activation, Affine, Coupled, Maximum
from relucid.ops.operator import Interval, open_units
from relucid.spec.problem import Gate

_MOST_CONJUNCTIONS = 256

# From some open units, all ranges, those units' phases and the predicate: their outputs, and a new predicate.
_Relax: TypeAlias = Callable[[Indices, Interval, Mask, Predicate], tuple[Forms, Predicate]]


class ZonotopeDomain(ForwardDomain[Forms]):
    """DeepZ: a unit lies between two parallel lines, and a new generator spans the gap."""

    matrices_held = 8
    slack_is_error = False  # if so, a gap widens the error and gets no generator

    def start(self, inputs: Predicate) -> Part[Forms]:
        return Part(inputs, {INPUT: Forms.of_variables(len(inputs))})

    def affine(self, part: Part[Forms], node: Node, op: Affine) -> Part[Forms]:
        sources = [part.values[source] for source in node.sources]
        return part.with_value(node, Forms.through(op, sources, part.predicate, self.graph.gamma))

    def activation(self, part: Part[Forms], node: Node, op: Activation) -> Iterable[Part[Forms]]:
        units = ActivationUnits(op, part.values[node.sources[0]])
        return self._split_then_relax(part, node, units, partial(self._relax_activation, units))

    def maximum(self, part: Part[Forms], node: Node, op: Maximum) -> Iterable[Part[Forms]]:
        units = MaximumUnits(op, part.values[node.sources[0]])
        return self._split_then_relax(part, node, units, partial(self._relax_maximum, units))

    def _split_then_relax(self, part: Part[Forms], node: Node, units: Units, relax: _Relax) -> Iterator[Part[Forms]]:
        """Split while the part has room to, and relax the units that are then still open."""
        stack: list[tuple[Part[Forms], Mask | None]] = [(part, None)]
        while stack:
            self.budget.check()
            part, allowed = stack.pop()
            ranges = self.ranges(part.predicate, units, allowed)
            if (ranges[0] > ranges[1]).any():
                continue
            phases = units.op.phases(*ranges)
            if allowed is not None:
                shared = phases & allowed
                phases = np.where(shared.any(axis=1, keepdims=True), shared, allowed)
            unit = _unit_to_split(part, units, ranges, phases)
            if unit is None:
                predicate = part.predicate
                outputs, unsettled = units.on_first_phase(phases, predicate)
                if len(unsettled):
                    forms, predicate = relax(unsettled, ranges, phases[unsettled], predicate)
                    outputs = outputs.replacing(unsettled, forms)
                yield replace(part.with_value(node, outputs, phases), predicate=predicate)
                continue
            for child, own in self._children(part, units, unit, phases):
                child = self.after_split(child, node, own)
                if child.is_settled:
                    yield child
                else:
                    stack.append((child, own))

    def _children(self, part: Part[Forms], units: Units, unit: int, phases: Mask) -> Iterator[tuple[Part[Forms], Mask]]:
        """A part, and its phases, for each phase of one unit that is not ruled out."""
        predicates = {}
        for phase in np.flatnonzero(phases[unit]).tolist():
            predicate = self.meet(part.predicate, *units.phase_rows(unit, phase, part.predicate))
            if predicate is not None:
                predicates[phase] = predicate
        for rank, (phase, predicate) in enumerate(predicates.items()):
            own = phases.copy()
            own[unit] = np.arange(own.shape[1]) == phase
            room = self.room_of_child(part.room, rank, len(predicates))
            yield replace(part, predicate=predicate, room=room, share=part.share / len(predicates)), own

    def coupled(self, part: Part[Forms], node: Node, op: Coupled) -> list[Part[Forms]]:
        """The room between its two planes becomes a new variable for each element."""
        sources = [part.values[source] for source in node.sources]
        planes = op.linearised([source.range(part.predicate) for source in sources])
        middle = replace(planes, bias=Reals.of(planes.bias.value))
        forms = Forms.through(middle, sources, part.predicate, self.graph.gamma)
        forms, predicate = forms.with_slack(-planes.bias.radius, planes.bias.radius, part.predicate)
        return [replace(part, predicate=predicate).with_value(node, forms)]

    def least(self, part: Part[Forms]) -> Floats:
        return part.values[self.graph.last].least(part.predicate, by_lp=True)

    def ranges(self, predicate: Predicate, units: Units, allowed: Mask | None) -> Interval:
        """The intervals of the units' arguments. They are crossed if the predicate is found to be empty."""
        return units.arguments.range(predicate)

    def meet(self, predicate: Predicate, rows: Floats, limits: Floats) -> Predicate | None:
        return predicate.shrunk_to(rows, limits)

    def room_of_child(self, room: int, rank: int, count: int) -> int:
        return (room + rank) // count

    def after_split(self, part: Part[Forms], node: Node, phases: Mask) -> Part[Forms]:
        """A search may tighten the part, or settle it."""
        return part

    def slope(self, op: Activation, low: Floats, high: Floats) -> Floats:
        return op.parallel_slope(low, high)

    def _relax_activation(
        self, units: ActivationUnits, chosen: Indices, ranges: Interval, phases: Mask, predicate: Predicate
    ) -> tuple[Forms, Predicate]:
        low, high = units.op.narrow(ranges[0][chosen], ranges[1][chosen], phases)
        return self.around_activation(units.op, units.arguments.take(chosen), low, high, predicate)

    def _relax_maximum(
        self, units: MaximumUnits, chosen: Indices, ranges: Interval, phases: Mask, predicate: Predicate
    ) -> tuple[Forms, Predicate]:
        op = Maximum(units.op.groups[chosen], units.op.source_size)
        return self.around_maximum(op, units.arguments, ranges, phases, predicate)

    def around_activation(
        self, op: Activation, arguments: Forms, low: Floats, high: Floats, predicate: Predicate
    ) -> tuple[Forms, Predicate]:
        slope = self.slope(op, low, high)
        tilted = arguments.scaled(slope, predicate)
        return tilted.with_slack(*op.offset_range(slope, low, high), predicate, self.slack_is_error)

    def around_maximum(
        self, op: Maximum, arguments: Forms, ranges: Interval, phases: Mask, predicate: Predicate
    ) -> tuple[Forms, Predicate]:
        """The favourite plus the most that a rival can beat it by, unless a plain interval is narrower."""
        favourite, (low, high) = arguments.take(op.favourites(*ranges, phases)), op.interval(*ranges)
        excess = MaximumUnits(op, arguments).excess(favourite, phases, predicate)
        is_kept = excess < high - low
        base = favourite.scaled(is_kept.astype(float), predicate)
        return base.with_slack(
            np.where(is_kept, 0, low), np.where(is_kept, excess, high), predicate, self.slack_is_error
        )


class JoinDomain(ZonotopeDomain):
    """AI2: meet with each phase, and keep up to `keep` zonotopes apart. Past that, the phases of a unit are joined.

    They differ in that one unit only, so its join has a closed form: the slope of least magnitude among theirs.
    """

    def __init__(self, graph: Graph, budget: Budget, keep: int = 1) -> None:
        super().__init__(graph, budget)
        self._keep = keep

    def start(self, inputs: Predicate) -> Part[Forms]:
        return replace(super().start(inputs), room=self._keep)

    def slope(self, op: Activation, low: Floats, high: Floats) -> Floats:
        if not op.is_continuous:
            return np.zeros(len(low))
        pieces = op.as_pieces
        if pieces is None:
            steepest = op.steepest(low, high)
            return np.clip(np.minimum(op.derivative(low), op.derivative(high)), -steepest, steepest)
        slopes = np.where(op.phases(low, high), pieces.slopes, np.nan)
        return np.clip(0, np.nanmin(slopes, axis=1), np.nanmax(slopes, axis=1))

    def around_maximum(
        self, op: Maximum, arguments: Forms, ranges: Interval, phases: Mask, predicate: Predicate
    ) -> tuple[Forms, Predicate]:
        members = np.where(phases, op.groups, op.favourites(*ranges, phases)[:, None]).T
        shared = arguments.take(members[0])
        for each in members:
            shared = shared.join(predicate, arguments.take(each), predicate)[0]
        lows, highs = zip(
            *(arguments.take(each).plus(-shared, predicate).range(predicate) for each in members), strict=True
        )
        return shared.with_slack(np.max(lows, axis=0), np.max(highs, axis=0), predicate)


class StarDomain(ZonotopeDomain):
    """An open unit becomes a variable that its tightest relaxation holds, and ranges come from LPs."""

    def ranges(self, predicate: Predicate, units: Units, allowed: Mask | None) -> Interval:
        low, high = units.arguments.range(predicate)
        if len(predicate.rows):
            for element in unsettled_arguments(units.op, low, high, allowed)[:, None]:
                self.budget.check()
                low[element], high[element] = units.arguments.take(element).range(predicate, by_lp=True)
        return low, high

    def meet(self, predicate: Predicate, rows: Floats, limits: Floats) -> Predicate | None:
        smaller = predicate.shrunk_to(rows, limits)
        return None if smaller is None else smaller.with_rows(rows, limits)

    def around_activation(
        self, op: Activation, arguments: Forms, low: Floats, high: Floats, predicate: Predicate
    ) -> tuple[Forms, Predicate]:
        outputs = Forms.of_variables(len(low), len(predicate))
        predicate = predicate.with_variables(*op.interval(low, high))
        # A convex unit lies below its chord, which is the first slope, and above its pieces: a ReLU's triangle.
        is_convex = op.is_convex_in_pieces
        for rank, slope in enumerate(op.row_slopes(low, high)):
            offsets = outputs.plus(arguments.scaled(-slope, predicate), predicate)
            least, most = op.offset_range(slope, low, high)
            if rank == 0 or not is_convex:
                predicate = predicate.with_rows(*offsets.at_most(most, len(predicate)))
            if rank > 0 or not is_convex:
                predicate = predicate.with_rows(*(-offsets).at_most(-least, len(predicate)))
        return outputs, predicate

    def around_maximum(
        self, op: Maximum, arguments: Forms, ranges: Interval, phases: Mask, predicate: Predicate
    ) -> tuple[Forms, Predicate]:
        outputs = Forms.of_variables(len(phases), len(predicate))
        predicate = predicate.with_variables(*op.interval(*ranges))
        slopes, offset = op.upper_plane(ranges[0][op.groups], ranges[1][op.groups], phases)
        above = outputs
        for members, weights, possible in zip(op.groups.T, slopes.T, phases.T, strict=True):
            below = arguments.take(members).plus(-outputs, predicate).take(possible)
            predicate = predicate.with_rows(*below.at_most(0.0, len(predicate)))
            above = above.plus(arguments.take(members).scaled(-weights, predicate), predicate)
        return outputs, predicate.with_rows(*above.at_most(offset, len(predicate)))

    def refutes(self, part: Part[Forms], goal: Gate) -> bool:
        return refuted_by_lp(part.values[self.graph.last], part.predicate, goal, 0.0)


class ExactDomain(StarDomain):
    """A union of stars, one for each linear region. It is complete, up to rounding."""

    # The only units that it leaves open are those whose phases differ by mere rounding.
    slack_is_error = True
    around_activation = ZonotopeDomain.around_activation
    around_maximum = ZonotopeDomain.around_maximum

    def start(self, inputs: Predicate) -> Part[Forms]:
        if not self.graph.is_piecewise_linear:
            raise Undecided("the exact domain needs a piecewise-linear network, and this one has curves or products")
        return replace(super().start(inputs), room=sys.maxsize)

    def room_of_child(self, room: int, rank: int, count: int) -> int:
        return room

    def ranges(self, predicate: Predicate, units: Units, allowed: Mask | None) -> Interval:
        """LPs run only until the next unit to split is known to be open."""
        op, arguments = units.op, units.arguments
        low, high = arguments.range(predicate)
        if not len(predicate.rows) or predicate.corners:
            return low, high
        if op.as_maximum:
            return (high + 1, high) if predicate.is_empty else (low, high)
        phases = op.phases(low, high)
        if allowed is not None:
            phases = phases & allowed
        unsettled = open_units(phases)
        stakes = units.stakes((low, high), phases, predicate)[unsettled]
        for unit in unsettled[np.argsort(-stakes)][:, None]:
            least, most = arguments.take(unit).range(predicate, by_lp=True)
            if len(open_units(op.phases(least, most))) and least <= most:
                break
            low[unit], high[unit] = least, most
        return low, high


def refuted_by_lp(margins: Forms, predicate: Predicate, goal: Gate, level: float) -> bool:
    """Whether the goal's value is above `level` wherever the predicate holds. Margins that go together share an LP."""
    quick, stack = margins.least(predicate), [(goal.margins, goal.gates)]
    for _ in range(_MOST_CONJUNCTIONS):
        if not stack:
            return True
        required, pending = stack.pop()
        if (quick[required] > level).any():
            continue
        if pending:
            stack += [(np.append(required, each.margins), pending[1:] + each.gates) for each in pending[0].choices()]
            continue
        narrowed = predicate.with_rows(*margins.take(required).at_most(level, len(predicate)))
        if not narrowed.is_empty:
            return False
    return not stack


def _unit_to_split(part: Part[Forms], units: Units, ranges: Interval, phases: Mask) -> int | None:
    """Of the units whose phases the part has room for, the one that relaxing would cost most, if any would."""
    candidates = units.splittable(phases)
    candidates = candidates[phases[candidates].sum(axis=1) <= part.room]
    if not len(candidates):
        return None
    stakes = units.stakes(ranges, phases, part.predicate)[candidates]
    return int(candidates[stakes.argmax()]) if stakes.any() else None
