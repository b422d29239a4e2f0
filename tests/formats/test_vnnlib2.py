"""VNN-LIB 2.0 and the standard's command line."""

import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import z3
from models import IDENTITY, RELU, chain, dense, node, parsed, perceptron, run, unit_box, vnnlib
from onnx import TensorProto, helper, numpy_helper

import relucid
from relucid import InputError
from relucid.cli import run as run_cli

SCRIPTS = Path(__file__).parents[2] / "vnncomp"
ABSORBING = chain([1, 1], node("Add", 2.0**24), RELU, node("Sub", 2.0**24))
LAYERED = chain([1, 2], dense([[1, -1], [1, 1]], name="sums"), node("Relu", name="units"), dense([[1, 2]]))


def network(name="f", x="X", y="Y", inputs="1,1", outputs="1,1", more="", kind="float32"):
    return (
        f"(declare-network {name} {more} (declare-input {x} {kind} [{inputs}]) (declare-output {y} {kind} [{outputs}]))"
    )


def within(name, low, high, size=1):
    return " ".join(f"(>= {name}[0,{i}] {low}) (<= {name}[0,{i}] {high})" for i in range(size))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def query(declarations, *assertions):
    body = "".join(f"(assert (and {each}))\n" for each in assertions)
    Path("q.vnnlib").write_text(f"(vnnlib-version <2.0>)\n{declarations}\n{body}")
    return "q.vnnlib"


def verdict(models, *parts, **options):
    return relucid.verify(models, query(*parts), timeout=20, **options).verdict


@pytest.fixture
def command(capsys):
    def call(line, status=0):
        assert run_cli(line.split(), time.monotonic()) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return call


def two_ports():
    """S = A - B on [2] and [], and P = 2 A."""
    ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in (("a", [2]), ("b", []))]
    nodes = [helper.make_node("Sub", ["a", "b"], ["s"]), helper.make_node("Add", ["a", "a"], ["p"])]
    graph = helper.make_graph(nodes, "two", ports, [helper.make_empty_tensor_value_info(name) for name in "sp"])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


TWO_PORTS = """(declare-network f (declare-input A float32 [2]) (declare-input B float32 [])
    (declare-output S float32 [2]) (declare-output P float32 [2]))"""
HIDDEN = """(declare-network f (declare-input X float32 [1,2]) (declare-hidden H float32 [1,2] "sums")
    (declare-output Y float32 [1,1]))"""


def test_each_variable_is_printed_or_serialised_under_its_own_name(command):
    onnx.save(two_ports(), "m.onnx")
    query(TWO_PORTS, "(== A[0] 1) (== A[1] 3) (>= B 0) (<= B 0.5) (<= S[1] 2.5)")
    expected = {"A": [1, 3], "B": 0.5, "S": [0.5, 2.5], "P": [2, 6]}
    lines = "sat|A float32 [2]|1.0|3.0|B float32 []|0.5|S float32 [2]|0.5|2.5|P float32 [2]|2.0|6.0|"
    assert command("verify q.vnnlib --network f=m.onnx") == lines.replace("|", "\n")
    assert command("verify q.vnnlib --network m.onnx --serialise-assignments out/w") == "sat\n"
    stored = {path.stem: numpy_helper.to_array(onnx.load_tensor(path)) for path in Path("out/w").iterdir()}
    assert {name: each.tolist() for name, each in stored.items()} == expected
    assert all(each.dtype == np.float32 for each in stored.values())
    witness = json.loads(command("verify q.vnnlib --network f=m.onnx --json"))["witness"]
    assert witness["assignments"]["B"] == {"type": "float32", "shape": [], "values": [0.5]}
    assert witness["X"] == [1, 3, 0.5]


def test_a_hidden_node_is_bounded_and_shown(solve):
    region = within("X", 0, 1, 2)
    assert solve(LAYERED, query(HIDDEN, region, "(< H[0,0] -1.01)")).verdict == "unsat"
    shown = solve(LAYERED, query(HIDDEN, region, "(< H[0,0] -0.5) (> Y[0,0] (+ H[0,1] 1.2))")).witness.assignments
    (a, b), sums, y = (shown[name].values[0] for name in "XHY")
    assert list(shown) == ["X", "H", "Y"] and sums.tolist() == [a - b, a + b] and a - b < -0.5
    assert y == run(LAYERED, [[a, b]])[0] > a + b + 1.2


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("relation", ["", "(isomorphic-to f)", "(equal-to f)"])
def test_two_networks_with_one_tied_input_against_a_grid(seed, relation):
    first = perceptron(seed, 2, 5, 1)
    models = {"f": first} if "equal" in relation else {"f": first, "g": perceptron(seed + 9, 2, 5, 1)}
    axis = np.linspace(-1, 1, 41)
    f, g = (run(models.get(name, first), itertools.product(axis, axis)).reshape(41, 41) for name in "fg")
    largest = (f.max(axis=0) - g.min(axis=0)).max()  # the second input is shared
    declared = network(inputs="1,2") + network("g", "U", "V", "1,2", more=relation)
    region = within("X", -1, 1, 2), within("U", -1, 1), "(== U[0,1] X[0,1])"
    assert relucid.load_property(query(declared, *region)).input_size == 3
    assert verdict(models, declared, *region, f"(> (- Y[0,0] V[0,0]) {largest + 0.15})", attack=False) == "unsat"
    found = relucid.verify(models, query(declared, *region, f"(> (- Y[0,0] V[0,0]) {largest - 0.01})"), attack=False)
    x, y, u, v = (each.values[0] for each in found.witness.assignments.values())
    assert x[1] == u[1] and y == run(first, [x])[0] and v == run(models.get("g", first), [u])[0]
    assert y - v > largest - 0.01


@pytest.mark.parametrize("kind", ["real", "float32"])
@pytest.mark.parametrize("seed", range(3))
def test_nearby_inputs_against_a_grid(kind, seed):
    model, axis = perceptron(seed, 2, 6, 1), np.linspace(-1, 1, 81)
    values = run(model, itertools.product(axis, axis)).reshape(81, 81)
    largest = max((values[k:] - values[: 81 - k]).max() for k in range(1, 5))  # at most 0.1 further
    declared = network(inputs="1,2", kind=kind) + network("g", "U", "V", "1,2", more="(equal-to f)", kind=kind)
    region = within("X", -1, 1, 2), "(<= U[0,0] 1) (<= 0.025 (- U[0,0] X[0,0]) 0.1) (== U[0,1] X[0,1])"
    assert verdict(model, declared, *region, f"(> (- V[0,0] Y[0,0]) {largest + 0.02})", attack=False) == "unsat"
    found = relucid.verify(model, query(declared, *region, f"(> (- V[0,0] Y[0,0]) {largest - 0.002})"), timeout=20)
    x, y, u, v = (each.values[0].astype(float) for each in found.witness.assignments.values())
    assert 0.025 <= u[0] - x[0] <= 0.1 and u[0] <= 1 and u[1] == x[1] and v - y > largest - 0.002
    assert run(model, [x, u]).tolist() == [y, v]


@pytest.mark.parametrize("kind", ["real", "float32"])
def test_a_network_feeds_later_ones(solve, kind):
    first, second = perceptron(0, 1, 6, 2), perceptron(1, 2, 6, 1)
    largest = run(second, run(first, run(second, run(first, np.linspace(-1, 1, 401))))).max()
    declared = (
        network("f", "A", "B", outputs="1,2", kind=kind)
        + network("g", "C", "D", "1,2", kind=kind)
        + network("h", "E", "F", outputs="1,2", more="(equal-to f)", kind=kind)
        + network("k", "G", "H", "1,2", more="(equal-to g)", kind=kind)
    )
    wires = [
        f"(== {a}[0,{i}] {b}[0,{i}])"
        for a, b, size in (("B", "C", 2), ("E", "D", 1), ("F", "G", 2))
        for i in range(size)
    ]
    models, parts = {"f": first, "g": second}, (declared, within("A", -1, 1), *wires)
    assert solve(models, query(*parts, f"(> H[0,0] {largest + 0.01})")).verdict == "unsat"
    shown = solve(models, query(*parts, f"(> H[0,0] {largest - 0.001})")).witness.assignments
    a, b, c, d, e, f, g, h = (each.values.tolist() for each in shown.values())
    assert b == c == run(first, a).tolist() and d == e == run(second, c).tolist() and f == g
    assert h == run(second, g).tolist() and h[0][0] > largest - 0.001


def test_a_bound_is_read_in_its_float_type_beside_a_bool_input():
    model = parsed("g (float[1] x, bool[1] b) => (float[1] y) { y = Relu(x) }")
    ports = "(declare-input x float32 [1]) (declare-input b bool [1]) (declare-output y float32 [1])"
    assertions = "(<= 0 x[0] 0.1)", "(<= 0 b[0] 1)", "(>= y[0] 0.1)"
    assert verdict(model, f"(declare-network f {ports})", *assertions, attack=False) != "unsat"


def test_one_model_on_one_input_has_one_result():
    declared = network(inputs="1,2") + network(
        "g", "U", "V", "1,2", more='(equal-to f) (declare-hidden H float32 [1,2] "units")'
    )
    tied = within("X", -1, 1, 2), "(== X[0,0] U[0,0]) (<= X[0,1] U[0,1]) (<= U[0,1] X[0,1])"
    assert verdict(LAYERED, declared, *tied, "(!= Y[0,0] V[0,0])") == "unsat"
    assert verdict(LAYERED, declared, *tied, "(== Y[0,0] V[0,0]) (> H[0,1] 1)") == "sat"


def test_the_order_of_scores_is_not_used_between_networks():
    models = {
        "f": chain([1, 1], dense([[1], [1]]), node("Softmax")),
        "g": chain([1, 1], dense([[0], [-1]]), node("Softmax")),
    }
    declared = network(outputs="1,2", kind="real") + network("g", "U", "V", outputs="1,2", kind="real")
    assert verdict(models, declared, within("X", 1, 2), "(== X[0,0] U[0,0]) (<= Y[0,0] V[0,0])", attack=False) == "sat"


def test_the_declared_type_chooses_the_arithmetic():
    region = within("X", 0.7, 0.8)
    assert verdict(ABSORBING, network(kind="real"), region, "(<= Y[0,0] 0.5)") == "unsat"
    assert verdict(ABSORBING, network(), region, "(<= Y[0,0] 0.5)") == "sat"
    assert verdict(ABSORBING, network(), region, "(<= Y[0,0] 0.5)", arithmetic="real") == "unsat"
    assert verdict(ABSORBING, network(), within("X", 0.1, 0.1000000001), "(>= Y[0,0] 0.05)") == "unknown"
    real = relucid.verify(ABSORBING, query(network(kind="Real"), region, "(>= Y[0,0] 0.5)")).witness.assignments
    assert real["X"].element_type == "real" and 0.7 <= real["X"].exact[0] <= 0.8
    double = chain([1, 1], node("Add", 2.0**53), RELU, node("Sub", 2.0**53), dtype=np.float64)
    assert verdict(double, network(kind="float64"), region, "(<= Y[0,0] 0.5)", attack=False) != "unsat"


def test_a_constant_has_the_type_of_its_variable():
    rectifier = chain([1, 1], RELU)
    assert verdict(rectifier, network(), "(== X[0,0] 0.1) (== Y[0,0] 0.1)") == "sat"
    assert verdict(rectifier, network(), within("X", 0, 1), "(>= Y[0,0] 1.00000001)") == "sat"
    assert verdict(rectifier, network(kind="real"), within("X", 0, 1), "(>= Y[0,0] 1.00000001)") == "unsat"
    assert verdict(rectifier, network(), within("X", 0, 0.1), "(>= Y[0,0] 0.100000001)") != "unsat"


def test_strict_and_loose_differ_in_float32_too(solve):
    model = chain([1, 1], dense(3, [0.1]), RELU)
    for relation, expected in (("<", "unsat"), ("<=", "sat")):
        assert solve(model, query(network(), within("X", -1, 1), f"({relation} Y[0,0] 0)")).verdict == expected
    for level, expected in ((1, "unsat"), (0.99, "sat")):
        assert (
            solve(chain([1, 1], RELU), query(network(), within("X", -2, 1), f"(> Y[0,0] {level})")).verdict == expected
        )


@pytest.mark.parametrize("kind", ["real", "float32"])
@pytest.mark.parametrize(
    ("term", "largest"),
    [("(* X[0,0] X[0,1])", 1), ("(* X[0,0] (- 1 X[0,0]) 4)", 1), ("(* (- X[0,0] X[0,1]) X[0,1] Y[0,0])", 0.8214)],
)
def test_polynomials(kind, term, largest):
    parts = network(inputs="1,2", kind=kind), within("X", 0, 1, 2)
    assert verdict(LAYERED, *parts, f"(> {term} {largest + 0.1})", attack=False) == "unsat"
    assert verdict(LAYERED, *parts, f"(> {term} {largest - 0.01})", attack=False) == "sat"


def test_open_dimensions_take_the_declared_size():
    model = chain(["batch", "width"], node("ReduceSum", [1]))
    parts = network(inputs="2,3", outputs="2,1"), *(f"(== X[{i},{j}] {i + j})" for i in range(2) for j in range(3))
    assert relucid.verify(model, query(*parts)).witness.outputs.tolist() == [[3], [6]]


def test_an_input_with_a_default():
    model = chain([1, 1], node("Add", [[5.0]]), weights_are_inputs=True)
    parts = within("X", 0, 1), "(>= Y[0,0] 7)"
    assert verdict(model, network(), *parts) == "unsat"
    free = network().replace("(declare-output", "(declare-input W float32 [1,1]) (declare-output")
    assert verdict(model, free, *parts, within("W", 0, 9)) == "sat"
    kept = free.replace("W float32 [1,1]", "W float32 [1,1] initialized")
    assert verdict(model, kept, *parts) == "unsat"
    assert relucid.verify(model, query(kept, parts[0])).witness.assignments["W"].values == 5


def test_whole_numbers_and_truths_are_shown_as_such(command):
    model = chain([1, 1], node("Greater", 1.0, name="big"), node("Cast", source="X", to=TensorProto.INT64))
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.INT64
    onnx.save(model, "m.onnx")
    declared = network().replace(
        "(declare-output Y float32", '(declare-hidden H bool [1,1] "big") (declare-output Y int64'
    )
    query(declared, "(== X[0,0] 2.5) (== H[0,0] 1)")
    assert (
        command("verify q.vnnlib --network m.onnx") == "sat\nX float32 [1,1]\n2.5\nH bool [1,1]\n1\nY int64 [1,1]\n2\n"
    )


def test_networks_of_two_float_types():
    half = chain([1, 1], node("Add", 2048.0), RELU, node("Sub", 2048.0), dtype=np.float16)
    half.graph.input[0].type.tensor_type.elem_type = half.graph.output[0].type.tensor_type.elem_type = (
        TensorProto.FLOAT16
    )
    models, declared = {"f": IDENTITY, "g": half}, network() + network("g", "U", "V", kind="float16")
    region = within("X", 0, 1), within("U", 0.25, 0.5)
    assert verdict(models, declared, *region, "(>= Y[0,0] 1.001)") == "unsat"
    assert verdict(models, declared, *region, "(<= V[0,0] 0.1)", attack=False) != "unsat"


def test_an_unbounded_region_gives_a_witness_or_names_the_input(monkeypatch):
    monkeypatch.setattr("relucid.search.heuristics.SECONDS_IN_A_WIDER_FENCE", 0.2)
    assert verdict(LAYERED, network(inputs="1,2"), within("X", 0, 1), "(>= Y[0,0] 10)") == "sat"
    impossible = query(network(inputs="1,2"), within("X", 0, 1), "(>= Y[0,0] 10) (<= (* 0.001 Y[0,0]) 0)")
    result = relucid.verify(LAYERED, impossible, timeout=20)
    assert result.verdict == "unknown" and "input X[0,1] has no lower bound" in result.reason


def test_spelling_makes_no_difference():
    text = (
        "\ufeff; a title\r\n\r\n( vnnlib-version <2.0> )(declare-network f-1\r\n(declare-input X FLOAT32 [1 2]) ; [\r\n"
        "(declare-output Y float32[ 1 ]))(assert (and (<= 0 X [0, 0])(<= X[0,\r\n 0 ; ]\r\n] 1e0) (= X[0,1] (- 1))))"
        "(assert (>= Y[0] {}))"
    )
    for level, expected in ((1.9, "sat"), (2.1, "unsat")):
        Path("q.vnnlib").write_bytes(text.format(level).encode())
        assert relucid.verify({"f-1": LAYERED}, "q.vnnlib").verdict == expected


@pytest.mark.parametrize(
    ("declared", "assertion", "message"),
    [
        (network(), "(<= X[0,1] 0)", r"line 3: 'X\[0,1\]' is no element of X, whose shape is \[1, 1\]"),
        (network(), "(<= X 0)", "'X' is no element"),
        (network(), "(<= X[0][0] 0)", "no element"),
        (network(), "(<= X[0,-1] 0)", "whole numbers"),
        (network(), "(<= X[0,0 0)", "never closed"),
        (network(), "(<= Z[0] 0)", "'Z' is not declared"),
        (network(), f"(<= (* {'X[0,0] ' * 33}) 0)", "degree over 32"),
        (network(), "(not " * 5001, "nested more than"),
        (network(y="X"), "", "declared twice"),
        (network(x="../X"), "", "a name is"),
        (network(kind="string"), "", "has the type 'string'"),
        (network(inputs="99999,99999"), "", "over the limit"),
        (network(inputs="0"), "", "is empty"),
        (network() + network("g", "U", "V", kind="real"), "", "all real"),
        (network(more="(equal-to f)"), "", "an earlier network"),
        (network() + network("g", "U", "V", "2", more="(isomorphic-to f)"), "", "other inputs or outputs"),
        (network(more="(declare-hidden H float32 [1])"), "", "name in the model"),
        (network(more='(declare-hidden H float32 [1] "absent")'), "", "no node has an output named 'absent'"),
        (network(inputs="1,2"), "", r"X is declared \[1, 2\], but is \[1, 1\]"),
        (network(outputs="3"), "", r"Y is declared \[3\]"),
        (network(kind="float64"), "", "X is declared float64, but is float32"),
        (network(more="(declare-input W float32 [1])"), "", "number of inputs is 1, but 2"),
        (network(more="(declare-output W float32 [1])"), "", "number of outputs is 1, but 2"),
        (network("g"), "", "a model is given for 'f'"),
        (network() + network("g", "U", "V"), "", "no model is given for the network g"),
        ("(vnnlib-version <3.0>)", "", "the version is"),
        ("(declare-const X_0 Real)", "", "out of place"),
        ("", "", "declares no network"),
    ],
)
def test_bad_queries(declared, assertion, message):
    with pytest.raises(InputError, match=message):
        verdict({"f": IDENTITY}, declared, assertion)


def test_a_damaged_query_gives_a_verdict_or_an_error():
    text = Path(
        query(HIDDEN + network("g", "U", "V", "1,2", more="(equal-to f)"), "(<= (* H[0,0] U[0,1]) 1)")
    ).read_text()
    random, outcomes = np.random.default_rng(0), set()
    for start, length, insert in random.integers(0, [len(text), 6, 10], (400, 3)):
        Path("q.vnnlib").write_text(text[:start] + '()[]",; 1x'[insert] + text[start + length :])
        try:
            outcomes.add(type(relucid.load_property("q.vnnlib")).__name__)
        except InputError:
            outcomes.add("error")
    assert outcomes == {"Specification", "error"}


def test_the_other_commands_take_it(command):
    onnx.save(LAYERED, "m.onnx")
    query(HIDDEN, within("X", 0, 1, 2), "(>= H[0,1] 2.5)")
    ranges = json.loads(command("bounds q.vnnlib --network f=m.onnx --json"))
    assert ranges["names"] == ["H[0,0]", "H[0,1]", "Y[0,0]"] and ranges["arithmetic"] == "float32"
    assert np.allclose(ranges["upper"][:2], [1, 2], atol=1e-4)
    command("reduce m.onnx --method exact --query q.vnnlib --out r.onnx")
    answer = json.loads(command("compare m.onnx r.onnx q.vnnlib --tolerance 0.01 --json"))
    assert (answer["verdict"], answer["arithmetic"]) == ("unsat", "float32")
    for level, expected in ((2.5, "unsat"), (1.5, "sat")):
        query(HIDDEN, within("X", 0, 1, 2), f"(>= H[0,1] {level})")
        command("export q.vnnlib --network f=m.onnx --to smt2 --out q.smt2")
        solver = z3.Solver()
        solver.from_file("q.smt2")
        assert str(solver.check()) == expected
        command(f"export q.vnnlib --network f=m.onnx --to vnnlib --out {expected}.vnnlib")
        assert relucid.verify(f"{expected}.onnx", f"{expected}.vnnlib").verdict == expected
    query(network(inputs="1,2"), within("X", 0, 1, 2), "(>= Y[0,0] 4.5)")
    assert command("verify q.vnnlib --network m.onnx --via r.onnx") == "unsat\n"
    query(network(inputs="1,2"), within("X", 0, 1, 2), "(>= (* X[0,0] X[0,1]) 0.5)")
    assert "products" in command("compare m.onnx r.onnx q.vnnlib", 2)


def test_a_batch_names_several_networks():
    onnx.save(IDENTITY, "a.onnx")
    onnx.save(chain([1, 1], dense(2)), "b.onnx")
    query(network() + network("g", "U", "V"), within("X", 1, 2), "(== X[0,0] U[0,0]) (> Y[0,0] V[0,0])")
    rows = [f"\"[('f', '{f}.onnx'), ('g', '{g}.onnx')]\",q.vnnlib,20" for f, g in ("ab", "ba")]
    Path("instances.csv").write_text("\n".join([*rows, "a.onnx,q.vnnlib,20"]))
    assert [row.verdict for row in relucid.batch("instances.csv", threads=1)] == ["unsat", "sat", "error"]
    with pytest.raises(InputError, match="one of the inputs"):
        relucid.batch("instances.csv", "b.onnx")


def test_supports(command):
    assert command("supports --vnnlib-versions") == "1.0\n2.0\n"
    assert command("supports --multiple-network-theories").split() == ["SNET", "MENET", "MINET", "MNET"]
    assert all(map(onnx.defs.has, command("supports --onnx-operators").split()))
    for opset in map(int, command("supports --onnx-opset-versions").split()):
        assert verdict(chain([1, 1], RELU, opset=opset), network(), within("X", 0, 1), "(> Y[0,0] 2)") == "unsat"
    assert "required" in command("supports", 2)


def test_the_competition_script(tmp_path):
    launcher = tmp_path / "relucid"
    launcher.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m relucid "$@"\n')
    launcher.chmod(0o755)

    def result(path, seconds="20"):
        environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        subprocess.run(
            [SCRIPTS / "run_instance.sh", "v1", "any", "a net.onnx", path, "out", seconds], env=environment, check=True
        )
        return Path("out").read_text()

    onnx.save(IDENTITY, "a net.onnx")
    Path("old.vnnlib").write_text(vnnlib(1, 1, *unit_box(1), "(>= Y_0 1)"))
    assert result("old.vnnlib") == "sat\n((X_0 1.0)\n (Y_0 1.0))\n"
    assert result(query(network(), "(== X[0,0] 2)")) == "sat\nX float32 [1,1]\n2.0\nY float32 [1,1]\n2.0\n"
    assert result("old.vnnlib", "0") == "timeout\n"
    assert result("missing.vnnlib") == result("old.vnnlib", "soon") == "error\n"


def test_float64s_rounding_of_a_product_makes_no_witness(no_grace):
    model, parts = chain([1, 1], RELU), (network(), within("X", 0, 3))
    assert verdict(model, *parts, "(> (* (+ Y[0,0] 0.1) Y[0,0]) 9.3)") != "sat"  # (3 + 0.1) * 3 is more in float64
    assert verdict(model, *parts, "(>= (* Y[0,0] Y[0,0]) 9)") == "sat"
