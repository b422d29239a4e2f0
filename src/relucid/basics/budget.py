"""The time that a query may take."""

import atexit
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from relucid.basics.errors import InputError, OutOfTime

T = TypeVar("T")

_GRACE_SECONDS = 0.1  # for the work to notice the deadline by itself and hand in what it has
_POLL_SECONDS = 0.05
_SECONDS_TO_WIND_DOWN = 5


class Budget:
    """A deadline that long loops poll, and that `enforce` holds even where nothing polls."""

    def __init__(self, seconds: float | None = None) -> None:
        if seconds is not None and math.isnan(seconds):
            raise InputError("the timeout is not a number")
        self._deadline = math.inf if seconds is None else time.monotonic() + seconds

    @property
    def remaining(self) -> float:
        return self._deadline - time.monotonic()

    def check(self) -> None:
        if self.remaining <= 0:
            raise OutOfTime

    def shorten(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def enforce(self, work: Callable[[], T]) -> T:
        """Run `work` on another thread, so that neither the deadline nor Ctrl-C waits for a library call.

        Abandoned work ends at its next `check`.
        """
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=run, daemon=True, name="relucid")
        thread.start()
        try:
            while thread.is_alive():
                thread.join(_POLL_SECONDS)
                if not outcome.done() and self.remaining < -_GRACE_SECONDS:
                    raise OutOfTime
            return outcome.result()
        finally:
            self.shorten(0)
            if thread.is_alive():  # Python aborts if it shuts down while a library call is returning
                atexit.register(thread.join, _SECONDS_TO_WIND_DOWN)
