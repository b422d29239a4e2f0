"""The named columns that a network on a table takes, and the values that each can have."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from relucid.core.arrays import Array
from relucid.core.errors import InputError, quoted
from relucid.spec.ends import Ends
from relucid.spec.formula import ONE, Expression, InputLimits, IntegerInputs, Property, X, all_of, any_of

Kind: TypeAlias = Literal["real", "integer", "category", "one-hot"]
Value: TypeAlias = int | float | str  # a number, or the name of a category

_MOST_LISTED = 12


def name_key(name: str) -> str:
    """The same for names that differ only in case, or in the marks that exporters replace with _."""
    return re.sub(r"[\s_./-]+", "_", unicodedata.normalize("NFC", name).removeprefix("#").strip().casefold())


def listed(names: Sequence[object]) -> str:
    return ", ".join([*map(str, names[:_MOST_LISTED]), *(["..."] if len(names) > _MOST_LISTED else [])])


@dataclass(frozen=True)
class Tolerance:
    """How far a feature may move. With no `amount`, it may take any of its values."""

    amount: Fraction | None
    is_relative: bool = False  # `amount` is a share of the size of the feature's value


@dataclass(frozen=True)
class Feature:
    """One column, or the columns of a one-hot group. Each column lies between `low` and `high`."""

    name: str
    kind: Kind
    columns: tuple[str, ...]
    low: Fraction
    high: Fraction
    categories: Mapping[Value, tuple[Fraction, ...]] = field(default_factory=dict)  # the columns' values for each
    tolerance: Tolerance | None = None

    @property
    def is_whole(self) -> bool:
        if self.kind == "category":
            return all(code.denominator == 1 for (code,) in self.categories.values())
        return self.kind != "real"

    def rules(self, positions: Sequence[int]) -> Iterator[Property]:
        """What the inputs at these positions must meet, besides lying in the range and being whole if `is_whole`."""
        if self.kind == "one-hot":
            total = Expression.total(X[position] for position in positions)
            yield total <= ONE
            if len(self.categories) == len(self.columns):  # no category is all zeros
                yield total >= ONE
        elif self.kind == "category":
            runs = self._runs()
            if len(runs) > 1:
                yield any_of((X[positions[0]] >= first) & (X[positions[0]] <= last) for first, last in runs)

    def _runs(self) -> list[tuple[Fraction, Fraction]]:
        """The first and the last of each run of consecutive whole codes. Other codes stand alone."""
        codes = sorted(code for (code,) in self.categories.values())
        runs, is_whole = [(codes[0], codes[0])], self.is_whole
        for previous, code in itertools.pairwise(codes):
            if is_whole and code == previous + 1:
                runs[-1] = runs[-1][0], code
            else:
                runs.append((code, code))
        return runs

    def category_of(self, cells: Array) -> Value | None:
        """The category that has these values in the feature's columns, once it is rounded to their type."""
        codes = np.array(list(self.categories.values()), dtype=float).astype(cells.dtype)
        return next(itertools.compress(self.categories, (codes == cells).all(axis=1)), None)

    def value_of(self, cells: Array) -> Value:
        """What a person would call the values in the feature's columns."""
        if self.categories and (category := self.category_of(cells)) is not None:
            return category
        if self.kind == "one-hot":
            return " ".join(map(str, cells))
        if self.is_whole and float(cells[0]).is_integer():
            return int(cells[0])
        return float(str(cells[0]))  # the shortest decimal that gives it back in its own type

    def check(self, cells: Array) -> None:
        """Refuse values, in the network's own type, that the feature cannot have."""
        name, shown = quoted(self.name), " ".join(f"{cell:g}" for cell in cells)
        low, high = np.array([self.low, self.high], dtype=float).astype(cells.dtype)
        if self.categories and self.category_of(cells) is None:
            raise InputError(f"{name} is {shown}, which is none of its categories, {listed(list(self.categories))}")
        if not (low <= cells.min() and cells.max() <= high):
            raise InputError(f"{name} is {shown}, outside its range in the features file, {low:g} to {high:g}")
        if self.kind == "integer" and not float(cells[0]).is_integer():
            raise InputError(f"{name} is {shown}, and the features file says that it is an integer")


@dataclass(frozen=True)
class Features:
    """What a features file says. Make one with `relucid.load_features` or `relucid.draft_features`."""

    members: tuple[Feature, ...]
    columns: tuple[str, ...]  # the name of each of the network's inputs, in order
    source: str = field(default="the features", compare=False)  # its file, for messages

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(feature.name for feature in self.members)

    @cached_property
    def _position_of(self) -> dict[str, int]:
        return {column: position for position, column in enumerate(self.columns)}

    def positions(self, feature: Feature) -> list[int]:
        """Those of a feature's columns among the inputs."""
        return [self._position_of[column] for column in feature.columns]

    def named(self, name: str) -> Feature:
        for feature in self.members:
            if name_key(feature.name) == name_key(name):
                return feature
            if name_key(name) in map(name_key, feature.columns):
                raise InputError(f"{quoted(name)} is a column of the one-hot group {quoted(feature.name)}; name that")
        raise InputError(f"there is no feature {quoted(name)}; the features are {listed(self.names)}")

    def position(self, name: str) -> int:
        """The input that a feature of one column is."""
        feature = self.named(name)
        if feature.kind == "one-hot":
            raise InputError(f"{quoted(name)} is a one-hot group, so it is no single number")
        return self.positions(feature)[0]

    @cached_property
    def by_input(self) -> list[Feature]:
        """The feature that each input belongs to."""
        owners = {column: feature for feature in self.members for column in feature.columns}
        return [owners[column] for column in self.columns]

    @property
    def lower(self) -> tuple[Fraction, ...]:
        return tuple(feature.low for feature in self.by_input)

    @property
    def upper(self) -> tuple[Fraction, ...]:
        return tuple(feature.high for feature in self.by_input)

    @property
    def integers(self) -> tuple[int, ...]:
        """The inputs that take only whole values."""
        return tuple(position for position, feature in enumerate(self.by_input) if feature.is_whole)

    @property
    def rules(self) -> Property:
        """What keeps categories and one-hot groups valid, among the rows with whole `integers` in the ranges."""
        return all_of(rule for feature in self.members for rule in feature.rules(self.positions(feature)))

    @property
    def region(self) -> Property:
        """All the valid rows."""
        limits = InputLimits(Ends.of_fractions(self.lower), Ends.of_fractions(self.upper))
        return all_of([limits, *([IntegerInputs(self.integers)] if self.integers else []), self.rules])

    def in_order_of(self, inputs: Sequence[str]) -> Features:
        """For a model that takes each column as an input of its own, if these are just the columns' names."""
        by_key = {name_key(column): column for column in self.columns}
        if sorted(map(name_key, inputs)) != sorted(by_key):
            return self
        return replace(self, columns=tuple(by_key[name_key(name)] for name in inputs))

    def in_type(self, dtype: str) -> Features:
        """With each category, and each constant, at the nearest value of a float type."""

        def nearest(*numbers: Fraction) -> tuple[Fraction, ...]:
            return tuple(map(Fraction, np.array(numbers, dtype=float).astype(dtype).tolist()))

        def rounded(feature: Feature) -> Feature:
            if max(-feature.low, feature.high) > np.finfo(dtype).max.item():
                raise InputError(f"{quoted(feature.name)} has values beyond the range of {dtype}")
            if not feature.categories and feature.low < feature.high:
                return feature
            categories = {name: nearest(*row) for name, row in feature.categories.items()}
            low, high = nearest(feature.low, feature.high)
            return replace(feature, low=low, high=high, categories=categories)

        return replace(self, members=tuple(map(rounded, self.members)))

    def values(self, rows: Array) -> dict[str, tuple[Value, ...]]:
        """Each feature's value in each of `rows`, which is [row, input]."""
        return {each.name: tuple(map(each.value_of, rows[:, self.positions(each)])) for each in self.members}
