"""`Int` variables against running every point, and unbounded inputs against what onnxruntime shows."""

import itertools
from contextlib import suppress

import numpy as np
import pytest
from models import IDENTITY, RELU, chain, dense, node, run, save, vnnlib
from onnx import TensorProto

import relucid
from relucid import InputError, X, Y
from relucid.bounding.unbounded import extended_intervals
from relucid.checker.endless import endless_intervals
from relucid.checker.node_rule import Rejected
from relucid.search import heuristics


def with_integers(count, text):
    for index in range(count):
        text = text.replace(f"X_{index} Real", f"X_{index} Int")
    return text


@pytest.mark.parametrize(("engine", "attack"), [("auto", True), ("auto", False), ("branch", False), ("planet", False)])
@pytest.mark.parametrize("seed", range(2))
def test_integers_agree_with_running_every_point(tmp_path, monkeypatch, seed, engine, attack):
    monkeypatch.setattr(heuristics, "MOST_INTEGER_POINTS", 20 if attack else 2)
    model = chain(
        [1, 3], dense(np.random.default_rng(seed).normal(size=(3, 3)), [0.3] * 3), node("Abs"), dense([1] * 3)
    )
    points = [each for each in itertools.product(range(-2, 4), repeat=3) if 2 * each[0] + 2 * each[1] <= 5]
    least = float(run(model, points).min())
    region = [f"(and (> X_{i} -3) (<= X_{i} 3.7))" for i in range(3)] + ["(<= (+ (* 2 X_0) (* 2 X_1)) 5)"]
    for limit, verdict in ((least - 1e-3, "unsat"), (least + 1e-3, "sat")):
        files = save(tmp_path, model, with_integers(3, vnnlib(3, 1, *region, f"(<= Y_0 {limit})")))
        result = relucid.verify(*files, engine=engine, attack=attack, timeout=30)
        assert result.verdict == verdict
    assert tuple(result.witness.inputs.ravel().tolist()) in points


@pytest.mark.parametrize(
    ("assertions", "verdict"),
    [
        (["(<= 0 X_0 1000000)", "(<= 0 X_1 0.2)", "(<= 77777.3 Y_0 77777.9)"], "unsat"),
        (["(<= 0 X_0 1000000)", "(<= 0 X_1 0.5)", "(<= 77777.3 Y_0 77777.9)"], "sat"),
        (["(< 1 X_0 2)", "(<= 0 X_1 1)"], "unsat"),
        (["(<= 0 X_0 9)", "(= X_1 0)", "(= (* 2 X_0) 7)"], "unsat"),
        (["(or (<= 0.2 X_0 0.8) (<= 4.5 X_0 5.5))", "(= X_1 0)"], "sat"),
        (["(= X_1 0)", "(<= 40.5 Y_0 41.5)"], "sat"),
    ],
)
def test_an_integer_beside_a_real(tmp_path, assertions, verdict):
    files = save(tmp_path, chain([1, 2], dense([1, 1])), with_integers(1, vnnlib(2, 1, *assertions)))
    result = relucid.verify(*files, attack=False, timeout=30)
    assert result.verdict == verdict
    assert verdict == "unsat" or result.witness.inputs[0, 0] % 1 == 0


@pytest.mark.parametrize("arithmetic", [None, "real", "float32"])
def test_an_integer_that_float32_lacks_is_not_rounded_out_of_the_region(tmp_path, arithmetic):
    text = with_integers(1, vnnlib(1, 1, "(<= 16777217 X_0 16777218)", "(<= Y_0 16777216)"))
    assert relucid.verify(*save(tmp_path, chain([1, 1], RELU), text), arithmetic=arithmetic).verdict == "unsat"


def test_nothing_takes_an_integer_for_a_real(tmp_path):
    network, query = save(tmp_path, IDENTITY, with_integers(1, vnnlib(1, 1, "(<= 0 X_0 1)", "(<= 0.2 Y_0 0.8)")))
    formula = relucid.load_property(query)
    assert relucid.verify(network, formula & (X[0] >= 0)).verdict == "unsat"
    for question in (
        lambda: relucid.verify(network, formula | (relucid.box(0, [1]) & (Y[0] >= 2))),
        lambda: relucid.bounds(network, query),
    ):
        with pytest.raises(InputError, match="Int variables"):
            question()


KINDS = [
    "Relu",
    "LeakyRelu",
    "Sigmoid",
    "Tanh",
    "Softplus",
    "Softsign",
    "Elu",
    "Abs",
    "Sin",
    "Atan",
    "Erf",
    "Floor",
    "Sign",
    "HardSwish",
    "Softmax",
    "LogSoftmax",
]
FAR = chain([1, 1], node("Sub", 1e6), RELU)
# |a| - |a| + |b| for two Tanh units. Intervals bound it by 2, and only a search by 1.
TAIL = chain([1, 1], dense([[2], [3]]), node("Tanh"), dense([[1, 0], [1, 0], [0, 1]]), node("Abs"), dense([1, -1, 1]))


@pytest.mark.parametrize("attack", [False, True])
@pytest.mark.parametrize(
    ("model", "assertions", "verdict"),
    [
        (IDENTITY, ["(>= Y_0 0.5)"], "sat"),
        (FAR, ["(>= Y_0 0.5)"], "sat"),
        (FAR, ["(< Y_0 0)"], "unsat"),
        (chain([1, 1], dense(-2, [1])), ["(>= X_0 1)", "(>= Y_0 -0.9)"], "unsat"),
        (chain([1, 1], dense(-2, [1])), ["(<= X_0 1)", "(>= Y_0 9)"], "sat"),
        (chain([1, 1], dense(3), node("Sigmoid")), ["(>= Y_0 1.001)"], "unsat"),
        (chain([1, 1], dense(1e-9), node("Sigmoid")), ["(>= Y_0 0.9)"], "sat"),
        (TAIL, ["(>= Y_0 1.01)"], "unsat"),
        (TAIL, ["(>= Y_0 0.99)"], "sat"),
        (IDENTITY, ["(or (and (<= 0 X_0 1) (>= Y_0 2)) (and (<= X_0 0) (>= Y_0 1)))"], "unsat"),
        (chain([1, 1], dense([[1], [1]]), RELU, dense([1, -1])), ["(>= Y_0 1e30)"], "unknown"),
    ],
)
def test_unbounded_inputs(tmp_path, monkeypatch, model, assertions, verdict, attack):
    monkeypatch.setattr(heuristics, "SECONDS_IN_A_WIDER_FENCE", 30 if verdict == "sat" else 0.05)
    files = save(tmp_path, model, vnnlib(1, 1, *assertions))
    result = relucid.verify(*files, attack=attack, arithmetic="real", timeout=30)
    assert result.verdict == verdict
    assert verdict != "unknown" or result.reason.endswith("input X_0 has no lower bound.")
    if verdict == "sat":
        assert run(model, [result.witness.inputs])[0, 0] >= float(assertions[-1].split()[-1][:-1])


def test_a_proof_in_float32_covers_every_finite_input(monkeypatch, no_grace):
    monkeypatch.setattr(heuristics, "SECONDS_IN_A_WIDER_FENCE", 0.05)
    clipped = chain([1, 1], node("Clip", -1.0, 1.0), dense(3))
    result = relucid.verify(clipped, Y[0] >= 3.01, timeout=30)
    assert (result.verdict, result.arithmetic) == ("unsat", "float32")
    result = relucid.verify(chain([1, 1], dense(3), node("Tanh")), Y[0] >= 1.01, attack=False, timeout=30)
    assert result.verdict == "unknown" and "overflow" in result.reason and "--arithmetic real" in result.reason


def test_a_pin_is_rounded_in_a_region_that_lies_beyond_its_constants():
    far = (X[0] * 10 == 1) & (X[1] >= 1000 * X[2]) & (X[2] >= 1)
    assert relucid.verify(chain([1, 3], RELU), far & (Y[0] >= 0.100000001), attack=False, timeout=30).verdict == "sat"


def test_an_integer_type_bounds_its_input():
    model = chain([1, 1], node("Cast", to=TensorProto.FLOAT))
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.INT8
    assert [relucid.verify(model, Y[0] >= limit).verdict for limit in (126.5, 127.5)] == ["sat", "unsat"]


@pytest.mark.parametrize(
    ("model", "arithmetic", "region", "largest"),
    [
        (chain([1, 1], RELU, dense(-1)), "real", X[0] >= -1, 0),
        (chain([1, 1], dense(2), node("Tanh"), dense([[1], [-1]]), RELU, dense([1, 1])), "real", X[0] <= 1, 1),
        (
            chain([1, 1], RELU, dense([[1], [1]]), node("Clip", 0.0, 4.0), dense([2, -1])),
            "real",
            (X[0] <= 0) | relucid.box(1, 2),
            2,
        ),
        (chain([1, 1], node("Clip", -1.0, 1.0), dense(3)), "float32", X[0] >= 0, 3),
    ],
)
def test_certificates_in_an_unbounded_region(model, arithmetic, region, largest, tmp_path, monkeypatch):
    monkeypatch.setattr(heuristics, "SECONDS_IN_A_WIDER_FENCE", 0.05)
    monkeypatch.setattr("relucid.api.checking._compare_hashes", lambda *_: None)
    path, false, true = tmp_path / "proof", region & (Y[0] >= largest - 0.1), region & (Y[0] >= largest + 0.1)
    for formula, other, verdict in ((false, true, "sat"), (true, false, "unsat")):
        assert relucid.verify(model, formula, certificate=path, arithmetic=arithmetic).verdict == verdict
        assert relucid.check(path, model, formula) and not relucid.check(path, model, other)


@pytest.mark.parametrize("kind", KINDS)
def test_extended_intervals_hold_at_far_points(kind):
    random = np.random.default_rng(0)
    for _ in range(4):
        first, second = (random.integers(-1, 2, (4, size)) * random.random((4, size)) for size in (3, 4))
        network = relucid.load_network(chain([1, 3], dense(first), node(kind), dense(second)))
        low, high = random.choice([-np.inf, -1.0], 3), random.choice([np.inf, 2.0], 3)
        points = np.clip(random.normal(size=(300, 3)) * 10.0 ** random.integers(-1, 12, (300, 3)), low, high).T
        intervals = extended_intervals(network, (low, high))
        with np.errstate(all="ignore"):
            values = network.graph.evaluate(points)
            checked = {}
            with suppress(Rejected):  # it follows fewer operators
                checked = endless_intervals(network.graph, (low, high))
        assert checked or kind not in ("Relu", "Sigmoid", "Tanh")
        for number, own in values.items():
            room = 1e-12 * np.abs(own)
            for least, most in (intervals.of(number), checked.get(number, intervals.of(number))):
                assert (least[:, None] <= own + room).all() and (own - room <= most[:, None]).all()


def test_a_violation_by_rounding_is_looked_for_in_an_unbounded_region_too(tmp_path):
    model = chain([1, 1], node("Add", 2.0**24), RELU, node("Sub", 2.0**24))
    files = save(tmp_path, model, vnnlib(1, 1, "(>= X_0 0.7)", "(<= Y_0 0.5)"))
    assert relucid.verify(*files).verdict == "sat"
    assert relucid.verify(*files, arithmetic="real").verdict == "unsat"
