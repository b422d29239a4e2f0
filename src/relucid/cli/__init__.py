"""The `relucid` command: the only code that prints."""

import gc
import os
import sys
import time
from argparse import Namespace
from contextlib import suppress
from typing import NoReturn

from relucid.cli.ctrl_c import comes_of_ctrl_c, heed_ctrl_c

_FAILURE, _BAD_INPUT, _UNMET, _INTERRUPTED = 1, 2, 3, 130


def run(arguments: list[str], started: float) -> int:
    """Carry out one command line and return its exit status. `started` is when its `--timeout` began."""
    from relucid.core.errors import InputError

    options = Namespace(started=started, traceback=False, unmet="")
    try:
        from relucid.cli.arguments import parse

        parse(arguments, options)
        options.command(options)
        sys.stdout.flush()
    except SystemExit as end:  # --help and --version
        return int(end.code or 0)
    except InputError as error:
        is_planet = arguments[:1] == ["planet"]  # its callers expect Planet's own manners
        print(f"{'Error' if is_planet else 'relucid: error'}: {error}", file=sys.stderr)
        return _FAILURE if is_planet else _BAD_INPUT
    except BrokenPipeError:  # the reader wanted only the first lines
        pass
    except (OSError, MemoryError) as error:  # stdout on a full disk, for one
        cause = "memory ran out" if isinstance(error, MemoryError) else str(error)
        with suppress(OSError):
            print(f"relucid: error: {cause}", file=sys.stderr)
        return _BAD_INPUT
    except (Exception, KeyboardInterrupt) as error:
        if comes_of_ctrl_c(error):
            print("relucid: interrupted", file=sys.stderr)
            return _INTERRUPTED
        _report_failure(error, options.traceback)
        return _FAILURE
    if options.unmet:
        with suppress(OSError):
            print(f"relucid: check failed: {options.unmet}", file=sys.stderr)
        return _UNMET
    return 0


def _report_failure(error: BaseException, with_traceback: bool) -> None:
    import traceback

    if with_traceback:
        traceback.print_exception(error)
    hint = "" if with_traceback else " (--traceback shows where)"
    print(f"relucid: failed: {' '.join(repr(error).split())}{hint}", file=sys.stderr)


def main() -> NoReturn:
    started = time.monotonic() - time.thread_time()  # the interpreter's own start-up counts too
    gc.set_threshold(200_000)  # imports make many objects and no garbage
    heed_ctrl_c()
    status = run(sys.argv[1:], started)
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    if pool := sys.modules.get("relucid.parallel.pool"):  # most commands start no process, and never import it
        pool.end_resource_trackers()
    os._exit(status)  # a search that ran out of time may still be inside a library call, and is not waited for
