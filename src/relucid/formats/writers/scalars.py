"""A graph's nodes one scalar at a time, with exact coefficients, as text formats want them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from relucid.core.errors import InputError, Undecided
from relucid.core.limits import MAX_EXPORT_TERMS
from relucid.core.rounding import Reals, as_fractions
from relucid.graph.graph import INPUT, Graph, Node
from relucid.ops import Affine

Sum: TypeAlias = tuple[list[tuple[Fraction, str]], Fraction]  # weighted names, and a constant

_REMEMBERED_NUMBERS = 2**16


def name(node: int, index: int) -> str:
    return f"X_{index}" if node == INPUT else f"n{node}_{index}"


def remembered(spell: Callable[[Fraction], str]) -> Callable[[Fraction | float], str]:
    """A convolution repeats each weight at every position. A Fraction is slow to hash, and its two integers are not."""
    of_ratio = lru_cache(_REMEMBERED_NUMBERS)(lambda *ratio: spell(Fraction(*ratio)))
    return lambda number: of_ratio(*number.as_integer_ratio())


def check_writable(graph: Graph) -> None:
    if not graph.is_piecewise_linear:
        raise InputError("the network has smooth activations or jumps, which these formats cannot express")
    if graph.has_steps or graph.has_dynamic_steps:
        raise InputError("the network quantizes its activations, which cannot be exported")
    terms = sum(node.size * op.fan_in for node, op in graph.affine())
    if terms > MAX_EXPORT_TERMS:
        raise InputError(f"written out, the network has {terms} terms, which is over the limit of {MAX_EXPORT_TERMS}")


def _rationals(reals: Reals) -> np.ndarray:
    try:
        return reals.exact
    except Undecided:  # irrational, so the nearest float64 has to do
        return as_fractions(reals.value)


def sums(node: Node, op: Affine) -> Iterator[Sum]:
    """Each output of an affine node. A source is named once in each."""
    rows: list[dict[str, Fraction]] = [{} for _ in range(node.size)]
    for term, source in zip(op.terms, node.sources, strict=True):
        entries = (part.tolist() for part in term.map.with_weights(_rationals(term.weights)).entries())
        names = [name(source, column) for column in range(term.map.shape[1])]
        for row, column, weight in zip(*entries, strict=True):
            weights, own = rows[row], names[column]
            weights[own] = weights[own] + weight if own in weights else weight
    for weights, constant in zip(rows, _rationals(op.bias), strict=True):
        yield [(weight, source) for source, weight in weights.items() if weight], constant
