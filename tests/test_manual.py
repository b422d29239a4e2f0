"""The manual's examples run and print what it says that they do, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from commands import call
from PIL import Image

import relucid

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```|^\$ relucid ([^\n]*)\n([^$`]*)", re.S | re.M)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    """Of its headings, as GitHub and the site make them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_examples(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copytree(Path(relucid.__file__).parent / "data", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    if page.name == "README.md":  # it speaks of the reader's own files
        shutil.copy("lenet.onnx", "model.onnx")
        Image.fromarray(np.load("digits.npz")["images"][0].reshape(28, 28)).save("image.png")
    namespace = {}
    for code, command, shown in EXAMPLE.findall(page.read_text()):
        if code:
            exec(code, namespace)
        else:
            status, printed, said = call(shlex.split(command))
            assert status == 0, said
            assert printed.startswith(shown.partition("...")[0]), command


@each_page
def test_links(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_site_has_every_page():
    menu = re.findall(r"([\w-]+)>?$", (ROOT / "docs/index.md").read_text(), re.M)
    assert {page.stem for page in PAGES} - set(menu) == {"README", "index"}


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^\.\. (?:auto\w+|data):: (\w+)", (ROOT / "docs/reference.rst").read_text(), re.M)
    assert sorted(listed) == relucid.__all__
