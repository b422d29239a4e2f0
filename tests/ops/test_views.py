"""Maps that never list their entries, against the matrices that those entries make."""

import numpy as np
import pytest
import torch
from devices import LikeAGpu
from models import chain, node, run

import relucid
from relucid.core.rounding import as_fractions
from relucid.formats.onnx import layers
from relucid.formats.onnx.convolution import in_the_runtime
from relucid.ops.maps import Convolution, Dense, Sparse
from relucid.ops.views import AveragePool, DiagonalPlusRankOne, MatrixProduct, View
from relucid.ops.windows import Windows

RANDOM = np.random.default_rng(0)
WINDOWS = Windows((5, 4), (3, 2), (2, 1), (1, 2), (1, 1), (3, 4))


def weights(*shape):
    return RANDOM.integers(-9, 10, shape) / 4


def views(*shape):
    """One of a whole source, one of a part in another order, and one that reads some elements twice."""
    size = int(np.prod(shape))
    picks = np.arange(size), RANDOM.permutation(size + 3)[:size], RANDOM.integers(0, size, size)
    return [View(index.reshape(shape), length) for index, length in zip(picks, (size, size + 3, size), strict=True)]


MAPS = [
    *(MatrixProduct(weights(stack, 4, 5), view) for stack in (1, 2) for view in views(2, 3, 4)),
    *(MatrixProduct(weights(stack, 5, 3), view, weights_first=True) for stack in (1, 2) for view in views(2, 3, 4)),
    *(MatrixProduct(weights(6, 1, 1), view) for view in views(6, 1, 1)),
    *(AveragePool(weights(12), view, WINDOWS) for view in views(2, 5, 4)),
    *(DiagonalPlusRankOne(weights(3, 2, 4), view) for view in views(2, 4)),
    *(Convolution(weights(2, 3, 2, 6), WINDOWS, transposed) for transposed in (False, True)),
]


def matrix_of(linear, entries):
    matrix = np.zeros(linear.shape)
    np.add.at(matrix, entries[:2], entries[2])
    return matrix


@pytest.mark.parametrize("linear", MAPS, ids=lambda each: type(each).__name__)
@pytest.mark.parametrize("batch", [1, 3])
def test_every_way_of_applying_a_map_agrees(linear, batch):
    matrix, (outputs, inputs) = matrix_of(linear, linear.entries()), linear.shape
    x, y = weights(inputs, batch), weights(outputs, batch) * (RANDOM.random((outputs, 1)) < 0.5)
    assert np.array_equal(linear.apply(x), matrix @ x)
    assert np.array_equal(linear.apply_transpose(y), matrix.T @ y)
    exact = linear.with_weights(as_fractions(linear.weights))
    assert np.array_equal(exact.apply(as_fractions(x)), matrix @ x)
    assert np.array_equal(exact.apply_transpose(as_fractions(y)), matrix.T @ y)
    is_chosen = y[:, 0] != 0
    assert np.array_equal(matrix_of(linear, linear.entries_of(np.flatnonzero(is_chosen))), matrix * is_chosen[:, None])
    assert (linear.reads(is_chosen) >= matrix[is_chosen].any(axis=0)).all()
    assert np.count_nonzero(matrix, axis=1).max() <= linear.fan_in <= linear.longest_sum


def scattered(outputs, inputs, entries):
    return Sparse(weights(entries), *(RANDOM.integers(0, size, entries) for size in (outputs, inputs)), outputs, inputs)


OTHER_WINDOWS = [
    Windows((6, 6), (3, 3), (2, 2), (1, 1), (1, 1), (3, 3)),  # even padding, of which the last is never read
    Windows((9,), (2,), (3,), (1,), (0,), (2,)),  # the last window stops far short of the end
    Windows((3, 2, 3), (2, 2, 2), (1, 1, 2), (1, 1, 1), (0, 1, 0), (3, 2, 2)),
    Windows((2, 2, 2, 3), (1, 2, 1, 2), (1,) * 4, (1,) * 4, (0,) * 4, (2, 1, 2, 2)),  # PyTorch has no such kernel
]
OTHER_MAPS = [
    Dense(weights(3, 5)),
    Sparse(weights(4), np.arange(4), np.arange(4), 4, 4),
    scattered(4, 5, 30),
    scattered(400, 500, 3000),
    *(Convolution(weights(2, 3, 2, int(np.prod(windows.kernel))), windows) for windows in OTHER_WINDOWS),
]


@pytest.mark.parametrize("linear", MAPS + OTHER_MAPS, ids=lambda each: type(each).__name__)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_map_works_on_a_device_and_sends_its_weights_there_once(linear, dtype):
    matrix = matrix_of(linear, linear.entries())
    for batch in (1, 3):
        x, y = (torch.tensor(weights(size, batch), dtype=dtype) for size in linear.shape[::-1])
        with LikeAGpu() as gpu:
            forward, backward = linear.apply(x), linear.apply_transpose(y)
        assert forward.dtype == backward.dtype == dtype and not gpu.downloads
        assert np.array_equal(forward, matrix @ x.numpy()) and np.array_equal(backward, matrix.T @ y.numpy())
    assert not gpu.uploads


STEADY_WINDOWS = [  # with a stride of 1, the transpose is a Conv unless the padding is longer than the kernel
    Windows((5, 4), (3, 2), (1, 1), (1, 2), (1, 0), (5, 3)),
    Windows((3,), (2,), (1,), (1,), (2,), (5,)),
]


@pytest.mark.parametrize("windows", [WINDOWS, *OTHER_WINDOWS, *STEADY_WINDOWS])
@pytest.mark.parametrize(("groups", "outputs", "inputs"), [(1, 3, 2), (2, 2, 3), (4, 1, 1)])
def test_onnxruntime_s_convolution_is_the_same_map(windows, groups, outputs, inputs):
    own = Convolution(weights(groups, outputs, inputs, int(np.prod(windows.kernel))).astype("float32"), windows)
    matrix, (y, x) = matrix_of(own, own.entries()), (weights(size, 3).astype("float32") for size in own.shape)
    for linear in (own, in_the_runtime(own, threads=2)):
        assert np.array_equal(linear.apply(x), matrix @ x) and np.array_equal(linear.apply_transpose(y), matrix.T @ y)


@pytest.mark.parametrize(
    ("shape", "step"),
    [
        ([2, 3, 4], node("MatMul", weights(4, 5))),
        ([2, 3, 4], node("MatMul", weights(4))),
        ([2, 3, 4], node("MatMul", weights(5, 3), position=1)),
        ([3, 4], node("MatMul", weights(2, 5, 3), position=1)),
        ([2, 1, 3, 4], node("MatMul", weights(3, 4, 2))),
        ([2, 3, 4], node("ReduceMean", np.array([1]))),
    ],
)
def test_a_large_product_is_imported_as_the_same_function_with_the_same_hash(shape, step, monkeypatch):
    model = chain(shape, step)
    listed = relucid.load_network(model).graph.nodes[-1].op.terms[0].map
    monkeypatch.setattr(layers, "_MOST_LISTED_ENTRIES", 0)
    network, x = relucid.load_network(model), weights(int(np.prod(shape)))
    viewed = network.graph.nodes[-1].op.terms[0].map
    assert viewed.reads_a_view and np.array_equal(viewed.listed_weights, listed.listed_weights)
    assert np.allclose(network.variables["Y"].read(network.graph.evaluate(x[:, None]))[:, 0], run(model, [x])[0])


def test_nodes_have_the_shapes_of_their_tensors():
    pools = node("MaxPool", kernel_shape=[2, 2], strides=[2, 2]), node("AveragePool", kernel_shape=[2, 1])
    model = chain([1, 2, 8, 6], node("Conv", weights(3, 2, 3, 3), weights(3)), node("Relu"), *pools)
    graph = relucid.load_network(model).graph
    assert list(dict.fromkeys(graph.shapes.values())) == [(1, 2, 8, 6), (1, 3, 6, 4), (1, 3, 3, 2), (1, 3, 2, 2)]
    assert graph.nodes[-2].op.windows.kernel == (2, 2) and "groups" not in vars(graph.nodes[-2].op)
