"""Bytes, text and numbers, in and out of files that may be gzipped."""

import gzip
import hashlib
import io
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from decimal import Context, Decimal
from fractions import Fraction
from functools import partial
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
        except MemoryError:
            raise InputError("there is not enough memory to read it") from None
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(getattr(error, "strerror", None) or str(error)) from None


def read_bytes(path: PathLike, limit: int) -> bytes:
    is_packed, content = _is_packed(path), io.BytesIO()
    size = 0 if is_packed else os.path.getsize(path)  # a pipe's is 0 too
    with (gzip.open if is_packed else open)(path, "rb") as file:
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


def check_not_an_input(path: PathLike, inputs: Iterable[object]) -> None:
    """Nor may it hold the external weights of a model among them."""
    if not os.path.isfile(path):
        return
    sources = (one for each in inputs for one in (each.values() if isinstance(each, Mapping) else [each]))
    files = {Path(each) for each in sources if isinstance(each, str | os.PathLike) and os.path.isfile(each)}
    for model in [file for file in files if suffix(file) == ".onnx"]:
        if Path(path).resolve().is_relative_to(model.parent.resolve()):
            from relucid.formats.onnx.weights import external_files

            files.update(filter(os.path.isfile, external_files(model)))
    if any(file.samefile(path) for file in files):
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


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None


def _is_stream(path: PathLike) -> bool:
    """A device or a pipe, or standard output wherever it leads. It can only be added to."""
    is_descriptor = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/"))
    return is_descriptor or (os.path.exists(path) and not os.path.isfile(path))


def _is_packed(path: PathLike) -> bool:
    return os.fspath(path).lower().endswith(".gz")


def _as_stored(path: PathLike, content: bytes) -> bytes:
    return gzip.compress(content) if _is_packed(path) else content


def write_whole(path: PathLike, content: bytes) -> None:
    """Write a file so that a failure leaves no half of it, and no damage to one that was there."""
    write_together({Path(path): content})


def write_together(files: Mapping[Path, bytes]) -> None:
    """The same for files that belong together: none is replaced until all are written."""
    drafts: dict[Path, Path] = {}
    try:
        for path, content in files.items():
            with writing(path):
                if _is_stream(path):
                    append_whole(path, content)
                    continue
                drafts[path] = Path(os.path.realpath(path)).with_name(f".{path.name[-50:]}.{os.urandom(4).hex()}.part")
                drafts[path].write_bytes(_as_stored(path, content))
                with suppress(OSError):  # it may be new, or on a file system without permissions
                    drafts[path].chmod(path.stat().st_mode)
        for path, draft in drafts.items():
            with writing(path):
                draft.replace(os.path.realpath(path))
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()


def append_whole(path: PathLike, content: bytes) -> None:
    """Add to a file, which a failure leaves as it was."""
    with writing(path):
        size = os.path.getsize(path)
        try:
            with open(path, "ab") as file:
                file.write(_as_stored(path, content))
        except OSError:
            with suppress(OSError):
                os.truncate(path, size)
            raise


@contextmanager
def growing(path: PathLike, start: bytes) -> Iterator[Callable[[bytes], None]]:
    """Begin a file afresh, and give a function that adds to it."""
    with ExitStack() as cleanup:
        if _is_stream(path):
            with writing(path):
                cleanup.enter_context(open(path, "ab"))  # a pipe's reader leaves once nobody has it open
        write_whole(path, start)
        yield partial(append_whole, path)
