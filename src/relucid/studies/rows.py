"""A study's results.csv, which is also all that resuming needs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from relucid.core.errors import InputError
from relucid.formats.journal import Journal
from relucid.formats.results import as_text
from relucid.studies.variants import Recipe, Variant

FORMAT_VERSION = 2
# Version 1 has the same columns. Its proofs about quantized networks, which say this, were sometimes false.
_UNSOUND_IN_VERSION_1 = "in onnxruntime, as written"
COLUMNS = (
    *("method", "amount", "bits", "seed", "kind", "query", "value", "verdict", "seconds", "runs", "timeout"),
    *("lower", "upper", "accuracy", "units", "parameters", "reason", "network_digest", "settings", "format_version"),
)
_VERDICTS = ("sat", "unsat", "converged", "unknown", "timed-out", "error")
_WAY_OUT = "choose another --out, or add --restart to discard it"


@dataclass(frozen=True)
class Timing:
    """One answer. `seconds` is for verifying alone, and is the median of `runs`."""

    verdict: str
    seconds: float
    runs: int
    timeout: float
    reason: str
    bracket: tuple[float, float] | None = None

    @property
    def is_decided(self) -> bool:
        return self.verdict in ("sat", "unsat")

    @property
    def cost(self) -> float:
        """Giving up early saves nothing, so whatever is not decided counts as the limit."""
        return min(self.seconds, self.timeout) if self.is_decided else self.timeout


@dataclass(frozen=True)
class Topic:
    """What is asked. `value` is the delta or epsilon; a boundary is the value at which the verdict turns."""

    query: str
    value: float | None = None
    is_boundary: bool = False


@dataclass(frozen=True)
class Row:
    """The timing is about `variant`, and says nothing of any other network."""

    variant: Variant
    topic: Topic
    timing: Timing


def plain(text: str) -> str:
    """A cell of one line, which no spreadsheet runs and which reads back as it was written."""
    return as_text(" ".join(text.split()))


def _parse(cells: Mapping[str, str]) -> Row:
    def number(name: str) -> float | None:
        return float(cells[name]) if cells[name] else None

    bits, seed = (int(cells[name]) if cells[name] else None for name in ("bits", "seed"))
    sizes = int(cells["units"]), int(cells["parameters"]), float(cells["accuracy"])
    bracket = (float(cells["lower"]), float(cells["upper"])) if cells["lower"] else None
    times = float(cells["seconds"]), int(cells["runs"]), float(cells["timeout"])
    seconds, runs, timeout = times
    are_sensible = all(0 <= each < math.inf for each in (*sizes, seconds, runs)) and timeout >= 0
    has_nan = bracket is not None and any(map(math.isnan, bracket))
    if not are_sensible or has_nan or cells["verdict"] not in _VERDICTS:
        raise ValueError
    return Row(
        Variant(Recipe(cells["method"], number("amount"), bits, seed), *sizes, cells["network_digest"]),
        Topic(cells["query"], number("value"), cells["kind"] == "boundary"),
        Timing(cells["verdict"], *times, cells["reason"], bracket),
    )


class ResultsFile:
    """`settings` is whatever must be the same for two rows to be compared."""

    def __init__(self, path: Path, settings: Mapping[str, object]) -> None:
        self._journal = Journal(path, COLUMNS, "a study", _WAY_OUT)
        self._settings = [f"{name}={value}" for name, value in settings.items()]

    def read(self) -> list[Row]:
        return [row for row in self._journal.read(self._checked) if row is not None]

    def _checked(self, cells: Mapping[str, str]) -> Row | None:
        """The row that these cells hold, or None if it must be timed again. One from another study is refused."""
        if (version := int(cells["format_version"])) not in (1, FORMAT_VERSION):
            raise InputError(f"its format has version {version}, not {FORMAT_VERSION}; {_WAY_OUT}")
        if changed := {each.partition("=")[0] for each in set(cells["settings"].split()) ^ set(self._settings)}:
            raise InputError(f"it holds a study that differs in {', '.join(sorted(changed))}; {_WAY_OUT}")
        row = _parse(cells)
        if any("".join(cell).strip() for name, cell in cells.items() if name not in COLUMNS):
            loss = "it has cells outside a study's columns, which resuming would erase"
            raise InputError(f"{loss}; move them to another file, or {_WAY_OUT}")
        return None if version == 1 and _UNSOUND_IN_VERSION_1 in row.timing.reason else row

    def rewrite(self, rows: Iterable[Row]) -> None:
        self._journal.rewrite(map(self._cells, rows))

    def append(self, row: Row) -> None:
        self._journal.append(self._cells(row))

    def _cells(self, row: Row) -> list[object]:
        variant, recipe, topic, timing = row.variant, row.variant.recipe, row.topic, row.timing
        return [
            *(recipe.method, recipe.amount, recipe.bits, recipe.seed),
            *("boundary" if topic.is_boundary else "query", topic.query, topic.value),
            *(timing.verdict, timing.seconds, timing.runs, timing.timeout, *(timing.bracket or (None, None))),
            *(variant.accuracy, variant.units, variant.parameters, plain(timing.reason), variant.digest),
            *(" ".join(self._settings), FORMAT_VERSION),
        ]
