"""A binary classifier with one output, as a classifier with a score for each of its two classes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from relucid.core.arrays import Array
from relucid.core.rounding import Reals
from relucid.graph.graph import GraphBuilder
from relucid.graph.network import SCORES_OF_CODES, Elements, Network
from relucid.graph.rewriting import renamed, rewrite_into, with_replays_between


def with_threshold(network: Network, threshold: Array) -> Network:
    """Y becomes (threshold, output), so the second class wins where the output is above `threshold`, which is [1]."""
    return network.changed(partial(_with_two_scores, threshold))


def _with_two_scores(threshold: Array, network: Network) -> Network:
    builder = GraphBuilder(network.graph.input_shape)
    new_ids = rewrite_into(builder, network.graph)
    variables = {
        name: renamed(each, new_ids)
        for name, each in network.variables.items()
        if name not in ("scores", SCORES_OF_CODES)
    }
    scores = variables["Y"].gather(builder, np.array([1]), Reals.of(np.append(threshold, 0.0)))
    variables["Y"] = Elements.of_node(scores, 2)
    network = replace(network, graph=builder.build(), variables=variables, output_shape=(2,))
    return with_replays_between(network, after=partial(np.append, threshold))
