"""Stopping a thread that does not look at its deadline."""

import atexit
import ctypes
import sys
import threading
import traceback

_POLL_SECONDS = 0.01
_SECONDS_TO_WAIT = 0.1
_SECONDS_TO_WAIT_AT_EXIT = 5
# An exception from outside could leave a module half imported, a compiler half way, a lock held or a process unowned.
_FRAGILE_MODULES = (
    *("importlib", "_frozen_importlib", "numba", "llvmlite"),
    *("threading", "concurrent", "multiprocessing", "distributed", "relucid.parallel"),
)


def interrupt(thread: threading.Thread, error: type[BaseException]) -> None:
    """Raise `error` in `thread`, as Ctrl-C does in the main thread, and wait a moment for the thread to end.

    Python cannot break into compiled code. A thread that is in such a call, or is importing or compiling, is not
    waited for. It gets the error as soon as that step is over.
    """

    def keep_raising() -> None:
        while thread.is_alive():
            if thread.ident is not None and _may_be_interrupted(thread.ident):
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(error))
            thread.join(_POLL_SECONDS)

    interrupter = threading.Thread(target=keep_raising, daemon=True, name="relucid interrupter")
    interrupter.start()
    interrupter.join(_SECONDS_TO_WAIT)
    if thread.is_alive():  # Python aborts if it shuts down while a library call is returning
        atexit.register(thread.join, _SECONDS_TO_WAIT_AT_EXIT)


def _may_be_interrupted(thread_id: int) -> bool:
    """Whether the thread is at its own work: not in a fragile module, and not cleaning up after an exception."""
    is_cleaning_up = sys._current_exceptions().get(thread_id) not in (None, (None, None, None))
    innermost = sys._current_frames().get(thread_id)
    if is_cleaning_up or innermost is None:
        return False
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(innermost)]
    while modules and modules[-1] == "threading":  # every thread begins there
        modules.pop()
    return bool(modules) and not any(module.startswith(_FRAGILE_MODULES) for module in modules)
