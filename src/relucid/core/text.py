"""Numbers as text."""

import decimal
import math
from typing import SupportsFloat


def short(number: float) -> str:
    """Three digits, or all those before the point."""
    return f"{number:.3g}" if abs(number) < 100 or not math.isfinite(number) else f"{number:.0f}"


def text_down(number: float) -> str:
    """Six digits, rounded so that a lower bound stays one."""
    return f"{float(decimal.Context(6, decimal.ROUND_FLOOR).create_decimal(number)) + 0.0:g}"


def text_up(number: float) -> str:
    return f"{0.0 - float(text_down(-number)):g}"


def in_full(number: SupportsFloat) -> str:
    """A limit that a verdict is about. Cutting its digits could make the sentence false."""
    return str(float(number)).removesuffix(".0")
