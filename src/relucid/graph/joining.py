"""Several networks side by side, as a single one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from relucid.core.arrays import Array, Indices
from relucid.graph.execution import as_executed
from relucid.graph.graph import INPUT, Graph, GraphBuilder, Node
from relucid.graph.network import Elements, Network
from relucid.graph.rewriting import renamed, rewrite_into
from relucid.graph.whole_inputs import WholeInputs
from relucid.ops.equality import are_equal


def _replay_all(networks: Sequence[Network], feeds: Sequence[Indices]) -> Callable[[Array], Array]:
    def replay(point: Array) -> Array:
        outputs: list[Array] = []
        for network, feed in zip(networks, feeds, strict=True):
            outputs.append(network.run(np.concatenate([point, *outputs])[feed]))
        return np.concatenate(outputs)

    return replay


def in_one_arithmetic(networks: Sequence[Network]) -> list[Network]:
    """An answer about a quantized network speaks of the runtime, so it must for the others too."""
    if not any(each.runs_quantized for each in networks):
        return list(networks)
    executed = {each: as_executed(each, True) for each in networks if each.replay and each.arithmetic == "real"}
    return [executed.get(each, each) for each in networks]


def as_one_network(networks: Sequence[Network], feeds: Sequence[Indices], size: int) -> Network:
    """X has `size` elements, and Y is all the outputs in order. A feed lists a network's inputs by their places in X
    followed by Y, so it may have outputs of earlier networks.

    Nodes that compute the same in two of them are shared. One object that is listed twice counts as one file.
    """
    networks = in_one_arithmetic(networks)
    whole = _joined(networks, feeds, size)
    if not any(each.optimised for each in networks):
        return whole
    optimised = _joined([each.optimised or each for each in networks], feeds, size)
    return replace(whole, optimised=replace(optimised, stands_for_reals=False))


def _joined(networks: Sequence[Network], feeds: Sequence[Indices], size: int) -> Network:
    builder = GraphBuilder((size,))
    inputs = Elements(np.full(size, INPUT), np.arange(size))
    is_chain = any(feed.max() >= size for feed in feeds)  # one network reads another's outputs
    readers: dict[tuple[int, ...], list[Node]] = defaultdict(list)  # the nodes that have these sources
    added: dict[int, dict[str, Elements]] = {}  # the variables of each network so far

    def already_there(builder: GraphBuilder, node: Node) -> int | None:
        for each in readers[node.sources]:
            if each.op is node.op or (node.op.has_one_result and are_equal(each.op, node.op)):
                return each.id
        return None

    def add(network: Network, feed: Indices) -> dict[str, Elements]:
        own_input, known = INPUT, len(builder.nodes)
        if not np.array_equal(feed, inputs.positions):
            sources_so_far = Elements.concatenate([inputs, *(part["Y"] for part in added.values())])
            own_input = sources_so_far.take(feed).select(builder)
        new_ids = rewrite_into(builder, network.graph, already_there, own_input)
        for node in builder.nodes[known:]:
            readers[node.sources].append(node)
        return {name: renamed(each, new_ids) for name, each in network.variables.items()}

    # A quantizer can follow a continuous unit, but not lead it.
    for number in sorted(range(len(networks)), key=lambda number: networks[number].is_quantized and not is_chain):
        last_from = len(builder.sizes)
        added[number] = add(networks[number], feeds[number])
    parts = [added[number] for number in range(len(networks))]
    variables = {"X": inputs, "Y": Elements.concatenate([part["Y"] for part in parts])}
    if any("scores" in part for part in parts):
        variables["scores"] = Elements.concatenate([part.get("scores", part["Y"]) for part in parts])
    fed = zip(networks, feeds, strict=True)
    whole = [each.whole_inputs.fed_from(feed, size) for each, feed in fed if each.whole_inputs]
    joined = made_of(networks, builder.build(), variables, lambda members: _replay_all(members, feeds))
    second_from = last_from if len(networks) == 2 and not is_chain else None
    rounds_inputs = any(each.rounds_inputs for each in networks)
    return replace(joined, second_from=second_from, whole_inputs=WholeInputs.joined(whole), rounds_inputs=rounds_inputs)


def made_of(
    networks: Sequence[Network],
    graph: Graph,
    variables: dict[str, Elements],
    replay_with: Callable[[Sequence[Network]], Callable[[Array], Array]],
) -> Network:
    """The network of a graph that holds these networks. `replay_with` gives its replay, with others in their places."""
    as_written = [replace(each, replay=each.replay_as_written or each.replay) for each in networks]
    arithmetics = {each.arithmetic for each in networks}
    arithmetic = min(arithmetics & {"as-written", "quantized"} or arithmetics, default="real")
    # The input of a witness must suit all, so it has the coarsest type. The types' names sort that way.
    return Network(
        graph,
        variables,
        (graph.input_size,),
        (len(variables["Y"]),),
        min((each.element_type for each in networks), default="real"),
        replay_with(networks) if any(each.replay for each in networks) else None,
        arithmetic,
        computes_in=min((each.precision for each in networks), default=None),
        replay_as_written=replay_with(as_written) if arithmetic == "quantized" else None,
        uncovered=next((each.uncovered for each in networks if each.uncovered), ""),
        stands_for_reals=all(each.stands_for_reals for each in networks),
        is_declared=all(each.is_declared for each in networks if each.replay),
        has_indices=any(each.has_indices for each in networks),
    )
