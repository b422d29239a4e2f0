"""A check that fails is noticed: in Python, by the exit status, in a JUnit report and in a summary."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from commands import EXAMPLES, call
from models import chain, dense

import relucid
from relucid.core.errors import Undecided
from relucid.formats.junit import Case, junit_report

TIPPING = chain([1, 1], dense([[0], [1]], [0.5, 0]))  # class 1 wins from 0.5 up
HOLDS = "verify brakes_in_time.vnnlib --network braking.onnx"
FAILS = "verify never_brakes_early.vnnlib --network braking.onnx"
DATA = "robust net.onnx --data data.npy --epsilon 0.1 --threads 1"
BATCH = "batch rows.csv --out results.csv --threads 1"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch, few_samples):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    onnx.save(TIPPING, "net.onnx")
    np.save("data.npy", [[0.1], [0.45], [0.9], [0.8], [0.2]])
    np.save("one.npy", [0.45])
    Path("q.rlv").write_text("Input x\nAssert <= 0 1 x\nAssert >= 1 1 x\n")
    rows = ["braking.onnx,brakes_in_time.vnnlib", "braking.onnx,never_brakes_early.vnnlib", "braking.onnx,<a&>.vnnlib"]
    Path("rows.csv").write_text("\n".join(rows))


def give_up(monkeypatch, cause):
    def drive(*_):
        raise cause

    monkeypatch.setattr("relucid.search.solve.Job.drive", drive)


def outcomes():
    """The totals of report.xml, and for each test its name and what became of it."""
    suite = ElementTree.parse("report.xml").find("testsuite")
    totals = [int(suite.get(name)) for name in ("tests", "failures", "errors")]
    return totals, {case.get("name"): case[0].tag for case in suite.iter("testcase")}


def test_holds():
    results = [relucid.robust(TIPPING, [0.45], epsilon) for epsilon in (0.01, 0.1)]
    results += [relucid.Result(verdict, "", 0.0) for verdict in ("unknown", "timed-out")]
    assert [result.holds for result in results] == [True, False, None, None]
    assert [row.holds for row in relucid.batch("rows.csv", threads=1)] == [True, False, None]


def test_a_data_set_holds_only_if_every_sample_does(monkeypatch):
    assert [relucid.robust_dataset(TIPPING, "data.npy", e, threads=1).holds for e in (0.01, 0.1)] == [True, False]
    give_up(monkeypatch, Undecided("a doubt"))
    assert relucid.robust_dataset(TIPPING, "data.npy", 0.01, threads=1).holds is None


def test_no_answer_is_true_or_false():
    report = relucid.robust_dataset(TIPPING, "data.npy", 0.1, threads=1)
    for answer in (report, report.samples[0], report.samples[0].result, relucid.batch("rows.csv", threads=1)[0]):
        with pytest.raises(TypeError, match=r"\.holds"):
            bool(answer)
    with pytest.raises(TypeError, match=r"\.lower"):
        bool(relucid.radius(TIPPING, [0.1]))


@pytest.mark.parametrize(
    ("line", "verdict"),
    [
        (HOLDS, "unsat"),
        (FAILS, "sat"),
        (f"{HOLDS} --timeout 0", "timed-out"),
        ("robust net.onnx --input one.npy --epsilon 0.1", "sat"),
        ("robust net.onnx --data data.npy --epsilon 0.01 --threads 1", "unsat"),
        (DATA, "mixed"),
        ("reach net.onnx --class 1 --margin 0.6", "unsat"),
        ("compare braking.onnx braking.onnx brakes_in_time.vnnlib --tolerance 0.1", "unsat"),
        ("planet q.rlv", "sat"),
        (BATCH, "mixed"),
    ],
)
def test_expect(line, verdict):
    assert call(line)[0] == 0
    for expected in ("sat", "unsat"):
        status, _, err = call(f"{line} --expect {expected} --junit report.xml")
        is_met = expected == verdict
        assert (status, f"check failed: expected {expected}" in err) == ((0, False) if is_met else (3, True))
        assert (outcomes()[0][1:] == [0, 0]) == is_met


def test_a_certificate_of_the_wrong_verdict():
    call(f"{FAILS} --certificate proof")
    line = FAILS.replace("verify", "check proof")
    assert [call(f"{line} {more}")[0] for more in ("", "--expect sat", "--expect unsat")] == [0, 0, 3]


@pytest.mark.parametrize(("share", "status"), [("0", 0), ("0.8", 0), ("80%", 0), ("0.81", 3), ("1", 3)])
def test_min_certified(share, status):
    ended, out, err = call(f"{DATA} --min-certified {share} --json")
    assert (ended, json.loads(out)["certified"], "4 of 5 samples are certified" in err) == (status, 0.8, status == 3)


def test_junit_reports_samples_and_rows(monkeypatch):
    assert call(f"{DATA} --junit report.xml")[0] == 0
    assert outcomes() == ([5, 1, 0], {f"sample {i}": "failure" if i == 1 else "system-out" for i in range(5)})
    assert call(f"{BATCH} --junit report.xml")[0] == 0
    totals, cases = outcomes()
    assert (totals, list(cases.values())) == ([3, 1, 1], ["system-out", "failure", "error"])
    assert "row 3: braking.onnx <a&>.vnnlib" in cases
    give_up(monkeypatch, Undecided("a doubt"))
    call(f"{DATA} --junit report.xml")
    assert outcomes()[0] == [5, 5, 0] and "a doubt" in Path("report.xml").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("reach net.onnx --class 1 --expect unsat", "give --margin"),
        ("compare braking.onnx braking.onnx brakes_in_time.vnnlib --junit report.xml", "give --tolerance"),
        ("planet q.rlv --smtlib --expect sat", "a translation"),
        ("robust net.onnx --input one.npy --epsilon 0.1 --min-certified 1", "--min-certified does not go with --input"),
        (f"{DATA} --min-certified 95", "not a share from 0 to 1"),
        (f"{DATA} --min-certified nan", "not a share from 0 to 1"),
        (f"{DATA} --junit data.npy", "one of the inputs"),
        (f"{DATA} --junit nowhere/report.xml", "in a folder that exists"),
        (f"{BATCH} --junit braking.onnx", "one of the inputs"),
        (f"{BATCH} --junit results.csv", "name the same file"),
    ],
)
def test_refusals(line, message):
    status, _, err = call(line)
    assert status == (1 if line.startswith("planet") else 2) and message in err


def test_any_text_stays_text_in_a_report():
    report = junit_report("suite", [Case("a\1\udcff", "sat", 0.0, '"<b>&')], "unsat", {})
    case = ElementTree.fromstring(report).find(".//testcase")
    assert (case.get("name"), case[0].get("message")) == ("a\\x01\\udcff", 'sat: "<b>&')


def test_closed_output_does_not_pass_a_check(monkeypatch):
    def closed(*_, **__):
        raise BrokenPipeError

    call(f"{FAILS} --certificate proof")
    for module in ("shared", "certificates"):
        monkeypatch.setattr(f"relucid.cli.{module}.print", closed, raising=False)
    lines = FAILS, f"{HOLDS} --expect unsat", f"{FAILS} --expect unsat", f"{BATCH} --expect unsat"
    assert [call(line)[0] for line in lines] == [0, 0, 3, 3]
    assert call(HOLDS.replace("verify", "check proof"))[0] == 1


def test_a_summary_says_what_each_verdict_would():
    relucid.reduce(TIPPING, "prune-weights", amount=0, out="net.onnx")
    single = relucid.robust("net.onnx", [0.1], 0.1).reason
    _, _, err = call(DATA)
    assert f"4 unsat: Robust: no input within epsilon takes the lead from its class,{single.partition(',')[2]}" in err
    assert "1 sat: Not robust" in err and "float32" in single and "reduced network" in single
    report = json.loads(call(f"{DATA} --json")[1])
    assert report["arithmetic"] == report["samples"][0]["arithmetic"] == "float32"
    assert report["samples"][0]["reason"] == single and report["samples"][1]["witness"]["X"][0] >= 0.5
    assert f"1 unsat: {call(HOLDS)[2]}" in call(BATCH)[2]


STUDY = "study net.onnx --methods prune-weights --amounts 0 --deltas 0.4 0.6 0.7 --threads 1 --timeout 20"


def test_a_study_says_what_each_verdict_would_even_when_resumed():
    for _ in range(2):
        err = call(STUDY)[2]
        assert err.count("2 unsat: Unreachable: no input makes class 1 lead by delta, over the real numbers") == 2
        assert "float32" in err and "about a reduced network" in err
        assert "2 unsat: Unreachable" in Path("relucid-study/report.html").read_text()


@pytest.mark.parametrize("line", [DATA, BATCH, STUDY])
def test_a_summary_says_why_it_does_not_know(line, monkeypatch):
    give_up(monkeypatch, Undecided("a particular doubt"))
    assert "unknown: It is not known whether" in (err := call(line)[2]) and "a particular doubt" in err


@pytest.mark.parametrize(("line", "status"), [(HOLDS, 1), (DATA, 1), (BATCH, 0)])
def test_an_internal_failure_shows_its_traceback_on_request(line, status, monkeypatch):
    give_up(monkeypatch, ZeroDivisionError("a fault"))
    ended, _, err = call(line)
    assert (ended, "a fault" in err, "Traceback" in err) == (status, True, False)
    for asked in (f"{line} --traceback", f"--traceback {line}"):
        assert ", in drive\n" in call(asked)[2]
