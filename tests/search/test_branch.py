"""The batched bounds of `branch`, on NumPy and on PyTorch, and its use of memory and of other processes."""

import itertools
import multiprocessing
import os
import pickle
import signal
import time
from collections import Counter, deque

import numpy as np
import pytest
from models import RELU, chain, dense, node, perceptron, run

import relucid
from relucid import Y, box
from relucid.bounding import device as devices
from relucid.bounding.conflicts import Conflicts
from relucid.bounding.dual import THOROUGH, Dual
from relucid.bounding.folding import FoldedNetwork
from relucid.bounding.ladder import back_substitute
from relucid.core.budget import Budget
from relucid.encoding.relaxation import Relaxation
from relucid.kernels.sparse import RowMatrix
from relucid.parallel import helpers
from relucid.search import heuristics, provers, schedule
from relucid.search.branch import engine
from relucid.search.branch.frontier import Findings, Frontier

DEVICES = ["cpu", "torch"]


def convolutional(seed, activation=RELU, pool="MaxPool"):
    random = np.random.default_rng(seed)
    return chain(
        [1, 1, 4, 4],
        node("Conv", random.normal(0, 0.5, (2, 1, 3, 3)), random.normal(0, 0.2, 2), pads=[1] * 4),
        node("Relu", name="skip"),
        node("Conv", random.normal(0, 0.3, (2, 2, 3, 3)), pads=[1] * 4),
        node("Mul", random.normal(size=(2, 1, 1))),
        node("Add", "skip"),
        activation,
        node(pool, kernel_shape=[2, 2], strides=[2, 2]),
        node("Flatten"),
        dense(random.normal(size=(5, 8))),
        activation,
        dense(random.normal(size=(1, 5))),
    )


def dual_of(model, name, reach):
    if name == "torch":
        pytest.importorskip("array_api_compat.torch")
    network, ends = relucid.load_network(model), (np.full(16, -reach), np.full(16, reach))
    graph = network.measuring(network.variables["Y"], np.zeros(1, int), np.ones(1))
    bounds = back_substitute(graph, ends, None, Budget())
    folded = FoldedNetwork.of(bounds, Budget())
    device = devices.Device() if name == "cpu" else devices.TorchDevice("cpu")
    return Dual(folded, folded.reading(graph.last, np.zeros(1, int)), device), bounds


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("activation", [RELU, node("Tanh"), node("Clip", -0.3, 0.4), node("Abs")], ids=lambda a: a.op)
def test_every_subproblem_bounds_the_points_in_it(activation, device, monkeypatch):
    monkeypatch.setattr(devices, "_SMALL_CELLS", 0)
    dual, bounds = dual_of(convolutional(0, activation), device, 0.3)
    graph, points = bounds.graph, np.random.default_rng(0).choice([-0.3, 0.3, 0.1], (16, 3000))
    values = graph.evaluate(points)
    batch = dual.improve(dual.roots(np.ones((1, 1)), np.full(1, -np.inf)), THOROUGH, np.inf, Budget()).subproblems
    assert batch.bound[0] > bounds.least(graph.last, np.ones((1, 1)))[0][0]
    for _ in range(5):
        batch = dual.improve(dual.split(batch), THOROUGH, np.inf, Budget()).subproblems
    covered = np.zeros(3000, bool)
    for state, bound in zip(batch.states, batch.bound, strict=True):
        inside, phases = np.ones(3000, bool), dual.phases(state, bounds.phases)
        for each, op in graph.nonlinear():
            (source,) = each.sources
            own = op.phase_within(values[source], bounds.low[source][:, None], bounds.high[source][:, None])
            inside &= np.take_along_axis(phases[each.id] | ~bounds.phases[each.id], own, axis=1).all(axis=0)
        assert (values[graph.last][0, inside] >= bound).all()
        covered |= inside
    assert covered.all()


@pytest.mark.parametrize("device", DEVICES)
def test_the_ascent_comes_close_to_the_lp(device):
    dual, bounds = dual_of(convolutional(1, pool="AveragePool"), device, 0.2)
    batch = dual.improve(dual.roots(np.ones((1, 1)), np.full(1, -np.inf)), THOROUGH, np.inf, Budget()).subproblems
    batch = dual.improve(dual.split(batch), THOROUGH._replace(steps=80), np.inf, Budget()).subproblems
    relaxation = Relaxation(bounds, np.zeros(1, bool))
    for state, bound in zip(batch.states, batch.bound, strict=True):
        relaxation.restrict(dual.phases(state, bounds.phases), np.zeros(1, int))
        assert 0 <= relaxation.minimise(10).bound + 1e-9 - bound < 0.02


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [1, 32, 64, 100])
def test_the_sparse_product(dtype, width):
    random = np.random.default_rng(0)
    rows, columns, weights = random.integers(0, 9, 50), random.integers(0, 7, 50), random.integers(-9, 9, 50)
    matrix, batch = np.zeros((11, 7)), random.integers(-9, 9, (7, width)).astype(dtype)
    np.add.at(matrix, (rows, columns), weights)
    assert np.array_equal(RowMatrix.of(rows, columns, weights.astype(dtype), 11) @ batch, matrix @ batch)


def largest_output(model, inputs):
    """By input bisection, which shares no bounding code with the batches."""
    bracket = relucid.reach(model, 0, value_range=(-1, 1), engine="bisect", tolerance=1e-4)
    assert bracket.lower == pytest.approx(np.subtract(*run(model, [bracket.witness.inputs])[0]))
    return box([-1] * inputs, 1), bracket


@pytest.mark.parametrize("seed", range(5))
def test_verdicts_next_to_the_maximum(seed, monkeypatch):
    """Odd seeds never tighten, so they rest on conflicts; even ones do at once."""
    monkeypatch.setattr(heuristics, "SMALL_LP_ENTRIES", 0)
    monkeypatch.setattr(heuristics, "MOST_PATIENCE", 1e9 * (seed % 2))
    monkeypatch.setattr(heuristics, "LEAST_PATIENCE", 1e9)
    monkeypatch.setattr(heuristics, "TIGHTENING_SPLITS", (0, 4))
    if seed % 2:  # the tree is small, so only small batches leave later ones for conflicts to act on
        monkeypatch.setattr(devices.Device, "batch_size", lambda *_: 16)
    if seed == 4:
        pytest.importorskip("array_api_compat.torch")
    model, options = perceptron(seed, 4, 12, 10, 6, 2), {"device": "torch" if seed == 4 else "cpu", "threads": 1}
    region, bracket = largest_output(model, 4)
    for limit, verdict in ((bracket.lower - 1e-3, "sat"), (bracket.upper + 1e-3, "unsat")):
        result = relucid.verify(model, region & (Y[0] - Y[1] >= limit), engine="branch", attack=False, **options)
        assert result.verdict == verdict
    assert result.statistics.get("implied phases" if seed % 2 else "rounds of tightening")
    assert result.statistics["subproblems"] < 3000  # with only the shortest ascent, it is over 10,000


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
@pytest.mark.parametrize("kills", [False, True])
def test_other_processes_help_and_may_die(kills, monkeypatch):
    monkeypatch.setattr(helpers, "_SOLO_SECONDS", 0)
    monkeypatch.setattr(heuristics, "LEAST_PATIENCE", 0.3)
    monkeypatch.setattr(devices.Device, "batch_size", lambda *_: 16)
    model, workers = perceptron(1, 4, 16, 14, 2), set()
    region, bracket = largest_output(model, 4)

    def on_progress(_):
        for child in set(multiprocessing.active_children()) - workers:
            workers.add(child)
            if kills:
                os.kill(child.pid, signal.SIGKILL)

    for limit, verdict in ((bracket.lower - 1e-3, "sat"), (bracket.upper + 1e-3, "unsat")):
        query = region & (Y[0] - Y[1] >= limit)
        assert relucid.verify(model, query, engine="branch", attack=False, on_progress=on_progress).verdict == verdict
    assert workers and not multiprocessing.active_children()


def test_little_memory_shrinks_the_batches_and_less_is_named():
    model = perceptron(1, 4, 16, 14, 2)
    region, bracket = largest_output(model, 4)
    query = region & (Y[0] - Y[1] >= bracket.upper + 1e-3)
    assert relucid.verify(model, query, engine="branch", memory=1).verdict == "unsat"
    result = relucid.verify(perceptron(0, 100, 200, 200, 1), box([0] * 100, 1) & (Y[0] >= 9), memory=1, attack=False)
    assert (result.verdict, "--memory" in result.reason) == ("unknown", True)


@pytest.mark.parametrize("device", ["gpu", "cuda:99"])
def test_a_device_that_is_not_there_is_refused(device):
    with pytest.raises(relucid.InputError, match="device"):
        relucid.verify(perceptron(0, 1, 1), box([0], 1), device=device)


def test_a_pool_beside_a_curve():
    random = np.random.default_rng(0)
    pool = node("Reshape", np.array([1, 1, 8])), node("MaxPool", kernel_shape=[2], strides=[2]), node("Flatten")
    model = chain([1, 3], dense(random.normal(size=(8, 3))), *pool, node("Sigmoid"), dense(random.normal(size=(1, 4))))
    query = box([-1] * 3, 1) & (Y[0] >= run(model, random.uniform(-1, 1, (300, 3))).max())
    assert relucid.verify(model, query, engine="branch", attack=False, timeout=60).verdict == "sat"


def test_work_that_is_given_away_does_not_change_while_it_waits_to_be_sent():
    dual, _ = dual_of(convolutional(0), "cpu", 0.3)
    improved = dual.improve(dual.roots(np.ones((4, 1)), np.full(4, -np.inf)), THOROUGH, np.inf, Budget())
    frontier = Frontier(dual, np.zeros(1), False, Conflicts(dual), Findings([improved.subproblems]))
    given = frontier.spare(memory=0)
    before = pickle.dumps(given.conflicts)
    children = dual.improve(dual.split(improved.subproblems), THOROUGH, np.inf, Budget())
    frontier.conflicts.learn(children, -1e9)
    assert pickle.dumps(given.conflicts) == before != pickle.dumps(frontier.conflicts)


@pytest.mark.parametrize(("settles", "least", "most"), [(True, 0.4, 0.6), (False, 0.0, 0.3)])
def test_a_stalled_engine_gives_up_time(settles, least, most, monkeypatch):
    clock, turns = itertools.count(step=0.01), Counter()
    monkeypatch.setattr(schedule.time, "perf_counter", lambda: next(clock))

    def search(name, is_moving):
        while True:
            turns[name] += 1
            yield relucid.Progress(1 - 0.99 ** turns[name] if is_moving else 0.0, 0.0)

    rivals = schedule.first_of([schedule.Runner(search("one", settles)), schedule.Runner(search("other", True))])
    deque(itertools.islice(rivals, 4000), maxlen=0)
    assert least < turns["one"] / turns.total() < most


@pytest.mark.parametrize("integer", [(), (0,)])
@pytest.mark.parametrize("name", ["auto", "branch"])
def test_a_tree_of_lps_joins_the_search_on_a_tiny_network(name, integer, monkeypatch):
    """The batches and the bisection here never end, as on a regressor where both stall."""
    monkeypatch.setattr(engine, "_on_ever_tighter_bounds", lambda _: (time.sleep(0.002) for _ in itertools.count()))
    monkeypatch.setattr(provers, "by_bisection", lambda _: (time.sleep(0.002) for _ in itertools.count()))
    for setting, value in {"TINY_PRODUCTS": 1000, "FEW_UNITS": 0, "TINY_LP_DELAY": 0, "TINY_BRANCH_DELAY": 0}.items():
        monkeypatch.setattr(heuristics, setting, value)
    model, x = perceptron(0, 6, 5, 4, 1), relucid.variables([-1] * 6, 1, integer=integer)
    bracket = relucid.maximize(relucid.load_network(model)(x)[0], tolerance=1e-2, engine=name, timeout=20)
    seen = run(model, list(itertools.product([-1, 0, 1], repeat=6))).max()
    assert bracket.verdict == "converged" and bracket.statistics["LPs"] > 0 and seen <= bracket.upper
