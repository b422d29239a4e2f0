"""A verdict's sentence is true of the limit that it shows."""

from models import chain, dense

import relucid
from relucid import X


def test_a_tolerance_is_stated_with_all_its_digits():
    """The two differ by up to 1.0000002, which is more than the tolerance's first six digits."""
    first, second, region = chain([1, 1], dense([[1]])), chain([1, 1], dense([[0]])), (X[0] >= 0) & (X[0] <= 1.0000002)
    result = relucid.compare(first, second, region, tolerance=1.0000004, arithmetic="real")
    assert result.verdict == "unsat" and "more than 1.0000004" in result.reason
