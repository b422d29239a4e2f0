"""A problem at single inputs, as onnxruntime computes them from the user's own file."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.core.result import Witness
from relucid.core.rounding import TINY, as_fractions, gamma
from relucid.graph.network import Network
from relucid.ops.maps import Sparse
from relucid.search.judging.reals import margin_of
from relucid.spec.problem import Problem

# Values of `Witness.replays`. A witness with one of the last two is kept in reserve while a better one is sought.
FUSED, AS_WRITTEN, BY_ROUNDING = "fused", "as written", "by rounding"
_NO_BOUND = 2.0**1000  # stands for an infinite error among Fractions


@dataclass(frozen=True, eq=False)
class InTheRuntime:
    network: Network
    problem: Problem

    def least_values(self, points: Floats) -> Floats:
        """A lower bound on the goal's value in onnxruntime at each of these points, [input, point]."""
        network, values = self.network, np.full(points.shape[1], np.inf)
        if network.whole_inputs and self.box:
            points = self.taken(points)
        inputs, (weights, limits) = points.T.astype(network.element_type, order="C"), self._on_ports
        absolute = weights.with_weights(np.abs(weights.weights))
        for replay in filter(None, (network.replay, network.replay_as_written)):
            ports = np.hstack([inputs, [replay(each) for each in inputs]], dtype=float).T
            error = gamma(len(ports)) * (absolute.apply(np.abs(ports)) + np.abs(limits)) + TINY
            if network.replay_error and network.runs_quantized:  # only there does a proof rest on these values
                error = np.fmin(error + self._replay_errors(inputs), _NO_BOUND)
            values = np.fmin(values, self.problem.goal.value(weights.apply(ports) - limits - error))
        return values

    @cached_property
    def _on_ports(self) -> tuple[Sparse, Floats]:
        """The comparisons' left sides, as a map of X followed by Y, and their limits."""
        comparisons, inputs = self.problem.comparisons, self.network.graph.input_size
        starts = {"X": 0, "Y": inputs}
        terms = [(row, starts[name] + i, w) for row, each in enumerate(comparisons) for (name, i), w in each.terms]
        rows, columns, weights = np.array(terms, dtype=float).reshape(-1, 3).T
        shape = len(comparisons), inputs + len(self.network.variables["Y"])
        limits = np.array([[each.limit] for each in comparisons], dtype=float)
        return Sparse(weights, rows.astype(np.intp), columns.astype(np.intp), *shape), limits

    def as_written(self, witness: Witness) -> Witness:
        """The same input, with the outputs of the graph as it is written, with no fused kernels."""
        if self.network.replay_as_written is None:
            return witness
        outputs = self.network.replay_as_written(witness.inputs.ravel()).reshape(witness.outputs.shape)
        return replace(witness, outputs=outputs, replays=(AS_WRITTEN,))

    def shows(self, witness: Witness) -> bool:
        """Whether the goal holds of these inputs and outputs, with no tolerance."""
        return self._meets_goal(witness, side=1)

    def may_show(self, witness: Witness) -> bool:
        """Whether the goal holds of any outputs that are within the replay's error of these."""
        return self._meets_goal(witness, side=-1)

    def _meets_goal(self, witness: Witness, side: int) -> bool:
        is_finite = bool(np.isfinite(witness.outputs).all())
        return is_finite and self.problem.goal.holds(self.problem.met(self.margins(witness, side)))

    def margins(self, witness: Witness, side: int = 1) -> Array:
        """Exact margins. Where the replay only approximates an output, bounds from above (`side` 1) or below (-1)."""
        values = {"X": witness.inputs.ravel().tolist(), "Y": witness.outputs.ravel().tolist()}
        margins = np.array([margin_of(comparison, values) for comparison in self.problem.comparisons], dtype=object)
        if pins := self._compared_pins:  # a proof takes their stated values, so a witness must do with both
            values["X"] = [pins.get(index, value) for index, value in enumerate(values["X"])]
            stated = np.array([margin_of(comparison, values) for comparison in self.problem.comparisons], dtype=object)
            margins = np.maximum(margins, stated) if side > 0 else np.minimum(margins, stated)
        if self.network.replay_error is None:
            return margins
        errors = np.fmin(self._replay_errors(witness.inputs.reshape(1, -1))[:, 0], _NO_BOUND)
        return margins + side * as_fractions(errors)

    @cached_property
    def _compared_pins(self) -> dict[int, Fraction]:
        """The stated value of each pinned input that a comparison names."""
        box, terms = self.problem.box, (term for each in self.problem.comparisons for term, _ in each.terms)
        return {index: box.low[index] for name, index in terms if name == "X" and not box.is_free[index]}

    def _replay_errors(self, inputs: Array) -> Floats:
        """[margin, point]: how far the replay's approximations can move each margin, for inputs as [point, input]."""
        assert self.network.replay_error
        weights, _ = self._on_ports
        errors = np.hstack([np.zeros(inputs.shape), [self.network.replay_error(each) for each in inputs]]).T
        return weights.with_weights(np.abs(weights.weights)).apply(errors) * (1 + gamma(len(errors)))

    @cached_property
    def box(self) -> tuple[Array, Array] | None:
        """The least and greatest value of each input in the runtime's type, or None if some input has none."""
        box, whole = self.problem.box.in_type(self.network.element_type), self.network.whole_inputs
        if box is None or whole is None:
            return box
        low, high = whole.narrowed(*box)
        # A pinned input that is an integer is never replayed at another value.
        is_inside = self.problem.box.contains_floats(low)[whole.positions]
        return (low, high) if is_inside.all() and (low <= high).all() else None

    @cached_property
    @np.errstate(over="ignore")
    def covered_box(self) -> tuple[Array, Array] | None:
        """The inputs that a proof must cover. With `rounds_inputs`, a closed end is the nearest value of the type."""
        box, dtype = self.problem.box, self.network.element_type
        if not self.network.rounds_inputs or self.network.whole_inputs:
            return self.box
        low, high = (np.nan_to_num(end.nearest_floats().astype(dtype)) for end in (box.low, box.high))
        for i in box.open_lower:
            if low[i] < box.inner[0][i]:
                low[i] = np.nextafter(low[i], np.inf)
        for i in box.open_upper:
            if high[i] > box.inner[1][i]:
                high[i] = np.nextafter(high[i], -np.inf)
        return (low, high) if (low <= high).all() else None

    def may_show_outside(self, point: Floats) -> bool:
        """Whether the goal may hold at the nearest input of `covered_box`, where that is outside the region."""
        network = self.network
        if self.covered_box is None or self.covered_box is self.box:
            return False
        inputs = np.clip(point, *self.covered_box).astype(network.element_type)
        if self.problem.box.contains_floats(inputs).all():
            return False
        run = Witness(inputs, network.run(inputs), network.element_type)
        return self.may_show(run) or self.may_show(self.as_written(run))

    def taken(self, points: Floats) -> Array:
        """The nearest inputs of the box that the runtime takes, for points as [input] or [input, point]."""
        assert self.box
        whole = self.network.whole_inputs
        inputs = (whole.rounded(points) if whole else points).astype(self.network.element_type)
        return np.clip(inputs.T, *self.box).T
