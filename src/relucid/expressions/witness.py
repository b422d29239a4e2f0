"""A witness in the terms of the expressions that were asked about."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.core.budget import Budget
from relucid.core.result import Assignment, Witness
from relucid.expressions.arithmetic import as_quantity
from relucid.expressions.program import Program
from relucid.graph.network import Network
from relucid.search.judging.runtime import AS_WRITTEN


class Replayed(NamedTuple):
    """One call of a network: what its file was given, and what it gave."""

    network: Network
    inputs: Array
    outputs: Array


def _stand_ins(program: Program, witness: Witness, is_as_written: bool) -> dict[Network, Network]:
    """Each network as it must be run to show the witness. One that holds over the reals alone needs no runtime."""

    def stand_in(network: Network) -> Network:
        if witness.exact_inputs:
            return replace(network, replay=None)
        if not is_as_written:
            return network
        plain = (network.with_exact_sums if not witness.replays else None) or network
        return replace(network, replay=plain.replay_as_written or plain.replay)

    return {network: stand_in(network) for network in set(program.calls.values())}


@dataclass(frozen=True, eq=False, kw_only=True)
class NamedWitness(Witness):
    """The `Witness` of `prove`, `maximize` or `minimize`. `values` has each variable by name.

    `inputs` has all the variables in the order in which they were made, and `outputs` the outputs of all the `calls`.

    `witness["age"]` is the value of a variable, and `witness[expression]` that of any expression of the variables.
    """

    values: dict[str, float]
    calls: tuple[Replayed, ...] = field(repr=False)
    program: Program = field(repr=False)
    is_as_written: bool = field(default=False, repr=False)  # quantized networks are run with no fused kernels

    @staticmethod
    def of(witness: Witness, program: Program, arithmetic: str) -> NamedWitness:
        point = witness.inputs.ravel().astype(float)
        is_as_written = arithmetic == "as-written" or witness.replays == (AS_WRITTEN,)
        values, calls = program.run(point[:, None], _stand_ins(program, witness, is_as_written)), []
        for node in program.graph.nodes:
            if network := program.calls.get(node.id):
                given = network.as_given(values[node.sources[0]][:, 0])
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
        return NamedWitness(
            point, outputs, *details, values=named, calls=tuple(calls), program=program, is_as_written=is_as_written
        )

    def __getitem__(self, key: Any) -> Floats | float:
        if isinstance(key, str):
            return self.values[key]
        quantity = as_quantity(key, "what is looked up in a witness")
        own = Program.of([quantity], Budget(), self.program.groups)
        values = own.run(self.inputs[:, None], _stand_ins(own, self, self.is_as_written))
        found: Floats = own.elements(quantity).read(values).reshape(quantity.shape)
        return found if quantity.shape else float(found)
