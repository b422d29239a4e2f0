"""A program at single points, with each call of a network made on the user's own file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from relucid.bounding.carried_zonotopes import enclosure_of_last
from relucid.core.arrays import Array, Floats
from relucid.core.rounding import gamma
from relucid.expressions.program import Program
from relucid.graph.graph import INPUT, Node
from relucid.graph.intervals import Intervals
from relucid.graph.loops import ForwardOrder, as_loop
from relucid.graph.network import Elements, Network

_CLOSE_ENOUGH = 2.0**-24  # a relative error that no bound on a float32 network would improve


@dataclass(frozen=True, eq=False)
class ProgramReplay:
    """Some scalars of a program in float64. `stand_ins` has what runs for each network that it calls."""

    program: Program
    outputs: Elements
    stand_ins: Mapping[Network, Network]

    def __call__(self, point: Array) -> Floats:
        return self.outputs.read(self.program.run(point[:, None], self.stand_ins))[:, 0]

    @np.errstate(all="ignore")
    def enclosed(self, point: Array) -> tuple[Floats, Floats]:
        """The scalars, and how far each can be from its real value, given what the files gave.

        What a file gave counts only if it was given the right argument. Behind a jump, float64 may be far from that.
        """
        program, outputs = self.program, self.outputs
        values = program.run(point[:, None], self.stand_ins)
        intervals = Intervals(program.graph, {INPUT: values[INPUT][:, 0]}, {INPUT: values[INPUT][:, 0]})

        def has_right_argument(call: Node) -> bool:
            given = values[call.sources[0]][:, 0]
            return _is_close(given, _reach_from(given, *intervals.of(call.sources[0])))

        for node in program.graph.part_for(set(outputs.nodes.tolist())).nodes:
            if node.id in program.calls and program.calls[node.id].replay and has_right_argument(node):
                intervals.low[node.id] = intervals.high[node.id] = values[node.id][:, 0]
            else:
                intervals.extend(node)
        middle = outputs.read(values)[:, 0]
        return middle, _reach_from(middle, outputs.read(intervals.low), outputs.read(intervals.high))


def _reach_from(middle: Floats, low: Floats, high: Floats) -> Floats:
    return np.maximum(high - middle, middle - low) * (1 + gamma(0))


def _is_close(values: Floats, errors: Floats) -> bool:
    return bool((errors <= _CLOSE_ENOUGH * (1 + np.abs(values))).all())


@dataclass(frozen=True, eq=False)
class ReplayError:
    """A bound on the error of each output, in any of these replays of the network that a program has become."""

    replays: list[ProgramReplay]
    network: Network

    @cached_property
    def _loop(self) -> ForwardOrder | None:
        return as_loop(self.network.reading(self.network.variables["Y"]))

    def __call__(self, point: Array) -> Floats:
        return np.max([self._error_of(replay, point) for replay in self.replays], axis=0)

    def _error_of(self, replay: ProgramReplay, point: Array) -> Floats:
        middle, errors = replay.enclosed(point)
        if _is_close(middle, errors) or not self._loop or self.network.runs_quantized:
            return errors
        # Intervals swell along a loop, since they do not see its feedback. Bounds on all executions do.
        return np.fmin(errors, _reach_from(middle, *enclosure_of_last(self._loop, point, point)))
