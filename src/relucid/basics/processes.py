"""Pools of processes that never outlive the caller."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

CAN_FORK = sys.platform == "linux"  # then a worker needs no start-up, and what it starts with need not be picklable


def _start(stop: Connection, prepare: Callable[..., object], *arguments: Any) -> None:
    def exit_when_dismissed() -> None:
        parent = multiprocessing.parent_process()
        wait([stop, parent.sentinel] if parent else [stop])
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the caller's to handle
    threading.Thread(target=exit_when_dismissed, daemon=True).start()
    prepare(*arguments)


@contextmanager
def process_pool(size: int, prepare: Callable[..., object] = int, *arguments: Any) -> Iterator[ProcessPoolExecutor]:
    """Each worker first calls `prepare`. Leaving the block ends them at once."""
    context = multiprocessing.get_context("fork" if CAN_FORK else "spawn")
    stop, dismiss = context.Pipe(duplex=False)
    with stop, dismiss, ProcessPoolExecutor(size, context, partial(_start, stop, prepare, *arguments)) as pool:
        try:
            yield pool
        finally:
            dismiss.send(None)
