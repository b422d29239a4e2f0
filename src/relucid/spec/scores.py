"""Comparisons of a final Softmax's outputs, as comparisons of the scores that it is given."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

from relucid.core.rounding import TIED_SCORES
from relucid.graph.network import SCORES_OF_CODES, Network
from relucid.spec.formula import ZERO, Comparison

# Scores this close to the highest may get the same probability.
_SOFTMAX_TIE, _FLOAT16_SOFTMAX_TIE = Fraction(TIED_SCORES), Fraction(1, 2**3)


class Tie(NamedTuple):
    """The scores in a network's `variable` stand for its outputs, if those within `width` count as equal."""

    variable: str
    width: Fraction


def exact_tie_of(network: Network) -> Tie | None:
    """The scores that have just the outputs' order over the reals, if there are any."""
    return Tie("scores", ZERO) if "scores" in network.variables else None


def tie_of(network: Network, asks_for_the_winner: bool) -> Tie | None:
    """How close two scores must be to give the same output, or None if the scores cannot stand for the outputs.

    The outputs of two classes that both lose may underflow or be quantized to the same value, however far apart.
    """
    if SCORES_OF_CODES in network.variables and asks_for_the_winner:
        return Tie(SCORES_OF_CODES, Fraction(network.score_tie))
    if network.arithmetic == "real":
        return exact_tie_of(network)
    if "scores" not in network.variables or not asks_for_the_winner:
        return None
    return Tie("scores", _FLOAT16_SOFTMAX_TIE if network.precision == "float16" else _SOFTMAX_TIE)


def on_scores(comparison: Comparison, tie: Tie | None) -> Comparison:
    """Softmax keeps the order, so a comparison of two of its outputs needs only the scores."""
    names, weights = [name for (name, _), _ in comparison.terms], [weight for _, weight in comparison.terms]
    if tie is None or names != ["Y", "Y"] or weights[0] != -weights[1] or comparison.limit:
        return comparison
    terms = tuple(((tie.variable, index), weight / abs(weight)) for (_, index), weight in comparison.terms)
    return Comparison(terms, tie.width, comparison.strict)
