"""Branch and bound: the queue of open parts, the tally of what is proved, and the one loop that drives them.

`drive` is that loop. It works on any `OpenParts`, so each search keeps its parts in the form that is quickest for it:

- Most searches bound and split one part at a time. They call `branch_and_bound`, and supply only that step.
- `bisect` shares a queue of boxes among threads. To advance, it takes a turn in the kernel, or takes up a stuck box.
- `star` keeps its parts in the walk of the `exact` domain. To advance, it settles the next linear region.
- `branch` keeps a stack of batches. To advance, it gives a leaf to the LP through `Tally.follow`, or else splits a
  batch and trades work with other processes. It then adds the settled share to the tally, and offers the points that
  it found. Work that another process holds is still open, so it counts in `is_empty` and in `least_bound`.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Generic, Protocol, TypeAlias, TypeVar

from relucid.core.budget import Budget
from relucid.core.errors import Undecided
from relucid.core.result import Progress
from relucid.search import heuristics
from relucid.search.context import Doubt, Search

_BYTES_PER_PART = 600  # of Python's objects around a part's arrays
_FEW_STALE_ENTRIES = 64  # in a heap; so few are not worth clearing out


class Bounded(Protocol):
    @property
    def bound(self) -> float:
        """In all of the part, the goal's value is at least this, or else above the query's level."""


Item = TypeVar("Item")
Queued = TypeVar("Queued", bound=Bounded)


@dataclass(frozen=True, eq=False, slots=True)
class OpenPart(Generic[Item]):
    item: Item  # what the search knows it by, such as a box or a choice of phases
    share: float = 1.0  # of the whole region
    bound: float = -math.inf


@dataclass(frozen=True, eq=False, slots=True)
class Division(Generic[Item]):
    """Smaller parts that cover all that is not settled of a part, and a bound that holds in each."""

    items: Sequence[Item]
    bound: float = -math.inf


# The work on one part. It is a search of that part, except that it may return a Division in place of settling it.
Expansion: TypeAlias = Generator[Progress | None, None, Division[Item] | None]


def by_bound(part: Bounded) -> float:
    """The order that raises the proved bound soonest. NaN proves nothing, so it counts as the least."""
    return -math.inf if math.isnan(part.bound) else part.bound


class PartQueue(Generic[Queued]):
    """Open parts, best first while memory allows, and depth first beyond that.

    Each of `orders` gives a part a key, and they take turns to pick the part with the least. With no order, the queue
    is a stack. `array_bytes` is the size of one part's arrays.
    """

    def __init__(
        self,
        budget: Budget,
        orders: Sequence[Callable[[Queued], float]] = (),
        array_bytes: int = 0,
        oldest_wins_ties: bool = False,
    ) -> None:
        self._budget, self._orders, self._part_bytes = budget, orders, _BYTES_PER_PART + array_bytes
        self._numbers = itertools.count(step=1 if oldest_wins_ties else -1)
        self._parts: dict[int, Queued] = {}
        # A heap holds keys with numbers. An entry is stale once its number has left `_parts`.
        self._heaps: list[list[tuple[float, int]]] = [[] for _ in orders]
        self._bounds: list[tuple[float, int]] = []
        self._turns = itertools.cycle(self._heaps)
        self._stack: list[int] = []

    def __len__(self) -> int:
        return len(self._parts)

    def put(self, part: Queued) -> None:
        has_room = len(self) < heuristics.MOST_QUEUED and self._budget.fits(len(self) * self._part_bytes)
        number = next(self._numbers)
        self._parts[number] = part
        self._push(self._bounds, by_bound(part), number)
        if self._orders and has_room:
            for heap, order in zip(self._heaps, self._orders, strict=True):
                self._push(heap, order(part), number)
        else:
            self._stack.append(number)

    def take(self) -> Queued:
        if self._stack:
            return self._parts.pop(self._stack.pop())
        _, number = self._top(next(self._turns))
        return self._parts.pop(number)

    @property
    def least_bound(self) -> float:
        return self._top(self._bounds)[0] if self._parts else math.inf

    def _push(self, heap: list[tuple[float, int]], key: float, number: int) -> None:
        if len(heap) > 2 * len(self) + _FEW_STALE_ENTRIES:
            heap[:] = [entry for entry in heap if entry[1] in self._parts]
            heapq.heapify(heap)
        heapq.heappush(heap, (key, number))

    def _top(self, heap: list[tuple[float, int]]) -> tuple[float, int]:
        while heap[0][1] not in self._parts:
            heapq.heappop(heap)
        return heap[0]


class Tally:
    """The share of a region that a search has settled, and its doubt if it has given up on some part."""

    def __init__(self) -> None:
        self.settled, self.doubt = 0.0, Doubt()

    def report(self, bound: float) -> Progress:
        """`bound` holds in all open parts. Once a doubt has had its time, this raises it."""
        self.doubt.check()
        return Progress(self.settled, -math.inf if self.doubt.error else bound)

    def follow(self, work: Expansion[Item], share: float, bound: float, bound_elsewhere: float) -> Expansion[Item]:
        """Do the work on a part with this share and bound, and report its progress as that of the whole region.

        If the work gives up, the part counts as a doubt and not as settled, and the result is None.
        """
        with closing(work):
            while True:
                try:
                    step = next(work)
                except StopIteration as end:
                    division: Division[Item] | None = end.value
                    break
                except Undecided as error:
                    self.doubt.note(error)
                    return None
                if step is None:
                    yield None
                else:
                    whole = self.report(min(bound_elsewhere, max(bound, step.bound)))
                    yield Progress(whole.settled + share * step.settled, whole.bound)
        if division and division.items:
            return division
        self.settled += share
        return None

    def conclude(self) -> None:
        """End a search that has no open part left: it is a proof only if there was no doubt."""
        self.doubt.conclude()


class OpenParts(Protocol):
    """All that a search has neither settled nor given up of its region, and how to work on that."""

    @property
    def tally(self) -> Tally: ...

    @property
    def is_empty(self) -> bool:
        """Whether no part is left, here or with any other thread or process."""

    @property
    def least_bound(self) -> float:
        """A bound that holds in every open part, wherever it is."""

    def advance(self) -> Iterable[Progress | None]:
        """Do some work, and enter it in the tally. Work of more than a few milliseconds yields, as a search does."""


def drive(parts: OpenParts) -> Search:
    """Advance until no part is left, and report progress in between. The end is a proof only if there was no doubt."""
    while not parts.is_empty:
        yield from parts.advance()
        if not parts.is_empty:
            yield parts.tally.report(parts.least_bound)
    parts.tally.conclude()


@dataclass(frozen=True, eq=False)
class _OneAtATime(Generic[Item]):
    """The open parts of `branch_and_bound`."""

    queue: PartQueue[OpenPart[Item]]
    expand: Callable[[OpenPart[Item]], Expansion[Item]]
    level: Callable[[], float]
    tally: Tally

    @property
    def is_empty(self) -> bool:
        return not self.queue

    @property
    def least_bound(self) -> float:
        return self.queue.least_bound

    def advance(self) -> Search:
        part = self.queue.take()
        if part.bound > self.level():
            self.tally.settled += part.share
            return
        division = yield from self.tally.follow(self.expand(part), part.share, part.bound, self.least_bound)
        if division:
            share, bound = part.share / len(division.items), max(part.bound, division.bound)
            for item in division.items:
                self.queue.put(OpenPart(item, share, bound))


def branch_and_bound(
    root: OpenPart[Item],
    expand: Callable[[OpenPart[Item]], Expansion[Item]],
    queue: PartQueue[OpenPart[Item]],
    level: Callable[[], float],
    tally: Tally | None = None,
) -> Search:
    """Expand parts until each is settled, by `expand` or by a bound above `level()`, which may fall as time goes on.

    It is sound if each division covers its part. Depth first, the last item of a division is taken first. A caller that
    passes the `tally` can note a doubt there and still go on dividing, in the hope of a witness.
    """
    queue.put(root)
    return drive(_OneAtATime(queue, expand, level, tally or Tally()))
