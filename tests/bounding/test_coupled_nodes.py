"""Bounds on graphs whose products and Softmax are not spelt out, against onnxruntime."""

import numpy as np
import pytest
from models import RELU, chain, dense, node, run

import relucid
from relucid import Y, box
from relucid.bounding import folding
from relucid.bounding.device import Device
from relucid.bounding.difference import tighten_in_step
from relucid.bounding.folding import FoldedNetwork
from relucid.bounding.ladder import back_substitute
from relucid.bounding.tightening import optimised_least
from relucid.core.budget import Budget
from relucid.graph import spelling
from relucid.spec.lattice import with_integers
from relucid.spec.pair import apart, paired
from relucid.spec.problem import Problem
from relucid.spec.regions import regions

REGION = box([-0.2] * 3, 0.2)
POINTS = np.clip(np.random.default_rng(0).normal(0, 0.2, (400, 1, 3)), -0.199, 0.199)


@pytest.fixture(autouse=True)
def _nothing_is_spelt(monkeypatch):
    for name in ("_MOST_ELEMENTWISE_PRODUCTS", "_MOST_MATRIX_PRODUCTS", "_MOST_SOFTMAX_UNITS"):
        monkeypatch.setattr(spelling, name, 0)


def gated(change=0.0, before=()):
    """Open ReLUs on both sides of a Softmax, and of a product whose factors are correlated."""
    random = np.random.default_rng(2)
    return chain(
        [1, 3],
        *before,
        dense(random.normal(size=(6, 3))),
        node("Relu", name="hidden"),
        node("Softmax"),
        node("Mul", "hidden"),
        dense(random.normal(size=(6, 6)) + change),
        RELU,
        dense(random.normal(size=(2, 6))),
    )


def problem_of(network, unwanted):
    problem = Problem.of(network, regions(REGION & unwanted, 3, Budget())[0])
    assert sum(bool(each.op.as_coupled) for each in problem.graph.nodes) >= 2
    return problem


@pytest.mark.parametrize("domain", ["interval", "symbolic", "relaxed", "zonotope", "zonotope-join", "backsub", "star"])
def test_every_domain_encloses_the_outputs(domain):
    ranges, outputs = relucid.bounds(gated(), REGION, domain, keep=2, splits=2), run(gated(), POINTS)
    assert (ranges.lower <= outputs).all() and (outputs <= ranges.upper).all()
    assert (ranges.upper - ranges.lower < 40 * np.ptp(outputs, axis=0)).all()


def test_the_exact_domain_says_why_it_has_no_ranges():
    assert "curves or products" in relucid.bounds(gated(), REGION, "exact").reason


@pytest.mark.parametrize("most_listed", [0, 10**6])
def test_tuned_slopes_pass_through_the_planes(most_listed, monkeypatch):
    monkeypatch.setattr(folding, "_MOST_LISTED", most_listed)
    problem = problem_of(relucid.load_network(gated()), (Y[0] <= 0) | (Y[1] <= 0))
    bounds = back_substitute(problem.graph, problem.box.outer, None, Budget())
    tuned = optimised_least(FoldedNetwork.of(bounds, Budget()), np.arange(2), np.inf, Device(), Budget())
    assert (tuned > bounds.low[problem.graph.last]).any() and (tuned <= run(gated(), POINTS)).all()


def test_two_networks_are_bounded_in_step():
    models = gated(), gated(1e-3)
    pair = paired(*map(relucid.load_network, models))
    problem = problem_of(pair, apart(pair, 0))
    bounds = back_substitute(problem.graph, problem.box.outer, None, Budget())
    side_by_side = -bounds.low[problem.graph.last].min()
    tighten_in_step(bounds, pair.second_from, np.arange(4), Budget())
    seen = np.abs(run(models[0], POINTS) - run(models[1], POINTS)).max()
    assert seen <= -bounds.low[problem.graph.last].min() < side_by_side


def test_a_quantized_input_goes_over_to_its_codes():
    scale, zero = np.float32(0.05), np.int8(0)
    model = gated(before=[node("QuantizeLinear", scale, zero), node("DequantizeLinear", scale, zero)])
    problem = with_integers(problem_of(relucid.load_network(model), Y[0] <= 0), keep_values=False)
    assert problem.box.lower == (-4,) * 3 and problem.box.upper == (4,) * 3
    codes = np.random.default_rng(0).integers(-4, 5, (3, 50)).astype(float)
    margins = problem.graph.evaluate(codes)[problem.graph.last][0]
    assert np.allclose(margins, run(model, problem.decoding(codes).T[:, None])[:, 0], atol=1e-5)
