"""Rows of named features: out of a table whose columns may be in any order, or out of values by name."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.errors import InputError, located, quoted
from relucid.formats.columns import Columns, SampleRows, is_heading, label_column, notation_for, split_columns
from relucid.formats.tables import POINT, Notation, Table, TableLine
from relucid.spec.features import Feature, Features, listed, name_key

TRUTHS = {"false": 0.0, "true": 1.0}  # as pandas writes one-hot columns


def _codes_by_word(feature: Feature) -> dict[str, tuple[float, ...]]:
    codes = {name: tuple(map(float, row)) for name, row in feature.categories.items() if isinstance(name, str)}
    counts = Counter(map(name_key, codes))
    return {name_key(word): row for word, row in codes.items() if counts[name_key(word)] == 1} | codes


class _Source(NamedTuple):
    """Where a feature is in a row of cells. A one-hot group may be a single cell with its category's name."""

    feature: Feature
    cells: list[int]
    codes: dict[str, tuple[float, ...]]  # by each category's word, and by its `name_key` if no other has that

    @staticmethod
    def of(feature: Feature, header: list[str]) -> _Source | None:
        """None if the header, of `name_key`s, lacks the feature."""
        for names in (feature.columns, (feature.name,)):
            keys = list(map(name_key, names))
            if repeated := [key for key in keys if header.count(key) > 1]:
                raise InputError(f"it has several columns {quoted(repeated[0])}")
            if set(keys) <= set(header):
                return _Source(feature, list(map(header.index, keys)), _codes_by_word(feature))
        return None

    def category_in(self, cells: list[str]) -> tuple[float, ...] | None:
        word = cells[self.cells[0]]
        return self.codes.get(word, self.codes.get(name_key(word))) if len(self.cells) == 1 else None

    def read(self, cells: list[str], notation: Notation) -> Sequence[float]:
        if category := self.category_in(cells):
            return category
        own = [cells[position] for position in self.cells]
        is_word = len(own) == 1 and own[0] and own[0].casefold() not in TRUTHS and not notation.spells(own[0])
        if len(own) < len(self.feature.columns) or (self.codes and is_word):
            raise InputError(f"{quoted(own[0])} is none of its categories, {listed(list(self.feature.categories))}")
        return [TRUTHS[cell.casefold()] if cell.casefold() in TRUTHS else notation.numbers([cell])[0] for cell in own]


def _sources(features: Features, names: Sequence[str]) -> list[_Source]:
    header = list(map(name_key, names))
    sources = [_Source.of(feature, header) for feature in features.members]
    lacking = (feature for feature, source in zip(features.members, sources, strict=True) if source is None)
    if missing := [quoted(name) for feature in lacking for name in feature.columns if name_key(name) not in header]:
        raise InputError(f"it has no column {listed(missing)}, which the features file lists")
    return list(filter(None, sources))


def _row(features: Features, sources: list[_Source], cells: list[str], notation: Notation) -> Floats:
    row = np.empty(len(features.columns))
    for source in sources:
        with located(quoted(source.feature.name)):
            row[features.positions(source.feature)] = source.read(cells, notation)
    return row


def rows_by_name(named: Mapping[object, object], features: Features) -> Floats:
    """[row, input], from one value or one list of values for each name. A pandas DataFrame has them so."""
    columns = {str(name): np.atleast_1d(np.asarray(values, dtype=object)).tolist() for name, values in named.items()}
    if len(set(map(len, columns.values()))) > 1:
        raise InputError("each name must have as many values as the others")
    sources = _sources(features, list(columns))
    rows = zip(*columns.values(), strict=True)
    return np.array([_row(features, sources, list(map(str, cells)), POINT) for cells in rows])


def _header(table: Table, features: Features) -> TableLine | None:
    """The line that names most of the features, down to the first line that has a number."""
    keys = set(map(name_key, (*features.columns, *features.names)))
    titles = sum(1 for _ in itertools.takewhile(lambda line: is_heading(line.cells, set()), table))
    lines = list(itertools.islice(table, titles + 1))
    counts = [len(keys.intersection(map(name_key, line.cells))) for line in lines]
    if titles and not any(counts):
        raise InputError(f"its header has none of the names in the features file, {listed(features.names)}")
    is_sample = not titles and 2 * max(counts, default=0) <= len(features.members)
    return None if is_sample else lines[counts.index(max(counts))]


def split_by_name(table: Table, features: Features, columns: Columns) -> SampleRows:
    """Other columns than the features and the label are left out. A table with no header has the features in order."""
    if (header := _header(table, features)) is None:
        return split_columns(table, len(features.columns), columns)
    sources, width = _sources(features, header.cells), len(header.cells)
    taken = [position for source in sources for position in source.cells]
    label = label_column(header.cells, columns, taken)

    def is_above_samples(line: TableLine) -> bool:
        cells = line.cells + [""] * width
        is_units = is_heading(line.cells, set()) and not any(
            source.category_in(cells) or cells[source.cells[0]].casefold() in TRUTHS for source in sources
        )
        return line.number <= header.number or is_units

    def samples() -> Iterator[TableLine]:
        for number, cells in itertools.dropwhile(is_above_samples, table):
            if len(cells) > width:
                raise InputError(f"line {number}: it has {len(cells)} values and the header names {width} columns")
            yield TableLine(number, cells + [""] * (width - len(cells)))

    used = taken if label is None else [*taken, label]
    numbers = (TableLine(number, [cells[each] for each in used]) for number, cells in samples())
    notation, rows, labels = notation_for(numbers, table, columns), [], []
    for number, cells in samples():
        with located(f"line {number}"):
            rows.append(_row(features, sources, cells, notation))
        if label is not None:
            labels.append(notation.as_label(cells[label]))
    if not rows:
        raise InputError("it has no row below its header")
    return SampleRows(np.array(rows), None if label is None else np.array(labels, dtype=object), True)
