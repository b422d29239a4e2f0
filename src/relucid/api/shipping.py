"""Packing calls for other machines, so that a file, or anything large that many calls share, travels once."""

from __future__ import annotations

import io
import pickle
import tempfile
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from relucid.api.loading import whole_contents
from relucid.bounding.folding import Layer
from relucid.formats.files import suffix
from relucid.parallel.helpers import SharedArgument

_LARGE_BYTES = 2**16
_REMEMBERED_BYTES = 2**28  # past this, the cluster forgets what was used longest ago


@dataclass(eq=False)
class Crate:
    """A pickled object, or with a `file_type` the contents of a file."""

    data: bytes
    file_type: str | None = None

    def __post_init__(self) -> None:
        self._opened: dict[int, object] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Crate, (self.data, self.file_type)

    def opened(self, folder: str) -> object:
        """Each thread has a copy of its own, which keeps what it has loaded for as long as the crate is kept."""
        if (thread := threading.get_ident()) not in self._opened:
            self._opened[thread] = pickle.loads(self.data) if self.file_type is None else self._file(folder)
        return self._opened[thread]

    def _file(self, folder: str) -> Path:
        with tempfile.NamedTemporaryFile(suffix=self.file_type, dir=folder, delete=False) as file:
            file.write(self.data)
        weakref.finalize(self, (path := Path(file.name)).unlink, missing_ok=True)
        return path


@dataclass(eq=False)
class Cargo:
    crate: Crate
    handle: Any = None  # the cluster's name for it, once it is sent


class Shipper:
    def __init__(self) -> None:
        self._known: dict[object, Cargo] = {}
        self._bytes = 0

    def packed(self, call: object) -> tuple[bytes, list[Cargo]]:
        """The call without its shared parts, and those parts."""
        parts: dict[object, int] = {}

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, part: object) -> int | None:
                is_shared = isinstance(part, Path | SharedArgument | Layer) or (
                    type(part) is bytes and len(part) > _LARGE_BYTES
                )
                return parts.setdefault(part, len(parts)) if is_shared else None

        # With protocol 5, an array's data is no `bytes`, so only models in memory are kept as such.
        Pickler(stream := io.BytesIO(), protocol=5).dump(call)
        cargo = list(map(self._cargo, parts))
        while self._bytes > _REMEMBERED_BYTES and len(self._known) > len(cargo):
            self._bytes -= len(self._known.pop(next(iter(self._known))).crate.data)
        return stream.getvalue(), cargo

    def _cargo(self, part: object) -> Cargo:
        if not (cargo := self._known.pop(part, None)):
            cargo = Cargo(
                Crate(whole_contents(part), suffix(part)) if isinstance(part, Path) else Crate(cloudpickle.dumps(part))
            )
            self._bytes += len(cargo.crate.data)
        self._known[part] = cargo
        return cargo


def unpacked(call: bytes, crates: Sequence[Crate], folder: str) -> Any:
    """Files are put into `folder`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> object:
            return crates[number].opened(folder)

    return Unpickler(io.BytesIO(call)).load()
