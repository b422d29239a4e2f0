"""Running many queries side by side, on processes here or on a cluster."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from relucid.api.options import MEGABYTE, Options, limited_threads
from relucid.api.verification import warmup
from relucid.core.budget import Budget
from relucid.parallel.helpers import HelperPool, SharedArgument
from relucid.parallel.items import ATTEMPTS, PoolWithCaller, as_they_end

if TYPE_CHECKING:
    from relucid.parallel.cluster import Cluster

Item = TypeVar("Item")
Output = TypeVar("Output")


def _load_kernels(options: Options) -> None:
    """Load the kernels before a query's clock starts, so that loading or compiling counts against no query."""
    if options.is_kernel_ready:
        warmup(options.on_compile)
    elif options.engine in ("auto", "bisect", "branch"):
        from relucid.bounding import dual

        Budget().enforce(dual.load_kernels)


def _prepare_process(function: SharedArgument[Any], options: Options) -> None:
    """Receiving `function` has loaded what it holds. The kernels wait, since the caller may still be compiling them."""
    if options.engine in ("auto", "bisect", "branch"):
        importlib.import_module("relucid.kernels.explorer" if options.is_kernel_ready else "relucid.kernels.sparse")


def _run(item: object, function: SharedArgument[Callable[..., Any]], options: Options, budget: Budget) -> Any:
    """`budget` has the memory for the item, and ends when the caller no longer wants the answer."""
    _load_kernels(options)
    return function.contents(item, options=replace(options, memory=max(budget.memory / MEGABYTE, 1), within=budget))


def _run_on_one_core(*arguments: Any) -> Any:
    with limited_threads(1):
        return _run(*arguments)


class Workers(Generic[Item, Output]):
    """Calls `function(item, options=...)` for lists of items. The workers serve every list until the block is left.

    Args:
        function: Each worker has a copy of its own, which may keep what it has loaded.
        failed: The output of an item that raised an error, or with BrokenExecutor of one that kept losing its worker.
        options: For the whole. The function is given those for one query.
        needs_bisection: Whether the queries have so few inputs that `bisect`'s kernel is worth loading first.
        suits_caller: Whether the items are safe to run in the calling process while the workers start.
    """

    def __init__(
        self,
        function: Callable[..., Output],
        failed: Callable[[Item, BaseException], Output],
        options: Options,
        needs_bisection: bool = True,
        suits_caller: bool = True,
    ) -> None:
        self._function, self._failed, self._suits_caller = SharedArgument(function), failed, suits_caller
        self._options = replace(options, is_kernel_ready=needs_bisection and options.engine in ("auto", "bisect"))
        self._cleanup = ExitStack()
        self._cluster: Cluster | None = None
        self._pool: PoolWithCaller | None = None

    def __enter__(self) -> Self:
        if self._options.scheduler is not None:
            from relucid.api.cluster import connected

            self._cluster = self._cleanup.enter_context(connected(self._options.scheduler))
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @contextmanager
    def outputs(
        self, items: Sequence[Item], on_end: Callable[[Item, Output], None] | None = None
    ) -> Iterator[Iterator[Output]]:
        """The outputs in the items' order. Leaving the block stops the items that still run.

        On a cluster, a Path in an item stands for its file. `on_end` is called as soon as an item ends, even if earlier
        ones have not.
        """

        def in_order(as_ended: Iterator[tuple[int, Output]]) -> Iterator[Output]:
            ended, due = dict[int, Output](), 0
            for position, output in as_ended:
                if on_end:
                    on_end(items[position], output)
                ended[position] = output
                while due in ended:
                    yield ended.pop(due)
                    due += 1

        with ExitStack() as cleanup:
            if self._cluster:
                yield in_order(self._on_cluster(self._cluster, items, cleanup))
            else:
                yield in_order(self._here(items, cleanup))

    def _on_cluster(self, cluster: Cluster, items: Sequence[Item], cleanup: ExitStack) -> Iterator[tuple[int, Output]]:
        each = replace(self._options, threads=1, scheduler=None, on_progress=None, on_compile=None)
        cleanup.callback(cluster.abandon_calls)
        helpers = HelperPool.of(cluster, cluster.awaited_size)
        return self._delegated(helpers, _run_on_one_core, items, each, Budget(memory=each.memory_bytes))

    def _here(self, items: Sequence[Item], cleanup: ExitStack) -> Iterator[tuple[int, Output]]:
        size = self._size_for(len(items))
        each = replace(self._options.shared_by(size), on_compile=None)
        budget = Budget(memory=each.memory_bytes)
        pool = self._pool_of(size, each) if size > 1 else None
        _load_kernels(self._options)
        cleanup.enter_context(limited_threads(each.cores))
        if pool is None:
            return enumerate(self._one_by_one(items, each))
        cleanup.callback(pool.abandon_calls)
        cleanup.callback(budget.shorten, 0)
        return self._delegated(HelperPool.of(pool, pool.size), _run, items, each, budget)

    def _size_for(self, count: int) -> int:
        """Processes that shared a GPU would take turns on it, and each would size its batches for all its memory."""
        size = min(self._options.cores, count, len(self._options.gpus) or count)
        if size <= 1:
            return 1
        from relucid.parallel.pool import may_have_children

        return size if may_have_children() else 1

    def _pool_of(self, size: int, each: Options) -> PoolWithCaller:
        from relucid.parallel.pool import ProcessPool

        if self._pool is None:
            own_gpus = [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in each.gpus]
            processes = ProcessPool(
                0, _prepare_process, self._function, each, threads=each.cores, environments=own_gpus
            )
            self._pool = self._cleanup.enter_context(PoolWithCaller(processes, self._suits_caller and not own_gpus))
        self._pool.grow_to(size)
        return self._pool

    def _one_by_one(self, items: Sequence[Item], each: Options) -> Iterator[Output]:
        for item in items:
            try:
                output = self._function.contents(item, options=each)
            except Exception as error:
                output = self._failed(item, error)
            yield output

    def _delegated(
        self, helpers: HelperPool, run: Callable[..., Any], items: Sequence[Item], each: Options, budget: Budget
    ) -> Iterator[tuple[int, Output]]:
        for position, future in as_they_end(helpers, run, items, self._function, each, budget):
            error = future.exception()
            yield position, future.result() if error is None else self._failed(items[position], error)


def why_lost(error: BaseException) -> str:
    """The closing sentence for a query that kept losing its worker. Any other error is raised."""
    if not isinstance(error, BrokenExecutor):
        raise error
    return f"Its worker process died {ATTEMPTS} times, perhaps for lack of memory."
