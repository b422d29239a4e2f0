"""Every command that may take long shows a bar on a terminal, and nothing of it elsewhere."""

import os
import shutil
import threading
import time
from contextlib import redirect_stderr, suppress

import pytest
from commands import EXAMPLES, call, posix_only

import relucid
from relucid.cli import progress, run

QUERY = "brakes_in_time.vnnlib --network braking.onnx"
# A command, the function that does its work, and what the bar says at the end of that.
COMMANDS = [
    (f"bounds {QUERY} --domain zonotope", "bounds", "zonotope: node "),
    (f"bounds {QUERY} --domain all", "compare_domains", "of the parts done"),
    (f"bounds {QUERY} --domain interval --plot sets.svg", "plot_sets", "drawing interval: node "),
    (f"verify {QUERY} --plot boxes.svg --splits 2", "plot_bisection", "of at most 2 splits"),
    (f"verify {QUERY} --certificate new.cert --threads 1", "verify", "certificate: checking step "),
    (f"check old.cert {QUERY}", "check", "checking step "),
    (f"export {QUERY} --to lp --out query.lp", "export", "values as constraints"),
    ("reduce braking.onnx --method prune-weights --out small.onnx", "reduce", "prune-weights"),
    ("features table.csv", "draft_features", "reading"),
    ("warmup", "warmup", "compiling"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(EXAMPLES, tmp_path_factory.mktemp("progress"), dirs_exist_ok=True)
    (folder / "table.csv").write_text("a,b\n1,2\n3,4\n")
    relucid.verify(folder / "braking.onnx", folder / "brakes_in_time.vnnlib", certificate=folder / "old.cert")
    return folder


@pytest.fixture(autouse=True)
def files_and_no_quiet_start(folder, monkeypatch, no_attained_ranges):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "140")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)


@posix_only
@pytest.mark.parametrize(("command", "function", "text"), COMMANDS, ids=[row[1] for row in COMMANDS])
def test_a_bar_appears_on_a_terminal(command, function, text, monkeypatch):
    (reader, terminal), shown, work = os.openpty(), bytearray(), getattr(relucid, function)

    def read_until_closed():
        with suppress(OSError):
            while part := os.read(reader, 4096):
                shown.extend(part)

    def work_once_the_bar_is_there(*arguments, **options):
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.join(10)
        return work(*arguments, **options)

    monkeypatch.setattr(relucid, function, work_once_the_bar_is_there)
    (reading := threading.Thread(target=read_until_closed)).start()
    with open(terminal, "w", encoding="utf-8") as stderr, redirect_stderr(stderr):
        assert run(command.split(), time.monotonic()) == 0
    reading.join()
    os.close(reader)
    assert "━" in shown.decode() and text in shown.decode()


@pytest.mark.parametrize("command", [row[0] for row in COMMANDS if "--plot" not in row[0]])
def test_no_bar_appears_elsewhere(command):
    status, printed, said = call(command)
    assert status == 0 and "━" not in printed + said and "\x1b" not in printed + said
