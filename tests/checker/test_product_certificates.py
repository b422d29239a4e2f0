"""Certificates for networks with products and Softmax. A claim that onnxruntime refutes has none."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from certificates import assert_no_mutation_proves, certified, claim, forge, proof_in
from models import chain, dense, node, run, shaped

from relucid import Y, box
from relucid.checker import forwards
from relucid.checker.claim import Claim
from relucid.checker.rules import whole_query
from relucid.core.budget import Budget
from relucid.formats.certificate import Kind
from relucid.graph import spelling
from relucid.search.proofs.steps import ProofStep, flattened
from relucid.spec.ball import Ball

RANDOM = np.random.default_rng(0)


def layer(outputs, inputs, **options):
    return dense(RANDOM.normal(size=(outputs, inputs)), RANDOM.normal(size=outputs), **options)


MODELS = {
    "gate": (layer(3, 2, name="a"), layer(3, 2, source="X"), node("Mul", "a"), layer(1, 3)),
    "matrices": (layer(4, 2), shaped(2, 2, name="a"), node("MatMul", "a"), shaped(1, 4), layer(1, 4)),
    "softmax": (layer(3, 2), node("Softmax"), layer(1, 3)),
    "log softmax": (layer(3, 2), node("LogSoftmax"), layer(1, 3)),
    "layer norm": (layer(4, 2), node("LayerNormalization", np.ones(4)), layer(1, 4)),
}


def around_the_top(model, radius, room):
    """A claim with `room` as a share of the output's range, and one that onnxruntime refutes."""
    axis = np.linspace(-radius, radius, 9)
    outputs = run(model, np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2))[:, 0].astype(float)
    region, top, width = box([-radius] * 2, radius), outputs.max(), np.ptp(outputs)
    return region & (Y[0] >= top + room * width), region & (Y[0] >= top - 1e-3 * width)


@pytest.fixture
def nothing_is_spelt(monkeypatch):
    monkeypatch.setattr(spelling, "_SPELLINGS", {})


@pytest.mark.parametrize("is_spelt", [True, False], ids=["spelt", "whole"])
@pytest.mark.parametrize("name", MODELS)
def test_a_small_region_of_each_kind(name, is_spelt, tmp_path, request):
    if not is_spelt:
        request.getfixturevalue("nothing_is_spelt")
    model, path = chain([1, 2], *MODELS[name]), tmp_path / "proof"
    true, false = around_the_top(model, 1 / 32, 0.2)
    certified(path, model, true, arithmetic="float32")
    assert_no_mutation_proves(path, model, false, np.random.default_rng(0), 8)
    certified(path, model, false, "sat", attack=True)


@pytest.mark.parametrize(("name", "room"), [("gate", 0.03), ("matrices", 1.0)])
def test_factors_are_split_and_their_planes_tuned(name, room, tmp_path, nothing_is_spelt):
    model, path = chain([1, 2], *MODELS[name]), tmp_path / "proof"
    true, false = around_the_top(model, 3, room)
    result, _ = certified(path, model, true, engine="branch")
    assert result.statistics["subproblems"] > 2 and "mended leaves" not in result.statistics
    assert_no_mutation_proves(path, model, false, np.random.default_rng(0))


def attention():
    """Of 9 tokens that depend on 20 inputs."""
    random = np.random.default_rng(0)

    def weighted(name):
        return node("MatMul", random.normal(0, 0.3, (12, 8)), source="tokens", name=name)

    tokens = dense(random.normal(0, 0.2, (108, 20)), random.normal(0, 0.5, 108)), shaped(9, 12, name="tokens")
    scores = weighted("values"), weighted("keys"), node("Transpose", name="columns"), weighted("queries")
    mixed = node("MatMul", "columns"), node("Softmax"), node("MatMul", "values"), shaped(1, 72)
    return chain([1, 20], *tokens, *scores, *mixed, dense(random.normal(size=(1, 72))))


def test_attention_is_certified_by_ellipsoids(tmp_path, nothing_is_spelt):
    model, path, radius = attention(), tmp_path / "proof", 1 / 128
    slopes = run(model, np.eye(20) * radius)[:, 0] - run(model, np.zeros((1, 20)))[0, 0]
    least, top = run(model, np.outer([-radius, radius], np.sign(slopes)))[:, 0].astype(float)
    region = box([-radius] * 20, radius)
    true, false = region & (Y[0] >= top + 0.33 * (top - least)), region & (Y[0] >= top - 1e-4)
    result, kinds = certified(path, model, true, arithmetic="float32", engine="branch")
    assert not result.statistics and kinds == {Kind.FORWARDS, Kind.LEAF}
    assert_no_mutation_proves(path, model, false, np.random.default_rng(0), 8)
    proof = proof_in(path)
    assert not forge(path, model, true, "float32", proof=replace(proof, slots=proof.slots + 1))  # none is listed then


@pytest.mark.parametrize("order", [1, 2])
def test_the_zonotope_of_attention_keeps_to_a_ball(order, nothing_is_spelt, monkeypatch):
    monkeypatch.setattr(forwards, "_BUNDLE", 16)
    random, radius = np.random.default_rng(0), 1 / 32
    in_box = claim(attention(), box([-radius] * 20, radius) & (Y[0] <= 100))
    in_ball = Claim(in_box.network, in_box.formula, None, Ball(np.zeros(20), Fraction(radius), order))
    directions = np.hstack([random.normal(size=(20, 300)), np.eye(20), -np.eye(20)])
    values, widths = in_ball.graph.evaluate(radius * directions / np.linalg.norm(directions, order, axis=0)), []
    for own in (in_box, in_ball):
        case, listed = whole_query(own), np.arange(own.element_count)
        case.high[0, own.margins] = np.inf
        step = ProofStep(Kind.FORWARDS, 0, [ProofStep()], slots=listed, values=np.zeros(len(listed)))
        with np.errstate(all="ignore"):
            forwards.narrow_forwards(own, case, flattened([step])[0], 1.0, Budget())
        for number, span in own.spans.items():
            assert (case.low[0, span] <= values[number].T + 1e-12).all()
            assert (case.high[0, span] >= values[number].T - 1e-12).all()
        widths.append((case.high - case.low)[0, own.margins][~own.is_limit].item())
    assert widths[1] < widths[0] / 4


@pytest.mark.parametrize("is_spelt", [True, False], ids=["spelt", "whole"])
def test_a_witness_with_no_room_is_worked_out_in_rationals(is_spelt, tmp_path, request):
    if not is_spelt:
        request.getfixturevalue("nothing_is_spelt")
    model = chain([1, 2], dense([1, 0], name="a"), dense([0, 1], source="X"), node("Mul", "a"))
    certified(tmp_path / "proof", model, box([0, 0], [2, 3]) & (Y[0] >= 6), "sat", attack=True)
