"""ReLUs whose arguments are multiples of each other, each restated by the first of them.

For k above zero, `relu(k z)` is `k relu(z)` and `relu(-k z)` is `k (relu(z) - z)`. What two such units have in common
then cancels in every bound, as it does in `relu(x) - relu(-x)` or between two spellings of one network. Otherwise each
would have to be split. The two forms round differently, so this is only for proofs over the reals.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Floats, Mask
from relucid.core.budget import Budget
from relucid.core.errors import Undecided
from relucid.core.rounding import Reals
from relucid.graph.graph import Graph, GraphBuilder, Node
from relucid.graph.network import Elements
from relucid.graph.rational import Element, substituted
from relucid.graph.rewriting import rewrite_into

_SAMPLES, _DECIMALS = 8, 5  # that tell most units apart; the exact test does the rest


class _FirstUnit(NamedTuple):
    output: Element
    argument: Element
    scale: Fraction  # its argument is this multiple of the form that it is filed under


def _is_relu(node: Node) -> bool:
    return (op := node.op.as_activation) is not None and op.is_relu


@np.errstate(all="ignore")
def _candidates(graph: Graph, low: Floats, high: Floats) -> dict[int, Mask]:
    """For each node of ReLUs, the units that seem proportional to some other at random points around the box."""
    shares = np.random.default_rng(0).normal(size=(len(low), _SAMPLES))
    values = graph.evaluate((low / 2 + high / 2)[:, None] + (high - low)[:, None] * shares)
    keys: dict[int, list[bytes]] = {}
    for node in filter(_is_relu, graph.nodes):
        arguments = values[node.sources[0]]
        largest = np.take_along_axis(arguments, np.abs(arguments).argmax(axis=1, keepdims=True), axis=1)
        keys[node.id] = list(map(bytes, np.round(np.nan_to_num(arguments / largest), _DECIMALS) + 0.0))
    counts = Counter(key for own in keys.values() for key in own)
    return {node: np.array([counts[key] > 1 for key in own]) for node, own in keys.items()}


class _Merger:
    """A rule for `rewriting.py`. Arguments are compared as sums over the inputs and the units merged so far."""

    def __init__(self, candidates: dict[int, Mask], budget: Budget) -> None:
        self._candidates, self._budget, self.count = candidates, budget, 0
        self._firsts: dict[Hashable, _FirstUnit] = {}

    def __call__(self, builder: GraphBuilder, node: Node) -> int | None:
        if node.id not in self._candidates or not self._candidates[node.id].any():
            return None
        (source,), before = node.sources, builder.build()
        all_open = {each.id: np.ones((each.size, 2), bool) for each in before.nodes}
        own = builder.add(node.op, source, shape=node.shape)
        sums = {unit: [((own, unit), Fraction(1))] for unit in range(node.size)}
        for unit in np.flatnonzero(self._candidates[node.id]).tolist():
            self._budget.check()
            terms, constant = substituted(before, all_open, [((source, unit), Fraction(1))])
            if not terms:
                continue
            scale = terms[min(terms)]
            form = constant / scale, frozenset((element, weight / scale) for element, weight in terms.items())
            first = self._firsts.setdefault(form, _FirstUnit((own, unit), (source, unit), scale))
            ratio = scale / first.scale
            sums[unit] = [(first.output, abs(ratio)), *([(first.argument, ratio)] if ratio < 0 else [])]
            self.count += first.output != (own, unit)
        entries = [(unit, *element, weight) for unit, parts in sums.items() for element, weight in parts]
        rows, nodes, positions, weights = zip(*entries, strict=True)
        op, sources = Elements(np.array(nodes), np.array(positions)).combine(
            np.array(rows), Reals.rounded(weights), Reals.of(np.zeros(node.size)), builder.sizes
        )
        return builder.add(op, *sources, shape=node.shape)


def with_proportional_units_merged(graph: Graph, low: Floats, high: Floats, budget: Budget) -> Graph:
    """The same function over the reals, with new ids. It is `graph` itself if no unit is merged."""
    if graph.may_wrap:  # a merged unit would no longer read the node that shows it
        return graph
    builder, merger = GraphBuilder(graph.input_shape), _Merger(_candidates(graph, low, high), budget)
    try:
        rewrite_into(builder, graph, merger)
    except (Undecided, OverflowError):  # a weight is irrational, or a ratio is beyond float64
        return graph
    return builder.build().part_for([builder.nodes[-1].id]) if merger.count else graph
