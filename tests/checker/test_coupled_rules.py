"""The checker's rules for products and Softmax, against exact fractions and 50-digit arithmetic."""

import itertools
from fractions import Fraction

import mpmath as mp
import numpy as np
import pytest

from relucid.checker.bands import image
from relucid.checker.ellipsoids import Ellipsoid, Spread, largest_products
from relucid.checker.node_rule import Known, Rejected
from relucid.checker.node_rules import rule_for
from relucid.checker.slabs import Slab, product
from relucid.core.budget import Budget
from relucid.core.rounding import Rounding, as_fractions
from relucid.graph.graph import Node
from relucid.ops.product import Product
from relucid.ops.softmax import LogSumExp, Softmax
from relucid.ops.views import View

CASES = 24
SCORES = View(np.array([[2, 0, 1], [3, 3, 0]]), 4)
MATRICES = Product(View(np.array([[[0, 1], [2, 0]]]), 3), View(np.array([[[1], [0]]]), 2))
ELEMENTWISE = Product(View(np.array([0, 1, 2]).reshape(3, 1, 1), 3), View(np.array([1, 0, 1]).reshape(3, 1, 1), 2))


@pytest.fixture(autouse=True)
def like_the_checker():
    with np.errstate(all="ignore"), mp.workdps(50):
        yield


def boxes(random, size):
    low = random.normal(size=(CASES, size)) * 10.0 ** random.integers(-2, 3, (CASES, 1))
    return low, low + random.random((CASES, size)) * 10.0 ** random.choice([-20, -8, -2, -1, 0, 1], (CASES, 1))


def rule_of(op):
    sources = (0, 0) if op.as_product else (0,)
    return rule_for(Node(1, op, sources, op.output_shape()))


def enclosed(op, *sources):
    count, size = len(sources[0][0]), rule_of(op).node.size
    own = np.full((count, size), -np.inf), np.full((count, size), np.inf)
    return rule_of(op).enclosed(Known(list(sources), own, np.zeros((count, 0)), 2e-14, 1))


def corners(low, high):
    return np.array(list(itertools.product(*zip(low, high, strict=True))))


@pytest.mark.parametrize("share_stated", [0, 0.5, 1])
@pytest.mark.parametrize("op", [MATRICES, ELEMENTWISE], ids=["matrices", "elementwise"])
def test_bounds_on_a_product_hold_at_every_corner(op, share_stated):
    random = np.random.default_rng(0)
    x, y = boxes(random, 3), boxes(random, 2)
    own = enclosed(op, x, y)
    a = random.normal(size=own.ends[0].shape)
    stated = random.normal(size=(CASES, rule_of(op).argument_count))  # many tilts are beyond their range
    stated[random.random(stated.shape) >= share_stated] = np.nan
    stated[::2, : stated.shape[1] // 2] = np.nan  # these cases have tilts alone
    parts, constants = own.pull(a, np.arange(CASES), stated)
    for k in range(CASES):
        points = as_fractions(corners(np.append(x[0][k], y[0][k]), np.append(x[1][k], y[1][k])))
        values = np.array([(z[:3][op.left.index] @ z[3:][op.right.index]).ravel() for z in points])
        assert (rule_of(op).exactly([points[0, :3], points[0, 3:]]) == values[0]).all()
        for slack in (values.min(axis=0) - as_fractions(own.ends[0][k]), as_fractions(own.ends[1][k]) - values.max(0)):
            assert (slack >= 0).all() and (slack < 1e-7).all()
        sums = values @ as_fractions(a[k]) - points @ as_fractions(np.append(parts[0][k], parts[1][k]))
        assert sums.min() >= Fraction(constants[k])


def test_tilts_reach_mccormicks_planes():
    """On [0, 1]^2, x y is at least 0 and at least x + y - 1."""
    op = Product(*[View(np.zeros((1, 1, 1), int), 1)] * 2)
    unit = np.zeros((2, 1)), np.ones((2, 1))
    stated = np.array([[np.nan, np.nan, -0.5, -0.5], [np.nan, np.nan, 0.5, 0.5]])
    parts, constants = enclosed(op, unit, unit).pull(np.ones((2, 1)), np.arange(2), stated)
    assert np.allclose(np.column_stack([*parts, constants]), [[0, 0, 0], [1, 1, -1]])


def vertices(generators):
    """Of a zonotope whose generators are [element, generator], in Fractions."""
    return corners(*np.outer([-1, 1], np.ones(generators.shape[1], int))) @ as_fractions(generators).T


@pytest.mark.parametrize("scale", [1e-170, 1e-20, 1.0, 1e100])
def test_ellipsoids_bound_the_products_of_all_vertices(scale):
    random, group = np.random.default_rng(0), np.arange(3).reshape(1, 1, 3)
    generators, rest = random.normal(size=(2, 6, 3, 2)) * scale, random.random((2, 6, 3)) * scale
    rest[:, :4], generators[:, :2, :, 1], generators[1, 0] = 0, 0, generators[0, 0] * [1, 0]
    spreads = (Spread(None, np.dsplit(own, 2), more) for own, more in zip(generators, rest, strict=True))
    bounds = largest_products(*(Ellipsoid(group, each, 2e-14, Budget()) for each in spreads), Budget()).ravel()
    for k, bound in enumerate(bounds):
        x, y = (vertices(np.hstack([generators[side, k], np.diag(rest[side, k])])) for side in (0, 1))
        largest = (x @ y.T).max()
        assert largest <= Fraction(bound) <= (2 if k else 1 + 1e-9) * largest + 1e-150


def test_ellipsoids_of_a_ball_are_about_its_spectral_norm():
    random, group = np.random.default_rng(0), np.arange(3).reshape(1, 1, 3)
    generators = random.normal(size=(2, 6, 3, 8))
    spreads = (Spread(None, [], np.zeros((6, 3)), np.dsplit(own, 2)) for own in generators)
    bounds = largest_products(*(Ellipsoid(group, each, 2e-14, Budget()) for each in spreads), Budget()).ravel()
    largest = np.linalg.norm(generators[0].mT @ generators[1], 2, axis=(1, 2))
    assert (largest <= bounds).all() and (bounds <= 1.15 * largest).all()


def test_kept_planes_hold_on_their_zonotope_and_are_thinner():
    random, places = np.random.default_rng(0), np.arange(12).reshape(1, 2, 6)
    op = Product(View(places, 12), View(places.mT, 12))
    centres, generators = random.normal(size=(2, 1, 12)), random.normal(size=(2, 1, 12, 3))
    factors = [(c - np.abs(g).sum(axis=2), c + np.abs(g).sum(axis=2)) for c, g in zip(centres, generators, strict=True)]
    rule, plain = rule_of(op), enclosed(op, *factors)
    known = Known(factors, plain.ends, np.zeros((1, 0)), 2e-14, 1, np.full((1, rule.kept_count), np.nan))
    assert np.array_equal(rule.enclosed(known).noise, plain.noise)
    spreads = (Spread(c, [g], np.zeros((1, 12))) for c, g in zip(centres, generators, strict=True))
    rule.keep_thinner_planes(known, *spreads, Budget())
    own, a = rule.enclosed(known), np.vstack([np.eye(4), -np.eye(4)])
    assert own.noise.sum() < 0.7 * plain.noise.sum()
    (p, q), constants = own.pull(a, np.zeros(8, int), None)
    for x, y in itertools.product(
        *(as_fractions(c) + vertices(g[0]) for c, g in zip(centres, generators, strict=True))
    ):
        sums = as_fractions(a) @ rule.exactly([x, y]) - as_fractions(p) @ x - as_fractions(q) @ y
        assert (sums >= constants).all()


def test_a_product_allows_for_the_runtime():
    op = Product(ELEMENTWISE.left, ELEMENTWISE.right, Rounding(relative=1e-3, largest=100))
    x, y = np.array([[2.0, 3.0, 60.0]]), np.array([[1.0, 2.0]])
    low, high = enclosed(op, (x, x), (y, y)).ends
    assert np.allclose([low[0], high[0]], [[3.996, 2.997, -np.inf], [4.004, 3.003, np.inf]], rtol=1e-9)


def test_exact_products_have_a_limit():
    with pytest.raises(Rejected, match="too long"):
        rule_of(MATRICES).exactly([np.full(3, Fraction(1, 3**100_000)), np.full(2, Fraction(1))])


def truth(op, point):
    powers = np.array([mp.exp(each) for each in point])[SCORES.index]
    sums = powers.sum(axis=1)
    return (powers / sums[:, None]).ravel() if isinstance(op, Softmax) else np.array([mp.log(each) for each in sums])


@pytest.mark.parametrize("op", [Softmax(SCORES), LogSumExp(SCORES)], ids=["Softmax", "LogSumExp"])
def test_bounds_on_a_softmax_hold_and_are_as_tight_as_the_engines(op):
    random = np.random.default_rng(0)
    low, high = boxes(random, 4)
    own = enclosed(op, (low, high))
    a = random.normal(size=own.ends[0].shape) * (random.random(own.ends[0].shape) < 0.5)
    (slopes,), constants = own.pull(a, np.arange(CASES), None)
    for k in range(CASES):
        for point in [*corners(low[k], high[k]), low[k] / 2 + high[k] / 2]:
            values = truth(op, point)
            assert (own.ends[0][k] <= values).all() and (values <= own.ends[1][k]).all()
            assert mp.fdot(a[k], values) - mp.fdot(slopes[k], point) >= constants[k]
        assert (own.noise[k] <= 1.001 * op.linearised([(low[k], high[k])]).bias.radius + 1e-8).all()


@pytest.mark.parametrize("op", [Softmax(SCORES), LogSumExp(SCORES)], ids=["Softmax", "LogSumExp"])
def test_a_row_that_may_be_undefined_gets_no_bounds(op):
    low, high = enclosed(op, (np.array([[0.0, -np.inf, 0, 0]]), np.ones((1, 4)))).ends
    assert np.isfinite(high - low).reshape(2, -1).any(axis=1).tolist() == [False, True]


@pytest.mark.parametrize("op", [MATRICES, ELEMENTWISE, Softmax(SCORES), LogSumExp(SCORES)])
def test_the_tiles_are_the_planes_of_a_pass_in_both_directions(op):
    random = np.random.default_rng(0)
    own = enclosed(op, boxes(random, 3), boxes(random, 2)) if op.as_product else enclosed(op, boxes(random, 4))
    a = random.normal(size=own.ends[0].shape)
    a[:, 0] = 0  # the slab leaves it out
    slab = Slab(np.arange(1, a.shape[1]), a.T[1:, None])
    for tiles, part in zip(own.tiles(Budget()), own.pull(a, np.arange(CASES), None)[0], strict=True):
        assert np.allclose(product(slab, tiles).whole(part.shape[1])[:, 0].T, part)
        x = random.normal(size=part.shape)
        assert np.allclose(np.vecdot(a, image(tiles, x)), np.vecdot(part, x))
