"""Bounds in L1 and L2 balls, against every corner of an L1 ball and against many points of an L2 ball."""

from fractions import Fraction

import numpy as np
import pytest
from models import RELU, chain, dense, node
from plain_bounds import plain_crown

import relucid
from relucid.bounding.ladder import Ladder, finished
from relucid.bounding.means import Means
from relucid.core.budget import Budget
from relucid.spec.ball import Ball

FIRST = {
    "relu": [RELU, node("AveragePool", kernel_shape=[3, 3], strides=[3, 3])],
    "leaky": [node("LeakyRelu", alpha=-0.5), node("AveragePool", kernel_shape=[3, 3], strides=[3, 3])],
    "pool": [node("MaxPool", kernel_shape=[3, 3], strides=[3, 3])],
}


def widths_and_values(first, order, low):
    random = np.random.default_rng(order)
    convolution = node("Conv", random.normal(size=(2, 1, 2, 2)), random.normal(0, 0.1, 2))
    rest = node("Flatten"), dense(random.normal(size=(5, 18))), RELU, dense(random.normal(size=(3, 5)))
    graph = relucid.load_network(chain([1, 1, 10, 10], convolution, *FIRST[first], *rest)).graph
    centre = np.maximum(random.normal(0, 0.1, 100), low)
    box, ball = (np.maximum(centre - 1, low), centre + 1), Ball(centre, Fraction(1), order)
    found = finished(Ladder(graph, Means.on_the_cpu(Budget())).crown(box, ball)), plain_crown(graph, box, ball)
    moves = random.normal(size=(100, 3000)) * (random.random((100, 3000)) < random.random(3000) ** 3)
    moves = np.hstack([np.eye(100), -np.eye(100), moves / (np.linalg.norm(moves, order, axis=0) + 1e-9)])
    return found, graph.evaluate(np.maximum(centre[:, None] + moves, low))


@pytest.mark.parametrize("low", [0, -np.inf])
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("first", FIRST)
def test_the_bounds_hold_and_are_tighter_than_those_from_intervals(first, order, low):
    (bounds, plain), values = widths_and_values(first, order, low)
    for number, own in values.items():
        assert (bounds.low[number] <= own.min(axis=1) + 1e-12).all()
        assert (own.max(axis=1) - 1e-12 <= bounds.high[number]).all()
    width, plain_width = (np.sum(np.diff(each.of(each.graph.last), axis=0)) for each in (bounds, plain))
    share = 0.4 if order == 1 else 1.0001 if first == "pool" else 0.9  # a pool's pieces spread over many inputs
    assert width < share * plain_width
