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
    def __init__(self) -> None:
        self._due = time.monotonic() + _QUIET_SECONDS if sys.stderr.isatty() else math.inf
        self._bar: rich.progress.Progress | None = None
        self._lock = threading.Lock()  # a search reports from its own thread, and may outlive the bar

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._due = math.inf
            if self._bar:
                self._bar.stop()

    def show_search(self, progress: Progress) -> None:
        bound = f", best bound {progress.bound:.4g}" if math.isfinite(progress.bound) else ""
        if progress.bracket:
            bound = ", between {:.6g} and {:.6g}".format(*progress.bracket)
        state = progress.stage or f"{math.floor(progress.settled * 1e4) / 1e4:.2%} settled"
        self.show(progress.settled, state + bound)

    def show(self, share: float, text: str) -> None:
        with self._lock:
            if time.monotonic() >= self._due:
                self._bar = self._bar or _start_bar()
                self._bar.update(self._bar.task_ids[0], completed=share, description=text)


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


def _start_bar() -> rich.progress.Progress:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=5)
    bar.add_task("", total=1.0)
    bar.start()
    return bar
