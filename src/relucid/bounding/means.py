"""What the computing of bounds may use."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple

from relucid.bounding.device import Device
from relucid.core.budget import Budget


class Means(NamedTuple):
    budget: Budget
    spare_cores: threading.Semaphore  # beyond the caller's own
    device: Device
    on_compile: Callable[[], None]

    @staticmethod
    def on_the_cpu(budget: Budget, cores: int = 1) -> Means:
        return Means(budget, threading.Semaphore(cores - 1), Device(), lambda: None)
