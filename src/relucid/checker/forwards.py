"""The step `FORWARDS`: a zonotope is carried through the network, and narrows the intervals of every element.

At each point of a case, every generator has some factor in [-1, 1], which all nodes share. An element is then within
its remainder of its centre plus the sum of the generators times their factors. A parallel band maps such forms to such
forms. What it leaves open goes into the remainder, or becomes a new generator, whose factor is what that takes.

A remainder grows about tenfold at each layer. So the allowance for rounding counts only the terms of one node's sums.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from relucid.checker.arithmetic import Cases, Enclosure, gamma_of
from relucid.checker.bands import Band, band_of, image
from relucid.checker.claim import Claim
from relucid.checker.ellipsoids import Spread
from relucid.checker.node_rule import centre_and_radius
from relucid.checker.products import ProductRule
from relucid.checker.slabs import Slab, product
from relucid.checker.sums import AffineRule
from relucid.core.arrays import Floats, Shape
from relucid.core.budget import Budget
from relucid.core.rounding import EPSILON, TINY, lower_or_unknown, round_up
from relucid.formats.certificate import Proof
from relucid.graph.graph import INPUT, Node

_BUNDLE = 128  # generators that share a slab; it takes up to twice as many
_MERE_ROUNDING = 2.0**-36  # of an element's size
_NEGLIGIBLE = 2.0**-10  # of the sum of an element's generators


class _LinearForm(NamedTuple):
    """One node's elements. The tables are [case, element]."""

    centre: Floats
    generators: dict[int, Slab]  # by the number of their bundle
    remainder: Floats
    size: Floats  # at least the sum of the generators' absolute values


class Image(NamedTuple):
    """What a node makes of its sources' forms. Its elements may lie a `gap` further out."""

    centre: Floats
    generators: dict[int, Slab]
    remainder: Floats
    gap: Floats


def narrow_forwards(claim: Claim, cases: Cases, proof: Proof, caution: float, budget: Budget) -> None:
    """Narrow some cases whose steps are `FORWARDS`. Those whose steps are alike share one pass."""
    steps = proof.steps[["subject", "slots", "count"]][cases.step]
    for step in np.unique(steps):
        some, (subject, start, count) = cases.take(steps == step), step.tolist()
        ForwardPass(claim, some, subject, caution, budget).narrow(set(proof.slots[start : start + count].tolist()))
        cases.narrow(steps == step, some.low, some.high)
        cases.kept[steps == step] = some.kept


class ForwardPass:
    """At a node of at most `narrow` elements, the remainder becomes generators, and those of wide nodes are merged.

    That keeps an unrolled loop's cost in proportion to its length.
    """

    def __init__(self, claim: Claim, cases: Cases, narrow: int, caution: float, budget: Budget) -> None:
        self._claim, self._narrow, self._caution, self._budget = claim, narrow, caution, budget
        self._gamma = caution * gamma_of(claim)  # for a sum of any length
        self._enclosure = Enclosure(claim, cases, self._gamma)
        self._forms: dict[int, _LinearForm] = {}
        self._counts: list[int] = []  # of the generators in each bundle
        self._lasting = {INPUT}  # nodes whose forms are kept, so that their generators are never merged
        self._in_ball = 0  # so many of the first bundles have factors that together lie in the claim's unit ball

    def narrow(self, listed: set[int]) -> None:
        """A matrix product whose first element is `listed` gets planes from ellipsoids around its factors.

        With those, the generators of the free inputs span the claim's ball, if it has one, in place of the box.
        """
        enclosure, graph, ball = self._enclosure, self._claim.graph, self._claim.ball if listed else None
        (low, high), (centre, radius) = enclosure.ends(INPUT), centre_and_radius(enclosure.ends(INPUT))
        if ball:  # an input that cannot move gets no generator
            centre, radius = (
                np.where(high > low, ball.centre, centre),
                np.where(high > low, round_up(ball.radius), radius),
            )
        self._store(INPUT, centre, {}, np.zeros(radius.shape), radius)
        self._in_ball = len(self._counts) if ball else 0
        for node in graph.nodes:
            enclosure.gamma = self._gamma_at(node)
            rule, is_listed = self._claim.rules[node.id], self._claim.spans[node.id].start in listed
            if is_listed and isinstance(rule, ProductRule) and rule.kept_count:
                left, right = map(self._spread, node.sources)
                rule.keep_thinner_planes(enclosure.known(node), left, right, self._budget)
            enclosure.add(node)
            centre, generators, remainder, gap = self._through(node, band_of(enclosure, node, True, self._budget))
            for source in graph.last_read_by(node) - self._lasting:
                del self._forms[source]
            if node.size <= self._narrow < max(graph.sizes[source] for source in node.sources):
                remainder = remainder + self._merge(node, generators)
            self._store(node.id, centre, generators, remainder, gap)

    def _spread(self, node: int) -> Spread:
        form, size = self._forms[node], self._claim.graph.sizes[node]

        def bundles(are_in_ball: bool) -> Iterator[Floats]:
            own = (slab for number, slab in form.generators.items() if (number < self._in_ball) == are_in_ball)
            return (slab.whole(size).transpose(2, 0, 1) for slab in own)

        return Spread(form.centre, bundles(False), form.remainder, bundles(True))

    def _reach(self, generators: dict[int, Slab], shape: Shape) -> Floats:
        """[case, element]: how far the generators can move it, but for rounding. In a ball, that is a dual norm."""
        in_box, squares, largest = np.zeros((3, *shape))
        for number, slab in generators.items():
            sizes = np.abs(slab.values)
            if number >= self._in_ball:
                in_box[:, slab.elements] += sizes.sum(axis=1).T
            else:
                squares[:, slab.elements] += np.square(sizes).sum(axis=1).T + TINY
                largest[:, slab.elements] = np.maximum(largest[:, slab.elements], sizes.max(axis=1, initial=0).T)
        return in_box + (largest if self._claim.ball and self._claim.ball.order == 1 else np.sqrt(squares))

    def _gamma_at(self, node: Node) -> float:
        rule = self._claim.rules[node.id]
        if not (type(rule) is AffineRule or node.op.as_activation or node.op.as_maximum):
            return self._gamma
        terms = rule.longest_sum + rule.argument_count // max(node.size, 1) + len(node.sources) + 16
        return self._caution * 4 * terms * EPSILON

    def _through(self, node: Node, band: Band) -> Image:
        gamma, centres = self._enclosure.gamma, [self._forms[source].centre for source in node.sources]
        error = self._enclosure.underflow[:, None] + gamma * np.abs(band.middle)
        centre = sum(map(image, band.maps, centres), band.middle)
        return Image(centre, *self._mapped(node, band, error, gamma, with_centres=True), band.radius)

    def _mapped(
        self, node: Node, band: Band, remainder: Floats, gamma: float, with_centres: bool
    ) -> tuple[dict[int, Slab], Floats]:
        """The generators that the band's maps give, and a `remainder` with the sources' own and the rounding added."""
        generators = dict[int, Slab]()
        held = sum(slab.values.nbytes for form in self._forms.values() for slab in form.generators.values())
        for source, matrix, sizes in zip(node.sources, band.maps, band.sizes, strict=True):
            form = self._forms[source]
            rounded = np.abs(form.centre) + form.size if with_centres else form.size
            remainder = remainder + image(sizes, form.remainder + gamma * rounded)
            for number, slab in form.generators.items():
                self._budget.check()
                self._budget.require(held + 24 * node.size * slab.values[:1].size)
                if len((part := product(slab, matrix.T)).elements):
                    generators[number] = generators[number].plus(part) if number in generators else part
                    held += part.values.nbytes
        return generators, remainder * (1 + gamma)

    def _store(self, node: int, centre: Floats, generators: dict[int, Slab], remainder: Floats, gap: Floats) -> None:
        """Widen a form by a `gap`, keep it, and narrow the node's intervals to it."""
        (low, high), size = self._enclosure.ends(node), np.zeros(centre.shape)
        for slab in generators.values():
            size[:, slab.elements] += np.abs(slab.values).sum(axis=1).T
        is_new, remainder = gap > remainder, (remainder + gap) * (1 + 4 * EPSILON)
        if node != INPUT and type(self._claim.rules[node]) is AffineRule:  # a runtime's error, on every element
            is_new[:] = False
        if self._claim.graph.sizes[node] <= self._narrow:
            is_new |= remainder > _NEGLIGIBLE * size
        is_new &= (high > low) & (remainder > _MERE_ROUNDING * self._enclosure.size(node))
        new, remainder = np.where(is_new, remainder, 0), np.where(is_new, 0, remainder)
        elements, shape = np.flatnonzero(is_new.any(axis=0)), self._claim.graph.shapes[node]
        elements = elements[np.argsort(elements % np.prod(shape[2:], dtype=int), kind="stable")]  # pixel by pixel
        self._budget.require(16 * _BUNDLE * len(elements) * len(centre))
        for own in np.split(elements, range(_BUNDLE, len(elements), _BUNDLE)) if len(elements) else ():
            self._append(generators, Slab(own, np.eye(len(own))[..., None] * new.T[own, None]))
        growth = 1 + self._gamma + 4 * EPSILON * sum(self._counts)
        size = (size + new) * growth
        reach = self._reach(generators, centre.shape) * growth if self._in_ball else size
        self._forms[node] = _LinearForm(centre, generators, remainder, size)
        radius = (reach + remainder + 4 * EPSILON * np.abs(centre)) * (1 + 4 * EPSILON) + TINY
        ends = lower_or_unknown(centre - radius), -lower_or_unknown(-centre - radius)
        self._enclosure.cases.narrow((slice(None), self._claim.spans[node]), *ends)

    def _append(self, generators: dict[int, Slab], new: Slab) -> None:
        """Give new generators places that no form uses."""
        if len(self._counts) <= self._in_ball or self._counts[-1] >= _BUNDLE:
            self._counts.append(0)
        number, count = len(self._counts) - 1, new.values.shape[1]
        new = Slab(new.elements, np.pad(new.values, ((0, 0), (self._counts[number], 0), (0, 0))))
        generators[number] = generators[number].plus(new) if number in generators else new
        self._counts[number] += count

    def _merge(self, node: Node, generators: dict[int, Slab]) -> Floats:
        """Replace the generators that no other form has by a box along their principal axes. Gives a remainder.

        G is Q (Q' G) plus what is left over, for any matrix Q. So the axes need not be exact, nor even orthogonal.
        """
        self._budget.require(48 * len(self._enclosure.cases) * node.size * (node.size + sum(self._counts)))
        going = [np.zeros((node.size, 0, len(self._enclosure.cases)))]
        for number in range(len(self._counts)):
            others = (form.generators[number] for form in self._forms.values() if number in form.generators)
            self._counts[number] = shared = max((each.values.shape[1] for each in others), default=0)
            if (slab := generators.pop(number, None)) is not None:
                going.append(slab.whole(node.size)[:, shared:])
                if shared:
                    generators[number] = Slab(slab.elements, slab.values[:, :shared])
        while self._counts and not self._counts[-1]:
            self._counts.pop()
        old = np.concatenate(going, axis=1).transpose(2, 0, 1)  # [case, element, generator]
        gamma = self._gamma + 4 * EPSILON * old.shape[2]
        scaled = np.nan_to_num(old / (np.abs(old).max(axis=(1, 2), keepdims=True, initial=0) + TINY))
        axes = np.linalg.eigh(scaled @ scaled.mT)[1]
        along = axes.mT @ old
        box = axes * (np.abs(along).sum(axis=2) * (1 + gamma))[:, None]
        self._append(generators, Slab(np.arange(node.size), box.transpose(1, 2, 0)))
        self._lasting.add(node.id)
        return np.asarray(np.abs(old - axes @ along).sum(axis=2) + gamma * np.abs(box).sum(axis=2)) * (1 + gamma)
