"""The CSV file that `batch` writes."""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from relucid.basics.errors import InputError
from relucid.formats.files import PathLike

FORMAT_VERSION = 1
COLUMNS = ("network", "property", "verdict", "seconds", "reason", "format_version")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    return "'" + cell if cell.startswith(_FORMULA_STARTS) else cell


@contextmanager
def writing_results(path: PathLike) -> Iterator[Callable[[str, str, str, float, str], None]]:
    """A function that appends one row. Each is on disk when the call returns."""

    def write(cells: Sequence[object]) -> None:
        csv.writer(file, lineterminator="\n").writerow(cells)
        file.flush()

    def append(network: str, query: str, verdict: str, seconds: float, reason: str) -> None:
        write([as_text(network), as_text(query), verdict, f"{seconds:.4f}", as_text(reason), FORMAT_VERSION])

    try:
        with open(path, "w", encoding="utf-8", newline="") as file:
            write(COLUMNS)
            yield append
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None
