"""The resume store of batches and studies: a CSV file that grows a row at a time, and that a later run reads back."""

import csv
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from relucid.core.errors import InputError
from relucid.core.limits import MAX_TEXT_BYTES
from relucid.formats.files import read_bytes, reading
from relucid.formats.outputs import append_whole, write_whole

T = TypeVar("T")

MORE_CELLS = "..."  # the key for the list of a row's cells beyond the last column


class _Damaged(InputError):
    """A line that cannot be read, unlike one that is read and then refused."""


def csv_lines(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")


@dataclass(frozen=True)
class Journal:
    """`owner` and `way_out` are for messages: whose columns these are, and what to do about a file that is refused."""

    path: Path
    columns: Sequence[str]
    owner: str
    way_out: str

    def read(self, parse: Callable[[Mapping[str, str]], T]) -> list[T]:
        """The rows of an earlier run, without a last line that was cut too short for `parse`."""
        if not self.path.exists():
            return []
        with reading(self.path):
            content = read_bytes(self.path, MAX_TEXT_BYTES)
            whole_lines, _, rest = content.rpartition(b"\n")
            if whole_lines and rest:  # an editor may have left out the last line end
                with suppress(_Damaged, UnicodeDecodeError):
                    return self._rows(content, parse)
            return self._rows(whole_lines or rest, parse)

    def _rows(self, content: bytes, parse: Callable[[Mapping[str, str]], T]) -> list[T]:
        text = io.StringIO(content.decode("utf-8-sig"), newline=None)
        reader = csv.DictReader(text, restkey=MORE_CELLS, restval="")
        try:
            if reader.fieldnames and not set(self.columns) <= set(reader.fieldnames):
                raise InputError(f"it does not have {self.owner}'s columns, separated by commas; {self.way_out}")
            return [parse(cells) for cells in reader if any(str(cell).strip() for cell in cells.values())]
        except InputError:
            raise
        except (ValueError, csv.Error):
            raise _Damaged(f"line {reader.line_num} is damaged; delete that line, or {self.way_out}") from None

    def rewrite(self, rows: Iterable[Iterable[object]]) -> None:
        write_whole(self.path, csv_lines([self.columns, *rows]))

    def append(self, row: Iterable[object]) -> None:
        append_whole(self.path, csv_lines([row]))
