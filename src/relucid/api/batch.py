"""Running an instances.csv, with one start-up for all its rows."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

from relucid.api.loading import as_network, as_property, as_query, is_rlv
from relucid.api.verification import Options, decide, limited_threads, warmup
from relucid.api.workers import mapped
from relucid.basics.budget import Budget
from relucid.basics.errors import InputError
from relucid.basics.options import Engine
from relucid.basics.result import Result
from relucid.formats.files import PathLike
from relucid.formats.instances import Instance, read_instances
from relucid.formats.results import writing_results
from relucid.model.formula import Property
from relucid.model.network import Network

T = TypeVar("T")

_KEPT_FILE_BYTES = 2**23


@dataclass(frozen=True)
class BatchRow:
    """One row of an instances file. If its input was bad, `verdict` is "error" and `result` is None."""

    network: str
    property: str
    verdict: str
    seconds: float
    reason: str
    result: Result | None


class _Loaded(Generic[T]):
    """The files that were used last, so that rows which share one read it once."""

    def __init__(self, read: Callable[[Path, Budget], T]) -> None:
        self._read = read
        self._kept: dict[Path, tuple[T, int]] = {}

    def get(self, path: Path, budget: Budget) -> T:
        self._kept[path] = entry = self._kept.pop(path, None) or (self._read(path, budget), path.stat().st_size)
        while len(self._kept) > 1 and sum(size for _, size in list(self._kept.values())) > _KEPT_FILE_BYTES:
            self._kept.pop(next(iter(self._kept)), None)
        return entry[0]


class _Runner:
    def __init__(self, options: Options, timeout: float | None) -> None:
        self._options, self._timeout = options, timeout
        self._networks, self._properties = _Loaded(as_network), _Loaded(as_property)

    def _load(self, instance: Instance, budget: Budget) -> tuple[Network, Property]:
        network, query = instance.folder / instance.network, instance.folder / instance.property
        if not instance.network or is_rlv(query):
            return as_query(network if instance.network else None, query, budget)
        return self._networks.get(network, budget), self._properties.get(query, budget)

    def __call__(self, instance: Instance) -> BatchRow:
        budget = Budget(instance.timeout if self._timeout is None else self._timeout)
        try:
            result = decide(lambda budget: self._load(instance, budget), instance.property, budget, self._options)
        except InputError as error:
            return BatchRow(instance.network, instance.property, "error", 0.0, str(error), None)
        return BatchRow(instance.network, instance.property, result.verdict, result.seconds, result.reason, result)


def batch(
    instances: PathLike,
    out: PathLike | None = None,
    *,
    timeout: float | None = None,
    engine: Engine = "auto",
    attack: bool = True,
    threads: int | None = None,
    on_row: Callable[[BatchRow, int], None] | None = None,
    on_compile: Callable[[], None] | None = None,
) -> list[BatchRow]:
    """Verify every row of a VNN-COMP `instances.csv`. A row with bad input does not stop the others.

    Args:
        instances: Rows of network, property and timeout, with paths relative to this file.
        out: A CSV file to write, a row at a time and in order.
        timeout: Seconds for each row, in place of the file's own limits.
        threads: The most cores to use; by default, all. Rows run side by side, on a process for each core.
        on_row: Called with each finished row and the number of rows in all.

    The other arguments are those of `verify`.
    """
    options, listed = Options(engine, attack, threads), read_instances(instances)
    inputs = {
        Path(instances),
        *(each.folder / name for each in listed for name in (each.network, each.property) if name),
    }
    if out is not None and Path(out).exists() and any(path.exists() and path.samefile(out) for path in inputs):
        raise InputError(f"{out}: this is one of the inputs, so it is not overwritten")
    processes, rows = min(options.cores, len(listed)), []
    options = replace(options, threads=options.cores // processes)
    with ExitStack() as cleanup:
        append = None if out is None else cleanup.enter_context(writing_results(out))
        if engine != "branch":
            warmup(on_compile)  # so that compiling counts against no row
        cleanup.enter_context(limited_threads(options.cores))
        for row in cleanup.enter_context(mapped(_Runner(options, timeout), listed, processes)):
            rows.append(row)
            if append:
                append(row.network, row.property, row.verdict, row.seconds, row.reason)
            if on_row:
                on_row(row, len(listed))
    return rows
