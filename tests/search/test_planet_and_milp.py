"""The parts of the `planet` engine, each on and off, and what `milp` says of its proofs."""

import importlib
from fractions import Fraction
from functools import cache, partial

import numpy as np
import pytest
from models import RELU, chain, dense, node, perceptron
from oracle import random_query

import relucid
from relucid import X, Y, box
from relucid.api.options import Options
from relucid.api.verification import decision
from relucid.core.budget import Budget
from relucid.search.branch.lp_tree import LpTree
from relucid.search.conjunctions import Conjunction
from relucid.search.context import Context
from relucid.search.planet import Parts, planet
from relucid.search.planet.theory import Theory
from relucid.search.witness import Judge
from relucid.spec.problem import Problem

WITHOUT_REFINEMENT = {
    "all else": {},
    "no implied phases": {"implied_phases": False},
    "elastic filter": {"implied_phases": False, "conflicts": "elastic"},
    "bare": {"implied_phases": False, "conflicts": "whole", "cache": False, "inferred_clauses": False},
}


@pytest.fixture(params=WITHOUT_REFINEMENT)
def variant(request, monkeypatch):
    """Refinement settles most small problems alone, so it is off here, and the SAT search has to work."""
    parts = Parts(refinement=False, **WITHOUT_REFINEMENT[request.param])
    monkeypatch.setattr(importlib.import_module("relucid.search.planet"), "planet", partial(planet, parts=parts))
    return partial(relucid.verify, engine="planet", attack=False, timeout=60)


@cache
def decided_query(seed):
    tiny, build = random_query(seed)
    formula = build(X, Y, relucid.all_of, relucid.any_of, Fraction)
    return relucid.load_network(tiny.onnx()), formula, tiny.verdict(build)


def test_tiny_networks(variant):
    for seed in range(1000, 1040):
        network, formula, truth = decided_query(seed)
        assert variant(network, formula, arithmetic="real").verdict == truth, seed


@pytest.mark.parametrize("seed", [0, 1, 3])
def test_just_below_and_above_the_maximum(variant, seed):
    random = np.random.default_rng(seed)
    pool = [node("Reshape", np.array([1, 1, 9])), node("MaxPool", kernel_shape=[3], strides=[2]), node("Flatten")]
    first, second = dense(random.normal(size=(9, 3)), random.normal(size=9)), dense(random.normal(size=(6, 4)))
    model = chain([1, 3], first, RELU, *pool, second, node("Clip", -1.0, 1.0), dense(random.normal(size=(2, 6))))
    top = relucid.reach(model, 0, value_range=(-2, 2), engine="bisect", arithmetic="real")
    for level, expected in ((top.lower - 1e-4, "sat"), (top.upper + 1e-4, "unsat")):
        assert variant(model, box([-2] * 3, 2) & (Y[0] - Y[1] >= level), arithmetic="real").verdict == expected


@cache
def hard_unsat(seed=1):
    model = perceptron(seed, 4, 12, 12, 2)
    top = relucid.reach(model, 0, value_range=(-2, 2), arithmetic="real").upper
    return model, box([-2] * 4, 2) & (Y[0] - Y[1] >= top + 0.01)


def test_every_part_has_a_hand_in_a_proof(monkeypatch):
    monkeypatch.setattr(importlib.import_module("relucid.search.planet"), "planet", partial(planet, parts=Parts(False)))
    # Cache hits are rare, and which proof has one depends on how the processor rounds.
    results = [relucid.verify(*hard_unsat(seed), engine="planet", attack=False) for seed in (1, 2, 3, 4)]
    assert all(result.verdict == "unsat" for result in results)
    for name in ("decisions", "conflicts", "LPs", "cache hits", "inferred clauses"):
        assert any(result.statistics[name] for result in results), name


def test_an_inactive_relu_leaves_the_other_as_the_pools_winner():
    """r1 in [0, 1.5] and r2 in [0.1, 2] feed a MaxPool."""
    network = relucid.load_network(chain([1, 2], RELU, node("ReduceMax")))
    job = decision(network, box([-1, 0.1], [1.5, 2]) & (Y[0] >= 0), None, Options(), Budget())
    problem = Problem.of(network, job.regions[0])
    context = Context(problem, Judge(network, problem), job.query)
    theory = Theory(Conjunction(context, problem.goal.margins, False), LpTree(context, context.bounds), Parts())
    ((_, r1_active),), ((r1_wins, _),) = (table.tolist() for table in theory.literals.tables.values())
    with np.errstate(all="ignore"):
        assert theory.lessons(np.arange(theory.literals.count) == r1_active) == [[-r1_wins, r1_active]]


def test_only_a_milp_proof_rests_on_tolerances():
    query = hard_unsat()
    by_milp, by_auto = (relucid.verify(*query, engine=engine) for engine in ("milp", "auto"))
    assert (by_milp.verdict, by_milp.rests_on_tolerances, "tolerances" in by_milp.reason) == ("unsat", True, True)
    assert (by_auto.verdict, by_auto.rests_on_tolerances) == ("unsat", False)
