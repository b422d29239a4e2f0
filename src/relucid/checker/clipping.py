"""The step `CLIP`: a leaf that does not close its case still narrows it (as in Clip-and-Verify).

The leaf's pass gives a plane in the inputs that is at most zero all over the case. So an element is at least itself
plus any positive *price* times that plane, and the least of that sum on the inputs is a new end for its interval.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from relucid.checker.arithmetic import Cases, Enclosure
from relucid.checker.leaves import leaf_planes
from relucid.checker.node_rule import require
from relucid.core.arrays import Floats, Indices
from relucid.core.budget import Budget
from relucid.core.rounding import lower_or_unknown
from relucid.formats.certificate import Proof
from relucid.graph.graph import INPUT

_CHUNK_CELLS = 2**15  # so that they stay in the cache
_BYTES_PER_CELL = 64


class Clipping:
    """The first `CLIP` on a path encloses its case. That and all below it use those planes, and that box."""

    def __init__(self, proof: Proof, whole: Enclosure, budget: Budget) -> None:
        self._proof, self._whole, self._budget = proof, whole, budget
        self._planes_of = cache(self._planes_below)

    def _planes_below(self, node: int) -> tuple[Floats, Floats]:
        """The slopes and the constant of a plane below each of a node's elements, and then below each one negated."""
        size = self._whole.claim.graph.sizes[node]
        self._budget.require(_BYTES_PER_CELL * size * self._whole.claim.element_count)
        return self._whole.pull({node: np.vstack([np.eye(size), -np.eye(size)])}, np.zeros(2 * size, np.intp))

    def apply(self, cases: Cases) -> None:
        """A step's first `subject` entries are a leaf's. Each other is an element with a price for its lower end, or
        with the negated price for its upper end.
        """
        proof, claim = self._proof, self._whole.claim
        owners, slots, places = proof.entries(cases.step)
        steps, values = proof.steps[cases.step], proof.values[places]
        is_price = places >= (steps["values"].astype(np.intp) + steps["subject"])[owners]
        multipliers = owners[~is_price], slots[~is_price], values[~is_price]
        slopes, constants = leaf_planes(cases, multipliers, None, self._whole)
        is_closed = lower_or_unknown(constants + self._least(slopes)) > 0
        cases.low[is_closed], cases.high[is_closed] = np.inf, -np.inf

        priced = np.flatnonzero(is_price & (values != 0) & ~is_closed[owners])
        require((slots[priced] < claim.element_count).all(), "a step names an element that the network lacks")
        size = max(_CHUNK_CELLS // max(claim.graph.input_size, 1), 1)
        for node, span in claim.spans.items():
            own = priced[(span.start <= slots[priced]) & (slots[priced] < span.stop)]
            for some in (own[at : at + size] for at in range(0, len(own), size)):
                rows, elements, is_upper = owners[some], slots[some], values[some] < 0
                planes = elements - span.start + is_upper * (span.stop - span.start)
                least = self._priced(node, planes, np.abs(values[some]), slopes.take(rows, axis=0), constants[rows])
                np.maximum.at(cases.low, (rows[~is_upper], elements[~is_upper]), least[~is_upper])
                np.minimum.at(cases.high, (rows[is_upper], elements[is_upper]), -least[is_upper])

    def _priced(self, node: int, planes: Indices, prices: Floats, slopes: Floats, constants: Floats) -> Floats:
        """The least of some of a node's planes, each plus a price times another. Both have paid for their slopes."""
        self._budget.check()
        own_slopes, own = (table.take(planes, axis=0) for table in self._planes_of(node))
        added = prices * constants
        charge = self._whole.gamma * (np.abs(own) + np.abs(added))
        return lower_or_unknown(own + added - charge + self._least(own_slopes + prices[:, None] * slopes))

    def _least(self, slopes: Floats) -> Floats:
        return self._whole.least_on_inputs(slopes, *self._whole.ends(INPUT))
