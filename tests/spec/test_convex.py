"""Minima over boxes and balls, and the planes that touch a ball, against known optima."""

from fractions import Fraction

import numpy as np
import pytest
from scipy.optimize import minimize

from relucid.core.rounding import as_fractions
from relucid.spec.ball import Ball
from relucid.spec.convex import ConvexSet


def test_the_minimum_on_a_box_is_just_below_the_exact_one():
    random = np.random.default_rng(0)
    slopes = random.normal(size=(20, 9)) * 10.0 ** random.integers(-9, 9, (20, 9))
    inputs = ConvexSet(*np.sort(random.normal(size=(2, 9)), axis=0))
    exact = np.minimum(*(as_fractions(slopes) * as_fractions(end) for end in (inputs.low, inputs.high))).sum(axis=1)
    assert (as_fractions(inputs.quick_least(slopes)) <= exact).all()
    assert np.allclose(inputs.quick_least(slopes), exact.astype(float), rtol=1e-10)
    assert (np.diag(as_fractions(slopes) @ as_fractions(inputs.minimisers(slopes))) == exact).all()


@pytest.mark.parametrize("first_low", [-0.3, 0.2], ids=["centre inside", "centre cut off"])
def test_the_minimum_on_a_ball_in_a_box_is_below_scipys(first_low):
    low, high = np.array([first_low, -1, -0.1]), np.array([1, 0.4, 1])
    inputs = ConvexSet(low, high, ball=Ball(np.zeros(3), Fraction(1), 2))
    slopes, inside = np.random.default_rng(0).normal(size=(8, 3)), {"type": "ineq", "fun": lambda x: 1 - x @ x}
    for row, least in zip(slopes, inputs.quick_least(slopes), strict=True):
        best = minimize(row.dot, high / 4, bounds=np.column_stack([low, high]), constraints=inside).fun
        assert best - 1e-4 - max(first_low, 0) * np.linalg.norm(row) * 2 <= least <= best + 1e-5


@pytest.mark.parametrize(("order", "touched"), [(1, [2, -1]), (2, [Fraction(8, 5), Fraction(-9, 5)])])
def test_a_tangent_touches_the_ball_and_cuts_off_the_point(order, touched):
    ball, outside = Ball(np.array([1.0, -1.0]), Fraction(1), order), np.array([4.0, -5.0])
    exact, rounded = ball.exact_plane(as_fractions(outside)), ball.separating_plane(outside)
    for normal, limit in (exact, (as_fractions(rounded[0]), Fraction(rounded[1]))):
        assert 0 <= limit - normal @ np.array(touched) < 1e-12 and normal @ outside > limit
    assert ball.separating_plane(np.array([1.5, -1.5])) is None
