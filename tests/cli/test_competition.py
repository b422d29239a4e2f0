"""VNN-COMP's harness: the models that it names, and the witnesses that its validator accepts."""

import gzip
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import call
from models import IDENTITY, chain, dense, node, save, unit_box, vnnlib

import relucid
from relucid.api.competition import as_submitted
from relucid.cli import run


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def submitted(networks="net.onnx", query="query.vnnlib"):
    """The first line of the results file, and what went to stderr."""
    status, _, err = call(f"vnncomp --timeout 20 {networks} {query} out.txt")
    verdict, *witness = Path("out.txt").read_text().splitlines()
    assert status == 0 and bool(witness) == (verdict == "sat")
    return verdict, err


def declaration(name, x, y, size=1, kind="float32", relation=""):
    ports = f"(declare-input {x} {kind} [1,{size}]) (declare-output {y} {kind} [1,{size}])"
    return f"(declare-network {name} {relation} {ports})"


def version_2(declarations, *assertions):
    return "\n".join(["(vnnlib-version <2.0>)", declarations, *(f"(assert {each})" for each in assertions)])


@pytest.mark.parametrize(("gap", "verdict"), [(0.5, "sat"), (1.5, "unsat")])
def test_an_equal_network_may_be_given_the_same_model_and_no_other(gap, verdict):
    both = declaration("f", "X", "Y") + declaration("g", "U", "V", relation="(equal-to f)")
    bounds = [f"(and (>= {name}[0,0] 0.0) (<= {name}[0,0] 1.0))" for name in "XU"]
    save(Path(), IDENTITY, version_2(both, *bounds, f"(>= V[0,0] (+ Y[0,0] {gap}))"))
    Path("elsewhere").mkdir()
    Path("elsewhere/copy.onnx.gz").write_bytes(gzip.compress(Path("net.onnx").read_bytes()))
    onnx.save(chain([1, 1], dense(2)), "other.onnx")
    cells = [f"[('f','net.onnx'),('g','{name}')]" for name in ("net.onnx", "elsewhere/copy.onnx.gz", "other.onnx")]
    assert [submitted(cell)[0] for cell in cells] == [verdict, verdict, "error"]

    Path("instances.csv").write_text("".join(f'"{cell.replace(",", ", ")}",query.vnnlib,20\n' for cell in cells))
    rows = relucid.batch("instances.csv", threads=1)
    assert [row.verdict for row in rows] == [verdict, verdict, "error"]
    assert "g is equal-to f, but is given another model" in rows[2].reason

    assert relucid.verify({"f": IDENTITY, "g": IDENTITY}, "query.vnnlib").verdict == verdict
    with pytest.raises(relucid.InputError, match="another model"):
        relucid.verify({"f": IDENTITY, "g": onnx.load("other.onnx")}, "query.vnnlib")
    with pytest.raises(relucid.InputError, match="'h', but it declares only f, g"):
        relucid.verify({"f": IDENTITY, "h": IDENTITY}, "query.vnnlib")


@pytest.mark.parametrize(
    "query",
    [
        vnnlib(1, 1, *unit_box(1), "(>= Y_0 0.1)", "(<= Y_0 0.1)"),
        version_2(declaration("f", "X", "Y", kind="real"), "(>= X[0,0] 0.0)", "(<= X[0,0] 1.0)", "(== Y[0,0] 0.1)"),
    ],
    ids=["1.0", "2.0"],
)
def test_a_witness_over_the_reals_alone_is_not_submitted(query):
    assert relucid.verify(*save(Path(), chain([1, 1], dense(3)), query)).verdict == "sat"
    verdict, err = submitted()
    assert verdict == "unknown" and "over the real numbers alone" in err


def test_a_rlv_query_has_no_validator_and_keeps_its_witness():
    Path("q.rlv").write_text("Input x\nLinear y 0 3 x\nAssert <= 0 1 x\nAssert >= 1 1 x\nAssert <= 2 1 y\n")
    assert run(["vnncomp", "", "q.rlv", "out.txt"], 0.0) == 0
    assert Path("out.txt").read_text().startswith("sat\n((X_0 ")


@pytest.mark.parametrize(
    ("replays", "verdict"), [(("as written",), "unknown"), (("fused",), "sat"), (("fused", "as written"), "sat")]
)
def test_a_quantized_witness_must_show_with_the_default_options(replays, verdict):
    witness = relucid.Witness(np.ones(1, np.float32), np.ones(1, np.float32), "float32", replays=replays)
    assert as_submitted(relucid.Result("sat", "", 0.0, witness), "net.onnx", "query.vnnlib", None).verdict == verdict


# Y = X = (2^24, 1, 1), and in float32, 2^24 + 1 is 2^24.
@pytest.mark.parametrize("kind", ["float32", "real"])
@pytest.mark.parametrize(
    ("assertion", "verdict"),
    [
        ("(>= (+ Y[0,0] Y[0,1] Y[0,2]) 16777218.0)", "unknown"),
        ("(>= (+ Y[0,1] Y[0,2] Y[0,0]) 16777218.0)", "sat"),
        ("(> (+ Y[0,0] Y[0,1]) Y[0,0])", "unknown"),
        ("(!= (+ X[0,0] X[0,1]) X[0,0])", "unknown"),
        ("(or (> (+ Y[0,0] Y[0,1]) Y[0,0]) (== (* 2.0 Y[0,1]) (- Y[0,2] (- 1.0))))", "sat"),
        ("(== (- Y[0,0] Y[0,1] Y[0,2]) 16777214.0)", "sat"),
        ("(> (+ Y[0,1] 0.00000001) Y[0,2])", "unknown"),
    ],
)
def test_an_assertion_must_hold_when_it_is_rounded_too(assertion, verdict, kind):
    pins = [f"(== X[0,{index}] {value})" for index, value in enumerate([2.0**24, 1.0, 1.0])]
    query = version_2(declaration("f", "X", "Y", 3, kind), *pins, assertion)
    assert relucid.verify(*save(Path(), chain([1, 3], node("Relu")), query)).verdict == (
        "sat" if kind == "real" else verdict
    )
    assert submitted()[0] == verdict


@pytest.mark.parametrize(("kind", "verdict"), [("real", "sat"), ("float32", "unknown")])
def test_the_validators_tolerance_on_inputs_helps_only_a_query_about_reals(kind, verdict):
    query = version_2(declaration("f", "X", "Y", 1, kind), "(== X[0,0] 1.0)", "(> (+ X[0,0] 0.00000001) X[0,0])")
    assert relucid.verify(*save(Path(), chain([1, 1], node("Relu")), query)).verdict == verdict
    assert submitted()[0] == verdict


def test_a_witness_that_there_is_no_time_to_evaluate_is_not_submitted():
    files = save(Path(), IDENTITY, version_2(declaration("f", "X", "Y"), "(== X[0,0] 1.0)"))
    result = relucid.verify(*files)
    assert [as_submitted(result, *files, timeout).verdict for timeout in (20, 0)] == ["sat", "timed-out"]
