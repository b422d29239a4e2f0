"""Other processes, here or on a cluster, that take parts of one search."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

if TYPE_CHECKING:  # most queries end before they need a helpers
    from concurrent.futures import Executor, Future

Work = TypeVar("Work")
# It also gives a function that counts the workers, since those of a cluster come and go.
Hiring: TypeAlias = "Callable[[], AbstractContextManager[tuple[Executor | None, Callable[[], int]]]]"

_SOLO_SECONDS = 0.3  # before others are worth starting
_QUEUED_PER_WORKER = 2  # so that none waits while we are busy
_WAIT_SECONDS = 0.02
_MOST_LOSSES = 8  # in a row, before the helpers is given a rest
_FIRST_REST_SECONDS = 1.0
_SHORTEST_ERRAND, _LONGEST_ERRAND = 0.2, 2.0  # seconds


@dataclass(frozen=True, eq=False)
class SharedArgument(Generic[Work]):
    """What many calls need, and none changes. A cluster is sent it once."""

    contents: Work


@contextmanager
def _forked(spare_cores: threading.Semaphore) -> Iterator[tuple[Executor | None, Callable[[], int]]]:
    """Threads would wait for each other between NumPy's short calls. Spawning would rerun the user's script."""
    import multiprocessing

    from threadpoolctl import threadpool_limits

    from relucid.parallel.pool import CAN_FORK, process_pool

    with ExitStack() as cleanup:
        size = 0
        while CAN_FORK and not multiprocessing.current_process().daemon and spare_cores.acquire(blocking=False):
            cleanup.callback(spare_cores.release)
            size += 1
        if size:
            cleanup.enter_context(threadpool_limits(1))
        yield cleanup.enter_context(process_pool(size)) if size else None, lambda: size


class HelperPool:
    """It is hired when a search first has work to spare."""

    def __init__(self, hire: Hiring | None = None, is_remote: bool = False) -> None:
        self._hire, self._due = hire, time.monotonic() + _SOLO_SECONDS if hire else math.inf
        self._cleanup, self._losses = ExitStack(), 0
        self._futures: set[Future[Any]] = set()
        self._executor: Executor | None = None
        self._count: Callable[[], int] = lambda: 0
        self._rests_until, self._rest = -math.inf, _FIRST_REST_SECONDS
        self.is_remote = is_remote

    @staticmethod
    def on_cores(spare_cores: threading.Semaphore) -> HelperPool:
        return HelperPool(partial(_forked, spare_cores))

    @property
    def size(self) -> int:
        return self._count()

    @property
    def sharers(self) -> int:
        """Of this machine's memory."""
        return 1 if self.is_remote else 1 + self.size

    @property
    def has_room(self) -> bool:
        if self._hire and time.monotonic() > self._due:
            self._due = math.inf
            self._executor, self._count = self._cleanup.enter_context(self._hire())
        self._futures = {future for future in self._futures if not future.done()}
        return len(self._futures) < _QUEUED_PER_WORKER * self.size and time.monotonic() > self._rests_until

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        from concurrent.futures import Future

        assert self._executor
        try:
            future = self._executor.submit(function, *arguments)
        except RuntimeError as error:  # a pool that has lost a process takes no more
            future = Future()
            future.set_exception(error)
        self._futures.add(future)
        return future

    def note(self, is_lost: bool) -> None:
        """New workers may come, but so may work that kills each of them. So every rest is twice as long."""
        self._losses = self._losses + 1 if is_lost else 0
        if self._losses >= _MOST_LOSSES and time.monotonic() > self._rests_until:
            self._losses, self._rests_until, self._rest = 0, time.monotonic() + self._rest, 2 * self._rest

    def dismiss(self) -> None:
        self._due, self._count = math.inf, lambda: 0
        self._cleanup.close()


class DelegatedWork(Generic[Work]):
    """The work that one search has given out. Whatever fails to come back is the search's own again."""

    def __init__(self, helpers: HelperPool) -> None:
        self._helpers = helpers
        self._out: dict[Future[Any], Work] = {}
        self._started = time.monotonic()

    @property
    def are_worthwhile(self) -> bool:
        return time.monotonic() - self._started > _SOLO_SECONDS

    @property
    def seconds(self) -> float:
        """For the next one. The longer a search has run, the less a late answer matters."""
        return min(max((time.monotonic() - self._started) / 8, _SHORTEST_ERRAND), _LONGEST_ERRAND)

    def __len__(self) -> int:
        return len(self._out)

    def __iter__(self) -> Iterator[Work]:
        return iter(self._out.values())

    def send(self, work: Work, function: Callable[..., Any], *arguments: Any) -> None:
        self._out[self._helpers.submit(function, *arguments)] = work

    def returned(self, is_idle: bool) -> Iterator[tuple[Work, Any | None]]:
        """Each with its result, or with None if it was lost. An idle search waits a moment for them."""
        if is_idle:
            from concurrent.futures import FIRST_COMPLETED, wait

            wait(self._out, _WAIT_SECONDS, FIRST_COMPLETED)
        for future in [future for future in self._out if future.done()]:
            is_lost = future.cancelled() or future.exception() is not None
            self._helpers.note(is_lost)
            yield self._out.pop(future), None if is_lost else future.result()
