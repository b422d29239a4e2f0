"""Each engine must give the exact verdict on random tiny networks, and no domain a wrong one.

scripts/differential.py does the same for any number of seeds.
"""

import pytest
from differential import compare


@pytest.mark.parametrize("seed", range(72))
def test_verdict_and_witness_match_phase_enumeration(seed):
    assert compare(seed)[1] == []
