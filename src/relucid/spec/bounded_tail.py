"""What is left of a query with unbounded inputs, given intervals for its nodes, of which some are finite."""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from relucid.core.arrays import FLOAT_TYPES, Floats, Mask
from relucid.core.rounding import Reals
from relucid.graph.graph import INPUT, GraphBuilder, Node
from relucid.graph.intervals import Intervals
from relucid.graph.network import Elements, Network
from relucid.graph.rewriting import renamed
from relucid.spec.box import Box
from relucid.spec.ends import Ends
from relucid.spec.formula import FALSE, TRUE, Comparison, Property, mapped
from relucid.spec.regions import Region


def largest_input(network: Network) -> Fraction:
    """No input that a runtime takes is larger in size."""
    element_type = network.element_type if network.element_type in FLOAT_TYPES else "float64"
    return Fraction(max(float(np.finfo(element_type).max), 2.0**64 if network.whole_inputs else 0))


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
