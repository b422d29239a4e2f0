"""Files that onnxruntime runs, in forms other than the plain one; integer inputs; and .nnet."""

import gzip
from fractions import Fraction

import numpy as np
import onnx
import pytest
from models import RELU, chain, dense, node, parsed, run, save, unit_box, vnnlib

import relucid
from relucid import InputError, X, Y

POINTS = np.random.default_rng(0).normal(size=(4, 2))


def assert_read_as_onnxruntime(model):
    ours = relucid.load_network(model).outputs_at(POINTS.T).T
    np.testing.assert_allclose(ours, run(model, POINTS), rtol=1e-5, atol=1e-6)


def verdict(model, condition, low, high, **options):
    return relucid.verify(model, (X[0] >= low) & (X[0] <= high) & condition, threads=1, timeout=20, **options)


def test_unsorted_nodes():
    model = chain([1, 2], dense([[1, 2], [3, -4]]), RELU, dense([1, -1]))
    model.graph.node.reverse()
    assert_read_as_onnxruntime(model)


def test_a_cycle_is_refused():
    with pytest.raises(InputError, match="cycle"):
        relucid.load_network(parsed("g (float[2] x) => (float[2] y) { y = Add(x, z) z = Relu(y) }"))


def test_unused_nodes_of_any_kind():
    body = "dead = NonZero(x) noise = RandomUniform<shape=[2]>() y = Relu(x)"
    assert_read_as_onnxruntime(parsed(f"g (float[2] x) => (float[2] y) {{ {body} }}"))


FUNCTIONS = """
g (float[2] x) => (float[2] y) { t = own.Twice<slope=0.5>(x) y = own.Leak(t) }
<domain: "own", opset_import: ["": 19, "own": 1]>
Twice<slope>(x) => (y) { t = own.Leak<slope: float = @slope>(x) y = Add(t, x) }
<domain: "own", opset_import: ["": 19]>
Leak<slope: float = 0.25>(x) => (y) { t = LeakyRelu<alpha: float = @slope>(x) y = Neg(t) }
"""


def test_local_functions_with_attributes_and_defaults():
    assert_read_as_onnxruntime(parsed(FUNCTIONS))


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(InputError, match="nested"):
        relucid.load_network(parsed(FUNCTIONS.replace("y = Neg(t)", "y = own.Leak(t)")))


@pytest.mark.parametrize("is_node", [False, True])
@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_weights(indices, is_node):
    model = parsed("g (float[1, 2] x) => (float[1, 2] y) { y = MatMul(x, w) }")
    values, places = (
        onnx.numpy_helper.from_array(np.float32([2, -3]), "w"),
        onnx.numpy_helper.from_array(np.array(indices)),
    )
    sparse = onnx.helper.make_sparse_tensor(values, places, [2, 2])
    if is_node:
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    else:
        model.graph.sparse_initializer.append(sparse)
    assert_read_as_onnxruntime(model)


def summing(shape):
    return chain(shape, node("ReduceSum", keepdims=0))


@pytest.mark.parametrize("shape", [["N", "T", 2], ["n"], ["T", "batch", 2], [1, "side", "side"]])
def test_a_query_settles_an_open_dimension(tmp_path, shape):
    for limit, expected in ((3.5, "sat"), (4.5, "unsat")):
        paths = save(tmp_path, summing(shape), vnnlib(4, 1, *unit_box(4), f"(>= Y_0 {limit})"))
        assert relucid.verify(*paths, threads=1).verdict == expected


def test_a_batch_that_shares_its_name_is_not_taken_for_one(tmp_path):
    paths = save(tmp_path, summing(["N", "N"]), vnnlib(4, 1, *unit_box(4)))
    with pytest.raises(InputError, match="needs a fixed size"):
        relucid.verify(*paths)


def test_two_open_dimensions_are_not_guessed(tmp_path):
    paths = save(tmp_path, summing([1, "H", "W"]), vnnlib(4, 1, *unit_box(4)))
    with pytest.raises(InputError, match="needs a fixed size"):
        relucid.verify(*paths)
    assert relucid.load_network(paths[0], input_shape=(1, 1, 4)).input_shape == (1, 1, 4)
    with pytest.raises(InputError, match="does not fit"):
        relucid.load_network(paths[0], input_shape=(2, 1, 4))


def test_data_settles_open_dimensions():
    model = chain(["N", 2, "H", "W"], node("GlobalAveragePool"), node("Flatten"))
    image = np.stack([np.full((3, 4), 0.6), np.full((3, 4), 0.4)])
    assert relucid.robust(model, image, 0.05, threads=1).verdict == "unsat"
    assert relucid.robust(model, image, 0.15, threads=1).witness.inputs.shape == (1, 2, 3, 4)


def taking(kind):
    """Its output is the input's distance from 2.5."""
    body = "f = Cast<to=1>(x) d = Sub(f, middle) y = Abs(d)"
    return parsed(f"g ({kind}[1] x) => (float[1] y) <float middle = {{2.5}}> {{ {body} }}")


@pytest.mark.parametrize("attack", [True, False])
@pytest.mark.parametrize("kind", ["uint8", "int32", "int64"])
def test_an_integer_input_takes_only_whole_values(kind, attack):
    model = taking(kind)
    assert verdict(model, Y[0] <= 0.5, 0, 9, attack=attack).witness.inputs.item() in (2, 3)
    assert verdict(model, Y[0] <= 0.4, 0, 200, attack=attack).verdict == "unsat"
    assert verdict(model, Y[0] >= 0.6, 1.2, 3.9, attack=attack).verdict == "unsat"
    assert verdict(model, Y[0] >= 0, 1.2, 1.9, attack=attack).verdict == "unsat"


def test_an_integer_input_stays_within_its_type():
    assert verdict(taking("uint8"), Y[0] >= 253, -500, 500).verdict == "unsat"
    assert verdict(taking("bool"), Y[0] <= 1.5, -5, 5).witness.inputs.item() == 1


CODES = """g (int8[1] x) => (int8[1] y) <float step = {0.25}, int8 zero = {-3}, float middle = {1.375},
  float fine = {0.03125}> {
  f = DequantizeLinear(x, step, zero) d = Sub(f, middle) a = Abs(d) y = QuantizeLinear(a, fine, zero) }"""


@pytest.mark.parametrize("attack", [True, False])
def test_codes_as_inputs_and_outputs(attack):
    """The inputs 2 and 3 give the code 1, and only values between them would give less."""
    assert verdict(parsed(CODES), Y[0] <= 0, -100, 100, attack=attack).verdict == "unsat"
    assert verdict(parsed(CODES), Y[0] <= 1, -100, 100, attack=attack).witness.inputs.item() in (2, 3)


def test_integers_beside_floats():
    model = parsed("g (float[1] x, int64[1] n) => (float[1] y) { f = Cast<to=1>(n) y = Add(x, f) }")
    result = verdict(model, (X[1] >= 0) & (X[1] <= 5) & (Y[0] >= 3.1) & (Y[0] <= 3.2), 0, 0.5)
    assert result.witness.inputs[1] == 3
    assert verdict(model, (X[1] >= 0) & (X[1] <= 5) & (Y[0] >= 3.6) & (Y[0] <= 3.9), 0, 0.5).verdict == "unsat"


NNET = """// y = relu(x0 - x1) + relu(0.1 x1) + 1
2,2,1,2,
2,2,1,
0,
0,0,
9,9,
0,0,0,
1,1,1,
1,-1,
0,1e-1,
0,
0,
1,1,
1,
"""


@pytest.mark.parametrize("text", [NNET, "\ufeff" + NNET.replace(",\n", "\r\n\r\n").replace(",", ", ")])
def test_nnet(tmp_path, text):
    (path := tmp_path / "net.NNET.gz").write_bytes(gzip.compress(text.encode()))
    point = np.array([[Fraction(3)], [Fraction(1)]])
    assert relucid.load_network(path).outputs_at(point).item() == Fraction(31, 10)


# x0 is in [100, 300] and x1 in [-8, 8]. Normalised, they are in [-0.5, 0.5] and [-2, 2]. Then y is 5 y + 7.
SCALED = NNET.replace("0,0,\n9,9,\n0,0,0,\n1,1,1,", "100,-8,\n300,8,\n200,0,7,\n200,4,5,")


@pytest.mark.parametrize("first_line", ["", "// Units: RAW\r\n"])
def test_a_header_clips_normalises_and_scales_back(tmp_path, first_line):
    (path := tmp_path / "net.nnet").write_text(first_line + SCALED)
    network = relucid.load_network(path, units=None if first_line else "raw")
    points = np.array([[Fraction(250), Fraction(-1)], [Fraction(999), Fraction(-99)], [Fraction(0), Fraction(4)]])
    assert network.outputs_at(points.T).ravel().tolist() == [Fraction("14.5"), Fraction("24.5"), Fraction("12.5")]


@pytest.mark.parametrize(
    ("low", "high", "largest", "units"),
    [(250, 999, Fraction("14.5"), "raw"), (0, 0.25, Fraction("1.25"), "normalised")],
)
def test_a_query_shows_its_units(tmp_path, low, high, largest, units):
    (path := tmp_path / "net.nnet").write_text(SCALED)
    for condition, expected in ((Y[0] >= largest, "sat"), (Y[0] > largest, "unsat")):
        result = verdict(path, (X[1] == 0) & condition, low, high, attack=False)
        assert result.verdict == expected and f"in {units} units" in result.reason


def test_units_are_not_guessed(tmp_path):
    (path := tmp_path / "net.nnet").write_text(SCALED)
    for low, high in ((0, 300), (5, 6)):  # within the limits in both units, and in neither
        with pytest.raises(InputError, match="// units: raw"):
            verdict(path, (X[1] == 0) & (Y[0] >= 2), low, high)
    with pytest.raises(InputError, match="// units: raw"):
        relucid.bounds(path, relucid.Star.ball([0, 0], 1))
    path.write_text("// units: normalized\n" + SCALED)
    assert verdict(path, (X[1] == 0) & (Y[0] > 7), 5, 6).verdict == "unsat"


def test_whether_inputs_are_clipped_is_not_guessed(tmp_path):
    (path := tmp_path / "net.nnet").write_text(NNET)
    unwanted = (X[1] == 0) & (Y[0] > 10)
    assert verdict(path, unwanted, 0, 9).verdict == "unsat"
    with pytest.raises(InputError, match="leave the limits"):
        verdict(path, unwanted, 0, 12)
    for units, expected in (("raw", "unsat"), ("normalised", "sat")):
        path.write_text(f"// units: {units}\n{NNET}")
        assert verdict(path, unwanted, 0, 12).verdict == expected


def test_a_header_of_zeros_is_a_placeholder(tmp_path):
    (path := tmp_path / "net.nnet").write_text(NNET.replace("9,9,", "0,0,").replace("1,1,1,", "0,0,0,"))
    assert verdict(path, (X[1] == 0) & (Y[0] >= 4), 0, 3).verdict == "sat"
    with pytest.raises(InputError, match="a range is 0"):
        relucid.load_network(path, units="raw")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (NNET[:-3], "ends before the biases of layer 2"),
        (NNET + "1,\n", "line 15: there is more"),
        (NNET.replace("1,-1,", "1,"), "line 9 .* is 1, and should be 2"),
        (NNET.replace("1,-1,", "1,nan"), "line 9 .* not a number"),
    ],
)
def test_a_damaged_nnet_is_refused(tmp_path, text, cause):
    (path := tmp_path / "net.nnet").write_text(text)
    with pytest.raises(InputError, match=cause):
        relucid.load_network(path)
