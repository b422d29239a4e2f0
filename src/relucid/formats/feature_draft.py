"""A first guess at the features of a table, from the values in its columns."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.errors import InputError, located, quoted
from relucid.formats.columns import MISSING, Columns, input_columns, is_heading, notation_for
from relucid.formats.feature_rows import TRUTHS
from relucid.formats.features import features_of
from relucid.formats.tables import Notation, Table, TableLine, is_number
from relucid.spec.features import Features

_MOST_CODES = 16  # with more different whole numbers, a column is taken to be a quantity
_ROWS_PER_CATEGORY = 5  # with fewer, the values may be few only because the rows are
_MOST_WORDS = 256  # a column with more holds names or free text, and no categories
# pandas reads these as missing. Others, such as "none" and "?", are categories, and the later ones count after them.
_NO_WORDS = {"", "#N/A", "<NA>", "N/A", "NA", "NULL", "NaN", "None", "n/a", "nan", "null"}


def _header_and_samples(table: Table) -> tuple[list[str], list[TableLine]]:
    """The header is the first line that is as wide as the samples. A row of units may follow it."""
    lines = list(table)
    headings = list(itertools.takewhile(lambda line: is_heading(line.cells, set()), lines))
    width = max((len(line.cells) for line in lines[len(headings) :] or lines), default=0)
    header = next((line for line in headings if len(line.cells) >= width), None)
    if header is None or header is lines[-1]:
        raise InputError("it needs a header that names each column, and rows below that")
    has_numbers = len(headings) < len(lines)
    samples = lines[len(headings) if has_numbers else lines.index(header) + 1 :]
    width = len(header.cells)
    return header.cells, [TableLine(number, cells + [""] * (width - len(cells))) for number, cells in samples]


def _values(cells: list[str], notation: Notation) -> Floats | list[str]:
    """A column's numbers, with NaN for those that are missing; or else its different words, in sorted order."""
    present = {cell for cell in cells if cell and not MISSING.fullmatch(cell)}
    if not present:
        raise InputError("it has no value; leave it out with --ignore-columns")
    if any(is_number(cell) or cell.casefold() in TRUTHS for cell in present):
        numbers: dict[str, float] = {cell: TRUTHS[cell.casefold()] for cell in present if cell.casefold() in TRUTHS}
        if others := sorted(present - numbers.keys()):
            numbers |= zip(others, notation.numbers(others).tolist(), strict=True)
        return np.array([numbers.get(cell, np.nan) for cell in cells], dtype=float)
    words = set(cells) - _NO_WORDS
    if len(words) > _MOST_WORDS:
        raise InputError(f"it has {len(words)} different words; leave it out with --ignore-columns")
    return sorted(words)


def _as_written(values: list[float]) -> list[Fraction]:
    return [Fraction(repr(each)) for each in values]


def _entry(values: Floats | list[str]) -> dict[str, object]:
    if isinstance(values, list):
        return {"kind": "category", "values": values}  # scikit-learn's OrdinalEncoder numbers them so
    different = np.unique(values[np.isfinite(values)]).tolist()
    if not different:
        raise InputError("it has no finite value; leave it out with --ignore-columns")
    is_whole = all(each.is_integer() for each in different)
    if 2 <= len(different) <= min(_MOST_CODES if is_whole else 2, len(values) / _ROWS_PER_CATEGORY):
        return {"kind": "category", "values": _as_written(different)}
    return {"kind": "integer" if is_whole else "real", "range": _as_written([different[0], different[-1]])}


def _stem(names: list[str]) -> str:
    """What the names begin with, up to a mark such as the _ of pandas' `get_dummies`."""
    match = re.match(r"(.*[^\W_])[\W_]", os.path.commonprefix(names))  # noqa: RUF071 (these are no paths)
    return match[1] if match else ""


def _group_size(columns: list[tuple[str, Floats | list[str]]]) -> tuple[int, bool]:
    """How many of the first columns seem to be one-hot, and whether each row has a 1 in them."""
    total, size = np.zeros(1), 0
    for count, (_, values) in enumerate(columns, 1):
        if isinstance(values, list) or not np.isin(values, (0, 1)).all() or ((total := total + values) > 1).any():
            break
        if count > 1 and total.all():
            return count, True
        if count > 1 and _stem([name for name, _ in columns[:count]]):
            size = count
    return size, False


def _entries(columns: list[tuple[str, Floats | list[str]]]) -> Iterator[tuple[str, dict[str, object]]]:
    taken = {name for name, _ in columns}
    while columns:
        size, is_complete = _group_size(columns)
        if size:
            names = [name for name, _ in columns[:size]]
            name = stem if (stem := _stem(names)) and stem not in taken else " or ".join(names)
            taken.add(name)
            yield name, {"kind": "one-hot", "columns": names} | ({} if is_complete else {"baseline": "(none)"})
        else:
            with located(f"column {quoted(columns[0][0])}"):
                yield columns[0][0], _entry(columns[0][1])
        columns = columns[max(size, 1) :]


def drafted(table: Table, columns: Columns) -> Features:
    header, samples = _header_and_samples(table)
    inputs = input_columns(header, columns)
    names = [header[position].removeprefix("#").strip() for position in inputs]
    if len(set(names)) < len(names) or not all(names):
        raise InputError("each column needs a name of its own; leave others out with --ignore-columns")
    lines = (TableLine(number, [cells[each] for each in inputs]) for number, cells in samples)
    notation, found = notation_for(lines, table, columns), []
    for name, position in zip(names, inputs, strict=True):
        with located(f"column {quoted(name)}"):
            found.append((name, _values([cells[position] for _, cells in samples], notation)))
    return features_of(dict(_entries(found)))
