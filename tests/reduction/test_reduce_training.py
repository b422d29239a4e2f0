"""The methods that train."""

import numpy as np
import pytest
from formats.test_onnx import MODELS
from models import chain, perceptron, run
from ops.test_curves import CURVES, OPSET
from reduction.test_reduce import DIGITS, LENET, NETWORKS, error, inputs_for, matrices, with_curve

import relucid
from relucid import InputError, box
from relucid.bounding.ladder import back_substitute
from relucid.core.budget import Budget
from relucid.ops.smooth import Log

torch = pytest.importorskip("torch")

from relucid.reduction.draft import Draft  # noqa: E402
from relucid.reduction.intervals import IntervalPass, TrainingBoxes  # noqa: E402
from relucid.reduction.torch_graph import TorchGraph  # noqa: E402


@pytest.mark.parametrize("name", [*MODELS, *NETWORKS])
def test_tensors_compute_what_onnxruntime_does_and_intervals_hold_it(name):
    model = (MODELS | NETWORKS)[name]
    loaded, inputs = relucid.load_network(model), torch.tensor(inputs_for(model, 20)) - 0.5
    network = TorchGraph(Draft.of(loaded).graph)
    with torch.no_grad():
        outputs = network(inputs)
        bounds = IntervalPass(network, TrainingBoxes(centre=0 * inputs[:1], radius=0 * inputs[:1] + 0.5))
        worst = bounds.worst_scores(torch.tensor([0]), 1.0)
    np.testing.assert_allclose(
        outputs.softmax(1) if "scores" in loaded.variables else outputs, run(model, inputs.numpy()), atol=2e-5
    )
    assert (outputs - outputs[:, :1] <= worst + 1e-5).all()
    again = network.trained()
    np.testing.assert_allclose(again.evaluate(inputs.numpy().T)[again.last].T, outputs, atol=2e-5)


@pytest.mark.usefixtures("few_samples")
@pytest.mark.parametrize("op", CURVES, ids=repr)
def test_any_curve_has_its_gradient_and_its_intervals_and_trains(op, monkeypatch):
    monkeypatch.setattr("relucid.reduction.stability._LAST_LOOKS", 8)
    model, inputs = with_curve(op), inputs_for(with_curve(op), 50)
    network, x = (
        TorchGraph(Draft.of(relucid.load_network(model)).graph),
        torch.tensor(inputs, requires_grad=True),
    )
    network(x)[:, 0].sum().backward()
    step = np.array([0.01, 0, 0])
    slopes = (run(model, inputs + step) - run(model, inputs - step))[:, 0] / 0.02
    np.testing.assert_allclose(x.grad[:, 0], slopes, atol=2e-3)

    low = torch.tensor([[0.1, 0.5, 2.0, 4.0] if op == Log() else [-9.0, -2.0, 2.0, 4.0]])
    alone = TorchGraph(Draft.of(relucid.load_network(chain([1, 4], *CURVES[op][1], opset=OPSET))).graph)
    radius = IntervalPass(alone, TrainingBoxes(low=low, high=low + 3)).outputs.radius
    values = alone(low + torch.linspace(0, 3, 3001)[:, None])
    np.testing.assert_allclose(2 * radius[0], values.amax(0) - values.amin(0), rtol=1e-4, atol=1e-5)

    trained = relucid.reduce(model, "stabilize", query=box([0] * 3, 1), steps=5).model
    assert error(trained, model, inputs) < run(model, inputs).std()


@pytest.mark.parametrize("name", ["perceptron", "residual"])
def test_a_student_is_closer_than_the_pruned_network(name):
    original, inputs = NETWORKS[name], inputs_for(NETWORKS[name], 2000)
    pruned = relucid.reduce(original, "prune-units", amount=0.5, data=inputs, refit=True)
    student = relucid.reduce(original, "distill", amount=0.5, data=inputs, steps=300)
    unseen = inputs_for(original, seed=2)
    assert student.after.units == pruned.after.units
    assert error(student.model, original, unseen) < error(pruned.model, original, unseen)


def test_training_with_dropout_prepares_for_it_and_is_seeded():
    first, again = (relucid.reduce(LENET, "dropout-train", amount=0.3, data=DIGITS, steps=100) for _ in range(2))
    assert np.float64(5e-324) * 1 > 0  # the processor is left as the verifier needs it
    assert first.model == again.model and first.after.units == first.before.units

    def accuracy_under_masks(model):
        return sum(relucid.reduce(model, "dropout", amount=0.3, data=DIGITS, seed=s).after.accuracy for s in range(4))

    assert accuracy_under_masks(first.model) > accuracy_under_masks(LENET)


def test_pruned_weights_stay_zero_in_training():
    original = perceptron(0, 20, 20, 10)
    result = relucid.reduce(original, "prune-weights,dropout-train", amount=0.3, data=inputs_for(original), steps=5)
    assert [np.mean(each == 0) for each in matrices(result.model)] == [0.3, 0.3]


def unstable_units(model, centres, radius):
    graph = Draft.of(relucid.load_network(model)).graph
    passes = [back_substitute(graph, (centre - radius, centre + radius), None, Budget()) for centre in centres]
    sources = [node.sources[0] for node, _ in graph.nonlinear()]
    return sum((bounds.low[source] * bounds.high[source] < 0).sum() for bounds in passes for source in sources)


def test_stabilize_leaves_fewer_unstable_units_around_the_data():
    random = np.random.default_rng(0)
    labels = random.integers(3, size=1000)
    inputs, original = random.random((3, 20))[labels] + random.normal(0, 0.1, (1000, 20)), perceptron(0, 20, 32, 32, 3)
    result = relucid.reduce(original, "stabilize", amount=0.5, data=inputs, labels=labels, epsilon=0.05, steps=200)
    assert result.after.accuracy > 0.98
    assert unstable_units(result.model, inputs[:10], 0.05) < unstable_units(original, inputs[:10], 0.05) / 3
    options = {"labels": labels[:5], "value_range": (-1, 2), "threads": 1}
    assert relucid.robust_dataset(result.model, inputs[:5], 0.05, **options).certified == 1


def test_stabilize_within_a_query_keeps_a_regression_close():
    original, centres = perceptron(1, 3, 30, 30, 2), np.random.default_rng(0).random((10, 3))
    result = relucid.reduce(original, "stabilize", amount=0.7, query=box(np.zeros(3), 1), steps=300)
    assert unstable_units(result.model, centres, 0.1) < 0.85 * unstable_units(original, centres, 0.1)
    assert error(result.model, original, centres) < 0.3 * run(original, centres).std(axis=0).max()
    with pytest.raises(InputError, match="--epsilon"):
        relucid.reduce(original, "stabilize", data=centres)


def test_learnt_ranges_beat_those_that_they_start_from():
    options = {"bits": 3, "activations": "static", "data": DIGITS, "steps": 100}
    start, learnt = (relucid.reduce(LENET, "quantize", calibration=name, **options) for name in ("mse", "learnt"))
    assert learnt.after.accuracy > start.after.accuracy
