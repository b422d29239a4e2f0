"""Other solvers must give an exported query the verdict that phase enumeration gives the original."""

from fractions import Fraction

import highspy
import numpy as np
import pytest
import z3
from formats.test_onnx import MODELS
from formats.test_text_formats import RLV
from oracle import random_query

import relucid
from relucid import InputError, X, Y, box
from relucid.api.planet import translate_rlv


def by_z3(text):
    solver = z3.Solver()
    solver.from_string(text)
    return str(solver.check())


def by_highs(path):
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    assert highs.readModel(str(path)) != highspy.HighsStatus.kError
    highs.run()
    return {"Optimal": "sat", "Infeasible": "unsat"}[highs.modelStatusToString(highs.getModelStatus())]


@pytest.mark.parametrize("seed", range(40))
def test_exact_formats(tmp_path, seed):
    tiny, build = random_query(seed)
    expected, network = tiny.verdict(build), relucid.load_network(tiny.onnx())
    formula = build(X, Y, relucid.all_of, relucid.any_of, Fraction)
    relucid.export(network, formula, to="smt2", out=tmp_path / "q.smt2")
    assert by_z3((tmp_path / "q.smt2").read_text()) == expected
    relucid.export(network, formula, to="vnnlib", out=tmp_path / "q.vnnlib")
    assert relucid.verify(network, tmp_path / "q.vnnlib", arithmetic="real").verdict == expected
    if not any(comparison.strict for comparison in formula.comparisons()):
        relucid.export(network, formula, to="rlv", out=tmp_path / "q.rlv")
        assert relucid.verify(tmp_path / "q.rlv").verdict == expected
        assert by_z3(translate_rlv(tmp_path / "q.rlv", "smt2", relaxation=True)) == expected


@pytest.mark.parametrize("seed", range(15))
def test_disjunctions_in_lp_and_rlv(tmp_path, seed):
    tiny = random_query(seed)[0]
    low, high = np.full(tiny.inputs, -1), np.full(tiny.inputs, 1)
    top, far = tiny.largest(low, high, [1, -1]), tiny.largest(low + 3, high + 3, [1, -1])
    for gap, expected in ((Fraction(-1, 100), "sat"), (Fraction(1, 100), "unsat")):
        near = box(low, high) & ((Y[0] - Y[1] >= top + gap) | ((Y[0] >= 1e3) & (Y[1] <= 0)))
        formula = near | (box(low + 3, high + 3) & (Y[0] - Y[1] >= far + 1))
        for to in ("lp", "rlv"):
            relucid.export(tiny.onnx(), formula, to=to, out=tmp_path / f"q.{to}")
        assert by_highs(tmp_path / "q.lp") == relucid.verify(tmp_path / "q.rlv").verdict == expected


@pytest.mark.parametrize("name", MODELS)
def test_every_operator_survives_rlv_or_is_refused(tmp_path, name):
    network = relucid.load_network(MODELS[name])
    point = np.random.default_rng(0).normal(size=network.graph.input_size)
    outputs = network.variables["Y"].read(network.graph.evaluate(point[:, None]))[:, 0]
    close = relucid.all_of((Y[i] >= y - 1e-6) & (Y[i] <= y + 1e-6) for i, y in enumerate(outputs))
    if not network.graph.is_piecewise_linear:
        with pytest.raises(relucid.InputError, match="cannot express"):
            relucid.export(network, box(point, point) & close, to="rlv", out=tmp_path / "q.rlv.gz")
        return
    relucid.export(network, box(point, point) & close, to="rlv", out=tmp_path / "q.rlv.gz")
    assert relucid.verify(tmp_path / "q.rlv.gz").verdict == "sat"


@pytest.mark.parametrize(("level", "expected"), [("1.09", "sat"), ("1.11", "unsat")])
def test_from_rlv(tmp_path, level, expected):
    (tmp_path / "in.rlv").write_text(f"{RLV}Assert <= {level} 1.0 m\nAssert >= 0.1 1.0 r\n")
    query, network = relucid.export(tmp_path / "in.rlv", to="vnnlib", out=tmp_path / "out.vnnlib")
    assert relucid.verify(network, query).verdict == expected
    for relaxation in (False, True):
        (tmp_path / "q.lp").write_text(translate_rlv(tmp_path / "in.rlv", "lp", relaxation))
        assert by_highs(tmp_path / "q.lp") == by_z3(translate_rlv(tmp_path / "in.rlv", "smt2", relaxation)) == expected


def test_refusals(tmp_path):
    model, source = MODELS["x plus x"], tmp_path / "in.rlv"
    source.write_text(RLV)
    (tmp_path / "out.onnx").write_bytes(b"precious")
    with pytest.raises(InputError, match="no strict comparisons"):
        relucid.export(model, box([0, 0, 0], 1) & (Y[0] > 0), to="rlv", out=tmp_path / "q.rlv")
    with pytest.raises(InputError, match="smooth activations"):
        relucid.export(MODELS["softmax"], box([0, 0, 0], 1) & (Y[0] >= 0.5), to="smt2", out=tmp_path / "q.smt2")
    with pytest.raises(InputError, match="not overwritten"):
        relucid.export(source, to="rlv", out=source)
    with pytest.raises(InputError, match="another file is"):
        relucid.export(source, to="vnnlib", out=tmp_path / "out.vnnlib")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.rlv", "out.onnx"]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("Linear y 0 1e16 x\nAssert <= 2e16 1 y", "unsat"),
        ("Linear z 0 1e-13 x\nLinear y 0 1e13 z\nAssert <= 0.5 1 y", "sat"),
    ],
)
def test_extreme_weights_survive_in_an_lp_file(tmp_path, lines, expected):
    (tmp_path / "in.rlv").write_text(f"Input x\nAssert <= 0 1 x\nAssert >= 1 1 x\n{lines}\n")
    relucid.export(tmp_path / "in.rlv", to="lp", out=tmp_path / "q.lp")
    assert by_highs(tmp_path / "q.lp") == expected
