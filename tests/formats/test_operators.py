"""The operators of `ai.onnx.ml`, and others that are spelt with several nodes, against onnxruntime."""

import numpy as np
import pytest
from models import assert_encloses_onnxruntime, chain, dense, learnt, node, parsed, run, shaped
from onnx import TensorProto, helper

import relucid
from relucid import InputError, Y, box

RANDOM = np.random.default_rng(0)
FLOAT = node("Cast", to=TensorProto.FLOAT)


def classifier(transform, output="scores", **labels):
    weights = {"coefficients": RANDOM.normal(size=12).tolist(), "intercepts": [0.5, -0.25, 0.0]}
    labels = labels or {"classlabels_ints": [7, 3, 5]}
    step = learnt("LinearClassifier", name=["label", "scores"], post_transform=transform, **weights, **labels)
    return [step, node("Cast", source=output, to=TensorProto.FLOAT)]


IMAGE = RANDOM.normal(size=(2, 4, 3, 3))
MODELS = {
    "regressor": [
        learnt("LinearRegressor", coefficients=RANDOM.normal(size=8).tolist(), intercepts=[1.0, 2.0], targets=2)
    ],
    "regressor with no intercept": [learnt("LinearRegressor", coefficients=[1.0, 2.0, -3.0, 0.5])],
    **{f"classifier {each}": classifier(each) for each in ("NONE", "LOGISTIC", "SOFTMAX")},
    "label": classifier("LOGISTIC", "label"),
    "words": classifier("NONE", classlabels_strings=["a", "b", "c"]),
    "probabilities": [*classifier("SOFTMAX"), learnt("Normalizer", norm="L1")],
    **{f"normalizer {norm}": [learnt("Normalizer", norm=norm)] for norm in ("L1", "L2", "MAX")},
    "imputer of NaN": [learnt("Imputer", imputed_value_floats=[1.0], replaced_value_float=np.nan), node("Neg")],
    "imputer": [learnt("Imputer", imputed_value_floats=[5.0, 6.0, 7.0, 8.5], replaced_value_float=-1.0)],
    "encoder": [learnt("OneHotEncoder", cats_int64s=[2, 0, -1])],
    "encoder of integers": [node("Cast", to=TensorProto.INT64), learnt("OneHotEncoder", cats_int64s=[1, 2])],
    "product": [node("ReduceProd", np.array([0]), keepdims=0)],
    "long product": [node("ReduceProd")],
    "log sum": [node("Abs"), node("ReduceLogSum", np.array([1]))],
    "log sum exp": [node("ReduceLogSumExp", np.array([0]))],
    **{f"L{p} along {axis}": [node("LpNormalization", p=p, axis=axis)] for p, axis in ((1, 0), (2, -1))},
    "LRN": [shaped(1, 6, 2, 1), node("LRN", size=3, alpha=0.5, bias=0.7, beta=0.6)],
    "wide LRN": [shaped(2, 3, 2, 1), node("LRN", size=9, alpha=30.0, bias=1e-3, beta=2.0)],
    "statistics of a layer": [
        node("LayerNormalization", np.ones(4), name=["y", "mean", "inverse"]),
        node("Concat", "mean", "inverse", axis=1),
    ],
    "binarizer": [learnt("Binarizer", threshold=1.0)],
    "hardmax": [shaped(2, 3, 2), node("Hardmax", axis=1)],
    "reversed": [node("ReverseSequence", np.array([4, 0, 3]), time_axis=1, batch_axis=0)],
    "cropped and padded": [node("CenterCropPad", np.array([1, 6]), axes=[-1, 0])],
    "compressed": [node("Compress", np.array([True, False, True]), axis=1)],
    "upper": [node("Trilu")],
    "lower": [node("Trilu", np.array(-1), upper=0)],
    "kernel": [
        shaped(2, 2, 3, 1),
        node("Conv", IMAGE, [1.0, 2.0], position=1, group=2, pads=[1, 0, 2, 1], strides=[2, 1]),
    ],
    "kernel and image": [shaped(3, 1, 2, 2, name="k"), shaped(1, 1, 3, 4), node("Conv", "k", dilations=[1, 2])],
    "padded kernel": [shaped(3, 1, 2, 2), node("Conv", IMAGE[:, :1], position=1, auto_pad="SAME_LOWER")],
    "bias": [shaped(12, name="b"), shaped(1, 2, 2, 3), node("Conv", IMAGE.reshape(12, 2, 1, 3), "b")],
}


@pytest.mark.parametrize("name", MODELS)
def test_it_is_read_as_onnxruntime_runs_it(name):
    model, random = chain([3, 4], *MODELS[name]), np.random.default_rng(1)
    points = np.vstack([random.normal(0, 2, (4, 12)), random.choice([-1, 1, 2], (3, 12))]).astype(np.float32)
    ours = relucid.load_network(model).outputs_at(points.T.astype(float)).T
    assert np.allclose(ours, run(model, points), rtol=1e-4, atol=1e-5)
    uneven = points * 10.0 ** random.integers(-3, 4, points.shape)
    assert_encloses_onnxruntime(model, np.vstack([points, uneven]).astype(np.float32))


@pytest.mark.parametrize(
    ("step", "point"),
    [
        (node("ReduceProd"), [1e-25, 1e-25, 1e15, 1e15]),
        (node("ReduceProd"), [1e25, 1e25, 1e-25, 1e-25]),
        (node("LpNormalization"), [0, 0, 0, 0]),
        (learnt("Normalizer", norm="L2"), [1e-17, 1e-24, 0, 0]),
        (learnt("Normalizer", norm="MAX"), [0, -1, -2, 0]),
    ],
)
def test_bounds_allow_for_overflow_underflow_and_a_norm_of_zero(step, point):
    assert_encloses_onnxruntime(chain([1, 4], step), np.array([point], np.float32))


@pytest.mark.parametrize("step", [node("LpNormalization"), learnt("Normalizer", norm="MAX")], ids=lambda step: step.op)
def test_a_vector_of_norm_zero_is_left_as_it_is(step, few_samples, few_pieces):
    model, points = chain([1, 2], step), np.array([[0.0, 0.0], [0.0, -2.0], [3.0, 4.0]])
    network = relucid.load_network(model)
    assert np.allclose(network.outputs_at(points.T).T, run(model, points))
    assert np.allclose(run(relucid.reduce(network, "exact", query=box([1, 1], 2)).model, points), run(model, points))
    assert relucid.verify(network, box([0, 0], 1) & (Y[0] + Y[1] <= 0.5), timeout=30).verdict == "sat"


@pytest.mark.parametrize("name", ["imputer", "label", "encoder"])
def test_what_cannot_take_a_jump_says_so(name, tmp_path):
    network, unwanted = relucid.load_network(chain([3, 4], *MODELS[name])), box([0] * 12, 1) & (Y[0] >= 9)
    with pytest.raises(InputError, match="jumps"):
        relucid.reduce(network, "exact", query=unwanted)
    with pytest.raises(InputError, match="jumps"):
        relucid.export(network, unwanted, to="smt2", out=tmp_path / "query.smt2")
    # A certificate can take them.
    assert relucid.verify(network, box([0] * 12, 1) & (Y[0] >= 99), certificate=tmp_path / "proof").verdict == "unsat"


def test_a_large_channel_blurs_the_response_of_later_ones():
    model = chain([1, 6, 1, 1], node("LRN", size=3, alpha=3.0))
    point = np.array([[3000, 1, 1, 0.7, 0.7, 0.7]], np.float32)
    assert abs(run(model, point)[0, 4] - 0.7 / 2.47**0.75) > 1e-3
    assert_encloses_onnxruntime(model, point)


def verdict(model, unwanted, **options):
    return relucid.verify(model, unwanted, timeout=30, **options).verdict


@pytest.mark.parametrize("name", ["product", "log sum exp", "L2 along -1", "LRN", "kernel and image"])
def test_the_largest_output_is_found_and_nothing_far_beyond_it(name):
    random = np.random.default_rng(0)
    spread = dense(random.normal(size=(12, 1)), random.normal(size=12))
    model = chain([1, 1], spread, shaped(3, 4), *MODELS[name], node("ReduceSum"))
    network, largest = relucid.load_network(model), float(run(model, np.linspace(-1, 1, 201)).max())
    assert verdict(network, box([-1], 1) & (Y[0] >= largest - 0.02)) == "sat"
    assert verdict(network, box([-1], 1) & (Y[0] >= largest + 0.05), attack=False) == "unsat"


def test_a_category_that_stops_the_runtime_gives_neither_a_proof_nor_a_witness(cpu_clock):
    model = chain([1, 1], learnt("OneHotEncoder", cats_int64s=[1, 2, 5], zeros=0), node("MatMul", [1.0, 2.0, 4.0]))
    network = relucid.load_network(model)
    assert verdict(network, box([1], 2) & (Y[0] <= 0.5), attack=False) == "unsat"
    assert verdict(network, box([0], 6) & (Y[0] >= 3)) == "sat"
    for arithmetic in ("real", "float32"):
        result = relucid.verify(network, box([0], 2) & (Y[0] <= 0.5), arithmetic=arithmetic, timeout=0.5)
        assert result.verdict in ("unknown", "timed-out")


def test_a_linear_classifier_stands_for_its_scores_and_names_its_classes():
    weights = {"coefficients": [1.0, 0.0, 0.0, 1.0], "intercepts": [0.0, 0.0], "classlabels_strings": ["a", "b"]}
    step = learnt("LinearClassifier", name=["label", "p"], post_transform="SOFTMAX", **weights)
    model = chain([1, 2], step, learnt("Normalizer", source="p", norm="L1"))
    model.graph.output.insert(0, helper.make_tensor_value_info("label", TensorProto.STRING, [1]))
    network = relucid.load_network(model)
    assert (network.classes, network.output_shape, network.after_scores) == (("a", "b"), (1, 2), "Softmax")
    assert [relucid.robust(network, [1.0, 0.0], each, timeout=30).verdict for each in (0.49, 0.51)] == ["unsat", "sat"]


def test_an_unknown_transform_is_refused():
    with pytest.raises(InputError, match="post_transform 'PROBIT'"):
        relucid.load_network(chain([1, 4], *classifier("PROBIT")))


def test_an_imputer_of_several_values_needs_rows():
    model = parsed("""g (float[1, 2, 3] x) => (float[1, 2, 3] y) {
      y = ai.onnx.ml.Imputer<imputed_value_floats = [9.0, 1.0, 1.0], replaced_value_float = 0.5>(x) }""")
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    with pytest.raises(InputError, match="at most two axes"):
        relucid.load_network(model)
