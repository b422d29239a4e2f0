"""A call of a network, as one node of the graph of an expression."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from relucid.core.arrays import Array, Floats, Shape
from relucid.graph.intervals import propagate
from relucid.graph.network import Network
from relucid.ops import Operator
from relucid.ops.operator import Interval


@dataclass(frozen=True, eq=False)
class Invocation(Operator):
    """It evaluates by running the user's file. Before any search, the network's own nodes take its place."""

    network: Network

    def evaluate(self, *sources: Any, **_: Any) -> Array:
        (points,) = sources
        return np.column_stack([self.network.run(point) for point in points.T]).astype(float)

    def output_shape(self, *sources: Shape) -> Shape:
        return (len(self.network.variables["Y"]),)

    def enclose(self, sources: Sequence[Interval], noise: Floats | None) -> Interval:
        """Over the reals."""
        intervals, outputs = propagate(self.network.graph, *sources[0]), self.network.variables["Y"]
        return outputs.read(intervals.low), outputs.read(intervals.high)

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError("a call has no linear bounds or gradients until its network's nodes have taken its place")

    by_kind = linear_bounds = gradient = _refuse  # type: ignore[assignment]
