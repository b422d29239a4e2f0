"""Ellipsoids around the factors of a matrix product, tuned planes and split factors, against onnxruntime."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from models import RELU, chain, dense, node, run

import relucid
from relucid import Y, box
from relucid.bounding import backsub, device, ladder
from relucid.bounding.device import Device, TorchDevice
from relucid.bounding.dual import FROM_PARENT, THOROUGH, Dual
from relucid.bounding.ellipsoids import largest_products
from relucid.bounding.folding import FoldedNetwork
from relucid.bounding.ladder import back_substitute
from relucid.core.budget import Budget
from relucid.graph import spelling
from relucid.spec.ball import Ball
from relucid.spec.problem import Problem
from relucid.spec.regions import regions


@pytest.fixture(autouse=True)
def _nothing_is_spelt(monkeypatch):
    monkeypatch.setattr(spelling, "_MOST_MATRIX_PRODUCTS", 0)


def bilinear(seed, inputs, rows, terms, has_relu=False):
    """Two matrices that each depend on all the inputs, and their product."""
    random = np.random.default_rng(seed)

    def factor(shape, name):
        size = rows * terms
        first = dense(random.normal(size=(size, inputs)), random.normal(size=size), source="X")
        return [first, *[RELU] * has_relu, node("Reshape", np.array(shape), name=name)]

    factors = *factor([rows, terms], "left"), *factor([terms, rows], "right")
    flat = node("Reshape", np.array([1, -1]))
    return chain([1, inputs], *factors, node("MatMul", "right", source="left"), flat)


def graph_of(model, radius):
    network = relucid.load_network(model)
    region = box([-radius] * network.graph.input_size, radius)
    problem = Problem.of(network, regions(region & (Y[0] <= 0), network.graph.input_size, Budget())[0])
    return problem.graph, problem.box.outer, next(each for each in problem.graph.nodes if each.op.as_product)


def corners(seed, inputs, count):
    return np.random.default_rng(seed).choice([-1.0, 1.0], (inputs, count))


@pytest.mark.parametrize("size", [1, 3, 16])
@pytest.mark.parametrize("scale", [1e-120, 1.0, 1e120])
def test_the_largest_product_of_two_ellipsoids_is_bounded_closely(size, scale):
    roots = np.random.default_rng(size).normal(size=(2, 4, size, size))
    exact = np.linalg.norm(roots[0].mT[:, None] @ roots[1], ord=2, axis=(2, 3)) * scale
    found = largest_products(*(roots @ roots.mT * scale))
    assert (exact <= found).all() and (found < 1.2 * exact).all()


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(("inputs", "has_relu", "order"), [(1, False, 0), (3, True, 0), (12, True, 0), (5, True, 2)])
def test_the_thinner_planes_hold_the_product(inputs, has_relu, order, is_large, monkeypatch):
    monkeypatch.setattr(ladder, "_LARGE_FROM", 0 if is_large else np.inf)
    monkeypatch.setattr(ladder.Costs, "suits_patches", False)
    graph, ends, product = graph_of(bilinear(inputs, inputs, 3, 8, has_relu), 0.25)
    ball = Ball(np.zeros(inputs), Fraction(1, 4), order) if order else None
    bounds = back_substitute(graph, ends, ball, Budget())
    points = corners(0, inputs, 4000) * np.random.default_rng(1).uniform(0.9, 1, (inputs, 4000))
    values = graph.evaluate(0.25 * points / (np.linalg.norm(points, axis=0) if ball else 1))
    planes = bounds.planes[product.id]
    distances = np.abs(planes.evaluate(*(values[each] for each in product.sources)) - values[product.id]).max(axis=1)
    assert (distances <= planes.bias.radius).all()
    if inputs == 1:  # the remainder is then a multiple of the input's square, and the bound is nearly exact
        assert planes.bias.radius.max() < 1.1 * distances.max()


def test_ellipsoids_make_the_planes_several_times_thinner(monkeypatch):
    graph, ends, product = graph_of(bilinear(0, 300, 2, 16), 0.01)
    thin = back_substitute(graph, ends, None, Budget()).noise[product.id]
    monkeypatch.setattr(backsub, "_LEAST_TERMS_FOR_ELLIPSOIDS", np.inf)
    assert (4 * thin < back_substitute(graph, ends, None, Budget()).noise[product.id]).all()


@pytest.mark.parametrize("steps", ["numpy", "compiled", "torch"])
@pytest.mark.parametrize("seed", range(3))
def test_each_subproblem_is_bounded_below_its_own_points(seed, steps, monkeypatch):
    monkeypatch.setattr(device, "_LOADING_SECONDS", 0 if steps == "compiled" else np.inf)
    graph, ends, product = graph_of(bilinear(seed, 3, 2, 2, has_relu=seed == 2), 1)
    bounds = replace(back_substitute(graph, ends, None, Budget()), open_products=frozenset([product.id]))
    folded = FoldedNetwork.of(bounds, Budget())
    dual = Dual(folded, folded.reading(graph.last, np.arange(1)), TorchDevice("cpu") if steps == "torch" else Device())
    values = graph.evaluate(np.random.default_rng(0).normal(0, 1, (3, 20000)).clip(-1, 1))
    parts = dual.improve(dual.roots(np.ones((1, 1)), np.full(1, -np.inf)), THOROUGH, np.inf, Budget()).subproblems
    at_root = parts.bound[0]
    for _ in range(6):
        parts = dual.improve(dual.split(parts), FROM_PARENT, np.inf, Budget()).subproblems
    least = values[graph.last].min()
    assert bounds.low[graph.last][0] <= at_root + 1e-9 and parts.bound.min() <= least
    if seed < 2:
        assert at_root < parts.bound.min()
        (units,) = (layer.units for layer in folded.layers if layer.units)
        views = product.op.left, product.op.right
        factors = np.vstack([values[own][view.index.ravel()] for own, view in zip(product.sources, views, strict=True)])
        for state, bound in zip(parts.states.astype(int), parts.bound, strict=True):
            low, high = units.op.between(units.low, units.high, *state.reshape(2, -1))
            is_inside = ((low[:, None] <= factors) & (factors <= high[:, None])).all(axis=0)
            assert bound <= values[graph.last][0, is_inside].min(initial=np.inf)


@pytest.mark.parametrize(("room", "verdict"), [(0.05, "unsat"), (-0.05, "sat")])
def test_splitting_factors_decides_a_product_of_many_inputs(room, verdict):
    """Only one factor is wide, so each of its corners gives a linear problem, and the least value is known."""
    random = np.random.default_rng(0)
    weights, bias = random.normal(0, 0.02, (2, 100)), np.array([1.0, -0.5])
    left = dense(np.eye(2, 102), source="X", name="left")
    right = dense(np.hstack([np.zeros((2, 2)), weights]), bias, source="X"), node("Transpose", name="right")
    model = chain([1, 102], left, *right, node("MatMul", "right", source="left"))
    worst = [np.append(each, -np.sign(each @ weights)) for each in np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])]
    least = run(model, worst).min()
    result = relucid.verify(model, box([-1] * 102, 1) & (Y[0] <= least - room), timeout=20, attack=False)
    assert result.verdict == verdict
    assert verdict == "sat" or result.statistics["subproblems"] > 0
