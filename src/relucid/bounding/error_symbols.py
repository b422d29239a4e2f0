"""Batches of affine forms that also follow their largest errors, as a zonotope does (DeepZ, with few generators).

A radius grows through every layer, because it knows no signs. So after a narrow nonlinear node, each box's largest
radii become symbols, which later sums can cancel. That costs a column for each, and saves many halvings behind an
attention layer or a normalisation. It is sound, as `BoxBatch` is.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from relucid.bounding.box_batch import AffineForms, BoxBatch, UnitLines
from relucid.core.arrays import Floats, padded_sum
from relucid.core.budget import Budget
from relucid.core.rounding import gamma
from relucid.graph.graph import Node
from relucid.ops import Activation

_SYMBOLS_PER_NODE = 8  # more give hardly fewer boxes
_WIDEST_NODE = 128  # in a wider one, so few radii are too small a share of all
_MOST_SYMBOLS = 128  # in a whole graph


@dataclass(eq=False, kw_only=True)
class _FormsWithErrors(AffineForms):
    errors: Floats  # [element, error symbol, box]: further slopes, on the graph's first so many error symbols

    @cached_property
    def width(self) -> Floats:
        return sum(map(np.abs, self.slopes), self.radius + np.abs(self.errors).sum(axis=1))


def _gets_symbols(node: Node) -> bool:
    return node.size <= _WIDEST_NODE and not node.op.as_affine


class BatchWithErrorSymbols(BoxBatch):
    def __init__(self, own_rounding: float, boxes: int) -> None:
        super().__init__(own_rounding + gamma(2 * _MOST_SYMBOLS), boxes)
        self._errors: dict[int, Floats] = {}  # of the nodes that have any
        self._count = 0  # of error symbols so far
        self._slopes = np.zeros(0)  # of the latest activation's units

    def add(self, node: int, forms: AffineForms) -> None:
        super().add(node, forms)
        if isinstance(forms, _FormsWithErrors):
            self._errors[node] = forms.errors

    def _through_activation(self, op: Activation, source: int, lines: UnitLines) -> AffineForms:
        self._slopes = lines.slope  # which is filled in below
        return super()._through_activation(op, source, lines)

    def advance(self, node: Node, budget: Budget) -> AffineForms:
        forms = super().advance(node, budget)
        if not forms.slopes:  # then its radius holds all the width of its sources
            return forms
        radius, parts = forms.radius, self._carried(node)
        if _gets_symbols(node) and self._count + _SYMBOLS_PER_NODE <= _MOST_SYMBOLS:
            radius = radius.copy()
            parts.append(self._taken_from(radius))
        return _FormsWithErrors(forms.centre, radius, forms.slopes, errors=padded_sum(parts)) if parts else forms

    def _carried(self, node: Node) -> list[Floats]:
        """Each source's errors, through the linear part that the node's slopes went through."""
        parts = []
        for place, source in enumerate(node.sources):
            if (errors := self._errors.get(source)) is None:
                continue
            columns = errors.reshape(len(errors), -1)
            if affine := node.op.as_affine:
                image = affine.terms[place].map.apply(columns)
            elif product := node.op.as_product:
                other = np.tile(self.forms[node.sources[1 - place]].centre, errors.shape[1])
                image = product.evaluate(other, columns) if place else product.evaluate(columns, other)
            else:
                image = self._slopes[:, None] * errors
            parts.append(image.reshape(node.size, *errors.shape[1:]))
        return parts

    def _taken_from(self, radius: Floats) -> Floats:
        """Move each box's largest radii, out of `radius`, into the errors of new symbols."""
        elements, boxes = np.argsort(-radius, axis=0)[:_SYMBOLS_PER_NODE], np.arange(radius.shape[1])
        symbols = self._count + np.arange(len(elements))[:, None]
        self._count += len(elements)
        errors = np.zeros((len(radius), self._count, len(boxes)))
        errors[elements, symbols, boxes], radius[elements, boxes] = radius[elements, boxes], 0
        return errors
