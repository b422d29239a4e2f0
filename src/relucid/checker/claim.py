"""What a certificate speaks of: a network and a query, as numbered elements, matrices and clauses."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from relucid.checker.matrices import Block
from relucid.core.arrays import Array, Indices, Mask
from relucid.core.errors import InputError
from relucid.core.rounding import Reals, round_up
from relucid.graph.graph import INPUT, Node
from relucid.graph.network import Network
from relucid.ops import Affine, Maximum, Piecewise
from relucid.spec.formula import Comparison, Junction, Property


class Rejected(Exception):
    """The certificate does not prove its claim; the message says why."""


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
        return bool(met[self.margins].all()) and all(any(c.holds(met) for c in each) for each in self.disjunctions)

    @cached_property
    def mentioned(self) -> Indices:
        inner = (option.mentioned for options in self.disjunctions for option in options)
        return np.unique(np.concatenate([self.margins, *inner]))


class Claim:
    """No input makes `goal` hold. A comparison's *margin* is its left side minus its right: at most 0 if it is met.

    The *elements* are the inputs, the values of each node, and last the margins. The *slots* are the elements, and
    then the arguments of each nonlinear node: one for an activation's unit, and one for each candidate of a pool's.
    """

    def __init__(self, network: Network, formula: Property) -> None:
        self.network, self.formula = network, formula
        self.margin_of: dict[Comparison, int] = {}
        self.goal = self._clause(formula)
        self.comparisons = list(self.margin_of)
        self.graph = network.graph.ending_in(*self._margins())
        self.nodes = {node.id: node for node in self.graph.nodes}
        self.blocks: dict[int, list[Block]] = {}
        self.spans, self.arguments = {INPUT: slice(0, self.graph.input_size)}, dict[int, slice]()
        self.slot_count = self.element_count = sum(self.graph.sizes.values())
        for node in self.graph.nodes:
            self._add(node)
        self.inputs, self.margins = self.spans[INPUT], self.spans[self.graph.last]

    def _clause(self, formula: Property) -> Clause:
        margins, disjunctions, parts = [], [], [formula]
        while parts:
            part = parts.pop()
            if isinstance(part, Comparison):
                margins.append(self.margin_of.setdefault(part, len(self.margin_of)))
            elif isinstance(part, Junction) and part.needs_all:
                parts += reversed(part.parts)
            elif isinstance(part, Junction):
                disjunctions.append(tuple(map(self._clause, part.parts)))
        return Clause(np.array(margins, np.intp), tuple(disjunctions))

    def _margins(self) -> tuple[Affine, tuple[int, ...]]:
        terms = [(row, *term) for row, each in enumerate(self.comparisons) for term in each.terms]
        elements = self.network.elements([variable for _, variable, _ in terms])
        rows = np.array([row for row, _, _ in terms], np.intp)
        weights = Reals.rounded([weight for _, _, weight in terms])
        bias = Reals.rounded([-each.limit for each in self.comparisons])
        return elements.combine(rows, weights, bias, self.network.graph.sizes)

    def _add(self, node: Node) -> None:
        start = next(reversed(self.spans.values())).stop
        self.spans[node.id] = slice(start, start + node.size)
        if self.network.runs_quantized or not node.op.is_piecewise_linear or not node.op.is_continuous:
            kind = "is quantized" if self.network.runs_quantized else "has smooth activations, products or jumps"
            raise InputError(f"a certificate needs a piecewise-linear network, and this one {kind}")
        if affine := node.op.as_affine:
            self.blocks[node.id] = list(map(Block, affine.terms))
            return
        pool = node.op.as_maximum
        count = pool.groups.size if pool else node.size
        self.arguments[node.id] = slice(self.slot_count, self.slot_count + count)
        self.slot_count += count

    @cached_property
    def limits(self) -> dict[int, tuple[int, bool, float]]:
        """For each margin that bounds a single input: the input, whether from above, and the bound rounded outwards."""
        limits = {}
        for margin, comparison in enumerate(self.comparisons):
            if len(comparison.terms) == 1 and comparison.on_inputs:
                (((_, index), weight),) = comparison.terms
                reach = comparison.limit if abs(weight) == 1 else comparison.limit / abs(weight)
                fits_a_float = reach.numerator.bit_length() - reach.denominator.bit_length() < 1023
                if fits_a_float:
                    limits[margin] = index, weight > 0, round_up(reach) if weight > 0 else -round_up(reach)
        return limits

    @cached_property
    def is_limit(self) -> Mask:
        return np.isin(np.arange(len(self.comparisons)), list(self.limits))

    @cached_property
    def pools(self) -> list[tuple[Node, Maximum]]:
        return [(node, pool) for node in self.graph.nodes if (pool := node.op.as_maximum)]

    def network_hash(self) -> str:
        """Of the graph as it was read, so it covers weights that are kept in other files."""
        digest = hashlib.sha256()
        for node in self.network.graph.nodes:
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
        return hashlib.sha256(repr([comparisons, spelt(self.goal)]).encode()).hexdigest()


def _constants(node: Node) -> Iterator[Any]:
    if affine := node.op.as_affine:
        yield affine.bias.value
        yield from (term.map.listed_weights for term in affine.terms)
    elif pool := node.op.as_maximum:
        yield pool.groups
    elif (pieces := node.op.as_pieces) and pieces.is_continuous:
        yield from (pieces.breakpoints, pieces.slopes, pieces.intercepts)


def pieces_of(node: Node) -> Piecewise:
    """The operator of a node that is neither affine nor a pool."""
    pieces = node.op.as_pieces
    assert pieces  # a Claim takes no other network
    return pieces
