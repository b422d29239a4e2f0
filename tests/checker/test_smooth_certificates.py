"""Certificates for networks with curves and jumps. A claim that onnxruntime refutes has none."""

import numpy as np
import pytest
from certificates import assert_no_mutation_proves, certified, forge
from models import chain, dense, node

import relucid
from relucid import Y, box
from relucid.formats.certificate import Kind
from relucid.search import heuristics
from relucid.search.proofs.steps import ProofStep, bounded, flattened


def around_the_top(model, region):
    """A claim that holds with little room, and one that an input refutes."""
    network = relucid.load_network(model)
    top = relucid.maximize_output(network, region, tolerance=0.003, arithmetic="real", timeout=20)
    return region & (Y[0] >= top.upper + 0.003), region & (Y[0] >= top.lower - 1e-5)


@pytest.mark.parametrize("engine", ["bisect", "branch"])
@pytest.mark.parametrize("name", ["Sigmoid", "Gelu", "Sin", "Exp", "Sign", "Floor", "Round"])
def test_a_hidden_layer_of_each_kind(name, engine, tmp_path, monkeypatch):
    random, path = np.random.default_rng(0), tmp_path / "proof"
    monkeypatch.setattr(heuristics, "SMALL_LP_ENTRIES", len(name) % 2 * 10**6)
    hidden = dense(random.normal(size=(5, 2)), random.normal(size=5)), node(name)
    model = chain([1, 2], *hidden, dense(random.normal(size=(1, 5))), opset=24)
    true, false = around_the_top(model, box([-1, -1], 1))
    certified(path, model, true, engine=engine)
    assert_no_mutation_proves(path, model, false, random)
    certified(path, model, false, "sat", attack=True)


def test_only_integers_are_split_as_integers(tmp_path):
    path, formula = tmp_path / "proof", box(-2, 2) & (Y[0] >= 0.25) & (Y[0] <= 0.75)
    # The last layer hides that the outputs are integers, which would settle this with no split.
    rounding, plain = (chain([1, 1], dense(1), node(name), dense(0.9)) for name in ("Floor", "Relu"))
    _, kinds = certified(path, rounding, formula, engine="branch")
    assert Kind.COVER in kinds
    for element in range(3):
        split = ProofStep(Kind.WHOLE, element, (bounded(ProofStep()), bounded(ProofStep())), 0.0)
        assert "need not be one" in forge(path, plain, formula, proof=flattened([bounded(split)])[0]).reason


def test_an_undefined_value_cannot_be_split_away(tmp_path):
    path, model = tmp_path / "proof", chain([1, 1], node("Sqrt"))
    certified(path, model, box(1, 2) & (Y[0] <= -1))
    halves = [bounded(ProofStep()) for _ in range(2)]
    proof = flattened([bounded(ProofStep(Kind.SPLIT, 1, halves, 0.0))])[0]
    assert "undefined" in forge(path, model, box(-1, 2) & (Y[0] <= -1), proof=proof).reason


def test_a_final_softmax_is_compared_by_its_scores(tmp_path):
    model = chain([1, 1], dense([[1], [1], [0]], [0, -1e-3, 900]), node("Softmax"))
    formula = box(0, 1) & (Y[1] >= Y[0])
    certified(tmp_path / "proof", model, formula)
    assert not forge(tmp_path / "proof", model, formula, arithmetic="float32")  # there both underflow to 0
