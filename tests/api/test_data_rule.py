"""Data means to relucid what it means to the user: its scale, its channels, its normalisation and its class names."""

import json
import warnings
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import call
from models import RELU, chain, dense, node, perceptron, run
from PIL import Image

import relucid
from relucid import InputError
from relucid.graph.normalisation import Normalisation

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch, few_samples):
    monkeypatch.chdir(tmp_path)


def always_wrong(shape):
    """Class 1 wins everywhere, so a query about class 0 at epsilon 0 has the input itself for its witness."""
    return chain(shape, node("Flatten"), dense(np.zeros((2, np.prod(shape))), [0, 1]))


def as_read(shape, source, **options):
    return relucid.robust(always_wrong(shape), source, 0, label=0, **options).witness.inputs.ravel()


def table(rows):
    np.savetxt("a.csv", np.atleast_2d(rows), "%g", delimiter=",")
    return "a.csv"


def picture(pixels):
    Image.fromarray(pixels).save("a.png")
    return "a.png"


DIGIT = RANDOM.integers(0, 17, 64)  # as scikit-learn has them
GREY = np.r_[0, 255, RANDOM.integers(0, 256, 62)].astype(np.uint8).reshape(8, 8)
COLOUR = RANDOM.integers(0, 256, (8, 8, 3), dtype=np.uint8)


@pytest.mark.parametrize("shape", [[1, 64], [1, 1, 8, 8]])
def test_whole_numbers_are_not_taken_for_pixels(shape):
    with pytest.raises(InputError, match="outside the range 0 to 1; set --range"):
        as_read(shape, table(DIGIT))
    assert as_read(shape, table(DIGIT), value_range=(0, 16)).tolist() == DIGIT.tolist()
    assert as_read(shape, table(DIGIT), divide_by=16).tolist() == (DIGIT / 16).tolist()


def test_a_small_array_of_bytes_is_no_image():
    assert as_read([1, 2], np.uint8([80, 10]), value_range=(0, 100)).tolist() == [80, 10]
    with pytest.raises(InputError, match="from 10 to 80, outside the range"):
        as_read([1, 2], np.uint8([80, 10]))


@pytest.mark.parametrize("form", [picture, np.array, np.ravel, table, lambda grey: table(grey.ravel())])
def test_pixels_are_scaled_as_the_range_says(form):
    assert as_read([1, 64], form(GREY)) == pytest.approx(GREY.ravel() / 255)
    assert as_read([1, 64], form(GREY), value_range=(0, 255)).tolist() == GREY.ravel().tolist()
    assert as_read([1, 64], form(GREY), value_range=(0, 4), divide_by=64).tolist() == (GREY.ravel() / 64).tolist()
    for value_range in ((-0.4242, 2.8215), (-1, 1), (0, 100)):
        with pytest.raises(InputError, match="--mean and --std"):
            as_read([1, 64], form(GREY), value_range=value_range)


def test_reduce_takes_numbers_as_they_are():
    rows, model = RANDOM.integers(0, 17, (40, 64)), chain([1, 64], dense([np.ones(64), np.zeros(64)], [0, 512.5]))
    data = table(np.column_stack([rows, run(model, rows).argmax(axis=1)]))
    assert relucid.reduce(model, "prune-weights", amount=0, data=data, label_column="last").before.accuracy == 1


@pytest.mark.parametrize("form", [picture, np.array, lambda image: image[None] / 255])
def test_a_flat_network_must_be_told_where_its_colours_are(form):
    with pytest.raises(InputError, match="--channels"):
        as_read([1, 192], form(COLOUR))
    assert as_read([1, 192], form(COLOUR), channels="last") == pytest.approx(COLOUR.ravel() / 255)
    first = COLOUR.transpose(2, 0, 1).ravel() / 255
    assert as_read([1, 192], form(COLOUR), channels="first") == pytest.approx(first)


def test_planes_of_colour_are_moved_only_on_request():
    planes = COLOUR.transpose(2, 0, 1)
    assert as_read([1, 192], planes) == pytest.approx(planes.ravel() / 255)
    assert as_read([1, 192], planes, channels="last") == pytest.approx(COLOUR.ravel() / 255)


@pytest.mark.parametrize("noise", [{"keep_border": 3}, {"mask": np.pad(np.ones((2, 2)), 3)}])
def test_masks_follow_the_channels(noise):
    model, black = chain([1, 192], dense([np.zeros(192), np.ones(192)], [11.9, 0])), np.zeros(192)
    with pytest.raises(InputError, match="--channels"):
        relucid.robust(model, black, 1, **noise)
    moved = relucid.robust(model, black, 1, channels="last", **noise).witness.inputs.reshape(8, 8, 3)
    assert moved[3:5, 3:5].sum() == moved.sum() > 11


@pytest.mark.parametrize("options", [{}, {"mean": 1}])
def test_columns_are_matched_with_inputs_that_have_their_names(options):
    model = chain([1, 1], node("Concat", "top_speed", axis=1), dense(np.zeros((2, 2)), [0, 1]))
    model.graph.input.append(onnx.helper.make_tensor_value_info("top_speed", onnx.TensorProto.FLOAT, [1, 1]))
    Path("a.csv").write_text("Top speed,X\n0.25,0.5\n")
    assert relucid.robust(model, "a.csv", 0, label=0, **options).witness.inputs.tolist() == [0.5, 0.25]


MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.2, 0.25, 0.5])


@pytest.mark.parametrize(("shape", "axes"), [([1, 3, 8, 8], (2, 0, 1)), ([1, 8, 8, 3], (0, 1, 2))])
def test_each_channel_has_its_own_normalisation(shape, axes):
    witness = relucid.robust(always_wrong(shape), picture(COLOUR), 0, label=0, mean=MEAN, std=STD).witness
    scaled = np.float32(COLOUR / 255)
    np.testing.assert_array_equal(witness.inputs[0], scaled.transpose(axes))
    np.testing.assert_array_equal(witness.normalised[0], ((scaled - MEAN) / STD).transpose(axes))


TIPPING = chain([1, 1], dense([[0], [1]], [1, 0]))  # class 1 wins from 1 up, so from 0.75 before the normalisation
HALVES = {"mean": 0.5, "std": 0.25}


@pytest.mark.parametrize("attack", [False, True])
def test_epsilon_and_range_are_in_the_units_before_normalisation(attack):
    near, far = (relucid.robust(TIPPING, [0.5], epsilon, attack=attack, **HALVES) for epsilon in (0.24, 0.26))
    assert (near.verdict, near.arithmetic, far.verdict) == ("unsat", "float32", "sat")
    assert 0.75 <= far.witness.inputs.item() <= 0.76 and "before normalisation" in far.reason
    np.testing.assert_array_equal(run(TIPPING, far.witness.normalised), far.witness.outputs)
    safe, lead = relucid.radius(TIPPING, [0.5], attack=attack, **HALVES), relucid.reach(TIPPING, 1, **HALVES)
    assert safe.lower <= 0.25 <= safe.upper < 0.251 and 0.999 < lead.lower <= 1 <= lead.upper < 1.001


@pytest.mark.parametrize("attack", [False, True])
def test_a_proof_covers_the_rounding_of_the_normalisation(attack):
    """1000 - 999.9 is a tenth over the reals, and 0.09998 in float32."""
    model, options = chain([1, 1], dense([[1], [0]], [0, 0.09999])), {"mean": 999.9, "value_range": (1000, 1001)}
    assert relucid.robust(model, [1000], 0.5, label=0, attack=attack, arithmetic="real", **options).verdict == "unsat"
    assert relucid.robust(model, [1000], 0.5, label=0, attack=attack, **options).verdict == "sat"


def test_every_graph_that_a_proof_covers_is_normalised():
    plain = relucid.load_network(TIPPING)
    several = replace(plain, optimised=plain, with_exact_sums=plain)
    network = Normalisation(np.array([0.5]), np.array([0.25])).before(several)
    for each in (network, network.optimised, network.with_exact_sums):
        assert each.variables["Y"].read(each.graph.evaluate(np.ones((1, 1)))).ravel().tolist() == [1, 2]
        assert each.run(np.ones(1)).tolist() == [1, 2]


def test_a_quantized_network_is_normalised_too():
    grid = np.float32(0.25), np.int8(0)
    model = chain([1, 1], node("QuantizeLinear", *grid), node("DequantizeLinear", *grid), dense([[0], [1]], [0.9, 0]))
    # The input rounds to 1 from 0.875 up, which is 0.71875 before the normalisation.
    verdicts = [relucid.robust(model, [0.5], epsilon, attack=False, **HALVES).verdict for epsilon in (0.21, 0.22)]
    assert verdicts == ["unsat", "sat"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"std": 0}, "--std must be above 0"),
        ({"std": 1e-50}, "--std must be above 0"),
        ({"mean": 1e50}, "must lie within"),
        ({"mean": np.nan}, "--mean must be finite"),
        ({"mean": [1, 2]}, "--mean has 2 values"),
        ({"mean": [123.7, 116.3, 103.5]}, "set --range 0 255"),
        ({"divide_by": 0}, "--divide-by must be above 0"),
        ({"channels": "middle"}, "first or last"),
        ({"class_names": ["a", "b", "c"]}, "2 outputs for 3 class names"),
        ({"class_names": ["a", "a"]}, "different words"),
        ({"label_column": "last"}, "goes with a table"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        relucid.robust_dataset(always_wrong([1, 3, 8, 8]), COLOUR, 0, **options)


FEATURES = RANDOM.random((120, 2)).astype(np.float32)
BANDS = np.digitize(FEATURES[:, 0], [1 / 3, 2 / 3])


@cache
def fitted(names, zipmap=True):
    """A classifier from scikit-learn, and the labels that it gives the features."""
    from skl2onnx import to_onnx
    from sklearn.neural_network import MLPClassifier

    own = MLPClassifier((6,), solver="lbfgs", max_iter=40, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        own.fit(FEATURES, np.array(names)[BANDS % len(names)])
        return to_onnx(own, FEATURES[:1], options={"zipmap": zipmap}), own.predict(FEATURES)


def write_labelled(labels, features=FEATURES):
    rows = (f"{label},{a:.9f},{b:.9f}" for label, (a, b) in zip(labels, features, strict=True))
    Path("data.csv").write_text("\n".join(["label,x,y", *rows]))


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("names", [(1, 2), (7, 0, 1), ("low", "mid", "high")])
def test_labels_are_in_the_models_own_names(names, zipmap):
    model, labels = fitted(names, zipmap)
    write_labelled(labels)
    report = relucid.robust_dataset(model, "data.csv", 0, limit=6, threads=1)
    assert [each.label for each in report.samples] == [each.predicted for each in report.samples] == list(labels[:6])
    assert report.certified == 1
    with pytest.raises(InputError, match="label 3 is not one of the network's classes, "):
        relucid.robust(model, FEATURES[0], 0, label=3)


@pytest.mark.parametrize("names", [(1, 2, 3), ("low", "mid", "high")])
def test_options_take_the_models_own_names(names):
    onnx.save(fitted(names)[0], "net.onnx")
    asked = f"robust net.onnx --input {table([0.1, 0.5])} --epsilon"
    assert call(f"{asked} 0.01 --label {names[0]}")[1] == "unsat\n"
    assert call(f"{asked} 0.01 --label {names[1]}")[1].startswith("sat")
    assert f"makes class {names[1]!r} win" in call(f"{asked} 0.4 --target {names[1]} --picture a.png")[2]
    found = json.loads(call(f"reach net.onnx --class {names[2]} --margin 0.5 --json")[1])
    assert found["witness"]["X"][0] > 0.6
    assert call(f"{asked} 0.01 --label 0")[0] == 2


def test_names_for_a_model_that_has_none():
    Path("data.csv").write_text("x,label\n0.2,cold\n1.5,hot\n")
    with pytest.raises(InputError, match="--class-names"):
        relucid.robust_dataset(TIPPING, "data.csv", 0, value_range=(0, 2))
    onnx.save(TIPPING, "net.onnx")
    line = "robust net.onnx --data data.csv --epsilon 0.1 --range 0 2 --class-names cold,hot --threads 1 --json"
    report = json.loads(call(line)[1])
    assert (report["certified"], [each["predicted"] for each in report["samples"]]) == (1, ["cold", "hot"])


@pytest.mark.parametrize("names", [(1, 2, 3), ("low", "mid", "high")])
def test_a_reduced_model_keeps_the_names(names):
    model, labels = fitted(names)
    reduced = relucid.reduce(model, "prune-weights", amount=0, data=FEATURES, labels=labels)
    assert reduced.before.accuracy == reduced.after.accuracy == 1
    assert relucid.load_network(reduced.model).classes == tuple(sorted(names))


RAW = "--range 100 300 --mean 100 --std 200"  # which gives the features back


def test_reduce_and_study_read_data_by_the_same_rule():
    model, labels = fitted(("low", "mid", "high"))
    onnx.save(model, "net.onnx")
    write_labelled(labels, 100 + 200 * FEATURES)
    reduced = json.loads(call(f"reduce net.onnx --method dropout --data data.csv {RAW} --out small.onnx --json")[1])
    assert reduced["before"]["accuracy"] == 1
    study = "study net.onnx --data data.csv --methods exact --epsilons 0.5 150 --images 1 --threads 1 --json"
    status, out, err = call(f"{study} {RAW} --timeout 20")
    assert status == 0, err
    original, exact = json.loads(out)["networks"]
    assert (original["accuracy"], exact["accuracy"], exact["decided"], exact["flips"]) == (100, 100, 2, 0)
    assert 0.5 < original["boundary"][0] < original["boundary"][1] < 150
    assert "differs in data, normalisation" in call(f"{study} {RAW}1 --timeout 20")[2]


def test_tune_reads_data_by_the_same_rule(monkeypatch):
    monkeypatch.setattr("relucid.studies.tuner.can_train", lambda: False)
    monkeypatch.setattr("relucid.api.tuning.can_train", lambda: False)
    model = perceptron(1, 2, 6, 3)
    labels = np.array(["a", "b", "c"])[run(model, FEATURES).argmax(axis=1)]
    options = {"value_range": (100, 300), "mean": 100, "std": 200, "class_names": ["a", "b", "c"], "threads": 1}
    tuned = relucid.tune(model, 100 + 200 * FEATURES, labels=labels, max_accuracy_loss=0, epsilon=0.01, **options)
    assert (tuned.confirmation.original.accuracy, tuned.confirmation.original.certified) == (100, 1)
    assert "unsat: Robust: no input within epsilon" in tuned.reasons[0] and "float32" in tuned.report.read_text()


@pytest.mark.parametrize(
    "ask",
    [
        lambda epsilon: relucid.robust_dataset(TIPPING, [[0.5]], epsilon),
        lambda epsilon: relucid.reach(TIPPING, 1, epsilon),
        lambda epsilon: relucid.radius(TIPPING, [0.5], tolerance=epsilon),
        lambda epsilon: relucid.reduce(chain([1, 1], RELU), "stabilize", epsilon=epsilon),
        lambda epsilon: relucid.tune(TIPPING, [[0.5]], max_accuracy_loss=1, epsilon=epsilon),
        lambda epsilon: relucid.study(TIPPING, data=[[0.5]], epsilons=[epsilon]),
    ],
)
def test_an_array_where_one_number_belongs(ask):
    with pytest.raises(InputError, match="must be one number, not ndarray"):
        ask(np.array([0.1, 0.2]))
