"""Numbers in six digits, rounded so that the text claims no more than was shown."""

import decimal


def text_down(number: float) -> str:
    return f"{float(decimal.Context(6, decimal.ROUND_FLOOR).create_decimal(number)) + 0.0:g}"


def text_up(number: float) -> str:
    return f"{0.0 - float(text_down(-number)):g}"
