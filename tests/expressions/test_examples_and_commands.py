"""The commands `maximize` and `minimize`, the picture of a loop, and the examples."""

import itertools
import json
import runpy

import numpy as np
import onnx
import pytest
from commands import EXAMPLES, call
from matplotlib.path import Path
from models import perceptron, run, unit_box, vnnlib

import relucid
from relucid.api.paths import tube_of
from relucid.core.budget import Budget
from relucid.expressions.program import Program

MODEL = perceptron(5, 4, 8, 2)
FEATURES = """version = 1
[features]
age = { kind = "integer", range = [-3, 3] }
plan = { kind = "category", values = [-1, 0, 2] }
town = { kind = "one-hot", columns = ["north", "south"] }
"""
ROWS = np.array([[*pair, *town] for pair in itertools.product(range(-3, 4), [-1, 0, 2]) for town in np.eye(2)])


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "net.onnx")
    (tmp_path / "features.toml").write_text(FEATURES)
    (tmp_path / "box.vnnlib").write_text(vnnlib(4, 2, *unit_box(4), "(<= X_0 X_1)", "(>= Y_0 1000)"))


@pytest.mark.parametrize(("command", "best", "end"), [("maximize", np.max, "lower"), ("minimize", np.min, "upper")])
def test_over_features_against_every_row(files, command, best, end):
    line = [command, "net.onnx", "--features", "features.toml", "--output", "y_0 - 0.5*Y[1]"]
    answer, truth = json.loads(call([*line, "--json", "--tolerance", 0.001])[1]), best(run(MODEL, ROWS) @ [1, -0.5])
    assert answer["lower"] - 1e-9 <= truth <= answer["upper"] + 1e-9 <= answer["lower"] + 0.0011
    assert np.dot(answer["witness"]["Y"], [1, -0.5]) == pytest.approx(answer[end])
    assert list(answer["witness"]["table"]["features"]) == ["age", "plan", "town"]
    statuses = [call([*line, f"--limit={truth + room}", "--expect", "unsat"])[0] for room in (0.01, -0.01)]
    assert statuses == ([0, 3] if command == "maximize" else [3, 0])


def test_over_a_querys_region(files):
    answer = json.loads(call("maximize net.onnx box.vnnlib --output 1 --json")[1])
    points = np.clip(np.random.default_rng(0).normal(0.5, 0.7, (300, 4)), 0, 1)
    assert run(MODEL, points[points[:, 0] <= points[:, 1]])[:, 1].max() <= answer["upper"] <= answer["lower"] + 2e-4
    assert answer["witness"]["X"][0] <= answer["witness"]["X"][1]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("", "has 2 outputs; choose one"),
        ("--output 2", "names Y_2"),
        ("--output Y_0Y_1", "a sum such as"),
        ("--output Y_0*Y_1", "a sum such as"),
        ("--output Y_0-Y_0", "depend on some output"),
        ("--output 0 --expect unsat", "give --limit"),
        ("--output 0 --features features.toml", "either a QUERY or --features"),
    ],
)
def test_mistakes_on_the_command_line(files, more, message):
    status, _, said = call(f"maximize net.onnx box.vnnlib {more}")
    assert status == 2 and message in said


def test_the_drawn_sets_hold_simulated_paths(tmp_path):
    f = relucid.load_network(perceptron(0, 2, 6, 2))

    def path_from(state):
        return np.stack(list(itertools.accumulate(range(4), lambda x, _: np.sin(x[::-1]) + f(x) / 4, initial=state)))

    path = path_from(relucid.variables([-1, 0], 1))
    tube = tube_of(Program.of([path], Budget()), path, 16, None, Budget())
    hurried = tube_of(Program.of([path], Budget()), path, 2**14, None, Budget(0))
    assert hurried.centres.shape[2] < 2**14
    for start in np.random.default_rng(0).uniform([-1, 0], 1, (20, 2)):
        for (step, state), each in itertools.product(enumerate(path_from(start)), (tube, hurried)):
            assert any(Path(polygon).contains_point(state) for polygon in each.polygons(step))
    relucid.plot_paths(path, out=tmp_path / "one.svg", axes=[1], labels=["a$b$"], safe=lambda y: y < 1, boxes=4)
    assert "a$b$" in (tmp_path / "one.svg").read_text()
    with pytest.raises(relucid.InputError, match="one or two coordinates"):
        relucid.plot_paths(path, out=tmp_path / "none.png", axes=[0, 2])


def test_the_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    braking = runpy.run_path(EXAMPLES / "expressions.py")
    assert braking["in_time"].holds and braking["latest"].verdict == braking["shift"].verdict == "converged"
    loop = runpy.run_path(EXAMPLES / "closed_loop.py")
    assert [loop[name].holds for name in ("safe", "strict", "stable", "kept")] == [True, False, True, True]
    assert (tmp_path / "pendulum.png").read_bytes().startswith(b"\x89PNG")
    x = relucid.variables([-0.3, -0.9], [0.3, 0.9])
    assert relucid.prove(loop["energy"](loop["step"](x)) <= 0.3 * loop["energy"](x)).holds is False
