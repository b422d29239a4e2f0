"""`robust`, `radius` and `fair` on tables, against running every valid row."""

import itertools
import json
import runpy

import numpy as np
import onnx
import pytest
from commands import EXAMPLES, call
from models import RELU, chain, dense, learnt, node, perceptron, run, shaped

import relucid
from relucid import X
from relucid.formats.features import features_text
from relucid.search import heuristics

FEATURES = {
    "age": {"kind": "integer", "range": [-4, 4]},
    "plan": {"kind": "category", "values": [-1, 0.1, 2]},
    "town": {"kind": "one-hot", "columns": ["north", "south"], "baseline": "east"},
}
TOWNS = [[1, 0], [0, 1], [0, 0]]
ROWS = np.array([[*pair, *town] for pair in itertools.product(range(-4, 5), [-1, 0.1, 2]) for town in TOWNS], "f")
COLUMNS = {"age": [0], "plan": [1], "town": [2, 3]}
ONE_CORE = {"threads": 1, "timeout": 60}


def is_among(row, rows):
    return (rows == row.ravel()).all(axis=1).any()


def largest_change(outputs, rows, columns):
    """Between two rows that differ only in these columns."""
    others = np.delete(rows, columns, axis=1)
    are_twins = (others[:, None] == others).all(axis=2)
    return float(np.abs(outputs[:, None] - outputs)[are_twins].max())


@pytest.mark.parametrize(("seed", "attack"), [(0, True), (1, False)])
def test_a_regressor_moves_as_far_as_the_rows_within_the_tolerances_say(seed, attack):
    model, centre = perceptron(seed, 4, 8, 1), np.array([2, 0.1, 0, 0], "f")
    near = ROWS[(np.abs(ROWS[:, 0] - 2) <= 1) & (ROWS[:, 1] < 2)]
    truth = float(np.abs(run(model, near) - run(model, [centre])).max())
    options = {"features": FEATURES, "vary": {"age": "90%", "plan": 1.5, "town": "any"}, "attack": attack, **ONE_CORE}
    assert relucid.robust(model, centre, max_change=truth + 1e-3, **options).verdict == "unsat"
    witness = relucid.robust(model, centre, max_change=truth - 1e-3, **options).witness
    assert is_among(witness.inputs, near) and np.array_equal(run(model, [witness.inputs]), witness.outputs)


def test_a_radius_is_a_multiple_of_the_tolerances():
    """The output is 10 * age + size, so it has moved by over 25 once the age has by 3, at 1.5 times its tolerance."""
    features = {
        "age": {"kind": "integer", "range": [0, 99], "tolerance": 2},
        "size": {"range": [0, 9], "tolerance": "10%"},
    }
    bracket = relucid.radius(chain([1, 2], dense([10, 1])), [40, 5], features=features, max_change=25, tolerance=0.01)
    assert 1.48 < bracket.lower < 1.5 <= bracket.upper < 1.52 and abs(bracket.witness.inputs[0, 0] - 40) == 3


def test_a_free_category_can_leave_no_radius_safe():
    model, vary = chain([1, 4], dense([0, 0, 9, 0])), {"age": 1, "town": "any"}
    bracket = relucid.radius(model, [0, 2, 0, 0], features=FEATURES, vary=vary, max_change=1)
    assert bracket.upper == 0 and "itself" not in bracket.reason and bracket.witness.table.changed == ("town",)


def test_over_data_with_shuffled_columns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, chosen = perceptron(5, 4, 8, 2), ROWS[::9]
    classes = run(model, ROWS).argmax(axis=1)
    onnx.save(model, "net.onnx")
    lines = [f"{row[3]},{row[1]!s},{label},{row[0]},{row[2]}" for row, label in zip(chosen, classes[::9], strict=True)]
    (tmp_path / "rows.csv").write_text("\n".join(["south,plan,label,age,north", *lines]))
    (tmp_path / "f.toml").write_text(features_text(relucid.load_features(FEATURES)))
    gaps = [
        np.abs(ROWS[:, 0] - row[0]).min(initial=np.inf, where=(ROWS[:, 1:] == row[1:]).all(axis=1) & (classes != label))
        for row, label in zip(chosen, classes[::9], strict=True)
    ]
    line = "net.onnx --features f.toml --data rows.csv --threads 1 --json --vary"
    report = json.loads(call(f"robust {line} age=2")[1])
    assert [each["verdict"] for each in report["samples"]] == ["sat" if gap <= 2 else "unsat" for gap in gaps]
    assert 0 < report["certified"] < 1
    radii = json.loads(call(f"radius {line} age=1 --tolerance 0.4 --limit 4")[1])["samples"]
    for each, gap in zip(radii, gaps[:4], strict=True):
        assert each["upper"] is None if gap == np.inf else each["lower"] < gap <= each["upper"] <= each["lower"] + 0.4


@pytest.mark.parametrize("sensitive", [["age"], ["town"], ["plan", "town"]])
def test_fair_against_every_pair(sensitive):
    model, columns = perceptron(2, 4, 6, 1), [column for name in sensitive for column in COLUMNS[name]]
    truth = largest_change(run(model, ROWS)[:, 0], ROWS, columns)
    assert relucid.fair(model, FEATURES, sensitive, truth + 1e-2, attack=False, **ONE_CORE).verdict == "unsat"
    witness = relucid.fair(model, FEATURES, sensitive, truth - 1e-3, **ONE_CORE).witness
    assert all(is_among(row, ROWS) for row in witness.inputs) and set(witness.table.changed) <= set(sensitive)
    assert np.array_equal(run(model, witness.inputs), witness.outputs) and np.ptp(witness.outputs) > truth - 1e-3


@pytest.mark.parametrize(("weight", "verdict"), [(0.4, "unsat"), (0.6, "sat")])
def test_a_class_changes_only_if_the_step_between_two_ages_allows(weight, verdict):
    """The lead is age + 0.5 + weight * north, which a real age could bring to zero for any weight."""
    model = chain([1, 4], dense([[1, 0, weight, 0], [0, 0, 0, 0]], [0.5, 0]))
    result = relucid.fair(model, FEATURES, "town", **ONE_CORE)
    assert result.verdict == verdict
    assert verdict == "unsat" or result.witness.table.features["age"] == (-1, -1)


@pytest.mark.parametrize(("weight", "holds"), [(0, True), (1e-3, False)])
def test_a_feature_that_no_weight_reads_is_fair(weight, holds):
    model = chain([1, 2], dense([[1, weight], [-1, 0]]), RELU, dense(np.eye(2)))
    assert relucid.fair(model, relucid.box([-1, -1], [1, 1]), 1, **ONE_CORE).holds is holds


def test_both_rows_are_in_a_querys_region():
    model, region = chain([1, 2], dense([1, 0])), relucid.box([0, 0], [4, 1]) & (X[0] <= X[1] + 1) & (X[0] >= X[1])
    assert relucid.fair(model, region, "X_0", 1.01, **ONE_CORE).holds
    first, second = relucid.fair(model, region, 0, 0.9, **ONE_CORE).witness.inputs
    assert first[1] == second[1] and all(row[1] <= row[0] <= row[1] + 1 for row in (first, second))


def test_categories_that_the_model_encodes_itself(monkeypatch):
    monkeypatch.setattr(heuristics, "LEAST_PARTS_OF_A_COVER", 2)
    codes, random = [0, 1, 3, 7], np.random.default_rng(0)
    steps = []
    for column in range(3):
        steps.append(node("Gather", np.array([column]), source="X", axis=1))
        steps += [learnt("OneHotEncoder", cats_int64s=codes, zeros=0), shaped(1, 4, name=f"hot{column}")]
    layers = dense(random.normal(size=(5, 12))), RELU, dense(random.normal(size=5))
    model = chain([1, 3], *steps, node("Concat", "hot0", "hot1", axis=1), *layers)
    features = {name: {"kind": "category", "values": codes} for name in "abc"}
    rows = np.array(list(itertools.product(codes, repeat=3)), "f")
    truth = largest_change(run(model, rows)[:, 0], rows, [1])
    assert relucid.fair(model, features, "b", truth + 1e-3, **ONE_CORE).holds
    assert all(
        is_among(row, rows) for row in relucid.fair(model, features, "b", truth - 1e-3, **ONE_CORE).witness.inputs
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "no feature may change"),
        ({"vary": {"height": 1}}, "there is no feature 'height'; the features are age, plan, town"),
        ({"vary": {"north": "any"}}, "a column of the one-hot group 'town'"),
        ({"vary": {"town": 1}}, "can only be any"),
        ({"vary": {"age": -1}}, "must not be negative"),
        ({"vary": 1, "epsilon": 1}, "give one of them"),
        ({"vary": 1, "norm": 2}, "--norm does not go with --features"),
        ({"vary": 1, "max_change": None}, "--max-change for a regressor"),
        ({"vary": 1, "features": None}, "needs a features file"),
        ({"vary": 1, "input": [0.5, 2, 0, 0]}, "the features file says that it is an integer"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(relucid.InputError, match=cause):
        relucid.robust(perceptron(0, 4, 1), **{"input": ROWS[0], "features": FEATURES, "max_change": 1} | options)


def test_the_example_and_its_command():
    loans = runpy.run_path(EXAMPLES / "tables.py")
    assert [loans[name].holds for name in ("steady", "by_sex", "by_region", "slight")] == [True, True, False, True]
    assert 10 < loans["room"].lower < loans["room"].upper < 100
    line = ["fair", EXAMPLES / "loans.onnx", "--features", EXAMPLES / "loans.toml", "--expect", "unsat", "--sensitive"]
    assert [call([*line, name])[0] for name in ("sex", "region", "height")] == [0, 3, 2]
