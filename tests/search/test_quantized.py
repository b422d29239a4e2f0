"""Quantized networks, against running every input code through onnxruntime."""

import itertools
import logging
import os
from fractions import Fraction

import numpy as np
import onnx
import pytest
from models import RELU, chain, dense, node, perceptron
from onnx import helper, numpy_helper

import relucid
from relucid import X, Y, box
from relucid.core.options import DOMAINS, ENGINES
from relucid.formats.onnx.runtime import Session
from relucid.ops import Staircase

SEEDS = int(os.environ.get("RELUCID_TEST_SEEDS", 8))


def rounded(scale, zero=0, dtype=np.int8, **options):
    parameters = np.float32(scale), np.array(zero, dtype)
    return node("QuantizeLinear", *parameters, **options), node("DequantizeLinear", *parameters, **options)


def random_network(seed):
    """Even seeds have power-of-two scales, and so exact ties. Zero points are odd, and narrow ranges saturate."""
    random = np.random.default_rng(seed)
    widths = [2 + seed % 3, *random.integers(2, 5, 1 + seed % 2), 2]

    def scale(power):
        return np.float32(2.0**power * (1 if seed % 2 == 0 else random.uniform(0.7, 1.4)))

    def quantizer(step):
        if seed % 4 < 2:
            return rounded(step, random.choice([1, 7, 131, 249]), np.uint8)
        return rounded(step, -121, np.int8)

    step = first = scale(-2)
    steps = [*rounded(step, 3)]
    for layer, (before, after) in enumerate(itertools.pairwise(widths)):
        last, weight_step = f"a{layer}", scale(-2)
        weights, bias = random.integers(-9, 10, (after, before)), random.integers(-20, 20, after)
        steps += [
            node("Identity", name=last),
            node("DequantizeLinear", weights.astype(np.int8), weight_step, np.int8(0), source=None, name=f"W{layer}"),
            node("DequantizeLinear", bias.astype(np.int32), step * weight_step, source=None, name=f"B{layer}"),
            node("Gemm", f"W{layer}", f"B{layer}", source=last, transB=1),
        ]
        if layer == 0 and seed % 3 == 0:
            steps.append(RELU)
        step *= scale(random.integers(-1, 2))
        steps += quantizer(step)
    reach_by_inputs = {2: 14, 3: 5, 4: 3}  # in codes, so that there are few enough to run them all
    centre, reach = random.integers(-6, 6, widths[0]), reach_by_inputs[widths[0]]
    ends = (centre - reach) * float(first), (centre + reach) * float(first)
    codes = np.array(list(itertools.product(range(-reach, reach + 1), repeat=widths[0]))) + centre
    return chain([1, widths[0]], *steps), box(*ends), (codes * first).astype(np.float32)


def outputs(model, inputs, as_written=False):
    port = model.graph.input[0]
    shape = tuple(size.dim_value for size in port.type.tensor_type.shape.dim)
    session = Session(model.SerializeToString(), {port.name: shape}, [model.graph.output[0].name], as_written)
    return np.array([session(np.float32(each).ravel()) for each in inputs], dtype=float)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_engine_agrees_with_running_every_code(seed):
    model, region, inputs = random_network(seed)
    network, truth = relucid.load_network(model), outputs(model, inputs)
    assert not network.uncovered
    values = np.unique(np.concatenate([truth[:, 0], outputs(model, inputs, as_written=True)[:, 0]]))
    gap, lead = float(np.diff(values).min(initial=1)) / 3, (truth[:, 0] - truth[:, 1]).max()
    cases = [
        (Y[0] >= truth[:, 0].max(), "sat"),
        (Y[0] >= values[-1] + gap, "unsat"),
        (Y[0] <= values[0] - gap, "unsat"),
    ]
    cases += [(Y[0] - Y[1] >= lead, "sat"), (Y[0] - Y[1] >= lead + 1e-3, "unsat")]
    if seed % 2 == 0:
        cases.append((Y[0] > values[-1], "unsat"))
    slow = "planet", "star", "milp"  # these take turns
    engines = [each for each in ENGINES if each not in slow or each == slow[seed % 3]]
    for engine, (unwanted, verdict) in itertools.product(engines, cases):
        attack = engine == "auto" and seed % 2 == 0
        result = relucid.verify(network, region & unwanted, engine=engine, attack=attack, timeout=60)
        assert result.verdict == verdict, (engine, unwanted, result.reason)
        if result.witness:
            assert np.array_equal(outputs(model, [result.witness.inputs])[0], result.witness.outputs.ravel())


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_largest_lead_is_exact_and_every_domain_holds_it(seed, no_attained_ranges):
    model, _, inputs = random_network(seed)
    step, count = float(np.diff(np.unique(inputs)).min()), inputs.shape[1]
    reach = {2: 20, 3: 6, 4: 3}[count]
    grid = np.array(list(itertools.product(range(-reach, reach + 1), repeat=count))) * step
    truth, limits = outputs(model, grid), (-reach * step, reach * step)
    for engine in ("auto", "branch"):
        bracket = relucid.reach(model, 0, value_range=limits, engine=engine, attack=engine == "auto", timeout=60)
        assert bracket.verdict == "converged"
        assert bracket.lower == (truth[:, 0] - truth[:, 1]).max() <= bracket.upper <= bracket.lower + 1e-3
    small = (np.abs(grid - step / 2).max(axis=1) < step) & (grid[:, 2:] == 0).all(axis=1)
    for domain in DOMAINS:
        ranges = relucid.bounds(model, box(0, grid[small].max(axis=0)), domain)
        assert (ranges.lower <= truth[small].min(axis=0)).all() and (truth[small].max(axis=0) <= ranges.upper).all()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("low", "high", "least", "verdict"), [(0.4, 0.5, 1, "unsat"), (1.4, 1.5, 2, "sat"), (127, 200, 128, "unsat")]
)
def test_ties_go_to_even_and_codes_saturate(low, high, least, verdict, engine):
    query = box([low] * 40, high) & (sum(Y[i] for i in range(40)) >= 40 * least - 0.5)
    assert relucid.verify(chain([1, 40], *rounded(1)), query, engine=engine, attack=False).verdict == verdict


@pytest.mark.parametrize("reach", [0.5, 0.0])
def test_the_relaxation_is_the_exact_range_over_the_steps(reach):
    random, op = np.random.default_rng(0), Staircase(-3, 4, reach)
    for _ in range(300):
        low, high = np.sort(random.uniform(-9, 9, 2) if reach else random.integers(-3, 5, 2).astype(float))
        slope, ties = random.uniform(-1, 2), np.arange(-9, 9) + 0.5
        x = np.concatenate([[low, high], ties - 1e-9, ties + 1e-9] if reach else [np.arange(-3.0, 5)])
        x = x[(low <= x) & (x <= high)]
        offsets = [min(max(round(Fraction(each)), -3), 4) - slope * each for each in x]
        (least,), (most,) = op.offset_range(slope, np.array([low]), np.array([high]))
        assert least <= min(offsets) < least + 1e-7 and most - 1e-7 < max(offsets) <= most


def convolutional():
    random = np.random.default_rng(0)
    return chain(
        [1, 1, 6, 6],
        node("Conv", random.normal(0, 0.5, (2, 1, 3, 3)), random.normal(size=2), pads=[1] * 4),
        node("Relu", name="skip"),
        node("Conv", random.normal(0, 0.3, (2, 2, 3, 3)), pads=[1] * 4),
        node("Add", "skip"),
        node("MaxPool", kernel_shape=[2, 2], strides=[2, 2]),
        node("AveragePool", kernel_shape=[2, 2]),
        node("Flatten"),
        node("MatMul", random.normal(size=(8, 4))),
        node("Add", random.normal(size=4)),
        node("LeakyRelu"),
        dense(random.normal(size=(3, 4)), random.normal(size=3)),
        opset=21,
    )


def quantized_by_onnxruntime(folder, model, dynamic=False, **options):
    from onnxruntime import quantization as tools

    shape = [size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim]
    samples = iter(np.random.default_rng(0).random((40, *shape), np.float32))

    class Reader(tools.CalibrationDataReader):
        def get_next(self):
            return next(({"X": sample} for sample in samples), None)

    names = {
        key: getattr(tools.QuantFormat if key == "quant_format" else tools.QuantType, str(value), value)
        for key, value in options.items()
    }
    model.ir_version = 10
    onnx.save(model, folder / "float.onnx")
    logging.disable(logging.WARNING)
    arguments = folder / "float.onnx", folder / "quantized.onnx"
    tools.quantize_dynamic(*arguments, **names) if dynamic else tools.quantize_static(*arguments, Reader(), **names)
    logging.disable(logging.NOTSET)
    return onnx.load(folder / "quantized.onnx")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_channel": True},
        {"activation_type": "QUInt8", "weight_type": "QUInt8"},
        {"weight_type": "QInt4", "per_channel": True},
        {"activation_type": "QUInt4", "weight_type": "QInt4", "op_types_to_quantize": ["Gemm", "MatMul"]},
        {"quant_format": "QOperator", "activation_type": "QUInt8"},
        {"quant_format": "QOperator", "activation_type": "QUInt8", "per_channel": True},
    ],
    ids=str,
)
def test_what_onnxruntime_writes_is_verified_exactly(tmp_path, options):
    model = quantized_by_onnxruntime(tmp_path, convolutional(), **options)
    centre = np.rint(np.random.default_rng(1).random(36) * 255) / 255
    low, high = centre.copy(), centre.copy()
    low[[14, 21]], high[[14, 21]] = 100 / 255, 120 / 255
    inputs = np.tile(centre, (41 * 41, 1))
    inputs[:, [14, 21]] = np.array(list(itertools.product(np.linspace(100, 120, 41) / 255, repeat=2)))
    network, truth = relucid.load_network(model), outputs(model, inputs)[:, 0]
    assert not network.uncovered
    most = max(truth.max(), outputs(model, inputs, as_written=True)[:, 0].max())
    assert relucid.verify(network, box(low, high) & (Y[0] >= truth.max()), timeout=60).verdict == "sat"
    assert relucid.verify(network, box(low, high) & (Y[0] >= most + 1e-4), timeout=60).verdict == "unsat"


def test_dynamic_quantization_gets_sound_bounds(tmp_path):
    model = quantized_by_onnxruntime(tmp_path, convolutional(), dynamic=True, weight_type="QUInt8")
    low = np.random.default_rng(1).random(36)
    truth = outputs(model, low + 0.01 * np.random.default_rng(2).random((500, 36)))
    ranges = relucid.bounds(model, box(low, low + 0.01))
    assert (ranges.lower <= truth.min(axis=0)).all() and (truth.max(axis=0) <= ranges.upper).all()
    for limit, verdict in ((truth[:, 0].max() + 3, "unsat"), (np.median(truth[:, 0]), "sat")):
        assert relucid.verify(model, box(low, low + 0.01) & (Y[0] >= limit), timeout=60).verdict == verdict


def test_a_dynamic_scale_that_does_not_cancel_is_refused():
    model = chain([1, 2], node("DynamicQuantizeLinear", name=["q", "s", "z"]), node("Cast", to=1))
    with pytest.raises(relucid.InputError, match="dynamic quantizer"):
        relucid.load_network(model)


def test_arithmetic_that_can_wrap_around_is_refused():
    with pytest.raises(relucid.InputError, match="integer tensors"):
        relucid.load_network(chain([1, 2], rounded(1)[0], node("Add", np.int8(100)), rounded(1)[1]))


@pytest.mark.parametrize("is_overridable", [False, True])
def test_a_float_bias_that_onnxruntime_rounds_is_covered(is_overridable):
    weights = node("DequantizeLinear", np.ones((1, 1), np.int8), np.float32(1), np.int8(0), source=None, name="W")
    quantize, dequantize = rounded(1, 0, np.uint8)
    dequantize.name = "x"
    gemm = node("Gemm", "W", np.array([0.6]), source="x")
    model = chain([1, 1], quantize, dequantize, weights, gemm, *rounded(0.125, 0, np.uint8))
    if is_overridable:  # then the optimiser leaves the rounding to nodes of its own
        bias = next(each for each in model.graph.node if each.op_type == "Gemm").input[2]
        model.graph.input.append(helper.make_tensor_value_info(bias, onnx.TensorProto.FLOAT, [1]))
    fused, as_written = (outputs(model, [[1.0]], as_written)[0, 0] for as_written in (False, True))
    assert (fused, as_written) == (2.0, 1.625)
    high, low = (relucid.verify(model, box([1], 1) & unwanted) for unwanted in (Y[0] >= 2, Y[0] <= 1.7))
    assert (high.witness.replays, low.witness.replays) == (("fused",), ("as written",))
    assert relucid.verify(model, box([1], 1) & (Y[0] >= 1.7) & (Y[0] <= 1.9)).verdict == "unsat"


def test_per_channel_activations_and_integer_outputs():
    scales, zeros = np.float32([0.5, 0.3, 1]), np.int8([3, -7, 3])
    model = chain([1, 3], node("QuantizeLinear", scales, zeros, axis=1))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT8
    region = box([0, 0, 0], [2, 2, 2])
    verdicts = [relucid.verify(model, region & (Y[0] + Y[1] + Y[2] >= total)).verdict for total in (12, 13)]
    assert verdicts == ["sat", "unsat"]


def test_constraints_among_inputs_and_balls():
    model = chain([1, 2], *rounded(0.1), dense([[1, -1], [0, 0]], [0, 0.45]))
    region = box([0, 0], 1) & (X[0] + 0.02 <= X[1] + 0.35)
    assert [relucid.verify(model, region & (Y[0] >= y)).verdict for y in (0.39, 0.41)] == ["sat", "unsat"]
    assert [relucid.robust(model, [0.5, 0.5], radius, norm=2).verdict for radius in (0.28, 0.3)] == ["unsat", "sat"]
    bracket = relucid.radius(model, [0.5, 0.5])
    assert bracket.lower <= 0.25 <= bracket.upper + 1e-6 < bracket.lower + 1e-3


def test_weights_alone_leave_an_ordinary_network():
    model = perceptron(0, 2, 4, 1)
    original = numpy_helper.to_array(model.graph.initializer[0])
    del model.graph.initializer[0]
    codes = np.rint(original / 0.02).astype(np.int8)
    model.graph.initializer.extend(
        [numpy_helper.from_array(codes, "q"), numpy_helper.from_array(np.float32(0.02), "s")]
    )
    model.graph.node.insert(0, helper.make_node("DequantizeLinear", ["q", "s"], ["w0"]))
    most = outputs(model, list(itertools.product(np.linspace(0, 1, 41), repeat=2))).max()
    results = [relucid.verify(model, box([0, 0], 1) & (Y[0] >= most + more)) for more in (-1e-4, 0.05)]
    assert [(each.verdict, each.arithmetic) for each in results] == [("sat", "float32"), ("unsat", "float32")]


def test_an_offset_that_float32_rounds_is_no_whole_number_of_steps():
    model = chain([1, 1], *rounded(1), node("Add", 2.0**24))
    assert relucid.verify(model, box([0], 3) & (Y[0] >= 2**24 + 4), attack=False).verdict == "sat"


def test_a_dynamic_quantizer_after_a_static_one():
    dynamic = node("DynamicQuantizeLinear", name=["q", "s", "z"]), node("DequantizeLinear", "s", "z")
    model, point = chain([1, 2], *rounded(100), *dynamic), [10000, 100]
    ranges, (truth,) = relucid.bounds(model, box(point, point)), outputs(model, [point])
    assert (ranges.lower <= truth).all() and (truth <= ranges.upper).all()


def test_scores_that_nearly_tie_are_no_witness_over_the_reals():
    model = chain([1, 1], *rounded(1), dense([[1], [0]], [1e-5, 0]), node("Softmax"))
    assert relucid.robust(model, [1.0], 1.0, attack=False).verdict == "unsat"


@pytest.mark.parametrize("engine", ["bisect", "branch"])
def test_a_code_that_exact_arithmetic_cannot_judge_is_not_taken_for_safe(engine):
    model, real = chain([1, 1], *rounded(1), node("Tanh")), np.tanh(1.0)
    beyond = Y[0] >= real - 1e-15 if outputs(model, [[1]])[0, 0] < real else Y[0] <= real + 1e-15
    query = box([0], 2) & beyond & (Y[0] >= 0.7) & (Y[0] <= 0.8)
    assert relucid.verify(model, query, engine=engine, attack=False).verdict in ("sat", "unknown")


@pytest.mark.parametrize("seed", [0, 2])
def test_the_engine_alone_closes_a_bracket_whose_best_corner_is_a_tie(seed):
    random = np.random.default_rng(seed)
    first, second = dense(random.normal(size=(3, 2))), dense(random.normal(size=(2, 3)))
    model = chain([1, 2], first, RELU, *rounded(0.25, 0, np.uint8), second)
    truth = outputs(model, itertools.product(np.linspace(-1, 1, 41), repeat=2))[:, 0].max()
    bracket = relucid.maximize_output(model, box([-1, -1], 1), 0, attack=False)
    assert bracket.verdict == "converged"
    assert truth <= bracket.upper <= bracket.lower + 2e-4


def test_a_bracket_that_a_tie_keeps_open_has_not_converged():
    # 2.5 rounds to 2, but the bounds must allow for 3.
    bracket = relucid.maximize_output(chain([1, 1], node("Abs"), *rounded(1)), box([-2.5], 2.5), attack=False)
    assert (bracket.verdict, bracket.lower) == ("unknown", 2) and bracket.upper >= 3


def test_a_sliver_of_a_step_beside_an_open_end_is_not_passed_over(no_grace):
    # Code 1 ends at 1.5 times the float32 of 0.1, which is 0.1500000022. No float32 lies between that and 0.15.
    model, region = chain([1, 1], *rounded(0.1)), (X[0] > Fraction("0.15")) & (X[0] <= 10_000)
    (x,) = relucid.verify(model, region & (Y[0] <= 0.12), attack=False).witness.exact_inputs
    assert Fraction("0.15") < x < Fraction(3, 2) * Fraction(float(np.float32(0.1)))
    assert relucid.minimize_output(model, region, attack=False).lower <= 0.1


def test_an_open_end_at_a_tie_leaves_out_the_step_behind_it():
    model = chain([1, 1], *rounded(1), node("Tanh"))
    assert relucid.verify(model, (X[0] > 0.5) & (X[0] <= 3) & (Y[0] <= 0.5), attack=False).verdict == "unsat"
