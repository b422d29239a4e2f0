"""`branch` on a network whose open units are a single layer of ReLUs. `kernels/shallow.py` has the method."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from relucid.bounding.device import Device
from relucid.bounding.folding import FoldedNetwork, Layer
from relucid.bounding.open_units import OpenActivations
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.rounding import TINY, gamma
from relucid.kernels import shallow
from relucid.kernels.cache import announcing
from relucid.kernels.shallow import HIGH, LOW, MULTIPLIER, Pacing, ShallowMargin, ShallowScratch, ShallowStack
from relucid.search import heuristics
from relucid.search.conjunctions import Conjunction
from relucid.search.context import Search
from relucid.search.proofs.shallow_trees import ShallowNotes
from relucid.search.tree import Tally, drive


def _on_inputs(folded: FoldedNetwork, layers: list[Layer], weights: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """Columns of `weights` on the last layer's sums, in terms of the inputs' variables and the open units' outputs.

    This gives the coefficients on those two, the constants, and the errors.
    """
    pending, on_units = {len(layers): weights}, np.zeros((0, weights.shape[1]))
    constants, errors = np.zeros(weights.shape[1]), np.full(weights.shape[1], folded.underflow)
    for number in range(len(layers), 0, -1):
        layer = layers[number - 1]
        own = pending.pop(number) if number in pending else np.zeros((len(layer.bias), weights.shape[1]))
        if layer.units and number < len(layers):
            on_units = own[: len(layer.units.positions)].copy()
            own[: len(on_units)] = 0
        blocks, bias, error = layer.on(Device(), "float64")
        constants, errors = constants + bias @ own, errors + error @ np.abs(own)
        for source, _, transpose in blocks:
            pending[source] = pending.get(source, 0) + transpose @ own
    return pending.get(0, np.zeros((len(folded.inputs.free), weights.shape[1]))), on_units, constants, errors


def _margin_of(folded: FoldedNetwork, required: Indices, depth: int) -> tuple[ShallowMargin, Indices]:
    """The margin, and the order in which it has the open units. Those are in the last of the first `depth` layers."""
    layer, last = folded.layers[depth - 1], folded.reading(folded.bounds.graph.last, required)
    assert isinstance(layer.units, OpenActivations)
    linear, outer, constant, loss = (
        each[..., 0] for each in _on_inputs(folded, [*folded.layers, last], np.ones((1, 1)))
    )
    order = np.argsort(outer, kind="stable")
    weights, _, bias, error = _on_inputs(folded, folded.layers[:depth], np.eye(len(layer.bias), len(order))[:, order])
    rounding = gamma(2 * (len(order) + len(linear)))
    reach = np.abs(weights).sum(axis=0) + np.abs(bias) + np.maximum(-layer.units.low, layer.units.high)[order]
    size = abs(constant) + loss + np.abs(linear).sum() + np.abs(outer[order]) @ reach
    margin = ShallowMargin(
        np.ascontiguousarray(weights.T),
        np.ascontiguousarray(weights),
        bias,
        (error + rounding * reach) * (1 + rounding) + TINY,
        outer[order],
        np.ascontiguousarray(linear),
        float(constant - loss - rounding * size - TINY),
        int((outer < 0).sum()),
        rounding,
    )
    return margin, order


def _pacing_for(margin: ShallowMargin) -> Pacing:
    """The steps are as long as Chambolle and Pock's method allows, and do not depend on the scale of any unit."""
    lengths = np.linalg.norm(margin.weights, axis=1) + TINY**0.25
    gradient = float(np.linalg.norm(margin.outer * lengths)) + TINY**0.25
    stretch = float(np.linalg.norm(np.nan_to_num(margin.weights / lengths[:, None]), 2)) ** 2 + 1
    return Pacing(
        heuristics.SHALLOW_ROUNDS,
        heuristics.SHALLOW_LEAF_ROUNDS,
        heuristics.SHALLOW_STEPS,
        heuristics.SHALLOW_PRICES,
        heuristics.SHALLOW_INPUT_STEP / gradient,
        heuristics.SHALLOW_UNIT_STEP * gradient / (stretch * lengths**2),
        heuristics.SHALLOW_FIRST_PRICE * np.abs(margin.weights).sum(axis=1),
    )


class _ShallowTree:
    """The open parts for `tree.drive`. `by_lps` searches a leaf, given its phases and its bound."""

    def __init__(
        self,
        folded: FoldedNetwork,
        conjunction: Conjunction,
        by_lps: Callable[[Conjunction, dict[int, Mask], float], Search],
    ) -> None:
        self._folded, self._conjunction, self._by_lps, self.tally = folded, conjunction, by_lps, Tally()
        ((depth, units),) = ((number, each.units) for number, each in enumerate(folded.layers, 1) if each.units)
        assert isinstance(units, OpenActivations)
        margin, order = _margin_of(folded, conjunction.required[:1], depth)
        logged = 2 * heuristics.SHALLOW_LEAF_ROUNDS if conjunction.notes else 0
        self._margin, self._pacing, self._scratch = margin, _pacing_for(margin), ShallowScratch.of(margin, logged)
        self._units, self._positions = units, units.positions[order]
        self.notes = ShallowNotes(units.node, self._positions, margin.concave)
        room, (count, inputs) = margin.concave + 2, margin.weights.shape
        self._stack = ShallowStack(np.zeros((room, 3, count)), np.zeros((room, inputs)), np.ones(room), np.zeros(room))
        self._stack.units[0, [LOW, HIGH, MULTIPLIER]] = units.low[order], units.high[order], margin.outer / 2
        self._stack.bounds[0], self._count = -math.inf, 1

    @property
    def is_empty(self) -> bool:
        return not self._count

    @property
    def least_bound(self) -> float:
        return float(self._stack.bounds[: self._count].min(initial=math.inf))

    def advance(self) -> Search:
        context, stack = self._conjunction.context, self._stack
        turn = heuristics.SHALLOW_TURN_WEIGHTS // self._margin.weights.size + 1
        self._count, visited, settled, is_leaf = shallow.explore_shallow(
            self._margin, self._pacing, stack, self._count, float(context.level), turn, self._scratch
        )
        self.tally.settled += settled
        if notes := self._conjunction.notes:
            (logged,) = self._scratch.logged
            self.notes.values.append(np.where(np.isfinite(rounds := self._scratch.rounds[:logged]), rounds, 0))
            self.notes.events += self._scratch.events[:logged].tolist()
            notes.region.journal.charge(self.notes.values[-1])
        context.count("shallow subproblems", visited)
        point = self._folded.inputs.point(self._scratch.best_point)
        self._conjunction.offer(point[:, None])
        context.seeds.append(point)
        if is_leaf:
            self._count = top = self._count - 1
            search = self._by_lps(self._conjunction, self._phases(stack.units[top]), float(stack.bounds[top]))
            yield from self.tally.follow(search, float(stack.shares[top]), -math.inf, self.least_bound)

    def _phases(self, units: Floats) -> dict[int, Mask]:
        """Those that a node's intervals leave."""
        root, node = self._folded.bounds.phases, self._units.node
        table = root[node].copy()
        table[self._positions] = self._units.op.phases(units[LOW], units[HIGH])
        return root | {node: table}


def shallow_search(
    folded: FoldedNetwork, conjunction: Conjunction, by_lps: Callable[[Conjunction, dict[int, Mask], float], Search]
) -> Search:
    with announcing(conjunction.context.query.on_compile):
        shallow.load_kernel()
    yield from drive(tree := _ShallowTree(folded, conjunction, by_lps))
    if conjunction.notes:
        conjunction.notes.shallow = tree.notes
