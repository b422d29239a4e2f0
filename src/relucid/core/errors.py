"""The ways in which a query ends without a verdict."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad or unsupported input. The message is one line that names the place and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))


class OpenDimensions(InputError):
    """A model's file leaves the size of an input open, and nothing has settled it."""


class Unbounded(InputError):
    def __init__(self, index: int, side: str, name: str | None = None, remark: str = "") -> None:
        self.cause = f"input {name or f'X_{index}'} has no {side} bound{remark}"  # without the file's name
        super().__init__(self.cause)
        self.index, self.side = index, side

    def __reduce__(self) -> tuple[type[InputError], tuple[object, ...]]:
        return InputError, self.args  # all that another process needs of it


class OutOfTime(Exception):
    """The time budget is spent, or the search was cancelled."""


class Undecided(Exception):
    """A search cannot settle its problem; the message says why."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Prefix any InputError with the place in the input where it arose."""
    try:
        yield
    except InputError as error:
        error.args = InputError(f"{place}: {error}").args
        raise


def quoted(text: str) -> str:
    """A user's text, short and printable, for use in a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
