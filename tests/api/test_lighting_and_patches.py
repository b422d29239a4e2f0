"""Brightness, contrast and patches, against grids of pictures and planted answers."""

import itertools
import json
import runpy

import numpy as np
import onnx
import pytest
from commands import EXAMPLES, call
from models import chain, dense, node, perceptron, run, shaped

import relucid
from relucid.bounding.box_batch import BoxBatch, bounded_batch, feeds_of
from relucid.bounding.error_symbols import BatchWithErrorSymbols
from relucid.core.budget import Budget
from relucid.graph.varying_part import VaryingPart
from relucid.search import heuristics

RANDOM = np.random.default_rng(0)
PICTURE = (np.r_[0, 0, 0, 255, RANDOM.integers(0, 256, 12)] / 255).astype("f")
ONE_CORE = {"threads": 1, "timeout": 60}


def lit(picture, brightness, contrast, most=1):
    picture = picture.astype(float)
    return np.clip(picture + brightness * most + contrast * (picture - picture.mean()), 0, most)


def attention(inputs):
    """Four tokens that attend to each other, and a normalisation."""
    random = np.random.default_rng(1)
    tokens = dense(random.normal(size=(12, inputs)) * 4 / inputs**0.5), shaped(4, 3, name="tokens")
    scores = node("Transpose"), node("MatMul", "tokens", position=1), node("Softmax"), node("MatMul", "tokens")
    tail = shaped(1, 12), node("LayerNormalization", np.ones(12)), dense(random.normal(size=12))
    return chain([1, inputs], *tokens, *scores, *tail)


@pytest.mark.parametrize(("brightness", "contrast"), [(0.3, None), (None, 0.6), (0.2, 0.4)])
@pytest.mark.parametrize("most", [1, 255])
def test_lighting_against_a_grid(brightness, contrast, most):
    model, picture = perceptron(1, 16, 8, 1), PICTURE * most
    steps = itertools.product(*(np.linspace(-end, end, 41) if end else [0] for end in (brightness, contrast)))
    truth = float(np.abs(run(model, [lit(picture, *each, most) for each in steps]) - run(model, [picture])).max())
    options = {"brightness": brightness, "contrast": contrast, "value_range": (0, most), **ONE_CORE}
    assert relucid.robust(model, picture, max_change=truth * 1.03, attack=False, **options).holds
    witness = relucid.robust(model, picture, max_change=truth * 0.99, attack=False, **options).witness
    assert abs(witness.changes["brightness"]) <= (brightness or 0) and abs(witness.changes["contrast"]) <= (
        contrast or 0
    )
    assert witness.inputs.ravel() == pytest.approx(lit(picture, **witness.changes, most=most), abs=1e-6 * most)
    assert np.array_equal(run(model, [witness.inputs]), witness.outputs)


def test_lighting_of_attention_is_halved_in_batches():
    model, picture = attention(576), np.resize(PICTURE, 576)
    steps = itertools.product(np.linspace(-0.1, 0.1, 21), repeat=2)
    truth = float(np.abs(run(model, [lit(picture, *each) for each in steps]) - run(model, [picture])).max())
    options = {"brightness": 0.1, "contrast": 0.1, "attack": False, **ONE_CORE}
    proof = relucid.robust(model, picture, max_change=truth * 1.1, **options)
    assert proof.holds and proof.statistics["boxes in batches"]
    assert relucid.robust(model, picture, max_change=truth * 0.97, **options).holds is False


def test_error_symbols_are_sound_and_tighter():
    low = RANDOM.uniform(-1, 1, (2, 40))
    high = low + 10.0 ** RANDOM.uniform(-2, 0, 40)
    steps = dense(RANDOM.normal(size=(6, 2))), node("Tanh", name="a"), dense(RANDOM.normal(size=(6, 6)))
    tail = node("Mul", "a"), dense(RANDOM.normal(size=(6, 6))), node("Sigmoid"), dense(RANDOM.normal(size=(3, 6)))
    graph = relucid.load_network(chain([1, 2], *steps, *tail)).graph
    part, symbols, radii = VaryingPart(graph, np.ones(2, bool)), np.tile([[0], [1]], 40), []
    for kind in (BoxBatch, BatchWithErrorSymbols):
        batch = bounded_batch(part, (low, high), symbols, feeds_of(part, (low, high), 40, Budget())[0], Budget(), kind)
        least, most = batch.interval(part.graph.last)
        for shares in itertools.product(np.linspace(0, 1, 5), repeat=2):
            values = graph.evaluate(low + (high - low) * np.array(shares)[:, None])[graph.last]
            assert (least <= values).all() and (values <= most).all()
        forms = batch.forms[part.graph.last]
        radii.append((forms.width - sum(map(np.abs, forms.slopes))).sum())
    assert radii[1] < 0.8 * radii[0]


def test_pixels_are_clipped_before_the_noise_and_after_it():
    """The first pixel is black and the fourth is white."""
    model, options = chain([1, 16], dense(np.eye(16)[3] - np.eye(16)[0])), {"brightness": 0.2, **ONE_CORE}
    assert relucid.robust(model, PICTURE, 0.05, max_change=0.31, **options).holds
    witness = relucid.robust(model, PICTURE, 0.05, max_change=0.29, **options).witness
    assert np.abs(witness.inputs - lit(PICTURE, **witness.changes)).max() <= 0.0500001
    assert witness.inputs.min() >= 0 and witness.inputs.max() <= 1


def test_the_radius_of_brightness():
    """The class changes once the black pixel reaches 0.3."""
    model = chain([1, 16], dense([np.zeros(16), np.eye(16)[0]], [0.3, 0]))
    bracket = relucid.radius(model, PICTURE, brightness=0.1, tolerance=0.01, **ONE_CORE)
    assert 2.98 < bracket.lower <= 3.00001 and 3 <= bracket.upper < 3.02
    assert bracket.witness.inputs[0, 0] == pytest.approx(bracket.witness.changes["brightness"])


@pytest.mark.parametrize(("shape", "epsilon"), [((1, 1, 7, 9), None), ((1, 7, 9, 3), 0.1)])
def test_a_patch_against_every_position(shape, epsilon, monkeypatch):
    monkeypatch.setattr(heuristics, "COVER_SHARE", 1e6)  # so that every cover gets its try
    monkeypatch.setattr(heuristics, "LEAST_PARTS_OF_A_COVER", 2)
    random = np.random.default_rng(2)
    weights, picture = random.normal(size=shape) ** 3, random.random(shape).astype("f")
    model = chain(list(shape), node("Flatten"), dense(weights.ravel()))
    ends = [weights * (np.clip(picture + sign * (epsilon or 1), 0, 1) - picture) for sign in (-1, 1)]
    gains = np.array([np.maximum(*ends), -np.minimum(*ends)]).reshape(2, 7, 9, -1).sum(axis=3)
    by_position = np.lib.stride_tricks.sliding_window_view(gains, (2, 3), axis=(1, 2)).sum(axis=(3, 4)).max(axis=0)
    proof = relucid.robust(model, picture, epsilon, patch=(2, 3), max_change=by_position.max() + 1e-2, **ONE_CORE)
    assert proof.holds and proof.statistics["parts of covers"] < by_position.size
    witness = relucid.robust(
        model, picture, epsilon, patch=(2, 3), max_change=by_position.max() - 1e-3, **ONE_CORE
    ).witness
    top, left = np.unravel_index(by_position.argmax(), by_position.shape)
    assert witness.changes == {"patch_row": top, "patch_column": left}
    is_changed = (witness.inputs != picture).reshape(7, 9, -1)
    assert is_changed.sum() == is_changed[top : top + 2, left : left + 3].sum()


@pytest.mark.parametrize("corner", [0, 5, 30, 35])
def test_a_needle_that_no_gradient_shows_is_found_under_a_patch(corner):
    model = chain([1, 36], dense(np.eye(36)[corner], [-0.9]), node("Relu"), dense(1))
    witness = relucid.robust(model, np.zeros(36), patch=2, max_change=0.05, attack=False, **ONE_CORE).witness
    assert witness.changes == {"patch_row": min(corner // 6, 4), "patch_column": min(corner % 6, 4)}


def test_the_commands_over_data_and_with_a_picture(tmp_path, monkeypatch):
    """Class 1 wins where the first two pixels add up to 1.5."""
    monkeypatch.chdir(tmp_path)
    onnx.save(chain([1, 16], dense([np.zeros(16), np.arange(16) < 2], [1.5, 0])), "net.onnx")
    np.save("x.npy", np.repeat([[0.1], [0.6]], 16, axis=1))

    def answers(line, key):
        return [each[key] for each in json.loads(call(f"{line} --data x.npy --threads 1 --json")[1])["samples"]]

    assert answers("robust net.onnx --brightness 20%", "verdict") == ["unsat", "sat"]
    assert answers("robust net.onnx --patch 1", "verdict") == ["unsat", "sat"]
    assert answers("robust net.onnx --patch 1x2", "verdict") == ["sat", "sat"]
    assert answers("robust net.onnx --patch 1 --brightness 0.45", "verdict") == ["sat", "sat"]
    assert answers("radius net.onnx --brightness 1 --tolerance 0.01", "upper") == pytest.approx([0.65, 0.15], abs=0.011)
    assert answers("radius net.onnx --patch 1x2 --tolerance 0.05", "upper") == pytest.approx([0.65, 0.15], abs=0.051)
    _, printed, said = call("robust net.onnx --input x.npy --index 1 --brightness 0.2 --picture w.svg --json")
    assert json.loads(printed)["witness"]["changes"]["brightness"] >= 0.15 - 1e-6
    assert "The witness has brightness +" in said and "brightness" in (tmp_path / "w.svg").read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "say what may change"),
        ({"brightness": 20}, "such as 0.2 for 20%"),
        ({"contrast": -0.1}, "not negative"),
        ({"contrast": 0.1, "epsilon": 1, "norm": 2}, "can only be inf"),
        ({"patch": 5}, "too large for a picture of 4 x 4"),
        ({"patch": 0}, "whole number above 0"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(relucid.InputError, match=cause):
        relucid.robust(perceptron(0, 16, 2), PICTURE, **options)


def test_the_example():
    digit = runpy.run_path(EXAMPLES / "pictures.py")
    assert digit["lit"].holds and digit["patched"].holds is False
