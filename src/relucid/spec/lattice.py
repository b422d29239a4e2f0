"""Using integrality: a quantized problem restated on its input's codes, with margins in whole output steps."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.core.errors import Undecided
from relucid.core.rounding import Reals
from relucid.graph.execution import over_the_reals
from relucid.graph.graph import INPUT, Graph, Node
from relucid.graph.integer_nodes import is_integer_node
from relucid.graph.intervals import propagate
from relucid.ops import Affine, Staircase
from relucid.spec.box import Box
from relucid.spec.ends import Ends
from relucid.spec.problem import Decoding, Problem

_MOST_NOISE = 0.25  # in steps: the middle of a step must have its code in every arithmetic
_CLEARANCE = Fraction(1, 64)  # of a step, so that no margin is ever zero
_FLOAT32_ERROR = Fraction(1, 2**24)
_LARGEST_SHIFT = 2**23


def _path_to_quantizer(graph: Graph) -> list[Node] | None:
    """The nodes from the inputs to a quantizer, if those are the only way and merely move and scale each input."""
    path: list[Node] = []
    while not (path and path[-1].op.as_quantizer):
        readers = [node for node in graph.nodes if (path[-1].id if path else INPUT) in node.sources]
        if len(readers) != 1 or len(readers[0].sources) != 1:
            return None
        affine = readers[0].op.as_affine
        if not (readers[0].op.as_quantizer or (affine and affine.fan_in == 1)):
            return None
        path.append(readers[0])
    return path if len(path) > 1 else None


def decoding_of(path: list[Node], centre: Floats) -> Decoding | None:
    """The way back through some affine nodes to the inputs, or None unless each element has an input of its own."""
    inputs, slopes, offsets = np.arange(len(centre)), np.ones(len(centre)), np.zeros(len(centre))
    for node in path:
        op = node.op.as_affine
        assert op
        rows, columns, weights = op.terms[0].map.entries()
        if not (len(rows) == len(np.unique(columns)) == node.size and weights.all()):
            return None
        columns, weights = columns[rows.argsort()], weights[rows.argsort()]
        inputs, slopes = inputs[columns], slopes[columns] * weights
        offsets = offsets[columns] * weights + op.bias.value
    return Decoding(centre, inputs, slopes, offsets)


def _codes_at(op: Staircase, division: Affine, ends: Ends, inputs: Indices, inwards: float) -> Floats:
    """[arithmetic, input]: the codes at one end of the box, for a quantizer that reads the inputs themselves."""
    reciprocals = division.terms[0].weights.exact[inputs]
    exact, scales = np.array([ends[i] for i in inputs], dtype=object), (1 / reciprocals).astype(np.float32)
    nearest = exact.astype(np.float32)
    is_outside = (nearest.astype(float).astype(object) - exact) * int(inwards) < 0
    inside = np.where(is_outside, np.nextafter(nearest, np.float32(inwards * np.inf)), nearest)
    arguments = exact * reciprocals, inside / scales, inside * (1 / scales)
    return np.array([op.evaluate(each) for each in arguments], dtype=float)


def on_codes(graph: Graph, box: Box) -> tuple[Graph, Box, Decoding] | None:
    """If the graph sees its inputs only through a quantizer: the rest of it, on the box of that quantizer's codes."""
    path, (low, high) = _path_to_quantizer(graph), box.outer
    if path is None or (decoding := decoding_of(path[:-1], low / 2 + high / 2)) is None:
        return None
    *scalings, quantizer = path
    op, argument, division = quantizer.op.as_quantizer, scalings[-1].id, scalings[0].op.as_affine
    assert op and division
    before = graph.with_nodes(scalings)
    enclosure = propagate(before, low, high)
    first, last = op.interval(enclosure.low[argument], enclosure.high[argument])
    at_ends = [propagate(before, *[np.clip(decoding(codes), low, high)] * 2) for codes in (first, last)]
    blur = np.max([each.high[argument] - each.low[argument] for each in at_ends], axis=0)
    if not ((blur < _MOST_NOISE) | (first == last)).all():
        return None
    if len(scalings) == 1 and np.array_equal(decoding.inputs, np.arange(len(low))) and not decoding.offsets.any():
        # Where an end lies at a tie, the error term lets in a code that no arithmetic gives.
        for codes, ends, inwards, pick in ((first, box.low, 1, np.min), (last, box.high, -1, np.max)):
            at_tie = np.abs(ends.down * decoding.slopes - codes) > 0.5 - _MOST_NOISE**4
            doubtful = np.intersect1d(np.flatnonzero(at_tie & (first < last)), box.free_inputs)
            if len(doubtful):
                codes[doubtful] = pick(_codes_at(op, division, ends, doubtful, inwards), axis=0)
    integers = replace(quantizer, op=replace(op, reach=0.0), sources=(INPUT,))
    rest = tuple(node for node in graph.nodes if node.id > quantizer.id)
    code_box = Box(Ends.of_floats(first), Ends.of_floats(np.maximum(first, last)))
    return Graph(quantizer.shape, (integers, *rest)), code_box, decoding


class _Lattice(NamedTuple):
    """The margins' only source is `step * (codes + shift)`, rounded to float32 or not."""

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


def _lattice(graph: Graph) -> _Lattice | None:
    """None unless the margins read only the codes of one quantizer, perhaps pooled and scaled."""
    nodes = {node.id: node for node in graph.nodes}
    sources = graph.nodes[-1].sources
    if len(sources) > 1 or sources == (INPUT,):
        return None
    node, step, offset = nodes[sources[0]], 1.0, 0.0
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


def _of_integers(graph: Graph) -> _Lattice | None:
    """None unless the margins read one node that holds integers, such as a class or a count."""
    source, *others = graph.nodes[-1].sources
    if others or not any(node.op.gives_integers for node in graph.nodes):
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


def _in_whole_steps(problem: Problem) -> Graph:
    """Each limit moves down to the last value that the outputs can take below it, which makes a proof easier."""
    graph, lattice = problem.graph, _lattice(problem.graph) or _of_integers(problem.graph)
    margins = graph.nodes[-1].op.as_affine
    if lattice is None or margins is None:
        return graph
    term = margins.terms[0]
    rows, _, weights = term.map.with_weights(term.weights.exact).entries()
    by_row: list[list[Fraction]] = [[] for _ in range(margins.size)]
    for row, weight in zip(rows.tolist(), weights, strict=True):
        by_row[row].append(weight)
    biases = list(margins.bias.exact)
    for row, own in enumerate(by_row):
        if any(own):
            unit = Fraction(math.gcd(*(w.numerator for w in own)), math.lcm(*(w.denominator for w in own)))
            counts = [int(weight / unit) for weight in own]
            most = _last_count(lattice, counts, -biases[row] / unit, bool(problem.strict[row]))
            biases[row] = unit * lattice.step * (lattice.shift * sum(counts) - most - _CLEARANCE)
    on_codes = term.with_weights(term.weights * Reals.of(float(lattice.step)))
    return graph.ending_in(Affine((on_codes,), Reals.rounded(biases)), (lattice.codes,))


def value_spacing(graph: Graph) -> tuple[float, float]:
    """A step of which each margin is a multiple, or 0, and how far float32 can move a margin off that."""
    lattice, op = _lattice(graph), graph.nodes[-1].op.as_affine
    if lattice is None or op is None or op.bias.value.any():
        return 0.0, 0.0
    if not np.isin(op.terms[0].weights.exact, (-1, 1)).all():
        return 0.0, 0.0
    return float(lattice.step), float(2 * op.fan_in * lattice.largest * lattice.step * _FLOAT32_ERROR)


def with_integers(problem: Problem, keep_values: bool) -> Problem:
    """A problem that has a solution if this one does. Unless `keep_values`, only its margins' signs count."""
    if not problem.graph.has_steps:
        return problem
    if not keep_values:
        with suppress(Undecided, OverflowError):
            problem = replace(problem, graph=_in_whole_steps(problem))
    if problem.ball is None and (restated := on_codes(problem.graph, problem.box)):
        return replace(problem, graph=restated[0], box=restated[1], decoding=restated[2])
    return problem
