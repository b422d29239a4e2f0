"""Mapping a function over items on several processes."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from relucid.api.options import Options, limited_threads
from relucid.api.verification import warmup
from relucid.basics.processes import process_pool

Item = TypeVar("Item")
Output = TypeVar("Output")

_worker = threading.local()  # in a worker process: its own copy of the function, with whatever that has loaded


def _start(function: Callable[[Any], Any]) -> None:
    _worker.function = function


def _call(item: Any) -> Any:
    return _worker.function(item)


@contextmanager
def _mapped(function: Callable[[Item], Output], items: Sequence[Item], processes: int) -> Iterator[Iterator[Output]]:
    """The outputs in order. Leaving the block ends the workers at once."""
    if processes == 1:
        yield map(function, items)
        return
    with process_pool(processes, _start, function) as pool:
        yield (future.result() for future in [pool.submit(_call, item) for item in items])


@contextmanager
def side_by_side(
    function: Callable[[Item], Output], items: Sequence[Item], processes: int, each: Options, needs_kernel: bool = True
) -> Iterator[Iterator[Output]]:
    """Run many queries. `each` is the options of one."""
    if needs_kernel and each.engine in ("auto", "bisect"):
        warmup(each.on_compile)  # so that compiling counts against no query
    with limited_threads(each.cores), _mapped(function, items, processes) as outputs:
        yield outputs
