"""The form of a smooth graph that bounds like best in a region. Whatever the region is, the function is the same."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from relucid.core.arrays import Floats
from relucid.graph.graph import Graph
from relucid.graph.network import Elements, Network
from relucid.graph.products import balanced, balancing_exponents, with_scaled_factors
from relucid.graph.quotients import Quotients


def _may_restate_quotients(network: Network) -> bool:
    return network.arithmetic == "real" and network.second_from is None and not network.runs_quantized


def graph_for_box(graph: Graph, network: Network, low: Floats, high: Floats) -> Graph:
    """For a graph that is a part of the network's own. Only its last node is sure to keep its meaning."""
    if _may_restate_quotients(network):
        quotients = Quotients(graph)
        graph = quotients.restated(quotients.values_at(low / 2 + high / 2))
    return balanced(graph, low, high)


def choices_for_box(network: Network, low: Floats, high: Floats) -> dict[str, tuple[float, ...]]:
    """The numbers with which `network_in_form` gives a whole network the form that suits a box."""
    near = np.zeros(0)
    if _may_restate_quotients(network):
        near = Quotients(_ending_in_variables(network)).values_at(low / 2 + high / 2)
    exponents = balancing_exponents(_with_quotients_near(network, near).graph, low, high)
    choices = {"quotients": near, "exponents": exponents}
    return {name: tuple(numbers.tolist()) for name, numbers in choices.items() if len(numbers)}


def network_in_form(network: Network, choices: Mapping[str, Sequence[float]]) -> Network:
    """Whatever finite numbers are chosen, every variable keeps its meaning. So a certificate may choose them."""
    network = _with_quotients_near(network, np.array(choices.get("quotients", ()), float))
    return replace(network, graph=with_scaled_factors(network.graph, np.array(choices.get("exponents", ()), float)))


def _computed_variables(network: Network) -> dict[str, Elements]:
    return {name: elements for name, elements in network.variables.items() if name != "X"}


def _ending_in_variables(network: Network) -> Graph:
    return network.reading(Elements.concatenate(list(_computed_variables(network).values())))


def _with_quotients_near(network: Network, near: Floats) -> Network:
    if not (len(near) and _may_restate_quotients(network)):
        return network
    graph, variables, start = Quotients(_ending_in_variables(network)).restated(near), dict(network.variables), 0
    for name, elements in _computed_variables(network).items():
        variables[name] = Elements(np.full(len(elements), graph.last), start + np.arange(len(elements)))
        start += len(elements)
    return replace(network, graph=graph, variables=variables)
