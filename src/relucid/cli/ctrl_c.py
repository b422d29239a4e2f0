"""Making Ctrl-C end a command, wherever the main thread is at that moment."""

from __future__ import annotations

import _thread
import signal
import sys
import time
from types import FrameType

_SECONDS_TO_PUT_OFF = 0.01


def heed_ctrl_c() -> None:
    """For the command's own process. One that was started with Ctrl-C ignored goes on ignoring it."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _on_ctrl_c)
        sys.unraisablehook = _on_dropped_error


def comes_of_ctrl_c(error: BaseException | None) -> bool:
    """Whether it arose while a KeyboardInterrupt was under way, as when that breaks into the release of a lock."""
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _on_ctrl_c(_: int, frame: FrameType | None) -> None:
    """An exception within an import can leave its lock held, and then every other thread waits for ever."""
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    if frame is None:
        raise KeyboardInterrupt
    _repeat_soon()


def _on_dropped_error(dropped: sys.UnraisableHookArgs) -> None:
    """Python drops whatever is raised within a finalizer."""
    if dropped.exc_type is KeyboardInterrupt:
        _repeat_soon()
    else:
        sys.__unraisablehook__(dropped)


def _repeat_soon() -> None:
    def repeat() -> None:
        time.sleep(_SECONDS_TO_PUT_OFF)
        _thread.interrupt_main()

    _thread.start_new_thread(repeat, ())  # `threading` takes locks, which the interrupted code may hold
