"""The layers of `branch` whose maps are not listed."""

import pickle
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from models import RELU, chain, dense, node, run

import relucid
from relucid import Y, box
from relucid.bounding import blocks, folding
from relucid.bounding import device as devices
from relucid.bounding.blocks import MappedBlock
from relucid.bounding.dual import FROM_PARENT, FROM_SCRATCH, Dual
from relucid.bounding.folding import FoldedNetwork
from relucid.bounding.ladder import back_substitute
from relucid.bounding.relevance import elements_read
from relucid.core.budget import Budget
from relucid.ops.maps import Convolution
from relucid.ops.views import AveragePool
from relucid.spec.ball import Ball
from relucid.spec.projection import BallProjection


def residual(pool):
    random = np.random.default_rng(0)
    return chain(
        [1, 1, 4, 4],
        node("Conv", random.normal(0, 0.5, (3, 1, 3, 3)), random.normal(0, 0.2, 3), pads=[1] * 4),
        node("Relu", name="skip"),
        node("Conv", random.normal(0, 0.3, (3, 3, 3, 3)), pads=[1] * 4),
        node("Add", "skip"),
        RELU,
        node(pool, kernel_shape=[3, 3]),
        node("ConvTranspose", random.normal(0, 0.5, (3, 1, 2, 2))),
        RELU,
        node("Flatten"),
        dense(random.normal(size=(1, 9))),
    )


def graph_of(model):
    network = relucid.load_network(model)
    return network.measuring(network.variables["Y"], np.zeros(1, int), np.ones(1))


def searched(bounds, device, splits, is_sent=True):
    """The folded network, and the bounds of its subproblems after so many splits."""
    folded = FoldedNetwork.of(bounds, Budget())
    dual = Dual(folded, folded.reading(bounds.graph.last, np.zeros(1, int)), device)
    dual = pickle.loads(pickle.dumps(dual)) if is_sent else dual
    batch = dual.improve(dual.roots(np.ones((1, 1)), np.full(1, -np.inf)), FROM_SCRATCH, np.inf, Budget()).subproblems
    for _ in range(splits):
        batch = dual.improve(dual.split(batch), FROM_PARENT, np.inf, Budget()).subproblems
    return folded, batch.bound


def mapped_blocks(folded):
    return sum(isinstance(block, MappedBlock) for layer in folded.layers for _, block in layer.blocks)


@pytest.fixture(params=["plain", "compiled"])
def product(request, monkeypatch):
    monkeypatch.setattr(blocks._MappedMatrix, "_is_worth_compiled_code", lambda *_: request.param == "compiled")


@pytest.mark.usefixtures("product")
@pytest.mark.parametrize(
    ("pool", "order", "device"),
    [("MaxPool", None, "cpu"), ("AveragePool", None, "cpu"), ("AveragePool", 2, "cpu"), ("MaxPool", 1, "torch")],
)
def test_the_bounds_are_those_of_listed_entries_and_hold_in_onnxruntime(pool, order, device, monkeypatch):
    if device == "torch":
        pytest.importorskip("array_api_compat.torch")
    device = devices.Device() if device == "cpu" else devices.TorchDevice("cpu")
    random, model = np.random.default_rng(1), residual(pool)
    centre, reach = random.random(16), np.where(np.arange(16) % 4, 0.1, 0)
    ball = order and Ball(centre, Fraction(1, 4), order)
    bounds = back_substitute(graph_of(model), (centre - reach, centre + reach), ball, Budget())
    with monkeypatch.context() as patch:
        patch.setattr(FoldedNetwork, "_is_listed", lambda *_: True)
        listed, expected = searched(bounds, device, 2)
    monkeypatch.setattr(folding, "_MOST_LISTED", 0)
    for name in ("_TINY_CELLS", "_SMALL_CELLS", "_THIN_FROM_SIZE"):
        monkeypatch.setattr(devices, name, 0)
    free, found = searched(bounds, device, 2)
    assert mapped_blocks(listed) == 0 and mapped_blocks(free) >= 3
    assert np.allclose(found, expected, atol=1e-3)
    points = centre[:, None] + reach[:, None] * random.choice([-1, 1], (16, 300))
    points = BallProjection(ball, "float32")(points) if ball else points
    assert bounds.low[bounds.graph.last][0] - 1e-3 < found.min() <= np.min(run(model, points.T.reshape(-1, 1, 1, 4, 4)))


def shuffled():
    """A convolution that is scaled, read twice, joined to another, pooled with padding, repeated and transposed."""
    random = np.random.default_rng(2)
    return chain(
        [1, 2, 4, 4],
        node("Conv", random.normal(0, 0.4, (4, 1, 3, 3)), random.normal(0, 0.2, 4), pads=[1] * 4, group=2),
        node("Mul", random.normal(size=(4, 1, 1)), name="twice"),
        node("LeakyRelu", alpha=0.2),
        node("Conv", random.normal(0, 0.4, (4, 4, 1, 1))),
        node("Concat", "twice", axis=1),
        node("Transpose", perm=[0, 1, 3, 2]),
        RELU,
        node("AveragePool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        node("Gather", np.array([0, 0, 1, 1]), axis=3),
        node("Conv", random.normal(0, 0.3, (3, 8, 2, 2))),
        node("Gather", np.array([0, 2, 2]), axis=1),
        RELU,
        node("Flatten"),
        dense(random.normal(size=(1, 9))),
    )


@pytest.mark.usefixtures("product")
@pytest.mark.parametrize("free_inputs", [1, 32])
def test_views_and_sums_around_a_convolution_keep_its_bounds(free_inputs, monkeypatch):
    def refuse(*_):
        raise AssertionError("a convolution or a pool is being listed")

    random, model = np.random.default_rng(3), shuffled()
    centre, reach = random.random(32), np.where(np.arange(32) < free_inputs, 4 / free_inputs, 0)
    bounds = back_substitute(graph_of(model), (centre - reach, centre + reach), None, Budget())
    with monkeypatch.context() as patch:
        patch.setattr(FoldedNetwork, "_is_listed", lambda *_: True)
        expected = searched(bounds, devices.Device(), 1)[1]
    for sliding in (Convolution, AveragePool):
        monkeypatch.setattr(sliding, "entries_of", refuse)
    found = searched(bounds, devices.Device(), 1)[1]
    points = centre + reach * random.uniform(-1, 1, (100, 32))
    assert np.allclose(found, expected, atol=1e-3) and found.min() <= np.min(run(model, points.reshape(-1, 1, 2, 4, 4)))


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
def test_units_that_the_property_does_not_read_are_left_out(pool):
    random = np.random.default_rng(4)
    first, second = (node("Conv", random.normal(0, 0.5, (2, 2, 3, 3)), pads=[1] * 4) for _ in range(2))
    model = chain([1, 2, 8, 8], first, RELU, node(pool, kernel_shape=[2, 2]), second, RELU, node("Flatten"))
    network, ends = relucid.load_network(model), (np.full(128, -1.0), np.ones(128))
    graph = network.measuring(network.variables["Y"].take(np.zeros(1, int)), np.zeros(1, int), -np.ones(1))
    bounds = back_substitute(graph, ends, None, Budget())
    bounds.is_read = {}
    whole, expected = searched(bounds, devices.Device(), 0)
    bounds.is_read = elements_read(graph)
    cut, found = searched(bounds, devices.Device(), 0)
    assert cut.starts[-1] - 128 < (whole.starts[-1] - 128) / 5
    outputs = np.array(run(model, random.choice([-1, 1], (200, 1, 2, 8, 8))))
    assert np.allclose(found, expected, rtol=0.02) and found[0] <= -outputs.reshape(200, -1)[:, 0].max()


def test_compiled_code_is_loaded_only_once_it_would_have_saved_time(monkeypatch):
    calls, by_stencil = [], blocks._MappedMatrix.by_stencil
    monkeypatch.setattr(blocks._MappedMatrix, "by_stencil", lambda *given: calls.append(1) or by_stencil(*given))
    bounds = back_substitute(graph_of(residual("MaxPool")), (np.zeros(16), np.ones(16)), None, Budget())
    searched(bounds, devices.Device(), 5, is_sent=False)
    assert not calls
    monkeypatch.setattr(devices, "_LOADING_SECONDS", 1e-4)
    searched(bounds, devices.Device(), 5, is_sent=False)
    assert calls


def test_memory_grows_with_the_activations_and_not_with_the_taps():
    random, shape = np.random.default_rng(0), (1, 48, 24, 24)
    size, taps = np.prod(shape), 2 * np.prod(shape) * 48 * 9
    first, second = (node("Conv", random.normal(0, 0.05, (48, 48, 3, 3)), pads=[1] * 4) for _ in range(2))
    model = chain(shape, first, RELU, second, RELU, node("Flatten"), dense(random.normal(size=(1, size))))
    centre = random.random(size)
    bounds = back_substitute(graph_of(model), (centre - 1e-4, centre + 1e-4), None, Budget(), inner=False)
    searched(bounds, devices.Device(), 0)  # imports and kernels are not what is measured
    tracemalloc.start()
    try:
        found = searched(bounds, devices.Device(), 1)[1]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * taps  # a listed tap takes 24 bytes or more
    assert bounds.low[bounds.graph.last][0] - 1e-3 < found.min() <= run(model, [centre.reshape(shape)]).item()


@pytest.mark.usefixtures("product")
def test_a_proof_through_matrix_free_layers_has_a_certificate(tmp_path, monkeypatch):
    monkeypatch.setattr(folding, "_MOST_LISTED", 0)
    model, region = residual("AveragePool"), box(np.full(16, -0.4), 0.4)
    ranges = relucid.bounds(model, region)
    unwanted = region & (Y[0] <= 0.7 * ranges.lower[0] + 0.3 * ranges.attained_lower[0])
    result = relucid.verify(model, unwanted, engine="branch", threads=1, certificate=tmp_path / "proof")
    assert result.verdict == "unsat" and result.statistics["subproblems"]
    assert relucid.check(tmp_path / "proof", model, unwanted)
