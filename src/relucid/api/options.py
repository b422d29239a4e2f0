"""The options that every searching function takes, and running a job under them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol, TypedDict, TypeVar

from relucid.basics.budget import Budget
from relucid.basics.errors import InputError, OutOfTime
from relucid.basics.options import ARITHMETICS, ENGINES, Arithmetic, Engine
from relucid.basics.result import Progress
from relucid.model.execution import as_executed, check_arithmetic
from relucid.model.network import Network
from relucid.search.context import Query
from relucid.search.engines import Strategy

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class SearchOptions(TypedDict, total=False):
    """Keyword arguments of `verify`, `robust`, `reach`, `radius`, `batch` and `robust_dataset`.

    timeout: Seconds from the call, reading files included. For the last two, seconds for each row or sample.
    engine: "auto" (the default), "bisect", "branch", "planet", "star" or "milp".
    attack: Whether to look for witnesses by gradient descent beside the engine. It is on by default.
    threads: The most cores to use; by default, all.
    arithmetic: What `unsat` covers: the "real" numbers, or "float32" or "float16" execution too. The default is what
        the query declares, so "real" for VNN-LIB 1.0, and for questions about a classifier "float32" if the model is.
    on_progress: Called many times a second, on another thread, while a single query is searched.
    on_compile: Called before the kernels are compiled, which happens once for each installation.
    """

    timeout: float | None
    engine: Engine
    attack: bool
    threads: int | None
    arithmetic: Arithmetic | None
    on_progress: Callable[[Progress], None] | None
    on_compile: Callable[[], None] | None


class Runnable(Protocol[T_co]):
    def run(self) -> T_co: ...

    def stopped(self) -> T_co: ...


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def limited_threads(count: int) -> AbstractContextManager[object]:
    """Keep NumPy's matrix products to `count` cores."""
    if count >= available_cores():
        return nullcontext()
    from threadpoolctl import threadpool_limits

    return threadpool_limits(count)


@dataclass(frozen=True)
class Options:
    timeout: float | None = None
    engine: Engine = "auto"
    attack: bool = True
    threads: int | None = None
    arithmetic: Arithmetic | None = None
    on_progress: Callable[[Progress], None] | None = None
    on_compile: Callable[[], None] | None = None

    def __post_init__(self) -> None:
        if self.engine not in ENGINES:
            raise InputError(f"the engine is one of {', '.join(ENGINES)}, not {self.engine!r}")
        if self.arithmetic not in (None, *ARITHMETICS):
            raise InputError(f"the arithmetic is one of {', '.join(ARITHMETICS)}, not {self.arithmetic!r}")
        if self.threads is not None and self.threads < 1:
            raise InputError("the number of threads must be at least 1")

    @property
    def cores(self) -> int:
        return min(self.threads or available_cores(), available_cores())

    def timeout_or(self, default: float) -> float:
        return default if self.timeout is None else self.timeout

    def in_arithmetic(self, network: Network, default: str, rounds_inputs: bool = False) -> Network:
        check_arithmetic(network, self.arithmetic)
        if network.arithmetic != "real":  # its query declared one
            return network
        arithmetic = self.arithmetic or ("float32" if default != "real" and network.precision == "float32" else "real")
        is_executed = network.is_quantized or arithmetic != "real"
        return as_executed(network, rounds_inputs) if is_executed else network

    def basis(
        self, network: Network, budget: Budget
    ) -> tuple[Network, Query, Strategy, Callable[[Progress], None] | None]:
        """The first arguments of any job."""
        query = Query(budget, threading.Semaphore(self.cores - 1), self.on_compile or (lambda: None))
        return network, query, Strategy(self.engine, self.attack), self.on_progress

    def run(self, prepare: Callable[[Budget], Runnable[T]], unstarted: T) -> T:
        """Prepare a job and run it, within the time limit. `unstarted` is the answer if preparing takes too long."""
        budget, jobs = Budget(self.timeout), list[Runnable[T]]()

        def work() -> T:
            jobs.append(prepare(budget))
            return jobs[0].run()

        try:
            return budget.enforce(work)
        except OutOfTime:
            return jobs[0].stopped() if jobs else unstarted

    def run_alone(self, prepare: Callable[[Budget], Runnable[T]], unstarted: T) -> T:
        with limited_threads(self.cores):
            return self.run(prepare, unstarted)
