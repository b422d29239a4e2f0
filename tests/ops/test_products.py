"""Powers and products, against exact arithmetic and onnxruntime."""

from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pytest
from models import RELU, assert_encloses_onnxruntime, chain, dense, node, run
from ops.test_curves import compiled_line, each_engine, intervals

import relucid
from relucid import Y, box
from relucid.core.options import DOMAINS
from relucid.core.rounding import as_fractions
from relucid.graph.products import balanced
from relucid.graph.spelling import with_small_operators_spelt
from relucid.ops import Power
from relucid.search.bisect.curve_tables import tabulated

EXPONENTS = [2.0, 3.0, 4.0, 7.0, -1.0, -2.0, -3.0, 0.5, 0.1, 1.5, -0.5]
HALVES = node("Split", axis=1, num_outputs=2, name=["a", "b"])
PRODUCT = chain([1, 2], HALVES, node("Mul", "b"))


@pytest.mark.parametrize("exponent", EXPONENTS)
def test_lines_and_ranges_enclose_a_power(exponent):
    op, (low, high) = Power(exponent), intervals(80)
    low, high = np.append(low, [0, 0, -1, -1, -3, -1, 1e-200]), np.append(high, [0, 2, 0, 3, 1, 1, 1e-190])
    with np.errstate(all="ignore"):
        odd, interval = op.enclosing(np.full(len(low), -0.3), low, high), op.interval(low, high)
        fans = [op.fan(side, low, high).lines for side in (0, 1)]
    for i, (start, end) in enumerate(zip(low, high, strict=True)):
        below, above = (
            [
                (0, interval[side][i]),
                (-0.3, odd[side].offset[i]),
                *zip(*(part[:, i] for part in fans[side]), strict=True),
            ]
            for side in (0, 1)
        )
        below.append(compiled_line(tabulated((op,)), 0, start, end, 1e-15))
        above.append(np.negative(compiled_line(tabulated((op,)), 1, start, end, 1e-15)))
        if (exponent < 0 and start <= 0 <= end) or (exponent % 1 and start < 0):
            assert all(offset == -np.inf for _, offset in below) and all(offset == np.inf for _, offset in above)
            continue
        assert start == 1e-200 or np.isfinite(below + above).all()
        assert not (np.abs([*fans[0].slope[:, i], *fans[1].slope[:, i]]) > op.steepest(low, high)[i]).any()
        with localcontext(prec=60):
            for x in map(Decimal, np.clip([*np.linspace(start, end, 9), 0], start, end)):
                least, most = (
                    [Decimal(slope) * x + Decimal(offset) for slope, offset in side] for side in (below, above)
                )
                assert max(least) <= x ** Decimal(exponent) <= min(most)


def test_products_and_whole_powers_evaluate_exactly():
    model = chain([1, 2], HALVES, node("Pow", -3.0), node("Mul", "b"), node("Div", "a"))
    network = relucid.load_network(model)
    values = network.graph.evaluate(np.array([[Fraction(2, 3)], [Fraction(-5, 7)]]))
    assert network.variables["Y"].read(values)[0, 0] == Fraction(2, 3) ** -4 * Fraction(-5, 7)


def polynomial(seed):
    random = np.random.default_rng(seed)
    first, last = (dense(3 * random.normal(size=shape), random.normal(size=shape[0])) for shape in ((4, 2), (1, 2)))
    middle = [node("Pow", 3.0), RELU, node("Abs")][seed]
    return chain([1, 2], first, HALVES, middle, node("Mul", "b"), last)


def on_a_grid(model):
    return run(model, np.stack(np.meshgrid(*[np.linspace(-1, 1, 41)] * 2)).reshape(2, -1).T)


@each_engine
@pytest.mark.parametrize("arithmetic", ["real", "float32"])
@pytest.mark.parametrize("seed", range(3))
def test_branching_closes_in_on_the_maximum(seed, arithmetic, engine):
    network, values = relucid.load_network(polynomial(seed)), on_a_grid(polynomial(seed))
    for share, expected in ((-0.02, "sat"), (0.05, "unsat")):
        formula = box([-1, -1], 1) & (Y[0] >= float(values.max() + share * np.ptp(values)))
        result = relucid.verify(network, formula, engine=engine, attack=False, arithmetic=arithmetic, timeout=60)
        assert result.verdict == expected


@pytest.mark.parametrize("options", [{"optimise": True}, *({"domain": name} for name in DOMAINS if name != "exact")])
def test_each_domain_encloses_products(options):
    values = on_a_grid(polynomial(0))
    ranges = relucid.bounds(polynomial(0), box([-1, -1], 1), **options)
    assert -1e6 < ranges.lower.item() <= values.min() and values.max() <= ranges.upper.item() < 1e6


def test_bisection_resolves_a_thin_margin_far_from_zero():
    model = chain([1, 2], HALVES, node("Mul", "b"), node("Sub", "a"))
    for level, expected in ((299 * 1000 - 0.5, "sat"), (299 * 1000 + 0.5, "unsat")):
        formula = box([500, 200], [1000, 300]) & (Y[0] >= level)
        assert (
            relucid.verify(model, formula, engine="bisect", attack=False, timeout=60, arithmetic="real").verdict
            == expected
        )


def test_a_square_is_never_negative():
    square = chain([1, 1], node("Mul", "X"))
    assert (
        relucid.verify(square, box(-1, 2) & (Y[0] < 0), attack=False, timeout=60, arithmetic="real").verdict == "unsat"
    )


@pytest.mark.parametrize("exponent", [None, *EXPONENTS])
def test_the_float32_error_term_covers_onnxruntime(exponent):
    model = PRODUCT if exponent is None else chain([1, 2], node("Abs"), node("Pow", exponent))
    random = np.random.default_rng(0)
    points = random.normal(size=(60, 2)) * 10.0 ** random.integers(-25, 25, (60, 2))
    assert_encloses_onnxruntime(model, points.astype(np.float32))


def test_float32_can_round_a_product_up():
    x = float(np.float32(1 + 3 * 2**-12 + 2**-23))
    formula = box([x, x], [x, x]) & (Y[0] > as_fractions(np.array([x]))[0] ** 2 + Fraction(1, 10**9))
    verdicts = [relucid.verify(PRODUCT, formula, arithmetic=each).verdict for each in ("real", "float32")]
    assert verdicts == ["unsat", "sat"]


@pytest.mark.parametrize("step", [node("Sqrt"), node("Reciprocal")], ids=lambda step: step.op)
@pytest.mark.parametrize("engine", ["bisect", "branch"])
def test_nothing_is_proved_where_a_power_is_undefined(step, engine):
    model, options = chain([1, 1], step), {"engine": engine, "attack": False, "timeout": 60}
    assert relucid.verify(model, box(0.25, 4) & (Y[0] >= 4.01), **options).verdict == "unsat"
    assert relucid.verify(model, box(-1, 4) & (Y[0] >= 4.01), **options).verdict in ("sat", "unknown")


def test_no_witness_lies_where_the_network_is_undefined():
    model = chain([1, 1], node("Sqrt"), node("Sigmoid"))
    for engine in ("auto", "branch"):
        assert relucid.verify(model, box(-2, -1) & (Y[0] >= -1), engine=engine, timeout=60).verdict == "unknown"


@pytest.mark.parametrize(("engine", "levels"), [("bisect", (0.37, 0.38)), ("branch", (0.1, 20))])
def test_two_networks_with_products_are_compared(engine, levels):
    first, second = (chain([1, 2], dense([[1, 2], [weight, -1]]), HALVES, node("Mul", "b")) for weight in (30, 30.125))
    results = [
        relucid.compare(first, second, box([-1, -1], 1), tolerance=level, engine=engine, attack=False, timeout=60)
        for level in levels
    ]
    assert [result.verdict for result in results] == ["sat", "unsat"]  # they differ by x (x + 2 y) / 8


@pytest.mark.parametrize("engine", ["bisect", "branch"])
@pytest.mark.parametrize("arithmetic", ["real", "float32"])
def test_factors_of_very_different_sizes(engine, arithmetic):
    options = {"engine": engine, "arithmetic": arithmetic, "attack": False, "timeout": 60}
    results = [relucid.verify(PRODUCT, box([0, 0], [1e4, 1e-4]) & (Y[0] >= level), **options) for level in (0.95, 1.05)]
    assert [result.verdict for result in results] == ["sat", "unsat"]


def test_balancing_leaves_the_function_exactly_as_it_is():
    scaled = node("Mul", [[1e-9, 3e4], [0, 1]])
    network = relucid.load_network(chain([2, 2], scaled, node("MatMul", "X"), node("Mul", "X"), node("Mul", "t1")))
    network = with_small_operators_spelt(network)
    graph, point = (
        balanced(network.graph, np.zeros(4), np.array([1, 1e3, 0, 1e-3])),
        as_fractions(np.array([[0.3, 7, -2, 0.1]]).T),
    )
    before, after = network.graph.evaluate(point), graph.evaluate(point)
    assert (before[graph.last] == after[graph.last]).all() and (before[graph.last - 1] != after[graph.last - 1]).any()


def test_bisection_knows_that_a_divisor_stays_positive():
    """x / (relu(x + 2 y) + 0.1) is greatest at (1, -0.5) and below."""
    model = chain(
        [1, 2],
        dense([[1, 0], [1, 2]]),
        HALVES,
        node("Relu", source="b"),
        node("Add", 0.1),
        node("Div", "a", position=1),
    )
    for level, expected in ((9.999, "sat"), (10.001, "unsat")):
        result = relucid.verify(model, box([-1, -1], 1) & (Y[0] >= level), engine="bisect", attack=False, timeout=60)
        assert result.verdict == expected and "LPs" not in result.statistics
