"""Properties of many boxes, against onnxruntime and exact fractions."""

from fractions import Fraction

import numpy as np
import pytest
from models import RELU, chain, dense, node, perceptron, run, save, vnnlib

import relucid
from relucid import X, Y
from relucid.bounding.box_batch import bounded_batch, feeds_of
from relucid.core.budget import Budget
from relucid.core.rounding import as_fractions
from relucid.graph.execution import in_arithmetic
from relucid.graph.products import with_whole_products
from relucid.graph.varying_part import VaryingPart
from relucid.spec.formula import any_of
from relucid.spec.problem import with_margins


def weights(seed, *shape):
    return np.random.default_rng(seed).normal(0, 0.7, shape)


def masked_set(*curve):
    """Three rows of two features and a mask: each row goes through the same layers, and then they are averaged."""
    return chain(
        [1, 9],
        node("Reshape", np.array([3, 3]), name="rows"),
        node("Split", np.array([2, 1]), axis=1, name=["features", "mask"]),
        node("MatMul", weights(0, 2, 5)),
        node("Add", weights(1, 5)),
        RELU,
        node("Mul", "mask"),
        node("ReduceSum", np.array([0]), name="total"),
        node("Mul", "mask", source="mask"),
        node("ReduceSum", np.array([0])),
        node("Add", np.ones(1)),
        node("Div", "total", position=1),
        dense(weights(2, 4, 5), weights(3, 4)),
        *curve,
        dense(weights(4, 2, 4)),
    )


MODELS = {
    "relu": perceptron(0, 9, 8, 8, 2),
    "set": masked_set(RELU),
    "set with curves": masked_set(node("Tanh"), node("Sin")),
    "other pieces": chain(
        [1, 9], node("Abs"), dense(weights(5, 6, 9)), node("Clip", -0.5, 1.0), dense(weights(6, 2, 6))
    ),
    "jumps": chain([1, 9], dense(weights(5, 6, 9)), node("Greater", 0.1), node("Cast", to=1), dense(weights(6, 2, 6))),
    "floor": chain([1, 9], dense(weights(5, 6, 9)), node("Floor"), dense(weights(6, 2, 6))),
    "sign": chain([1, 9], dense(weights(5, 6, 9)), node("Sign"), dense(weights(6, 2, 6))),
    "large softmax": chain([1, 9], dense(weights(7, 70, 9)), node("Softmax"), dense(weights(8, 2, 70))),
    "softmax": chain([1, 9], dense(weights(7, 3, 9)), node("Softmax"), dense(weights(8, 2, 3))),
    "pool": chain(
        [1, 1, 3, 3],
        node("Conv", weights(9, 2, 1, 2, 2), pads=[1, 1, 0, 0]),
        RELU,
        node("MaxPool", kernel_shape=[2, 2]),
        node("Flatten"),
        dense(weights(10, 2, 8)),
    ),
    "matrix product": chain(
        [3, 3], node("Transpose"), node("MatMul", "X"), node("Flatten", axis=0), dense(weights(11, 2, 9))
    ),
    "ill-conditioned": chain(
        [1, 9],
        node("Mul", 1e4 * weights(12, 9)),
        node("Add", 2.0**22),
        RELU,
        node("Sub", 2.0**22),
        dense(weights(13, 2, 9)),
    ),
}


def random_boxes(seed, count, free, width):
    """Ends as [input, box], all of them float32 numbers."""
    random = np.random.default_rng(seed)
    low = random.uniform(-1, 1, (9, count)).astype(np.float32)
    high = low.copy()
    high[free] += (width * random.random((len(free), count))).astype(np.float32)
    return low.astype(float), high.astype(float)


@pytest.mark.parametrize("arithmetic", ["real", "float32"])
@pytest.mark.parametrize("name", MODELS)
@np.errstate(all="ignore")
def test_bounds_of_a_batch_hold_at_every_point(name, arithmetic):
    loaded, random, count = relucid.load_network(MODELS[name]), np.random.default_rng(0), 6
    network = in_arithmetic(loaded, arithmetic, "own", rounds_inputs=False)
    graph = with_whole_products(with_margins(network, [Y[0] <= 0, Y[0] >= 0, Y[1] - X[0] <= 0, X[8] <= 0]))
    cases = [([0], 2, 1), ([2, 4], 0.5, 2), ([1, 2], 1e-3, 2), ([3], 0, 1), (range(9), 0.3, 0), ([5], 1, 0)]
    for seed, (free, width, symbol_count) in enumerate(cases):
        free = list(free)
        low, high = random_boxes(seed, count, free, width)
        part = VaryingPart(graph, np.isin(np.arange(9), free))
        feeds, is_lost = feeds_of(part, (low, high), 3, Budget())
        symbols = np.tile(np.arange(symbol_count)[:, None], count)
        batch = bounded_batch(part, (low[free], high[free]), symbols, feeds, Budget())
        backward = batch.substituted(part.graph, *np.indices((4, count)).reshape(2, -1), Budget()).reshape(4, count)
        bounds = np.maximum(batch.lower_bounds(part.graph.last), backward)
        assert np.isfinite(bounds).all() and not is_lost.any()

        shares = random.uniform(-0.5, 1.5, (9, 12, count)).clip(0, 1)
        points = (low[:, None] + shares * (high - low)[:, None]).astype(np.float32).astype(float).reshape(9, -1)
        if arithmetic == "float32":
            y = run(MODELS[name], points.T).T.astype(float)
        else:
            y = loaded.outputs_at(as_fractions(points) if loaded.graph.is_piecewise_linear else points)
            points = as_fractions(points) if y.dtype == object else points
        least = np.array([y[0], -y[0], y[1] - points[0], points[8]]).reshape(4, -1, count).min(axis=1)
        assert (bounds <= least).all()
        if width <= 1e-3 and arithmetic == "real" and name != "ill-conditioned":
            assert np.median(least - bounds) < 5e-3


def test_only_what_a_free_input_reaches_is_in_the_varying_part():
    graph = relucid.load_network(MODELS["set"]).graph
    relus = [each.size for each in VaryingPart(graph, np.arange(9) == 0).graph.nodes if each.op == graph.nodes[2].op]
    assert relus == [5, 4]  # one row of the three, and then the head


def ranges_query(model, seed, count, free, slack):
    """Boxes, each with the range that onnxruntime shows on a grid in it, widened by `slack`."""
    low, high = random_boxes(seed, count, free, 0.6)
    grid = np.zeros((9, 9 ** len(free)))
    grid[free] = np.indices([9] * len(free)).reshape(len(free), -1) / 8
    points = low[:, :, None] + (high - low)[:, :, None] * grid[:, None]
    values = run(model, points.reshape(9, -1).T)[:, 0].reshape(count, -1).astype(float)
    return low.T, high.T, values.min(axis=1) - slack, values.max(axis=1) + slack


def outside(low, high, least, most):
    cases = zip(low, high, least, most, strict=True)
    return any_of(relucid.box(a, b) & side for a, b, c, d in cases for side in (Y[0] <= c, Y[0] >= d))


@pytest.mark.parametrize("attack", [False, True])
@pytest.mark.parametrize(("name", "free"), [("relu", [3]), ("set", [0, 4]), ("set with curves", [2])])
def test_one_violated_box_among_many_is_found_and_the_others_are_proved(name, free, attack):
    low, high, least, most = ranges_query(MODELS[name], 1, 24, free, slack=0.03)
    result = relucid.verify(MODELS[name], outside(low, high, least, most), attack=attack, timeout=30)
    assert (result.verdict, result.statistics["regions left by batches"]) == ("unsat", 0)
    most[17] -= 0.0301
    result = relucid.verify(MODELS[name], outside(low, high, least, most), attack=attack, timeout=30)
    assert result.verdict == "sat"
    point = result.witness.inputs.ravel()
    assert (low[17] <= point).all() and (point <= high[17]).all() and run(MODELS[name], [point])[0, 0] >= most[17]


def test_boxes_of_many_free_inputs_are_attacked_together():
    model, (low, high) = perceptron(3, 30, 12, 2), np.random.default_rng(0).random((2, 20, 30))
    high = low + 0.02 * high
    limits = run(model, low / 2 + high / 2)[:, 0] + 0.5
    boxes = [relucid.box(*ends) for ends in zip(low, high, strict=True)]
    result = relucid.verify(model, any_of(box & (Y[0] >= y) for box, y in zip(boxes, limits, strict=True)))
    assert (result.verdict, result.statistics["regions left by batches"]) == ("unsat", 0)
    limits[11] -= 0.49
    result = relucid.verify(model, any_of(box & (Y[0] >= y) for box, y in zip(boxes, limits, strict=True)))
    assert result.verdict == "sat" and "attack rounds" not in result.statistics


def steps(tmp_path, model, case, last):
    """Twenty boxes [k, k + 1/2] of one input, and one more case."""
    cases = [f"(and (>= X_0 {k}) (<= X_0 {k}.5) {case(k)})" for k in range(20)]
    return save(tmp_path, model, vnnlib(1, 1, f"(or {' '.join(cases)} {last})"))


@pytest.mark.parametrize(
    ("last", "verdict"),
    [
        ("(and (>= X_0 -1) (<= X_0 1) (< Y_0 0))", "unsat"),
        ("(and (>= X_0 -1) (<= X_0 1) (<= Y_0 0))", "sat"),
        ("(and (>= X_0 30) (<= X_0 31))", "sat"),
        ("(and (>= X_0 30) (< X_0 31) (>= Y_0 31))", "unsat"),
        ("(and (>= X_0 30) (<= X_0 30) (>= Y_0 30))", "sat"),
        ("(and (>= X_0 0) (<= X_0 9) (or (>= Y_0 10) (and (>= Y_0 5) (<= (+ X_0 Y_0) 9))))", "unsat"),
    ],
)
def test_what_batches_cannot_settle_gets_its_own_search(tmp_path, last, verdict):
    files = steps(tmp_path, chain([1, 1], RELU), lambda k: f"(>= Y_0 {k + 1})", last)
    assert relucid.verify(*files, attack=False, arithmetic="real").verdict == verdict


def test_a_violation_by_rounding_alone_is_not_proved_away(tmp_path):
    model = chain([1, 1], node("Add", 2.0**24), RELU, node("Sub", 2.0**24))
    files = steps(tmp_path, model, lambda k: "(<= Y_0 -9)", "(and (>= X_0 0.7) (<= X_0 0.8) (<= Y_0 0.5))")
    verdicts = [relucid.verify(*files, arithmetic=each).verdict for each in ("real", "float32", None)]
    assert verdicts == ["unsat", "sat", "sat"]


def test_a_box_with_no_finite_bounds_spoils_no_other(tmp_path):
    model = chain([1, 1], node("Add", 1.0), node("Reciprocal"))
    files = steps(tmp_path, model, lambda k: "(>= Y_0 2)", "(and (>= X_0 -1.7) (<= X_0 -0.2) (>= Y_0 1e3))")
    result = relucid.verify(*files, arithmetic="real", timeout=30)
    assert result.verdict == "sat" and Fraction(float(result.witness.outputs[0, 0])) >= 1000


def test_many_boxes_get_a_certificate(tmp_path):
    files = steps(tmp_path, chain([1, 1], RELU), lambda k: f"(>= Y_0 {k + 1})", "")
    assert relucid.verify(*files, certificate=tmp_path / "proof").verdict == "unsat"
    assert relucid.check(tmp_path / "proof", *files)


def test_a_wide_layer_keeps_only_its_varying_rows_and_multiplies_equal_rows_once():
    wide = node("MatMul", weights(1, 3, 1025)), RELU, node("MatMul", weights(2, 1025, 1025) / 30), RELU
    model = chain([3, 3], *wide, node("ReduceSum", [0]), dense(weights(3, 1, 1025) / 30))
    graph, (low, high) = relucid.load_network(model).graph, random_boxes(0, 5, [4], 1e-4)
    low[:3], high[:3] = low[6:, :1], low[6:, :1]  # the first row is the same in every box
    part = VaryingPart(graph, np.arange(9) == 4)
    assert max(part.graph.sizes.values()) == 1025
    feeds, _ = feeds_of(part, (low, high), 5, Budget())
    batch = bounded_batch(part, (low[4:5], high[4:5]), np.zeros((1, 5), int), feeds, Budget())
    least = np.minimum(run(model, low.T), run(model, high.T)).T
    assert batch.lower_bounds(part.graph.last) == pytest.approx(least, abs=1e-3)
