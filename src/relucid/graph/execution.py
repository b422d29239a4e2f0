"""A network as a runtime executes it: the same graph, with the runtime's rounding in each node's error term."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.errors import InputError
from relucid.core.rounding import Reals, Rounding
from relucid.graph.graph import INPUT, Graph, GraphBuilder, Node
from relucid.graph.network import Network
from relucid.graph.rewriting import rewritten
from relucid.ops.affine import Affine, Term

# Beyond a sum's own terms: its bias, a scale such as Gemm's alpha, and constants that a runtime folds into weights.
_SPARE_ROUNDINGS = 6

# The arithmetic of a question that comes with no option: the model's own, the reals, or for a VNN-LIB 1.0 file the
# reals, where a violation in onnxruntime counts too.
Default: TypeAlias = Literal["own", "real", "vnnlib 1.0"]


def _rounding(element_type: str, roundings: int, leeway: float = 1.0, largest_weight: float = 0.0) -> Rounding:
    """The error of a sum with so many roundings in this type.

    A runtime may compute the sum `leeway` times too large or too small, and put that right afterwards.
    """
    limits = np.finfo(element_type)
    total = roundings * float(limits.eps) / 2
    underflow = 2 * roundings * float(limits.tiny) * leeway
    relative = total / (1 - total) if total < 0.5 else math.inf
    # An average is summed before it is divided.
    largest = float(limits.max) / leeway / roundings if largest_weight * leeway < float(limits.max) else 0.0
    return Rounding(relative, underflow * (1 + largest_weight), underflow, largest)


def _weight_sizes(op: Affine) -> tuple[float, float]:
    """The least size of a weight that is not zero, and the greatest."""
    sizes = [np.abs(term.weights.value) for term in op.terms]
    least = min(float(size.min(initial=1, where=size > 0)) for size in sizes)
    return least, max(float(size.max(initial=0)) for size in sizes)


def _leeways(graph: Graph, element_type: str) -> dict[int, float]:
    """For each node that a scaling can pass, the greatest factor by which a runtime's value of it may differ.

    Runtimes move a scaling past the affine nodes next to it, or fold it into their weights. They do not carry one
    through a sum and then on through a value that several nodes read. That is allowed for too, unless it would let
    every sum overflow.
    """
    generous = _leeways_across(graph, barriers=set())
    if max(generous.values(), default=1.0) < float(np.finfo(element_type).max):
        return generous
    readers = Counter(source for node in graph.nodes for source in set(node.sources))
    return _leeways_across(graph, barriers={node for node, count in readers.items() if count > 1})


def _leeways_across(graph: Graph, barriers: set[int]) -> dict[int, float]:
    """Only an unbroken run of scalings moves between a barrier and the nodes that read it."""
    degrees = {node.id: node.op.scaling_degree for node in graph.nodes}
    passable = {node.id: node for node in graph.nodes if degrees[node.id]}
    own, before, after, run_up_to, run_after = (dict.fromkeys(passable, 1.0) for _ in range(5))
    scalings = {node.id: affine for node, affine in graph.affine() if affine.fan_in == 1}
    for node in passable.values():
        sources = passable.keys() & node.sources
        if node.id in scalings:
            least, greatest = _weight_sizes(scalings[node.id])
            own[node.id] = max(1 / least, greatest)
            run_up_to[node.id] = own[node.id] * max((run_up_to[source] for source in sources), default=1.0)
        arriving = (run_up_to[source] if source in barriers else before[source] * own[source] for source in sources)
        before[node.id] = math.prod([max(arriving, default=1.0)] * degrees[node.id])
    for node in reversed(passable.values()):
        run = own[node.id] * run_after[node.id] if node.id in scalings else 1.0
        for source in passable.keys() & node.sources:
            run_after[source] = max(run_after[source], run)
            after[source] = max(after[source], run if source in barriers else after[node.id] * own[node.id])
    return {number: before[number] * after[number] for number in passable}


def _rounded_copy(builder: GraphBuilder, source: int, rounding: Rounding, leak: float = 0.0) -> int:
    """A copy of a node, within this rounding and within the share `leak` of the node's own argument."""
    zeros = np.zeros(builder.sizes[source])
    terms, sources = [Term.diagonal(Reals.of(zeros + 1))], [source]
    if leak:
        terms.append(Term.diagonal(Reals.within(zeros, leak)))
        sources += builder.nodes[source - 1].sources
    return builder.add(
        Affine(tuple(terms), Reals.of(zeros), execution=rounding), *sources, shape=builder.shapes[source]
    )


class Contradiction(RuntimeError):
    """The runtime shows that a proof about it is wrong, so relucid is at fault."""

    def __init__(self, claim: str = "a proof") -> None:
        super().__init__(f"onnxruntime contradicts {claim}, so there is no verdict; please report this fault")


def check_ranges(network: Network, low: Floats, high: Floats, box: tuple[Floats, Floats]) -> None:
    """Raise Contradiction unless the runtime's outputs at the centre of a box are within their proved ranges."""
    if network.replay is None or network.arithmetic == "real":
        return
    with np.errstate(over="ignore"):
        centre = (box[0] / 2 + box[1] / 2).astype(network.element_type)
    if ((box[0] <= centre) & (centre <= box[1])).all():
        outputs = network.replay(centre)
        if ((outputs < low) | (outputs > high)).any():
            raise Contradiction("the ranges of the outputs")


def check_arithmetic(network: Network, arithmetic: str | None) -> None:
    if arithmetic not in (None, "real", "as-written", network.precision, network.element_type):
        raise InputError(f"{arithmetic} arithmetic needs a {arithmetic} model, and this one is {network.precision}")


def in_arithmetic(network: Network, arithmetic: str | None, default: Default, rounds_inputs: bool) -> Network:
    """The network whose bounds cover what a question asks for.

    Args:
        arithmetic: What the caller asked for, if anything.
        rounds_inputs: The runtime may be given an input that was rounded out of the region.
    """
    check_arithmetic(network, arithmetic)
    if network.arithmetic != "real":  # a query's types have settled it
        return network
    if any(each.graph.has_coupled for each in network.executions):
        from relucid.graph.spelling import with_small_operators_spelt

        network = with_small_operators_spelt(network)
    if network.replay is None:
        return network
    if arithmetic is None and default == "real":
        arithmetic = "real"
    if arithmetic == "as-written" and network.runs_quantized:
        plain = network.with_exact_sums or replace(network, optimised=None, uncovered="")
        plain = replace(plain, replay=plain.replay_as_written, replay_as_written=None)
        return replace(as_executed(plain, rounds_inputs), arithmetic=arithmetic)
    if arithmetic == "real" and not network.is_quantized:
        return replace(network, optimised=None, uncovered="")
    if arithmetic or default != "vnnlib 1.0" or network.runs_quantized:
        network = as_executed(network, rounds_inputs)
    return replace(network, is_declared=arithmetic is not None)


def pins_need_rounding(network: Network, arithmetic: str | None, default: Default) -> bool:
    """Whether an input that is pinned to no number of the runtime's type needs an error term of its own.

    A quantized network is always executed. If only sums read its inputs, their spare roundings cover that error.
    """
    if not network.is_quantized:
        return network.replay is not None and (arithmetic or default) not in ("real", "vnnlib 1.0")
    nodes = (node for each in network.executions for node in each.graph.nodes)
    return any(op is None or op.only_moves for op in (node.op.as_affine for node in nodes if INPUT in node.sources))


def rounds_by_default(network: Network) -> bool:
    """Whether bounds cover floating-point rounding that nobody asked them to."""
    return network.arithmetic.startswith("float") and not network.is_declared


def as_executed(network: Network, rounds_inputs: bool = False) -> Network:
    """Bounds on the result hold over the reals, and in the network's coarsest float type for any order of summation.

    With `rounds_inputs`, they also hold when an input is first rounded to the type of the inputs.
    """
    arithmetic = "quantized" if network.runs_quantized else network.precision
    return network.changed(
        lambda each: replace(_with_rounding(each, rounds_inputs), arithmetic=arithmetic, rounds_inputs=rounds_inputs)
    )


def _with_rounding(network: Network, rounds_inputs: bool) -> Network:
    element_type, leeways = network.precision, _leeways(network.graph, network.precision)
    sources = {node.id: node.sources for node in network.graph.nodes}
    terms: dict[int, int] = {}  # of the longest sum that can end in each node

    def rounded(builder: GraphBuilder, node: Node) -> int:
        def rounding(roundings: int, largest_weight: float = 0.0) -> Rounding:
            return _rounding(element_type, roundings + _SPARE_ROUNDINGS, leeways[node.id], largest_weight)

        op = node.op.executed(rounding)
        if affine := op.as_affine:
            # A runtime may fuse an addition into the sum before it, which then runs on through both.
            is_addition = affine.fan_in <= len(affine.terms) + 1
            fused = max(terms.get(source, 0) for source in sources[node.id]) if is_addition else 0
            terms[node.id] = fused + (0 if affine.only_moves else affine.fan_in)
            if not affine.only_moves:
                error = rounding(terms[node.id] + affine.hidden_roundings, _weight_sizes(affine)[1])
                op = replace(affine, execution=affine.execution.and_then(error))
        new = builder.add(op, *node.sources, shape=node.shape)
        afterwards = op.runtime_error(partial(_rounding, element_type))
        return new if afterwards is None else _rounded_copy(builder, new, afterwards, op.runtime_leak)

    def rounded_input(builder: GraphBuilder) -> int:
        return _rounded_copy(builder, INPUT, _rounding(network.element_type, 1))

    return rewritten(network, rounded, rounded_input if rounds_inputs else None)
