"""What every bracket has: two ends that are valid at any moment, and a result made from them."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from relucid.bounding.ladder import back_substitute
from relucid.core.errors import OutOfTime, Undecided
from relucid.core.result import Bracket, BracketVerdict, Witness
from relucid.graph.execution import Contradiction, rounds_by_default
from relucid.search import heuristics
from relucid.search.context import Context, Search
from relucid.search.solve import ON_TOLERANCES, ONLY_OVER_THE_REALS, Job


def slack_at_witness(context: Context, witness: Witness, value: float) -> float:
    """How far the runtime's rounding keeps bounds from the goal's value, at a witness where it has this one."""
    if not context.judge.network.arithmetic.startswith("float"):
        return 0.0
    point = witness.inputs.ravel().astype(float)
    slack = value - context.least_value(back_substitute(context.problem.graph, (point, point), None, context.budget))
    return slack if math.isfinite(slack) else 0.0


@dataclass(eq=False)
class Bracketing(Job, ABC):
    tolerance: float
    remark: str = field(default="", init=False)  # on how the search ended

    @abstractmethod
    def ends(self) -> tuple[float, float, Witness | None]:
        """The lower and the upper end as they stand, and the input that attains one of them."""

    @abstractmethod
    def describe(self, lower: float, upper: float) -> str: ...

    @abstractmethod
    def search(self) -> Search: ...

    @property
    def has_proof(self) -> bool:
        """Whether the end that needs a proof has one, if it is finite."""
        return True

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    def slacks_of_room(self) -> float:
        """A bracket is as narrow as it will get once it is so many times the `slack_at_witness`."""
        return heuristics.SLACKS_OF_ROOM

    def run(self) -> Bracket:
        try:
            self.drive(self.search())
        except OutOfTime:
            return self.stopped()
        except Undecided as doubt:
            return self._bracket("unknown", f" The search gave up: {doubt}.")
        return self._bracket("converged", "")

    def stopped(self) -> Bracket:
        if self.network.uncovered:
            return self._bracket("unknown", f" The search gave up: {self.network.uncovered}.")
        return self._bracket("timed-out", " Time ran out before the bracket closed.")

    def _bracket(self, verdict: BracketVerdict, remark: str) -> Bracket:
        (lower, upper, witness), query = self.ends(), self.query
        if lower > upper:
            raise Contradiction("the proved end of a bracket")
        if verdict == "unknown" and rounds_by_default(self.network):
            remark += ONLY_OVER_THE_REALS
        self.remark = remark
        reason = self.network.labelled(self.describe(lower, upper) + remark)
        if query.rests_on_tolerances:
            reason += ON_TOLERANCES
        details = witness, self.network.arithmetic, query.rests_on_tolerances, dict(query.statistics)
        return Bracket(verdict, reason, self.elapsed, *details, lower=float(lower), upper=float(upper))
