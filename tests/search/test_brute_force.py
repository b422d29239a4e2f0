"""Each engine must give the exact verdict on random tiny networks, and no domain a wrong one.

scripts/differential.py does the same for any number of seeds.
"""

import differential_curves
import pytest
from differential import compare

pytestmark = pytest.mark.usefixtures("no_attained_ranges")


@pytest.mark.parametrize("seed", range(56))
def test_verdict_and_witness_match_phase_enumeration(seed):
    assert compare(seed)[1] == []


@pytest.mark.parametrize("seed", range(56, 72))
def test_so_do_those_of_other_spellings(seed):
    assert compare(seed, is_respelt=True)[1] == []


SEEDS = {"curves": 14, "jumps": 13, "sequences": 13, "tabular": 7, "cases": 2}  # at least one for each block


@pytest.mark.parametrize(("kind", "seed"), [(kind, seed) for kind, count in SEEDS.items() for seed in range(count)])
def test_no_planted_violation_is_proved_away(kind, seed, cpu_clock):
    assert differential_curves.compare(seed, kind)[1] == []
