"""The largest value of a margin, by one branch-and-bound search."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from relucid.core.errors import Undecided
from relucid.core.result import Progress, Witness
from relucid.core.text import text_down, text_up
from relucid.search import heuristics
from relucid.search.brackets.job import Bracketing, slack_at_witness
from relucid.search.context import Context, Search
from relucid.search.schedule import each_of
from relucid.search.solve import semantics
from relucid.spec.regions import Region
from relucid.spec.whole_steps import value_spacing


@dataclass(eq=False)
class Largest(Bracketing):
    """One branch-and-bound search that minimises the goal's value, which is the number sought negated."""

    _proved: float = field(default=-math.inf, init=False)
    _spacing: tuple[float, float] = field(default=(0.0, 0.0), init=False)  # a step that the value comes in, its error

    def minimise(self, regions: list[Region]) -> Search:
        """The regions must be plain boxes, because a comparison among inputs would count as part of the value."""
        query = self.query
        contexts = [each for region in regions for each in Context.of_each_execution(self.network, region, query, True)]
        spacings = {value_spacing(context.problem.graph) for context in contexts}
        self._spacing = spacings.pop() if len(spacings) == 1 else (0.0, 0.0)
        query.tolerance, query.level = max(self.tolerance, heuristics.SHARE_OF_A_STEP * self._spacing[0]), math.inf
        for context in contexts:
            query.budget.check()
            context.offer(context.centre)
        if not math.isfinite(query.witnessed):
            raise Undecided("the network's output is not finite in the middle of the range")
        if self.network.uncovered:  # only the witnessed end can move
            for _ in each_of(map(self.strategy.search, contexts), len(contexts)):
                yield None
        self._proved = min(context.proved_value(context.rough_bounds) for context in contexts)
        review_after, reviewed, slack = heuristics.FIRST_WIDTH_REVIEW, None, 0.0
        for progress in each_of(map(self.strategy.search, contexts), len(contexts)):
            if self.elapsed > review_after:
                assert query.witness
                if query.witness is not reviewed:
                    slack = slack_at_witness(contexts[0], query.witness, query.witnessed)
                query.tolerance = max(query.tolerance, self.slacks_of_room() * slack)
                query.level = min(query.level, query.witnessed - query.tolerance)
                review_after, reviewed = 2 * self.elapsed, query.witness
            if progress:
                self._proved = max(self._proved, min(progress.bound, query.level))
                progress = Progress(progress.settled, self._proved, self.ends()[:2])
            yield progress
        self._proved = max(self._proved, query.level)
        self._check_width(contexts[0])

    def _check_width(self, context: Context) -> None:
        """A part that can be neither settled nor split lowers the level, and so may leave the bracket open."""
        query, (step, error) = self.query, self._spacing
        assert query.witness and query.tolerance
        # A runtime's rounding can hold back both ends, so each gets the whole allowance.
        half_width = (query.witnessed - self._least_possible()) / 2
        if half_width <= (self.tolerance + 2 * error if step else query.tolerance):
            return
        if half_width > heuristics.SLACKS_OF_ROOM * slack_at_witness(context, query.witness, query.witnessed):
            raise Undecided("some part of the region cannot be split further, and no input there attains its bound")

    def _least_possible(self) -> float:
        """The proved bound on the goal's value, raised to a whole number of steps if the value comes in those."""
        (step, error), proved = self._spacing, self._proved
        if step and math.isfinite(proved):
            return max(proved, math.ceil((proved - 2 * error) / step) * step - 2 * error)
        return proved

    def ends(self) -> tuple[float, float, Witness | None]:
        return 0.0 - self.query.witnessed, 0.0 - self._least_possible(), self.query.witness


@dataclass(eq=False)
class LargestLead(Largest):
    region: Region
    label: str  # the class, as its user names it

    def search(self) -> Search:
        return self.minimise([self.region])

    def describe(self, lower: float, upper: float) -> str:
        found = (
            f"An input makes class {self.label} lead by {text_down(lower)}"
            if lower > -math.inf
            else "No input was tried"
        )
        return f"{found}; none makes it lead by more than {text_up(upper)}, {semantics(self.network)}."
