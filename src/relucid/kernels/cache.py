"""Compiling with Numba, and keeping the result.

Numba's own cache falls short in three ways. It does not notice an edit to a callee in another file, so an upgrade
could run stale code. It uses a single folder, which it must be able to write to, so it ignores a cache that is baked
into a read-only image. And it imports the whole compiler before it loads anything, which takes longer than most
queries do.
"""

import hashlib
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core import caching, config, event

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they need no reference counts. There is no fastmath: the proofs count on NaN and inf.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@cache
def _fingerprint(file: str) -> str:
    """Of all that a kernel in this file may call. The checker's loops have a file outside of this package."""
    sources = b"".join(path.read_bytes() for path in sorted({*Path(__file__).parent.glob("*.py"), Path(file)}))
    return _digest(sources + numba.__version__.encode())


def _is_writable(folder: str) -> bool:
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def _private_temporary_folder() -> str | None:
    """A cache holds code, so a folder that anyone else could have written to will not do."""
    if os.name != "posix":
        return None
    try:
        folder = Path(tempfile.gettempdir(), f"relucid-kernels-{os.geteuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return None
    is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077
    return str(folder) if is_private else None


class _Folders:
    """Takes the place of Numba's one index file. Read-only folders are searched, up to the first that can be written.

    So a read-only cache serves the processor that it was made for, and any other compiles once, into a later folder.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name

    def _folders(self) -> Iterator[str]:
        places = [caching.UserProvidedCacheLocator] if config.CACHE_DIR else []
        for place in (*places, caching.InTreeCacheLocator, caching.UserWideCacheLocator):
            yield place(self._function, self._function.__code__.co_filename).get_cache_path()
        if last_resort := _private_temporary_folder():  # in a read-only container
            yield last_resort

    def _index(self, folder: str, key: Any) -> Any:
        """Each processor has its own, since two that share a folder could otherwise pick one name for their code."""
        _, processor, _ = key
        name, file = f"{self._name}.{_digest(repr(processor).encode())}", self._function.__code__.co_filename
        return caching.IndexDataCacheFile(folder, name, _fingerprint(file))

    def load(self, key: Any) -> Any:
        for folder in self._folders():
            with suppress(OSError):
                if (compiled := self._index(folder, key).load(key)) is not None:
                    return compiled
            if _is_writable(folder):
                break
        return None

    def save(self, key: Any, compiled: Any) -> None:
        if folder := next(filter(_is_writable, self._folders()), None):
            with suppress(OSError):  # a full disk costs time, not the verdict
                self._index(folder, key).save(key, compiled)


class _Locator(caching.InTreeCacheLocator):  # type: ignore[misc]
    """Names entries by all kernel sources. It leaves the choice of a folder to `_Folders`."""

    def get_disambiguator(self) -> str:
        return _fingerprint(self._py_file)

    def get_source_stamp(self) -> str:
        return _fingerprint(self._py_file)

    def ensure_cache_path(self) -> None:
        pass


class _Storage(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_Locator,)


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _Storage

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _Folders(function, self._impl.filename_base)

    def load_overload(self, signature: Any, context: Any) -> Any:
        return self._load_overload(signature, context)


def routine(function: Function) -> Function:
    """A function that only kernels call."""
    return numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)


def kernel(function: Function) -> Function:
    """A function that Python calls. It is compiled once and stored."""
    dispatcher = numba.njit(function, **_OPTIONS)
    with suppress(RuntimeError):  # it has no source file
        dispatcher._cache = _Cache(function)
    return dispatcher


@contextmanager
def announcing(on_compile: Callable[[], None]) -> Iterator[None]:
    """Within this, `on_compile` is called before the first kernel that is not in the cache is compiled."""
    due = [on_compile]

    class Listener(event.Listener):  # type: ignore[misc]
        def on_start(self, happening: Any) -> None:
            if due and isinstance(happening.data["dispatcher"]._cache, _Cache):
                due.pop()()

        def on_end(self, happening: Any) -> None:
            pass

    with event.install_listener("numba:compile", Listener()):
        yield
