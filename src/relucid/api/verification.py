"""Deciding one query."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from relucid.api.loading import NetworkLike, PropertyLike, as_query
from relucid.basics.budget import Budget
from relucid.basics.errors import InputError, OutOfTime, located
from relucid.basics.options import ENGINES, Engine
from relucid.basics.result import Progress, Result
from relucid.model.formula import Property
from relucid.model.network import Network
from relucid.model.problem import check_variables
from relucid.model.regions import regions
from relucid.search.context import Query
from relucid.search.engines import Strategy
from relucid.search.solve import solve, timed_out


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Options:
    """How to search. `verify` describes each."""

    engine: Engine = "auto"
    attack: bool = True
    threads: int | None = None
    on_progress: Callable[[Progress], None] | None = None
    on_compile: Callable[[], None] | None = None

    def __post_init__(self) -> None:
        if self.engine not in ENGINES:
            raise InputError(f"the engine is one of {', '.join(ENGINES)}, not {self.engine!r}")
        if self.threads is not None and self.threads < 1:
            raise InputError("the number of threads must be at least 1")

    @property
    def cores(self) -> int:
        return min(self.threads or available_cores(), available_cores())


def limited_threads(count: int) -> AbstractContextManager[object]:
    """Keep NumPy's matrix products to `count` cores."""
    if count >= available_cores():
        return nullcontext()
    from threadpoolctl import threadpool_limits

    return threadpool_limits(count)


def decide(load: Callable[[Budget], tuple[Network, Property]], name: str, budget: Budget, options: Options) -> Result:
    """Load a query and search it, all within `budget`. `name` says where the property is from."""
    started = time.perf_counter()

    def work() -> Result:
        nonlocal started
        network, formula = load(budget)
        with located(name) if name else nullcontext():
            check_variables(network, formula)
            boxes = regions(formula, network.graph.input_size, budget)
        started = time.perf_counter()
        query = Query(budget, options.cores, options.on_compile or (lambda: None))
        return solve(network, boxes, query, Strategy(options.engine, options.attack), options.on_progress)

    try:
        return budget.enforce(work)
    except OutOfTime:
        return timed_out(time.perf_counter() - started, "real")


def verify(
    network: NetworkLike | None,
    property: PropertyLike | None = None,
    *,
    timeout: float | None = None,
    engine: Engine = "auto",
    attack: bool = True,
    threads: int | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    on_compile: Callable[[], None] | None = None,
) -> Result:
    """Decide whether any input has the unwanted behaviour that `property` describes.

    Args:
        network: An .onnx or .rlv file, an `onnx.ModelProto`, or the result of `load_network`.
        property: A .vnnlib file or a `Property`. Leave it out to use a .rlv file's own assertions.
        timeout: Seconds from this call, reading files included. None is no limit.
        engine: "bisect" splits inputs, "branch" splits phases, and "auto" chooses.
        attack: Whether to look for witnesses by gradient descent beside the engine.
        threads: The most cores to use; by default, all.
        on_progress: Called many times a second, on another thread, while a search runs.
        on_compile: Called before the kernels are compiled, which happens once for each installation.

    Raises:
        InputError: The input is bad or unsupported.
    """
    budget, options = Budget(timeout), Options(engine, attack, threads, on_progress, on_compile)
    source = network if property is None else property
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    with limited_threads(options.cores):
        return decide(lambda budget: as_query(network, property, budget), name, budget, options)


def warmup(on_compile: Callable[[], None] | None = None) -> None:
    """Compile the kernels now, unless they are in the cache, so that no query has to."""
    from relucid.kernels.explorer import load_kernel

    Budget().enforce(lambda: load_kernel(on_compile or (lambda: None)))
