"""What a network's own bounds give over the reals, where some inputs have none: behind a Sigmoid or a Clip, say."""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from relucid.core.arrays import Floats, Mask
from relucid.core.rounding import Reals, lower_or_unknown
from relucid.graph.graph import INPUT, GraphBuilder, Node
from relucid.graph.intervals import Intervals
from relucid.graph.network import Elements, Network
from relucid.graph.rewriting import over_the_reals, renamed
from relucid.ops import Affine
from relucid.ops.operator import Interval, magnitude
from relucid.spec.box import Box
from relucid.spec.ends import Ends
from relucid.spec.formula import FALSE, TRUE, Comparison, Property, mapped
from relucid.spec.regions import Region


@np.errstate(all="ignore")
def extended_intervals(network: Network, inputs: Interval) -> Intervals:
    """Interval arithmetic in which an end may be infinite, and spoils only the ends that depend on it."""
    graph = over_the_reals(network.graph)
    intervals = Intervals(graph, {INPUT: inputs[0]}, {INPUT: inputs[1]})
    for node in graph.nodes:
        if affine := node.op.as_affine:
            low, high = _through_affine(affine, intervals.of_sources(node), graph.gamma)
        else:
            intervals.extend(node)
            low, high = intervals.of(node.id)
        intervals.low[node.id], intervals.high[node.id] = lower_or_unknown(low), -lower_or_unknown(-high)
    return intervals


def _through_affine(op: Affine, sources: list[Interval], own_rounding: float) -> Interval:
    """An end of a sum is finite if each term is at its extreme at a finite end. Then the other ends do not count."""
    finite, falls, rises = [], np.zeros(op.size, bool), np.zeros(op.size, bool)
    for term, (low, high) in zip(op.terms, sources, strict=True):
        any_end = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high, 0))
        finite.append((any_end, np.where(np.isfinite(high), high, any_end)))
        is_infinite = np.isinf(np.column_stack([low, high])) * 1.0
        along, against = (
            term.map.with_weights((sign * term.weights.value > -term.weights.radius).astype(float)).apply(is_infinite)
            > 0
            for sign in (1, -1)
        )
        falls |= along[:, 0] | against[:, 1]
        rises |= along[:, 1] | against[:, 0]
    low, high = op.interval(finite, op.noise(list(map(magnitude, finite)), own_rounding))
    return np.where(falls, -np.inf, low), np.where(rises, np.inf, high)


def without_refuted(formula: Property, network: Network, intervals: Intervals) -> Property:
    """The formula with each comparison that the intervals rule out replaced by false. That is decided exactly."""

    def decided(comparison: Comparison) -> Property:
        elements = network.elements([variable for variable, _ in comparison.terms])
        weights = [weight for _, weight in comparison.terms]
        ends = np.where([weight > 0 for weight in weights], elements.read(intervals.low), elements.read(intervals.high))
        if not np.isfinite(ends).all():
            return comparison
        least = sum((weight * Fraction(end) for weight, end in zip(weights, ends.tolist(), strict=True)), Fraction(0))
        return comparison if comparison.accepts(least) else FALSE

    return mapped(formula, decided)


def bounded_tail(formula: Property, network: Network, intervals: Intervals) -> tuple[Network, Region] | None:
    """A bounded query that has a solution if the formula has one, or None if the formula reads no bounded output.

    Its inputs are the nodes that have finite intervals though a source has none, and it has the nodes that follow them.
    """
    is_finite = {node: bool(np.isfinite(intervals.magnitude(node)).all()) for node in intervals.low}
    nodes = [node for node in intervals.graph.nodes if is_finite[node.id]]
    firsts = [node for node in nodes if not all(is_finite[source] for source in node.sources)]
    outputs = network.variables["Y"]
    is_kept: Mask = np.array([is_finite[node] for node in outputs.nodes.tolist()])

    def kept(comparison: Comparison) -> Property:
        return comparison if all(name == "Y" and is_kept[index] for (name, index), _ in comparison.terms) else TRUE

    if is_finite[INPUT] or (rest := mapped(formula, kept)) is TRUE:
        return None
    low, high = (np.concatenate([ends[node.id] for node in firsts]) for ends in (intervals.low, intervals.high))
    builder, new_ids, start = GraphBuilder((len(low),)), np.zeros(max(intervals.low) + 1, np.intp), 0
    inputs = Elements(np.full(len(low), INPUT), np.arange(len(low)))
    for node in nodes:
        if node in firsts:
            new_ids[node.id] = _copy(builder, inputs, start, node)
            start += node.size
        else:
            new_ids[node.id] = builder.add(node.op, *new_ids[list(node.sources)].tolist(), shape=node.shape)
    variables = {
        "X": inputs,
        "Y": renamed(outputs.take(np.where(is_kept, np.arange(len(outputs)), is_kept.argmax())), new_ids),
    }
    tail = Network(builder.build(), variables, (len(low),), (len(outputs),), "real")
    return tail, Region(_box(low, high), rest)


def _copy(builder: GraphBuilder, inputs: Elements, start: int, node: Node) -> int:
    rows = np.arange(node.size)
    return inputs.take(start + rows).gather(builder, rows, Reals.of(np.zeros(node.size)), node.shape)


def _box(low: Floats, high: Floats) -> Box:
    return Box(Ends.of_floats(low), Ends.of_floats(high))
