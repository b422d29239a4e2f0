"""What a certificate speaks of: a network and a query, as numbered elements, matrices and clauses."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from relucid.checker.node_rules import rules_for, table_of
from relucid.checker.quantizers import DynamicRule, InputCodesRule
from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.rounding import Reals, round_up
from relucid.graph.graph import INPUT, Graph, Node
from relucid.graph.input_codes import path_to_quantizer
from relucid.graph.network import SCORES_OF_CODES, Network
from relucid.graph.quantized_forms import with_dynamic_quantizers, with_lookups
from relucid.graph.rewriting import over_the_reals
from relucid.ops import Affine, Maximum
from relucid.spec.ball import Ball
from relucid.spec.bound_table import BoundTable
from relucid.spec.box import Box
from relucid.spec.formula import (
    Comparison,
    Junction,
    ListedBounds,
    PackedBounds,
    Property,
    pins,
    spelt_out,
    without_integers,
)
from relucid.spec.scores import on_scores, tie_of
from relucid.spec.whole_steps import in_whole_steps

# The names of forms, as a certificate's choices have them.
WHOLE_STEPS, TABLES, SCORES, SPANS = "whole steps", "tables", "scores", "spans"


@dataclass(frozen=True, eq=False)
class Clause:
    """Every one of `margins` is met, and in each of `disjunctions`, at least one clause holds."""

    margins: Indices
    disjunctions: tuple[tuple[Clause, ...], ...]

    def choosing(self, number: int, option: Clause) -> Clause:
        """This clause with one of a disjunction's options in its place."""
        others = self.disjunctions[:number] + self.disjunctions[number + 1 :]
        return Clause(np.append(self.margins, option.margins), others + option.disjunctions)

    def holds(self, met: Array) -> bool:
        return bool(self.holds_at(met))

    def holds_at(self, met: Array) -> Mask:
        """For each point, given which are met as [margin, point]."""
        holds = np.asarray(met[self.margins].all(axis=0))
        for options in self.disjunctions:
            holds &= np.any([option.holds_at(met) for option in options], axis=0)
        return holds

    @cached_property
    def mentioned(self) -> Indices:
        inner = (option.mentioned for options in self.disjunctions for option in options)
        return np.unique(np.concatenate([self.margins, *inner]))


class Claim:
    """No input makes `goal` hold. A comparison's *margin* is its left side minus its right: at most 0 if it is met.

    The *elements* are the inputs, the values of each node, and last the margins. The *slots* are the elements, and
    then the arguments of each nonlinear node: one for an activation's unit, and one for each candidate of a pool's.
    Those of dynamic quantizers come last.

    Args:
        formula: It may declare that some inputs are integers, as may the network's types.
        box, ball: If they are given, only the inputs in them count.
        asks_for_the_winner: Then two outputs of a final Softmax are compared by their scores even in a float type.
        as_read: The network before it was rewritten for a region, if it was. The hash is of that one.
        forms: Any of WHOLE_STEPS, TABLES, SCORES and SPANS. The graph then takes those forms, which serve only a proof.
        twins: As `twins.py` lists them.
    """

    def __init__(
        self,
        network: Network,
        formula: Property,
        box: Box | None = None,
        ball: Ball | None = None,
        asks_for_the_winner: bool = False,
        as_read: Network | None = None,
        forms: Collection[str] = (),
        twins: Sequence[float] = (),
    ) -> None:
        self.twins = twins
        self.network, self._as_read = network, as_read or network
        self.box, self.ball, self.asks_for_the_winner = box, ball, asks_for_the_winner
        self.formula, integers = without_integers(formula)
        self.declared_integers = [index for index in integers if index < network.graph.input_size]
        self.margin_of: dict[Comparison, int] = {}
        self._listed: dict[BoundTable, dict[int, int]] = {}  # the margins of each table's rows
        self.goal = self._clause(self.formula)
        self.comparisons, tie = list(self.margin_of), tie_of(network, asks_for_the_winner)
        if SCORES_OF_CODES in network.variables and SCORES not in forms:
            tie = None
        self.measured = [on_scores(each, tie) for each in self.comparisons]
        self.graph = self._in_forms(network.graph.ending_in(*self._margins(self.measured)), forms)
        self.nodes = {node.id: node for node in self.graph.nodes}
        self.rules = rules_for(self.graph)
        if SPANS in forms:
            for node in self.graph.nodes:
                if dynamic := node.op.as_dynamic_quantizer:
                    self.rules[node.id] = DynamicRule(node, dynamic, has_own_spans=True)
        self.spans = _end_to_end(self.graph.sizes, 0)
        self.element_count = sum(self.graph.sizes.values())
        in_order = sorted(self.graph.nodes, key=lambda node: node.op.as_dynamic_quantizer is not None)
        counts = {node.id: self.rules[node.id].argument_count for node in in_order}
        self.arguments = _end_to_end(counts, self.element_count)
        self.slot_count = self.element_count + sum(counts.values())
        self.kept = _end_to_end({node: rule.kept_count for node, rule in self.rules.items()}, 0)
        self.inputs, self.margins = self.spans[INPUT], self.spans[self.graph.last]
        if self.path_to_codes:
            codes = self.path_to_codes[-1]
            self.rules[codes.id] = InputCodesRule(codes)

    def _in_forms(self, graph: Graph, forms: Collection[str]) -> Graph:
        if WHOLE_STEPS in forms:
            graph = in_whole_steps(graph, np.array([each.strict for each in self.comparisons], bool))
        return (
            with_lookups(with_dynamic_quantizers(graph), table_of)
            if TABLES in forms
            else with_dynamic_quantizers(graph)
        )

    def _clause(self, formula: Property) -> Clause:
        margins, disjunctions, parts = [], [], [formula]
        while parts:
            part = parts.pop()
            if isinstance(part, Comparison):
                margins.append(self._number(part))
            elif isinstance(part, ListedBounds):  # thousands of options may share most of theirs
                known, rows = self._listed.setdefault(part.table, {}), part.rows.tolist()
                new = ListedBounds(part.table, np.array([row for row in rows if row not in known], np.intp))
                known.update(zip(new.rows.tolist(), map(self._number, new.comparisons()), strict=True))
                margins += map(known.__getitem__, rows)
            elif isinstance(part, PackedBounds):
                parts += reversed(list(spelt_out([part])))
            elif isinstance(part, Junction) and part.needs_all:
                parts += reversed(part.members)
            elif isinstance(part, Junction):
                disjunctions.append(tuple(map(self._clause, part.parts)))
        return Clause(np.array(margins, np.intp), tuple(disjunctions))

    def _number(self, comparison: Comparison) -> int:
        return self.margin_of.setdefault(comparison, len(self.margin_of))

    def _margins(self, comparisons: list[Comparison]) -> tuple[Affine, tuple[int, ...]]:
        terms = [(row, *term) for row, each in enumerate(comparisons) for term in each.terms]
        elements = self.network.elements([variable for _, variable, _ in terms])
        rows = np.array([row for row, _, _ in terms], np.intp)
        weights = Reals.rounded([weight for _, _, weight in terms])
        bias = Reals.rounded([-each.limit for each in comparisons])
        return elements.combine(rows, weights, bias, self.network.graph.sizes)

    @cached_property
    def is_whole(self) -> Mask:
        """For each element, whether it is always an integer."""
        is_whole = np.zeros(self.element_count, bool)
        for node, rule in self.rules.items():
            is_whole[self.spans[node]] = rule.gives_integers
        is_whole[self.declared_integers] = True
        if typed := self.network.whole_inputs:
            is_whole[typed.positions] = True
        return is_whole

    @cached_property
    def input_ends(self) -> tuple[Floats, Floats]:
        """What the box and the types say of each input, rounded outwards."""
        endless = np.full(self.inputs.stop, np.inf)
        low, high = self.box.outer if self.box else (-endless, endless)
        return typed.narrowed(low, high) if (typed := self.network.whole_inputs) else (low, high)

    @cached_property
    def limits(self) -> dict[int, tuple[int, bool, float]]:
        """For each margin that bounds a single input: the input, whether from above, and the bound rounded outwards."""
        limits = {}
        for margin, comparison in enumerate(self.comparisons):
            if len(comparison.terms) == 1 and comparison.on_inputs:
                (((_, index), weight),) = comparison.terms
                reach = comparison.limit if weight in (1, -1) else comparison.limit / abs(weight)
                if self.is_whole[index]:
                    reach = Fraction(math.ceil(reach) - 1 if comparison.strict else math.floor(reach))
                is_upper = weight.numerator > 0
                fits_a_float = reach.numerator.bit_length() - reach.denominator.bit_length() < 1023
                if fits_a_float:
                    limits[margin] = index, is_upper, round_up(reach) if is_upper else -round_up(reach)
        return limits

    def limit_inputs(self, clause: Clause, low: Floats, high: Floats) -> None:
        """Narrow the ends of the inputs to what the clause says of single ones."""
        inputs, least, most = self._limit_table[:, clause.margins]
        np.maximum.at(low, inputs.astype(np.intp), least)
        np.minimum.at(high, inputs.astype(np.intp), most)

    @cached_property
    def _limit_table(self) -> Floats:
        """An input and its two ends, for each margin."""
        table = np.tile([[0.0], [-np.inf], [np.inf]], len(self.comparisons))
        for margin, (index, is_upper, limit) in self.limits.items():
            table[0, margin], table[1 + is_upper, margin] = index, limit
        return table

    @cached_property
    def is_limit(self) -> Mask:
        return np.isin(np.arange(len(self.comparisons)), list(self.limits))

    @cached_property
    def path_to_codes(self) -> list[Node]:
        """The nodes from the inputs to a quantizer, if nothing else reads the inputs but the limits on each."""
        if self.ball or not (path := path_to_quantizer(self.graph.nodes[:-1])):
            return []
        others = (each for margin, each in enumerate(self.comparisons) if margin not in self.limits)
        is_read = {node.id for node in path[:-1]}.intersection(self.graph.nodes[-1].sources)
        names_an_input = any(name == "X" for each in others for (name, _), _ in each.terms)
        shows_an_input = any(INPUT in own.nodes for name, own in self.network.variables.items() if name != "X")
        return [] if is_read or names_an_input or shows_an_input else path

    @cached_property
    def divides_inputs(self) -> bool:
        """Whether that path has only the quantizer's own division of float32 inputs."""
        division = self.path_to_codes[0].op.as_affine if len(self.path_to_codes) == 2 else None
        if division is None or self.network.element_type != "float32":
            return False
        (rows, columns, weights), order = division.terms[0].map.entries(), np.arange(self.inputs.stop)
        return (
            np.array_equal([rows, columns], [order, order])
            and bool((weights > 0).all())
            and not division.bias.value.any()
        )

    def ends_as_fed(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """The ends of a box of inputs, widened to what a runtime is given for each value in it that is rounded."""
        (inputs, values), least, most = self._rounded_values, low.copy(), high.copy()
        is_inside = (low[inputs] <= np.nextafter(values, np.inf)) & (np.nextafter(values, -np.inf) <= high[inputs])
        fed = values[is_inside].astype(self.network.element_type)
        np.minimum.at(least, inputs[is_inside], fed)
        np.maximum.at(most, inputs[is_inside], fed)
        return least, most

    @cached_property
    def _rounded_values(self) -> tuple[Indices, Floats]:
        """Inputs and values that the runtime's type lacks: the pins, and with `rounds_inputs` all closed ends."""
        in_type, stated = np.dtype(self.network.element_type).type, pins(self.formula)
        if self.network.rounds_inputs:
            closed = (self.comparisons[margin] for margin in self.limits if not self.comparisons[margin].strict)
            stated |= {(index, each.limit / weight) for each in closed for (_, index), weight in each.terms}
        own = [(i, value) for i, value in stated if abs(value) < 2**1023 and value != float(in_type(value))]
        return np.array([index for index, _ in own], np.intp), np.array([value for _, value in own], float)

    @property
    def has_tables(self) -> bool:
        return any(node.op.as_lookup for node in self.graph.nodes)

    @cached_property
    def over_the_reals(self) -> Claim:
        """The same with no runtime's rounding, and in no other form."""
        network = replace(self._as_read, graph=over_the_reals(self._as_read.graph), arithmetic="real")
        return Claim(network, self.formula)

    @cached_property
    def pools(self) -> list[tuple[Node, Maximum]]:
        return [(node, pool) for node in self.graph.nodes if (pool := node.op.as_maximum)]

    def network_hash(self) -> str:
        """Of the graph as it was read, so it covers weights that are kept in other files."""
        digest = hashlib.sha256()
        for node in self._as_read.graph.nodes:
            digest.update(f"{node.id} {node.sources} {node.size};".encode())
            for array in _constants(node):
                digest.update(f"{np.shape(array)}".encode())
                digest.update(np.ascontiguousarray(array, "<f8").data)
        return digest.hexdigest()

    def query_hash(self) -> str:
        def spelt(clause: Clause) -> list[object]:
            return [clause.margins.tolist(), [list(map(spelt, options)) for options in clause.disjunctions]]

        comparisons = [
            [[[*variable, str(weight)] for variable, weight in each.terms], str(each.limit), each.strict]
            for each in self.comparisons
        ]
        digest = hashlib.sha256(repr([comparisons, spelt(self.goal)]).encode())
        if self.declared_integers:
            digest.update(repr(self.declared_integers).encode())
        if self.box:
            digest.update(np.ascontiguousarray(self.box.outer, "<f8").data)
        if self.ball:
            digest.update(f"{self.ball.order} {self.ball.radius}".encode())
        return digest.hexdigest()


def _constants(node: Node) -> Iterator[Any]:
    if affine := node.op.as_affine:
        yield affine.bias.value
        yield from (term.map.listed_weights for term in affine.terms)
    elif pool := node.op.as_maximum:
        yield pool.groups
    elif (pieces := node.op.as_pieces) and pieces.is_continuous:
        yield from (pieces.breakpoints, pieces.slopes, pieces.intercepts)
    else:
        yield list(type(node.op).__name__.encode())
        yield getattr(node.op, "exponent", 0)
        if quantizer := node.op.as_quantizer:
            yield quantizer.least, quantizer.greatest


def _end_to_end(counts: dict[int, int], start: int) -> dict[int, slice]:
    """The places of each node's so many things, when all are listed from `start` on."""
    ends = pairwise(accumulate(counts.values(), initial=start))
    return {node: slice(*own) for node, own in zip(counts, ends, strict=True)}
