"""Features files, their drafts, and tables whose columns are matched by name."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import EXAMPLES, call
from models import chain, dense

import relucid
from relucid.formats.features import features_text

STORED = Path(__file__).parents[1] / "stored" / "features" / "version-1.toml"
FEATURES = """version = 1
[features]
"size (cm)" = { range = [0, 2000.5] }
grade = { kind = "category", values = ["low", "high"] }
town = { kind = "one-hot", columns = ["town_north", "town_south"], baseline = "east" }
"""
HEADER = "size (cm),grade,town_north,town_south"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(chain([1, 4], dense([1, 1, 1, 1])), "sum.onnx")
    Path("features.toml").write_text(FEATURES)


def read(text, **options):
    """The last row of a table, as the network is given it."""
    Path("rows.csv").write_bytes(text.encode())
    options |= {"features": "features.toml", "vary": {"size (cm)": 1}, "max_change": 0.5}
    table = relucid.robust("sum.onnx", "rows.csv", **options).witness.table
    return [values[0] for values in table.features.values()]


@pytest.mark.parametrize(
    "text",
    [
        f"{HEADER}\n1200.5,1,0,1\n",
        "1200.5,1,0,1\n",
        "town_south,id,Grade,town_north,SIZE (cm),note\nTrue,a7,High,False,1200.5,\n",
        "town,grade,size (cm),label\nsouth,high,1200.5,yes\n",
        "\ufeffLoans of May\r\n\r\ngrade;size (cm);town\r\n-;cm;-\r\nhigh;1.200,5;south\r\n;;\r\n",
    ],
)
def test_columns_are_found_by_name(text):
    assert read(text) == [1200.5, "high", "south"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("size (cm),town\n1,south\n", "no column 'grade'"),
        ("a,b,c,d\n1,1,0,1\n", "none of the names in the features file"),
        (f"{HEADER},grade\n1,1,0,1,0\n", "several columns 'grade'"),
        (f"{HEADER}\n1,middle,0,1\n", "line 2: 'grade': 'middle' is none of its categories, low, high"),
        (f"{HEADER}\n1,2,0,1\n", "'grade' is 2, which is none of its categories"),
        (f"{HEADER}\n1,1,1,1\n", "'town' is 1 1, which is none"),
        (f"{HEADER}\n,1,0,1\n", "a value is missing"),
        (f"{HEADER}\nNA,NA,NA,NA\n1,1,0,1\n", "line 2"),
        ("size (cm),grade,town\nunknown,high,south\n1,high,south\n", "line 2"),
        (f"{HEADER}\n2001,1,0,1\n", "outside its range in the features file"),
        (f"{HEADER}\n1,5,1,0,1\n", "5 values and the header names 4"),
        (f"{HEADER}\n", "no row below its header"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(text, cause):
    with pytest.raises(relucid.InputError, match=cause):
        read(text)


def test_categories_that_differ_only_in_case_stay_apart():
    Path("features.toml").write_text(FEATURES.replace('"low", "high"', '"aa", "Aa"'))
    assert [read(f"{HEADER}\n1,{word},0,1")[1] for word in ("aa", "Aa")] == ["aa", "Aa"]


def test_values_by_name_in_python():
    rows = {"town": ["east", "north"], "grade": ["low", 1], "size (cm)": np.array([3, 4.5]), "other": [None, None]}
    report = relucid.robust_dataset("sum.onnx", rows, 1, features="features.toml", max_change=0.5, threads=1)
    originals = [[values[0] for values in each.result.witness.table.features.values()] for each in report.samples]
    assert originals == [[3, "low", "east"], [4.5, "high", "north"]]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("version = 1", "", "begins with version = 1"),
        ("version = 1", "version = 2", "this release reads version 1"),
        ("range", "rnage", "'rnage' means nothing here"),
        ("[0, 2000.5]", "[0, 2000,5]", "decimal points and not commas"),
        ("[0, 2000.5]", '["0", "1"]', "without quotes"),
        ("[0, 2000.5]", "[0, inf]", "is not a number"),
        ("[0, 2000.5]", "[0, 1e39]", "beyond the range of float32"),
        ("{ range", '{ kind = "integer", range', "must be whole"),
        ("{ range", '{ tolerance = "much", range', "a tolerance is a number"),
        ('"category"', "category", "line 4"),
        ('"high"', '"low"', "there twice"),
        ("town_south", "Grade", "2 features or columns are named 'grade'"),
        (', "town_south"', "", "3 columns, and the network has 4 inputs"),
    ],
)
def test_a_bad_features_file_is_refused_with_its_cause(old, new, cause):
    Path("features.toml").write_text(FEATURES.replace(old, new))
    status, _, said = call("fair sum.onnx --features features.toml --sensitive grade --max-change 1")
    assert status == 2 and cause in said and "features.toml" in said


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_features_file_from_windows(encoding):
    Path("saved.toml").write_bytes(FEATURES.replace("\n", "\r\n").encode(encoding))
    assert relucid.load_features("saved.toml") == relucid.load_features("features.toml")


def test_version_1_opens_whole_and_is_written_back():
    features = relucid.load_features(STORED)
    assert features.columns == ("age", "town_north", "größe (cm)", "plan", "sex", "grade", "town_south")
    assert [float(end) for end in features.lower + features.upper] == [
        18,
        0,
        0.5,
        -1,
        1,
        0,
        0,
        90,
        1,
        210,
        2.5,
        2,
        2,
        1,
    ]
    assert features.integers == (0, 1, 4, 5, 6)
    assert features.values(np.array([[20, 0, 1, 2.5, 2, 1, 0]], float)) == {
        "age": (20,), "größe (cm)": (1.0,), "plan": (2.5,), "sex": ("male",), "grade": ("B",), "town": ("east",)
    }  # fmt: skip
    tolerances = [each.tolerance and (each.tolerance.amount, each.tolerance.is_relative) for each in features.members]
    assert tolerances == [(2, False), (0.125, True), None, (None, False), None, None]
    Path("again.toml").write_text(features_text(features), encoding="utf-8")
    assert relucid.load_features("again.toml") == features


def test_a_draft_tells_the_kinds_apart():
    rows = [
        f"{i},{i},{i / 4},{i % 3 * 2},{'ba'[i % 2]},{i % 2 == 0},{i % 2 == 1},{i % 3 == 0},{i % 3 == 1},x"
        for i in range(20)
    ]
    rows[3] = rows[3].replace("0.75", "NA")
    Path("rows.csv").write_text("\n".join([',n,"a ""b""",code,word,s_f,s_m,t_a,t_b,Class', *rows]))
    assert call("features rows.csv --out new.toml")[0] == 0
    assert relucid.load_features("new.toml") == relucid.load_features(
        {
            "n": {"kind": "integer", "range": [0, 19]},
            'a "b"': {"range": [0, 4.75]},
            "code": {"kind": "category", "values": [0, 2, 4]},
            "word": {"kind": "category", "values": ["a", "b"]},
            "s": {"kind": "one-hot", "columns": ["s_f", "s_m"]},
            "t": {"kind": "one-hot", "columns": ["t_a", "t_b"], "baseline": "(none)"},
        }
    )
    assert call("features rows.csv")[1] == Path("new.toml").read_text()


def test_a_draft_keeps_a_category_that_is_named_none():
    Path("rows.csv").write_text("n,cover\n1,some\n2,none\n3,?\n4,NA\n5,full\n")
    assert 'values = { "?" = 0, full = 1, none = 2, some = 3 }' in call("features rows.csv")[1]


def test_an_exponent_of_many_digits_is_refused():
    Path("huge.toml").write_text(f"version = 1\n[features]\nsize = {{ range = [0, 1e{'9' * 20}] }}")
    with pytest.raises(relucid.InputError, match="beyond the range"):
        relucid.load_features("huge.toml")


def test_a_draft_never_replaces_a_file():
    status, _, said = call(["features", EXAMPLES / "loans.csv", "--out", "features.toml"])
    assert status == 2 and "not overwritten" in said and Path("features.toml").read_text() == FEATURES


def test_a_witness_is_a_table_with_what_changed():
    Path("rows.csv").write_text(f"{HEADER}\n3,0,0,0\n")
    line = "robust sum.onnx --features features.toml --input rows.csv --vary grade=any --max-change 0.5"
    assert [row.split() for row in call(line)[1].splitlines()] == [
        ["sat"],
        ["feature", "original", "witness", "change"],
        ["size", "(cm)", "3.0", "3.0"],
        ["grade", "low", "high", "changed"],
        ["town", "east", "east"],
        ["output", "original", "witness", "change"],
        ["Y_0", "3.0", "4.0", "+1"],
    ]
    assert json.loads(call(line + " --json")[1])["witness"]["table"] == {
        "headings": ["original", "witness"],
        "features": {"size (cm)": [3, 3], "grade": ["low", "high"], "town": ["east", "east"]},
        "outputs": {"Y_0": [3, 4]},
        "changed": ["grade"],
    }
