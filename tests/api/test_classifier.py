"""`robust`, `reach` and `radius`, against closed forms and phase enumeration."""

import math
from fractions import Fraction
from functools import cache

import numpy as np
import pytest
from models import RELU, chain, dense, node, perceptron, run
from oracle import TinyNetwork
from PIL import Image

import relucid
from relucid import InputError
from relucid.core.options import ENGINES
from relucid.spec.ball import Ball
from relucid.spec.projection import BallProjection

ORDERS = {"inf": np.inf, "2": 2, "1": 1}
WIDE = {"value_range": (-9, 9)}


def summing(shape, level, weights=1.0):
    """Class 1 wins once the weighted sum of the inputs reaches `level`."""
    size = math.prod(shape)
    return chain(shape, node("Flatten"), dense([np.zeros(size), np.broadcast_to(weights, size)], [level, 0]))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("norm", "largest"), [("inf", 2), ("2", math.sqrt(2)), ("1", 1)])
def test_norms(norm, largest, engine):
    for level, expected in ((largest - 0.001, "sat"), (largest + 0.001, "unsat")):
        result = relucid.robust(summing([1, 2], level), [0, 0], 1, norm=norm, engine=engine, attack=False, **WIDE)
        assert result.verdict == expected
        assert expected == "unsat" or np.linalg.norm(result.witness.inputs.ravel().astype(float), ORDERS[norm]) <= 1


@cache
def misread_on_a_fine_grid(seed):
    model = perceptron(seed, 2, 5, 5, 3)
    network = relucid.load_network(model)
    grid = np.stack(np.meshgrid(*[np.linspace(-3, 3, 601)] * 2), axis=-1).reshape(-1, 2)
    classes = network.variables["Y"].read(network.graph.evaluate(grid.T)).argmax(axis=0)
    label = run(model, [[0, 0]]).argmax()
    return model, network, label, grid[classes != label]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("norm", ORDERS)
def test_radius_brackets_the_nearest_point_of_a_fine_grid(norm, engine):
    model, network, label, misread = misread_on_a_fine_grid(seed=2 if ENGINES.index(engine) % 2 else 0)
    nearest = np.linalg.norm(misread, ORDERS[norm], axis=1).min()
    options = {"norm": norm, "engine": engine, "attack": False, "value_range": (-3, 3), "tolerance": 0.005}
    bracket = relucid.radius(network, [0, 0], **options)
    assert bracket.verdict == "converged"
    assert nearest - 0.06 <= bracket.lower <= nearest and bracket.upper - bracket.lower <= 0.005
    assert np.linalg.norm(bracket.witness.inputs.ravel().astype(float), ORDERS[norm]) <= bracket.upper + 1e-15
    scores = run(model, bracket.witness.inputs)[0]
    assert np.delete(scores, label).max() >= scores[label]


@pytest.mark.parametrize("order", [1, 2])
def test_ball_bound_is_sound_and_tight(order):
    random = np.random.default_rng(0)
    centre, slopes = random.choice([0, 0.1, 0.5, 1], 6), random.normal(size=(6, 30))
    ball = Ball(centre, Fraction(3, 4), order)
    low, high = np.maximum(centre - 0.75, 0), np.minimum(centre + 0.75, 1)
    fall, moves = ball.descent(slopes, (ball.centre - low)[:, None], (high - ball.centre)[:, None])
    points = BallProjection(ball, "float64")(np.clip(random.normal(0.5, 2, (6, 5000)), low[:, None], high[:, None]))
    assert all(ball.contains(list(map(Fraction, point))) for point in points.T[:100])
    assert ((centre @ slopes - fall)[:, None] <= slopes.T @ points).all()
    assert (np.linalg.norm(moves, order, axis=0) <= 0.7501).all()
    np.testing.assert_allclose(-(slopes * moves).sum(axis=0), fall, atol=1e-6)


@cache
def with_exact_lead(seed):
    tiny = TinyNetwork(np.random.default_rng(seed))
    return tiny, tiny.largest([-1] * tiny.inputs, [2] * tiny.inputs, [-1, 1])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("seed", range(15))
def test_reach_brackets_the_exact_lead(seed, engine):
    tiny, truth = with_exact_lead(seed)
    arithmetic = "float32" if seed % 2 else "real"
    bracket = relucid.reach(tiny.onnx(), 1, value_range=(-1, 2), engine=engine, attack=False, arithmetic=arithmetic)
    assert bracket.verdict == "converged"
    assert bracket.lower - 1e-5 <= truth <= bracket.upper
    assert bracket.upper - bracket.lower < 2e-3
    scores = run(tiny.onnx(), bracket.witness.inputs)[0].astype(float)
    assert scores[1] - scores[0] >= bracket.lower


@pytest.mark.parametrize("inputs", [6, 30])
def test_brackets_are_valid_when_stopped_early(inputs, cpu_clock):
    model = perceptron(0, inputs, *[100] * 6, 4)
    scores = run(model, np.random.default_rng(0).random((500, inputs)))
    lead = relucid.reach(model, 0, timeout=1, value_range=(-5, 5))
    assert lead.verdict == "timed-out"
    assert (scores[:, 0] - scores[:, 1:].max(axis=1)).max() <= lead.lower < lead.upper < math.inf
    safe = relucid.radius(model, np.zeros(inputs), timeout=1, tolerance=1e-12, **WIDE)
    assert safe.lower < safe.upper
    assert relucid.robust(model, np.zeros(inputs), safe.lower, **WIDE).verdict == "unsat"


def test_reach_with_a_margin():
    verdicts = [relucid.reach(summing([1, 3], 1.0), 1, margin).verdict for margin in (1.9, 2.1)]
    assert verdicts == ["sat", "unsat"]


def test_radius_at_its_extremes():
    wrong, safe = (relucid.radius(summing([1, 2], 5.0), [0.25, 0.5], label=label) for label in (1, 0))
    assert (wrong.lower, wrong.upper, "No radius is safe" in wrong.reason) == (0, 0, True)
    assert (safe.verdict, safe.lower, safe.upper, safe.witness) == ("converged", 0.75, math.inf, None)


def test_target():
    model = chain([1, 1], dense([[0], [1], [-1]], [0, -0.6, 0.1]))
    verdicts = [relucid.robust(model, [0.5], 0.2, target=target).verdict for target in (None, 1, 2)]
    assert verdicts == ["sat", "sat", "unsat"]


IMAGE, BLACK = [1, 1, 5, 5], np.zeros((5, 5))
CROSS = np.abs(np.arange(5) - 2)[:, None] * np.abs(np.arange(5) - 2) == 0


@pytest.mark.parametrize(
    ("options", "largest_sum"),
    [
        ({}, 25 * 0.5),
        ({"value_range": (0, 0.25)}, 25 * 0.25),
        ({"keep_border": 1}, 9 * 0.5),
        ({"mask": CROSS}, 9 * 0.5),
        ({"mask": CROSS, "keep_border": 1}, 5 * 0.5),
        ({"keep_border": 1, "smooth": 0.125}, 8 * 0.125 + 0.25),
        ({"keep_border": 1, "smooth": 0.125, "norm": 1}, 0.5),
        ({"keep_border": 1, "norm": 2}, 3 * 0.5),
    ],
)
@pytest.mark.parametrize("attack", [False, True])
def test_shapes_of_noise(options, largest_sum, attack):
    results = [
        relucid.robust(summing(IMAGE, largest_sum + gap), BLACK, 0.5, attack=attack, **options) for gap in (-0.01, 0.01)
    ]
    assert [result.verdict for result in results] == ["sat", "unsat"]
    noise = results[0].witness.inputs[0, 0].astype(float)
    assert max(np.abs(np.diff(noise, axis=axis)).max() for axis in (0, 1)) <= options.get("smooth", 1)
    assert "keep_border" not in options or noise.sum() == noise[1:-1, 1:-1].sum()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input": BLACK + 2}, "outside the range 0 to 1; set --range"),
        ({"input": BLACK * np.nan}, "NaN"),
        ({"input": np.zeros(7)}, "does not fit the input"),
        ({"input": np.zeros((2, 5, 5))}, "it holds 2 inputs"),
        ({"index": 1}, "it has no input 1"),
        ({"epsilon": -1}, "epsilon must be"),
        ({"epsilon": np.full(25, 0.1)}, "epsilon must be one number, not ndarray"),
        ({"epsilon": [0.1, 0.2]}, "epsilon must be one number, not list"),
        ({"smooth": np.ones(2)}, "smooth must be one number"),
        ({"value_range": (BLACK, BLACK + 1)}, "an end of the range must be one number"),
        ({"label": 2}, "label 2 is not one of"),
        ({"target": 0}, "is the class that is being defended"),
        ({"norm": 3}, "the norm is one of"),
        ({"value_range": (1, 0)}, "from a lower value"),
        ({"picture": "witness.txt"}, "must end in"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        relucid.robust(summing(IMAGE, 1.0), **{"input": BLACK, "epsilon": 0.1} | options)


@pytest.mark.parametrize("shape", [IMAGE, [1, 3, 6, 5], [1, 6, 5, 3], [1, 3]])
def test_picture(tmp_path, shape):
    relucid.robust(summing(shape, 0.1), np.zeros(shape), 0.5, picture=tmp_path / "robust.png")
    relucid.reach(summing(shape, 0.1), 1, picture=tmp_path / "reach.png")
    with Image.open(tmp_path / "robust.png") as four_panels, Image.open(tmp_path / "reach.png") as two_panels:
        assert four_panels.width > two_panels.width and len(four_panels.getcolors(2**20)) > 20


@pytest.mark.parametrize("threads", [1, 2])
def test_data_set_shares(threads):
    model = chain([1, 1], RELU, dense([[0], [1]], [0.5, 0]))
    report = relucid.robust_dataset(model, [[0.0], [0.45], [0.9], [0.9]], 0.1, labels=[0, 0, 1, 0], threads=threads)
    assert [sample.result.verdict for sample in report.samples] == ["unsat", "sat", "unsat", "sat"]
    assert (report.certified, report.attacked, report.undecided, report.misclassified) == (0.5, 0.5, 0, 0.25)
