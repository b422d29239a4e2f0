"""The rungs for large networks, forced onto small ones, against exact fractions and onnxruntime."""

import itertools
import threading
import tracemalloc
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from differential import compare
from models import RELU, chain, dense, node, run
from plain_bounds import plain_crown
from test_rounding import BENDS, bent, ill_conditioned

import relucid
from relucid import Y, box
from relucid.bounding import ladder as ladders
from relucid.bounding import passes
from relucid.bounding.costs import Costs
from relucid.bounding.deviations import Deviations
from relucid.bounding.device import TorchDevice
from relucid.bounding.forward_forms import ForwardForms
from relucid.bounding.ladder import Ladder, back_substitute, finished
from relucid.bounding.means import Means
from relucid.core.budget import Budget
from relucid.core.rounding import as_fractions
from relucid.graph.execution import as_executed
from relucid.kernels import convolution, patches
from relucid.search import heuristics
from relucid.search.branch import engine
from relucid.spec.ball import Ball
from relucid.spec.projection import BallProjection

WAYS = "forwards", "doubled", "patches", "dense"


@pytest.fixture
def everything_is_large(monkeypatch):
    monkeypatch.setattr(ladders, "_LARGE_FROM", 0)
    monkeypatch.setattr(passes, "_FEW_UNITS", 0)


@pytest.fixture(params=WAYS)
def way(request, monkeypatch, everything_is_large):
    monkeypatch.setattr(ladders, "_QUICK_MARGINS", 0)  # or float64 would have the last word on the margins
    monkeypatch.setattr(Costs, "favour_forwards", lambda *_: request.param in ("forwards", "doubled"))
    if request.param == "doubled":
        monkeypatch.setattr(passes, "_FEW_VAGUE_UNITS", -1)
        monkeypatch.setattr(passes.ParallelPass, "_is_worth_doubling", lambda _, forms: not forms.is_doubled)
    monkeypatch.setattr(Costs, "suits_patches", request.param != "dense")
    return request.param


@np.errstate(all="ignore")
def rungs(graph, ends, ball=None, means=None):
    """The bounds of both passes. The second knows nothing of the first, so that neither hides a fault of the other."""
    ladder = Ladder(graph, means or Means.on_the_cpu(Budget()))
    rough = finished(ladder.intervals(ends, ball))
    return finished(ladder.parallel_planes(rough, None)), finished(ladder.crown(ends, ball))


def convolutional(seed, activation=RELU, pool="MaxPool", size=6, dtype=np.float32):
    """It has a stride, a depthwise layer, a skip, a pool, an interpolation and a transposed convolution."""
    random = np.random.default_rng(seed)

    def conv(*shape, op="Conv", **attributes):
        weights = random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape)
        return node(op, weights, random.normal(0, 0.2, 4), **attributes)

    return chain(
        [1, 2, size, size],
        conv(4, 2, 3, 3, pads=[1] * 4),
        replace(activation, name="skip"),
        conv(4, 1, 3, 3, pads=[1] * 4, group=4),
        node("Mul", random.normal(1, 0.5, (4, 1, 1))),
        node("Add", "skip"),
        activation,
        node(pool, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        conv(4, 4, 2, 2, op="ConvTranspose", strides=[2, 2]),
        activation,
        conv(4, 4, 3, 3, strides=[2, 2]),
        activation,
        conv(4, 4, 1, 1),
        node("Flatten"),
        dtype=dtype,
    )


def first_outputs(network, count):
    rows = np.arange(count)
    return network.measuring(network.variables["Y"].take(rows), rows, np.ones(count))


def assert_encloses(bounds, exact_values):
    for number, exact in exact_values.items():
        for low, high, values in zip(*bounds.of(number), exact, strict=True):
            assert float(low) <= min(values) and max(values) <= float(high), number


@pytest.mark.parametrize("bend", BENDS)
def test_each_pass_encloses_the_exact_values_of_networks_that_lose_digits(way, bend):
    for seed in range(6):
        random = np.random.default_rng(seed)
        graph = first_outputs(bent(relucid.load_network(ill_conditioned(random)), BENDS[bend]), 1)
        centre, first = random.normal(size=2), graph.nodes[0].op
        centre[0] -= first.evaluate(centre[:, None])[0, 0] / first.linear(np.eye(2))[0, 0]  # onto a kink
        radius = (1 + np.abs(centre)) * 10.0 ** random.integers(-15, 2)
        low, high = centre - radius, centre + radius
        points = np.clip(centre + radius * np.array(list(itertools.product([-2, 0, 0.3, 2], repeat=2))), low, high)
        for bounds in rungs(graph, (low, high)):
            assert_encloses(bounds, graph.evaluate(as_fractions(points.T)))


@pytest.mark.parametrize("scale", [1.0, 1e-30, 1e-44, 1e25, 1e40])
def test_a_linear_bound_that_is_attained_survives_float32(way, scale):
    """Every unit is active, so only rounding lies between the bound and a corner. The scales go beyond float32's."""
    random = np.random.default_rng(0)
    first, second, third = random.normal(size=(40, 3)), random.normal(size=(40, 40)), random.normal(size=(4, 40))
    steps = dense(first, np.full(40, 9.0)), RELU, dense(second * scale, np.full(40, 200 * scale)), RELU
    graph = first_outputs(relucid.load_network(chain([1, 3], *steps, dense(third / scale), dtype=np.float64)), 4)
    corners = np.array(list(itertools.product([-1.0, 1.0], repeat=3))).T
    exact = graph.evaluate(as_fractions(corners))
    for bounds in rungs(graph, (-np.ones(3), np.ones(3))):
        assert_encloses(bounds, exact)
        if scale == 1:
            assert np.allclose(bounds.low[graph.last], exact[graph.last].min(axis=1).astype(float), atol=0.05)


@pytest.mark.parametrize(
    ("activation", "pool", "order"),
    [(RELU, "MaxPool", None), (node("Tanh"), "AveragePool", None), (RELU, "AveragePool", 2), (RELU, "MaxPool", 1)],
)
@pytest.mark.parametrize("radius", [0.0, 0.02])
def test_each_pass_encloses_onnxruntime_and_is_about_as_tight_as_plain_crown(way, activation, pool, order, radius):
    model, random = convolutional(1, activation, pool), np.random.default_rng(2)
    graph, centre = first_outputs(as_executed(relucid.load_network(model)), 3), random.random(72, np.float32)
    low, high = (centre - np.float32(radius)).astype(float), (centre + np.float32(radius)).astype(float)
    ball = Ball(centre.astype(float), Fraction(3 * radius), order) if order and radius else None
    parallel, crown = rungs(graph, (low, high), ball)
    slopes = crown.linear_bound(graph.last, np.hstack([np.eye(3), -np.eye(3)]))[0]
    points = np.hstack(
        [crown.inputs.minimisers(slopes.T), np.where(random.random((72, 20)) < 0.5, low[:, None], high[:, None])]
    )
    points = np.clip(BallProjection(ball, "float32")(points) if ball else points, low[:, None], high[:, None])
    seen = run(model, points.T)[:, :3]
    plain = plain_crown(graph, (low, high), ball)
    for bounds, allowed in ((parallel, 2.5), (crown, 2.5 if ball else 1.01)):
        least, most = bounds.of(graph.last)
        assert (least <= seen).all() and (seen <= most).all()
        if way in ("patches", "dense") or radius:  # forward forms carry a runtime's rounding as intervals
            assert (most - least <= allowed * (plain.high[graph.last] - plain.low[graph.last])).all()


def sensitive(random, point, layers):
    """Each layer magnifies a change about forty times, and its bias brings the values at `point` back to about 1."""
    steps, values = [node("Div", 3.0)], as_fractions(point) / 3
    for _ in range(layers):
        weights = random.normal(0, 10, (32, len(values)))
        sums = as_fractions(weights) @ values
        bias = random.normal(size=32) - sums.astype(float)
        steps, values = [*steps, dense(weights, bias), RELU], np.maximum(sums + as_fractions(bias), 0)
    return chain([1, len(point)], *steps[:-1], dtype=np.float64)


def test_double_doubles_bound_a_network_on_which_float64_is_wrong(everything_is_large, monkeypatch):
    monkeypatch.setattr(passes, "_FEW_VAGUE_UNITS", 0)
    random = np.random.default_rng(0)
    point = random.random(3)
    graph = first_outputs(relucid.load_network(sensitive(random, point, 11)), 32)
    exact, parallel = graph.evaluate(as_fractions(point[:, None])), rungs(graph, (point, point))[0]
    assert_encloses(parallel, exact)
    error_of_float64 = np.abs(graph.evaluate(point[:, None])[graph.last] - exact[graph.last].astype(float)).max()
    assert (parallel.high[graph.last] - parallel.low[graph.last]).max() < 1e-3 < error_of_float64


@pytest.mark.parametrize("seed", range(200, 206))
def test_every_engine_agrees_with_brute_force_on_the_large_networks_bounds(everything_is_large, seed, monkeypatch):
    monkeypatch.setattr(heuristics, "SECOND_BRANCH_DELAY", 0.05)
    monkeypatch.setattr(heuristics, "SECOND_BRANCH_WEIGHT", 1)
    _, faults = compare(seed)
    assert faults == []


def count_columns(monkeypatch):
    columns, ends = [], Deviations.ends

    def counted(self, source, elements):
        columns.append(len(elements) * len(self.signs))
        return ends(self, source, elements)

    monkeypatch.setattr(Deviations, "ends", counted)
    return columns


def test_only_what_the_property_reads_is_tightened(everything_is_large, monkeypatch):
    columns, counts = count_columns(monkeypatch), []
    for size in (16, 48):
        graph = first_outputs(relucid.load_network(convolutional(0, size=size)), 1)
        back_substitute(graph, (np.zeros(graph.input_size), np.ones(graph.input_size)), None, Budget())
        counts.append(sum(columns))
        columns.clear()
    assert 0 < counts[0] == counts[1]


def test_units_that_hardly_matter_are_left_until_the_last_rung(everything_is_large, monkeypatch):
    monkeypatch.setattr(Costs, "favour_forwards", lambda *_: False)
    columns, random = count_columns(monkeypatch), np.random.default_rng(0)
    weights = np.where(np.arange(50) < 5, 1, 1e-6)
    steps = dense(random.normal(size=(20, 4))), RELU, dense(random.normal(size=(50, 20))), RELU, dense(weights, [99])
    ladder = Ladder(first_outputs(relucid.load_network(chain([1, 4], *steps)), 1), Means.on_the_cpu(Budget()))
    rough = finished(ladder.intervals((-np.ones(4), np.ones(4)), None))
    finished(ladder.parallel_planes(rough, goal=np.min))
    assert sum(columns) <= 5 + 1  # and the margin


def test_few_free_inputs_need_no_column_back_to_the_inputs(everything_is_large, monkeypatch):
    columns, graph = count_columns(monkeypatch), first_outputs(relucid.load_network(convolutional(0, size=16)), 196)
    low = np.random.default_rng(0).random(graph.input_size)
    ladder = Ladder(graph, Means.on_the_cpu(Budget()))
    rough = finished(ladder.intervals((low, low + 0.5 * (np.arange(len(low)) == 120)), None))
    monkeypatch.setattr(ladders, "_QUICK_MARGINS", 0)
    bounds = finished(ladder.parallel_planes(rough, None))
    widths = [(each.high[graph.last] - each.low[graph.last]).sum() for each in (bounds, rough)]
    assert sum(columns) < 20 and widths[0] < 0.6 * widths[1]


def test_forward_forms_give_way_when_memory_is_short(everything_is_large, monkeypatch):
    monkeypatch.setattr(Costs, "favour_forwards", lambda *_: True)
    graph = first_outputs(relucid.load_network(convolutional(0, size=24)), 400)
    ends, added, add = (np.zeros(graph.input_size), np.full(graph.input_size, 0.1)), [], ForwardForms.add
    monkeypatch.setattr(ForwardForms, "add", lambda self, each: (added.append(each.id), add(self, each))[1])
    monkeypatch.setattr(ladders, "_QUICK_MARGINS", 0)
    tracemalloc.start()
    rungs(graph, ends, means=Means.on_the_cpu(Budget(memory=12 * 2**20)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < len(added) < len(graph.nodes) and peak < 12 * 2**20


def test_threads_find_the_same_bounds_and_give_back_their_cores(way, monkeypatch):
    monkeypatch.setattr(passes, "_CALL_SECONDS", 0)
    graph = first_outputs(relucid.load_network(convolutional(0, size=12)), 50)
    ends, means = (np.zeros(graph.input_size), np.full(graph.input_size, 0.1)), Means.on_the_cpu(Budget(), cores=3)
    threads = threading.active_count()
    for alone, shared in zip(rungs(graph, ends), rungs(graph, ends, means=means), strict=True):
        assert np.array_equal(alone.low[graph.last], shared.low[graph.last])
    assert threading.active_count() == threads
    assert [means.spare_cores.acquire(blocking=False) for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize("order", [None, 1, 2])
def test_a_device_sends_back_only_bounds_and_halves_a_batch_that_does_not_fit(everything_is_large, monkeypatch, order):
    torch = pytest.importorskip("torch")
    from devices import LikeAGpu

    graph, ends = first_outputs(relucid.load_network(convolutional(0)), 3), (np.zeros(72), np.full(72, 0.1))
    ball, find_ends = order and Ball(np.full(72, 0.05), Fraction(1, 8), order), Deviations.ends
    monkeypatch.setattr(Costs, "suits_patches", False)
    on_host = rungs(graph, ends, ball)

    def within_memory(self, source, elements):
        if len(elements) > 10:
            raise torch.cuda.OutOfMemoryError
        return find_ends(self, source, elements)

    monkeypatch.setattr(Deviations, "ends", within_memory)
    with LikeAGpu() as gpu:
        on_device = rungs(graph, ends, ball, Means.on_the_cpu(Budget())._replace(device=TorchDevice("cpu")))
    assert gpu.downloads and max(gpu.downloads) <= 20
    for own, other in zip(on_device, on_host, strict=True):
        assert np.allclose(own.low[graph.last], other.low[graph.last])


def test_the_attack_does_not_wait_for_the_bounds(everything_is_large, monkeypatch):
    monkeypatch.setattr(Ladder, "intervals", lambda *_: itertools.repeat("intervals"))
    model = convolutional(0)
    limit = run(model, np.full((1, 72), 0.5))[0, 0] + 0.2
    assert relucid.verify(model, box(np.zeros(72), 1) & (Y[0] >= limit), timeout=30).verdict == "sat"


def test_progress_names_the_rungs_and_a_time_out_gives_the_best_bound(everything_is_large, monkeypatch, cpu_clock):
    reports, model = [], convolutional(0, size=24)
    region = box(np.zeros(2 * 24 * 24), 1)
    limit = run(model, np.random.default_rng(0).random((20, 2 * 24 * 24)))[:, 60].max() + 0.5
    monkeypatch.setattr(engine, "in_rounds", lambda _: itertools.repeat(None))
    result = relucid.verify(
        model, region & (Y[60] >= limit), timeout=1, threads=1, attack=False, on_progress=reports.append
    )
    stages = list(dict.fromkeys(report.stage.split(",")[0] for report in reports if report.stage))
    assert stages == ["intervals", "parallel planes", "back-substitution"]
    assert result.verdict == "timed-out"
    assert float(result.reason.split("margin is ")[1].split(",")[0]) == pytest.approx(reports[-1].bound, rel=0.01)


def test_a_network_beyond_the_memory_is_unknown(everything_is_large):
    result = relucid.verify(convolutional(0, size=48), box(np.zeros(2 * 48 * 48), 1) & (Y[0] >= 1e3), memory=2)
    assert result.verdict == "unknown" and "--memory" in result.reason


def test_warmup_has_compiled_all_that_the_passes_run(way):
    kernels = [
        each for module in (convolution, patches) for each in vars(module).values() if hasattr(each, "signatures")
    ]
    before = [len(each.signatures) for each in kernels]
    for model in (convolutional(0), sensitive(np.random.default_rng(0), np.ones(72), 2)):
        rungs(first_outputs(relucid.load_network(model), 2), (np.zeros(72), np.full(72, 0.01)))
    assert [len(each.signatures) for each in kernels] == before


def test_a_dynamic_quantizer_s_step_comes_from_unread_elements_too(way):
    """The largest argument of the quantizer varies, and nothing else reads it."""
    model = chain(
        [1, 2],
        *(dense([[1, 1], [1, -1]], [1, 2]), RELU, dense([[0.001, 0], [1e-6, 0], [255, 0]], [0.9, -1e-6, 1]), RELU),
        node("DynamicQuantizeLinear", name=["q", "s", "z"]),
        node("DequantizeLinear", "s", "z"),
        node("Slice", np.array([0]), np.array([2]), np.array([1])),
        *(dense([[1, 0.001]], [-0.2]), RELU),
    )
    ranges = relucid.bounds(model, box([-0.99, 0], [1, 0]))
    seen = run(model, [[x, 0] for x in np.linspace(-0.98, 1, 100)])
    assert ranges.lower[0] <= seen.min() and seen.max() <= ranges.upper[0]


def test_rows_that_copy_one_input_are_not_taken_for_a_box():
    model = chain([1, 1], dense([[1], [1]]), dense([[1, -1]], [-0.5]), RELU)
    assert relucid.bounds(model, box([-1], 1), arithmetic="real").unstable == [0]
