"""Where onnxruntime departs from a quantized graph, verdicts follow onnxruntime."""

import itertools
import platform
import shutil
import subprocess
import sys
from functools import partial

import ml_dtypes
import numpy as np
import onnx
import planted
import pytest
from models import RELU, assert_encloses_onnxruntime, chain, dense, node, perceptron, run
from planted import FORMS, grid, kernels_saturate
from search.test_quantized import convolutional, quantized_by_onnxruntime, rounded

import relucid
from relucid import Y, box
from relucid.formats.onnx import activations, integer_operators
from relucid.graph.execution import as_executed
from relucid.graph.intervals import propagate

BRIGHT = box([0, 0, 0.9, 0.9], [0.1, 0.1, 1, 1])
EMULATORS = {"qemu-x86_64": ["-cpu", "Haswell"], "valgrind": ["--quiet", "--tool=none"]}


def bright_pair(form):
    return planted.network(form, [np.array([[10], [10], [127], [127]])], [grid(1 / 255), grid(4 / 255, 128)])


def assert_follows_onnxruntime(model, points):
    """The graph of the default execution encloses it at each point, and closely at most of them."""
    network, widths = as_executed(relucid.load_network(model)).executions[-1], []
    assert not network.uncovered
    for point, theirs in zip(points.astype(np.float32), run(model, points), strict=True):
        enclosure = propagate(network.graph, point.astype(float), point.astype(float))
        low, high = (network.variables["Y"].read(end) for end in (enclosure.low, enclosure.high))
        assert (low <= theirs).all() and (theirs <= high).all()
        widths.append((high - low) / (1 + np.abs(theirs).max()))
    return np.median(widths)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("attack", [False, True])
def test_a_pair_of_products_that_saturates(form, attack):
    model = bright_pair(form)
    is_violated = run(model, [[0, 0, 1, 1]])[0, 0] <= 1.5
    assert is_violated == kernels_saturate()
    result = relucid.verify(model, BRIGHT & (Y[0] <= 1.5), attack=attack, timeout=60)
    assert (result.verdict, result.arithmetic) == ("sat" if is_violated else "unsat", "quantized")
    assert relucid.verify(model, BRIGHT & (Y[0] <= 0.9), attack=attack, timeout=60).verdict == "unsat"


@pytest.mark.parametrize("form", FORMS)
def test_the_graph_as_written_has_exact_sums(form):
    model = bright_pair(form)
    safe, reached = (
        relucid.verify(model, BRIGHT & each, arithmetic="as-written") for each in (Y[0] <= 1.5, Y[0] >= 1.9)
    )
    assert (safe.verdict, safe.arithmetic, reached.verdict) == ("unsat", "as-written", "sat")
    assert "as written" in safe.reason and "onnxruntime" not in safe.reason
    ranges = relucid.bounds(model, BRIGHT, arithmetic="as-written")
    assert 1.7 < ranges.lower[0] < 1.81 and 1.99 < ranges.upper[0] < 2.1


def test_ranges_brackets_and_comparisons_cover_both_graphs():
    model, copy = bright_pair("initializer"), chain([1, 4], dense([10 / 127, 10 / 127, 1, 1]))
    corners = np.array(list(itertools.product((0, 0.1), (0, 0.1), (0.9, 1), (0.9, 1))))
    fused, ranges = run(model, corners), relucid.bounds(model, BRIGHT)
    assert ranges.lower[0] <= fused.min() and ranges.upper[0] >= 1.99
    farthest = np.abs(fused - run(copy, corners)).max()
    assert relucid.compare(copy, model, BRIGHT, float(farthest) * 0.99, timeout=60).verdict == "sat"
    bracket = relucid.compare(copy, model, BRIGHT, precision=0.01, timeout=60)
    assert bracket.upper >= farthest >= bracket.lower - 0.03
    assert relucid.verify(model, BRIGHT & (Y[0] <= float(fused.min())), via=copy, timeout=60).verdict == "sat"


@pytest.mark.parametrize("seed", range(8))
def test_planted_violations_are_all_decided(seed):
    planted.check(seed, attack=seed >= 4)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the saturating kernels are x86's")
def test_planted_violations_on_a_processor_without_vnni():
    if kernels_saturate():  # this is such a processor, and an emulator would take ten times as long
        for seed in (0, 3):
            planted.check(seed, attack=False, threads=1)
        return
    emulator = next(([name, *options] for name, options in EMULATORS.items() if shutil.which(name)), [])
    if not emulator:
        pytest.skip("this processor has VNNI, and neither qemu-user nor valgrind is installed")
    command = [*emulator, sys.executable, planted.__file__, "0", "3"]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr[-2000:]


def test_samples_that_onnxruntime_gets_wrong_are_attacked():
    weights = np.array([[127, 60], [127, 60], [0, 60], [0, 30]])
    model = planted.network("initializer", [weights], [grid(1 / 255), grid(4 / 255, 128)])
    inputs = np.random.default_rng(0).uniform(0.9, 1, (6, 4))
    report = relucid.robust_dataset(model, inputs, 0.001, labels=[0] * 6, threads=1)
    assert report.misclassified == report.attacked == 1 - report.certified == float(kernels_saturate())


@pytest.mark.parametrize(
    ("channels", "filters", "groups", "kernel", "zero"),
    [(1, 3, 1, 4, 0), (3, 16, 1, 3, 200), (4, 16, 1, 3, 255), (6, 4, 2, 3, 7), (16, 16, 16, 3, 0), (7, 5, 1, 1, 128)],
)
def test_the_pairs_of_a_convolution(channels, filters, groups, kernel, zero):
    random = np.random.default_rng(channels)
    weights = random.integers(-128, 128, (filters, channels // groups, kernel, kernel)).astype(np.int8)
    scales, zeros = random.uniform(0.5, 1, filters).astype(np.float32), np.zeros(filters, np.int8)
    operands = *grid(1, zero), weights, scales, zeros, *grid(2000, 128), random.integers(-9, 9, filters, np.int32)
    convolution = node("QLinearConv", *operands, group=groups, pads=[1, 0, 1, 2], strides=[1, 2])
    steps = node("QuantizeLinear", *grid(1, zero)), convolution, node("DequantizeLinear", *grid(1, 128))
    points = random.choice([0, 130, 255], (8, 2 * channels * 25)) - zero
    assert assert_follows_onnxruntime(chain([2, channels, 5, 5], *steps), points) < 1e-4


@pytest.mark.parametrize("signs", list(itertools.product((np.uint8, np.int8), repeat=2)), ids=str)
@pytest.mark.parametrize("kind", ["right", "left", "batched", "vector", "ConvInteger"])
def test_the_pairs_of_an_integer_product(kind, signs):
    random, (own, other) = np.random.default_rng(0), signs
    shape, weights = {
        "left": ([5, 3], (4, 5)),
        "batched": ([2, 3, 5], (2, 5, 4)),
        "vector": ([1, 5], (5,)),
        "ConvInteger": ([1, 3, 4, 4], (2, 3, 3, 3)),
    }.get(kind, ([3, 5], (5, 4)))
    codes = random.choice([np.iinfo(other).min, np.iinfo(other).max, 3], weights).astype(other)
    product = node(kind if kind == "ConvInteger" else "MatMulInteger", codes, position=int(kind == "left"))
    model = chain(shape, node("QuantizeLinear", np.float32(1), own(0)), product, node("Cast", to=1))
    assert assert_follows_onnxruntime(model, random.choice([-128, 127, 255], (8, np.prod(shape)))) < 1e-4


@pytest.mark.parametrize("options", [{}, {"per_channel": True}, {"quant_format": "QOperator"}], ids=str)
def test_what_the_quantization_tool_writes_follows_onnxruntime(tmp_path, options):
    model = quantized_by_onnxruntime(tmp_path, convolutional(), **options)
    assert assert_follows_onnxruntime(model, np.random.default_rng(0).choice([0, 0.9, 1], (30, 36))) < 1e-4


@pytest.mark.parametrize("least", [0.7, -0.2])
def test_saturation_after_a_dynamic_quantizer(tmp_path, least):
    original = chain([1, 6], node("MatMul", np.array([[1, 1, -1, -1, 0.2, 1], [1, 0.9, 1, 1, 1, 1]]).T))
    model = quantized_by_onnxruntime(tmp_path, original, dynamic=True)
    points = np.random.default_rng(0).uniform(0.7, 1, (40, 6))
    points[:, 4] = least
    assert assert_follows_onnxruntime(model, points) < 0.05
    region, lowest = box(points.min(axis=0), points.max(axis=0)), float(run(model, points)[:, 1].min())
    assert relucid.verify(model, region & (Y[1] <= lowest + 0.05), timeout=60).verdict == "sat"
    assert relucid.verify(model, region & (Y[1] <= 1), timeout=60).verdict == "unsat"


@pytest.mark.parametrize("attack", [False, True])
def test_quantizers_that_the_optimiser_merges(attack):
    model = chain([1, 1], *rounded(1, 0, np.uint8), *rounded(0.3, 0, np.uint8))
    assert 0.25 < run(model, [[0.4]])[0, 0] < 0.35  # as written, the first quantizer makes it 0
    asked = (Y[0] >= 0.2) & (Y[0] <= 0.4), Y[0] >= 0.7, Y[0] <= 0.1
    results = [relucid.verify(model, box([0.3], 0.45) & each, attack=attack) for each in asked]
    assert [each.verdict for each in results] == ["sat", "unsat", "sat"]
    assert (results[0].witness.replays, results[2].witness.replays) == (("fused",), ("as written",))


@pytest.mark.parametrize("attack", [False, True])
def test_a_softmax_that_the_optimiser_quantizes(attack):
    model = chain([1, 3], *rounded(0.1, 128, np.uint8), node("Softmax"), *rounded(1 / 255, 0, np.uint8))
    inputs = np.array(list(itertools.product((5.0, 5.1), (0, 0.1), (0, 0.1))))
    least, region = float(run(model, inputs)[:, 0].min()), box([5, 0, 0], [5.1, 0.1, 0.1])
    assert least < relucid.bounds(model, region, arithmetic="as-written").lower[0]
    verdicts = [relucid.verify(model, region & (Y[0] <= y), attack=attack).verdict for y in (least, least - 0.002)]
    assert verdicts == ["sat", "unsat"]


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize("blocks", [{}, {"block_size": 16, "axis": 0}], ids=str)
def test_weights_that_the_optimiser_gives_to_a_kernel_with_8_bit_activations(dtype, blocks):
    random, limits = np.random.default_rng(0), ml_dtypes.iinfo(dtype)
    codes = random.choice([limits.min, limits.max, 3], (40, 3)).astype(dtype)
    scales = random.uniform(0.5, 1, (3, 3) if blocks else ()).astype(np.float32) / limits.max
    weights = node("DequantizeLinear", codes, scales, source=None, name="W", **blocks)
    model = chain([1, 40], weights, node("MatMul", "W", source="X"), opset=21)
    model.ir_version = 10
    points = np.vstack([random.uniform(-1, 1, (20, 40)), random.choice([-1, 1], (20, 40))]).astype(np.float32)
    assert assert_follows_onnxruntime(model, points) < 0.2
    network, point = relucid.load_network(model), points[0]
    fused, exact = float(run(model, [point])[0, 0]), float(network.replay_as_written(point)[0])
    side = np.sign(fused - exact)
    region, departs = box(point, point), side * Y[0] >= side * (fused + exact) / 2
    assert relucid.verify(network, region & departs, attack=False).verdict == "sat"
    assert relucid.verify(network, region & departs, arithmetic="as-written").verdict != "sat"
    assert relucid.verify(network, region & (Y[0] >= exact + 1)).verdict == "unsat"


@pytest.mark.parametrize("op", ["Add", "Mul"])
def test_a_fused_kernel_whose_result_overflows(op):
    quantize, dequantize = rounded(1, 0, np.uint8)
    dequantize.name = "x"
    one = node("DequantizeLinear", np.ones(1, np.uint8), np.float32(1), np.uint8(0), source=None, name="c")
    model = chain([1, 1], quantize, dequantize, one, node(op, "c", source="x"), *rounded(2.0**-24, 0, np.uint8))
    for low, high in ((1, 40), (1, 250)):
        is_violated = run(model, np.arange(low, high + 1)[:, None]).min() <= 0
        result = relucid.verify(model, box([low], high) & (Y[0] <= 0), attack=False)
        assert result.verdict == ("sat" if is_violated else "unsat")


def test_a_bias_that_makes_32_bit_sums_wrap_around():
    operands = *grid(1), np.full((1, 1, 1, 1), 100, np.int8), np.float32(1), np.int8(0), *grid(2**25, 128)
    convolution = node("QLinearConv", *operands, np.int32([2**31 - 15_000]))
    model = chain([1, 1, 1, 1], node("QuantizeLinear", *grid(1)), convolution, node("DequantizeLinear", *grid(1, 128)))
    assert run(model, [[100], [200]]).ravel().tolist() == [64, -64]
    verdicts = [relucid.verify(model, box([0], high) & (Y[0] <= 0), attack=False).verdict for high in (149, 150)]
    assert verdicts == ["unsat", "sat"]


def test_a_long_sum_that_wraps_around():
    product = node("MatMulInteger", np.full((34_000, 1), 255, np.uint8))
    model = chain([1, 34_000], rounded(1, 0, np.uint8)[0], product, node("Cast", to=1))
    assert assert_follows_onnxruntime(model, np.full((2, 34_000), [[255], [100]])) < 0.05


@pytest.mark.parametrize("counts_pads", [0, 1])
def test_an_average_over_a_window_that_overhangs(counts_pads):
    pool = node("AveragePool", kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1, count_include_pad=counts_pads)
    quantizer = rounded(1 / 255, 0, np.uint8)
    model = chain([1, 1, 3, 3], *quantizer, pool, *quantizer, node("Flatten"), dense([1, 0, 0, -1], [-0.7]), RELU)
    result = relucid.verify(model, box([1] * 9, 1) & (Y[0] >= 0.02), attack=False)
    assert result.verdict == ("sat" if run(model, [np.ones(9)])[0, 0] >= 0.02 else "unsat")
    assert assert_follows_onnxruntime(model, np.random.default_rng(0).uniform(0.8, 1, (9, 9))) < 0.01


def test_a_kernel_that_departs_from_its_operator_is_noticed_at_loading(monkeypatch):
    misread = partial(integer_operators._unary, activations.RULES["Tanh"])
    monkeypatch.setitem(integer_operators.CONTRIBUTED, "QLinearSigmoid", misread)
    quantizer = rounded(1 / 64, 128, np.uint8)
    model = chain([1, 2], *quantizer, node("Sigmoid"), *quantizer, dense([1, 1], [-9]), RELU)
    assert "departs from the operator" in relucid.load_network(model).uncovered


def test_pairs_of_two_activations():
    signed, unsigned = (
        node("QuantizeLinear", np.float32(1), kind(0), source="X", name=kind.__name__) for kind in (np.int8, np.uint8)
    )
    model = chain([2, 3, 3], signed, unsigned, node("MatMulInteger", "int8"), node("Cast", to=1))
    points = np.random.default_rng(0).choice([-128, 100, 255], (20, 18))
    assert assert_follows_onnxruntime(model, points) < 1e-4
    region = box([250] * 18, 255)  # each sum has one pair, which saturates, and one more product
    assert relucid.verify(model, region & (Y[0] <= 90_000), attack=False).verdict == (
        "sat" if kernels_saturate() else "unsat"
    )


@pytest.mark.parametrize("options", [{"attack": False}, {"domain": "backsub"}, {"engine": "star"}], ids=str)
def test_a_violation_that_saturation_hides_is_found_as_written(tmp_path, options):
    model = quantized_by_onnxruntime(tmp_path, chain([1, 4], dense([[0.1, 0.1, 1, 1]])))
    result = relucid.verify(model, box([0, 0, 0.9, 0.9], [0.1, 0.1, 1, 1]) & (Y[0] >= 1.4), **options)
    if "domain" in options and not kernels_saturate():  # a domain finds a witness only while it checks a proof
        assert result.verdict == "unknown"
    else:
        assert result.verdict == "sat" and "as written" in result.witness.replays


def test_a_resize_of_codes(tmp_path):
    resize = node("Resize", "", np.array([1.0, 1, 2, 2]), mode="nearest")
    original = chain([1, 1, 3, 3], node("Conv", np.ones((1, 1, 2, 2))), resize, node("Conv", np.ones((1, 1, 2, 2))))
    model = quantized_by_onnxruntime(tmp_path, original)
    assert assert_follows_onnxruntime(model, np.random.default_rng(0).random((9, 9))) < 1e-4


def test_a_condition_that_the_optimiser_quantizes():
    choice = node("Where", np.array([True, False]), "t1", position=1)
    model = chain([1, 2], *rounded(1, 0, np.uint8), choice, *rounded(0.3, 0, np.uint8))
    assert relucid.verify(model, box([0, 0], 3) & (Y[0] >= 3.1)).verdict == "unsat"


def test_what_no_graph_follows_is_unknown_with_the_way_out(monkeypatch):
    monkeypatch.delitem(integer_operators.CONTRIBUTED, "QLinearSoftmax")
    model = chain([1, 2], *rounded(0.1, 128, np.uint8), node("Softmax"), *rounded(1 / 255, 0, np.uint8))
    network, region = relucid.load_network(model), box([0, 0], 1)
    answers = [
        relucid.verify(network, region & (Y[0] >= 0.9)),
        relucid.verify(network, region & (Y[0] > 1)),
        relucid.bounds(network, region),
        relucid.reach(network, 0),
        relucid.radius(network, [1, 0]),
    ]
    for answer in answers:
        assert answer.verdict == "unknown" and "QLinearSoftmax" in answer.reason and "as-written" in answer.reason
    assert answers[3].upper == np.inf and answers[4].lower == 0
    assert relucid.verify(network, region & (Y[0] >= 0.6)).verdict == "sat"
    assert relucid.verify(network, region & (Y[0] >= 0.9), arithmetic="as-written").verdict == "unsat"


def test_a_kernel_that_pairs_otherwise_is_noticed_at_loading(monkeypatch):
    def with_other_pairs(left, right):
        terms = of_matrices(left, right)
        return terms._replace(first=terms.first[..., [0, 2, 1, 3]], second=terms.second[..., [0, 2, 1, 3]])

    of_matrices = integer_operators.Terms.of_matrices
    monkeypatch.setattr(integer_operators.Terms, "of_matrices", with_other_pairs)
    assert bool(relucid.load_network(bright_pair("initializer")).uncovered) == kernels_saturate()


@pytest.mark.parametrize("activations", ["static", "dynamic"])
@pytest.mark.parametrize("scheme", ["asymmetric", "symmetric", "restricted"])
def test_reduce_writes_weights_that_cannot_saturate(scheme, activations):
    original, inputs = perceptron(0, 8, 16, 3), np.random.default_rng(0).uniform(-1, 1, (50, 8))

    def weights(**options):
        model = relucid.reduce(
            original, "quantize", scheme=scheme, activations=activations, data=inputs, **options
        ).model
        return model, {each.data_type for each in model.graph.initializer if len(each.dims) == 2}

    model, types = weights()
    assert types == {onnx.TensorProto.UINT8}
    assert np.abs(run(model, inputs) - run(original, inputs)).max() < 0.1
    if activations == "static":
        assert_encloses_onnxruntime(model, inputs[:5].astype(np.float32))
    assert weights(signed_weights=True)[1] == {
        onnx.TensorProto.UINT8 if scheme == "asymmetric" else onnx.TensorProto.INT8
    }


def with_scales(body, inputs="float[1, 2] x"):
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
        net ({inputs}) => (float[1, 1] y)
        <float step = {{0.25}}, float fine = {{0.01}}, uint8 zero = {{3}}, uint8[4] table = {{9, 200, 0, 7}}>
        {{ {body} }}
    """)


SPLIT_CODES = "codes = QuantizeLinear(x, step, zero)  first, second = Split<axis = 1>(codes)"


def test_every_part_of_split_codes_holds_codes():
    gate = "shares = com.microsoft.QLinearSigmoid(second, step, zero, fine, zero)"
    model = with_scales(f"{SPLIT_CODES}  {gate}  y = DequantizeLinear(shares, fine, zero)")
    assert assert_follows_onnxruntime(model, np.random.default_rng(0).uniform(-1, 3, (20, 2))) < 1e-3
    wrapping = with_scales(f"{SPLIT_CODES}  twice = Add(second, second)  y = Cast<to = 1>(twice)")
    with pytest.raises(relucid.InputError, match="not supported on integer tensors"):
        relucid.load_network(wrapping)


@pytest.mark.parametrize("attack", [False, True])
def test_an_embedding_of_bytes(attack):
    model = with_scales("row = Gather(table, x)  y = DequantizeLinear(row, step, zero)", "int64[1, 1] x")
    found = relucid.verify(model, box([0], [3]) & (Y[0] >= 49.25), attack=attack, timeout=60)
    assert (found.verdict, found.witness.inputs.item()) == ("sat", 1)
    assert relucid.verify(model, box([0], [3]) & (Y[0] >= 2) & (Y[0] <= 49), attack=attack, timeout=60).holds
