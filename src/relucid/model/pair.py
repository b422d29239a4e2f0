"""Two networks on one input as a single network, and the ways in which they can disagree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from relucid.basics.arrays import Array
from relucid.basics.errors import InputError, Undecided
from relucid.basics.rounding import Reals, Rounding
from relucid.model.execution import as_executed
from relucid.model.formula import FALSE, Expression, Property, Y, all_of, any_of
from relucid.model.graph import INPUT, GraphBuilder, Node
from relucid.model.network import Elements, Network
from relucid.ops import Affine, Operator, Staircase

MOST_CLASSES = 200  # the property has a comparison for every two
_MOST_EXACT_CONSTANTS = 2**15  # that are worth comparing as fractions


def _equal(a: Any, b: Any, by_value: bool) -> bool:
    """Whether two operators are the same. Unless `by_value`, constants that were rounded must be so exactly."""
    if type(a) is not type(b):
        return False
    if isinstance(a, Reals):
        if not np.array_equal(a.value, b.value) or by_value or (a.error is None and b.error is None):
            return np.array_equal(a.value, b.value)
        try:
            return a.value.size <= _MOST_EXACT_CONSTANTS and np.array_equal(a.exact, b.exact)
        except Undecided:
            return False
    if is_dataclass(a):
        return all(_equal(getattr(a, each.name), getattr(b, each.name), by_value) for each in fields(a))
    if isinstance(a, tuple):
        return len(a) == len(b) and all(_equal(x, y, by_value) for x, y in zip(a, b, strict=True))
    return np.array_equal(a, b)


def _has_one_result(op: Operator) -> bool:
    """Two models may round one operator differently, for instance if only one of them has it fused with the next."""
    return op.execution == Rounding() if isinstance(op, Affine) else not isinstance(op, Staircase)


def _replay_both(networks: Sequence[Network]) -> Callable[[Array], Array]:
    return lambda point: np.concatenate([network.run(point) for network in networks])


def paired(first: Network, second: Network, is_one_file: bool = False) -> Network:
    """Y is the first network's outputs and then the second's. Nodes that compute the same in both are shared."""
    for what, name in (("inputs", "X"), ("outputs", "Y")):
        if (count := len(first.variables[name])) != (other := len(second.variables[name])):
            raise InputError(f"the networks differ in their number of {what}: {count} and {other}")
    builder, readers = GraphBuilder(first.graph.input_size), defaultdict[tuple[int, ...], list[Node]](list)

    def add(network: Network) -> dict[str, Elements]:
        renamed = np.full(max(network.graph.sizes) + 1, INPUT, np.intp)
        for node in network.graph.nodes:
            sources = tuple(renamed[list(node.sources)].tolist())
            candidates = readers[sources] if is_one_file or _has_one_result(node.op) else []
            same = next((each.id for each in candidates if _equal(each.op, node.op, is_one_file)), None)
            renamed[node.id] = same or builder.add(node.op, *sources)
        return {name: Elements(renamed[each.nodes], each.positions) for name, each in network.variables.items()}

    networks, is_quantized = [first, second], first.is_quantized or second.is_quantized
    if is_quantized:  # an answer about a quantized network speaks of the runtime, so it must for the other too
        networks = [as_executed(each, True) if each.replay and each.arithmetic == "real" else each for each in networks]
    # A quantizer can follow a continuous unit, but not lead it.
    order = -1 if first.is_quantized else 1
    leader, follower = networks[::order]
    halves, second_from = [add(leader)], len(builder.sizes)
    for node in builder.nodes:
        readers[node.sources].append(node)
    halves = [*halves, add(follower)][::order]
    variables = {"X": halves[0]["X"], "Y": Elements.concatenate([half["Y"] for half in halves])}
    if any("scores" in half for half in halves):
        variables["scores"] = Elements.concatenate([half.get("scores", half["Y"]) for half in halves])
    # The input of a witness must suit both, so it has the coarser type.
    element_type = min(first.element_type, second.element_type, key=["float32", "float64", "real"].index)
    as_written = [replace(each, replay=each.replay_as_written or each.replay) for each in networks]
    return Network(
        builder.build(),
        variables,
        first.input_shape,
        (2, len(first.variables["Y"])),
        element_type,
        _replay_both(networks) if first.replay or second.replay else None,
        "quantized" if is_quantized else first.arithmetic,
        second_from=second_from,
        replay_as_written=_replay_both(as_written) if is_quantized else None,
        caveat=first.caveat + second.caveat * (second.caveat != first.caveat),
    )


def without_scores(pair: Network) -> Network:
    """Scores stand for the order of one network's outputs, and say nothing about an order between the two."""
    return replace(pair, variables={name: pair.variables[name] for name in ("X", "Y")})


def differences(pair: Network) -> list[Expression]:
    """Each output of the first network minus that of the second. Where they are one scalar, that is plain zero."""
    outputs, count = pair.variables["Y"], pair.output_shape[1]
    is_shared = np.all([np.equal(*np.split(part, 2)) for part in (outputs.nodes, outputs.positions)], axis=0)
    return [Expression({}) if is_shared[i] else Y[i] - Y[count + i] for i in range(count)]


def is_one_network(pair: Network) -> bool:
    return not any(difference.terms for difference in differences(pair))


def apart(pair: Network, tolerance: Fraction) -> Property:
    """Some output differs by more than `tolerance`."""
    return any_of(sign * difference > tolerance for difference in differences(pair) for sign in (1, -1))


def disagree(pair: Network) -> Property:
    """The top classes differ. Of classes that tie, the first is on top, as with argmax."""
    count, gaps = pair.output_shape[1], differences(pair)
    if not 2 <= count <= MOST_CLASSES:
        raise InputError(f"comparing top classes needs 2 to {MOST_CLASSES} outputs, and the networks have {count}")
    if is_one_network(pair):
        return FALSE

    def beats(winner: int, loser: int, start: int) -> Property:
        lead = Y[start + winner] - Y[start + loser]
        return lead >= 0 if winner < loser else lead > 0

    def upsets(top: int) -> Iterator[Property]:
        for rival in range(count):
            if rival != top:
                # This follows from the two leads, but differences have tighter bounds. Softmax would hide the scores.
                shift = [] if "scores" in pair.variables else [gaps[top] - gaps[rival] > 0]
                yield all_of([beats(rival, top, count), *shift])

    return any_of(
        all_of([*(beats(top, rival, 0) for rival in range(count) if rival != top), any_of(upsets(top))])
        for top in range(count)
    )
