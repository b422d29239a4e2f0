"""A study's results.csv, which is also all that resuming needs."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from relucid.basics.errors import InputError
from relucid.basics.limits import MAX_TEXT_BYTES
from relucid.formats.files import read_bytes, reading, write_whole
from relucid.formats.results import as_text
from relucid.studies.variants import Recipe, Variant

FORMAT_VERSION = 1
COLUMNS = (
    *("method", "amount", "bits", "seed", "kind", "query", "value", "verdict", "seconds", "runs", "timeout"),
    *("lower", "upper", "accuracy", "units", "parameters", "reason", "network_digest", "settings", "format_version"),
)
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


def _lines(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")


def _parse(cells: Mapping[str, str]) -> Row:
    def number(name: str) -> float | None:
        return float(cells[name]) if cells[name] else None

    bits, seed = (int(cells[name]) if cells[name] else None for name in ("bits", "seed"))
    sizes = int(cells["units"]), int(cells["parameters"]), float(cells["accuracy"])
    bracket = (float(cells["lower"]), float(cells["upper"])) if cells["lower"] else None
    times = float(cells["seconds"]), int(cells["runs"]), float(cells["timeout"])
    return Row(
        Variant(Recipe(cells["method"], number("amount"), bits, seed), *sizes, cells["network_digest"]),
        Topic(cells["query"], number("value"), cells["kind"] == "boundary"),
        Timing(cells["verdict"], *times, cells["reason"], bracket),
    )


class ResultsFile:
    """`settings` is whatever must be the same for two rows to be compared."""

    def __init__(self, path: Path, settings: Mapping[str, object]) -> None:
        self._path = path
        self._settings = [f"{name}={value}" for name, value in settings.items()]

    def read(self) -> list[Row]:
        """The rows of an earlier run, without a last line that was cut short."""
        if not self._path.exists():
            return []
        with reading(self._path):
            whole, _, rest = read_bytes(self._path, MAX_TEXT_BYTES).rpartition(b"\n")
            reader = csv.DictReader(io.StringIO((whole or rest).decode("utf-8-sig"), newline=None), restval="")
            try:
                if reader.fieldnames and not set(COLUMNS) <= set(reader.fieldnames):
                    raise InputError(f"it does not have a study's columns, separated by commas; {_WAY_OUT}")
                return [self._checked(cells) for cells in reader if any(cells.values())]
            except InputError:
                raise
            except (ValueError, csv.Error):
                raise InputError(f"line {reader.line_num} is damaged; delete that line, or {_WAY_OUT}") from None

    def _checked(self, cells: Mapping[str, str]) -> Row:
        if int(cells["format_version"]) != FORMAT_VERSION:
            raise InputError(f"its format has version {cells['format_version']}, not {FORMAT_VERSION}; {_WAY_OUT}")
        if changed := {each.partition("=")[0] for each in set(cells["settings"].split()) ^ set(self._settings)}:
            raise InputError(f"it holds a study that differs in {', '.join(sorted(changed))}; {_WAY_OUT}")
        return _parse(cells)

    def rewrite(self, rows: Iterable[Row]) -> None:
        write_whole(self._path, _lines([COLUMNS, *map(self._cells, rows)]))

    def append(self, row: Row) -> None:
        try:
            with self._path.open("ab") as file:
                file.write(_lines([self._cells(row)]))
        except OSError as error:
            raise InputError(f"{self._path}: cannot be written: {error.strerror}") from None

    def _cells(self, row: Row) -> list[object]:
        variant, recipe, topic, timing = row.variant, row.variant.recipe, row.topic, row.timing
        return [
            *(recipe.method, recipe.amount, recipe.bits, recipe.seed),
            *("boundary" if topic.is_boundary else "query", topic.query, topic.value),
            *(timing.verdict, timing.seconds, timing.runs, timing.timeout, *(timing.bracket or (None, None))),
            *(variant.accuracy, variant.units, variant.parameters, plain(timing.reason), variant.digest),
            *(" ".join(self._settings), FORMAT_VERSION),
        ]
