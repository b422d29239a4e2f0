"""The comparisons at a single point, in rationals."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from relucid.checker.claim import Claim
from relucid.core.arrays import Mask
from relucid.graph.graph import INPUT


def is_met(claim: Claim, margin: int, values: dict[str, Sequence[Fraction]], errors: Sequence[Fraction] = ()) -> bool:
    """With `errors`, the comparison must hold even if each output is off by that much."""
    comparison = claim.comparisons[margin]
    total = sum((weight * values[name][i] for (name, i), weight in comparison.terms), Fraction(0))
    if errors:
        total += sum(abs(weight) * errors[i] for (name, i), weight in comparison.terms if name == "Y")
    return comparison.accepts(total)


def exactly_met(claim: Claim, point: Sequence[Fraction]) -> Mask:
    """Which margins the network meets over the reals."""
    values = {INPUT: np.array(point, object)}
    for node in claim.graph.nodes:
        values[node.id] = claim.rules[node.id].exactly([values[source] for source in node.sources])
    is_strict, margins = np.array([each.strict for each in claim.comparisons], bool), values[claim.graph.last]
    return np.where(is_strict, margins < 0, margins <= 0)
