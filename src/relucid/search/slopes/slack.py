"""How far rounding can take a runtime from the function whose slopes were bounded."""

from __future__ import annotations

import numpy as np

from relucid.bounding.jacobian import Differentiated
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.errors import Undecided
from relucid.core.rounding import TINY
from relucid.graph.graph import Graph
from relucid.graph.intervals import why_unbounded
from relucid.graph.network import Network
from relucid.ops.operator import magnitude
from relucid.search.slopes.pairs import InputSpace
from relucid.search.slopes.parts import Partition


def output_graph(network: Network, outputs: Indices) -> Graph:
    """The part of the network that these outputs need, and then a node that holds them."""
    return network.measuring(network.variables["Y"].take(outputs), np.arange(len(outputs)), np.ones(len(outputs)))


def rounding_slack(executed: Network, outputs: Indices, space: InputSpace, move: Mask, budget: Budget) -> Floats:
    """For each output, a bound on how much rounding can change its difference between two inputs.

    Each rounding is an error that is added to some node. The bounds of `executed` hold for any such errors, so by the
    mean value theorem the output moves by at most each error times the largest adjoint of its node.

    In a graph with jumps, only the inputs that `move` may differ. All that does not depend on those is rounded alike in
    both runs, so the bounds on slopes must then cover the execution too.
    """
    graph = output_graph(executed, outputs)
    partition = Partition(graph, space, budget)
    function = Differentiated(
        graph, move if graph.has_steps else np.ones(len(move), bool), has_errors=not graph.has_steps
    )
    bounds = partition.bounds
    function.check_continuous(bounds)
    jacobian, slack = function.on(partition.at_root.values, {}, budget), np.zeros(len(outputs))
    adjoints = jacobian.adjoints(np.eye(len(outputs)))
    for node in graph.nodes:
        noise = node.op.noise([bounds.magnitude(source) for source in node.sources], graph.gamma)
        if noise is not None:
            moves = function.moves[node.id]
            slack += noise[moves] @ magnitude(adjoints[node.id])[moves] + TINY
    if not (np.isfinite(slack).all() and bounds.has_finite_noise):
        raise Undecided(why_unbounded(bounds, executed.precision) or "rounding has no bound where a slope is infinite")
    return 2 * slack * (1 + graph.gamma)
