"""The units of a nonlinear node whose arguments are affine forms: how to split one, and what that would win."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from relucid.core.arrays import Floats, Indices, Mask
from relucid.domains.forms import Forms
from relucid.domains.predicate import Predicate
from relucid.ops import Activation, Maximum
from relucid.ops.activation import Line
from relucid.ops.operator import Interval, open_units


@dataclass(frozen=True, eq=False)
class ActivationUnits:
    op: Activation
    arguments: Forms

    def splittable(self, phases: Mask) -> Indices:
        """A curve is never split, since it is not linear in any phase."""
        return open_units(phases) if self.op.as_pieces else np.zeros(0, np.intp)

    def phase_rows(self, unit: int, phase: int, predicate: Predicate) -> tuple[Floats, Floats]:
        """Rows and limits on the variables, under which a unit has a phase."""
        low, high = self.op.edge(np.array([phase, phase + 1]), np.zeros(2), np.zeros(2))
        both_signs = self.arguments.take(np.array([unit, unit])).scaled(np.array([-1.0, 1.0]), predicate)
        rows, limits = both_signs.at_most(np.array([-low, high]), len(predicate))
        return rows[np.isfinite(limits)], limits[np.isfinite(limits)]

    def stakes(self, ranges: Interval, phases: Mask, predicate: Predicate) -> Floats:
        """How much relaxing each unit would lose, or 0 if that is mere rounding."""
        least, most = self.op.offset_range(self.op.chord(*ranges), *ranges)
        is_rounding = most - least <= self.arguments.rounding_level(predicate)
        return np.where(is_rounding, 0, np.nan_to_num(most - least, nan=np.inf))

    def on_first_phase(self, phases: Mask, predicate: Predicate) -> tuple[Forms, Indices]:
        """The outputs if each unit has its first phase, and the units for which those are wrong."""
        if pieces := self.op.as_pieces:
            line = Line(*pieces.piece(phases.argmax(axis=1), self.arguments.offset))
            return self.arguments.along(line, predicate), open_units(phases)
        return self.arguments, np.arange(len(phases))


@dataclass(frozen=True, eq=False)
class MaximumUnits:
    op: Maximum
    arguments: Forms

    def splittable(self, phases: Mask) -> Indices:
        return open_units(phases)

    def phase_rows(self, unit: int, phase: int, predicate: Predicate) -> tuple[Floats, Floats]:
        """Rows and limits on the variables, under which one candidate wins a unit."""
        group, is_distinct = self.op.groups[unit], self.op.distinct[unit]
        rivals = self.arguments.take(np.delete(group, phase)[np.delete(is_distinct, phase)])
        winner = self.arguments.take(np.full(len(rivals), group[phase]))
        return rivals.plus(-winner, predicate).at_most(0.0, len(predicate))

    def stakes(self, ranges: Interval, phases: Mask, predicate: Predicate) -> Floats:
        """How much relaxing each unit would lose. It is 0 for a tie, as splitting ties only doubles the parts."""
        loss = self.excess(self.arguments.take(self.op.favourites(*ranges, phases)), phases, predicate)
        is_tie = loss <= self.op.evaluate(self.arguments.rounding_level(predicate))
        return np.where(is_tie, 0, np.nan_to_num(loss, nan=np.inf))

    def excess(self, favourite: Forms, phases: Mask, predicate: Predicate) -> Floats:
        """The most that a possible winner can beat each unit's favourite by."""
        leads = [
            favourite.plus(-self.arguments.take(rivals), predicate).least(predicate) for rivals in self.op.groups.T
        ]
        return np.where(phases, -np.transpose(leads), 0).max(axis=1, initial=0)

    def on_first_phase(self, phases: Mask, predicate: Predicate) -> tuple[Forms, Indices]:
        """The outputs if each unit's first candidate wins, and the units for which another may."""
        winners = self.op.groups[np.arange(len(phases)), phases.argmax(axis=1)]
        return self.arguments.take(winners), open_units(phases)


Units: TypeAlias = ActivationUnits | MaximumUnits
