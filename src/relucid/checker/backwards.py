"""The step `BACKWARDS`: back-substitution for the elements that the certificate lists, in a single case.

It is the pass of `arithmetic`, with the same allowances for rounding. But its coefficients are slabs, so it keeps to
the receptive fields of the elements, and it leaves out those that are zero in the whole case.
"""

from __future__ import annotations

import threading

import numpy as np

from relucid.checker.arithmetic import Cases, Enclosure, gamma_of
from relucid.checker.balls import least_in_ball
from relucid.checker.bands import Band, band_of
from relucid.checker.claim import Claim
from relucid.checker.node_rule import centre_and_radius
from relucid.checker.slabs import Slab, product
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.rounding import lower_or_unknown
from relucid.formats.certificate import Proof
from relucid.graph.graph import INPUT
from relucid.parallel.threads import side_by_side
from relucid.spec.ball import Ball

_MOST_COLUMNS, _MOST_CELLS = 256, 2**24  # of one slab
_BYTES_PER_CELL = 32


def narrow_backwards(
    claim: Claim, case: Cases, proof: Proof, caution: float, budget: Budget, spare_cores: threading.Semaphore
) -> None:
    """Narrow a single case, whose step is `BACKWARDS`."""
    is_parallel, (_, listed, _) = proof.steps["subject"][case.step[0]] > 0, proof.entries(case.step)
    _BackwardPass(Enclosure(claim, case, caution * gamma_of(claim)), is_parallel, budget, spare_cores).narrow(listed)


class _BackwardPass:
    """With parallel planes, one column bounds both ends of an element. Otherwise each end takes one, as in CROWN."""

    def __init__(
        self, enclosure: Enclosure, is_parallel: bool, budget: Budget, spare_cores: threading.Semaphore
    ) -> None:
        self._enclosure, self._claim, self._is_parallel, self._budget = enclosure, enclosure.claim, is_parallel, budget
        centre, radius = centre_and_radius(enclosure.ends(INPUT))
        self._bands = {INPUT: Band([], [], centre, radius + enclosure.gamma * enclosure.size(INPUT))}
        self._spare_cores = spare_cores
        self._is_live: dict[int, Mask] = {}

    def narrow(self, listed: Indices) -> None:
        """Bound every node anew, and tighten listed elements. Those that stand together in the list share a slab.

        An element is tightened only if a later node's planes need that, or if it is a margin that may still be met.
        """
        claim, enclosure, is_done = self._claim, self._enclosure, np.zeros(self._claim.element_count, bool)
        listed = listed[np.sort(np.unique(listed, return_index=True)[1])]

        def tighten(node: int, is_wanted: Mask) -> None:
            span = claim.spans[node]
            own = listed[(span.start <= listed) & (listed < span.stop)] - span.start
            own = own[is_wanted[own] & ~is_done[span][own]]
            is_done[span][own] = True
            self._tighten(node, own)

        for node in claim.graph.nodes:
            for source, is_wanted in claim.rules[node.id].worth_tightening(enclosure.known(node)).items():
                tighten(source, is_wanted[0])
            enclosure.add(node)
            self._bands[node.id] = band_of(enclosure, node, self._is_parallel, self._budget)
            self._is_live |= {source: np.any(enclosure.ends(source), axis=(0, 1)) for source in node.sources}
        tighten(claim.graph.last, ~(enclosure.ends(claim.graph.last)[0][0] > 0))

    def _tighten(self, node: int, elements: Indices) -> None:
        signs, widest = [1.0] if self._is_parallel else [1.0, -1.0], max(self._claim.graph.sizes.values())
        count = max(min(_MOST_COLUMNS, _MOST_CELLS // widest) // len(signs), 1)

        def narrow(own: Indices) -> None:
            columns = np.hstack([sign * np.eye(len(own)) for sign in signs])
            centre, radius = self._pulled(node, Slab(own, columns[..., None]))
            low = (centre - radius)[: len(own)]
            high = centre + radius if self._is_parallel else (radius - centre)[len(own) :]
            where = 0, self._claim.spans[node].start + own
            self._enclosure.cases.narrow(where, lower_or_unknown(low), -lower_or_unknown(-high))

        if len(elements):
            most_threads = self._budget.memory // (_BYTES_PER_CELL * widest * count * len(signs))
            side_by_side(
                narrow, np.split(elements, range(count, len(elements), count)), self._spare_cores, most_threads
            )

    def _pulled(self, start: int, first: Slab) -> Floats:
        """A centre and a radius for each column: its sum over the node's elements is at least their difference."""
        pending, totals = {start: first}, np.zeros((2, first.values.shape[1]))
        totals[1] = self._enclosure.underflow[0]
        for node, band in reversed(self._bands.items()):
            if node not in pending:
                continue
            self._budget.check()
            self._budget.require(_BYTES_PER_CELL * sum(each.values.size for each in pending.values()))
            slab = pending.pop(node)
            a = slab.values[..., 0]
            centre, radius = band.middle[0, slab.elements] @ a, band.radius[0, slab.elements] @ np.abs(a)
            if node == INPUT and self._claim.ball and not self._is_parallel:
                centre, radius = np.fmax(centre - radius, self._least_in_ball(slab, self._claim.ball)), 0 * radius
            totals += centre, radius
            for number, matrix in enumerate(band.maps):
                source = self._claim.nodes[node].sources[number]
                part = product(slab, matrix, self._is_live[source])
                if len(part.elements):
                    pending[source] = pending[source].plus(part) if source in pending else part
        return totals

    def _least_in_ball(self, slab: Slab, ball: Ball) -> Floats:
        enclosure, a = self._enclosure, slab.whole(self._claim.inputs.stop)[..., 0].T
        least = least_in_ball(a, *enclosure.ends(INPUT), ball, enclosure.gamma)
        return lower_or_unknown(least - enclosure.gamma * np.abs(a) @ enclosure.size(INPUT)[0])
