"""Reductions against onnxruntime: what they keep, what they remove, and what they refuse."""

import json
import sys
from collections import Counter
from fractions import Fraction
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import pytest
from formats.test_onnx import MODELS
from models import RELU, chain, dense, node, perceptron, run, unit_box, vnnlib
from onnx import numpy_helper
from ops.test_curves import CURVES, OPSET, curves_in

import relucid
from relucid import InputError, box
from relucid.cli import run as run_command
from relucid.core.rounding import as_fractions
from relucid.formats.onnx.runtime import onnxruntime
from relucid.formats.samples import read_split
from relucid.formats.writers.onnx_model import as_onnx
from relucid.graph.graph import INPUT, GraphBuilder
from relucid.ops import PiecewiseLinear
from relucid.reduction.pruning import most_informative

BUNDLE = Path(relucid.__file__).parent / "data"
LENET, DIGITS = BUNDLE / "lenet.onnx", BUNDLE / "digits.npz"
RANDOM = np.random.default_rng(0)
REMOVERS = "prune-units", "prune-correlation", "dropout"


def w(*shape):
    return RANDOM.normal(size=shape) / np.sqrt(np.prod(shape[1:]))


def conv(outputs, inputs, size=3, **options):
    return node("Conv", w(outputs, inputs, size, size), w(outputs) / 4, **options)


def normalisation(size):
    return node("BatchNormalization", 1 + w(size) / 4, 1 + w(size) / 4, w(size) / 4, 1 + w(size) ** 2)


FLATTEN, PADS, HALVE = node("Flatten"), [1] * 4, {"kernel_shape": [2, 2], "strides": [2, 2]}
NETWORKS = {
    "perceptron": perceptron(0, 4, 12, 12, 3),
    "pools": chain(
        ["batch", 2, 8, 8],
        *(conv(4, 2, pads=PADS), normalisation(4), RELU),
        *(node("MaxPool", **HALVE), conv(6, 4, pads=PADS), RELU, node("AveragePool", **HALVE)),
        *(FLATTEN, dense(w(3, 24)), node("Softmax")),
    ),
    "residual": chain(
        [1, 2, 4, 4],
        *(conv(4, 2, pads=PADS), node("Relu", name="skip"), conv(4, 4, pads=PADS), RELU, conv(4, 4, pads=PADS)),
        *(node("Add", "skip"), RELU, FLATTEN, dense(w(3, 64))),
    ),
    "groups": chain(
        [1, 2, 5, 5],
        *(conv(4, 2, 1), node("Clip", 0.0, 0.6), conv(4, 1, group=4), node("LeakyRelu", alpha=0.1)),
        *(node("ConvTranspose", w(4, 4, 2, 2), strides=[2, 2]), node("Tanh"), FLATTEN, dense(w(3, 144))),
    ),
    "gate": chain(
        [1, 3],
        *(dense(w(8, 3), w(8)), node("Relu", name="h"), dense(w(8, 8), w(8)), node("Tanh"), node("Mul", "h")),
        *(normalisation(8), node("Pow", 3.0), dense(w(3, 8))),
    ),
    "transposes": chain(
        [1, 6, 6, 2],
        *(node("Transpose", perm=[0, 3, 1, 2]), conv(4, 2), RELU, node("Transpose", perm=[0, 2, 3, 1]), FLATTEN),
        *(dense(w(6, 64), np.ones(6)), RELU, normalisation(6), dense(w(3, 6))),
    ),
}
RLV = """Input a
Input b
ReLU on 3 0.5 a 0.25 b
ReLU off -3 1 a 1 b
ReLU either 0 1 a -1 b
ReLU other 0.125 -1 a 0.5 b
MaxPool pool either other off
Linear y 0.5 2 on 4 off -1 pool
Assert <= 0 1 a
Assert >= 1 1 a
Assert <= 0 1 b
Assert >= 1 1 b
Assert <= 100 1 y
"""


def with_curve(op):
    """Its arguments are positive on the unit box, as a logarithm needs."""
    random = np.random.default_rng(0)
    first = dense(random.uniform(-0.4, 0.4, (16, 3)), random.uniform(1.3, 2, 16))
    last = dense(random.normal(size=(3, 16)))
    return chain([1, 3], first, *CURVES[op][1], last, opset=OPSET)


def inputs_for(model, count=200, seed=1):
    size = relucid.load_network(model).graph.input_size
    return np.random.default_rng(seed).random((count, size)).astype(np.float32)


def assert_valid(model):
    """The models of `chain` state no shape for their output, and the checker wants one."""
    onnx.checker.check_model(onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True))


def operators(model):
    return Counter(each.op_type for each in model.graph.node)


def nonlinear_elements(model, *others):
    """By ONNX's own shape inference."""
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    shapes = {each.name: each.type.tensor_type.shape.dim for each in (*graph.value_info, *graph.output)}
    kinds = "Relu", "LeakyRelu", "Clip", "Tanh", "MaxPool", "ReduceMax", *others
    return sum(np.prod([d.dim_value for d in shapes[n.output[0]][1:]]) for n in graph.node if n.op_type in kinds)


def matrices(model):
    """In the order of the nodes that read them."""
    arrays = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    return [arrays[name] for each in model.graph.node for name in each.input if np.ndim(arrays.get(name)) > 1]


def error(model, original, inputs):
    return np.sqrt(np.mean((run(model, inputs) - run(original, inputs)) ** 2))


def exact_outputs(source, points):
    network = relucid.load_network(source)
    return network.variables["Y"].read(network.graph.evaluate(as_fractions(points.T.astype(float))))


@pytest.mark.parametrize("name", [*MODELS, *NETWORKS])
def test_removing_nothing_keeps_the_function_and_the_ports(name):
    original = (MODELS | NETWORKS)[name]
    model, inputs = relucid.reduce(original, "prune-units", amount=0).model, 4 * inputs_for(original, 8) - 2
    assert_valid(model)
    np.testing.assert_allclose(run(model, inputs), run(original, inputs), atol=2e-5)
    relucid.load_network(model)
    assert model.graph.input[0].type.tensor_type.shape == original.graph.input[0].type.tensor_type.shape
    assert (model.graph.input[0].name, model.graph.output[0].name) == ("X", original.graph.output[0].name)


@pytest.mark.usefixtures("few_pieces", "few_samples")
@pytest.mark.parametrize("op", CURVES, ids=repr)
@pytest.mark.parametrize("method", ["exact", "prune-units", "low-rank", "quantize"])
def test_a_network_with_any_curve_is_reduced(op, method):
    original = with_curve(op)
    amount = {"prune-units": 0.25, "low-rank": 0.5}.get(method)
    result = relucid.reduce(original, method, amount=amount, query=relucid.box([0] * 3, 1))
    assert_valid(result.model)
    inputs = inputs_for(original)
    assert error(result.model, original, inputs) < (1e-5 if method == "exact" else 0.3 * run(original, inputs).std())
    assert result.after.units == (12 if method == "prune-units" else 16)
    assert method != "exact" or result.proved_difference < 1e-5
    assert method == "quantize" or curves_in(result.model) == [op]


@pytest.mark.parametrize(
    "pool",
    [
        node("GlobalAveragePool"),
        node("GlobalMaxPool"),
        node("AveragePool", kernel_shape=[3, 3], strides=[5, 5], pads=PADS),
        node("MaxPool", kernel_shape=[2, 2], strides=[4, 4], dilations=[2, 2]),
    ],
    ids=lambda pool: pool.op,
)
def test_a_pool_stays_one_when_it_loses_channels(pool):
    original = chain([1, 2, 4, 4], conv(8, 2, pads=PADS), RELU, pool, conv(4, 8, 1), RELU, FLATTEN, dense(w(3, 4)))
    counts = operators(relucid.reduce(original, "prune-units", amount=0.5).model)
    assert counts == operators(original)


@pytest.mark.parametrize(
    "op", [PiecewiseLinear((-1.0, 0.5, 2.0), (0.5, -1.0, 0.0, 2.0), (2.0, 0.5, 0.0, -4.0)), PiecewiseLinear.clip(0, 1)]
)
def test_any_piecewise_linear_activation_is_written(op):
    builder, x = GraphBuilder((1,)), np.linspace(-3, 3, 25)
    builder.add(op, INPUT)
    np.testing.assert_allclose(run(as_onnx(builder.build()), x)[:, 0], op.evaluate(x), atol=1e-12)


def test_several_ports_and_an_open_batch_are_kept():
    model = chain(["n", 3], node("Concat", "Z", axis=1), dense(w(6, 5)), RELU, dense(w(2, 6), name="A"), node("Abs"))
    model.graph.input.append(onnx.helper.make_tensor_value_info("Z", onnx.TensorProto.FLOAT, ["n", 2]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("A", onnx.TensorProto.FLOAT, ["n", 2]))
    feeds = {"X": w(4, 3).astype(np.float32), "Z": w(4, 2).astype(np.float32)}
    ours, theirs = (
        onnxruntime.InferenceSession(each.SerializeToString()).run(["t4", "A"], feeds)
        for each in (relucid.reduce(model, "dropout", amount=0).model, model)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("method", REMOVERS)
@pytest.mark.parametrize("name", NETWORKS)
def test_removed_units_are_gone_and_a_refit_helps(name, method):
    original, inputs = NETWORKS[name], inputs_for(NETWORKS[name], 1000)
    plain, refitted = (relucid.reduce(original, method, amount=0.5, data=inputs, refit=each) for each in (False, True))
    assert nonlinear_elements(plain.model) <= nonlinear_elements(original) / 2
    assert plain.after.units == nonlinear_elements(plain.model, "Pow")
    assert plain.after.parameters < plain.before.parameters
    kinds = "Conv", "ConvTranspose", "MaxPool", "AveragePool", "Softmax"
    assert [operators(plain.model)[kind] for kind in kinds] == [operators(original)[kind] for kind in kinds]
    unseen = inputs_for(original, seed=2)
    assert error(refitted.model, original, unseen) < error(plain.model, original, unseen)


def test_the_smallest_unit_goes_and_leaves_its_mean():
    original = chain([1, 1], dense([[1], [1e-3], [-2]], [0, 5, 1]), RELU, dense([1, 1, 1]))
    inputs = np.linspace(0, 1, 101)[:, None]
    model = relucid.reduce(original, "prune-units", amount=1 / 3, data=inputs).model
    np.testing.assert_allclose(run(model, inputs), inputs + np.maximum(1 - 2 * inputs, 0) + 5.0005, atol=1e-5)


def test_a_refit_makes_up_for_a_repeated_unit():
    original = chain([1, 2], dense([[1, -1], [2, -2], [1, 1]]), RELU, dense([[1, 3, 0], [0, 1, 1]]))
    inputs = inputs_for(original)
    model = relucid.reduce(original, "prune-correlation", amount=1 / 3, data=inputs, refit=True).model
    assert nonlinear_elements(model) == 2 and error(model, original, inputs) < 0.01


def test_the_greedy_choice_follows_mutual_information(monkeypatch):
    candidates = w(6, 6) @ RANDOM.normal(size=(6, 500))
    targets = w(2, 6) @ candidates + RANDOM.normal(size=(2, 500))
    joint = np.cov(np.r_[candidates, targets])
    joint += np.diag(0.01 * np.repeat([joint.diagonal()[:6].mean(), joint.diagonal()[6:].mean()], [6, 2]))

    def information(units):
        return np.linalg.det(joint[np.ix_(units, units)]) / np.linalg.det(joint[np.ix_(*[[*units, 6, 7]] * 2)])

    chosen = []
    for _ in range(4):
        chosen.append(max(set(range(6)) - set(chosen), key=lambda unit: information([*chosen, unit])))
    for block in (1, 3, 4):
        monkeypatch.setattr("relucid.reduction.pruning._PIVOTS_IN_A_BLOCK", block)
        assert most_informative(candidates, targets, 4).tolist() == chosen


def test_each_layer_loses_its_smallest_weights():
    original = perceptron(1, 20, 20, 10)
    result = relucid.reduce(original, "prune-weights", amount=0.3)
    for before, after in zip(matrices(original), matrices(result.model), strict=True):
        np.testing.assert_array_equal(after, np.where(abs(before) > np.quantile(abs(before), 0.3), before, 0))
    assert result.after.parameters == 420 + 30


def test_a_unit_with_no_weight_left_goes():
    original = chain([1, 2], dense([[1, 2], [0.01, 0.02], [3, -4]], [0, 7, 0]), RELU, dense([[1, 2, 0.1], [3, 4, 0.2]]))
    result = relucid.reduce(original, "prune-weights", amount=1 / 3)
    assert result.after.units == 1
    np.testing.assert_allclose(run(result.model, [[1, 1]]), [[3 + 14, 9 + 28]])


def test_pooling_windows_or_whole_filters_go():
    windows, filters = (relucid.reduce(LENET, "prune-units", amount=0.25, units=each) for each in ("auto", "filters"))
    assert windows.after.units == 36 + 6 and windows.model.ByteSize() < LENET.stat().st_size
    assert operators(windows.model) == operators(onnx.load(LENET)) + Counter(Gather=1)
    assert matrices(windows.model)[1].shape == (6, 36)
    assert nonlinear_elements(filters.model) == 32 + 6 and operators(filters.model)["MaxPool"] == 1


def test_seeds_decide_the_mask():
    first, again, other = (relucid.reduce(LENET, "dropout", amount=0.3, seed=seed).model for seed in (1, 1, 2))
    assert first == again and first.graph != other.graph
    assert {each.key: each.value for each in first.metadata_props} == {"relucid.reduced": "dropout 0.3, seed 1"}
    assert relucid.reduce(first, "low-rank").description == "dropout 0.3, seed 1; then low-rank 0.5, seed 0"


@pytest.mark.parametrize("has_data", [False, True])
def test_layers_of_low_rank_lose_nothing(has_data):
    filters = (w(8, 2) @ w(2, 18)).reshape(8, 2, 3, 3)
    steps = node("Conv", filters, w(8)), RELU, FLATTEN, dense(w(12, 3) @ w(3, 32), w(12)), RELU, dense(w(2, 12))
    original = chain([1, 2, 4, 4], *steps)
    inputs = inputs_for(original)
    result = relucid.reduce(original, "low-rank", amount=0.6, data=inputs if has_data else None)
    assert result.after.parameters < 0.45 * result.before.parameters and error(result.model, original, inputs) < 1e-5


@pytest.mark.parametrize(("name", "radius"), [*product(NETWORKS, [0, 0.02, 0.3]), *product(MODELS, [0.2])])
@pytest.mark.usefixtures("few_pieces")
def test_exact_keeps_the_real_function(name, radius):
    original = (MODELS | NETWORKS)[name]
    centre, *others = 2 * inputs_for(original, 4).astype(float) - 1
    points = (centre + 0.999 * radius * np.sign(others)).astype(np.float32)
    result = relucid.reduce(original, "exact", query=box(centre - radius, centre + radius), data=points)
    assert result.difference < 2e-5 and result.proved_difference < 1e-4
    if name in NETWORKS:
        assert radius > 0.1 or result.after.units < result.before.units
    elif relucid.load_network(original).graph.is_piecewise_linear and name not in ("batch norm", "folded weights"):
        moved = abs(exact_outputs(result.model, points[:1]) - exact_outputs(original, points[:1])).max()
        assert moved <= Fraction(result.proved_difference)


@pytest.mark.usefixtures("few_pieces", "few_samples")
@pytest.mark.parametrize("seed", range(3))
def test_exact_is_exact_in_fractions_on_every_box(seed):
    layers = conv(3, 1, 2), RELU, node("MaxPool", **HALVE), node("AveragePool", kernel_shape=[1, 3]), FLATTEN
    original = chain([1, 1, 5, 7], node("Div", 0.3), *layers, dense(w(9, 6), w(9)), RELU, dense(w(2, 9)))
    centres = inputs_for(original, 2, seed).astype(float)
    query = box(centres[0] - 0.01, centres[0] + 0.01) | box(centres[1] - 0.01, centres[1] + 0.01)
    result = relucid.reduce(original, "exact", query=query)
    points = np.repeat(centres, 4, axis=0) + 0.0099 * RANDOM.choice([-1, 1], (8, 35))
    assert result.proved_difference == 0 and result.after.units < result.before.units / 2
    assert (exact_outputs(result.model, points) == exact_outputs(original, points)).all()


@pytest.mark.usefixtures("few_pieces", "few_samples")
@pytest.mark.parametrize(("number", "is_float32"), [("0.25", True), ("0.1", False)])
def test_an_rlv_file_brings_its_region(tmp_path, number, is_float32):
    (path := tmp_path / "query.rlv").write_text(RLV.replace("0.25", number))
    result, points = relucid.reduce(path, "exact"), RANDOM.random((20, 2))
    assert (result.before.units, result.after.units, result.after.accuracy) == (5, 3, 1)
    moved = abs(exact_outputs(result.model, points) - exact_outputs(path, points)).max()
    assert moved <= result.proved_difference < 1e-7 and (result.proved_difference == 0) == is_float32
    path.write_text(RLV.replace("MaxPool pool either other off", "MaxPool pool either other"))
    assert relucid.reduce(path, "prune-units", amount=0.5, refit=True).after.units == 4


def test_the_command_reports_what_onnxruntime_measures(tmp_path, capsys):
    out, digits = tmp_path / "small.onnx", read_split(DIGITS, (1, 1, 28, 28), 10)[0]
    words = f"reduce {LENET} --method prune-weights,dropout --amount 0.2,0.1 --method quantize --data {DIGITS}"
    assert run_command([*words.split(), "--out", str(out), "--json"], 0) == 0
    report = json.loads(capsys.readouterr().out)
    for side, path in (("before", LENET), ("after", out)):
        assert report[side]["accuracy"] == (run(onnx.load(path), digits.values / 255).argmax(1) == digits.labels).mean()
    assert run_command([*words.split(), "--out", str(out)], 0) == 0
    printed = capsys.readouterr()
    assert f"{report['after']['accuracy']:.2%}" in printed.out and "nothing about the original" in printed.err


@pytest.mark.parametrize(("lowest_wins", "winners"), [(False, np.argmax), (True, np.argmin)])
def test_without_labels_agreement_stands_for_accuracy(tmp_path, lowest_wins, winners):
    original, inputs = perceptron(4, 4, 20, 20, 5), np.random.default_rng(5).random((4000, 4))
    (query := tmp_path / "query.vnnlib").write_text(vnnlib(4, 5, *unit_box(4), "(>= Y_0 Y_1)"))
    result = relucid.reduce(original, "dropout", amount=0.4, query=query, lowest_wins=lowest_wins)
    agreement = (winners(run(original, inputs), 1) == winners(run(result.model, inputs), 1)).mean()
    assert (result.measure, result.before.accuracy) == ("agreement", 1)
    assert result.after.accuracy == pytest.approx(agreement, abs=0.03) and agreement < 0.99


def test_the_targets_of_a_regression_are_not_taken_for_labels(tmp_path):
    np.savez(tmp_path / "data.npz", x=RANDOM.random((30, 2)), y=w(30))
    np.savetxt(tmp_path / "data.csv", w(30, 3), delimiter=",", header="a,b,target", comments="")
    for name in ("data.npz", "data.csv"):
        assert relucid.reduce(perceptron(0, 2, 9, 1), "dropout", amount=0, data=tmp_path / name).after.accuracy == 1


def test_pixels_are_scaled_to_the_range_of_the_inputs():
    original, pixels = chain([1, 1], dense([[1], [1e-3]]), RELU, dense([1, 1])), np.array([[0], [255]], np.uint8)
    for value_range, mean in (((0, 1), 0.1275 / 255), ((0, 255), 0.1275)):
        result = relucid.reduce(original, "prune-units", amount=0.5, data=pixels, value_range=value_range)
        assert run(result.model, [0]) == pytest.approx(mean)


@pytest.mark.parametrize("form", ["idx", "npz", "files", "one set"])
def test_accuracy_is_measured_on_samples_that_were_not_learnt_from(tmp_path, form):
    parts = {
        "train": RANDOM.integers(0, 256, (50, 2, 2), np.uint8),
        "test": RANDOM.integers(0, 256, (7, 2, 2), np.uint8),
    }
    path = tmp_path if form in ("idx", "files") else tmp_path / "data.npz"
    for name, images in parts.items():
        if form == "idx":
            header = bytes([0, 0, 8, 3]) + np.array(images.shape, ">u4").tobytes()
            (path / f"{name.replace('test', 't10k')}-images-idx3-ubyte").write_bytes(header + images.tobytes())
        elif form == "files":
            np.savez(path / f"Mine_{name.title()}.npz", x=images)
    if form in ("npz", "one set"):
        np.savez(path, x_train=parts["train"], **({"x_test": parts["test"]} if form == "npz" else {}))
    assert len(read_split(path, (1, 4), 3)[0].values) == 50
    result = relucid.reduce(NETWORKS["perceptron"], "prune-correlation", data=path)
    assert result.samples == (10 if form == "one set" else 7)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("shrink", {}, "the method is one of"),
        ("quantize,dropout", {}, "must be the last"),
        ("dropout", {"amount": 10}, "write 10% as 0.1"),
        ("dropout", {"amount": float("nan")}, "a share"),
        ("dropout", {"amount": [0.1, 0.2]}, "2 amounts"),
        ("dropout", {"seed": -1}, "the seed"),
        ("dropout", {"refit": True}, "--data"),
        ("dropout", {"data": np.full((3, 4), np.nan)}, "NaN"),
        ("dropout", {"data": np.zeros((2, 4)), "labels": [0, 3]}, "label 3 is not one of"),
        ("dropout", {"out": "no/such/folder.onnx"}, "a folder that exists"),
        ("prune-correlation", {}, "--data"),
        ("exact", {}, "--query"),
        ("exact", {"query": box(np.ones(4), 0)}, "empty"),
        ("quantize", {"bits": 0}, "from 1 to 8"),
        ("quantize", {"bits": 1, "activations": "dynamic"}, "use static"),
        ("quantize", {"activations": "static"}, "--data"),
        ("quantize", {"scheme": "odd"}, "scheme is one of"),
    ],
)
def test_refusals(method, options, message):
    with pytest.raises(InputError, match=message):
        relucid.reduce(NETWORKS["perceptron"], method, **options)


def test_the_original_is_not_overwritten(tmp_path):
    onnx.save(NETWORKS["perceptron"], path := tmp_path / "net.onnx")
    with pytest.raises(InputError, match="not overwritten"):
        relucid.reduce(path, "dropout", out=path)


def test_without_pytorch_training_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match="pip install torch"):
        relucid.reduce(LENET, "distill", data=DIGITS)
    assert relucid.reduce(LENET, "prune-units,low-rank,quantize").after.units < 56


def test_a_layer_too_wide_to_correlate_is_refused():
    with pytest.raises(InputError, match="up to 4096 units"):
        relucid.reduce(perceptron(0, 1, 4097, 1), "prune-correlation", data=np.zeros((2, 1)))
