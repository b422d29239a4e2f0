"""Comparisons, choices and casts to whole numbers, against onnxruntime."""

import itertools

import numpy as np
import pytest
from models import chain, dense, node, parsed, run
from onnx import TensorProto

import relucid
from relucid import InputError, X, Y, box
from relucid.core.options import DOMAINS
from relucid.ops.jumps import Indicator, Truncation

FLOAT, INTEGER, TRUTH = (node("Cast", to=kind) for kind in (TensorProto.FLOAT, TensorProto.INT32, TensorProto.BOOL))
MIXED = dense([[2, 1], [-1, 3]], [0.03, -0.21], name="z")
MODELS = {
    **{name: [node(name, [0.3, 0.0]), FLOAT] for name in ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")},
    "threshold": [node("Greater", 0.5), node("Where", "z", -1.5)],
    "two branches": [node("Neg", name="n"), node("Less", "z"), node("Where", "X", "n")],
    "two constants": [node("Less", 0.0), node("Not"), node("Where", [1.0, 2.0], -0.5)],
    **{
        name: [node("Greater", 0.0, name="c"), node("Less", 0.4, source="X"), node(name, "c"), FLOAT]
        for name in ("And", "Or", "Xor")
    },
    "truncation": [INTEGER, FLOAT],
    "integers": [INTEGER, node("Mul", np.int32(3)), node("Sub", np.int32(1)), FLOAT],
    "equal integers": [INTEGER, node("Equal", np.int32(-1)), FLOAT],
    "integer as truth": [INTEGER, TRUTH, FLOAT],
    "constant base": [node("Pow", [2.0, 0.5], position=1)],
}


@pytest.mark.parametrize("arithmetic", ["real", "float32"])
@pytest.mark.parametrize("name", MODELS)
def test_the_largest_output_is_that_of_a_grid(name, arithmetic, no_attained_ranges):
    model = chain([1, 2], MIXED, *MODELS[name], dense([[1, -0.7]]))
    network, largest = (
        relucid.load_network(model),
        run(model, itertools.product(np.linspace(-1, 1, 41), repeat=2)).max(),
    )

    def verdict(level, attack):
        unwanted = box([-1, -1], 1) & (Y[0] >= level)
        return relucid.verify(network, unwanted, attack=attack, arithmetic=arithmetic, timeout=10).verdict

    assert verdict(largest - 0.01, attack=True) == "sat"
    assert verdict(largest - 0.01, attack=False) != "unsat"  # an LP's own point lies on the jump
    assert verdict(largest + 0.25, attack=False) == "unsat"
    for domain in ("interval", "symbolic", "zonotope", "backsub", "star"):
        assert relucid.bounds(network, box([-1, -1], 1), domain).upper[0] >= largest - 1e-5


@pytest.mark.parametrize("arithmetic", ["real", "float32"])
def test_a_tie_is_exact_and_no_value_lies_within_a_jump(arithmetic):
    def verdict(step, low, high, unwanted):
        model = chain([1, 1], step, FLOAT)
        return relucid.verify(model, box([low], high) & unwanted, arithmetic=arithmetic, timeout=10).verdict

    assert verdict(node("Equal", 0.0), 0, 0, Y[0] <= 0.5) == "unsat"
    assert verdict(node("Equal", 0.0), -1, 2, Y[0] >= 0.5) == "sat"
    assert verdict(node("Equal", 0.25), -1, 2, Y[0] >= 0.5) != "unsat"
    assert verdict(node("Greater", 0.0), -1, 0, Y[0] >= 0.5) == "unsat"
    assert verdict(node("GreaterOrEqual", 0.0), -1, 0, Y[0] >= 0.5) == "sat"
    assert verdict(node("Greater", 0.3), -1, 1, (Y[0] >= 0.1) & (Y[0] <= 0.9)) == "unsat"
    assert verdict(INTEGER, -5, 5, (Y[0] >= 2.1) & (Y[0] <= 2.9)) == "unsat"
    assert verdict(INTEGER, 1.5, 2, (Y[0] >= 2) & (X[0] <= 2)) == "sat"


@pytest.mark.parametrize("op", [Indicator((1, 0, 1)), Indicator((0, 0, 1)), Truncation(-128, 127)], ids=repr)
def test_phases_and_lines_cover_every_point(op):
    random = np.random.default_rng(0)
    low, high = np.sort(random.normal(0, [[0.5, 3, 40]] * 2, (200, 2, 3)).transpose(1, 0, 2).reshape(2, -1), axis=0)
    x = low + (high - low) * random.random(len(low))
    x = np.where((low < np.rint(x)) & (np.rint(x) < high) & (random.random(len(low)) < 0.5), np.rint(x), x)
    (first, last), is_covered = op.phase_range(low, high), np.zeros(len(x), bool)
    for phase in range(op.phase_count):
        start, end = op.between(low, high, *[np.clip(phase, first, last)] * 2)
        holds = (start <= x) & (x <= end)
        for slope in (0.0, 0.3, 1.0):
            least, most = op.offset_range(slope, start, end)
            holds &= (least <= op.evaluate(x) - slope * x) & (op.evaluate(x) - slope * x <= most)
        is_covered |= holds
    assert is_covered.all()


def test_integers_that_may_wrap_prove_nothing():
    model = chain([1, 1], INTEGER, node("Mul", np.int32(2**30)), FLOAT)
    assert run(model, [[2.5]]) < 0
    unwanted = box([2.2], 2.8) & (Y[0] <= 0)
    assert relucid.verify(model, unwanted, arithmetic="float32", attack=False, timeout=5).verdict != "unsat"
    with pytest.raises(InputError, match="not supported on int32"):
        relucid.load_network(chain([1, 1], INTEGER, node("Div", np.int32(2)), FLOAT))


@pytest.mark.parametrize("unwanted", [Y[0] <= -1, Y[0] >= 150], ids=["if it wraps", "if it does not"])
def test_integers_wrap_over_the_reals_too(unwanted):
    model = parsed("g (int8[1] i) => (int8[1] y) { y = Add(i, i) }")
    options = {"arithmetic": "real", "engine": "branch", "attack": False, "threads": 1, "timeout": 30}
    assert "wraps around" in relucid.verify(model, box([70], 100) & unwanted, **options).reason
    assert relucid.verify(model, box([0], 60) & unwanted, **options).verdict == "unsat"


@pytest.mark.parametrize("jump", [node("Greater", [-5.0, 0.5]), INTEGER], ids=lambda step: step.op)
def test_a_jump_that_the_region_never_crosses_keeps_its_value(jump):
    bent = dense([[0, 1], [0, -1]], source="X"), node("Relu"), dense([[1, -1]], name="r")
    model = chain([1, 2], *bent, node("Identity", source="X"), jump, FLOAT, dense([[1, 0]]), node("Add", "r"))
    region = box([1.2, -1], [1.3, 1])
    assert relucid.verify(model, region & (Y[0] >= 1.5), engine="branch", attack=False, timeout=10).verdict == "sat"
    for domain in set(DOMAINS) - {"exact"}:
        ranges = relucid.bounds(model, region, domain)
        assert ranges.lower[0] <= 0 and ranges.upper[0] >= 2, domain


@pytest.mark.parametrize("domain", ["symbolic", "relaxed"])
def test_a_comparison_that_falls_is_not_taken_to_rise(domain):
    model = chain([1, 1], node("Relu"), node("Less", 0.5), FLOAT)
    ranges = relucid.bounds(model, box([-1], 1), domain)
    assert ranges.lower[0] <= 0 and ranges.upper[0] >= 1


def test_networks_with_jumps_can_be_compared():
    first, second = (chain([1, 1], node("Greater", limit), FLOAT) for limit in (0.2, 0.6))
    assert relucid.compare(first, second, box([0], 1), 0.5, engine="bisect", attack=False, timeout=10).verdict == "sat"


def test_reducing_a_network_with_jumps_is_refused():
    with pytest.raises(InputError, match="comparisons"):
        relucid.reduce(chain([1, 2], MIXED, node("Greater", 0.0), FLOAT), "exact", query=box([0, 0], 1))
