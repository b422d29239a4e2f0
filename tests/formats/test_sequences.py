"""Recurrent layers, attention and its masks, control flow, scattering and indexing, against onnxruntime."""

import functools
import operator

import numpy as np
import pytest
from models import assert_encloses_onnxruntime, chain, node, parsed, run, save, vnnlib

import relucid
from relucid import InputError, X, Y
from relucid.ops.curve import RUNTIME_ERROR

RANDOM = np.random.default_rng(0)
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def w(*shape):
    return RANDOM.normal(0, 0.7, shape)


def assert_as_onnxruntime(model):
    network = relucid.load_network(model)
    points = np.random.default_rng(1).normal(size=(3, network.graph.input_size)) * [[0.3], [1], [4]]
    points = points.astype(np.float32)
    np.testing.assert_allclose(network.outputs_at(points.T.astype(float)).T, run(model, points), rtol=2e-4, atol=2e-5)
    assert_encloses_onnxruntime(model, points)


def recurrent(kind, direction="forward", lengths="", is_full=True, **attributes):
    """Three steps of two samples, with all outputs in one vector."""
    ways, rows = 1 + (direction == "bidirectional"), 3 * GATES[kind]
    inputs = [w(ways, rows, 2), w(ways, rows, 3)]
    if is_full:
        inputs += [w(ways, 2 * rows), lengths, w(ways, 2, 3)] + [w(ways, 2, 3), w(ways, 9)] * (kind == "LSTM")
    names = ["all", "last", "cell"][: 2 + (kind == "LSTM")]
    layer = node(kind, *inputs, name=names, hidden_size=3, direction=direction, **attributes)
    flat = [node("Reshape", np.array([-1]), source=name, name=f"flat {name}") for name in names]
    return chain([3, 2, 2], layer, *flat, node("Concat", *(f"flat {name}" for name in names), source=None, axis=0))


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize(
    "options",
    [
        {"is_full": False},
        {"direction": "reverse", "clip": 0.8},
        {"direction": "bidirectional", "lengths": np.int32([2, 3])},
    ],
    ids=str,
)
def test_recurrent_layers(kind, options):
    assert_as_onnxruntime(recurrent(kind, **options))


@pytest.mark.parametrize("is_full", [True, False])
@pytest.mark.parametrize(("kind", "flag"), [("GRU", "linear_before_reset"), ("LSTM", "input_forget")])
def test_variants_of_cells(kind, flag, is_full):
    assert_as_onnxruntime(recurrent(kind, is_full=is_full, **{flag: 1}))


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize(
    "name",
    ["Affine", "Elu", "HardSigmoid", "LeakyRelu", "Relu", "ScaledTanh", "Softplus", "Softsign", "ThresholdedRelu"],
)
def test_recurrent_activations(kind, name):
    names = {"RNN": [name], "GRU": ["Sigmoid", name], "LSTM": ["Sigmoid", name, "Tanh"]}[kind]
    assert_as_onnxruntime(recurrent(kind, activations=names, activation_alpha=[0.4], activation_beta=[0.3]))


@pytest.mark.parametrize(
    ("kind", "weights", "biases", "truth"),
    [
        ("RNN", [1], [0], np.tanh),
        ("GRU", [0, 0, 1], [-99, 0, 0], np.tanh),
        ("GRU", [-1, 0, 0], [0, 0, 99], lambda x: 1 / (1 + np.exp(-x))),
        ("LSTM", [0, 0, 0, 1], [99, 99, 0, 0], lambda x: np.tanh(np.tanh(x))),
        ("LSTM", [0, 1, 0, 0], [99, 0, 0, 99], lambda x: np.tanh(1) / (1 + np.exp(-x))),
    ],
)
def test_the_kernels_own_curves_are_well_within_the_runtime_error(kind, weights, biases, truth):
    x = np.append(np.linspace(-25, 25, 40001), [-1e30, 1e30]).astype(np.float32)
    inputs = np.reshape(weights, (1, -1, 1)), np.zeros((1, len(weights), 1)), [biases + [0] * len(biases)]
    model = chain([1, len(x), 1], node(kind, *(np.array(each, float) for each in inputs), hidden_size=1))
    assert np.abs(run(model, [x])[0] - truth(np.clip(x.astype(float), -99, 99))).max() < RUNTIME_ERROR / 2


@pytest.mark.parametrize("kind", GATES)
def test_a_recurrent_layer_is_decided_without_the_attack(kind):
    rows = GATES[kind]
    layer = node(kind, np.ones((1, rows, 1)), np.ones((1, rows, 1)), name=["", "last"], hidden_size=1)
    model = chain([2, 1, 1], layer, node("Identity", source="last"))
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 21)] * 2), -1).reshape(-1, 2)
    largest, box = float(run(model, grid).max()), (X[0] >= 0) & (X[0] <= 1) & (X[1] >= 0) & (X[1] <= 1)
    for change, expected in ((0.01, "unsat"), (-0.01, "sat")):
        result = relucid.verify(model, box & (Y[0] >= largest + change), attack=False, threads=1, timeout=30)
        assert result.verdict == expected


def test_too_many_steps_are_refused_at_once():
    with pytest.raises(InputError, match="over 2048 steps"):
        relucid.load_network(chain([2049, 1, 1], node("RNN", w(1, 1, 1), w(1, 1, 1), hidden_size=1)))
    with pytest.raises(InputError, match="over 2048 steps"):
        relucid.load_network(parsed(LOOP.replace("{3}", "{1000000000000}")))


SHOWN = np.array([[1, 0, 0], [1, 0, 1], [1, 1, 1]], bool)
MASK = np.where(SHOWN, 0, -np.inf)


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        (("X", "X"), {}),
        (("X", "X"), {"is_causal": 1, "scale": 0.3}),
        (("X", "X", SHOWN), {"softcap": 1.5}),
        (("X", "X", np.where(SHOWN, 0, -3e38)), {}),
        ((w(1, 1, 3, 2), w(1, 1, 3, 4), MASK + w(3, 3)), {}),
        (("X", "X", "", w(1, 2, 2, 2), w(1, 2, 2, 2)), {"is_causal": 1, "name": ["y", "keys", "values"]}),
    ],
)
def test_attention(inputs, attributes):
    assert_as_onnxruntime(chain([1, 2, 3, 2], node("Attention", *inputs, **attributes), opset=23))


def test_attention_with_its_heads_in_the_last_axis():
    assert_as_onnxruntime(chain([2, 3, 4], node("Attention", "X", "X", q_num_heads=2, kv_num_heads=2), opset=23))


@pytest.mark.parametrize(
    "masking",
    [
        [node("Add", MASK)],
        [node("Add", MASK, w(3, 3), source=None, name="bias"), node("Add", "X", "bias", source=None)],
        [node("Where", SHOWN, -np.inf, position=1), node("Div", 2.0), node("Transpose")],
        [node("Add", MASK, MASK.T[::-1, ::-1], source=None, name="both"), node("Add", "X", "both", source=None)],
    ],
)
def test_masks_of_minus_infinity(masking):
    assert_as_onnxruntime(chain([3, 3], *masking, node("Softmax")))


@pytest.mark.parametrize("is_added", [True, False])
def test_a_mask_of_the_lowest_float(is_added):
    lowest = float(np.finfo(np.float32).min)
    masking = node("Add", np.where(SHOWN, 0, lowest)) if is_added else node("Where", SHOWN, lowest, position=1)
    model = chain([3, 3], masking, node("Softmax"))
    assert_as_onnxruntime(model)
    assert_encloses_onnxruntime(model, np.float32([[lowest, -lowest, 0] * 3]))  # where the mask hides nothing
    assert relucid.verify(model, within(*[(0, 0.1)] * 9) & (Y[3] >= 0.6), attack=False, threads=1).verdict == "unsat"


def test_pytorchs_guard_after_a_softmax():
    guard = node("IsNaN", name="bad"), node("Where", 0.0, "p")
    assert_as_onnxruntime(chain([3, 3], node("Add", MASK), node("Softmax", name="p"), *guard))


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        ([], "only as a mask"),
        ([node("Relu")], "only as a mask"),
        ([node("Mul", -1.0), node("Softmax")], "only as a mask"),
        ([node("Add", MASK[:, ::-1]), node("Softmax")], "hides a whole row"),
    ],
)
def test_other_infinities_are_refused(after, cause):
    with pytest.raises(InputError, match=cause):
        relucid.load_network(chain([3, 3], node("Add", MASK), *after))


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scattering(reduction):
    rows = np.array([[2], [-3], [1 if reduction == "none" else 2]])
    updates = node("Relu", name="updates")
    assert_as_onnxruntime(chain([3, 2], updates, node("ScatterND", rows, "updates", source="X", reduction=reduction)))
    elements = node("ScatterElements", np.tile(rows, 2), "updates", source="X", reduction=reduction)
    assert_as_onnxruntime(chain([3, 2], updates, elements))


LOOP = """g (float[2] x) => (float[4, 2] y) <int64 n = {3}, bool go = {1}, int64[1] front = {0}> {
  last, all = Loop(n, go, x) <body = step (int64 i, bool c, float[2] s) => (bool d, float[2] t, float[2] u) {
    d = Identity(c) k = Cast<to=1>(i) a = Sub(s, k) r = Relu(a) t = Add(r, x) u = Neg(t) }>
  row = Unsqueeze(last, front) y = Concat<axis=0>(row, all) }"""
WHILE = LOOP.replace("Loop(n,", 'Loop("",').replace("d = Identity(c)", "two = Constant<value_int=2>() d = Less(i, two)")
IF = """g (float[2] x) => (float[2] y) <int64 two = {2}> { size = Size(x) c = Equal(size, two)
  y = If(c) <then_branch = a () => (float[2] p) <float k = {3}> { p = Mul(x, k) },
             else_branch = b () => (float[2] q) { q = Sinh(x) }> }"""
SCAN = """g (float[2, 3] x) => (float[2, 3] y) <float[2] first = {1, -1}> {
  last, y = Scan(first, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
    scan_output_axes = [1], body = step (float[2] s, float[2] e) => (float[2] t, float[2] u) {
    a = Add(s, e) t = Relu(a) u = Sub(t, s) }> }"""


@pytest.mark.parametrize("text", [LOOP, WHILE, IF, SCAN], ids=["loop", "while", "if", "scan"])
def test_constant_control(text):
    assert_as_onnxruntime(parsed(text))


@pytest.mark.parametrize("second", ["t", "e"], ids=["an output twice", "an input"])
def test_a_scan_whose_outputs_onnxruntime_leaves_unwritten_is_refused(second):
    with pytest.raises(InputError, match="through Identity"):
        relucid.load_network(parsed(SCAN.replace("float[2] u)", f"float[2] {second})")))


@pytest.mark.parametrize("is_interleaved", [0, 1])
@pytest.mark.parametrize("shape", [[2, 2, 3, 6], [2, 3, 12]])
def test_rotary_embedding(shape, is_interleaved):
    tables = [w(5, 2), w(5, 2), RANDOM.integers(0, 5, (2, 3))] if is_interleaved else [w(2, 3, 2), w(2, 3, 2)]
    step = node("RotaryEmbedding", *tables, num_heads=2, interleaved=is_interleaved, rotary_embedding_dim=4)
    assert_as_onnxruntime(chain(shape, step, opset=23))


def test_control_that_depends_on_the_input_is_refused():
    text = IF.replace("size = Size(x)", "s = ReduceSum<keepdims=0>(x) size = Cast<to=7>(s)")
    with pytest.raises(InputError, match="its condition depends on the network's input"):
        relucid.load_network(parsed(text))


TABLE = "g (int64[1] i) => (float[1] y) <float[4] table = {5, -2, 7, 1}> { y = Gather(table, i) }"


@pytest.mark.parametrize("attack", [True, False])
def test_a_table_is_looked_up_by_cases(attack):
    def answer(low, high, condition):
        return relucid.verify(parsed(TABLE), (X[0] >= low) & (X[0] <= high) & condition, attack=attack, threads=1)

    assert answer(0, 3, Y[0] >= 7.5).verdict == "unsat"
    assert answer(-4, -1, Y[0] <= -1.5).witness.inputs.item() == -3
    assert answer(0, 9, Y[0] >= 6.5).witness.inputs.item() == 2


@pytest.mark.parametrize("gather", ["Gather", "GatherElements"])
def test_an_index_into_a_tensor_that_varies(gather):
    index = node("Clip", -2.9, 2.9), node("Cast", to=7, name="index")
    assert_as_onnxruntime(chain([2, 3], *index, node(gather, "index", source="X", axis=1)))


WINDOW = """g (float[5] x) => (float[1] y) <int64[1] zero = {0}, int64[1] two = {2}, int64[1] four = {4}> {
  data = Slice(x, zero, four) place = Gather(x, four) start = Cast<to=7>(place) end = Add(start, two)
  window = Slice(data, start, end) y = ReduceSum(window) }"""


def within(*ends):
    return functools.reduce(operator.and_, ((X[i] >= low) & (X[i] <= high) for i, (low, high) in enumerate(ends)))


@pytest.mark.parametrize("attack", [True, False])
def test_a_slice_is_decided_by_cases(attack):
    def answer(low, high, condition):
        region = within((0, 1), (1, 2), (4, 5), (-3, -2), (low, high))
        return relucid.verify(parsed(WINDOW), region & condition, attack=attack, threads=1, timeout=30)

    assert answer(-0.5, 3.5, Y[0] >= 7.1).verdict == "unsat"
    assert 1 <= answer(-0.5, 3.5, Y[0] >= 6.9).witness.inputs[4] < 2
    assert answer(-0.9, 0.99, Y[0] >= 3.1).verdict == "unsat"
    assert answer(0.5, 0.5, Y[0] >= 3.1).verdict == "unsat"
    assert answer(2, 3, Y[0] <= -1).witness.inputs[4] == 3  # where the window is cut short


def test_cases_that_read_the_same_window_are_one():
    region = within((1, 1), (2, 2), (5, 5), (-3, -3), (0, 200))
    result = relucid.verify(parsed(WINDOW), region & (Y[0] >= 7.5), threads=1)
    assert (result.verdict, result.arithmetic, result.statistics["cases"]) == ("unsat", "float32", 201)
    assert result.statistics.get("cases imported", 0) <= 1  # the empty window
    assert relucid.verify(parsed(WINDOW), region & (Y[0] >= 7), threads=1).witness.inputs[4] == 1


def test_cases_are_not_run_if_the_fraction_counts():
    model = parsed(WINDOW.replace("y = ReduceSum(window)", "s = ReduceSum(window) y = Add(s, place)"))
    region = within((0, 0), (0, 0), (90, 90), (0, 0), (0, 70))
    assert relucid.verify(model, region & (Y[0] >= 92.5), threads=1).witness.inputs[4] >= 2.5


def test_an_integer_input_steers_a_loop_in_a_batch(tmp_path):
    """y is x to the power n + 1."""
    model = parsed("""g (float[1] x, int64 n) => (float[1] y) <bool go = {1}> {
      y = Loop(n, go, x) <body = step (int64 i, bool c, float[1] s) => (bool d, float[1] t) {
        d = Identity(c) t = Mul(s, x) }> }""")
    for limit, expected in ((15, "sat"), (17, "unsat")):
        bounds = "(>= X_0 1)", "(<= X_0 2)", "(>= X_1 0)", "(<= X_1 3.5)"
        save(tmp_path, model, vnnlib(2, 1, *bounds, f"(>= Y_0 {limit})"))
        (tmp_path / "rows.csv").write_text("net.onnx,query.vnnlib,20\n")
        assert [row.verdict for row in relucid.batch(tmp_path / "rows.csv", threads=1)] == [expected]


HIDING_LOOP = """Loop(n, go, z) <body = step (int64 j, bool e, float[1] %s) => (bool f, float[1] t) {
  f = Identity(e) t = Add(%s, %s) }>"""
CONSTANTS = "n = Constant<value_int=1>() go = Constant<value=bool{1}>() z = Constant<value=float[1]{0}>()"
NEEDLE = "g (float[1] x) => (float[1] y) <float[1] k = {1000}> { u = Sub(x, k) r = Relu(u) "


@pytest.mark.parametrize(
    "rest",
    [
        'y = own.f(r) } <domain: "own", opset_import: ["": 19]>'
        f" f (a) => (b) {{ {CONSTANTS} b = {HIDING_LOOP % ('r', 'r', 'a')} }}",
        f"{CONSTANTS} y = Loop(n, go, r) <body = outer (int64 i, bool c, float[1] a) => (bool d, float[1] b) {{"
        f" d = Identity(c) b = {HIDING_LOOP % ('a', 'a', 'r')} }}> }}",
    ],
    ids=["function", "loop"],
)
def test_a_subgraphs_own_names_hide_no_renamed_ones(rest):
    model = parsed(NEEDLE + rest)
    assert relucid.load_network(model).outputs_at(np.array([[1001.0]])) == run(model, [[1001]]) == 1


def test_a_random_case_is_not_settled_by_one_run():
    model = parsed("""g (int64[1] i) => (float[1] y) <int64[1] k = {7}> { c = Equal(i, k)
      y = If(c) <then_branch = a () => (float[1] p) { p = RandomUniform<shape=[1]>() },
                 else_branch = b () => (float[1] q) { q = Constant<value=float[1]{0}>() }> }""")
    with pytest.raises(InputError, match="its result is random"):
        relucid.verify(model, within((7, 100)) & (Y[0] >= 0.9999), threads=1)


def test_cases_that_a_point_cannot_hold_are_refused():
    model = parsed("""g (int64[1] i, float16[1] x) => (float16[1] y) <int64[1] odd = {2049}, int64[1] zero = {0}> {
      b = Equal(i, odd) f = Cast<to=10>(b) s = Slice(f, zero, i) y = Add(s, x) }""")
    with pytest.raises(InputError, match="within 2048 of zero"):
        relucid.verify(model, within((2000, 2100), (0, 0)) & (Y[0] >= 0.5), threads=1)


def test_an_index_that_is_out_of_range_is_no_witness_over_the_reals():
    model = parsed("g (float[1] x) => (float[1] y) <float[2] t = {1, 2}> { i = Cast<to=7>(x) y = Gather(t, i) }")
    unwanted = within((4.2, 4.8)) & (Y[0] <= 0.5)
    assert relucid.verify(model, unwanted, arithmetic="real", threads=1, timeout=0.5).verdict != "sat"


@pytest.mark.parametrize("domain", ["interval", "zonotope", "backsub"])
@pytest.mark.parametrize(
    "hiding",
    [[node("Add", [0, 0, -np.inf]), node("Softmax")], [node("Sign")], [node("Sigmoid")]],
    ids=["mask", "sign", "sigmoid"],
)
def test_ranges_allow_for_a_nan_behind_a_bounded_function(hiding, domain):
    model = chain([1, 3], node("Add", 1000.0), node("Sqrt"), *hiding, node("Greater", -2.0), node("Cast", to=1))
    assert run(model, [[1, 1, -1001]])[0, 2] == 0
    assert relucid.bounds(model, within((1, 2), (1, 2), (-1001, 9)), domain).lower[2] <= 0
