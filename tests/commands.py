"""The command line, run in this process, and caps on what it may take."""

import io
import os
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import psutil
import pytest

from relucid.cli import run

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals, terminals or resource limits")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory that is enforced")


def call(line):
    """The exit status, and what went to stdout and to stderr. The line is a string, or a list of its words."""
    words = line.split() if isinstance(line, str) else list(map(str, line))
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        return run(words, time.monotonic()), out.getvalue(), err.getvalue()


@contextmanager
def _cap(name, most):
    import resource

    kind = getattr(resource, name)
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def file_size_cap(size):
    """Writing fails part of the way, as on a full disk."""
    return _cap("RLIMIT_FSIZE", size)


def memory_cap(size):
    """So many bytes more than the process has now."""
    return _cap("RLIMIT_AS", psutil.Process().memory_info().vms + size)
