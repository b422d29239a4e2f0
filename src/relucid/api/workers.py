"""Running many queries side by side, on processes here or on a cluster."""

from __future__ import annotations

import multiprocessing
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias, TypeVar

from relucid.api.options import MEGABYTE, Options, limited_threads
from relucid.api.verification import warmup
from relucid.core.budget import Budget
from relucid.parallel.helpers import SharedArgument
from relucid.parallel.pool import process_pool

Item = TypeVar("Item")
Output = TypeVar("Output")
_Staff: TypeAlias = tuple[Callable[[Any], Future[Any]], Callable[[], int]]  # to start an item; how many can run now

_ATTEMPTS = 3  # a worker may be lost through no fault of its item
_POLL_SECONDS = 0.05

_worker = threading.local()  # in a worker process: its own copy of the function, with whatever that has loaded


def _start(function: Callable[[Any], Any], prepare: Callable[[], None]) -> None:
    _worker.function = function
    prepare()


def _call(item: Any) -> Any:
    return _worker.function(item)


class _Process:
    """A pool of one, since a pool that loses a process fails the work of all the others."""

    def __init__(self, *start: object) -> None:
        self._start, self.cleanup = start, ExitStack()
        self._pool: Executor | None = None
        self._last: Future[Any] | None = None

    @property
    def is_idle(self) -> bool:
        return self._last is None or self._last.done()

    def submit(self, item: object) -> Future[Any]:
        if self._pool is None or (self._last and isinstance(self._last.exception(), BrokenExecutor)):
            self.cleanup.close()
            self._pool = self.cleanup.enter_context(process_pool(1, _start, *self._start))
        self._last = _outcome(partial(self._pool.submit, _call, item))
        return self._last


def _outcome(start: Callable[[], Future[Any]]) -> Future[Any]:
    """A failure to start is reported like any other."""
    try:
        return start()
    except Exception as error:
        future: Future[Any] = Future()
        future.set_exception(error)
        return future


def _at_once(function: Callable[[Any], Any], item: object) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(function(item))
    return future


def _load_kernels(options: Options, needs_bisection: bool) -> None:
    """So that compiling counts against no query."""
    if needs_bisection and options.engine in ("auto", "bisect"):
        warmup(options.on_compile)
    elif options.engine in ("auto", "bisect", "branch"):
        from relucid.kernels import sparse

        Budget().enforce(sparse.load_kernel)


@contextmanager
def _here(function: Callable[..., Any], count: int, options: Options, needs_bisection: bool) -> Iterator[_Staff]:
    _load_kernels(options, needs_bisection)
    is_alone = options.threads == 1 or count == 1 or multiprocessing.current_process().daemon
    size = 1 if is_alone else min(options.cores, count)
    each = replace(options.shared_by(size), on_compile=None)
    bound = partial(function, options=each)
    processes = [_Process(bound, partial(_load_kernels, each, needs_bisection)) for _ in range(size)]

    def submit(item: object) -> Future[Any]:
        return _at_once(bound, item) if is_alone else next(one for one in processes if one.is_idle).submit(item)

    with limited_threads(each.cores), ExitStack() as cleanup:
        for process in processes:
            cleanup.callback(process.cleanup.close)
        yield submit, lambda: size


def _on_a_worker(function: SharedArgument[Callable[..., Any]], item: object, options: Options, budget: Budget) -> Any:
    """`budget` is the worker's: it knows the memory there, and whether the caller still wants the answer."""
    own = replace(options, memory=max(budget.memory / MEGABYTE, 1), on_progress=lambda _: budget.check())
    with limited_threads(1):
        return function.contents(item, options=own)


@contextmanager
def _on_cluster(function: Callable[..., Any], options: Options) -> Iterator[_Staff]:
    from relucid.api.cluster import connected

    assert options.scheduler is not None
    shared, each = (
        SharedArgument(function),
        replace(options, threads=1, scheduler=None, on_progress=None, on_compile=None),
    )
    with connected(options.scheduler) as cluster:
        budget = Budget(memory=options.memory_bytes)
        yield lambda item: cluster.submit(_on_a_worker, shared, item, each, budget), cluster.awaited_size


def _as_they_end(staff: _Staff, items: Sequence[object]) -> Iterator[tuple[int, Future[Any]]]:
    """Each worker has one item at a time, so a loss is that item's alone."""
    submit, size = staff
    waiting, attempts, running = deque(range(len(items))), Counter[int](), dict[Future[Any], int]()
    while waiting or running:
        while waiting and len(running) < size():
            number = waiting.popleft()
            attempts[number] += 1
            running[_outcome(partial(submit, items[number]))] = number
        if not running:
            time.sleep(_POLL_SECONDS)
        for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
            number = running.pop(future)
            if isinstance(future.exception(), BrokenExecutor) and attempts[number] < _ATTEMPTS:
                waiting.appendleft(number)
            else:
                yield number, future


@contextmanager
def side_by_side(
    function: Callable[..., Output],
    items: Sequence[Item],
    options: Options,
    failed: Callable[[Item, BaseException], Output],
    needs_bisection: bool = True,
    on_end: Callable[[Item, Output], None] | None = None,
) -> Iterator[Iterator[Output]]:
    """The outputs of `function(item, options=...)`, in order. Leaving the block stops the workers at once.

    On a cluster, a Path in an item stands for its file.

    Args:
        options: For the whole. The function is given those for one query.
        failed: The output of an item that raised an error, or with BrokenExecutor of one that kept losing its worker.
        on_end: Called as soon as an item ends, even if earlier ones have not.
    """

    def in_order(staff: _Staff) -> Iterator[Output]:
        ended, due = dict[int, Output](), 0
        for number, future in _as_they_end(staff, items):
            ended[number] = failed(items[number], error) if (error := future.exception()) else future.result()
            if on_end:
                on_end(items[number], ended[number])
            while due in ended:
                yield ended.pop(due)
                due += 1

    is_here = options.scheduler is None
    with (
        _here(function, max(len(items), 1), options, needs_bisection)
        if is_here
        else _on_cluster(function, options) as staff
    ):
        yield in_order(staff)


def why_lost(error: BaseException) -> str:
    """The closing sentence for a query that kept losing its worker. Any other error is raised."""
    if not isinstance(error, BrokenExecutor):
        raise error
    return f"Its worker process died {_ATTEMPTS} times, perhaps for lack of memory."
