"""The classes that may be on top somewhere in a region."""

import numpy as np

from relucid.bounding.ladder import back_substitute
from relucid.core.arrays import Mask
from relucid.core.budget import Budget
from relucid.graph.network import Network
from relucid.spec.regions import Region

_FEW_CLASSES = 16


def possible_winners(pair: Network, region: Region, sign: int, budget: Budget) -> Mask:
    """[network, class]: false where `sign` times that score is proved never to be its network's highest.

    The property that a pair disagrees grows with the square of the classes, so with many it pays to rule some out.
    """
    if pair.output_shape[1] <= _FEW_CLASSES:
        return np.ones(pair.output_shape, bool)
    rows = np.arange(len(pair.variables["Y"]))
    may_win = np.zeros(pair.output_shape, bool)
    for each in pair.executions:
        graph = each.measuring(each.variables["Y"], rows, np.full(len(rows), float(sign)))
        with np.errstate(all="ignore"):
            bounds = back_substitute(graph, region.box.outer, None, budget)
            bounds.tighten(graph.last, rows, budget)
        low, high = (end[graph.last].reshape(pair.output_shape) for end in (bounds.low, bounds.high))
        may_win |= ~(high < low.max(axis=1, keepdims=True))
    return may_win
