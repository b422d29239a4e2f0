"""The checker's rule for an affine node."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import numpy as np

from relucid.checker.matrices import Block, entries
from relucid.checker.node_rule import Enclosed, Known, NodeRule, of_rows, require, size_of
from relucid.core.arrays import Array, Floats, Indices
from relucid.core.rounding import TINY, Rounding, as_fractions
from relucid.graph.graph import Node
from relucid.ops import Affine


class AffineRule(NodeRule):
    def __init__(self, node: Node, op: Affine) -> None:
        super().__init__(node)
        self.op, self.blocks = op, list(map(Block, op.terms))
        self.longest_sum = sum(int(block.longest_sum) for block in self.blocks)

    def enclosed(self, known: Known) -> Enclosed:
        return EnclosedAffine(self, known)

    def exactly(self, sources: list[Array]) -> Array:
        values = self.op.bias.exact.copy()
        for term, source in zip(self.op.terms, sources, strict=True):
            rows, columns, weights = entries(term, term.weights.exact)
            np.add.at(values, rows, weights * source[columns])
        require(not self.op.may_wrap or max(abs(values)) < self.op.execution.largest, "an integer may wrap around")
        return values


class CopyRule(AffineRule):
    """A node that may only copy elements. Then it has their very intervals, so a value at a jump stays at it."""

    def __init__(self, node: Node, op: Affine) -> None:
        super().__init__(node, op)
        (term, *others), self._picks = op.terms, None
        is_exact = op.execution == Rounding() and op.bias.error is None and term.weights.error is None
        rows, columns, weights = entries(term, term.weights.value)
        is_copy = np.array_equal(rows, np.arange(node.size)) and (weights == 1).all() and not op.bias.value.any()
        if is_exact and is_copy and not others:
            self._picks = columns

    def enclosed(self, known: Known) -> Enclosed:
        enclosed = super().enclosed(known)
        if self._picks is not None:
            enclosed.ends = known.sources[0][0][:, self._picks], known.sources[0][1][:, self._picks]
        return enclosed


class EnclosedAffine(Enclosed):
    """`noise`, [case, element], is what rounding may cost for each unit of coefficient on an element."""

    def __init__(self, rule: AffineRule, known: Known) -> None:
        self.op, self.blocks, bias, run = rule.op, rule.blocks, rule.op.bias, rule.op.execution
        centre: Any = bias.value
        radius: Any = 0.0
        summed = np.abs(bias.value)  # the sizes of all terms
        inexact = bias.radius  # what the rounding of the constants can add
        largest = np.zeros(1)
        for block, (low, high) in zip(rule.blocks, known.sources, strict=True):
            size = size_of((low, high))
            centre = centre + (low / 2 + high / 2) @ block.weights.T
            radius = radius + (high / 2 - low / 2) @ block.sizes.T
            summed, largest = summed + size @ block.sizes.T, np.maximum(largest, size.max(axis=1, keepdims=True))
            if block.errors is not None:
                inexact = inexact + size @ block.errors.T
        lost = run.underflow * largest
        if rule.op.is_dynamic_quantizer:  # zero is on its grid, so no value moves by much more than its own size
            lost = np.minimum(lost, 1.01 * summed)
        runtime = run.relative * (summed + inexact) + run.absolute + lost
        noise = (inexact + runtime + known.gamma * summed) * (1 + known.gamma) + TINY
        self.noise: Floats = np.where(summed + noise < run.largest, noise, np.inf)
        self.ends = centre - (radius + self.noise), centre + (radius + self.noise)

    def pull(self, a: Floats, rows: Indices, stated: Floats | None) -> tuple[list[Floats], Floats]:
        constant = a @ self.op.bias.value - np.vecdot(np.abs(a), of_rows(self.noise, rows))
        return [a @ block.weights for block in self.blocks], constant

    @property
    def has_listed_rows(self) -> bool:
        return all(isinstance(block.weights, np.ndarray) for block in self.blocks)

    def picked(self, elements: Indices, signs: Floats, rows: Indices) -> tuple[list[Floats], Floats]:
        """`pull` for rows that each have one element, with a sign. It needs `has_listed_rows`."""
        constant = signs * self.op.bias.value[elements] - self.noise[rows % len(self.noise), elements]
        return [block.weights[elements] * signs[:, None] for block in self.blocks], constant

    def exact_pull(self, a: Array, stated: Array, on_sources: list[Array]) -> Fraction:
        op, used = self.op, np.flatnonzero(a)
        if not len(used):
            return Fraction(0)
        for term, on_source in zip(op.terms, on_sources, strict=True):
            rows, columns, weights = entries(term, term.weights.exact, used)
            np.add.at(on_source, columns, a[rows] * weights)
        runtime = 0 if op.execution == Rounding() else np.abs(a[used]) @ as_fractions(self.noise[0, used])
        return a[used] @ op.bias.exact[used] - runtime
