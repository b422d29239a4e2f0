"""Spreading short tasks over the spare cores, for work that spends its time in compiled loops."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, TypeVar

import numpy as np

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

_TURN_SECONDS = 0.05


def thread_pools() -> ThreadpoolController:
    """Those of BLAS and OpenMP."""
    return _thread_pools_among(len(sys.modules))


@lru_cache(maxsize=1)
def _thread_pools_among(modules: int) -> ThreadpoolController:
    """Finding them takes longer than an easy query, so it is done again only if more `modules` have been imported."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def on_spare_threads(
    work: Callable[[Item], None],
    items: Iterable[Item],
    spare_cores: threading.Semaphore,
    most_threads: int,
    turn_seconds: float = _TURN_SECONDS,
) -> Iterator[None]:
    """Do `work` on each item, and yield every moment. No thread outlives a turn, so the caller may stop at any time."""
    waiting, errors = deque(items), list[BaseException]()

    def take_turn(until: float) -> None:
        with np.errstate(all="ignore"):
            while not errors and time.monotonic() < until:
                try:
                    item = waiting.popleft()
                except IndexError:
                    return
                work(item)

    def assist(until: float) -> None:
        try:
            take_turn(until)
        except BaseException as error:
            errors.append(error)
        finally:
            spare_cores.release()

    while waiting:
        until, helpers = time.monotonic() + turn_seconds, list[threading.Thread]()
        try:
            for _ in range(min(len(waiting), most_threads) - 1):
                if spare_cores.acquire(blocking=False):
                    helpers.append(threading.Thread(target=assist, args=(until,), daemon=True))
                    helpers[-1].start()
            take_turn(until)
        finally:
            for helper in helpers:
                helper.join()
        if errors:
            raise errors[0]
        yield


def side_by_side(
    work: Callable[[Item], Outcome], items: Sequence[Item], spare_cores: threading.Semaphore, most_threads: int
) -> list[Outcome]:
    """What `work` gives for each item, in their order. It must watch the deadline itself."""
    outcomes: dict[int, Outcome] = {}

    def keep(place: int) -> None:
        outcomes[place] = work(items[place])

    deque(on_spare_threads(keep, range(len(items)), spare_cores, most_threads, math.inf), maxlen=0)
    return [outcomes[place] for place in range(len(items))]
