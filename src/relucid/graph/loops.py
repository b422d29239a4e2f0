"""Graphs that are long and narrow, as an unrolled loop is, and the order in which a forward pass takes their nodes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from relucid.graph.graph import INPUT, Graph

# Elements that one step of a loop hands to the next. Between these two, a state must be narrower than its layers.
_SMALL_STATE, WIDEST_STATE = 8, 32
LEAST_STEPS = 16  # with fewer, back-substitution for every unit is cheap, and intervals at a point stay narrow
WIDEST_LAYER = 1024  # each unit may get a generator, and beyond this the ladder for large networks does better
_LOOK_AHEAD = 12  # nodes, about one step's; a waist is the narrowest place among so many
_SOURCES_OF_A_COLLECTOR = 16


@dataclass(frozen=True, eq=False)
class ForwardOrder:
    """A graph whose nodes come as early as they can, whatever their ids, so that a forward pass holds few at a time."""

    graph: Graph

    @staticmethod
    def of(graph: Graph) -> ForwardOrder:
        depths = {INPUT: 0}
        for node in graph.nodes:
            depths[node.id] = 1 + max(depths[source] for source in node.sources)
        inner = sorted(graph.nodes[:-1], key=lambda node: depths[node.id])
        return ForwardOrder(graph.with_nodes([*inner, graph.nodes[-1]]))

    @cached_property
    def linear(self) -> set[int]:
        """The nodes that are affine in the inputs."""
        found = {INPUT}
        for node, _ in self.graph.affine():
            if found.issuperset(node.sources):
                found.add(node.id)
        return found

    @cached_property
    def retired(self) -> dict[int, list[int]]:
        """For each node, those that take no part in the loop after it, the `linear` ones aside.

        A *collector* may still read them: a node that gathers values from many steps.
        """
        last_uses = {node.id: node.id for node in self.graph.nodes}
        for node in self.graph.nodes:
            if len(node.sources) < _SOURCES_OF_A_COLLECTOR:
                last_uses.update(dict.fromkeys(node.sources, node.id))
        retired = defaultdict[int, list[int]](list)
        for number in last_uses.keys() - self.linear - {self.graph.last}:
            retired[last_uses[number]].append(number)
        return retired

    @cached_property
    def waists(self) -> set[int]:
        """The nodes after which only a few elements still take part in the loop."""
        graph, held, widths = self.graph, 0, []
        for node in graph.nodes:
            held += 0 if node.id in self.linear else node.size
            held -= sum(graph.sizes[number] for number in self.retired[node.id])
            widths.append(held)
        narrow = min(max(_SMALL_STATE, max(widths) // 2), WIDEST_STATE)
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


def as_loop(graph: Graph, least_steps: int = LEAST_STEPS) -> ForwardOrder | None:
    """The order of a graph, if it has at least so many steps."""
    layers = [node.size for node in graph.nodes if not node.op.as_affine]
    if len(layers) < least_steps or max(layers) > WIDEST_LAYER:
        return None
    order = ForwardOrder.of(graph)
    return order if order.steps >= least_steps else None
