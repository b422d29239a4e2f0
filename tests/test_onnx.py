"""Every import rule against onnxruntime, and every operator's bounds against sampled values."""

import numpy as np
import onnx
import pytest
from models import RELU, chain, dense, node, run

import relucid
from relucid import InputError, Y, box
from relucid.basics.rounding import as_fractions
from relucid.formats.onnx import importer

RANDOM = np.random.default_rng(0)
IMAGE = [1, 2, 5, 6]


def w(*shape):
    return RANDOM.normal(size=shape)


def ints(*numbers):
    return np.array(numbers)


def image(*steps, **options):
    return chain(IMAGE, *steps, **options)


MODELS = {
    "gemm flags": chain([1, 3], node("Gemm", w(3, 3), w(3), transB=1, alpha=0.3, beta=-2.0)),
    "gemm transA": chain([3, 2], node("Gemm", w(3, 4), w(2, 1), transA=1)),
    "gemm, input second": chain([3, 1], node("Gemm", w(4, 3), position=1)),
    "gemm, input as bias": chain([1, 3], node("Gemm", w(3, 3), "X", beta=0.5)),
    "matmul W x": chain([3], node("MatMul", w(3, 3), position=1)),
    "matmul by a vector": chain([2, 3], node("MatMul", w(3))),
    "matmul, batched": chain([2, 2, 3], node("MatMul", w(2, 3, 4))),
    "matmul W x, batched": chain([2, 3, 2], node("MatMul", w(4, 3), position=1)),
    "conv": image(node("Conv", w(3, 2, 2, 3), w(3), strides=[2, 1], pads=[0, 1, 2, 1])),
    "conv groups dilation": image(node("Conv", w(4, 1, 2, 2), group=2, dilations=[2, 3])),
    "conv same upper": image(node("Conv", w(1, 2, 2, 2), auto_pad="SAME_UPPER", strides=[2, 1])),
    "conv same lower": image(node("Conv", w(1, 2, 2, 2), auto_pad="SAME_LOWER")),
    "conv whole image": image(node("Conv", w(3, 2, 5, 6), w(3))),
    "conv 1d, two samples": chain([2, 2, 7], node("Conv", w(3, 2, 3), w(3), strides=[3])),
    "conv 3d": chain([1, 1, 3, 3, 3], node("Conv", w(2, 1, 2, 2, 2))),
    "conv transpose": image(node("ConvTranspose", w(2, 3, 3, 2), w(3), strides=[2, 2], pads=[1, 0, 0, 1])),
    "conv transpose groups": image(
        node("ConvTranspose", w(2, 2, 2, 2), group=2, strides=[3, 2], dilations=[1, 2], output_padding=[1, 1])
    ),
    "conv transpose same": image(node("ConvTranspose", w(2, 1, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER")),
    "conv transpose shape": image(node("ConvTranspose", w(2, 1, 3, 3), strides=[2, 2], output_shape=[10, 12])),
    "average pool": image(node("AveragePool", kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2])),
    "average pool, pads count": image(
        node("AveragePool", kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2], count_include_pad=1, ceil_mode=1)
    ),
    "global pools": image(node("GlobalAveragePool", name="a"), node("GlobalMaxPool", source="X"), node("Sub", "a")),
    "max pool overlapping": image(node("MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])),
    "max pool ceil": image(node("MaxPool", kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1)),
    "max pool ceil, padded": image(node("MaxPool", kernel_shape=[2, 2], strides=[3, 3], pads=[1] * 4, ceil_mode=1)),
    "max pool stacked": image(*[node("MaxPool", kernel_shape=[2, 2], dilations=[1, 2])] * 2),
    "batch norm": image(node("BatchNormalization", [-1.5, 2.0], w(2), w(2), [0.5, 2.0], epsilon=0.01)),
    "normalisation": image(node("Sub", 0.5), node("Div", -0.25), node("Clip", 0.0, 1.0), weights_are_inputs=True),
    "constant minus x": image(node("Sub", w(2, 1, 1), position=1), node("Mul", w(6), position=1), node("Neg")),
    "broadcast up": chain([1, 3], node("Add", w(2, 1)), RELU, node("Add", "X")),
    "activations": image(node("LeakyRelu", alpha=-0.3), node("Sub", 0.4), node("Abs"), node("PRelu", w(2, 1, 1))),
    "clip, old style": image(node("Clip", min=-0.2), node("Clip", max=0.4), opset=9),
    "clip, one side": image(node("Clip", "", 0.2)),
    "clip, crossed": image(node("Clip", 1.0, -1.0), node("Add", "X")),
    "max and min": image(node("Neg", name="n"), node("Max", "X", w(6)), node("Min", 0.9), node("Min", "n", w(5, 1))),
    "residual": chain(
        [1, 3], dense(w(3, 3)), RELU, node("Add", "X", name="r"), dense(w(3, 3)), RELU, node("Sum", "r", "X")
    ),
    "x plus x": chain([1, 3], node("Add", "X"), node("Mean", "X", w(3))),
    "concat": chain([1, 3], RELU, node("Concat", w(1, 2), "X", axis=-1), node("Abs")),
    "split": image(node("Split", ints(2, 4), axis=3, name=["a", "b"]), node("Concat", "a", source="b", axis=3), RELU),
    "split unevenly": image(node("Split", axis=2, num_outputs=2, name=["a", "b"]), node("Relu", source="b")),
    "slice": image(node("Slice", ints(-1, 1), ints(-100, 2**62), ints(3, -2), ints(-2, 2)), RELU),
    "slice, old style": image(node("Slice", starts=[1], ends=[-1], axes=[2]), opset=9),
    "gather": image(node("Gather", ints([0, -1], [2, 2]), axis=2), RELU),
    "pad": image(node("Pad", ints(0, 0, 1, -1, 0, 1, 0, 2), 1.5), RELU),
    "pad reflect": image(node("Pad", ints(2, 1), "", ints(-1), mode="reflect")),
    "channels last": chain(
        [1, 5, 6, 2], node("Transpose", perm=[0, 3, 1, 2]), node("Conv", w(2, 2, 2, 2)), node("Transpose"), RELU
    ),
    "squeeze and tile": image(
        node("Squeeze", ints(0)), node("Unsqueeze", ints(1, -1)), node("Tile", ints(1, 2, 1, 1, 1))
    ),
    "expand and reduce": chain(
        [1, 3],
        node("Expand", ints(2, 2, 1)),
        node("Mul", w(2, 2, 3)),
        node("ReduceMin", ints(0)),
        node("ReduceSum", ints(-1)),
    ),
    "dropout with mask": image(node("Dropout", name=["kept", "mask"]), node("Identity"), node("Cast", to=1)),
    "exporter plumbing": chain(
        ["batch", 2, 3],
        node("Shape"),
        node("Gather", np.array(0)),
        node("Mul", np.array(1)),
        node("Unsqueeze", ints(0)),
        node("Concat", ints(-1), axis=0),
        node("Reshape", "X", position=1),
        dense(w(2, 6)),
    ),
    "folded weights": chain(
        [1, 3],
        node("Sqrt", [2.0, 4.0, 9.0], source=None),
        node("Div", w(2, 3), position=1),
        node("Transpose"),
        node("MatMul", "X", position=1),
    ),
    "sigmoid and tanh": chain([1, 3], dense(3 * w(4, 3)), node("Sigmoid"), dense(3 * w(2, 4), w(2)), node("Tanh")),
    "softplus": chain([1, 3], dense(3 * w(3, 3)), node("Softplus"), node("Sub", "X")),
    "softmax": chain([1, 3], dense(w(5, 3)), node("Softmax")),
    "softmax on an axis": chain([2, 3, 1], node("Softmax", axis=1)),
    "softmax, old style": chain([1, 2, 2], node("Softmax"), opset=11),
    "float64": chain([1, 3], dense(w(2, 3), w(2)), RELU, dtype=np.float64),
}


def outputs(network, points):
    return network.variables["Y"].read(network.graph.evaluate(points.T)).T


@pytest.mark.parametrize("name", MODELS)
def test_graph_computes_what_onnxruntime_does(name):
    network = relucid.load_network(MODELS[name])
    points = np.random.default_rng(1).normal(size=(8, network.graph.input_size)).astype(np.float32).astype(float)
    expected = run(MODELS[name], points)
    np.testing.assert_allclose(outputs(network, points), expected, atol=2e-5)
    if network.graph.is_piecewise_linear and name not in (
        "batch norm",
        "folded weights",
    ):  # their square roots are irrational
        np.testing.assert_allclose(outputs(network, as_fractions(points[:1])).astype(float), expected[:1], atol=2e-5)


@pytest.mark.parametrize("name", MODELS)
def test_a_value_that_onnxruntime_reaches_is_never_refuted(solve, name):
    network, random = relucid.load_network(MODELS[name]), np.random.default_rng(2)
    if not network.graph.is_piecewise_linear and solve.keywords["engine"] in ("planet", "star", "milp"):
        with pytest.raises(InputError, match="needs a piecewise-linear network"):
            solve(network, box(np.zeros(network.graph.input_size), 1) & (Y[0] >= 0.5))
        return
    low = random.normal(size=network.graph.input_size)
    high = low + 2 * (random.permutation(len(low)) < 5)
    samples = run(MODELS[name], low + (high - low) * random.integers(0, 5, (40, len(low))) / 4)
    direction = random.normal(size=samples.shape[1])
    total = sum(weight * Y[i] for i, weight in enumerate(direction))
    assert solve(network, box(low, high) & (total >= (samples @ direction).max() - 1e-3)).verdict == "sat"
    assert solve(network, box(low, high) & (total >= 1e4)).verdict == "unsat"


REFUSED = {
    r"unsupported operators: node 'n0' \(Sin\), node 'n2' \(Erf\)": image(node("Sin"), RELU, node("Erf")),
    r"node 'n0' \(Pow\): input 1 depends on the network's input": image(node("Pow", "X")),
    r"node 'n0' \(Div\): it divides by zero": image(node("Div", 0.0)),
    r"node 'n0' \(Gemm\): a weight is NaN": chain([1, 1], dense(np.nan)),
    r"node 'n0' \(MatMul\): the shapes \[1, 3\] and \[2, 2\] do not fit": chain([1, 3], node("MatMul", w(2, 2))),
    r"node 'n0' \(Reshape\): its inputs or attributes are invalid": image(node("Reshape", ints(7))),
    r"node 'n0' \(Dropout\): it is in training mode": image(node("Dropout", 0.5, True)),
    r"node 'n0' \(Cast\): a cast from float32 to int64": image(node("Cast", to=7)),
    r"node 'n0' \(Expand\): a tensor of .* is over the limit": chain([1, 1], node("Expand", ints(10**6, 10**6))),
    r"node 'n0' \(RandomNormal\): its result is random": image(
        node("RandomNormal", source=None, shape=[1]), node("Add", "X")
    ),
    r"node 'n0' \(Conv\): relucid's reading of it differs": chain(
        [1, 1, 4], node("Conv", w(1, 1, 1), strides=[4], auto_pad="SAME_UPPER"), node("Sub", 1e4), RELU
    ),
    r"node 'n0' \(LeakyRelu\): its slope is NaN": image(node("LeakyRelu", alpha=np.nan)),
    r"node 'n0' \(Erf\): relucid cannot follow": image(node("Erf", 0.5, source=None), node("Add", "X")),
    r"output 't0' is empty": image(node("Slice", ints(0), ints(0))),
    r"'nowhere' is used": image(node("Add", "nowhere")),
    r"input 'X' needs a fixed size": chain([1, "width"], RELU),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusal_names_file_node_and_cause(tmp_path, message):
    onnx.save(REFUSED[message], tmp_path / "bad.onnx")
    with pytest.raises(InputError, match=r"bad\.onnx: .*" + message):
        relucid.load_network(tmp_path / "bad.onnx")


def test_a_wrong_import_rule_is_caught_by_onnxruntime(monkeypatch):
    monkeypatch.setitem(importer._RULES, "Relu", importer._RULES["Abs"])
    with pytest.raises(InputError, match="differs from onnxruntime"):
        relucid.load_network(image(RELU))


def test_external_weights_load_from_the_models_folder(tmp_path):
    path = tmp_path / "net.onnx"
    onnx.save(chain([1, 1], dense(2)), path, save_as_external_data=True, size_threshold=0, location="weights")
    assert relucid.verify(path, box(0, 1) & (Y[0] > 2)).verdict == "unsat"
    (tmp_path / "weights").unlink()
    with pytest.raises(InputError, match="external weights"):
        relucid.load_network(path)
