"""Confirming a witness over the reals on a network that is too deep for float64 intervals, against Fractions."""

import itertools
from fractions import Fraction

import mpmath as mp
import numpy as np
import pytest
from models import RELU, chain, dense, node

import relucid
from relucid import Y, box
from relucid.api.query_regions import regions_of
from relucid.core.budget import Budget
from relucid.core.errors import Undecided
from relucid.core.rounding import Reals, as_fractions
from relucid.graph.intervals import propagate
from relucid.search import heuristics
from relucid.search.judging.digits import FixedPoint, largest_among
from relucid.search.judging.precise import enclosure_at
from relucid.search.witness import Judge
from relucid.spec.ends import Ends
from relucid.spec.problem import Problem

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def reseeded():
    RANDOM.bit_generator.state = np.random.default_rng(1).bit_generator.state


def deep_layers(depth, width):
    """Each layer is a rotation, which keeps values in hand while intervals grow by about the root of the width."""
    for _ in range(depth):
        yield dense(np.linalg.qr(RANDOM.normal(size=(width, width)))[0], RANDOM.normal(0, 0.3, width))
        yield node("Abs")


DEEP = chain(
    [1, 2, 4, 4],
    node("Div", np.array([0.229, 0.224]).reshape(2, 1, 1)),
    node("Conv", RANDOM.normal(size=(2, 2, 3, 3)) * 10.0 ** RANDOM.integers(-30, 1, (2, 2, 3, 3)), pads=[1] * 4),
    node("MaxPool", kernel_shape=[2, 2], pads=[0, 0, 1, 1], name="pooled"),
    node("LeakyRelu"),
    node("Add", "pooled"),
    node("Clip", -0.3, 6.0),
    node("AveragePool", kernel_shape=[3, 1]),
    node("Flatten"),
    *deep_layers(40, 16),
    dense(RANDOM.normal(size=(2, 16))),
)


def spelt(numbers, digits):
    return sum(digit.astype(object) * Fraction(2) ** (numbers.bits * place) for place, digit in digits.items())


@pytest.mark.parametrize("longest", [1, 100, 2**20])
def test_digits_spell_their_numbers_and_order_them(longest):
    numbers = FixedPoint.of(70, longest)
    halves = np.outer([-1, 1], 2.0 ** (numbers.bits * np.arange(-2, 3) - 1)).ravel()
    floats = np.concatenate([RANDOM.normal(size=50) * 10.0 ** RANDOM.integers(-30, 30, 50), halves])
    thirds = 1 + as_fractions(floats) / 3
    for exact, (digits, rest) in (
        (as_fractions(floats), numbers.of_floats(floats)),
        (thirds, numbers.of_fractions(thirds)),
    ):
        assert (abs(spelt(numbers, digits) - exact) <= rest).all() and rest.max() <= 2.0**-70
        assert longest * max(int(abs(digit).max()) for digit in digits.values()) ** 2 <= 2**53
        groups = RANDOM.integers(0, len(floats), (100, 3))
        largest = largest_among(numbers.total(digits.items()), groups)
        assert np.array_equal(spelt(numbers, largest), spelt(numbers, digits)[groups].max(axis=1))


def test_any_precision_encloses_the_rational_value_and_enough_of_it_is_tight():
    graph = relucid.load_network(DEEP).graph
    point = Ends.of_fractions([Fraction(int(each), 255) for each in RANDOM.integers(0, 256, 32)])
    exact = graph.evaluate(np.array(point.exact, dtype=object)[:, None])
    assert np.ptp(propagate(graph, point.down, point.up).of(graph.last), axis=0).min() > 1
    for last, precision in itertools.product([*graph.nodes[:12], graph.nodes[-1]], (10, 30, 60, 200)):
        low, high = enclosure_at(graph.part_for([last.id]), point.as_reals(), precision)
        assert (low <= exact[last.id][:, 0]).all() and (exact[last.id][:, 0] <= high).all()
    assert (high - low).max() < 1e-12


def test_curves_products_and_irrational_weights_are_enclosed_too():
    statistics = (np.array([value]) for value in (1.0, 0.0, 0.0, 2.0))
    steps = node("BatchNormalization", *statistics, epsilon=0.0), node("Tanh"), node("Mul", "X"), RELU, node("Log")
    graph = relucid.load_network(chain([1, 1], *steps)).graph
    (low,), (high,) = enclosure_at(graph, Reals.of(np.array([0.75])), 100)
    with mp.workdps(60):
        assert low <= mp.log(0.75 * mp.tanh(0.75 / mp.sqrt(2))) <= high < low + 1e-9
    with pytest.raises(Undecided):
        enclosure_at(graph, Reals.of(np.array([0.0])), 100)


def test_a_witness_on_a_deep_network_is_judged_with_no_rational_evaluation(monkeypatch):
    monkeypatch.setattr(heuristics, "QUICK_RATIONAL_PRODUCTS", 0)
    monkeypatch.setattr(heuristics, "MOST_RATIONAL_PRODUCTS", 0)
    network, point = relucid.load_network(DEEP), RANDOM.integers(0, 9, 32) / 8
    exact = network.outputs_at(as_fractions(point)[:, None])[0, 0]

    def judge(limit):
        (region,) = regions_of(network, box([0] * 32, 1) & (Y[0] <= limit), None, Budget())
        return Judge(network, Problem.of(network, region))

    nearby = Fraction(round(exact * 2**30), 2**30)
    assert judge(nearby + Fraction(1, 2**29)).confirm_real(as_fractions(point))
    assert judge(nearby - Fraction(1, 2**29)).confirm_real(as_fractions(point)) is None
    roomy = judge(nearby + 1)
    assert roomy.measure(point)[1] == pytest.approx(-1, abs=1e-3)
    monkeypatch.setattr(Ends, "exact", property(lambda _: pytest.fail("a Fraction is made for each input")))
    assert roomy.confirm(point).replays == ()
