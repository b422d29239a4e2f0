"""`compare` and `verify --via`, against exact enumeration and onnxruntime."""

import copy
import json
from fractions import Fraction

import numpy as np
import onnx
import pytest
import z3
from models import RELU, chain, dense, node, perceptron, run, unit_box, vnnlib
from oracle import TinyNetwork, exact

import relucid
from relucid import X, Y
from relucid.bounding.difference import tighten_in_step
from relucid.bounding.ladder import back_substitute
from relucid.cli import run as run_command
from relucid.core.budget import Budget
from relucid.spec.pair import apart, paired
from relucid.spec.problem import Problem
from relucid.spec.regions import regions

SQUARE = relucid.box([0, 0], [1, 1])


def disturbed(model, size, seed=0):
    model, random = copy.deepcopy(model), np.random.default_rng(seed)
    for tensor in model.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        if values.dtype.kind == "f" and values.ndim:
            values = values * (1 + size * random.standard_normal(values.shape))
            tensor.CopyFrom(onnx.numpy_helper.from_array(values.astype(np.float32), tensor.name))
    return model


def deep(activation, inputs=2, width=12, seed=0, keep=None):
    """With `keep`, only those units of each layer are left, in that order. The last unit has little effect."""
    random, steps = np.random.default_rng(seed), []
    before, kept = inputs, np.arange(inputs)  # the full width of the layer before, and its units that are left
    for size in (width, width, width, 2):
        weights, bias = random.normal(0, (2 / before) ** 0.5, (size, before)), random.normal(0, 0.2, size)
        if steps:
            weights[:, -1] *= 1e-3
        rows = np.arange(size) if keep is None or size == 2 else keep
        steps += [dense(weights[np.ix_(rows, kept)], bias[rows]), activation]
        before, kept = size, rows
    return chain([1, inputs], *steps[:-1])


def convolutional():
    random = np.random.default_rng(0)
    return chain(
        [1, 1, 6, 6],
        node("Conv", random.normal(0, 0.4, (3, 1, 3, 3)), random.normal(0, 0.1, 3)),
        node("Relu", name="skip"),
        node("Conv", random.normal(0, 0.2, (3, 3, 3, 3)), pads=[1, 1, 1, 1]),
        node("Add", "skip"),
        node("MaxPool", kernel_shape=[2, 2], strides=[2, 2]),
        node("Flatten"),
        dense(random.normal(0, 0.4, (6, 12))),
        RELU,
        dense(random.normal(0, 0.4, (2, 6))),
    )


def sampled_difference(first, second, inputs, count=1500):
    points = np.clip(np.random.default_rng(1).normal(0.5, 0.5, (count, inputs)), 0, 1)
    return np.abs(run(first, points).astype(float) - run(second, points)).max()


def tiny_pair(seed):
    random = np.random.default_rng(seed)
    first = TinyNetwork(random)
    second = copy.deepcopy(first)
    for array in [*(part for _, *parts in second.layers[seed % 2 :] for part in parts), *second.head]:
        array += random.integers(-1, 2, array.shape) / 32
    return first, second


def outputs_in_regions(first, second, solver):
    x = z3.Reals([f"x{i}" for i in range(first.inputs)])
    solver.add([z3.And(v >= -1, v <= 1) for v in x])
    return ((a, b) for a in first.regions(solver, x) for b in second.regions(solver, x))


@pytest.mark.parametrize("seed", range(10))
def test_the_exact_largest_difference_decides_every_tolerance(seed):
    first, second = tiny_pair(seed)
    solver, largest, has_upset = z3.Solver(), Fraction(0), False
    for a, b in outputs_in_regions(first, second, solver):
        has_upset = has_upset or solver.check((a[0] >= a[1]) != (b[0] >= b[1])) == z3.sat
        for gap in (sign * (a[i] - b[i]) for i in range(2) for sign in (1, -1)):
            if solver.check(gap > exact(largest)) == z3.sat:
                best = z3.Optimize()
                best.add(solver.assertions())
                objective = best.maximize(gap)
                best.check()
                largest = Fraction(str(objective.value()))
    question = first.onnx(), second.onnx(), relucid.box([-1] * first.inputs, 1)
    for engine in ("bisect", "branch"):
        options = {"engine": engine, "attack": False, "timeout": 30, "arithmetic": "real"}
        assert relucid.compare(*question, largest, **options).verdict == "unsat"
        assert relucid.compare(*question, largest * Fraction(999, 1000), **options).verdict == "sat"
        assert relucid.compare(*question, top_class=True, **options).verdict == ("sat" if has_upset else "unsat")
        bracket = relucid.compare(*question, **options)
        assert bracket.verdict == "converged"
        assert bracket.lower <= largest <= bracket.upper <= bracket.lower + 1.01e-4


ACTIVATIONS = [RELU, node("LeakyRelu", alpha=0.2), node("Abs"), node("Clip", 0.0, 1.0), node("Tanh"), node("Sigmoid")]


@pytest.mark.parametrize("size", [1e-4, 1e-2, 0.2])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda step: step.op)
def test_bisection_in_step_misses_no_difference(activation, size):
    first = deep(activation)
    second = disturbed(first, size)
    seen, options = sampled_difference(first, second, 2), {"engine": "bisect", "attack": False, "timeout": 30}
    found = relucid.compare(first, second, SQUARE, 0.95 * seen, **options)
    assert found.verdict == "sat"
    assert [
        run(model, [found.witness.inputs])[0].tolist() for model in (first, second)
    ] == found.witness.outputs.tolist()
    assert relucid.compare(first, second, SQUARE, 1.5 * seen + 1e-4, **options).verdict == "unsat"


def root_bounds(first, second, inputs):
    """On the largest difference: side by side, and in step."""
    pair = paired(relucid.load_network(first), relucid.load_network(second))
    (region,) = regions(relucid.box([0] * inputs, 1) & apart(pair, 0), inputs, Budget())
    graph = Problem.of(pair, region).graph
    bounds = back_substitute(graph, region.box.outer, None, Budget())
    side_by_side = -bounds.low[graph.last].min()
    tighten_in_step(bounds, pair.second_from, np.arange(4), Budget())
    return side_by_side, -bounds.low[graph.last].min()


@pytest.mark.parametrize("model", [*(deep(each, 36) for each in ACTIVATIONS), convolutional()], ids=range(7))
def test_bounds_in_step_hold_and_shrink_with_the_difference(model):
    for size in (0.1, 1e-4):
        second = disturbed(model, size)
        side_by_side, in_step = root_bounds(model, second, 36)
        assert sampled_difference(model, second, 36) <= in_step <= side_by_side
    assert in_step < side_by_side / 10


def test_differences_are_followed_beyond_the_first_bounds_on_many_inputs():
    first, region = deep(RELU, 36, width=8), relucid.box([0] * 36, 1)
    second, options = disturbed(first, 1e-3), {"engine": "branch", "threads": 1, "timeout": 30}
    side_by_side, in_step = root_bounds(first, second, 36)
    assert side_by_side > 100 * in_step
    proof = relucid.compare(first, second, region, 0.9 * in_step, attack=False, **options)
    assert proof.verdict == "unsat" and "subproblems" not in proof.statistics
    assert relucid.compare(first, second, region, sampled_difference(first, second, 36), **options).verdict == "sat"


def test_units_are_followed_when_some_are_removed_and_the_rest_reordered():
    keep = np.random.default_rng(0).permutation(11)
    side_by_side, in_step = root_bounds(deep(RELU, 36), deep(RELU, 36, keep=keep), 36)
    assert in_step < side_by_side / 20
    first, second = deep(RELU, 4), deep(RELU, 4, keep=keep)
    tolerance = 3 * sampled_difference(first, second, 4)
    result = relucid.compare(first, second, relucid.box([0] * 4, 1), tolerance, engine="bisect", timeout=30)
    assert result.verdict == "unsat"


def test_unrelated_networks_on_every_engine(solve):
    first, second = perceptron(1, 2, 4, 2), perceptron(2, 2, 3, 3, 2)
    seen = sampled_difference(first, second, 2)
    for factor, verdict in ((0.99, "sat"), (1.1, "unsat")):
        assert relucid.compare(first, second, SQUARE, factor * seen, **solve.keywords).verdict == verdict


@pytest.mark.parametrize("arithmetic", ["real", "float32"])
def test_a_network_against_itself_needs_no_search(arithmetic):
    model, region = convolutional(), relucid.box([-100] * 36, 100)
    for question in ({"tolerance": 0}, {"top_class": True}, {}):
        answer = relucid.compare(model, copy.deepcopy(model), region, arithmetic=arithmetic, **question)
        assert not answer.statistics
        assert answer.verdict == "unsat" if question else answer.lower == answer.upper == 0


def test_weights_that_differ_only_beyond_float64_are_not_shared(tmp_path):
    for name, weight in (("a", "0.1"), ("b", "0.100000000000000000000001")):
        (tmp_path / f"{name}.rlv").write_text(f"Input x\nReLU y 0 {weight} x\n")
    assert relucid.compare(tmp_path / "a.rlv", tmp_path / "b.rlv", relucid.box([0], 1), 0).verdict == "sat"
    mixed = relucid.compare(tmp_path / "a.rlv", chain([1, 1], dense(0.5)), relucid.box([0], 1))
    assert mixed.lower <= 0.4 <= mixed.upper < 0.401


def test_equal_files_with_other_external_weights_differ(tmp_path):
    paths = [tmp_path / folder / "net.onnx" for folder in "ab"]
    for slope, path in enumerate(paths, start=1):
        path.parent.mkdir()
        onnx.save(chain([1, 1], dense(slope)), path, save_as_external_data=True, location="weights", size_threshold=0)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert relucid.compare(*paths, relucid.box([0], 1), 0.5).verdict == "sat"


def test_float32_rounding_counts_unless_the_reals_are_asked_for():
    absorbing, plain = chain([1, 1], dense(1, [2**24]), RELU, dense(1, [-(2**24)])), chain([1, 1], dense(1))
    question = absorbing, plain, relucid.box([0.7], 0.8), 0.5
    assert relucid.compare(*question, arithmetic="real").verdict == "unsat"
    assert relucid.compare(*question).verdict == "sat"


def test_softmax_outputs_are_compared_as_they_are():
    first, second = (chain([1, 1], dense([[1], [0]], bias), node("Softmax")) for bias in ([0, 0], [0.5, 0]))
    assert relucid.compare(second, first, relucid.box([1], 2), 0).verdict == "sat"
    bracket = relucid.compare(first, second, relucid.box([1], 2), arithmetic="real")
    assert bracket.lower <= 1 / (1 + np.exp(-1.5)) - 1 / (1 + np.exp(-1)) <= bracket.upper < bracket.lower + 2e-4
    assert relucid.compare(first, second, relucid.box([0.1], 2), top_class=True).verdict == "unsat"
    assert relucid.compare(first, second, relucid.box([-0.1], 2), top_class=True).verdict == "sat"


@pytest.mark.parametrize(
    ("region", "largest"),
    [
        (SQUARE & (Y[0] >= 99), 3),
        (relucid.box([0, 0], [1, 0.25]) | relucid.box([0, 0], [0.25, 0.75]), 1.75),
        (SQUARE & (X[0] + X[1] <= 0.5), 1),
        ((SQUARE & (X[0] + 4 * X[1] <= 1)) | relucid.box([0, 0], [0, 0.25]), 1),
    ],
)
def test_only_the_input_region_counts(region, largest):
    question = chain([1, 2], dense([2, 3]), RELU), chain([1, 2], dense([1, 1]), RELU), region
    bracket = relucid.compare(*question, timeout=30)
    assert bracket.verdict == "converged"
    assert bracket.lower <= largest <= bracket.upper <= bracket.lower + 1.01e-4
    assert np.ptp(bracket.witness.outputs) >= bracket.lower
    results = [relucid.compare(*question, each, arithmetic="real") for each in (largest, largest - 0.01)]
    assert [each.verdict for each in results] == ["unsat", "sat"]


def test_classes_that_cannot_win_are_left_out():
    first = chain([1, 1], dense(np.r_[np.zeros(298), 1, -1][:, None], np.r_[-np.ones(298), 0, 1]))
    second = disturbed(first, 0.01)
    for high, verdict in ((0.4, "unsat"), (0.6, "sat")):
        assert relucid.compare(first, second, relucid.box([0], high), top_class=True).verdict == verdict
    crowd = perceptron(0, 2, 30, 300)
    with pytest.raises(relucid.InputError, match="the limit is 100"):
        relucid.compare(crowd, disturbed(crowd, 0.01), relucid.box([-9, -9], 9), top_class=True)


@pytest.mark.parametrize("classes", [3, 20])
def test_the_lowest_output_can_name_the_class(classes):
    slopes = np.r_[np.zeros(classes - 1), 1][:, None]
    models = (chain([1, 1], dense(slopes, np.r_[5 + np.arange(classes - 2), 0, offset])) for offset in (0, 0.1))
    question = *models, relucid.box([-1], 1)
    assert relucid.compare(*question, top_class=True).verdict == "unsat"
    assert -0.1001 <= relucid.compare(*question, top_class=True, lowest_wins=True).witness.inputs.item() < 0


def test_bad_input_is_refused():
    model = perceptron(0, 2, 3, 1)
    for other, region, options, cause in [
        (perceptron(0, 3, 3, 1), SQUARE, {}, "number of inputs: 2 and 3"),
        (perceptron(0, 2, 3, 2), SQUARE, {}, "number of outputs: 1 and 2"),
        (model, SQUARE, {"tolerance": -1}, "not negative"),
        (model, SQUARE, {"tolerance": float("nan")}, "finite"),
        (model, SQUARE, {"precision": 0}, "above 0"),
        (model, SQUARE, {"top_class": True}, "no top class"),
        (model, SQUARE, {"top_class": True, "tolerance": 1}, "at most one"),
        (model, SQUARE & (X[0] >= 2), {}, "empty"),
    ]:
        with pytest.raises(relucid.InputError, match=cause):
            relucid.compare(model, other, region, **options)


def line(slope, offset=0.0, is_reduced=False):
    model = chain([1, 1], dense(slope, [offset]), RELU)
    onnx.helper.set_model_props(model, {"relucid.reduced": "a test"} if is_reduced else {})
    return model


@pytest.mark.parametrize(
    ("reduced", "level", "verdict", "route"),
    [
        (line(1, 0.01, True), 1.5, "unsat", "proved difference"),
        (line(1, 0.01, True), 0, "sat", "replayed on the original"),
        (line(0.5, 0, True), 0.9, "sat", "original's own"),  # the copy alone is safe
        (line(1, 2, True), 1.5, "unsat", "original's own"),  # the copy alone is not
    ],
)
def test_a_verdict_by_way_of_a_reduced_network_is_the_originals(reduced, level, verdict, route):
    result = relucid.verify(line(1), relucid.box([0], 1) & (Y[0] >= level), via=reduced)
    assert result.verdict == verdict
    assert route in result.reason
    assert "not about the original" not in result.reason


@pytest.mark.parametrize("attack", [True, False])
def test_a_needle_that_the_reduced_network_lacks_is_found(attack):
    needle = chain([1, 1], dense(1e5, [-3e4]), node("Abs"), dense(-1, [1]), RELU)
    result = relucid.verify(needle, relucid.box([0], 1) & (Y[0] >= 0.5), via=line(0.01), attack=attack)
    assert result.verdict == "sat"
    assert run(needle, [result.witness.inputs])[0, 0] >= 0.5


@pytest.mark.parametrize(("name", "route"), [("y", "proved difference"), ("h", "original's own")])
def test_a_detour_for_a_query_that_names_nodes(tmp_path, name, route):
    query = tmp_path / "query.rlv"
    query.write_text(f"Input x\nReLU h 0 1 x\nLinear y 0 1 h\nAssert <= 0 1 x\nAssert >= 1 1 x\nAssert <= 2 1 {name}\n")
    result = relucid.verify(query, via=line(1, 0.01))
    assert result.verdict == "unsat"
    assert route in result.reason


def test_every_answer_on_a_reduced_network_says_so():
    model = perceptron(0, 2, 3, 2)
    for is_reduced in (False, True):
        onnx.helper.set_model_props(model, {"relucid.reduced": "pruned"} if is_reduced else {})
        answers = [
            relucid.verify(model, SQUARE & (Y[0] >= 9)),
            relucid.robust(model, [0.5, 0.5], 0.1),
            relucid.radius(model, [0.5, 0.5]),
            relucid.reach(model, 0),
            relucid.bounds(model, SQUARE),
        ]
        assert [("reduced network ('pruned')" in each.reason) for each in answers] == [is_reduced] * 5
        assert ("reduced" in " ".join(relucid.robust_dataset(model, [[0.5, 0.5]], 0.1).reasons)) == is_reduced


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(line(1), "a.onnx")
    onnx.save(line(1, 0.25, True), "b.onnx")
    (tmp_path / "q.vnnlib").write_text(vnnlib(1, 1, *unit_box(1), "(>= Y_0 2)"))

    def answer(command):
        assert run_command([*command.split(), "--json"], 0.0) == 0
        return json.loads(capsys.readouterr().out)

    bracket = answer("compare a.onnx b.onnx q.vnnlib")
    assert bracket["lower"] <= 0.25 <= bracket["upper"] < 0.2502
    assert answer("compare a.onnx b.onnx q.vnnlib --tolerance 0.3")["verdict"] == "unsat"
    assert answer("compare a.onnx b.onnx q.vnnlib --tolerance 0")["witness"]["Y_shape"] == [2, 1]
    assert "proved difference" in answer("verify q.vnnlib --network a.onnx --via b.onnx")["reason"]
    assert run_command(["compare", "a.onnx", "missing.onnx", "q.vnnlib"], 0.0) == 2


@pytest.mark.parametrize("depth", [0, 12])
def test_float64s_rounding_of_a_text_network_makes_no_witness(tmp_path, depth, no_grace):
    """A tenth of 3 is above 0.3 in float64. The later layers cancel, and make intervals useless even at a point."""
    lines = ["Input x", "Linear a0 0 0.1 x"]
    for layer in range(depth):
        lines += [f"Linear b{layer} 0 20 a{layer}", f"Linear a{layer + 1} 0 1 b{layer} -19 a{layer}"]
    (tmp_path / "tenth.rlv").write_text("\n".join(lines))
    pair, three = (chain([1, 1], dense(0)), tmp_path / "tenth.rlv"), relucid.box([3], 3)
    assert relucid.compare(*pair, three, 0.3).verdict != "sat"
    if not depth:
        assert Fraction(relucid.compare(*pair, three).lower) <= Fraction(3, 10)
    assert relucid.compare(*pair, three, 0.01).verdict == "sat"
