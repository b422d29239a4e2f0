"""Margins of outputs that can take only whole steps. The certificate checker trusts `in_whole_steps`."""

from __future__ import annotations

import math
from collections import defaultdict
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Mask
from relucid.core.errors import Undecided
from relucid.core.rounding import Reals
from relucid.graph.graph import INPUT, Graph
from relucid.graph.integer_nodes import is_integer_node
from relucid.graph.rewriting import over_the_reals
from relucid.ops import Affine

_CLEARANCE = Fraction(1, 64)  # of a step, so that no margin is ever zero
_FLOAT32_ERROR = Fraction(1, 2**24)
_LARGEST_SHIFT = 2**23


class _Lattice(NamedTuple):
    """The margins' only source but for the inputs is `step * (codes + shift)`, rounded to float32 or not."""

    codes: int  # the node
    step: Fraction
    shift: int
    largest: int  # that `codes + shift` can be, in size


def _is_uniform_scaling(op: Affine) -> bool:
    """Whether it multiplies all elements by one float64 number, and adds one to them all."""
    (first, *others), bias = op.terms, op.bias
    if others or not first.map.is_diagonal:
        return False
    return all(each.error is None and np.ptp(each.value) == 0 for each in (first.weights, bias))


def _lattice(graph: Graph, source: int) -> _Lattice | None:
    """None unless this node holds the codes of one quantizer, perhaps pooled and scaled."""
    nodes = {node.id: node for node in graph.nodes}
    node, step, offset = nodes[source], 1.0, 0.0
    if op := node.op.as_affine:
        if not _is_uniform_scaling(op) or node.sources == (INPUT,):
            return None
        node, step, offset = nodes[node.sources[0]], float(op.terms[0].weights.value[0]), float(op.bias.value[0])
    codes = node.id
    while node.op.as_maximum and node.sources != (INPUT,):
        node = nodes[node.sources[0]]
    quantizer = node.op.as_quantizer
    # With an offset, a runtime may round twice, unless all the numbers are integers that float32 holds.
    is_whole = step == 1 and offset.is_integer() and abs(offset) <= _LARGEST_SHIFT
    if quantizer is None or step <= 0 or (offset and not is_whole):
        return None
    largest = max(abs(quantizer.least + int(offset)), abs(quantizer.greatest + int(offset)))
    return _Lattice(codes, Fraction(step), int(offset), largest)


def _of_integers(graph: Graph, source: int) -> _Lattice | None:
    """None unless this node holds integers, such as a class or a count."""
    if not any(node.op.gives_integers for node in graph.nodes):
        return None
    nodes = {node.id: node for node in over_the_reals(graph).nodes}
    return _Lattice(source, Fraction(1), 0, 0) if is_integer_node(source, nodes.__getitem__) else None


def _last_count(lattice: _Lattice, counts: list[int], limit: Fraction, strict: bool) -> int:
    """The greatest sum of `counts` times codes for which that sum of outputs can be at most `limit`."""
    step = lattice.step
    last = math.ceil(limit / step) - 1 if strict else math.floor(limit / step)
    is_exact = (step.numerator * step.denominator).bit_count() == 1
    if is_exact or (sorted(counts) == [-1, 1] and not limit):
        return last
    if len(counts) > 1:
        return math.floor(limit / step + _FLOAT32_ERROR * lattice.largest * sum(map(abs, counts)))
    if abs(last) > lattice.largest + 1:
        return last
    rounded = Fraction(float(np.float32(float(step * (last + 1)))))
    is_met_by_rounding = rounded < limit if strict else rounded <= limit
    return last + 1 if is_met_by_rounding else last


def _with_lower_limits(margins: Affine, number: int, lattice: _Lattice, strict: Mask) -> Affine | None:
    """The margins with their term of this number on the codes. None if some margin has another term as well."""
    term, by_row = margins.terms[number], defaultdict[int, list[Fraction]](list)
    rows, _, weights = term.map.with_weights(term.weights.exact).entries()
    if any(np.isin(other.map.entries()[0], rows).any() for other in margins.terms if other is not term):
        return None
    for row, weight in zip(rows.tolist(), weights, strict=True):
        by_row[row].append(weight)
    biases = list(margins.bias.exact)
    for row, own in by_row.items():
        if any(own):
            unit = Fraction(math.gcd(*(w.numerator for w in own)), math.lcm(*(w.denominator for w in own)))
            counts = [int(weight / unit) for weight in own]
            most = _last_count(lattice, counts, -biases[row] / unit, bool(strict[row]))
            biases[row] = unit * lattice.step * (lattice.shift * sum(counts) - most - _CLEARANCE)
    on_codes = term.with_weights(term.weights * Reals.of(float(lattice.step)))
    return Affine(tuple(on_codes if each is term else each for each in margins.terms), Reals.rounded(biases))


def in_whole_steps(graph: Graph, strict: Mask) -> Graph:
    """Each limit moves down to the last value that the outputs can take below it, which makes a proof easier.

    The graph ends in margins, of which some are `strict`. Wherever one of them is met, the new one is below zero.
    """
    sources, margins = graph.nodes[-1].sources, graph.nodes[-1].op.as_affine
    inner = [source for source in sources if source != INPUT]
    if len(inner) != 1 or margins is None:
        return graph
    with suppress(Undecided, OverflowError):
        lattice = _lattice(graph, inner[0]) or _of_integers(graph, inner[0])
        if lattice and (lowered := _with_lower_limits(margins, sources.index(inner[0]), lattice, strict)):
            return graph.ending_in(lowered, tuple(INPUT if each == INPUT else lattice.codes for each in sources))
    return graph


def value_spacing(graph: Graph) -> tuple[float, float]:
    """A step of which each margin is a multiple, or 0, and how far float32 can move a margin off that."""
    (source, *others), op = graph.nodes[-1].sources, graph.nodes[-1].op.as_affine
    lattice = None if others or source == INPUT else _lattice(graph, source)
    if lattice is None or op is None or op.bias.value.any():
        return 0.0, 0.0
    if not np.isin(op.terms[0].weights.exact, (-1, 1)).all():
        return 0.0, 0.0
    return float(lattice.step), float(2 * op.fan_in * lattice.largest * lattice.step * _FLOAT32_ERROR)
