"""The time and the memory that a query may take."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

from relucid.core.errors import InputError, OutOfTime, Undecided
from relucid.core.result import Progress

T = TypeVar("T")

_GRACE_SECONDS = 0.1  # for the work to notice the deadline by itself and hand in what it has
_POLL_SECONDS = 0.05
_SHARE_OF_FREE = 0.6
_SURELY_FREE = 2**26
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def free_memory() -> int:
    """Bytes that this process can still take, under the limits of its container and its own."""
    import psutil

    limits, process = [psutil.virtual_memory().available], psutil.Process()
    if hasattr(psutil, "RLIMIT_AS") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append(cap - process.memory_info().vms)
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()) - process.memory_info().rss)
    return max(min(limits), 0)


class Budget:
    """A deadline that long loops poll, and that `enforce` holds even where nothing polls; working memory; and cores."""

    def __init__(
        self,
        seconds: float | None = None,
        memory: int | None = None,
        sharers: int = 1,
        within: Budget | None = None,
        cores: int = 1,
    ) -> None:
        """The memory, by default most of what is free, is divided among `sharers`. It ends when `within` does."""
        if seconds is not None and math.isnan(seconds):
            raise InputError("the timeout is not a number")
        self._deadline = math.inf if seconds is None else time.monotonic() + seconds
        self._memory, self._sharers, self._free_memory = memory, sharers, cache(free_memory)
        self._within, self.cores = within, cores
        self._at_end: list[Callable[[], None]] = []
        # Long work that is no search, and so yields no progress, says through this what it is doing.
        self.on_stage: Callable[[str], None] = within.on_stage if within else lambda stage: None

    def __reduce__(self) -> tuple[object, ...]:
        return Budget, self.terms

    @property
    def terms(self) -> tuple[float, int | None, int]:
        """The arguments that make one like it on another machine, which has another clock."""
        return self.remaining, self._memory, self._sharers

    def part(self, seconds: float = math.inf, sharers: int = 1) -> Budget:
        """A budget within this one, which can be cut short by itself."""
        part = Budget(seconds, self._memory, self._sharers * sharers, within=self, cores=self.cores)
        part._free_memory, part._at_end = self._free_memory, self._at_end
        return part

    @property
    def memory(self) -> int:
        return int((self._free_memory() * _SHARE_OF_FREE if self._memory is None else self._memory) / self._sharers)

    def fits(self, size: float) -> bool:
        """Small amounts are not worth asking the system about."""
        return (size <= _SURELY_FREE and self._memory is None) or size <= self.memory

    def require(self, size: float) -> None:
        """Give up rather than take more bytes than fit."""
        if not self.fits(size):
            raise Undecided(f"it needs over {size / 2**20:.0f} MB, and has {self.memory / 2**20:.0f} MB (--memory)")

    @property
    def remaining(self) -> float:
        own = self._deadline - time.monotonic()
        return own if self._within is None else min(own, self._within.remaining)

    def check(self) -> None:
        if self.remaining <= 0:
            raise OutOfTime

    def reporting(self, on_progress: Callable[[Progress], None] | None, prefix: str = "") -> Budget:
        """This budget, with its stages passed on to a user's function."""
        if on_progress:
            self.on_stage = lambda stage: on_progress(Progress(0.0, -math.inf, stage=prefix + stage))
        return self

    def shorten(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def at_end(self, release: Callable[[], None]) -> None:
        """Have `enforce` call this before it returns, even if the work is stuck in a library call."""
        self._at_end.append(release)

    def enforce(self, work: Callable[[], T]) -> T:
        """Run `work` on another thread, so that neither the deadline nor Ctrl-C waits for a library call.

        After either, the work ends at its next `check`. If that does not come soon, it is interrupted.
        """
        results, errors = list[T](), list[BaseException]()  # a Future would cost every query the import of logging

        def run() -> None:
            try:
                results.append(work())
            except BaseException as error:
                errors.append(error)

        thread = threading.Thread(target=run, daemon=True, name="relucid")
        try:
            thread.start()
            while thread.is_alive():
                thread.join(_POLL_SECONDS)
                if not (results or errors) and self.remaining < -_GRACE_SECONDS:
                    raise OutOfTime
            if errors:
                raise errors.pop()
            return results[0]
        finally:
            self._stop(thread)

    def _stop(self, thread: threading.Thread) -> None:
        self.shorten(0)
        while self._at_end:
            self._at_end.pop()()
        if thread.is_alive():
            thread.join(max(self.remaining + _GRACE_SECONDS, 0))
        if thread.is_alive():
            from relucid.core.interruption import interrupt

            interrupt(thread, OutOfTime)
