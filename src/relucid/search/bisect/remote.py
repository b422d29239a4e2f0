"""The part of a bisection that a cluster's workers take: some boxes, for a while."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property

import numpy as np

from relucid.core.budget import Budget
from relucid.core.errors import OutOfTime
from relucid.kernels.explorer import Explorer, OpenBox, Outcome, Task
from relucid.parallel.helpers import SharedArgument
from relucid.search import heuristics


class RemoteExplorer(SharedArgument[Task]):
    @cached_property
    def _explorer(self) -> Explorer:
        return Explorer(self.contents)

    def explore(self, boxes: list[OpenBox], level: float, aim: float, budget: Budget) -> Outcome:
        """Depth first from the last box, until there is something that only the caller can deal with."""
        left, total = boxes.copy(), untouched([])
        with suppress(OutOfTime):
            while left and total.candidate is None and total.stuck is None:
                budget.check()
                turn = self._explorer.search(left.pop(), heuristics.LONGEST_TURN * 1e9, level, aim)
                left += turn.boxes
                total = turn._replace(visited=total.visited + turn.visited, settled=total.settled + turn.settled)
        return total._replace(boxes=left)


def untouched(boxes: list[OpenBox]) -> Outcome:
    return Outcome(boxes, 0, 0.0, None, None, np.zeros((0, 3)), [])
