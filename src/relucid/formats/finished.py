"""The answers of a batch that has not ended, in a hidden folder beside its results file.

Each is a JSON file, written whole and named by a digest of everything that the answer depends on.
"""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import asdict
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from relucid.core.errors import InputError
from relucid.core.result import Assignment, Result, Witness
from relucid.formats.files import PathLike, make_folder, write_whole

FORMAT_VERSION = 2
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


def _result(fields: dict[str, Any]) -> Result:
    if witness := fields["witness"]:
        declared = {name: Assignment(**each) for name, each in witness["declared"].items()}
        witness = Witness(**witness | {"declared": declared})
    return Result(**fields | {"witness": witness})


class Finished:
    """It only saves time, so what cannot be written or read is left out, and that row is run again."""

    def __init__(self, results: PathLike) -> None:
        self._results = Path(os.path.realpath(results))
        self._folder = self._results.with_name(f".{self._results.name}.resume")
        if not self._results.is_file():  # deleting it is the way to start afresh
            self.discard()

    def _path(self, key: str, version: int = FORMAT_VERSION) -> Path:
        return self._folder / f"{key}.v{version}.json"

    def _read(self, key: str, version: int) -> Result | None:
        with suppress(OSError, ValueError, TypeError, LookupError, AttributeError):
            return _result(json.loads(self._path(key, version).read_bytes(), object_hook=_decoded))
        return None

    def get(self, key: str) -> Result | None:
        if (result := self._read(key, FORMAT_VERSION)) is not None:
            return result
        old = self._read(key, 1)
        if old is not None and old.verdict == "unsat" and old.arithmetic in _UNSOUND_IN_VERSION_1:
            return None
        return old

    def put(self, key: str, result: Result) -> None:
        if self._results.is_file():
            with suppress(InputError):
                make_folder(self._folder)
                write_whole(self._path(key), json.dumps(asdict(result), default=_encoded).encode())

    def discard(self) -> None:
        with suppress(OSError):
            for path in self._folder.glob("*.v*.json*"):
                path.unlink()
            self._folder.rmdir()
