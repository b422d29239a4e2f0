"""Using integrality: a quantized problem restated on its input's codes, with margins in whole output steps."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.graph.graph import INPUT, Graph, Node
from relucid.graph.input_codes import path_to_quantizer
from relucid.graph.intervals import propagate
from relucid.ops import Affine, Staircase
from relucid.ops.operator import Interval
from relucid.spec.box import Box
from relucid.spec.ends import Ends
from relucid.spec.problem import Decoding, Problem
from relucid.spec.whole_steps import in_whole_steps

_MOST_NOISE = 0.25  # in steps: the middle of a step must have its code in every arithmetic


def decoding_of(path: list[Node], centre: Floats) -> Decoding:
    """The way back to the inputs through some nodes that are `is_one_to_one`."""
    inputs, slopes, offsets = np.arange(len(centre)), np.ones(len(centre)), np.zeros(len(centre))
    for node in path:
        op = node.op.as_affine
        assert op
        rows, columns, weights = op.terms[0].map.entries()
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
    path, (low, high) = path_to_quantizer(graph.nodes), box.outer
    if path is None:
        return None
    *scalings, quantizer = path
    decoding = decoding_of(scalings, low / 2 + high / 2)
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


def with_integers(problem: Problem, keep_values: bool) -> Problem:
    """A problem that has a solution if this one does. Unless `keep_values`, only its margins' signs count."""
    if not problem.graph.has_steps:
        return problem
    if not keep_values:
        problem = replace(problem, graph=in_whole_steps(problem.graph, problem.strict))
    if problem.ball is None and (restated := on_codes(problem.graph, problem.box)):
        return replace(problem, graph=restated[0], box=restated[1], decoding=restated[2])
    return problem


def _table(chain: Graph, codes: Floats) -> Interval | None:
    with np.errstate(all="ignore"):
        table = propagate(chain, codes, codes)
    is_finite = all(np.isfinite(table.magnitude(node.id)).all() for node in chain.nodes)
    return table.of(chain.last) if is_finite else None


def in_tighter_form(graph: Graph, has_tables: bool) -> Graph:
    """A quantized graph with operators that only some engines take."""
    from relucid.graph.quantized_forms import with_dynamic_quantizers, with_lookups

    graph = with_dynamic_quantizers(graph)
    return with_lookups(graph, _table) if has_tables else graph
