"""An expression means what the same Python means on numbers."""

import math
from fractions import Fraction

import numpy as np
import pytest
from models import perceptron, run

import relucid
from relucid.core.budget import Budget
from relucid.expressions.functions import FUNCTIONS
from relucid.expressions.program import Program

MATRIX = np.arange(12.0).reshape(3, 4) - 5


def _in_place(x):
    total = kept = x[0]
    total += x[1]
    total *= 3
    return total - kept


FORMULAS = [
    lambda x: -x + 2 * x[0] - x / 3 + 1 / (3 + x) + (+x),
    lambda x: (x + 3) ** 0.5 + x**3 + 2**x + (x + 3) ** x + (x + 3) ** np.array([1, 2, -1]) + x**0,
    lambda x: np.sin(x) * np.cos(x) + np.tanh(x) - np.exp(x) + np.log(x + 3) + np.tan(x / 2) + np.arctan(x),
    lambda x: np.sinh(x) + np.cosh(x) + np.expm1(x) + np.log1p(x / 2) + np.log2(x + 3) + np.log10(x + 3),
    lambda x: np.logaddexp(x, 1) + np.hypot(x, x[0]) + np.square(x) + np.sqrt(x + 2) + np.reciprocal(x + 2),
    lambda x: np.deg2rad(x) + np.radians(x) + np.rad2deg(x) + np.degrees(x) + np.fabs(x) + np.zeros_like(x),
    lambda x: np.sign(x) + np.floor(3 * x) + np.ceil(3 * x) + np.rint(3 * x) + np.ones_like(x),
    lambda x: np.maximum(x, 0.1) + np.minimum(x[0], x[1]) + np.maximum([0.1, 0.2, -1], x) + abs(x),
    lambda x: np.clip(x, -0.2, 0.3) + x.clip(None, x[0, 0]) + np.clip(x, [-1, 0, 0.1], None) + np.clip(0.1, x, 2),
    lambda x: np.where(x > 0, x, x**2) + np.where((x <= 0.1) | ~(x < 0.5), 1, x) + np.where([True, False, True], x, 2),
    lambda x: np.where(np.all(abs(x) < 0.7, axis=0) & np.any(x > 0, axis=0), 1.0, -2.0) + (x[0] >= 0) * x[1],
    lambda x: np.logical_and(x != 2, np.logical_or(x == 2, np.logical_not(x > 0))) * 1.5,
    lambda x: x @ MATRIX + (MATRIX.T @ x.T).T + np.dot(x[0], x[1]) + np.dot(2, x[0, 0]),
    lambda x: x @ x.T + np.outer(x[:, 0], [1, 2]) + np.outer([1, 2], x[:, 1]) + x[0].dot([1, 2, 3]),
    lambda x: x.sum() + x.mean(axis=0) + x.max(1, keepdims=True) + np.min(x, axis=(0, 1)) + np.amax(x) + np.amin(x),
    lambda x: np.prod(x, axis=1)[:, None] + np.cumsum(x, 1) + np.cumsum(x)[:3] + np.diff(x, 2) + sum(x),
    lambda x: np.linalg.norm(x) + np.linalg.norm(x, 1, axis=0) + np.linalg.norm(x[0], np.inf),
    lambda x: np.concatenate([x[0, ::-1], [1.5], x[:, -1], x[1, 3:], x[[0, 1], [2, 2]], x[MATRIX[:2, :3] > -2]]),
    lambda x: np.stack([x[0], x[1]], axis=1).T + np.vstack([x[1], [1, 2, 3]]) + np.hstack([x[0, :2], 4]),
    lambda x: np.column_stack([x[0], x[1]]).ravel() + np.append(x[0], x[1]) + np.ravel(x) + np.roll(x, 2).flatten(),
    lambda x: np.flip(x) + np.tile(x[0, :1], 3) + np.repeat(x[:, :1], 3, 1) + np.reshape(x, (3, 2)).T + np.copy(x),
    lambda x: np.squeeze(np.expand_dims(x, 0)) + np.swapaxes(np.transpose(x), 0, 1) + np.broadcast_to(x[0], (2, 3)),
    lambda x: np.take(x, [0, 4]) + np.diagonal(x) + np.delete(x[0], 1) + np.atleast_2d(np.atleast_1d(x[0, 0])),
    lambda x: np.array([x[0, 0], 2.0, x[1, 1] * x[0, 2]]) * x[0] + np.shape(x)[0] + np.ndim(x) + np.size(x),
    lambda x: np.sin(np.array([x[0, 0], x[1, 1]])) + np.array([x[0], x[1]])[:, 0] @ x[:, :2],
    _in_place,
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_the_graph_computes_what_numpy_does(formula):
    x = relucid.variables(np.full((2, 3), -1), 1)
    quantity, points = formula(x), np.random.default_rng(0).uniform(-1, 1, (6, 20))
    program = Program.of([quantity], Budget())
    expected = np.array([formula(point.reshape(2, 3).copy()) for point in points.T])
    if formula is _in_place:  # which changes a NumPy array, but never an expression
        expected = 3 * (points[:3] + points[3:]).T - points[:3].T
    assert quantity.shape == expected.shape[1:]
    assert np.allclose(program.elements(quantity).read(program.run(points)).T, expected.reshape(20, -1), atol=1e-12)


def test_the_manual_lists_every_function():
    from test_manual import ROOT

    page = (ROOT / "docs/expressions.md").read_text()
    names = {function.__name__ for function in FUNCTIONS if function is not relucid.Network}
    by_operators = {"add", "subtract", "negative", "positive", "multiply", "divide", "power", "matmul", "invert"}
    by_operators |= {
        "less",
        "less_equal",
        "greater",
        "greater_equal",
        "equal",
        "not_equal",
        "bitwise_and",
        "bitwise_or",
    }
    assert [name for name in names - by_operators if f"{name}`" not in page] == []


def test_a_network_takes_numbers_as_it_takes_expressions():
    model = perceptron(0, 3, 5, 2)
    f, point = relucid.load_network(model), np.array([0.1, -0.2, 0.3])
    for outputs in f(point), f(list(point)), f(point[:2], 0.3), f([point[:1], -0.2, 0.3]), f(point[None]):
        assert np.array_equal(outputs, run(model, point[None])[0])
    x = relucid.variables(point, point)
    for outputs in f(x), f(list(x)), f(x[:2], 0.3), f([x[:1], -0.2, x[2]]), f(np.array([x[0], x[1], 0.3])):
        assert np.array_equal(relucid.maximize(outputs[0]).witness[outputs], f(point))


def test_an_array_that_changes_later_does_not_change_the_expression():
    x, weights, picks = relucid.variables([0, 0], 1), np.ones(2), [0, 1]
    total = weights @ x[picks]
    weights[:], picks[:] = 5, [0, 0]
    assert relucid.maximize(total).lower == pytest.approx(2)


def test_fractions_are_exact_and_floats_are_the_numbers_that_they_hold():
    x = relucid.variables(0, Fraction(1, 10))
    assert relucid.prove(30 * x <= 3).holds
    assert relucid.prove(x / 3 <= Fraction(1, 30)).holds
    assert relucid.prove(x < Fraction(1, 10)).holds is False
    assert relucid.prove(30 * relucid.variables(0, 0.1) <= 3).holds is False


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, f: np.arcsin(x), "arcsin does not take expressions"),
        (lambda x, f: np.sort(x), "sort does not take expressions"),
        (lambda x, f: x % 2, "remainder does not take expressions"),
        (lambda x, f: np.add.reduce(x), "add.reduce does not take"),
        (lambda x, f: np.sum(x, dtype=float), "sum cannot take these"),
        (lambda x, f: x + np.ones(2), "add cannot take these"),
        (lambda x, f: x @ np.ones(2), "matmul cannot take these"),
        (lambda x, f: x + math.nan, "finite numbers"),
        (lambda x, f: x + "1", "real numbers"),
        (lambda x, f: x + 1j, "real numbers"),
        (lambda x, f: x / 0, "divides by zero"),
        (lambda x, f: x**100, "beyond the limit"),
        (lambda x, f: (-2) ** x, "must be positive"),
        (lambda x, f: x[x > 0], "index cannot depend"),
        (lambda x, f: x["speed"], "no variable is named"),
        (lambda x, f: x.__setitem__(0, 1), "in place"),
        (lambda x, f: np.zeros(3).__iadd__(x), "into an array"),
        (lambda x, f: np.linalg.norm(x, 3), "1, 2 and inf"),
        (lambda x, f: f(x[:2]), "takes 3 inputs, and was given 2"),
        (lambda x, f: f([1, 2]), "takes 3 inputs, and was given 2"),
        (lambda x, f: relucid.prove(x), "expected a comparison"),
        (lambda x, f: relucid.prove(x[0] & x[1]), "expected a comparison"),
        (lambda x, f: relucid.prove(relucid.X[0] <= 1), "expected a comparison"),
        (lambda x, f: relucid.prove(True), "depend on some variables"),
        (lambda x, f: relucid.maximize(x), "must be one number"),
        (lambda x, f: relucid.maximize(x[0] <= 1), "not a comparison"),
        (lambda x, f: relucid.maximize(3), "must depend on the variables"),
        (lambda x, f: relucid.maximize(x[0], given=x[0] >= 2), "no input meets"),
        (lambda x, f: relucid.maximize(x[0], tolerance=0), "above 0"),
        (lambda x, f: relucid.variables([0, 2], 1, names=["a", "b"]), "variable b is above"),
        (lambda x, f: relucid.variables([0, 0], [1, 1, 1]), "do not fit"),
        (lambda x, f: relucid.variables([0, 0], math.inf), "finite"),
        (lambda x, f: relucid.variables([], []), "at least one"),
        (lambda x, f: relucid.variables([0, 0], 1, names=["a", "a"]), "2 different names"),
        (lambda x, f: relucid.variables([0, 0], 1, integer=["a"]), "'a' is neither"),
        (lambda x, f: relucid.variables([0, 0], 1, integer=[True, False]), "True is neither"),
        (lambda x, f: relucid.variables(0.2, 0.8, integer=[0]), "no whole number"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(relucid.InputError, match=message):
        mistake(relucid.variables([0, 0, 0], 1), relucid.load_network(perceptron(0, 3, 1)))


@pytest.mark.parametrize("use", [bool, lambda x: 0 <= x <= 1, lambda x: max(x, 0), math.sin, float])
def test_an_expression_has_no_truth_and_no_value(use):
    with pytest.raises(TypeError, match="an expression"):
        use(relucid.variables(0, 1)[0])
