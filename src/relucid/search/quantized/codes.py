"""Bisection on a quantized input's codes: split until bounds refute a box, or it is small enough to run whole.

Sound and complete.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from relucid.bounding.ladder import back_substitute
from relucid.core.arrays import Floats
from relucid.graph.graph import Node
from relucid.ops.operator import Interval
from relucid.search.context import Context, Search
from relucid.search.enumeration import is_small, run_every_code
from relucid.search.tree import Division, Expansion, OpenPart, PartQueue, branch_and_bound, by_bound


def code_halves(low: Floats, high: Floats, scores: Floats) -> list[Interval]:
    """A box of codes, split along the axis with the highest score."""
    axis = int(scores.argmax())
    is_axis, middle = np.arange(len(low)) == axis, (low[axis] + high[axis]) // 2
    return [(low, np.where(is_axis, middle, high)), (np.where(is_axis, middle + 1, low), high)]


def over_codes(
    context: Context, codes: Interval, expand: Callable[[OpenPart[Interval]], Expansion[Interval]], quantizer: Node
) -> Search:
    """Branch and bound on boxes of a quantizer's codes, least bound first."""
    queue = PartQueue[OpenPart[Interval]](context.budget, [by_bound], array_bytes=2 * codes[0].nbytes)
    if (notes := context.notes) is None:
        yield from branch_and_bound(OpenPart(codes), expand, queue, lambda: context.level)
        return
    from relucid.search.proofs.codes import CodeTree

    def noted(part: OpenPart[Interval]) -> Expansion[Interval]:
        division = yield from expand(part)
        tree.settled(part.item, division.items if division else [], is_small(context, *part.item))
        return division

    tree = CodeTree(notes.journal.claim, quantizer.id, codes)
    yield from branch_and_bound(OpenPart(codes), noted, queue, lambda: context.level)
    notes.draft = tree.proof


def _expand(context: Context, part: OpenPart[Interval]) -> Expansion[Interval]:
    low, high = part.item
    context.count("boxes")
    if is_small(context, low, high):
        run_every_code(context, low, high)
        return None
    bounds = back_substitute(context.problem.graph, (low, high), None, context.budget)
    if context.refutes(bounds):
        return None
    yield None
    slopes = np.abs(context.deciding_slopes(bounds))
    halves = code_halves(low, high, (high - low) * (slopes + slopes.mean() + 1e-30))
    return Division(halves, context.least_value(bounds))


def grid_search(context: Context) -> Search:
    return over_codes(context, context.problem.box.outer, partial(_expand, context), context.problem.graph.nodes[0])
