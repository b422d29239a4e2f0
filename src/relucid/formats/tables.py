"""Delimited text as people and spreadsheets save it: its cells, and the numbers in them."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.errors import InputError, quoted
from relucid.core.limits import MAX_TEXT_BYTES
from relucid.formats.files import PathLike, read_bytes

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_DELIMITERS = [",", ";", "\t"]
_FIXED_SPACES = "\u00a0\u202f"  # between thousands, in French among others
_MINUS = "\u2212"  # as spreadsheets write it in Swedish and Finnish, among others
_SNIFFED_LINES, _SNIFFED_CHARACTERS = 20, 2**14


class TableLine(NamedTuple):
    number: int  # in the file, from 1
    cells: list[str]  # without the spaces around them, and without empty ones at the end


@dataclass(frozen=True, eq=False)
class Table:
    text: str
    delimiter: str

    def __iter__(self) -> Iterator[TableLine]:
        """The lines that have something in them. Each pass parses them anew, so that a large table is held once."""
        lines = (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", self.text))
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells and cells != ["sep="]:  # Excel's note of the delimiter
                    yield TableLine(reader.line_num, cells)
        except csv.Error as error:
            raise InputError(f"line {reader.line_num}: {error}") from None


def read_table(path: PathLike) -> Table:
    import chardet  # both are slow to import
    import clevercsv

    content = read_bytes(path, MAX_TEXT_BYTES)
    encoding = chardet.detect(content, max_bytes=MAX_TEXT_BYTES, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise InputError("it is not text in UTF-8, UTF-16 or Windows-1252")
    text = io.TextIOWrapper(io.BytesIO(content), encoding, errors="backslashreplace").read()
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"line {line}: it has a zero byte, so the file is damaged or is not text")
    # The later lines tell most, because a title or a header may have any punctuation.
    lines = [line for line in text.rstrip()[-_SNIFFED_CHARACTERS:].split("\n") if line.strip()]
    sample = "\n".join(lines[len(lines) // 2 :][-_SNIFFED_LINES:])
    dialect = clevercsv.Sniffer().sniff(sample, delimiters=_DELIMITERS)
    return Table(text, dialect.delimiter if dialect and dialect.delimiter else ",")


class Notation:
    """A way to write numbers: 1,234.5 or 1.234,5. The marks between thousands may be left out."""

    def __init__(self, decimal: str, thousands: str) -> None:
        self._decimal, self._to_plain = decimal, str.maketrans(decimal + _MINUS, ".-", thousands + _FIXED_SPACES)
        whole = rf"[1-9][0-9]{{0,2}}(?:[{thousands}{_FIXED_SPACES}][0-9]{{3}})+|[0-9]*"
        finite = rf"(?=[{decimal}]?[0-9])(?:{whole})(?:[{decimal}][0-9]*)?(?:e[{_MINUS}+-]?[0-9]+)?"
        self._pattern = re.compile(rf"[{_MINUS}+-]?(?:{finite}|nan|inf|infinity)", re.IGNORECASE)

    def spells(self, cell: str) -> bool:
        return self._pattern.fullmatch(cell) is not None

    def plain(self, text: str) -> str:
        """As Python writes numbers."""
        return text.translate(self._to_plain)

    def as_label(self, cell: str) -> str:
        return self.plain(cell) if self.spells(cell) else cell

    def numbers(self, cells: Sequence[str]) -> Floats:
        row = " ".join(cells)
        if not row.strip(f"0123456789{self._decimal}eE+- "):  # then NumPy's own check is enough, and far quicker
            with suppress(ValueError):
                return np.array(self.plain("\n".join(cells)).split("\n"), dtype=float)
        for cell in cells:
            if not self.spells(cell):
                raise InputError(f"{quoted(cell)} is not a number" if cell else "a value is missing")
        return np.array(self.plain(row).split(), dtype=float)


POINT, COMMA = Notation(".", ","), Notation(",", ".")
NOTATIONS = {"point": POINT, "comma": COMMA}


def is_number(cell: str) -> bool:
    return POINT.spells(cell) or COMMA.spells(cell)


def notation_of(lines: Iterable[TableLine], delimiter: str, way_out: str) -> Notation:
    """That of the first cell which is a number in only one. If there is none, a cell such as 1,234 is refused."""
    doubtful: tuple[int, str] | None = None
    for number, cells in lines:
        row = "".join(cells)
        if "." not in row and "," not in row:
            continue
        for cell in cells:
            if POINT.spells(cell) != COMMA.spells(cell):
                return POINT if POINT.spells(cell) else COMMA
            if "." in cell and delimiter == "," and POINT.spells(cell):
                return POINT
            if doubtful is None and POINT.spells(cell) and POINT.plain(cell) != COMMA.plain(cell):
                doubtful = number, cell
    if doubtful:
        raise InputError(f"line {doubtful[0]}: {quoted(doubtful[1])} may be a decimal or thousands; {way_out}")
    return POINT
