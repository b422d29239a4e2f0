"""Reading bytes and text from files that may be gzipped, and numbers as decimal text."""

import gzip
import hashlib
import io
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Context, Decimal
from fractions import Fraction
from pathlib import Path
from typing import TypeAlias

import webencodings

from relucid.core.errors import InputError, located, quoted
from relucid.core.limits import MAX_DIGITS, MAX_EXPONENT, MAX_TEXT_BYTES
from relucid.spec.formula import checked

PathLike: TypeAlias = str | os.PathLike[str]

DECIMAL = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE]([+-]?[0-9]+))?")
_CHUNK_BYTES = 2**22
_REPEATING_DIGITS = 40


def suffix(path: PathLike) -> str:
    """The file's extension in lower case, not counting `.gz`."""
    return Path(os.fspath(path).lower().removesuffix(".gz")).suffix


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Whatever is wrong with a file becomes an InputError that names it."""
    with located(os.fspath(path)):
        try:
            yield
        except UnicodeDecodeError:
            raise InputError("not UTF-8 text") from None
        except MemoryError:
            raise InputError("there is not enough memory to read it") from None
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(getattr(error, "strerror", None) or str(error)) from None


def is_packed(path: PathLike) -> bool:
    return os.fspath(path).lower().endswith(".gz")


def read_bytes(path: PathLike, limit: int) -> bytes:
    is_gzip, content = is_packed(path), io.BytesIO()
    size = 0 if is_gzip else os.path.getsize(path)  # a pipe's is 0 too
    with (gzip.open if is_gzip else open)(path, "rb") as file:
        while size <= limit and (chunk := file.read(_CHUNK_BYTES)):
            content.write(chunk)
            size = content.tell()
    if size > limit:
        raise InputError(f"larger than the limit of {round(limit / 2**20)} MiB")
    return content.getvalue()


def read_text(path: PathLike) -> str:
    """UTF-8, or UTF-16 with its mark. Other bytes are spelt as escapes, so that a comment may be in any encoding."""
    return webencodings.decode(read_bytes(path, MAX_TEXT_BYTES), "utf-8", errors="backslashreplace")[0]


def digest(*parts: bytes, digits: int = 12) -> str:
    """Short, and enough to notice that something has changed."""
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:digits]


def parse_number(text: str) -> Fraction:
    """The exact value of a decimal."""
    if len(text) > MAX_DIGITS:
        raise InputError(f"a number has more than {MAX_DIGITS} digits")
    match = DECIMAL.fullmatch(text)
    if not match:
        raise InputError(f"{quoted(text)} is not a number")
    if match[1] and abs(int(match[1])) > MAX_EXPONENT:
        raise InputError(f"{quoted(text)} is beyond the range of float64")
    return checked(Fraction(*Decimal(text).as_integer_ratio()))


def has_finite_decimal(number: Fraction) -> bool:
    return pow(10, number.denominator.bit_length(), number.denominator) == 0


def decimal_text(number: Fraction) -> str:
    """A decimal with no exponent: exact if it ends, and otherwise far closer than float64 can tell."""
    digits = number.numerator.bit_length() + number.denominator.bit_length()
    context = Context(prec=digits if has_finite_decimal(number) else _REPEATING_DIGITS)
    text = f"{context.divide(number.numerator, number.denominator):f}"
    return text if "." in text else text + ".0"
