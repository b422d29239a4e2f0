"""The step EXACT_CENTRES, and its fixed-point numbers."""

import itertools
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from certificates import assert_no_mutation_proves, certified, claim, forge, proof_in
from models import RELU, chain, dense, node

import relucid
from relucid import X, Y
from relucid.bounding import ladder
from relucid.checker import matrices
from relucid.checker.digits import image_in_digits, nearest
from relucid.checker.exact_centres import ExactCentres
from relucid.checker.forwards import ForwardPass
from relucid.checker.rules import whole_query
from relucid.core.budget import Budget
from relucid.core.rounding import Reals, as_fractions
from relucid.formats.certificate import Kind
from relucid.graph.graph import INPUT
from relucid.ops import Affine
from relucid.ops.affine import Term
from relucid.ops.maps import Dense
from relucid.search.proofs.steps import ProofStep, flattened
from relucid.spec.formula import all_of

MIDDLES = {
    "relu": RELU,
    "leaky": node("LeakyRelu", alpha=0.1),
    "clip": node("Clip", -0.3, 0.7),
    "pool": node("MaxPool", kernel_shape=[3], pads=[1, 1]),
}


def in_box(low, high):
    return all_of((X[k] >= Fraction(a)) & (X[k] <= Fraction(b)) for k, (a, b) in enumerate(zip(low, high, strict=True)))


def value_of(digits):
    return sum(as_fractions(digit) / 2 ** (16 * place) for place, digit in enumerate(digits))


def in_digits(numbers):
    return image_in_digits(Affine((), Reals.of(numbers)), [], Budget())[0]


def affine(weights, bias):
    return Affine((Term(Dense(weights.value), weights),), bias)


@pytest.mark.parametrize("scale", [1e-40, 1e-9, 1.0, 1e6])
@pytest.mark.parametrize("are_thirds", [False, True])
def test_an_image_in_digits_is_within_its_error_of_the_exact_one(scale, are_thirds):
    random = np.random.default_rng(0)
    weights, bias = (
        Reals.of(random.normal(size=shape) * 10.0 ** random.integers(-30, 2, shape)) for shape in ((6, 40), 6)
    )
    if are_thirds:
        weights, bias = (each * Reals.of(3.0).reciprocal() for each in (weights, bias))
    source = in_digits(scale * random.normal(size=40))
    source[-2:] = random.integers(-(2**15), 2**15, (2, 40))
    digits, error = image_in_digits(affine(weights, bias), [source], Budget())
    values = value_of(digits)
    assert (abs(values - (weights.exact @ value_of(source) + bias.exact)) <= as_fractions(error)).all()
    assert error.max() < 1e-23 and np.abs(digits[1:]).max() <= 2**15
    assert (abs(as_fractions(nearest(digits)) - values) <= abs(values) / 2**51).all()


def test_a_constant_with_no_exact_value_is_paid_for():
    weights, bias = Reals.within([[2.0, 1.0]], 1e-9), Reals.within([0.0], 1e-7)
    _, error = image_in_digits(affine(weights, bias), [in_digits([-300.0, 100.0])], Budget())
    assert 5e-7 <= error[0] < 2e-6


@pytest.mark.parametrize("number", [2.0**31 + 1, np.inf, np.nan])
def test_sums_that_float64_cannot_hold_have_no_finite_error(number):
    with np.errstate(all="ignore"):
        op = affine(Reals.of([[2.0**31 + 1]]), Reals.of([0.0]))
        assert not np.isfinite(image_in_digits(op, [in_digits([number])], Budget())[1]).any()


def convolutional(middle, depth):
    """It has weights that float64 lacks, and skips."""
    random, steps = np.random.default_rng(0), [node("Div", 0.3, name="s0")]
    for k in range(depth):
        weights = random.normal(0, 0.25, (4, 4, 3)), random.normal(0, 0.2, 4)
        steps += [node("Conv", *weights, pads=[1, 1]), middle, node("Sub", f"s{k}", name=f"s{k + 1}")]
    return chain([1, 4, 12], *steps, node("Flatten"), dense(random.normal(size=(1, 48))))


def exact_values(own, point):
    values = {INPUT: as_fractions(point)}
    for each in own.graph.nodes:
        values[each.id] = own.rules[each.id].exactly([values[source] for source in each.sources])
    return np.concatenate(list(values.values()))


@np.errstate(all="ignore")
def narrowed(own, kind):
    case = whole_query(own)
    case.high[0, own.margins] = np.inf
    kind(own, case, 0, 1.0, Budget()).narrow(set())
    return case.low[0], case.high[0]


@pytest.mark.parametrize("width", [0, 1e-13, 1e-5, 0.3])
@pytest.mark.parametrize("middle", MIDDLES)
def test_the_intervals_hold_the_exact_values(monkeypatch, middle, width):
    """Most of the input is blank, so that the pools have ties."""
    if middle == "relu":
        monkeypatch.setattr(matrices, "_FEW_ENTRIES", 0)
        monkeypatch.setattr(matrices, "_FEW_ENTRIES_PER_ELEMENT", 0)
    centre, is_free = np.full(48, 0.1), np.isin(np.arange(48), [5, 18])
    centre[::12] = -0.4
    own = claim(
        convolutional(MIDDLES[middle], 4),
        (Y[0] <= 0) & in_box(centre - width * is_free, centre + width * is_free),
        "real",
    )
    low, high = map(as_fractions, narrowed(own, ExactCentres))
    for signs in [*itertools.product([-1, 1], repeat=2), (0, 0)]:
        point = centre.copy()
        point[is_free] += width * np.array(signs)
        values = exact_values(own, point)
        assert (low <= values).all() and (values <= high).all()


@pytest.mark.parametrize("middle", MIDDLES)
def test_a_point_stays_a_point_in_a_deep_network(middle):
    point = np.full(48, 0.125)
    own = claim(convolutional(MIDDLES[middle], 14), (Y[0] <= 0) & in_box(point, point), "real")
    exact, rounded = (
        (high - low)[own.margins][0] / abs(low[own.margins][0])
        for low, high in (narrowed(own, kind) for kind in (ExactCentres, ForwardPass))
    )
    assert exact < 1e-14 and rounded > 1e-10


def deep_query(room):
    """A model, and a formula that is false if there is `room` below the output at the box's corners."""
    random = np.random.default_rng(0)
    layers = [dense(random.normal(0, 0.3, (24, 24 if k else 2)), random.normal(0, 0.1, 24)) for k in range(18)]
    model = chain([1, 2], *(step for each in layers for step in (each, RELU)), dense(random.normal(size=(1, 24))))
    low, high = np.array([0.5, -0.25]), np.array([0.5, -0.25]) + 2.0**-20
    corners = np.array(list(itertools.product(*zip(low, high, strict=True))))
    graph = relucid.load_network(model).graph
    return model, (Y[0] <= float(graph.evaluate(corners.T)[graph.last].min() - room)) & in_box(low, high)


def test_a_deep_network_is_certified_by_exact_centres_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(ladder, "_LARGE_FROM", 0)
    (model, true), (_, false), path = deep_query(1e-7), deep_query(-1e-12), tmp_path / "proof"
    _, kinds = certified(path, model, true, engine="branch")
    assert kinds == {Kind.EXACT_CENTRES, Kind.LEAF}
    assert_no_mutation_proves(path, model, false, np.random.default_rng(0), 40)
    steps = proof_in(path).steps.copy()
    steps["kind"][0] = Kind.FORWARDS
    assert not forge(path, model, true, "real", proof=replace(proof_in(path), steps=steps))


@pytest.mark.parametrize(("middle", "arithmetic"), [(RELU, "float32"), (node("Tanh"), "real"), (node("Sign"), "real")])
def test_other_networks_and_arithmetics_are_refused(tmp_path, middle, arithmetic):
    model, path = chain([1, 1], dense(2.0), middle, dense(3.0)), tmp_path / "proof"
    formula = (Y[0] >= 100) & in_box([-1], [1])
    certified(path, model, formula, arithmetic=arithmetic)
    proof, _ = flattened([ProofStep(Kind.EXACT_CENTRES, children=[ProofStep()])])
    assert "piecewise-linear network over the reals" in forge(path, model, formula, arithmetic, proof=proof).reason


def test_the_stored_certificate_of_version_4_holds_for_its_own_query_alone(tmp_path):
    folder, path = Path(__file__).parents[1] / "stored" / "certificates-4" / "deep", tmp_path / "proof"
    path.write_bytes((folder / "unsat.cert").read_bytes())
    assert Kind.EXACT_CENTRES in proof_in(path).steps["kind"]
    assert relucid.check(path, folder / "f.onnx", folder / "unsat.vnnlib")
    assert "does not rule out" in forge(path, folder / "f.onnx", relucid.load_property(folder / "sat.vnnlib")).reason
