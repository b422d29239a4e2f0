"""Bad models, a full disk and an output in an input's place, for every command that they can befall."""

import gzip
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import EXAMPLES, call, file_size_cap, posix_only
from models import RELU, chain, dense, node, perceptron, run, unit_box, vnnlib
from search.test_quantized import rounded

import relucid

MODEL = perceptron(1, 4, 8, 3)
QUERY = vnnlib(4, 3, *unit_box(4), "(>= Y_0 -99)")
ASKED, SEARCH = "query.vnnlib --network net.onnx", "--threads 1 --timeout 20"
NOISE, PRUNED = f"--epsilon 1 {SEARCH}", "--method prune-weights --amount 0.5"
STUDY = f"--methods prune-weights --amounts 0.5 --out out {SEARCH}"
COMMANDS = {
    "verify": f"verify {ASKED} --serialise-assignments out",
    "certify": f"verify {ASKED} --certificate out/proof",
    "via": "verify query.vnnlib --network good.onnx --via net.onnx",
    "bounds": f"bounds {ASKED} --domain interval --plot out/sets.png",
    "robust": f"robust net.onnx --input data.npz --index 0 {NOISE} --picture out/witness.png",
    "data set": f"robust net.onnx --data data.npz --limit 1 {NOISE}",
    "radius": "radius net.onnx --input data.npz --index 0",
    "reach": "reach net.onnx --class 0",
    "compare": "compare good.onnx net.onnx query.vnnlib",
    "reduce": f"reduce net.onnx {PRUNED} --query query.vnnlib --out out/small.onnx",
    "reduce by data": f"reduce net.onnx {PRUNED} --data data.npz --out out/small.onnx",
    "study": f"study net.onnx --instances rows.csv {STUDY}",
    "study by data": f"study net.onnx --data data.npz --deltas 0 {STUDY}",
    "tune": "tune net.onnx --data data.npz --max-accuracy-loss 1 --out out --threads 1 --timeout 5",
    "export": f"export {ASKED} --to smt2 --out out/query.smt2",
    "batch": f"batch rows.csv --out out/results.csv {SEARCH}",
    "vnncomp": "vnncomp net.onnx query.vnnlib out/result.txt",
}
REPORTS_IN_A_FILE = {"batch": "out/results.csv", "vnncomp": "out/result.txt"}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch, few_samples):
    (tmp_path / "work" / "out").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setitem(sys.modules, "torch", None)  # so that `tune` does not train
    inputs = np.random.default_rng(0).random((60, 4))
    np.savez("data.npz", x=inputs, y=run(MODEL, inputs).argmax(axis=1))
    for name in ("net.onnx", "good.onnx"):
        onnx.save(MODEL, name)
    Path("query.vnnlib").write_text(QUERY)
    Path("rows.csv").write_text("net.onnx,query.vnnlib,20\n")


def contents():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(line, cause):
    """In one line, with every file as it was."""
    before = contents()
    status, _, message = call(line)
    assert status == 2 and message.count("relucid: error: ") == 1 and cause in message.splitlines()[-1], message
    assert contents() == before


def with_external_weights(location="weights.bin"):
    model = onnx.load("net.onnx")
    onnx.save(model, "net.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    Path("weights.bin").rename(location)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    Path("net.onnx").write_bytes(model.SerializeToString())


def nan_among_the_data():
    np.savez("data.npz", x=np.vstack([[0, np.nan, 0, 0], np.random.default_rng(0).random((59, 4))]))


FAULTS = {  # by the cause that is named: what a command must read to meet it, and how it is made
    "a weight is NaN": ("", lambda: onnx.save(chain([1, 4], dense(np.full((3, 4), np.nan))), "net.onnx")),
    "complex": ("net.onnx --class", lambda: onnx.save(chain([1, 4], node("Mul", np.complex64(1))), "net.onnx")),
    "do not fit": ("", lambda: onnx.save(chain([1, 4], dense(np.ones((3, 5)))), "net.onnx")),
    "outside the model's folder": ("", lambda: with_external_weights("../weights.bin")),
    "X_2 has no lower bound": ("query", lambda: Path("query.vnnlib").write_text(vnnlib(2, 3, *unit_box(2)))),
    "the network has 4 inputs": ("query", lambda: Path("query.vnnlib").write_text(vnnlib(5, 3, *unit_box(5)))),
    "does not fit the input": ("data.npz", lambda: np.savez("data.npz", x=np.zeros((60, 5)))),
    "NaN": ("data.npz", nan_among_the_data),
}


@pytest.mark.parametrize(
    ("cause", "command"),
    [
        (cause, command)
        for cause, (needed, _) in FAULTS.items()
        for command, line in COMMANDS.items()
        if needed in line.replace("rows.csv", "query")
    ],
)
def test_bad_input_is_named(cause, command):
    FAULTS[cause][1]()
    if command not in REPORTS_IN_A_FILE:
        assert_refused(COMMANDS[command], cause)
        return
    status, _, message = call(COMMANDS[command])
    assert status == 0 and cause in message and "error" in Path(REPORTS_IN_A_FILE[command]).read_text()


FULL = "cannot be written"
WRITERS = {
    "verify": ["X.pb", "Y.pb"],
    "bounds": ["sets.png"],
    "robust": ["witness.png"],
    "reduce": ["small.onnx"],
    "export": ["query.smt2"],
    "tune": ["tuned.onnx", "report.html"],
    "batch": ["results.csv"],
    "vnncomp": ["result.txt"],
}


@posix_only
@pytest.mark.parametrize("command", WRITERS)
def test_a_full_disk_leaves_earlier_outputs_as_they_were(command):
    for name in WRITERS[command]:
        Path("out", name).write_text("old")
    with file_size_cap(10_000 if command == "tune" else 3):  # tune's network fits, and its report does not
        assert_refused(COMMANDS[command], FULL)


@posix_only
def test_a_full_disk_leaves_no_part_of_a_certificate():
    with file_size_cap(3):
        assert_refused(COMMANDS["certify"], FULL)


@posix_only
def test_files_that_belong_together_are_written_together():
    onnx.save(perceptron(0, 4, 500), "net.onnx")
    with file_size_cap(1000):
        assert_refused(COMMANDS["verify"], "Y.pb: " + FULL)


@posix_only
@pytest.mark.parametrize(("command", "room"), [("batch", 300), ("study by data", 700)])
def test_a_disk_that_fills_up_leaves_whole_rows(command, room):
    Path("rows.csv").write_text("net.onnx,query.vnnlib,20\n" * 9)
    with file_size_cap(room):
        status, _, message = call(COMMANDS[command])
    assert status == 2 and FULL in message
    assert Path("out/results.csv").read_text().endswith((",1\n", ",2\n"))


@posix_only
def test_a_full_disk_does_not_weaken_a_proof_about_a_quantized_model():
    """onnxruntime shows its fused graph only by way of a temporary file."""
    onnx.save(chain([1, 4], *rounded(0.1), dense(np.eye(3, 4)), RELU), "net.onnx")
    with file_size_cap(10):
        assert_refused(f"verify {ASKED}", FULL)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_standard_output():
    command = [sys.executable, "-m", "relucid", "verify", *ASKED.split()]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, timeout=120)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "No space left" in done.stderr


@posix_only
@pytest.mark.parametrize("source", ["net.onnx", "weights.bin", "query.vnnlib", "data.npz", "rows.csv"])
def test_no_input_is_overwritten(source):
    with_external_weights()
    outputs = {
        "study": ["results.csv", "report.html"],
        "study by data": ["results.csv"],
        "reduce by data": ["small.onnx"],
    }
    for command, names in (WRITERS | outputs).items():
        read = COMMANDS[command].replace("rows.csv", "rows.csv query.vnnlib") + " net.onnx weights.bin"
        if source not in read:
            continue
        line = f"{COMMANDS[command]} --restart" if "study" in command else COMMANDS[command]
        for name in names:
            output = Path("out", name)
            output.symlink_to(Path(source).absolute())
            assert_refused(line, "one of the inputs")
            output.unlink()


@posix_only
def test_the_competitions_script_spares_external_weights():
    with_external_weights()
    Path("relucid").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m relucid "$@"\n')
    Path("relucid").chmod(0o755)
    before, script = contents(), EXAMPLES.parent / "vnncomp" / "run_instance.sh"
    environment = os.environ | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    command = [script, "v1", "any", "net.onnx", "query.vnnlib", "weights.bin", "20"]
    assert b"one of the inputs" in subprocess.run(command, env=environment, capture_output=True).stderr
    assert contents() == before


@pytest.mark.parametrize("data", ["set", "set/images-idx3"])
def test_no_file_of_a_data_set_is_overwritten(data):
    Path("set").mkdir()
    Path("set/images-idx3").write_bytes(b"\0\0\x08\x02\0\0\0\1\0\0\0\4abcd")
    Path("set/labels-idx1").write_bytes(b"\0\0\x08\x01\0\0\0\1\2")
    assert_refused(f"reduce net.onnx {PRUNED} --data {data} --out set/labels-idx1", "one of the inputs")


@posix_only
def test_an_output_keeps_its_permissions_and_may_have_a_long_name():
    out = Path("x" * 250)
    out.touch(0o600)
    relucid.export("net.onnx", "query.vnnlib", to="smt2", out=out)
    assert out.stat().st_size and out.stat().st_mode & 0o777 == 0o600
    assert_refused(f"export {ASKED} --to smt2 --out {'x' * 300}", "too long")


def test_batch_results_may_be_gzipped():
    assert call("batch rows.csv --out results.csv.gz")[0] == 0
    assert gzip.decompress(Path("results.csv.gz").read_bytes()).splitlines()[1].startswith(b"net.onnx,query.vnnlib,sat")


@posix_only
def test_batch_results_may_go_down_a_named_pipe():
    os.mkfifo("pipe")
    with subprocess.Popen(["cat", "pipe"], stdout=subprocess.PIPE, text=True) as reader:
        assert call("batch rows.csv --out pipe --threads 1")[0] == 0
        assert ",sat," in reader.stdout.read()
