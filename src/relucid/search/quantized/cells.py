"""Bisection for a float network beside a quantized one, along the steps of the input's quantizer.

In one *cell*, the inputs with the same codes, the quantized network is constant. So in a small box it is run on every
cell, and only the float network needs bounds. Cells that this leaves open go to `branch`. Sound and complete.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.core.arrays import Floats
from relucid.core.rounding import lower_or_unknown
from relucid.graph.graph import INPUT, Node
from relucid.graph.input_codes import scalings_before
from relucid.graph.intervals import enclosures, propagate
from relucid.ops.operator import Interval
from relucid.search import heuristics
from relucid.search.bisect.halving import Halving
from relucid.search.branch.engine import branch
from relucid.search.context import Context, Search
from relucid.search.enumeration import every_code, is_small
from relucid.search.quantized.codes import code_halves, over_codes
from relucid.search.schedule import Runner, first_of
from relucid.search.tree import Division, Expansion, OpenPart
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
        quantizer = next((node for node in graph.nodes if node.op.as_quantizer), None)
        if quantizer is None:  # its steps are comparisons or casts
            return None
        reached, stepped = {quantizer.id}, []
        for node in graph.nodes[:-1]:
            if reached.issuperset(node.sources):
                reached.add(node.id)
                stepped.append(node)
            elif node is not quantizer and (node.op.as_quantizer or reached.intersection(node.sources)):
                return None
        if not (scalings := scalings_before(quantizer, {node.id: node for node in graph.nodes})):
            return None
        blur = np.zeros(graph.input_size)
        for node in scalings:
            assert node.op.as_affine
            blur = node.op.as_affine.spread([blur[:, None]])[:, 0] + 2 * context.rough_bounds.noise[node.id]
        return _Cells(context, quantizer, decoding_of(scalings, context.centre), blur, stepped)

    @property
    def codes(self) -> tuple[Floats, Floats]:
        return self.context.rough_bounds.low[self.quantizer.id], self.context.rough_bounds.high[self.quantizer.id]

    def inputs(self, first: Floats, last: Floats, reach: Floats | float) -> tuple[Floats, Floats]:
        """The boxes of inputs, as [input, box], within `reach` steps of the codes from `first` to `last`, [code, box].

        The least and the greatest code also take in every input beyond them.
        """
        (least, greatest), decoding = self.codes, self.decoding
        ends = np.where(least < first.T, first.T - reach, -np.inf), np.where(greatest > last.T, last.T + reach, np.inf)
        below, above = np.sort((np.array(ends) - decoding.offsets) / decoding.slopes, axis=0)
        box = self.context.problem.box.outer
        low, high = (np.tile(end, (len(below), 1)) for end in box)
        low[:, decoding.inputs], high[:, decoding.inputs] = below, above
        return np.clip(low, *box).T, np.clip(high, *box).T

    def part(self, first: Floats, last: Floats) -> Context:
        """The part of the region in which the quantizer gives codes from `first` to `last`."""
        low, high = (end[:, 0] for end in self.inputs(first[:, None], last[:, None], 0.5 + self.blur))
        part, graph, (argument,) = self.context.within(low, high), self.context.problem.graph, self.quantizer.sources
        known, op = propagate(graph, low, high), self.quantizer.op.as_quantizer
        assert op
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

    def expand(self, box: OpenPart[Interval]) -> Expansion[Interval]:
        context, (first, last) = self.context, box.item
        context.count("boxes")
        part, is_one_cell = self.part(first, last), np.array_equal(first, last)
        if part.bounds.is_empty or context.refutes(part.bounds):
            return None
        bound = context.least_value(part.bounds)
        if is_small(context, first, last):
            codes = every_code(first, last)
            context.count("codes run", len(codes.T))
            least = self.least_values(part.bounds, codes)
            if not len((open_codes := codes[:, ~(least > context.level)]).T):
                return None
            bound = max(bound, float(least.min()))
            first, last = open_codes.min(axis=1), open_codes.max(axis=1)
        if is_one_cell:
            if not (part.problem.box.is_empty or max(box.bound, bound) > context.level):
                yield from branch(part)
            return None
        if np.array_equal(first, last):  # the one cell that is left is bounded afresh
            return Division([(first, last)], bound)
        return Division(code_halves(first, last, last - first), bound)


def cell_search(context: Context) -> Search:
    cells = None if context.judge.network.second_from is None else _Cells.of(context)
    if cells:
        yield from over_codes(context, cells.codes, cells.expand, cells.quantizer)
    elif context.judge.network.is_quantized or context.problem.ball:
        yield from branch(context)
    else:
        # Halving soon leaves few jumps in each box, but some box always lies across one, and only phases settle that.
        yield from first_of([Runner(Halving(context).search()), Runner(branch(context))])
