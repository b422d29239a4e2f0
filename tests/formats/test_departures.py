"""Models on which onnxruntime departs from the plain reading, in ways that a check at three points need not show."""

import numpy as np
import pytest
from models import RELU, assert_encloses_onnxruntime, chain, learnt, node, parsed, run, shaped
from onnx import TensorProto

import relucid
from relucid import InputError, Y, box
from relucid.core.budget import Budget
from relucid.graph.proportional_units import with_proportional_units_merged


def test_a_transposed_matrix_times_a_vector_behind_a_dead_unit():
    vector = np.array([1.0, 0.0])
    steps = node("Clip", 0.0, 1.0), node("Transpose"), node("MatMul", vector), node("Mul", [0.0, 1.0])
    needle = node("Sub", 0.625), node("Abs"), node("Sub", 0.001, position=1), RELU
    model = chain([2, 2], *steps, *needle)
    assert run(model, [[0, 0, 0.625, 0]])[0, 1] > 0  # as written, it reads the second input and not the third
    with pytest.raises(InputError, match="transposed matrix and a vector"):
        relucid.load_network(model)


@pytest.mark.parametrize("factor", [node("MatMul", np.ones((2, 1))), node("MatMul", np.ones(2), position=1)])
def test_other_products_with_a_transposed_matrix(factor):
    plain = node("MatMul", np.ones(2), name="plain")
    model = chain([2, 2], plain, node("Transpose", source="X"), factor, node("Add", "plain"))
    assert_encloses_onnxruntime(model, np.arange(4.0)[None])


def test_a_scaler_rounds_float64_to_float32():
    model = chain([1, 1], learnt("Scaler", offset=[0.0], scale=[1.0]), dtype=np.float64)
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    assert relucid.load_network(model).precision == "float32"
    assert_encloses_onnxruntime(model, np.array([[0.1]]))


def test_a_float64_variance_that_is_computed_in_float32():
    model = chain([1, 2, 3], node("GroupNormalization", np.ones(2), np.zeros(2), num_groups=1), opset=21, dtype=float)
    model.ir_version = 10
    assert_encloses_onnxruntime(model, 1 + np.random.default_rng(0).normal(0, 1e-3, (8, 6)))


def test_a_power_has_the_type_of_its_base():
    model = parsed("g (double[1] X) => (float[1] Y) <float base = {1.1}> {Y = Pow(base, X)}")
    assert_encloses_onnxruntime(model, np.array([[-1500.0]]))


def test_weights_that_are_dequantized_to_float16():
    weights = "<float scale = {0.1}, int8[1] codes = {77}>"
    nodes = "half = DequantizeLinear<output_dtype = 10>(codes, scale) w = Cast<to = 1>(half) Y = Mul(X, w)"
    assert_encloses_onnxruntime(parsed(f"g (float[1] X) => (float[1] Y) {weights} {{{nodes}}}", 23), np.ones((1, 1)))


@pytest.mark.parametrize(
    ("constants", "nodes", "message"),
    [
        ("int64 two = {2}", "whole = Pow(two, X) Y = Cast<to = 1>(whole)", "must be a float"),
        ("int64[1] first = {0}", "Y = GatherND<batch_dims = -2>(X, first)", "batch_dims is negative"),
        ("float c = {1.7}", "short = Cast<to = 22>(c) w = Cast<to = 1>(short) Y = Mul(X, w)", "runtimes differ"),
        (
            "float[2] c = {1, 2}, int64[1] zero = {0}, int64[1] end = {2147483647}, int64[1] back = {-1}",
            "part = Slice(c, back, end, zero, back) all = Concat<axis = 0>(part, X) Y = ReduceSum(all)",
            "runtimes differ",
        ),
        (
            "float s = {0.1}",
            "q = QuantizeLinear(X, s) half = DequantizeLinear<output_dtype = 10>(q, s) Y = Cast<to = 1>(half)",
            "no other float type",
        ),
    ],
)
def test_it_is_refused_for_what_it_is(constants, nodes, message):
    with pytest.raises(InputError, match=message):
        relucid.load_network(parsed(f"g (float[1] X) => (float[1] Y) <{constants}> {{{nodes}}}", 23))


def test_an_imputer_with_more_values_than_features():
    imputer = learnt("Imputer", imputed_value_floats=[5.0, 6.0], replaced_value_float=1.0)
    with pytest.raises(InputError, match="one for each feature"):
        relucid.load_network(chain([1, 1], imputer, node("ReduceMax")))


def test_a_recurrent_threshold_that_is_left_to_its_default():
    weight, bias = np.full((1, 1, 1), 0.001), np.array([[-1.0, 0.0]])
    model = chain([1, 1, 1], node("RNN", weight, weight, bias, hidden_size=1, activations=["ThresholdedRelu"]))
    assert run(model, [[1500]])[0, 0] > 0.4  # the standard gives 0, as it does on all small inputs
    with pytest.raises(InputError, match="runtimes differ on the defaults of ThresholdedRelu"):
        relucid.load_network(model)


def test_an_integer_may_still_wrap_when_it_is_compared():
    nodes = "product = Mul(X, large) is_positive = Greater(product, one) Y = Cast<to = 1>(is_positive)"
    model = parsed(f"g (int32[1] X) => (float[1] Y) <int32 large = {{1000000000}}, int32 one = {{1}}> {{{nodes}}}")
    assert relucid.load_network(model)(3)[0] == 0
    result = relucid.verify(model, box([3], [3]) & (Y[0] >= 0.5), arithmetic="real", timeout=60)
    assert result.verdict == "unknown" and "wraps around" in result.reason


def test_an_integer_that_float32_lacks_reaches_the_model():
    network = relucid.load_network(parsed("g (int64[1] X) => (int64[1] Y) <int64 c = {16777216}> {Y = Sub(X, c)}"))
    assert network(2**24 + 1)[0] == 1
    whole = relucid.variables([2**24 + 1], [2**24 + 1], integer=[0])
    assert relucid.prove(network(whole)[0] >= 0.5, timeout=60).verdict != "sat"
    assert relucid.prove(network(whole)[0] <= 0.5, timeout=60).witness.calls[0].inputs.item() == 2**24 + 1
    assert relucid.verify(network, box([2**24 + 1], [2**24 + 1]) & (Y[0] <= 0.5), timeout=60).verdict != "sat"


def test_units_are_not_merged_past_an_integer_that_may_wrap():
    nodes = "own = Relu(X) twice = Add(X, X) other = Relu(twice) Y = Concat<axis = 0>(own, other)"
    network = relucid.load_network(parsed(f"g (int8[1] X) => (int8[2] Y) {{{nodes}}}"))
    assert network(100).tolist() == [100, 0]  # so the second unit is not twice the first
    graph = network.reading(network.variables["Y"])
    assert with_proportional_units_merged(graph, np.array([-1.0]), np.array([100.0]), Budget()).may_wrap


def test_a_convolution_whose_bias_varies_is_checked_alone():
    bias = node("ReduceMin", keepdims=0), shaped(1, name="bias")
    convolution = node("Conv", np.ones((1, 1, 1)), "bias", source="X", auto_pad="SAME_UPPER", strides=[4])
    with pytest.raises(InputError, match=r"\(Conv\): relucid's reading of it differs"):
        relucid.load_network(chain([1, 1, 8], *bias, convolution, node("Sub", 1000.0), RELU))
