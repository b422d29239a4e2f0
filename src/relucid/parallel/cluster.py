"""A Dask cluster as an Executor. Its workers share no file system with the caller, and may come and go."""

from __future__ import annotations

import copy
import math
import pickle
import threading
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, InvalidStateError
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import distributed

from relucid.core.budget import Budget
from relucid.core.errors import InputError, quoted
from relucid.parallel.packing import Packer, Parcel, unpacked

T = TypeVar("T")

SECONDS_TO_CONNECT = 5.0
_SECONDS_FOR_A_WORKER = 60.0
_ROLL_CALL_SECONDS = 0.2
_SHARE_OF_LIMIT = 0.5  # Dask pauses a worker at 80% of its memory limit, and later kills it


class _WorkersBudget(Budget):
    """It has the memory of the worker that it is on, and ends when its task is cancelled: Dask interrupts nothing."""

    def __init__(self, seconds: float, memory: int | None, sharers: int) -> None:
        worker = distributed.get_worker()
        if worker_limit := worker.memory_manager.memory_limit:
            share = int(_SHARE_OF_LIMIT * worker_limit / worker.state.nthreads)
            memory = share if memory is None else min(memory, share)
        super().__init__(seconds, memory, sharers)
        self._task = worker.state.tasks[worker.get_current_task()]

    @property
    def remaining(self) -> float:
        return -math.inf if self._task.state == "cancelled" else super().remaining


def _perform(call: bytes, *parcels: Parcel) -> bytes:
    function, arguments = unpacked(call, parcels, distributed.get_worker().local_directory)
    own = (_WorkersBudget(*each.terms) if isinstance(each, Budget) else each for each in arguments)
    return pickle.dumps(function(*own))


def _same(value: T) -> T:
    return value


class Cluster(Executor):
    """A call goes to the least busy worker, and fails with BrokenExecutor if that worker goes.

    Dask would run it again by itself, and so let one call kill worker after worker, or wait for ever when none is left.
    """

    def __init__(self, client: distributed.Client, name: str, prepare: Callable[[], None], packer: Packer) -> None:
        self._client, self._name, self._prepare, self._packer = client, name, prepare, packer
        self._sent = weakref.WeakKeyDictionary[Parcel, Any]()  # the cluster keeps each for as long as the packer does
        self._lock, self._is_closed = threading.RLock(), threading.Event()
        self._workers: dict[str, Any] = {}  # by address, the task that prepares each
        self._calls: dict[Future[Any], tuple[str, Any]] = {}  # the worker and the task of each that is open
        self._fault = ""  # why no worker can be had
        self._last_staffed = time.monotonic()
        self._take_roll()

    def _task(self, worker: str, function: Callable[..., Any], *arguments: Any, may_move: bool = False) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # data that is scattered dies with its worker
            return self._client.submit(function, *arguments, pure=False, workers=[worker], allow_other_workers=may_move)

    def _take_roll(self) -> None:
        """Prepare the workers that have joined, and fail the calls of those that have gone."""
        addresses = self._client.nthreads()
        with self._lock:
            if self._is_closed.is_set():
                return
            self._workers = {each: self._workers.get(each) or self._task(each, self._prepare) for each in addresses}
            workers = self._workers
            self._abandon(lambda worker: worker not in workers)
        if workers:
            self._last_staffed = time.monotonic()
        if workers and all(task.status == "error" for task in workers.values()):
            self._fault = f"its workers cannot run relucid: {next(iter(workers.values())).exception()}"

    def watch(self) -> None:
        try:
            while not self._is_closed.wait(_ROLL_CALL_SECONDS):
                self._take_roll()
        except Exception:  # what a lost connection raises depends on the moment
            self.shutdown()

    def _abandon(self, is_gone: Callable[[str], bool]) -> None:
        for future, (worker, _) in list(self._calls.items()):
            if is_gone(worker):
                self._end(future, partial(future.set_exception, BrokenExecutor("its worker was lost")))

    def abandon_calls(self) -> None:
        """Cancel all that was submitted."""
        with self._lock:
            self._abandon(lambda _: True)

    def _end(self, future: Future[Any], settle: Callable[[], None]) -> None:
        with self._lock, suppress(InvalidStateError):
            if future in self._calls:
                _, task = self._calls.pop(future)
                task.release()
            settle()

    def _collect(self, future: Future[Any], task: Any) -> None:
        try:
            self._end(future, partial(future.set_result, pickle.loads(task.result())))
        except BaseException as error:
            is_lost = isinstance(error, CancelledError | distributed.KilledWorker | OSError) or task.status != "error"
            self._end(future, partial(future.set_exception, BrokenExecutor(repr(error)) if is_lost else error))

    def _ready(self) -> list[str]:
        return [address for address, task in self._workers.items() if task.status == "finished"]

    def size(self) -> int:
        """The workers that are prepared."""
        if self._fault:
            raise InputError(f"the scheduler {self._name}: {self._fault}")
        return len(self._ready())

    def awaited_size(self) -> int:
        """For a caller that can do nothing without a worker."""
        if self._is_closed.is_set():
            raise InputError(f"the connection to the scheduler {self._name} was lost")
        if time.monotonic() - self._last_staffed > _SECONDS_FOR_A_WORKER:
            raise InputError(f"the scheduler {self._name} has had no worker for {_SECONDS_FOR_A_WORKER:g} s")
        return self.size()

    def submit(self, function: Callable[..., T], /, *arguments: Any) -> Future[T]:  # type: ignore[override]
        """A Budget among the arguments becomes the worker's own."""
        future: Future[T] = Future()
        call, parcels = self._packer.packed((function, arguments))
        with self._lock:
            loads = Counter(worker for worker, _ in self._calls.values())
            if (worker := min(self._ready(), key=loads.__getitem__, default=None)) is None:
                raise BrokenExecutor("no worker is left")
            try:
                for parcel in parcels:
                    if parcel not in self._sent:  # a copy is sent, since Dask holds on to its arguments
                        self._sent[parcel] = self._task(worker, _same, copy.copy(parcel), may_move=True)
                task = self._task(worker, _perform, call, *(self._sent[parcel] for parcel in parcels))
            except Exception as error:  # as in `watch`
                raise BrokenExecutor(repr(error)) from None
            self._calls[future] = worker, task
        threading.Thread(target=self._collect, args=(future, task), daemon=True).start()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Cancel whatever is open, and let the cluster forget all that it was sent."""
        with self._lock:
            self._is_closed.set()
            self.abandon_calls()
            self._workers = {}
            self._sent.clear()


@contextmanager
def cluster_at(
    scheduler: str | distributed.Client, seconds: float, prepare: Callable[[], None], packer: Packer
) -> Iterator[Cluster]:
    """Connect, in at most about `seconds`. Each worker first calls `prepare`. A caller's own Client stays open."""
    if not (scheduler and isinstance(scheduler, str | distributed.Client)):
        raise InputError("the scheduler is an address such as tcp://HOST:8786, or a distributed.Client")
    name = quoted(scheduler) if isinstance(scheduler, str) else "of the Client"
    with ExitStack() as cleanup:
        try:
            if isinstance(scheduler, str):
                timeout = min(max(seconds, 1), SECONDS_TO_CONNECT)
                scheduler = distributed.Client(scheduler, timeout=timeout, set_as_default=False)
                cleanup.callback(scheduler.close)
            cluster = Cluster(scheduler, name, prepare, packer)
        except Exception as error:  # Dask's errors share no narrower base class
            raise InputError(f"the scheduler {name} cannot be reached: {error.__cause__ or error}") from None
        cleanup.callback(cluster.shutdown)
        threading.Thread(target=cluster.watch, daemon=True).start()
        yield cluster
