"""A network as a runtime executes it: the same graph, with the runtime's rounding in each node's error term."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from relucid.basics.rounding import Reals, Rounding
from relucid.model.graph import INPUT, Graph, GraphBuilder
from relucid.model.network import Elements, Network
from relucid.ops import Affine, PiecewiseLinear, Smooth
from relucid.ops.smooth import RUNTIME_ERROR

# Beyond a sum's own terms: its bias, a scale such as Gemm's alpha, and constants that a runtime folds into weights.
_SPARE_ROUNDINGS = 6


def _rounding(element_type: str, roundings: int) -> Rounding:
    limits = np.finfo(element_type)
    total = roundings * float(limits.eps) / 2
    relative = total / (1 - total) if total < 0.5 else math.inf
    return Rounding(relative, 2 * roundings * float(limits.tiny), float(limits.max))


def _rounded_copy(builder: GraphBuilder, source: int, rounding: Rounding) -> int:
    positions = np.arange(builder.sizes[source])
    elements = Elements(np.full(len(positions), source), positions)
    copy, _ = elements.combine(positions, Reals.of(np.ones(len(positions))), Reals.of(0.0 * positions), builder.sizes)
    return builder.add(replace(copy, execution=rounding), source)


def as_executed(network: Network, rounds_inputs: bool = False) -> Network:
    """Bounds on the result hold over the reals, and in the network's own float type for any order of summation.

    With `rounds_inputs`, they also hold when an input is first rounded to that type.
    """
    graph: Graph = network.graph
    builder, element_type = GraphBuilder(graph.input_size), network.element_type
    once = _rounding(element_type, 1)
    renamed = {INPUT: _rounded_copy(builder, INPUT, once) if rounds_inputs else INPUT}
    terms: dict[int, int] = {}
    for node in graph.nodes:
        op = node.op
        if isinstance(op, Affine):
            # A runtime may fuse an addition into the sum before it, which then runs on through both.
            fused = max(terms.get(source, 0) for source in node.sources) if op.fan_in <= len(op.terms) + 1 else 0
            terms[node.id] = fused + (0 if op.only_moves else op.fan_in)
            if not op.only_moves:
                op = replace(
                    op, execution=_rounding(element_type, terms[node.id] + op.hidden_roundings + _SPARE_ROUNDINGS)
                )
        renamed[node.id] = builder.add(op, *(renamed[source] for source in node.sources))
        if isinstance(op, Smooth):
            renamed[node.id] = _rounded_copy(
                builder, renamed[node.id], once._replace(relative=RUNTIME_ERROR, absolute=RUNTIME_ERROR)
            )
        elif isinstance(op, PiecewiseLinear) and not set(op.slopes) <= {-1.0, 0.0, 1.0}:
            renamed[node.id] = _rounded_copy(builder, renamed[node.id], once)
    numbers = np.zeros(max(renamed) + 1, np.intp)
    numbers[list(renamed)[1:]] = list(renamed.values())[1:]
    variables = {name: Elements(numbers[each.nodes], each.positions) for name, each in network.variables.items()}
    return replace(network, graph=builder.build(), variables=variables, arithmetic=element_type)
