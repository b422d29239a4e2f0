"""Writing files, so that no input is replaced and no output is left half written."""

import gzip
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from relucid.core.errors import InputError
from relucid.formats.files import PathLike, is_packed, suffix

_PICTURE_TYPES = ("png", "pdf", "svg", "jpg", "jpeg")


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


def _as_stored(path: PathLike, content: bytes) -> bytes:
    return gzip.compress(content) if is_packed(path) else content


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
