"""The manual's examples run, and print what it says that they do."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from commands import call

import relucid

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_and_links(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copytree(Path(relucid.__file__).parent / "data", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    for code in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(code, {})
    for command, shown in re.findall(r"^\$ relucid (.*)\n([^$`]*)", text, re.M):
        status, printed, said = call(shlex.split(command))
        assert status == 0, said
        assert printed.startswith(shown.partition("...")[0]), command
    for target in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / target).exists(), target
