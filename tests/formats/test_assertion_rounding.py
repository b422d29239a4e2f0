"""A verdict for VNN-LIB 2.0 covers the rounding within assertions, as NumPy's float32 does it."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import onnx
import pytest
from models import chain, dense, node, parsed, run

import relucid
from relucid.core.budget import Budget
from relucid.formats.rounded_assertions import evaluate_assertions

COPY = chain([1, 2], dense(np.eye(2)))
HEAD = "(vnnlib-version <2.0>) (declare-network N (declare-input X float32 [1,2]) (declare-output Y float32 [1,2]))"
FIRST, SECOND = "(<= -0.25 X[0,0] -0.125)", "(<= 1 X[0,1] 2)"


def query(tmp_path, *assertions):
    path = tmp_path / "query.vnnlib"
    path.write_text(HEAD + "".join(f"(assert {each})" for each in assertions))
    return path


def holds_when_rounded(path, point):
    values = dict.fromkeys("XY", np.array([point], np.float32))
    return all(each.holds for each in evaluate_assertions(path.read_text(), values, 0.0, Budget()))


@pytest.mark.parametrize(
    "assertions",
    [
        (SECOND, "(>= (+ Y[0,0] 16777216) 16777216)"),
        (SECOND, "(not (< (+ Y[0,0] 16777216) 16777216))"),
        (SECOND, "(>= (+ X[0,0] 16777216) 16777216)"),
        (SECOND, "(== (+ Y[0,0] 16777216) (+ Y[0,1] 16777215))"),
        (SECOND, "(>= (- (+ Y[0,0] (* 16777216 Y[0,1])) (* 16777216 Y[0,1])) 0)"),
        (SECOND, "(<= (- (+ Y[0,1] 100000000) 100000000) (- Y[0,1] Y[0,1]))"),
        (SECOND, "(>= (* (- (+ Y[0,0] 16777216) 16777216) Y[0,1]) 0)"),
        (SECOND, "(>= (/ (* Y[0,0] 1e38) 1e39) 0)"),
        ("(== (+ X[0,1] 100000000) (+ X[0,0] 100000000))", "(>= Y[0,1] 0.5)"),
    ],
)
def test_what_holds_only_through_rounding_is_not_refuted(assertions, tmp_path):
    path = query(tmp_path, FIRST, *assertions)
    assert holds_when_rounded(path, [-0.125, 1])
    result = relucid.verify(COPY, path, timeout=20)
    assert result.verdict == "unknown" and "rounding" in result.reason
    assert relucid.verify(COPY, path, timeout=20, arithmetic="real").verdict == "unsat"


@pytest.mark.parametrize(
    ("assertions", "verdict"),
    [
        ((SECOND, "(>= (- Y[0,0] Y[0,1]) -1.12)"), "unsat"),
        ((SECOND, "(>= (- Y[0,0] Y[0,1]) -1.13)"), "sat"),
        (("(<= (- X[0,0] 0.5) X[0,1] (+ X[0,0] 0.5))", "(>= (/ Y[0,1] 3) 0.126)"), "unsat"),
        (("(<= -0.5 (- X[0,1] X[0,0]) 0.5)", "(>= Y[0,1] 0.376)"), "unsat"),
        ((SECOND, "(>= (* Y[0,0] Y[0,1]) -0.12)"), "unsat"),
    ],
)
def test_a_margin_beyond_the_rounding_is_decided_and_certified(assertions, verdict, tmp_path):
    path, proof = query(tmp_path, FIRST, *assertions), tmp_path / "proof"
    assert relucid.verify(COPY, path, timeout=20).verdict == verdict
    assert relucid.verify(COPY, path, timeout=20, certificate=proof).verdict == verdict
    checked = relucid.check(proof, COPY, path)
    assert checked and ("as exact" in checked.reason) == (verdict == "unsat")


@pytest.mark.parametrize("zero", ["0", "X[0,0]"])
def test_zero_times_an_output_of_unknown_size_hides_no_rounding(zero, tmp_path):
    large, absorbed = "(<= 100000000 X[0,1] 200000000)", "(>= (- X[0,1] 1) X[0,1])"
    path = query(tmp_path, "(== X[0,0] 0)", large, absorbed, f"(>= Y[0,1] (* {zero} Y[0,1]))")
    assert holds_when_rounded(path, [0, 1e8])
    assert relucid.verify(COPY, path, timeout=20).verdict == "unknown"


@pytest.mark.parametrize("attack", [False, True])
def test_what_rounding_undoes_is_no_witness(attack, tmp_path):
    """The sum is 2^24 itself unless the output is above 1."""
    absorbed, options = "(> (+ Y[0,1] 16777216) 16777216)", {"timeout": 20, "attack": attack}
    path, proof = query(tmp_path, FIRST, "(<= 0.25 X[0,1] 0.5)", absorbed), tmp_path / "proof"
    result = relucid.verify(COPY, relucid.load_property(path), **options)
    assert result.verdict == "unknown" and "rounded" in result.reason
    assert relucid.verify(COPY, path, certificate=proof, **options).verdict == "unknown" and not proof.exists()
    assert relucid.verify(COPY, path, arithmetic="real", **options).verdict == "sat"
    path = query(tmp_path, FIRST, "(or (<= 0.25 X[0,1] 0.5) (<= 50 X[0,1] 60))", absorbed)
    assert holds_when_rounded(path, relucid.verify(COPY, path, **options).witness.inputs.ravel())


@pytest.mark.parametrize("attack", [False, True])
def test_what_rounding_undoes_among_the_inputs_is_no_witness(attack, tmp_path):
    """The sum is X[0,1] itself unless X[0,0] is far larger than 1e-9."""
    absorbed, options = "(< (+ X[0,0] X[0,1]) X[0,1])", {"timeout": 20, "attack": attack}
    path = query(tmp_path, "(<= -2e-9 X[0,0] -1e-9)", SECOND, absorbed, "(>= Y[0,1] 0)")
    assert relucid.verify(COPY, path, **options).verdict == "unknown"
    assert relucid.verify(COPY, path, arithmetic="real", **options).verdict == "sat"


@pytest.mark.parametrize("attack", [False, True])
@pytest.mark.parametrize("edge", ["(< X[0,1] 1.3)", "(< (+ X[0,0] X[0,1]) 1.3)", "(<= (* 3 X[0,1]) (+ X[0,0] 4.1))"])
def test_a_witness_near_the_edge_of_the_inputs_meets_the_rounded_assertions(edge, attack, tmp_path):
    path = query(tmp_path, FIRST, SECOND, edge, "(>= Y[0,1] 1.2999)")
    assert holds_when_rounded(path, relucid.verify(COPY, path, timeout=20, attack=attack).witness.inputs.ravel())


def test_check_rejects_a_witness_that_rounding_undoes(tmp_path):
    path, proof = query(tmp_path, FIRST, "(== X[0,1] 0.5)", "(> (+ Y[0,1] 16777216) 16777216)"), tmp_path / "proof"
    as_if_exact = replace(relucid.load_property(path), text="")
    assert relucid.verify(COPY, as_if_exact, timeout=20, certificate=proof).verdict == "sat"
    assert "fails an assertion" in relucid.check(proof, COPY, path).reason


def test_inputs_of_two_types_may_meet_only_through_a_rounded_bound(tmp_path):
    model = parsed("net (float[1] x, int64[1] n) => (float[1] y) { m = Cast<to = 1>(n)  y = Add(x, m) }")
    (path := tmp_path / "query.vnnlib").write_text("""
        (declare-network N (declare-input X float32 [1]) (declare-input K int64 [1]) (declare-output Y float32 [1]))
        (assert (<= 1.00000001 X[0] 2)) (assert (<= 0 K[0])) (assert (< K[0] 2)) (assert (<= X[0] K[0]))
    """)
    assert np.float32(1.00000001) == 1
    assert relucid.verify(model, path, timeout=20).verdict == "unknown"


def test_no_certificate_is_left_of_what_rounding_may_undo(tmp_path):
    path, proof = query(tmp_path, FIRST, SECOND, "(>= (+ Y[0,0] 16777216) 16777216)"), tmp_path / "proof"
    assert relucid.verify(COPY, path, timeout=20, certificate=proof).verdict == "unknown" and not proof.exists()


def test_arithmetic_on_constants_is_rounded_too(tmp_path):
    assert np.float32(16777216) - np.float32(0.25) - np.float32(16777215) == 1
    path = query(tmp_path, FIRST, SECOND, "(<= Y[0,1] (- (- 16777216 0.25) 16777215))")
    assert relucid.verify(COPY, path, timeout=20).verdict == "unknown"
    path = query(tmp_path, FIRST, SECOND, "(<= Y[0,1] (/ (- 0.9 0.1) (+ 0.7 0.2)))")
    assert relucid.verify(COPY, path, timeout=20).verdict == "unsat"


@pytest.mark.parametrize(
    "assertions",
    [
        ("(>= X[0,0] 0.100000001)", "(<= X[0,0] 0.1)", SECOND),  # a run of plain bounds
        ("(<= 0.100000001 X[0,0] 0.1)", SECOND),
        ("(<= 0 X[0,0] 0.1)", "(or (>= X[0,0] 0.100000001) (>= Y[0,0] 5))", SECOND),
        ("(<= 0 X[0,0] 0.1)", "(<= 0.100000001 X[0,1] X[0,0])"),
        ("(<= 0 X[0,0] 0.1)", "(<= Y[0,0] X[0,0])", SECOND),
        ("(== X[0,0] 0.1)", "(<= Y[0,0] X[0,0])", SECOND),
        ("(<= 0.100000001 X[0,0] 0.1)", "(>= (- (+ Y[0,1] 1e9) Y[0,1]) 1000000001)", SECOND),
    ],
)
@pytest.mark.parametrize("attack", [False, True])
def test_an_input_whose_bound_is_rounded_is_not_refuted(assertions, attack, tmp_path):
    model, path = chain([1, 2], node("Max", np.array([0.1, 0]))), query(tmp_path, *assertions)
    point = np.array([[0.1, 1 if SECOND in assertions else 0.1]], np.float32)
    values = {"X": point, "Y": np.array(run(model, [point]), np.float32)}
    assert all(each.holds for each in evaluate_assertions(path.read_text(), values, 0.0, Budget()))
    assert relucid.verify(model, path, timeout=20, attack=attack).verdict in ("sat", "unknown")


@pytest.mark.parametrize(
    ("value", "assertion"),
    [
        ("0.1", "(!= X[0,0] 0.1)"),
        ("0.7", "(!= X[0,0] 0.7)"),
        ("0.1", "(=> (>= X[0,0] 0.1) (>= Y[0,1] 5))"),
        ("0.1", "(< X[0,0] 0.10000000149011612)"),
    ],
)
def test_a_pinned_input_meets_no_strict_bound_that_it_rounds_to(value, assertion, tmp_path):
    path = query(tmp_path, f"(== X[0,0] {value})", SECOND, assertion)
    assert not holds_when_rounded(path, [float(value), 1])
    assert relucid.verify(COPY, path, timeout=20).verdict == "unsat"
    path = query(tmp_path, f"(or (== X[0,0] {value}) (== X[0,0] 0.05))", SECOND, assertion)
    assert holds_when_rounded(path, relucid.verify(COPY, path, timeout=20).witness.inputs.ravel())


def test_plain_bounds_need_no_second_search(tmp_path):
    path = query(tmp_path, "(>= X[0,0] 0.1)", "(<= X[0,0] 0.1)", "(<= 0.1 X[0,1] 0.3)", "(<= X[0,0] X[0,1])")
    assert not relucid.load_property(path).needs_room


def test_a_batch_covers_rounding_too(tmp_path):
    query(tmp_path, FIRST, SECOND, "(>= (+ Y[0,0] 16777216) 16777216)")
    onnx.save(COPY, tmp_path / "copy.onnx")
    (tmp_path / "instances.csv").write_text("copy.onnx,query.vnnlib,20\n")
    assert [row.verdict for row in relucid.batch(tmp_path / "instances.csv", threads=1)] == ["unknown"]


def test_a_witness_and_a_proof_agree_on_a_pinned_input():
    """The output is the float32 nearest to 0.1, which is above it."""
    model, x, y = chain([1, 2], node("Max", np.array([0.1, 0]))), relucid.X, relucid.Y
    pinned = relucid.box([Fraction(1, 10), 0], [Fraction(1, 10), 1])
    assert relucid.verify(model, pinned & (y[0] <= x[0]), timeout=20).verdict == "unsat"
    assert relucid.verify(model, pinned & (y[0] >= x[0]), timeout=20).verdict == "sat"
