"""The command, run as a user runs it."""

import csv
import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import commands
import numpy as np
import onnx
import pytest
from commands import EXAMPLES, posix_only
from models import IDENTITY, RELU, chain, node, perceptron, run, save, unit_box, vnnlib

import relucid
from relucid.core.options import DOMAINS

COMMAND = [sys.executable, "-m", "relucid"]
SAFE = [EXAMPLES / "brakes_in_time.vnnlib", "--network", EXAMPLES / "braking.onnx"]


def call(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options)


def call_here(*arguments):
    """As `call`, for a command that needs no process of its own."""
    return subprocess.CompletedProcess(arguments, *commands.call(arguments))


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """A query that no engine settles: just out of reach, on a deep random network."""
    model = perceptron(0, 9, *[64] * 12, 1)
    level = 10 * np.abs(run(model, np.random.default_rng(0).uniform(-9, 9, (500, 9)))).max()
    region = [f"(<= -9 X_{i} 9)" for i in range(9)]
    network, query = save(tmp_path_factory.mktemp("endless"), model, vnnlib(9, 1, *region, f"(>= Y_0 {level})"))
    return [query, "--network", network]


def test_unsat_is_one_line_and_a_sentence():
    done = call("verify", *SAFE)
    assert (done.returncode, done.stdout) == (0, "unsat\n")
    assert done.stderr.startswith("The property holds")


def test_sat_prints_an_assignment_that_round_trips(tmp_path):
    model = perceptron(1, 3, 8, 2)
    folder = tmp_path / "N=3"
    folder.mkdir()
    network, query = save(folder, model, vnnlib(3, 2, *unit_box(3), "(>= Y_0 -99)"))
    for spelling in (network, f"net={network}"):
        lines = call("verify", query, "--network", spelling).stdout.splitlines()
        assert (lines[0], lines[1], lines[5]) == ("sat", "X float32 [1,3]", "Y float32 [1,2]")
        assert run(model, [np.array(lines[2:5], float)])[0].tolist() == list(map(float, lines[6:]))


def test_real_witness_is_printed_as_real(tmp_path, no_grace):
    network, query = save(tmp_path, IDENTITY, vnnlib(1, 1, *unit_box(1), "(= Y_0 0.1)"))
    assert call_here("verify", query, "--network", network).stdout.startswith("sat\nX real [1,1]\n0.1\nY real [1,1]\n")
    answer = json.loads(call_here("verify", query, "--network", network, "--json", "--threads", 1).stdout)
    assert (answer["verdict"], answer["witness"]["X_exact"], answer["arithmetic"]) == ("sat", ["1/10"], "real")
    assert answer["seconds"] > 0 and "real numbers" in answer["reason"]


def test_name_and_version():
    assert (call("--name").stdout, call("--version").stdout) == ("relucid\n", relucid.__version__ + "\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["verify", "missing.vnnlib", "--network", SAFE[2]], "missing.vnnlib: No such file"),
        (["verify", SAFE[0]], "no network is given"),
        (["verify", SAFE[0], "--network", SAFE[0]], "not an ONNX model"),
        (["verify", SAFE[2], "--network", SAFE[0]], "this is a network"),
        (["verify", *SAFE, "--timeout", "-1"], "--timeout"),
        (["verify", *SAFE, "--threads", "0"], "threads"),
        (["verify", *SAFE, "--engine", "magic"], "--engine"),
        (["batch", EXAMPLES / "instances.csv", "--out", EXAMPLES / "braking.onnx"], "not overwritten"),
        (["batch", EXAMPLES / "instances.csv", "--out", EXAMPLES / "no" / "out.csv"], "cannot be written"),
        ([], "COMMAND"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(arguments, message):
    done = call_here(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


@pytest.mark.parametrize("engine", ["bisect", "branch", "star"])  # test_pitfalls has the others
def test_timeout_ends_the_search(endless, engine):
    done = call("verify", *endless, "--timeout", 1, "--engine", engine)
    assert (done.returncode, done.stdout) == (0, "timed-out\n")


@posix_only
def test_timeout_holds_while_a_file_blocks(tmp_path):
    os.mkfifo(tmp_path / "query.vnnlib")
    assert call("verify", tmp_path / "query.vnnlib", *SAFE[1:], "--timeout", 0.8).stdout == "timed-out\n"


@posix_only
@pytest.mark.parametrize("command", ["verify", "batch"])
def test_progress_on_a_terminal_then_ctrl_c(endless, tmp_path, command, heeds_ctrl_c):
    rows = [f"{SAFE[2]},{SAFE[0]},60", f"{endless[2]},{endless[0]},1", *[f"{endless[2]},{endless[0]},600"] * 3]
    (tmp_path / "instances.csv").write_text("\n".join(rows))
    arguments = endless if command == "verify" else [tmp_path / "instances.csv", "--out", tmp_path / "out.csv"]
    reader, terminal = os.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    child = subprocess.Popen([*COMMAND, command, *arguments], stderr=terminal, start_new_session=True, env=environment)
    try:
        shown, expected = b"", b"% settled" if command == "verify" else b"2 of 5 rows"
        while expected not in shown:
            assert select.select([reader], [], [], 60)[0]
            shown += os.read(reader, 4096)
        os.killpg(child.pid, signal.SIGINT)
        assert child.wait(20) == 130
        with pytest.raises(ProcessLookupError):
            os.killpg(child.pid, 0)
        assert b"Traceback" not in os.read(reader, 65536)
    finally:
        child.kill()
    if command == "batch":
        assert len((tmp_path / "out.csv").read_text().splitlines()) == 3


@pytest.mark.parametrize("threads", [1, 2])
def test_batch_survives_a_bad_row_and_keeps_text_as_text(tmp_path, threads):
    (tmp_path / "q.rlv").write_text("Input x\nAssert <= 0 1 x\nAssert >= 1 1 x\n")
    rows = [f"{SAFE[2]},{SAFE[0]},60", "=cmd.onnx,nothing.vnnlib,60", ",q.rlv,60"]
    (tmp_path / "instances.csv").write_text("\n".join(rows))
    done = call("batch", tmp_path / "instances.csv", "--out", tmp_path / "out.csv", "--threads", threads, "--json")
    with (tmp_path / "out.csv").open() as file:
        written = list(csv.DictReader(file))
    assert list(written[0])[:4] == ["network", "property", "verdict", "seconds"]
    assert [row["verdict"] for row in written] == [row["verdict"] for row in json.loads(done.stdout)["rows"]]
    assert [row["verdict"] for row in written] == ["unsat", "error", "sat"]
    assert (done.returncode, written[1]["network"]) == (0, "'=cmd.onnx")


def test_compiling_is_announced(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    with subprocess.Popen([*COMMAND, "warmup"], env=environment, stderr=subprocess.PIPE, text=True) as child:
        first_line = child.stderr.readline()
        child.kill()
    assert "Compiling" in first_line


def test_compiled_kernels_need_no_write_access():
    """Every test comes after a `warmup`."""
    # Root ignores permissions, so make every attempt to write fail instead.
    script = (
        "import os, tempfile, relucid\n"
        "def refuse(*arguments, **options): raise PermissionError\n"
        "os.makedirs = tempfile.TemporaryFile = refuse\n"
        "relucid.warmup(lambda: print('compiled'))\n"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


@posix_only
def test_a_large_convolution_is_not_made_dense(tmp_path):
    random = np.random.default_rng(0)
    steps = [node("Conv", random.normal(0, 0.2, (16, 3, 3, 3)), pads=[1] * 4), RELU]
    steps += [node("Conv", random.normal(0, 0.1, (16, 16, 3, 3)), pads=[1] * 4), RELU, node("GlobalAveragePool")]
    size = 3 * 64 * 64
    network, query = save(tmp_path, chain([1, 3, 64, 64], *steps), vnnlib(size, 16, *unit_box(size), "(>= Y_0 99)"))
    # A child's peak starts from its parent's, so a small process stands between this one and the command.
    measuring = (
        "import resource, subprocess, sys\n"
        "subprocess.run(sys.argv[1:])\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)\n"
    )
    command = [sys.executable, "-c", measuring, *COMMAND, "verify", query, "--network", network]
    verdict, size = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout.split()
    assert verdict == "unsat"
    peak = int(size) * (1 if sys.platform == "darwin" else 1024)
    assert peak < 2**30


RLV = "Input x\nReLU r -0.5 1.0 x\nAssert <= 0 1 x\nAssert >= 1 1 x\nAssert <= {} 1 r\n"


@posix_only
def test_planet_drop_in():
    found = call("planet", "/dev/stdin", input=RLV.format(0.5))
    assert (found.returncode, found.stdout) == (0, "SAT\n\nValuation:\n- x: 1.0 / 1.0\n- r: 0.5 / 0.5\n")
    assert call("planet", "/dev/stdin", input=RLV.format(0.6)).stdout == "UNSAT\n"
    assert call("planet", "--smtlibApprox", "/dev/stdin", input=RLV.format(0.6)).stdout.startswith("(set-logic QF_LRA)")
    assert "\nbounds\n" in call("planet", "--ilp", "/dev/stdin", input=RLV.format(0.6)).stdout
    assert call("planet", "/dev/stdin", input="Input x\n").stdout.startswith("SAT\n")  # it needs no bounds
    failed = call("planet", "/dev/stdin", input="Input x\nReLU r 0 1 missing\n")
    assert (failed.returncode, failed.stdout, failed.stderr[:7]) == (1, "", "Error: ")


def test_demo_and_the_commands_that_it_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = call_here("demo")
    assert (done.returncode, "  unsat. " in done.stdout, "  sat. " in done.stdout) == (0, True, True)
    folder = tmp_path / "relucid-demo"
    assert len(list(folder.glob("*.png"))) == 3
    monkeypatch.chdir(folder)
    shown = [line.split()[2:] for line in done.stdout.splitlines() if line.startswith("  $ relucid")]
    proved, refuted, safe, reached, shares = (json.loads(call_here(*each, "--json").stdout) for each in shown)
    assert [each["verdict"] for each in (proved, refuted, safe, reached)] == ["unsat", "sat", "converged", "sat"]
    assert 0.02 <= safe["lower"] < safe["upper"] <= 0.1
    assert shares["certified"] + shares["attacked"] + shares["undecided"] == pytest.approx(1)


def test_bundled_network_reads_the_bundled_digits():
    bundle = Path(relucid.__file__).parent / "data"
    with np.load(bundle / "digits.npz") as digits:
        scores = run(onnx.load(bundle / "lenet.onnx"), digits["images"] / 255)
        assert (scores.argmax(axis=1) == digits["labels"]).mean() > 0.94


def test_range_and_bracket_text(tmp_path):
    (tmp_path / "state.csv").write_text("gap,speed\n80,10\n")
    arguments = ["radius", SAFE[2], "--input", tmp_path / "state.csv"]
    assert "--range" in call_here(*arguments).stderr
    verdict, lower, upper, header = call_here(*arguments, "--range", 0, 100, "--tolerance", 0.01).stdout.splitlines()[
        :4
    ]
    assert (verdict, header) == ("converged", "X float32 [1,2]")
    assert 0 < float(upper.removeprefix("upper ")) - float(lower.removeprefix("lower ")) <= 0.01


def test_bounds_as_text_json_and_pictures(tmp_path):
    answer = json.loads(call_here("bounds", *SAFE, "--domain", "exact", "--json").stdout)
    assert answer["lower"] == pytest.approx(answer["attained_lower"], abs=0.05)
    assert call_here("bounds", *SAFE).stdout.splitlines()[1].startswith("Y_0")
    table = call_here("bounds", *SAFE, "--domain", "all", "--plot", tmp_path / "sets.png").stdout.splitlines()
    assert [line.split()[0] for line in table] == ["domain", *DOMAINS, "(attained)"]
    call_here("bounds", *SAFE, "--domain", "star", "--show", "relaxation", "--plot", tmp_path / "relaxation.svg")
    assert call_here("verify", *SAFE, "--domain", "interval", "--plot", tmp_path / "boxes.png").stdout == "unknown\n"
    assert all((tmp_path / name).stat().st_size > 5000 for name in ("sets.png", "relaxation.svg", "boxes.png"))


def test_onnxruntime_starts_no_telemetry(tmp_path):
    """With telemetry on, it stores a device identifier in the user's folders."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_")) and name != "CI"}
    assert call("verify", *SAFE, "--engine", "branch", env=kept | {"HOME": str(tmp_path)}).stdout == "unsat\n"
    assert not list(tmp_path.iterdir())
