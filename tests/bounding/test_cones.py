"""Bounds on the cone of a few units, against those on the whole network and against onnxruntime."""

import numpy as np
import pytest
from models import RELU, chain, dense, node, run

import relucid
from relucid import Y, box
from relucid.bounding import ladder
from relucid.bounding.cones import cone_of
from relucid.bounding.device import Device
from relucid.bounding.dual import FROM_PARENT, Dual, Effort
from relucid.bounding.folding import FoldedNetwork
from relucid.core.budget import Budget
from relucid.search import heuristics
from relucid.search.branch import tighter_bounds

MIDDLES = {
    "plain": [],
    "average pool": [node("AveragePool", kernel_shape=[2, 2])],
    "max pool": [node("MaxPool", kernel_shape=[2, 2])],
    "groups": [node("Conv", np.full((4, 1, 2, 2), 0.4), group=2), node("Conv", np.full((2, 4, 1, 1), 0.3))],
    "transposed": [node("ConvTranspose", np.arange(16.0).reshape(2, 2, 2, 2) / 16, strides=[2, 2])],
    "residual": [node("Conv", np.full((2, 2, 3, 3), -0.1), pads=[1] * 4), node("Tanh"), node("Add", "first")],
}


def convolutions(middle):
    random = np.random.default_rng(0)
    first = node("Conv", random.normal(size=(2, 1, 2, 2))), node("Relu", name="first")
    second = node("Conv", random.normal(size=(3, 2, 2, 2))), RELU
    return *first, *MIDDLES[middle], *second, node("Conv", random.normal(size=(1, 3, 1, 1)))


@pytest.mark.parametrize("middle", MIDDLES)
def test_a_cone_gives_the_bounds_of_the_whole_network(middle):
    model = chain([1, 1, 8, 8], *convolutions(middle))
    graph = relucid.load_network(model).graph
    graph = graph.part_for([graph.last])
    bounds = ladder.back_substitute(graph, (np.full(64, -0.2), np.full(64, 0.3)), None, Budget())
    folded, elements = FoldedNetwork.of(bounds, Budget()), np.array([1, 2])
    last = folded.reading(graph.last, elements)
    cone, own_last = cone_of(folded, last)
    assert cone.starts[-1] < 0.8 * folded.starts[-1]
    found = []
    for dual in (Dual(folded, last, Device()), Dual(cone, own_last, Device())):
        roots = dual.roots(np.eye(2), np.full(2, -np.inf))
        found.append(dual.improve(roots, Effort(1, 0, 0), np.inf, Budget()).subproblems)
    assert np.allclose(found[0].bound, found[1].bound, atol=1e-9)
    halves = dual.improve(dual.split(found[1]), FROM_PARENT, np.inf, Budget()).subproblems
    seen = run(model, np.random.default_rng(0).choice([-0.2, 0.3], (300, 64)))[:, elements].min(axis=0)
    assert (halves.bound.reshape(2, 2).min(axis=0) <= seen + 1e-6).all()


@pytest.mark.parametrize(("shift", "verdict"), [(0, "sat"), (1, "unsat")])
def test_a_count_of_pixels_is_decided_by_tightening_its_last_layer_in_cones(shift, verdict, monkeypatch):
    """Each pixel is `relu(x) - relu(x)`, which is 0 but has loose bounds, less a constant or plus one."""
    monkeypatch.setattr(ladder, "_LARGE_FROM", 0)
    monkeypatch.setattr(heuristics, "LEAST_VARIABLES_FOR_CONES", 0)
    monkeypatch.setattr(heuristics, "ELEMENTS_IN_A_CONE", 8)
    monkeypatch.setattr(heuristics, "TAIL_SHARE", 0.6)
    cones = []
    monkeypatch.setattr(tighter_bounds, "cone_of", lambda *given: cones.append(given) or cone_of(*given))
    biases = np.where(np.arange(36) == 17, 0.01 - 0.02 * shift, -0.01).reshape(6, 6)
    model = chain(
        [1, 1, 6, 6],
        *(node("Conv", np.ones((2, 1, 1, 1))), RELU, node("Conv", np.ones((2, 2, 1, 1)) * [[[1]], [[-1]]]), RELU),
        *(node("Conv", np.ones((1, 2, 1, 1))), node("Add", biases), node("Sign"), node("Flatten"), dense([1] * 36)),
    )
    result = relucid.verify(model, box([-1] * 36, 1) & (Y[0] >= -35), timeout=20, arithmetic="real")
    assert result.verdict == verdict and (verdict == "sat" or cones)
