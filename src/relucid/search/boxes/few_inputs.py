"""One region of very few free inputs, halved in batches. It is sound, and not complete."""

from __future__ import annotations

import numpy as np

from relucid.bounding.error_symbols import BatchWithErrorSymbols
from relucid.core.errors import Undecided
from relucid.graph.products import with_whole_products
from relucid.graph.varying_part import VaryingPart
from relucid.search import heuristics
from relucid.search.boxes.batch import BatchSearch
from relucid.search.boxes.groups import BoxGroup
from relucid.search.context import Context, Search


def halved_in_batches(context: Context) -> Search:
    problem = context.problem
    (low, high), limits = (end[:, None] for end in problem.box.outer), np.zeros((len(problem.comparisons), 1))
    group = BoxGroup(with_whole_products(problem.graph), problem.goal, problem.on_inputs, [[]], limits, low, high)
    is_free = problem.box.is_free
    search = BatchSearch(
        group,
        np.zeros(1, np.intp),
        is_free[:, None],
        VaryingPart(group.graph, is_free),
        context.query,
        context.level,
        lambda _, point: context.offer(point),
        BatchWithErrorSymbols,
    )
    yield from search.bounding(heuristics.SPARE_PIECES_ON_CURVES)
    if search.is_open.any():
        raise Undecided("halving the inputs leaves too many boxes open")
    if context.notes:
        context.notes.halved(*next(search.settled_pieces()), by_forms=True)
