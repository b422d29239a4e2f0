"""A bracket by decisions at several sizes, for a number on which the region or its relaxations depend."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field

from relucid.core.errors import OutOfTime, Undecided
from relucid.core.result import Progress, Witness
from relucid.search import heuristics
from relucid.search.brackets.job import Bracketing, slack_at_witness
from relucid.search.context import Context, Query, Search
from relucid.search.schedule import Runner
from relucid.search.witness import Found
from relucid.spec.regions import Region


@dataclass(eq=False)
class Probe(Runner):
    query: Query | None = None
    is_blocked: bool = False  # it cannot be decided, and only marks its place


@dataclass(eq=False)
class Probing(Bracketing):
    """Find the largest size at which a growing set of unwanted inputs is still empty, by deciding it at several.

    A few sizes are open at once and take turns. None is started over: a proof at one settles all below it, and a
    witness settles all from its own size up.
    """

    least_gap = 0.5  # of the tolerance: between two sizes that are closer, no other is tried
    _doubt: Undecided | None = field(default=None, init=False)
    _lower: float = field(default=0.0, init=False)
    _nearest: tuple[float, Witness | None] = field(default=(math.inf, None), init=False)
    _is_start_safe: bool = field(default=False, init=False)

    @abstractmethod
    def regions_at(self, size: float) -> list[Region]: ...

    @abstractmethod
    def size_of(self, witness: Witness, size: float) -> tuple[float, Witness]:
        """A witness that is as good as one that was found at this size, and the size from which it counts."""

    def measured(self, witness: Witness, contexts: Iterable[Context]) -> float:
        """The goal's value at a witness, by the first of these that holds it. Its rounding may widen the tolerance."""
        for context in contexts:
            if (value := context.judge.value_at(witness)) is not None:
                slack = slack_at_witness(context, witness, value)
                self.tolerance = max(self.tolerance, self.slacks_of_room() * slack)
                return value
        return math.inf

    def between(self, start: float, reach: float) -> Search:
        """Close the bracket, among the sizes from `start` to `reach`."""
        self._lower, probes = start, {size: self.probe(size) for size in (start, reach)}
        try:
            while True:
                for size in [each for each in probes if not self._is_open(each)]:
                    probes.pop(size).search.close()
                width = self._nearest[0] - self._lower
                has_closed = width <= self.tolerance and start not in probes
                is_all_safe = self._lower >= reach > start
                if has_closed or is_all_safe:
                    return
                self.open_more(probes, reach)
                running = [size for size, probe in probes.items() if not probe.is_blocked]
                if not running:
                    is_vague = (
                        not self._is_start_safe
                        or width > heuristics.CLOSE_ENOUGH * abs(self._lower) + 2 * self.tolerance
                    )
                    if self._doubt and is_vague:
                        raise self._doubt
                    return
                size = self._next_of({size: probes[size].delay for size in running}, start)
                self._step(size, probes[size])
                near, far = sorted([abs(self._lower), abs(min(self._nearest[0], reach))])
                yield Progress(near / far if near else 0.0, -math.inf, self.ends()[:2])
        finally:
            for probe in probes.values():
                probe.search.close()

    def _next_of(self, delays: dict[float, float], start: float) -> float:
        """The size whose turn it is. Until there is a first proof, the least sizes get more time than the others."""
        if self._lower == start:
            for size in sorted(delays)[: 1 if self._is_start_safe else 2]:
                delays[size] /= heuristics.FIRST_PROOF_WEIGHT
        return min(delays, key=delays.__getitem__)

    def _is_open(self, size: float) -> bool:
        return (size > self._lower or not self._is_start_safe) and size < self._nearest[0]

    def probe(self, size: float) -> Probe:
        query = self.query.apart()
        return Probe(self.search_of_all(self.regions_at(size), query), query=query)

    def open_more(self, probes: dict[float, Probe], reach: float) -> None:
        """When every open size is proving hard, try an easier one at each end."""
        patience = max(heuristics.PROBE_PATIENCE, self.elapsed * heuristics.PROBE_SHARE)
        if any(probe.delay < patience and not probe.is_blocked for probe in probes.values()):
            return
        marks = [self._lower, *sorted(probes), min(self._nearest[0], reach)]
        for low, high in {(marks[0], marks[1]), (marks[-2], marks[-1])}:
            middle = high / 4 if low == 0 else low / 2 + high / 2
            if high - low > self.least_gap * self.tolerance and low < middle < high:
                probes[middle] = self.probe(middle)
        inner = [size for size in sorted(probes)[1:-1] if not probes[size].is_blocked]
        for size in sorted(inner, key=lambda each: -probes[each].delay)[heuristics.MOST_PROBES - 2 :]:
            probes.pop(size).search.close()

    def _step(self, size: float, probe: Probe) -> None:
        assert probe.query
        try:
            probe.query.budget.check()
            if probe.step() and not probe.query.witness:
                self._lower, self._is_start_safe = max(self._lower, size), True
                self.query.rests_on_tolerances |= probe.query.rests_on_tolerances
        except Found as found:
            probe.query.witness = found.witness
        except Undecided as doubt:
            self._doubt, probe.is_blocked = doubt, True
        except OutOfTime:
            self.query.budget.check()
            probe.is_blocked = True
        if probe.query.witness:
            self.note(probe.query.witness, size)
            probe.is_blocked = True

    def note(self, witness: Witness, size: float) -> None:
        """Keep a witness that was found at this size, if it is the best."""
        self._nearest = min(self._nearest, self.size_of(witness, size), key=lambda each: each[0])
