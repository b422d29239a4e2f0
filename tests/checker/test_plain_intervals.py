"""Intervals that pay only for each node's own rounding, against exact fractions."""

from fractions import Fraction

import numpy as np
import pytest
from models import RELU, chain, dense

import relucid
from relucid.checker.node_rules import rules_for
from relucid.checker.plain_intervals import last_intervals
from relucid.core.rounding import as_fractions


@pytest.mark.parametrize("kind", ["cancelling", "absorbed", "whole"])
def test_they_hold_the_exact_values(kind):
    random = np.random.default_rng(0)
    weights, points = random.normal(size=(3, 40)) * 10.0 ** random.integers(-8, 8, (3, 40)), random.normal(size=(8, 40))
    if kind == "absorbed":  # every addition rounds the same way
        weights, points = np.tile([1.0, *[0.99 * 2.0**-53] * 39], (3, 1)), np.ones((8, 40))
    if kind == "whole":
        weights, points = random.integers(-3, 4, (3, 40)), random.integers(-3, 4, (8, 40)) * 1.0
        points[4:] *= 2.0**51 + 1
    model = chain([1, 40], dense(weights), RELU, dense([[1, -1, 2]]), dtype=np.float64)
    graph = relucid.load_network(model).graph
    with np.errstate(all="ignore"):
        ends, is_finite = last_intervals(graph, rules_for(graph), (points, points), graph.sizes)
    assert is_finite.all()
    for node, exact in graph.evaluate(as_fractions(points.T)).items():
        low, high = (np.vectorize(Fraction)(end.T) for end in ends[node])
        assert ((low <= exact) & (exact <= high)).all()
    low, high = ends[graph.last]
    assert kind != "whole" or (low == high)[:4].all()
