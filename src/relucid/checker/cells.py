"""The step `CELLS`, for a float network beside a quantized one.

A quantizer reads the inputs one to one, and other nodes may read them too. A *cell* is a box around the inputs that can
have some codes. There, what depends on the codes alone is bounded by intervals, and the rest by the case's planes.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from relucid.checker.arithmetic import Cases, Enclosure
from relucid.checker.claim import Claim, Clause
from relucid.checker.codes import MOST_CODES, batches_of_codes, ends_at_codes
from relucid.checker.node_rule import Ends, require
from relucid.checker.sums import EnclosedAffine
from relucid.core.arrays import Floats
from relucid.core.budget import Budget
from relucid.core.rounding import TINY, lower_or_unknown
from relucid.graph.graph import INPUT, Node
from relucid.graph.input_codes import scalings_before

_BYTES_PER_ENTRY = 32  # of a pass backwards, for each margin and element


def narrow_to_cells(
    claim: Claim, clause: Clause, case: Cases, first_code: int, most: float, gamma: float, budget: Budget
) -> None:
    """Narrow a single case's inputs to the cells of its codes, for the quantizer whose elements begin at `first_code`.

    If there are at `most` so many cells, the codes are first narrowed to those in whose cells the clause may hold.
    """
    starts = (node for node in claim.graph.nodes if claim.spans[node.id].start == first_code and node.op.as_quantizer)
    quantizer = next(starts, None)
    require(quantizer and scalings_before(quantizer, claim.nodes), "a step needs a quantizer of single inputs")
    assert quantizer
    enclosure = Enclosure.of_all_nodes(claim, case, gamma)
    if case.is_empty[0] or not np.isfinite([case.low, case.high]).all():
        return
    low, high = enclosure.ends(quantizer.id)
    first, last = np.ceil(low), np.floor(high)
    if np.prod(last - first + 1) <= min(most, MOST_CODES):
        first, last = _codes_left(
            enclosure, quantizer, clause, batches_of_codes(claim, first[0], last[0], budget), budget
        )
    inputs = _inputs_of(enclosure, quantizer, first, last)
    case.narrow((slice(None), claim.spans[quantizer.id]), first, last)
    case.narrow((slice(None), claim.inputs), *inputs)


def _inputs_of(enclosure: Enclosure, quantizer: Node, first: Floats, last: Floats) -> Ends:
    """Boxes, [box, input], around the inputs of the case that can have codes from `first` to `last`."""
    op = quantizer.op.as_quantizer
    assert op
    low, high = np.where(first > op.least, first - 0.5, -np.inf), np.where(last < op.greatest, last + 0.5, np.inf)
    for node in reversed(scalings_before(quantizer, enclosure.claim.nodes)):
        affine, enclosed, (least, most) = node.op.as_affine, enclosure.nodes[node.id], enclosure.ends(node.id)
        assert affine and isinstance(enclosed, EnclosedAffine)
        rows, columns, weights = affine.terms[0].map.entries()
        # The error term pays for this rounding too, and is counted twice for that.
        sides = np.maximum(low, least) - 2 * enclosed.noise, np.minimum(high, most) + 2 * enclosed.noise
        ends = np.array([(side - affine.bias.value)[:, rows] / weights for side in sides])
        low, high = (np.tile(end, (len(first), 1)) for end in enclosure.ends(node.sources[0]))
        low[:, columns] = np.fmax(low[:, columns], ends.min(axis=0) - TINY)
        high[:, columns] = np.fmin(high[:, columns], ends.max(axis=0) + TINY)
    return low, high


def _codes_left(
    enclosure: Enclosure, quantizer: Node, clause: Clause, batches: Iterator[Floats], budget: Budget
) -> Ends:
    """The box around those codes, [cell, code], in whose cells the clause may hold.

    Every interval here is within the case's own, so the passes backwards have paid for the rounding.
    """
    claim, node, (low, high) = enclosure.claim, enclosure.claim.graph.nodes[-1], enclosure.ends(INPUT)
    margins = clause.mentioned[~claim.is_limit[clause.mentioned]]
    budget.require(_BYTES_PER_ENTRY * len(margins) * claim.element_count)
    rows, stepped = (
        np.zeros(len(margins), np.intp),
        ends_at_codes(enclosure, {quantizer.id: enclosure.ends(quantizer.id)}),
    )
    parts, constants = enclosure.through(node.id, (margins[:, None] == np.arange(node.size)).astype(float), rows, None)
    on_sources = dict(zip(node.sources, parts, strict=True))
    slopes, offsets = enclosure.pull({source: a for source, a in on_sources.items() if source not in stepped}, rows)
    first, last = np.full((1, quantizer.size), np.inf), np.full((1, quantizer.size), -np.inf)
    for codes in batches:
        ends, cells = (
            ends_at_codes(enclosure, {quantizer.id: (codes, codes)}),
            _inputs_of(enclosure, quantizer, codes, codes),
        )
        least = constants + offsets + _least_of(slopes, (cells[0].clip(low, high), cells[1].clip(low, high)))
        least += sum(_least_of(a, ends[source]) for source, a in on_sources.items() if source in stepped)
        may_be_met = np.ones((node.size, len(codes)), bool)
        may_be_met[margins] = lower_or_unknown(least).T <= 0
        left = codes[clause.holds_at(may_be_met)]
        first, last = (
            np.minimum(first, left.min(axis=0, initial=np.inf)),
            np.maximum(last, left.max(axis=0, initial=-np.inf)),
        )
    return first, last


def _least_of(a: Floats, ends: Ends) -> Floats:
    """[box, row]: the least of each row of coefficients times a point of each box."""
    return ends[0] @ np.maximum(a, 0).T + ends[1] @ np.minimum(a, 0).T
