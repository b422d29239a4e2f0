"""A mixed-integer program on HiGHS. Unlike the LP's, its answers cannot be checked: they rest on its tolerances."""

from __future__ import annotations

import math
import tempfile
import threading
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import highspy
import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.solvers.lp import STATUS, LinearProgram

_OPTIONS = {"presolve": "on", "simplex_strategy": 1, "mip_rel_gap": 0.0}


class MixedProgram(LinearProgram):
    """It is solved on a thread of its own, which fills `points` and raises `bound` as it goes."""

    def make_integer(self, columns: Indices) -> None:
        kinds = np.full(len(columns), highspy.HighsVarType.kInteger)
        self._highs.changeColsIntegrality(len(columns), columns.astype(np.int32), kinds)

    def start(self, cost: Floats, gap: float, seconds: float) -> None:
        """Begin to minimise, until the optimum is known to within `gap` or the time is up.

        The time limit also ends the stretches of HiGHS's work in which it does not look for an interrupt.
        """
        self.points: deque[Floats] = deque()
        self.bound, self._is_stopped = -math.inf, False
        self._cost_scale = self._send(cost)
        limits = {"mip_abs_gap": gap / self._cost_scale, "time_limit": max(seconds, 1e-3)}
        for name, value in (_OPTIONS | limits).items():
            self._highs.setOptionValue(name, value)
        self._highs.cbMipImprovingSolution.subscribe(self._on_solution)
        self._highs.cbMipInterrupt.subscribe(self._on_interrupt)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _on_solution(self, event: Any) -> None:
        self.points.append(np.array(event.data_out.mip_solution) * self._scale)

    def _on_interrupt(self, event: Any) -> None:
        self.bound = max(self.bound, event.data_out.mip_dual_bound * self._cost_scale)
        event.interrupt(self._is_stopped)

    def is_running(self, wait_seconds: float) -> bool:
        self._thread.join(wait_seconds)
        return self._thread.is_alive()

    def stop(self) -> None:
        """Interrupt HiGHS, and return once its thread has ended."""
        self._is_stopped = True
        self._thread.join()

    def conclude(self) -> int:
        """After the run, bring `bound` and `points` up to date, and return the number of nodes searched."""
        status, info = self._highs.getModelStatus(), self._highs.getInfo()
        if status == STATUS.kInfeasible:
            self.bound = math.inf
        elif status == STATUS.kOptimal:
            self.points.append(np.array(self._highs.getSolution().col_value) * self._scale)
            is_mixed = info.mip_node_count >= 0
            self.bound = (info.mip_dual_bound if is_mixed else info.objective_function_value) * self._cost_scale
        return max(info.mip_node_count, 0)

    def as_lp_file(self, names: Mapping[int, str]) -> str:
        for column in range(len(self._scale)):
            self._highs.passColName(column, names.get(column, f"v{column}"))
        with tempfile.TemporaryDirectory() as folder:
            self._highs.writeModel(str(Path(folder, "model.lp")))
            return Path(folder, "model.lp").read_text()
