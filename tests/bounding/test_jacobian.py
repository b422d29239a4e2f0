"""Bounds on the Jacobian, against central differences and exact fractions."""

from fractions import Fraction

import numpy as np
import pytest
from models import RELU, chain, dense, node, perceptron, shaped

import relucid
from relucid.bounding.jacobian import Differentiated
from relucid.core.budget import Budget
from relucid.core.rounding import as_fractions
from relucid.graph.graph import INPUT
from relucid.graph.intervals import propagate
from relucid.ops import smooth
from relucid.ops.power import Power
from relucid.search.attack.gradients import input_gradient
from relucid.search.slopes.lipschitz import spectral_norms
from relucid.search.slopes.slack import output_graph

RANDOM = np.random.default_rng(0)


def mixing(outputs, inputs, **options):
    return dense(RANDOM.normal(size=(outputs, inputs)), RANDOM.normal(size=outputs), **options)


MIDDLES = {
    "relu": [RELU, mixing(8, 8), node("LeakyRelu", alpha=-0.3)],
    "clip": [node("Clip", -0.5, 0.5)],
    "curves": [node("Tanh"), mixing(8, 8), node("Sin"), node("HardSwish")],
    "softmax": [node("Softmax")],
    "rows": [shaped(1, 2, 4), node("LogSoftmax"), shaped(1, 8)],
    "gate": [node("Identity", name="a"), mixing(8, 8), node("Mul", "a")],
    "residual": [node("Identity", name="a"), mixing(8, 8), RELU, node("Add", "a")],
    "attention": [
        shaped(1, 4, 2, name="a"),
        node("Transpose", perm=[0, 2, 1]),
        node("MatMul", "a", position=1),
        node("Softmax"),
        node("MatMul", "a"),
        shaped(1, 8),
    ],
    "pool": [
        shaped(1, 1, 8),
        node("Conv", RANDOM.normal(size=(2, 1, 3)), pads=[1, 1]),
        RELU,
        node("MaxPool", kernel_shape=[3], strides=[2], pads=[1, 1]),
        shaped(1, 8),
    ],
}


def jacobian_on(graph, low, high):
    intervals = propagate(graph, low, high)
    values = {each: (intervals.low[each][:, None], intervals.high[each][:, None]) for each in graph.sizes}
    return Differentiated(graph, np.ones(len(low), bool)).on(values, {}, Budget())


def graph_of(model):
    network = relucid.load_network(model)
    return output_graph(network, np.arange(len(network.variables["Y"])))


@pytest.mark.parametrize("name", MIDDLES)
@np.errstate(all="ignore")
def test_every_pass_encloses_central_differences_and_closes_in_on_them(name):
    graph, random = graph_of(chain([1, 3], mixing(8, 3), *MIDDLES[name], mixing(2, 8))), np.random.default_rng(1)
    for radius in (1.0, 0.1, 1e-5):
        centre, direction, weights = random.normal(size=3), random.normal(size=(3, 1)), random.normal(size=(2, 1))
        points = centre[:, None] + 0.9 * radius * random.uniform(-1, 1, (3, 200))
        ahead, behind = (graph.evaluate(points + step * direction)[graph.last] for step in (1e-7, -1e-7))
        slopes = (ahead - behind) / 2e-7
        jacobian, sums = jacobian_on(graph, centre - radius, centre + radius), weights.T @ slopes
        low, high = jacobian.tangents((direction, direction))[graph.last]
        assert (low <= slopes + 1e-6).all() and (slopes - 1e-6 <= high).all()
        for work in (0, np.inf):
            adjoints = jacobian.adjoints(weights, work=work)
            least, negated_most = jacobian.least(INPUT, np.hstack([direction, -direction]), adjoints)
            by_intervals = np.sort(np.array(adjoints[INPUT]) * direction, axis=0).sum(axis=1)[:, 0]
            assert max(least, by_intervals[0]) <= sums.min() + 1e-6
            assert min(-negated_most, by_intervals[1]) >= sums.max() - 1e-6
    assert (high - low).max() < 0.1 and -negated_most - least < 0.1


@pytest.mark.parametrize("seed", range(4))
@np.errstate(all="ignore")
def test_bounds_at_a_point_hold_the_exact_gradient(seed):
    graph, point = graph_of(perceptron(seed, 4, 12, 12, 1)), np.random.default_rng(seed).normal(size=4)
    one = np.array([[Fraction(1)]])
    exact = input_gradient(graph, graph.evaluate(as_fractions(point[:, None])), one, warmth=0.0)[:, 0]
    jacobian = jacobian_on(graph, point, point)
    adjoints = jacobian.adjoints(np.ones((1, 1)))
    by_tangents = [end[0] for end in jacobian.tangents((np.eye(4), np.eye(4)))[graph.last]]
    by_lines = jacobian.least(INPUT, np.eye(4), adjoints), -jacobian.least(INPUT, -np.eye(4), adjoints)
    for low, high in ([end[:, 0] for end in adjoints[INPUT]], by_tangents, by_lines):
        assert (as_fractions(low) <= exact).all() and (exact <= as_fractions(high)).all()
        assert (high - low).max() < 1e-10
    assert (jacobian.of_region(0).adjoints(one)[INPUT][0][:, 0] == exact).all()


@np.errstate(all="ignore")
def test_a_product_that_underflows_keeps_its_sign():
    graph = graph_of(chain([1, 1], dense(1e-200), RELU, dense(-1e-200), dtype=np.float64))
    low, high = jacobian_on(graph, np.array([-1.0]), np.array([1.0])).adjoints(np.ones((1, 1)))[INPUT]
    assert low < 0 and high == 0


@pytest.mark.parametrize(
    "curve",
    [smooth.Sigmoid(), smooth.Elu(), smooth.Gelu(), smooth.Cos(), smooth.HardSwish(), Power(2.0), Power(3.0)],
    ids=repr,
)
def test_a_curves_slope_interval_is_the_range_of_its_derivative(curve):
    low, high = np.sort(np.random.default_rng(2).uniform(-7, 7, (2, 40)), axis=0)
    slopes = curve.derivative(np.linspace(low, high, 4000))
    least, most = curve.slope_interval(low, high)
    assert (least <= slopes).all() and (slopes <= most).all()
    assert np.allclose(least, slopes.min(axis=0), atol=1e-2) and np.allclose(most, slopes.max(axis=0), atol=1e-2)


def test_spectral_norms_are_just_above_the_largest_singular_value():
    matrices = np.random.default_rng(3).normal(size=(5, 7, 4)) * np.logspace(-20, 20, 5)[:, None, None]
    matrices[0] = np.eye(7, 4)
    ratios = spectral_norms(matrices) / np.linalg.norm(matrices, 2, axis=(1, 2))
    assert (ratios > 1).all() and (ratios < 1 + 1e-5).all()
