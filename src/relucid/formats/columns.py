"""A table of samples: its header, its rows of inputs, and the column of their labels."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.core.errors import InputError, located, quoted
from relucid.formats.tables import NOTATIONS, Notation, Table, TableLine, is_number, notation_of

_LABEL_NAMES = ("label", "labels", "class", "target", "targets")
_PLACES = ("first", "last", "none")
_ROW_NUMBER_NAMES = ("", "unnamed: 0")  # as pandas and R write them
# What R, pandas, databases and spreadsheets write where a value is missing.
MISSING = re.compile(r"NA|<NA>|(?i:n/a|n\.a\.|null|none|missing|na[nt])|\?|#[A-Z/0]+[!?]|#N/A|#NV")
_OPTION = "--label-column (label_column in Python)"


@dataclass(frozen=True)
class Columns:
    """What is known of a table beforehand. A column is a name in the header, a position from 0, "first" or "last"."""

    label: str | int | None = None  # or "none"
    ignored: tuple[str | int, ...] = ()
    decimal: str | None = None
    input_names: tuple[str, ...] = ()  # of a model that takes each feature as an input of its own

    @staticmethod
    def of(label: str | int | None, ignored: Sequence[str | int], decimal: str | None) -> Columns:
        """From a caller's options."""
        if decimal not in (None, *NOTATIONS):
            raise InputError(f"the decimal mark is point or comma, not {decimal!r}")
        return Columns(label, (ignored,) if isinstance(ignored, str) else tuple(ignored), decimal)


class SampleRows(NamedTuple):
    numbers: Floats  # [row, column], without the labels
    labels: Array | None  # [row], as text
    has_header: bool


def _folded(name: str) -> str:
    """NumPy starts a header with a #."""
    return name.removeprefix("#").strip().casefold()


def _counts(cells: list[str]) -> bool:
    """Whether these are the names that pandas gives columns which have none."""
    names = [cell for cell in cells if cell]
    return len(names) > 1 and names == [str(column) for column in range(len(names))]


def is_heading(cells: list[str], chosen: set[str]) -> bool:
    """Whether a line above the first sample is a title, a header or a row of units. The user named `chosen` columns."""
    words = [_folded(cell) for cell in cells if cell and not is_number(cell)]
    # Columns may have numbers for names. But "target" may also be a sample's class, so it does not tell on its own.
    if "label" in words or not chosen.isdisjoint(words):
        return True
    if len(words) == 1 and words[0] in _LABEL_NAMES and _counts([cell for cell in cells if is_number(cell)]):
        return True
    if any(is_number(cell) or MISSING.fullmatch(cell) for cell in cells):
        return False
    # A row such as "-,-" or "1.5 m,2 s" is a damaged sample, which must not be dropped.
    return any(re.match(r"\W*[^\W\d]|[%°]", cell) for cell in cells)


def _header(headings: list[TableLine], width: int, chosen: set[str]) -> list[str]:
    """The folded names of the columns, or none. A title may be above the header, and units below it."""
    rows = [[_folded(cell) for cell in line.cells] for line in headings]
    naming = [names for names in rows if len(names) > 1 and not set(names).isdisjoint({*_LABEL_NAMES, *chosen})]
    for names in (*naming, *rows):
        if len(names) == width:
            return names
    if naming or (rows and len(rows[-1]) > width):
        raise InputError(f"its header names {len((naming or rows)[-1])} columns, and its rows have {width} values")
    return []


def _position(choice: str | int, header: list[str], kept: list[int]) -> int:
    """The column that the user means, among those that are `kept`."""
    name = _folded(str(choice))
    if isinstance(choice, str) and name in header:
        matches = [column for column in kept if header[column] == name]
    elif name in ("first", "last"):
        matches = kept[:1] if name == "first" else kept[-1:]
    else:
        matches = [column for column in kept if str(column) == name]
    if len(matches) != 1:
        raise InputError(
            f"it has {len(matches) or 'no'} columns {quoted(str(choice))}; "
            "a column is a name in the header, a position from 0, first or last"
        )
    return matches[0]


def _label_position(header: list[str], kept: list[int], size: int | None) -> int | None:
    """The column that the header names as the label's, among those that are `kept`. `size` of them are inputs."""
    names = {column: header[column] for column in kept} if header else {}
    named = [column for column, name in names.items() if name in _LABEL_NAMES]
    if len(named) > 1:
        named = [column for column in named if names[column] == "label"] or named
    if not named and [name for name in names.values() if not re.fullmatch(r"x_?\d+", name)] == ["y"]:
        named = [column for column, name in names.items() if name == "y"]  # elsewhere, y may be a coordinate
    if named and len(kept) == size:
        name = quoted(names[named[0]])
        raise InputError(f"without its column {name}, a row does not fit the input; if that is one, set {_OPTION} none")
    if len(named) != 1 and len(kept) - 1 == size:
        raise InputError(
            f"its rows have one value more than the network takes; name the label's column with {_OPTION}, "
            "as first, last or a name in the header, or leave one out with --ignore-columns"
        )
    return named[0] if len(named) == 1 else None


def _in_input_order(kept: list[int], header: list[str], input_names: tuple[str, ...]) -> list[int]:
    """By name, if the header has just the model's own. Exporters write _ for what is no letter or digit."""
    wanted = [re.sub(r"\W", "_", name.casefold()) for name in input_names]
    found = {re.sub(r"\W", "_", header[column]): column for column in kept} if header else {}
    return [found[name] for name in wanted] if len(kept) == len(wanted) and sorted(found) == sorted(wanted) else kept


def _roles(header: list[str], width: int, size: int, columns: Columns) -> tuple[list[int], int | None]:
    """The positions of the inputs, and that of the label."""
    everything = list(range(width))
    ignored = {_position(choice, header, everything) for choice in columns.ignored}
    if header and header[0] in _ROW_NUMBER_NAMES and width > size:
        ignored.add(0)
    kept = [column for column in everything if column not in ignored]
    if columns.label is None:
        label = _label_position(header, kept, size)
    elif columns.label == "none" and "none" not in header:
        label = None
    else:
        label = _position(columns.label, header, kept)
    kept = [column for column in kept if column != label]
    if len(kept) > size:
        raise InputError(
            f"a row of {len(kept)} values does not fit the network's {size} inputs; "
            "leave columns out with --ignore-columns"
        )
    return _in_input_order(kept, header, columns.input_names), label


def _kept(names: list[str], columns: Columns, taken: Sequence[int]) -> tuple[list[str], list[int]]:
    """The folded header, and the columns that are neither `taken`, nor ignored, nor the numbers of the rows."""
    header, everything = list(map(_folded, names)), list(range(len(names)))
    left_out = {*taken, *(_position(choice, header, everything) for choice in columns.ignored)}
    if header[0] in _ROW_NUMBER_NAMES:
        left_out.add(0)
    return header, [column for column in everything if column not in left_out]


def label_column(names: list[str], columns: Columns, inputs: Sequence[int] = ()) -> int | None:
    """Its position in a header, where the number of columns does not tell. It is none of the `inputs`."""
    header, kept = _kept(names, columns, inputs)
    if columns.label is None:
        return _label_position(header, kept, None)
    return None if columns.label == "none" and "none" not in header else _position(columns.label, header, kept)


def input_columns(names: list[str], columns: Columns) -> list[int]:
    """The positions of a header's inputs, for no network in particular."""
    label = label_column(names, columns)
    return [column for column in _kept(names, columns, ())[1] if column != label]


def notation_for(lines: Iterable[TableLine], table: Table, columns: Columns) -> Notation:
    if columns.decimal is None:
        return notation_of(lines, table.delimiter, "set --decimal to point or comma")
    return NOTATIONS[columns.decimal]


def split_columns(table: Table, size: int, columns: Columns) -> SampleRows:
    """For a network that takes `size` inputs."""
    chosen = {_folded(each) for each in (columns.label, *columns.ignored) if isinstance(each, str)} - set(_PLACES)
    headings = list(itertools.takewhile(lambda line: is_heading(line.cells, chosen), table))

    def samples() -> Iterator[TableLine]:
        return itertools.islice(table, len(headings), None)

    first, second = next(samples(), None), next(itertools.islice(samples(), 1, None), None)
    if first is None:
        raise InputError("it has no row of numbers")
    width = len(first.cells)
    header = _header(headings, width, chosen)
    if not header and second and _counts(first.cells):
        raise InputError(
            f"line {first.number}: it counts 0, 1, 2, which may be a header or an input; name the columns in a header"
        )
    inputs, label = _roles(header, width, size, columns)

    def values() -> Iterator[TableLine]:
        """Each sample's inputs, and then its label."""
        order = inputs if label is None else [*inputs, label]
        for number, cells in samples():
            if len(cells) != width:
                raise InputError(f"line {number}: it has {len(cells)} values and the rows above have {width}")
            yield TableLine(number, [cells[column] for column in order])

    notation, rows, labels = notation_for(values(), table, columns), [], []
    for number, cells in values():
        if label is not None:
            labels.append(notation.as_label(cells.pop()))
        with located(f"line {number}"):
            rows.append(notation.numbers(cells))
    return SampleRows(np.array(rows), None if label is None else np.array(labels, dtype=object), bool(header))
