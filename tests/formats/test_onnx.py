"""Every import rule against onnxruntime, and every operator's bounds against sampled values."""

from functools import cache

import numpy as np
import onnx
import pytest
from models import RELU, assert_encloses_onnxruntime, chain, dense, node, run
from onnx.numpy_helper import from_array

import relucid
from relucid import InputError, Y, box
from relucid.core.rounding import as_fractions
from relucid.formats.onnx import translation
from relucid.graph.execution import as_executed
from relucid.graph.intervals import propagate

RANDOM = np.random.default_rng(0)
IMAGE = [1, 2, 5, 6]
SPELT = ["Elu", "Erf", "Gelu", "HardSwish", "Mish", "Selu", "Softsign"]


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
    "log softmax": chain([2, 3], node("Mul", w(3)), node("LogSoftmax", axis=0), node("LogSoftmax")),
    "hard sigmoid": chain([1, 3], node("HardSigmoid", alpha=0.7), node("Sub", "X")),
    **{name: chain([1, 3], dense(w(2, 3)), node(name), opset=22) for name in SPELT},
    "elu, celu": chain([1, 3], node("Elu", alpha=1.5), node("Celu", alpha=0.3)),
    "gelu by tanh": chain([1, 3], node("Gelu", approximate="tanh"), opset=20),
    "swish": chain([1, 3], node("Swish", alpha=0.7), opset=24),
    "product": chain([2, 1], node("Transpose"), RELU, node("Mul", "X"), node("Mul", 0.1)),
    "matmul of two tensors": chain([2, 2], node("Add", w(2, 1, 2)), node("MatMul", "X")),
    "gemm of two tensors": chain([1, 3], RELU, node("Gemm", "X", w(1), transB=1, alpha=0.5)),
    "powers": chain([1, 4], node("Pow", [2.0, 0.0, 3.0, 1.0]), node("Pow", ints(1))),
    "root and quotient": chain([1, 2], node("Abs"), node("Add", 1.0), node("Sqrt"), node("Div", "X", position=1)),
    "norms": chain([2, 2], node("ReduceL2", ints(0)), node("Sub", "X"), node("ReduceL1", ints(1), keepdims=0)),
    "layer norm": chain([1, 3], node("LayerNormalization", w(3), w(3), epsilon=2.0)),
    "rms norm": chain([1, 3], node("RMSNormalization", w(3), epsilon=2.0), opset=23),
    "instance norm": chain([1, 2, 2], node("InstanceNormalization", w(2), w(2), epsilon=2.0)),
    "group norm": chain([1, 4, 1], node("GroupNormalization", w(4), w(4), num_groups=2, epsilon=2.0), opset=21),
    "einsum": image(node("Einsum", w(6, 2, 3), equation="...chw,wck->k...h")),
    "einsum, implicit trace": chain([2, 3, 3], node("Einsum", equation="bii")),
    "einsum of two tensors": chain([2, 2], RELU, node("Einsum", "X", equation="ij,kj")),
    "cumulative sum": image(node("CumSum", np.array(-1), exclusive=1, reverse=1), node("CumSum", np.array(1))),
    "depth and space": chain(
        [1, 8, 1, 2],
        node("DepthToSpace", blocksize=2, mode="CRD"),
        node("SpaceToDepth", blocksize=2),
        node("Mul", w(8, 1, 1)),
        node("DepthToSpace", blocksize=2),
    ),
    "gathers and where": chain(
        [2, 3],
        node("GatherElements", ints([2, 0], [-1, 1]), axis=1),
        node("GatherND", ints([1], [0]), batch_dims=1),
        node("Where", np.array([[True], [False]]), w(2), position=1),
    ),
    "resize": image(node("Resize", "", [1.0, 1.0, 1.5, 0.7], mode="linear"), node("Resize", "", "", ints(1, 2, 9, 3))),
    "upsample": image(node("Upsample", [1.0, 1.0, 2.0, 1.5], mode="linear"), opset=9),
    "upsample, old style": image(node("Upsample", scales=[1.0, 1.0, 2.0, 3.0]), opset=7),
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


@cache
def loaded(name):
    return relucid.load_network(MODELS[name])


@pytest.mark.parametrize("name", MODELS)
def test_a_value_that_onnxruntime_reaches_is_never_refuted(solve, name):
    network, random = loaded(name), np.random.default_rng(2)
    if not network.graph.is_piecewise_linear and solve.keywords["engine"] in ("planet", "star", "milp"):
        with pytest.raises(InputError, match="needs a piecewise-linear network"):
            solve(network, box(np.zeros(network.graph.input_size), 1) & (Y[0] >= 0.5))
        return
    low = random.normal(size=network.graph.input_size)
    is_free = random.permutation(len(low)) < 5
    high = np.where(is_free, low + 2, low)
    samples = run(MODELS[name], low + (high - low) * random.integers(0, 5, (40, len(low))) / 4)
    direction = random.normal(size=samples.shape[1])
    total = sum(weight * Y[i] for i, weight in enumerate(direction))
    slack = 1e-3 if network.graph.is_piecewise_linear else 1e-2  # `branch` cuts a curve into only so many parts
    assert solve(network, box(low, high) & (total >= (samples @ direction).max() - slack)).verdict == "sat"
    assert solve(network, box(low, high) & (total >= 1e4)).verdict == "unsat"


REFUSED = {
    r"unsupported operators: node 'n0' \(Sinh\), node 'n2' \(Cosh\), node 'n3' \(my.Relu\)": image(
        node("Sinh"), RELU, node("Cosh"), node("Relu", 1.0, domain="my")
    ),
    r"node 'n0' \(Pow\): input 1 depends on the network's input": image(node("Pow", "X")),
    r"node 'n0' \(Div\): it divides by zero": image(node("Div", 0.0)),
    r"node 'n0' \(Gemm\): a weight is NaN": chain([1, 1], dense(np.nan)),
    r"node 'n0' \(MatMul\): the shapes \[1, 3\] and \[2, 2\] do not fit": chain([1, 3], node("MatMul", w(2, 2))),
    r"node 'n0' \(Reshape\): its inputs or attributes are invalid": image(node("Reshape", ints(7))),
    r"node 'n0' \(Dropout\): it is in training mode": image(node("Dropout", 0.5, True)),
    r"node 'n0' \(Cast\): a cast from float32 to object": image(node("Cast", to=8)),
    r"node 'n0' \(Expand\): a tensor of .* is over the limit": chain([1, 1], node("Expand", ints(10**6, 10**6))),
    r"node 'n0' \(RandomNormal\): its result is random": image(
        node("RandomNormal", source=None, shape=[1]), node("Add", "X")
    ),
    r"node 'n0' \(Conv\): relucid's reading of it differs": chain(
        [1, 1, 4], node("Conv", w(1, 1, 1), strides=[4], auto_pad="SAME_UPPER"), node("Sub", 1e4), RELU
    ),
    r"node 'n0' \(LeakyRelu\): its alpha is NaN": image(node("LeakyRelu", alpha=np.nan)),
    r"node 'n0' \(Cosh\): relucid cannot follow": image(node("Cosh", 0.5, source=None), node("Add", "X")),
    r"node 'n0' \(Resize\): only the nearest and linear": image(node("Resize", "", [1.0, 1, 2, 2], mode="cubic")),
    r"node 'n0' \(Resize\): a tensor of .* is over the limit": image(node("Resize", "", [1.0, 1, 1e5, 1e5])),
    r"node 'n0' \(Pow\): an exponent is beyond the limit": image(node("Pow", 65.0)),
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
    monkeypatch.setitem(translation._RULES, "Relu", translation._RULES["Abs"])
    with pytest.raises(InputError, match="differs from onnxruntime"):
        relucid.load_network(image(RELU))


COORDINATES = ["align_corners", "asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"]


@pytest.mark.parametrize("name", [name for name in MODELS if name != "float64"])
def test_the_float32_error_terms_cover_onnxruntime(name):
    random, size = np.random.default_rng(3), loaded(name).graph.input_size
    points = random.normal(size=(12, size)) * np.geomspace(1e-3, 30, 12)[:, None] + random.choice([0, 0, 100], (12, 1))
    assert_encloses_onnxruntime(MODELS[name], points.astype(np.float32))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("coordinates", [*COORDINATES, "tf_crop_and_resize", "tf_half_pixel_for_nn"])
def test_resize_in_every_coordinate_mode(mode, coordinates):
    random, roi = np.random.default_rng(4), [0, 0, -0.1, 0.2, 1, 1, 0.8, 1.1]
    options = {"mode": mode, "coordinate_transformation_mode": coordinates, "extrapolation_value": 2.5}
    targets = [
        [[1.0, 1, 2, 0.5]],
        [[1.0, 1, 0.7, 2.3]],
        [np.zeros(0), ints(1, 2, 1, 7)],
        [np.zeros(0), ints(1, 2, 13, 4)],
    ]
    for target, rule in zip(targets, ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"), strict=True):
        model = image(
            node("Resize", roi, *target, nearest_mode=rule, **options), opset=11 if "nn" in coordinates else 19
        )
        points = (random.normal(size=(3, 60)) * 10.0 ** random.integers(-4, 4, (3, 60))).astype(np.float32)
        assert_encloses_onnxruntime(model, points)


def test_a_variance_may_be_taken_as_a_difference_of_two_means():
    x = np.float32([10020.7, 9970.1, 10011.9])
    executed = as_executed(relucid.load_network(chain([1, 3], node("LayerNormalization", np.ones(3), epsilon=10.0))))
    enclosure = propagate(executed.graph, x.astype(float), x.astype(float))
    in_one_pass = (x - x.mean()) / np.sqrt((x * x).mean() - x.mean() ** 2 + 10)
    low, high = (executed.variables["Y"].read(end) for end in (enclosure.low, enclosure.high))
    assert (low <= in_one_pass).all() and (in_one_pass <= high).all() and np.isfinite(high - low).all()


def saved_apart(folder, location="weights", **entries):
    """2 x + 1, with the weights in a file of their own, and then their entries changed."""
    model = chain([1, 1], dense(2), node("Constant", source=None, value=from_array(np.float32([1]))), node("Add", "t0"))
    path, options = folder / "net.onnx", {"size_threshold": 0, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=True, location="weights", **options)
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = str((entries | {"location": location}).get(entry.key, entry.value))
    path.write_bytes(model.SerializeToString())
    return path


def test_external_weights_load_from_the_models_folder(tmp_path):
    path = saved_apart(tmp_path)
    assert [relucid.verify(path, box(0, 1) & (Y[0] > level)).verdict for level in (2.9, 3.0001)] == ["sat", "unsat"]
    (tmp_path / "weights").unlink()
    with pytest.raises(InputError, match="'weights' are not in the model's folder"):
        relucid.load_network(path)


@pytest.mark.parametrize("location", ["../other", "{}/other", "link"])
def test_external_weights_outside_the_folder_are_refused(tmp_path, location):
    (tmp_path / "other").write_bytes(bytes(64))
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "link").symlink_to(tmp_path / "other")
    with pytest.raises(InputError, match="lie outside the model's folder"):
        relucid.load_network(saved_apart(tmp_path / "model", location.format(tmp_path)))


@pytest.mark.parametrize(
    ("length", "message"), [(2**40, "over the limit"), (999, "cannot be read"), ("x", "cannot be")]
)
def test_external_weights_of_a_wrong_length_are_refused(tmp_path, length, message):
    with pytest.raises(InputError, match=message):
        relucid.load_network(saved_apart(tmp_path, length=length))
