"""Worker processes on this machine.

loky starts them, in the same way on Linux, macOS and Windows: as fresh interpreters, which inherit no thread, lock or
CUDA context, and do not run the caller's script again. Its executor is not used, because that fails the work of all
its processes when one of them dies. Here each has a pipe of its own.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias

import cloudpickle
import loky.backend.resource_tracker
import psutil
from loky.backend.process import LokyProcess
from threadpoolctl import threadpool_limits

from relucid.parallel.helpers import Hired
from relucid.parallel.packing import Packer, Parcel, unpacked

_Call: TypeAlias = tuple[bytes, list[Parcel]]

_MOST_FAILED_STARTS = 3  # in a row, after which a worker is not replaced
_THREAD_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"


def may_have_children() -> bool:
    """Python forbids them to the workers of a `multiprocessing.Pool`."""
    return not multiprocessing.current_process().daemon


def _serve(line: Connection, lifeline: Connection) -> None:
    """The whole life of a worker process."""

    def exit_with_caller() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv_bytes()  # nothing is ever sent, so this ends only when the caller does
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the caller's to handle
    gc.set_threshold(200_000)  # imports make many objects and no garbage
    threading.Thread(target=exit_with_caller, daemon=True).start()
    parcels: list[Parcel] = []
    with suppress(EOFError, OSError):
        while True:
            call, new_parcels, numbers = line.recv()
            parcels += new_parcels
            try:
                function, arguments = unpacked(call, [parcels[number] for number in numbers])
                answer = cloudpickle.dumps((function(*arguments), None))
            except Exception as error:
                answer = cloudpickle.dumps((None, error))
            line.send_bytes(answer)


def _shield_children_from_ctrl_c() -> None:
    """A process that this thread starts inherits its blocked signal, so it prints no traceback while it loads."""
    if hasattr(signal, "pthread_sigmask"):
        resource_tracker.ensure_running()  # loky needs these two, and starting either unblocks the signal
        loky.backend.resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})


def end_resource_trackers() -> None:
    """For a program that is about to end. These two idle processes would outlast it by a moment."""
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if "resource_tracker import main" in " ".join(child.cmdline()):
                child.kill()
                child.wait()


class _Process:
    """The caller's end of one worker."""

    def __init__(self, threads: int, own_variables: Mapping[str, str]) -> None:
        _shield_children_from_ctrl_c()
        # Without PYTHONSAFEPATH, a file such as queue.py in the working folder would hide Python's own.
        environment = dict.fromkeys(_THREAD_VARIABLES, str(threads)) | {"PYTHONSAFEPATH": "1", **own_variables}
        self._line, their_line = multiprocessing.Pipe()
        their_lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        with their_line, their_lifeline:
            self._process = LokyProcess(target=_serve, args=(their_line, their_lifeline), env=environment)
            self._process.start()
        self._handle = psutil.Process(self._process.pid)  # loky can only ask a process to end
        self._numbers: dict[Parcel, int] = {}  # of the parcels that it has, in the order of sending
        self.is_ready = self.is_busy = False

    def run(self, call: _Call) -> tuple[Any, Exception | None]:
        """The call's result or its error. Raises EOFError or OSError if the process dies."""
        pickled, parcels = call
        new_parcels = [parcel for parcel in parcels if parcel not in self._numbers]
        for parcel in new_parcels:
            self._numbers[parcel] = len(self._numbers)
        self._line.send((pickled, new_parcels, [self._numbers[parcel] for parcel in parcels]))
        answer = self._line.recv_bytes()
        try:
            return pickle.loads(answer)
        except Exception as error:
            return None, error

    def kill(self) -> None:
        self.is_ready = False
        with suppress(psutil.NoSuchProcess):
            self._handle.kill()

    def close(self) -> None:
        self.kill()
        self._process.join()
        self._lifeline.close()
        self._line.close()


class ProcessPool(Executor):
    """Processes that start in the background, and never outlive the pool or the caller.

    Each first calls `prepare(*arguments)`, and keeps its matrix products to `threads` cores. A call whose process dies
    fails with BrokenExecutor, and another process takes the dead one's place. Each of `environments` has further
    environment variables for the process in one place.
    """

    def __init__(
        self,
        size: int,
        prepare: Callable[..., object],
        *arguments: Any,
        threads: int = 1,
        environments: Sequence[Mapping[str, str]] = (),
    ) -> None:
        self._packer, self._threads, self._environments = Packer(), threads, dict(enumerate(environments))
        self._preparation = self._packer.packed((prepare, arguments))
        self._queue = SimpleQueue[tuple[Future[Any], _Call] | None]()  # None tells a courier to stop
        self._lock, self._is_closed = threading.Lock(), False
        self._open_calls: set[Future[Any]] = set()
        self._processes: set[_Process] = set()
        self._couriers: list[threading.Thread] = []  # each looks after one process at a time
        self._given_up = 0  # couriers whose processes did not start
        self.grow_to(size)

    def grow_to(self, size: int) -> None:
        while len(self._couriers) < size:
            variables = self._environments.get(len(self._couriers), {})
            courier = threading.Thread(
                target=self._keep_a_process, args=[variables], daemon=True, name="relucid courier"
            )
            self._couriers.append(courier)
            courier.start()

    def size(self) -> int:
        """The processes that have finished starting."""
        return sum(process.is_ready for process in self._processes.copy())

    @property
    def cannot_start(self) -> bool:
        return 0 < self._given_up == len(self._couriers)

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Future[Any]:  # type: ignore[override]
        future: Future[Any] = Future()
        call = self._packer.packed((function, arguments))
        self._open_calls.add(future)
        future.add_done_callback(self._open_calls.discard)
        self._queue.put((future, call))
        if self._is_closed or self.cannot_start:
            self._fail_queued_calls()
        return future

    def abandon_calls(self) -> None:
        """Stop all that was submitted, by replacing the processes that are at work."""
        with self._lock:
            for future in self._open_calls.copy():
                future.cancel()
            for process in self._processes:
                if process.is_busy:
                    process.kill()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End every process now, whatever it is doing."""
        with self._lock:
            self._is_closed = True
            for process in self._processes:
                process.kill()
        self._fail_queued_calls()
        for courier in self._couriers:
            while courier.is_alive():
                self._queue.put(None)  # again and again, since another courier may take it
                courier.join(0.01)

    def _fail_queued_calls(self) -> None:
        with suppress(Empty):
            while True:
                queued = self._queue.get_nowait()
                if queued and queued[0].set_running_or_notify_cancel():
                    queued[0].set_exception(BrokenExecutor("no worker process took it"))

    def _keep_a_process(self, variables: Mapping[str, str]) -> None:
        failed_starts = 0
        while failed_starts < _MOST_FAILED_STARTS and not self._is_closed:
            failed_starts += 1
            # Whatever keeps a process from starting, the caller can still do the work itself.
            with suppress(Exception), self._new_process(variables) as process:
                _, error = process.run(self._preparation)
                if error is None:
                    failed_starts, process.is_ready = 0, True
                    self._pass_calls_to(process)
        with self._lock:
            self._given_up += 1
        if self.cannot_start:
            self._fail_queued_calls()

    @contextmanager
    def _new_process(self, variables: Mapping[str, str]) -> Iterator[_Process]:
        with self._lock:
            if self._is_closed:
                raise BrokenExecutor("the pool is closed")
            process = _Process(self._threads, variables)
            self._processes.add(process)
        try:
            yield process
        finally:
            with self._lock:
                self._processes.remove(process)
            process.close()

    def _pass_calls_to(self, process: _Process) -> None:
        """Until the pool is closed or the process is dead."""
        while process.is_ready and (queued := self._queue.get()):
            future, call = queued
            with self._lock:
                if not future.set_running_or_notify_cancel():
                    continue
                process.is_busy = True
            try:
                result, error = process.run(call)
            except (EOFError, OSError):
                process.is_ready = False
                result, error = None, BrokenExecutor("a worker process died")
            with self._lock:
                process.is_busy = False
            if error is None:
                future.set_result(result)
            else:
                future.set_exception(error)


@contextmanager
def on_spare_cores(spare_cores: threading.Semaphore, prepare: Callable[[], object]) -> Iterator[Hired]:
    """A process for each core that can be taken from `spare_cores`."""
    with ExitStack() as cleanup:
        size = 0
        while may_have_children() and spare_cores.acquire(blocking=False):
            cleanup.callback(spare_cores.release)
            size += 1
        if size:
            cleanup.enter_context(threadpool_limits(1))
        pool = cleanup.enter_context(ProcessPool(size, prepare))
        yield pool, pool.size
