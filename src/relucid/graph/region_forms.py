"""The form of a smooth graph that bounds like best in a region. Whatever the region is, the function is the same."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from relucid.core.arrays import Floats
from relucid.graph.graph import Graph
from relucid.graph.network import Elements, Network
from relucid.graph.products import balanced
from relucid.graph.quotients import with_shared_denominators


def _may_restate_quotients(network: Network) -> bool:
    return network.arithmetic == "real" and network.second_from is None and not network.runs_quantized


def graph_for_box(graph: Graph, network: Network, low: Floats, high: Floats) -> Graph:
    """For a graph that is a part of the network's own. Only its last node is sure to keep its meaning."""
    if _may_restate_quotients(network):
        graph = with_shared_denominators(graph, low / 2 + high / 2)
    return balanced(graph, low, high)


def network_for_box(network: Network, low: Floats, high: Floats) -> Network:
    """The same for a whole network, in which every variable keeps its meaning."""
    if _may_restate_quotients(network):
        named = {name: elements for name, elements in network.variables.items() if name != "X"}
        graph = network.reading(Elements.concatenate(list(named.values())))
        if (restated := with_shared_denominators(graph, low / 2 + high / 2)) is not graph:
            places = np.split(np.arange(restated.nodes[-1].size), np.cumsum(list(map(len, named.values())))[:-1])
            moved = (Elements(np.full(len(own), restated.last), own) for own in places)
            network = replace(
                network, graph=restated, variables={**network.variables, **dict(zip(named, moved, strict=True))}
            )
    return replace(network, graph=balanced(network.graph, low, high))
