"""`monotone` and `lipschitz`, against brute force, planted answers and onnxruntime."""

import itertools
import json
import runpy

import numpy as np
import onnx
import pytest
from commands import EXAMPLES, call
from models import RELU, chain, dense, node, perceptron, run, save, shaped, vnnlib
from scipy.optimize import linprog

import relucid
from relucid import InputError, X

NORMS = [np.inf, 2, 1]
ALONE = {"threads": 1, "timeout": 50}


def cube(size, low=-1.0, high=1.0):
    return relucid.box([low] * size, [high] * size)


def layers(seed, *widths):
    random = np.random.default_rng(seed)
    sizes = itertools.pairwise(widths)
    return [(random.normal(size=(b, a)).astype("f"), random.normal(0, 0.5, b).astype("f")) for a, b in sizes]


def model_of(weights, between=RELU, *last):
    steps = [step for layer in weights for step in (dense(*layer), between)]
    return chain([1, weights[0][0].shape[1]], *steps[:-1], *last)


def all_jacobians(weights):
    """Of each linear region with an interior in the cube, by an LP for each choice of phases."""
    size = weights[0][0].shape[1]
    cells = [(np.eye(size, size + 1), np.zeros((0, size + 1)))]  # a layer's values and the limits, as affine forms
    for matrix, bias in weights:
        cells = [(matrix @ forms + np.outer(bias, np.eye(size + 1)[-1]), limits) for forms, limits in cells]
        for unit in range(0 if matrix is weights[-1][0] else len(matrix)):
            halves = []
            for (forms, limits), is_on in itertools.product(cells, (True, False)):
                limits = np.vstack([limits, -forms[unit] if is_on else forms[unit]])
                rows = np.column_stack([limits[:, :-1], np.ones(len(limits))])
                room = linprog(-np.eye(size + 1)[-1], rows, -limits[:, -1], bounds=[(-1, 1)] * size + [(None, 1)])
                if room.x[-1] > 1e-9:
                    halves.append((forms * (is_on | (np.arange(len(forms)) != unit))[:, None], limits))
            cells = halves
    return np.array([forms[:, :-1] for forms, _ in cells])


def assert_refuted(result, model, position, sign=1, output=0):
    assert result.verdict == "sat", result.reason
    first, second = result.witness.inputs.reshape(2, -1)
    before, after = run(model, [first, second])[:, output]
    assert np.flatnonzero(first != second).tolist() == [position] and second[position] > first[position]
    assert sign * after < sign * before


def assert_attained(bracket, model, norm):
    pair = bracket.witness.inputs.reshape(2, -1)
    rise, step = (np.linalg.norm(np.diff(each.astype(float), axis=0)[0], norm) for each in (run(model, pair), pair))
    assert rise / step >= bracket.lower


@pytest.mark.parametrize("seed, widths", [(0, (2, 4, 3, 2)), (1, (3, 3, 3, 2)), (2, (12, 3, 2, 2))])
def test_both_agree_with_listing_the_linear_regions(seed, widths):
    weights = layers(seed, *widths)
    model, jacobians, region = model_of(weights), all_jacobians(weights), cube(widths[0])
    network = relucid.load_network(model)
    for norm in NORMS:
        bracket = relucid.lipschitz(network, region, norm, attack=False, **ALONE)
        assert bracket.verdict == "converged" and bracket.upper <= 1.001 * bracket.lower
        assert bracket.lower <= np.linalg.norm(jacobians, norm, axis=(1, 2)).max() <= bracket.upper
        assert_attained(bracket, model, norm)
    # A straight path from the input to the output puts the least slope just to one side of zero.
    for excess in (0.01, -0.01):
        steps = [step for layer in weights for step in (dense(*layer), RELU)][:-1]
        path = np.outer([excess - jacobians[:, 0, 1].min(), 0], np.eye(widths[0])[1])
        tilted = chain([1, widths[0]], dense(path, name="path"), *restarted(steps), node("Add", "path"))
        result = relucid.monotone(tilted, region, [1], output=0, attack=False, **ALONE)
        assert result.holds if excess > 0 else assert_refuted(result, tilted, 1) is None


def restarted(steps):
    return [node("Identity", source="X"), *steps]


@pytest.mark.parametrize("between", [RELU, node("Tanh"), node("Softplus")], ids=["relu", "tanh", "softplus"])
def test_weights_signs_prove_it_with_no_branching(between):
    weights = [(np.abs(matrix), bias) for matrix, bias in layers(0, 12, 48, 48, 1)]
    weights[0][0][:, 3] *= -1
    model = model_of(weights, between)
    result = relucid.monotone(model, cube(12), [0, 1], [3], arithmetic="real", **ALONE)
    assert result.holds and result.slack == 0 and not result.statistics
    assert_refuted(relucid.monotone(model, cube(12), [0, 3], **ALONE), model, 3)


def test_slopes_that_cancel_exactly_are_proved():
    ramp = chain([1, 2], dense([[0.3, 0.7]] * 2, [0, -0.5]), RELU, dense([0.1, -0.1]))
    result = relucid.monotone(ramp, cube(2), [0, 1], arithmetic="real", **ALONE)
    assert result.holds and result.statistics["exact bounds"] and "trends on two copies" not in result.statistics


def test_a_slope_that_is_barely_negative_is_not_proved(no_grace):
    less = float(np.nextafter(-1.0, -2))
    ramp = chain([1, 1], dense([[1], [1]], [0, -0.5]), RELU, dense([1, less]), dtype=np.float64)
    assert not relucid.monotone(ramp, cube(1), [0], arithmetic="real", **ALONE).holds


def test_phases_that_meet_only_at_a_kink_do_not_count(no_grace):
    model = chain([1, 1], dense([[1], [-1], [1]], [0, 0, 2]), RELU, dense([1, -1, -0.5]))  # it is x / 2 - 1
    assert relucid.monotone(model, cube(1), [0], **ALONE).holds
    bracket = relucid.lipschitz(model, cube(1), **ALONE)
    assert bracket.verdict == "converged" and bracket.lower <= 0.5 <= bracket.upper


@pytest.mark.parametrize("attack", [True, False])
def test_a_narrow_dip_is_found(attack):
    dip = chain([1, 3], dense([[1, 1, 1]] * 3, [4, -0.3, -0.3001]), RELU, dense([1, -2, 2]))
    assert_refuted(relucid.monotone(dip, cube(3), [2], attack=attack, **ALONE), dip, 2)


def test_the_slack_covers_what_rounding_does():
    model = chain([1, 1], dense([[1], [0.99]], [1000, 1000]), RELU, dense([1, -1]))
    result = relucid.monotone(model, cube(1), [0], **ALONE)
    outputs = run(model, np.linspace(-1, 1, 20001)[:1000, None])[:, 0]
    assert result.holds and result.arithmetic == "float32" and "rounding can take it" in result.reason
    assert 0 < (np.maximum.accumulate(outputs) - outputs).max() <= result.slack < 0.02


def test_a_probability_is_monotone_where_it_saturates():
    scores = dense([[30, 1], [0, -1], [-30, 0]])
    model = chain([1, 2], scores, node("Softmax"))
    assert relucid.monotone(model, cube(2, -3, 3), [0], output=0, **ALONE).holds
    assert_refuted(relucid.monotone(model, cube(2, -3, 3), [0], output=1, **ALONE), model, 0, output=1)
    # Class 1 gains on class 2 and loses to class 0, which hardly counts here.
    assert relucid.monotone(model, relucid.box([-1, -1], [-0.1, 1]), [0], output=1, attack=False, **ALONE).holds
    other = chain([1, 2], dense([50, -1]), node("Sigmoid"), dense([[-1], [1]], [1, 0]))
    assert relucid.monotone(other, cube(2), [1], [0], output=0, **ALONE).holds


def test_a_fall_that_float32_cannot_show_is_a_real_witness(no_grace):
    result = relucid.monotone(chain([1, 1], dense(-1, [40]), node("Sigmoid")), cube(1), [0], **ALONE)
    assert result.verdict == "sat" and result.witness.element_type == "real"


def test_products_and_curves():
    product = chain([1, 2], dense([1, 0], name="a"), dense([0, 1], source="X"), node("Mul", "a"))
    assert relucid.monotone(product, cube(2, 0, 1), [0, 1], **ALONE).holds
    assert_refuted(relucid.monotone(product, cube(2, -0.01, 1), [0], attack=False, **ALONE), product, 0)
    wave = chain([1, 2], node("Sin"), dense([2, -3]))
    for norm, constant in ((np.inf, 5), (2, 13**0.5), (1, 3)):
        bracket = relucid.lipschitz(wave, cube(2, -1, 2), norm, **ALONE)
        assert bracket.verdict == "converged" and bracket.lower <= constant <= bracket.upper
        assert_attained(bracket, wave, norm)


@pytest.mark.parametrize("norm", NORMS)
def test_a_pool_is_split_by_its_winners(norm):
    pool = chain([1, 4], node("Mul", [1.0, -2, 3, 1]), shaped(1, 1, 4), node("MaxPool", kernel_shape=[4]))
    bracket = relucid.lipschitz(pool, cube(4), norm, attack=False, **ALONE)
    assert bracket.verdict == "converged" and bracket.lower <= 3 <= bracket.upper
    assert relucid.monotone(pool, cube(4), [0, 2], [1], **ALONE).holds


def test_a_pole_proves_nothing(no_grace):
    inverse = chain([1, 1], node("Reciprocal"))
    assert relucid.monotone(inverse, cube(1, 1, 2), decreasing=[0], **ALONE).holds
    assert not relucid.monotone(inverse, cube(1, -1, 2), decreasing=[0], attack=False, threads=1, timeout=0.5).holds
    assert relucid.lipschitz(inverse, cube(1, -1, 2), **ALONE).upper == np.inf


def test_jumps(no_grace):
    saw = chain([1, 2], dense([0, 1]), node("Floor", name="steps"), dense([1, 1], source="X"), node("Sub", "steps"))
    assert relucid.monotone(saw, cube(2, 0, 3), [0], **ALONE).holds
    assert_refuted(relucid.monotone(saw, cube(2, 0, 3), [1], **ALONE), saw, 1)
    assert not relucid.monotone(saw, cube(2, 0, 3), [1], attack=False, **ALONE).holds
    assert relucid.monotone(saw, cube(2, 0.1, 0.9), [1], **ALONE).holds
    bracket = relucid.lipschitz(saw, cube(2, 0, 3), **ALONE)
    assert (bracket.verdict, bracket.upper) == ("unknown", np.inf) and "jumps" in bracket.reason


def test_only_whole_values_count(no_grace):
    dip = chain([1, 2], dense([[1, 0]] * 3 + [[0, 1]], [0, -1.25, -1.5, 0]), RELU, dense([1, -2, 2, 1]))
    assert_refuted(relucid.monotone(dip, cube(2, 0, 3), [0], **ALONE), dip, 0)
    result = relucid.monotone(dip, relucid.variables([0, 0], 3, ["n", "x"], integer=["n"]), ["n"], **ALONE)
    assert result.holds and result.statistics["trends on two copies"] == 1
    # The slope in X_1 is negative only while X_0 is between 1 and 2.
    gap = chain([1, 2], dense([[1, 0], [0, 1]], [-1.5, 0]), node("Abs"), dense([[-9, 1], [0, 1]]), RELU, dense([-2, 1]))
    assert_refuted(relucid.monotone(gap, cube(2, 0, 3), [1], **ALONE), gap, 1)
    assert relucid.monotone(gap, relucid.variables([0, 0], 3, integer=[0]), [1], **ALONE).holds


def test_constraints_and_pins_narrow_the_region():
    model = chain([1, 2], dense([[1, -1], [1, 0]], [-0.1, 2]), RELU, dense([-2, 1]))
    assert relucid.monotone(model, cube(2) & (X[0] <= X[1]), [0], **ALONE).holds
    result = relucid.monotone(model, cube(2) & (X[0] <= X[1] + 0.2), [0], **ALONE)
    assert_refuted(result, model, 0)
    assert (result.witness.inputs.reshape(2, 2) @ [1, -1] <= 0.2).all()
    bracket = relucid.lipschitz(model, relucid.box([-1, 0.1], [1, 0.1]), **ALONE)
    assert bracket.verdict == "converged" and bracket.lower <= 1 <= bracket.upper


FEATURES = """version = 1
[features]
size = { range = [0, 10] }
rooms = { kind = "integer", range = [1, 5] }
area = { kind = "one-hot", columns = ["north", "south"] }
"""


@pytest.fixture
def house(tmp_path):
    """The price falls with the size only if both areas are set, and with the rooms in the south."""
    first = dense([[1, 0, 20, 20], [1, 1, 0, 0], [0, 1, 0, 9]], [-35, 0, -11])
    onnx.save(chain([1, 4], first, RELU, dense([-2, 1, -3])), tmp_path / "house.onnx")
    (tmp_path / "house.toml").write_text(FEATURES)
    return f"{tmp_path / 'house.onnx'} --features {tmp_path / 'house.toml'} --threads 1"


def test_the_commands_take_features_by_name(house):
    status, out, _ = call(f"monotone {house} --increasing size --expect unsat --json")
    assert status == 0 and 0 < json.loads(out)["slack"] < 1e-3
    status, out, err = call(f"monotone {house} --increasing size,rooms --expect unsat --json")
    table = json.loads(out)["witness"]["table"]
    assert status == 3 and table["changed"] == ["rooms"] and table["features"]["area"] == ["south", "south"]
    assert all(isinstance(each, int) for each in table["features"]["rooms"]) and "falls as rooms rises" in err
    status, out, _ = call(f"lipschitz {house} --norm 1 --timeout 50 --json")
    assert status == 0 and 0 < json.loads(out)["lower"] <= json.loads(out)["upper"]
    for words, cause in (("area", "one-hot"), ("2", "one-hot"), ("height", "no feature"), ("7", "from 0 to 3")):
        status, _, err = call(f"monotone {house} --increasing {words}")
        assert status == 2 and cause in err


def test_bad_questions_are_refused():
    model = model_of(layers(0, 2, 2))
    with pytest.raises(InputError, match="at least one input"):
        relucid.monotone(model, cube(2), output=0)
    with pytest.raises(InputError, match="2 outputs"):
        relucid.monotone(model, cube(2), [0])
    with pytest.raises(InputError, match="norm"):
        relucid.lipschitz(model, cube(2), 3)
    with pytest.raises(InputError, match="2 variables"):
        relucid.lipschitz(model, relucid.variables([0, 0, 0], 1))


def test_the_example():
    shown = runpy.run_path(EXAMPLES / "slopes.py")
    assert shown["by_income"].holds and shown["steepest"].verdict == "converged"
    assert shown["by_grade"].witness.table.changed == ("grade",)


def test_candidates_that_are_equal_are_split_by_phase():
    same = chain(
        [1, 1], dense([[1], [2], [3]], [5, 5, 5], name="a"), RELU, node("Max", "a"), dense([[1, -1, 1], [1, 1, -1]])
    )
    bracket = relucid.lipschitz(same, cube(1), 1, **ALONE)
    assert bracket.verdict == "converged" and bracket.lower <= 2 <= bracket.upper


def test_a_slope_that_float32_cannot_show_leaves_the_bracket_open(no_grace):
    bracket = relucid.lipschitz(chain([1, 1], dense(1e-3, [1e6])), cube(1), **ALONE)
    assert (bracket.verdict, bracket.lower) == ("unknown", 0) and bracket.upper == pytest.approx(1e-3)


@pytest.mark.parametrize(("share", "verdict", "status"), [(0.99, "sat", 3), (1.01, "unsat", 0)])
def test_a_limit_on_the_lipschitz_constant_is_decided(share, verdict, status, tmp_path):
    weights = layers(0, 2, 4, 1)
    limit = share * max(np.abs(each).sum() for each in all_jacobians(weights))
    result = relucid.lipschitz(model_of(weights), cube(2), limit=limit, **ALONE)
    assert result.verdict == verdict and (result.witness is not None) == (verdict == "sat")
    ends = [f"({sign} X_{i} {end})" for i in range(2) for sign, end in ((">=", -1), ("<=", 1))]
    model, query = save(tmp_path, model_of(weights), vnnlib(2, 1, *ends))
    assert call(f"lipschitz {model} {query} --limit {limit} --expect unsat")[0] == status


def test_a_region_that_only_an_lp_finds_empty_has_no_slope(no_attained_ranges):
    total, model = sum(X[index] for index in range(4)), perceptron(0, 4, 4, 2)
    region = relucid.box([-1] * 4, 1) & (total <= 0) & (total >= 0.1)
    bracket = relucid.lipschitz(model, region, attack=False)
    assert (bracket.verdict, bracket.lower, bracket.upper) == ("converged", 0, 0)
    assert "is empty" in relucid.bounds(model, region).reason


def test_monotone_says_if_its_two_copies_rest_on_tolerances():
    """The last two units make the slope negative between 1.3 and 1.4, where the integer has no value."""
    random = np.random.default_rng(3)
    weights, outer = np.column_stack([np.ones(6), random.normal(size=(6, 2)) * 0.3]), random.normal(size=6) / 2
    first = dense(np.vstack([weights, [[1, 0, 0]] * 3]), np.append(-random.uniform(0, 3, 6), [0, -1.3, -1.4]))
    model = chain([1, 3], first, RELU, dense(np.append(outer, [1.5, -6, 6])))
    result = relucid.monotone(model, relucid.variables(0, [3, 1, 1], integer=[0]), 0, engine="milp", attack=False)
    assert result.holds and result.rests_on_tolerances and "tolerances" in result.reason


def test_the_sentence_on_a_limit_is_true_as_it_stands():
    """In float32 this model steps from 0 to 2 just above 1, so only the slope over the reals is within the limit."""
    model, region = chain([1, 1], dense(1, [2**24]), RELU, dense(1, [-(2**24)])), relucid.box([0.5], [1.5])
    result = relucid.lipschitz(model, region, limit=1.0000004, **ALONE)
    assert result.reason.startswith("Over the real numbers, the slope never exceeds 1.0000004. ")
    assert result.slack >= 2
    steep = relucid.lipschitz(chain([1, 1], dense(1)), region, limit=0.9999996, **ALONE)
    assert steep.reason.startswith("The slope can exceed 0.9999996. ")
