"""What a cluster needs to know of relucid: how its workers get ready, and which parts of a call are sent once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import relucid
from relucid.api.loading import whole_contents
from relucid.bounding.folding import Layer
from relucid.core.errors import InputError
from relucid.formats.files import suffix
from relucid.parallel.cluster import SECONDS_TO_CONNECT, Cluster, cluster_at
from relucid.parallel.helpers import Hired, SharedArgument
from relucid.parallel.packing import Packer, Parcel

if TYPE_CHECKING:
    import distributed

_LARGE_BYTES = 2**16


def _prepare(version: str) -> None:
    if version != relucid.__version__:
        raise InputError(f"it has relucid {relucid.__version__}, not {version}")
    relucid.warmup()


def _is_shared(part: object) -> bool:
    is_model_in_memory = type(part) is bytes and len(part) > _LARGE_BYTES  # an array's data is not pickled as bytes
    return is_model_in_memory or isinstance(part, Path | SharedArgument | Layer)


def _make_parcel(part: object) -> Parcel:
    """The workers share no file system with the caller, so a Path stands for its file."""
    return Parcel(whole_contents(part), suffix(part)) if isinstance(part, Path) else Parcel.of(part)


def connected(
    scheduler: str | distributed.Client, seconds: float = SECONDS_TO_CONNECT
) -> AbstractContextManager[Cluster]:
    return cluster_at(scheduler, seconds, partial(_prepare, relucid.__version__), Packer(_is_shared, _make_parcel))


@contextmanager
def hired(scheduler: str | distributed.Client) -> Iterator[Hired]:
    """A cluster's workers as helpers of a search. There are none if the scheduler has gone since the query began."""
    with ExitStack() as cleanup:
        try:
            cluster = cleanup.enter_context(connected(scheduler))
        except InputError:
            yield None, lambda: 0
        else:
            yield cluster, cluster.size
