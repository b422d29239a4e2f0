"""Float64 bounds against exact arithmetic, on networks built to lose digits."""

import math
from fractions import Fraction

import numpy as np
import pytest
import z3
from models import RELU, chain, dense, node

import relucid
from relucid import Y, box
from relucid.basics.budget import Budget
from relucid.basics.rounding import Reals, as_fractions
from relucid.domains.backsub import back_substitute
from relucid.ops import PiecewiseLinear
from relucid.solvers.lp import LinearProgram
from relucid.solvers.simplex import Simplex

SEEDS = range(25)


def ill_conditioned(random):
    def weights(*shape):
        return random.normal(size=shape) * 10.0 ** random.integers(-6, 7, shape)

    first = weights(2, 2)
    twins = np.vstack([first, first * (1 + 1e-13)])  # the next layer nearly cancels them
    steps = [
        dense(twins, weights(4)),
        node("Abs"),
        dense(np.hstack([first, -first]), weights(2)),
        RELU,
    ]
    return chain([1, 2], *steps, node("Div", 3.0), dense(weights(1, 2)), dtype=np.float64)


@pytest.mark.parametrize("seed", SEEDS)
def test_bounds_enclose_exact_values_and_no_engine_refutes_one(solve, seed):
    random = np.random.default_rng(seed)
    network, low = relucid.load_network(ill_conditioned(random)), random.normal(size=2)
    high = low + 10.0 ** random.integers(-15, 1, 2)
    corners = as_fractions(np.array([[a, b] for a in (low[0], high[0]) for b in (low[1], high[1])]).T)
    values = network.graph.evaluate(corners)
    with np.errstate(all="ignore"):
        bounds = back_substitute(network.graph, (low, high), None, Budget())
    for number, exact in values.items():
        assert (as_fractions(bounds.low[number])[:, None] <= exact).all()
        assert (exact <= as_fractions(bounds.high[number])[:, None]).all()
    assert solve(network, box(low, high) & (Y[0] >= values[network.graph.last].max())).verdict == "sat"


@pytest.mark.parametrize(
    "activation", [PiecewiseLinear.hinge(0.1), PiecewiseLinear.hinge(-1), PiecewiseLinear.clip(-0.3, 0.7)]
)
def test_lines_enclose_an_activation(activation):
    random = np.random.default_rng(0)
    low = random.normal(size=200) * 10.0 ** random.integers(-9, 9, 200)
    high = low + np.abs(random.normal(size=200)) * 10.0 ** random.integers(-9, 9, 200)
    lines = activation.relax(low, high)
    for x in map(as_fractions, (low, high, *(np.clip(point, low, high) for point in activation.breakpoints))):
        lower, upper = (as_fractions(line.slope) * x + as_fractions(line.offset) for line in lines)
        assert (lower <= activation.evaluate(x)).all() and (activation.evaluate(x) <= upper).all()


def test_reals_know_their_error():
    a, b = Reals.rounded(["0.1", "1e-320", "123456789.123456789"]), Reals.rounded(["-0.1000000001", "3", "7e-5"])
    for number in (a, a + b, a * b, (a + b).reciprocal() * a, Reals.rounded(["0.01"]).sqrt()):
        assert (abs(as_fractions(number.value) - number.exact) <= as_fractions(number.radius)).all()


@pytest.mark.parametrize("seed", range(100))
def test_exact_simplex_agrees_with_z3(seed):
    random, names = np.random.default_rng(seed), z3.Reals("a b c")
    simplex, solver, rows = Simplex(Budget()), z3.Solver(), []
    for _ in range(8):
        weights, limit, strict = random.integers(-1, 2, 3).tolist(), int(random.integers(-1, 2)), random.random() < 0.4
        rows.append((weights, limit, strict))
        simplex.require({i: Fraction(weight) for i, weight in enumerate(weights)}, Fraction(limit), strict)
        total = z3.Sum([weight * name for weight, name in zip(weights, names, strict=True)])
        solver.add(total < limit if strict else total <= limit)
        point = simplex.solve()
        assert (point is not None) == (solver.check() == z3.sat)
        for weights, limit, strict in rows if point else ():
            total = sum(weight * point.get(i, 0) for i, weight in enumerate(weights))
            assert total < limit if strict else total <= limit


def test_lp_bound_holds_for_any_multipliers():
    lp = LinearProgram(np.zeros(2), np.ones(2))
    lp.add_rows(np.zeros(2, int), np.arange(2), np.array([3.0, 3.0]), np.array([1.0]), np.array([np.inf]))
    assert Fraction(1, 3) - Fraction(1, 10**12) < lp.minimise(np.ones(2), 9).bound <= Fraction(1, 3)
    with np.errstate(all="ignore"):
        for dual in (-5, 0, 0.3333333333333334, 7, 1e308, np.nan, np.inf):
            assert lp.proved_bound(np.ones(2), np.array([dual])) <= Fraction(1, 3)
    lp.limits.high[:] = 0.1
    assert lp.minimise(np.ones(2), 9).bound == math.inf
