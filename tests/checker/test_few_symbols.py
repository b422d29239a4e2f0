"""The affine forms that the step BOXES tries first."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from certificates import assert_no_mutation_proves, certified, claim, forge, proof_in
from models import RELU, chain, dense, node, run, shaped

import relucid
from relucid import X, Y
from relucid.checker import matrices
from relucid.checker.arithmetic import Cases
from relucid.checker.few_symbols import FewSymbols
from relucid.checker.many_boxes import LightClaim
from relucid.core.budget import Budget
from relucid.core.rounding import as_fractions
from relucid.formats.certificate import Kind
from relucid.graph.graph import INPUT
from relucid.spec.formula import all_of, any_of

BOTH_SIDES = (Y[0] <= 0) & (Y[0] >= 0)
MIDDLES = {
    "relu": [RELU],
    "clip": [node("Clip", -0.3, 0.7)],
    "reciprocal": [node("Add", 20.0), node("Reciprocal")],
    "square": [node("Mul", "scores")],
    "pool": [node("MaxPool", kernel_shape=[2], pads=[0, 1])],
    "convolution": [node("Conv", np.random.default_rng(0).normal(size=(3, 3, 3)), pads=[1, 1])],
}


def of_a_set(*middle):
    """The rows of its input share their weights, and the last column of each masks it, as in MSCN."""
    random = np.random.default_rng(0)
    return chain(
        [1, 3, 3],
        node("Slice", np.array([2]), np.array([3]), np.array([2]), name="mask"),
        node("MatMul", random.normal(size=(3, 6)), source="X"),
        replace(node("Add", random.normal(size=6)), name="scores"),
        *middle,
        node("MatMul", random.normal(size=(6, 4))),
        RELU,
        node("Mul", "mask"),
        shaped(1, 12),
        dense(random.normal(size=(1, 12)), [0.1]),
    )


def boxes(random, width, count=12):
    """Threes of them share their pinned inputs. Each frees up to three others, and one of those is a mask."""
    low = np.repeat(random.normal(size=(count // 3, 9)), 3, axis=0)
    low[:, :3] = random.normal(size=(count, 3))
    high = low.copy()
    high[:, :3] += width * (random.random((count, 3)) < 0.6)
    return low, high


@np.errstate(all="ignore")
def least_margins(own, low, high, caution=1.0):
    steps = np.zeros(len(low), np.intp)
    return FewSymbols(own, caution, Budget()).least_margins(Cases(low, high, low[:, :0], steps, steps, low[:, :0]))


def exact_margins(own, points):
    def at(point):
        values = {INPUT: as_fractions(point)}
        for each in own.graph.nodes:
            values[each.id] = own.rules[each.id].exactly([values[source] for source in each.sources])
        return values[own.graph.last]

    return np.array(list(map(at, points)))


@pytest.mark.parametrize("middle", MIDDLES)
def test_the_forms_enclose_exact_fractions_closely(monkeypatch, middle):
    monkeypatch.setattr(matrices, "_FEW_ENTRIES", 0)
    monkeypatch.setattr(matrices, "_FEW_ENTRIES_PER_ELEMENT", 0)
    own, random = claim(of_a_set(*MIDDLES[middle]), BOTH_SIDES, "real"), np.random.default_rng(1)
    for width in (0, 1e-8, 0.01, 1):
        low, high = boxes(random, width)
        least = least_margins(own, low, high)
        for _ in range(3):
            exact = exact_margins(own, np.where(random.random(low.shape) < 0.5, low, high))
            assert (as_fractions(least) <= exact).all()
        assert (exact - least < 1e-6 + 1000 * width).all()


@pytest.mark.parametrize("width", [0, 0.125])
def test_the_forms_pay_for_what_float64_absorbs(width):
    own = claim(chain([1, 1], node("Add", 2.0**60), RELU, node("Sub", 2.0**60), RELU), BOTH_SIDES, "real")
    low, high = np.array([[0.75]]), np.array([[0.75 + width]])
    assert (least_margins(own, low, high) <= [0.75, -0.75 - width]).all()
    assert least_margins(own, low, high, caution=0.0)[0, 1] > -0.75


@pytest.mark.parametrize("middle", [node("Sigmoid"), node("Sin"), node("Floor"), node("Softmax")], ids=lambda x: x.op)
def test_the_forms_enclose_onnxruntime(middle):
    model, random = of_a_set(middle), np.random.default_rng(2)
    own = claim(model, BOTH_SIDES, "float32")
    for width in (0, 0.01, 2):
        low, high = (end.astype(np.float32).astype(float) for end in boxes(random, width))
        least = least_margins(own, low, high)
        assert np.isfinite(least).all()
        for _ in range(10):
            seen = run(model, (low + random.choice([0, 0.5, 1], low.shape) * (high - low)).astype(np.float32))
            assert (least <= seen * [1, -1]).all()


def test_the_forms_bound_nothing_that_may_be_undefined():
    own = claim(chain([1, 1], node("Log"), RELU, node("Mul", 0.0), dense(1)), BOTH_SIDES, "real")
    for low, high in ((-1.0, 1.0), (-1.0, -1.0), (1.0, np.inf)):
        assert (least_margins(own, np.array([[low]]), np.array([[high]])) == -np.inf).all()


def many_sets(model, spoilt=None):
    """Each option frees one input, and asks for an output below its range. The `spoilt` one can be met."""
    options, random = [], np.random.default_rng(3)
    for number, low in enumerate(random.integers(-8, 8, (20, 9)) / 8):
        high = low + (np.arange(9) == 3 * (number % 3))
        least = float(run(model, np.linspace(low, high, 101, dtype=np.float32)).min())
        limit = round(least + (1e-3 if number == spoilt else -0.01), 4)
        options.append(all_of((X[k] >= low[k]) & (X[k] <= high[k]) for k in range(9)) & (Y[0] <= limit))
    return any_of(options)


def test_the_forms_alone_certify_boxes_that_pin_most_inputs(tmp_path, monkeypatch):
    model, path = of_a_set(node("Sigmoid")), tmp_path / "proof"
    with monkeypatch.context() as patch:
        patch.setattr(LightClaim, "_by_zonotopes", None)
        _, kinds = certified(path, model, many_sets(model))
    assert kinds == {Kind.BOXES, Kind.SPLIT, Kind.FORWARDS, Kind.LEAF}
    for spoilt in (0, 19):
        assert not forge(path, model, many_sets(model, spoilt))
    assert_no_mutation_proves(path, model, many_sets(model, 7), np.random.default_rng(0), 10)


def test_the_stored_certificate_of_version_3_holds_for_its_own_query_alone(tmp_path):
    folder, path = Path(__file__).parents[1] / "stored" / "certificates-3" / "sets", tmp_path / "proof.gz"
    path.write_bytes((folder / "unsat.cert.gz").read_bytes())
    assert Kind.BOXES in proof_in(path).steps["kind"]
    assert relucid.check(path, folder / "f.onnx", folder / "unsat.vnnlib")
    assert "does not rule out" in forge(path, folder / "f.onnx", relucid.load_property(folder / "sat.vnnlib")).reason
