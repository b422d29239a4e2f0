"""Quantized models, run in onnxruntime, against the textbook formulas."""

from itertools import product

import numpy as np
import pytest
from models import chain, dense, run
from reduction.test_reduce import NETWORKS, assert_valid, error, inputs_for, operators

import relucid
from relucid import InputError

SCHEMES = "asymmetric", "symmetric", "restricted"
WEIGHTS = (np.random.default_rng(0).normal(size=(3, 400)) * [[1], [0.1], [3]] + 0.2).astype(np.float32)
LAYER = chain([1, 400], dense(WEIGHTS))


def textbook(values, seen, scheme, bits):
    """The values after quantizing with a scheme that is calibrated on those `seen`, and its scale."""
    if scheme == "asymmetric":
        scale = (max(seen.max(), 0) - min(seen.min(), 0)) / (2**bits - 1)
        least = np.rint(min(seen.min(), 0) / scale)
        return scale * np.rint(values / scale).clip(least, least + 2**bits - 1), scale
    most = 2 ** (bits - 1) - 1
    if scheme == "symmetric":
        least, scale = -most - 1, 2 * abs(seen).max() / (2**bits - 1)
    else:
        least, scale = -most, abs(seen).max() / most
    return scale * np.rint(values / scale).clip(least, most), scale


def assert_same_levels(found, expected, scale):
    """The extreme of a symmetric range is a tie, which may round either way."""
    steps = abs(found - expected) / scale
    assert steps.max() < 1.01 and (steps > 0.01).sum() <= 1


def weights_of(original=LAYER, **options):
    return run(relucid.reduce(original, "quantize", **options).model, np.eye(400)).T


@pytest.mark.parametrize(("scheme", "bits", "per_channel"), [*product(SCHEMES, (2, 3, 5, 8), (False, True))])
def test_weights(scheme, bits, per_channel):
    for found, row in zip(weights_of(scheme=scheme, bits=bits, per_channel=per_channel), WEIGHTS, strict=True):
        assert_same_levels(found, *textbook(row, row if per_channel else WEIGHTS, scheme, bits))


@pytest.mark.parametrize(("scheme", "bits", "ranges"), [*product(SCHEMES, (2, 5, 8), ("static", "dynamic"))])
def test_activations(scheme, bits, ranges):
    seen, point = np.tile(np.linspace(-1, 3, 60), (5, 1)), np.random.default_rng(1).normal(size=60) * 3
    original = chain([1, 60], dense(np.eye(60)))
    model = relucid.reduce(original, "quantize", scheme=scheme, bits=bits, activations=ranges, data=seen).model
    found = run(model, [point, 0 * point])
    expected, scale = textbook(point, seen if ranges == "static" else point, scheme, bits)
    if scheme == "symmetric":
        found /= 1 - 1 / (2**bits - 1)  # the weight 1 lies half a step past the highest level
    assert_same_levels(found[0], expected, scale)
    assert not found[1].any()


def test_ranges_that_ignore_an_outlier_keep_the_rest_better():
    weights = np.random.default_rng(2).normal(size=(30, 400))
    weights[0, 0] = 25
    original = chain([1, 400], dense(weights))
    errors = {
        name: np.mean((weights_of(original, bits=4, calibration=name) - weights) ** 2)
        for name in ("min-max", "percentile", "mse", "entropy")
    }
    assert errors["mse"] <= 1.02 * min(errors.values())
    assert max(errors["percentile"], errors["entropy"]) < errors["min-max"] / 3


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_codebook_beats_even_levels_and_keeps_zeros(per_channel):
    pruned = np.where(abs(WEIGHTS) < 0.15, 0, WEIGHTS)
    original = chain([1, 400], dense(pruned))
    coded, even = (weights_of(original, bits=3, scheme=s, per_channel=per_channel) for s in ("codebook", "asymmetric"))
    assert max(len(np.unique(part)) for part in (coded if per_channel else [coded])) == 8
    assert not coded[pruned == 0].any() and np.mean((coded - pruned) ** 2) < np.mean((even - pruned) ** 2)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize(
    "options",
    [
        {"per_channel": True, "scheme": "restricted", "calibration": "entropy", "activations": "static"},
        {"per_channel": True, "scheme": "codebook"},
        {"activations": "static", "bits": 7},
        {"activations": "dynamic"},
    ],
)
def test_whole_networks_stay_close(name, options):
    original, inputs = NETWORKS[name], inputs_for(NETWORKS[name], 50)
    model = relucid.reduce(original, "quantize", data=inputs, **options).model
    assert_valid(model)
    assert error(model, original, inputs) < 0.1 * abs(run(original, inputs)).max()
    assert operators(model)["DequantizeLinear"] or options["scheme"] == "codebook"


def test_quantized_activations_are_not_reduced_again():
    original = NETWORKS["perceptron"]
    model = relucid.reduce(original, "quantize", activations="static", data=inputs_for(original)).model
    with pytest.raises(InputError, match="quantized already"):
        relucid.reduce(model, "dropout")
    assert relucid.reduce(relucid.reduce(original, "quantize").model, "dropout", amount=0.5).after.units <= 12
