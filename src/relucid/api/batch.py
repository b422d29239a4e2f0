"""Running an instances.csv, with one start-up for all its rows."""

from __future__ import annotations

import builtins
import os
import traceback
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Generic, NoReturn, TypeVar, Unpack

from relucid.api.loading import NetworksLike, as_network, as_property, is_rlv, whole_contents
from relucid.api.options import Options, Runnable, SearchOptions
from relucid.api.queries import as_query
from relucid.api.verification import UNSTARTED, decision, decision_by_cases
from relucid.api.workers import Workers, why_lost
from relucid.core.budget import Budget
from relucid.core.errors import InputError, OpenDimensions
from relucid.core.result import Result, no_truth_value
from relucid.formats.files import PathLike, digest
from relucid.formats.finished import Finished
from relucid.formats.instances import Instance, models_of, read_instances
from relucid.formats.outputs import check_not_an_input
from relucid.formats.results import writing_results
from relucid.spec.formula import Property

T = TypeVar("T")

_KEPT_FILE_BYTES = 2**23
_SMALL_FILE_BYTES = 2**23  # a row with a larger file may exhaust the memory, so the calling process never takes it
_FIRST_KEY_PART = "0.2.0"  # stored answers are named with it, so it stays whatever the release
_KEY_DIGITS = 64


@dataclass(frozen=True)
class BatchRow:
    """The answer to one row of an instances file.

    Attributes:
        network, property: As the row names them.
        verdict: As in a `Result`, or "error" if the row's input was bad or the row failed.
        seconds, reason: As in a `Result`.
        result: The whole `Result`, or None for an "error".
        is_resumed: Whether an earlier run that was cut short answered it.
        traceback: That of an internal failure.
    """

    network: str
    property: str
    verdict: str
    seconds: float
    reason: str
    result: Result | None
    is_resumed: bool = False
    traceback: str = field(default="", repr=False)

    # The field named `property` hides the built-in here.
    @builtins.property
    def holds(self) -> bool | None:
        """As in a Result, and None for an error."""
        return None if self.result is None else self.result.holds

    def __bool__(self) -> NoReturn:
        raise no_truth_value(self, ".holds")


@dataclass(frozen=True, eq=False)
class _RowQuery:
    """The files and the time limit of one row. On a cluster, the paths are copies, and `names` has the originals."""

    cells: tuple[str, str]
    networks: Path | dict[str, Path] | None
    query: Path
    timeout: float | None
    names: tuple[str, ...] = ()

    @staticmethod
    def of(instance: Instance, timeout: float | None) -> _RowQuery:
        files = models_of(instance.network, instance.folder), instance.folder / instance.property
        own = _RowQuery((instance.network, instance.property), *files, instance.timeout if timeout is None else timeout)
        return replace(own, names=tuple(map(str, own.files)))

    @property
    def files(self) -> list[Path]:
        networks = self.networks.values() if isinstance(self.networks, dict) else [self.networks]
        return [path for path in (*networks, self.query) if path is not None]

    @property
    def is_small(self) -> bool:
        return all(os.path.getsize(path) <= _SMALL_FILE_BYTES for path in self.files if os.path.isfile(path))

    def answered(self, result: Result, is_resumed: bool = False) -> BatchRow:
        return BatchRow(*self.cells, result.verdict, result.seconds, result.reason, result, is_resumed)

    def failed(self, error: BaseException) -> BatchRow:
        reason = str(error) if isinstance(error, InputError) else f"failed: {' '.join(repr(error).split())}"
        for file, name in zip(self.files, self.names, strict=True):
            reason = reason.replace(str(file), name)
        if isinstance(error, BrokenExecutor):
            return BatchRow(*self.cells, "error", 0.0, why_lost(error), None)
        trace = "" if isinstance(error, InputError) else "".join(traceback.format_exception(error))
        return BatchRow(*self.cells, "error", 0.0, reason, None, traceback=trace)


class _Loaded(Generic[T]):
    """The files that were used last, so that rows which share one read it once."""

    def __init__(self, read: Callable[[Path, Budget], T]) -> None:
        self._read = read
        self._kept: dict[Path, tuple[T, int]] = {}  # with each file's size; the one that was used last comes last

    def get(self, path: Path, budget: Budget) -> T:
        entry = self._kept.pop(path, None)
        if entry is None:
            entry = self._read(path, budget), path.stat().st_size
        self._kept[path] = entry
        while len(self._kept) > 1 and sum(size for _, size in list(self._kept.values())) > _KEPT_FILE_BYTES:
            oldest = next(iter(self._kept))
            self._kept.pop(oldest, None)
        return entry[0]


class _RowRunner:
    """Answers rows in one process."""

    def __init__(self) -> None:
        self._networks, self._properties = _Loaded(as_network), _Loaded(as_property)

    def _prepare(self, question: _RowQuery, options: Options, budget: Budget) -> Runnable[Result]:
        networks, query = question.networks, question.query
        parsed = query if networks is None or is_rlv(query) else self._properties.get(query, budget)
        # What a VNN-LIB 2.0 query loads depends on its declarations, so its networks are not kept.
        is_kept = isinstance(parsed, Property)
        sources: NetworksLike | None = networks
        try:
            if is_kept and isinstance(networks, Path):
                with suppress(OpenDimensions):  # which each query settles for itself
                    sources = self._networks.get(networks, budget)
            loaded, formula = as_query(sources, parsed, budget, options.arithmetic)
        except InputError as refusal:
            return decision_by_cases(networks, query, options, budget, refusal)
        return decision(loaded, formula, query, options, budget)

    def __call__(self, question: _RowQuery, options: Options) -> BatchRow:
        options = replace(options, timeout=question.timeout)
        try:
            return question.answered(options.run(partial(self._prepare, question, options), UNSTARTED))
        except Exception as error:
            return question.failed(error)


class _EarlierAnswers:
    """The answers that a later run may take over: those to the very same question."""

    def __init__(self, out: PathLike, questions: list[_RowQuery], options: Options) -> None:
        self.finished = Finished(out)
        self._settings = _FIRST_KEY_PART, options.engine, options.attack, options.arithmetic
        self._resources = options.memory_bytes, options.device
        self._files: dict[Path, tuple[object, str]] = {}
        for path in {path for question in questions for path in question.files}:
            with suppress(InputError):
                if stamp := self._stamp(path):
                    self._files[path] = stamp, digest(whole_contents(path), digits=_KEY_DIGITS)

    @staticmethod
    def _stamp(path: Path) -> object:
        """What changes whenever the file does. A pipe, or a file that is missing, has none."""
        with suppress(OSError, ValueError):
            if path.is_file():
                status = path.stat()
                return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return None

    def _key(self, question: _RowQuery) -> str | None:
        """The name of a row's stored answer.

        None once a file has changed, since the answer may be about either version.
        """
        if any(path not in self._files or self._files[path][0] != self._stamp(path) for path in question.files):
            return None
        contents = [self._files[path][1] for path in question.files]
        timeout = question.timeout
        facts = question.cells, contents, timeout and float(timeout), self._settings, self._resources
        return digest(ascii(facts).encode(), digits=_KEY_DIGITS)

    def recall(self, question: _RowQuery) -> BatchRow | None:
        result = self.finished.get(key) if (key := self._key(question)) else None
        return None if result is None else question.answered(result, is_resumed=True)

    def keep(self, question: _RowQuery, row: BatchRow) -> None:
        if row.result is not None and (key := self._key(question)):
            self.finished.put(key, row.result)


def batch(
    instances: PathLike,
    out: PathLike | None = None,
    *,
    on_row: Callable[[BatchRow, int], None] | None = None,
    **options: Unpack[SearchOptions],
) -> list[BatchRow]:
    """Verify every row of a VNN-COMP `instances.csv`, on a process for each core. A bad row stops no other.

    If a run with the same `out` was cut short, its rows are taken over where their files and options are unchanged.

    Args:
        instances: Rows of network, property and timeout, with paths relative to this file.
        out: A CSV file to write, a row at a time and in order.
        on_row: Called with each finished row and the number of rows in all.
        options: See `SearchOptions`. A `timeout` replaces the file's own limits.
    """
    settings, rows = Options(**options), list[BatchRow]()
    questions = [_RowQuery.of(each, settings.timeout) for each in read_instances(instances)]
    if out is not None:
        check_not_an_input(out, [instances, *{path for question in questions for path in question.files}])
    earlier = None if out is None else _EarlierAnswers(out, questions, settings)
    known = [earlier.recall(question) if earlier else None for question in questions]
    missing = [question for question, row in zip(questions, known, strict=True) if row is None]
    may_have_crashed = earlier is not None and earlier.finished.was_cut_short  # and the same row would do it again
    suits_caller = not may_have_crashed and all(question.is_small for question in missing)
    with (
        Workers(_RowRunner(), _RowQuery.failed, settings, suits_caller=suits_caller) as workers,
        workers.outputs(missing, earlier.keep if earlier else None) as fresh,
        nullcontext() if out is None else writing_results(out) as append,
    ):
        if earlier:
            earlier.finished.begin()
        for recalled in known:
            row = next(fresh) if recalled is None else recalled
            rows.append(row)
            if append:
                append(row.network, row.property, row.verdict, row.seconds, row.reason)
            if on_row:
                on_row(row, len(questions))
    if earlier:
        earlier.finished.discard()
    return rows
