"""Ctrl-C ends a command with status 130, even where Python would drop it or turn it into another error."""

import subprocess
import sys

import pytest

PROGRAM = """
import signal, sys, time
import relucid.cli, relucid.cli.arguments

def press():
    signal.raise_signal(signal.SIGINT)

class Finalized:
    def __del__(self):
        press()

def in_an_import():
    import pressing

def in_a_finalizer():
    Finalized()

def in_a_clean_up():
    try:
        press()
    finally:
        raise RuntimeError("release unlocked lock")

def command(*_):
    {place}()
    for _ in range(1000):
        time.sleep(0.01)

signal.signal(signal.SIGINT, signal.default_int_handler)
relucid.cli.arguments.parse = command
relucid.cli.main()
"""


@pytest.mark.parametrize("place", ["in_an_import", "in_a_finalizer", "in_a_clean_up"])
def test_ctrl_c_is_never_lost(place, tmp_path):
    (tmp_path / "pressing.py").write_text("import __main__\n__main__.press()\nprint('imported whole')\n")
    (tmp_path / "program.py").write_text(PROGRAM.format(place=place))
    done = subprocess.run([sys.executable, tmp_path / "program.py"], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (130, "relucid: interrupted\n")
    assert ("imported whole" in done.stdout) == (place == "in_an_import")
