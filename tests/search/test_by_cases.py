"""Models that whole values steer, against running every case."""

from fractions import Fraction

import numpy as np
import onnx
import pytest
from models import parsed, run

import relucid
from relucid import X, Y
from relucid.bounding.points import lower_bounds_at
from relucid.core.budget import Budget
from relucid.core.rounding import Reals
from relucid.formats.certificate import read_certificate
from relucid.search.judging.precise import enclosure_at

# A patch of zeros covers two of eight values, from x[8] on. The output is a score if the top class is x[9], or else 0.
PATCHED = """g (float[10] x) => (float[1] y) <int64[1] zero = {0}, int64[1] two = {2}, int64[1] eight = {8},
    int64[1] nine = {9}, int64[8,1] places = {0,1,2,3,4,5,6,7}, float[8] ones = {1,1,1,1,1,1,1,1},
    float[2] zeros = {0,0}, int64[1] six = {6}> {
  data = Slice(x, zero, eight) place = Gather(x, eight) label = Gather(x, nine) whole = Cast<to=7>(place)
  start = Min(whole, six) end = Add(start, two) indices = Slice(places, start, end)
  %s
  sums = MatMul(patched, first) hidden = Relu(sums) scores = MatMul(hidden, second)
  top = ArgMax(scores) named = Cast<to=1>(top) is_right = Equal(named, label) right = Cast<to=1>(is_right)
  score = Gather(scores, zero) y = Mul(score, right) }"""
BY_MASK = "mask = ScatterND(ones, indices, zeros) patched = Mul(data, mask)"
BY_MOVING = "patched = ScatterND(data, indices, zeros)"
AFTER_ARITHMETIC = "shifted = Add(data, ones) patched = ScatterND(shifted, indices, zeros)"
DATA = np.arange(1, 9) / 8


def patched(how):
    model, random = parsed(PATCHED % how), np.random.default_rng(0)
    weights = {"first": random.normal(size=(8, 6)), "second": random.random((6, 3)) * [2, 0.2, 0.1]}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w.astype("f"), name) for name, w in weights.items())
    return model


def outputs(model):
    return [run(model, [[*DATA, place, 0]]).item() for place in range(7)]


def region(radius=0.0):
    return relucid.box([*DATA - radius, 0, 0], [*DATA + radius, 12, 0])


@pytest.mark.parametrize("how", [BY_MASK, BY_MOVING, AFTER_ARITHMETIC])
def test_the_least_case_decides(how):
    model, options = patched(how), {"arithmetic": "real", "attack": False, "threads": 1, "timeout": 30}
    least, worst = min(outputs(model)), np.argmin(outputs(model))
    violated = relucid.verify(model, region() & (Y[0] <= least + 1e-4), **options)
    assert violated.verdict == "sat" and min(int(violated.witness.inputs[8]), 6) == worst
    safe = relucid.verify(model, region() & (Y[0] <= least - 1e-4), **options)
    assert (safe.verdict, safe.arithmetic) == ("unsat", "real")
    if how is not AFTER_ARITHMETIC:
        assert safe.statistics == {"cases": 13, "points in batches": 7}


@pytest.mark.parametrize("how", [BY_MASK, BY_MOVING])
def test_boxes_share_one_import(how):
    model = patched(how)
    model.graph.node[-1].CopyFrom(onnx.helper.make_node("Identity", ["score"], ["y"]))
    least, options = min(outputs(model)), {"attack": False, "threads": 1, "timeout": 30}
    safe = relucid.verify(model, region(1e-3) & (Y[0] <= least - 0.1), **options)
    assert safe.verdict == "unsat" and "cases imported" not in safe.statistics
    assert relucid.verify(model, region(1e-3) & (Y[0] <= least - 1e-4), **options).verdict == "sat"


def test_a_property_that_names_the_selector_tells_equal_cases_apart():
    model = patched(BY_MASK)
    unwanted = region() & (Y[0] + X[8] >= outputs(model)[6] + 11.5)
    assert relucid.verify(model, unwanted & (X[8] <= 11.9), arithmetic="real", threads=1).witness.inputs[8] >= 11.5


def test_bounds_at_points_hold_the_exact_values_and_keep_a_tie():
    model = parsed("""g (float[4] x) => (float[3] y) <int64[1] zero = {0}, int64[1] three = {3},
        float[3,3] w = {1e7, 0.3, -2, -1e7, 0.7, 1, 0.1, -0.9, 3}> {
      data = Slice(x, zero, three) label = Gather(x, three) squares = Mul(data, data) sums = MatMul(squares, w)
      hidden = Relu(sums) top = ArgMax(hidden) named = Cast<to=1>(top) same = Equal(named, label)
      right = Cast<to=1>(same) y = Mul(hidden, right) }""")
    network = relucid.load_network(model)
    graph = network.graph.part_for(network.variables["Y"].nodes[:1].tolist())
    points = np.random.default_rng(0).random((4, 12))
    points[1], points[3] = points[0] + 1e-9, np.arange(12) % 3
    fractions = np.vectorize(Fraction)(points)
    exact = graph.evaluate(fractions)[graph.last]
    assert exact.any(axis=0).sum() >= 2
    lower = lower_bounds_at(graph, (points, points), Budget())
    assert (lower <= exact).all() and (exact - lower < 1e-5).all()
    for point, values in zip(points.T, exact.T, strict=True):
        low, high = enclosure_at(graph, Reals.of(point), 100)
        assert (low <= values).all() and (values <= high).all() and (high - low < 1e-5).all()


def test_a_typed_query_on_a_mask_of_truths_that_an_integer_input_places(tmp_path):
    """The output is the sum of the first n values, plus the first of those again."""
    model = parsed("""g (float[4] x, int64[1] n) => (float[1] y) <int64[4] places = {0,1,2,3}, int64[1] zero = {0},
        int64[1] one = {1}> {
      is_kept = Less(places, n) mask = Cast<to=1>(is_kept) kept = Mul(x, mask) total = ReduceSum(kept)
      head = Slice(x, zero, n) first = Slice(head, zero, one) y = Add(total, first) }""")
    bounds = "".join(f"(assert (>= x[{i}] 1.0)) (assert (<= x[{i}] 2.0))" for i in range(4))
    for limit, verdict in ((9.9, "sat"), (10.1, "unsat")):
        (tmp_path / "query.vnnlib").write_text(
            "(vnnlib-version <2.0>) (declare-network f (declare-input x float32 [4]) (declare-input n int64 [1])"
            f" (declare-output y float32 [1])) {bounds} (assert (>= n[0] 1)) (assert (<= n[0] 30))"
            f" (assert (>= y[0] {limit}))"
        )
        result = relucid.verify(model, tmp_path / "query.vnnlib", attack=False, threads=1, timeout=30)
        assert (result.verdict, result.arithmetic) == (verdict, "float32")
    assert result.statistics["cases"] == 30 and "cases imported" not in result.statistics


@pytest.mark.parametrize(
    ("how", "radius", "ways"),
    [(BY_MASK, 0, ["intervals"]), (BY_MOVING, 1e-6, ["back", ""]), (AFTER_ARITHMETIC, 0, ["alone", ""])],
)
def test_a_certificate_has_a_part_for_each_case(how, radius, ways, tmp_path, monkeypatch):
    monkeypatch.setattr("relucid.api.checking._compare_hashes", lambda *_: None)
    model, path = patched(how), tmp_path / "proof"
    if ways != ["intervals"]:  # only there can the comparison of the classes be a tie
        model.graph.node[-1].CopyFrom(onnx.helper.make_node("Identity", ["score"], ["y"]))
    false, true = (region(radius) & (X[8] <= 6) & (Y[0] <= min(outputs(model)) + gap) for gap in (1e-4, -1e-4))
    for formula, other, verdict in ((false, true, "sat"), (true, false, "unsat")):
        assert relucid.verify(model, formula, certificate=path, arithmetic="real", threads=1).verdict == verdict
        assert relucid.check(path, model, formula) and not relucid.check(path, model, other)
    assert [part.way for part in read_certificate(path).parts] == ["members", *ways * 7]
