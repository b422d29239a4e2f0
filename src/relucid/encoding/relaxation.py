"""The LP that asks how far below zero a set of margins can all be at once."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from relucid.basics.arrays import Floats, Indices, Mask
from relucid.basics.rounding import INPUT_CLEARANCE, LP_ZERO, TINY
from relucid.domains.backsub import Bounds
from relucid.encoding.network import Encoding
from relucid.model.graph import INPUT
from relucid.solvers.lp import LinearProgram, Solution


class Relaxation:
    """Minimise t with each required margin at most t. A margin `on_inputs` must be at most 0 instead."""

    def __init__(self, bounds: Bounds, on_inputs: Mask) -> None:
        self.encoding = encoding = Encoding(bounds)
        self._on_inputs, self._sizes = on_inputs, bounds.magnitude(bounds.graph.last)
        reach = 2 * self._sizes[~on_inputs].max(initial=0) + TINY
        (self._excess,) = encoding.rows.add_columns([-reach], [reach])
        encoding.rows.add_entries(encoding.margin_rows[~on_inputs], self._excess, -1.0)
        self._low, self._high = encoding.rows.column_bounds()
        self.lp = LinearProgram(self._low, self._high)
        self.lp.add_rows(*encoding.rows.entries(), *encoding.rows.row_bounds())
        self.lp.row_low[encoding.margin_rows] = -np.inf
        self._margin_limits = self.lp.row_high[encoding.margin_rows]
        self._cost = np.zeros(len(self._low))
        self._cost[self._excess] = 1.0
        self.zero = LP_ZERO * reach  # a value of t that HiGHS cannot tell from 0

    def solve(self, phases: Mapping[int, Mask], required: Indices, seconds: float, clear: bool = False) -> Solution:
        """With `clear`, leave room inside the constraints on inputs. The bound then proves nothing."""
        lp, rows = self.lp, self.encoding.margin_rows
        lp.low[:], lp.high[:], lp.row_high[rows] = self._low, self._high, np.inf
        clearance = INPUT_CLEARANCE * self._sizes * self._on_inputs if clear else 0.0
        lp.row_high[rows[required]] = (self._margin_limits - clearance)[required]
        self.encoding.restrict(phases, lp)
        return lp.minimise(self._cost, seconds)

    def inputs(self, point: Floats) -> Floats:
        return point[self.encoding.columns[INPUT]]

    def excess(self, point: Floats) -> float:
        return float(point[self._excess])
