"""Compiled kernels are kept, also where the cache that came with the installation is read-only."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="moves the user's cache by XDG_CACHE_HOME")

# Root ignores permissions, so the folders on the command line are made read-only by an audit hook.
SCRIPT = """
import errno, os, sys

def refuse_writing(event, arguments):
    is_writing = event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if is_writing and str(arguments[0]).startswith(tuple(sys.argv[1:])):
        raise OSError(errno.EROFS, "Read-only file system")

sys.addaudithook(refuse_writing)
from relucid.kernels.cache import kernel

@kernel
def twice(x):
    return 2 * x

assert twice(21) == 42
print("loaded" if twice.stats.cache_hits else "compiled", end="")
"""


@pytest.fixture
def start(tmp_path):
    """Run a kernel in a new process, and say whether it was loaded or compiled."""
    for name in ("installation", "home", "temporary"):
        (tmp_path / name).mkdir()
    (script := tmp_path / "installation" / "script.py").write_text(SCRIPT)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"XDG_CACHE_HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "temporary")}

    def run(*read_only, **more):
        line = [sys.executable, script, *(tmp_path / name for name in read_only)]
        return subprocess.run(line, env=environment | more, stdout=subprocess.PIPE, text=True, check=True).stdout

    return run


def test_a_read_only_cache_from_another_processor_costs_one_compilation(start, tmp_path):
    assert start(NUMBA_CPU_NAME="generic") == "compiled"
    assert [start("installation"), start("installation")] == ["compiled", "loaded"]
    assert list((tmp_path / "home").rglob("*.nbc"))
    assert start("installation", "home", NUMBA_CPU_NAME="generic") == "loaded"
    assert not list((tmp_path / "temporary").iterdir())


def test_a_cache_in_a_chosen_folder_serves_when_it_is_read_only(start, tmp_path):
    chosen = {"NUMBA_CACHE_DIR": str(tmp_path / "chosen")}
    assert [start(**chosen), start("chosen", **chosen)] == ["compiled", "loaded"]
    assert not list((tmp_path / "installation").rglob("*.nbc"))


def test_the_last_resort_is_a_temporary_folder_that_nobody_else_can_write_to(start, tmp_path):
    assert [start("installation", "home"), start("installation", "home")] == ["compiled", "loaded"]
    (folder,) = (tmp_path / "temporary").iterdir()
    folder.chmod(0o777)
    assert start("installation", "home") == "compiled"
