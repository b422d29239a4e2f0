"""Halving without the kernel: products and Softmax that have no phases, and boxes that have no finite bounds."""

import numpy as np
import pytest
from models import RELU, chain, dense, node, run

import relucid
from relucid import X, Y, box
from relucid.graph import spelling

_HALVES = node("Split", name=["a", "b"], axis=1, num_outputs=2)
PRODUCT = chain([1, 2], _HALVES, node("Mul", "b"))
_RANDOM = np.random.default_rng(0)
MODELS = {
    "products": chain(
        [1, 2],
        dense(_RANDOM.normal(size=(6, 2)), _RANDOM.normal(size=6)),
        _HALVES,
        node("Mul", "b"),
        RELU,
        dense(_RANDOM.normal(size=(2, 3))),
    ),
    "softmax": chain(
        [1, 2],
        dense(_RANDOM.normal(0, 2, (5, 2)), _RANDOM.normal(size=5)),
        node("Softmax"),
        dense(_RANDOM.normal(size=(2, 5))),
    ),
}
SQUARE = box([-1, -1], 1)
GRID = np.stack(np.meshgrid(*[np.linspace(-1, 1, 65)] * 2), axis=-1).reshape(-1, 2)
ALONE = {"attack": False, "timeout": 50}


@pytest.fixture(autouse=True)
def unspelt(monkeypatch):
    for name in ("_MOST_ELEMENTWISE_PRODUCTS", "_MOST_MATRIX_PRODUCTS", "_MOST_SOFTMAX_UNITS"):
        monkeypatch.setattr(spelling, name, 0)


@pytest.mark.parametrize("engine", ["bisect", "auto"])
@pytest.mark.parametrize("name", MODELS)
def test_halving_decides_on_both_sides_of_a_grids_maximum(name, engine):
    outputs = run(MODELS[name], GRID)[:, 1].astype(float)
    for share, verdict in ((-0.01, "sat"), (0.02, "unsat")):
        unwanted = SQUARE & (Y[1] >= outputs.max() + share * np.ptp(outputs))
        assert relucid.verify(MODELS[name], unwanted, engine=engine, **ALONE).verdict == verdict


@pytest.mark.parametrize("name", MODELS)
def test_halving_closes_a_bracket_around_a_grids_maximum(name):
    lead = np.subtract(*run(MODELS[name], GRID).T).max()
    bracket = relucid.reach(MODELS[name], 0, value_range=(-1, 1), tolerance=1e-3, engine="bisect", **ALONE)
    assert bracket.verdict == "converged" and lead <= bracket.upper <= bracket.lower + 1.1e-3


@pytest.mark.parametrize("arithmetic", ["real", "float32"])
def test_branch_says_why_it_cannot_do_what_bisect_can(arithmetic):
    """On x + y <= 1, the product is at most a quarter, but no one plane shows it."""
    unwanted = box([0, 0], 1) & (X[0] + X[1] <= 1) & (Y[0] >= 0.26)
    result = relucid.verify(PRODUCT, unwanted, engine="branch", arithmetic=arithmetic, **ALONE)
    assert result.verdict == "unknown" and "no phase is left to split" in result.reason
    result = relucid.verify(PRODUCT, unwanted, engine="bisect", arithmetic=arithmetic, **ALONE)
    assert result.verdict == "unsat" and result.statistics["boxes"] > 10


def test_a_bracket_that_branch_cannot_close_is_valid_and_not_converged():
    lead = np.subtract(*run(MODELS["softmax"], GRID).T).max()
    bracket = relucid.reach(MODELS["softmax"], 0, value_range=(-1, 1), engine="branch", **ALONE)
    assert bracket.verdict == "unknown" and lead <= bracket.upper < np.inf


def test_a_margin_of_zero_ends_in_unknown_and_hides_no_witness():
    touching = box([0, 0], 1) & (X[0] + X[1] <= 1) & (Y[0] > 0.25)
    result = relucid.verify(PRODUCT, touching, engine="bisect", arithmetic="real", **ALONE)
    assert result.verdict == "unknown" and "within rounding" in result.reason
    assert relucid.verify(PRODUCT, SQUARE & (Y[0] < 0), engine="bisect", arithmetic="real", **ALONE).verdict == "sat"


def test_a_single_point_is_decided():
    for limit, verdict in ((0.1, "sat"), (0.125, "sat"), (0.13, "unsat")):
        unwanted = box([0.5, 0.25], [0.5, 0.25]) & (Y[0] >= limit)
        assert relucid.verify(PRODUCT, unwanted, engine="bisect", arithmetic="real", **ALONE).verdict == verdict


@pytest.mark.parametrize("engine", ["planet", "star", "milp"])
def test_the_engines_for_piecewise_linear_networks_refuse(engine):
    with pytest.raises(relucid.InputError, match="products"):
        relucid.verify(PRODUCT, SQUARE & (Y[0] >= 0.5), engine=engine)


def unrolled_controller(steps):
    """x += 0.05 (x^3 / 2 - 4 x), which shrinks x on [-1, 1]. Intervals overflow on so many cubes."""
    nodes = [node("Identity", name="x0")]
    for step in range(steps):
        nodes += [node("Pow", 3.0), node("Mul", 0.125, name=f"cube{step}"), node("Sub", f"x{step}"), node("Mul", 0.2)]
        nodes.append(node("Add", f"x{step}", name=f"x{step + 1}"))
    return chain([1, 1], *nodes)


@pytest.mark.parametrize("arithmetic", ["real", "float32"])
def test_a_long_unrolled_loop_is_proved_in_either_arithmetic(arithmetic):
    model, options = unrolled_controller(70), {"arithmetic": arithmetic, "attack": False, "timeout": 60}
    largest = run(model, [[2.6]])[0, 0]
    assert relucid.verify(model, box([-2.6], 2.6) & (Y[0] >= largest + 0.01), **options).verdict == "unsat"


@pytest.mark.parametrize("arithmetic", ["real", "float32"])
@pytest.mark.parametrize(("offset", "verdict"), [(0.1, "unsat"), (-0.1, "sat")])
def test_a_box_with_no_finite_bounds_is_halved(arithmetic, offset, verdict):
    """The divisor is `2 |x| - relu(x + 0.3) - relu(0.3 - x) + 0.6 + offset`, whose least value is the offset."""
    divisor = dense([[1], [-1], [1], [-1]], [0, 0, 0.3, 0.3]), RELU, dense([[2, 2, -1, -1]], [0.6 + offset])
    model = chain([1, 1], *divisor, node("Reciprocal"))
    result = relucid.verify(model, box([-1], 2) & (Y[0] >= 11), arithmetic=arithmetic, attack=False, timeout=60)
    assert result.verdict == verdict
