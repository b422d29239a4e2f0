"""RNE against the paper's table, and `study` against onnxruntime and networks whose boundary is known."""

import csv
import html.parser
import json
import multiprocessing
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import RELU, chain, dense, perceptron, run, unit_box, vnnlib

import relucid
from relucid import InputError
from relucid.api.workers import Workers
from relucid.cli import run as command
from relucid.studies.findings import spanning

pytestmark = pytest.mark.usefixtures("few_samples")

T = None
ORIGINAL = [95.402, 117.9088, 137.2168, 1433.9259, T, T, T, T, 80.9785, 70.0088, 60.004]
# Selevenko and Stroeva's accuracies and seconds, and RNE over all the columns of each row.
PAPER = [
    (92.89, [78.7034, 79.8195, 85.7101, 68.6157, T, T, T, T, 14.9456, 16.3949], 74.358),
    (84.11, [T, 11.504, 2.7505, 2.7423, T, T, T, T, 3.2105, 2.8661], -15.455),
    (58.58, [27.5538, 29.3362, 30.2423, 2.5213, T, T, T, T, 2.4174, 2.7054], 5.050),
    (92.84, [63.9976, 63.8171, 61.0345, 77.789, 197.4022, 2731.846, T, T, T, T, 11.2205], -50.297),
    (91.45, [58.0651, 67.9593, 64.4821, 152.1101, 645.7324, T, T, T, T, T, 131.313], -69.178),
    (92.96, [59.1461, 66.0422, 107.7267, 71.778, T, T, T, T, 83.8742, 16.7394, 15.3227], 69.162),
    (92.69, [67.7802, 70.8767, 69.3697, 73.0192, T, T, T, T, 14.6314, 14.5573, 16.7816], 64.819),
]
# Class 1 leads by 3 x0 + x1, so by at most 4. Without the weaker unit it leads by at most 3.
LEAD = chain([1, 2], dense(np.eye(2)), RELU, dense([[0, 0], [3, 1]]))
QUICK = {"methods": ["prune-weights"], "amounts": [0.5], "threads": 1, "timeout": 20}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(LEAD, "lead.onnx")


@pytest.fixture
def no_page(monkeypatch):
    """Drawing takes longer than these studies do."""
    monkeypatch.setattr("relucid.api.studies.study_page", lambda *_: b"")


def stored(folder="relucid-study"):
    with open(Path(folder, "results.csv"), newline="") as file:
        return list(csv.DictReader(file))


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(("accuracy", "seconds", "expected"), PAPER)
def test_rne_of_the_papers_table(accuracy, seconds, expected):
    value = relucid.rne(ORIGINAL[: len(seconds)], seconds, 95.03, accuracy, timeout=3600)
    assert value == pytest.approx(expected, abs=0.001)


def test_rne_floors_the_loss_at_one_sample():
    assert relucid.rne([3, 5], [1, 1], 90, 91, samples=200) == relucid.rne([3, 5], [1, 1], 90, 90, samples=200) == 6


@pytest.mark.parametrize("arguments", [([1], [1, 2], 9, 8), ([], [], 9, 8), ([T], [1], 9, 8), ([1], [1], 950, 8)])
def test_rne_refuses(arguments):
    with pytest.raises(InputError):
        relucid.rne(*arguments)


def test_a_delta_sweep_spans_the_boundary_and_reports_what_moves(capsys):
    name = "<img src=x onerror=f()>{{1}}.onnx"
    Path("lead.onnx").rename(name)
    options = "--methods prune-units,prune-units+quantize --amounts 0.5 --bits 8 --seeds 0 1 --threads 1 --json"
    assert command(["study", name, *options.split()], 0) == 0
    original, pruned, *_, quantized = json.loads(capsys.readouterr().out)["networks"]
    assert (quantized["bits"], quantized["seed"], quantized["decided"]) == (8, 1, 9)
    assert original["boundary"] == pytest.approx([4, 4], abs=0.02)
    rows = [row for row in stored() if row["kind"] == "query"]
    largest = run(onnx.load("relucid-study/models/prune-units_0.5_seed0.onnx"), [[1, 1]])[0] @ [-1, 1]
    assert largest < 3.9 and pruned["boundary"] == pytest.approx([largest] * 2, abs=0.02)
    for method, turn in (("original", 4), ("prune-units", largest)):
        own = [
            row
            for row in rows
            if row["method"] == method and row["seed"] != "1" and abs(float(row["value"]) - turn) > 0.01
        ]
        assert [row["verdict"] for row in own] == ["sat" if float(row["value"]) < turn else "unsat" for row in own]
        assert {row["verdict"] for row in own} == {"sat", "unsat"}
    assert pruned["flips"] >= sum(largest < float(row["value"]) < 4 for row in rows if row["method"] == "original") > 0
    assert max(int(row["runs"]) for row in rows) > 1
    page = Page("relucid-study/report.html")
    assert name in page.text and "says nothing about" in page.text and "class 1, delta 3.96" in page.text
    assert len(page.addresses) == 4 and all(each.startswith("data:image/svg") for each in page.addresses)
    assert not page.tags & {"script", "link", "iframe"}


def test_a_loose_bracket_gets_more_values_inside():
    assert spanning((10, 12), [0.5]) == [5, 11, 18]
    assert spanning((1, 16), [0.5]) == [0.5, 2, 4, 8, 24]


def test_an_epsilon_sweep_measures_accuracy_and_rne(no_page):
    model, inputs = perceptron(3, 3, 8, 3), np.random.default_rng(0).random((200, 3))
    labels = run(model, inputs).argmax(axis=1)
    labels[0] = (labels[0] + 1) % 3
    result = relucid.study(model, data=inputs, labels=labels, images=2, seeds=[0, 1], **QUICK | {"threads": None})
    original, pruned = result.scores  # the second seed gives nothing new
    reduced = onnx.load("relucid-study/models/prune-weights_0.5_seed0.onnx")
    assert (result.sweep, result.measure, original.variant.accuracy) == ("epsilon", "accuracy", 99.5)
    assert pruned.variant.accuracy == pytest.approx(100 * np.mean(run(reduced, inputs).argmax(axis=1) == labels))
    assert {row.topic.query for row in original.rows} == {"image 1", "image 2"}
    assert {row.timing.verdict for row in original.rows} == {"sat", "unsat"}
    for row in pruned.rows:
        index = int(row.topic.query.split()[1])
        assert (
            row.timing.verdict == relucid.robust(reduced, inputs[index], row.topic.value, label=labels[index]).verdict
        )
    loss = max(99.5 - pruned.variant.accuracy, 0.5)
    assert pruned.rne == pytest.approx((original.seconds - pruned.seconds) / len(pruned.rows) / loss)


def test_instances_of_a_regression_network():
    onnx.save(chain([1, 2], dense(np.eye(2)), RELU, dense([[3, 1]])), "sum.onnx")
    for name, level in (("=low.vnnlib", 3.9), ("high.vnnlib", 4.5)):
        Path(name).write_text(vnnlib(2, 1, *unit_box(2), f"(>= Y_0 {level})"))
    Path("instances.csv").write_text("sum.onnx,=low.vnnlib,9\nlead.onnx,absent.vnnlib,9\nsum.onnx,high.vnnlib,8\n")
    with pytest.raises(InputError, match="2 networks"):
        relucid.study(instances="instances.csv")
    result = relucid.study("sum.onnx", instances="instances.csv", methods=["prune-units"], amounts=[0.5], threads=1)
    assert result.measure == "agreement"
    assert [(row["query"], row["verdict"], row["timeout"]) for row in stored()] == [
        *(("'=low.vnnlib", "sat", "9.0"), ("high.vnnlib", "unsat", "8.0")),
        *(("'=low.vnnlib", "unsat", "9.0"), ("high.vnnlib", "unsat", "8.0")),
    ]
    Path("high.vnnlib").write_text(vnnlib(2, 1, *unit_box(2), "(>= Y_0 1)"))
    with pytest.raises(InputError, match="differs in queries"):
        relucid.study("sum.onnx", instances="instances.csv", methods=["prune-units"], amounts=[0.5])


def test_an_rlv_instance_is_asked_of_the_reduced_network_too(no_page):
    nodes = "Input x\nReLU a 0 1 x\nReLU b 0 1 x\nLinear y 0 3 a 1 b\nAssert <= 0 1 x\nAssert >= 1 1 x\n"
    Path("q.rlv").write_text(nodes + "Assert <= 3.9 1 y\n")
    Path("instances.csv").write_text(",q.rlv,9\n")
    result = relucid.study(instances="instances.csv", methods=["prune-units"], amounts=[0.5], threads=1)
    assert [row.timing.verdict for row in result.rows] == ["sat", "unsat"]


def test_quantized_activations_as_a_method_and_as_the_model():
    options = {"deltas": [3.5, 4.5], "threads": 1, "timeout": 20}
    made = relucid.study(LEAD, methods=["quantize"], bits=[8], activations="static", **options)
    quantized = "relucid-study/models/quantize_bits8_seed0.onnx"
    (alone,) = relucid.study(quantized, out="alone", **options).scores
    for score in (made.scores[1], alone):
        assert [row.timing.verdict for row in score.rows] == ["sat", "unsat"]
    with pytest.raises(InputError, match="quantized already"):
        relucid.study(quantized, methods=["dropout"])


def test_a_query_that_is_not_decided_counts_as_the_limit(no_page):
    model = perceptron(0, 40, 60, 60, 60, 2)
    result = relucid.study(model, deltas=[2.5], engine="branch", attack=False, **QUICK | {"timeout": 0.01})
    assert (result.scores[0].decided, result.scores[0].seconds) == (0, 0.01)


def test_one_set_of_processes_times_all_the_queries(no_page, monkeypatch):
    monkeypatch.setattr("relucid.api.options.available_cores", lambda: 2)
    monkeypatch.setattr("relucid.api.trials.Workers", partial(Workers, suits_caller=False))
    seen = set()
    options = QUICK | {"threads": 2, "on_status": lambda *_: seen.update(multiprocessing.active_children())}
    rows = relucid.study(LEAD, deltas=[1, 5], **options).scores[0].rows
    assert [row.timing.verdict for row in rows] == ["sat", "unsat"]
    assert len(seen) == 2 and not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("damage", "kept"),
    [
        (lambda content: content, 6),
        (lambda content: content[:-1], 6),
        (lambda content: content[:-2], 5),
        (lambda content: content.replace(b"\n", b",,\n"), 6),
        (lambda content: content[:-40] + "é".encode()[:1], 5),
        (lambda content: b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n\r\n"), 6),
        (lambda content: b"", 0),
    ],
)
def test_resuming(no_page, damage, kept):
    first = relucid.study("lead.onnx", deltas=[1, 5], **QUICK)
    first.results.write_bytes(damage(first.results.read_bytes()))
    second = relucid.study("lead.onnx", deltas=[1, 5], **QUICK)
    assert second.resumed == kept and second.rows[:kept] == first.rows[:kept]
    assert [row["verdict"] for row in stored()] == [row.timing.verdict for row in first.rows]


def test_more_amounts_extend_a_study_and_a_replaced_network_is_made_again(no_page):
    first = relucid.study("lead.onnx", deltas=[1, 5], **QUICK)
    reduced = Path("relucid-study/models/prune-weights_0.5_seed0.onnx")
    content = reduced.read_bytes()
    onnx.save(LEAD, reduced)
    assert relucid.study("lead.onnx", deltas=[1, 5], **QUICK | {"amounts": [0.5, 0.7]}).rows[:6] == first.rows
    assert len(stored()) == 9 and reduced.read_bytes() == content


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"network": chain([1, 2], dense(np.eye(2)), RELU, dense([[0, 0], [3, 2]]))}, "model"),
        ({"data": np.eye(2)}, "data"),
        ({"deltas": [2]}, "queries"),
        ({"engine": "planet"}, "engine"),
        ({"timeout": 19}, "timeout"),
        ({"refit": True}, "reduction"),
    ],
)
def test_another_study_is_not_mixed_in_or_lost(no_page, change, named):
    arguments = QUICK | {"network": "lead.onnx", "deltas": [1]}
    before = relucid.study(**arguments).results.read_bytes()
    with pytest.raises(InputError, match=f"differs in {named};"):
        relucid.study(**arguments | change)
    assert Path("relucid-study/results.csv").read_bytes() == before
    assert relucid.study(**arguments | change, restart=True).resumed == 0 and len(stored()) == 4


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b",2\n", b",3\n", "version 3"),
        (b"\n", b",note\n", "cells outside a study's columns"),
        (b",2\n", b",2,note\n", "cells outside a study's columns"),
        (b",", b";", "separated by commas"),
        (b",sat,", b",sat,x", "line 3 is damaged"),
        (b",sat,", b",sat,-", "line 3 is damaged"),
        (b",sat,", b",so,", "line 3 is damaged"),
    ],
)
def test_a_results_file_that_cannot_be_read_is_left_alone(no_page, old, new, message):
    path = relucid.study("lead.onnx", deltas=[1], **QUICK).results
    path.write_bytes(content := path.read_bytes().replace(old, new))
    with pytest.raises(InputError, match=message):
        relucid.study("lead.onnx", deltas=[1], **QUICK)
    assert path.read_bytes() == content


def test_a_note_on_a_last_row_with_no_line_end_is_not_erased(no_page):
    path = relucid.study("lead.onnx", deltas=[1], **QUICK).results
    path.write_bytes(content := path.read_bytes().removesuffix(b"\n") + b",note")
    with pytest.raises(InputError, match="cells outside a study's columns"):
        relucid.study("lead.onnx", deltas=[1], **QUICK)
    assert path.read_bytes() == content


def test_the_bundled_study_resumes_after_a_kill(no_page):
    arguments = ["study", "--methods", "dropout", "--amounts", "0.5", "--deltas", "1,900", "--timeout", "0.25"]
    with subprocess.Popen([sys.executable, "-m", "relucid", *arguments], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (Path("relucid-study/results.csv").exists() and stored()):
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    saved = stored()
    assert command(arguments, 0) == 0
    assert saved and stored()[: len(saved)] == saved and len(stored()) == 6
    assert saved[0]["accuracy"] == "94.25"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--methods shrink", "the method is one of"),
        ("--amounts 10", "write 10% as 0.1"),
        ("--methods quantize --bits 9", "from 1 to 8"),
        ("--bits 4", "go with the method quantize"),
        ("--deltas 1 --epsilons 0.1", "one family"),
        ("--deltas nan", "finite"),
        ("--sweep epsilon", "needs images"),
        ("--class 2", "not one of the network's classes"),
        ("--timeout 0", "above 0"),
        ("--out lead.onnx", "cannot be made"),
    ],
)
def test_bad_input_is_refused_before_any_work(capsys, options, message):
    assert command(["study", "lead.onnx", *options.split()], 0) == 2
    assert message in capsys.readouterr().err and not Path("relucid-study").exists()
