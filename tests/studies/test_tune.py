"""`tune` end to end, and its choices with a solver whose answers are scripted."""

import json
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import RELU, chain, dense, perceptron, run

import relucid
from relucid.cli import run as command
from relucid.core.budget import Budget
from relucid.graph.normalisation import Normalisation
from relucid.studies.predictors import Images
from relucid.studies.rows import Timing

MODEL = perceptron(1, 4, 24, 3)
INPUTS = np.random.default_rng(0).random((150, 4))
LABELS = run(MODEL, INPUTS).argmax(axis=1)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch, few_samples):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "net.onnx")
    np.savez("data.npz", x=INPUTS, y=LABELS)


def without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)


def scripted(monkeypatch, answer, **options):
    """`answer` maps whether the network is the original, the query's number and the calls so far to a result."""
    calls = []

    def outputs(_, trials):
        calls.append(trials)
        answers = (answer(isinstance(each.model, Path), number, calls) for number, each in enumerate(trials))
        return nullcontext(Timing(verdict, seconds, 1, 5.0, "") for verdict, seconds in answers)

    without_torch(monkeypatch)
    monkeypatch.setattr("relucid.api.workers.Workers.outputs", outputs)
    return relucid.tune("net.onnx", "data.npz", **{"max_accuracy_loss": 10, "epsilon": 0.1} | options), calls


def asked(trials):
    return {tuple(each.ask.keywords["input"]) for each in trials}


def test_a_quicker_network_is_chosen_and_confirmed_on_other_queries(monkeypatch):
    result, calls = scripted(monkeypatch, lambda is_original, *_: ("unsat", 1 if is_original else 0.25))
    assert result.is_reduced and result.confirmation.speed_up == 4
    assert asked(calls[-1]) == asked(calls[-2]) and not any(asked(calls[-1]) & asked(each) for each in calls[:-2])
    assert len(calls) - 3 < len(result.candidates) / 3  # most are never timed
    unseen = np.array(sorted(asked(calls[-1])))
    agreement = np.mean(run(onnx.load(result.network), unseen).argmax(axis=1) == run(MODEL, unseen).argmax(axis=1))
    assert result.confirmation.reduced.accuracy == pytest.approx(100 * agreement) and agreement >= 0.9
    assert any("pip install torch" in remark for remark in result.remarks)


def one_fewer_certified(is_original, number, calls):
    if is_original:
        return "unsat", 1
    return "sat" if number == 0 else "unsat", 0.1


def hard_queries_become_attacks(is_original, number, calls):
    if number % 2:
        return "unsat", 0.1
    return ("timed-out", 5) if is_original else ("sat", 0.1)


def quick_only_where_it_was_chosen(is_original, number, calls):
    return "unsat", 1 if is_original or asked(calls[-1]) != asked(calls[0]) else 0.1


@pytest.mark.parametrize(
    ("answer", "objection"),
    [
        (one_fewer_certified, "its certified share falls"),
        (hard_queries_become_attacks, "it is quick only because it is easier to attack"),
        (quick_only_where_it_was_chosen, "on the unseen queries, it is not clearly quicker"),
    ],
)
def test_a_false_gain_does_not_win(monkeypatch, answer, objection):
    result, _ = scripted(monkeypatch, answer)
    assert not result.is_reduced and onnx.load(result.network) == MODEL
    assert objection in [each.objection for each in result.candidates] and objection in result.report.read_text()


def test_the_certified_share_may_fall_if_that_is_allowed(monkeypatch):
    result, _ = scripted(monkeypatch, one_fewer_certified, max_certified_loss=5)
    assert result.is_reduced and result.confirmation.fair_speed_up < result.confirmation.speed_up


def test_with_the_real_solver_and_no_epsilon_labels_or_torch(monkeypatch, capsys):
    without_torch(monkeypatch)
    Path("net.onnx").rename("<b>.onnx")
    np.save("inputs.npy", INPUTS)
    options = "--data inputs.npy --max-accuracy-loss 5 --out here --threads 1 --json"
    assert command(["tune", "<b>.onnx", *options.split()], 0) == 0
    result = json.loads(capsys.readouterr().out)
    original, chosen = result["original"], result["chosen"]
    assert sorted(each.name for each in Path("here").iterdir()) == ["report.html", "tuned.onnx"]
    assert (result["measure"], result["samples"], original["accuracy"]) == ("agreement", 30, 100)
    assert chosen["accuracy"] >= 95 and chosen["certified"] >= original["certified"] and result["epsilon"] > 0
    assert "&lt;b&gt;.onnx" in Path("here/report.html").read_text()


def test_training_is_tried_and_the_search_stops_once_it_has_gained_enough(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr("relucid.studies.tuner._STEPS", 25)

    def outputs(_, trials):
        """Only the original, which is given as a file, is slow to verify."""
        seconds = (1.01 if isinstance(trial.model, Path) else 0.01 for trial in trials)
        return nullcontext(Timing("unsat", each, 1, 5, "") for each in seconds)

    monkeypatch.setattr("relucid.api.workers.Workers.outputs", outputs)
    result = relucid.tune("net.onnx", INPUTS, labels=LABELS, max_accuracy_loss=50, epsilon=0.1, threads=1)
    assert [each for each in result.candidates if "stabilize" in each.description] == [result.chosen]


def test_the_forecast_of_a_network_whose_bounds_are_known():
    network = relucid.load_network(chain([1, 1], dense([[1], [1]], [0, -0.5]), RELU, dense([[1, 0], [0, 0]], [0, 0.3])))
    images = Images(np.array([[0.5], [0.9]]), np.array([0, 0]), (0.0, 1.0), Normalisation.none(1))
    assert images.forecast(network, 0.1, Budget()).proved == 1
    forecast = images.forecast(network, 0.25, Budget())  # the lead is x - 0.3, on [0.25, 0.75] and on [0.65, 1]
    assert forecast.proved == 0.5 and forecast.width == pytest.approx((0.5 + 0.35) / (0.2 + 0.6))
    assert (
        Images(images.inputs[:1], images.labels[:1], (0.0, 1.0), images.normalisation).telling_epsilon(
            network, Budget()
        )
        == 0.2
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("net.onnx --max-accuracy-loss -1", "percentage points"),
        ("net.onnx --epsilon 0", "epsilon must be above 0"),
        ("net.onnx --query-timeout 500", "at most a fifth"),
        ("net.onnx --data few.npy", "at least 50 samples"),
        ("net.onnx --range 0 0.5", "outside the range"),
        ("tuned.onnx --out .", "one of the inputs"),
        ("single.onnx", "not a classifier"),
    ],
)
def test_bad_input_is_refused(capsys, options, message):
    np.save("few.npy", INPUTS[:49])
    onnx.save(MODEL, "tuned.onnx")
    onnx.save(perceptron(0, 4, 2, 1), "single.onnx")
    defaults = ["--data", "data.npz", "--max-accuracy-loss", "1", "--out", "here"]
    assert command(["tune", *defaults, *options.split()], time.monotonic()) == 2
    assert message in capsys.readouterr().err and not Path("here").exists()
