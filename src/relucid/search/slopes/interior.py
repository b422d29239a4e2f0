"""Whether a part is more than a kink, in rational arithmetic.

`relu(x)` and `relu(-x)` are both off at 0 and nowhere else, so the slope with both off never counts. An LP in floats
cannot tell such a part from a thin one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from relucid.bounding.jacobian import Differentiated
from relucid.core.arrays import Mask
from relucid.core.errors import Undecided
from relucid.graph.graph import INPUT, Node
from relucid.graph.rational import Element, substituted
from relucid.search import heuristics
from relucid.search.branch.exact import Cut, between
from relucid.search.slopes.parts import Partition, SlopePart
from relucid.solvers.simplex import Simplex
from relucid.spec.formula import ONE, ZERO


def _cuts_of(node: Node, unit: int, allowed: Mask) -> Iterator[Cut]:
    """What it takes for a unit to be in one of the `allowed` phases."""
    (source,), phases = node.sources, np.flatnonzero(allowed)
    if pieces := node.op.as_pieces:
        edges = [-math.inf, *pieces.breakpoints, math.inf]
        yield from between([((source, unit), ONE)], edges[phases[0]], edges[phases[-1] + 1])
    elif (maximum := node.op.as_maximum) and len(phases) == 1:
        candidates = maximum.groups[unit].tolist()
        yield from (Cut([((source, each), ONE), ((source, candidates[phases[0]]), -ONE)], ZERO) for each in candidates)


def lacks_interior(function: Differentiated, partition: Partition, part: SlopePart, phases: Mapping[int, Mask]) -> bool:
    """Whether it is proved that a line in the moving inputs' directions meets the part only at isolated points.

    `phases` has those that are possible in the part, as [unit, phase]. A sum that moves along the line is at its limit
    at one point alone, so the limits of such sums are taken as strict.
    """
    graph, simplex = function.graph, Simplex[Element](partition.budget)
    if not graph.is_piecewise_linear or graph.has_steps or graph.products > heuristics.QUICK_RATIONAL_PRODUCTS:
        return False

    def require(cut: Cut) -> bool:
        """False if the cut is a comparison of constants that fails."""
        terms, constant = substituted(graph, phases, cut.terms)
        if not terms:
            return constant <= cut.limit
        moves = all(node == INPUT for node, _ in terms) and any(function.move[index] for _, index in terms)
        simplex.require(terms, cut.limit - constant, strict=moves)
        return True

    cuts = [
        cut
        for number, allowed in part.phases.items()
        for unit in np.flatnonzero((allowed != partition.at_root.phases[number][..., 0]).any(axis=1)).tolist()
        for cut in _cuts_of(partition.phased[number], unit, allowed[unit])
    ]
    for index, (low, high) in enumerate(zip(part.low.tolist(), part.high.tolist(), strict=True)):
        cuts += between([((INPUT, index), ONE)], low, high)
    try:
        return not all(map(require, cuts)) or simplex.solve() is None
    except Undecided:  # a weight is irrational
        return False
