"""Simulated annealing on a quantized network's inputs. It finds witnesses, and proves nothing.

A gradient sees no rounding, yet inputs can be chosen so that thousands of roundings all go one way, and that can move
an output further than the slopes do. So each move is followed exactly through the first layers, and the rest of the
network counts by its gradient, which is renewed between rounds of moves.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.graph.graph import INPUT
from relucid.kernels.annealing import AnnealingScratch, Moves, anneal, load_kernel
from relucid.kernels.cache import announcing
from relucid.search import heuristics
from relucid.search.attack.first_layers import FirstLayers
from relucid.search.attack.objective import Objective
from relucid.search.context import Context

_BYTES_PER_LINK = 100  # while the links are being listed
_MULTIPLES_OF_A_STRIDE = np.array([-2, -1, 1, 2], np.float32)


class Annealer:
    """Runs that take the depths in turn, and grow longer. It has no `depths` if the graph does not suit it."""

    def __init__(self, context: Context, objective: Objective) -> None:
        self._context, self._objective, problem = context, objective, context.problem
        room = int(context.budget.memory * heuristics.ATTACK_MEMORY_SHARE / _BYTES_PER_LINK)
        depths = FirstLayers.of_each_depth(problem.graph, min(heuristics.MOST_ANNEALING_LINKS, room))
        self.depths = depths[: heuristics.MOST_ANNEALING_DEPTH]
        self._box, self._free = np.array(problem.box.outer, np.float32), np.array(problem.free_inputs, np.int32)
        widths = self._box[1] - self._box[0]
        self._strides = np.ones_like(widths) if problem.decoding else heuristics.ANNEALING_STRIDE * widths
        self._random = np.random.default_rng(0)
        self._runs, self._rounds = 0, float(heuristics.FIRST_ANNEALING_ROUNDS)

    def run(self, start: Floats) -> Iterator[tuple[Array, Array]]:
        """The point, as [input, 1], and its margins, as [margin, 1], after each round of moves."""
        with announcing(self._context.query.on_compile):
            load_kernel()
        layers, rounds = self.depths[self._runs % len(self.depths)], int(self._rounds)
        self._runs += 1
        self._rounds = min(heuristics.ANNEALING_GROWTH * self._rounds, heuristics.MOST_ANNEALING_ROUNDS)
        if self._context.problem.decoding:
            start = np.rint(start)
        return self._cooling(layers, start.astype(np.float32).clip(*self._box), rounds)

    def _cooling(self, layers: FirstLayers, start: Array, rounds: int) -> Iterator[tuple[Array, Array]]:
        graph, scratch = layers.graph, AnnealingScratch.of(layers.units)
        values, most_work = graph.evaluate(start[:, None]), max(heuristics.LEAST_ANNEALING_WORK, graph.products)
        tables = layers.tables(np.column_stack([start, *self._box]))
        costs = np.zeros(len(layers.units.layers), np.float32)
        mean_effect, done = 0.0, 0  # of the last round's moves on the cost; the moves so far
        for remaining in np.linspace(1, 0, rounds).tolist():
            weights = self._objective.weights(values[graph.last], heuristics.GOAL_WARMTH * remaining)
            costs += (1 - heuristics.MOMENTUM) * (layers.costs(values, weights) - costs)
            moves = self._moves(done, heuristics.ANNEALING_TEMPERATURE * mean_effect * remaining)
            arguments = layers.arguments(values)
            tried, effects = anneal(layers.units, tables, arguments, costs, self._box, moves, most_work, scratch)
            mean_effect, done = effects / tried, done + tried
            self._context.count("annealing moves", tried)
            values = graph.evaluate(arguments[: graph.input_size, None])
            yield values[INPUT], values[graph.last]

    def _moves(self, done: int, temperature: float) -> Moves:
        """A round's moves, which take the free inputs in turn, with the allowances of Metropolis's rule."""
        count = heuristics.ANNEALING_MOVES
        inputs = self._free[np.arange(done, done + count) % len(self._free)]
        shifts = self._strides[inputs] * self._random.choice(_MULTIPLES_OF_A_STRIDE, count)
        return Moves(inputs, shifts, temperature * self._random.standard_exponential(count, np.float32))
