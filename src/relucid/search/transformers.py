"""Branch and bound behind attention and normalisations, with new bounds on every later node after each split.

It splits the shares of a Softmax and the scales of a normalisation. `branch` keeps the later relaxations as they are
at the root, where they may be wide or infinite only because some head can attend to either of two tokens. This search
is sound. It is not complete, and gives up once its splits cannot close the gap.
"""

from __future__ import annotations

import math
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from relucid.bounding.blame import Suspect
from relucid.bounding.transformer_pass import TransformerPass, estimated_cells
from relucid.core.arrays import Floats
from relucid.core.errors import Undecided
from relucid.core.result import Progress
from relucid.graph.intervals import Intervals
from relucid.graph.products import with_whole_products
from relucid.graph.row_operators import RowOperators
from relucid.search import heuristics
from relucid.search.context import Context, Search
from relucid.search.tree import Division, Expansion, OpenPart, PartQueue, Tally, branch_and_bound, by_bound

if TYPE_CHECKING:
    from relucid.search.proofs.transformers import SplitTree

_BYTES_PER_CELL = 80  # a pass holds about ten arrays as large as its widest node's generators
_TOO_LOOSE = "the bounds behind its attention or its normalisations are too loose"


class TransformerSearch:
    """A part is known by its parent's intervals, one of which is halved."""

    def __init__(self, context: Context) -> None:
        self._context, self._graph = context, with_whole_products(context.problem.graph)
        self._rows = RowOperators.of(self._graph)
        self._tree: SplitTree | None = None  # if a certificate is asked for

    @property
    def suits_its_problem(self) -> bool:
        last_product = max((node.id for node in self._graph.nodes if node.op.as_product), default=0)
        if not (self._rows.normalisations or any(node < last_product for node in self._rows.softmaxes)):
            return False
        most = max(self._cells)
        return most <= heuristics.MOST_TRANSFORMER_CELLS and self._context.budget.fits(_BYTES_PER_CELL * most)

    @property
    def goes_first(self) -> bool:
        """Whether it has short normalisations. With none, CROWN is often tighter, since it picks each ReLU's slope."""
        lengths = [each.elements.shape[1] for each in self._rows.normalisations.values()]
        return bool(lengths) and max(lengths) <= heuristics.QUICK_NORMALISED_ROW

    def search_after_bounds(self) -> Search:
        """Wait for the other provers' bounds. With attention alone, search only if those leave some share wide open."""
        bounds = yield from self._context.until_bounds()
        if self._context.covers_execution(bounds) and not self._rows.normalisations:
            widest = max((bounds.high[node] - bounds.low[node]).max() for node in self._rows.softmaxes)
            if widest <= heuristics.OPEN_ATTENTION:
                raise Undecided(_TOO_LOOSE)
        yield from self.search()

    @cached_property
    def _cells(self) -> list[int]:
        return estimated_cells(self._graph, self._rows, self._context.problem.box.outer)

    @property
    def seconds_per_pass(self) -> float:
        """A rough estimate."""
        per_node, per_cell = heuristics.TRANSFORMER_SECONDS
        return per_node * len(self._cells) + per_cell * sum(self._cells)

    def search(self) -> Search:
        context, rows, root, tally = self._context, self._rows, Intervals(self._graph, {}, {}), Tally()
        if context.notes:
            from relucid.search.proofs.transformers import SplitTree

            self._tree = SplitTree(context.notes.journal.claim, root)
        start = TransformerPass(self._graph, rows, context.problem.box.outer)
        first_to_split = min([*rows.softmaxes, *(each.scale for each in rows.normalisations.values())])
        yield from start.advance(root, before=first_to_split)
        queue = PartQueue[OpenPart[Intervals]](context.budget, [by_bound], 8 * sum(self._graph.sizes.values()))
        for step in branch_and_bound(OpenPart(root), partial(self._expand, start), queue, lambda: context.level, tally):
            tally.conclude()  # it finds no witnesses, so a doubt ends it at once
            yield step
        if context.notes and self._tree:
            context.notes.draft = self._tree.proof

    def _expand(self, start: TransformerPass, part: OpenPart[Intervals]) -> Expansion[Intervals]:
        """`start` has taken the nodes before the first that can be split."""
        context, bounded = self._context, start.copy()
        context.count("transformer passes")
        yield from bounded.advance(part.item)
        if bounded.is_empty:
            return None
        bound, gains = self._bound_and_gains(bounded)
        suspect = bounded.blame.suspects[gains.argmax()] if gains.any() else None
        if bound > context.level:
            if self._tree and suspect:
                self._tree.settled(part.item, suspect, _middle(bounded.intervals, suspect))
            return None
        yield Progress(0.0, bound)
        if bounded.lost_behind:
            is_promising = part.share > heuristics.LEAST_SHARE_WITHOUT_BOUNDS
        else:
            is_promising = heuristics.OPTIMISM_OF_SPLITS * gains.sum() > context.level - bound
        if not (suspect and is_promising):
            raise Undecided(_TOO_LOOSE)
        return Division(self._halves(part.item, bounded.intervals, suspect), bound)

    def _bound_and_gains(self, bounded: TransformerPass) -> tuple[float, Floats]:
        """A bound on the goal, and about how much each suspect takes from it, or else widens what has lost it."""
        if bounded.lost_behind:
            return -math.inf, bounded.blame.of_radii(bounded.lost_behind).sum(axis=0)
        margins = bounded.intervals.low[self._graph.last]
        bound = float(self._context.problem.goal.value(margins))
        return bound, bounded.blame.of_radii(bounded.margins)[np.abs(margins - bound).argmin()]

    def _halves(self, part: Intervals, bounds: Intervals, suspect: Suspect) -> list[Intervals]:
        (node, element), middle = suspect, _middle(bounds, suspect)
        low, high = bounds.of(node)
        if not low[element] < middle < high[element]:
            raise Undecided(_TOO_LOOSE)
        is_own = np.arange(len(low)) == element
        halves = [
            Intervals(self._graph, bounds.low, bounds.high | {node: np.where(is_own, middle, high)}),
            Intervals(self._graph, bounds.low | {node: np.where(is_own, middle, low)}, bounds.high),
        ]
        if self._tree:
            self._tree.split(part, suspect, middle, halves)
        return halves


def _middle(bounds: Intervals, suspect: Suspect) -> float:
    low, high = bounds.of(suspect.node)
    return float(low[suspect.element] / 2 + high[suspect.element] / 2)
