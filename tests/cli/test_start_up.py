"""What is put off, or done in parts, to save time and memory."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from models import run

import relucid
from relucid.cli import run as command


def test_every_listed_command_is_declared_on_its_own(capsys):
    assert command(["--help"], 0.0) == 0
    names = re.findall(r"^    (\w+)", capsys.readouterr().out, re.M)
    assert {"verify", "tune", "warmup"} <= set(names)
    for name in names:
        assert command([name, "--help"], 0.0) == 0
        assert capsys.readouterr().out.startswith(f"usage: relucid {name} ")


def test_a_query_that_intervals_settle_imports_nothing_slow(tmp_path):
    (tmp_path / "q.rlv").write_text("Input x\nReLU y 0 1 x\nAssert <= 0 1 x\nAssert >= 1 1 x\nAssert <= 5 1 y\n")
    line = [sys.executable, "-X", "importtime", "-m", "relucid", "verify", tmp_path / "q.rlv", "--no-attack"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.stdout == "unsat\n"
    slow = {"numba", "scipy", "highspy", "onnx", "matplotlib", "relucid.search.branch.engine", "relucid.reduction"}
    slow |= {"loky", "cloudpickle", "concurrent.futures", "psutil", "relucid.ops.smooth", "relucid.ops.product"}
    assert not slow & set(re.findall(r"\| +(\S+)$", done.stderr, re.M))


def test_a_wide_batch_is_convolved_in_blocks(monkeypatch):
    monkeypatch.setattr("relucid.ops.maps._PATCH_CELLS", 1)
    monkeypatch.setattr("relucid.ops.maps._LEAST_COLUMNS", 3)
    model = onnx.load(Path(relucid.__file__).parent / "data" / "lenet.onnx")
    network = relucid.load_network(model)
    points = np.random.default_rng(0).random((8, network.graph.input_size), np.float32)
    outputs = network.variables["Y"].read(network.graph.evaluate(points.T.astype(float)))
    assert np.allclose(outputs.T, run(model, points), atol=1e-4)
