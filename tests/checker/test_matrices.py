"""The checker's own convolution, against onnxruntime and in whole certificates."""

import tracemalloc

import numpy as np
import pytest
from models import RELU, chain, dense, node, run

import relucid
from relucid import Y, box
from relucid.checker import matrices
from relucid.checker.matrices import Block, StencilMatrix
from relucid.ops import maps

NORMAL = np.random.default_rng(0).normal
LAYERS = {
    "strided": node("Conv", NORMAL(size=(3, 4, 3, 2)), strides=[2, 1], pads=[1, 0, 2, 1]),
    "grouped and dilated": node("Conv", NORMAL(size=(6, 2, 2, 2)), group=2, dilations=[2, 3]),
    "transposed": node("ConvTranspose", NORMAL(size=(4, 3, 3, 3)), strides=[2, 2], pads=[1, 0, 0, 1], group=2),
    "average pool": node("AveragePool", kernel_shape=[2, 3], strides=[2, 1]),
}


@pytest.fixture
def list_nothing(monkeypatch):
    monkeypatch.setattr(matrices, "_FEW_ENTRIES", 0)
    monkeypatch.setattr(matrices, "_FEW_ENTRIES_PER_ELEMENT", 0)
    monkeypatch.setattr(matrices, "_GATHERED_CELLS", 500)


def only_block(model):
    ((_, op),) = relucid.load_network(model).graph.affine()
    return Block(*op.terms)


@pytest.mark.usefixtures("list_nothing")
@pytest.mark.parametrize("name", LAYERS)
def test_a_stencil_is_the_matrix_that_onnxruntime_applies(name):
    model = chain([1, 4, 5, 6], LAYERS[name])
    block, matrix = only_block(model), run(model, np.eye(120)).T.astype(float)
    assert isinstance(block.weights, StencilMatrix)
    on_outputs, on_inputs = np.split(np.random.default_rng(1).normal(size=(3, sum(matrix.shape))), [len(matrix)], 1)
    np.testing.assert_allclose(on_outputs @ block.weights, on_outputs @ matrix, atol=1e-6)
    np.testing.assert_allclose(on_inputs @ block.sizes.T, on_inputs @ np.abs(matrix).T, atol=1e-6)
    np.testing.assert_allclose(block.sizes.sum(axis=0), np.abs(matrix).sum(axis=0), atol=1e-6)
    assert block.longest_sum == max(np.count_nonzero(matrix, axis=axis).max() for axis in (0, 1))


def test_a_large_convolution_takes_no_room_for_its_entries():
    model = chain([1, 32, 32, 32], node("Conv", NORMAL(size=(32, 32, 3, 3)), pads=[1] * 4))  # 9 million entries
    relucid.load_network(model)  # so that the imports do not count
    tracemalloc.start()
    pulled = np.ones((1, 32**3)) @ only_block(model).weights
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert pulled.shape == (1, 32**3) and peak < 10 * 2**20


def test_a_certificate_checks_with_either_form_and_none_of_the_operators_arithmetic(tmp_path, request, monkeypatch):
    random = np.random.default_rng(1)
    first = node("Conv", random.normal(size=(2, 1, 2, 2)), random.normal(size=2), pads=[1, 1, 0, 0])
    second = node("Conv", random.normal(size=(2, 2, 2, 2)), random.normal(size=2))
    model = chain([1, 1, 3, 3], first, RELU, second, RELU, node("Flatten"), dense(random.normal(size=8)))
    network, region = relucid.load_network(model), box([-0.3] * 9, 0.3)
    beyond_reach = region & (Y[0] >= relucid.bounds(network, region).upper[0] - 0.01)
    listed, unlisted = tmp_path / "listed.cert", tmp_path / "unlisted.cert"
    assert relucid.verify(network, beyond_reach, certificate=listed).verdict == "unsat"
    request.getfixturevalue("list_nothing")
    assert relucid.verify(network, beyond_reach, certificate=unlisted).verdict == "unsat"
    for name in ("apply", "apply_transpose", "entries"):
        monkeypatch.setattr(maps.Convolution, name, None)
    assert relucid.check(listed, network, beyond_reach) and relucid.check(unlisted, network, beyond_reach)
