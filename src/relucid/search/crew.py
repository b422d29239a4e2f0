"""Other processes, here or on a cluster, that take parts of one search."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

Work = TypeVar("Work")
Hiring: TypeAlias = Callable[[], AbstractContextManager[tuple[Executor | None, int]]]  # also the number of workers

_SOLO_SECONDS = 0.3  # before others are worth starting
_QUEUED_PER_WORKER = 2  # so that none waits while we are busy
_WAIT_SECONDS = 0.02
_MOST_LOSSES = 8


@contextmanager
def _forked(spare_cores: threading.Semaphore) -> Iterator[tuple[Executor | None, int]]:
    """Threads would wait for each other between NumPy's short calls. Spawning would rerun the user's script."""
    import multiprocessing

    from threadpoolctl import threadpool_limits

    from relucid.basics.processes import CAN_FORK, process_pool

    with ExitStack() as cleanup:
        size = 0
        while CAN_FORK and not multiprocessing.current_process().daemon and spare_cores.acquire(blocking=False):
            cleanup.callback(spare_cores.release)
            size += 1
        if size:
            cleanup.enter_context(threadpool_limits(1))
        yield cleanup.enter_context(process_pool(size)) if size else None, size


class Crew:
    """It is hired when a search first has work to spare."""

    def __init__(self, hire: Hiring | None = None) -> None:
        self._hire, self._due = hire, time.monotonic() + _SOLO_SECONDS if hire else math.inf
        self._cleanup, self._futures, self._losses = ExitStack(), set[Future[Any]](), 0
        self._executor: Executor | None = None
        self.size = 0

    @staticmethod
    def on_cores(spare_cores: threading.Semaphore) -> Crew:
        return Crew(partial(_forked, spare_cores))

    @property
    def has_room(self) -> bool:
        if self._hire and time.monotonic() > self._due:
            self._due = math.inf
            self._executor, self.size = self._cleanup.enter_context(self._hire())
        self._futures = {future for future in self._futures if not future.done()}
        return len(self._futures) < _QUEUED_PER_WORKER * self.size and self._losses < _MOST_LOSSES

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        assert self._executor
        try:
            future = self._executor.submit(function, *arguments)
        except RuntimeError as error:  # a pool that has lost a process takes no more
            future = Future()
            future.set_exception(error)
        self._futures.add(future)
        return future

    def note_loss(self) -> None:
        self._losses += 1

    def dismiss(self) -> None:
        self._due, self.size = math.inf, 0
        self._cleanup.close()


class Errands(Generic[Work]):
    """The work that one search has given out. Whatever fails to come back is the search's own again."""

    def __init__(self, crew: Crew) -> None:
        self._crew, self._out = crew, dict[Future[Any], Work]()

    def __len__(self) -> int:
        return len(self._out)

    def __iter__(self) -> Iterator[Work]:
        return iter(self._out.values())

    def send(self, work: Work, function: Callable[..., Any], *arguments: Any) -> None:
        self._out[self._crew.submit(function, *arguments)] = work

    def returned(self, is_idle: bool) -> Iterator[tuple[Work, Any | None]]:
        """Each with its result, or with None if it was lost. An idle search waits a moment for them."""
        if is_idle:
            wait(self._out, _WAIT_SECONDS, FIRST_COMPLETED)
        for future in [future for future in self._out if future.done()]:
            is_lost = future.cancelled() or future.exception() is not None
            if is_lost:
                self._crew.note_loss()
            yield self._out.pop(future), None if is_lost else future.result()
