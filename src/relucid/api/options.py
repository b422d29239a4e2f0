"""The options that every searching function takes, and running a job under them."""

from __future__ import annotations

import importlib
import math
import os
import re
import threading
from collections.abc import Callable, Container, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeAlias, TypedDict, TypeVar

from relucid.bounding.device import Device, ForgoneSavings, TorchDevice
from relucid.core.budget import Budget
from relucid.core.errors import InputError, OutOfTime
from relucid.core.extras import require
from relucid.core.options import ARITHMETICS, ENGINES, Arithmetic, Engine
from relucid.core.result import Bracket, Progress, Result
from relucid.graph.execution import Default, in_arithmetic
from relucid.graph.network import Network
from relucid.parallel.helpers import HelperPool, Hired
from relucid.parallel.threads import thread_pools
from relucid.search.context import Query
from relucid.search.engines import Strategy

if TYPE_CHECKING:
    import distributed

    from relucid.search.brackets.job import Bracketing
    from relucid.search.solve import Decision, Wording
    from relucid.spec.statement import BracketStatement, Statement

Scheduler: TypeAlias = "str | distributed.Client"
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

MEGABYTE = 2**20


class SearchOptions(TypedDict, total=False):
    """Keyword arguments of every function that searches, such as `verify`, `robust`, `prove` and `batch`.

    Attributes:
        timeout: Seconds from the call, reading files included. In a batch or a data set, for each row or sample.
        engine: "auto" (the default), "bisect", "branch", "planet", "star" or "milp".
        attack: Whether to look for witnesses by gradient descent beside the engine. It is on by default.
        threads: The most cores to use; by default, all.
        arithmetic: What `unsat` covers: the "real" numbers, or execution in "float16", "float32" or "float64" too. The
            default is what a query file declares, and otherwise the model's own. For a quantized model, "as-written"
            leaves out what onnxruntime's optimiser and this processor's kernels do.
        memory: Megabytes of working memory for the search; by default, 60% of what is free.
        device: Where `branch` bounds its batches: "cpu" (the default), "cuda" or "cuda:N", or "torch" for PyTorch's
            CPU. With "cuda", a single query uses the first GPU, and `batch` and `robust_dataset` run one process on
            each.
        scheduler: The address of a Dask scheduler, or a `distributed.Client`. Its workers take rows, samples or trials,
            or else parts of the one query.
        on_progress: Called many times a second, on another thread, while a single query is searched.
        on_compile: Called before the kernels are compiled, which happens once for each installation.
    """

    timeout: float | None
    engine: Engine
    attack: bool
    threads: int | None
    arithmetic: Arithmetic | None
    memory: float | None
    device: str
    scheduler: Scheduler | None
    on_progress: Callable[[Progress], None] | None
    on_compile: Callable[[], None] | None


class Runnable(Protocol[T_co]):
    def run(self) -> T_co: ...

    def stopped(self) -> T_co: ...


class Certifier(Protocol):
    """What a question hands its statement to, for a certificate to be written or checked."""

    is_checking: bool

    def decision(
        self,
        statement: Statement,
        wording: Wording,
        ordinary: Callable[[], Runnable[Result]],
        budget: Budget,
        executed: Callable[[], Statement] | None = None,
    ) -> Runnable[Result]:
        """The job to run in place of the `ordinary` one.

        `executed` gives the statement in the model's own type, for a witness that only a runtime's rounding makes one.
        """

    def bracket(self, statement: BracketStatement, ordinary: Bracketing) -> Runnable[Bracket]:
        """The job to run in place of the `ordinary` one."""

    def finish(self, answer: object) -> None:
        """Given the question's final answer, write the certificate that goes with it, if there is one."""


@dataclass(frozen=True)
class Restated(Generic[T]):
    """A job whose answer is put into the user's terms."""

    job: Runnable[T]
    restate: Callable[[T], T]

    def run(self) -> T:
        return self.restate(self.job.run())

    def stopped(self) -> T:
        return self.restate(self.job.stopped())


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def limited_threads(count: int) -> AbstractContextManager[object]:
    """Keep NumPy's matrix products to `count` cores."""
    if count >= available_cores():
        return nullcontext()
    return thread_pools().limit(limits=count)


def _prepare_helper() -> None:
    """Load what `branch` needs, so that no search waits for that in a call that it has given out."""
    from relucid.bounding.dual import load_kernels

    importlib.import_module("relucid.search.branch.engine")
    load_kernels()


def _hire_processes(spare_cores: threading.Semaphore) -> AbstractContextManager[Hired]:
    """Threads would wait for each other between NumPy's short calls."""
    from relucid.parallel.pool import on_spare_cores

    return on_spare_cores(spare_cores, _prepare_helper)


def divided(names: Container[str], options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keyword arguments of these names, and the others."""
    own = {name: value for name, value in options.items() if name in names}
    return own, {name: value for name, value in options.items() if name not in own}


def split_off(names: Container[str], options: Mapping[str, Any]) -> tuple[dict[str, Any], Options]:
    """The keyword arguments of these names, and the search options that the others make."""
    own, others = divided(names, options)
    return own, Options(**others)


@dataclass(frozen=True, eq=False)
class Options:
    """`SearchOptions`, checked. The last three fields are set by relucid itself."""

    timeout: float | None = None
    engine: Engine = "auto"
    attack: bool = True
    threads: int | None = None
    arithmetic: Arithmetic | None = None
    memory: float | None = None
    device: str = "cpu"
    scheduler: Scheduler | None = None
    on_progress: Callable[[Progress], None] | None = None
    on_compile: Callable[[], None] | None = None
    is_kernel_ready: bool = False  # `bisect`'s kernel has been loaded on purpose, so that engine may go first
    within: Budget | None = None  # the query is stopped when this ends
    certifier: Certifier | None = None

    def __post_init__(self) -> None:
        if self.engine not in ENGINES:
            raise InputError(f"the engine is one of {', '.join(ENGINES)}, not {self.engine!r}")
        if self.arithmetic not in (None, *ARITHMETICS):
            raise InputError(f"the arithmetic is one of {', '.join(ARITHMETICS)}, not {self.arithmetic!r}")
        if self.threads is not None and self.threads < 1:
            raise InputError("the number of threads must be at least 1")
        if self.memory is not None and not 1 <= self.memory < math.inf:
            raise InputError("the memory must be at least 1 MB")
        if not re.fullmatch(r"cpu|torch|cuda(:\d{1,3})?", self.device):
            raise InputError(f"the device is cpu, cuda, cuda:N or torch, not {self.device!r}")
        if self.scheduler is not None:
            require("a scheduler", "distributed")
        self._device()  # which refuses one that is not there

    @property
    def cores(self) -> int:
        return min(self.threads or available_cores(), available_cores())

    @property
    def memory_bytes(self) -> int | None:
        return int(self.memory * MEGABYTE) if self.memory else None

    def _device(self) -> Device:
        if self.device == "cpu":
            return Device(savings=ForgoneSavings(math.inf if self.is_kernel_ready else 0.0))
        return TorchDevice("cpu" if self.device == "torch" else self.device)

    @property
    def gpus(self) -> list[str]:
        """The GPUs that `device` names, each as a value of CUDA_VISIBLE_DEVICES that shows only that one."""
        if not self.device.startswith("cuda"):
            return []
        import torch

        shown, count = os.environ.get("CUDA_VISIBLE_DEVICES"), torch.cuda.device_count()
        names = shown.split(",")[:count] if shown else [str(number) for number in range(count)]
        return names if self.device == "cuda" else [names[int(self.device.removeprefix("cuda:"))]]

    def shared_by(self, processes: int) -> Options:
        """The options for each of so many queries that run side by side, with a share of the cores and the memory."""
        memory = self.memory
        if processes > 1:
            memory = max((memory or Budget().memory / MEGABYTE) / processes, 1)
        return replace(self, threads=max(self.cores // processes, 1), memory=memory, on_progress=None)

    def timeout_or(self, default: float) -> float:
        return default if self.timeout is None else self.timeout

    def in_arithmetic(self, network: Network, default: Default = "own", rounds_inputs: bool = False) -> Network:
        return in_arithmetic(network, self.arithmetic, default, rounds_inputs)

    def basis(
        self, network: Network, budget: Budget
    ) -> tuple[Network, Query, Strategy, Callable[[Progress], None] | None]:
        """The first arguments of any job."""
        spare_cores = threading.Semaphore(self.cores - 1)
        query = Query(budget, spare_cores, self.on_compile or (lambda: None), device=self._device())
        query.is_kernel_ready = self.is_kernel_ready
        if self.scheduler is not None:
            from relucid.api.cluster import hired

            query.helpers = HelperPool(partial(hired, self.scheduler), is_remote=True)
        elif self.device == "cpu" and self.cores > 1:
            query.helpers = HelperPool(partial(_hire_processes, spare_cores))
            budget.at_end(query.helpers.dismiss)
        return network, query, Strategy(self.engine, self.attack), self.on_progress

    def certified(self, job: Decision, stated: Callable[[], Statement]) -> Runnable[Result]:
        """The job itself, unless there is a certificate to write or to check."""
        if self.certifier is None:
            return job
        return self.certifier.decision(stated(), job.wording, lambda: job, job.query.budget)

    def certified_bracket(self, job: Bracketing, stated: Callable[[], BracketStatement]) -> Runnable[Bracket]:
        return job if self.certifier is None else self.certifier.bracket(stated(), job)

    def run(self, prepare: Callable[[Budget], Runnable[T]], unstarted: T) -> T:
        """Prepare a job and run it, within the time limit. `unstarted` is the answer if preparing takes too long."""
        budget = Budget(self.timeout, self.memory_bytes, within=self.within, cores=self.cores)
        jobs = list[Runnable[T]]()
        if self.scheduler is not None:
            from relucid.api.cluster import connected

            with connected(self.scheduler, budget.remaining):
                pass  # an easy query hires no helper, and would hide a wrong address

        def work() -> T:
            jobs.append(prepare(budget))
            return jobs[0].run()

        try:
            return budget.enforce(work)
        except OutOfTime:
            return jobs[0].stopped() if jobs else unstarted

    def run_alone(self, prepare: Callable[[Budget], Runnable[T]], unstarted: T) -> T:
        """Like `run`, for a query that shares the machine with no other."""
        with limited_threads(self.cores):
            answer = self.run(prepare, unstarted)
        if self.certifier:
            self.certifier.finish(answer)
        return answer
