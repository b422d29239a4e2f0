"""Running an instances.csv, with one start-up for all its rows."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar, Unpack

from relucid.api.loading import as_network, as_property, as_query, is_rlv
from relucid.api.options import Options, Runnable, SearchOptions
from relucid.api.verification import UNSTARTED, decision
from relucid.api.workers import side_by_side
from relucid.basics.budget import Budget
from relucid.basics.errors import InputError
from relucid.basics.result import Result
from relucid.formats.files import PathLike, check_not_an_input
from relucid.formats.instances import Instance, models_of, read_instances
from relucid.formats.results import writing_results
from relucid.model.formula import Property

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
    def __init__(self, options: Options) -> None:
        self._options = options
        self._networks, self._properties = _Loaded(as_network), _Loaded(as_property)

    def _prepare(self, instance: Instance, budget: Budget) -> Runnable[Result]:
        networks, query = models_of(instance.network, instance.folder), instance.folder / instance.property
        parsed = query if networks is None or is_rlv(query) else self._properties.get(query, budget)
        # What a VNN-LIB 2.0 query loads depends on its declarations.
        sources = (
            self._networks.get(networks, budget)
            if isinstance(networks, Path) and isinstance(parsed, Property)
            else networks
        )
        return decision(*as_query(sources, parsed, budget, self._options.arithmetic), query, self._options, budget)

    def __call__(self, instance: Instance) -> BatchRow:
        options = replace(self._options, timeout=instance.timeout) if self._options.timeout is None else self._options
        try:
            result = options.run(partial(self._prepare, instance), UNSTARTED)
        except InputError as error:
            return BatchRow(instance.network, instance.property, "error", 0.0, str(error), None)
        return BatchRow(instance.network, instance.property, result.verdict, result.seconds, result.reason, result)


def batch(
    instances: PathLike,
    out: PathLike | None = None,
    *,
    on_row: Callable[[BatchRow, int], None] | None = None,
    **options: Unpack[SearchOptions],
) -> list[BatchRow]:
    """Verify every row of a VNN-COMP `instances.csv`, on a process for each core. A bad row stops no other.

    Args:
        instances: Rows of network, property and timeout, with paths relative to this file.
        out: A CSV file to write, a row at a time and in order.
        on_row: Called with each finished row and the number of rows in all.
        options: See `SearchOptions`. A `timeout` replaces the file's own limits.
    """
    settings, listed, rows = Options(**options), read_instances(instances), []
    processes = min(settings.cores, len(listed))
    settings = settings.shared_by(processes)
    if out is not None:
        networks = (models_of(each.network, each.folder) for each in listed)
        check_not_an_input(out, [instances, *networks, *{each.folder / each.property for each in listed}])
    with (
        nullcontext() if out is None else writing_results(out) as append,
        side_by_side(_Runner(replace(settings, on_compile=None)), listed, processes, settings) as finished,
    ):
        for row in finished:
            rows.append(row)
            if append:
                append(row.network, row.property, row.verdict, row.seconds, row.reason)
            if on_row:
                on_row(row, len(listed))
    return rows
