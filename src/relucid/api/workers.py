"""Mapping a function over items on several processes that never outlive the caller."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from relucid.api.options import Options, limited_threads
from relucid.api.verification import warmup

CAN_FORK = sys.platform == "linux"  # then a worker needs no start-up, and its function need not be picklable

Item = TypeVar("Item")
Output = TypeVar("Output")

_worker = threading.local()  # in a worker process: its own copy of the function, with whatever that has loaded


def _start(function: Callable[[Any], Any], stop: Connection) -> None:
    def exit_when_dismissed() -> None:
        parent = multiprocessing.parent_process()
        wait([stop, parent.sentinel] if parent else [stop])
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the caller's to handle
    threading.Thread(target=exit_when_dismissed, daemon=True).start()
    _worker.function = function


def _call(item: Any) -> Any:
    return _worker.function(item)


@contextmanager
def _mapped(function: Callable[[Item], Output], items: Sequence[Item], processes: int) -> Iterator[Iterator[Output]]:
    """The outputs in order. Leaving the block ends the workers at once."""
    if processes == 1:
        yield map(function, items)
        return
    context = multiprocessing.get_context("fork" if CAN_FORK else "spawn")
    stop, dismiss = context.Pipe(duplex=False)
    with stop, dismiss, ProcessPoolExecutor(processes, context, _start, (function, stop)) as pool:
        try:
            yield (future.result() for future in [pool.submit(_call, item) for item in items])
        finally:
            dismiss.send(None)


@contextmanager
def side_by_side(
    function: Callable[[Item], Output], items: Sequence[Item], processes: int, each: Options, needs_kernel: bool = True
) -> Iterator[Iterator[Output]]:
    """Run many queries. `each` is the options of one."""
    if needs_kernel and each.engine in ("auto", "bisect"):
        warmup(each.on_compile)  # so that compiling counts against no query
    with limited_threads(each.cores), _mapped(function, items, processes) as outputs:
        yield outputs
