"""VNN-COMP's instances.csv: rows of network, property and timeout, with paths relative to the file."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from relucid.core.errors import InputError, located, quoted
from relucid.formats.files import PathLike, reading
from relucid.formats.tables import Notation, TableLine, notation_of, read_table

_EXPECTED = "expected network,property,timeout"
_FILE = re.compile(r"\.(?:onnx|nnet|rlv|vnnlib)\b", re.IGNORECASE)
_TEXT = r"""\s*('[^']+'|"[^"]+")\s*"""
_NAMED = rf"\({_TEXT},{_TEXT}\)"
_NAMED_LIST = re.compile(rf"\[\s*(?:{_NAMED}\s*+,?\s*+)+\]")


@dataclass(frozen=True)
class Instance:
    """The names are as the file spells them. `network` is empty for a .rlv query."""

    folder: Path
    network: str
    property: str
    timeout: float | None


def models_of(cell: str, folder: Path = Path()) -> Path | dict[str, Path] | None:
    """The network column: nothing, a path, or a list of names and paths such as [('f', 'a.onnx'), ('g', 'b.onnx')]."""
    if _NAMED_LIST.fullmatch(cell):
        return {name[1:-1]: folder / path[1:-1] for name, path in re.findall(_NAMED, cell)}
    return folder / cell if cell else None


def read_instances(path: PathLike) -> list[Instance]:
    instances: list[Instance] = []
    with reading(path):
        table = read_table(path)
        lines = _below_header(list(table))
        timeouts = (TableLine(number, cells[2:3]) for number, cells in lines)
        notation = notation_of(timeouts, table.delimiter, "write it with another number of digits after the mark")
        for number, cells in lines:
            with located(f"line {number}"):
                instances.append(_instance(Path(path).parent, cells, notation))
        if not instances:
            raise InputError("it has no rows")
    return instances


def _below_header(lines: list[TableLine]) -> list[TableLine]:
    """The header may be left out. Titles may come first: lines of one cell that name no network and no query."""
    for position, (_, cells) in enumerate(lines):
        if len(cells) > 1:
            if cells[1].lower() in ("property", "vnnlib"):
                return lines[position + 1 :]
            return lines if any(_FILE.search(line.cells[0]) for line in lines[:position]) else lines[position:]
    return lines


def _instance(folder: Path, cells: list[str], notation: Notation) -> Instance:
    network, query, timeout, *extra = [*cells, "", ""]
    if not query or any(extra):
        raise InputError(_EXPECTED)
    if timeout and not (notation.spells(timeout) and 0 < float(notation.plain(timeout)) < math.inf):
        raise InputError(f"{quoted(timeout)} is not a number of seconds; {_EXPECTED}")
    return Instance(folder, network, query, float(notation.plain(timeout)) if timeout else None)
