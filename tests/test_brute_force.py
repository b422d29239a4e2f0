"""Each engine, with the attack off, must give the exact verdict on random tiny networks.

RELUCID_TEST_SEEDS=10000 makes this a long differential run.
"""

import os
from fractions import Fraction

import pytest
from models import run
from oracle import random_query

import relucid
from relucid.basics.options import ENGINES
from relucid.search import branch


@pytest.mark.parametrize("seed", range(int(os.environ.get("RELUCID_TEST_SEEDS", 150))))
def test_verdict_and_witness_match_phase_enumeration(seed):
    tiny, build = random_query(seed)
    expected, model = tiny.verdict(build), tiny.onnx()
    network, formula = (
        relucid.load_network(model),
        build(relucid.X, relucid.Y, relucid.all_of, relucid.any_of, Fraction),
    )
    for engine, attack in [*((engine, False) for engine in ENGINES), ("auto", True)]:
        result = relucid.verify(network, formula, engine=engine, attack=attack, timeout=30)
        assert result.verdict == expected, (engine, attack, result.reason)
        if witness := result.witness:
            point = witness.exact_inputs or witness.inputs.ravel().tolist()
            assert tiny.verdict(build, at=point) == "sat"
            if witness.element_type == "float32":
                y = run(model, [point])[0].tolist()
                assert build(list(map(Fraction, point)), list(map(Fraction, y)), all, any, Fraction)


@pytest.mark.parametrize("seed", range(5000, 5060))
def test_branching_by_dual_ascent_alone(seed, monkeypatch):
    """Problems this small would otherwise go straight to the LP."""
    monkeypatch.setattr(branch, "_SMALL_LP_ENTRIES", 0)
    monkeypatch.setattr(branch, "_MOST_PATIENCE", 1e9 * (seed % 2))
    tiny, build = random_query(seed)
    formula = build(relucid.X, relucid.Y, relucid.all_of, relucid.any_of, Fraction)
    assert relucid.verify(tiny.onnx(), formula, engine="branch", attack=False).verdict == tiny.verdict(build)
