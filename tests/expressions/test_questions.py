"""`prove`, `maximize` and `minimize`, against brute force in onnxruntime and against planted answers."""

import itertools
import pickle
from fractions import Fraction

import numpy as np
import pytest
from commands import EXAMPLES
from models import IDENTITY, chain, dense, node, parsed, perceptron, run

import relucid
from relucid import X
from relucid.core.budget import Budget
from relucid.core.options import ENGINES
from relucid.expressions.assembly import Assembly
from relucid.expressions.program import Program

MODEL = perceptron(3, 2, 6, 2)
CODES = np.float32(0.25), np.int8(0)
QUANTIZED = chain([1, 2], node("QuantizeLinear", *CODES), node("DequantizeLinear", *CODES), dense([1, -2]))
GRID = np.array(list(itertools.product(np.linspace(-1, 1, 41), repeat=2)))


@pytest.fixture(scope="module")
def f():
    return relucid.load_network(MODEL)


@pytest.fixture
def x():
    return relucid.variables([-1, -1], 1, names=["a", "b"])


def assert_replays(witness, model):
    assert witness.calls
    for call in witness.calls:
        assert np.array_equal(call.outputs, run(model, call.inputs.reshape(1, -1))[0])


@pytest.mark.parametrize(
    "objective",
    [
        lambda x, y: y[0] - np.sin(3 * x[0]),
        lambda x, y: y[0] * y[1] + x[1],
        lambda x, y: abs(y - x).max(axis=0),
        lambda x, y: np.where(x[0] > 0.33, y[0], -y[1]),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_bracket_holds_the_best_of_a_grid(f, x, objective, sign):
    bracket = (relucid.maximize if sign > 0 else relucid.minimize)(objective(x, f(x)), tolerance=0.01, attack=False)
    witnessed, proved = (bracket.lower, bracket.upper)[::sign]
    best = (sign * objective(GRID.T, run(MODEL, GRID).T)).max()
    assert bracket.verdict == "converged" and best <= sign * proved <= sign * witnessed + 0.0101
    point = bracket.witness.inputs
    assert objective(point, run(MODEL, point[None])[0].astype(float)) == pytest.approx(witnessed, abs=1e-9)


@pytest.mark.parametrize("engine", ENGINES)
def test_every_engine_decides_a_composition(f, x, engine):
    inner = np.clip(run(MODEL, GRID).astype(float), -1, 1)
    best = (run(MODEL, inner)[:, 0] + abs(GRID[:, 0]))[GRID[:, 0] <= GRID[:, 1]].max()
    value, options = f(np.clip(f(x), -1, 1))[0] + abs(x["a"]), {"engine": engine, "attack": False}
    assert relucid.prove(value <= best + 0.3, given=x[0] <= x[1], **options).holds
    witness = relucid.prove(value <= best - 0.05, given=x[0] <= x[1], **options).witness
    assert witness["a"] <= witness["b"] and witness[value] > best - 0.05 and len(witness.calls) == 2
    assert_replays(witness, MODEL)


def test_integers_and_conditions_against_every_point(f):
    n = relucid.variables([-7.5, -7], 7, names=["m", "n"], integer=["m", 1])
    points = np.array(list(itertools.product(range(-7, 8), repeat=2)), float)
    values = run(MODEL, points / 4)[:, 0] - (points[:, 0] - 0.5) ** 2
    for given, is_allowed in (True, np.ones(len(points), bool)), (n @ n >= 30, (points**2).sum(axis=1) >= 30):
        bracket = relucid.maximize(f(n / 4)[0] - (n[0] - 0.5) ** 2, given, tolerance=1e-3)
        assert bracket.lower == pytest.approx(values[is_allowed].max(), abs=1e-3)
        assert values[is_allowed].max() <= bracket.upper <= bracket.lower + 1e-3
        assert [type(value) for value in bracket.witness.values.values()] == [int, int]
    assert relucid.prove((n[0] - 0.5) ** 2 >= 0.2).holds


def test_conditions_that_nothing_meets(f, x):
    assert "region is empty" in relucid.prove(f(x)[0] <= 0, given=x[0] >= 2).reason
    assert "region is empty" not in relucid.prove(x[0] <= 2).reason
    with pytest.raises(relucid.InputError, match="no input meets"):
        relucid.maximize(f(x)[0], given=x @ x >= 3)


def test_several_groups_of_variables_keep_their_names(f, x):
    again, unnamed = relucid.variables([2, 2], 3, names=["a", "b"]), relucid.variables(5, 6)
    witness = relucid.minimize(unnamed[0] + again.sum() - x.sum()).witness
    assert witness.values == {"a": 1, "b": 1, "a'": 2, "b'": 2, "x4": 5}
    assert list(witness.assignments) == list(witness.values) and list(witness[again]) == [2, 2]
    with pytest.raises(relucid.InputError, match="no part of the question"):
        witness[relucid.variables(0, 1)]


def test_one_call_that_is_written_twice_is_one_call(f, x):
    assert relucid.prove(f(2 * x[0], np.sin(x[1])) == f(2 * x[0], np.sin(x[1]))).holds


def test_two_copies_are_bounded_by_their_difference():
    """Apart, each copy's bounds on this box are wider than the claim allows, and halving 12 inputs would not end."""
    model = perceptron(0, 12, 24, 1)
    f, x = relucid.load_network(model), relucid.variables(np.zeros(12), 1)
    nudge, other = relucid.variables(np.full(12, -1e-3), 1e-3), relucid.variables(np.zeros(12), 1)
    matrices = [np.abs(term.weights.value) for _, op in f.graph.affine() for term in op.terms]
    steepest = (matrices[-1].reshape(1, 24) @ matrices[0].reshape(24, 12)).sum()
    for nearby, given in (x + nudge, True), (other, abs(x - other) <= 1e-3):
        assert relucid.prove(abs(f(nearby) - f(x)) <= 1.1e-3 * steepest, given, attack=False, timeout=30).holds
    witness = relucid.prove(abs(f(other) - f(x)) <= 1e-4, abs(x - other) <= 1e-3).witness
    assert np.abs(witness[x] - witness[other]).max() <= 1e-3 and abs(np.ptp(witness.outputs)) > 1e-4
    assert_replays(witness, model)


def test_a_network_is_executed_and_the_expressions_around_it_are_not(no_grace):
    absorbing = relucid.load_network(chain([1, 1], dense(1, [2.0**24]), node("Relu"), dense(1, [-(2.0**24)])))
    x = relucid.variables(0.7, 0.8)
    assert relucid.prove(absorbing(x) > 0.5).holds is False
    assert relucid.prove(absorbing(x) > 0.5, arithmetic="real").holds
    identity = relucid.load_network(chain([1, 1], node("Relu")))
    assert relucid.prove(np.maximum(identity(x) + 2**24, 0) - 2**24 > 0.5).holds


def test_the_rounding_of_an_argument_is_covered(no_grace):
    identity, x = relucid.load_network(chain([1, 1], node("Relu"))), relucid.variables(0, Fraction(1, 10))
    assert float(np.float32(0.1)) > 0.1 + 1e-9
    assert relucid.prove(identity(x) <= 0.1 + 1e-9).holds is False
    assert not relucid.prove(identity(x) <= 0.1 + 1e-9, attack=False).holds
    assert relucid.prove(identity(x) <= 0.1 + 1e-9, arithmetic="real").holds


def test_float64s_own_rounding_makes_no_witness(f, no_grace):
    point = next(each for each in GRID if (y := f(each)[0], np.sin(y) ** 2 + np.cos(y) ** 2)[1] > 1)
    y = f(relucid.variables(point, point))[0]
    assert relucid.prove(np.sin(y) ** 2 + np.cos(y) ** 2 <= 1, attack=False).verdict == "unknown"
    assert relucid.maximize(np.sin(y) ** 2 + np.cos(y) ** 2).lower <= 1


def test_float64s_own_rounding_of_an_argument_makes_no_witness(no_grace):
    """In float64, 49 times the nearest number to 1/49 is below 1."""
    copy, n = relucid.load_network(IDENTITY), relucid.variables(49, 60, integer=[0])
    steps = copy(np.floor(n / 49))[0]
    assert relucid.prove(steps >= 0.5).holds is not False
    assert relucid.minimize(steps).upper >= 1


def test_any_number_but_zero_is_true_in_a_list_too():
    x = relucid.variables(0.1, 0.3)
    assert relucid.prove(np.where([x[0]], 1, 0 * x) <= 0.5, attack=False).holds is False


def test_a_constant_side_of_a_hypotenuse_is_not_rounded():
    side, x = np.float32(0.1), relucid.variables(0, 1)
    assert float(side * side) > float(side) ** 2 + 1e-10
    assert relucid.prove(np.hypot(x, side) >= float(side) + 1e-10, attack=False).holds is False


@pytest.mark.parametrize("condition", [(X[1] <= 1) | (X[1] >= 2), (X[0] + X[1] <= 4) & (X[0] + X[1] >= 1)])
def test_monotone_asks_two_copies_within_any_region(condition):
    """Slopes say nothing about a jump."""
    model, region = chain([1, 2], node("Floor"), dense([-1, 1])), relucid.box([0, 0], [3, 3]) & condition
    first, second = relucid.monotone(model, region, increasing=0, attack=False).witness.inputs.reshape(2, 2)
    assert np.floor(second[0]) > np.floor(first[0]) and second[1] == first[1]


@pytest.mark.parametrize("asked, proved", [(None, "quantized"), ("as-written", "as-written")])
def test_monotone_names_the_arithmetic_of_its_two_copies(asked, proved):
    whole = relucid.variables([0, 0], [3, 3], integer=[0, 1])
    result = relucid.monotone(QUANTIZED, whole, increasing=0, arithmetic=asked)
    assert result.holds and result.arithmetic == proved
    assert relucid.monotone(QUANTIZED, whole, increasing=1, arithmetic=asked).holds is False


def test_a_quantized_network_among_expressions():
    x = relucid.variables([0, 0], [1, 1])
    y = relucid.load_network(QUANTIZED)(x)[0]
    bracket = relucid.maximize(y - (x[0] - 2 * x[1]), tolerance=0.01)
    assert bracket.arithmetic == "quantized" and 0.36 <= bracket.lower <= 0.375 + 1e-6 and 0.375 <= bracket.upper < 0.39
    assert relucid.prove(y * y <= 4.01).holds and relucid.prove(y * y < 3.9).holds is False


def test_a_question_can_be_sent_to_another_process(f, x):
    gap = np.sin(f(x))
    assembly = Assembly(Program.of([gap], Budget()))
    assembly.places(gap)
    copy, point = pickle.loads(pickle.dumps(assembly.network(None))), np.array([0.25, -0.5])
    assert np.abs(copy.replay(point) - np.sin(f(point))).max() <= copy.replay_error(point).max() < 1e-12


def test_a_network_that_no_runtime_executes(tmp_path, f, x):
    (tmp_path / "third.rlv").write_text("Input a\nReLU r 0.0 0.1 a\nLinear out 0.0 1.0 r\n")
    tenth = relucid.load_network(tmp_path / "third.rlv")
    assert relucid.prove(10 * tenth(x[0])[-1] <= 1).holds
    bracket = relucid.maximize(tenth(f(x)[0])[-1], tolerance=1e-3)
    assert bracket.lower - 1e-3 <= max(run(MODEL, GRID)[:, 0].max(), 0) / 10 <= bracket.upper


def test_an_input_of_an_integer_type_takes_only_integers():
    model = parsed("g (int8[1] X) => (float[1] Y) { Y = Cast <to = 1> (X) }")
    f, n = relucid.load_network(model), relucid.variables(-5, 60, integer=[0])
    assert relucid.maximize(f(2 * n + 1), tolerance=0.5).lower == 121
    for argument in n / 2, 3 * n, relucid.variables(0, 1):
        with pytest.raises(relucid.InputError, match="whole numbers from -128 to 127"):
            relucid.prove(f(argument) <= 1000)


def _pendulum(start, steps):
    policy, states = relucid.load_network(EXAMPLES / "pendulum.onnx"), [start]
    for _ in range(steps):
        speed = states[-1][1] + 0.05 * (9.81 * np.sin(states[-1][0]) + policy(states[-1])[0])
        states.append(np.stack([states[-1][0] + 0.05 * speed, speed]))
    return np.stack(states)


def test_a_closed_loop_against_its_simulation():
    angles = _pendulum(relucid.variables([-0.3, -0.3], 0.3), 18)[:, 0]
    simulated = np.array([_pendulum(0.3 * start, 18)[:, 0] for start in GRID[::20]])
    bracket = relucid.maximize(angles[-1], tolerance=1e-3, attack=False)
    assert simulated[:, -1].max() <= bracket.upper <= bracket.lower + 1.001e-3 and bracket.statistics["boxes"]
    assert _pendulum(bracket.witness.inputs, 18)[-1, 0] == pytest.approx(bracket.lower, abs=1e-9)
    least = simulated[:, 8:].min()
    assert relucid.prove(angles[8:] >= least + 1e-4, attack=False).holds is False
    assert relucid.prove(angles[8:] >= least - 0.01, attack=False).holds


def test_a_needle_in_a_loop_is_not_proved_away():
    x = relucid.variables([0, 0], 1)
    spike = np.maximum(1 - 1000 * abs(x - [0.3, 0.7]).sum(), 0)
    for _ in range(20):
        spike = spike + 0.01 * np.sin(spike)
    assert np.allclose(relucid.prove(spike <= 0.5, attack=False).witness.inputs, [0.3, 0.7], atol=1e-3)


def test_a_witness_at_the_end_of_a_loop_that_swells_intervals():
    """The plant alone doubles every error, so only its feedback shows where the path ends."""
    damper, x = relucid.load_network(chain([1, 1], node("Tanh"))), relucid.variables(0.1, 0.2)
    alone = controlled = x
    for _ in range(64):
        controlled, alone = 2 * controlled - 1.5 * damper(controlled) + 0.01, 2 * alone - 1.5 * np.tanh(alone) + 0.01
    for end in alone, controlled:
        assert relucid.prove(end <= 0.019).holds is False


def test_a_thousand_steps_need_no_recursion():
    total = x = relucid.variables(0, 1)
    claim = is_small = x <= 2
    for _ in range(1050):
        total, claim = total + x, claim & is_small
    assert relucid.prove(total <= 1051.1, given=claim, attack=False).holds


def test_a_code_that_the_expression_leaves_in_doubt_is_not_taken_for_safe(no_grace):
    # Code 3 gives a float32 that is above 3 times the scale, so only onnxruntime breaks the claim.
    codes = np.float32(0.1), np.uint8(0)
    model = chain([1, 1], node("QuantizeLinear", *codes), node("DequantizeLinear", *codes))
    top = Fraction(float(run(model, [[0.3]])[0, 0]))
    assert top > 3 * Fraction(float(codes[0]))
    y = relucid.load_network(model)(relucid.variables(0, 0.31))[0]
    assert relucid.prove(y * y < top * top).verdict in ("sat", "unknown")
    assert relucid.prove(y * y < top * top + 1e-6).verdict == "unsat"
    bracket = relucid.maximize(y * y, tolerance=1e-20)
    assert Fraction(bracket.lower) <= top * top <= Fraction(bracket.upper)


def test_an_objective_with_no_value_has_no_attained_end(x, no_grace):
    bracket = relucid.maximize(np.sqrt(x[0]), given=x[0] + x[1] <= -1.5, attack=False)
    assert (bracket.verdict, bracket.lower, bracket.witness) == ("unknown", -np.inf, None)


def test_a_witness_in_rationals_attains_its_own_value(x, no_grace):
    bracket = relucid.maximize(x[0] + x[1], given=3 * x[0] == x[1] + Fraction(1, 3), attack=False)
    assert bracket.verdict == "converged"
    assert 0 <= sum(bracket.witness.exact_inputs) - Fraction(bracket.lower) < 1e-12
    assert bracket.lower <= Fraction(13, 9) <= bracket.upper
