"""Widening, training through quantizers, and binarized layers."""

import numpy as np
import pytest
from models import perceptron, run
from onnx import numpy_helper
from onnx.numpy_helper import to_array
from reduction.test_reduce import NETWORKS, inputs_for, operators

import relucid

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(3, size=1000)
INPUTS = (0.2 + 0.6 * RANDOM.random((3, 12))[LABELS] + RANDOM.normal(0, 0.1, (1000, 12))).clip(0, 1)
MODEL = perceptron(0, 12, 24, 24, 3)


@pytest.mark.parametrize("name", ["perceptron", "residual"])
def test_a_wider_network_is_the_same_function(name):
    original, inputs = NETWORKS[name], inputs_for(NETWORKS[name], 20)
    result = relucid.reduce(original, "widen", amount=0.75)
    assert result.after.units == 4 * result.before.units and operators(result.model) == operators(original)
    np.testing.assert_allclose(run(result.model, inputs), run(original, inputs), atol=1e-4)


def robust_share(model, count=60, corners=40):
    """Of the first inputs, as far as random corners of their boxes show in onnxruntime."""
    noise = np.random.default_rng(1).choice([-0.05, 0.05], (count, corners, 12))
    classes = run(model, (INPUTS[:count, None] + noise).clip(0, 1).reshape(-1, 12)).argmax(axis=1)
    return (classes.reshape(count, corners) == LABELS[:count, None]).all(axis=1).mean()


def test_training_through_quantizers_wins_back_what_rounding_loses():
    pytest.importorskip("torch")
    data = {"data": INPUTS, "labels": LABELS}
    training, rounding = {"amount": 0.5, "epsilon": 0.05, "steps": 150}, {"bits": 2, "activations": "static"}
    stable = relucid.reduce(MODEL, "stabilize", **data, **training).model
    rounded = relucid.reduce(stable, "quantize", **data, **rounding).model
    trained = relucid.reduce(MODEL, "stabilize,quantize", **data, **training, **rounding).model
    assert robust_share(rounded) < robust_share(trained)
    report = relucid.robust_dataset(trained, INPUTS[:5], 0.02, labels=LABELS[:5], threads=1)
    assert report.certified >= 0.8


def test_training_through_quantizers_makes_their_steps_finer():
    pytest.importorskip("torch")

    def last_step(model):
        name = [each for each in model.graph.node if each.op_type == "QuantizeLinear"][-1].input[1]
        return next(to_array(each) for each in model.graph.initializer if each.name == name)

    options = {"data": INPUTS, "labels": LABELS, "activations": "static"}
    trained = relucid.reduce(MODEL, "stabilize,quantize", amount=0.5, epsilon=0.05, steps=90, **options).model
    stable = relucid.reduce(MODEL, "stabilize", data=INPUTS, labels=LABELS, amount=0.5, epsilon=0.05, steps=90).model
    assert last_step(trained) < 0.97 * last_step(relucid.reduce(stable, "quantize", **options).model)


@pytest.mark.parametrize("bits", [1, 3])
def test_what_is_trained_is_what_is_written_and_its_intervals_hold_it(monkeypatch, bits):
    torch = pytest.importorskip("torch")
    from relucid.reduction import rounded_training, stability
    from relucid.reduction.intervals import IntervalPass, TrainingBoxes

    networks = []
    monkeypatch.setattr(stability, "_LAST_LOOKS", 2)

    def noted(network, *arguments):
        networks.append(network)
        stability.train_on_boxes(network, *arguments)

    monkeypatch.setattr(rounded_training, "train_on_boxes", noted)
    original, inputs = NETWORKS["residual"], inputs_for(NETWORKS["residual"], 100)
    options = {"bits": bits, "activations": "static", "per_channel": True, "epsilon": 0.01, "steps": 3}
    outputs = run(relucid.reduce(original, "stabilize,quantize", data=inputs, **options).model, inputs)
    with torch.no_grad():
        (network,), x = networks, torch.tensor(inputs)
        bounds = IntervalPass(network, TrainingBoxes(low=x - 0.01, high=x + 0.01)).outputs
        assert np.isclose(network(x), outputs, atol=1e-4).all(axis=1).mean() > 0.9  # a few lie on a tie
    assert (bounds.low.numpy() - 1e-4 <= outputs).all() and (outputs <= bounds.high.numpy() + 1e-4).all()


def test_one_bit_weights_with_no_data_are_signs_times_the_mean_size():
    original = perceptron(0, 5, 4)
    weights, rounded = (
        run(model, np.eye(5)) - run(model, np.zeros((1, 5)))
        for model in (original, relucid.reduce(original, "quantize", bits=1, per_channel=True).model)
    )
    np.testing.assert_allclose(rounded, np.sign(weights) * np.abs(weights).mean(axis=0), rtol=1e-4)


def test_a_binarized_network_is_trained_and_verified():
    pytest.importorskip("torch")
    result = relucid.reduce(MODEL, "quantize", bits=1, activations="static", data=INPUTS, labels=LABELS, steps=150)
    assert result.after.accuracy > 0.9 and result.samples == 200
    assert (operators(result.model)["Sign"], operators(result.model)["Relu"]) == (2, 0)
    matrices = [numpy_helper.to_array(each) for each in result.model.graph.initializer if len(each.dims) == 2]
    assert [np.unique(each).tolist() for each in matrices] == [[-1, 1]] * 3

    assert relucid.robust(result.model, INPUTS[0], 0.005, threads=1).verdict == "unsat"
    attacked = relucid.robust(result.model, INPUTS[0], 0.5, threads=1)
    assert len(set(run(result.model, [INPUTS[0], attacked.witness.inputs.ravel()]).argmax(axis=1))) == 2
