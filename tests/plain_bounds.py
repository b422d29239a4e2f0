"""Bounds for the ladder's own methods to be compared with."""

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.core.budget import Budget


def plain_crown(graph, box, ball):
    """Back-substitution for every open unit."""
    bounds = Bounds.of_inputs(graph, box, ball)
    for node in graph.nodes:
        bounds.advance(node, Budget())
    bounds.tighten(graph.last, np.arange(graph.sizes[graph.last]), Budget())
    return bounds
