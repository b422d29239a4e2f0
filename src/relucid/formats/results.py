"""The CSV file that `batch` writes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from relucid.formats.files import PathLike
from relucid.formats.journal import csv_lines
from relucid.formats.outputs import growing

FORMAT_VERSION = 1
COLUMNS = ("network", "property", "verdict", "seconds", "reason", "format_version")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    return "'" + cell if cell.startswith(_FORMULA_STARTS) else cell


@contextmanager
def writing_results(path: PathLike) -> Iterator[Callable[[str, str, str, float, str], None]]:
    """A function that appends one row. Each is on disk when the call returns."""

    def append(network: str, query: str, verdict: str, seconds: float, reason: str) -> None:
        add(csv_lines([[as_text(network), as_text(query), verdict, f"{seconds:.4f}", as_text(reason), FORMAT_VERSION]]))

    with growing(path, csv_lines([COLUMNS])) as add:
        yield append
