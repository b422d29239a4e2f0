"""Working through a list of independent items, such as the rows of a batch."""

from __future__ import annotations

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any

from relucid.parallel.helpers import DelegatedWork, HelperPool

if TYPE_CHECKING:
    from relucid.parallel.pool import ProcessPool

ATTEMPTS = 3  # a worker may be lost through no fault of its item
_STAND_IN_SECONDS = 3.0


class PoolWithCaller(Executor):
    """A pool of processes, in which the caller may stand in for one worker, on a thread.

    So a short job never waits for a process to start. In a long one a process takes over after the first seconds,
    because nothing is lost with a worker but its item. The caller also stands in if no process can be started.
    """

    def __init__(self, pool: ProcessPool, may_stand_in: bool) -> None:
        self._pool, self._is_standing_in = pool, may_stand_in
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="relucid")
        self._own_call: Future[Any] | None = None
        self._relief_is_due, self._wanted = math.inf, 0

    def grow_to(self, size: int) -> None:
        self._wanted = max(self._wanted, size)
        self._pool.grow_to(self._wanted - 1 if self._is_standing_in else self._wanted)

    @property
    def _is_caller_free(self) -> bool:
        return self._own_call is None or self._own_call.done()

    def size(self) -> int:
        """How many calls can run now."""
        if self._pool.cannot_start:
            self._is_standing_in = True
        elif self._pool.size() and self._is_caller_free and time.monotonic() > self._relief_is_due:
            self._is_standing_in = False
            self.grow_to(self._wanted)
        return self._pool.size() + 1 if self._is_standing_in else self._pool.size()

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Future[Any]:  # type: ignore[override]
        if not (self._is_standing_in and self._is_caller_free):
            return self._pool.submit(function, *arguments)
        self._relief_is_due = min(self._relief_is_due, time.monotonic() + _STAND_IN_SECONDS)
        self._own_call = self._thread.submit(function, *arguments)
        return self._own_call

    def abandon_calls(self) -> None:
        """The caller's own call is waited for, so it must have been told to stop."""
        self._pool.abandon_calls()
        if self._own_call:
            wait([self._own_call])

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._pool.shutdown()
        self._thread.shutdown()


def as_they_end(
    helpers: HelperPool, function: Callable[..., Any], items: Sequence[object], *arguments: Any
) -> Iterator[tuple[int, Future[Any]]]:
    """The position of each item, with the finished call `function(item, *arguments)`.

    A worker has one item at a time, so its death is that item's loss alone. The item is then sent again, up to
    ATTEMPTS times in all.
    """
    waiting, attempts, delegated = deque(range(len(items))), Counter[int](), DelegatedWork[int](helpers)
    while waiting or delegated:
        while waiting and len(delegated) < helpers.size:
            position = waiting.popleft()
            attempts[position] += 1
            delegated.send(position, function, items[position], *arguments)
        for position, future in delegated.ended(is_idle=True):
            if isinstance(future.exception(), BrokenExecutor) and attempts[position] < ATTEMPTS:
                waiting.appendleft(position)
            else:
                yield position, future
