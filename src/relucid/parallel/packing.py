"""Pickling calls for other processes, so that a file, or anything large that many calls share, is sent once."""

from __future__ import annotations

import io
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from relucid.parallel.helpers import SharedArgument

_REMEMBERED_BYTES = 2**28  # past this, the part that was used longest ago is forgotten


@dataclass(eq=False)
class Parcel:
    """A shared part of a call: a pickled object, or with a `suffix` the contents of a file."""

    data: bytes
    suffix: str | None = None
    _opened: dict[int, object] = field(default_factory=dict)  # by thread

    def __reduce__(self) -> tuple[object, ...]:
        return Parcel, (self.data, self.suffix)

    @staticmethod
    def of(part: object) -> Parcel:
        return Parcel(cloudpickle.dumps(part))

    def opened(self, folder: str | None) -> object:
        """Each thread has a copy of its own, which keeps what it has loaded for as long as the parcel is kept."""
        thread = threading.get_ident()
        if thread not in self._opened:
            self._opened[thread] = pickle.loads(self.data) if self.suffix is None else self._as_file(folder)
        return self._opened[thread]

    def _as_file(self, folder: str | None) -> Path:
        with tempfile.NamedTemporaryFile(suffix=self.suffix, dir=folder, delete=False) as file:
            file.write(self.data)
        path = Path(file.name)
        weakref.finalize(self, path.unlink, missing_ok=True)
        return path


class Packer:
    """Takes the shared parts out of calls, and gives the same Parcel each time that it meets the same part."""

    def __init__(
        self,
        is_shared: Callable[[object], bool] = lambda part: isinstance(part, SharedArgument),
        make_parcel: Callable[[Any], Parcel] = Parcel.of,
    ) -> None:
        self._is_shared, self._make_parcel = is_shared, make_parcel
        self._parcels: dict[object, Parcel] = {}  # the one that was used last comes last
        self._bytes = 0

    def packed(self, call: object) -> tuple[bytes, list[Parcel]]:
        """The call without its shared parts, and those parts."""
        numbers: dict[object, int] = {}
        is_shared = self._is_shared

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, part: object) -> int | None:
                return numbers.setdefault(part, len(numbers)) if is_shared(part) else None

        stream = io.BytesIO()
        Pickler(stream, protocol=5).dump(call)
        parcels = [self._parcel(part) for part in numbers]
        while self._bytes > _REMEMBERED_BYTES and len(self._parcels) > len(parcels):
            oldest = next(iter(self._parcels))
            self._bytes -= len(self._parcels.pop(oldest).data)
        return stream.getvalue(), parcels

    def _parcel(self, part: object) -> Parcel:
        parcel = self._parcels.pop(part, None)
        if parcel is None:
            parcel = self._make_parcel(part)
            self._bytes += len(parcel.data)
        self._parcels[part] = parcel
        return parcel


def unpacked(call: bytes, parcels: Sequence[Parcel], folder: str | None = None) -> Any:
    """What `Packer.packed` was given. Files are put into `folder`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> object:
            return parcels[number].opened(folder)

    return Unpickler(io.BytesIO(call)).load()
