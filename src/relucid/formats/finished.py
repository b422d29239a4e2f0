"""The answers of a batch that has not ended, in a hidden folder beside its results file.

They are the rows of a Journal: a digest of everything that the answer depends on, then the answer as JSON. Earlier
releases wrote a JSON file for each answer instead, and those are still read.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from fractions import Fraction
from pathlib import Path
from typing import Any, get_args

import numpy as np

from relucid.core.errors import InputError
from relucid.core.limits import MAX_TEXT_BYTES
from relucid.core.result import Assignment, Result, Verdict, Witness
from relucid.formats.files import PathLike
from relucid.formats.journal import MORE_CELLS, Journal
from relucid.formats.outputs import make_folder

FORMAT_VERSION = 3
_COLUMNS = "key", "format_version", "answer"
_LONGEST_CELL = 100_000  # Python reads none that is much longer, so a long answer goes on in further cells
# Version 1 has the same fields, but relucid 0.2.0 wrote it, whose `unsat` was sometimes false in these arithmetics.
_UNSOUND_IN_VERSION_1 = ("quantized", "float64")


def _encoded(value: object) -> object:
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.name, "shape": value.shape, "flat": value.ravel().tolist()}
    if isinstance(value, Fraction):
        return {"ratio": list(map(hex, value.as_integer_ratio()))}  # Python limits the digits of a decimal
    assert isinstance(value, np.generic)
    return value.item()


def _decoded(fields: dict[str, Any]) -> object:
    if fields.keys() == {"dtype", "shape", "flat"}:
        return np.array(fields["flat"], fields["dtype"]).reshape(fields["shape"])
    if isinstance(fields.get("ratio"), list):
        return Fraction(*(int(part, 16) for part in fields["ratio"]))
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


def _result(text: str) -> Result | None:
    """None if the text is damaged."""
    with suppress(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError):
        fields = json.loads(text, object_hook=_decoded)
        if fields["verdict"] not in get_args(Verdict):
            return None
        if witness := fields["witness"]:
            declared = {name: Assignment(**each) for name, each in witness["declared"].items()}
            witness = Witness(**witness | {"declared": declared})
        return Result(**fields | {"witness": witness})
    return None


def _row(key: str, answer: str) -> list[object]:
    pieces = [answer[start : start + _LONGEST_CELL] for start in range(0, len(answer), _LONGEST_CELL)]
    return [key, FORMAT_VERSION, *pieces]


def _key_and_answer(cells: Mapping[str, str]) -> tuple[str, str]:
    is_readable = cells["format_version"] == str(FORMAT_VERSION)
    return cells["key"], "".join([cells["answer"], *cells.get(MORE_CELLS, ())]) if is_readable else ""


class Finished:
    """It only saves time, so what cannot be written or read is left out, and that row is run again."""

    def __init__(self, results: PathLike) -> None:
        self._results = Path(os.path.realpath(results))
        self._folder = self._results.with_name(f".{self._results.name}.resume")
        self._journal = Journal(self._folder / "answers.csv", _COLUMNS, "a batch", "delete it")
        self._earlier: dict[str, str] = {}  # JSON, by key
        if not self._results.is_file():  # deleting it is the way to start afresh
            self.discard()
        self.was_cut_short = os.path.isdir(self._folder)
        with suppress(InputError, OSError):
            self._earlier = {key: answer for key, answer in self._journal.read(_key_and_answer) if answer}

    def get(self, key: str) -> Result | None:
        if key in self._earlier:
            return _result(self._earlier[key])
        if (result := self._from_own_file(key, version=2)) is not None:
            return result
        old = self._from_own_file(key, version=1)
        if old is not None and old.verdict == "unsat" and old.arithmetic in _UNSOUND_IN_VERSION_1:
            return None
        return old

    def _from_own_file(self, key: str, version: int) -> Result | None:
        with suppress(OSError, ValueError):
            return _result((self._folder / f"{key}.v{version}.json").read_text(encoding="utf-8"))
        return None

    def begin(self) -> None:
        """Call this once the results file is open. Rewriting the journal ends a last line that was cut short."""
        if self._results.is_file():
            with suppress(InputError):
                make_folder(self._folder)
                self._journal.rewrite(_row(key, answer) for key, answer in self._earlier.items())

    def put(self, key: str, result: Result) -> None:
        answer = json.dumps(asdict(result), default=_encoded)
        with suppress(InputError, OSError):
            # A journal past the limit could not be read at all. CSV's quoting at most doubles a text.
            if self._journal.path.stat().st_size + 2 * len(answer) < MAX_TEXT_BYTES:
                self._journal.append(_row(key, answer))

    def discard(self) -> None:
        with suppress(OSError):
            for path in (*self._folder.glob("*answers.csv*"), *self._folder.glob("*.v*.json*")):
                path.unlink()
            self._folder.rmdir()
