"""Smooth activations and Softmax, against decimal arithmetic and onnxruntime."""

from decimal import Decimal, localcontext

import numpy as np
import pytest
from models import chain, dense, node, run

import relucid
from relucid import Y, any_of, box
from relucid.kernels.cache import kernel
from relucid.kernels.curves import line_below
from relucid.ops.smooth import FLAT_BEYOND, RUNTIME_ERROR, Gentle
from relucid.search.bisect.curve_tables import tabulated

ROOT_OF_TAU = Decimal("2.50662827463100050241576528481104525300698674060993831662992")


def normal_cdf(x):
    """By its power series, and taken as constant where it is within 1e-32 of 0 or 1."""
    term = total = x = max(min(x, Decimal(12)), Decimal(-12))
    for odd in range(3, 700, 2):
        term *= x * x / odd
        total += term
    return Decimal("0.5") + total * (-x * x / 2).exp() / ROOT_OF_TAU


def in_onnx(op):
    return IN_ONNX.get(type(op).__name__, [node(type(op).__name__)])


# A new activation needs a row here.
PRECISE = {
    "Sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "Tanh": lambda x: 1 - 2 / (1 + (2 * x).exp()),
    "Softplus": lambda x: (1 + x.exp()).ln(),
    "Elu": lambda x: x if x > 0 else x.exp() - 1,
    "NormalCdf": normal_cdf,
}
IN_ONNX = {"NormalCdf": [node("Div", 2**0.5), node("Erf"), node("Add", 1.0), node("Mul", 0.5)]}
each_activation = pytest.mark.parametrize("op", [kind() for kind in Gentle.__subclasses__()], ids=repr)
each_engine = pytest.mark.parametrize("engine", ["auto", "bisect", "branch"])


def intervals(count):
    random = np.random.default_rng(0)
    low = random.normal(size=count) * 10.0 ** random.integers(-3, 3, count)
    return low, low + random.random(count) * 10.0 ** random.integers(-9, 3, count)


@each_activation
def test_lines_and_ranges_enclose_the_function(op):
    low, high = intervals(150)
    with np.errstate(all="ignore"):
        lines, interval, odd = op.relax(low, high), op.interval(low, high), op.enclosing(np.full(150, -0.3), low, high)
    with localcontext(prec=60):
        for i, share in np.ndindex(150, 9):
            x = Decimal(min(low[i] + (high[i] - low[i]) * share / 8, high[i]))
            at = [Decimal(line.slope[i]) * x + Decimal(line.offset[i]) for line in (odd[0], *lines, odd[1])]
            assert (
                max(*at[:2], Decimal(interval[0][i]))
                <= PRECISE[type(op).__name__](x)
                <= min(*at[2:], Decimal(interval[1][i]))
            )


@each_activation
def test_the_kernels_lines_enclose_it_too(op):
    compiled, curves = kernel(lambda *arguments: line_below(*arguments)), tabulated((op,))
    for low, high in zip(*intervals(1500), strict=True):
        x = np.linspace(low, high, 200)
        below, above = compiled(curves, 0, low, high, 1e-15), compiled(curves, 1, -high, -low, 1e-15)
        assert (below[0] * x + below[1] <= op.evaluate(x)).all() and (op.evaluate(x) <= above[0] * x - above[1]).all()


@each_activation
def test_it_is_straight_far_out_and_onnxruntime_is_within_the_allowance(op):
    for far in np.outer([-1, 1], [FLAT_BEYOND, 99]):
        assert np.ptp(op.evaluate(far) - op.derivative(1e9 * far[:1]) * far) < 1e-12
    x = np.append(np.linspace(-20, 20, 200001), np.outer([-1, 1], np.geomspace(1e-30, 1e30, 999))).astype(np.float32)
    (theirs,), ours = run(chain([len(x)], *in_onnx(op)), [x]), op.evaluate(x.astype(float))
    assert (np.abs(theirs - ours) <= RUNTIME_ERROR / 2 * (1 + np.abs(ours))).all()


@each_engine
@each_activation
@pytest.mark.parametrize("seed", range(3))
def test_branching_closes_in_on_the_maximum(op, seed, engine):
    random, activation = np.random.default_rng(seed), in_onnx(op)
    layers = [dense(2 * random.normal(size=shape), random.normal(size=shape[0])) for shape in ((3, 2), (2, 3), (1, 2))]
    network = relucid.load_network(chain([1, 2], layers[0], *activation, layers[1], *activation, layers[2]))
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 401)] * 2)).reshape(2, -1)
    values = network.variables["Y"].read(network.graph.evaluate(grid))
    for share, expected in ((-0.02, "sat"), (0.02, "unsat")):
        formula = box([-1, -1], 1) & (Y[0] >= values.max() + share * np.ptp(values))
        assert relucid.verify(network, formula, engine=engine, attack=False, timeout=60).verdict == expected


@each_engine
@pytest.mark.parametrize("arithmetic", ["real", "float32"])
def test_a_final_softmax_is_not_dropped(engine, arithmetic):
    """Scores (x, 0) on [0, 2] give at most 0.8808."""
    network = relucid.load_network(chain([1, 1], dense([[1], [0]]), node("Softmax")))
    options = {"engine": engine, "attack": False, "arithmetic": arithmetic}
    verdicts = [relucid.verify(network, box(0, 2) & (Y[0] >= level), **options).verdict for level in (0.88, 0.881, 0.9)]
    assert verdicts == ["sat", "unsat", "unsat"]


@pytest.mark.parametrize("last", ["Softmax", "LogSoftmax"])
def test_order_among_softmax_outputs_is_decided_exactly_by_any_engine(solve, last):
    network = relucid.load_network(chain([1, 1], dense([[1], [0], [-1]]), node(last)))
    assert solve(network, box(0, 2) & any_of(Y[j] > Y[0] for j in (1, 2))).verdict == "unsat"
    assert solve(network, box(0, 2) & (Y[1] >= Y[0])).verdict == "sat"


def test_float32_softmax_can_tie_where_the_scores_do_not():
    model = chain([1, 1], dense([[1e-9], [0]]), node("Softmax"))
    verdicts = [relucid.robust(model, [0.5], 0.1, label=0, arithmetic=each).verdict for each in ("real", "float32")]
    assert verdicts == ["unsat", "sat"]
    underflows = chain([1, 1], dense([[0], [0], [0]], [0, -200, -300]), node("Softmax"))
    assert relucid.verify(underflows, box(0, 1) & (Y[2] >= Y[1]), arithmetic="float32").verdict == "sat"
