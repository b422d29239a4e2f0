"""What a network computes from one category alone, as a continuous function that agrees with it on each category.

An encoder takes a category through many jumps, and a valid one sits just on them. Bounds in batches and the bisection
kernel cannot follow that, but they can follow straight lines between the categories' values.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.errors import Undecided
from relucid.core.rounding import TINY, Reals, gamma
from relucid.graph.graph import INPUT, Graph, GraphBuilder, Node
from relucid.graph.intervals import propagate
from relucid.graph.network import Elements, Network
from relucid.graph.rewriting import rewritten
from relucid.graph.varying_part import varying_elements
from relucid.ops.affine import Affine, Term
from relucid.ops.maps import Dense
from relucid.ops.piecewise import RELU

_MOST_CATEGORIES = 256  # each costs a pass of intervals and a unit


def _encoders(graph: Graph, categorical: list[int]) -> dict[int, int]:
    """The last nodes that depend on one of these inputs alone and come after a jump, each with that input."""
    inputs = np.arange(graph.input_size)
    reached = {position: varying_elements(graph, inputs == position) for position in categorical}
    by_others = varying_elements(graph, ~np.isin(inputs, categorical))
    owners, has_jumped = dict[int, int](), {INPUT: False}
    for node in graph.nodes:
        has_jumped[node.id] = not node.op.is_continuous or any(has_jumped[source] for source in node.sources)
        own = [position for position in categorical if reached[position][node.id].any()]
        if len(own) == 1 and has_jumped[node.id] and not by_others[node.id].any():
            owners[node.id] = own[0]
    read_by_others = {source for node in graph.nodes if node.id not in owners for source in node.sources}
    return {node: position for node, position in owners.items() if node in read_by_others}


def _not_exact() -> NoReturn:
    raise Undecided("exact arithmetic cannot pass through the table of a category")


def _add_table(builder: GraphBuilder, node: Node, position: int, codes: Floats, low: Floats, high: Floats) -> int:
    """The broken line through a node's values, whose ends are [element, category], at the rising `codes`."""
    values, count = low / 2 + high / 2, len(codes)
    slopes = np.diff(values) / np.diff(codes)
    bends = np.diff(slopes, prepend=0, append=0)  # [element, category]
    copies = Elements(np.full(count, INPUT), np.full(count, position))
    op, sources = copies.combine(np.arange(count), Reals.of(np.ones(count)), Reals.of(-codes), builder.sizes)
    ramps = builder.add(RELU, builder.add(op, *sources))
    # How far the line is from the node at any category, and the rounding of that very calculation.
    heights = (codes - codes[:, None]).clip(min=0)
    line, size = values[:, :1] + bends @ heights, np.abs(values[:, :1]) + np.abs(bends) @ heights + np.abs(values)
    error = (np.maximum(high - line, line - low) * (1 + gamma(0)) + gamma(count + 4) * size).max(axis=1)
    weights = Reals(bends, np.full(bends.shape, TINY), _not_exact)  # so that none is taken for a weight of just 0
    table = Affine((Term(Dense(bends), weights),), Reals(values[:, 0], error, _not_exact))
    return builder.add(table, ramps, shape=node.shape)


@np.errstate(all="ignore")
def with_category_tables(network: Network, codes: Mapping[int, Floats], box: tuple[Floats, Floats]) -> Network:
    """The same network on the inputs of a box that have, at each position in `codes`, one of its rising values."""
    codes = {position: own for position, own in codes.items() if len(own) <= _MOST_CATEGORIES}
    if not codes or not network.graph.has_steps or network.runs_quantized or network.optimised:
        return network
    if not (encoders := _encoders(network.graph, list(codes))):
        return network
    front, ranges = network.graph.part_for(set(encoders)), []
    for category in range(max(map(len, codes.values()))):
        low, high = (end.copy() for end in box)
        for position, own in codes.items():
            low[position] = high[position] = own[min(category, len(own) - 1)]
        ranges.append(propagate(front, low, high))
    if not all(np.isfinite(ends).all() for each in ranges for ends in (*each.low.values(), *each.high.values())):
        return network  # some category is unknown to the model, and the nodes that show it must stay

    def rule(builder: GraphBuilder, node: Node) -> int | None:
        if (position := encoders.get(node.id)) is None:
            return None
        ends = zip(*(each.of(node.id) for each in ranges[: len(codes[position])]), strict=True)
        return _add_table(builder, node, position, codes[position], *map(np.column_stack, ends))

    tabled = rewritten(network, rule)
    needed = {node for each in tabled.variables.values() for node in each.nodes.tolist()}
    return rewritten(replace(tabled, graph=tabled.graph.part_for(needed)))
