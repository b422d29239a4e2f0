import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import IDENTITY, perceptron, run

import relucid
from relucid import InputError, X, Y, box
from relucid.bounding import triangular_form
from relucid.search import heuristics

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_every_public_name_loads():
    assert all(getattr(relucid, name) is not None for name in relucid.__all__)


def test_paths_models_and_loaded_networks_agree():
    path = EXAMPLES / "braking.onnx"
    for network in (path, str(path), onnx.load(path), relucid.load_network(path)):
        assert relucid.verify(network, EXAMPLES / "brakes_in_time.vnnlib").verdict == "unsat"
        assert relucid.verify(network, relucid.load_property(EXAMPLES / "never_brakes_early.vnnlib")).verdict == "sat"


def test_batch_returns_its_rows():
    rows = relucid.batch(EXAMPLES / "instances.csv", threads=1)
    assert [(row.verdict, row.result.witness is None) for row in rows] == [("unsat", True), ("sat", False)]


def test_numpy_numbers_in_properties():
    formula = box(np.float32(0), np.ones(1, int)) & (np.float64(2) * Y[np.int64(0)] >= np.float32(2.5))
    assert relucid.verify(IDENTITY, formula).verdict == "unsat"


def test_mistakes_in_properties_are_named():
    with pytest.raises(TypeError, match="combine properties with &"):
        assert 0 <= X[0] <= 1
    with pytest.raises(InputError, match="finite"):
        box(0, np.inf)
    with pytest.raises(InputError, match="counts from 0"):
        Y[-1]


def hard_query(inputs, width, depth, gap):
    """Thresholds just below and above the largest output that sampling finds."""
    model = perceptron(3, inputs, *[width] * depth, 1)
    points = np.random.default_rng(0).uniform(-1, 1, (3000, inputs))
    top, region = run(model, np.vstack([points, np.sign(points)])).max(), box(np.full(inputs, -1), 1)
    return relucid.load_network(model), region & (Y[0] >= top - 1e-4), region & (Y[0] >= top + gap)


@pytest.mark.parametrize("threads", [1, 2])
def test_bisect_on_a_deeper_network(threads):
    network, reached, missed = hard_query(4, 24, 5, 0.1)
    results = [
        relucid.verify(network, each, engine="bisect", attack=False, threads=threads) for each in (reached, missed)
    ]
    assert [result.verdict for result in results] == ["sat", "unsat"]
    assert results[1].statistics["boxes"] > 20


def test_bisect_halves_a_box_that_is_too_large_for_the_kernel(monkeypatch):
    monkeypatch.setattr(triangular_form, "MOST_CELLS", 900)
    network, *queries = hard_query(2, 16, 3, 0.02)
    assert [relucid.verify(network, each, engine="bisect", attack=False).verdict for each in queries] == [
        "sat",
        "unsat",
    ]


def test_batched_branching_without_the_lp_at_every_node(monkeypatch):
    monkeypatch.setattr(heuristics, "SMALL_LP_ENTRIES", 0)
    network, *queries = hard_query(6, 12, 2, 0.2)
    results = [relucid.verify(network, each, engine="branch", attack=False) for each in queries]
    assert [result.verdict for result in results] == ["sat", "unsat"]
    assert results[1].statistics["subproblems"] > 10


@pytest.mark.parametrize("engine", ["bisect", "branch"])
def test_progress_rises_and_a_time_out_leaves_no_thread(engine, cpu_clock):
    network, _, missed = hard_query(9, 48, 8, 1.0)
    before, reports = set(threading.enumerate()), []
    assert relucid.verify(network, missed, engine=engine, timeout=1, on_progress=reports.append).verdict == "timed-out"
    shares = [report.settled for report in reports]
    assert shares and shares == sorted(shares) and shares[-1] < 1
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()
