"""The layers of `branch` when their maps are too large to list."""

import pickle
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from models import RELU, chain, dense, node, run

import relucid
from relucid import Y, box
from relucid.bounding import device as devices
from relucid.bounding import folding
from relucid.bounding.backsub import back_substitute
from relucid.bounding.blocks import MappedBlock
from relucid.bounding.dual import FROM_PARENT, FROM_SCRATCH, Dual
from relucid.bounding.folding import FoldedNetwork
from relucid.core.budget import Budget
from relucid.spec.ball import Ball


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


def searched(bounds, device, splits):
    """The folded network, and the bounds of its subproblems after so many splits."""
    folded = FoldedNetwork.of(bounds, Budget())
    dual = pickle.loads(pickle.dumps(Dual(folded, folded.reading(bounds.graph.last, np.zeros(1, int)), device)))
    batch = dual.improve(dual.roots(np.ones((1, 1)), np.full(1, -np.inf)), FROM_SCRATCH, np.inf, Budget()).subproblems
    for _ in range(splits):
        batch = dual.improve(dual.split(batch), FROM_PARENT, np.inf, Budget()).subproblems
    return folded, batch.bound


def mapped_blocks(folded):
    return sum(isinstance(block, MappedBlock) for layer in folded.layers for block in layer.blocks.values())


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
    listed, expected = searched(bounds, device, 2)
    monkeypatch.setattr(folding, "_MOST_LISTED", 0)
    for name in ("_SMALL_CELLS", "_THIN_FROM_SIZE"):
        monkeypatch.setattr(devices, name, 0)
    free, found = searched(bounds, device, 2)
    assert mapped_blocks(listed) == 0 and mapped_blocks(free) >= 4
    assert np.allclose(found, expected, atol=1e-3)
    points = centre[:, None] + reach[:, None] * random.choice([-1, 1], (16, 300))
    points = ball.pulled_in(points, "float32") if ball else points
    assert bounds.low[bounds.graph.last][0] - 1e-3 < found.min() <= np.min(run(model, points.T.reshape(-1, 1, 1, 4, 4)))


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


def test_a_proof_through_matrix_free_layers_has_a_certificate(tmp_path, monkeypatch):
    monkeypatch.setattr(folding, "_MOST_LISTED", 0)
    model, region = residual("AveragePool"), box(np.full(16, -0.4), 0.4)
    ranges = relucid.bounds(model, region)
    unwanted = region & (Y[0] <= 0.7 * ranges.lower[0] + 0.3 * ranges.attained_lower[0])
    result = relucid.verify(model, unwanted, engine="branch", threads=1, certificate=tmp_path / "proof")
    assert result.verdict == "unsat" and result.statistics["subproblems"]
    assert relucid.check(tmp_path / "proof", model, unwanted)
