"""The step `EXACT_CENTRES`: `FORWARDS` for a deep network over the reals, with the centres computed in `digits`.

Nearly all of a remainder comes from the rounding of centres, which are far larger than generators. Here only the
generators are rounded. A unit that stays on one linear piece passes its centre on with no allowance at all.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from relucid.checker.activations import PiecesRule
from relucid.checker.bands import Band, image
from relucid.checker.claim import Claim
from relucid.checker.digits import image_in_digits, nearest
from relucid.checker.forwards import ForwardPass, Image
from relucid.checker.node_rule import require
from relucid.checker.pools import PoolRule
from relucid.checker.sums import AffineRule
from relucid.core.arrays import Floats
from relucid.core.rounding import EPSILON, Reals, Rounding
from relucid.graph.graph import INPUT, Node
from relucid.ops import Affine
from relucid.ops.affine import Term
from relucid.ops.maps import Sparse

_COPIES, _BYTES_PER_ELEMENT = 2, 256  # of the centres that are held, and for those of the next node


def suits_exact_centres(claim: Claim) -> bool:
    return claim.network.arithmetic == "real" and all(
        type(rule) in (PiecesRule, PoolRule) or (type(rule) is AffineRule and rule.op.execution == Rounding())
        for rule in claim.rules.values()
    )


class ExactCentres(ForwardPass):
    """For a single case. A form's own centre is only the float nearest to its digits."""

    @cached_property
    def _centres(self) -> dict[int, Floats]:
        """[digit, element] for each node."""
        require(suits_exact_centres(self._claim), "exact centres need a piecewise-linear network over the reals")
        inputs = self._forms[INPUT]
        digits, error = image_in_digits(Affine((), Reals.of(inputs.centre[0])), [], self._budget)
        inputs.remainder[:] = (inputs.remainder + error) * (1 + 2 * EPSILON)
        return {INPUT: digits}

    def _through(self, node: Node, band: Band) -> Image:
        rule, centres, gap = self._claim.rules[node.id], self._centres, np.zeros((1, node.size))
        self._budget.require(_COPIES * sum(each.nbytes for each in centres.values()) + _BYTES_PER_ELEMENT * node.size)
        if isinstance(rule, AffineRule):
            op = rule.op
            for block, source in zip(rule.blocks, node.sources, strict=True):
                if block.errors is not None:  # the generators and the remainder meet the rounded weights
                    gap += 2 * image(block.errors, self._forms[source].size + self._forms[source].remainder)
        else:
            links, slopes = band.maps[0], band.maps[0].slopes[:, 0]
            offsets, radius = (self._of_pool if isinstance(rule, PoolRule) else self._of_pieces)(node, slopes)
            is_thinner = (radius < band.radius[0]) & np.isfinite(band.radius[0])
            offsets, gap = np.where(is_thinner, offsets, band.middle[0]), np.where(is_thinner, radius, band.radius)
            used = np.flatnonzero(slopes)
            linear = Sparse(slopes[used], links.rows[used], links.columns[used], *links.shape)
            op = Affine((Term(linear, Reals.of(linear.weights)),), Reals.of(offsets))
        centres[node.id], error = image_in_digits(op, [centres[source] for source in node.sources], self._budget)
        gamma = self._caution * (op.fan_in + len(node.sources) + 4) * EPSILON
        generators, remainder = self._mapped(node, band, error[None], gamma, with_centres=False)
        for source in self._claim.graph.last_read_by(node):
            del centres[source]
        return Image(nearest(centres[node.id])[None], generators, remainder, gap)

    def _of_pieces(self, node: Node, slopes: Floats) -> tuple[Floats, Floats]:
        """Offsets and radii for lines with these slopes. A line that is the unit's only piece needs no radius."""
        op, (low, high) = node.op.as_pieces, self._enclosure.ends(node.sources[0])
        assert op
        piece = np.searchsorted(op.breakpoints, low[0], side="right")
        is_the_piece = (high[0] <= np.take([*op.breakpoints, np.inf], piece)) & (slopes == np.take(op.slopes, piece))
        return np.take(op.intercepts, piece), np.where(is_the_piece, 0, np.inf)

    def _of_pool(self, node: Node, slopes: Floats) -> tuple[Floats, Floats]:
        """The same for planes that each take one candidate. Its rivals may have its very centre, as in a blank sky."""
        op, form, centres = node.op.as_maximum, self._forms[node.sources[0]], self._centres[node.sources[0]]
        assert op
        is_taken = slopes.reshape(op.groups.shape) == 1
        units, places = np.nonzero(self._enclosure.cases.winners(self._claim, node)[0] & ~is_taken)
        taken, rivals = op.groups[units, is_taken.argmax(axis=1)[units]], op.groups[units, places]
        reach, radius = 2 * (form.size + form.remainder)[0], np.zeros(node.size)
        is_tied = (centres[:, taken] == centres[:, rivals]).all(axis=0)
        np.maximum.at(radius, units, np.where(is_tied, reach[taken] + reach[rivals], np.inf))
        return np.zeros(node.size), radius
