"""A progress bar on a terminal, for work that turns out to be long."""

from __future__ import annotations

import math
import sys
import threading
import time
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import rich.progress

    from relucid import Progress

_QUIET_SECONDS = 0.7
_SECONDS_BETWEEN_LINES = 5


class ProgressBar:
    """It appears by itself once the work has lasted a moment, and shows the `activity` until there is more to say."""

    def __init__(self, activity: str = "reading") -> None:
        self._share: float | None = None
        self._text, self._has_ended = activity, False
        self._timer = threading.Timer(_QUIET_SECONDS, self._appear)
        self._bar: rich.progress.Progress | None = None
        self._lock = threading.Lock()  # the timer has a thread of its own

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        with self._lock:
            self._has_ended = True
            if self._bar:
                self._bar.stop()

    def _appear(self) -> None:
        with self._lock:
            if not self._has_ended:
                self._bar = _new_bar()
                self.show(self._share, self._text)
                self._bar.start()

    def show_search(self, progress: Progress) -> None:
        bound = f", best bound {progress.bound:.4g}" if math.isfinite(progress.bound) else ""
        if progress.bracket:
            bound = ", between {:.6g} and {:.6g}".format(*progress.bracket)
        state = progress.stage or f"{math.floor(progress.settled * 1e4) / 1e4:.2%} settled"
        self.show(progress.settled or None, state + bound)

    def show(self, share: float | None, text: str) -> None:
        """With no share, the bar pulses."""
        self._share, self._text = share, text
        if self._bar:
            (task,) = self._bar.tasks
            task.total = None if share is None else 1.0
            task.completed = share or 0.0
            task.description = text


class StageBar(ProgressBar):
    """For work that takes minutes. Off a terminal, it prints a line now and then."""

    def __init__(self) -> None:
        super().__init__()
        self._line_due = math.inf if sys.stderr.isatty() else time.monotonic() + _QUIET_SECONDS

    def show_stage(self, text: str, share: float) -> None:
        self.show(share, text)
        if time.monotonic() >= self._line_due:
            self._line_due = time.monotonic() + _SECONDS_BETWEEN_LINES
            print(f"[{share:4.0%}] {text}", file=sys.stderr, flush=True)


def _new_bar() -> rich.progress.Progress:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=5)
    bar.add_task("")
    return bar
