"""The kernel for one layer of ReLUs, against the least value that a MILP of our own gives."""

import numpy as np
import pytest
from certificates import assert_no_mutation_proves, certified
from models import chain, dense, node
from scipy.optimize import Bounds, LinearConstraint, milp

import relucid
from relucid import Y
from relucid.formats.certificate import Kind
from relucid.search import heuristics
from relucid.search.branch.engine import _Brancher


def least_value(weights, bias, outer):
    """Of `outer . relu(weights x + bias)` on [-1, 1]^n. The variables are x, the units' outputs and their phases."""
    (units, inputs), reach = weights.shape, np.abs(weights).sum(axis=1) + np.abs(bias)
    one, big, zero = np.eye(units), np.diag(reach), np.zeros((units, units))
    rows = np.block([[weights, -one, zero], [-weights, one, big], [0 * weights, one, -big]])
    kinds = np.repeat([0, 1, 2], [inputs, units, units])
    found = milp(
        np.concatenate([np.zeros(inputs), outer, np.zeros(units)]),
        constraints=LinearConstraint(rows, ub=np.concatenate([-bias, bias + reach, 0 * bias])),
        integrality=kinds == 2,
        bounds=Bounds(np.where(kinds == 0, -1, 0), np.where(kinds == 1, np.inf, 1)),
        options={"mip_rel_gap": 0},
    )
    return found.fun


@pytest.fixture(autouse=True)
def _kernel_goes_first(monkeypatch):
    monkeypatch.setattr(heuristics, "SHALLOW_DELAY", -1e9)


@pytest.mark.parametrize("seed", range(4))
def test_a_threshold_next_to_the_least_value(seed):
    random = np.random.default_rng(seed)
    scales = 10.0 ** random.integers(-3, 4, 30)  # they leave the function as it is
    weights, bias, outer = random.normal(size=(30, 6)), random.normal(size=30), random.normal(size=30)
    bias[:2] = 20, -20  # two stable units
    least = least_value(weights, bias, outer)
    last = dense([outer / scales, -outer / scales])
    model = chain([1, 6], dense(weights * scales[:, None], bias * scales), node("Relu"), last)
    options = {"engine": "branch", "attack": False, "threads": 1, "arithmetic": ("real", "float32")[seed % 2]}
    for offset, verdict in ((-5e-3, "unsat"), (5e-3, "sat")):
        unwanted = relucid.box([-1] * 6, [1] * 6) & (Y[0] - Y[1] <= 2 * (least + offset))
        result = relucid.verify(model, unwanted, **options)
        assert result.verdict == verdict
        assert verdict == "sat" or result.statistics["shallow subproblems"] > 1


@pytest.mark.parametrize("arithmetic", ["real", "float32"])
def test_the_kernels_rounds_are_a_certificate(arithmetic, tmp_path):
    random, path, region = np.random.default_rng(1), tmp_path / "proof", relucid.box([-1] * 6, 1)
    weights, bias, outer = random.normal(size=(30, 6)), random.normal(size=30), random.normal(size=30)
    model, least = chain([1, 6], dense(weights, bias), node("Relu"), dense([outer])), least_value(weights, bias, outer)
    result, kinds = certified(path, model, region & (Y[0] <= least - 5e-3), engine="branch", arithmetic=arithmetic)
    assert {Kind.CLIP, Kind.SPLIT} <= kinds and "mended leaves" not in result.statistics
    assert_no_mutation_proves(path, model, region & (Y[0] <= least + 1e-4), random)


def test_a_mended_leaf_below_the_kernels_rounds_checks(tmp_path, monkeypatch):
    """Too few rounds leave some leaves to the mender, whose own rounds would get other planes in the whole proof."""
    for name, value in {"SHALLOW_LEAF_ROUNDS": 4, "SMALL_LP_ENTRIES": 0, "FEW_UNITS": 0}.items():
        monkeypatch.setattr(heuristics, name, value)
    decide = _Brancher._decide

    def by_the_kernel_if_possible(brancher, conjunction):
        return (_Brancher._by_shallow_kernel if brancher._is_shallow(conjunction) else decide)(brancher, conjunction)

    monkeypatch.setattr(_Brancher, "_decide", by_the_kernel_if_possible)
    mended = 0
    for random in map(np.random.default_rng, range(8)):
        weights, bias, outer = random.normal(size=(12, 4)), random.normal(size=12), random.normal(size=12)
        model = chain([1, 4], dense(weights, bias), node("Relu"), dense([outer]))
        unwanted = relucid.box([-1] * 4, 1) & (Y[0] <= least_value(weights, bias, outer) - 1e-3)
        mended += certified(tmp_path / "proof", model, unwanted, engine="branch")[0].statistics.get("mended leaves", 0)
    assert mended


def test_a_margin_of_zero_goes_on_to_exact_arithmetic():
    """The output is the sum of 13 sizes, less half of the positive part of the first."""
    weights = np.random.default_rng(0).integers(-3, 4, (13, 4)).astype(float)
    rows, outer = np.vstack([weights, -weights, weights[:1]]), [1] * 26 + [-0.5]
    model, region = chain([1, 4], dense(rows), node("Relu"), dense([outer])), relucid.box([-1] * 4, [2] * 4)
    options = {"engine": "branch", "attack": False, "threads": 1, "arithmetic": "real"}
    assert relucid.verify(model, region & (Y[0] < 0), **options).verdict == "unsat"
    assert relucid.verify(model, region & (Y[0] <= 0), **options).verdict == "sat"
