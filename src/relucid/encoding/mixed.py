"""The exact mixed-integer form of a problem: its linear relaxation, plus a binary for each phase and each choice."""

from __future__ import annotations

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.core.arrays import Indices
from relucid.core.errors import Undecided
from relucid.core.rounding import TINY
from relucid.encoding.network import Encoding
from relucid.solvers.milp import MixedProgram
from relucid.spec.problem import Gate


class MixedEncoding:
    """The goal's value is at most the variable `excess`, and that is at most `most_excess`."""

    def __init__(self, encoding: Encoding, goal: Gate, most_excess: float, unscaled: Indices | None = None) -> None:
        bounds: Bounds = encoding.bounds
        self._rows, low, high = encoding.rows, bounds.low[bounds.graph.last], bounds.high[bounds.graph.last]
        self._integers = [
            rows.add_choices(bounds.phases[node], self._rows) for node, rows in encoding.nonlinear.items()
        ]
        self._margins = self._rows.add_columns(low, high)
        self._rows.add_entries(encoding.margin_rows, self._margins, -1.0)
        least = min(float(goal.value(low)), most_excess)
        (self.excess,) = self._rows.add_columns([least], [min(max(float(goal.value(high)), least) + TINY, most_excess)])
        self._room = np.maximum(high - least, 0)
        self._require(goal, self._rows.add_columns([1.0], [1.0]))
        limits = self._rows.limits()
        if not np.isfinite([limits.low, limits.high]).all():
            raise Undecided("the bounds overflow, so there is no mixed-integer form")
        integers = np.concatenate([np.zeros(0, np.intp), *self._integers])
        self.program = MixedProgram(
            limits.low, limits.high, np.append(integers, unscaled if unscaled is not None else integers)
        )
        self.program.add_rows(*self._rows.entries(), limits.row_low, limits.row_high)
        self.program.make_integer(integers)

    def _require(self, gate: Gate, switch: Indices) -> None:
        """An all-gate holds when the variable `switch` is 1."""
        room, margins = self._room[gate.margins], self._margins[gate.margins]
        self._rows.add_rows(len(room), -np.inf, room, (margins, 1.0), (self.excess, -1.0), (switch, room))
        for child in gate.gates:
            choices = child.choices()
            picks = self._rows.add_columns(np.zeros(len(choices)), 1.0)
            self._integers.append(picks)
            self._rows.add_entries(np.repeat(self._rows.add_rows(1, 0.0, 0.0, (switch, -1.0)), len(picks)), picks, 1.0)
            for choice, pick in zip(choices, picks[:, None], strict=True):
                self._require(choice, pick)
