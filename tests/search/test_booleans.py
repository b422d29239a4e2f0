"""Boolean formulas that are hidden in ReLUs, against trying every assignment."""

import itertools

import numpy as np
import pytest
from certificates import assert_no_mutation_proves, certified
from models import RELU, chain, dense

import relucid
from relucid import Y, box
from relucid.graph.switches import Switch, switches_of

COUNT = 11
ASSIGNMENTS = np.array(list(itertools.product([0, 1], repeat=COUNT)))


def hidden_formula(rows, limits, flips):
    """Output 0 adds up how far `rows @ x <= limits` fail, and output 1 how far the inputs are from 0 or 1."""
    identity = np.eye(COUNT)
    first = dense(np.vstack([rows, identity, 2 * identity * flips]), [*-limits, *np.zeros(COUNT), *-flips])
    second = np.zeros((2, len(rows) + 2 * COUNT))
    second[0, : len(rows)], second[1, len(rows) :] = 1, [*flips, *-np.ones(COUNT)]
    return chain([1, COUNT], first, RELU, dense(second, [0, np.count_nonzero(flips < 0)]))


def random_rows(random, count, largest_weight):
    rows = np.zeros((count, COUNT))
    for row in rows:
        row[random.choice(COUNT, 3, replace=False)] = random.choice([-1, 1], 3) * random.integers(
            1, largest_weight + 1, 3
        )
    return rows, np.maximum(rows, 0).sum(axis=1) - random.integers(1, largest_weight + 1, count)


@pytest.mark.parametrize("seed", range(16))
def test_clauses_give_the_verdict_of_brute_force(seed):
    random = np.random.default_rng(seed)
    rows, limits = random_rows(random, *[(55, 1), (36, 2)][seed % 2])
    has_model = (limits >= ASSIGNMENTS @ rows.T).all(axis=1).any()
    model, unwanted = hidden_formula(rows, limits, random.choice([-1, 1], COUNT)), (Y[0] <= 0) & (Y[1] <= 0)
    engine = "planet" if seed % 4 == 0 else "auto"
    result = relucid.verify(model, box([0] * COUNT, 1) & unwanted, attack=False, engine=engine, arithmetic="real")
    assert result.verdict == ("sat" if has_model else "unsat")
    assert result.statistics["clauses"] >= len(rows) / 2
    if seed % 2 == 0:  # the rows are plain clauses, so only probing needs LPs
        assert result.statistics["LPs"] == 2 * COUNT


@pytest.mark.parametrize("weight", [1, 2])
def test_clauses_have_a_certificate(weight, tmp_path):
    random, path, region = np.random.default_rng(0), tmp_path / "proof", box([0] * COUNT, 1)
    rows, limits = random_rows(random, 80, weight)
    assert not (limits >= ASSIGNMENTS @ rows.T).all(axis=1).any()
    model = hidden_formula(rows, limits, random.choice([-1, 1], COUNT))
    result, _ = certified(path, model, region & (Y[0] <= 0) & (Y[1] <= 0), engine="planet")
    assert result.statistics["clauses"] and "mended leaves" not in result.statistics
    fewest = np.maximum(ASSIGNMENTS @ rows.T - limits, 0).sum(axis=1).min()
    assert_no_mutation_proves(path, model, region & (Y[0] <= float(fewest)) & (Y[1] <= 0), random)


@pytest.mark.parametrize(("slack", "verdict"), [(0.3, "unsat"), (0.35, "sat")])
def test_inputs_that_may_stray_from_their_ends_count_as_far_as_they_may(slack, verdict):
    """3 x <= 2 and 3 x >= 1 hold only a third away from an end."""
    model = hidden_formula(np.outer([3, -3], np.eye(COUNT)[0]), np.array([2, -1]), np.ones(COUNT))
    query = box([0] * COUNT, 1) & (Y[0] <= 0) & (Y[1] <= slack)
    assert relucid.verify(model, query, attack=False, arithmetic="real").verdict == verdict


def test_a_switch_is_a_unit_on_one_input():
    graph = relucid.load_network(chain([1, 2], dense([[1, 1], [0, -2], [0, 0]]), RELU)).graph
    assert switches_of(graph) == [Switch(graph.last, unit=1, input=1, rises=False)]
