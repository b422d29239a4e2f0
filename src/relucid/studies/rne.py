"""RNE: the verification time that a reduction saves for each point of accuracy that it costs."""

import math
from collections.abc import Iterable

from relucid.core.errors import InputError


def _counted(times: Iterable[float | None], timeout: float | None) -> list[float]:
    limit = math.inf if timeout is None else timeout
    counted = [limit if seconds is None else min(seconds, limit) for seconds in times]
    if not all(0 <= seconds < math.inf for seconds in counted):
        raise InputError("a time is a number of seconds, or None for a time-out, which needs the timeout")
    return counted


def rne(
    original_seconds: Iterable[float | None],
    reduced_seconds: Iterable[float | None],
    original_accuracy: float,
    reduced_accuracy: float,
    *,
    timeout: float | None = None,
    samples: int = 10_000,
) -> float:
    """The mean seconds saved on a query, divided by the percentage points of accuracy lost. Higher is better.

    Args:
        original_seconds: The time of each query on the original network; None for a time-out.
        reduced_seconds: The same queries on the reduced network.
        original_accuracy: In percent, as is `reduced_accuracy`.
        timeout: The limit, which is what a time-out counts as.
        samples: The size of the test set. If accuracy does not fall, the loss is taken as one sample.
    """
    before, after = _counted(original_seconds, timeout), _counted(reduced_seconds, timeout)
    if len(before) != len(after) or not before:
        raise InputError(f"both networks need times for the same queries, and they have {len(before)} and {len(after)}")
    if not (0 <= original_accuracy <= 100 and 0 <= reduced_accuracy <= 100):
        raise InputError("an accuracy is a percentage, from 0 to 100")
    if samples < 1:
        raise InputError("the number of samples must be at least 1")
    loss = original_accuracy - reduced_accuracy
    return (math.fsum(before) - math.fsum(after)) / len(before) / (loss if loss > 0 else 100 / samples)
