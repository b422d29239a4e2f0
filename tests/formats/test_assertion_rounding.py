"""An `unsat` for VNN-LIB 2.0 covers the rounding within assertions, as NumPy's float32 does it."""

import numpy as np
import pytest
from models import chain, dense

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
    return all(each.holds for each in evaluate_assertions(path, values, 0.0, Budget()))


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


def test_no_certificate_is_left_of_what_rounding_may_undo(tmp_path):
    path, proof = query(tmp_path, FIRST, SECOND, "(>= (+ Y[0,0] 16777216) 16777216)"), tmp_path / "proof"
    assert relucid.verify(COPY, path, timeout=20, certificate=proof).verdict == "unknown" and not proof.exists()
