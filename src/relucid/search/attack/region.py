"""The inputs that the attack may try: drawing them, and bringing others back among them."""

from __future__ import annotations

import numpy as np

from relucid.bounding.device import Device
from relucid.core.arrays import Array, Floats, Indices
from relucid.core.rounding import INPUT_CLEARANCE
from relucid.core.tensors import DeviceConstant, namespace
from relucid.ops.maps import Sparse
from relucid.search import heuristics
from relucid.search.attack.gradients import FLOOR
from relucid.spec.problem import Problem
from relucid.spec.projection import BallProjection
from relucid.spec.regions import as_safe_rows


class _InputConstraints:
    """The linear constraints among inputs that every witness meets."""

    def __init__(self, problem: Problem, margins: Indices, dtype: str) -> None:
        magnitudes = np.abs(problem.box.outer).max(axis=0)
        rows, columns, weights, limits = as_safe_rows([problem.comparisons[m] for m in margins], magnitudes)
        self._map = Sparse(weights.astype(dtype), rows, columns, len(margins), problem.graph.input_size)
        absolute = self._map.with_weights(np.abs(self._map.weights))
        sizes = absolute.apply(magnitudes[:, None])
        self._limits = DeviceConstant((limits[:, None] - INPUT_CLEARANCE * sizes).astype(dtype))
        self._norms = DeviceConstant(np.bincount(rows, weights**2)[:, None].astype(dtype) + FLOOR)
        self._touches = self._map.with_weights(np.ones(len(rows), dtype))

    def project(self, points: Array) -> Array:
        """One step towards the polytope: each input moves by the mean of what its broken constraints ask."""
        excess = (self._map.apply(points) - self._limits.like(points)).clip(0)
        broken = self._touches.apply_transpose(namespace(points).sign(excess))
        asked = self._map.apply_transpose(excess / self._norms.like(points))
        return points - heuristics.PROJECTION_OVERSHOOT * asked / broken.clip(1)


class AttackRegion:
    """A problem's box, its ball and its constraints among inputs. Points are [input, start], on the device."""

    def __init__(self, problem: Problem, centre: Floats, constraints: Indices, device: Device, dtype: str) -> None:
        """`constraints` are the margins that read only inputs, and that every witness must meet."""
        self.ball, self._device, self._dtype = problem.ball, device, dtype
        reach = heuristics.CODE_REACH if problem.decoding else 0.0
        low, high = (self.put(end[:, None]) for end in problem.box.outer)
        self.low, self.high, self.centre = low - reach, high + reach, self.put(centre[:, None])
        self.least_stride: Array | float = heuristics.LEAST_STRIDE
        if problem.decoding:
            self.least_stride = heuristics.LEAST_CODE_MOVE / (self.high - self.low).clip(1)
        self._onto_ball = problem.ball and BallProjection(problem.ball, dtype)
        self._constraints = _InputConstraints(problem, constraints, dtype) if len(constraints) else None

    def put(self, array: Array) -> Array:
        """A copy on the device, in the attack's number type."""
        return self._device.put(array, self._dtype)

    def samples(self, count: int, random: np.random.Generator) -> Array:
        """The centre, and random points of which many lie on faces of the box."""
        spreads = np.resize(np.array(heuristics.SAMPLE_SPREADS, np.float32), count)
        places = self.put(np.clip((random.random((len(self.low), count), np.float32) - 0.5) * spreads + 0.5, 0, 1))
        points = self.low * (1 - places) + self.high * places
        points[:, :1] = self.centre
        return self.project(points)

    def project(self, points: Array) -> Array:
        """Points near these that are in the box and the ball, and at least nearer to meeting the constraints."""
        points = points.clip(self.low, self.high)
        if self._constraints:
            for _ in range(heuristics.PROJECTIONS_PER_STEP):
                points = self._constraints.project(points).clip(self.low, self.high)
        return self._onto_ball(points) if self._onto_ball else points
