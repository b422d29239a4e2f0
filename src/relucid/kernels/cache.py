"""Compiling with Numba, and keeping the result.

Numba's own cache falls short in three ways. It does not notice an edit to a callee in another file, so an upgrade
could run stale code. It ignores a cache that it cannot write to, such as one baked into a read-only image. And it
imports the whole compiler before it loads anything, which takes longer than most queries do.
"""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core import caching

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they need no reference counts. There is no fastmath: the proofs count on NaN and inf.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


@cache
def _fingerprint() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources + numba.__version__.encode()).hexdigest()[:16]


class _Locator:
    """Mixed into Numba's locators: entries are named by all kernel sources, and a finished one may be read-only."""

    get_cache_path: Callable[[], str]

    def get_disambiguator(self) -> str:
        return _fingerprint()

    def get_source_stamp(self) -> str:
        return _fingerprint()

    def ensure_cache_path(self) -> None:
        if not any(os.access(path, os.R_OK) for path in Path(self.get_cache_path()).glob(f"*{_fingerprint()}*.nbi")):
            super().ensure_cache_path()  # type: ignore[misc]


class _Storage(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = tuple(
        type(place.__name__, (_Locator, place), {})
        for place in (caching.UserProvidedCacheLocator, caching.InTreeCacheLocator, caching.UserWideCacheLocator)
    )


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _Storage

    def load_overload(self, signature: Any, context: Any) -> Any:
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # a full or read-only disk costs time, not the verdict
            super().save_overload(signature, compiled)


def routine(function: Function) -> Function:
    """A function that only kernels call."""
    return numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)


def kernel(function: Function) -> Function:
    """A function that Python calls. It is compiled once and stored."""
    dispatcher = numba.njit(function, **_OPTIONS)
    with suppress(RuntimeError):  # there is no folder to store it in
        dispatcher._cache = _Cache(function)
    return dispatcher
