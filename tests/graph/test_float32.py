"""A proof for float32 must hold however a runtime rounds."""

import itertools

import numpy as np
import pytest
from formats.test_onnx import MODELS
from models import RELU, chain, dense, node, perceptron, run

import relucid
from relucid import InputError, Y, box
from relucid.graph.execution import as_executed
from relucid.graph.intervals import propagate

ABSORBING = chain([1, 1], node("Add", 2.0**24), RELU, node("Sub", 2.0**24))


def test_absorption(solve):
    query = ABSORBING, box(0.7, 0.8) & (Y[0] <= 0.5)
    assert solve(*query).verdict == "unsat"
    result = solve(*query, arithmetic="float32")
    assert (result.verdict, result.arithmetic, result.witness.outputs.item()) == ("sat", "float32", 0)


@pytest.mark.parametrize("weights", list(itertools.permutations([2.0**24, 1, -(2.0**24)])))
def test_summation_order(solve, weights):
    network = relucid.load_network(chain([1, 3], dense(weights)))
    for condition in (Y[0] <= 0.5, Y[0] >= 0.5):
        assert solve(network, box([1, 1, 1], 1) & condition, arithmetic="float32").verdict in ("sat", "unknown")


@pytest.mark.parametrize("seed", range(12))
def test_a_margin_of_rounding_size(solve, seed):
    """The threshold is what onnxruntime computes at a corner of a tiny box, which the real network often misses."""
    model, corner = perceptron(seed, 2, 12, 12, 1), np.random.default_rng(seed).random(2, np.float32)
    corners = [corner + np.float32(2**-22) * np.array(step, np.float32) for step in np.ndindex(2, 2)]
    formula = box(corners[0], corners[-1]) & (Y[0] >= run(model, corners).max())
    assert solve(model, formula, arithmetic="float32").verdict in ("sat", "unknown")


def test_a_pinned_input_is_rounded_before_it_is_used(solve):
    assert solve(chain([1, 1], RELU), box(0.1, 0.1) & (Y[0] > 0.1), arithmetic="float32").verdict == "sat"


def test_leaky_relu_rounds(solve):
    model, x = chain([1, 1], node("LeakyRelu", alpha=0.3)), np.float32(-0.7)
    assert solve(model, box(x, x) & (Y[0] == run(model, [x]).item()), arithmetic="float32").verdict == "sat"


def test_overflow_is_not_proved_away(solve):
    model = chain([1, 1], dense(1e30), dense(1e30), dense(1e-30), dense(1e-30))
    formula = box(1, 2) & (Y[0] >= 3)
    assert (solve(model, formula).verdict, solve(model, formula, arithmetic="float32").verdict) == ("unsat", "unknown")


def test_a_clear_margin_is_still_proved(solve):
    result = solve(perceptron(0, 2, 12, 12, 1), box([0, 0], 1) & (Y[0] >= 9), arithmetic="float32")
    assert (result.verdict, "float32" in result.reason) == ("unsat", True)


@pytest.mark.parametrize(("gap", "expected"), [(0.05, "unsat"), (-0.05, "sat")])
def test_rounding_does_not_pile_up_through_a_deep_tournament(gap, expected):
    """Maxima and minima of 128 planes, each spelt with four ReLUs whose errors cancel only in pairs."""
    random = np.random.default_rng(0)
    steps = [dense(random.normal(size=(128, 2)), random.normal(size=128))]
    for level in range(7):
        pairs, sign = np.eye(64 >> level), 1 if level < 4 else -1
        steps += [dense(np.kron(pairs, [[1, 1], [-1, -1], [1, -1], [-1, 1]])), RELU]
        steps.append(dense(np.kron(pairs, [[0.5, -0.5, sign / 2, sign / 2]])))
    model = chain([1, 2], *steps)
    least = run(model, list(itertools.product(np.linspace(-1, 1, 101), repeat=2))).min()
    query = box([-1, -1], 1) & (Y[0] <= float(least) - gap)
    result = relucid.verify(model, query, engine="bisect", attack=False, arithmetic="float32", timeout=20)
    assert (result.verdict, "subproblems" in result.statistics) == (expected, False)  # with no help from `branch`


@pytest.mark.parametrize("name", [name for name in MODELS if name != "float64"])
def test_error_terms_enclose_onnxruntime(name):
    executed, random = as_executed(relucid.load_network(MODELS[name])), np.random.default_rng(0)
    size = executed.graph.input_size
    points = (random.normal(size=(10, size)) * 10.0 ** random.integers(-4, 6, (10, size))).astype(np.float32)
    for point, theirs in zip(points.astype(float), run(MODELS[name], points), strict=True):
        with np.errstate(all="ignore"):
            enclosure, outputs = propagate(executed.graph, point, point), executed.variables["Y"]
        assert (outputs.read(enclosure.low) <= theirs).all() and (theirs <= outputs.read(enclosure.high)).all()


def test_classifier_questions_cover_float32_unless_told_otherwise():
    model = chain([1, 1], node("Add", 2.0**24), RELU, node("Sub", 2.0**24), dense([[1], [0]], [0, 0.5]))
    answers = [relucid.robust(model, [0.75], 0.05, label=0, **own) for own in ({}, {"arithmetic": "real"})]
    assert [(each.verdict, each.arithmetic) for each in answers] == [("sat", "float32"), ("unsat", "real")]


def test_float32_needs_a_float32_model():
    with pytest.raises(InputError, match="needs a float32 model"):
        relucid.verify(MODELS["float64"], box([0, 0, 0], 1), arithmetic="float32")


HUGE = box([2e38, 2e38], 2.1e38) & (Y[0] >= 5)
AFTER_AVERAGE = node("Mul", 1e-38), node("Clip", 0.0, 10.0)
REORDERED = {
    "a scale moves": (
        chain([1, 1], node("Mul", 1e30), node("MatMul", [[1e-30]]), RELU, dense(1e20)),
        box(1e-20, 2e-20) & (Y[0] <= 0.5),
    ),
    "a scale is folded": (
        chain([1, 1, 1, 1], node("Conv", [[[[1e-25]]]]), node("Mul", 1e-25), RELU, node("Mul", 1e25)),
        box(1e25, 2e25) & (Y[0] <= 0.5),
    ),
    "two scales move into each of their readers": (
        chain(
            [1, 1],
            RELU,
            node("Mul", 1e-20),
            node("Mul", 1e-20, name="scaled"),
            node("MatMul", [[1e10]]),
            node("Clip", -1e12, 1e12, name="first"),
            node("MatMul", [[2e10]], source="scaled"),
            node("Clip", -1e12, 1e12),
            node("Add", "first"),
        ),
        box(-3e29, 1e29) & (Y[0] >= 1e11),
    ),
    "a pool sums first": (chain([1, 1, 2], node("AveragePool", kernel_shape=[2]), *AFTER_AVERAGE), HUGE),
    "a mean sums first": (chain([1, 2], node("ReduceMean"), *AFTER_AVERAGE), HUGE),
}


@pytest.mark.parametrize("name", REORDERED)
def test_a_runtime_may_underflow_or_overflow_where_the_graph_does_not(solve, name):
    assert solve(*REORDERED[name], arithmetic="float32").verdict in ("sat", "unknown")


def test_a_radius_that_rounding_leaves_open_is_not_converged():
    tied = chain([1, 1], node("Add", 2.0**24), RELU, node("Sub", 2.0**24), dense([[1], [0]], [0, -0.5]))
    assert relucid.radius(tied, [0.5]).verdict == "unknown"


def test_a_bracket_has_no_proved_end_where_float32_overflows(no_grace):
    model = chain([1, 1], dense([[1e30], [1e30]]), RELU, dense([[1e30, -1e30], [1, 0]]), node("Sigmoid"))
    bracket = relucid.maximize_output(model, relucid.box([-1], 1), 0, attack=False)
    assert (bracket.verdict, bracket.upper) == ("unknown", np.inf)
