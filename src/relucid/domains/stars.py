"""The domains whose elements are affine in shared variables: `zonotope`, `zonotope-join`, `star` and `exact`.

They differ in what they do with a unit that has several phases: relax it with a new variable, or split on it.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from relucid.bounding.backsub import unsettled_arguments
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.errors import Undecided
from relucid.core.rounding import Reals
from relucid.domains.forms import Forms
from relucid.domains.predicate import Predicate
from relucid.domains.walk import Domain, Part
from relucid.graph.graph import INPUT, Graph, Node
from relucid.ops import Activation, Affine, Coupled, Maximum, Nonlinear, Piecewise, PiecewiseLinear, Smooth
from relucid.ops.activation import RELU, Line
from relucid.ops.operator import open_units
from relucid.spec.problem import Gate

_MOST_CONJUNCTIONS = 256


def phase_rows(op: Nonlinear, arguments: Forms, unit: int, phase: int, predicate: Predicate) -> tuple[Floats, Floats]:
    """The constraints on the variables under which a unit has a phase."""
    if isinstance(op, Maximum):
        rivals = arguments.take(np.delete(op.groups[unit], phase)[np.delete(op.distinct[unit], phase)])
        winner = arguments.take(np.full(len(rivals), op.groups[unit, phase]))
        return rivals.plus(-winner, predicate).at_most(0.0, len(predicate))
    low, high = op.edge(np.array([phase, phase + 1]), np.zeros(2), np.zeros(2))
    signs = np.array([-1.0, 1.0])
    both = arguments.take(np.array([unit, unit])).along(Line(signs, np.zeros(2)), predicate)
    rows, limits = both.at_most(np.array([-low, high]), len(predicate))
    return rows[np.isfinite(limits)], limits[np.isfinite(limits)]


class ZonotopeDomain(Domain[Forms]):
    """DeepZ: a unit lies between two parallel lines, and a new generator spans the gap."""

    slack_is_error = False  # it never gets a generator

    def start(self, inputs: Predicate) -> Part[Forms]:
        return Part(inputs, {INPUT: Forms.of_variables(len(inputs))})

    def affine(self, part: Part[Forms], node: Node, op: Affine) -> Part[Forms]:
        sources = [part.values[source] for source in node.sources]
        return part.with_value(node, Forms.through(op, sources, part.predicate, self.graph.gamma))

    def activation(self, part: Part[Forms], node: Node, op: Nonlinear) -> Iterable[Part[Forms]]:
        """Split while the part has room to, and relax the units that are then still open."""
        arguments = part.values[node.sources[0]]
        stack: list[tuple[Part[Forms], Mask | None]] = [(part, None)]
        while stack:
            self.budget.check()
            part, allowed = stack.pop()
            low, high = self.ranges(part, node, op, allowed)
            phases = op.phases(low, high) & (True if allowed is None else allowed)
            if allowed is not None:
                phases = np.where(phases.any(axis=1, keepdims=True), phases, allowed)
            if (low > high).any():
                continue
            units = np.zeros(0, np.intp) if isinstance(op, Smooth) else open_units(phases)
            units = units[phases[units].sum(axis=1) <= part.room]
            stakes = _stakes(op, arguments, (low, high), phases, part.predicate)[units] if len(units) else np.zeros(0)
            if not stakes.any():
                yield self.relaxed(part, node, op, (low, high), phases)
                continue
            unit = int(units[stakes.argmax()])
            children = []
            for phase in np.flatnonzero(phases[unit]).tolist():
                predicate = self.meet(part.predicate, *phase_rows(op, arguments, unit, phase, part.predicate))
                if predicate is not None:
                    own = phases.copy()
                    own[unit] = np.arange(own.shape[1]) == phase
                    children.append((replace(part, predicate=predicate), own))
            for rank, (child, own) in enumerate(children):
                room = self.room_of_child(part.room, rank, len(children))
                child = self.after_split(replace(child, room=room, share=part.share / len(children)), node, own)
                if child.is_settled:
                    yield child
                else:
                    stack.append((child, own))

    maximum = activation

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

    def ranges(self, part: Part[Forms], node: Node, op: Nonlinear, allowed: Mask | None) -> tuple[Floats, Floats]:
        """Of the node's arguments. They are crossed if the part is empty."""
        return part.values[node.sources[0]].range(part.predicate)

    def meet(self, predicate: Predicate, rows: Floats, limits: Floats) -> Predicate | None:
        return predicate.shrunk_to(rows, limits)

    def room_of_child(self, room: int, rank: int, count: int) -> int:
        return (room + rank) // count

    def after_split(self, part: Part[Forms], node: Node, phases: Mask) -> Part[Forms]:
        """A search may tighten the part, or settle it."""
        return part

    def slope(self, op: Activation, low: Floats, high: Floats) -> Floats:
        return op.parallel_slope(low, high)

    def relaxed(
        self, part: Part[Forms], node: Node, op: Nonlinear, ranges: tuple[Floats, Floats], phases: Mask
    ) -> Part[Forms]:
        arguments, predicate = part.values[node.sources[0]], part.predicate
        units = np.arange(node.size) if isinstance(op, Smooth) else open_units(phases)
        outputs = _on_first_phase(op, arguments, phases, predicate)
        if len(units):
            if isinstance(op, Maximum):
                forms, predicate = self.around_maximum(
                    Maximum(op.groups[units], op.source_size), arguments, ranges, phases[units], predicate
                )
            else:
                low, high = op.narrow(ranges[0][units], ranges[1][units], phases[units])
                forms, predicate = self.around_activation(op, arguments.take(units), low, high, predicate)
            outputs = outputs.replacing(units, forms)
        return replace(part.with_value(node, outputs, phases), predicate=predicate)

    def around_activation(
        self, op: Activation, arguments: Forms, low: Floats, high: Floats, predicate: Predicate
    ) -> tuple[Forms, Predicate]:
        slope = self.slope(op, low, high)
        tilted = arguments.along(Line(slope, 0 * slope), predicate)
        return tilted.with_slack(*op.offset_range(slope, low, high), predicate, self.slack_is_error)

    def around_maximum(
        self, op: Maximum, arguments: Forms, ranges: tuple[Floats, Floats], phases: Mask, predicate: Predicate
    ) -> tuple[Forms, Predicate]:
        """The favourite plus the most that a rival can beat it by, unless a plain interval is narrower."""
        favourite, (low, high) = arguments.take(op.favourites(*ranges, phases)), op.interval(*ranges)
        excess = _excess(op, arguments, favourite, phases, predicate)
        is_kept = excess < high - low
        base = favourite.along(Line(is_kept.astype(float), np.zeros(len(low))), predicate)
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
        if not isinstance(op, PiecewiseLinear):
            return np.minimum(op.derivative(low), op.derivative(high))
        slopes = np.where(op.phases(low, high), op.slopes, np.nan)
        return np.clip(0, np.nanmin(slopes, axis=1), np.nanmax(slopes, axis=1))

    def around_maximum(
        self, op: Maximum, arguments: Forms, ranges: tuple[Floats, Floats], phases: Mask, predicate: Predicate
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

    def ranges(self, part: Part[Forms], node: Node, op: Nonlinear, allowed: Mask | None) -> tuple[Floats, Floats]:
        arguments = part.values[node.sources[0]]
        low, high = arguments.range(part.predicate)
        chosen = unsettled_arguments(op, low, high, allowed)
        for element in chosen[:, None] if len(part.predicate.rows) else ():
            self.budget.check()
            low[element], high[element] = arguments.take(element).range(part.predicate, by_lp=True)
        return low, high

    def meet(self, predicate: Predicate, rows: Floats, limits: Floats) -> Predicate | None:
        smaller = predicate.shrunk_to(rows, limits)
        return None if smaller is None else smaller.with_rows(rows, limits)

    def around_activation(
        self, op: Activation, arguments: Forms, low: Floats, high: Floats, predicate: Predicate
    ) -> tuple[Forms, Predicate]:
        outputs, predicate = (
            Forms.of_variables(len(low), len(predicate)),
            predicate.with_variables(*op.interval(low, high)),
        )
        slopes = op.row_slopes(low, high)
        for rank, slope in enumerate(slopes):
            offsets = outputs.plus(arguments.along(Line(-slope, 0 * slope), predicate), predicate)
            least, most = op.offset_range(slope, low, high)
            # For a ReLU, that is the triangle: below the chord, above the two pieces.
            for forms, limit in [(offsets, most), (-offsets, -least)][
                (op == RELU and rank > 0) : 2 - (op == RELU and rank == 0)
            ]:
                predicate = predicate.with_rows(*forms.at_most(limit, len(predicate)))
        return outputs, predicate

    def around_maximum(
        self, op: Maximum, arguments: Forms, ranges: tuple[Floats, Floats], phases: Mask, predicate: Predicate
    ) -> tuple[Forms, Predicate]:
        outputs, predicate = (
            Forms.of_variables(len(phases), len(predicate)),
            predicate.with_variables(*op.interval(*ranges)),
        )
        slopes, offset = op.upper_plane(ranges[0][op.groups], ranges[1][op.groups], phases)
        above = outputs
        for members, weights, possible in zip(op.groups.T, slopes.T, phases.T, strict=True):
            below = arguments.take(members).plus(-outputs, predicate).take(possible)
            predicate = predicate.with_rows(*below.at_most(0.0, len(predicate)))
            above = above.plus(arguments.take(members).along(Line(-weights, 0 * weights), predicate), predicate)
        return outputs, predicate.with_rows(*above.at_most(offset, len(predicate)))

    def refutes(self, part: Part[Forms], goal: Gate) -> bool:
        return refuted_by_lp(part.values[self.graph.last], part.predicate, goal, 0.0)


class ExactDomain(StarDomain):
    """A union of stars, one for each linear region."""

    # The only units that it leaves open are those whose phases differ by mere rounding.
    slack_is_error = True
    around_activation = ZonotopeDomain.around_activation
    around_maximum = ZonotopeDomain.around_maximum

    def start(self, inputs: Predicate) -> Part[Forms]:
        if not self.graph.is_piecewise_linear:
            raise Undecided("the exact domain needs a piecewise-linear network, and this one has smooth activations")
        return replace(super().start(inputs), room=sys.maxsize)

    def room_of_child(self, room: int, rank: int, count: int) -> int:
        return room

    def ranges(self, part: Part[Forms], node: Node, op: Nonlinear, allowed: Mask | None) -> tuple[Floats, Floats]:
        """LPs run only until the next unit to split is known to be open."""
        arguments, predicate = part.values[node.sources[0]], part.predicate
        low, high = arguments.range(predicate)
        if not len(predicate.rows) or predicate.corners:
            return low, high
        if isinstance(op, Maximum):
            return (high + 1, high) if predicate.is_empty else (low, high)
        phases = op.phases(low, high) & (True if allowed is None else allowed)
        units = open_units(phases)
        for unit in units[np.argsort(-_stakes(op, arguments, (low, high), phases, predicate)[units])][:, None]:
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


def _excess(op: Maximum, arguments: Forms, favourite: Forms, phases: Mask, predicate: Predicate) -> Floats:
    """The most that a possible winner can beat each unit's favourite by."""
    beats = [-favourite.plus(-arguments.take(members), predicate).least(predicate) for members in op.groups.T]
    return np.where(phases, np.transpose(beats), 0).max(axis=1, initial=0)


def _stakes(
    op: Nonlinear, arguments: Forms, ranges: tuple[Floats, Floats], phases: Mask, predicate: Predicate
) -> Floats:
    """How much relaxing each unit would lose. It is 0 for a tie, as splitting ties only doubles the parts."""
    if isinstance(op, Maximum):
        loss = _excess(op, arguments, arguments.take(op.favourites(*ranges, phases)), phases, predicate)
        return np.where(loss <= op.evaluate(arguments.rounding_level(predicate)), 0, np.nan_to_num(loss, nan=np.inf))
    least, most = op.offset_range(op.chord(*ranges), *ranges)
    return np.where(most - least <= arguments.rounding_level(predicate), 0, np.nan_to_num(most - least, nan=np.inf))


def _on_first_phase(op: Nonlinear, arguments: Forms, phases: Mask, predicate: Predicate) -> Forms:
    """The outputs, which are right for the units that have one phase, unless they are `Smooth`."""
    first: Indices = phases.argmax(axis=1)
    if isinstance(op, Maximum):
        return arguments.take(op.groups[np.arange(len(first)), first])
    return (
        arguments.along(Line(*op.piece(first, arguments.offset)), predicate) if isinstance(op, Piecewise) else arguments
    )
