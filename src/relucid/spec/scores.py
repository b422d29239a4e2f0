"""Comparisons of a final Softmax's outputs, as comparisons of the scores that it is given."""

from __future__ import annotations

from fractions import Fraction

from relucid.core.rounding import TIED_SCORES
from relucid.graph.network import Network
from relucid.spec.formula import ZERO, Comparison

# Scores this close to the highest may get the same probability.
_SOFTMAX_TIE, _FLOAT16_SOFTMAX_TIE = Fraction(TIED_SCORES), Fraction(1, 2**3)


def tie_of(network: Network, asks_for_the_winner: bool) -> Fraction | None:
    """How close two scores must be to give the same output, or None if the scores cannot stand for the outputs.

    In a runtime, the outputs of two classes that both lose may underflow to the same value, however far apart.
    """
    if "scores" not in network.variables:
        return None
    if network.arithmetic == "real":
        return ZERO
    if not asks_for_the_winner:
        return None
    return _FLOAT16_SOFTMAX_TIE if network.precision == "float16" else _SOFTMAX_TIE


def on_scores(comparison: Comparison, tie: Fraction) -> Comparison:
    """Softmax keeps the order, so a comparison of two of its outputs needs only the scores."""
    names, weights = [name for (name, _), _ in comparison.terms], [weight for _, weight in comparison.terms]
    if names != ["Y", "Y"] or weights[0] != -weights[1] or comparison.limit:
        return comparison
    terms = tuple((("scores", index), weight / abs(weight)) for (_, index), weight in comparison.terms)
    return Comparison(terms, tie, comparison.strict)
