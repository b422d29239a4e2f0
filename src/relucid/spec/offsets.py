"""Two inputs that must stay close, restated as one input and an offset from it.

`|u - x| <= e` is a thin diagonal band, which takes very many boxes to cover. In x and `u - x` it is one box, and on
that the two networks are bounded in step.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from relucid.core.arrays import Array, Floats, Indices
from relucid.core.rounding import Reals
from relucid.graph.graph import INPUT, GraphBuilder
from relucid.graph.network import Elements, Network
from relucid.graph.rewriting import rewritten
from relucid.spec.formula import Comparison, Expression, Property, mapped
from relucid.spec.regions import gaps


@dataclass(frozen=True, eq=False)
class Offsets:
    """Input `followers[k]` becomes its own offset from input `anchors[k]`, whose range has `middles[k]` inside."""

    followers: Indices
    anchors: Indices
    middles: Floats

    @staticmethod
    def of(formula: Property) -> Offsets | None:
        """The pairs of inputs whose difference the formula limits from both sides, or None if there are none."""
        limits = {(a[1], b[1]): limit for a, b, limit, _ in gaps(formula) if a[0] == b[0] == "X"}
        chosen, anchors = dict[int, tuple[int, Fraction]](), set[int]()
        for (later, earlier), most in limits.items():
            is_free = not (later in chosen or later in anchors or earlier in chosen)
            if earlier < later and (earlier, later) in limits and is_free:
                chosen[later] = earlier, (most - limits[earlier, later]) / 2
                anchors.add(earlier)
        if not chosen:
            return None
        own, middles = zip(*chosen.values(), strict=True)
        return Offsets(np.array(list(chosen)), np.array(own), np.array(middles, dtype=float))

    def original(self, point: Array, pull: float = 0) -> Array:
        """The inputs at a point, with each offset moved this share of the way to its middle."""
        inputs = point.copy()
        if pull:
            inputs[self.followers] += pull * (self.middles - point[self.followers])
        inputs[self.followers] += point[self.anchors]
        return inputs

    def in_formula(self, formula: Property) -> Property:
        anchors = dict(zip(self.followers.tolist(), self.anchors.tolist(), strict=True))

        def restated(comparison: Comparison) -> Property:
            added = (
                Expression({("X", anchors[index]): weight})
                for (side, index), weight in comparison.terms
                if side == "X" and index in anchors
            )
            return comparison.with_left(Expression.total([Expression(dict(comparison.terms)), *added]))

        return mapped(formula, restated)

    def in_network(self, network: Network) -> Network:
        size, replay, replay_error = network.graph.input_size, network.replay, network.replay_error
        columns, rows = (np.append(np.arange(size), each) for each in (self.anchors, self.followers))
        ones, zeros = Reals.of(np.ones(len(rows))), Reals.of(np.zeros(size))

        def original_inputs(builder: GraphBuilder) -> int:
            op, sources = Elements(np.full(len(rows), INPUT), columns).combine(rows, ones, zeros, builder.sizes)
            return builder.add(op, *sources)

        restated = rewritten(network, prefix=original_inputs)
        return replace(
            restated,
            variables={name: restated.variables[name] for name in ("X", "Y")},
            replay=replay and (lambda point: replay(self.original(point))),
            replay_error=replay_error and (lambda point: replay_error(self.original(point))),
        )
