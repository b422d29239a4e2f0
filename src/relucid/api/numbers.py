"""The numbers that callers give, checked and made exact."""

from __future__ import annotations

import math
from collections.abc import Sized
from decimal import Decimal
from fractions import Fraction

import numpy as np

from relucid.core.errors import InputError
from relucid.spec.formula import Number, checked, exact_number

DEFAULT_TOLERANCE = 1e-4
LARGEST_END = 1e60  # of the range, so that squared distances stay finite


def one_number(given: object, what: str) -> Number:
    """An array or a tensor with no axes stands for its one element."""
    number = np.asarray(given)[()] if getattr(given, "ndim", None) == 0 else given
    if not isinstance(number, int | float | Fraction | Decimal | np.integer | np.floating):
        raise InputError(f"{what} must be one number, not {type(given).__name__}")
    return number


def as_decimal(number: Number, what: str, least: float = -math.inf) -> Fraction:
    """A float stands for the decimal that was typed: 0.1 is a tenth."""
    number = one_number(number, what)
    if not least <= number < math.inf or number == -math.inf:
        needed = "a finite number and not negative" if least == 0 else "a finite number"
        raise InputError(f"{what} must be {needed}, not {number}")
    return checked(Fraction(str(number)) if isinstance(number, float | np.floating) else exact_number(number))


def checked_range(ends: tuple[Number, Number]) -> tuple[Fraction, Fraction]:
    if not isinstance(ends, Sized) or len(ends) != 2:
        raise InputError("the range (value_range) is two numbers: the least and the greatest value of any input")
    low, high = (as_decimal(end, "an end of the range") for end in ends)
    if max(-low, high) > LARGEST_END:
        raise InputError(f"the range (--range) must lie within {LARGEST_END:g} of zero")
    if low >= high:
        raise InputError("the range (--range) must go from a lower value to a higher one")
    return low, high


def checked_tolerance(tolerance: float, what: str = "tolerance") -> float:
    if not 0 < one_number(tolerance, f"the {what}") < math.inf:
        raise InputError(f"the {what} must be above 0, not {tolerance}")
    return tolerance
