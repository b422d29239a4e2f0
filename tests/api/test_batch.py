"""A batch goes on past a row that fails, and resumes with no stale answer."""

import csv
import os
import subprocess
import sys
import time
from dataclasses import asdict
from fractions import Fraction
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from models import chain, dense, unit_box, vnnlib

import relucid
from relucid.api import batch as module
from relucid.core.result import Assignment, Result, Witness
from relucid.formats.finished import Finished
from relucid.formats.instances import read_instances


def save_model(factor):
    """y = factor x, with the weight in a file of its own, so that the model's file is the same for any factor."""
    Path("weights").unlink(missing_ok=True)
    onnx.save(
        chain([1, 1], dense(factor)), "net.onnx", save_as_external_data=True, location="weights", size_threshold=0
    )


def save_query(name, level):
    Path(f"{name}.vnnlib").write_text(vnnlib(1, 1, *unit_box(1), f"(>= Y_0 {level})"))


def save_rows(names, timeout=20):
    Path("instances.csv").write_text("".join(f"net.onnx,{name}.vnnlib,{timeout}\n" for name in names))


@pytest.fixture(autouse=True)
def suite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(1)
    for name, level in zip("abc", (0.5, 1.5, 2.5), strict=True):
        save_query(name, level)
    save_rows("abc")


def run(**options):
    rows = relucid.batch("instances.csv", "out.csv", **{"threads": 1} | options)
    with open("out.csv") as file:
        assert [row["verdict"] for row in csv.DictReader(file)] == [row.verdict for row in rows]
    return rows


def outline(rows):
    """Capitals are for rows that were taken over."""
    return " ".join(row.verdict.upper() if row.is_resumed else row.verdict for row in rows)


def cut_short():
    rows = []

    def on_row(row, _):
        rows.append(row)
        if len(rows) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(on_row=on_row)
    return rows


def before_deciding(monkeypatch, name, action):
    decision = module.decision

    def patched(network, formula, query, *rest):
        if query.stem == name:
            action()
        return decision(network, formula, query, *rest)

    monkeypatch.setattr(module, "decision", patched)


def test_any_exception_is_one_rows_error(monkeypatch):
    before_deciding(monkeypatch, "b", lambda: 1 / 0)
    rows = run()
    assert outline(rows) == "sat error unsat" and "ZeroDivisionError" in rows[1].reason


def test_a_row_that_kills_its_process_loses_no_other(monkeypatch):
    class Fatal(module._RowRunner):
        def __call__(self, question, options):
            if question.query.stem == "b":
                psutil.Process().kill()
            return super().__call__(question, options)

    monkeypatch.setattr("relucid.api.options.available_cores", lambda: 2)
    monkeypatch.setattr(module, "_SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(module, "_RowRunner", Fatal)
    save_rows("abcac")
    rows = run(threads=2, engine="planet")
    assert outline(rows) == "sat error unsat sat unsat" and "died" in rows[1].reason


def test_resuming_keeps_times_and_witnesses_and_leaves_nothing_behind():
    first = cut_short()
    with open("out.csv", "a") as file:
        file.write("net.onnx,c.vnnlib,sat")
    rows = run()
    assert outline(rows) == "SAT UNSAT unsat"
    np.testing.assert_equal([asdict(row.result) for row in rows[:2]], [asdict(row.result) for row in first])
    assert not list(Path().glob(".*")) and outline(run()) == "sat unsat unsat"


def damage_answers():
    for path in Path(".out.csv.resume").iterdir():
        path.write_bytes(path.read_bytes()[:40])


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda: save_model(2), "sat sat unsat"),
        (lambda: save_query("b", 0.7), "SAT sat unsat"),
        (lambda: save_rows("cba"), "unsat UNSAT SAT"),
        (lambda: save_rows("abc", timeout=30), "sat unsat unsat"),
        (lambda: {"arithmetic": "float32"}, "sat unsat unsat"),
        (lambda: os.remove("a.vnnlib"), "error UNSAT unsat"),
        (lambda: os.remove("out.csv"), "sat unsat unsat"),
        (damage_answers, "sat unsat unsat"),
    ],
)
def test_only_the_very_same_question_is_taken_over(change, expected):
    cut_short()
    assert outline(run(**change() or {})) == expected


def test_an_answer_is_not_kept_if_its_file_changed_during_the_run(monkeypatch):
    with monkeypatch.context() as patch:
        before_deciding(patch, "a", lambda: save_query("b", 0.25))
        assert outline(cut_short()) == "sat sat"
    save_query("b", 1.5)
    assert outline(run()) == "SAT unsat unsat"


def keep(key, result):
    finished = Finished("out.csv")
    finished.begin()
    finished.put(key, result)


def test_a_row_that_crashed_the_caller_goes_to_a_worker_next_time():
    script = (  # only the caller has this patch
        "import os, relucid.api.batch as b, relucid.api.options as o; o.available_cores = lambda: 2\n"
        "b.decision = lambda *_: os._exit(9)\n"
        "b.batch('instances.csv', 'out.csv', engine='planet')"
    )
    assert [subprocess.run([sys.executable, "-c", script]).returncode for _ in range(2)] == [9, 0]


def test_every_kind_of_witness_reads_back():
    values, exact = np.array([[0.1, np.inf]], np.float16), (Fraction(1, 3), Fraction(10**5000))
    witness = Witness(values, values[0], "real", exact, ("fused",), {"ratio": Assignment("real", values, exact)})
    Path("out.csv").touch()
    keep("key", Result("sat", "", 1.0, witness, statistics={"boxes": np.int64(3)}))
    read = Finished("out.csv").get("key")
    assert read.witness.inputs.dtype == np.float16 and read.statistics == {"boxes": 3}
    np.testing.assert_equal(asdict(read.witness), asdict(witness))


def test_a_long_answer_reads_back_and_so_does_one_after_a_line_that_was_cut_short():
    values = np.random.default_rng(0).random(20_000)
    Path("out.csv").touch()
    keep("long", Result("sat", "", 1.0, Witness(values, values[:1], "float64")))
    with open(".out.csv.resume/answers.csv", "a") as file:
        file.write('cut,3,"{""verd')
    keep("next", Result("unsat", "", 2.0))
    finished = Finished("out.csv")
    assert (finished.get("long").witness.inputs == values).all()
    assert finished.get("cut") is None and finished.get("next").seconds == 2


@pytest.mark.parametrize(
    "answer",
    ['{"ratio": ["0x1", "0x0"]}', "[" * 5000, '{"verdict": "unsa", "reason": "", "seconds": 1, "witness": null}'],
    ids=["ratio", "nesting", "verdict"],
)
def test_a_damaged_answer_is_not_kept(answer):
    Path("out.csv").touch()
    Path(".out.csv.resume").mkdir()
    Path(".out.csv.resume/key.v2.json").write_text(answer)
    assert Finished("out.csv").get("key") is None


def test_rows_behind_a_slow_one_survive_a_kill():
    def saved():
        journal = Path(".out.csv.resume/answers.csv")
        return journal.read_text().count("\n") - 1 if journal.exists() else 0

    script = (  # the caller takes the first row
        "import time, relucid.api.batch as b, relucid.api.options as o; o.available_cores = lambda: 2\n"
        "b.decision = lambda *_: time.sleep(99)\n"
        "b.batch('instances.csv', 'out.csv')"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as child:
        while saved() < 2 and child.poll() is None:
            time.sleep(0.05)
        child.kill()
    assert outline(run()) == "sat UNSAT UNSAT"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "modèle.onnx,a.vnnlib,0.5\n,b.rlv,10\n",
        "modèle.onnx;a.vnnlib;0,5\r\n;b.rlv;10\r\n",
        "Our suite\n\nnetwork\tproperty\ttimeout\nmodèle.onnx\ta.vnnlib\t0,5\n\tb.rlv\t10\n",
    ],
    ids=["commas", "semicolons", "tabs under a title"],
)
def test_instances_as_spreadsheets_save_them(text, encoding):
    Path("rows.csv").write_bytes(text.encode(encoding))
    rows = [(each.network, each.property, each.timeout) for each in read_instances("rows.csv")]
    assert rows == [("modèle.onnx", "a.vnnlib", 0.5), ("", "b.rlv", 10)]
