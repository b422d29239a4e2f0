"""Signs, roundings and rankings, against exact fractions and onnxruntime."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
import torch
from devices import LikeAGpu
from models import assert_encloses_onnxruntime, chain, dense, node, run
from onnx import TensorProto

import relucid
from relucid import InputError, Y, box
from relucid.core.rounding import as_fractions
from relucid.ops.jumps import Ceil, Floor, Indicator, Round, Truncation

FLOAT, INTEGER = (node("Cast", to=kind) for kind in (TensorProto.FLOAT, TensorProto.INT64))
SIGNS = [(-1, 0, 1), (-1, 1, 1), (0, 0, 1), (0, 1, 0), (1, 0, 1), (1, 1, 0)]
JUMPS = [Floor(), Ceil(), Round(), Truncation(-(2**53), 2**53)]
JUMPS += [Indicator(values, on_integers) for values in SIGNS for on_integers in (False, True)]


@pytest.mark.parametrize("op", JUMPS, ids=repr)
def test_each_point_has_a_phase_whose_lines_hold_its_exact_value(op):
    ends = [-(2.0**52), -300.5, -2.5, -1, -0.5, -1e-9, 0, 0.3, 0.5, 1, 1.5, 2, 170, 2.0**52]
    points = [each for each in ends if each % 1 == 0 or not getattr(op, "on_integers", False)]
    low, x, high = np.transpose(
        [each for each in itertools.product(ends, points, ends) if each[0] <= each[1] <= each[2]]
    )
    exact, (first, last), phase = op.evaluate(as_fractions(x)), op.phase_range(low, high), op.phase_within(x, low, high)
    phase -= (high - low > 2**50) & (x < op.between(low, high, phase, phase)[0])  # equal cells have rounded edges
    assert ((first <= phase) & (phase <= last)).all() and (exact == op.evaluate(x)).all()
    for start, end in ((low, high), op.between(low, high, phase, phase)):
        least, most = op.interval(start, end)
        assert ((start <= x) & (x <= end) & (least <= exact) & (exact <= most)).all()
        for side, sign in enumerate((1, -1)):
            for slope, offset in zip(*op.fan(side, start, end).lines, strict=True):
                assert (sign * (exact - as_fractions(slope) * as_fractions(x) - as_fractions(offset)) >= 0).all()
                assert (abs(slope) <= op.steepest(low, high)).all()
    assert (least == most)[high - low < 60].all()  # in one phase, nothing is left to relax


def test_the_lines_of_a_sign_are_its_convex_hull():
    below, above = Indicator((-1, 1, 1)).relax(np.array([-1.0, -4.0]), np.array([4.0, 1.0]))
    assert np.allclose([below, above], [[[0.5, 0], [-1, -1]], [[0, 0.5], [1, 1]]])


def top(count, output, **attributes):
    step = node("TopK", np.array([count]), name=["values", "positions"], **attributes)
    return [step, node("Cast", source=output, to=TensorProto.FLOAT)]


def one_hot(depth, levels=(0.0, 1.0), **attributes):
    return node("OneHot", np.array([depth]), np.array(levels), **attributes)


MODELS = {
    **{name: [node(name)] for name in ("Sign", "Floor", "Ceil", "Round", "ThresholdedRelu")},
    "negative threshold": [node("ThresholdedRelu", alpha=-0.5)],
    "binarized": [node("Sign"), node("Add", 0.1), node("Sign"), node("MatMul", np.ones((5, 2))), node("Sign")],
    "sign of a shifted sign": [node("Sign"), node("Transpose"), node("Sub", 1.0), node("Sign")],
    "sign of a floor": [node("Floor"), node("Mul", 3.0), node("Sub", 3.0), node("Sign")],
    "sign of a halved floor": [node("Floor"), node("Div", 4.0), node("Sign")],
    **{
        f"{name} {axis} {last}": [node(name, axis=axis, select_last_index=last, keepdims=last), FLOAT]
        for name in ("ArgMax", "ArgMin")
        for axis in (0, -1)
        for last in (0, 1)
    },
    "winner of integers": [INTEGER, node("ArgMax", axis=1), FLOAT],
    "winner of a softmax": [node("Softmax"), node("ArgMax", axis=1), FLOAT],
    "winner across a softmax": [node("Softmax"), node("ArgMax", axis=0), FLOAT],
    "loser of a softmax": [node("Mul", 200.0), node("Softmax"), node("ArgMin", axis=1), FLOAT],
    "mask of the winner": [node("ArgMax", axis=1, keepdims=0), one_hot(5, (-2.0, 0.5), axis=0)],
    "mask of integers": [INTEGER, one_hot(2, axis=1)],
    "narrowed winner": [node("ArgMax", axis=1), node("Cast", to=TensorProto.INT8), FLOAT],
    **{
        f"top {count} {output} {largest}": top(count, output, largest=largest)
        for count, largest in ((1, 1), (3, 0), (5, 1))
        for output in ("values", "positions")
    },
    "top of columns": top(2, "positions", axis=0),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_is_read_as_onnxruntime_runs_it_at_jumps_and_ties(name):
    model, random = chain([2, 5], *MODELS[name]), np.random.default_rng(0)
    ties = random.choice([-2.5, -1, -0.5, -0.0, 0, 0.5, 1, 1.5, 2], (8, 10)).astype(np.float32)
    beside = np.nextafter(ties, ties + random.integers(-1, 2, ties.shape, np.int8))
    apart = random.normal(0, 0.1 if "softmax" in name else 2, (4, 10)).astype(np.float32)
    assert_encloses_onnxruntime(model, np.vstack([ties, beside, apart]))
    network = relucid.load_network(model)
    points = apart if "softmax" in name else np.vstack([ties, beside, apart])
    assert np.allclose(network.outputs_at(points.T.astype(float)).T, run(model, points), atol=1e-6)
    if "softmax" not in name:
        assert np.allclose(network.outputs_at(as_fractions(ties.T)).T.astype(float), run(model, ties), atol=1e-6)


def verdict(model, unwanted, **options):
    return relucid.verify(model, unwanted, arithmetic="float32", timeout=30, **options).verdict


@pytest.mark.parametrize("engine", ["bisect", "branch"])
@pytest.mark.parametrize(
    "steps",
    [
        [node("Sign")],
        [node("Round"), node("Sub", "z")],
        [node("ThresholdedRelu")],
        [node("ArgMin", axis=1, keepdims=0), one_hot(3)],
        top(3, "values"),
        top(3, "positions"),
    ],
    ids=lambda steps: " ".join(step.source if step.op == "Cast" else step.op for step in steps),
)
def test_the_largest_output_is_found_and_nothing_beyond_it(steps, engine):
    mixed = dense([[2, 1], [-1, 2], [1, -1.5]], [0.1, -0.2, 0.3], name="z")
    model = chain([1, 2], mixed, *steps, dense([[1, 0.8, -0.6]]))
    network, region = relucid.load_network(model), box([-1, -1], 1)
    largest = float(run(model, itertools.product(np.linspace(-1, 1, 41), repeat=2)).max())
    assert verdict(network, region & (Y[0] >= largest - 0.05), engine=engine) == "sat"
    assert verdict(network, region & (Y[0] >= largest + 0.2), engine=engine, attack=False) == "unsat"


def test_an_input_that_is_pinned_at_a_jump_has_one_value():
    model = chain([1, 2], node("Gather", np.array([1]), axis=1), node("Floor"))
    assert verdict(model, box([0, 2], [1, 2]) & (Y[0] <= 1.5), attack=False) == "unsat"
    assert verdict(model, box([0, 1.5], [1, 2]) & (Y[0] >= 1.5)) == "sat"


@pytest.mark.parametrize("attack", [True, False])
def test_a_class_is_an_integer_in_float32_too(attack):
    model, is_another = chain([1, 3], dense(np.eye(3)), node("ArgMax", axis=1), FLOAT), (Y[0] < 1) | (Y[0] > 1)
    assert verdict(model, box([0, 0.5, 0], [0.4, 1, 0.4]) & is_another, attack=attack) == "unsat"
    assert verdict(model, box([0, 0.5, 0], [0.4, 1, 0.6]) & is_another, attack=attack) == "sat"
    assert verdict(model, box([0, 0.5, 0], [0.4, 1, 0.4]) & (Y[0] <= 1), attack=attack) == "sat"


@pytest.mark.parametrize("op", [Floor(), Truncation(-128, 127), Indicator((-1, 0, 1), True)], ids=repr)
def test_a_jump_is_the_same_on_a_device(op):
    x = np.random.default_rng(0).normal(0, 3, (9, 2))
    tensor = torch.tensor(x)
    with LikeAGpu():
        ours = op.evaluate(tensor), *op.gradient([tensor], tensor, 0.1)
    assert np.allclose(torch.stack(ours), [op.evaluate(x), *op.gradient([x], x, 0.1)])


def test_a_tie_between_binarized_units_is_exact():
    binarize = node("Sign"), node("Add", 0.1), node("Sign")
    model = chain([1, 2], *binarize, dense([[1, 1]]), *binarize)
    assert verdict(model, box([0, -1], 1) & (Y[0] <= 0), attack=False) == "unsat"


@pytest.mark.parametrize("step", [node("Floor"), node("Sign"), node("ArgMin", axis=1)], ids=lambda step: step.op)
def test_rounding_can_carry_an_argument_across_a_jump(step):
    model = chain([1, 2], node("Add", 2.0**24), node("Sub", 2.0**24), node("Add", [0.0, 0.5]), step, FLOAT)
    region, unwanted = box([0.6, 0], [0.9, 0]), Y[0] <= 0.5
    if step.op == "Floor":
        region, unwanted = box([1.2, 0], [1.8, 0]), Y[0] >= 1.5
    assert verdict(model, region & unwanted) == "sat"
    assert verdict(model, region & unwanted, attack=False) != "unsat"
    assert relucid.verify(model, region & unwanted, arithmetic="real", timeout=30).verdict == "unsat"


def test_probabilities_tie_where_their_scores_do_not():
    model, low = chain([1, 2], node("Softmax"), node("ArgMax", axis=1), FLOAT), [0, Fraction(1, 2**30)]
    assert run(model, [np.array(low, float)]) == 0
    assert verdict(model, box(low, [0, 1]) & (Y[0] <= 0.5), attack=False) != "unsat"
    assert verdict(model, box([0, 0.001], [0, 1]) & (Y[0] <= 0.5), attack=False) == "unsat"


def test_the_attack_sees_through_a_binarized_network():
    random, steps = np.random.default_rng(0), []
    for shape in ((64, 100), (64, 64)):
        steps += [dense(random.choice([-1, 1], shape)), node("Sign"), node("Add", 0.1), node("Sign")]
    model = chain([1, 100], *steps, dense(np.ones(64)))
    assert run(model, random.uniform(-1, 1, (500, 100))).max() < 36
    assert verdict(model, box([-1] * 100, 1) & (Y[0] >= 44)) == "sat"


@pytest.mark.parametrize(
    ("steps", "cause"), [(top(2, "values", sorted=0), "sorted=1"), ([one_hot(3)], "cast its indices")]
)
def test_what_runtimes_differ_on_is_refused(steps, cause):
    with pytest.raises(InputError, match=cause):
        relucid.load_network(chain([1, 3], *steps))
