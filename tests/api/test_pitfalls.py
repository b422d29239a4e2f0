"""Tiny cases of the kinds of fault that verifiers are known to have.

Those about one topic are with it: operators in test_onnx, spelling and .rlv in test_text_formats, a final Softmax in
test_smooth, ties in test_quantized, absorption and summation order in test_float32, and norms in test_classifier.
"""

import math
import os
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
from commands import linux_only
from models import IDENTITY, RELU, chain, dense, node, perceptron, run, save, unit_box, vnnlib

import relucid
from relucid import X, Y, all_of, any_of, box
from relucid.core.options import ENGINES
from relucid.solvers.lp import LinearProgram, Solution

PLAIN_RELU = chain([1, 1], RELU)
SUM = chain([1, 2], dense([1, 1]), RELU)
DIFFERENCE = chain([1, 2], dense([1, -1]))
NEEDLE = chain([1, 1], dense(1, [-0.3]), node("Abs"), dense(-1000, [1]), RELU)
PADDED_POOL = chain([1, 1, 5, 5], node("MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))
ABSORBING = chain([1, 1], node("Add", 2.0**24), RELU, node("Sub", 2.0**24))
ZERO_EVERYWHERE = chain([1, 2], dense([[1, 3], [-1, -3], [1, 3]], [0, 0, 9]), RELU, dense([1, -1, -1], [9]))

NORMALISED = chain([1, 1], node("BatchNormalization", [1.0], [0.0], [0.0], [2.0]), RELU)

CASES = {
    "tiny weights": (chain([1, 1], dense(1e-8), RELU, dense(1e8)), box(0, 1) & (Y[0] >= 0.5), "sat"),
    "tinier weights": (chain([1, 1], dense(1e-30, [-1e-31]), RELU, dense(1e30)), box(0, 1) & (Y[0] >= 0.5), "sat"),
    "huge values": (chain([1, 1], *[dense(1e3), RELU] * 3), box(0.5, 0.7) & (Y[0] >= 4), "sat"),
    "pinned, reached": (SUM, box([1, 1], 1) & (Y[0] >= 1.5), "sat"),
    "pinned, not reached": (SUM, box([1, 1], 1) & (Y[0] >= 2.5), "unsat"),
    "pinned, exactly reached": (SUM, box([1, 1], 1) & (Y[0] >= 2), "sat"),
    "pinned, exactly missed": (SUM, box([1, 1], 1) & (Y[0] > 2), "unsat"),
    "named twice": (IDENTITY, box(1, 2) & (X[0] - X[0] >= 0), "sat"),
    "named twice, strictly": (IDENTITY, box(1, 2) & (Y[0] + Y[0] - 2 * X[0] > 0), "unsat"),
    "first disjunct": (IDENTITY, box(0, 1) & ((Y[0] >= 0.9) | (Y[0] <= -1)), "sat"),
    "last disjunct": (IDENTITY, box(0, 1) & ((Y[0] <= -1) | (Y[0] >= 0.9)), "sat"),
    "boxes kept apart": (IDENTITY, (box(0, 1) & (Y[0] >= 2)) | (box(2, 3) & (Y[0] <= 1)), "unsat"),
    "between inputs": (DIFFERENCE, box([0, 0], 1) & (X[0] <= X[1]) & (Y[0] >= 0.1), "unsat"),
    "between inputs, met": (DIFFERENCE, box([0, 0], 1) & (X[0] <= X[1] + 0.2) & (Y[0] >= 0.1), "sat"),
    "equal inputs": (SUM, box([0, 0], 1) & (X[0] == X[1]) & (Y[0] >= 0.7) & (Y[0] <= 0.8), "sat"),
    "strict": (PLAIN_RELU, box(-1, 1) & (Y[0] < 0), "unsat"),
    "loose": (PLAIN_RELU, box(-1, 1) & (Y[0] <= 0), "sat"),
    "zero margin": (PLAIN_RELU, box(-2, 1) & (Y[0] > 1), "unsat"),
    "zero margin along a kink": (ZERO_EVERYWHERE, box([-1, -1], 1) & (Y[0] > 0), "unsat"),
    "open region": (IDENTITY, (X[0] > 0) & (X[0] < 1) & (Y[0] >= 1), "unsat"),
    "all split": (chain([1, 1], RELU, dense(1, [-0.5])), box(-1, 1) & (Y[0] >= 0), "sat"),
    "needle": (NEEDLE, box(0, 1) & (Y[0] >= 0.5), "sat"),
    "off by 1e-7": (IDENTITY, box(0, Fraction("0.9999999")) & (Y[0] >= 1), "unsat"),
    "padding is not zero": (PADDED_POOL, box(np.full(25, -2), -1) & any_of(Y[i] >= -0.5 for i in range(9)), "unsat"),
    "absorption, over the reals": (ABSORBING, box(0.7, 0.8) & (Y[0] <= 0.5), "unsat"),
    "a third is exact": (chain([1, 1], node("Div", 3.0)), box(0, 1) & (3 * Y[0] > 1), "unsat"),
    "bounded by a diamond": (
        SUM,
        all_of(a * X[0] + b * X[1] <= 1 for a in (1, -1) for b in (1, -1)) & (Y[0] > 1),
        "unsat",
    ),
    "bounded by a simplex": (SUM, (X[0] >= 0) & (X[1] >= 0) & (X[0] + 2 * X[1] <= 2) & (Y[0] >= 1.5), "sat"),
    "bounded in each disjunct": (
        SUM,
        (X[0] >= 0) & (X[1] >= 0) & ((X[0] + X[1] <= 1) | (X[0] + 2 * X[1] <= 1.5)) & (Y[0] > 1.5),
        "unsat",
    ),
    "saturated behind an irrational weight": (NORMALISED, box(-1, 1) & (Y[0] <= 0), "sat"),
    "no condition on outputs": (SUM, box([0, 0], 1), "sat"),
}


@pytest.mark.parametrize("name", CASES)
def test_case(solve, name):
    model, formula, expected = CASES[name]
    result = solve(model, formula)
    assert result.verdict == expected
    assert expected == "unsat" or result.witness.element_type == "float32"


@pytest.mark.parametrize("region", [box(2, 1), (X[0] > 1) & (X[0] <= 1), (X[0] >= 2) & (2 * X[0] <= 1)])
def test_empty_region_is_named(solve, region):
    result = solve(IDENTITY, region & (Y[0] >= 0))
    assert (result.verdict, "empty" in result.reason) == ("unsat", True)


def test_overflow_is_no_proof(solve, cpu_clock):
    chains = [dense([[1e30], [1e30]]), RELU, *[dense(np.eye(2) * 1e30), RELU] * 11, dense([1, -0.5])]
    assert solve(chain([1, 1], *chains), box(-1, 1) & (Y[0] >= 1), timeout=0.2).verdict != "unsat"


@pytest.mark.parametrize("name", ["needle", "all split", "between inputs", "zero margin"])
def test_failing_lp_changes_no_verdict(solve, monkeypatch, name):
    monkeypatch.setattr(LinearProgram, "minimise", lambda *_: Solution(-math.inf))
    model, formula, expected = CASES[name]
    assert solve(model, formula).verdict == expected


@pytest.mark.parametrize("shape", [[2], [1, 2], ["N", 2], [1, 1, 1, 2]])
def test_input_shape_does_not_matter(solve, shape):
    network = relucid.load_network(chain(shape, node("MatMul", [[1.0], [-2.0]]), RELU))
    assert [solve(network, box([0, 0], 1) & (Y[0] >= level)).verdict for level in (0.9, 1.1)] == ["sat", "unsat"]


THIRTY = chain([1, 30], RELU)
OUTPUT_CHOICES = all_of((Y[i] <= 0.25) | (Y[i] >= 0.75) for i in range(30))
INPUT_CHOICES = all_of((X[i] <= -0.5) | (X[i] >= 0.5) for i in range(30))


@pytest.mark.parametrize("attack", [False, True])
@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (OUTPUT_CHOICES, "sat"),
        (INPUT_CHOICES, "sat"),
        (OUTPUT_CHOICES & (Y[0] >= 2), "unsat"),
        (OUTPUT_CHOICES & (Y[29] >= 0.4) & (Y[29] <= 0.6), "unsat"),
        (INPUT_CHOICES & (Y[29] >= 0.1) & (Y[29] <= 0.4), "unsat"),
        (all_of((Y[i] >= 0.5) | (Y[i + 1] >= 0.5) for i in range(29)) & (Y[20] + Y[21] <= 0.4), "unsat"),
    ],
)
def test_thirty_disjunctions_are_not_expanded(condition, expected, attack):
    assert relucid.verify(THIRTY, box(np.full(30, -1), 1) & condition, attack=attack, timeout=60).verdict == expected


def test_witness_that_float32_cannot_show_is_exact(solve, no_grace):
    result = solve(IDENTITY, box(0, 1) & (3 * Y[0] == 1))
    assert (result.verdict, result.witness.element_type) == ("sat", "real")
    assert result.witness.exact_inputs == (Fraction(1, 3),)
    assert "no float32 input" in result.reason


def test_float32_witness_is_preferred(solve):
    result = solve(IDENTITY, box(0, 1) & ((3 * Y[0] == 1) | (4 * Y[0] == 3)))
    assert (result.witness.element_type, result.witness.inputs.item()) == ("float32", 0.75)


def test_pinned_input_takes_the_nearest_float32(solve):
    result = solve(SUM, box([Fraction("0.1"), 0], [Fraction("0.1"), 1]) & (Y[0] >= 1))
    assert result.witness.inputs[0, 0] == np.float32(0.1)
    assert run(SUM, result.witness.inputs)[0, 0] >= 1


def test_zero_margin_behind_many_unstable_relus(solve):
    model = perceptron(0, 4, 30, 30, 1)
    model.graph.node.add(op_type="Relu", input=[model.graph.output[0].name], output=["rectified"])
    model.graph.output[0].name = "rectified"
    assert solve(model, box(np.full(4, -3), 3) & (Y[0] < 0)).verdict == "unsat"


@pytest.mark.parametrize(
    "one",
    [
        [node("MatMul", [[2.0**24, 1]], [[1.0], [1.0]], source=None), node("Sub", 2.0**24)],
        [node("Add", 2.0**24, 1.0, source=None), node("Abs"), node("Cast", to=1), node("Sub", 2.0**24)],
    ],
)
def test_folded_constants_keep_their_real_value(solve, one):
    """Over the reals the constant is 1. In float32 it is 0."""
    network = relucid.load_network(chain([1, 1], *one, node("Add", "X")))
    assert [solve(network, box(0, 1) & each).verdict for each in (Y[0] >= 1.5, Y[0] <= 0.5)] == ["sat", "unsat"]


def test_underflow_is_no_proof(solve):
    down, up = [node("Mul", 2.0**-94)] * 10, [node("Mul", 2.0**95)] * 10
    model = chain([1, 1], *down, node("LeakyRelu", alpha=2.0**-137), node("Mul", 2.0**127), *up)
    assert solve(model, box(-2, -1) & (Y[0] <= -1)).verdict == "sat"


@pytest.mark.parametrize("inputs", [2, 12])
def test_equality_on_an_output(inputs):
    model = perceptron(0, inputs, 10, 10, 2)
    level = np.median(run(model, np.random.default_rng(0).uniform(-1, 1, (99, inputs)))[:, 0])
    formula = box(np.full(inputs, -1), 1) & (Y[0] == level)
    assert relucid.verify(model, formula, engine="branch", attack=False, timeout=60).verdict == "sat"


def test_pinned_input_beyond_float32(solve):
    result = solve(chain([1, 1], node("Clip", 0.0, 1.0)), (X[0] == 1e39) & (Y[0] >= 0.5))
    assert (result.verdict, result.witness.element_type) == ("sat", "real")


def large_query(size):
    """Far too hard to settle in seconds."""
    random, count = np.random.default_rng(0), 3 * size**2
    layers = [node("Conv", random.normal(0, 0.2, (16, channels, 3, 3)), pads=[1] * 4) for channels in (3, 16)]
    model = chain([1, 3, size, size], layers[0], RELU, layers[1], RELU, node("GlobalAveragePool"))
    return model, vnnlib(count, 16, *unit_box(count), "(>= Y_0 8)")


@linux_only
def test_a_convolution_under_a_cap_of_one_gigabyte(tmp_path):
    network, query = save(tmp_path, *large_query(64))
    command = ["verify", query, "--network", network, "--timeout", "2", "--threads", "1"]
    capped = ["sh", "-c", f'ulimit -v {2**20} && exec "$@"', "sh", sys.executable, "-m", "relucid", *command]
    one_thread = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each reserves address space as NumPy loads
    done = subprocess.run(capped, capture_output=True, text=True, timeout=60, env=one_thread)
    assert (done.returncode, done.stderr.count("\n")) == (0, 1)
    assert done.stdout in ("unsat\n", "unknown\n", "timed-out\n")


@linux_only
@pytest.mark.parametrize("where", ["parser", "auto", "planet", "milp", "batch"])
def test_a_time_limit_holds_and_leaves_no_child(tmp_path, where):
    model, text = large_query(12)
    if where == "parser":
        text += "(assert (<= Y_1 99))\n" * 4_000_000
    network, query = save(tmp_path, model, text)
    (tmp_path / "rows.csv").write_text("net.onnx,query.vnnlib\n" * 2)
    if where == "batch":
        command = ["batch", "rows.csv", "--out", "/dev/stdout"]
    else:
        command = ["verify", query, "--network", network]
    if where in ENGINES:
        command += ["--engine", where]
    child = subprocess.Popen(
        [sys.executable, "-m", "relucid", *command, "--timeout", "1", "--threads", "2"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
    )
    try:
        assert "timed-out" in child.communicate(timeout=30)[0]  # the pipe ends only when every child that shares it has
    finally:
        child.kill()
    assert child.returncode == 0
