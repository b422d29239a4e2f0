"""The dispatcher: it gives work to other processes, here or on a cluster, and takes back what they lose."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

if TYPE_CHECKING:  # most queries end before they need a helper
    from concurrent.futures import Executor, Future

Work = TypeVar("Work")
# An executor, and a function that counts its workers that are ready. They take time to start, and come and go.
Hired: TypeAlias = "tuple[Executor | None, Callable[[], int]]"

_SOLO_SECONDS = 0.3  # that a search runs alone, before helpers are worth starting
_QUEUED_PER_WORKER = 2  # so that none waits while the caller is busy
_WAIT_SECONDS = 0.02
_MOST_LOSSES = 8  # in a row, before the helpers are given a rest
_FIRST_REST_SECONDS = 1.0
_SHORTEST_CALL_SECONDS, _LONGEST_CALL_SECONDS = 0.2, 2.0


class SharedArgument(Generic[Work]):
    """What many calls need, and none changes. Each worker is sent it once."""

    def __init__(self, contents: Work) -> None:
        self.contents = contents


class HelperPool:
    """The workers that may help a search. `hire` is called when the search first has work to spare."""

    def __init__(
        self, hire: Callable[[], AbstractContextManager[Hired]] | None = None, is_remote: bool = False
    ) -> None:
        self._hire, self._hiring_is_due = hire, time.monotonic() + _SOLO_SECONDS
        self._lock = threading.Lock()  # a time-out dismisses them from another thread
        self._cleanup, self._losses = ExitStack(), 0
        self._futures: set[Future[Any]] = set()
        self._executor: Executor | None = None
        self._count: Callable[[], int] = lambda: 0
        self._rests_until, self._rest = -math.inf, _FIRST_REST_SECONDS
        self.is_remote = is_remote

    @staticmethod
    def of(executor: Executor, count: Callable[[], int]) -> HelperPool:
        """Workers that are there already, and are their owner's to stop."""
        helpers = HelperPool()
        helpers._executor, helpers._count = executor, count
        return helpers

    @property
    def size(self) -> int:
        """The workers that are ready. Those that are still starting do not count, so nothing waits for them."""
        return self._count()

    @property
    def sharers(self) -> int:
        """The processes that share this machine's memory."""
        return 1 if self.is_remote else 1 + self.size

    @property
    def has_room(self) -> bool:
        """Whether another call should be sent now."""
        if self._hire and time.monotonic() > self._hiring_is_due:
            with self._lock:
                hire, self._hire = self._hire, None
                if hire is not None:
                    self._executor, self._count = self._cleanup.enter_context(hire())
        return len(self._futures) < _QUEUED_PER_WORKER * self.size and time.monotonic() > self._rests_until

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        from concurrent.futures import Future

        assert self._executor
        try:
            future = self._executor.submit(function, *arguments)
        except Exception as error:  # a failure to send is reported like any other
            future = Future()
            future.set_exception(error)
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        return future

    def note(self, is_lost: bool) -> None:
        """Count a call that came back. Some work kills every worker, so each rest is twice as long as the last."""
        self._losses = self._losses + 1 if is_lost else 0
        if self._losses >= _MOST_LOSSES and time.monotonic() > self._rests_until:
            self._losses, self._rests_until = 0, time.monotonic() + self._rest
            self._rest *= 2

    def dismiss(self) -> None:
        """Stop the workers at once, and hire no others."""
        with self._lock:
            self._hire, self._count = None, lambda: 0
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
        """How long the next call should run. The longer a search has run, the less a late answer matters."""
        return min(max((time.monotonic() - self._started) / 8, _SHORTEST_CALL_SECONDS), _LONGEST_CALL_SECONDS)

    def __len__(self) -> int:
        return len(self._out)

    def __iter__(self) -> Iterator[Work]:
        return iter(self._out.values())

    def send(self, work: Work, function: Callable[..., Any], *arguments: Any) -> None:
        self._out[self._helpers.submit(function, *arguments)] = work

    def ended(self, is_idle: bool) -> Iterator[tuple[Work, Future[Any]]]:
        """The work whose call has ended, each with that call. An idle caller waits a moment for one."""
        if is_idle and self._out:
            from concurrent.futures import FIRST_COMPLETED, wait

            wait(self._out, _WAIT_SECONDS, FIRST_COMPLETED)
        elif is_idle:
            time.sleep(_WAIT_SECONDS)
        for future in [future for future in self._out if future.done()]:
            yield self._out.pop(future), future

    def returned(self, is_idle: bool) -> Iterator[tuple[Work, Any | None]]:
        """Like `ended`, but each with its result, or with None if the call failed in any way."""
        for work, future in self.ended(is_idle and bool(self._out)):
            is_lost = future.cancelled() or future.exception() is not None
            self._helpers.note(is_lost)
            yield work, None if is_lost else future.result()
