"""Float64 bounds against exact arithmetic, on networks built to lose digits."""

import math
from dataclasses import replace
from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pytest
import z3
from models import RELU, chain, dense, node

import relucid
from relucid import Y, box
from relucid.bounding import blocks, folding
from relucid.bounding.compiled import CompiledStepper
from relucid.bounding.conflicts import Conflicts
from relucid.bounding.device import Device
from relucid.bounding.difference import tighten_in_step
from relucid.bounding.dual import FROM_PARENT, Dual
from relucid.bounding.folding import FoldedNetwork
from relucid.bounding.ladder import back_substitute
from relucid.bounding.tightening import Tightening
from relucid.core.budget import Budget
from relucid.core.rounding import Reals, as_fractions
from relucid.graph.graph import Graph
from relucid.ops import Maximum, Piecewise, PiecewiseLinear, Power, Staircase
from relucid.ops.jumps import Ceil, Floor, Indicator, Round, Truncation
from relucid.solvers.lp import LinearProgram
from relucid.solvers.simplex import Simplex
from relucid.spec.pair import paired

SEEDS = range(25)
ABS = PiecewiseLinear.hinge(-1.0)
BENDS = {
    "abs": ABS,
    "clip": PiecewiseLinear.clip(-0.3, 0.7),
    "staircase": Staircase(-8, 7),
    "square": Power(2.0),
    "cube": Power(3.0),
    "comparison": Indicator((1, 0, 0)),
    "sign": Indicator((-1, 0, 1)),
    "floor": Floor(),
    "ceiling": Ceil(),
    "nearest": Round(),
    "cast": Truncation(-(2**53), 2**53),
    "maximum": Maximum(np.array([[0, 2], [1, 3], [2, 1], [3, 0]]), 4),
}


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


def bent(network, op):
    nodes = (replace(each, op=op) if each.op == ABS else each for each in network.graph.nodes)
    return replace(network, graph=Graph((2,), tuple(nodes)))


def sampled(network, weights, random):
    """Bounds on a weighted sum of the outputs over a box around a kink, and exact values in that box."""
    graph = network.measuring(network.variables["Y"], np.zeros(len(weights), int), np.array(weights))
    first, centre = graph.nodes[0].op, random.normal(size=2)
    if random.random() < 0.7:
        centre[0] -= first.evaluate(centre[:, None])[0, 0] / first.linear(np.eye(2))[0, 0]
    radius = (1 + np.abs(centre)) * 10.0 ** random.integers(-15, 2)
    low, high = centre - radius, centre + radius
    points = np.clip(centre + radius * random.choice([-2, -0.5, 0, 0.3, 2], (24, 2)), low, high)
    return back_substitute(graph, (low, high), None, Budget()), graph.evaluate(as_fractions(points.T))


def has_phases(bounds, phases, values):
    """Which points have all these phases."""
    inside = True
    for each, op in bounds.graph.nonlinear():
        x, own = values[each.sources[0]], phases[each.id]
        if isinstance(op, Maximum):
            inside &= ((x[op.groups] == values[each.id][:, None]) & own[..., None]).any(axis=1).all(axis=0)
        elif isinstance(op, Piecewise) and not op.is_continuous:
            inside &= np.take_along_axis(own, op.phase_at(x), axis=1).all(axis=0)
        else:
            low, high = op.narrow(bounds.low[each.sources[0]], bounds.high[each.sources[0]], own)
            inside &= ((low[:, None] <= x) & (x <= high[:, None])).all(axis=0)
    return inside


@np.errstate(all="ignore")
@pytest.mark.parametrize("form", ["listed", "matrix-free", "compiled"])
@pytest.mark.parametrize("bend", BENDS)
def test_subproblems_and_conflicts_bound_the_exact_values_in_them(bend, form, monkeypatch):
    if form == "compiled":
        monkeypatch.setattr(Dual, "_stepper", lambda *_: CompiledStepper(Device()))
    if form == "matrix-free":
        monkeypatch.setattr(folding, "_MOST_LISTED", 0)
    for seed in SEEDS[: 6 if form == "compiled" else 12]:
        random = np.random.default_rng(seed)
        network = bent(relucid.load_network(ill_conditioned(random)), BENDS[bend])
        bounds, values = sampled(network, [(-1.0) ** seed], random)
        folded, exact = FoldedNetwork.of(bounds, Budget()), values[bounds.graph.last][0]
        dual = Dual(folded, folded.reading(bounds.graph.last, np.zeros(1, int)), Device())
        batch, conflicts = dual.roots(np.ones((1, 1)), np.full(1, -np.inf)), Conflicts(dual)
        level, covered = float(np.median(exact.astype(float))), np.zeros(len(exact), bool)
        for depth in range(4):
            is_cut, _ = conflicts.cut(states := batch.states.copy())
            improved = dual.improve(batch, FROM_PARENT, np.inf, Budget())
            conflicts.learn(improved, level)
            batch = improved.subproblems
            for state, implied, cut, bound in zip(batch.states, states, is_cut, batch.bound.tolist(), strict=True):
                inside, left = (
                    has_phases(bounds, dual.phases(each, bounds.phases), values) for each in (state, implied)
                )
                assert (exact[inside] >= bound).all() and (exact[inside & (cut | ~left)] > level).all(), seed
                covered |= inside & (depth == 3 or (batch.choices[:, 0] < 0).any())
            if not len(batch := batch.take(batch.choices[:, 0] >= 0)):
                break
            batch = dual.split(batch)
        assert covered.all(), seed


def ill_conditioned_convolutions(random):
    def weights(*shape):
        return random.normal(size=shape) * 10.0 ** random.integers(-6, 7, shape)

    first, second = weights(1, 1, 2), weights(2, 1, 3)
    steps = [
        node("Conv", np.vstack([first, first * (1 + 1e-13)]), pads=[1, 1]),
        node("Mul", weights(1), name="skip"),
        node("Abs"),
        node("Conv", np.hstack([second, -second]), weights(2), pads=[1, 1]),  # it nearly cancels the two channels
        node("Add", "skip"),
        RELU,
        node("AveragePool", kernel_shape=[3]),
    ]
    return chain([1, 1, 2], *steps, node("Flatten"), dense(weights(1, 2)), dtype=np.float64)


@np.errstate(all="ignore")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_bounds_through_convolutions_enclose_exact_values(is_compiled, monkeypatch):
    monkeypatch.setattr(blocks._MappedMatrix, "_is_worth_compiled_code", lambda *_: is_compiled)
    if is_compiled:
        monkeypatch.setattr(Dual, "_stepper", lambda *_: CompiledStepper(Device()))
    for seed in SEEDS[:16]:
        random = np.random.default_rng(seed)
        network = relucid.load_network(ill_conditioned_convolutions(random))
        graph = network.measuring(network.variables["Y"], np.zeros(1, int), np.ones(1))
        low = random.normal(size=2)
        high = low + 10.0 ** random.integers(-15, 1, 2)
        corners = as_fractions(np.array([[a, b] for a in (low[0], high[0]) for b in (low[1], high[1])]).T)
        exact = graph.evaluate(corners)[graph.last][0]
        folded = FoldedNetwork.of(back_substitute(graph, (low, high), None, Budget()), Budget())
        dual = Dual(folded, folded.reading(graph.last, np.zeros(1, int)), Device())
        roots = dual.roots(np.array([[1], [-1]]), np.full(2, -np.inf))
        least, negated_most = dual.improve(roots, FROM_PARENT, np.inf, Budget()).proved.tolist()
        assert -math.inf < least <= exact.min() and exact.max() <= -negated_most < math.inf, seed


@np.errstate(all="ignore")
@pytest.mark.parametrize("bend", BENDS)
def test_tightened_arguments_enclose_exact_values(bend):
    for seed in SEEDS[:10]:
        random = np.random.default_rng(seed)
        bounds, values = sampled(bent(relucid.load_network(ill_conditioned(random)), BENDS[bend]), [1.0], random)
        *_, (last, op) = bounds.graph.nonlinear()
        folded, (source,) = FoldedNetwork(bounds, Budget()), last.sources
        for each in bounds.graph.nodes[: bounds.graph.nodes.index(last)]:
            folded.add(each)
        dual = Dual(folded, folded.reading(source, np.arange(2)), Device())
        ends = Tightening(dual, op, np.arange(2), np.full(4, -np.inf), splits=3).finished(Budget()).ends
        assert (ends[:, None] <= np.vstack([values[source], -values[source]])).all(), seed


@np.errstate(all="ignore")
@pytest.mark.parametrize(
    ("first", "second"), [*((name, name) for name in BENDS), ("clip", "staircase"), ("abs", "cast")]
)
def test_differences_of_two_networks_enclose_exact_values(first, second):
    for seed in SEEDS[:8]:
        random = np.random.default_rng(seed)
        model = ill_conditioned(random)
        network, weights = bent(relucid.load_network(model), BENDS[first]), model.graph.initializer[0]
        weights.raw_data = (np.frombuffer(weights.raw_data) * (1 + 10.0 ** -random.integers(1, 16))).tobytes()
        pair = paired(network, bent(relucid.load_network(model), BENDS[second]))
        bounds, values = sampled(pair, [(-1.0) ** seed, -((-1.0) ** seed)], random)
        exact = values[bounds.graph.last][0]
        for rows, elements, factors, least in tighten_in_step(bounds, pair.second_from, np.zeros(1, int), Budget()):
            terms = as_fractions(factors)[:, None] * elements.read(values)
            assert all(end <= terms[rows == row].sum(axis=0).min() for row, end in enumerate(least.tolist())), seed
        assert float(bounds.low[bounds.graph.last][0]) <= exact.min(), seed
        assert exact.max() <= float(bounds.high[bounds.graph.last][0]), seed
        if first == second == "abs":  # the bisection kernel has twins of its own
            query = box(bounds.low[0], bounds.high[0]) & ((-1) ** seed * (Y[0] - Y[1]) >= exact.max())
            assert relucid.verify(replace(pair, replay=None), query, engine="bisect", attack=False).verdict == "sat"


@np.errstate(all="ignore")
@pytest.mark.parametrize("exponent", [2, 3, 7, -1, -2, 0.5, -0.5, 1.5])
def test_lines_enclose_a_power(exponent):
    random, op = np.random.default_rng(0), Power(float(exponent))
    low = random.normal(size=60) * 10.0 ** random.integers(-9, 9, 60)
    low = low if op.is_whole else np.abs(low)
    high = low + np.abs(low) * 10.0 ** random.integers(-15, 2, 60)
    below, above = (op.fan(side, low, high).lines for side in (0, 1))
    # Tangents touch at these shares.
    points = np.clip(low + np.multiply.outer(np.linspace(0, 1, 5), high - low), low, high)
    with localcontext(prec=80):
        for (_, unit), x in np.ndenumerate(points):
            value = Decimal(x) ** Decimal(exponent) if x or exponent > 0 else Decimal(0)
            for sign, lines in ((1, below), (-1, above)):
                for slope, offset in zip(lines.slope[:, unit], lines.offset[:, unit], strict=True):
                    assert sign * (value - Decimal(slope) * Decimal(x) - Decimal(offset)) >= 0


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
