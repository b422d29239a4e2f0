"""Margins of exactly zero. Each claim is true by construction, and false once it is strict or off by a hair."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
import z3
from models import chain, dense, node

import relucid
from relucid import X, Y
from relucid.core.budget import Budget
from relucid.graph.proportional_units import with_proportional_units_merged
from relucid.solvers.simplex import Simplex

HAIR = Fraction(1, 2**70)


def layers(*matrices):
    steps = [step for matrix in matrices for step in (dense(matrix), node("Relu"))]
    return chain([1, np.shape(matrices[0])[1]], *steps[:-1])


def sorter(size):
    """Odd-even transposition. Each value passes a layer as relu(x) - relu(-x)."""
    matrices, values, one = [], np.eye(size), np.eye(size)
    for number in range(size):
        pairs = range(number % 2, size - 1, 2)
        differences = np.array([one[i] - one[i + 1] for i in pairs])
        matrices.append(np.vstack([one, -one, differences]) @ values)
        values = np.hstack([one, -one, -differences.T])
    return layers(*matrices, values)


def two_spellings():
    """The difference of a network and a copy whose units are shuffled and scaled."""
    random = np.random.default_rng(0)
    first, second, last = (random.normal(size=shape).astype(np.float32) for shape in ((14, 12), (14, 14), 14))
    order = random.permutation(14)
    both = np.block([[second, 0 * second], [0 * second, second[order][:, order]]])
    return layers(np.vstack([first, 2 * first[order]]), both, [np.append(last, -last[order] / 2)])


def subadditive():
    """A sum of 40 ReLUs, less the ReLU of their arguments' sum."""
    weights = np.round(np.random.default_rng(0).normal(size=(40, 20)) * 2**12) / 2**12
    return layers(np.vstack([weights, weights.sum(axis=0)]), [[1] * 40 + [-1]])


@pytest.mark.parametrize(
    ("make", "size", "low", "margin"),
    [
        (lambda: sorter(3), 3, 0, Y[1] - Y[0]),
        (lambda: sorter(4), 4, -1, Y[3] - X[0]),
        (two_spellings, 12, -1, Y[0] + 0),
        (subadditive, 20, -1, Y[0] + 0),
    ],
    ids=["sorted", "largest", "equal", "subadditive"],
)
def test_a_margin_of_zero_is_decided(make, size, low, margin):
    network, region = relucid.load_network(make()), relucid.box([low] * size, [1] * size)
    options = {"arithmetic": "real", "engine": "branch", "attack": False, "threads": 1, "timeout": 30}
    proved = relucid.verify(network, region & (margin < 0), **options)
    assert proved.verdict == "unsat" and proved.statistics["LPs"] < 200
    for unwanted in (margin <= 0, margin < HAIR):
        assert relucid.verify(network, region & unwanted, **options).verdict == "sat"


def test_merging_keeps_the_function_and_spares_a_near_multiple():
    rows = np.array([[1, 2], [-3, -6], [0.5, 1], [1, 2 + 2**-21], [0, 0]])
    graph = relucid.load_network(layers(rows, [[1, 1, 1, 1, 1], [1, 0, -2, 2, 0], [4, 2, 0, 2, 7]], np.eye(3))).graph
    merged = with_proportional_units_merged(graph, -np.ones(2), np.ones(2), Budget())
    points = np.vectorize(Fraction)(np.random.default_rng(0).normal(size=(2, 20)))
    assert merged is not graph
    assert np.array_equal(merged.evaluate(points)[merged.last], graph.evaluate(points)[graph.last])


@pytest.mark.parametrize("seed", range(30))
def test_the_simplex_agrees_with_z3_and_shows_why(seed):
    random, simplex, solver = np.random.default_rng(seed), Simplex(Budget()), z3.Solver()
    names, rows = z3.Reals("a b c d"), []
    for count in itertools.count(1):
        terms = {i: Fraction(int(w), int(random.integers(1, 4))) for i, w in enumerate(random.integers(-2, 3, 4))}
        rows.append((terms, Fraction(int(random.integers(-1, 2))), bool(random.integers(2))))
        simplex.require(*rows[-1], reason=count - 1)
        total = z3.Sum([z3.RealVal(weight) * names[i] for i, weight in terms.items()]) - z3.RealVal(rows[-1][1])
        solver.add(total < 0 if rows[-1][2] else total <= 0)
        point = simplex.solve()
        assert (point is not None) == (solver.check() == z3.sat)
        if point is None:
            break
        for own, limit, is_strict in rows:
            value = sum(weight * point.get(i, 0) for i, weight in own.items())
            assert value < limit if is_strict else value <= limit
    used = [(rows[number], factor) for number, factor in simplex.conflict]
    assert not any(sum(factor * row[0][i] for row, factor in used) for i in range(4))
    limit = sum(factor * row[1] for row, factor in used)
    assert limit < 0 or (limit == 0 and any(row[2] for row, _ in used))
