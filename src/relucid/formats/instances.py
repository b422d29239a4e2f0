"""VNN-COMP's instances.csv: rows of network, property and timeout, with paths relative to the file."""

import csv
import io
import math
import re
from dataclasses import dataclass
from pathlib import Path

from relucid.basics.errors import InputError, quoted
from relucid.formats.files import DECIMAL, PathLike, read_text, reading

_EXPECTED = "expected network,property,timeout separated by commas"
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
        rows = csv.reader(io.StringIO(read_text(path), newline=None), skipinitialspace=True)
        try:
            for row in rows:
                cells = [cell.strip() for cell in row]
                is_header = not instances and len(cells) > 1 and cells[1].lower() in ("property", "vnnlib")
                if any(cells) and not is_header:
                    instances.append(_instance(Path(path).parent, cells))
        except (InputError, csv.Error) as error:
            raise InputError(f"line {rows.line_num}: {error}") from None
        if not instances:
            raise InputError("it has no rows")
    return instances


def _instance(folder: Path, cells: list[str]) -> Instance:
    network, query, timeout, *extra = [*cells, "", ""]
    if not query or any(extra):
        raise InputError(_EXPECTED)
    if timeout and not (DECIMAL.fullmatch(timeout) and 0 < float(timeout) < math.inf):
        raise InputError(f"{quoted(timeout)} is not a number of seconds; {_EXPECTED}")
    return Instance(folder, network, query, float(timeout) if timeout else None)
