"""Decide a region of a network by way of a reduced copy, which is quicker to search.

A witness for the copy counts if it replays on the original. A proof counts if it has room to spare for the difference
between the two, and that difference is proved as well.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial

import numpy as np

from relucid.bounding.twins import samples
from relucid.core.arrays import Floats
from relucid.core.errors import Undecided
from relucid.core.result import Result, Verdict, Witness
from relucid.graph.network import Network
from relucid.search import heuristics
from relucid.search.context import Context, Query, Search
from relucid.search.runtime_check import checked
from relucid.search.schedule import Runner, first_of
from relucid.search.solve import Decision
from relucid.search.witness import Found
from relucid.spec.formula import Comparison, Junction, Property, all_of, any_of, join
from relucid.spec.problem import Problem
from relucid.spec.regions import Region, without_outputs


def _mapped(formula: Property, change: Callable[[Comparison], Property]) -> Property:
    """The formula with each comparison that names an output changed."""
    if isinstance(formula, Junction):
        return join(formula.needs_all, (_mapped(part, change) for part in formula.parts))
    assert isinstance(formula, Comparison)
    return formula if formula.on_inputs else change(formula)


@dataclass(eq=False)
class ViaReduced(Decision):
    reduced: Network
    pair: Network  # the original, then the reduced network
    _routes: Counter[str] = field(default_factory=Counter, init=False)  # how the regions were settled

    def _suits_batches(self, regions: list[Region], query: Query) -> bool:
        return False

    def search_of(self, region: Region, query: Query) -> Search:
        if region.integers or region.unbounded:
            return super().search_of(region, query)
        context = Context.of(self.network, region, query)
        direct = Runner(
            super().search_of(region, query), delay=min(heuristics.REDUCED_HEAD_START, query.budget.remaining / 4)
        )
        return first_of([Runner(checked(context, self._by_way_of_copy(region, context))), direct])

    def _by_way_of_copy(self, region: Region, context: Context) -> Search:
        """Choose some room, and prove that the copy's margin is above it and the gap between the networks below it.

        A point that breaks either proof corrects the choice.
        """
        region = replace(region, rest=_mapped(region.rest, self._on_outputs))
        copy = Problem.of(self.reduced, region, keep_values=True)
        original = Problem.of(self.network, region, keep_values=True)
        hidden = np.where(copy.on_inputs, -np.inf, 0)[:, None]  # added to margins, it leaves only those on outputs

        def measure(points: Floats) -> tuple[float, float]:
            """The copy's least margin at these points, and the most by which it is kinder than the original's."""
            own, true = (each.graph.evaluate(points)[each.graph.last] for each in (copy, original))
            is_inside = copy.goal.value(np.where(copy.on_inputs[:, None], own, -1)) <= 0
            gaps = (own - true + hidden)[:, is_inside]
            return copy.goal.value(own + hidden)[is_inside].min(initial=1e30), gaps.max(initial=0)

        margin, gap = measure(samples(*region.box.outer, copy.graph.column_cost))
        while np.isfinite(margin + gap) and margin > heuristics.REDUCED_LEAST_ROOM * gap:
            room = (margin + gap) / 2
            if (point := (yield from self._witness(self.reduced, region, _loosened(region, room)))) is not None:
                self._replay(point, context)
                margin = min(measure(point[:, None])[0], room)
            elif (point := (yield from self._witness(self.pair, region, self._kinder(region, room)))) is not None:
                gap = max(measure(point[:, None])[1], room)
            else:
                self._routes["proved"] += 1
                return
        if (point := (yield from self._witness(self.reduced, region, region.rest))) is not None:
            self._replay(point, context)
        raise Undecided("the reduced network is too far from the original")

    def _on_outputs(self, comparison: Comparison) -> Comparison:
        """A .rlv property names nodes, but the two networks have only their inputs and outputs in common."""
        outputs, terms = self.network.variables["Y"], []
        for variable, weight in comparison.terms:
            if variable[0] == "N":
                named = self.network.elements([variable])
                places = np.flatnonzero((outputs.nodes == named.nodes) & (outputs.positions == named.positions))
                if not len(places):
                    raise Undecided("the property names an inner node")
                variable = "Y", int(places[0])
            terms.append((variable, weight))
        return replace(comparison, terms=tuple(terms))

    def _kinder(self, region: Region, room: float) -> Property:
        """Some margin of the copy is more than `room` above the original's."""
        count, ways = self.pair.output_shape[1], list[Property]()
        for comparison in dict.fromkeys(region.rest.comparisons()):
            if outputs := [(index, weight) for (name, index), weight in comparison.terms if name == "Y"]:
                terms = ((("Y", i + start), sign * w) for i, w in outputs for start, sign in ((0, 1), (count, -1)))
                ways.append(Comparison(tuple(terms), -Fraction(room), strict=True))
        return all_of([without_outputs(region.rest), any_of(ways)])

    def _witness(self, network: Network, region: Region, unwanted: Property) -> Generator[None, None, Floats | None]:
        """An input of the region with this behaviour, or None if it is proved that there is none."""
        # A step of the argument is about the arithmetic of the proof alone.
        network = network.changed(partial(replace, is_declared=True))
        return self.witness_in(network, replace(region, rest=unwanted), self.query)

    def _replay(self, point: Floats, context: Context) -> None:
        if witness := context.judge.confirm(point):
            self._routes["replayed"] += 1
            raise Found(witness)

    def _result(self, verdict: Verdict, reason: str, witness: Witness | None = None) -> Result:
        if verdict == "sat" and self._routes["replayed"]:
            reason += " It was found on the reduced network and replayed on the original."
        elif verdict == "unsat" and (proved := self._routes["proved"]):
            where = "" if proved == len(self.regions) else " in part of the region"
            reason += (
                f" This is about the original: the reduced network's margin{where} covers their proved difference."
            )
        else:
            reason += " The reduced network did not settle it, so this is the original's own answer."
        return super()._result(verdict, reason, witness)


def _loosened(region: Region, room: float) -> Property:
    return _mapped(region.rest, lambda comparison: replace(comparison, limit=comparison.limit + Fraction(room)))
