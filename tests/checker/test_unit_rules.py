"""The checker's rules for curves and jumps, against 50-digit arithmetic and exact fractions."""

import math
from fractions import Fraction

import mpmath as mp
import numpy as np
import pytest
from truths import TRUE_CURVES

from relucid.checker.curves import lowest
from relucid.checker.formulas import ERROR, formula_of
from relucid.checker.node_rule import Known
from relucid.checker.node_rules import rule_for
from relucid.graph.graph import Node
from relucid.ops.jumps import Ceil, Floor, Indicator, Round, Truncation
from relucid.ops.power import Power
from relucid.ops.smooth import Gated, NamedCurve, Sin
from relucid.ops.staircase import Staircase

CURVES = TRUE_CURVES | {Power(k): lambda x, k=k: x ** mp.mpf(k) for k in (2.0, 3.0, 4.0, -1.0, -2.0, 0.5, -0.5, 1.7)}
JUMPS = {
    Floor(): math.floor,
    Ceil(): math.ceil,
    Round(): round,
    Truncation(-128, 127): math.trunc,
    Staircase(-2, 3): lambda x: min(max(round(x), -2), 3),
    Indicator((-1, 0, 1)): lambda x: (x > 0) - (x < 0),
    Indicator((1, 1, 0)): lambda x: int(x <= 0),
    Indicator((0, 1, 0)): lambda x: int(x == 0),
}
each_curve = pytest.mark.parametrize("op", CURVES, ids=repr)


@pytest.fixture(autouse=True)
def like_the_checker():
    with np.errstate(all="ignore"), mp.workdps(50):
        yield


def enclosed(op, low, high, outputs=(-np.inf, np.inf)):
    """The operator on a single unit, in a case for each interval."""
    arguments = low[:, None].copy(), high[:, None].copy()
    own = tuple(np.broadcast_to(end, low.shape)[:, None] for end in outputs)
    return rule_for(Node(1, op, (0,), (1,))).enclosed(Known([arguments], own, np.zeros((len(low), 0)), 1e-15, 1))


def bounds_on_sums(unit, a, p):
    """For the planes and for the stated `p`: the coefficients on the arguments, and the constants."""
    for stated in (None, p[:, None]):
        (slopes,), constants = unit.pull(a[:, None], np.arange(len(a)), stated)
        yield slopes[:, 0], constants


def subclasses(kind):
    return {each for child in kind.__subclasses__() for each in (child, *subclasses(child))}


def test_every_named_curve_is_described():
    assert {type(op) for op in TRUE_CURVES if formula_of(op)} == subclasses(NamedCurve) - {Gated}


@each_curve
def test_a_description_is_true(op):
    curve, truth, random = formula_of(op), CURVES[op], np.random.default_rng(0)
    for start, end, bend in zip(curve.joints, curve.joints[1:], curve.bends, strict=False):
        first, last = max(start, -30), min(end, 30)
        for x in [*random.uniform(first, last, 12), first + 1e-9, last - 1e-9]:
            value, slope, curvature = mp.diffs(truth, mp.mpf(x), 2)
            assert bend * curvature >= -1e-40 and (bend or abs(curvature) < 1e-30)
            assert curve.limits[0] <= value <= curve.limits[1]
            for own, true in ((curve.value, value), (curve.slope, slope)):
                assert abs(float(own(np.array([x]))[0]) - true) <= ERROR / 100 * (abs(true) + curve.floor)


@each_curve
def test_bounds_on_a_curve_hold_and_are_tight(op):
    random = np.random.default_rng(1)
    low = random.normal(size=40) * 10.0 ** random.integers(-2, 2, 40)
    high = low + random.random(40) * 10.0 ** random.integers(-7, 2, 40)
    curve, unit, a = formula_of(op), enclosed(op, low, high), random.normal(size=40)
    p = a * np.nan_to_num(curve.slope(random.uniform(low, high))) * random.choice([0, 1, 1, 1.1], 40)
    assert np.array_equal(np.isfinite(unit.ends[0][:, 0]), op.is_defined(low, high))
    x = np.linspace(low, high, 20001).clip(low, high)
    for slopes, constants in bounds_on_sums(unit, a, p):
        sampled = a * curve.value(x) - slopes * x
        for k in np.flatnonzero(op.is_defined(low, high)):
            worst = mp.mpf(x[sampled[:, k].argmin(), k])
            true = a[k] * CURVES[op](worst) - slopes[k] * worst
            assert 0 <= true - constants[k] <= 1e-4 * np.ptp(sampled[:, k]) + 1e-8 * (1 + abs(true) + abs(slopes[k]))
    assert not (constants[~op.is_defined(low, high)] > -np.inf).any()


@each_curve
def test_the_lines_are_about_as_tight_as_the_engines(op):
    low = np.random.default_rng(2).uniform(-6, 6, 300)
    high = low + np.geomspace(1e-3, 8, 300)
    low, high = (end[op.is_defined(low, high) & (op.lipschitz(low, high) < 1e3)] for end in (low, high))
    unit, middle, (below, above) = enclosed(op, low, high), low / 2 + high / 2, op.relax(low, high)
    own = [plane.slopes[:, 0] * middle + plane.offsets[:, 0] for plane in (unit.lower, unit.upper)]
    assert (own[1] - own[0] <= 1.02 * (above.at(middle) - below.at(middle)) + 1e-8).all()


def test_an_interval_of_many_periods():
    (bound,) = lowest(formula_of(Sin()), 1, *np.array([[0.1], [-50.0], [70.0]]), 0)
    x = np.linspace(-50, 70, 10**6)
    assert 0 <= (np.sin(x) - 0.1 * x).min() - bound < 1e-4


@pytest.mark.parametrize("op", JUMPS, ids=repr)
def test_bounds_on_a_jump_hold_for_the_values_that_are_left(op):
    random, nudges = np.random.default_rng(0), [Fraction(k, 10**30) for k in (-1, 0, 1)]
    low, high = np.sort(random.integers(-16, 17, (2, 120)), axis=0) / 4
    least, most = random.choice([-9.0, -9.0, -1.0, 0.0, 1.0], 120), random.choice([9.0, 9.0, -1.0, 0.0, 1.0], 120)
    unit, (a, p) = enclosed(op, low, high, (least, most)), random.normal(size=(2, 120))
    results = list(bounds_on_sums(unit, a, p))
    for k in range(120):
        near = (Fraction(quarter, 4) + nudge for quarter in range(-16, 17) for nudge in nudges)
        points = [(x, JUMPS[op](x)) for x in near if low[k] <= x <= high[k] and least[k] <= JUMPS[op](x) <= most[k]]
        ends, values = [end[k, 0] for end in unit.ends], [y for _, y in points]
        if not points:
            assert ends[0] > ends[1]
            continue
        assert ends == [min(values), max(values)]
        for slopes, constants in results:
            true = min(Fraction(a[k]) * y - Fraction(slopes[k]) * x for x, y in points)
            assert 0 <= true - Fraction(constants[k]) < 1e-9


def test_a_cast_that_may_overflow_gets_no_bounds():
    assert np.isnan(enclosed(Truncation(-128, 127), np.array([0.0]), np.array([128.0])).ends).all()
