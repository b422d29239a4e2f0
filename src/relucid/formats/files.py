"""Bytes, text and numbers, in and out of files that may be gzipped."""

import gzip
import hashlib
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Context, Decimal
from fractions import Fraction
from pathlib import Path
from typing import TypeAlias

from relucid.basics.errors import InputError, located, quoted
from relucid.basics.limits import MAX_DIGITS, MAX_EXPONENT, MAX_TEXT_BYTES
from relucid.model.formula import checked

PathLike: TypeAlias = str | os.PathLike[str]

DECIMAL = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE]([+-]?[0-9]+))?")
_CHUNK_BYTES = 2**22
_REPEATING_DIGITS = 40
_PICTURE_TYPES = ("png", "pdf", "svg", "jpg", "jpeg")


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
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(getattr(error, "strerror", None) or str(error)) from None


def read_bytes(path: PathLike, limit: int) -> bytes:
    chunks: list[bytes] = []
    with (gzip.open if os.fspath(path).lower().endswith(".gz") else open)(path, "rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            chunks.append(chunk)
            if sum(map(len, chunks)) > limit:
                raise InputError(f"larger than the limit of {round(limit / 2**20)} MiB")
    return b"".join(chunks)


def read_text(path: PathLike) -> str:
    return read_bytes(path, MAX_TEXT_BYTES).decode("utf-8-sig")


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


def decimal_text(number: Fraction) -> str:
    """A decimal with no exponent: exact if it ends, and otherwise far closer than float64 can tell."""
    places = number.denominator.bit_length()
    ends = pow(10, places, number.denominator) == 0
    context = Context(prec=number.numerator.bit_length() + places if ends else _REPEATING_DIGITS)
    text = f"{context.divide(number.numerator, number.denominator):f}"
    return text if "." in text else text + ".0"


def check_not_an_input(path: PathLike, inputs: Iterable[object]) -> None:
    sources = (one for each in inputs for one in (each.values() if isinstance(each, Mapping) else [each]))
    files = (Path(each) for each in sources if isinstance(each, str | os.PathLike))
    if Path(path).is_file() and any(file.exists() and file.samefile(path) for file in files):
        raise InputError(f"{path}: this is one of the inputs, so it is not overwritten")


def picture_type(path: PathLike, inputs: Iterable[object]) -> str:
    """Check where a picture is to go, before the work of making it."""
    check_not_an_input(path, inputs)
    if suffix(path)[1:] not in _PICTURE_TYPES:
        raise InputError(f"{path}: a picture's name must end in one of .{', .'.join(_PICTURE_TYPES)}")
    return suffix(path)[1:]


def make_folder(path: PathLike) -> Path:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot be made: {error.strerror}") from None
    return Path(path)


def write_whole(path: PathLike, content: bytes) -> None:
    """Write a file so that a failure leaves no half of it, and no damage to one that was there."""
    target = Path(os.path.realpath(path))
    content = gzip.compress(content) if target.suffix.lower() == ".gz" else content
    partial = target.with_name(f".{target.name}.{os.getpid()}.part")
    try:
        if Path(path).exists() and not Path(path).is_file():  # a device or a pipe, such as /dev/stdout
            Path(path).write_bytes(content)
            return
        try:
            partial.write_bytes(content)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None
