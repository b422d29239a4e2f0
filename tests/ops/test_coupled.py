"""Products, Softmax and LogSumExp as operators: their bounds against 60 digits, and verdicts against onnxruntime."""

import decimal
import itertools
from decimal import Decimal

import numpy as np
import pytest
from models import RELU, assert_encloses_onnxruntime, chain, dense, node, run

import relucid
from relucid import Y, box
from relucid.core.options import DOMAINS
from relucid.core.rounding import gamma
from relucid.graph import spelling
from relucid.ops.operator import magnitude
from relucid.ops.product import Product
from relucid.ops.softmax import LogSumExp, Softmax
from relucid.ops.views import View

OPERATORS = {
    "elementwise": Product(View(np.arange(6).reshape(6, 1, 1), 6), View(np.arange(6)[::-1].reshape(6, 1, 1), 6)),
    "matrices": Product(View(np.arange(6).reshape(1, 2, 3), 6), View(np.arange(6).reshape(1, 3, 2), 6)),
    "softmax": Softmax(View(np.arange(6).reshape(3, 2).T, 6)),
    "logsumexp": LogSumExp(View(np.arange(6).reshape(2, 3), 6)),
}


@pytest.fixture
def unspelt(monkeypatch):
    for name in ("_MOST_ELEMENTWISE_PRODUCTS", "_MOST_MATRIX_PRODUCTS", "_MOST_SOFTMAX_UNITS"):
        monkeypatch.setattr(spelling, name, 0)


def digits(array):
    return np.vectorize(Decimal, [object])(array)


def truth(op, sources):
    if len(sources) == 2:
        return (op.left.read(digits(sources[0])) @ op.right.read(digits(sources[1]))).ravel()
    scores = op.scores.read(digits(sources[0]))
    largest = scores.max(axis=1, keepdims=True)
    powers = np.vectorize(Decimal.exp, [object])(scores - largest)
    if op is OPERATORS["softmax"]:
        return (powers / powers.sum(axis=1, keepdims=True)).ravel()
    return largest[:, 0] + np.vectorize(Decimal.ln, [object])(powers.sum(axis=1))


@pytest.mark.parametrize("name", OPERATORS)
@np.errstate(all="ignore")
def test_intervals_and_planes_hold_the_true_values(name):
    op, random = OPERATORS[name], np.random.default_rng(0)
    count = 2 if name in ("elementwise", "matrices") else 1
    for size, width in itertools.product((1e-3, 1, 30, 1e4), (0, 1e-12, 1e-5, 0.1, 2, 900)):
        lows = random.normal(size=(count, 6)) * size
        boxes = [(low, low + width * random.random(6)) for low in lows]
        sizes = [magnitude(each) for each in boxes]
        low, high = op.enclose(boxes, op.noise(sizes, gamma(6)))
        planes = op.linearised(boxes)
        room = planes.noise(sizes, gamma(0))
        for shares in [*random.integers(0, 2, (6, count, 6)), *random.random((2, count, 6))]:
            sources = [np.clip(a + (b - a) * share, a, b) for (a, b), share in zip(boxes, shares, strict=True)]
            with decimal.localcontext(prec=60):
                values, middle = truth(op, sources), digits(planes.bias.value)
                for term, source in zip(planes.terms, sources, strict=True):
                    middle = (
                        middle + term.map.with_weights(digits(term.weights.value)).apply(digits(source)[:, None])[:, 0]
                    )
                assert (digits(low) <= values).all() and (values <= digits(high)).all()
                assert (np.abs(values - middle) <= digits(room)).all()
        if width == 1e-5 and size <= 1:
            assert room.max() < 1e-9  # the planes are tangents


@pytest.mark.parametrize("name", OPERATORS)
def test_gradients_are_the_slopes(name):
    op, random = OPERATORS[name], np.random.default_rng(0)
    sources, moves = random.normal(size=(2, 2 if name in ("elementwise", "matrices") else 1, 6, 3))
    weights = random.normal(size=op.evaluate(*sources).shape)
    change = (weights * (op.evaluate(*(sources + 1e-6 * moves)) - op.evaluate(*sources))).sum(axis=0) / 1e-6
    assert np.allclose((np.array(op.gradient(sources, weights, 0.0)) * moves).sum(axis=(0, 1)), change, atol=1e-4)


def attention(tokens, width, seed=0):
    random = np.random.default_rng(seed)
    projections = [
        node("MatMul", random.normal(0, width**-0.5, (width, width)), source="X", name=name) for name in "qvk"
    ]
    steps = (
        node("Transpose", perm=[0, 2, 1]),
        node("MatMul", "q", position=1),
        node("Mul", width**-0.5),
        node("Softmax"),
    )
    pooled = node("MatMul", "v"), node("ReduceMean", np.array([1]), keepdims=0)
    return chain([1, tokens, width], *projections, *steps, *pooled, RELU, dense(random.normal(size=(2, width))))


MODELS = {
    "attention": attention(3, 2),
    "gate": chain([1, 6], dense(np.eye(6)[::-1] - 0.2, name="a"), node("Sigmoid", source="X"), node("Mul", "a")),
    "log-softmax": chain([1, 6], dense(np.random.default_rng(0).normal(size=(5, 6))), node("LogSoftmax")),
    "normalisation": chain([2, 3], node("LayerNormalization", np.array([1.0, -2, 3]))),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_domain_holds_onnxruntime(name, unspelt):
    random = np.random.default_rng(1)
    low = random.normal(size=6).astype(np.float32)
    outputs = run(MODELS[name], low + 0.1 * random.integers(0, 2, (64, 6)) * 0.999)
    for domain in set(DOMAINS) - {"exact"}:
        ranges = relucid.bounds(MODELS[name], box(low, low + 0.1), domain, timeout=60)
        assert (ranges.lower <= outputs.min(axis=0)).all() and (outputs.max(axis=0) <= ranges.upper).all(), domain
        if domain in ("backsub", "zonotope", "star"):
            assert (ranges.upper - ranges.lower).sum() < 2 * np.ptp(outputs, axis=0).sum(), domain


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("engine", ["auto", "branch", "bisect"])
def test_a_planted_violation_is_never_proved_away(name, engine, unspelt):
    low = np.random.default_rng(2).normal(size=6).astype(np.float32)
    corners = low + np.float32(0.02) * np.array(list(itertools.product((0, 1), repeat=6)), np.float32)
    outputs, region = run(MODELS[name], corners)[:, 0].astype(float), box(corners[0], corners[-1])
    options = {"engine": engine, "attack": False, "timeout": 60}
    reached, beyond = outputs.max() - 0.05 * np.ptp(outputs), outputs.max() + 0.5 * np.ptp(outputs) + 1e-3
    assert relucid.verify(MODELS[name], region & (Y[0] >= reached), **options).verdict == "sat"
    assert relucid.verify(MODELS[name], region & (Y[0] >= beyond), **options).verdict == "unsat"


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("classes", [2, 17, 300])
def test_the_runtime_stays_within_its_error(op, classes, dtype):
    random = np.random.default_rng(0)
    points = random.normal(size=(12, classes)) * np.geomspace(1e-3, 300, 12)[:, None] + random.choice([0, 500], (12, 1))
    assert_encloses_onnxruntime(chain([1, classes], node(op), dtype=dtype), points.astype(dtype))


@pytest.mark.parametrize("is_spelt", [True, False])
def test_a_product_on_the_unit_square_is_within_its_range(is_spelt, request):
    if not is_spelt:
        request.getfixturevalue("unspelt")
    model = chain([1, 2], node("Split", name=["x", "y"], axis=1, num_outputs=2), node("Mul", "y"))
    ranges = relucid.bounds(model, box([0, 0], 1), "backsub", arithmetic="real")
    assert np.allclose([ranges.lower[0], ranges.upper[0]], [0, 1], atol=1e-9)


def test_a_softmax_of_a_thousand_classes():
    random = np.random.default_rng(0)
    model, x = chain([1, 20], dense(random.normal(size=(1000, 20))), node("Softmax")), random.random(20, np.float32)
    shares, region = run(model, [x])[0], box(x - 1e-3, x + 1e-3)
    top, share = int(shares.argmax()), float(shares.max())
    verdicts = [relucid.verify(model, region & (Y[top] >= share * factor), timeout=60).verdict for factor in (1, 1.1)]
    assert verdicts == ["sat", "unsat"] and relucid.robust(model, x, 1e-4, timeout=60).verdict == "unsat"


def test_an_attention_head_of_197_tokens():
    model, x = attention(197, 64), np.random.default_rng(0).random(197 * 64, np.float32)
    network, value = relucid.load_network(model), float(run(model, [x])[0, 0])
    assert sum(network.graph.sizes.values()) < 300_000
    region = box(x - 1e-4, x + 1e-4)
    verdicts = [relucid.verify(network, region & (Y[0] >= value + more), timeout=60).verdict for more in (0, 0.2)]
    assert verdicts == ["sat", "unsat"]


@pytest.mark.parametrize("name", ["gate", "normalisation", "attention"])
def test_squares_never_lose_to_the_planes(name, request):
    network, region = (
        relucid.load_network(MODELS[name]),
        box(np.arange(6) - 0.1, np.arange(6) + np.geomspace(0.01, 1, 6)),
    )

    def widths():
        ranges = relucid.bounds(network, region, "backsub", arithmetic="real")
        return ranges.upper - ranges.lower

    with_squares = widths()
    request.getfixturevalue("unspelt")
    assert (with_squares <= 1.01 * widths()).all()


def test_squares_win_on_correlated_factors():
    """x (1 - x) on [0, 1] is at most 1/4, where the planes give 1/2."""
    model = chain([1, 1], node("Sub", 1.0, position=1), node("Mul", "X"))
    assert relucid.bounds(model, box([0], 1), "backsub", arithmetic="real").upper[0] == pytest.approx(0.25)


def test_two_models_do_not_share_a_product_that_each_rounds_in_its_own_way():
    halves = node("Slice", [0], [1], [0], name="a"), node("Slice", [1], [2], [0], source="X", name="b")
    first = chain([2, 600], *halves, node("Transpose"), node("MatMul", "a", position=1))
    second = chain([2, 600], *halves, node("Einsum", "b", source="a", equation="ik,jk->ij"))
    points = np.random.default_rng(0).uniform(1, 2, (20, 1200)).astype(np.float32)
    bracket = relucid.compare(first, second, box([1] * 1200, 2), timeout=1)
    assert bracket.upper > 0 and bracket.upper >= np.abs(run(first, points) - run(second, points)).max()
