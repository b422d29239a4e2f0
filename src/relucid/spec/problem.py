"""A network and one region of a property, joined into a single graph."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.errors import InputError
from relucid.core.rounding import Reals
from relucid.graph.graph import Graph
from relucid.graph.network import Network
from relucid.spec.ball import Ball
from relucid.spec.box import Box
from relucid.spec.formula import ONE, TRUE, Comparison, InputLimits, Junction, ListedBounds, Property
from relucid.spec.regions import Region
from relucid.spec.scores import Tie, exact_tie_of, on_scores, tie_of


@dataclass(frozen=True, eq=False)
class Gate:
    """All of, or any of, some margins and some gates of the other kind."""

    needs_all: bool
    margins: Indices
    gates: tuple[Gate, ...]

    def value(self, margins: Array) -> Array:
        """The formula's own margin, for each column. It rises with every margin, so it maps bounds to bounds."""
        parts = np.concatenate([margins[self.margins], *(gate.value(margins)[None] for gate in self.gates)])
        return parts.max(axis=0, initial=-np.inf) if self.needs_all else parts.min(axis=0, initial=np.inf)

    def holds(self, met: Mask) -> bool:
        return bool(self.value(np.where(met, -1.0, 1.0)) < 0)

    def choices(self) -> list[Gate]:
        """The alternatives of an any-gate, each as an all-gate."""
        return [*(Gate(True, margin, ()) for margin in self.margins[:, None]), *self.gates]

    def post_order(self) -> Iterator[Gate]:
        for gate in self.gates:
            yield from gate.post_order()
        yield self


@dataclass(frozen=True, eq=False)
class Decoding:
    """From a quantizer's codes back to inputs: code k is the rounding of `slopes[k] * x[inputs[k]] + offsets[k]`."""

    centre: Floats
    inputs: Indices
    slopes: Floats
    offsets: Floats

    def __call__(self, codes: Floats) -> Floats:
        """The middle of each step, for one point or a batch. The nearest input in the box has that code if any has."""
        points = np.broadcast_to(self.centre, (*codes.shape[1:], len(self.centre))).copy()
        points[..., self.inputs] = (np.rint(codes.T) - self.offsets) / self.slopes
        return points.T


@dataclass(frozen=True, eq=False)
class Problem:
    """Is there an input in `box`, and in `ball` if there is one, at which `goal` holds?

    The last node of `graph` gives a *margin* for each comparison: left side minus right side. A comparison is met
    where its margin is at most zero, so a lower bound above zero refutes it. `goal` is an all-gate.
    """

    graph: Graph
    box: Box
    goal: Gate
    comparisons: tuple[Comparison, ...]
    ball: Ball | None
    real_graph: Graph  # on the network's own inputs; over the reals, its margins have just the comparisons' signs
    decoding: Decoding | None = None  # if the inputs are a quantizer's codes, and so only integers count

    @staticmethod
    def of(network: Network, region: Region, keep_values: bool = False) -> Problem:
        """The problem of one region. Unless `keep_values`, a margin may be replaced by another of the same sign."""
        numbered: dict[Comparison, int] = {}

        def gate(formula: Property, needs_all: bool) -> Gate:
            parts = formula.parts if isinstance(formula, Junction) and formula.needs_all == needs_all else (formula,)
            margins = [numbered.setdefault(part, len(numbered)) for part in parts if isinstance(part, Comparison)]
            gates = tuple(gate(part, not needs_all) for part in parts if isinstance(part, Junction))
            return Gate(needs_all, np.array(margins, dtype=np.intp), gates)

        # Engines may count on there being a margin, so "true" becomes 0 <= 1.
        goal = gate(Comparison((), ONE, strict=False) if region.rest is TRUE else region.rest, needs_all=True)

        def measuring(tie: Tie | None) -> Graph:
            """With a `tie`, two outputs of a final Softmax are compared by their scores, to within that much."""
            graph = with_margins(network, [on_scores(each, tie) for each in numbered])
            if graph.is_piecewise_linear or network.keeps_its_form:
                return graph
            from relucid.graph.region_forms import graph_for_box

            return graph_for_box(graph, network, *region.box.outer)

        exact_tie = tie = None
        if not keep_values:
            exact_tie, tie = exact_tie_of(network), tie_of(network, region.asks_for_the_winner)
        real_graph = measuring(exact_tie)
        graph = real_graph if tie == exact_tie else measuring(tie)
        return Problem(graph, region.box, goal, tuple(numbered), region.ball, real_graph)

    def within(self, low: Floats, high: Floats) -> Problem:
        return replace(self, box=self.box.within(low, high))

    @cached_property
    def strict(self) -> Mask:
        return np.array([comparison.strict for comparison in self.comparisons], dtype=bool)

    @cached_property
    def on_inputs(self) -> Mask:
        return np.array([comparison.on_inputs for comparison in self.comparisons], dtype=bool)

    @property
    def free_inputs(self) -> Indices:
        return self.box.free_inputs

    def met(self, margins: Array) -> Mask:
        return np.where(self.strict, margins < 0, margins <= 0)


def check_variables(network: Network, formula: Property) -> None:
    """Refuse a formula that names a variable which the network does not have."""
    if isinstance(formula, Junction):
        for member in formula.members:
            check_variables(network, member)
    elif isinstance(formula, InputLimits):
        _check_variable(network, "X", min(len(formula.low) - 1, len(network.variables["X"])))
    elif not (isinstance(formula, ListedBounds) and formula.table.input_count <= len(network.variables["X"])):
        for comparison in formula.comparisons():
            for (name, index), _ in comparison.terms:
                _check_variable(network, name, index)


def _check_variable(network: Network, name: str, index: int) -> None:
    count = len(network.variables.get(name, ()))
    if index >= count:
        kind = {"X": "input", "Y": "output"}.get(name, "named node")
        plural = "" if count == 1 else "s"
        raise InputError(f"the property names {name}_{index}, but the network has {count} {kind}{plural}")


def with_margins(network: Network, comparisons: list[Comparison]) -> Graph:
    """The part of the network that these comparisons need, and then a node with their margins."""
    terms = [(row, *term) for row, comparison in enumerate(comparisons) for term in comparison.terms]
    elements = network.elements([variable for _, variable, _ in terms])
    rows = np.array([row for row, _, _ in terms], dtype=np.intp)
    weights = Reals.rounded([weight for _, _, weight in terms])
    bias = Reals.rounded([-comparison.limit for comparison in comparisons])
    return network.graph.ending_in(*elements.combine(rows, weights, bias, network.graph.sizes))
