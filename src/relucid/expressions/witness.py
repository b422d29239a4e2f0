"""A witness in the terms of the expressions that were asked about."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.core.budget import Budget
from relucid.core.result import Assignment, Witness
from relucid.expressions.arithmetic import as_quantity
from relucid.expressions.program import Program
from relucid.graph.network import Network


class Replayed(NamedTuple):
    """One call of a network: what its file was given, and what it gave."""

    network: Network
    inputs: Array
    outputs: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class NamedWitness(Witness):
    """`inputs` has all the variables in the order of their making, and `outputs` the outputs of all the `calls`.

    `witness["age"]` is the value of a variable, and `witness[expression]` that of any expression of the variables.
    """

    values: dict[str, float]
    calls: tuple[Replayed, ...] = field(repr=False)
    program: Program = field(repr=False)

    @staticmethod
    def of(witness: Witness, program: Program) -> NamedWitness:
        point = witness.inputs.ravel().astype(float)
        values, calls = program.run(point[:, None]), []
        for node in program.graph.nodes:
            if network := program.calls.get(node.id):
                given = values[node.sources[0]].astype(network.element_type if network.replay else float)
                calls.append(Replayed(network, given.reshape(network.input_shape), values[node.id][:, 0]))
        exact = witness.exact_inputs
        declared = {
            name: Assignment(witness.element_type, point[place : place + 1], exact and exact[place : place + 1])
            for place, name in enumerate(program.names)
        }
        named = dict(zip(program.names, point.tolist(), strict=True))
        named |= {program.names[place]: int(point[place]) for place in program.integers}
        outputs = np.concatenate([np.zeros(0), *(call.outputs for call in calls)])
        details = witness.element_type, exact, witness.replays, declared
        return NamedWitness(point, outputs, *details, values=named, calls=tuple(calls), program=program)

    def __getitem__(self, key: Any) -> Floats | float:
        if isinstance(key, str):
            return self.values[key]
        quantity = as_quantity(key, "what is looked up in a witness")
        own = Program.of([quantity], Budget(), self.program.groups)
        found: Floats = own.elements(quantity).read(own.run(self.inputs[:, None])).reshape(quantity.shape)
        return found if quantity.shape else float(found)
