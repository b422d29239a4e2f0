"""Bisection for a float network beside a quantized one, along the steps of the input's quantizer.

In one *cell*, the inputs with the same codes, the quantized network is constant. So in a small box it is run on every
cell, and only the float network needs bounds. Cells that this leaves open go to `branch`. Sound and complete.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.core.arrays import Floats
from relucid.core.errors import Undecided
from relucid.core.rounding import lower_or_unknown
from relucid.graph.graph import INPUT, Node
from relucid.graph.intervals import enclosures, propagate
from relucid.ops import Affine, Staircase
from relucid.search import heuristics
from relucid.search.branch.engine import branch
from relucid.search.context import Context, Doubt, Search
from relucid.search.quantized.codes import CodeQueue, code_halves, every_code, is_small
from relucid.spec.lattice import decoding_of
from relucid.spec.problem import Decoding


@dataclass(frozen=True, eq=False)
class _Cells:
    context: Context
    quantizer: Node
    decoding: Decoding
    blur: Floats  # in steps: more than rounding can move the quantizer's argument
    stepped: list[Node]  # what depends on the quantizer, but for the margins

    @staticmethod
    def of(context: Context) -> _Cells | None:
        """None unless every quantizer but the first sees the inputs only through that one, and it sees them singly."""
        graph = context.problem.graph
        nodes = {node.id: node for node in graph.nodes}
        path = [node for node in graph.nodes if isinstance(node.op, Staircase)][:1]
        if not path:  # its steps are comparisons or casts
            return None
        while (source := path[0].sources[0]) != INPUT:
            path.insert(0, nodes[source])
        *scalings, quantizer = path
        reached, stepped = {quantizer.id}, []
        for node in graph.nodes[:-1]:
            if reached.issuperset(node.sources):
                reached.add(node.id)
                stepped.append(node)
            elif node is not quantizer and (isinstance(node.op, Staircase) or reached.intersection(node.sources)):
                return None
        is_diagonal = all(isinstance(node.op, Affine) and node.op.fan_in == len(node.sources) == 1 for node in scalings)
        if not (scalings and is_diagonal and (decoding := decoding_of(scalings, context.centre))):
            return None
        blur = np.zeros(graph.input_size)
        for node in scalings:
            assert isinstance(node.op, Affine)
            blur = node.op.spread([blur[:, None]])[:, 0] + 2 * context.rough_bounds.noise[node.id]
        return _Cells(context, quantizer, decoding, blur, stepped)

    @property
    def codes(self) -> tuple[Floats, Floats]:
        return self.context.rough_bounds.low[self.quantizer.id], self.context.rough_bounds.high[self.quantizer.id]

    def inputs(self, first: Floats, last: Floats, reach: Floats | float) -> tuple[Floats, Floats]:
        """For each column, the box of inputs within `reach` steps of these codes. The outermost codes have no end."""
        (least, greatest), decoding = self.codes, self.decoding
        ends = np.where(least < first.T, first.T - reach, -np.inf), np.where(greatest > last.T, last.T + reach, np.inf)
        below, above = np.sort((np.array(ends) - decoding.offsets) / decoding.slopes, axis=0)
        box = self.context.problem.box.outer
        low, high = (np.tile(end, (len(below), 1)) for end in box)
        low[:, decoding.inputs], high[:, decoding.inputs] = below, above
        return np.clip(low, *box).T, np.clip(high, *box).T

    def part(self, first: Floats, last: Floats) -> Context:
        """The runs of the networks in which the quantizer gives these codes."""
        low, high = (end[:, 0] for end in self.inputs(first[:, None], last[:, None], 0.5 + self.blur))
        part, graph, (argument,) = self.context.within(low, high), self.context.problem.graph, self.quantizer.sources
        known, op = propagate(graph, low, high), self.quantizer.op
        assert isinstance(op, Staircase)
        phases = ((end - op.least).astype(np.intp) for end in (first, last))
        known.low[argument], known.high[argument] = op.between(known.low[argument], known.high[argument], *phases)
        return part.with_bounds(part.bounds_within(known))

    def least_values(self, bounds: Bounds, codes: Floats) -> Floats:
        """For each cell in the box of `bounds`, a lower bound on the goal. The most promising cells are tried."""
        graph, goal = bounds.graph, self.context.problem.goal
        values = enclosures(self.stepped, {self.quantizer.id: (codes, codes)}, self.context.rough_bounds.noise)
        parts, constant = bounds.steps[graph.last].pull(np.eye(graph.sizes[graph.last]))
        margins, slopes = constant[:, None], np.zeros((graph.input_size, len(constant)))
        for source, part in zip(graph.nodes[-1].sources, parts, strict=True):
            if source in values:
                margins = margins + part.clip(min=0).T @ values[source][0] + part.clip(max=0).T @ values[source][1]
            else:
                own, offset = bounds.linear_bound(source, part)
                margins, slopes = margins + offset[:, None], slopes + own
        low, high = self.inputs(codes, codes, 0.5 + self.blur)
        radius = high / 2 - low / 2 + 4 * graph.gamma * bounds.magnitude(INPUT)[:, None]
        margins = lower_or_unknown(margins + slopes.T @ (low / 2 + high / 2) - np.abs(slopes.T) @ radius)
        least = goal.value(margins)
        best = least.argsort()[: heuristics.MOST_CELLS_TRIED]
        deciding = np.abs(margins[:, best] - least[best]).argmin(axis=0)
        for reach in heuristics.INSIDE_A_STEP:
            corners = np.where(slopes[:, deciding] > 0, *self.inputs(codes[:, best], codes[:, best], reach))
            attained = goal.value(self.context.margins_at(corners))
            if attained.min() <= self.context.query.aim:
                self.context.offer(corners[:, attained.argmin()])
        return least


def cell_search(context: Context) -> Search:
    cells = None if context.judge.network.second_from is None else _Cells.of(context)
    if cells is None:
        yield from branch(context)
        return
    queue, settled, doubt = CodeQueue(*cells.codes, context.budget), 0.0, Doubt()
    while queue:
        bound, share, first, last = queue.take()
        context.count("boxes")
        if not bound > context.level:
            part = cells.part(first, last)
            bound = math.inf if part.bounds.is_empty else max(bound, context.least_value(part.bounds))
        is_one_cell = np.array_equal(first, last)
        if not bound > context.level and is_small(context, first, last):
            codes = every_code(first, last)
            context.count("codes run", len(codes.T))
            least = cells.least_values(part.bounds, codes)
            bound = max(bound, float(least.min()))
            if not bound > context.level:
                first, last = (pick(codes[:, ~(least > context.level)], axis=1) for pick in (np.min, np.max))
        if not bound > context.level and not is_one_cell:
            halves = [(first, last)] if np.array_equal(first, last) else code_halves(first, last, last - first)
            for half in halves:
                queue.put(bound, share / len(halves), *half)
        else:
            try:
                for _ in () if bound > context.level or part.problem.box.is_empty else branch(part):
                    yield None
            except Undecided as error:
                doubt.note(error)
            settled += share
        yield doubt.report(settled, queue.least)
    doubt.conclude()
