"""The checker's bounds in an L1 or L2 ball, against the points of that ball."""

from fractions import Fraction

import numpy as np
import pytest
from models import RELU, chain, dense, node, run

import relucid
from relucid import Y
from relucid.api.claims import claim_to_refute
from relucid.checker import moves
from relucid.checker.arithmetic import gamma_of
from relucid.checker.balls import least_in_ball
from relucid.checker.narrowing import Narrowing
from relucid.checker.rules import whole_query
from relucid.core.budget import Budget
from relucid.spec.ball import Ball
from relucid.spec.box import Box
from relucid.spec.statement import Statement

POOL = node("Reshape", [1, 1, 12]), node("MaxPool", kernel_shape=[2], strides=[2]), node("Flatten")


def least_output(model, ball):
    cube = Box.cube(len(ball.centre), Fraction(0), Fraction(1))
    claim = claim_to_refute(Statement(relucid.load_network(model), Y[0] <= 100, cube, ball), {})
    case = whole_query(claim)
    with np.errstate(all="ignore"):
        Narrowing(claim, gamma_of(claim), Budget(), 1).apply(claim.goal, case, 0)
    return case.low[0, claim.margins][0] + 100


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(("units", "width"), [((RELU,), 12), (POOL, 6)], ids=["relu", "pool"])
def test_units_share_the_radius(order, units, width, monkeypatch):
    random, gains = np.random.default_rng(0), []
    for _ in range(5):
        weights = random.normal(size=(12, 6)) * (random.random((12, 6)) < 0.3)
        last = dense(random.normal(-1, 1, (1, width)))
        model = chain([1, 6], dense(weights, random.normal(0, 0.05, 12) - weights.sum(axis=1) * 0.3), *units, last)
        ball, offsets = Ball(np.full(6, 0.3), Fraction(1, 2), order), random.normal(size=(200, 6)) ** 5
        points = (ball.centre + offsets / 2 / np.linalg.norm(offsets, order, axis=1, keepdims=True)).clip(0, 1)
        bound = least_output(model, ball)
        assert bound <= run(model, points).min() + 1e-5
        with monkeypatch.context() as patch:
            patch.setattr(moves, "_MOST_CELLS", 0)
            gains.append(bound - least_output(model, ball))
    assert min(gains) > -1e-9 and (order == 2 or max(gains) > 0.5)


@pytest.mark.parametrize("order", [1, 2])
def test_the_bound_in_a_ball_is_below_every_point_and_close_to_the_least(order):
    random, grid = np.random.default_rng(order), np.stack(np.meshgrid(*[np.linspace(0, 1, 201)] * 2), -1).reshape(-1, 2)
    for _ in range(30):
        ball, (low, high) = Ball(random.random(2), Fraction(2, 5), order), np.sort(random.random((2, 2)), axis=0)
        points, a = low + grid * (high - low), random.normal(size=(3, 2))
        points = points[np.linalg.norm(points - ball.centre, order, axis=1) <= 0.4]
        bounds, least = least_in_ball(a, low, high, ball, 1e-15), (points @ a.T).min(axis=0, initial=np.inf)
        assert (bounds <= least).all()
        if ((low <= ball.centre) & (ball.centre <= high)).all():
            assert (bounds > least - 0.03).all()
