"""The features file: TOML that gives each column's name, kind and range."""

from __future__ import annotations

import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from typing import get_args

import numpy as np

from relucid.core.errors import InputError, located, quoted
from relucid.formats.files import DECIMAL, PathLike, decimal_text, parse_number, read_text, reading
from relucid.spec.features import Feature, Features, Kind, Tolerance, Value, name_key
from relucid.spec.formula import ONE, ZERO

VERSION = 1
_KEYS = {"real": ("range",), "integer": ("range",), "category": ("values",), "one-hot": ("columns", "baseline")}
_PREAMBLE = """\
# The inputs of a network, in the order in which it takes them. A kind is real, integer, category or one-hot.
# A feature may also have a tolerance for robust and radius, such as tolerance = 2, "5%" or "any".
"""


def _number(given: object) -> Fraction:
    """A float stands for the decimal that was typed."""
    if isinstance(given, Fraction):
        return given
    if isinstance(given, bool) or not isinstance(given, int | float | Decimal | np.number):
        raise InputError(f"{quoted(str(given))} is not a number; write numbers without quotes")
    return parse_number(str(given))


def _list(given: object, what: str) -> list[object]:
    if not isinstance(given, list | tuple | np.ndarray) or not len(given):
        raise InputError(f"{what} must be a list in square brackets, with something in it")
    return list(given)


def _names(given: object, what: str) -> tuple[str, ...]:
    names = _list(given, what)
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError(f"{what} must be names in quotes")
    return tuple(map(str, names))


def _refuse_repeats(names: Iterable[str], what: str) -> None:
    for name, count in Counter(map(name_key, names)).items():
        if count > 1:
            raise InputError(f"{count} {what} are named {quoted(name)}")


def _refuse_others(entry: Mapping[str, object], keys: Sequence[str]) -> None:
    for key in entry:
        if key not in keys:
            raise InputError(f"{quoted(str(key))} means nothing here; the keys are {', '.join(keys)}")


def parse_tolerance(given: object) -> Tolerance:
    """A number, a percentage of the feature's value, or "any"."""
    if isinstance(given, str):
        text = given.strip().casefold()
        if text == "any":
            return Tolerance(None)
        digits, is_relative = text.removesuffix("%").strip(), text.endswith("%")
        if not DECIMAL.fullmatch(digits):
            raise InputError(f"a tolerance is a number, a percentage such as 5%, or any; not {quoted(given)}")
        amount = parse_number(digits) / (100 if is_relative else 1)
    else:
        amount, is_relative = _number(given), False
    if amount < 0:
        raise InputError("a tolerance must not be negative")
    return Tolerance(amount, is_relative)


def _range(given: object, kind: str) -> tuple[Fraction, Fraction]:
    ends = list(map(_number, _list(given, "its range")))
    if len(ends) != 2 or ends[0] > ends[1]:
        raise InputError("its range is [least, greatest], with decimal points and not commas")
    if kind == "integer" and any(end.denominator != 1 for end in ends):
        raise InputError("it is an integer, so the ends of its range must be whole")
    return ends[0], ends[1]


def plain_number(number: Fraction) -> int | float:
    return int(number) if number.denominator == 1 else float(number)


def _categories(given: object) -> dict[Value, tuple[Fraction, ...]]:
    """From a list of codes, a list of words whose codes count from 0, or a table of words and codes."""
    names: Sequence[Value]
    if isinstance(given, Mapping) and given:
        names, codes = list(map(str, given)), list(map(_number, given.values()))
    elif all(isinstance(value, str) for value in _list(given, "its values")):
        names = _names(given, "its values")
        codes = list(map(Fraction, range(len(names))))
    else:
        codes = list(map(_number, _list(given, "its values")))
        names = list(map(plain_number, codes))
    if len(set(codes)) < len(codes) or len(set(names)) < len(names):
        raise InputError("one of its values is there twice")
    return {name: (code,) for name, code in zip(names, codes, strict=True)}


def one_hot(name: str, columns: tuple[str, ...], baseline: str | None, tolerance: Tolerance | None = None) -> Feature:
    """A category is named after its column, less the group's name in front. `baseline` is the one with no column."""
    names = [re.sub(rf"^{re.escape(name)}[\W_]+(?=.)", "", column, flags=re.IGNORECASE) for column in columns]
    names += [] if baseline is None else [baseline]
    _refuse_repeats(names, "of its categories")
    rows = (tuple(ONE if own == other else ZERO for other in range(len(columns))) for own in range(len(names)))
    return Feature(name, "one-hot", columns, ZERO, ONE, dict(zip(names, rows, strict=True)), tolerance)


def _feature(name: str, entry: object) -> Feature:
    if not isinstance(entry, Mapping):
        raise InputError('it must be a table, such as { kind = "real", range = [0, 1] }')
    kind = str(entry.get("kind", "real")).strip().casefold().replace("_", "-")
    if kind not in _KEYS:
        raise InputError(f"its kind is one of {', '.join(get_args(Kind))}, not {quoted(kind)}")
    _refuse_others(entry, ("kind", *_KEYS[kind], "tolerance"))
    if _KEYS[kind][0] not in entry:
        raise InputError(f"it is of the kind {kind}, so it needs its {_KEYS[kind][0]}")
    tolerance = parse_tolerance(entry["tolerance"]) if "tolerance" in entry else None
    if kind == "one-hot":
        baseline = str(entry["baseline"]) if "baseline" in entry else None
        return one_hot(name, _names(entry["columns"], "its columns"), baseline, tolerance)
    if kind == "category":
        categories = _categories(entry["values"])
        (low,), (high,) = min(categories.values()), max(categories.values())
        return Feature(name, "category", (name,), low, high, categories, tolerance)
    ends = _range(entry["range"], kind)
    return Feature(name, "integer" if kind == "integer" else "real", (name,), *ends, tolerance=tolerance)


def features_of(entries: object, order: object = None) -> Features:
    """From a file's table of features, and its list of the inputs if it has one."""
    if not isinstance(entries, Mapping) or not entries:
        raise InputError("it has no feature; list them under [features]")
    members = []
    for name, entry in entries.items():
        with located(f"feature {quoted(str(name))}"):
            members.append(_feature(str(name), entry))
    columns = tuple(column for feature in members for column in feature.columns)
    groups = [feature.name for feature in members if feature.kind == "one-hot"]
    _refuse_repeats([*columns, *groups], "features or columns")
    if order is not None and sorted(_names(order, "inputs")) != sorted(columns):
        raise InputError("inputs must list each of the features' columns just once")
    return Features(tuple(members), columns if order is None else _names(order, "inputs"))


def read_features(path: PathLike) -> Features:
    with reading(path):
        try:
            document = tomllib.loads("\n".join(re.split(r"\r\n?|\n", read_text(path))), parse_float=Decimal)
        except InvalidOperation:
            raise InputError("a number is beyond the range of float64") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"it is not TOML, as a features file is: {error}") from None
        if "version" not in document:
            raise InputError(f"a features file begins with version = {VERSION}")
        if str(document["version"]) != str(VERSION):
            raise InputError(f"it is of version {document['version']!r}, and this release reads version {VERSION}")
        _refuse_others(document, ("version", "inputs", "features"))
        return replace(features_of(document.get("features"), document.get("inputs")), source=os.fspath(path))


def _as_toml(value: object) -> str:
    if isinstance(value, Fraction):
        return decimal_text(value).removesuffix(".0")
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_as_key(key)} = {_as_toml(each)}" for key, each in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_toml, value))}]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")


def _as_key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _as_toml(name)


def _entry(feature: Feature) -> dict[str, object]:
    entry: dict[str, object] = {"kind": feature.kind}
    codes = {name: row[0] for name, row in feature.categories.items()}
    if feature.kind == "one-hot":
        entry["columns"] = feature.columns
        if len(codes) > len(feature.columns):
            entry["baseline"] = list(codes)[-1]
    elif feature.kind == "category":
        entry["values"] = codes if all(isinstance(name, str) for name in codes) else list(codes.values())
    else:
        entry["range"] = feature.low, feature.high
    if (tolerance := feature.tolerance) and tolerance.amount is None:
        entry["tolerance"] = "any"
    elif tolerance and tolerance.amount is not None:
        entry["tolerance"] = f"{_as_toml(100 * tolerance.amount)}%" if tolerance.is_relative else tolerance.amount
    return entry


def features_text(features: Features) -> str:
    lines = [f"{_PREAMBLE}version = {VERSION}"]
    if features.columns != tuple(column for feature in features.members for column in feature.columns):
        lines.append(f"inputs = {_as_toml(features.columns)}")
    entries = (f"{_as_key(feature.name)} = {_as_toml(_entry(feature))}" for feature in features.members)
    return "\n".join([*lines, "", "[features]", *entries, ""])
