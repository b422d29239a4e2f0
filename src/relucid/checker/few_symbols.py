"""Affine forms in the few free inputs of each box, for many boxes at once. `BOXES` tries them before `FORWARDS`.

Each free input is its centre plus its radius times a *symbol* in [-1, 1]. A *form* is a radius, a centre and a slope
for each symbol, and an element is within the radius of the centre plus the symbols times their slopes. Each element's
form is the sum of two. One comes from the pinned inputs alone, so boxes that agree on those share it. The other is zero
for most elements, and is listed in a slab.

In any box, the sizes of all the numbers in an element's two forms add up to at most its *reach*. So the error term that
a rule gives for sources within their reaches pays for the runtime's rounding and for ours, in all the boxes.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np

from relucid.checker.activations import PiecesRule
from relucid.checker.arithmetic import Cases, gamma_of
from relucid.checker.bands import in_tiles
from relucid.checker.claim import Claim
from relucid.checker.curves import CurveRule
from relucid.checker.node_rule import BetweenPlanes, Ends, Known, NodeRule, centre_and_radius, paid, varies
from relucid.checker.products import ProductRule, SpeltProductRule
from relucid.checker.slabs import Slab, Tiles, product
from relucid.checker.sums import AffineRule, EnclosedAffine
from relucid.core.arrays import Floats, Indices, distinct_rows
from relucid.core.budget import Budget
from relucid.core.rounding import TINY
from relucid.graph.graph import INPUT

_MOST_SYMBOLS = 16
_RADIUS, _CENTRE = 0, 1  # the columns of a form; its slopes follow, and those that are left out are zero


class _Forms(NamedTuple):
    """One node's elements."""

    pinned: Floats  # [element, radius or centre, group of boxes]
    free: Slab  # [listed element, column, box]
    reach: Floats  # [element]

    def whole(self, elements: Indices, groups: Indices) -> Floats:
        """[element, column, box]: the two forms as one. `groups` has the group of each box."""
        places = self.free.places(len(self.reach))[elements]
        forms = np.zeros((len(elements), *self.free.values.shape[1:]))
        forms[:, :2] = self.pinned[elements].take(groups, axis=2)
        forms[places >= 0] += self.free.values[places[places >= 0]]
        return forms


def _width(forms: Floats) -> Floats:
    return forms[:, _RADIUS] + np.abs(forms[:, 2:]).sum(axis=1)


class FewSymbols:
    def __init__(self, claim: Claim, caution: float, budget: Budget) -> None:
        self._gamma, self._rules, nodes = caution * gamma_of(claim), dict(claim.rules), dict(claim.nodes)
        for number, rule in claim.rules.items():
            if isinstance(rule, SpeltProductRule):  # its squares are then never needed
                nodes[number] = replace(rule.node, op=rule.product.op, sources=rule.node.sources[-2:])
                self._rules[number] = rule.product
        self._graph, self._budget = claim.graph.with_nodes(nodes.values()).part_for([claim.graph.last]), budget
        self.widest = max(self._graph.sizes.values())

    def least_margins(self, cases: Cases) -> Floats:
        """Lower bounds as [box, margin], for cases that have only the inputs."""
        boxes, budget = (cases.low, cases.high), self._budget
        is_free, unknown = varies(boxes).T, np.full((len(cases), self._graph.nodes[-1].size), -np.inf)
        if (count := is_free.sum(axis=0).max()) > _MOST_SYMBOLS:
            return unknown
        listed, (centre, radius) = np.flatnonzero(is_free.any(axis=1)), (x.T for x in centre_and_radius(boxes))
        columns = np.where(is_free, _CENTRE + np.cumsum(is_free, axis=0), _RADIUS)[listed, None]
        free = np.where(columns == np.arange(2 + count)[:, None], radius[listed, None], 0)
        free[:, _CENTRE], centre[listed], radius[listed] = centre[listed], 0, 0
        firsts, groups = distinct_rows(np.vstack([centre, radius]).T)
        forms = {INPUT: self._with_reach(np.stack([radius[:, firsts], centre[:, firsts]], axis=1), Slab(listed, free))}
        for node in self._graph.nodes:
            budget.check()
            budget.require(8 * sum(each.pinned.nbytes + each.free.values.nbytes for each in forms.values()))
            sources = [forms[source] for source in node.sources]
            forms[node.id] = last = self._with_reach(*self._through(self._rules[node.id], sources, groups))
            if not np.isfinite(last.reach).all():
                return unknown
            for source in self._graph.last_read_by(node):
                del forms[source]
        return self._ends(last.whole(np.arange(len(last.reach)), groups), last.reach)[0]

    def _with_reach(self, pinned: Floats, free: Slab) -> _Forms:
        reach = np.abs(pinned).max(axis=2).sum(axis=1)
        reach[free.elements] += np.abs(free.values).max(axis=2).sum(axis=1)
        return _Forms(pinned, free, reach * (1 + self._gamma) + TINY)

    def _ends(self, forms: Floats, reach: Floats) -> Ends:
        """[box, element]"""
        centre, width = forms[:, _CENTRE].T, _width(forms).T + self._gamma * reach
        return centre - width, centre + width

    def _known(self, sources: list[Ends]) -> Known:
        return Known(sources, (np.full(1, -np.inf), np.full(1, np.inf)), np.ones(1, bool), self._gamma, 1)

    def _through(self, rule: NodeRule, sources: list[_Forms], groups: Indices) -> tuple[Floats, Slab]:
        """A node's two forms."""
        units, known = np.arange(rule.node.size), self._known([(-x.reach[None], x.reach[None]) for x in sources])
        pinned = np.zeros((len(units), *sources[0].pinned.shape[1:]))
        if isinstance(rule, AffineRule):
            pinned[:, _RADIUS], pinned[:, _CENTRE] = EnclosedAffine(rule, known).noise.T, rule.op.bias.value[:, None]
            return _through_affine(rule, sources, pinned)
        if isinstance(rule, ProductRule) and rule.op.terms == 1:
            picks = [index.ravel() for index in np.broadcast_arrays(rule.op.left.index, rule.op.right.index)]
            step, charges = _multiplied, rule.enclosed(known).error[0]
        elif isinstance(rule, PiecesRule | CurveRule):
            picks, step, charges = [units], partial(self._activated, rule), sources[0].reach
        else:
            ends = [self._ends(x.whole(np.arange(len(x.reach)), groups), x.reach) for x in sources]
            centre, radius = centre_and_radius(rule.ends_for(ends, self._gamma))
            return pinned, Slab(units, np.stack([radius.T, centre.T], axis=1))
        reads = list(zip(sources, picks, strict=True))
        is_free = np.any([np.isin(pick, x.free.elements) for x, pick in reads], axis=0)
        free = np.zeros((0, 2, len(groups)))
        if not is_free.all():
            pinned[~is_free] = step(charges[~is_free], *(x.pinned[pick[~is_free]] for x, pick in reads))
        if is_free.any():
            free = step(charges[is_free], *(x.whole(pick[is_free], groups) for x, pick in reads))
        return pinned, Slab(units[is_free], free)

    def _activated(self, rule: NodeRule, reach: Floats, forms: Floats) -> Floats:
        """Some units of an activation. Each f(z) - slope z is within `gap` of `middle`."""
        if (pieces := rule.node.op.as_pieces) and pieces.is_relu:
            # With any slope in [0, 1], that difference is at least 0, and is greatest at an end of z's interval.
            centre, width = forms[:, _CENTRE], _width(forms)
            slopes = np.fmin(np.fmax(0.5 + 0.5 * centre / width, 0), 1)
            middle = np.maximum(slopes * (width - centre), (1 - slopes) * (width + centre)) / 2
            gap = middle + self._gamma * reach[:, None]
        else:
            (low, high), f = self._ends(forms, reach), rule.node.op.evaluate
            enclosed, chords = (
                rule.enclosed(self._known([(low, high)])),
                np.nan_to_num((f(high) - f(low)) / (high - low)),
            )
            assert isinstance(enclosed, BetweenPlanes)
            below, above = (paid(*enclosed.remainder(np.full(low.shape, sign), sign * chords)) for sign in (1.0, -1.0))
            slopes, (middle, gap) = chords.T, centre_and_radius((below.T, -above.T))
            gap += self._gamma * (np.abs(slopes) * reach[:, None] + np.abs(middle) + gap) + TINY
        forms = forms * slopes[:, None]
        forms[:, _RADIUS], forms[:, _CENTRE] = np.abs(forms[:, _RADIUS]) + gap, forms[:, _CENTRE] + middle
        return forms


def _mapped(forms: Slab, weights: Any, sizes: Any) -> Slab:
    """The radii go through a map's sizes, and all else through its weights. Every box has the same map."""
    radii, others = (
        product(Slab(forms.elements, part.reshape(len(part), prod(part.shape[1:]), 1)), matrix.T)
        for part, matrix in ((forms.values[:, :1], sizes), (forms.values[:, 1:], weights))
    )
    elements, (_, columns, boxes) = np.union1d(radii.elements, others.elements), forms.values.shape
    values = np.zeros((len(elements), columns * boxes))
    values[np.searchsorted(elements, radii.elements), :boxes] = radii.values[..., 0]
    values[np.searchsorted(elements, others.elements), boxes:] = others.values[..., 0]
    return Slab(elements, values.reshape(-1, columns, boxes))


def _through_affine(rule: AffineRule, sources: list[_Forms], pinned: Floats) -> tuple[Floats, Slab]:
    """`pinned` comes with the bias and the error term."""
    free = []
    for term, block, source in zip(rule.op.terms, rule.blocks, sources, strict=True):
        weights = in_tiles(term, block.weights)
        maps = weights, weights.sizes if isinstance(weights, Tiles) else block.sizes
        part = _mapped(Slab(np.arange(len(source.pinned)), source.pinned), *maps)
        pinned[part.elements] += part.values
        free.append(_mapped(source.free, *maps) if len(source.free.elements) else source.free)
    return pinned, reduce(Slab.plus, free)


def _multiplied(error: Floats, x: Floats, y: Floats) -> Floats:
    """With centres b and c, x y is b c + c (x - b) + b (y - c) + (x - b) (y - c)."""
    b, c, forms = x[:, _CENTRE], y[:, _CENTRE], np.zeros(max(x.shape, y.shape))
    forms[:, 2 : x.shape[1]] = x[:, 2:] * c[:, None]
    forms[:, 2 : y.shape[1]] += y[:, 2:] * b[:, None]
    forms[:, _CENTRE] = b * c
    forms[:, _RADIUS] = x[:, _RADIUS] * np.abs(c) + y[:, _RADIUS] * np.abs(b) + _width(x) * _width(y) + error[:, None]
    return forms
