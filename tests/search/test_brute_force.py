"""Each engine must give the exact verdict on random tiny networks, and no domain a wrong one.

scripts/differential.py does the same for any number of seeds.
"""

import differential_curves
import pytest
from differential import compare

pytestmark = pytest.mark.usefixtures("no_attained_ranges")


@pytest.mark.parametrize("seed", range(72))
def test_verdict_and_witness_match_phase_enumeration(seed):
    assert compare(seed)[1] == []


@pytest.mark.parametrize("seed", range(24))
def test_no_planted_violation_is_proved_away(seed):
    assert differential_curves.compare(seed)[1] == []


@pytest.mark.parametrize("seed", range(8))
def test_no_planted_violation_is_proved_away_across_jumps(seed):
    assert differential_curves.compare(seed, has_jumps=True)[1] == []


@pytest.mark.parametrize("seed", range(8))
def test_no_planted_violation_is_proved_away_in_sequences(seed):
    assert differential_curves.compare(seed, has_sequences=True)[1] == []
