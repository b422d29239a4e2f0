"""A reduced model is the user's own, with only what was reduced changed. onnxruntime is the judge."""

import json
from collections import Counter

import numpy as np
import onnx
import pytest
from models import RELU, chain, dense, node, perceptron, run
from onnx import helper, numpy_helper
from reduction.test_reduce import FLATTEN, LENET, PADS, assert_valid, exact_outputs, inputs_for, matrices, operators

import relucid
from relucid import InputError, box
from relucid.cli import run as run_command
from relucid.formats.onnx.runtime import onnxruntime, optimised
from relucid.reduction import units

RANDOM = np.random.default_rng(1)


def w(*shape):
    return RANDOM.normal(size=shape) / np.sqrt(np.prod(shape[1:]))


def conv(outputs, inputs, size=1, **options):
    return node("Conv", w(outputs, inputs, size, size), 0.5 + w(outputs) / 4, **options)


def linear(inputs, outputs, **options):
    return node("MatMul", w(outputs, inputs).T, **options), node("Add", w(outputs) / 4)


def reshape(*shape, **options):
    return node("Reshape", np.array(shape), **options)


def heads(source, name, order):
    """Four heads of 2, with the batch's length read from the input's shape, as PyTorch writes it."""
    return node("Reshape", "split", source=source), node("Transpose", perm=order, name=name)


BLOCKS = {  # each with the shapes of its weights once half of its units have gone
    "inverted residual": (
        chain(
            ["n", 2, 4, 4],
            *(conv(6, 2), node("Identity", name="skip"), conv(16, 6), node("HardSwish")),
            *(conv(16, 1, 3, group=16, pads=PADS), node("BatchNormalization", *(1 + w(4, 16) ** 2))),
            *(node("Relu", name="wide"), node("GlobalAveragePool"), conv(4, 16), RELU, conv(16, 4)),
            *(node("HardSigmoid"), node("Mul", "wide"), conv(6, 16), node("Add", "skip"), FLATTEN, dense(w(3, 96))),
        ),
        [(6, 2, 1, 1), (8, 6, 1, 1), (8, 1, 3, 3), (2, 8, 1, 1), (8, 2, 1, 1), (6, 8, 1, 1), (3, 96)],
    ),
    "concatenation": (
        chain(
            ["n", 2, 4, 4],
            *(conv(8, 2), node("Relu", name="skip"), node("MaxPool", kernel_shape=[2, 2], strides=[2, 2])),
            *(conv(6, 8), RELU, node("Resize", "", np.array([1.0, 1, 2, 2])), node("Concat", "skip", "X", axis=1)),
            conv(1, 16),
        ),
        [(4, 2, 1, 1), (3, 4, 1, 1), (1, 9, 1, 1)],
    ),
    "channels last": (
        chain(
            ["n", 3, 3, 2],
            *(node("Transpose", perm=[0, 3, 1, 2]), conv(6, 2), RELU, node("Transpose", perm=[0, 2, 3, 1])),
            *(reshape(-1, 54), *linear(54, 10), node("Tanh"), *linear(10, 3), node("Softmax")),
            opset=11,
        ),
        [(3, 2, 1, 1), (27, 5), (5, 3)],
    ),
    "transformer": (
        chain(
            ["n", 3, 8],
            *(node("Shape", end=2), node("Concat", np.array([4, 2]), axis=0, name="split")),
            *(*linear(8, 24, source="X"), node("Split", axis=2, num_outputs=3, name=["q", "k", "v"])),
            *(*heads("q", "Q", [0, 2, 1, 3]), *heads("k", "K", [0, 2, 3, 1]), *heads("v", "V", [0, 2, 1, 3])),
            *(node("MatMul", "K", source="Q"), node("Softmax"), node("MatMul", "V")),
            *(node("Transpose", perm=[0, 2, 1, 3], name="mixed"), node("Shape", source="X", name="joined")),
            *(node("Reshape", "joined", source="mixed"), *linear(8, 8), node("Add", "X")),
            *(node("LayerNormalization", 1 + w(8) / 4, w(8)), *linear(8, 12), node("Gelu"), *linear(12, 2)),
            opset=20,
        ),
        [(8, 12), (4, 8), (8, 6), (6, 2)],
    ),
    "gated": (
        chain(
            ["n", 4],
            *(dense(w(12, 4), w(12), name="both"), node("Slice", [0], [6], [1]), node("Sigmoid", name="gate")),
            *(node("Slice", [6], [99], [-1], source="both"), node("Mul", "gate"), dense(w(2, 6))),
        ),
        [(6, 4), (2, 3)],
    ),
    "shared weights": (
        chain(
            ["n", 2],
            *(
                node("MatMul", w(2, 60)),
                RELU,
                node("MatMul", w(60, 2)),
                node("MatMul", "w0"),
                RELU,
                node("MatMul", "w1"),
            ),
        ),
        [(2, 30), (30, 2), (2, 30), (30, 2)],
    ),
}


def run_batch(model, inputs):
    shape = [each.dim_value for each in model.graph.input[0].type.tensor_type.shape.dim[1:]]
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"X": inputs.reshape(-1, *shape)})


def stored_names(model):
    return {each.name for each in model.graph.initializer}


@pytest.mark.parametrize("name", BLOCKS)
def test_tied_units_go_together_and_the_rest_stays(name):
    original, shapes = BLOCKS[name]
    inputs = inputs_for(original, 100)
    result = relucid.reduce(original, "prune-units", amount=0.5, data=inputs, refit=True)
    model = result.model
    assert_valid(model)
    assert [each.shape for each in matrices(model)] == shapes
    assert (model.graph.input, model.graph.output) == (original.graph.input, original.graph.output)
    assert (model.opset_import, model.ir_version) == (original.opset_import, original.ir_version)
    kept = {(each.name, each.op_type) for each in model.graph.node if each.name}
    assert {each.op_type for each in original.graph.node if (each.name, each.op_type) not in kept} <= {
        "Shape",
        "Concat",
    }
    assert result.after.size == model.ByteSize() < original.ByteSize() == result.before.size
    np.testing.assert_allclose(run_batch(model, inputs)[0].reshape(100, -1), run(model, inputs), atol=1e-5)
    assert np.std(run(model, inputs) - run(original, inputs)) < np.std(run(original, inputs))


def test_a_head_that_nothing_reads_goes_and_changes_nothing():
    original = onnx.ModelProto()
    original.CopyFrom(BLOCKS["transformer"][0])
    mixing = next(each for each in original.graph.initializer if each.dims == [8, 8])
    weights = numpy_helper.to_array(mixing) * np.repeat([1, 0, 1, 1], 2).astype(np.float32)[:, None]
    mixing.CopyFrom(numpy_helper.from_array(weights, mixing.name))
    model, inputs = relucid.reduce(original, "prune-weights", amount=0).model, inputs_for(original, 5)
    assert matrices(model)[0].shape == (8, 18)
    np.testing.assert_allclose(run_batch(model, inputs)[0], run_batch(original, inputs)[0], atol=1e-5)


@pytest.mark.parametrize("method", ["prune-weights", "low-rank", "exact", "quantize", "dropout-train"])
@pytest.mark.parametrize("name", ["channels last", "transformer", "shared weights"])
def test_every_method_keeps_the_ports_and_the_batch(name, method):
    if method == "dropout-train":
        pytest.importorskip("torch")
    original, inputs = BLOCKS[name][0], inputs_for(BLOCKS[name][0], 20)
    region = box(inputs[0] - 0.01, inputs[0] + 0.01) if method == "exact" else None
    result = relucid.reduce(original, method, data=inputs, query=region, steps=2)
    model = result.model
    assert_valid(model)
    assert (model.graph.input, model.graph.output) == (original.graph.input, original.graph.output)
    assert model.opset_import == original.opset_import
    assert method == "exact" or len({each.name for each in model.graph.initializer if each.dims == [2, 60]}) <= 1
    np.testing.assert_allclose(run_batch(model, inputs)[0].reshape(20, -1), run(model, inputs), atol=1e-5)


def test_open_dimensions_beside_the_batch_stay_open():
    original = chain(["n", 2, "h", "w"], conv(8, 2, 3), RELU, conv(1, 8))
    model = relucid.reduce(original, "prune-units", amount=0.5, data=RANDOM.random((9, 2, 5, 5))).model
    (result,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"X": np.zeros((2, 2, 6, 9), "f")})
    assert result.shape == (2, 1, 4, 7) and matrices(model)[0].shape == (4, 2, 3, 3)


@pytest.mark.parametrize("method", ["prune-units", "low-rank", "quantize"])
def test_a_pipeline_keeps_its_labels_and_its_metadata(method):
    original = chain(
        ["n", 4],
        *(node("Scaler", domain="ai.onnx.ml", offset=[0.5] * 4, scale=[3.0] * 4), *linear(4, 40), RELU),
        *(*linear(40, 3), node("Softmax", name="shares"), node("ArgMax", axis=1, keepdims=0, name="winner")),
        node("Gather", np.array([b"ant", b"bee", b"cat"], object), position=1, name="label"),
    )
    names = [b"ant", b"bee", b"cat"]
    original.graph.node.append(
        helper.make_node("ZipMap", ["shares"], ["map"], "", "", "ai.onnx.ml", classlabels_strings=names)
    )
    original.graph.output[0].CopyFrom(helper.make_tensor_value_info("label", onnx.TensorProto.STRING, ["n"]))
    original.graph.output.append(helper.make_empty_tensor_value_info("map"))
    original.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    original.producer_name, original.doc_string = "mine", "Insects and others."
    helper.set_model_props(original, {"licence": "MIT"})
    inputs = inputs_for(original)
    result = relucid.reduce(original, method, data=inputs)
    (labels, maps), (true_labels, _) = run_batch(result.model, inputs), run_batch(original, inputs)
    assert (labels == true_labels).mean() == result.after.accuracy > 0.5
    assert [max(each, key=each.get) for each in maps] == list(labels)
    assert (result.model.producer_name, result.model.doc_string) == ("mine", "Insects and others.")
    assert {each.key for each in result.model.metadata_props} == {"licence", "relucid.reduced"}
    assert result.before.parameters == 5 * 40 + 41 * 3


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_types_and_weights_that_are_inputs_stay(dtype):
    original = chain([1, 4], dense(w(8, 4), w(8)), RELU, dense(w(2, 8), w(2)), dtype=dtype, weights_are_inputs=True)
    model = relucid.reduce(original, "prune-units", amount=0.5).model
    assert_valid(model)
    assert [(each.dtype, each.shape) for each in matrices(model)] == [(dtype, (4, 4)), (dtype, (2, 4))]
    assert {port.name for port in model.graph.input} == {"X", *stored_names(original)}


def test_external_weights_count_in_the_size(tmp_path):
    onnx.save(perceptron(0, 30, 40, 2), tmp_path / "net.onnx", save_as_external_data=True, location="net.data")
    result = relucid.reduce(tmp_path / "net.onnx", "prune-units", amount=0.5, out=tmp_path / "small.onnx")
    assert result.before.size > 4 * 30 * 40 > result.after.size == (tmp_path / "small.onnx").stat().st_size


@pytest.mark.parametrize("options", [{}, {"qdq": True}, {"per_channel": True}, {"per_channel": True, "qdq": True}])
def test_int8_weights_take_a_quarter_and_stay_int8_when_pruned(options):
    original = chain([1, 64, 2, 2], conv(128, 64), RELU, FLATTEN, *linear(512, 64), RELU, dense(w(3, 64)))
    inputs, quantized = inputs_for(original, 5), relucid.reduce(original, "quantize", **options)
    assert quantized.after.size < 0.28 * quantized.before.size
    assert operators(quantized.model)["DequantizeLinear"] == (3 if "qdq" in options else 0)
    if "qdq" not in options:  # then onnxruntime runs the very kernels that it does for the original
        assert len({str(operators(optimised(each.SerializeToString()))) for each in (original, quantized.model)}) == 1
    pruned = relucid.reduce(quantized.model, "prune-weights", amount=0.3).model
    pruned = relucid.reduce(pruned, "prune-units", amount=0.25)
    assert pruned.after.size < 0.7 * quantized.after.size and operators(pruned.model) == operators(quantized.model)
    assert np.isfinite(run(pruned.model, inputs)).all()


def test_an_old_opset_is_raised_only_as_far_as_quantizers_need():
    original = chain([1, 4], dense(w(8, 4), w(8)), RELU, dense(w(2, 8), w(2)), opset=9)
    inputs = inputs_for(original)
    for options, opset in ({}, 9), ({"activations": "static"}, 11), ({"qdq": True, "per_channel": True}, 13):
        model = relucid.reduce(original, "quantize", data=inputs, **options).model
        assert model.opset_import[0].version == opset
        np.testing.assert_allclose(run(model, inputs), run(original, inputs), atol=0.05)


def test_filters_go_in_fours_and_the_share_is_right_over_all():
    original = chain([1, 2, 3, 3], conv(16, 2), RELU, conv(16, 16), RELU, conv(8, 16), RELU, conv(2, 8))
    widths = [len(each) for each in matrices(relucid.reduce(original, "prune-units", amount=0.3).model)]
    assert sum(widths[:3]) == 28 and not any(width % 4 for width in widths[:3])


def test_a_wrong_edit_is_never_written(tmp_path, monkeypatch):
    monkeypatch.setitem(units._ADJUSTMENTS, "Slice", lambda editor, site, stays: units._set(editor, site, "", 1, [0]))
    with pytest.raises(InputError):
        relucid.reduce(BLOCKS["gated"][0], "prune-units", amount=0.5, out=tmp_path / "small.onnx")
    assert not list(tmp_path.iterdir())


def test_the_table_has_counts_size_and_latency(tmp_path, capsys):
    words = ["reduce", str(LENET), "--method", "prune-weights", "--out", str(out := tmp_path / "small.onnx")]
    assert run_command([*words, "--json"], 0) == 0
    report, arrays = json.loads(capsys.readouterr().out), map(numpy_helper.to_array, onnx.load(out).graph.initializer)
    counts = Counter(np.concatenate([each.ravel() != 0 for each in arrays]).tolist())
    assert (report["after"]["parameters"], report["after"]["stored_parameters"]) == (counts[True], counts.total())
    assert (report["before"]["size"], report["after"]["size"]) == (LENET.stat().st_size, out.stat().st_size)
    assert report["before"]["latency"] > 0 and report["after"]["latency"] > 0
    assert run_command(words, 0) == 0
    rows = [line[:10].strip() for line in capsys.readouterr().out.splitlines()]
    assert rows[1:6] == ["units", "parameters", "with zeros", "bytes", "latency"]


def test_exact_does_not_round_weights_that_the_model_computes():
    first = np.array([[1.0, -1.0, 0.7], [0.3, -1.0, -0.9]])
    original = chain(
        [1, 2, 2],
        node("Mul", first, 0.1, source=None, name="scaled"),
        *(node("MatMul", "scaled", source="X"), node("Add", [0.0, -1.0, 0.0]), RELU, *linear(3, 2)),
    )
    result, points = relucid.reduce(original, "exact", query=box([0.5] * 4, 1)), RANDOM.uniform(0.5, 1, (3, 4))
    assert (result.proved_difference, result.after.units) == (0, 2)
    assert (exact_outputs(result.model, points) == exact_outputs(original, points)).all()


def test_the_weights_that_quantizing_zeroes_are_not_counted():
    result = relucid.reduce(perceptron(0, 6, 20, 3), "quantize", bits=2, scheme="restricted")
    arrays = [numpy_helper.to_array(each) for each in result.model.graph.initializer]
    codes_and_biases = [each for each in arrays if each.ndim]
    assert result.after.parameters == sum(map(np.count_nonzero, codes_and_biases)) < result.after.stored_parameters


@pytest.mark.parametrize("alias", ["Identity", "Transpose"])
def test_a_weight_that_is_read_through_an_alias_counts_once(alias):
    again = node(alias, w(4, 4), source=None, name="again")
    original = chain([1, 4], again, node("MatMul", "w0", source="X"), RELU, node("MatMul", "again"))
    assert relucid.reduce(original, "quantize").before.parameters == 16


@pytest.mark.parametrize(("method", "shape"), [("prune-units", [6, 20]), ("quantize", [6, 40])])
def test_a_tied_autoencoder_keeps_one_matrix(method, shape):
    original = chain([1, 6], node("Gemm", w(6, 40), w(40)), RELU, node("Gemm", "w0", w(6), transB=1))
    result = relucid.reduce(original, method, amount=0.5 if method == "prune-units" else None)
    assert [each.dims for each in result.model.graph.initializer if len(each.dims) == 2] == [shape]
    assert result.after.stored_parameters == 7 * shape[1] + 6


def test_a_gemm_may_add_a_skip_connection():
    block = node("Relu", name="skip"), node("Gemm", w(10, 10), "skip"), RELU
    original = chain([1, 4], dense(w(10, 4), w(10)), *block, dense(w(3, 10)))
    assert relucid.reduce(original, "prune-units", amount=0.5).after.units == 10


@pytest.mark.parametrize("name", ["small.nnet", "small.rlv"])
def test_the_result_is_not_written_under_another_format_s_name(name, tmp_path):
    with pytest.raises(InputError, match="an ONNX file"):
        relucid.reduce(LENET, "quantize", out=tmp_path / name)


@pytest.mark.parametrize("method", ["prune-units", "low-rank", "distill", "quantize"])
def test_a_transposed_convolution_may_share_the_filters(method):
    if method == "distill":
        pytest.importorskip("torch")
    original = chain([1, 2, 5, 5], conv(6, 2, 3), RELU, node("ConvTranspose", "w0"))
    inputs, options = inputs_for(original, 50), {"refit": True, "steps": 2, "per_channel": True}
    result = relucid.reduce(original, method, amount=None if method == "quantize" else 0.5, data=inputs, **options)
    assert result.after.units == (27 if method in ("prune-units", "distill") else 54)
    assert np.std(run(result.model, inputs) - run(original, inputs)) < np.std(run(original, inputs))


def test_units_go_through_a_dropout_that_names_its_mask():
    original = chain([1, 4], dense(w(10, 4)), RELU, node("Dropout", name=["kept", "mask"]), dense(w(3, 10)), opset=10)
    assert relucid.reduce(original, "prune-units", amount=0.5).after.units == 5


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_quantized_activations_can_be_verified_whatever_the_type(dtype):
    original = chain([1, 4], dense(w(8, 4), w(8)), RELU, dense(w(2, 8), w(2)), dtype=dtype)
    inputs = inputs_for(original, 20)
    model = relucid.reduce(original, "quantize", activations="static", data=inputs).model
    assert_valid(model)
    np.testing.assert_allclose(run(model, inputs), run(original, inputs.astype(dtype)), atol=0.05)
    assert relucid.load_network(model).is_quantized
