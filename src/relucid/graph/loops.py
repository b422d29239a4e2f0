"""Graphs that are long and narrow, as an unrolled loop is, and the order in which a forward pass takes their nodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from relucid.core.arrays import Indices
from relucid.core.rounding import Reals
from relucid.graph.graph import INPUT, Graph, Node
from relucid.graph.network import Elements
from relucid.ops.maps import Sparse

# Elements that one step of a loop hands to the next. Between these two, a state must be narrower than its layers.
_SMALL_STATE, _WIDEST_STATE = 8, 32
_LOOK_AHEAD = 12  # nodes, about one step's; a waist is the narrowest place among so many


@dataclass(frozen=True, eq=False)
class ForwardOrder:
    """A graph whose nodes come as early as they can, so that a forward pass holds few at a time.

    The original's last node may read every step of a loop. So it is taken apart: `ends` has the rows of it that each
    of some new nodes computes.
    """

    graph: Graph
    ends: dict[int, Indices]

    @staticmethod
    def of(graph: Graph, groups: Sequence[Indices] | None = None) -> ForwardOrder:
        """`groups` are rows of the last node that must stay together. By default, those that are ready at once do."""
        *inner, last = graph.nodes
        depths = {INPUT: 0}
        for node in inner:
            depths[node.id] = 1 + max(depths[source] for source in node.sources)
        parts = _parts_of(last, graph, depths, groups)
        depths |= {part.id: 1 + max(depths[source] for source in part.sources) for part in parts}
        nodes = sorted([*inner, *parts], key=lambda node: depths[node.id])
        return ForwardOrder(graph.with_nodes(nodes), {part.id: rows for part, rows in parts.items()})

    @cached_property
    def linear(self) -> set[int]:
        """The nodes that are affine in the inputs."""
        found = {INPUT}
        for node, _ in self.graph.affine():
            if found.issuperset(node.sources):
                found.add(node.id)
        return found

    @cached_property
    def waists(self) -> set[int]:
        """The nodes after which only a few elements are still needed, those that are `linear` aside."""
        graph, held, widths = self.graph, 0, []
        for node in graph.nodes:
            held += 0 if node.id in self.linear or node.id in self.ends else node.size
            held -= sum(graph.sizes[source] for source in graph.last_read_by(node) - self.linear)
            widths.append(held)
        narrow = min(max(_SMALL_STATE, max(widths) // 2), _WIDEST_STATE)
        return {
            node.id
            for place, node in enumerate(graph.nodes)
            if widths[place] <= min(narrow, *widths[place : place + _LOOK_AHEAD])
        }

    @cached_property
    def steps(self) -> int:
        """How many times the graph narrows to a waist after some nonlinear node."""
        count, has_bent = 0, False
        for node in self.graph.nodes:
            has_bent |= not node.op.as_affine
            if has_bent and node.id in self.waists:
                count, has_bent = count + 1, False
        return count


def _parts_of(
    last: Node, graph: Graph, depths: dict[int, int], groups: Sequence[Indices] | None
) -> dict[Node, Indices]:
    """Nodes that together compute the last one, each with its rows."""
    op = last.op.as_affine
    assert op
    entries = [term.map.entries() for term in op.terms]
    rows, columns = (np.concatenate([each[part] for each in entries]) for part in (0, 1))
    elements = Elements(np.repeat(last.sources, [len(each[0]) for each in entries]), columns)
    weights = Reals.concatenate([term.weights for term in op.terms])
    if groups is None:
        ready = np.zeros(last.size, np.intp)
        np.maximum.at(ready, rows, np.array([depths[node] for node in elements.nodes.tolist()], np.intp))
        groups = [np.flatnonzero(ready == depth) for depth in np.unique(ready)]
    by_row, parts = np.argsort(rows, kind="stable"), {}
    entries_of = np.split(by_row, np.cumsum(np.bincount(rows, minlength=last.size))[:-1])
    for number, group in enumerate(groups, start=max(graph.sizes) + 1):
        own = np.concatenate([entries_of[row] for row in group])
        places = np.repeat(np.arange(len(group)), [len(entries_of[row]) for row in group])
        part, sources = elements.take(own).combine(places, weights.take(own), op.bias.take(group), graph.sizes)
        parts[Node(number, replace(part, execution=op.execution), sources, (len(group),))] = group
    return parts


def as_loop(graph: Graph, least_steps: int) -> ForwardOrder | None:
    """The order of a graph that ends in margins, if it has at least so many steps."""
    last = graph.nodes[-1].op.as_affine
    if not last or sum(not node.op.as_affine for node in graph.nodes) < least_steps:
        return None
    if not all(isinstance(term.map, Sparse) for term in last.terms):
        return None
    order = ForwardOrder.of(graph)
    return order if order.steps >= least_steps else None
