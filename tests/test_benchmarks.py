"""The scripts that time relucid."""

import csv
import inspect
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import relucid
from relucid import cli
from relucid.cli.arguments import _MODULES

SCRIPT = Path(__file__).parent.parent / "benchmarks" / "run_suites.py"


@pytest.mark.skipif(os.name != "posix", reason="it needs process groups")
def test_a_table_a_plot_resuming_and_a_disagreement(tmp_path):
    names = "a $(b); c.rlv", "other.rlv"
    (suite := tmp_path / "tiny").mkdir()
    (suite / names[0]).write_text("Input x\nAssert <= 0 1 x\nAssert >= 1 1 x\n")
    (suite / "instances.csv").write_text("".join(f",{name},60\n" for name in names))
    (suite / "answers.csv").write_text(f"network,property,answer,sample\n,{names[0]},sat,yes\n,{names[1]},sat,\n")
    ours = f"{shlex.quote(sys.executable)} -m relucid verify {{property}} --network={{network}}"
    command = [sys.executable, SCRIPT, tmp_path, "--out", tmp_path, "--where", "sample=yes", "--command", ours]
    assert subprocess.run([*command, "--peer", "right=echo violated"], capture_output=True).returncode == 0
    first = (tmp_path / "runs.csv").read_text()
    (tmp_path / "runs.csv").write_text(first + "tiny,,cut sh")
    assert subprocess.run([*command, "--peer", "wrong=echo UNSAT"], capture_output=True).returncode == 1
    runs, table = (tmp_path / "runs.csv").read_text(), (tmp_path / "table.md").read_text()
    assert runs.startswith(first)
    verdicts = [(row["tool"], row["verdict"]) for row in csv.DictReader(runs.splitlines())]
    assert verdicts == [("relucid", "sat"), ("right", "sat"), ("wrong", "unsat")]
    assert "| relucid | 1/1 |" in table and "| wrong | 0/1 |" in table and "Verdicts disagree" in table
    assert (tmp_path / "cactus.png").read_bytes().startswith(b"\x89PNG")


def test_every_command_and_every_public_function_is_timed():
    script = runpy.run_path(SCRIPT.with_name("time_commands.py"))
    assert {command.split()[0] for command in script["COMMANDS"]} == set(_MODULES)
    commands = "".join(path.read_text() for path in Path(cli.__file__).parent.glob("*.py"))
    reached = {call.partition("(")[0] for call in script["CALLS"]} | set(re.findall(r"\.(\w+)", commands))
    assert {name for name in relucid.__all__ if inspect.isfunction(getattr(relucid, name))} <= reached
