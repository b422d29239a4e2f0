"""Sums of quotients with one denominator, against exact fractions."""

from fractions import Fraction

import numpy as np
import pytest
from models import chain, dense, node, run

import relucid
from relucid import Y
from relucid.graph.quotients import Quotients


def weighted_mean(shape, axis, weights):
    shares = (
        node("Pow", 3.0, name="cubes"),
        node("ReduceSum", [axis], name="total"),
        node("Div", "total", source="cubes"),
    )
    return chain(shape, *shares, node("Flatten", axis=0), dense(weights, np.arange(len(weights))))


@pytest.mark.parametrize(
    ("weights", "is_restated"),
    [
        ([[1, 0.3, -2, 0, 0, 0], [0, 0, 0, 5, 0, 7], [0] * 6], True),
        ([[1, 0.3, -2, 0, 0, 1]], False),
    ],
)
def test_the_function_stays_the_same(weights, is_restated):
    graph = relucid.load_network(weighted_mean([2, 3], 1, weights)).graph
    points = np.random.default_rng(0).uniform(-2, 2, (6, 5))
    quotients, exact = Quotients(graph), np.vectorize(Fraction)(points)
    restated = quotients.restated(quotients.values_at(points[:, 0]))
    assert (restated is not graph) == is_restated
    assert np.array_equal(restated.evaluate(exact)[restated.last], graph.evaluate(exact)[graph.last])


def test_a_weighted_mean_is_proved_without_a_split():
    model = weighted_mean([1, 4], 1, [[1000, 1001, 1002, 1004]])
    least = run(model, [[[11, 11, 9, 9]], [[11, 9, 9, 9]]]).min()
    region, options = relucid.box([9] * 4, [11] * 4), {"arithmetic": "real", "attack": False, "threads": 1}
    safe = relucid.verify(model, region & (Y[0] <= least - 0.5), **options)
    assert (safe.verdict, safe.statistics) == ("unsat", {})
    assert relucid.verify(model, region & (Y[0] <= least + 0.01), **options).verdict == "sat"
