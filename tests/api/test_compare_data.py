"""`compare --data`, against networks whose answers are known in closed form, and against onnxruntime."""

import json
import time
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from models import RELU, chain, dense, run, unit_box, vnnlib

import relucid
from relucid.cli import run as run_command
from relucid.formats.onnx.classes import class_metadata

SAMPLES = np.array([[0.1, 0.5], [0.47, 0.5], [0.53, 0.5], [0.58, 0.5], [0.9, 0.5]], np.float32)


def threshold_at(place):
    """Class 1 wins where x0 is above `place`. Its score is x0 - place, and the other is 0."""
    return chain([1, 2], dense(np.eye(2), np.ones(2)), RELU, dense([[0, 0], [1, 0]], [0, -1 - place]))


def verdicts(report):
    return [sample.result.verdict for sample in report.samples]


@pytest.mark.parametrize("attack", [True, False])
def test_top_classes_differ_just_where_the_noise_reaches_between_two_thresholds(attack):
    models = threshold_at(0.5), threshold_at(0.55)
    report = relucid.compare_dataset(*models, SAMPLES, 0.04, top_class=True, attack=attack, threads=1)
    assert verdicts(report) == ["unsat", "sat", "sat", "sat", "unsat"]
    assert (report.certified, report.attacked, report.undecided, report.differing) == (0.4, 0.6, 0, 0.2)
    for sample in report.samples[1:4]:
        point = sample.result.witness.inputs
        assert np.abs(point - SAMPLES[sample.index]).max() <= 0.04 + 1e-7
        assert run(models[0], point).argmax() != run(models[1], point).argmax()


def test_a_thin_slab_between_two_boundaries_is_found():
    models = threshold_at(0.5), threshold_at(0.50001)
    (sample,) = relucid.compare_dataset(*models, SAMPLES[1:2], 0.2, top_class=True, threads=1).samples
    assert 0.5 <= sample.result.witness.inputs[0, 0] <= 0.50002


def test_networks_that_change_class_together_agree():
    doubled = chain([1, 2], dense(np.eye(2), np.ones(2)), RELU, dense([[0, 0], [2, 0]], [0, -3]))
    options = {"top_class": True, "arithmetic": "real", "threads": 1}
    assert relucid.compare_dataset(threshold_at(0.5), doubled, SAMPLES, 0.1, **options).holds


def test_a_tolerance_needs_no_classes_and_goes_with_a_normalisation():
    models = [chain([1, 2], dense([[slope, 0]], [0])) for slope in (1, 1.1)]  # they differ by 0.1 (x0 - 0.2) / 0.5
    report = relucid.compare_dataset(*models, SAMPLES, 0.05, 0.07, mean=0.2, std=0.5, threads=1)
    assert verdicts(report) == ["unsat", "unsat", "sat", "sat", "sat"]
    assert [sample.differs for sample in report.samples] == [False, False, False, True, True]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(threshold_at(0.5), "a.onnx")
    onnx.save(threshold_at(0.55), "b.onnx")
    (tmp_path / "data.csv").write_text("label,x,y\n" + "".join(f"cat,{x},{y}\n" for x, y in SAMPLES))
    (tmp_path / "box.vnnlib").write_text(vnnlib(2, 2, *unit_box(2)))


def test_the_command_reports_shares_and_can_fail(files, capsys):
    command = "compare a.onnx b.onnx --data data.csv --epsilon 0.04 --top-class --threads 1"
    assert run_command(f"{command} --json --min-certified 0.4 --junit report.xml".split(), time.monotonic()) == 0
    answer = json.loads(capsys.readouterr().out)
    assert [answer[key] for key in ("certified", "attacked", "undecided", "differing")] == [0.4, 0.6, 0, 0.2]
    assert [sample["differs"] for sample in answer["samples"]] == [False, False, True, False, False]
    assert len(ElementTree.parse("report.xml").findall(".//failure")) == 3
    assert run_command(f"{command} --min-certified 0.5".split(), time.monotonic()) == 3
    assert capsys.readouterr().out.startswith("certified  40.0%  2 of 5")


def test_an_option_may_come_before_the_query(files, capsys):
    assert run_command(["compare", "a.onnx", "b.onnx", "--tolerance", "1", "box.vnnlib"], time.monotonic()) == 0
    assert capsys.readouterr().out == "unsat\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--top-class", "either a QUERY"),
        ("box.vnnlib --data data.csv --epsilon 0.1", "either a QUERY"),
        ("box.vnnlib --top-class --mean 0.5", "--mean does not go with a QUERY"),
        ("box.vnnlib --top-class --range 0 2", "--range does not go with a QUERY"),
        ("--data data.csv --top-class", "needs --epsilon"),
        ("--data data.csv --epsilon 0.1", "either --tolerance or --top-class"),
        ("--data data.csv --epsilon 0.1 --top-class --range 0 0.5", "sample 2"),
    ],
)
def test_what_does_not_go_together_is_refused(files, capsys, arguments, cause):
    assert run_command(f"compare a.onnx b.onnx {arguments}".split(), time.monotonic()) == 2
    assert cause in capsys.readouterr().err


def test_classes_in_different_orders_are_refused():
    def with_classes(*names):
        model = threshold_at(0.5)
        onnx.helper.set_model_props(model, class_metadata(names))
        return model

    pets = with_classes("cat", "dog")
    with pytest.raises(relucid.InputError, match="different orders"):
        relucid.compare_dataset(pets, with_classes("dog", "cat"), SAMPLES, 0.01, top_class=True, threads=1)
    renamed = with_classes("Katze", "Hund")
    assert relucid.compare_dataset(pets, renamed, SAMPLES, 0.01, top_class=True, threads=1).certified == 1
