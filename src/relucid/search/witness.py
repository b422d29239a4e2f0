"""The one place where a candidate becomes a witness."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from relucid.basics.arrays import Array, Floats
from relucid.basics.errors import Undecided
from relucid.basics.result import Witness
from relucid.model.formula import Comparison
from relucid.model.graph import INPUT
from relucid.model.intervals import propagate
from relucid.model.network import Network
from relucid.model.problem import Problem


class Found(Exception):
    """Ends every search of a query."""

    def __init__(self, witness: Witness) -> None:
        self.witness = witness


def _is_met(comparison: Comparison, values: dict[str, Sequence[float] | Sequence[Fraction]]) -> bool:
    total = sum((weight * Fraction(values[name][index]) for (name, index), weight in comparison.terms), Fraction(0))
    return comparison.accepts(total)


@dataclass(frozen=True, eq=False)
class Judge:
    network: Network
    problem: Problem

    def confirm(self, point: Floats) -> Witness | None:
        """A witness at or next to `point`, in the network's own number type."""
        if not np.isfinite(point).all():
            return None
        if self.network.replay is None:
            return self.confirm_real([Fraction(repr(value)) for value in point.tolist()])
        if self._runtime_box is None:
            return None
        inputs = np.clip(point.astype(self.network.element_type), *self._runtime_box)
        outputs = self.network.replay(inputs)
        if not np.isfinite(outputs).all():
            return None
        values = {"X": inputs.tolist(), "Y": outputs.tolist()}
        met = np.array([_is_met(comparison, values) for comparison in self.problem.comparisons])
        # Clipping to the exact box puts a pinned input back at its stated value.
        if not (self.problem.goal.holds(met) and self.confirm_real([Fraction(value) for value in values["X"]])):
            return None
        shaped = inputs.reshape(self.network.input_shape), outputs.reshape(self.network.output_shape)
        return Witness(*shaped, self.network.element_type)

    def confirm_real(self, point: Sequence[Fraction]) -> Witness | None:
        """A witness over the real numbers at the point of the box that is nearest to `point`."""
        box = self.problem.box
        exact = tuple(box.nearest(index, value) for index, value in enumerate(point))
        if not self._holds_over_reals(exact):
            return None
        inputs = np.array(exact, dtype=np.float64)
        outputs = self.network.variables["Y"].read(self.network.graph.evaluate(inputs[:, None]))
        return Witness(
            inputs.reshape(self.network.input_shape), outputs.reshape(self.network.output_shape), "real", exact
        )

    def _holds_over_reals(self, point: tuple[Fraction, ...]) -> bool:
        problem, nearest = self.problem, np.array(point, dtype=np.float64)
        enclosure = propagate(problem.graph, np.nextafter(nearest, -np.inf), np.nextafter(nearest, np.inf))
        surely, perhaps = enclosure.high[problem.graph.last] < 0, enclosure.low[problem.graph.last] <= 0
        for row in np.flatnonzero(problem.on_inputs & perhaps & ~surely):
            surely[row] = perhaps[row] = _is_met(problem.comparisons[row], {"X": point})
        if problem.goal.holds(surely) or not problem.goal.holds(perhaps):
            return problem.goal.holds(surely)
        try:
            margins = problem.graph.evaluate(np.array(point, dtype=object)[:, None])[problem.graph.last]
        except Undecided:
            return False
        return problem.goal.holds(problem.met(margins[:, 0]))

    @cached_property
    def _runtime_box(self) -> tuple[Array, Array] | None:
        """The least and greatest value of each input in the runtime's type, or None if some input has none."""
        box, dtype = self.problem.box, np.dtype(self.network.element_type)
        ends = []
        for outer, inwards in zip(box.outer, (np.inf, -np.inf), strict=True):
            largest = np.finfo(dtype).max
            end = np.clip(outer, -largest, largest).astype(dtype)
            for index in self.problem.free_inputs.tolist():
                if not box.contains(index, Fraction(float(end[index]))):
                    end[index] = np.nextafter(end[index], dtype.type(inwards))
                    if not (np.isfinite(end[index]) and box.contains(index, Fraction(float(end[index])))):
                        return None
            ends.append(end)
        pinned = np.setdiff1d(np.arange(self.problem.graph.sizes[INPUT]), self.problem.free_inputs, assume_unique=True)
        ends[0][pinned] = ends[1][pinned] = np.array([box.lower[index] for index in pinned], dtype=np.float64)
        return ends[0], ends[1]
