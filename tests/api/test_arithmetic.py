"""Which arithmetic a verdict is in, and onnxruntime's part in every proof."""

from fractions import Fraction

import numpy as np
import onnx
import pytest
from models import RELU, chain, dense, node, perceptron, run, save, unit_box, vnnlib
from oracle import random_query

import relucid
from relucid import Y, box
from relucid.core.errors import OutOfTime
from relucid.core.options import ENGINES
from relucid.formats.onnx import runtime
from relucid.graph import execution
from relucid.search.solve import Decision

ABSORBING = chain([1, 1], node("Add", 2.0**24), RELU, node("Sub", 2.0**24))


def in_float16(model):
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype(np.float16), tensor.name)
        )
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return model


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_where_nothing_declares_an_arithmetic_it_is_the_models_own(dtype):
    model, region = chain([1, 2], dense([[1, 1], [0, 0]], [1, 0]), dtype=dtype), box([0, 0], 1)
    other = chain([1, 2], dense([[1, 1], [0, 0]], [1.25, 0]), dtype=dtype)
    answers = [
        relucid.verify(model, region & (Y[0] >= 4)),
        relucid.compare(model, other, region, 1),
        relucid.robust(model, [0.5, 0.5], 0.1),
        relucid.reach(model, 1, 1),
        relucid.bounds(model, region),
    ]
    assert [each.verdict for each in answers] == ["unsat"] * 4 + ["bounded"]
    assert all(each.arithmetic == dtype.__name__ and dtype.__name__ in each.reason for each in answers)


def test_a_query_file_is_over_the_reals_until_it_is_combined(tmp_path):
    network, query = save(tmp_path, perceptron(0, 2, 3, 1), vnnlib(2, 1, *unit_box(2), "(>= Y_0 100)"))
    loaded = relucid.load_property(query)
    sources = query, loaded, loaded & (Y[0] >= 50)
    assert [relucid.verify(network, each).arithmetic for each in sources] == ["real", "real", "float32"]
    assert relucid.bounds(network, query).arithmetic == "float32"
    assert relucid.compare(network, network, query, 1).arithmetic == "float32"


def test_a_float16_copy_is_compared_as_it_runs():
    original, region = onnx.load("examples/braking.onnx"), box([0, 5], [100, 30])
    copy = in_float16(onnx.load("examples/braking.onnx"))
    result = relucid.compare(original, copy, region, 0.01, timeout=60)
    assert result.verdict == "sat"
    assert np.abs(run(original, [result.witness.inputs]) - run(copy, [result.witness.inputs])).max() > 0.01


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_proof_over_the_reals_alone_is_unknown_and_says_so(dtype):
    model = chain([1, 1], dense(1), RELU, dtype=dtype)
    query = box([-2], 1) & (Y[0] >= 1 + float(np.finfo(dtype).eps) / 4)
    result = relucid.verify(model, query, timeout=60)
    assert result.verdict == "unknown" and "Only the proof over the real" in result.reason
    assert "--arithmetic real" in result.reason and relucid.verify(model, query, arithmetic="real").verdict == "unsat"


def test_running_out_of_time_after_the_proof_over_the_reals_is_a_time_out(monkeypatch):
    def too_slow(*arguments):
        raise OutOfTime

    monkeypatch.setattr(Decision, "search_of_all", too_slow)
    result = relucid.verify(chain([1, 1], dense(1), RELU, dtype=np.float16), box([-2], 1) & (Y[0] >= 2))
    assert result.verdict == "timed-out" and "Only the proof over the real" in result.reason


@pytest.mark.parametrize("engine", ["auto", "bisect"])
def test_a_margin_of_zero_along_a_whole_face_ends_the_search(engine, no_grace):
    tiny, build = random_query(2)
    query = build(relucid.X, Y, relucid.all_of, relucid.any_of, Fraction)
    result = relucid.verify(tiny.onnx(), query, engine=engine, attack=False, timeout=60)
    assert result.verdict == "unknown" and "Only the proof over the real" in result.reason


def test_a_sum_too_long_for_float16_is_named():
    model = chain([1, 1500], dense(np.full(1500, 0.001)), dtype=np.float16)
    result = relucid.verify(model, box([0] * 1500, 1) & (Y[0] >= 9))
    assert result.verdict == "unknown" and "1500 terms" in result.reason and "--arithmetic real" in result.reason
    assert relucid.verify(model, box([0] * 1500, 1) & (Y[0] >= 1.4), attack=False).verdict == "sat"


@pytest.mark.parametrize(("engine", "attack"), [*((engine, False) for engine in ENGINES), ("auto", True)])
@pytest.mark.parametrize(
    ("model", "assertions"),
    [
        (ABSORBING, ["(>= X_0 0.7)", "(<= X_0 0.8)", "(<= Y_0 0.5)"]),
        # Only within 1e-3 of x = 0.3 does float32 round this peak up to 1.
        (
            chain([1, 1], node("Sub", 0.3), node("Abs"), node("Add", 1e-6), RELU, node("Mul", -3e-5), node("Add", 1.0)),
            ["(>= X_0 -200)", "(<= X_0 90)", "(>= Y_0 1)"],
        ),
    ],
    ids=["absorption", "peak"],
)
def test_a_violation_by_rounding_counts_in_vnnlib_1(tmp_path, model, assertions, engine, attack):
    files = save(tmp_path, model, vnnlib(1, 1, *assertions))
    result = relucid.verify(*files, engine=engine, attack=attack, timeout=60)
    assert (result.verdict, result.arithmetic, result.witness.replays) == ("sat", "float32", ("by rounding",))
    assert run(model, [result.witness.inputs])[0] == result.witness.outputs.ravel()
    assert relucid.verify(*files, engine=engine, attack=attack, arithmetic="real").verdict == "unsat"


@pytest.mark.parametrize("attack", [False, True])
@pytest.mark.parametrize("lowest", [19, 0])
def test_a_probability_that_rounds_to_one(tmp_path, lowest, attack):
    limits = f"(>= X_0 {lowest})", "(<= X_0 21)", "(>= X_1 -1)", "(<= X_1 9)"
    files = save(tmp_path, chain([1, 2], node("Softmax")), vnnlib(2, 2, *limits, "(>= Y_0 1)"))
    result = relucid.verify(*files, attack=attack, timeout=60)
    assert result.verdict == "sat" and result.witness.outputs.ravel()[0] == 1


def test_a_certificate_does_not_hide_a_violation_by_rounding(tmp_path):
    """The output is zero over the reals. In float32 it is a sawtooth, which is zero at the centre and the corners."""
    steps = dense([[1], [1]], [2**20, 0]), RELU, dense(np.eye(2), [-(2**20), 0]), RELU, dense([1, -1])
    files = save(tmp_path, chain([1, 1], *steps), vnnlib(1, 1, "(>= X_0 0)", "(<= X_0 1)", "(>= Y_0 0.05)"))
    assert relucid.verify(*files, attack=False, certificate=tmp_path / "proof", timeout=60).verdict == "sat"


def test_a_witness_by_rounding_has_a_certificate(tmp_path):
    files = save(tmp_path, ABSORBING, vnnlib(1, 1, "(>= X_0 0.7)", "(<= X_0 0.8)", "(<= Y_0 0.5)"))
    assert relucid.verify(*files, certificate=tmp_path / "proof").verdict == "sat"
    check = relucid.check(tmp_path / "proof", *files)
    assert (check.holds, check.arithmetic) == (True, "float32")


@pytest.mark.parametrize("op", ["GroupNormalization", "LayerNormalization"])
def test_a_normalisation_is_computed_in_its_stash_type(op, no_grace):
    options = {"num_groups": 1} if op == "GroupNormalization" else {"axis": 1}
    shape = [1, 3, 1] if op == "GroupNormalization" else [1, 3]
    model = chain(shape, node(op, np.ones(3), np.zeros(3), **options), opset=21, dtype=np.float64)
    model.ir_version, point = 10, [1000.00001, 1000.00002, 1000.00003]
    result = relucid.verify(model, box(point, point) & (Y[2] <= 0.001), arithmetic="float64", timeout=60)
    assert result.verdict == ("sat" if run(model, [point])[0, 2] <= 0.001 else "unknown")
    in_float64 = chain(shape, node(op, np.ones(3), np.zeros(3), stash_type=11, **options), opset=21, dtype=np.float64)
    in_float64.ir_version = 10
    assert relucid.verify(in_float64, box(point, point) & (Y[2] <= 0.001), arithmetic="real").verdict == "unsat"


def test_onnxruntime_keeps_a_pad_before_a_pool_and_a_float64_scale():
    padded = chain([1, 1, 3, 3], node("Pad", np.array([0, 0, 1, 1] * 2)), node("MaxPool", kernel_shape=[3, 3]))
    assert run(padded, [-np.ones(9)])[0, 0] == 0
    assert relucid.verify(padded, box([-2] * 9, -1) & (Y[0] <= -0.5)).verdict == "unsat"
    scaled = chain([1, 2], node("Mul", 0.1), node("MatMul", np.eye(2)), dtype=np.float64)
    assert run(scaled, [[1, 1]])[0, 0] == 0.1


def test_a_fusion_that_changes_the_function_behind_a_dead_unit_is_refused():
    normalisation = node("LayerNormalization", np.ones(2), np.zeros(2), axis=1)
    steps = RELU, node("Add", "X"), normalisation, node("Flatten"), dense([-1, 1, -1, 1], [-3.5]), RELU
    model = onnx.shape_inference.infer_shapes(chain([1, 2, 2], *steps))
    assert run(model, [[0, 0.1, 1, 1.1]])[0, 0] > 0.25  # as written, it is 0
    with pytest.raises(relucid.InputError, match="SkipLayerNormalization, which gives other values"):
        relucid.load_network(model)


def test_a_constant_that_the_optimiser_takes_for_that_of_gelu():
    model = chain([1, 1], node("Div", 2**0.5), node("Erf"), node("Add", 1.0), node("Mul", "X"), node("Mul", 0.500005))
    assert relucid.bounds(model, box([4], 4.01)).lower[0] <= run(model, [[4]])[0, 0]


def test_float16_is_not_taken_for_quantization(tmp_path):
    query = chain([1, 9], dense(np.ones(9)), dtype=np.float16), box([0] * 9, 1) & (Y[0] >= 12)
    assert relucid.verify(*query, certificate=tmp_path / "proof").verdict == "unsat"
    assert relucid.check(tmp_path / "proof", *query).arithmetic == "float16"


def test_an_old_onnxruntime_is_refused(monkeypatch):
    monkeypatch.setattr(runtime.onnxruntime, "__version__", "1.23.2")
    with pytest.raises(relucid.InputError, match=r"install 1\.32 or later"):
        relucid.load_network(ABSORBING)


@pytest.mark.parametrize(
    "ask",
    [
        lambda model, region: relucid.verify(model, region & (Y[0] <= 0.5), attack=False),
        lambda model, region: relucid.verify(model, region & (Y[0] < 0.5)),
        lambda model, region: relucid.verify(model, region & (Y[0] <= 0.5), domain="interval"),
        relucid.bounds,
    ],
)
def test_a_proof_that_the_runtime_contradicts_is_a_failure(monkeypatch, ask):
    network = relucid.load_network(ABSORBING)
    monkeypatch.setattr(execution, "_with_rounding", lambda network, rounds_inputs: network)
    with pytest.raises(RuntimeError, match="onnxruntime contradicts"):
        ask(network, box([0.7], 0.8))


@pytest.mark.parametrize("arithmetic", ["real", "float32"])
@pytest.mark.parametrize("square", [node("Pow", 2.0), node("Mul", "X")], ids=["Pow", "Mul"])
def test_the_root_of_a_sum_of_squares(square, arithmetic):
    model, region = chain([1, 2], square, node("ReduceSum"), node("Sqrt")), box([-1, -1], 1)
    results = [
        relucid.verify(model, region & (Y[0] >= y), arithmetic=arithmetic, attack=False) for y in (2, 1.42, 1.41)
    ]
    assert [each.verdict for each in results] == ["unsat", "unsat", "sat"]


@pytest.mark.parametrize("arithmetic", ["real", "float32"])
def test_an_operator_that_may_be_undefined_is_named_as_the_cause(arithmetic):
    result = relucid.verify(chain([1, 1], node("Sqrt")), box([-1], 1) & (Y[0] >= 2), arithmetic=arithmetic, timeout=60)
    assert result.verdict == "unknown" and "root of a negative number" in result.reason
