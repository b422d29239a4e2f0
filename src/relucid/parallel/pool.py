"""Pools of processes that never outlive the caller.

ProcessPoolExecutor will not do: it waits for ever if a worker dies half-way through sending a result.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from typing import Any

CAN_FORK = sys.platform == "linux"  # then a worker needs no start-up, and what it starts with need not be picklable


def _nothing() -> None:
    """Unlike a lambda, it can be sent to a spawned process."""


def _serve(line: Connection, prepare: Callable[..., object], *arguments: Any) -> None:
    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            wait([parent.sentinel])
            os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the caller's to handle
    threading.Thread(target=exit_with_parent, daemon=True).start()
    prepare(*arguments)
    with suppress(EOFError, ConnectionError):
        while True:
            function, given, named = line.recv()
            try:
                outcome: tuple[Any, Exception | None] = function(*given, **named), None
            except Exception as error:
                outcome = None, error
            line.send(outcome)


class _Pool(Executor):
    """Each worker has a pipe of its own, so its death is seen at once and fails only its own work."""

    def __init__(self, size: int) -> None:
        self.idle, self.couriers = SimpleQueue[Connection](), ThreadPoolExecutor(size)

    def submit(self, function: Callable[..., Any], /, *given: Any, **named: Any) -> Future[Any]:
        return self.couriers.submit(self._call, function, given, named)

    def _call(self, *call: object) -> Any:
        line = self.idle.get()
        try:
            line.send(call)
            result, error = line.recv()
        except (EOFError, OSError):
            raise BrokenExecutor("a worker process died") from None
        finally:
            self.idle.put(line)
        if error:
            raise error
        return result


@contextmanager
def process_pool(size: int, prepare: Callable[..., object] = _nothing, *arguments: Any) -> Iterator[Executor]:
    """Each worker first calls `prepare`. Leaving the block ends them at once."""
    context, pool = multiprocessing.get_context("fork" if CAN_FORK else "spawn"), _Pool(size)
    with ExitStack() as lines, ExitStack() as workers:
        workers.callback(pool.couriers.shutdown, cancel_futures=True)
        for _ in range(size):
            ours, theirs = context.Pipe()
            with theirs:
                worker = context.Process(target=_serve, args=(theirs, prepare, *arguments))  # type: ignore[attr-defined]
                worker.start()
            workers.callback(worker.join)
            workers.callback(worker.kill)
            pool.idle.put(lines.enter_context(ours))
        yield pool
