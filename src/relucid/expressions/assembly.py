"""From a program to the one network that the engines search, with each called network's own nodes in its place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from relucid.core.arrays import Indices
from relucid.core.errors import InputError
from relucid.core.rounding import Reals
from relucid.expressions.calls import Invocation
from relucid.expressions.program import Place, Program
from relucid.expressions.quantity import AtMostZero, Quantity
from relucid.expressions.replay import ProgramReplay, ReplayError
from relucid.graph.execution import in_arithmetic
from relucid.graph.graph import INPUT, GraphBuilder, Node
from relucid.graph.joining import in_one_arithmetic, made_of
from relucid.graph.network import Elements, Network
from relucid.graph.rewriting import renamed, rewrite_into
from relucid.graph.spelling import spelt_if_small
from relucid.spec.formula import ONE, Expression, Property, Variable


class Assembly:
    """It gathers the scalars that a question reads. They become Y of its network, whose X is the variables."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._outputs: dict[Place, int] = {}

    def _output(self, place: Place) -> Variable:
        return "Y", self._outputs.setdefault(place, len(self._outputs))

    def _named(self, terms: dict[Place, Fraction], constant: Fraction) -> Expression:
        named = {("X", place[1]) if place[0] == INPUT else self._output(place): w for place, w in sorted(terms.items())}
        return Expression(named, constant)

    def comparison(self, stated: AtMostZero) -> Property:
        left = self._named(*self.program.linear_form(self.program.place(stated.gap, stated.position)))
        return left < 0 if stated.strict else left <= 0

    def objective(self, quantity: Quantity, position: int) -> Expression:
        """One element. It names some output, since the engines take a comparison among inputs for a condition."""
        terms, constant = self.program.linear_form(place := self.program.place(quantity, position))
        if all(node == INPUT for node, _ in terms):
            return Expression({self._output(place): ONE})
        return self._named(terms, constant)

    def places(self, quantity: Quantity) -> Indices:
        """Where in Y each element of a quantity is."""
        return np.array([self._output(self.program.place(quantity, each))[1] for each in range(quantity.size)])

    def network(self, arithmetic: str | None) -> Network:
        """Its called networks are in this arithmetic, or else in their own, and all the rest is over the reals."""
        program = self.program
        _check_whole_arguments(program)
        outputs = Elements(*np.array(list(self._outputs) or [(INPUT, 0)], np.intp).T)
        called = list(dict.fromkeys(program.calls.values()))
        executed = in_one_arithmetic([in_arithmetic(each, arithmetic, "own", rounds_inputs=True) for each in called])
        whole = _inlined(program, outputs, dict(zip(called, executed, strict=True)))
        if any(each.optimised for each in executed):
            others = {own: each.optimised or each for own, each in zip(called, executed, strict=True)}
            whole = replace(whole, optimised=replace(_inlined(program, outputs, others), stands_for_reals=False))
        reduction = next((each.reduction for each in called if each.reduction), None)
        return replace(whole, reduction=reduction, remark=" ".join({each.remark: 0 for each in called if each.remark}))


def _inlined(program: Program, outputs: Elements, executed: Mapping[Network, Network]) -> Network:
    """`executed` has what stands for each network that the program calls."""
    builder, starts = GraphBuilder(program.graph.input_shape), list[int]()

    def inline(builder: GraphBuilder, node: Node) -> int | None:
        if not isinstance(node.op, Invocation):
            return spelt_if_small(builder, node)
        network = executed[node.op.network]
        own = network.variables["Y"]
        starts.append(len(builder.sizes))
        graph = network.graph.part_for(set(own.nodes.tolist()))
        results = renamed(own, rewrite_into(builder, graph, new_input=node.sources[0]))
        first, rows = int(results.nodes[0]), np.arange(len(results))
        if (results.nodes == first).all() and np.array_equal(results.positions, np.arange(builder.sizes[first])):
            return first
        return results.gather(builder, rows, Reals.of(np.zeros(len(rows))))

    new_ids = rewrite_into(builder, program.graph, inline)
    variables = {"X": Elements.of_node(INPUT, program.graph.input_size), "Y": renamed(outputs, new_ids)}

    replays = list[ProgramReplay]()

    def replay_with(members: Sequence[Network]) -> ProgramReplay:
        replays.append(ProgramReplay(program, outputs, dict(zip(executed, members, strict=True))))
        return replays[-1]

    whole = made_of(list(executed.values()), builder.build(), variables, replay_with)
    whole = replace(whole, second_from=starts[-1] if _follows_another(program) else None)
    if whole.replay is None:
        return whole
    return replace(whole, element_type="float64", replay_error=ReplayError(replays, whole))


def _follows_another(program: Program) -> bool:
    """Whether the last call is worth bounding by its difference from an earlier one, whose outputs it does not read."""
    if len(program.calls) < 2:
        return False
    *earlier, (last, network) = program.calls.items()
    needed = program.graph.part_for([last]).sizes
    beside = [other for number, other in earlier if number not in needed]
    is_pair = len(earlier) == len(beside) == 1 and beside[0].graph.input_size == network.graph.input_size
    return is_pair or network in beside


def _check_whole_arguments(program: Program) -> None:
    """An input of an integer type must be given an integer of that type, since no error term covers a cast to it."""
    low, high = program.box.outer
    for node in program.graph.nodes:
        if node.id not in program.calls or not (whole := program.calls[node.id].whole_inputs):
            continue
        for position, least, greatest in zip(whole.positions.tolist(), whole.least, whole.greatest, strict=True):
            terms, constant = program.linear_form((node.sources[0], position))
            is_whole = all(source == INPUT and place in program.integers for source, place in terms)
            if is_whole and all(each.denominator == 1 for each in (constant, *terms.values())):
                ends = [sorted(w * Fraction(end[place]) for end in (low, high)) for (_, place), w in terms.items()]
                if (
                    least <= constant + sum(end[0] for end in ends)
                    and constant + sum(end[1] for end in ends) <= greatest
                ):
                    continue
            raise InputError(
                f"input {position} of a network takes whole numbers from {least:g} to {greatest:g}; give it such a"
                " number, or integer variables that stay in that range"
            )
