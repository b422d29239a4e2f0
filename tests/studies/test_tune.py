"""`tune` end to end, and its choices with a solver whose answers are scripted."""

import json
import re
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from models import perceptron, run
from search.test_counted import under_load

import relucid
from relucid.cli import run as command
from relucid.studies.rows import Timing
from relucid.studies.speed_ups import confidence_interval, median_speed_up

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


def scripted(monkeypatch, answer, can_train=False, **options):
    """`answer` maps whether the network is the original, the query's number and the calls so far to a result."""
    calls = []

    def outputs(_, trials):
        calls.append(trials)
        sides = len({each.model for each in trials})
        answers = (answer(isinstance(each.model, Path), at // sides, calls) for at, each in enumerate(trials))
        return nullcontext(Timing(verdict, seconds, 1, 5.0, "") for verdict, seconds in answers)

    if not can_train:
        without_torch(monkeypatch)
        monkeypatch.setattr("relucid.studies.tuner._UNTRAINED", ("prune-units", "low-rank"))
    monkeypatch.setattr("relucid.api.workers.Workers.outputs", outputs)
    monkeypatch.setattr("relucid.studies.charts.before_and_after", lambda *_: b"")  # drawing takes longer than the rest
    defaults = {"max_accuracy_loss": 10, "epsilon": 0.1, "work": 5000, "query_timeout": 5}
    return relucid.tune("net.onnx", "data.npz", **defaults | options), calls


def asked(trials):
    return {tuple(each.ask.keywords["input"]) for each in trials}


def four_times_as_quick(is_original, number, calls):
    return "unsat", 1 if is_original else 0.25


def test_a_quicker_network_is_chosen_and_confirmed_on_other_queries(monkeypatch):
    result, calls = scripted(monkeypatch, four_times_as_quick)
    confirmation = result.confirmation
    assert result.is_reduced and not result.was_cut_short
    assert (confirmation.speed_up, confirmation.median_speed_up, confirmation.interval) == (4, 4, (4, 4))
    assert asked(calls[-1]) == asked(calls[-3]) and not any(asked(calls[-1]) & asked(each) for each in calls[:-3])
    assert len(calls) - 4 < len(result.candidates) / 3  # most get no trial
    unseen = np.array(sorted(asked(calls[-1])))
    agreement = np.mean(run(onnx.load(result.network), unseen).argmax(axis=1) == run(MODEL, unseen).argmax(axis=1))
    assert confirmation.reduced.accuracy == pytest.approx(100 * agreement) and agreement >= 0.9
    assert any("pip install torch" in remark for remark in result.remarks)
    orders = [re.findall("prune-units|low-rank", each.description) for each in result.candidates]
    assert ["prune-units", "low-rank"] in orders and ["low-rank", "prune-units"] in orders


def one_fewer_certified(is_original, number, calls):
    if is_original:
        return "unsat", 1
    return "sat" if number == 0 else "unsat", 0.1


def hard_queries_become_attacks(is_original, number, calls):
    if number % 2:
        return "unsat", 0.1
    return ("unknown", 5) if is_original else ("sat", 0.1)


def quick_only_where_it_was_chosen(is_original, number, calls):
    return "unsat", 1 if is_original or asked(calls[-1]) != asked(calls[0]) else 0.1


def proved_only_by_a_long_search(is_original, number, calls):
    if not is_original:
        return "sat" if number == 0 else "unsat", 0.1
    return "unknown" if number == 0 and calls[-1][0].ask.keywords.get("limit", 5) < 5 else "unsat", 1


@pytest.mark.parametrize(
    ("answer", "objection"),
    [
        (one_fewer_certified, "its certified share falls"),
        (hard_queries_become_attacks, "it is quick only because it is easier to attack"),
        (quick_only_where_it_was_chosen, "on the unseen queries, it is not clearly quicker"),
        (proved_only_by_a_long_search, "on the unseen queries, its certified share falls"),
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
    options = "--data inputs.npy --max-accuracy-loss 5 --out here --threads 1 --work 1 --json"
    assert command(["tune", "<b>.onnx", *options.split()], 0) == 0
    result = json.loads(capsys.readouterr().out)
    original, chosen = result["original"], result["chosen"]
    assert sorted(each.name for each in Path("here").iterdir()) == ["report.html", "tuned.onnx"]
    assert (result["measure"], result["samples"], original["accuracy"]) == ("agreement", 30, 100)
    assert chosen["accuracy"] >= 95 and chosen["certified"] >= original["certified"] and result["epsilon"] > 0
    assert "&lt;b&gt;.onnx" in Path("here/report.html").read_text()


def test_every_kind_of_training_is_tried(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr("relucid.studies.tuner._LEAST_STEPS", 2)
    monkeypatch.setattr("relucid.studies.tuner._MOST_STEPS_PER_SAMPLE", 0.1)
    monkeypatch.setattr("relucid.studies.tuner._UNTRAINED", ("prune-units",))
    monkeypatch.setattr("relucid.studies.tuner._AMOUNTS", (0.5,))
    monkeypatch.setattr("relucid.reduction.stability._LAST_LOOKS", 2)
    result, _ = scripted(monkeypatch, four_times_as_quick, can_train=True, max_accuracy_loss=30, threads=1)
    methods = {name for each in result.candidates if each.size for name in re.findall("[a-z-]+", each.description)}
    assert methods >= {"stabilize", "distill", "dropout-train"}


def equally_quick(is_original, number, calls):
    return "unsat", 1


def test_a_limit_on_the_file_is_met_even_if_nothing_is_quicker(monkeypatch):
    model = perceptron(1, 4, 24, 200, 3)
    onnx.save(model, "net.onnx")
    np.savez("data.npz", x=INPUTS)
    monkeypatch.setattr("relucid.studies.tuner._AMOUNTS", (0.05,))
    result, _ = scripted(monkeypatch, equally_quick, max_size=model.ByteSize() // 3)
    assert result.network.stat().st_size == result.chosen.size <= model.ByteSize() // 3
    assert "quantize" in result.chosen.description

    result, _ = scripted(monkeypatch, equally_quick, max_latency=0.1)
    assert not result.is_reduced and "does not meet the limits: it takes too long to run" in " ".join(result.remarks)


def test_a_handful_of_queries_gives_counts_and_no_shares(monkeypatch, capsys):
    np.savez("data.npz", x=INPUTS[:50], y=LABELS[:50])
    result, _ = scripted(monkeypatch, one_fewer_certified, max_accuracy_loss=100, max_certified_loss=100)
    assert result.confirmation.reduced.certified is None and "from 10 of 10 to 9 of 10" in result.summary
    line = ["tune", "net.onnx", "--data", "data.npz", "--max-accuracy-loss", "9", "--epsilon", "0.1", "--out", "here"]
    assert command(line, time.monotonic()) == 0
    assert re.search(r"certified +10 of 10", capsys.readouterr().out)


def test_the_interval_covers_the_true_speed_up_and_the_median_ignores_hard_queries(monkeypatch):
    monkeypatch.setattr("relucid.studies.speed_ups._RESAMPLES", 400)
    random, covered = np.random.default_rng(0), 0
    for _ in range(20):
        low, high = confidence_interval(3 * random.exponential(size=60), random.exponential(size=60))
        covered += low < 3 < high < 2.5 * low
    assert covered >= 17 and confidence_interval([2] * 9, [1] * 9) is None
    assert median_speed_up([2, 2, 1000], [1, 1, 1]) == 2


def test_the_load_changes_no_choice(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr("relucid.studies.tuner._LEAST_STEPS", 5)
    monkeypatch.setattr("relucid.reduction.stability._LAST_LOOKS", 2)

    def choices():
        result = relucid.tune("net.onnx", "data.npz", max_accuracy_loss=10, work=1.5, query_timeout=0.5, threads=1)
        assert not result.was_cut_short and any("stabilize" in each.description for each in result.candidates)
        return result.model, result.epsilon, result.work, [(each.trial, each.objection) for each in result.candidates]

    quiet = choices()
    under_load(monkeypatch)
    assert choices() == quiet


def test_the_clock_only_cuts_the_search_short_and_that_is_said(monkeypatch):
    now = [0.0]

    def slowly(is_original, number, calls):
        now[0] += 1
        return four_times_as_quick(is_original, number, calls)

    monkeypatch.setattr("relucid.core.budget.time", SimpleNamespace(monotonic=lambda: now[0]))
    result, _ = scripted(monkeypatch, slowly, timeout=100)
    assert result.was_cut_short and "The clock cut the search short" in result.report.read_text()
    assert now[0] <= 100 and "The clock left time for only" in result.report.read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("net.onnx --max-accuracy-loss -1", "percentage points"),
        ("net.onnx --epsilon 0", "epsilon must be above 0"),
        ("net.onnx --query-timeout 500", "at most a fifth"),
        ("net.onnx --max-size 0", "must be above 0"),
        ("net.onnx --bits 9", "from 1 to 8"),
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
