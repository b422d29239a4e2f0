"""The search behind attention, and its certificates. A claim that onnxruntime refutes is never proved."""

from pathlib import Path

import numpy as np
import pytest
from certificates import assert_no_mutation_proves, certified, forge, proof_in
from models import chain, node, run
from transformer_models import NORMS, transformer

import relucid
from relucid import X, Y, box
from relucid.formats.certificate import Kind
from relucid.search import heuristics
from relucid.search.engines import Strategy
from relucid.search.proofs.transformers import SplitTree

INPUTS = 12


@pytest.fixture
def no_other_prover(monkeypatch):
    with_it = Strategy._with_transformer_search
    monkeypatch.setattr(Strategy, "_with_transformer_search", lambda self, context, _: with_it(self, context, []))
    monkeypatch.setattr(heuristics, "FEW_NODES", 0)


def around_the_top(model, radius, room):
    """A claim with `room` as a share of the first output's range, and one that onnxruntime refutes."""
    points = np.random.default_rng(0).choice([-radius, radius], (600, INPUTS))
    outputs = run(model, points)[:, 0].astype(float)
    region, top, width = box([-radius] * INPUTS, radius), outputs.max(), np.ptp(outputs)
    return region & (Y[0] >= top + room * width), region & (Y[0] >= top)


@pytest.mark.parametrize("seed", range(12))
def test_what_onnxruntime_reaches_is_never_ruled_out(seed, no_other_prover, cpu_clock):
    model = transformer(
        seed, INPUTS, [*NORMS][seed % 4], [1, 10, 100][seed % 3], ["float", "static", "dynamic"][seed // 4]
    )
    _, false = around_the_top(model, 2.0**-6, 0)
    result = relucid.verify(model, false, attack=False, timeout=0.5, threads=1)
    assert result.verdict in ("unknown", "timed-out") and result.statistics["transformer passes"]


def torn_between_tokens(quantizer="float"):
    model = transformer(2, INPUTS, sharpness=100, quantizer=quantizer)
    return model, *around_the_top(model, 2.0**-6, 3)


@pytest.mark.parametrize("quantizer", ["float", "static", "dynamic"])
def test_a_token_that_may_attend_to_either_of_two_is_split(quantizer, tmp_path, no_other_prover):
    (model, true, false), path = torn_between_tokens(quantizer), tmp_path / "proof"
    result, kinds = certified(path, model, true, arithmetic="float32")
    assert result.statistics["transformer passes"] > 2 and {Kind.TRANSFORMER, Kind.SPLIT} <= kinds
    assert_no_mutation_proves(path, model, false, np.random.default_rng(0), 8)


def test_auto_proves_what_the_bounds_of_branch_cannot(cpu_clock):
    model, true, _ = torn_between_tokens()
    assert relucid.verify(model, true, timeout=60).verdict == "unsat"
    assert relucid.verify(model, true, engine="branch", timeout=1, threads=1).verdict != "unsat"


@pytest.mark.parametrize(("sharpness", "is_open"), [(1, False), (100, True)])
def test_without_a_normalisation_it_runs_only_where_attention_is_open(sharpness, is_open, no_other_prover):
    model = transformer(2, INPUTS, None, sharpness)
    result = relucid.verify(model, around_the_top(model, 2.0**-6, 3)[0], attack=False, timeout=60)
    assert ("transformer passes" in result.statistics) == (result.verdict == "unsat") == is_open


def test_a_leaf_that_the_checker_leaves_open_is_split_once_more(tmp_path, monkeypatch, no_other_prover):
    """The draft here lacks its last split."""
    (model, true, _), split = torn_between_tokens(), SplitTree.split

    def as_a_spare(tree, part, suspect, cut, halves):
        step = tree._steps[part]
        (leaf,) = step.children
        split(tree, part, suspect, cut, halves)
        (leaf.spare,), step.children = step.children, [leaf]

    monkeypatch.setattr(SplitTree, "split", as_a_spare)
    result, kinds = certified(tmp_path / "proof", model, true, arithmetic="float32")
    assert result.statistics["mended leaves"] and Kind.SPLIT in kinds


def test_it_gives_up_where_no_split_can_help(no_other_prover):
    model = transformer(0, INPUTS)
    result = relucid.verify(model, around_the_top(model, 4.0, 0.01)[0], attack=False, timeout=60)
    assert result.verdict == "unknown" and "attention" in result.reason


def test_a_softmax_that_is_cut_off_from_its_scores_is_not_taken_as_a_whole():
    """The bounded tail has as many inputs as the network, but its first two are the odds."""
    first, last = (node("Slice", *np.array([[at], [at + 2], [1]]), source="X") for at in (0, 2))
    model = chain([1, 4], first, node("Softmax", name="shares"), last, node("Sigmoid"), node("Mul", "shares"))
    formula = (X[0] >= 1) & (X[0] <= 2) & (X[1] >= 0) & (X[1] <= 0.125) & (Y[1] >= 0.2)
    assert run(model, np.array([[1, 0, 8, 8]]))[0, 1] > 0.25
    assert relucid.verify(model, formula, attack=False, arithmetic="real", timeout=1, threads=1).verdict != "unsat"


def test_the_stored_certificate_of_version_5_holds_for_its_own_query_alone(tmp_path):
    folder, path = Path(__file__).parents[1] / "stored" / "certificates-5" / "attention", tmp_path / "proof"
    path.write_bytes((folder / "unsat.cert").read_bytes())
    assert {Kind.TRANSFORMER, Kind.SPLIT} <= set(proof_in(path).steps["kind"])
    assert relucid.check(path, folder / "f.onnx", folder / "unsat.vnnlib")
    assert "does not rule out" in forge(path, folder / "f.onnx", relucid.load_property(folder / "sat.vnnlib")).reason
