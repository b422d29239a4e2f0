"""Whether two operators, or two of their parts, are the same."""

from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from relucid.core.errors import Undecided
from relucid.core.rounding import Reals

_MOST_EXACT_CONSTANTS = 2**15  # that are worth comparing as fractions


def are_equal(a: Any, b: Any) -> bool:
    """Constants that were rounded must be equal exactly, and not just as floats."""
    if type(a) is not type(b):
        return False
    if isinstance(a, Reals):
        if not np.array_equal(a.value, b.value) or (a.error is None and b.error is None):
            return np.array_equal(a.value, b.value)
        try:
            return a.value.size <= _MOST_EXACT_CONSTANTS and np.array_equal(a.exact, b.exact)
        except Undecided:
            return False
    if is_dataclass(a):
        return all(are_equal(getattr(a, each.name), getattr(b, each.name)) for each in fields(a))
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(are_equal, a, b))
    return np.array_equal(a, b)
